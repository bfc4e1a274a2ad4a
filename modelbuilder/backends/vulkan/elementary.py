"""Elementary functions on a device that has sqrt, and for f32 also exp, sin and cos.

Vulkan lets the device's own tanh, pow and inverse functions be far off, or undefined, on inputs
where NumPy's are exact: near zero, at infinity, and for negative bases. The CPU's
approximations do not serve either, since a driver may regroup their arithmetic.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.dtypes import F32
from ...ir.registers import Reg
from ..gpu.functions import bits, erfc_of_large, quarter_turns, series
from . import scalars
from .formats import is_nan, with_sign

Function = Callable[..., Reg]
_INF, _NAN, _LN2 = math.inf, math.nan, math.log(2)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has 32 bits


def _define(name: str, function: Function) -> None:
    """Defines an op of one operand, which gives NaN for NaN."""
    scalars.define(name, lambda x: is_nan(x).select(x, function(x)))


def _function(function: Function) -> Function:
    """Defines the op that `function` is named after."""
    _define(f"math.{function.__name__.lstrip('_')}", function)
    return function


def _by(x: Reg, for_f32: Any, for_f64: Any) -> Any:
    return for_f32 if x.dtype == F32 else for_f64


def _is_infinite(x: Reg) -> Reg:
    return bits(abs(x)).eq(_by(x, 0x7F8 << 20, 0x7FF << 52))


def _scaled(x: Reg, n: Reg) -> Reg:
    """`x * 2 ** n`, for `x` near 1 and a whole `n`. It is 0 where that would be subnormal."""
    info, word = np.finfo(x.dtype), bits(x).dtype
    scaled = bits(x) + (n.convert("arith.fptosi", word) << info.nmant)
    return (scaled < 1 << info.nmant).select(0, scaled.bitcast(x.dtype))


@_function
def _exp(x: Reg) -> Reg:
    if x.dtype == F32:
        return (x > 88.72283).select(_INF, (x < -104).select(0, x.apply("math.exp")))
    n = (x * (1 / _LN2) + 0.5).apply("math.floor")
    rest = (x - n * _LN2_HIGH) - n * _LN2_LOW
    power = _scaled(series(rest, [1 / math.factorial(n) for n in range(14)]), n)
    return (x > 709.782712893384).select(_INF, (x < -709).select(0, power))


@_function
def _exp2(x: Reg) -> Reg:
    whole, info = (x + 0.5).apply("math.floor"), np.finfo(x.dtype)
    power = _scaled(x.eq(whole).select(1, _exp((x - whole) * _LN2)), whole)
    return (x >= info.maxexp).select(_INF, (x < info.minexp).select(0, power))


@_function
def _expm1(x: Reg) -> Reg:
    near = x * series(x, [1 / math.factorial(n) for n in range(1, _by(x, 9, 16))])
    return (abs(x) < 0.5).select(near, _exp(x) - 1)


def _log_of_ratio(s: Reg) -> Reg:
    """`log((1 + s) / (1 - s))`, for `s` within 0.21 of zero."""
    return s * series(s * s, [2 / n for n in range(1, _by(s, 13, 25), 2)])


def _log_parts(x: Reg) -> tuple[Reg, Reg]:
    """`(n, y)` such that `log(x)` is `n * log(2) + y`, with the special cases in `n`."""
    info, root_half = np.finfo(x.dtype), _by(x, 0x3F3504F3, 0x3FE6A09E667F3BCD)
    exponent = (bits(x) - root_half) >> info.nmant  # leaves the rest between that and sqrt(2)
    rest = (bits(x) - (exponent << info.nmant)).bitcast(x.dtype)
    whole = _is_infinite(x).select(x, exponent.cast(x.dtype))
    whole = (abs(x) < info.tiny).select(-_INF, (x < 0).select(_NAN, whole))
    return whole, _log_of_ratio((rest - 1) / (rest + 1))


@_function
def _log(x: Reg) -> Reg:
    whole, rest = _log_parts(x)
    return whole * _LN2 + rest


@_function
def _log2(x: Reg) -> Reg:
    whole, rest = _log_parts(x)
    return whole + rest * (1 / _LN2)


@_function
def _log10(x: Reg) -> Reg:
    """Powers of ten come out exact, since programs count digits with this."""
    found = _log(x) * (1 / math.log(10))
    whole = (found + 0.5).apply("math.floor")
    return (abs(found - whole) <= abs(whole) * (2 * np.finfo(x.dtype).eps)).select(whole, found)


@_function
def _log1p(x: Reg) -> Reg:
    return (abs(x) < 0.3).select(_log_of_ratio(x / (2 + x)), _log(1 + x))


def _sine_series(x: Reg) -> Reg:
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(_by(x, 5, 9))]
    return x * series(x * x, terms)


def _sine_of_f64(x: Reg, ahead: int) -> Reg:
    """The sine of `abs(x)` plus so many quarter turns."""
    n, r = quarter_turns(x)
    n, r = (abs(x) < 0.75).select(0, n) + ahead, (abs(x) < 0.75).select(abs(x), r)
    cosine = series(r * r, [(-1) ** n / math.factorial(2 * n) for n in range(10)])
    size = (n & 1).eq(0).select(_sine_series(r), cosine)
    return (n & 2).eq(0).select(size, -size)


@_function
def _sin(x: Reg) -> Reg:
    far = x.apply("math.sin") if x.dtype == F32 else _sine_of_f64(x, 0) * with_sign(x.like(1), x)
    return _is_infinite(x).select(_NAN, (abs(x) < 0.75).select(_sine_series(x), far))


@_function
def _cos(x: Reg) -> Reg:
    cosine = x.apply("math.cos") if x.dtype == F32 else _sine_of_f64(x, 1)
    return _is_infinite(x).select(_NAN, cosine)


@_function
def _tan(x: Reg) -> Reg:
    return _sin(x) / _cos(x)


@_function
def _tanh(x: Reg) -> Reg:
    grown = _expm1(2 * abs(x))
    return with_sign((abs(x) > 20).select(1, grown / (grown + 2)), x)


def _atan2(y: Reg, x: Reg) -> Reg:
    is_steep = abs(y) > abs(x)
    small, large = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    ratio = small.eq(0).select(0, small.eq(large).select(1, small / large))
    half = ratio / (1 + (1 + ratio * ratio).apply("math.sqrt"))  # the tangent of half the angle
    angle = half * series(half * half, [2 * (-1) ** n / (2 * n + 1) for n in range(_by(x, 9, 21))])
    angle = is_steep.select(math.pi / 2 - angle, angle)
    angle = (bits(x) < 0).select(math.pi - angle, angle)
    return (is_nan(x) | is_nan(y)).select(_NAN, with_sign(angle, y))


@_function
def _erf(x: Reg) -> Reg:
    scale = 2 / math.sqrt(math.pi)
    terms = [scale * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(_by(x, 13, 21))]
    far = with_sign(1 - erfc_of_large(abs(x), _exp), x)
    return (abs(x) < 1.2).select(x * series(x * x, terms), far)


scalars.define("math.atan2", _atan2)
scalars.define("math.powf", lambda a, b: _exp2(b * _log2(a)))  # `gpu.functions` has done the rest
for _name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "rsqrt", "sinh"):
    _define(f"math.{_name}", scalars.expanded(f"math.{_name}"))
