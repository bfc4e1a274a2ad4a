"""The lowering's rules, by dialect. Importing this package fills the table."""

from .. import lapack, sparse  # noqa: F401
from . import arithmetic, arrays, calls, control, structured, vectors  # noqa: F401
