"""Rules for arith, and for the exact part of math."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from ...elementary.expansions import EXPANSIONS
from ...ir import dtypes, mlir, nests
from ...ir.dtypes import BOOL, I32, DType
from ...ir.registers import FLOAT_PREDICATES, INT_PREDICATES, Reg
from ..gpu.functions import repeat
from . import formats
from .formats import is_nan, with_sign
from .thread import Thread, rule

# Each takes and gives registers of one dtype, and `compute` fits that to the program's own.
FUNCTIONS: dict[str, Callable[..., Reg]] = {}

_NATIVE = {
    "arith": "addf subf mulf divf negf addi subi muli andi ori xori divsi divui remui maxsi minsi "
    "maxui minui shli shrsi shrui",
    "math": "absf absi floor ceil fma",
}
_ON_BOOL = {"addi": "xori", "subi": "xori", "muli": "andi", "maxui": "ori", "minui": "andi"}


def compute(name: str, dtype: DType, *operands: Reg) -> Reg:
    """The scalar op `name` on values of `dtype`."""
    if dtype == BOOL:
        name = "arith." + _ON_BOOL.get(name[6:], name[6:])
    elif name.endswith("ui"):
        operands = tuple(formats.zero_extended(x, dtype) for x in operands)
    return formats.narrowed(FUNCTIONS[name](*operands), dtype)


def _elementwise(thread: Thread, op: mlir.Operation, *operands: Any) -> list[Any]:
    return [compute(op.name, dtypes.dtype_of(op.result.type), *operands)]


def define(name: str, function: Callable[..., Reg]) -> None:
    FUNCTIONS[name] = function
    rule(name)(_elementwise)


def _native(name: str, x: Reg, *others: Reg) -> Reg:
    return x.apply(name, *others)


def expanded(name: str) -> Callable[..., Reg]:
    """The op as every target that lacks it writes it."""
    return functools.partial(EXPANSIONS[name], lambda name, *operands: FUNCTIONS[name](*operands))


def _integer_power(base: Reg, exponent: Reg) -> Reg:
    """Unlike the expansion, it stops early, which spares the iterations that Mesa allows."""

    def square(total: Reg, factor: Reg, rest: Reg) -> list[Reg]:
        return [(rest & 1).eq(0).select(total, total * factor), factor * factor, rest >> 1]

    total = repeat([base.like(1), base, exponent], lambda *state: state[2] > 0, square)[0]
    reciprocal = abs(base).eq(1).select((exponent & 1).eq(0).select(1, base), 0)
    return (exponent < 0).select(reciprocal, total)


def _extremum(wins: Callable[[Reg, Reg], Reg], keeps_nan: bool) -> Callable[[Reg, Reg], Reg]:
    def function(a: Reg, b: Reg) -> Reg:
        first, second = (is_nan(a), is_nan(b)) if keeps_nan else (is_nan(b), is_nan(a))
        return (first | wins(a, b) & ~second).select(a, b)

    return function


def _round(x: Reg, to_even: bool) -> Reg:
    """By way of floor, since Mesa's own rounding of f64 is wrong at ties."""
    whole = abs(x).apply("math.floor")
    rest, is_odd = abs(x) - whole, (whole * 0.5).apply("math.floor") < whole * 0.5
    goes_up = (rest > 0.5) | rest.eq(0.5) & is_odd if to_even else rest >= 0.5
    return with_sign(goes_up.select(whole + 1, whole), x)


for _dialect, _names in _NATIVE.items():
    for _name in _names.split():
        define(f"{_dialect}.{_name}", functools.partial(_native, f"{_dialect}.{_name}"))
define("arith.remsi", lambda a, b: a - a / b * b)  # Vulkan leaves negative operands undefined
define("math.sqrt", lambda x: (x < 0).select(math.nan, x.apply("math.sqrt")))  # and here too
define("arith.floordivsi", expanded("arith.floordivsi"))
define("arith.ceildivsi", expanded("arith.ceildivsi"))
define("arith.maximumf", _extremum(operator.ge, keeps_nan=True))
define("arith.minimumf", _extremum(operator.le, keeps_nan=True))
define("arith.maxnumf", _extremum(operator.ge, keeps_nan=False))
define("arith.minnumf", _extremum(operator.le, keeps_nan=False))
define("math.copysign", with_sign)
define("math.trunc", lambda x: with_sign(abs(x).apply("math.floor"), x))
define("math.round", functools.partial(_round, to_even=False))
define("math.roundeven", functools.partial(_round, to_even=True))
define("math.ipowi", _integer_power)


