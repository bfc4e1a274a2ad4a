"""Rules for arith and math, on scalars and whole blocks alike.

Integers carry bounds and a known divisor. Bounds keep indices and counters in one word and settle
most checks, and the divisor proves that a dynamic position is aligned.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....ir import dtypes, mlir
from ....ir.dtypes import BF16, BOOL, F32, I32, I64, U32, DType
from ....ir.registers import FLOAT_PREDICATES, INT_PREDICATES, Reg
from . import blocks, elementary, int64
from .blocks import Bounds, Vregs

WORD: Bounds = (-(2**31), 2**31 - 1)

# Over a box of operands on which the condition holds, each has its extremes at the corners.
_MONOTONIC: dict[str, tuple[Callable[[int, int], int], Callable[[Bounds, Bounds], bool]]] = {
    "arith.addi": (operator.add, lambda a, b: True),
    "arith.subi": (operator.sub, lambda a, b: True),
    "arith.muli": (operator.mul, lambda a, b: True),
    "arith.minsi": (min, lambda a, b: True),
    "arith.maxsi": (max, lambda a, b: True),
    "arith.divsi": (lambda a, b: a // b if a >= 0 else -(-a // b), lambda a, b: b[0] > 0),
    "arith.divui": (operator.floordiv, lambda a, b: a[0] >= 0 and b[0] > 0),
    "arith.shli": (operator.lshift, lambda a, b: 0 <= b[0] <= b[1] < 32),
    "arith.shrsi": (operator.rshift, lambda a, b: 0 <= b[0] <= b[1] < 32),
    "arith.shrui": (operator.rshift, lambda a, b: a[0] >= 0 and 0 <= b[0] <= b[1] < 32),
}
_NEUTRAL = {"arith.addi": 0, "arith.subi": 0, "arith.muli": 1, "arith.divsi": 1}
_BITWISE = {"arith.andi": operator.and_, "arith.ori": operator.or_, "arith.xori": operator.xor}


def number(value: Any, dtype: DType = I64) -> Vregs:
    if dtypes.kind(dtype) == "f":
        return Vregs((Reg.of(value, F32),), dtype)
    value = int(value)
    words = [value] if within((value, value), WORD) else [value, value >> 32]
    return Vregs(tuple(Reg.of(word, I32) for word in words), dtype, (), (value, value), abs(value))


def bounds(x: Vregs) -> Bounds:
    assert x.bounds is not None
    return x.bounds


def within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def bounded(x: Vregs, low: int, high: int) -> Vregs:
    """An integer that is known to be in this range."""
    low, high = max(low, bounds(x)[0]), min(high, bounds(x)[1])
    if low == high:
        return number(low, x.dtype)
    return replace(
        x, parts=x.parts[:1] if within((low, high), WORD) else x.parts, bounds=(low, high)
    )


def _lifted(*xs: Vregs | float) -> list[Vregs]:
    dtype = next(x.dtype for x in xs if isinstance(x, Vregs))
    return [x if isinstance(x, Vregs) else number(x, dtype) for x in xs]


def _wrapped(reg: Reg, dtype: DType, like: Vregs) -> Vregs:
    """A word that may have bits beyond those of `dtype`, as a value of that dtype."""
    if dtype == BOOL:
        reg = reg & 1
    elif spare := 32 - 8 * dtype.itemsize:
        reg = (reg << spare) >> spare
    return blocks.from_words([reg], dtype, like.layout)


def _zero_extended(x: Vregs) -> Reg:
    is_negative = x.dtype.itemsize < 4 and bounds(x)[0] < 0
    return x.reg & ((1 << 8 * x.dtype.itemsize) - 1) if is_negative else x.reg


def _result_bounds(name: str, a: Bounds, b: Bounds) -> Bounds | None:
    if name in _MONOTONIC and _MONOTONIC[name][1](a, b):
        corners = [_MONOTONIC[name][0](x, y) for x in a for y in b]
        return min(corners), max(corners)
    if name in _BITWISE:
        if a[0] == a[1] and b[0] == b[1]:
            return _BITWISE[name](a[0], b[0]), _BITWISE[name](a[0], b[0])
        top = (1 << max(max(x, ~x) for x in (*a, *b)).bit_length()) - 1
        if min(a[0], b[0]) < 0:
            return ~top, top
        low = max(a[0], b[0]) if name == "arith.ori" else 0
        return low, min(a[1], b[1]) if name == "arith.andi" else top
    if b[0] > 0 and (name == "arith.remsi" or (name == "arith.remui" and a[0] >= 0)):
        return (0 if a[0] >= 0 else 1 - b[1]), b[1] - 1
    return None


def _integer(name: str, a: Vregs, b: Vregs) -> Vregs:
    dtype, exact = a.dtype, _result_bounds(name, bounds(a), bounds(b))
    if exact and not within(exact, bounds(blocks.from_words(a.parts, dtype, a.layout))):
        exact = None  # it may wrap around
    if exact and exact[0] == exact[1]:
        return number(exact[0], dtype)
    if name in _NEUTRAL and b.known == _NEUTRAL[name]:
        return a
    a, b = blocks.unified(a, b)
    if exact and within(exact, WORD) and len(a.parts) == len(b.parts) == 1:
        result = blocks.from_words([a.reg.apply(name, b.reg)], dtype, a.layout)
    elif dtype == I64:
        result = blocks.from_words(int64.OPS[name](a.words, b.words), dtype, a.layout)
    else:
        left, right = map(_zero_extended, (a, b)) if name.endswith("ui") else (a.reg, b.reg)
        result = _wrapped(left.apply(name, right), dtype, a)
    multiple = a.multiple * b.multiple if name == "arith.muli" else 1
    if name in ("arith.addi", "arith.subi", "arith.minsi", "arith.maxsi", "arith.remsi"):
        multiple = math.gcd(a.multiple, b.multiple)
    result = replace(result, multiple=math.gcd(multiple, blocks.LANES))  # this survives wrapping
    return bounded(result, *exact) if exact else result


def _power(base: Vregs, exponent: Vregs) -> Vregs:
    result = number(1, base.dtype)
    for bit in range(bounds(exponent)[1].bit_length()):
        is_set = compare("ne", compute("arith.andi", exponent, 1 << bit), 0)
        result, base = select(is_set, multiply(result, base), result), multiply(base, base)
    return result


_DERIVED: dict[str, Callable[..., Vregs]] = {
    "arith.maxui": lambda a, b: select(compare("ult", a, b), b, a),
    "arith.minui": lambda a, b: select(compare("ult", a, b), a, b),
    "math.absi": lambda x: compute("arith.maxsi", x, compute("arith.subi", 0, x)),
    "math.ipowi": _power,
}


def _rounded(reg: Reg, dtype: DType, like: Vregs) -> Vregs:
    return Vregs((reg.cast(BF16).cast(F32) if dtype == BF16 else reg,), dtype, like.layout)


def compute(name: str, *operands: Vregs | float) -> Vregs:
    """An op whose operands and result have one dtype."""
    xs = _lifted(*operands)
    if name in _DERIVED:
        return _DERIVED[name](*xs)
    if name in int64.OPS:
        return _integer(name, *xs)
    xs = blocks.unified(*xs)
    if name not in ("arith.addf", "arith.subf", "arith.mulf") and not xs[0].layout:
        xs = [blocks.row_major(x, ()) for x in xs]  # the scalar unit has few float instructions
    return _rounded(elementary.FUNCTIONS[name](*(x.reg for x in xs)), xs[0].dtype, xs[0])


def _binary(name: str) -> Callable[[Vregs | int, Vregs | int], Vregs]:
    return functools.partial(compute, f"arith.{name}")


add, subtract, multiply = _binary("addi"), _binary("subi"), _binary("muli")
minimum, maximum = _binary("minsi"), _binary("maxsi")


def both(a: Vregs, b: Vregs) -> Vregs:
    return b if a.known else a if b.known else compute("arith.andi", a, b)


def _truth(mask: Reg, like: Vregs) -> Vregs:
    return blocks.from_words([mask.cast(I32)], BOOL, like.layout)


def mask(truth: Reg) -> Reg:
    """A bool as Mosaic's i1, which is free if it has just been made from one."""
    op = mlir.producer(truth.value)
    return Reg(op.operands[0]) if op is not None and op.name == "arith.extui" else truth.ne(0)


