"""The rules for counted loops, which choose how each one runs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ....fusion import lowering as fusion
from ....fusion.indices import to_i64
from ....fusion.rules.arithmetic import scalar
from ....ir import mlir, routines, scf, symbolic
from ....ir.dtypes import BOOL
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm import unit
from ...llvm.pointers import intrinsic, stack, variable
from ..loops import partial_sums, tasks
from ..loops.lowering import Lowering, rule
from .divergence import LaneChoice, cycles, plan_lanes
from .independence import is_independent, totals_of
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
    totals = [] if loop.op.name == "scf.parallel" else _splittable_totals(survey, count)
    lanes = None if totals is None or lowering.is_fallback else plan_lanes(survey, totals)
    # Threads get whole vectors, so that their number has no say in which iterations are left over.
    width = lanes.width if lanes else 1
    steps = symbolic.ceildiv(count, width)
    with _setting(lowering, decided=survey.decided), _shared(survey, totals, count, steps) as share:
        first, last = start, stop
        if share != (0, steps):
            first, last = start + share[0] * width, symbolic.minimum(start + share[1] * width, stop)
        if lanes:
            first = _in_lanes(lowering, loop.op, first, last, lanes)
        with scf.loop(first, last) as counter, lowering.region():
            lowering.run(mlir.body(loop.op), [_within(counter, start, stop)])


def _splittable_totals(survey: Survey, count: Index) -> list[mlir.Value] | None:
    """What a loop adds to, if its iterations may then run side by side."""
    lowering, totals = survey.lowering, totals_of(survey)
    # Totals have to be set up and gathered, which an inner loop that may be short cannot afford.
    is_long = not lowering.queue.depth or symbolic.is_nonnegative(count - _LONG)
    storages = (lowering[total].load.storage for total in totals or ())
    return totals if all(is_long and partial_sums.can_split(x) for x in storages) else None


def _within(counter: Index, start: Index, stop: Index) -> Index:
    """`counter`, with the bounds of the whole loop in place of those of its part."""
    return symbolic.Symbol(symbolic.to_value(counter), start, stop - 1, "i", "counter").poly


def _shared(survey: Survey, totals: list[mlir.Value] | None, count: Index, steps: Index) -> Any:
    """Shares the loop among threads, unless it has few steps and each could use them itself."""
    if totals is None:
        return nullcontext((0, steps))
    work, spare = _work(survey, count), count - _TRIPS_PER_THREAD * unit.current().threads
    is_asked = survey.loop.op.name == "scf.parallel"
    if totals:
        is_clear = symbolic.is_nonnegative(count - _LONG) or not _has_parallel_parts(survey)
        storages = [survey.lowering[total].load.storage for total in totals]
        return partial_sums.in_parts(storages, steps, work * is_clear)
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
    for op in outermost.ops:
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
            each[access.loops] += _UNKNOWN_TRIPS[kind] if volume is None else volume

    def trips(loop: Loop) -> Index:
        return _UNKNOWN_TRIPS[kind] if loop.trips is None else symbolic.relu(loop.trips)

    total = symbolic.dot(each.values(), (math.prod(map(trips, loops[1:])) for loops in each))
    return count * (total + 1) // _OPS_PER_CYCLE[kind]


def _in_lanes(
    lowering: Lowering, op: mlir.Operation, first: Index, last: Index, plan: LaneChoice
) -> Index:
    """Runs whole vectors of iterations until a check fails, and returns the first that is left."""
    done, width = variable(to_i64(first)), plan.width
    totals = [lowering[total].load.storage for total in plan.totals]
    homes, sums = [x.pointer for x in totals], [stack(x.dtype, width) for x in totals]
    for room in sums:
        room.store(Reg.of(-0.0, room.dtype, (width,)))
    with tasks.attempt() as give_up, scf.loop(first, last - width + 1, width) as counter:
        lanes = Lockstep(plan, give_up)
        for total in totals:
            total.pointer = lanes.allocate(total.dtype, ())[0]
            total.pointer.store(Reg.of(-0.0, total.dtype, (width,)))
        with (
            _setting(lowering, target=lanes),
            _setting(lowering.queue, target=lanes),
            lowering.region(),
        ):
            lowering.run(mlir.body(op), [counter + lanes.lane.poly])
        for total, room in zip(totals, sums, strict=True):  # only now is the step sure to count
            room.store(room.load(width) + total.pointer.load(width))
        done[0] = counter + width
    for total, room, home in zip(totals, sums, homes, strict=True):
        total.pointer = home
        with scf.loop(0, width) as lane:
            home[0] += room[lane]
    return symbolic.from_reg(done[0])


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
