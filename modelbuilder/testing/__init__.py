"""Differential checks and Hypothesis strategies, for testing your own kernels."""

from ._check import check
from ._strategies import arrays, dtypes, shapes

__all__ = ["arrays", "check", "dtypes", "shapes"]
