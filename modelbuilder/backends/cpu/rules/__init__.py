"""The lowering's rules, by dialect. Importing this package fills the table."""

from .. import lapack, sparse  # noqa: F401
from . import arrays, calls, control, formulas, vectors  # noqa: F401
