"""Elementary functions of f32, built on the device's exp, sin, cos and sqrt.

Vulkan lets the device's own tanh, pow and inverse functions be far off, or undefined, on inputs
where NumPy's are exact: near zero, at infinity, and for negative bases.
"""

import math
from collections.abc import Callable, Sequence

from ...errors import UnsupportedError
from ...ir.dtypes import F32, I32
from ...ir.registers import Reg
from . import scalars
from .formats import bits, is_nan, with_sign

Function = Callable[..., Reg]
_INF, _NAN, _LN2 = math.inf, math.nan, math.log(2)


def _function(function: Function) -> Function:
    """Defines the op that `function` is named after. Any NaN among the inputs gives NaN."""
    name = function.__name__.lstrip("_")

    def checked(x: Reg, *others: Reg) -> Reg:
        if x.dtype != F32:
            fix = "Convert the operand with .astype(np.float32)."
            raise UnsupportedError(f"Vulkan has no {name} for the dtype {x.dtype}", fix=fix)
        result = function(x, *others)
        return result if others else is_nan(x).select(x, result)

    scalars.define(f"math.{name}", checked)
    return function


def _series(x: Reg, coefficients: Sequence[float]) -> Reg:
    """The polynomial with these coefficients, lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _sqrt(x: Reg) -> Reg:
    return x.apply("math.sqrt")


def _is_infinite(x: Reg) -> Reg:
    return bits(abs(x)).eq(0x7F800000)


@_function
def _rsqrt(x: Reg) -> Reg:
    return 1 / _sqrt(x)


@_function
def _exp(x: Reg) -> Reg:
    return (x > 88.72283).select(_INF, (x < -104).select(0, x.apply("math.exp")))


@_function
def _exp2(x: Reg) -> Reg:
    whole = x.apply("math.roundeven")
    power = _exp((x - whole) * _LN2)
    half = whole.cast(I32) >> 1  # two factors, since 2 ** 128 is not a float
    first, second = (((n + 127) << 23).bitcast(F32) for n in (half, whole.cast(I32) - half))
    scaled = (bits(x.eq(whole).select(1, power) * first) + bits(second) - 0x3F800000).bitcast(F32)
    return (x >= 128).select(_INF, (x < -126).select(0, scaled))


@_function
def _expm1(x: Reg) -> Reg:
    near = x * _series(x, [1 / math.factorial(n) for n in range(1, 9)])
    return (abs(x) < 0.5).select(near, _exp(x) - 1)


def _log_of_ratio(s: Reg) -> Reg:
    """`log((1 + s) / (1 - s))`, for `s` within 0.21 of zero."""
    return s * _series(s * s, [2 / n for n in range(1, 13, 2)])


def _log_parts(x: Reg) -> tuple[Reg, Reg]:
    """`(n, y)` such that `log(x)` is `n * log(2) + y`, with the special cases in `n`."""
    exponent = (bits(x) - 0x3F3504F3) >> 23  # leaves the rest between sqrt(1/2) and sqrt(2)
    rest = (bits(x) - (exponent << 23)).bitcast(F32)
    whole = _is_infinite(x).select(x, exponent.cast(F32))
    whole = (abs(x) < 2.0**-126).select(-_INF, (x < 0).select(_NAN, whole))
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
    return _log(x) * (1 / math.log(10))


@_function
def _log1p(x: Reg) -> Reg:
    return (abs(x) < 0.3).select(_log_of_ratio(x / (2 + x)), _log(1 + x))


@_function
def _powf(a: Reg, b: Reg) -> Reg:
    is_whole = b.apply("math.floor").eq(b)
    is_odd = is_whole & (b * 0.5).apply("math.floor").ne(b * 0.5)
    size = abs(a).eq(1).select(1, _exp2(b * _log2(abs(a))))
    is_complex = (a < 0) & ~is_whole & ~_is_infinite(a)
    power = (is_complex | is_nan(a) | is_nan(b)).select(
        _NAN, is_odd.select(with_sign(size, a), size)
    )
    return (bits(abs(b)).eq(0) | bits(a).eq(0x3F800000)).select(1, power)


@_function
def _cbrt(x: Reg) -> Reg:
    root = _exp2(_log2(abs(x)) * (1 / 3))
    better = root + (abs(x) / (root * root) - root) * (1 / 3)
    return with_sign((root.eq(0) | _is_infinite(x)).select(root, better), x)


@_function
def _sin(x: Reg) -> Reg:
    near = x * _series(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)])
    return _is_infinite(x).select(_NAN, (abs(x) < 0.75).select(near, x.apply("math.sin")))


@_function
def _cos(x: Reg) -> Reg:
    return _is_infinite(x).select(_NAN, x.apply("math.cos"))


@_function
def _tan(x: Reg) -> Reg:
    return _sin(x) / _cos(x)


def _half_exp(x: Reg) -> Reg:
    return _exp(x - _LN2)


@_function
def _sinh(x: Reg) -> Reg:
    grown = _expm1(abs(x))
    return with_sign((abs(x) > 20).select(_half_exp(abs(x)), (grown + grown / (grown + 1)) / 2), x)


@_function
def _cosh(x: Reg) -> Reg:
    return (abs(x) > 20).select(_half_exp(abs(x)), (_exp(x) + _exp(-x)) / 2)


@_function
def _tanh(x: Reg) -> Reg:
    grown = _expm1(2 * abs(x))
    return with_sign((abs(x) > 10).select(1, grown / (grown + 2)), x)


@_function
def _asinh(x: Reg) -> Reg:
    near = _log1p(abs(x) + x * x / (1 + _sqrt(1 + x * x)))
    return with_sign((abs(x) > 1e4).select(_log(abs(x)) + _LN2, near), x)


@_function
def _acosh(x: Reg) -> Reg:
    near = _log1p((x - 1) + _sqrt((x - 1) * (x + 1)))
    return (x < 1).select(_NAN, (x > 1e4).select(_log(x) + _LN2, near))


@_function
def _atanh(x: Reg) -> Reg:
    size = abs(x).eq(1).select(_INF, _log1p(2 * abs(x) / (1 - abs(x))) / 2)
    return (abs(x) > 1).select(_NAN, with_sign(size, x))


@_function
def _atan2(y: Reg, x: Reg) -> Reg:
    is_steep = abs(y) > abs(x)
    small, large = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    ratio = small.eq(0).select(0, small.eq(large).select(1, small / large))
    half = ratio / (1 + _sqrt(1 + ratio * ratio))  # the tangent of half the angle
    angle = half * _series(half * half, [2 * (-1) ** n / (2 * n + 1) for n in range(9)])
    angle = is_steep.select(math.pi / 2 - angle, angle)
    angle = (bits(x) < 0).select(math.pi - angle, angle)
    return (is_nan(x) | is_nan(y)).select(_NAN, with_sign(angle, y))


@_function
def _atan(x: Reg) -> Reg:
    return _atan2(x, x.like(1))


@_function
def _asin(x: Reg) -> Reg:
    return (abs(x) > 1).select(_NAN, _atan2(x, _sqrt((1 - x) * (1 + x))))


@_function
def _acos(x: Reg) -> Reg:
    return (abs(x) > 1).select(_NAN, _atan2(_sqrt((1 - x) * (1 + x)), x))


def _erf_near_zero(x: Reg) -> Reg:
    terms = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(13)
    ]
    return x * _series(x * x, terms)


def _erfc_of_large(x: Reg) -> Reg:
    """For `x` above 1.2, by the even part of Laplace's continued fraction."""
    square, tail = x * x, x.like(0)
    for n in range(16, 0, -1):
        tail = n * (n - 0.5) / (square + (2 * n + 0.5) - tail)
    return (x > 10).select(0, _exp(-square) * x * math.pi**-0.5 / (square + 0.5 - tail))


@_function
def _erf(x: Reg) -> Reg:
    return (abs(x) < 1.2).select(_erf_near_zero(x), with_sign(1 - _erfc_of_large(abs(x)), x))


@_function
def _erfc(x: Reg) -> Reg:
    tail = _erfc_of_large(abs(x))
    return (abs(x) < 1.2).select(1 - _erf_near_zero(x), (x < 0).select(2 - tail, tail))
