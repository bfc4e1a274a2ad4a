"""Medians and quantiles, read from sorted rows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import BoundsError, DomainError, TraceError
from ...ir import dtypes, routines, symbolic
from ...ir.dtypes import F64, I64, DType
from ..arrays import creation
from ..arrays.fallback import implements_unless_known
from ..core import dispatch, operands
from ..core.operands import as_array, as_axes, as_operand
from ..core.values import describe, from_index
from .sorting import sort, sorted_between


def _plotted(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# Where the quantile `q` of `n` sorted values lies. Between two of them, it is interpolated.
_POSITIONS: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "inverted_cdf": lambda n, q: np.ceil(n * q) - 1,
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q) + np.floor(n * q) - 1) / 2,
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
    "interpolated_inverted_cdf": _plotted(0, 1),
    "hazen": _plotted(1 / 2, 1 / 2),
    "weibull": _plotted(0, 0),
    "median_unbiased": _plotted(1 / 3, 1 / 3),
    "normal_unbiased": _plotted(3 / 8, 3 / 8),
}
_CHOOSERS = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")


class _Slices:
    """The values that are reduced to each element of a result, as rows, and how many count."""

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        array = as_array(a)
        self._axes, self.dtype = as_axes(axis, array.ndim), array.dtype
        kept = [i for i in range(array.ndim) if i not in self._axes]
        self.shape = [array.shape[i] for i in kept]
        self.size = symbolic.product(array._shape[i] for i in self._axes)
        rows = array.transpose([*kept, *self._axes]).copy()
        self._rows = rows.reshape((*self.shape, from_index(self.size)))
        self.count: Any = from_index(self.size)
        self._is_nan = self.count == 0
        if skips_nan and self.dtype.kind not in "biu":
            self.count = (self._rows == self._rows).sum(-1)
            self._is_nan = self.count == 0
        elif self.dtype.kind not in "biu":
            self._is_nan = (self._rows != self._rows).any(-1) | self._is_nan

    def ranked(self, *positions: Any) -> list[Any]:
        """What each row has at these rising positions, once sorted. More leading axes give more."""
        places = [np.maximum(np.minimum(x, self.count - 1), 0).astype(I64) for x in positions]
        is_one = not places[0].ndim
        rows = sorted_between(self._rows, places[0], places[-1]) if is_one else sort(self._rows)
        if not symbolic.is_nonnegative(self.size - 1):  # so that there is always one to read
            rows = np.append(rows, creation.zeros((*self.shape, 1), self.dtype), -1)
        if is_one:
            return [rows[(*[slice(None)] * len(self.shape), place)] for place in places]
        grid = dispatch.call(np.indices, self.shape, sparse=True)
        return [rows[(*grid, place)] for place in places]

    def finished(self, result: Any, dtype: DType, keepdims: bool) -> Any:
        if dtypes.kind(dtype) in "fc":
            result = np.where(self._is_nan, math.nan, result)
        result, extra = result.astype(dtype), result.ndim - len(self.shape)
        kept = tuple(extra + i for i in self._axes)
        return np.expand_dims(result, kept) if keepdims else result


def _median(function: Any, skips_nan: bool) -> None:
    @implements_unless_known(function)
    def median(
        a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
    ) -> Any:
        slices = _Slices(a, axis, skips_nan)
        dtype = F64 if slices.dtype.kind in "biu" else slices.dtype
        middle = slices.ranked((slices.count - 1) // 2, slices.count // 2)
        low, high = (x.astype(dtypes.widened(dtype)) for x in middle)
        mean = np.where(slices.count % 2 == 1, low, (low + high) / 2)
        return slices.finished(mean, dtype, keepdims)


def _result_dtype(function: Any, dtype: DType, q: Any, method: str) -> DType:
    """NumPy is asked, since its answer has changed between versions."""
    model = operands.python_type(q)() if operands.is_weak(q) else np.zeros((1,) * q.ndim, q.dtype)
    try:
        return dtypes.canonical(function(np.ones(2, dtype), model, method=method).dtype)
    except TypeError as error:
        message = f"np.{function.__name__} does not take {dtype} values and {describe(q)}"
        raise TraceError(message, fix=str(error)) from None


def _quantile(function: Any, whole: int, skips_nan: bool) -> None:
    @implements_unless_known(function)
    def quantile(
        a: Any, q: Any, axis: Any = None, *, overwrite_input: bool = False, method: str = "linear",
        keepdims: bool = False,
    ) -> Any:  # fmt: skip
        if method not in _POSITIONS:
            raise DomainError(f"there is no method {method!r}", fix=f"Use one of {[*_POSITIONS]}.")
        slices = _Slices(a, axis, skips_nan)
        dtype = _result_dtype(function, slices.dtype, as_operand(q), method)
        share = as_array(q).astype(F64) / whole
        operands.require_all(
            (share >= 0) & (share <= 1), DomainError, f"q must be from 0 to {whole}"
        )
        if not skips_nan or dtypes.kind(dtype) != "f":
            routines.require([slices.size - 1], BoundsError, "there is no quantile of no elements")
        rank = len(slices.shape)
        position = _POSITIONS[method](slices.count, as_array(share)[(..., *[None] * rank)])
        below = np.floor(position)
        if method in _CHOOSERS or dtypes.kind(dtype) != "f":
            return slices.finished(slices.ranked(below)[0], dtype, keepdims)
        (low, high), part = slices.ranked(below, below + 1), position - below
        gap = high - low
        between = np.where(part < 0.5, low + gap * part, high - gap * (1 - part))
        return slices.finished(between, dtype, keepdims)


_median(np.median, skips_nan=False)
_median(np.nanmedian, skips_nan=True)
_quantile(np.quantile, 1, skips_nan=False)
_quantile(np.nanquantile, 1, skips_nan=True)
_quantile(np.percentile, 100, skips_nan=False)
_quantile(np.nanpercentile, 100, skips_nan=True)
