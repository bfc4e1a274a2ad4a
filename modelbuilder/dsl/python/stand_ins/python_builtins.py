"""Stand-ins for the Python built-ins that would misjudge, or refuse, a traced value."""

import builtins
import itertools
import operator
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import numpy as np

from ....errors import DomainError, RangeError, TraceError
from ....ir import routines, symbolic, trace
from ....ir.dtypes import F64, I64, U64
from ....ir.registers import Reg
from ...core import dispatch, hooks, operands, ownership, text
from ...core.identities import Arguments
from ...core.values import Array, Scalar, as_index, describe, from_index
from ...flow import attempts, branches, numbers, sequences
from ...flow.choices import OneOf
from ...flow.generators import Generator
from ...flow.lists import TracedList
from ...flow.tables import TracedTable
from ...intrinsics import printing


def unhooked(function: Callable[..., Any], *args: Any) -> Any:
    """Lets rewritten code call a built-in itself, and not its stand-in."""
    return function(*args)


def model(value: Any) -> type:
    """The type that `value` would have under NumPy."""
    if isinstance(value, Scalar):
        return operands.python_type(value) if value._weak else value.dtype.type
    if isinstance(value, TracedTable):
        return value.layout.class_
    if isinstance(value, text.Text):
        return str
    if isinstance(value, Generator) and not isinstance(value, sequences.Entries):
        return GeneratorType
    if isinstance(value, OneOf):
        return type(value.options[0])
    if isinstance(value, sequences.Range | TracedList):
        return value.layout.class_ if isinstance(value, TracedList) else range
    if isinstance(value, dispatch.Overriding):
        return type(value._example)
    is_captured = isinstance(value, np.ndarray) and type(value).__name__ == "Captured"
    return np.ndarray if isinstance(value, Array) or is_captured else type(value)


def _isinstance(value: Any, types: Any) -> bool:
    return isinstance(value, types) or (
        model(value) is not type(value) and issubclass(model(value), types)
    )


def _type(*args: Any, **kwargs: Any) -> Any:
    return model(args[0]) if len(args) == 1 else type(*args, **kwargs)


def is_same(left: Any, right: Any) -> bool:
    if not trace.is_tracing():
        return left is right
    return trace.current().note(Arguments).are_same(left, right)


def _hasattr(value: Any, name: str) -> bool:
    if isinstance(value, OneOf):
        return hasattr(value.options[0], name)
    is_ours = isinstance(value, Scalar | Array | TracedList | TracedTable | sequences.Range)
    return hasattr(model(value) if is_ours else value, name)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    return default[0] if default and not _hasattr(value, name) else getattr(value, name)


