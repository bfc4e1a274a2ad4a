"""The derivatives of scalar ops, and of the ufuncs that are made of several.

Each entry has a function for each operand, or None. Its parameters say what it needs: `g` is the
gradient of the result `y`, and the operands are `a`, `b` and `c`. At kinks and ties the values are
those of `jax.numpy`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....ir import dtypes, mlir, routines, scalar_ops
from ....ir.mlir import ir
from ....ir.registers import Reg
from ...arrays import elementwise
from ...core import marks, operands
from ...core.values import Value
from ..sweep import RULES, Sweep

GUARDED_PRODUCT = "mb.times"  # marks the choice in `times`, which is linear all the same

Partials = tuple[Callable[..., Any] | None, ...]


def times(gradient: Any, slope: Any, *, either: bool = False) -> Any:
    """`gradient * slope`, but 0 wherever the gradient is, or with `either` the slope.

    So an infinite or undefined slope does no harm in a branch that `np.where` did not take.
    """
    if not isinstance(slope, Value) and np.isfinite(slope):
        return gradient * slope
    dtype = operands.result_type(gradient, slope)

    def element(g: Reg, x: Reg) -> Reg:
        is_zero = scalar_ops.equal(g, g.like(0))
        is_zero = is_zero | scalar_ops.equal(x, x.like(0)) if either else is_zero
        result = is_zero.select(0, g * x)
        result.value.owner.attributes[GUARDED_PRODUCT] = ir.UnitAttr.get()
        return result

    def product(*factors: Any) -> Any:
        return elementwise.pointwise(element, factors, [dtypes.widened(dtype)] * 2, dtype)

    return marks.call("times", product, gradient, slope)


def logistic(x: Any) -> Any:
    def expit(x: Any) -> Any:
        work = dtypes.widened(x.dtype)
        return elementwise.pointwise(scalar_ops.RULES["expit"], [x], [work], x.dtype)

    return marks.call("expit", expit, x)


def _share(g: Any, wins: Any, ties: Any) -> Any:
    return np.where(wins, g, np.where(ties, g * 0.5, 0))


def _gap(a: Any, b: Any) -> Any:
    return np.where(np.isinf(a) & (a == b), 0, a - b)


def _over(a: Any, length: Any) -> Any:
    return a / np.where(length == 0, 1, length)


def _bell(a: Any) -> Any:
    return 2 / math.sqrt(math.pi) * np.exp(-a * a)


_PRODUCT: Partials = (lambda g, b: times(g, b), lambda g, a: times(g, a))
_ARITHMETIC: dict[str, Partials] = {
    "add": (lambda g: g, lambda g: g),
    "sub": (lambda g: g, lambda g: -g),
    "mul": _PRODUCT,
    "div": (lambda g, b: times(g, 1 / b), lambda g, y, b: times(g, -y / b)),
}
_POWER: Partials = (
    lambda g, a, b: times(g, np.where((a == 0) & (b == 0), 0, b * a ** (b - 1))),
    lambda g, y, a: times(g, y * np.log(np.where(a == 0, 1, a)[()])),
)
_SLOPES: dict[str, Callable[..., Any]] = {
    "sqrt": lambda g, y: times(g, 0.5 / y),
    "cbrt": lambda g, y: times(g, 1 / (3 * y * y)),
    "exp": lambda g, y: times(g, y),
    "exp2": lambda g, y: times(g, y * math.log(2)),
    "expm1": lambda g, y: times(g, y + 1),
    "log": lambda g, a: times(g, 1 / a),
    "log2": lambda g, a: times(g, math.log2(math.e) / a),
    "log10": lambda g, a: times(g, math.log10(math.e) / a),
    "log1p": lambda g, a: times(g, 1 / (1 + a)),
    "sin": lambda g, a: times(g, np.cos(a)),
    "cos": lambda g, a: times(g, -np.sin(a)),
    "tan": lambda g, y: times(g, 1 + y * y),
    "sinh": lambda g, a: times(g, np.cosh(a)),
    "cosh": lambda g, a: times(g, np.sinh(a)),
    "tanh": lambda g, y: times(g, 1 - y * y),
    "asin": lambda g, a: times(g, 1 / np.sqrt((1 - a) * (1 + a))),
    "acos": lambda g, a: times(g, -1 / np.sqrt((1 - a) * (1 + a))),
    "atan": lambda g, a: times(g, 1 / (1 + a * a)),
    "asinh": lambda g, a: times(g, 1 / np.hypot(a, 1)),
    "acosh": lambda g, a: times(g, 1 / (np.sqrt(a - 1) * np.sqrt(a + 1))),
    "atanh": lambda g, a: times(g, 1 / ((1 - a) * (1 + a))),
    "erf": lambda g, a: times(g, _bell(a)),
    "erfc": lambda g, a: times(g, -_bell(a)),
    "absf": lambda g, a: np.where(a >= 0, g, -g),
}
_OPS: dict[str, Partials] = {
    **{f"arith.{name}f": partials for name, partials in _ARITHMETIC.items()},
    **{f"complex.{name}": partials for name, partials in _ARITHMETIC.items()},
    **{f"{kind}.{name}": (x,) for name, x in _SLOPES.items() for kind in ("math", "complex")},
    **dict.fromkeys(("math.powf", "complex.pow"), _POWER),
    **dict.fromkeys(("arith.extf", "arith.truncf", "complex.re"), (lambda g: g,)),
    "complex.im": (lambda g: g * -1j,),
    "complex.create": (lambda g: g.real, lambda g: -g.imag),
    "arith.negf": (lambda g: -g,),
    "arith.remf": (lambda g: g, lambda g, a, b: times(g, -np.trunc(a / b))),
    "arith.select": (None, lambda g, a: np.where(a, g, 0), lambda g, a: np.where(a, 0, g)),
    "arith.maximumf": (
        lambda g, a, b: _share(g, a > b, a == b),
        lambda g, a, b: _share(g, b > a, a == b),
    ),
    "arith.minimumf": (
        lambda g, a, b: _share(g, a < b, a == b),
        lambda g, a, b: _share(g, b < a, a == b),
    ),
    "math.fma": (*_PRODUCT, lambda g: g),
    "math.copysign": (lambda g, a, b: np.where(np.signbit(a) == np.signbit(b), g, -g), None),
    "math.atan2": (
        lambda g, a, b: times(g, b / np.hypot(a, b) / np.hypot(a, b)),
        lambda g, a, b: times(g, -a / np.hypot(a, b) / np.hypot(a, b)),
    ),
}
_UFUNCS: dict[str, Partials] = {
    "times": (_PRODUCT[0], lambda g, a: times(g, a, either=True)),
    "complex absolute": (lambda g, y, a: times(g, _over(np.conj(a), y.real)),),
    "hypot": (lambda g, y, a: times(g, _over(a, y)), lambda g, y, b: times(g, _over(b, y))),
    "remainder": (lambda g: g, lambda g, a, b: times(g, -(a // b))),
    "expit": (lambda g, y: times(g, y * (1 - y)),),
    "log_expit": (lambda g, a: times(g, logistic(-a)),),
    "logaddexp": (
        lambda g, a, b: times(g, logistic(_gap(a, b))),
        lambda g, a, b: times(g, logistic(_gap(b, a))),
    ),
    "logaddexp2": (
        lambda g, a, b: times(g, logistic(_gap(a, b) * math.log(2))),
        lambda g, a, b: times(g, logistic(_gap(b, a) * math.log(2))),
    ),
    "fmax": (
        lambda g, a, b: np.where((a > b) | np.isnan(b), g, 0),
        lambda g, a, b: np.where((a > b) | np.isnan(b), 0, g),
    ),
    "fmin": (
        lambda g, a, b: np.where((a < b) | np.isnan(b), g, 0),
        lambda g, a, b: np.where((a < b) | np.isnan(b), 0, g),
    ),
}


def _evaluated(partial: Callable[..., Any], gradient: Any, find: Callable[[int], Any]) -> Any:
    """Calls `partial` with only what it names, since asking for a value may put it on a tape."""
    names = partial.__code__.co_varnames[1 : partial.__code__.co_argcount]
    return partial(gradient, *(find("yabc".index(name)) for name in names))


def _scalar_op(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    values = [op.result, *op.operands]
    partials = _OPS[routines.rule_name(op)]
    if partials is _PRODUCT and values[1] == values[2]:  # a square has one term, not two
        partials, gradient = (partials[0], None), 2 * gradient
    for operand, partial in zip(op.operands, partials, strict=True):
        if partial and operand in sweep.active:
            sweep.add(operand, _evaluated(partial, gradient, lambda i: sweep.primal(values[i])))


def _ufunc_rule(partials: Partials) -> Callable[..., list[Any]]:
    def gradients(gradient: Any, *values: Any) -> list[Any]:
        dtype = operands.result_type(*map(operands.as_operand, values))
        typed = [elementwise.astype(x, dtype, copy=False) for x in values]
        return [
            _evaluated(partial, gradient, typed.__getitem__) if partial and is_moving else None
            for partial, is_moving in zip(partials, map(marks.is_inexact, values[1:]), strict=True)
        ]

    return gradients


RULES.update(dict.fromkeys(_OPS, _scalar_op))
marks.RULES.update({name: _ufunc_rule(partials) for name, partials in _UFUNCS.items()})
