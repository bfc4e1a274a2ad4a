"""exp and its relatives, from `exp(x) = 2**n * exp(r)` with `r = x - n * ln(2)`."""

import math

from ..ir.dtypes import F32, F64
from ..ir.registers import Reg
from .floats import at_least, at_most, bits, exponent_bias, fraction_bits, polynomial, rounder

LN2 = math.log(2)
_LN2_PARTS = {F32: (0.6931472, -1.9046542e-09), F64: (LN2, 2.3190468138462996e-17)}

# Both are fitted for r from -ln(2)/2 to ln(2). Only the last half binade below overflow needs more
# than ln(2)/2, but allowing it lets 2**n always be a float, which saves a second scaling.
_EXP = {
    F32: (1.0, 0.9999999, 0.50000226, 0.16667198, 0.041620124, 0.008319057, 0.0016311049),
    F64: (
        1.0, 1.0, 0.500000000000001, 0.16666666666665805, 0.04166666666658552,
        0.008333333333806864, 0.0013888888905146779, 0.00019841268893454897,
        2.4801579515198126e-05, 2.7558120183742765e-06, 2.7552275190812726e-07,
        2.482997692465317e-08, 2.4635732663233678e-09,
    ),
}  # fmt: skip
_EXPM1 = {  # (expm1(r) - r) / r**2
    F32: (0.5, 0.1666669, 0.0416669, 0.008328151, 0.001389156, 0.00022564056),
    F64: (
        0.5000000000000002, 0.16666666666666216, 0.04166666666664341, 0.008333333333641973,
        0.0013888888893743535, 0.0001984126916701082, 2.4801587534198697e-05,
        2.755790558516821e-06, 2.7550969261982293e-07, 2.4893030896583765e-08,
        2.4236469126650797e-09,
    ),
}  # fmt: skip


def _nearest_power(x: Reg, factor: float, halved: bool = False) -> tuple[Reg, Reg]:
    """`n`, the integer nearest `x * factor`, and `2**n` or half of it.

    The power stops at the largest finite one, and is 0 where `n` is minus the exponent bias.
    """
    bias = exponent_bias(x)
    offset = rounder(x) + bias - halved
    rounded = at_most(x.fma(factor, offset), rounder(x) + 2 * bias)
    return rounded - offset, (bits(rounded) << fraction_bits(x)).bitcast(x.dtype)


def _reduce(x: Reg, halved: bool = False) -> tuple[Reg, Reg]:
    """`r`, and `2**n` or half of it."""
    n, scale = _nearest_power(x, 1 / LN2, halved)
    high, low = _LN2_PARTS[x.dtype]
    return n.fma(-low, n.fma(-high, x)), scale


def scaled_expm1(x: Reg, halved: bool = False) -> Reg:
    """`expm1(x)` or half of it, for `x` that is not far below zero."""
    r, scale = _reduce(x, halved)
    small = polynomial(r, _EXPM1[x.dtype]).fma(r * r, r)
    return small.fma(scale, scale - (0.5 if halved else 1))


def exp(x: Reg) -> Reg:
    r, scale = _reduce(at_least(x, -exponent_bias(x) * LN2))
    return polynomial(r, _EXP[x.dtype]) * scale


def exp2(x: Reg) -> Reg:
    x = at_least(x, -exponent_bias(x))
    n, scale = _nearest_power(x, 1)
    power = polynomial((x - n) * LN2, _EXP[x.dtype]) * scale
    return (x >= exponent_bias(x) + 1).select(math.inf, power)


def expm1(x: Reg) -> Reg:
    return scaled_expm1(at_least(x, -40)).copysign(x)


def sinh(x: Reg) -> Reg:
    half = scaled_expm1(abs(x), halved=True)
    finite = at_most(half, 2.0**60)
    return (finite / (finite + 0.5)).fma(0.5, half).copysign(x)


def cosh(x: Reg) -> Reg:
    r, scale = _reduce(abs(x), halved=True)
    half = polynomial(r, _EXP[x.dtype]) * scale
    return half + 0.25 / at_most(half, 2.0**60)  # a subnormal quotient would be slow