@rule("arith.select")
def _select(thread: Thread, op: mlir.Operation, *operands: Any) -> list[Any]:
    return [Reg.select(*operands)]


@rule("arith.constant")
def _constant(thread: Thread, op: mlir.Operation) -> list[Any]:
    number = nests.constant_of(op)
    return [Reg.of(number[()], formats.in_register(number.dtype))]


def _extended(x: Reg, dtype: DType, is_signed: bool) -> Reg:
    """An integer of `dtype`, in a register whose own dtype says how it is to be read."""
    if dtype == BOOL:
        return -x.cast(I32) if is_signed else x.cast(I32)
    return x if is_signed else formats.zero_extended(x, dtype).bitcast(dtypes.unsigned(x.dtype))


@rule(
    "arith.extf", "arith.truncf", "arith.extsi", "arith.extui", "arith.trunci", "arith.sitofp",
    "arith.uitofp", "arith.fptosi", "arith.fptoui", "arith.index_cast", "arith.index_castui",
)  # fmt: skip
def _cast(thread: Thread, op: mlir.Operation, x: Reg) -> list[Any]:
    source, target = dtypes.dtype_of(op.operands[0].type), dtypes.dtype_of(op.result.type)
    wide = formats.in_memory(target)
    if op.name.startswith("arith.fpto"):
        x = x.convert(op.name, wide)
    elif x.kind != "f":
        x = _extended(x, source, is_signed="ui" not in op.name)
    if target == BOOL:
        return [(x & 1).ne(0)]
    return [formats.narrowed(x if x.kind == "f" and target.itemsize == 2 else x.cast(wide), target)]


@rule("arith.bitcast")
def _bitcast(thread: Thread, op: mlir.Operation, x: Reg) -> list[Any]:
    source, target = dtypes.dtype_of(op.operands[0].type), dtypes.dtype_of(op.result.type)
    return [formats.from_bits(formats.to_bits(x, source), target)]


@rule("math.ctlz")
def _leading_zeros(thread: Thread, op: mlir.Operation, x: Reg) -> list[Any]:
    dtype = dtypes.dtype_of(op.result.type)
    rest, count = _extended(x, dtype, is_signed=False), x.like(8 * dtype.itemsize)
    for shift in (32, 16, 8, 4, 2, 1)[x.dtype.itemsize == 4 :]:
        is_long = (rest >> shift).ne(0)
        rest, count = is_long.select(rest >> shift, rest), is_long.select(count - shift, count)
    return [count - rest]


@rule("arith.cmpi")
def _compare_integers(thread: Thread, op: mlir.Operation, *operands: Reg) -> list[Any]:
    name = INT_PREDICATES[mlir.attribute(op, "predicate")]
    dtype, is_signed = dtypes.dtype_of(op.operands[0].type), not name.startswith("u")
    return [_relation(name[-2:])(*(_extended(x, dtype, is_signed) for x in operands))]


@rule("arith.cmpf")
def _compare_floats(thread: Thread, op: mlir.Operation, a: Reg, b: Reg) -> list[Any]:
    name = FLOAT_PREDICATES[mlir.attribute(op, "predicate")]
    # Drivers and wgpu's translator both blur the ordered and the unordered comparisons.
    unordered = is_nan(a) | is_nan(b)
    if name in ("false", "true"):
        return [unordered.like(name == "true")]
    if name in ("ord", "uno"):
        return [unordered if name == "uno" else ~unordered]
    holds = _relation(name[1:])(a, b)
    return [holds | unordered if name.startswith("u") else holds & ~unordered]


def _relation(name: str) -> Callable[[Reg, Reg], Reg]:
    return getattr(Reg if name in ("eq", "ne") else operator, name)
