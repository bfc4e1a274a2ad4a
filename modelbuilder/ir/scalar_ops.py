"""NumPy's ufuncs on one element, keyed by name. Scalars, vectors and arrays all use this table.

A rule gets operands already cast to the dtypes of NumPy's own loop, with 16-bit floats widened.
"""

import math
import operator
from collections.abc import Callable
from typing import TypeVar

from ..errors import UnsupportedError
from . import dtypes
from .dtypes import BOOL, U64
from .registers import Reg

Rule = TypeVar("Rule", bound=Callable[..., Reg])

RULES: dict[str, Callable[..., Reg]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda x: x,
    "fabs": abs,
    "square": lambda x: x * x,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "logical_and": lambda a, b: a.cast(BOOL) & b.cast(BOOL),
    "logical_or": lambda a, b: a.cast(BOOL) | b.cast(BOOL),
    "logical_xor": lambda a, b: a.cast(BOOL) ^ b.cast(BOOL),
    "logical_not": lambda x: ~x.cast(BOOL),
    "copysign": Reg.copysign,
    "signbit": lambda x: x.bitcast(dtypes.signed(x.dtype)) < 0,
    "conjugate": lambda x: Reg.complex(x.real, -x.imag) if x.kind == "c" else x,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "expit": lambda x: 1 / (1 + (-x).apply("math.exp")),
}
RULES["radians"], RULES["degrees"] = RULES["deg2rad"], RULES["rad2deg"]


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _elementary(name: str, op: str, has_complex: bool) -> None:
    def rule(x: Reg, *others: Reg) -> Reg:
        if x.kind == "c" and not has_complex:
            raise UnsupportedError(f"{name} is not supported on complex numbers")
        return x.apply(("complex." if x.kind == "c" else "math.") + op, *others)

    RULES[name] = rule


for _name in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh"):
    _elementary(_name, _name, has_complex=True)
for _name in ("cbrt", "exp2", "log2", "log10", "sinh", "cosh", "erf", "erfc"):
    _elementary(_name, _name, has_complex=False)
for _name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"):
    _elementary("arc" + _name, "a" + _name, has_complex=False)


def _on_complex(name: str, rule: Callable[[Reg], Reg]) -> None:
    real_rule = RULES[name]
    RULES[name] = lambda x: rule(x) if x.kind == "c" else real_rule(x)


def _hyperbolic(z: Reg, with_cosine: str, with_sine: str) -> Reg:
    cosine, sine = z.imag.apply("math.cos"), z.imag.apply("math.sin")
    imag = sine.eq(0).select(sine, z.real.apply(with_sine) * sine)  # not infinity times zero
    return Reg.complex(z.real.apply(with_cosine) * cosine, imag)


def _logarithm(z: Reg, base: int) -> Reg:
    natural = z.apply("complex.log")
    return Reg.complex(natural.real / math.log(base), natural.imag / math.log(base))


_on_complex("sinh", lambda z: _hyperbolic(z, "math.sinh", "math.cosh"))
_on_complex("cosh", lambda z: _hyperbolic(z, "math.cosh", "math.sinh"))
_on_complex("log2", lambda z: _logarithm(z, 2))
_on_complex("log10", lambda z: _logarithm(z, 10))


def _rounding(op: str) -> Callable[[Reg], Reg]:
    def rule(x: Reg) -> Reg:
        if x.kind == "c":
            return Reg.complex(rule(x.real), rule(x.imag))
        return x.apply(op) if x.kind == "f" else x

    return rule


RULES.update({name: _rounding(f"math.{name}") for name in ("floor", "ceil", "trunc")})
RULES["rint"] = _rounding("math.roundeven")


