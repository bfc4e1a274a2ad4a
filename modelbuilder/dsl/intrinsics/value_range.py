"""Lists of values with pairwise operators, for bounds and offsets."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...errors import ShapeError
from ...ir import symbolic
from ..core.values import as_index, from_index


class ValueRange(tuple[Any, ...]):
    """A tuple of values whose operators work pair by pair.

    >>> mb.ValueRange([1, 2]) + [10, 20]
    (11, 22)
    """

    def _pairwise(self, function: Callable[[Any, Any], Any], other: Iterable[Any]) -> "ValueRange":
        others = tuple(other)
        if len(others) != len(self):
            raise ShapeError(f"cannot pair a range of {len(self)} values with one of {len(others)}")
        return ValueRange(map(function, self, others))

    def __add__(self, other: Iterable[Any]) -> "ValueRange":
        return self._pairwise(operator.add, other)

    __radd__ = __add__

    def __sub__(self, other: Iterable[Any]) -> "ValueRange":
        return self._pairwise(operator.sub, other)

    def __rsub__(self, other: Iterable[Any]) -> "ValueRange":
        return ValueRange(other) - self

    def min(self, other: Iterable[Any]) -> "ValueRange":
        return self._pairwise(np.minimum, other)

    def max(self, other: Iterable[Any]) -> "ValueRange":
        return self._pairwise(np.maximum, other)

    def affine_min(self, other: Iterable[Any]) -> "ValueRange":
        """`min` of indices. The result stays symbolic, so checks on it can still be proved."""
        return self._pairwise(
            lambda a, b: from_index(symbolic.minimum(as_index(a), as_index(b))), other
        )

    def affine_max(self, other: Iterable[Any]) -> "ValueRange":
        """`max` of indices, kept symbolic."""
        return self._pairwise(
            lambda a, b: from_index(symbolic.maximum(as_index(a), as_index(b))), other
        )
