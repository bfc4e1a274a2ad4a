"""Loops for a stage that reduces.

Vectors run along the innermost reduced loop, or across the innermost kept one. Floats are summed
in blocks, and a long reduction with few results is split into parts whose number depends only on
its size, so that the thread count never changes a result.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....fusion.formulas import (
    Apply,
    Constant,
    Lazy,
    Node,
    Storage,
    axes_in,
    axis_indices,
    cost,
    stride_of,
    substituted,
)
from ....fusion.operations import Operation, identity
from ....fusion.stages import Stage, most_of
from ....ir import scf, symbolic
from ....ir.registers import Reg
from ....ir.symbolic import Index, ceildiv, minimum
from ...llvm import unit
from ...llvm.lanes import Lanes, strips, width_for
from ...llvm.pointers import (
    SHUFFLED_STRIDES,
    Number,
    Pair,
    alternate,
    any_lane,
    each,
    first_lanes,
    interleaved,
    joined,
    lane,
    number,
    parts,
    shuffle,
)
from ...llvm.scalars import compute, multiply_add
from . import pointwise, searches, tasks

_BLOCK_STEPS = 128  # additions to one accumulator before it is emptied into the next
_MOST_PARTS = 32
_FEW_RESULTS, _SMALL_RESULT = 8, 256
_LONG_ROW, _VAST = 1024, 2**21  # elements
_SWEEP_ROWS, _SWEEP_COLUMNS = 8, 8192


def runs_across(stage: Stage) -> bool:
    """Whether vectors should hold neighbouring results rather than neighbouring terms."""
    choice = unit.current().options.contraction_lowering
    if not stage.kept or not stage.reduced:
        return bool(stage.kept)
    if any(stage.axes[stage.kept - 1] in axes_in(size) for size in stage.loops):
        return False  # the parts of a split reduction differ in length
    if choice != "auto" and isinstance(stage.value, Apply) and "mul" in stage.value.operation.name:
        return choice == "outerproduct"
    lanes = width_for(stage.roots, 1)
    results, terms = (
        symbolic.upper_bound(stage.loops[i]) or math.inf for i in (stage.kept - 1, -1)
    )
    if min(results, terms) < lanes and max(results, terms) >= 2 * min(results, terms):
        return terms < results or _is_scattered(stage, -1) > _is_scattered(stage, stage.kept - 1)
    return _gathers_each_step(stage, stage.kept - 1) < _gathers_each_step(stage, -1)


def _gathers_each_step(stage: Stage, loop: int) -> int:
    return stage.gathers_along(loop, [x for x in stage.reads if stage.axes[-1] in x.axes])


def _is_scattered(stage: Stage, loop: int) -> bool:
    """Whether vectors along `loop` would be put together an element at a time."""
    axis = stage.axes[loop]
    steps = (stride_of(x.offset, axis) * (1 + (x.dtype.kind == "c")) for x in stage.reads)
    return any(symbolic.magnitude(step) > SHUFFLED_STRIDES for step in steps)


def with_the_grain(stage: Stage) -> Stage:
    """`stage`, with another kept loop innermost if only that one walks along what it reads."""
    loops = [loop for loop in range(stage.kept - 1) if most_of([stage.loops[loop]]) >= _FEW_RESULTS]
    gathers = functools.partial(_gathers_each_step, stage)
    best = min(loops, key=gathers, default=0)
    if not loops or gathers(best) >= min(gathers(stage.kept - 1), gathers(-1)):
        return stage
    kept = sorted(range(stage.kept), key=lambda loop: loop == best)
    return stage.regrouped([[loop] for loop in (*kept, *range(stage.kept, len(stage.loops)))])


def split(stage: Stage) -> list[Stage]:
    """A stage for partial results and one to combine them, or none.

    Parts give work to threads that would be idle, and keep in cache what several results read.
    """
    stage = stage.merged()
    if not stage.reduced or not tasks.is_worth_threads(stage.work):
        return []
    kept, across = stage.kept, runs_across(stage)
    results, length = symbolic.product(stage.loops[: kept - across]), stage.loops[kept]
    is_reread = kept > 1 and any(stage.axes[0] not in read.axes for read in stage.reads)
    is_tall = is_reread and most_of(stage.loops[:kept]) <= _SMALL_RESULT < most_of([length]) / 64
    if not is_tall and (not isinstance(results, int) or results >= _FEW_RESULTS):
        return []
    least = 2048 if stage.reduced == 1 and not across else 32 if stage.reduced == 1 else 1
    count = minimum(length // (2 * least) * 2, _MOST_PARTS)
    if isinstance(count, int) and count < 2:
        return []
    count = symbolic.maximum(count, 1)
    each_part = ceildiv(length, count) if least < 2048 else ceildiv(length, 64 * count) * 64
    part, *rest = axis_indices(len(stage.loops) + 1)
    rest[kept] += part * each_part
    partial = Lazy.over(
        Storage(stage.target.dtype, (count, *stage.loops[:kept]), stage.target.storage.depth)
    )
    assert stage.combine is not None
    loops = (
        *partial.shape,
        minimum(each_part, symbolic.relu(length - part * each_part)),
        *stage.loops[kept + 1 :],
    )
    value = substituted(stage.value, dict(zip(stage.axes, rest, strict=True)))
    start = Constant(stage.target.dtype, (), identity(stage.combine))
    first = Stage(loops, partial.load, value, stage.reduced, stage.combine, start)
    gathered = partial.permuted([*range(1, kept + 1), 0])
    return [first, replace(stage, loops=gathered.shape, value=gathered.node, reduced=1)]


def emit(stage: Stage, outer: Lanes, *, is_merged: bool = False) -> None:
    """Emits the loops of `stage` that `outer` is not already inside."""
    first = len(outer.point)
    stage = stage if is_merged else stage.merged(first)
    combine, start, kept = stage.combine, stage.start, stage.loops[first : stage.kept]
    assert combine is not None
    assert start is not None

    def finish(place: Lanes, total: Number) -> None:
        place.store(stage.target, compute(combine, place(start), total))

    def strip(place: Lanes) -> None:
        finish(place, _total(stage, place, place.count))

    is_bulky = _is_complex_dot(combine, stage.value)
    width = width_for(stage.roots, 32 // stage.value.dtype.itemsize if is_bulky else 4)
    if kept and runs_across(stage):
        # Each step jumps to another row, so it should take several cache lines of that one.
        width = width_for(stage.roots, 8) if cost(stage.value) < 8 and not is_bulky else width
        if is_merged and _is_vast(stage):
            _emit_in_sweeps(stage, outer, width)
            return
        block = width if stage.kept == 1 else 64 * width
        with pointwise.rows(stage, outer, kept, block) as (place, begin, count):
            strips(place, stage.axes[stage.kept - 1], begin, count, width, strip)
        return
    while width > 1 and symbolic.is_nonnegative(width // 2 - stage.loops[-1]):
        width //= 2
    with tasks.grid(kept, stage.work) as indices:
        place = outer.moved(dict(zip(stage.axes[first:], indices, strict=False)))
        finish(place, _across_lanes(combine, _total(stage, place, width), width))


def _is_vast(stage: Stage) -> bool:
    """Whether the rows of a reduction down columns are long, and too many for the cache."""
    row, whole = (
        symbolic.upper_bound(x) for x in (stage.loops[-2], symbolic.product(stage.loops[:-1]))
    )
    depth = symbolic.upper_bound(stage.loops[-1])
    is_long = row is not None and row >= _LONG_ROW and stage.reduced == 1
    return is_long and (whole is None or depth is None or whole * depth >= _VAST)


def _emit_in_sweeps(stage: Stage, outer: Lanes, width: int) -> None:
    """Takes a few rows at a time from end to end, as the processor's prefetcher expects."""
    along, down = stage.axes[-2:]
    combine, start, kept = stage.combine, stage.start, stage.loops[len(outer.point) : -1]
    assert combine is not None
    assert start is not None
    with pointwise.rows(stage, outer, kept, _SWEEP_COLUMNS) as (place, begin, count):
        strips(place, along, begin, count, width, lambda x: x.store(stage.target, x(start)))
        depth = symbolic.substitute(stage.loops[-1], place.point)
        with scf.loop(0, depth, _SWEEP_ROWS) as top:
            loops = (*stage.loops[:-1], minimum(_SWEEP_ROWS, depth - top))
            few = replace(
                stage, loops=loops, value=substituted(stage.value, {down: down.poly + top})
            )

            def add(lanes: Lanes) -> None:
                total = _total(few, lanes, lanes.count)
                lanes.store(stage.target, compute(combine, lanes(stage.target), total))

            strips(place, along, begin, count, width, add)


