"""Rules for arith, math and complex. Each works on scalars and on whole arrays alike."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import dtypes, mlir, nests
from ...ir.combiners import COMBINERS
from ...ir.dtypes import BOOL
from ...ir.registers import FLOAT_PREDICATES, INT_PREDICATES
from .machine import RULES, Machine, rule


def as_unsigned(x: Any) -> Any:
    return x if x.dtype == BOOL else x.view(dtypes.unsigned(x.dtype))


def as_signed(x: Any) -> Any:
    return -x.astype(np.int8) if x.dtype == BOOL else x  # an i1 that is set is -1


def on_unsigned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: function(*map(as_unsigned, xs)).astype(xs[0].dtype)


def _truncating_divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _integer_power(base: Any, exponent: Any) -> Any:
    reciprocal = np.where(abs(base) == 1, base ** (exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, base ** np.maximum(exponent, 0))


def _select(condition: bool, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)[()]


def _round_half_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _fma(a: Any, b: Any, c: Any) -> Any:
    wide = np.longdouble if a.dtype == np.float64 else np.float64
    return (a.astype(wide) * b + c).astype(a.dtype)


def _special(name: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        import scipy.special  # slow to import, and seldom needed

        return getattr(scipy.special, name)(x.astype(np.float64)).astype(x.dtype)

    return function


def _complex(real: Any, imag: Any) -> Any:
    result = np.empty(np.broadcast(real, imag).shape, f"c{2 * real.itemsize}")
    result.real, result.imag = real, imag  # real + 1j * imag would turn infinities into NaN
    return result[()]


def _leading_zeros(x: Any) -> Any:
    smeared = as_unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> shift)
    return (8 * x.itemsize - np.bitwise_count(smeared)).astype(x.dtype)


def bitwise_on_bool(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: a ^ b if a.dtype == BOOL else function(a, b)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: combiner.ufunc for name, combiner in COMBINERS.items()},
    "arith.addi": bitwise_on_bool(np.add),
    "arith.subi": bitwise_on_bool(np.subtract),
    "arith.subf": np.subtract,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.divsi": _truncating_divide,
    "arith.remsi": np.fmod,
    "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.divui": on_unsigned(np.floor_divide),
    "arith.remui": on_unsigned(np.remainder),
    "arith.maxui": on_unsigned(np.maximum),
    "arith.minui": on_unsigned(np.minimum),
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": on_unsigned(np.right_shift),
    "arith.select": _select,
    "math.absf": np.abs,
    "math.absi": np.abs,
    "math.powf": np.power,
    "math.ipowi": _integer_power,
    "math.rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "math.roundeven": np.rint,
    "math.round": _round_half_away,
    "math.fma": _fma,
    "math.erf": _special("erf"),
    # SciPy's erfc is off by hundreds of ulp in its tail.
    "math.erfc": lambda x: np.vectorize(math.erfc, [np.float64])(x).astype(x.dtype)[()],
    "math.ctlz": _leading_zeros,
    "vector.fma": _fma,
    "complex.create": _complex,
    "complex.re": np.real,
    "complex.im": np.imag,
    "complex.sub": np.subtract,
    "complex.div": np.divide,
    "complex.pow": np.power,
}
ALSO_COMPLEX = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh")
for _name in ALSO_COMPLEX:
    FUNCTIONS[f"math.{_name}"] = FUNCTIONS[f"complex.{_name}"] = getattr(np, _name)
for _name in "cbrt exp2 log2 log10 sinh cosh floor ceil trunc copysign".split():
    FUNCTIONS[f"math.{_name}"] = getattr(np, _name)
for _name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"):
    FUNCTIONS[f"math.a{_name}"] = getattr(np, "arc" + _name)


def as_rule(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    return lambda machine, op, *operands: [function(*operands)]


RULES.update({name: as_rule(function) for name, function in FUNCTIONS.items()})


def result_dtype(op: mlir.Operation, number: int = 0) -> dtypes.DType:
    return dtypes.dtype_of(op.results[number].type)


@rule("arith.constant", "complex.constant")
def _constant(machine: Machine, op: mlir.Operation) -> list[Any]:
    return [machine.once(op, lambda op: nests.constant_of(op)[()])]


@rule(
    "arith.extf", "arith.truncf", "arith.fptosi", "arith.extsi", "arith.sitofp", "arith.index_cast"
)
def _signed_cast(machine: Machine, op: mlir.Operation, x: Any) -> list[Any]:
    return [as_signed(x).astype(machine.once(op, result_dtype))]


@rule("arith.extui", "arith.uitofp", "arith.index_castui")
def _unsigned_cast(machine: Machine, op: mlir.Operation, x: Any) -> list[Any]:
    return [as_unsigned(x).astype(machine.once(op, result_dtype))]


@rule("arith.fptoui")
def _to_unsigned(machine: Machine, op: mlir.Operation, x: Any) -> list[Any]:
    return [machine.signless(x.astype(dtypes.unsigned(result_dtype(op))))]


@rule("arith.trunci")
def _truncate(machine: Machine, op: mlir.Operation, x: Any) -> list[Any]:
    dtype = machine.once(op, result_dtype)
    return [(x & 1 if dtype == BOOL else x).astype(dtype)]


@rule("arith.bitcast")
def _bitcast(machine: Machine, op: mlir.Operation, x: Any) -> list[Any]:
    return [x.view(machine.once(op, result_dtype))]


@rule("arith.cmpi")
def _compare_integers(machine: Machine, op: mlir.Operation, a: Any, b: Any) -> list[Any]:
    name = machine.once(op, lambda op: INT_PREDICATES[mlir.attribute(op, "predicate")])
    read = as_unsigned if name.startswith("u") else as_signed
    return [getattr(operator, name[-2:])(read(a), read(b))]


@rule("arith.cmpf")
def _compare_floats(machine: Machine, op: mlir.Operation, a: Any, b: Any) -> list[Any]:
    name = machine.once(op, lambda op: FLOAT_PREDICATES[mlir.attribute(op, "predicate")])
    if name in ("oeq", "ogt", "oge", "olt", "ole", "une"):
        return [getattr(operator, name[1:])(a, b)]
    unordered = (a != a) | (b != b)
    if name in ("true", "false"):
        return [unordered | True if name == "true" else unordered & False]
    if name in ("ord", "uno"):
        return [unordered if name == "uno" else ~unordered]
    holds = getattr(operator, name[1:])(a, b)
    return [holds | unordered if name.startswith("u") else holds & ~unordered]


@rule("affine.apply", "affine.min", "affine.max")
def _affine(machine: Machine, op: mlir.Operation, *operands: Any) -> list[Any]:
    map_ = mlir.attribute(op, "map")
    values = [nests.evaluate(x, operands, operands[map_.n_dims :]) for x in map_.results]
    return [np.int64(max(values) if op.name == "affine.max" else min(values))]
