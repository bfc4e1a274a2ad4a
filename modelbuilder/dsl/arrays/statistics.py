"""Means, spreads, and the reductions that skip NaN."""

import math
from typing import Any

import numpy as np

from ...errors import DivisionError, DomainError, ShapeError, UnsupportedError
from ...ir import dtypes
from ...ir.dtypes import F64, DType
from ..core import dispatch, operands
from ..core.dispatch import implements
from ..core.operands import as_array
from ..core.values import describe, from_index
from . import shapes
from .reductions import count, reduce, values_of


def _mean_dtype(a: Any, dtype: Any, out_dtype: Any = None) -> DType:
    if dtype is not None:
        return dtypes.canonical(dtype)
    dtype = F64 if a.dtype.kind in "biu" else a.dtype
    return operands.result_type(dtype, dtype if out_dtype is None else out_dtype)


def _count(a: Any, axis: Any, keepdims: bool, where: Any, dtype: DType) -> Any:
    if where is True:
        return from_index(count(a, axis))
    counts = shapes.broadcast_to(where, a.shape).sum(axis, keepdims=keepdims)
    return counts.astype(dtypes.real_part(dtype))


@implements(np.mean)
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True,
    out_dtype: Any = None,
) -> Any:  # fmt: skip
    a = values_of(a)
    dtype = _mean_dtype(a, dtype, out_dtype)
    total = reduce(a, "add", axis, keepdims, dtypes.widened(dtype), where=where)
    mean = np.divide(total, _count(a, axis, keepdims, where, total.dtype))
    return mean.astype(dtype, copy=False)


def _variance(a: Any, axis: Any, dtype: DType, ddof: Any, keepdims: bool, where: Any) -> Any:
    work = dtypes.widened(dtype)
    deviation = a - _mean(a, axis, work, keepdims=True, where=where)
    squares = np.square(deviation.real)
    if deviation.dtype.kind == "c":
        squares = squares + np.square(deviation.imag)
    total = reduce(values_of(squares), "add", axis, keepdims, dtypes.real_part(work), where=where)
    freedom = np.maximum(_count(a, axis, keepdims, where, work) - ddof, 0.0)
    return total / freedom.astype(total.dtype)


def _spread(function: Any, skipping_nan: Any, finish: np.ufunc) -> None:
    @implements(function)
    def spread(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False,
        where: Any = True, out_dtype: Any = None,
    ) -> Any:  # fmt: skip
        a = values_of(a)
        dtype = _mean_dtype(a, dtype, out_dtype)
        result = finish(_variance(a, axis, dtype, ddof, keepdims, where))
        return result.astype(dtypes.real_part(dtype), copy=False)

    @implements(skipping_nan)
    def nan_spread(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False,
        out_dtype: Any = None,
    ) -> Any:  # fmt: skip
        dtype = _mean_dtype(a, dtype, out_dtype)
        result = spread(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=a == a)
        if a.dtype.kind in "biu":
            return result
        return np.where((a == a).sum(axis, keepdims=keepdims) > ddof, result, math.nan)


_spread(np.var, np.nanvar, np.positive)
_spread(np.std, np.nanstd, np.sqrt)


@implements(np.nanmean)
def _nanmean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out_dtype: Any = None
) -> Any:
    return _mean(a, axis, dtype, keepdims=keepdims, where=a == a, out_dtype=out_dtype)


def _replace_nan(a: Any, value: Any) -> Any:
    return a if a.dtype.kind in "biu" else np.where(a == a, a, a.dtype.type(value))


def _nan_total(function: Any, plain: Any, neutral: int) -> None:
    @implements(function)
    def total(a: Any, *args: Any, out_dtype: Any = None, **kwargs: Any) -> Any:
        return dispatch.call(plain, _replace_nan(a, neutral), *args, out_dtype=out_dtype, **kwargs)


def _nan_extreme(function: Any, arg_function: Any, plain: Any, worst: float) -> None:
    @implements(function)
    def extreme(a: Any, axis: Any = None, *, keepdims: bool = False, out_dtype: Any = None) -> Any:
        options = {"keepdims": keepdims, "out_dtype": out_dtype}
        best = dispatch.call(
            np.max if worst < 0 else np.min, _replace_nan(a, worst), axis, **options
        )
        if a.dtype.kind in "biu":
            return best
        return np.where((a == a).any(axis, keepdims=keepdims), best, a.dtype.type(math.nan))

    @implements(arg_function)
    def arg_extreme(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        operands.require_all(
            np.any(a == a, axis), DomainError, f"np.{arg_function.__name__} met only NaN"
        )
        return plain(_replace_nan(a, worst), axis, keepdims=keepdims)


_nan_total(np.nansum, np.sum, 0)
_nan_total(np.nanprod, np.prod, 1)
_nan_total(np.nancumsum, np.cumsum, 0)
_nan_total(np.nancumprod, np.cumprod, 1)
_nan_extreme(np.nanmax, np.nanargmax, np.argmax, -math.inf)
_nan_extreme(np.nanmin, np.nanargmin, np.argmin, math.inf)


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    a, weights = as_array(a), as_array(weights)
    if weights.ndim != a.ndim:
        if weights.ndim != 1 or axis is None or np.iterable(axis):
            raise ShapeError(f"the weights {describe(weights)} do not fit {describe(a)}")
        weights = weights[(..., *[None] * (a.ndim - 1 - operands.as_axis(axis, a.ndim)))]
    dtype = operands.result_type(_mean_dtype(a, None), weights)
    weights = shapes.broadcast_to(weights.astype(dtype), a.shape)
    total = weights.sum(axis, keepdims=keepdims)
    operands.require_all(total != 0, DivisionError, "the weights of np.average sum to zero")
    return (a * weights).sum(axis, keepdims=keepdims) / total


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    given = [as_array(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise ShapeError("np.cov needs arrays with at most two axes")
    if not rowvar and any(x.ndim == 2 and x._shape[0] == 1 for x in given):
        raise UnsupportedError("np.cov with rowvar=False is not supported on a single row")
    rows = np.concatenate([np.atleast_2d(x if rowvar else x.T) for x in given])
    rows = rows.astype(operands.result_type(rows, F64))
    rows -= rows.mean(1, keepdims=True)
    freedom = np.maximum(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0.0)
    products = rows @ rows.conj().T / freedom
    return products.reshape(()) if products._shape == (1, 1) else products


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = _cov(x, y, rowvar)
    if covariance.dtype.kind == "c":
        raise UnsupportedError("np.corrcoef is not supported on complex numbers")
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(covariance.diagonal())
    return np.clip(covariance / spread[:, None] / spread, -1, 1)