def _ordering(relation: Callable[[Reg, Reg], Reg], if_less: bool) -> Callable[[Reg, Reg], Reg]:
    """A comparison, whose result is `if_less` when the first operand is the smaller."""

    def rule(a: Reg, b: Reg) -> Reg:
        if a.kind == "c":  # NumPy orders by real part, then by imaginary part
            ordered = ~(a.imag.is_nan() | b.imag.is_nan())
            tied = a.real.eq(b.real)
            return tied.select(relation(a.imag, b.imag), relation(a.real, b.real) & ordered)
        if a.dtype == b.dtype:
            return relation(a, b)
        as_unsigned = relation(a.cast(U64), b.cast(U64))  # int64 against uint64
        if a.kind == "i":
            return (a < 0).select(if_less, as_unsigned)
        return (b < 0).select(not if_less, as_unsigned)

    return rule


RULES["less"], RULES["less_equal"] = _ordering(operator.lt, True), _ordering(operator.le, True)
RULES["greater"] = _ordering(operator.gt, False)
RULES["greater_equal"] = _ordering(operator.ge, False)


@_rule("equal")
def equal(a: Reg, b: Reg) -> Reg:
    if a.kind == "c":
        return a.real.eq(b.real) & a.imag.eq(b.imag)
    return a.eq(b) if a.dtype == b.dtype else a.eq(b) & (a.bitcast(dtypes.I64) >= 0)


RULES["not_equal"] = lambda a, b: ~equal(a, b) if a.kind == "c" or a.dtype != b.dtype else a.ne(b)


@_rule("isnan")
def isnan(x: Reg) -> Reg:
    return x.real.is_nan() | x.imag.is_nan() if x.kind == "c" else x.is_nan()


@_rule("isinf")
def isinf(x: Reg) -> Reg:
    if x.kind == "c":
        return isinf(x.real) | isinf(x.imag)
    return abs(x).eq(math.inf) if x.kind == "f" else x.ne(x)


@_rule("isfinite")
def isfinite(x: Reg) -> Reg:
    if x.kind == "c":
        return isfinite(x.real) & isfinite(x.imag)
    return abs(x) < math.inf if x.kind == "f" else x.eq(x)


def _extremum(name: str, wins: str) -> None:
    def propagating(a: Reg, b: Reg) -> Reg:
        if a.kind == "c":
            return (RULES[wins](a, b) | isnan(a)).select(a, b)
        return a.maximum(b) if name == "max" else a.minimum(b)

    RULES[name + "imum"] = propagating
    RULES["f" + name] = lambda a, b: (RULES[wins](a, b) | isnan(b)).select(a, b)


_extremum("max", "greater_equal")
_extremum("min", "less_equal")


@_rule("hypot")
def hypot(a: Reg, b: Reg) -> Reg:
    large, small = abs(a).maximum(abs(b)), abs(a).minimum(abs(b))
    ratio = small / large.eq(0).select(1, large)
    length = large * (1 + ratio * ratio).apply("math.sqrt")
    return (isinf(a) | isinf(b)).select(math.inf, length)


@_rule("absolute")
def absolute(x: Reg) -> Reg:
    return hypot(x.real, x.imag) if x.kind == "c" else abs(x)


@_rule("sign")
def sign(x: Reg) -> Reg:
    if x.kind == "c":
        length = absolute(x)
        scale = length.eq(0).select(1, length)
        real, imag = x.real, x.imag
        along_real = Reg.complex(isinf(imag).select(math.nan, sign(real)), 0)
        along_real = (isinf(real) & isinf(imag)).select(complex(math.nan, math.nan), along_real)
        infinite = isinf(real).select(along_real, Reg.complex(real.like(0), sign(imag)))
        return isinf(length).select(infinite, Reg.complex(real / scale, imag / scale))
    rest = x.eq(0).select(0, x) if x.kind == "f" else x
    return (x > 0).select(1, rest if x.kind == "u" else (x < 0).select(-1, rest))


@_rule("heaviside")
def heaviside(x: Reg, at_zero: Reg) -> Reg:
    return x.eq(0).select(at_zero, (x < 0).select(0, sign(x)))


@_rule("reciprocal")
def reciprocal(x: Reg) -> Reg:
    return (1 / x.cast(dtypes.F64)).cast(x.dtype) if dtypes.is_integer(x.dtype) else 1 / x


