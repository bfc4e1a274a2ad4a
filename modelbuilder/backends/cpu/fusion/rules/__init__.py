"""The lowering's rules, by dialect. Importing this package fills the table."""

from ... import lapack, sparse  # noqa: F401
from ...loops import calls  # noqa: F401
from . import arithmetic, arrays, control, structured, vectors  # noqa: F401
