"""Elementary functions as branch-free arithmetic, which vectorises where a call to libm cannot.

Each is within 5 ulp over its whole range, and has NumPy's values at NaN, infinities and signed
zeros. Subnormal results may be flushed to zero. They rely on IEEE rounding, so no fast-math flag
may be put on their ops.

The coefficients minimise the largest relative error of the finished function. Each was rounded to
its dtype, lowest power first, and the rest were then fitted again to absorb the rounding.

    floats        polynomials, clamps and the fields of a float
    exponential, logarithmic, powers, circular, sigmoids
                  the approximations, which need a true fma
    expansions    ops written in simpler ops, for every target
"""

import functools
from collections.abc import Callable

from ..ir.dtypes import F32, F64, DType
from ..ir.registers import Reg
from . import circular, exponential, logarithmic, powers, sigmoids
from .expansions import EXPANSIONS

Table = dict[tuple[str, DType], Callable[..., Reg]]


def _own(name: str, x: Reg, *others: Reg) -> Reg:
    approximation = APPROXIMATIONS.get((name, x.dtype))
    return approximation(x, *others) if approximation else x.apply(name, *others)


_IN_BOTH_WIDTHS: dict[str, Callable[..., Reg]] = {
    "math.exp": exponential.exp,
    "math.exp2": exponential.exp2,
    "math.expm1": exponential.expm1,
    "math.sinh": exponential.sinh,
    "math.cosh": exponential.cosh,
    "math.log": logarithmic.log,
    "math.log2": logarithmic.log2,
    "math.log10": logarithmic.log10,
    "math.log1p": logarithmic.log1p,
    "math.powf": powers.power,
    "arith.remf": powers.fmod,
    "math.sin": circular.sin,
    "math.cos": circular.cos,
    "math.tan": circular.tan,
    "math.asin": circular.asin,
    "math.acos": circular.acos,
    "math.atan": circular.atan,
    "math.atan2": circular.atan2,
    **{
        name: functools.partial(EXPANSIONS[name], _own)
        for name in ("math.asinh", "math.acosh", "math.atanh")
    },
}

# Each takes the op's operands, scalars or vectors alike. An op that is not here goes to libm.
APPROXIMATIONS: Table = {
    **{(op, dtype): rule for op, rule in _IN_BOTH_WIDTHS.items() for dtype in (F32, F64)},
    ("math.tanh", F32): sigmoids.tanh_f32,
    ("math.tanh", F64): sigmoids.tanh_f64,
    ("math.erf", F32): sigmoids.erf_f32,
    ("math.erf", F64): sigmoids.erf_f64,
}

# Each is true in the lanes that the approximation does not cover, which must go to libm instead.
_GUARDS: dict[str, Callable[..., Reg]] = {
    **{f"math.{name}": circular.is_too_large for name in ("sin", "cos", "tan")},
    "arith.remf": powers.is_quotient_vast,
}
GUARDS: Table = {(op, dtype): guard for op, guard in _GUARDS.items() for dtype in (F32, F64)}
