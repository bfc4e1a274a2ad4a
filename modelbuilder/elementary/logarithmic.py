"""log and its relatives, from `x = 2**e * (1 + f)` with `1 + f` between sqrt(1/2) and sqrt(2)."""

import math

import numpy as np

from ..ir import dtypes
from ..ir.dtypes import F32, F64
from ..ir.registers import Reg
from .exponential import LN2
from .floats import bits, exponent_bias, fraction_bits, polynomial

# With s = f / (2 + f), log(1 + f) is 2 * s + s**3 * P(s**2).
_LOG = {
    F32: (0.66666776, 0.39977583, 0.29870808),
    F64: (
        0.6666666666666734, 0.3999999999941658, 0.2857142874205305, 0.2222219860159159,
        0.18183563070355901, 0.15314078366065723, 0.14795706033583816,
    ),
}  # fmt: skip
_LOG10_2_PARTS = {F32: (0.30103, -1.4320989e-08), F64: (math.log10(2), -2.8037281277851704e-18)}


def fields(x: Reg) -> tuple[Reg, Reg]:
    """`e` and `f`, for positive finite `x`."""
    width = fraction_bits(x)
    one, lowest, whole = (
        int(np.array(number, x.dtype).view(dtypes.unsigned(x.dtype)))
        for number in (1, math.sqrt(0.5), 2.0**width)
    )
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    shifted = bits(subnormal.select(x * 2.0**width, x)) + (one - lowest)
    f = ((shifted & (1 << width) - 1) + lowest).bitcast(x.dtype) - 1
    # The exponent field becomes the low bits of a float: AVX2 cannot convert 64-bit integers.
    offset = 2.0**width + exponent_bias(x)
    e = (shifted >> width | whole).bitcast(x.dtype)
    e -= subnormal.select(x.like(offset + width), offset)
    return e, f


def _split(x: Reg) -> tuple[Reg, Reg]:
    """`e` and `log(1 + f)`."""
    e, f = fields(x)
    s = f / (f + 2)
    square = s * s
    return e, polynomial(square, _LOG[x.dtype]).fma(square, -f).fma(s, f)  # 2 * s is f - s * f


def with_limits(x: Reg, logarithm: Reg) -> Reg:
    outside = x.eq(0).select(x.like(-math.inf), math.nan)
    return (x > 0).select(x.eq(math.inf).select(x, logarithm), outside)


def log(x: Reg) -> Reg:
    e, rest = _split(x)
    return with_limits(x, e.fma(LN2, rest))


def log2(x: Reg) -> Reg:
    e, rest = _split(x)
    return with_limits(x, rest.fma(1 / LN2, e))


def log10(x: Reg) -> Reg:
    e, rest = _split(x)
    high, low = _LOG10_2_PARTS[x.dtype]  # in two parts, so that powers of ten come out exact
    return with_limits(x, e.fma(high, rest.fma(math.log10(math.e), e * low)))


def log1p(x: Reg) -> Reg:
    total = x + 1
    e, rest = _split(total)
    lost = (x - (total - 1)) / total
    return with_limits(total, e.fma(LN2, rest + lost)).copysign(x)
