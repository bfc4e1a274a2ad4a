"""The lowering's rules, by dialect. Importing this package fills the table."""

from . import arithmetic, arrays, control, structured, vectors  # noqa: F401