def _across_lanes(combine: Operation, vector: Number, width: int) -> Number:
    if (decisive := searches.DECISIVE.get(combine)) is not None:
        return any_lane(parts(vector)[0].eq(decisive)).eq(decisive)
    if width == 1:
        return joined([lane(part, 0) for part in parts(vector)])
    low, high = (
        joined([shuffle(part, part, range(first, first + width // 2)) for part in parts(vector)])
        for first in (0, width // 2)
    )
    return _across_lanes(combine, compute(combine, low, high), width // 2)


def _is(node: Node, name: str) -> bool:
    return isinstance(node, Apply) and node.operation.name == name


def _is_complex_dot(combine: Operation, term: Node) -> bool:
    """Such a sum keeps the four real products apart until its end, and so needs no shuffles."""
    return combine.name == "complex.add" and _is(term, "complex.mul")


def _total(stage: Stage, place: Lanes, width: int) -> Number:
    """Reduces over all of the reduced loops, into `width` lanes."""
    total: Any = _fold(stage, place, stage.kept, width)
    if not _is_complex_dot(stage.combine, stage.value):  # type: ignore[arg-type]
        return total
    (ac, bd), (ad, bc) = map(alternate, total)
    return Pair(ac - bd, ad + bc)


def _absorb(combine: Operation, total: Number, place: Lanes, term: Node) -> Number:
    is_sum = combine.name == "arith.addf" and term.dtype.itemsize > 2
    if is_sum and _is(term, "arith.mulf"):
        assert isinstance(total, Reg)
        return multiply_add(place(term.inputs[0]), place(term.inputs[1]), total)
    if _is_complex_dot(combine, term):
        a, b = (place(x) for x in sorted(term.inputs, key=lambda x: place.axis not in x.axes))
        a, straight, crossed = (interleaved(*x) for x in (a, b, b[::-1]))
        return each(functools.partial(multiply_add, a), Pair(straight, crossed), total)
    return compute(combine, total, place(term))


def _loop(
    start: Index, stop: Index, step: int, first: Number, body: Callable[[Index, Number], Number]
) -> Number:
    """`scf.fold` for one number, and with no loop around a single step."""
    if isinstance(span := stop - start, int) and span <= step:
        return body(start, first) if span > 0 else first
    state = scf.fold(start, stop, step, parts(first), lambda i, x: parts(body(i, joined(x))))
    return joined(state)


def _fold(stage: Stage, place: Lanes, loop: int, width: int) -> Number:
    """Reduces over `loop` and those inside it, into `width` lanes."""
    combine, axis = stage.combine, stage.axes[loop]
    assert combine is not None
    length = symbolic.substitute(stage.loops[loop], place.point)
    copies = 1 + _is_complex_dot(combine, stage.value)
    empty = each(
        lambda x: x.broadcast((copies * width,)), number(identity(combine), combine.result)
    )
    is_last = loop == len(stage.loops) - 1
    in_lanes = is_last and place.axis is None
    step = width if in_lanes else 1
    whole, block, rest = length // step * step, _BLOCK_STEPS * step, length % step

    def absorb(index: Index, total: Number, mask: Reg | None = None) -> Number:
        lanes = {"axis": axis, "count": width, "mask": mask} if in_lanes else {}
        inner = place.moved({axis: index}, **lanes)
        if not is_last:
            return compute(combine, total, _fold(stage, inner, loop + 1, width))
        inner.prefetch(stage.prefetched)
        return _absorb(combine, total, inner, stage.value)

    def absorb_block(start: Index, total: Number) -> Number:
        return compute(
            combine, total, _loop(start, minimum(start + block, whole), step, empty, absorb)
        )

    def with_rest() -> list[Reg]:
        more = absorb(whole, total, first_lanes(rest, width))
        return parts(each(first_lanes(copies * rest, copies * width).select, more, total))

    place.hoist(stage.value)
    rounds = combine.name in ("arith.addf", "complex.add")
    if combine in searches.DECISIVE and not symbolic.is_nonnegative(step - length):
        if symbolic.is_nonnegative(length - step):  # a term may be taken twice
            whole, rest = length, 0
        total: Number = searches.fold_truths(
            stage, place, whole, step, width, lambda index: absorb(index, empty)
        )
    elif rounds and not symbolic.is_nonnegative(2 * block - length):
        total = _loop(0, whole, block, empty, absorb_block)
    else:
        span = searches.narrowed(stage, place, whole, step) if in_lanes else (0, whole)
        total = _loop(*span, step, empty, absorb)
    if isinstance(rest, int):
        return joined(with_rest()) if rest else total
    return joined(scf.choose(unit.to_i64(rest) > 0, with_rest, lambda: parts(total), parts(total)))
