"""The sparse routines as native loops. Importing this package adds their rules."""

from . import conversions, products, tridiagonal  # noqa: F401
