"""Powers and remainders. exp magnifies the error of a logarithm, so a power needs extra bits."""

import math

from ..ir.dtypes import F32, F64
from ..ir.registers import Reg
from .exponential import LN2, exp
from .floats import at_least, at_most, bits, exponent_bias, fraction_bits, polynomial, rounder
from .logarithmic import fields, log, with_limits

Double = tuple[Reg, Reg]  # a float64, and the far smaller rest of the number

_LN2_HIGH, _LN2_LOW = 0.6931471805598903, 5.497923018708371e-14  # the first has 42 bits
_TWO_THIRDS_LOW = 3.700743415417188e-17
_LOG_TAIL = [2 / n for n in range(5, 25, 2)]  # Taylor's series, from s**5
_EXP_TAIL = [1 / math.factorial(n) for n in range(3, 15)]
_FAR = 800.0  # exp overflows before this, and underflows before its negative


def _sum(large: Reg, small: Reg) -> Double:
    total = large + small
    return total, (large - total) + small


def _product(a: Reg, b: Reg | float) -> Double:
    product = a * b
    return product, a.fma(b, -product)


def _log(x: Reg) -> Double:
    """To about 63 bits, as `e * ln(2) + 2 * s + 2 / 3 * s**3 + ...` with `s = f / (2 + f)`."""
    e, f = fields(x)
    divisor, divisor_low = _sum(f.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = (-s).fma(divisor_low, (-s).fma(divisor, f)) * inverse
    square, square_low = _product(s, s)
    cube, cube_low = _product(square, s)
    third, low = _product(cube, 2 / 3)
    low = square_low.fma(s, cube_low).fma(2 / 3, cube.fma(_TWO_THIRDS_LOW, low))
    low = square.fma(2, 2).fma(s_low, e.fma(_LN2_LOW, low))
    series, series_low = _sum(s + s, third)
    high, high_low = _sum(e * _LN2_HIGH, series)
    low += series_low + high_low
    return _sum(high, polynomial(square, _LOG_TAIL).fma(cube * square, low))


def _exp(x: Reg, x_low: Reg) -> Reg:
    """Rounded only once, so that a power which a float can hold comes out exact."""
    x_low, x = (abs(x) < _FAR).select(x_low, 0), at_least(at_most(x, _FAR), -_FAR)
    n = x.fma(1 / LN2, rounder(x)) - rounder(x)
    r, r_low = _sum(n.fma(-_LN2_HIGH, x), n.fma(-_LN2_LOW, x_low))
    half, half_low = _product(r, r * 0.5)
    line, line_low = _sum(r.like(1), r)
    high, high_low = _sum(line, half)
    low = r_low.fma(high, half_low) + (line_low + high_low)
    result = high + polynomial(r, _EXP_TAIL).fma(r * r * r, low)
    offset = rounder(x) + exponent_bias(x)
    first = n.fma(0.5, offset)  # 2**n may not be a float, but its two halves are
    for rounded in (first, n - (first - offset) + offset):
        result *= (bits(rounded) << fraction_bits(x)).bitcast(F64)
    return result


def power(x: Reg, y: Reg) -> Reg:
    size = abs(x)
    if x.dtype == F32:
        result = exp(log(size.cast(F64)) * y.cast(F64)).cast(F32)
    else:
        high, low = _log(size)
        exponent, exponent_low = _product(y, with_limits(size, high))
        result = _exp(exponent, y.fma(low, exponent_low))
    result = (y.eq(0) | x.eq(1) | (size.eq(1) & ~y.is_nan())).select(1, result)
    is_whole = _is_whole(y)
    result = (is_whole & ~_is_whole(y * 0.5)).select(result.copysign(x), result)
    return ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)


def whole_power(x: Reg, exponent: int) -> Reg:
    """By squaring, with the rounding errors carried along. `exponent` is not 0."""
    high, low = x, x.like(0)
    for digit in f"{abs(exponent):b}"[1:]:
        (high, error), low = _product(high, high), (high + high) * low
        low += error
        if digit == "1":
            high, error = _product(high, x)
            low = low.fma(x, error)
    result = (abs(low) > 0).select(high + low, high)  # a zero keeps its sign
    result = (abs(high) < math.inf).select(result, high)
    return result if exponent > 0 else 1 / result


def _is_whole(x: Reg) -> Reg:
    return x.apply("math.roundeven").eq(x)


def fmod(a: Reg, b: Reg) -> Reg:
    """Exact, unless `is_quotient_vast`. Rounding can make the quotient too large only by one."""
    size, modulus = abs(a), abs(b)
    rest = (size / modulus).apply("math.trunc").fma(-modulus, size)
    return (rest < 0).select(rest + modulus, rest).copysign(a)


def is_quotient_vast(a: Reg, b: Reg) -> Reg:
    """Or else the divisor is infinite."""
    limit = abs(b) * 2.0 ** fraction_bits(a)
    return ((abs(a) > limit) & b.ne(0)) | limit.eq(math.inf)