def compare(predicate: str, left: Vregs | int, right: Vregs | int) -> Vregs:
    """`arith.cmpi`."""
    a, b = _lifted(left, right)
    relation, is_signed = predicate[-2:], not predicate.startswith("u")
    if a.dtype == BOOL and predicate.startswith("s"):
        a, b = (_resized(x, I32, signed=True) for x in (a, b))
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if is_signed or min(a_low, b_low) >= 0:
        least, most = a_low - b_high, a_high - b_low
        gaps = [least, most, *([0] if least < 0 < most else [])]
        if len(outcomes := {getattr(operator, relation)(gap, 0) for gap in gaps}) == 1:
            return number(outcomes.pop(), BOOL)
    a, b = blocks.unified(a, b)
    if len(a.parts) == len(b.parts) == 1:  # extending the sign keeps the unsigned order too
        x, y = (v.reg.bitcast(I32 if is_signed else U32) for v in (a, b))
        return _truth(getattr(Reg if relation in ("eq", "ne") else operator, relation)(x, y), a)
    p, q = (b.words, a.words) if relation in ("gt", "le") else (a.words, b.words)
    holds = (
        p[0].eq(q[0]) & p[1].eq(q[1]) if relation in ("eq", "ne") else int64.less(p, q, is_signed)
    )
    return _truth(~holds if relation in ("ne", "le", "ge") else holds, a)