@_rule("logaddexp")
def logaddexp(a: Reg, b: Reg) -> Reg:
    gap = a.eq(b).select(0, -abs(a - b))  # equal infinities have no difference
    return a.maximum(b) + gap.apply("math.exp").apply("math.log1p")


@_rule("logaddexp2")
def logaddexp2(a: Reg, b: Reg) -> Reg:
    gap = a.eq(b).select(0, -abs(a - b))
    return a.maximum(b) + gap.apply("math.exp2").apply("math.log1p") * math.log2(math.e)


@_rule("log_expit")
def log_expit(x: Reg) -> Reg:
    return -logaddexp(x.like(0), -x)


@_rule("bitwise_count")
def bitwise_count(x: Reg) -> Reg:
    bits = abs(x).cast(dtypes.unsigned(x.dtype))
    for width, mask in ((1, "55"), (2, "33"), (4, "0f")):  # sums of ever wider fields
        fields = int(mask * bits.dtype.itemsize, 16)
        bits = (bits & fields) + ((bits >> width) & fields)
    return (bits * int("01" * bits.dtype.itemsize, 16)) >> (8 * bits.dtype.itemsize - 8)


def _safe_divisor(b: Reg) -> Reg:
    """`b`, or 1 where dividing by it could trap."""
    return (b.eq(0) | b.eq(-1) if b.kind == "i" else b.eq(0)).select(1, b)


@_rule("fmod")
def fmod(a: Reg, b: Reg) -> Reg:
    return a % (b if a.kind == "f" else _safe_divisor(b))


def _rounds_wrongly(remainder: Reg, b: Reg) -> Reg:
    """Whether truncating division, which left `remainder`, went above the floor."""
    return remainder.ne(0) & ((remainder < 0) ^ (b < 0))


@_rule("remainder")
def remainder(a: Reg, b: Reg) -> Reg:
    rest = fmod(a, b)
    if a.kind == "u":
        return rest
    floored = _rounds_wrongly(rest, b).select(rest + b, rest)
    return rest.eq(0).select(a.like(0).copysign(b), floored) if a.kind == "f" else floored


@_rule("floor_divide")
def floor_divide(a: Reg, b: Reg) -> Reg:
    rest = fmod(a, b)
    quotient = (a - rest) / b if a.kind == "f" else a / _safe_divisor(b)
    if a.kind != "u":
        quotient = _rounds_wrongly(rest, b).select(quotient - 1, quotient)
    if a.kind != "f":
        return b.eq(0).select(0, b.eq(-1).select(-a, quotient) if a.kind == "i" else quotient)
    whole = quotient.apply("math.floor")
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    return b.eq(0).select(a / b, quotient.eq(0).select(a.like(0).copysign(a / b), whole))


@_rule("power", "float_power")
def power(a: Reg, b: Reg) -> Reg:
    if a.kind != "u":
        return a.apply({"f": "math.powf", "c": "complex.pow"}.get(a.kind, "math.ipowi"), b)
    # ipowi reads its exponent as signed. Halving keeps it positive.
    half = a.apply("math.ipowi", b >> 1)
    return half * half * (b & 1).eq(0).select(1, a)


def constant_power(x: Reg, exponent: int) -> Reg:
    """`x ** exponent` by squaring."""
    if exponent < 2:
        return x if exponent else x.like(1)
    half = constant_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _shift_fits(a: Reg, b: Reg) -> Reg:
    return b.bitcast(dtypes.unsigned(b.dtype)) < 8 * a.dtype.itemsize


@_rule("left_shift")
def left_shift(a: Reg, b: Reg) -> Reg:
    return _shift_fits(a, b).select(a << (b & (8 * a.dtype.itemsize - 1)), 0)


@_rule("right_shift")
def right_shift(a: Reg, b: Reg) -> Reg:
    fits = _shift_fits(a, b)
    shifted = a >> fits.select(b, 8 * a.dtype.itemsize - 1)
    return shifted if a.kind == "i" else fits.select(shifted, 0)
