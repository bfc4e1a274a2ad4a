"""tanh and erf in float32, as one rational function each: the shortest code there is for them.

Both are `x * (offset + P(x**2) / Q(x**2))`. The offset is near `1 / x` where the curve flattens, so
there the quotient, with its rounding errors, adds little. That nearly halves the worst error.
`x` is clamped at the first float for which the formula gives 1, so no result exceeds 1.
"""

from collections.abc import Sequence

from ....dsl.registers import Reg
from .floats import at_least, at_most, polynomial


def _saturating(
    x: Reg, limit: float, offset: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Reg:
    x = at_least(at_most(x, limit), -limit)
    square = x * x
    return (polynomial(square, numerator) / polynomial(square, denominator) + offset) * x


def tanh_f32(x: Reg) -> Reg:
    numerator = (1.4298112, 0.12299006, 0.0004087281, -3.3304135e-05, -1.338038e-07)
    denominator = (1.63407, 0.76306254, 0.04215703, 0.0005313616, 1.238684e-06)
    return _saturating(x, 8.310066, 0.125, numerator, denominator)


def erf_f32(x: Reg) -> Reg:
    numerator = (1.4879853, 0.053624813, 0.031296607, -0.0018092501, -1.1793423e-4, -1.8470515e-05)
    denominator = (1.8237814, 0.9065032, 0.20403297, 0.026521623, 0.0020438915, 7.176483e-05)
    return _saturating(x, 3.7374618, 0.3125, numerator, denominator)
