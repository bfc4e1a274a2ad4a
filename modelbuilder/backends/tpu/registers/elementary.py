"""The float32 functions that Mosaic lacks, in terms of those that it has."""

import functools
import math
from collections.abc import Callable

from ....ir.dtypes import F32, I32
from ....ir.registers import Reg

_LN2 = math.log(2)
_HUGE = 2.0**32  # from here on, x * x + 1 is x * x


def _native(name: str) -> Callable[..., Reg]:
    return lambda x, *others: x.apply(name, *others)


_exp, _log, _log1p, _sqrt, _tanh, _atan2 = (
    _native(f"math.{name}") for name in ("exp", "log", "log1p", "sqrt", "tanh", "atan2")
)


def _copysign(x: Reg, sign: Reg) -> Reg:
    return ((x.bitcast(I32) & 0x7FFFFFFF) | (sign.bitcast(I32) & (1 << 31))).bitcast(F32)


def _expm1(x: Reg) -> Reg:
    return (abs(x) < 0.5).select(_tanh(x * 0.5) * (_exp(x) + 1), _exp(x) - 1)


def _half_exp(size: Reg) -> Reg:
    """`exp(size) / 2`, which stays finite a little longer than `exp(size)`."""
    root = _exp(size * 0.5)
    return (root * 0.5) * root


def _cosh(x: Reg) -> Reg:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _asinh(x: Reg) -> Reg:
    size = abs(x)
    near = _log1p(size + size * size / (1 + _sqrt(1 + size * size)))
    return _copysign((size < _HUGE).select(near, _log(size) + _LN2), x)


def _acosh(x: Reg) -> Reg:
    near = _log1p((x - 1) + _sqrt(x - 1) * _sqrt(x + 1))
    return (x < _HUGE).select(near, _log(x) + _LN2)


def _atanh(x: Reg) -> Reg:
    return _copysign(0.5 * _log1p(2 * abs(x) / (1 - abs(x))), x)


def _cbrt(x: Reg) -> Reg:
    guess = _copysign(abs(x).apply("math.powf", 1 / 3), x)
    refined = guess + (x / (guess * guess) - guess) / 3
    return ((abs(x) > 0) & (abs(x) < math.inf)).select(refined, x)


def _ignoring_nan(name: str, a: Reg, b: Reg) -> Reg:
    return a.eq(a).select(b.eq(b).select(a.apply(name, b), a), b)


FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "arith.maxnumf": functools.partial(_ignoring_nan, "arith.maximumf"),
    "arith.minnumf": functools.partial(_ignoring_nan, "arith.minimumf"),
    "math.acos": lambda x: _atan2(_sqrt((1 - x) * (1 + x)), x),
    "math.acosh": _acosh,
    "math.asin": lambda x: _atan2(x, _sqrt((1 - x) * (1 + x))),
    "math.asinh": _asinh,
    "math.atan": lambda x: _atan2(x, 1),
    "math.atanh": _atanh,
    "math.cbrt": _cbrt,
    "math.copysign": _copysign,
    "math.cosh": _cosh,
    "math.expm1": _expm1,
    "math.fma": lambda a, b, c: a * b + c,
    "math.log10": lambda x: _log(x) / math.log(10),
    "math.log2": lambda x: _log(x) / _LN2,
    "math.sinh": lambda x: _tanh(x) * _cosh(x),
    "vector.fma": lambda a, b, c: a * b + c,
}
for _name in "addf subf mulf divf remf negf maximumf minimumf".split():
    FUNCTIONS[f"arith.{_name}"] = _native(f"arith.{_name}")
for _name in (
    "absf atan2 ceil cos erf exp exp2 floor log log1p powf round roundeven rsqrt sin sqrt tan tanh "
    "trunc"
).split():
    FUNCTIONS[f"math.{_name}"] = _native(f"math.{_name}")
