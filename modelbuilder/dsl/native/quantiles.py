"""Medians and quantiles, read from sorted rows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import BoundsError, DomainError, TraceError
from ...ir import dtypes, routines, symbolic
from ...ir.dtypes import BOOL, F64, I64, DType
from ..arrays import creation
from ..arrays.fallback import implements_unless_known
from ..core import dispatch, operands
from ..core.operands import as_array, as_axes, as_operand
from ..core.values import describe, from_index
from .sorting import sort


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


class _Ranked:
    """The sorted values of each slice that is reduced, and how many of them count."""

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        array = as_array(a)
        self._axes, self.dtype = as_axes(axis, array.ndim), array.dtype
        kept = [i for i in range(array.ndim) if i not in self._axes]
        shape = [array.shape[i] for i in kept]
        self.size = symbolic.product(array._shape[i] for i in self._axes)
        rows = array.transpose([*kept, *self._axes]).reshape((*shape, from_index(self.size)))
        self._rows = sort(rows)
        if not symbolic.is_nonnegative(self.size - 1):  # so that there is always one to read
            self._rows = np.append(self._rows, creation.zeros((*shape, 1), self.dtype), -1)
        self.count: Any = from_index(self.size)
        if skips_nan and self.dtype.kind not in "biu":
            self.count = (rows == rows).sum(-1)

    def __getitem__(self, position: Any) -> Any:
        """The value at a position in each row. Further leading axes give several."""
        inside = np.maximum(np.minimum(position, self.count - 1), 0).astype(I64)
        *shape, _ = self._rows.shape
        if not np.ndim(inside):
            return self._rows[(*[slice(None)] * len(shape), inside)]
        return self._rows[(*dispatch.call(np.indices, shape, sparse=True), inside)]

    def finished(self, result: Any, dtype: DType, keepdims: bool) -> Any:
        if dtypes.kind(dtype) in "fc":
            result = np.where(self.count == 0, math.nan, result)
        if self.dtype.kind not in "biu":
            last = self[self.count - 1]
            result = np.where(last == last, result, last)
        extra = result.ndim - (self._rows.ndim - 1)
        result = result.astype(dtype, copy=False)
        return np.expand_dims(result, [extra + i for i in self._axes]) if keepdims else result


def _median(function: Any, skips_nan: bool) -> None:
    @implements_unless_known(function)
    def median(
        a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
    ) -> Any:
        ranked = _Ranked(a, axis, skips_nan)
        dtype = F64 if ranked.dtype.kind in "biu" else ranked.dtype
        middle = ((ranked.count - 1) // 2, ranked.count // 2)
        low, high = (ranked[at].astype(dtypes.widened(dtype)) for at in middle)
        mean = np.where(ranked.count % 2 == 1, low, (low + high) / 2)
        return ranked.finished(mean, dtype, keepdims)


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
        ranked = _Ranked(a, axis, skips_nan)
        dtype = _result_dtype(function, ranked.dtype, as_operand(q), method)
        share = as_array(q).astype(F64) / whole
        is_sound = operands.to_reg(np.all((share >= 0) & (share <= 1)), BOOL)
        routines.check(is_sound, DomainError, f"q must be from 0 to {whole}")
        if not skips_nan or dtypes.kind(dtype) != "f":
            routines.require([ranked.size - 1], BoundsError, "there is no quantile of no elements")
        rank = ranked[0].ndim
        position = _POSITIONS[method](ranked.count, as_array(share)[(..., *[None] * rank)])
        below = np.floor(position)
        if method in _CHOOSERS or dtypes.kind(dtype) != "f":
            return ranked.finished(ranked[below], dtype, keepdims)
        low, high, part = ranked[below], ranked[below + 1], position - below
        gap = high - low
        between = np.where(part < 0.5, low + gap * part, high - gap * (1 - part))
        return ranked.finished(between, dtype, keepdims)


_median(np.median, skips_nan=False)
_median(np.nanmedian, skips_nan=True)
_quantile(np.quantile, 1, skips_nan=False)
_quantile(np.nanquantile, 1, skips_nan=True)
_quantile(np.percentile, 100, skips_nan=False)
_quantile(np.nanpercentile, 100, skips_nan=True)
