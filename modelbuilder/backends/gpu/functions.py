"""Real functions that the CPU takes from libm, which a GPU does not have.

None of them needs a fused multiply-add, since Vulkan may split one.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ...elementary import GUARDS
from ...elementary.expansions import EXPANSIONS
from ...ir import dtypes, scf
from ...ir.dtypes import F32, F64, I64, U64
from ...ir.registers import Reg
from ...ir.trace import create, new_block

# The binary digits of 1 / (2 * pi), after a word of zeros.
_TURNS = (
    0x0000000000000000, 0x28BE60DB9391054A, 0x7F09D5F47D4D3770, 0x36D8A5664F10E410,
    0x7F9458EAF7AEF158, 0x6DC91B8E909374B8, 0x01924BBA82746487, 0x3F877AC72C4A69CF,
    0xBA208D7D4BAED121, 0x3A671C09AD17DF90, 0x4E64758E60D4CE7D, 0x272117E2EF7E4A0E,
    0xC7FE25FFF7816603, 0xFBCBC462D6829B47, 0xDB4D9FB3C9F2C26D, 0xD3D18FD9A797FA8B,
    0x5D49EEB1FAF97C5E, 0xCF41CE7DE294A4BA, 0x9AFED7EC47E35742,
)  # fmt: skip
# Whole exponents up to this are multiplied out, so that 10.0 ** 3 is exact.
_LARGEST_SQUARED = {F32: 16, F64: 64}


def function(name: str, x: Reg, *others: Reg) -> Reg:
    """The op `name`, as a flat kernel has it."""
    return FUNCTIONS[name](x, *others) if name in FUNCTIONS else x.apply(name, *others)


def repeat(state: list[Reg], test: Callable[..., Reg], step: Callable[..., list[Reg]]) -> list[Reg]:
    """`state = step(*state)` for as long as `test(*state)`."""
    types = [x.value.type for x in state]
    loop = create("scf.while", [x.value for x in state], types, 2)
    with new_block(loop, types) as values:
        create("scf.condition", [test(*map(Reg, values)).value, *values])
    with new_block(loop, types, region=1) as values:
        create("scf.yield", [x.value for x in step(*map(Reg, values))])
    return list(map(Reg, loop.results))


def is_finite(x: Reg) -> Reg:
    return abs(x) <= np.finfo(x.dtype).max


def bits(x: Reg) -> Reg:
    return x.bitcast(dtypes.signed(x.dtype))


def _remainder(a: Reg, b: Reg) -> Reg:
    """By long division, since a device's own is `a - b * trunc(a / b)`, which is not exact."""
    info, divisor = np.finfo(a.dtype), abs(b)
    fraction = (1 << info.nmant) - 1
    is_defined = is_finite(a) & (divisor > 0)
    normal = (divisor < info.tiny).select(divisor * 2.0**info.nmant, divisor)

    def subtract(rest: Reg) -> list[Reg]:
        multiple = (bits(rest) & ~fraction | bits(normal) & fraction).bitcast(a.dtype)
        multiple = (multiple > rest).select(multiple * 0.5, multiple)
        return [rest - (rest < 2 * info.tiny).select(subnormal_multiple(rest), multiple)]

    def subnormal_multiple(rest: Reg) -> Reg:  # down here, the bits are in proportion to the value
        return (bits(rest) - bits(rest) % bits(divisor)).bitcast(a.dtype)

    (rest,) = repeat([abs(a)], lambda rest: is_defined & (rest >= divisor), subtract)
    return is_defined.select(rest.copysign(a), math.nan)


def _high_product(a: Reg, b: Reg) -> Reg:
    """The upper half of the product of two u64."""
    (a0, a1), (b0, b1) = ((x & 0xFFFFFFFF, x >> 32) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)


def quarter_turns(x: Reg) -> tuple[Reg, Reg]:
    """`n` and `r` such that `abs(x)` is `n * pi / 2 + r`, for an `x` of at least 1/4 in size.

    This is Payne and Hanek's method: only the digits of 1 / (2 * pi) near x's exponent matter.
    """
    info, fields = np.finfo(x.dtype), bits(abs(x)).cast(U64)
    mantissa = fields & (1 << info.nmant) - 1 | 1 << info.nmant
    first = (fields >> info.nmant) + (64 + 1 - info.maxexp - info.nmant)
    word, shift, words = first >> 6, first & 63, []
    for ahead in range(3):
        choices = enumerate(_TURNS[ahead : ahead + 17])
        words.append(
            functools.reduce(lambda y, c: word.eq(c[0]).select(c[1], y), choices, word.like(0))
        )
    high, low = (words[i] << shift | words[i + 1] >> 1 >> 63 - shift for i in (0, 1))
    turns = mantissa * high + _high_product(mantissa, low)
    n = turns + (1 << 61) >> 62
    rest = (turns - (n << 62)).bitcast(I64).cast(x.dtype)
    rest += (mantissa * low >> 11).cast(x.dtype) * 2.0**-53
    return n.bitcast(I64), rest * (math.pi * 2.0**-63)


