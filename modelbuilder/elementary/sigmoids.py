"""tanh and erf, which are odd and level off at exactly 1."""

from collections.abc import Sequence

from ..ir.registers import Reg
from .exponential import exp, scaled_expm1
from .floats import at_least, at_most, polynomial

_ERF_NEAR = (  # erf(x) / x - 1, in x**2, for x up to 1
    0.12837916709551256, -0.37612638903183343, 0.11283791670936917, -0.02686617064194717,
    0.005223977596577639, -0.0008548325474367423, 0.00012055280084253991, -1.4924455869088971e-05,
    1.6444007004631941e-06, -1.6182715807166666e-07, 1.3610430056676012e-08, -7.594730641833857e-10,
)  # fmt: skip
_ERF_FAR = (  # log(erfc(x)), in x - 1, for x from 1 to 6
    -1.849605509933249, -2.6389675142345705, -0.8431072563701126, -0.04156109781209468,
    0.010033823018041734, -0.0019778883086881134, 0.000237267062920062, 2.6423938066768704e-05,
    -2.7429780717874912e-05, 9.970090937600726e-06, -2.4120662466752508e-06, 3.959150195458104e-07,
    -3.6371308525278715e-08, -1.6296431489214282e-10, 4.318511782157988e-10, -3.35235980891121e-11,
)  # fmt: skip


def _saturating(
    x: Reg, limit: float, offset: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Reg:
    """`x * (offset + P(x**2) / Q(x**2))`: in float32, far shorter than going through exp.

    The offset is near `1 / x` where the curve flattens, so there the quotient, with its rounding
    errors, adds little. `limit` is the first float for which the formula gives 1.
    """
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


def tanh_f64(x: Reg) -> Reg:
    grown = scaled_expm1(at_most(abs(x), 20) * 2)
    return (grown / (grown + 2)).copysign(x)


def erf_f64(x: Reg) -> Reg:
    size = at_most(abs(x), 6)
    near = polynomial(size * size, _ERF_NEAR).fma(size, size)
    far = 1 - exp(polynomial(size - 1, _ERF_FAR))
    return (size < 1).select(near, far).copysign(x)
