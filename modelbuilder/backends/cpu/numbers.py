"""The arithmetic of linear algebra, on registers that are real or complex."""

from collections.abc import Callable, Sequence
from typing import Any

from ...ir import dtypes, scf
from ...ir.dtypes import DType
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ..llvm import scalars
from ..llvm.pointers import Number, Pair, each, joined, parts


def converted(x: Number, dtype: DType) -> Number:
    real, *imag = (part.cast(dtypes.real_part(dtype)) for part in parts(x))
    return Pair(real, imag[0] if imag else real.like(0)) if dtype.kind == "c" else real


def conjugate(x: Number, really: bool = True) -> Number:
    return Pair(x.real, -x.imag) if really and isinstance(x, Pair) else x


def negative(x: Number) -> Number:
    return each(Reg.__neg__, x)


def magnitude(x: Number) -> Reg:
    """LAPACK's measure of a pivot."""
    return abs(x.real) + abs(x.imag) if isinstance(x, Pair) else abs(x)


def exchanged(swap: Reg, a: Number, b: Number) -> tuple[Number, Number]:
    return each(swap.select, b, a), each(swap.select, a, b)


def _as_wide(x: Number, model: Number) -> Any:
    return each(lambda part: part.broadcast(parts(model)[0].shape), x)


def multiply_add(factor: Number, b: Any, total: Any) -> Number:
    """`factor * b + total`, where `factor` may be a scalar and the others vectors."""
    a, add = _as_wide(factor, b), scalars.multiply_add
    if not isinstance(a, Pair):
        return add(a, b, total) if a.kind == "f" else a * b + total
    real = add(-a.imag, b.imag, add(a.real, b.real, total.real))
    return Pair(real, add(a.imag, b.real, add(a.real, b.imag, total.imag)))


def divide(a: Any, divisor: Number) -> Number:
    """`divisor` may be a scalar and `a` a vector."""
    b = _as_wide(divisor, a)
    return scalars.complex_divide(a, b) if isinstance(a, Pair) else a / b


def fold(
    span: tuple[Index, Index, int],
    state: Sequence[Number],
    body: Callable[[Index, list[Number]], Sequence[Number]],
) -> list[Number]:
    """`scf.fold`, for numbers that may be complex."""
    size = len(parts(state[0]))

    def grouped(regs: Sequence[Reg]) -> list[Number]:
        return [joined(regs[i : i + size]) for i in range(0, len(regs), size)]

    def flat(numbers: Sequence[Number]) -> list[Reg]:
        return [part for x in numbers for part in parts(x)]

    return grouped(scf.fold(*span, flat(state), lambda k, regs: flat(body(k, grouped(regs)))))
