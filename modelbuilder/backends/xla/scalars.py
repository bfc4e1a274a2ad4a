"""Rules for arith, math and complex. Each works on scalars and on whole arrays alike."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ir import dtypes, mlir
from ..interpreter.scalars import (
    ALSO_COMPLEX,
    as_rule,
    as_signed,
    as_unsigned,
    bitwise_on_bool,
    on_unsigned,
    result_dtype,
)
from .replay import RULES, Replay, is_traced, rule


def _integer_power(base: Any, exponent: Any) -> Any:
    # jnp.power looks at only the low six bits of the exponent.
    base, exponent = jnp.broadcast_arrays(base, exponent)

    def step(_: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        total, square, bits = state
        return jnp.where(bits & 1, total * square, total), square * square, bits >> 1

    total = lax.fori_loop(0, 8 * base.dtype.itemsize, step, (jnp.ones_like(base), base, exponent))
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, total[0])


def _keeping_nan(extreme: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    # On a CPU, XLA hands large reductions and what feeds them to a library whose max drops NaN.
    return lambda a, b: jnp.where(jnp.isnan(a) | jnp.isnan(b), a + b, extreme(a, b))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("arith.addf", "complex.add"), lax.add),
    **dict.fromkeys(("arith.subf", "complex.sub"), lax.sub),
    **dict.fromkeys(("arith.mulf", "complex.mul"), lax.mul),
    **dict.fromkeys(("arith.divsi", "complex.div"), lax.div),
    **dict.fromkeys(("arith.remf", "arith.remsi"), lax.rem),
    **dict.fromkeys(("math.absf", "math.absi"), lax.abs),
    **dict.fromkeys(("math.powf", "complex.pow"), lax.pow),
    **dict.fromkeys(("math.fma", "vector.fma"), lambda a, b, c: lax.add(lax.mul(a, b), c)),
    "arith.addi": bitwise_on_bool(lax.add),
    "arith.subi": bitwise_on_bool(lax.sub),
    "arith.muli": jnp.multiply,
    "arith.negf": lax.neg,
    "arith.maximumf": _keeping_nan(lax.max),
    "arith.minimumf": _keeping_nan(lax.min),
    "arith.maxsi": lax.max,
    "arith.minsi": lax.min,
    "arith.maxnumf": jnp.fmax,
    "arith.minnumf": jnp.fmin,
    "arith.andi": lax.bitwise_and,
    "arith.ori": lax.bitwise_or,
    "arith.xori": lax.bitwise_xor,
    "arith.floordivsi": jnp.floor_divide,
    "arith.ceildivsi": lambda a, b: -jnp.floor_divide(-a, b),
    "arith.divui": on_unsigned(lax.div),
    "arith.remui": on_unsigned(lax.rem),
    "arith.maxui": on_unsigned(lax.max),
    "arith.minui": on_unsigned(lax.min),
    "arith.shli": lax.shift_left,
    "arith.shrsi": lax.shift_right_arithmetic,
    "arith.shrui": lax.shift_right_logical,
    "arith.select": jnp.where,
    "math.ipowi": _integer_power,
    "math.exp2": lambda x: lax.pow(np.array(2, x.dtype), x),  # exact at integers, unlike lax.exp2
    "math.roundeven": jnp.rint,
    "math.round": lax.round,
    "math.ctlz": lax.clz,
    "complex.create": lax.complex,
    "complex.re": lax.real,
    "complex.im": lax.imag,
}
for _name in ALSO_COMPLEX:
    FUNCTIONS[f"math.{_name}"] = FUNCTIONS[f"complex.{_name}"] = getattr(lax, _name)
for (
    _name
) in "cbrt rsqrt sinh cosh floor ceil erf erfc asin acos atan atan2 asinh acosh atanh".split():
    FUNCTIONS[f"math.{_name}"] = getattr(lax, _name)
for _name in ("log2", "log10", "trunc", "copysign"):
    FUNCTIONS[f"math.{_name}"] = getattr(jnp, _name)


RULES.update({name: as_rule(function) for name, function in FUNCTIONS.items()})


@rule("arith.divf")
def _divide(replay: Replay, op: mlir.Operation, a: Any, b: Any) -> list[Any]:
    # Term by term, the derivative of a / (1 + exp(x)) is NaN once the exponential overflows.
    total = mlir.producer(op.operands[1])
    terms = list(total.operands) if total is not None and total.name == "arith.addf" else []
    for one, other in zip(terms, reversed(terms), strict=True):
        power, known = mlir.producer(other), replay.values[one]
        is_one = not is_traced(known) and np.all(known == 1)
        if is_one and power is not None and power.name == "math.exp":
            return [lax.mul(a, lax.logistic(lax.neg(replay.values[power.operands[0]])))]
    return [lax.div(a, b)]


def _convert(op: mlir.Operation, x: Any) -> list[Any]:
    return [lax.convert_element_type(x, result_dtype(op))]


@rule(
    "arith.extf", "arith.truncf", "arith.fptosi", "arith.extsi", "arith.sitofp", "arith.index_cast"
)
def _signed_cast(replay: Replay, op: mlir.Operation, x: Any) -> list[Any]:
    return _convert(op, as_signed(x))


@rule("arith.extui", "arith.uitofp", "arith.index_castui")
def _unsigned_cast(replay: Replay, op: mlir.Operation, x: Any) -> list[Any]:
    return _convert(op, as_unsigned(x))


@rule("arith.fptoui")
def _to_unsigned(replay: Replay, op: mlir.Operation, x: Any) -> list[Any]:
    return _convert(op, lax.convert_element_type(x, dtypes.unsigned(result_dtype(op))))


@rule("arith.trunci")
def _truncate(replay: Replay, op: mlir.Operation, x: Any) -> list[Any]:
    return _convert(op, x & 1 if result_dtype(op) == dtypes.BOOL else x)


@rule("arith.bitcast")
def _bitcast(replay: Replay, op: mlir.Operation, x: Any) -> list[Any]:
    return [lax.bitcast_convert_type(x, result_dtype(op))]
