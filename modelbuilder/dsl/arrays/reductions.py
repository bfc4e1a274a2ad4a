"""Reductions and running totals."""

import functools
import math
from typing import Any

import numpy as np

from ...errors import ShapeError, TraceError, UnsupportedError
from ...ir import combiners, dtypes, routines, scalar_ops, scf, structured, symbolic, trace
from ...ir.dtypes import BOOL, I64, DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.trace import emit
from ..core import hooks, operands, selections
from ..core.dispatch import display_name, implements
from ..core.operands import as_array, as_axes, as_axis
from ..core.values import Tensor, Vector, describe, from_index, from_reg
from . import creation, elementwise, shapes

# The ufuncs whose reduce and accumulate may take the elements in any grouping.
_ASSOCIATIVE = {"logaddexp", *(x.ufunc.__name__ for x in combiners.COMBINERS.values())}
_ON_BOOL = {"logical_and": "minimum", "logical_or": "maximum", "logical_xor": "bitwise_xor"}


def _identity(combine: str, dtype: DType) -> Any:
    if combine == "logaddexp":
        return -math.inf
    if not combiners.has_combiner(combine, dtype):
        raise UnsupportedError(f"this form of np.{combine}.reduce is not supported on {dtype}")
    return combiners.for_ufunc(combine, dtype).identity(dtype)


def values_of(a: Any) -> Any:
    return a if isinstance(a, Vector) else as_array(a)


def _axes(a: Any, axis: Any) -> list[int]:
    return [] if not a.ndim and axis in (0, -1) else as_axes(axis, a.ndim)


def count(a: Any, axis: Any) -> symbolic.Index:
    return symbolic.product(a._shape[i] for i in _axes(a, axis))


def reduce(
    a: Any, combine: str, axis: Any, keepdims: bool, dtype: DType, initial: Any = None,
    where: Any = True,
) -> Any:  # fmt: skip
    """Combines the elements of `a`, as `dtype`, along the axes."""
    axes, work = _axes(a, axis), dtypes.widened(dtype)
    if where is not True:
        neutral = dtype.type(_identity(combine, work))
        a = values_of(np.where(shapes.broadcast_to(where, a.shape), a.astype(dtype), neutral))
    if (origin := selections.origin_of(a)) and origin.axis in axes:
        along = origin.source_axes(axes)
        whole = reduce(origin.source, combine, along, False, dtype, initial, origin.where)
        return shapes.expand_dims(whole, axes) if keepdims else whole
    kept = [i for i in range(a.ndim) if i not in axes]
    shape = tuple(a._shape[i] for i in kept)
    first = _identity(combine, work) if initial is None else initial
    start = operands.to_reg(first, dtype).cast(work)
    rule = scalar_ops.RULES[combine]
    if isinstance(a, Vector):
        if not combiners.has_combiner(combine, work):
            raise UnsupportedError(f"np.{combine}.reduce is not supported on vectors")
        total = start.broadcast(shape)
        kind = ir.Attribute.parse(f"#vector.kind<{combiners.for_ufunc(combine, work).vector_kind}>")
        sources = [a._reg.cast(dtype).cast(work).value, total.value]
        dims = ir.DenseI64ArrayAttr.get(sorted(axes))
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
        result = result._laid_out_like(a) if len(shape) > 1 else result
    if work != dtype:
        result = result.astype(dtype)
    return (
        shapes.expand_dims(result, axes)
        if keepdims and axes
        else operands.scalar_if_no_axes(result)
    )


def _total_dtype(a: Any, dtype: Any, out_dtype: Any = None) -> DType:
    if dtype is not None:
        return dtypes.canonical(dtype)
    if out_dtype is not None:
        return operands.result_type(a, out_dtype)
    return {"b": I64, "i": I64, "u": dtypes.U64}.get(a.dtype.kind, a.dtype)


def _total(function: Any, combine: str) -> None:
    @implements(function)
    def total(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None,
        where: Any = True, out_dtype: Any = None,
    ) -> Any:  # fmt: skip
        a = values_of(a)
        return reduce(a, combine, axis, keepdims, _total_dtype(a, dtype, out_dtype), initial, where)