def pattern(class_: Any) -> Any:
    """What a `case` names in place of `class_`."""
    if not any(
        issubclass(kind, class_) for kind in (np.ndarray, bool, float, complex, *np.ScalarType)
    ):
        return class_

    class Meta(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return _isinstance(value, class_)

    return Meta(class_.__name__, (int,) if class_.__module__ == "builtins" else (), {})


def _len(value: Any) -> Any:
    value = value.table() if isinstance(value, sequences.Entries) else value
    if isinstance(value, TracedTable):
        return from_index(value.alive.length) - value.removed[0]
    if isinstance(value, TracedList):
        return from_index(value.length)
    if isinstance(value, sequences.Range):
        return from_index(symbolic.relu(value.counted.length))
    return value.shape[0] if isinstance(value, Array) and value.ndim else len(value)


def is_run_time(value: Any) -> bool:
    """Whether `value` is a number that only the running program has."""
    is_number = isinstance(value, Scalar) or (isinstance(value, Array) and not value.ndim)
    if not is_number:
        return False
    origin = trace.current().origin(value.value)
    return origin == "data" or (origin == "argument" and not attempts.unroll_limit())


def real(value: Any, what: str) -> Reg:
    """A number as Python's float."""
    value = operands.scalar_if_no_axes(operands.as_operand(value))
    if isinstance(value, Array) or operands.result_type(value).kind == "c":
        raise TraceError(f"{what} needs a real number, not {describe(value)}")
    return operands.to_reg(value, F64)


def to_int(value: Any) -> Any:
    """`int(value)`."""
    value = operands.scalar_if_no_axes(value)
    if value.dtype.kind in "bi" or (value.dtype.kind == "u" and value.dtype != U64):
        if value._weak and value.dtype == I64:
            return value
        return Scalar(symbolic.from_reg(value._reg.cast(I64), **_limits(value.dtype)))
    reg = value._reg if value.dtype == U64 else real(value, "int()")
    if reg.kind == "f":
        routines.check(~reg.is_nan(), DomainError, "cannot convert float NaN to integer")
    fits = reg < 2**63 if reg.kind == "u" else abs(reg) < 2.0**63
    routines.check(fits, RangeError, "cannot convert infinity, or a number past 64 bits, to an int")
    return Scalar(reg.cast(I64), weak=True)


def _limits(dtype: np.dtype[Any]) -> dict[str, int]:
    if dtype.kind == "b":
        return {"low": 0, "high": 1}
    return (
        {} if dtype == I64 else {"low": int(np.iinfo(dtype).min), "high": int(np.iinfo(dtype).max)}
    )


def _int(*args: Any, **kwargs: Any) -> Any:
    return to_int(*args) if len(args) == 1 and is_run_time(args[0]) else int(*args, **kwargs)


def _index(value: Any) -> Any:
    is_integer = is_run_time(value) and value.dtype.kind in "iu"
    return to_int(value) if is_integer else operator.index(value)


def _float(value: Any = 0.0) -> Any:
    return Scalar(real(value, "float()"), weak=True) if is_run_time(value) else float(value)


def _complex(*args: Any, **kwargs: Any) -> Any:
    if not any(map(is_run_time, [*args, *kwargs.values()])):
        return complex(*args, **kwargs)
    parts = [kwargs.get("real", 0.0), kwargs.get("imag", 0.0)]
    parts[: len(args)] = map(operands.scalar_if_no_axes, args)
    if any(operands.result_type(part).kind == "c" for part in parts):
        a, b = (operands.to_reg(part, np.dtype(complex)) for part in parts)
        return Scalar(Reg.complex(a.real - b.imag, a.imag + b.real), weak=True)
    return Scalar(Reg.complex(*(real(part, "complex()") for part in parts)), weak=True)


def _bool(value: Any = False) -> Any:
    return branches.truth(value)


def _round(number: Any, ndigits: Any = None) -> Any:
    if not is_run_time(number):
        return round(number, ndigits)
    if ndigits is None:
        return to_int(number if number.dtype.kind in "biu" else np.rint(number))
    digits = operator.index(ndigits)
    if not operands.is_weak(number):
        return number.round(digits)
    if number.dtype != F64 or not 0 <= digits <= 22:
        return number if number.dtype == I64 and digits >= 0 else round(number, digits)
    # Python rounds the exact value, so a product that only looks like a tie is not one.
    x, scale = number._reg, 10.0**digits
    scaled = x * scale
    error, low = x.fma(scale, -scaled), scaled.apply("math.floor")
    is_false_tie = (scaled - low).eq(0.5) & error.ne(0)
    whole = is_false_tie.select((error > 0).select(low + 1, low), scaled.apply("math.roundeven"))
    return Scalar((abs(scaled) < 2.0**52).select((whole / scale).copysign(x), x), weak=True)


def extreme(plain: Callable[..., Any], best: Any, other: Any) -> Any:
    """`min` or `max` of two values. Traced numbers need no branch."""
    pair = [operands.scalar_if_no_axes(x) for x in (best, other)]
    if not any(isinstance(x, Scalar) for x in pair) or not all(map(numbers.is_number, pair)):
        return plain(best, other)
    best, other = pair
    if all(map(operands.is_weak, pair)) and model(best) is not model(other):
        origins = (trace.current().origin(x.value) for x in pair if isinstance(x, Scalar))
        if "data" not in origins:
            return plain(best, other)  # the winner's type can be had, by specialising
    if (
        model(best) is model(other) is int
        and all(abs(x) < 2**62 for x in pair if isinstance(x, int))
        and all(symbolic.magnitude(as_index(x)) < 2**62 for x in pair)
    ):
        choose = symbolic.minimum if plain is builtins.min else symbolic.maximum
        return from_index(choose(as_index(best), as_index(other)))
    wins = branches.to_condition(other < best if plain is builtins.min else other > best)
    dtype, weak = numbers.common_type(pair)
    return Scalar(wins.select(*(operands.to_reg(x, dtype) for x in (other, best))), weak)


def _ord(character: Any, /) -> Any:
    return character.mapped(ord) if isinstance(character, OneOf) else ord(character)


def _print(*values: Any, **options: Any) -> None:
    if not ownership.in_region():
        return print(*(text.plain(text.guarded(str(x))) for x in values), **options)
    attempts.prefer_python("print")
    if options.keys() - {"flush"}:
        raise TraceError("print takes no options in a loop or a branch that the program runs")
    return printing.print(*values)


def _abs(value: Any, /) -> Any:
    result = abs(value)
    return ownership.made(result) if isinstance(result, np.ndarray) else result


def _by_method(name: str, stand_in: Any, converted: Any = None) -> Callable[..., Any]:
    """`stand_in`, unless the user has written the special method that Python would call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not (method := args and hooks.protocol(args[0], name)):
            return stand_in(*args, **kwargs)
        return converted(method(*args)) if converted else method(*args)

    return call


STAND_INS: dict[Any, Callable[..., Any]] = {
    isinstance: _isinstance, type: _type, hasattr: _hasattr, getattr: _getattr, bool: _bool,
    len: _by_method("__len__", _len, _index), int: _by_method("__int__", _int, _int),
    float: _by_method("__float__", _float, _float), round: _by_method("__round__", _round),
    abs: _by_method("__abs__", _abs), complex: _complex, print: _print,
    range: sequences.range_, enumerate: sequences.enumerate_, zip: sequences.zip_,
    reversed: sequences.reversed_, itertools.product: sequences.product,
    operator.not_: branches.negation, operator.truth: _bool, operator.index: _index, ord: _ord,
    operator.is_: is_same, operator.is_not: lambda a, b: not is_same(a, b),
    id: lambda value: trace.current().note(Arguments).id_of(value),
}  # fmt: skip
