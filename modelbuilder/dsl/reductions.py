"""Reductions and running totals."""

import math
from typing import Any

import numpy as np

from . import creation, dtypes, elementwise, operands, routines, scalar_ops, structured, symbolic
from .dispatch import implements
from .dtypes import BOOL, F64, I64, DType
from .errors import ShapeError, UnsupportedError
from .mlir import ir
from .operands import as_array, as_axes, as_axis
from .registers import Reg
from .trace import emit
from .values import Tensor, Vector, describe, from_index, from_reg

# MLIR's name for each way of combining, by dtype kind.
_VECTOR_KINDS = {
    "add": {"b": "or", "i": "add", "u": "add", "f": "add"},
    "multiply": {"b": "and", "i": "mul", "u": "mul", "f": "mul"},
    "maximum": {"b": "or", "i": "maxsi", "u": "maxui", "f": "maximumf"},
    "minimum": {"b": "and", "i": "minsi", "u": "minui", "f": "minimumf"},
}


def _identity(combine: str, dtype: DType) -> Any:
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    if dtype.kind == "c":
        raise UnsupportedError(f"the {combine} of complex numbers is not supported")
    low, high = (-math.inf, math.inf) if dtype != BOOL else (False, True)
    if dtypes.is_integer(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return low if combine == "maximum" else high


def _values(a: Any) -> Any:
    return a if isinstance(a, Vector) else as_array(a)


def _axes(a: Any, axis: Any) -> list[int]:
    return [] if not a.ndim and axis in (0, -1) else as_axes(axis, a.ndim)


def _count(a: Any, axis: Any) -> symbolic.Index:
    return symbolic.product(a._shape[i] for i in _axes(a, axis))


def reduce(
    a: Any, combine: str, axis: Any, keepdims: bool, dtype: DType, initial: Any = None
) -> Any:
    """Combines the elements of `a`, as `dtype`, along the axes."""
    axes, work = _axes(a, axis), dtypes.widened(dtype)
    kept = [i for i in range(a.ndim) if i not in axes]
    shape = tuple(a._shape[i] for i in kept)
    first = _identity(combine, work) if initial is None else initial
    start = operands.to_reg(first, dtype).cast(work)
    rule = scalar_ops.RULES[combine]
    if isinstance(a, Vector):
        total = start.broadcast(shape)
        kind = ir.Attribute.parse(f"#vector.kind<{_VECTOR_KINDS[combine][dtypes.kind(work)]}>")
        sources, dims = (
            [a._reg.cast(dtype).cast(work).value, total.value],
            ir.DenseI64ArrayAttr.get(sorted(axes)),
        )
        value = emit(
            "vector.multi_reduction", sources, total.value.type, kind=kind, reduction_dims=dims
        )
        result: Any = from_reg(Reg(value, work))
    else:
        value = structured.accumulate(
            a._shape,
            [a._operand()],
            kept,
            start,
            lambda x, total: rule(total, x.cast(dtype).cast(work)),
        )
        result = Tensor._of(value, shape, work)
        result._cell.row_major = (a._cell.row_major and not a._view.is_transposed) or len(shape) < 2
    if work != dtype:
        result = result.astype(dtype)
    return np.expand_dims(result, axes) if keepdims and axes else operands.scalar_if_no_axes(result)


def _total_dtype(a: Any, dtype: Any) -> DType:
    if dtype is not None:
        return dtypes.canonical(dtype)
    return {"b": I64, "i": I64, "u": dtypes.U64}.get(a.dtype.kind, a.dtype)


def _total(function: Any, combine: str) -> None:
    @implements(function)
    def total(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None,
        where: Any = True,
    ) -> Any:  # fmt: skip
        a = _values(a)
        if where is not True:
            a = np.where(
                np.broadcast_to(where, a.shape), a, a.dtype.type(_identity(combine, a.dtype))
            )
        return reduce(a, combine, axis, keepdims, _total_dtype(a, dtype), initial)


def _extreme(functions: list[Any], arg_function: Any, combine: str) -> None:
    @implements(*functions)
    def extreme(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Any:
        a = _values(a)
        if initial is None:
            message = f"the {combine} of no elements is undefined: {routines.literal(describe(a))}"
            routines.require([a._shape[i] - 1 for i in _axes(a, axis)], ShapeError, message)
        return reduce(a, combine, axis, keepdims, a.dtype, initial)

    @implements(arg_function)
    def arg_extreme(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        # The first position that holds the extreme. If that is NaN, only NaNs match.
        a = _values(a)
        axis = None if axis is None or not a.ndim else as_axis(axis, a.ndim)
        strides = symbolic.row_major_strides(a._shape)
        if axis is not None:
            strides = tuple(int(i == axis) for i in range(a.ndim))
        positions = creation.from_function(
            a._shape, I64, lambda *at: symbolic.to_reg(symbolic.dot(at, strides))
        )
        matches = (a == extreme(a, axis, keepdims=True)) | (a != a)
        candidates = _values(elementwise.where(matches, positions, np.iinfo(I64).max))
        return reduce(candidates, "minimum", axis, keepdims, I64)


def _truth(function: Any, combine: str) -> None:
    @implements(function)
    def truth(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        return reduce(_values(a), combine, axis, keepdims, BOOL)


def _scan(function: Any, combine: str) -> None:
    @implements(function)
    def scan(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        a = as_array(a) if axis is not None and a.ndim else as_array(a).reshape(-1)
        dtype = _total_dtype(a, dtype)
        work = dtypes.widened(dtype)
        source = a.astype(dtype, copy=False).astype(work, copy=False).value
        options = {"axis": as_axis(axis or 0, a.ndim), "combine": combine}
        (value,) = routines.call_routine("scan", [source], [source.type], **options)
        return Tensor._of(value, a._shape, work).astype(dtype, copy=False)


_total(np.sum, "add")
_total(np.prod, "multiply")
_extreme([np.max, np.amax], np.argmax, "maximum")
_extreme([np.min, np.amin], np.argmin, "minimum")
_truth(np.any, "maximum")
_truth(np.all, "minimum")
_scan(np.cumsum, "add")
_scan(np.cumprod, "multiply")


def _mean_dtype(a: Any, dtype: Any) -> DType:
    return (
        dtypes.canonical(dtype) if dtype is not None else F64 if a.dtype.kind in "biu" else a.dtype
    )


@implements(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = _values(a)
    dtype = _mean_dtype(a, dtype)
    total = reduce(a, "add", axis, keepdims, dtypes.widened(dtype))
    return np.divide(total, from_index(_count(a, axis))).astype(dtype, copy=False)


def _variance(a: Any, axis: Any, dtype: DType, ddof: Any, keepdims: bool) -> Any:
    work = dtypes.widened(dtype)
    deviation = a - _mean(a, axis, work, keepdims=True)
    squares = np.square(deviation.real)
    if deviation.dtype.kind == "c":
        squares = squares + np.square(deviation.imag)
    total = reduce(_values(squares), "add", axis, keepdims, dtypes.real_part(work))
    return total / np.maximum(from_index(_count(a, axis)) - ddof, 0.0).astype(total.dtype)


def _spread(function: Any, finish: np.ufunc) -> None:
    @implements(function)
    def spread(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
    ) -> Any:
        a = _values(a)
        dtype = _mean_dtype(a, dtype)
        result = finish(_variance(a, axis, dtype, ddof, keepdims))
        return result.astype(dtypes.real_part(dtype), copy=False)


_spread(np.var, np.positive)
_spread(np.std, np.sqrt)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.astype(BOOL).sum(axis, keepdims=keepdims)


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.all(np.isclose(a, b, rtol, atol, equal_nan))
