"""64-bit integers as pairs of 32-bit words, which is all that a TPU has.

NumPy makes them unasked: sums of int32 and of bool, `argmax` and Python's ints are all int64.
"""

from collections.abc import Callable, Sequence

from ....ir import scf
from ....ir.dtypes import F32, I32, U32
from ....ir.registers import Reg

Pair = Sequence[Reg]  # the low word, then the high one


def _unsigned(word: Reg) -> Reg:
    return word.bitcast(U32)


def _shift_down(word: Reg, count: Reg | int) -> Reg:
    return word.apply("arith.shrui", count)


def _choose(condition: Reg, a: Pair, b: Pair) -> Pair:
    return [condition.select(x, y) for x, y in zip(a, b, strict=True)]


def less(a: Pair, b: Pair, signed: bool) -> Reg:
    above = a[1] < b[1] if signed else _unsigned(a[1]) < _unsigned(b[1])
    return above | (a[1].eq(b[1]) & (_unsigned(a[0]) < _unsigned(b[0])))


def _add(a: Pair, b: Pair) -> Pair:
    low = a[0] + b[0]
    return low, a[1] + b[1] + (_unsigned(low) < _unsigned(a[0])).cast(I32)


def _subtract(a: Pair, b: Pair) -> Pair:
    return a[0] - b[0], a[1] - b[1] - (_unsigned(a[0]) < _unsigned(b[0])).cast(I32)


def _negate_if(condition: Reg, a: Pair) -> Pair:
    return _choose(condition, _subtract([a[0].like(0)] * 2, a), a)


def _magnitude(a: Pair) -> Pair:
    return _negate_if(a[1] < 0, a)


def _multiply(a: Pair, b: Pair) -> Pair:
    (a0, a1), (b0, b1) = ((word & 0xFFFF, _shift_down(word, 16)) for word in (a[0], b[0]))
    middle = a1 * b0 + _shift_down(a0 * b0, 16)
    carry = a1 * b1 + _shift_down(middle, 16) + _shift_down(a0 * b1 + (middle & 0xFFFF), 16)
    return a[0] * b[0], carry + a[0] * b[1] + a[1] * b[0]


def _divide(a: Pair, b: Pair) -> tuple[Pair, Pair]:
    """The unsigned quotient and remainder, one bit at a time."""

    def step(_: object, words: list[Reg]) -> list[Reg]:
        # The dividend moves up into the remainder, and the quotient's bits follow it.
        carries = [0, *(_shift_down(word, 31) for word in words[:3])]
        low, high, *rest = ((w << 1) | carry for w, carry in zip(words, carries, strict=True))
        fits = (words[3] < 0) | ~less(rest, b, signed=False)
        return [low | fits.cast(I32), high, *_choose(fits, _subtract(rest, b), rest)]

    words = [*a, a[0].like(0), a[0].like(0)]
    if a[0].shape:  # Mosaic cannot carry a vector that starts as a broadcast and does not stay one
        for _ in range(64):
            words = step(None, words)
    else:
        words = scf.fold(0, 64, 1, words, step)
    return words[:2], words[2:]


def _shift_left(a: Pair, b: Pair) -> Pair:
    count = b[0] & 31
    low, high = a[0] << count, (a[1] << count) | _shift_down(_shift_down(a[0], 1), 31 - count)
    return _choose(b[0] < 32, (low, high), (low.like(0), low))


def _shift_right(a: Pair, b: Pair, signed: bool) -> Pair:
    count = b[0] & 31
    low = _shift_down(a[0], count) | ((a[1] << 1) << (31 - count))
    high, fill = (a[1] >> count, a[1] >> 31) if signed else (_shift_down(a[1], count), low.like(0))
    return _choose(b[0] < 32, (low, high), (high, fill))


OPS: dict[str, Callable[..., Pair]] = {
    "arith.addi": _add,
    "arith.subi": _subtract,
    "arith.muli": _multiply,
    "arith.andi": lambda a, b: (a[0] & b[0], a[1] & b[1]),
    "arith.ori": lambda a, b: (a[0] | b[0], a[1] | b[1]),
    "arith.xori": lambda a, b: (a[0] ^ b[0], a[1] ^ b[1]),
    "arith.minsi": lambda a, b: _choose(less(a, b, signed=True), a, b),
    "arith.maxsi": lambda a, b: _choose(less(a, b, signed=True), b, a),
    "arith.divui": lambda a, b: _divide(a, b)[0],
    "arith.remui": lambda a, b: _divide(a, b)[1],
    "arith.divsi": lambda a, b: _negate_if((a[1] ^ b[1]) < 0, _divide(*map(_magnitude, (a, b)))[0]),
    "arith.remsi": lambda a, b: _negate_if(a[1] < 0, _divide(*map(_magnitude, (a, b)))[1]),
    "arith.shli": _shift_left,
    "arith.shrsi": lambda a, b: _shift_right(a, b, signed=True),
    "arith.shrui": lambda a, b: _shift_right(a, b, signed=False),
}


def to_float(a: Pair, signed: bool) -> Reg:
    """Rounded once: the bits that do not fit in a word are first folded into its lowest one."""
    size = _magnitude(a) if signed else a
    excess = 32 - size[1].apply("math.ctlz")
    top = _shift_right(size, [excess], signed=False)[0]
    is_inexact = _shift_left([top, top.like(0)], [excess])[0].ne(size[0])
    scale = ((excess + 127) << 23).bitcast(F32)
    value = (top | is_inexact.cast(I32)).convert("arith.uitofp", F32) * scale
    return (a[1] < 0).select(-value, value) if signed else value


def from_float(x: Reg) -> Pair:
    size = abs(x).apply("math.floor")
    high = (size * 2.0**-32).apply("math.floor")
    words = [word.convert("arith.fptoui", I32) for word in (size - high * 2.0**32, high)]
    return _negate_if(x < 0, words)
