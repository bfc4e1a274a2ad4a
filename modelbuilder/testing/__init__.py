"""Differential checks and Hypothesis strategies, for testing your own kernels."""

from .checking import check
from .strategies import arrays, dtypes, shapes

__all__ = ["arrays", "check", "dtypes", "shapes"]
