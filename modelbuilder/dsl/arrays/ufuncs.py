"""The methods and keywords of ufuncs, and the ufunc-like functions that are built from them."""

import operator
from typing import Any

import numpy as np

from ...errors import ShapeError, UnsupportedError
from ...ir import dtypes, routines, symbolic
from ...ir.dtypes import BOOL, F64, I64
from ...ir.registers import Reg
from ..core import dispatch, hooks, marks, operands
from ..core.dispatch import display_name, implements
from ..core.operands import as_operand, is_weak
from ..core.values import Array, Scalar, describe
from .elementwise import apply, astype, pointwise, store, where


@hooks.ufunc.define
def _ufunc_method(ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    outs = kwargs.pop("out", (None,))
    if method == "at":
        return hooks.ufunc_at(ufunc, *args)
    if method in ("reduce", "accumulate"):
        hook = hooks.ufunc_reduce if method == "reduce" else hooks.ufunc_accumulate
        kwargs |= dispatch.out_options(hook.definition, outs[0])
        name, options = f"{ufunc.__name__}.{method}", {"initial": None, "where": True, "axis": 0}
        result = marks.call(
            name,
            lambda *_: dispatch.checked(hook.definition, f"np.{name}", ufunc, *args, **kwargs),
            args[0],
            *map(kwargs.get, options, options.values()),
        )
        return result if outs[0] is None else store(outs[0], result)
    if method == "outer":
        left, right = map(operands.as_array, args)
        args = (left[(..., *[None] * right.ndim)], right)
    elif method != "__call__":
        raise UnsupportedError(f"{display_name(ufunc)}.{method} is not supported in a kernel")
    mask, casting = kwargs.pop("where", True), kwargs.pop("casting", "same_kind")
    refused = kwargs.keys() - ({"dtype", "axis"} if ufunc is np.vecdot else {"dtype"})
    refused |= {"where"} if mask is not True and outs[0] is None else set()
    refused |= {"casting"} if casting not in ("same_kind", "unsafe") else set()
    if refused:
        listed = ", ".join(f"{key}=" for key in sorted(refused))
        raise UnsupportedError(f"{display_name(ufunc)} with {listed} is not supported in a kernel")
    result = apply(ufunc, *args, **kwargs)
    if ufunc.nout == 1:
        return store(outs[0], result, mask, casting)
    outs = outs if len(outs) == ufunc.nout else [None] * ufunc.nout
    return tuple(store(out, x, mask, casting) for out, x in zip(outs, result, strict=True))


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = operands.as_array(a) if is_weak(a) else as_operand(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if dtypes.is_integer(dtype := operands.result_type(a)):  # a Python int may be out of range
        low = None if type(low) is int and low <= np.iinfo(dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(dtype).max else high
    limits = [
        (f, as_operand(x)) for f, x in ((np.maximum, low), (np.minimum, high)) if x is not None
    ]
    given = [a, *(limit for _, limit in limits)]
    # NumPy's clip has no loop for bfloat16.
    is_wide = len(limits) == 2 and any(getattr(x, "dtype", None) == dtypes.BF16 for x in given)
    result = astype(a, operands.result_type(*given, *[dtypes.F32] * is_wide))
    for ufunc, limit in limits:
        result = apply(ufunc, result, limit)
    return result


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0, *, out_dtype: Any = None) -> Any:
    decimals = operator.index(decimals)
    if dtypes.is_integer(a.dtype) and decimals >= 0:
        is_copied = np.round(model := np.arange(1)) is not model  # as it is from NumPy 2.4 on
        return np.positive(a) if is_copied else a
    if a.dtype.kind == "c":
        parts = [_round(a.real, decimals), _round(a.imag, decimals)]
        return pointwise(Reg.complex, parts, [parts[0].dtype] * 2, a.dtype)
    if not decimals:
        return np.rint(a)
    scale = float(f"1e{abs(decimals)}")  # which may be infinite, as in NumPy
    scaled = a * scale if decimals > 0 else a / scale
    dtype = a.dtype if out_dtype is None else operands.result_type(a, out_dtype)
    whole = np.rint(astype(scaled, operands.result_type(scaled, dtype), copy=False))
    return astype(whole / scale if decimals > 0 else whole * scale, dtype, copy=False)


@implements(np.angle)
def _angle(z: Any, deg: bool = False) -> Any:
    angle = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return np.degrees(angle) if deg else angle


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if not copy and isinstance(x, Array):
        return store(x, _nan_to_num(x, True, nan, posinf, neginf))
    if x.dtype.kind == "c":
        parts = [_nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag)]
        return pointwise(Reg.complex, parts, [parts[0].dtype] * 2, x.dtype)
    if dtypes.kind(x.dtype) != "f":
        return np.copy(x)
    largest = dtypes.float_limits(x.dtype).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    finite = where(np.isinf(x), where(x > 0, high, low), x)
    return astype(where(np.isnan(x), nan, finite), x.dtype, copy=False)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = as_operand(a), as_operand(b)
    b = b if is_weak(b) else astype(b, operands.result_type(b, 1.0), copy=False)
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@hooks.item.define
def _item(x: Any) -> Scalar:
    message = routines.literal(f".item() needs a single element, not {describe(x)}")
    routines.require_equal(symbolic.product(x._shape), 1, ShapeError, message)
    dtype = {"b": BOOL, "f": F64, "c": dtypes.C128}.get(dtypes.kind(x.dtype), I64)
    if x.dtype == dtypes.U64:
        raise UnsupportedError(".item() is not supported on uint64", fix="Use .astype(int) first.")
    return Scalar(operands.to_reg(x[(0,) * x.ndim], dtype), weak=True)


@implements(np.modf)
def _modf(x: Any) -> tuple[Any, Any]:
    x = np.copysign(x, x)  # which promotes as modf does
    whole = np.trunc(x)
    return np.copysign(where(np.isinf(x), 0, x - whole), x), whole


@implements(np.sinc)
@marks.marked("sinc")
def _sinc(x: Any) -> Any:
    angle = np.pi * operands.as_array(x)
    return where(angle == 0, 1, np.sin(angle) / angle)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ShapeError("np.select needs as many conditions as choices, and at least one")
    *choices, result = map(as_operand, [*choicelist, default])
    dtype = operands.result_type(*choices, result)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        inputs = [as_operand(condition), choice, result]
        result = pointwise(Reg.select, inputs, [BOOL, dtype, dtype], dtype)
    return result


implements(np.fix)(lambda x: np.trunc(x))
implements(np.isposinf)(lambda x: np.isinf(x) & ~np.signbit(x))
implements(np.isneginf)(lambda x: np.isinf(x) & np.signbit(x))
implements(np.iscomplex)(lambda x: np.not_equal(x.imag, 0))
implements(np.isreal)(lambda x: np.equal(x.imag, 0))
