"""Ufuncs, operators and the other functions that work one element at a time."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import dispatch, dtypes, operands, python_numbers, routines, scalar_ops, structured
from .dispatch import implements
from .dtypes import BOOL, F64, I64, DType
from .errors import DomainError, ShapeError, TraceError, UnsupportedError
from .mlir import ir
from .operands import as_operand, is_weak, scalar_if_no_axes
from .registers import Reg
from .values import Array, Scalar, Tensor, Value, Vector, describe, from_reg

_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_REDUCTIONS = {
    "add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min,
    "logical_and": np.all, "logical_or": np.any,
}  # fmt: skip
_SCANS = {"add": np.cumsum, "multiply": np.cumprod}


def pointwise(
    element: Callable[..., Reg], inputs: Sequence[Any], as_dtypes: Sequence[DType], dtype: DType
) -> Any:
    """Broadcasts `inputs` together, converts them to `as_dtypes`, and applies `element`."""
    inputs = [scalar_if_no_axes(x) for x in inputs]
    if any(isinstance(x, Vector) for x in inputs):
        return _on_vectors(element, inputs, as_dtypes, dtype)
    arrays = [x for x in inputs if isinstance(x, Array)]
    shape = operands.broadcast_shapes(arrays)
    # Converting a scalar may need a check, and checks stay outside the body.
    pairs = [
        (operands.to_reg(x, as_dtype) if isinstance(x, Scalar) else x, as_dtype)
        for x, as_dtype in zip(inputs, as_dtypes, strict=True)
    ]
    pairs = [(x if isinstance(x, Reg | Array) else operands.to_number(x, t), t) for x, t in pairs]

    def body(*elements: Reg) -> Reg:
        remaining = iter(elements)
        regs = [next(remaining) if isinstance(x, Array) else x for x, _ in pairs]
        regs = [reg if isinstance(reg, Reg) else Reg.of(reg, reg.dtype) for reg in regs]
        return element(*map(Reg.cast, regs, as_dtypes)).cast(dtype)

    if not arrays:
        return Scalar(body())
    sources = [operands.aligned(array, len(shape)) for array in arrays]
    result = Tensor._of(structured.tabulate(shape, dtype, sources, body), shape, dtype)
    result._cell.row_major = all(x._cell.row_major and not x._view.is_transposed for x in arrays)
    return result


def _on_vectors(
    element: Callable[..., Reg], inputs: Sequence[Any], as_dtypes: Sequence[DType], dtype: DType
) -> Any:
    if any(t.kind == "c" for t in (*as_dtypes, dtype)):
        raise UnsupportedError("vectors cannot hold complex numbers")
    inputs = [_constant_vector(x) if isinstance(x, Array) else x for x in inputs]
    shape: Any = operands.broadcast_shapes([x for x in inputs if isinstance(x, Vector)])
    regs = [reg.broadcast(shape) for reg in map(operands.to_reg, inputs, as_dtypes)]
    return from_reg(element(*regs).cast(dtype))


def _constant_vector(array: Array) -> Vector:
    known = array._demand("Mixing an array with a vector", "Load it with mb.vector.load.")
    stored = dtypes.widened(array.dtype)
    type_ = ir.VectorType.get(known.shape, dtypes.element_type(stored))
    return Vector(Reg(structured.dense(known.astype(stored), type_), stored).cast(array.dtype))


def _loop_dtypes(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any) -> list[DType]:
    """The dtypes of the loop that NumPy would pick: the inputs', then the result's."""
    types: list[Any] = [operands.python_type(x) if is_weak(x) else x.dtype for x in inputs]
    types = [BOOL if type_ is bool else type_ for type_ in types]
    if ufunc.__name__ in _COMPARISONS and any(type_ is int for type_ in types):
        # A Python int is compared by its value, even one that the other's dtype cannot hold.
        if all(type_ is int or getattr(type_, "kind", "f") in "biu" for type_ in types):
            types = [_exact_dtype(x, other) for x, other in (inputs, inputs[::-1])]
    if ufunc.__name__.startswith("logical_"):
        return [BOOL] * (ufunc.nin + 1)
    signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    try:
        resolved = ufunc.resolve_dtypes((*types, None), **signature)  # type: ignore[arg-type]
    except TypeError as error:
        listed = " and ".join(map(describe, inputs))
        raise TraceError(f"np.{ufunc.__name__} does not take {listed}", fix=str(error)) from None
    return [dtypes.canonical(found) for found in resolved]


def _exact_dtype(x: Any, other: Any) -> DType:
    if not operands.is_python_number(x):
        return x.dtype  # type: ignore[no-any-return]
    for dtype in (getattr(other, "dtype", I64), I64, dtypes.U64):
        if dtypes.is_integer(dtype) and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
            return dtype
    return F64


def apply(ufunc: np.ufunc, *inputs: Any, dtype: Any = None) -> Any:
    """Calls a ufunc on traced values."""
    name = ufunc.__name__
    if ufunc in dispatch.IMPLEMENTATIONS:
        return dispatch.call(ufunc, *inputs, **({} if dtype is None else {"dtype": dtype}))
    if name not in scalar_ops.RULES:
        return dispatch.call("fold", ufunc, f"np.{name}", inputs, {})
    arguments = [as_operand(x) for x in inputs]
    *as_dtypes, result = _loop_dtypes(ufunc, arguments, dtype)
    rule = _power_rule(arguments[1], result) if name == "power" else scalar_ops.RULES[name]

    def element(*regs: Reg) -> Reg:
        return rule(*(reg.cast(dtypes.widened(reg.dtype)) for reg in regs))

    return pointwise(element, arguments, as_dtypes, result)


def _power_rule(exponent: Any, dtype: DType) -> Callable[..., Reg]:
    is_static = not isinstance(exponent, Value)
    if dtype.kind == "i":
        message = "integers cannot be raised to negative integer powers"
        if is_static and exponent < 0:
            raise DomainError(message)
        if not is_static and exponent.dtype.kind == "i":
            routines.check(operands.to_reg(np.all(exponent >= 0), BOOL), DomainError, message)
    if is_static:
        if exponent in range(5) or dtypes.is_integer(dtype):
            return lambda x, _: scalar_ops.constant_power(x, int(exponent.real))
        if exponent in (0.5, -1):
            return lambda x, _: scalar_ops.RULES["sqrt" if exponent == 0.5 else "reciprocal"](x)
    return scalar_ops.power


@implements("operator")
def _operator(ufunc: np.ufunc, *inputs: Any) -> Any:
    if all(map(is_weak, inputs)):
        return python_numbers.apply(ufunc, inputs, apply)
    if any(getattr(x, "__array_ufunc__", 0) is None for x in inputs):
        return NotImplemented
    base, *rest = inputs
    if ufunc is np.power and isinstance(base, Array) and type(rest[0]) is int and rest[0] == 2:
        return apply(np.square, base)  # NumPy's shortcut, whose dtype differs for bool
    return apply(ufunc, *inputs)


@implements("ufunc")
def _ufunc_method(ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    name = ufunc.__name__
    outs, mask = kwargs.pop("out", (None,)), kwargs.pop("where", True)
    if method == "outer":
        left, right = map(operands.as_array, args)
        method, args = "__call__", (left[(..., *[None] * right.ndim)], right)
    if (
        method == "__call__"
        and kwargs.keys() <= {"dtype"}
        and (mask is True or outs[0] is not None)
    ):
        result = apply(ufunc, *args, **kwargs)
        if all(out is None for out in outs):
            return result
        stored = tuple(
            map(_store, outs, result if ufunc.nout > 1 else [result], [mask] * len(outs))
        )
        return stored if ufunc.nout > 1 else stored[0]
    if method == "at":
        return dispatch.call("ufunc.at", ufunc, *args)
    table = {"reduce": _REDUCTIONS, "accumulate": _SCANS}.get(method, {})
    if name in table and mask is True:
        return dispatch.call(table[name], *args, out=outs[0], **{"axis": 0, **kwargs})
    arguments = [*kwargs, *(["where"] if mask is not True else [])]
    detail = f" with {', '.join(arguments)}=" if method == "__call__" else f".{method}"
    raise UnsupportedError(f"np.{name}{detail} is not supported in a kernel")


@implements("out=")
def _store(out: Any, result: Any, mask: Any = True) -> Any:
    if out is None or result is NotImplemented:
        return result
    if not isinstance(out, Array):
        raise TraceError(
            f"cannot store a traced result in {describe(out)}, which is not a traced array",
            fix="Make it with mb.zeros, mb.empty or mb.asarray.",
        )
    if not np.can_cast(dtypes.widened(result.dtype), dtypes.widened(out.dtype), "same_kind"):
        fix = "Convert with .astype, or assign to a new name."
        raise TraceError(f"cannot store {describe(result)} in {describe(out)}", fix=fix)
    if result.ndim > out.ndim:
        raise ShapeError(f"cannot store {describe(result)} in {describe(out)}")
    out[...] = result if mask is True else where(mask, astype(result, out.dtype), out)
    return out


@implements(np.divmod)
def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return apply(np.floor_divide, a, b), apply(np.remainder, a, b)


def _like_numpy(x: Any, result: Any) -> Any:
    """Some functions keep an array with no axes as an array."""
    return operands.as_array(result) if isinstance(x, Array) else result


@implements(np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    x, dtype = as_operand(x), dtypes.canonical(dtype)
    if isinstance(x, Array) and x.dtype == dtype:
        return np.copy(x) if copy else x
    return _like_numpy(x, pointwise(lambda reg: reg, [x], [dtype], dtype))


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None or y is None:
        return dispatch.call("fold", np.nonzero, "np.where with one argument", [condition], {})
    condition, x, y = map(as_operand, (condition, x, y))
    dtype = operands.result_type(x, y)
    return pointwise(Reg.select, [condition, x, y], [BOOL, dtype, dtype], dtype)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = a = as_operand(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if dtypes.is_integer(dtype := operands.result_type(a)):  # a Python int may be out of range
        low = None if type(low) is int and low <= np.iinfo(dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(dtype).max else high
    limits = [
        (f, as_operand(x)) for f, x in ((np.maximum, low), (np.minimum, high)) if x is not None
    ]
    result = astype(a, operands.result_type(a, *(limit for _, limit in limits)))
    for ufunc, limit in limits:
        result = apply(ufunc, result, limit)
    return result


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    decimals = operator.index(decimals)
    if dtypes.is_integer(a.dtype) and decimals >= 0:
        return +a
    if a.dtype.kind == "c":
        parts = [_round(a.real, decimals), _round(a.imag, decimals)]
        return pointwise(Reg.complex, parts, [parts[0].dtype] * 2, a.dtype)
    if not decimals:
        return np.rint(a)
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return astype(rounded, a.dtype, copy=False)


def _complex_part(x: Any, part: Callable[[Reg], Reg]) -> Any:
    result = _like_numpy(x, pointwise(part, [x], [x.dtype], dtypes.real_part(x.dtype)))
    if isinstance(x, Array):  # NumPy gives a view, which we can only imitate while both are read
        result._cell.read_only = "the real or imaginary part of a complex array"
        x._cell.maybe_views.append(result._cell)
    return result


@implements(np.real)
def _real(x: Any) -> Any:
    return _complex_part(x, lambda reg: reg.real) if x.dtype.kind == "c" else x


@implements(np.imag)
def _imag(x: Any) -> Any:
    return _complex_part(x, lambda reg: reg.imag) if x.dtype.kind == "c" else np.zeros_like(x)


@implements(np.angle)
def _angle(z: Any) -> Any:
    return np.arctan2(z.imag, z.real)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind not in "fc":
        return np.copy(x)
    if x.dtype.kind == "c":
        raise UnsupportedError("np.nan_to_num is not supported on complex numbers")
    largest = np.finfo(x.dtype).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    finite = where(np.isinf(x), where(x > 0, high, low), x)
    return astype(where(np.isnan(x), nan, finite), x.dtype, copy=False)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = as_operand(a), as_operand(b)
    b = b if is_weak(b) else astype(b, operands.result_type(b, 1.0), copy=False)
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements("item")
def _item(x: Any) -> Scalar:
    if any(size != 1 for size in x._shape):
        raise ShapeError(f".item() needs a single element, not {describe(x)}")
    dtype = {"b": BOOL, "f": F64, "c": dtypes.C128}.get(dtypes.kind(x.dtype), I64)
    if x.dtype == dtypes.U64:
        raise UnsupportedError(".item() is not supported on uint64", fix="Use .astype(int) first.")
    return Scalar(operands.to_reg(x[(0,) * x.ndim], dtype), weak=True)
