"""The arith, math and complex ops, on registers of any width."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from ... import elementary
from ...elementary.expansions import EXPANSIONS
from ...fusion.operations import COMPLEX_ELEMENTARY, ELEMENTARY, Operation, ops_of
from ...ir import dtypes, mlir, scf
from ...ir.dtypes import BF16, BOOL, F16, F32, F64, I16, I32, I64, U32, DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.trace import emit
from . import unit
from .pointers import Number, Pair, any_lane, call, each, from_lanes, held_as, joined, lane, parts

# Ops that LLVM's conversion takes as they are.
_UNCHANGED = (
    ops_of("arith", "addf subf mulf divf negf maxnumf minnumf addi subi muli andi ori xori")
    | ops_of("arith", "shli shrsi shrui maxsi maxui minsi minui")
    | ops_of("math", "absf absi sqrt floor ceil trunc round roundeven copysign fma ctlz")
)
_FUSIBLE = ops_of("arith", "addf subf mulf")
_CASTS = ops_of("arith", "extsi extui trunci sitofp uitofp fptosi fptoui bitcast")
_LIBM = {op: op.removeprefix("math.") for op in ELEMENTARY}
_LIBM |= {"math.powf": "pow", "arith.remf": "fmod"}
_WHOLE_EXPONENTS = {*range(-128, 129)} - {0}
_COMPLEX_LIBM = {op: op.replace("complex.", "c") for op in COMPLEX_ELEMENTARY}


def compute(operation: Operation, *operands: Any) -> Number:
    """Emits one scalar op."""
    name, source, result, predicate = operation
    if name == "arith.select":
        return each(operands[0].select, *operands[1:])
    if name in ("arith.extf", "arith.truncf"):
        return _from_float(_to_float(operands[0], source), result)
    if name != "arith.bitcast" and (source in (F16, BF16) or result in (F16, BF16)):
        wide = operation._replace(source=dtypes.widened(source), result=dtypes.widened(result))
        value: Any = compute(wide, *(_to_float(x, source) for x in operands))
        return _from_float(value, result) if wide.result != result else value
    first, *others = operands
    if name in _RULES:
        return _RULES[name](*operands)
    if name in _FUSIBLE and unit.current().options.fuse_multiply_adds:
        return first.apply(name, *others, fastmath=ir.Attribute.parse("#arith.fastmath<contract>"))
    if name in _UNCHANGED:
        return first.apply(name, *others)
    if predicate is not None:
        values = [x.value for x in operands]
        return Reg(emit(name, values, first.type_for(BOOL), predicate=predicate), BOOL)
    if name == "arith.fptosi" and result == I64 and first.shape and _lacks_wide_conversions():
        return _to_int64(first)
    if name in _CASTS:
        return first if first.dtype == held_as(result) else first.convert(name, held_as(result))
    if name in _LIBM:
        return real_function(name, *operands)
    if name in _COMPLEX_LIBM:
        return _by_lane(functools.partial(_complex_libm, _COMPLEX_LIBM[name]), *operands)
    is_unsigned = name == "arith.index_castui"
    return held((Reg(first.value, dtypes.unsigned(source)) if is_unsigned else first).cast(result))


def _lacks_wide_conversions() -> bool:
    target = unit.current().target
    return target.has("avx") and not target.has("avx512dq")


def _to_int64(x: Reg) -> Reg:
    """Adding a large float leaves the integer in the low bits. Others go a lane at a time."""
    shift = x.cast(F64).like(1.5 * 2**52)
    small = (x.apply("math.trunc").cast(F64) + shift).bitcast(I64) - shift.bitcast(I64)
    is_large = any_lane(abs(x) >= 2.0**51)
    return scf.choose(is_large, lambda: [x.convert("arith.fptosi", I64)], lambda: [small], [small])[
        0
    ]


def held(x: Reg) -> Reg:
    return Reg(x.value, dtypes.signless(x.dtype))


def overflows(operation: str, a: Reg, b: Reg) -> Reg:
    """Whether "add", "sub" or "mul" wraps, as the processor's flag says."""
    a, b = (x.broadcast(a.shape or b.shape) for x in (a, b))
    for x, factor in ((a, _constant_in(b)), (b, _constant_in(a))) if operation == "mul" else ():
        if x.shape and factor and factor > 0:  # vectors have no such flag, nor wide products
            return (x > (2**63 - 1) // factor) | (x < -(2**63 // factor))
    flag = a.type_for(BOOL)
    pair = ir.Type.parse(f"!llvm.struct<({a.value.type}, {flag})>")
    both = emit(f"llvm.intr.s{operation}.with.overflow", [a.value, b.value], pair)
    return Reg(emit("llvm.extractvalue", [both], flag, position=ir.DenseI64ArrayAttr.get([1])))


def multiply_add(a: Reg, b: Reg, c: Reg) -> Reg:
    return a.fma(b, c) if unit.current().target.has_fma else a * b + c


def _to_float(x: Reg, dtype: DType) -> Reg:
    """Widens a 16-bit float."""
    return (x.cast(I32) << 16).bitcast(F32) if dtype == BF16 else x.cast(F32) if dtype == F16 else x


def _from_float(x: Reg, dtype: DType) -> Reg:
    if dtype.itemsize == 2 and x.dtype == F64:
        # Rounding to odd on the way keeps two roundings from differing from one.
        near = x.cast(F32)
        back, bits = near.cast(F64), near.bitcast(I32)
        toward_zero = (abs(back) > abs(x)).select(bits - 1, bits)
        x = back.eq(x).select(near, (toward_zero | 1).bitcast(F32))
    if dtype != BF16:
        return x.cast(dtype)
    bits = x.bitcast(U32)
    rounded = x.is_nan().select(bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (rounded >> 16).cast(I16)


def _by_lane(function: Callable[..., Number], *operands: Number) -> Number:
    if not (shape := parts(operands[0])[0].shape):
        return function(*operands)
    picks = [functools.partial(lane, position=i) for i in range(shape[0])]
    results = [parts(function(*(each(pick, x) for x in operands))) for pick in picks]
    return joined([from_lanes(column) for column in zip(*results, strict=True)])


def real_function(name: str, *operands: Reg) -> Any:
    """An elementary function: our own vector code where there is some, and otherwise libm."""
    dtype = operands[0].dtype
    symbol = _LIBM[name] + ("f" if dtype == F32 else "")

    def exact() -> Any:
        return _by_lane(lambda *xs: call(symbol, xs, dtype), *operands)

    if (name, dtype) not in elementary.APPROXIMATIONS or not unit.current().target.has_fma:
        return exact()
    if name == "math.powf" and (exponent := _constant_in(operands[1])) in _WHOLE_EXPONENTS:
        return elementary.powers.whole_power(operands[0], int(exponent))
    result = elementary.APPROXIMATIONS[name, dtype](*operands)
    if guard := elementary.GUARDS.get((name, dtype)):
        beyond = guard(*operands)
        (result,) = scf.choose(
            any_lane(beyond), lambda: [beyond.select(exact(), result)], lambda: [result], [result]
        )
    return result


def _constant_in(x: Reg) -> Any:
    """The number that every lane of `x` holds, if that is known."""
    source = mlir.producer(x.value)
    if source is not None and source.name == "vector.broadcast":
        source = mlir.producer(source.operands[0])
    is_known = source is not None and source.name == "arith.constant"
    return getattr(source.attributes["value"], "value", None) if is_known else None  # type: ignore[union-attr]


def _complex_libm(symbol: str, *operands: Pair) -> Pair:
    # A double complex travels as two doubles on x86-64 and on AArch64. A float complex does not.
    dtype, double = operands[0].real.dtype, dtypes.element_type(F64)
    arguments = [part.cast(F64).value for x in operands for part in x]
    both = unit.call_values(symbol, arguments, ir.Type.parse("!llvm.struct<(f64, f64)>"))
    halves = (
        emit("llvm.extractvalue", [both], double, position=ir.DenseI64ArrayAttr.get([i]))
        for i in (0, 1)
    )
    return Pair(*(Reg(half).cast(dtype) for half in halves))


def _divide(a: Reg, b: Reg, op: str) -> Reg:
    """Integer division that cannot trap, since lanes past the end of an array hold anything."""
    flips = b.eq(-1) if op.endswith("si") else b.ne(b)
    divisor = (b.eq(0) | flips).select(1, b)
    if a.shape and a.dtype.itemsize <= 4 and a.kind != "b" and _constant_in(b) is None:
        # Vectors cannot divide integers, but a float that is twice as wide gets these exactly.
        sign, wide = op[-2], F64 if a.dtype.itemsize == 4 else F32
        x, y = (term.convert(f"arith.{sign}itofp", wide) for term in (a, divisor))
        quotient = (x / y).convert(f"arith.fpto{sign}i", a.dtype)
        result = quotient if "div" in op else a - quotient * divisor
    else:
        result = a.apply(op, divisor)
    return flips.select(-a, result) if op == "arith.divsi" else result


def _on_one_dtype(name: str, *operands: Reg) -> Any:
    return compute(Operation(name, operands[0].dtype, operands[0].dtype), *operands)


def complex_multiply(a: Pair, b: Pair) -> Pair:
    return Pair(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def complex_divide(a: Pair, b: Pair) -> Pair:
    """Smith's method, which avoids squaring the divisor."""
    upright = abs(b.real) >= abs(b.imag)
    large, small = upright.select(b.real, b.imag), upright.select(b.imag, b.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = upright.select(a.real + a.imag * ratio, a.real * ratio + a.imag) * scale
    imag = upright.select(a.imag - a.real * ratio, a.imag * ratio - a.real) * scale
    by_zero = large.eq(0) & small.eq(0)
    return Pair(by_zero.select(a.real / 0.0, real), by_zero.select(a.imag / 0.0, imag))


def _complex_expm1(z: Pair) -> Pair:
    half = real_function("math.sin", z.imag * 0.5)
    real = real_function("math.expm1", z.real) * real_function("math.cos", z.imag) - 2 * half * half
    return Pair(real, real_function("math.exp", z.real) * real_function("math.sin", z.imag))


def _complex_log1p(z: Pair) -> Number:
    return _by_lane(functools.partial(_complex_libm, "clog"), Pair(z.real + 1, z.imag))


_RULES: dict[str, Callable[..., Any]] = {
    # LLVM's own versions also order the two zeros, which NumPy does not, at twice the cost.
    "arith.maximumf": lambda a, b: a.is_nan().select(a, (a > b).select(a, b)),
    "arith.minimumf": lambda a, b: a.is_nan().select(a, (a < b).select(a, b)),
    "complex.create": Pair,
    "complex.re": lambda z: z.real,
    "complex.im": lambda z: z.imag,
    "complex.add": functools.partial(each, operator.add),
    "complex.sub": functools.partial(each, operator.sub),
    "complex.mul": complex_multiply,
    "complex.div": complex_divide,
    "complex.expm1": _complex_expm1,
    "complex.log1p": _complex_log1p,
}
for _op in ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui"):
    _RULES[_op] = functools.partial(_divide, op=_op)
for _op in ("arith.floordivsi", "arith.ceildivsi", "math.ipowi", "math.rsqrt"):
    _RULES[_op] = functools.partial(EXPANSIONS[_op], _on_one_dtype)