def require_elements(a: Any, axis: Any, what: str) -> None:
    message = f"the {what} of no elements is undefined: {routines.literal(describe(a))}"
    routines.require([a._shape[i] - 1 for i in _axes(a, axis)], ShapeError, message)


def _is_extreme(a: Any, combine: str, axis: Any) -> Any:
    """Where the extreme is. Complex numbers go by their real parts first, and any NaN wins."""

    def extreme(x: Any, **options: Any) -> Any:
        return _ufunc_reduce(getattr(np, combine), x, axis, keepdims=True, **options)

    if a.dtype.kind != "c":
        return (a == extreme(a)) | (a != a)
    real, imag = np.where(a != a, math.nan, a.real), a.imag.copy()
    ties = real == extreme(real)
    best = extreme(imag, where=ties, initial=_identity(combine, imag.dtype))
    return (ties & (imag == best)) | (a != a)


def _complex_extreme(a: Any, combine: str, axis: Any, keepdims: bool) -> Any:
    axes = _axes(a, axis)
    lines = np.moveaxis(a, axes, range(-len(axes), 0))
    lines = lines.reshape(*lines.shape[: a.ndim - len(axes)], from_index(count(a, axis)))
    at = (np.argmax if combine == "maximum" else np.argmin)(lines, -1, keepdims=True)
    best = np.take_along_axis(lines, at, -1)[..., 0]
    return shapes.expand_dims(best, axes) if keepdims else operands.scalar_if_no_axes(best)


