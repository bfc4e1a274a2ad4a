"""sin, cos and tan, from `x = n * pi / 2 + r`, and their inverses."""

import math

from ..ir import dtypes
from ..ir.dtypes import F32, F64
from ..ir.registers import Reg
from .floats import bits, polynomial, rounder

_HALF_PI_PARTS = {
    F32: (1.5707964, -4.371139e-08, -1.7151245e-15),
    F64: (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33),
}
_LIMIT = {F32: 2.0**17, F64: 2.0**40}  # three parts of pi reduce anything smaller accurately

# Polynomials in r**2. The first two are fitted a little past pi / 4, since n is found inexactly.
_SIN = {  # (sin(r) - r) / r**3
    F32: (-0.16666654, 0.008332102, -0.00019506847),
    F64: (
        -0.16666666666666627, 0.008333333333321079, -0.00019841269828700648,
        2.7557313295985653e-06, -2.5050694484088652e-08, 1.5893022750701947e-10,
    ),
}  # fmt: skip
_COS = {
    F32: (1.0, -0.5, 0.041666646, -0.0013887297, 2.4429863e-05),
    F64: (
        1.0, -0.5, 0.04166666666666658, -0.001388888888887097, 2.4801587287528045e-05,
        -2.755731379165184e-07, 2.0875647514756563e-09, -1.1355746163986209e-11,
    ),
}  # fmt: skip
_ATAN = {  # (atan(r) - r) / r**3, for r up to 1
    F32: (
        -0.33333153, 0.19993767, -0.14211005, 0.106658004, -0.075517826, 0.043206945,
        -0.01636507, 0.0029200264,
    ),
    F64: (
        -0.3333333333333307, 0.19999999999951748, -0.14285714282587944, 0.1111111100733732,
        -0.09090907007709786, 0.07692279887784659, -0.066664044132142, 0.058805297422810904,
        -0.05253526464961457, 0.047223472194409095, -0.042192404312191636, 0.03664309334843965,
        -0.02990563838640013, 0.021986939907550664, -0.01390244356401733, 0.007197786169398465,
        -0.0028855559953144855, 0.000831539840212504, -0.00015220670224872654,
        1.3229542126655154e-05,
    ),
}  # fmt: skip


def is_too_large(x: Reg) -> Reg:
    return abs(x) > _LIMIT[x.dtype]


def _reduce(x: Reg) -> tuple[Reg, Reg, Reg]:
    """For `abs(x)`: an integer whose two low bits are those of `n`, then `sin(r)` and `cos(r)`."""
    r = abs(x)
    rounded = r.fma(2 / math.pi, rounder(x))
    n = rounded - rounder(x)
    for part in _HALF_PI_PARTS[x.dtype]:
        r = n.fma(-part, r)
    square = r * r
    sine = polynomial(square, _SIN[x.dtype]).fma(square * r, r)
    return bits(rounded), sine, polynomial(square, _COS[x.dtype])


def _top_bit(n: Reg, position: int = 0) -> Reg:
    """`n`, shifted so that the bit at `position` is where a float has its sign."""
    return n << 8 * n.dtype.itemsize - 1 - position


def _is_negative(x: Reg) -> Reg:
    return x.bitcast(dtypes.signed(x.dtype)) < 0


def _negated_by(x: Reg, top_bit: Reg) -> Reg:
    return (bits(x) ^ top_bit & bits(x.like(-0.0))).bitcast(x.dtype)


def sin(x: Reg) -> Reg:
    n, sine, cosine = _reduce(x)
    return _negated_by(_is_negative(_top_bit(n)).select(cosine, sine), _top_bit(n, 1) ^ bits(x))


def cos(x: Reg) -> Reg:
    n, sine, cosine = _reduce(x)
    return _negated_by(_is_negative(_top_bit(n)).select(sine, cosine), _top_bit(n + 1, 1))


def tan(x: Reg) -> Reg:
    n, sine, cosine = _reduce(x)
    is_odd = _is_negative(_top_bit(n))
    quotient = is_odd.select(cosine, sine) / is_odd.select(sine, cosine)
    return _negated_by(quotient, _top_bit(n) ^ bits(x))


def _angle(rise: Reg, run: Reg) -> Reg:
    """The angle of a point in the first quadrant, other than (0, 0) and (inf, inf)."""
    is_steep = rise > run
    slope = is_steep.select(run, rise) / is_steep.select(rise, run)
    square = slope * slope
    angle = polynomial(square, _ATAN[slope.dtype]).fma(square * slope, slope)
    return is_steep.select(math.pi / 2 - angle, angle)


def _mirrored(angle: Reg, x: Reg) -> Reg:
    return _is_negative(x).select(math.pi - angle, angle)


def _other_leg(x: Reg) -> Reg:
    return x.fma(-x, 1).apply("math.sqrt")


def atan(x: Reg) -> Reg:
    return _angle(abs(x), x.like(1)).copysign(x)


def atan2(y: Reg, x: Reg) -> Reg:
    rise, run = abs(y), abs(x)
    on_diagonal = rise.eq(0).select(rise, math.pi / 4)
    return _mirrored(rise.eq(run).select(on_diagonal, _angle(rise, run)), x).copysign(y)


def asin(x: Reg) -> Reg:
    return _angle(abs(x), _other_leg(x)).copysign(x)


def acos(x: Reg) -> Reg:
    return _mirrored(_angle(_other_leg(x), abs(x)), x)
