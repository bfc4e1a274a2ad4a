"""The rules for counted loops, which choose how each one runs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ....fusion import lowering as fusion
from ....fusion.formulas import load
from ....fusion.indices import to_i64
from ....fusion.rules.arithmetic import scalar
from ....ir import mlir, routines, scf, symbolic
from ....ir.dtypes import BOOL
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm import unit
from ...llvm.pointers import Pointer, intrinsic, number, stack, variable
from ..loops import partials, tasks
from ..loops.lowering import Lowering, rule
from .costs import cycles
from .divergence import LaneChoice, has_ragged_nest, plan_lanes
from .independence import Gathered, gathered_by, is_independent
from .lockstep import Lockstep
from .survey import Loop, Survey, is_plain, is_wrap

# Guesses at the trips of a loop that the sizes do not give. Whoever asks for threads expects many.
_UNKNOWN_TRIPS = {"scf.parallel": 200, "scf.for": 16}
_OPS_PER_CYCLE = {"scf.parallel": 1, "scf.for": 8}
_LONG = 256  # trips
_TRIPS_PER_THREAD = 4  # with fewer, threads are better spent inside the body


@rule("scf.for", "scf.parallel")
def _counted(lowering: Lowering, op: mlir.Operation, *bounds: Any) -> Any:
    if not is_plain(op) or bounds[2] != 1:
        return fusion.RULES[op.name](lowering, op, *bounds)
    lowering.enter(op)
    lowering.has_scalar_loops = True
    survey = Survey(lowering, op, may_guard=not lowering.is_fallback)
    if not survey.guard:
        _emit(survey, *bounds[:2])
        return []
    holds = Reg.of(True, BOOL)
    for margin in survey.guard:
        holds &= to_i64(margin) >= 0
    with scf.when(holds):
        _emit(survey, *bounds[:2])
    with scf.when(~holds), _setting(lowering, is_fallback=True):
        _emit(Survey(lowering, op, may_guard=False), *bounds[:2])
    return []


@contextmanager
def _setting(holder: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(holder, name) for name in values}
    vars(holder).update(values)
    yield
    vars(holder).update(before)


def _emit(survey: Survey, start: Index, stop: Index) -> None:
    lowering: Any = survey.lowering
    loop, count = survey.loop, symbolic.relu(stop - start)
    gathered = Gathered() if loop.op.name == "scf.parallel" else _splittable(survey, count)
    lanes = None if gathered is None or lowering.is_fallback else plan_lanes(survey, gathered)
    # Threads get whole vectors, so that their number has no say in which iterations are left over.
    width = lanes.width if lanes else 1
    steps = symbolic.ceildiv(count, width)
    sharing = _shared(survey, gathered, count, steps)
    with _setting(lowering, decided=survey.decided), sharing as share:
        if has_ragged_nest(loop):  # which LLVM unrolls one level in each pass
            tasks.optimise_twice()
        first, last = start, stop
        if share != (0, steps):
            first, last = start + share[0] * width, symbolic.minimum(start + share[1] * width, stop)
        if gathered is not None and lanes:
            first = _in_lanes(
                lowering,
                loop.op,
                (first, last),
                (start, stop),
                lanes,
                _partials(lowering, gathered),
            )
        with scf.loop(first, last) as counter, lowering.region():
            lowering.run(mlir.body(loop.op), [_within(counter, start, stop)])


def _is_long(survey: Survey, count: Index) -> bool:
    """Whether a loop can afford to set up and merge parts, as an inner one that is short cannot."""
    return not survey.lowering.queue.depth or symbolic.is_nonnegative(count - _LONG)


def _splittable(survey: Survey, count: Index) -> Gathered | None:
    """What a loop gathers, if its iterations may then run side by side."""
    if (gathered := gathered_by(survey, survey.loop)) is None:
        return None
    totals = (survey.lowering[total].load.storage for total in gathered.totals)
    can_sum = all(_is_long(survey, count) and partials.can_sum(x) for x in totals)
    return gathered if can_sum else None


def _partials(lowering: fusion.Lowering, gathered: Gathered) -> list[partials.Sum | partials.Best]:
    homes = {buffer: lowering[buffer].load.storage for buffer in gathered.buffers}
    return [
        *(partials.Sum((homes[total],)) for total in gathered.totals),
        *(partials.Best(tuple(homes[x] for x in r.variables), r.beats) for r in gathered.records),
    ]


def _within(counter: Index, start: Index, stop: Index) -> Index:
    """`counter`, with the bounds of the whole loop in place of those of its part."""
    return symbolic.Symbol(symbolic.to_value(counter), start, stop - 1, "i", "counter").poly


def _shared(survey: Survey, gathered: Gathered | None, count: Index, steps: Index) -> Any:
    """Shares the loop among threads, unless it has few steps and each could use them itself."""
    if gathered is None or (gathered.buffers and not _is_long(survey, count)):
        return nullcontext((0, steps))
    work, spare = _work(survey, count), count - _TRIPS_PER_THREAD * unit.current().threads
    is_asked = survey.loop.op.name == "scf.parallel"
    if gathered.buffers:
        is_clear = symbolic.is_nonnegative(count - _LONG) or not _has_parallel_parts(survey)
        return partials.in_parts(_partials(survey.lowering, gathered), steps, work * is_clear)
    if is_asked or symbolic.is_nonnegative(spare) or not _has_parallel_parts(survey):
        return tasks.parallel(steps, work)
    return tasks.parallel(steps, work * symbolic.minimum(symbolic.relu(spare + 1), 1), nests=True)


def _has_parallel_parts(survey: Survey) -> bool:
    loop = survey.loop
    return any(op.name.startswith(("linalg.", "bufferization.")) for op in loop.ops) or any(
        inner.op.name == "scf.parallel" or is_independent(survey, inner) for inner in loop.loops
    )


def _work(survey: Survey, count: Index) -> Index:
    """Roughly the cycles that the whole loop takes."""
    kind, outermost = survey.loop.op.name, survey.loop
    each: dict[tuple[Loop, ...], Index] = {}
    for op in survey.needed:
        is_call = (
            op.name == "func.call"
            and routines.rule_name(op) != "mb.check"
            and outermost.has_effects
        )
        around = survey.around[op]
        each[around] = each.get(around, 0) + (_UNKNOWN_TRIPS[kind] if is_call else cycles(op))
    for access in outermost.accesses:
        if access.window.offsets:
            volume = survey.extreme(symbolic.product(access.window.sizes), 1)
            volume = _UNKNOWN_TRIPS[kind] if volume is None else volume
            each[access.loops] = each.get(access.loops, 0) + volume

    def trips(loop: Loop) -> Index:
        return _UNKNOWN_TRIPS[kind] if loop.trips is None else symbolic.relu(loop.trips)

    total = symbolic.dot(each.values(), (math.prod(map(trips, loops[1:])) for loops in each))
    return count * (total + 1) // _OPS_PER_CYCLE[kind]


def _in_lanes(
    lowering: Lowering,
    op: mlir.Operation,
    share: tuple[Index, Index],
    whole: tuple[Index, Index],
    plan: LaneChoice,
    gathered: Sequence[partials.Sum | partials.Best],
) -> Index:
    """Runs whole vectors of iterations until a check fails, and returns the first that is left."""
    (first, last), (start, stop) = share, whole
    done, width = variable(to_i64(first)), plan.width
    homes = {x: x.pointer for each in gathered for x in each.storages}
    totals = [each.storages[0] for each in gathered if isinstance(each, partials.Sum)]
    sums = {total: stack(total.dtype, width) for total in totals}
    for room in sums.values():
        room.store(Reg.of(-0.0, room.dtype, (width,)))
    with tasks.attempt() as give_up, scf.loop(first, last - width + 1, width) as counter:
        lanes = Lockstep(plan, give_up)
        for storage, home in homes.items():
            storage.pointer = lanes.allocate(storage.dtype, ())[0]
            lanes.store(load(storage, 0), number(-0.0, home.dtype) if storage in sums else home[0])
        with (
            _setting(lowering, target=lanes),
            _setting(lowering.queue, target=lanes),
            lowering.region(),
        ):
            leader = _within(counter, start, stop - width + 1)
            lowering.run(mlir.body(op), [leader + lanes.lane.poly])
        for total, room in sums.items():  # only now is the step sure to count
            room.store(room.load(width) + total.pointer.load(width))
        for each in gathered:
            if isinstance(each, partials.Best):
                _merge_lanes(each, lanes, [homes[x] for x in each.storages])
        done[0] = counter + width
    for storage, home in homes.items():
        storage.pointer = home
    for total, room in sums.items():
        with scf.loop(0, width) as lane:
            total.pointer[0] += room[lane]
    return symbolic.from_reg(done[0])


def _merge_lanes(best: partials.Best, lanes: Lockstep, homes: Sequence[Pointer]) -> None:
    """Takes the lanes' bids in order, in the rare step where any of them beats the record."""
    bids = [lanes.element(load(storage, 0)) for storage in best.storages]
    with scf.when(lanes.masks.any(lanes.compute(best.beats, bids[0], homes[0][0]))):
        rooms = [stack(home.dtype, lanes.width) for home in homes]
        for room, bid in zip(rooms, bids, strict=True):
            room.store(bid)
        with scf.loop(0, lanes.width) as lane:
            best.merge([room + lane for room in rooms], homes)


@rule("arith.select")
def _select(lowering: Lowering, op: mlir.Operation, *operands: Any) -> Any:
    """Negative indices are rare, so a branch for them is cheaper than a choice."""
    if not is_wrap(op) or op.operands[0] in lowering.decided:
        return scalar(lowering, op, *operands)
    is_negative, wrapped, index = operands

    def from_end() -> list[Reg]:
        intrinsic("llvm.sideeffect")  # which takes no instruction, but keeps the branch a branch
        return [to_i64(wrapped)]

    rarely = is_negative.apply("llvm.intr.expect", False)
    (result,) = scf.choose(rarely, from_end, lambda: [to_i64(index)], [to_i64(0)])
    return [symbolic.from_reg(result)]