def _ordered(predicate: str, a: Reg, b: Reg) -> Reg:
    """`arith.cmpf`, with only the five predicates that every release of Mosaic reads alike."""
    position = FLOAT_PREDICATES.index(predicate)
    if position > FLOAT_PREDICATES.index("ord"):
        opposites = ["one", "ole", "olt", "oge", "ogt", "oeq", "ord", "false"]
        return ~_ordered(opposites[position - FLOAT_PREDICATES.index("ueq")], a, b)
    if predicate in ("one", "ord"):
        return (a < b) | (a > b if predicate == "one" else a >= b)
    relation = predicate[1:]
    return (
        a < a
        if predicate == "false"
        else getattr(Reg if relation == "eq" else operator, relation)(a, b)
    )


def select(condition: Vregs, if_true: Vregs | float, if_false: Vregs | float) -> Vregs:
    a, b = _lifted(if_true, if_false)
    if condition.known is not None:
        return a if condition.known else b
    condition, a, b = blocks.unified(condition, a, b)
    pairs = zip(
        *((a.parts, b.parts) if len(a.parts) == len(b.parts) else (a.words, b.words)), strict=True
    )
    chosen = mask(condition.reg)
    hull = a.bounds and b.bounds and (min(a.bounds + b.bounds), max(a.bounds + b.bounds))
    parts = tuple(chosen.select(x, y) for x, y in pairs)
    return Vregs(parts, a.dtype, a.layout, hull, math.gcd(a.multiple, b.multiple))


def _resized(x: Vregs, dtype: DType, signed: bool) -> Vregs:
    """An integer, extended or truncated."""
    if x.dtype == BOOL and signed:
        return subtract(0, replace(x, dtype=dtype))
    if not signed and bounds(x)[0] < 0 and x.dtype != dtype:
        words = [_zero_extended(x), x.reg.like(0)][: len(blocks.stored_as(dtype))]
        return bounded(blocks.from_words(words, dtype, x.layout), 0, 256**x.dtype.itemsize - 1)
    if within(bounds(x), bounds(blocks.from_words(x.parts, dtype, x.layout))):
        return replace(x, dtype=dtype)
    return replace(_wrapped(x.reg, dtype, x), multiple=math.gcd(x.multiple, blocks.LANES))


def convert(name: str, x: Vregs, dtype: DType) -> Vregs:
    """One of arith's casts."""
    signed = not name.endswith(("ui", "uitofp"))
    if name == "arith.extf":
        return replace(x, dtype=dtype)
    if name == "arith.truncf":
        x = x if x.layout else blocks.row_major(x, ())
        return _rounded(x.reg, dtype, x)
    if name == "arith.bitcast":
        shift = 32 - 8 * dtype.itemsize  # a bfloat16 is the top half of its float32
        bits = x.reg.bitcast(I32) >> shift if dtype.kind == "i" else (x.reg << shift).bitcast(F32)
        return blocks.from_words([bits], dtype, x.layout)
    if name in ("arith.sitofp", "arith.uitofp"):
        x = _resized(x, I64, signed)
        x = x if x.layout else blocks.row_major(x, ())
        is_short = len(x.parts) == 1 and (signed or bounds(x)[0] >= 0)
        return _rounded(x.reg.cast(F32) if is_short else int64.to_float(x.words, signed), dtype, x)
    if name in ("arith.fptosi", "arith.fptoui"):
        x = x if x.layout else blocks.row_major(x, ())
        if dtype == I64:
            return blocks.from_words(int64.from_float(x.reg), dtype, x.layout)
        return _wrapped(x.reg.convert(name, I32), dtype, x)
    return _resized(x, dtype, signed)


def _compare_floats(op: mlir.Operation, a: Vregs, b: Vregs) -> Vregs:
    a, b = blocks.unified(a, b)
    return _truth(_ordered(FLOAT_PREDICATES[mlir.attribute(op, "predicate")], a.reg, b.reg), a)


def _same_type(op: mlir.Operation, *xs: Vregs) -> Vregs:
    return compute(op.name, *xs)


def _cast(op: mlir.Operation, x: Vregs) -> Vregs:
    return convert(op.name, x, dtypes.dtype_of(op.result.type))


_CASTS = [
    "bitcast", "extf", "extsi", "extui", "fptosi", "fptoui", "index_cast", "index_castui",
    "sitofp", "truncf", "trunci", "uitofp",
]  # fmt: skip

RULES: dict[str, Callable[..., Vregs]] = {  # (op, *operands) -> result
    **dict.fromkeys([*elementary.FUNCTIONS, *int64.OPS, *_DERIVED], _same_type),
    **{f"arith.{name}": _cast for name in _CASTS},
    "arith.cmpf": _compare_floats,
    "arith.cmpi": lambda op, a, b: compare(INT_PREDICATES[mlir.attribute(op, "predicate")], a, b),
    "arith.select": lambda op, *xs: select(*xs),
}