def _circular(name: str, x: Reg) -> Reg:
    """Reduces a large angle beforehand."""

    def reduced() -> list[Reg]:
        n, r = quarter_turns(x)
        angle = r + (n > 2).select(-1, n).cast(x.dtype) * (math.pi / 2)
        return [is_finite(x).select((x < 0).select(-angle, angle), math.nan)]

    return scf.choose(GUARDS[name, x.dtype](x), reduced, lambda: [x], [x])[0].apply(name)


def _whole_power(base: Reg, exponent: Reg) -> Reg:
    total, factor, count = base.like(1), base, abs(exponent).cast(I64)
    for bit in range(_LARGEST_SQUARED[base.dtype].bit_length()):
        total, factor = (count & 1 << bit).eq(0).select(total, total * factor), factor * factor
    return (exponent < 0).select(1 / total, total)


def _positive_power(x: Reg, y: Reg) -> Reg:
    """As `2 ** (e * y + y * log2(m))`, in which the large term is exact. Both are finite."""
    if x.dtype == F32:
        return x.apply("math.powf", y)
    is_tiny = x < 2.0**-1022
    fields = bits(is_tiny.select(x * 2.0**64, x))
    e = fields - 0x3FE6A09E667F3BCD >> 52  # leaves m between sqrt(1/2) and sqrt(2)
    m = (fields - (e << 52)).bitcast(F64)
    e = is_tiny.select(e - 64, e).cast(F64)
    y_high = (bits(y) & -(1 << 12)).bitcast(F64)
    large, small = e * y_high, e * (y - y_high) + y * m.apply("math.log2")
    whole = (large + small).apply("math.floor").maximum(-2000).minimum(2000)
    half = (whole * 0.5).apply("math.floor")
    first, second = ((n.cast(I64) + 1023 << 52).bitcast(F64) for n in (half, whole - half))
    power = ((large - whole) + small).apply("math.exp2") * first * second
    rough = y * x.apply("math.log2")
    return (abs(rough) > 1100).select((rough > 0).select(x.like(math.inf), 0), power)


def _power(x: Reg, y: Reg) -> Reg:
    size, is_whole = abs(x), y.apply("math.floor").eq(y)
    is_odd = is_whole & (y * 0.5).apply("math.floor").ne(y * 0.5)
    limit = (size > 1).eq(y > 0).select(x.like(math.inf), 0)
    power = (is_finite(x) & is_finite(y) & size.ne(0)).select(_positive_power(size, y), limit)
    largest = float(np.finfo(x.dtype).max) / 16  # which keeps reciprocals from being subnormal
    is_modest = is_whole & (abs(y) <= _LARGEST_SQUARED[x.dtype])
    is_modest &= (power > 1 / largest) & (power < largest)
    power = size.eq(1).select(1, is_modest.select(_whole_power(size, y), power))
    is_undefined = ((x < 0) & is_finite(x) & ~is_whole) | x.is_nan() | y.is_nan()
    power = is_undefined.select(math.nan, is_odd.select(power.copysign(x), power))
    return (y.eq(0) | x.eq(1)).select(1, power)


def erfc_of_large(x: Reg, exp: Callable[[Reg], Reg] = lambda x: x.apply("math.exp")) -> Reg:
    """For `x` above 1.2, by the even part of Laplace's continued fraction."""
    square, tail = x * x, x.like(0)
    for n in range(16 if x.dtype == F32 else 72, 0, -1):
        tail = n * (n - 0.5) / (square + (2 * n + 0.5) - tail)
    size = exp(-square) * x * math.pi**-0.5 / (square + 0.5 - tail)
    return (x > 30).select(0, size)


def _erfc(x: Reg) -> Reg:
    return (x > 1.2).select(erfc_of_large(x), 1 - x.apply("math.erf"))


def series(x: Reg, coefficients: Sequence[float]) -> Reg:
    """The polynomial with these coefficients, lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


# On float32 and float64. What they emit is in `elementary.APPROXIMATIONS`, within its guards.
FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "arith.remf": _remainder,
    "math.cbrt": functools.partial(EXPANSIONS["math.cbrt"], function),
    "math.erfc": _erfc,
    "math.powf": _power,
    **{name: functools.partial(_circular, name) for name in ("math.sin", "math.cos", "math.tan")},
}
