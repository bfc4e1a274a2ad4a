"""Ufuncs and operators: promotion, broadcasting, and the loop over the elements."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import DomainError, ShapeError, TraceError, UnsupportedError
from ...ir import dtypes, scalar_ops, structured
from ...ir.dtypes import BOOL, F64, I64, DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ..core import broadcasting, dispatch, hooks, layouts, marks, operands, selections
from ..core.dispatch import display_name, implements
from ..core.operands import as_operand, is_weak, scalar_if_no_axes
from ..core.values import Array, Scalar, Tensor, Value, Vector, describe, form_of, from_reg
from . import python_numbers

_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_LINEAR: dict[np.ufunc, Any] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
}
_LONGEST_FORM = 8  # terms


def pointwise(
    element: Callable[..., Reg], inputs: Sequence[Any], as_dtypes: Sequence[DType], dtype: DType
) -> Any:
    """Broadcasts `inputs` together, converts them to `as_dtypes`, and applies `element`."""
    inputs = [scalar_if_no_axes(x) for x in inputs]
    if any(isinstance(x, Vector) for x in inputs):
        return _on_vectors(element, inputs, as_dtypes, dtype)
    arrays = [x for x in inputs if isinstance(x, Array)]
    shape = broadcasting.common_shape(arrays)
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
    sources = [broadcasting.aligned(array, shape) for array in arrays]
    result = Tensor._of(structured.tabulate(shape, dtype, sources, body), shape, dtype)
    selections.follow(result, inputs, functools.partial(_on_sources, element, as_dtypes, dtype))
    return result._laid_out_like(*arrays)


def _on_sources(
    element: Callable[..., Reg], as_dtypes: Sequence[DType], dtype: DType,
    mask: Array, sources: Sequence[Any], are_selected: Sequence[bool],
) -> Any:  # fmt: skip
    """`pointwise` on whole arrays, of which only what `mask` selects will be used."""

    def guarded(is_kept: Reg, *regs: Reg) -> Reg:
        # At the other elements, the function may be slow, or have a derivative of NaN.
        pairs = zip(regs, are_selected, strict=True)
        return element(*(is_kept.select(x, 0.5) if s and x.kind in "fc" else x for x, s in pairs))

    return pointwise(guarded, [mask, *sources], [BOOL, *as_dtypes], dtype)


def _on_vectors(
    element: Callable[..., Reg], inputs: Sequence[Any], as_dtypes: Sequence[DType], dtype: DType
) -> Any:
    if any(t.kind == "c" for t in (*as_dtypes, dtype)):
        raise UnsupportedError("vectors cannot hold complex numbers")
    inputs = [_constant_vector(x) if isinstance(x, Array) else x for x in inputs]
    shape: Any = broadcasting.common_shape([x for x in inputs if isinstance(x, Vector)])
    regs = [reg.broadcast(shape) for reg in map(operands.to_reg, inputs, as_dtypes)]
    return from_reg(element(*regs).cast(dtype))


def _constant_vector(array: Array) -> Vector:
    known = array._demand("Mixing an array with a vector", "Load it with mb.vector.load.")
    stored = dtypes.widened(array.dtype)
    type_ = ir.VectorType.get(known.shape, dtypes.element_type(stored))
    return Vector(Reg(structured.dense(known.astype(stored), type_), stored).cast(array.dtype))


def loop_dtypes(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any) -> list[DType]:
    """The dtypes of the loop that NumPy would pick: the inputs', then the result's."""
    types: list[Any] = [operands.python_type(x) if is_weak(x) else x.dtype for x in inputs]
    types = [BOOL if type_ is bool else type_ for type_ in types]
    are_integers = all(type_ is int or getattr(type_, "kind", "f") in "biu" for type_ in types)
    if ufunc.__name__ in _COMPARISONS and are_integers and any(type_ is int for type_ in types):
        # A Python int is compared by its value, even one that the other's dtype cannot hold.
        types = [_exact_dtype(x, other) for x, other in (inputs, inputs[::-1])]
    if ufunc.__name__.startswith("logical_"):
        return [BOOL] * (ufunc.nin + 1)
    signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    try:
        resolved = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), **signature)  # type: ignore[arg-type]
    except TypeError as error:
        listed = " and ".join(map(describe, inputs))
        raise TraceError(f"{display_name(ufunc)} does not take {listed}", fix=str(error)) from None
    return [dtypes.canonical(found) for found in resolved]


def _exact_dtype(x: Any, other: Any) -> DType:
    if not operands.is_python_number(x):
        return x.dtype
    for dtype in (getattr(other, "dtype", I64), I64, dtypes.U64):
        if dtypes.is_integer(dtype) and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
            return dtype
    return F64


def apply(ufunc: np.ufunc, *inputs: Any, **options: Any) -> Any:
    """Calls a ufunc on traced values."""
    name = ufunc.__name__
    if ufunc in dispatch.IMPLEMENTATIONS:
        return dispatch.call(ufunc, *inputs, **options)
    if name not in scalar_ops.RULES:
        return hooks.ufunc_loop(ufunc, inputs, options)
    arguments = [as_operand(x) for x in inputs]
    *as_dtypes, result = loop_dtypes(ufunc, arguments, options.get("dtype"))
    rule = _power_rule(result, *arguments) if name == "power" else scalar_ops.RULES[name]

    def element(*regs: Reg) -> Reg:
        return rule(*(reg.cast(dtypes.widened(reg.dtype)) for reg in regs))

    name = "complex absolute" if name == "absolute" and as_dtypes[0].kind == "c" else name
    return marks.call(name, lambda *xs: pointwise(element, xs, as_dtypes, result), *arguments)


def _power_rule(dtype: DType, base: Any, exponent: Any) -> Callable[..., Reg]:
    is_uniform = isinstance(base, Array) and isinstance(exponent, Value) and not exponent.ndim
    is_static = not isinstance(exponent, Value)
    if dtype.kind == "i":
        message = "integers cannot be raised to negative integer powers"
        if is_static and exponent < 0:
            raise DomainError(message)
        if not is_static and exponent.dtype.kind == "i":
            operands.require_all(exponent >= 0, DomainError, message)
    if is_static:
        if exponent in range(5) or dtypes.is_integer(dtype):
            return lambda x, _: scalar_ops.constant_power(x, int(exponent.real))
        if dtype in (dtypes.F32, dtypes.F64) and exponent in (5, 6, -2, -3, -4, -5):  # 5 roundings
            count, finish = abs(int(exponent)), "reciprocal" if exponent < 0 else "positive"
            return lambda x, _: scalar_ops.RULES[finish](scalar_ops.constant_power(x, count))
        if exponent in (0.5, -1):
            return lambda x, _: scalar_ops.RULES["sqrt" if exponent == 0.5 else "reciprocal"](x)
    return _uniform_power if dtypes.kind(dtype) == "f" and is_uniform else scalar_ops.power


def _uniform_power(x: Reg, exponent: Reg) -> Reg:
    """With 0.5 for a whole array NumPy takes square roots, which differ at -0 and -inf."""
    is_root = exponent.eq(0.5) & (x.eq(0) | x.eq(-np.inf))
    return is_root.select(x.eq(0).select(x, np.nan), scalar_ops.power(x, exponent))


@hooks.operator.define
def _operator(ufunc: np.ufunc, *inputs: Any) -> Any:
    if all(map(is_weak, inputs)):
        return python_numbers.apply(ufunc, inputs, apply)
    if any(getattr(x, "__array_ufunc__", 0) is None for x in inputs):
        return NotImplemented
    if _is_pythons_business(ufunc, inputs):
        return NotImplemented
    base, *rest = inputs
    if ufunc is np.power and isinstance(base, Array) and type(rest[0]) is int and rest[0] == 2:
        return apply(np.square, base)  # NumPy's shortcut, whose dtype differs for bool
    result = apply(ufunc, *inputs)
    if ufunc in _LINEAR and isinstance(result, Scalar) and dtypes.is_integer(result.dtype):
        _note_form(result, ufunc, inputs)
    return result


def _is_pythons_business(ufunc: np.ufunc, inputs: Sequence[Any]) -> bool:
    """Whether this is `[0] * n`, `n == "auto"` or the like, which NumPy has no part in."""
    scalar = next((x for x in inputs if isinstance(x, Scalar)), None)
    if scalar is None:
        return False
    if any(isinstance(x, list | tuple) for x in inputs):
        return scalar._weak or ufunc is np.multiply
    return any(x is None or isinstance(x, str) for x in inputs)


def _note_form(result: Scalar, ufunc: np.ufunc, inputs: Sequence[Any]) -> None:
    """Remembers that `k + 4` is 4 more than `k`, so that `x[k : k + 4]` has a static length."""
    if all(isinstance(x, Scalar | int | np.integer) for x in inputs):
        form = _LINEAR[ufunc](*map(form_of, inputs))
        if not isinstance(form, int) and sum(map(len, form.terms)) <= _LONGEST_FORM:
            result._form = form


@hooks.in_place.define
def _in_place(ufunc: np.ufunc, target: Array, other: Any) -> Any:
    """The target cannot broadcast, and reading it as if it might would take a temporary."""
    is_late = isinstance(other, Array) and broadcasting.is_late(target._shape, other._shape)
    if is_late and ufunc is not np.matmul and not isinstance(other, dispatch.Overriding):
        broadcasting.require_broadcasts(other, target._shape)
        other = Tensor._of(broadcasting.spread(other, target._shape), target._shape, other.dtype)
    return store(target, _operator(ufunc, target, other))


@hooks.store.define
def store(out: Any, result: Any, mask: Any = True, casting: Any = "same_kind") -> Any:
    if out is None or result is NotImplemented:
        return result
    if not isinstance(out, Array):
        raise TraceError(
            f"cannot store a traced result in {describe(out)}, which is not a traced array",
            fix="Make it with mb.zeros, mb.empty or mb.asarray.",
        )
    if not np.can_cast(dtypes.widened(result.dtype), dtypes.widened(out.dtype), casting):
        fix = "Convert with .astype, or assign to a new name."
        raise TraceError(f"cannot store {describe(result)} in {describe(out)}", fix=fix)
    if result.ndim > out.ndim:
        raise ShapeError(f"cannot store {describe(result)} in {describe(out)}")
    out[...] = result if mask is True else where(mask, astype(result, out.dtype), out)
    return out


@implements(np.divmod)
def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return apply(np.floor_divide, a, b), apply(np.remainder, a, b)


def like_numpy(x: Any, result: Any) -> Any:
    """Some functions keep an array with no axes as an array."""
    return operands.as_array(result) if isinstance(x, Array) else result


@implements(np.astype)
def astype(
    x: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> Any:
    layouts.note_byte_order(dtype)
    x, dtype = as_operand(x), dtypes.canonical(dtype)
    if not np.can_cast(operands.result_type(x), dtype, casting):
        raise TraceError(f"cannot cast {describe(x)} to {dtype} under the rule {casting!r}")
    if isinstance(x, Array) and x.dtype == dtype and not copy:
        return x if order == "K" else dispatch.call(np.asarray, x, order=order)
    if isinstance(x, Array) and x.dtype == dtype:
        return x.copy(order)
    result = like_numpy(x, pointwise(lambda reg: reg, [x], [dtype], dtype))
    return result if order == "K" else result.copy(order)


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return dispatch.call(np.nonzero, condition)
    if x is None or y is None:
        raise DomainError("np.where needs both of x and y, or neither")
    condition, x, y = map(as_operand, (condition, x, y))
    dtype = operands.result_type(x, y)
    return pointwise(Reg.select, [condition, x, y], [BOOL, dtype, dtype], dtype)
