"""The rule for random draws, which calls NumPy's C distributions.

NumPy does not export the older ones that `np.random` uses, nor its shuffles, so those are here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....fusion.formulas import Lazy, axes
from ....fusion.indices import nest, to_i64
from ....ir import mlir, scf, symbolic
from ....ir.dtypes import F32, F64, I32, I64, U64, DType, unsigned
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...generators import HAS_NORMAL, NEXT_DOUBLE, NORMAL, STATE
from ...llvm.lanes import Lanes
from ...llvm.pointers import Pointer, call, variable, words
from ..calling import linking
from ..loops import tasks
from ..loops.lowering import Lowering, rule

_BINOMIAL_WORDS = 17  # in the structure where NumPy keeps that distribution's setup


def _numpy(name: str, arguments: list[Any], result: DType | None) -> Any:
    return call(linking.symbol("random", f"random_{name}"), arguments, result)


def _unit(generator: Pointer) -> Reg:
    return call(generator.follow(NEXT_DOUBLE), [generator.follow(STATE)], F64)


def _polar_normal(generator: Pointer) -> Reg:
    """Marsaglia's method. It makes two numbers, and keeps one for the next draw."""
    has_kept, kept = (generator + HAS_NORMAL).of(I32), (generator + NORMAL).of(F64)
    had_kept, result = has_kept[0].ne(0), variable(kept[0], F64)
    has_kept[0], kept[0] = (~had_kept).cast(I32), 0.0
    with scf.when(~had_kept):
        square = variable(0, F64)

        def misses() -> Reg:
            kept[0], result[0] = x, y = [_unit(generator) * 2 - 1 for _ in range(2)]
            square[0] = x * x + y * y
            return (square[0] >= 1) | square[0].eq(0)

        with scf.while_loop(misses):
            pass
        scale = (call("log", [square[0]], F64) * -2 / square[0]).apply("math.sqrt")
        kept[0], result[0] = scale * kept[0], scale * result[0]
    return result[0]


def _inverted_exponential(generator: Pointer) -> Reg:
    return -call("log", [1 - _unit(generator)], F64)


# The draws of float64 that are not a call of the C function with their name and parameters.
_NEWER: dict[str, Callable[..., Reg]] = {
    "random": _unit,
    "uniform": lambda generator, low, high: low + (high - low) * _unit(generator),
}
_LEGACY: dict[str, Callable[..., Reg]] = _NEWER | {
    "standard_normal": _polar_normal,
    "normal": lambda generator, mean, scale: mean + scale * _polar_normal(generator),
    "lognormal": lambda *given: call("exp", [_LEGACY["normal"](*given)], F64),
    "standard_exponential": _inverted_exponential,
    "exponential": lambda generator, scale: scale * _inverted_exponential(generator),
}


def _one(method: str, is_legacy: bool, dtype: DType, generator: Pointer, *given: Reg) -> Reg:
    if dtype == F32:
        return _numpy(f"{method.replace('random', 'standard_uniform')}_f", [generator], F32)
    if method == "binomial":
        return _numpy(method, [generator, *given[::-1], words([0] * _BINOMIAL_WORDS)], I64)
    if own := (_LEGACY if is_legacy else _NEWER).get(method):
        return own(generator, *given)
    return _numpy(method, [generator, *given], dtype)


def _integers(
    generator: Pointer, first: Reg, last: Reg, count: Index, is_legacy: bool, out: Pointer
) -> None:
    bits = out.dtype if out.dtype.kind == "b" else unsigned(out.dtype)
    start, span = first.cast(bits).cast(U64), (last.cast(U64) - first.cast(U64)).cast(bits)
    arguments = [generator, start, span.cast(U64), count, int(is_legacy), out]
    _numpy(f"bounded_{bits.name}_fill", arguments, None)


def _shuffle(values: Pointer, count: Index, first: Index, pick: Callable[[Index], Reg]) -> None:
    """Fisher and Yates's method, from the last place down to `first`."""
    with scf.loop(0, count - first) as step:
        place = count - 1 - step
        other = pick(place)
        values[place], values[other] = values[other], values[place]


def _count_up(values: Pointer, count: Index) -> None:
    with scf.loop(0, count) as at:
        values[at] = to_i64(at)


def _distinct(generator: Pointer, total: Reg, count: Index, shuffles: bool, out: Pointer) -> None:
    """`count` different integers below `total`, by whichever method NumPy would use."""
    size = symbolic.from_reg(total, low=0)

    def up_to(last: Index) -> Reg:
        return _numpy("bounded_uint64", [generator, 0, last, 0, 0], I64)

    is_most = (total > 10_000) & (to_i64(count) > total / (50 if shuffles else 20))
    with scf.when(is_most), tasks.scratch(I64, size) as everything:
        _count_up(everything, size)
        _shuffle(everything, size, symbolic.maximum(size - count, 1), up_to)
        with scf.loop(0, count) as at:
            out[at] = everything[size - count + at]
    slots = 2 * count + 1
    with scf.when(~is_most), tasks.scratch(I64, slots) as seen:  # Floyd's method, with a hash set

        def slot_for(value: Reg) -> Pointer:
            at = variable(value % to_i64(slots))
            with scf.while_loop(lambda: (seen[at[0]] >= 0) & seen[at[0]].ne(value)):
                at[0] = (at[0] + 1) % to_i64(slots)
            return seen + at[0]

        with scf.loop(0, slots) as at:
            seen[at] = -1
        with scf.loop(0, count) as at:
            drawn = up_to(last := size - count + at)
            out[at] = chosen = (slot_for(drawn)[0] < 0).select(drawn, to_i64(last))
            slot_for(chosen)[0] = chosen
        if shuffles:
            _shuffle(out, count, 1, up_to)


@rule("mb.random.draw")
def _draw(
    lowering: Lowering, op: mlir.Operation, handle: Reg, model: Lazy, *parameters: Lazy
) -> list[Any]:
    method, is_legacy = mlir.attribute(op, "method"), mlir.attribute(op, "legacy")
    generator, dtype = Pointer.at(handle), np.dtype(mlir.attribute(op, "dtype"))
    result, count = lowering.new(model.shape, model.dtype), symbolic.product(model.shape)
    out = lowering.pointer(result)
    lowering.prepare(*parameters)
    lowering.has_scalar_loops = True

    def given_at(point: list[Index]) -> list[Reg]:
        place = Lanes(dict(zip(axes(len(point)), point, strict=True)))
        return [place(parameter.node) for parameter in parameters]

    if method == "permutation":
        _count_up(out, count)
        _shuffle(out, count, 1, lambda last: _numpy("interval", [generator, last], I64))
    elif method == "choice":
        _distinct(generator, given_at([])[0], count, mlir.attribute(op, "shuffle"), out)
    elif method == "integers" and not any(parameter.shape for parameter in parameters):
        first, last = given_at([])
        _integers(generator, first, last, count, is_legacy, out)
    else:
        with nest(model.shape) as point:
            place = out + symbolic.dot(point, symbolic.row_major_strides(model.shape))
            if method == "integers":
                first, last = given_at(point)
                _integers(generator, first, last, 1, is_legacy, place)
            else:
                place[0] = _one(method, is_legacy, dtype, generator, *given_at(point))
    return [result]
