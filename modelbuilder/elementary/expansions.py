"""Scalar ops written in simpler ones, for any target that lacks them.

Each takes `own`, which emits an op by name as the target does it, so the accuracy of a derived
function follows that of the target's own `exp`, `log1p` and `atan2`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..ir import dtypes, scf
from ..ir.registers import Reg

Own = Callable[..., Reg]  # (name, *operands) -> result

_LN2 = math.log(2)
_HUGE = 2.0**30  # adding 1 to the square of a larger number changes nothing


def _floor_divide(own: Own, a: Reg, b: Reg) -> Reg:
    quotient, rest = own("arith.divsi", a, b), own("arith.remsi", a, b)
    return (rest.ne(0) & ((rest ^ b) < 0)).select(quotient - 1, quotient)


def _integer_power(own: Own, base: Reg, exponent: Reg) -> Reg:
    def square(_: Any, state: list[Reg]) -> list[Reg]:
        total, factor, rest = state
        return [(rest & 1).eq(0).select(total, total * factor), factor * factor, rest >> 1]

    power = scf.fold(0, 8 * base.dtype.itemsize - 1, 1, [base.like(1), base, exponent], square)[0]
    return ((exponent < 0) & abs(base).ne(1)).select(0, power)


def _ignoring_nan(name: str, own: Own, a: Reg, b: Reg) -> Reg:
    return a.eq(a).select(b.eq(b).select(own(name, a, b), a), b)


def _copysign(own: Own, x: Reg, sign: Reg) -> Reg:
    word, top = dtypes.signed(x.dtype), 1 << 8 * x.dtype.itemsize - 1
    return (x.bitcast(word) & top - 1 | sign.bitcast(word) & top).bitcast(x.dtype)


def _expm1(own: Own, x: Reg) -> Reg:
    power = own("math.exp", x)
    return (abs(x) < 0.5).select(own("math.tanh", x * 0.5) * (power + 1), power - 1)


def _cosh(own: Own, x: Reg) -> Reg:
    root = own("math.exp", abs(x) * 0.5)
    half = (root * 0.5) * root  # stays finite a little longer than the exponential itself
    return half + 0.25 / half


def _log1p_or_doubled(own: Own, x: Reg, ordinary: Reg) -> Reg:
    """`log1p(ordinary)`, or `log(2 * x)` where `x` is so large that its square might overflow."""
    huge = x > _HUGE
    return own("math.log1p", huge.select(x - 1, ordinary)) + huge.select(x.like(_LN2), 0)


def _asinh(own: Own, x: Reg) -> Reg:
    size = abs(x)
    root = own("math.sqrt", own("math.fma", size, size, x.like(1)))
    ordinary = own("math.fma", size / (root + 1), size, size)
    return own("math.copysign", _log1p_or_doubled(own, size, ordinary), x)


def _acosh(own: Own, x: Reg) -> Reg:
    excess = x - 1
    root = own("math.sqrt", own("math.fma", excess, excess, excess + excess))
    return (x < 1).select(math.nan, _log1p_or_doubled(own, x, excess + root))


def _atanh(own: Own, x: Reg) -> Reg:
    size = abs(x)
    return own("math.copysign", own("math.log1p", (size + size) / (1 - size)) * 0.5, x)


def _other_leg(own: Own, x: Reg) -> Reg:
    return own("math.sqrt", (1 - x) * (1 + x))


def _cbrt(own: Own, x: Reg) -> Reg:
    guess = own("math.copysign", own("math.powf", abs(x), x.like(1 / 3)), x)
    refined = guess + (x / (guess * guess) - guess) / 3
    return ((abs(guess) > 0) & (abs(guess) < math.inf)).select(refined, x)


EXPANSIONS: dict[str, Callable[..., Reg]] = {  # (own, *operands) -> result
    "arith.ceildivsi": lambda own, a, b: -_floor_divide(own, -a, b),
    "arith.floordivsi": _floor_divide,
    "arith.maxnumf": functools.partial(_ignoring_nan, "arith.maximumf"),
    "arith.minnumf": functools.partial(_ignoring_nan, "arith.minimumf"),
    "math.acos": lambda own, x: own("math.atan2", _other_leg(own, x), x),
    "math.acosh": _acosh,
    "math.asin": lambda own, x: own("math.atan2", x, _other_leg(own, x)),
    "math.asinh": _asinh,
    "math.atan": lambda own, x: own("math.atan2", x, x.like(1)),
    "math.atanh": _atanh,
    "math.cbrt": _cbrt,
    "math.copysign": _copysign,
    "math.cosh": _cosh,
    "math.expm1": _expm1,
    "math.fma": lambda own, a, b, c: a * b + c,
    "math.ipowi": _integer_power,
    "math.log10": lambda own, x: own("math.log", x) / math.log(10),
    "math.log2": lambda own, x: own("math.log", x) / _LN2,
    "math.rsqrt": lambda own, x: 1 / own("math.sqrt", x),
    "math.sinh": lambda own, x: own("math.tanh", x) * _cosh(own, x),
}