def _extreme(functions: list[Any], arg_function: Any, combine: str) -> None:
    @implements(*functions)
    def extreme(
        a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True,
        out_dtype: Any = None,
    ) -> Any:  # fmt: skip
        options = {"keepdims": keepdims, "initial": initial, "where": where, "out_dtype": out_dtype}
        return _ufunc_reduce(getattr(np, combine), a, axis, **options)

    @implements(arg_function)
    def arg_extreme(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        # The first position that holds the extreme. If that is NaN, only NaNs match.
        a = values_of(a)
        axis = None if axis is None or not a.ndim else as_axis(axis, a.ndim)
        matches = _is_extreme(a, combine, axis)
        strides = symbolic.row_major_strides(a._shape)
        if axis is not None:
            strides = tuple(int(i == axis) for i in range(a.ndim))
        size = count(a, axis)  # narrow positions fit twice as many in a vector
        dtype = dtypes.I32 if symbolic.is_nonnegative(2**31 - 1 - size) else I64
        positions = creation.from_function(
            a._shape, dtype, lambda *at: symbolic.to_reg(symbolic.dot(at, strides))
        )
        candidates = values_of(elementwise.where(matches, positions, np.iinfo(dtype).max))
        return reduce(candidates, "minimum", axis, keepdims, dtype).astype(I64, copy=False)


def _truth(function: Any, combine: str) -> None:
    @implements(function)
    def truth(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
        return reduce(values_of(a), combine, axis, keepdims, BOOL, where=where)


def _scan(function: Any, combine: str) -> None:
    @implements(function)
    def scan(a: Any, axis: Any = None, dtype: Any = None, *, out_dtype: Any = None) -> Any:
        a, axis = operands.with_axis(a, axis)
        dtype = _total_dtype(a, dtype, out_dtype)
        work = dtypes.widened(dtype)
        source = a.astype(dtype, copy=False).astype(work, copy=False).value
        (value,) = routines.call_routine(
            "scan", [source], [source.type], axis=axis, combine=combine
        )
        return Tensor._of(value, a._shape, work).astype(dtype, copy=False)


_total(np.sum, "add")
_total(np.prod, "multiply")
_extreme([np.max, np.amax], np.argmax, "maximum")
_extreme([np.min, np.amin], np.argmin, "minimum")
_truth(np.any, "maximum")
_truth(np.all, "minimum")
_scan(np.cumsum, "add")
_scan(np.cumprod, "multiply")


@implements(np.cumulative_sum)
def _cumulative_sum(
    x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False,
    out_dtype: Any = None,
) -> Any:  # fmt: skip
    if axis is None and x.ndim > 1:
        raise ShapeError(f"np.cumulative_sum needs an axis for {describe(x)}")
    totals = np.cumsum(x, axis, _total_dtype(x, dtype, out_dtype))
    along = as_axis(axis or 0, totals.ndim)
    return (
        np.pad(totals, [(int(i == along), 0) for i in range(totals.ndim)])
        if include_initial
        else totals
    )


def _associative(
    ufunc: np.ufunc, method: str, a: Any, dtype: Any, out_dtype: Any
) -> tuple[str, DType]:
    """The way of combining that `ufunc` stands for, and the dtype of its result."""
    name = ufunc.__name__
    if name in _ON_BOOL:
        return _ON_BOOL[name], BOOL
    if name not in _ASSOCIATIVE:
        raise UnsupportedError(f"{display_name(ufunc)}.{method} is not supported in a kernel")
    if dtype is None and out_dtype is not None:
        dtype = operands.result_type(a, out_dtype)
    try:
        return name, dtypes.canonical(ufunc.reduce(np.zeros(1, a.dtype), dtype=dtype).dtype)
    except TypeError as error:
        raise TraceError(f"np.{name} does not take {describe(a)}", fix=str(error)) from None


@hooks.ufunc_reduce.define
def _ufunc_reduce(
    ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False,
    initial: Any = None, where: Any = True, out_dtype: Any = None,
) -> Any:  # fmt: skip
    a = values_of(a)
    combine, dtype = _associative(ufunc, "reduce", a, dtype, out_dtype)
    if ufunc.identity is None and initial is None:
        if where is not True:
            raise ShapeError(f"the {combine} with where= needs initial= as well")
        require_elements(a, axis, combine)
        if dtype.kind == "c" and combine in ("maximum", "minimum"):
            return _complex_extreme(a.astype(dtype, copy=False), combine, axis, keepdims)
    return reduce(a, combine, axis, keepdims, dtype, initial, where)


@hooks.ufunc_accumulate.define
def _ufunc_accumulate(
    ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, *, out_dtype: Any = None
) -> Any:
    a = as_array(a)
    axis, dtype = as_axis(axis, a.ndim), _associative(ufunc, "accumulate", a, dtype, out_dtype)[1]
    if ufunc in (np.add, np.multiply):
        return (np.cumsum if ufunc is np.add else np.cumprod)(a, axis, dtype)
    totals = np.moveaxis(a.astype(dtype), axis, 0)
    if isinstance(size := a._shape[axis], int):
        for step in range(max(size - 1, 0).bit_length()):  # each pass doubles what a total covers
            totals[2**step :] = ufunc(totals[: -(2**step)], totals[2**step :])
    else:
        with scf.loop(1, size, around=functools.partial(trace.nested, "mb.range")) as at:
            totals[from_index(at)] = ufunc(totals[from_index(at - 1)], totals[from_index(at)])
    return np.moveaxis(totals, 0, axis)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False, out_dtype: Any = None) -> Any:
    a = a if out_dtype is None else a.astype(operands.result_type(a, out_dtype), copy=False)
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.astype(BOOL).sum(axis, keepdims=keepdims)


@implements(np.trace)
def _trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, *,
    out_dtype: Any = None,
) -> Any:  # fmt: skip
    return np.diagonal(a, offset, axis1, axis2).sum(-1, _total_dtype(a, dtype, out_dtype))


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.all(np.isclose(a, b, rtol, atol, equal_nan)).item()


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = as_array(a1), as_array(a2)
    gaps = [m - n for m, n in zip(a._shape, b._shape, strict=False) if m != n]
    if a.ndim != b.ndim or any(isinstance(gap, int) for gap in gaps):
        return False
    for axis, size in enumerate(map(symbolic.minimum, a._shape, b._shape)):
        a, b = a._sliced(axis, 0, size), b._sliced(axis, 0, size)
    is_equal = np.all((a == b) | (a != a) & (b != b) & equal_nan)
    for gap in gaps:
        is_equal &= from_index(gap) == 0
    return is_equal.item()
