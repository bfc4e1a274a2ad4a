"""The rules for counted loops, which choose how each one runs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ....fusion import lowering as fusion
from ....fusion.indices import to_i64
from ....ir import mlir, scf, symbolic
from ....ir.dtypes import BOOL
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm import unit
from ...llvm.pointers import variable
from ..loops import tasks
from ..loops.lowering import Lowering, rule
from .divergence import Plan, cycles, plan_lanes
from .independence import is_independent
from .lockstep import Lockstep
from .survey import Loop, Survey, is_plain

# Guesses at the trips of a loop that the sizes do not give. Whoever asks for threads expects many.
_UNKNOWN_TRIPS = {"scf.parallel": 200, "scf.for": 16}
_OPS_PER_CYCLE = {"scf.parallel": 1, "scf.for": 8}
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
    is_free = loop.op.name == "scf.parallel" or is_independent(survey, loop)
    lanes = plan_lanes(survey) if is_free and not lowering.is_fallback else None
    width = lanes.width if lanes else 1
    work = _work(survey, count) if is_free else 0
    # Threads get whole vectors, so that their number has no say in which iterations are left over.
    with _setting(lowering, decided=survey.decided), _shared(survey, count, width, work) as share:
        first, last = start, stop
        if share != (0, symbolic.ceildiv(count, width)):
            first, last = start + share[0] * width, symbolic.minimum(start + share[1] * width, stop)
        if lanes:
            first = _in_lanes(lowering, loop.op, first, last, lanes)
        with scf.loop(first, last) as counter, lowering.region():
            lowering.run(mlir.body(loop.op), [_within(counter, start, stop)])


def _within(counter: Index, start: Index, stop: Index) -> Index:
    """`counter`, with the bounds of the whole loop in place of those of its part."""
    return symbolic.Symbol(symbolic.to_value(counter), start, stop - 1, "i", "counter").poly


def _shared(survey: Survey, count: Index, width: int, work: Index) -> Any:
    """Shares the loop among threads, unless it has few steps and each could use them itself."""
    loop, steps = survey.loop, symbolic.ceildiv(count, width)
    spare = count - _TRIPS_PER_THREAD * unit.current().threads
    if (
        loop.op.name == "scf.parallel"
        or work == 0
        or symbolic.is_nonnegative(spare)
        or not _has_parallel_parts(survey)
    ):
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
        is_call = op.name == "func.call" and outermost.has_effects and len(op.results)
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
    lowering: Lowering,
    op: mlir.Operation,
    first: Index,
    last: Index,
    plan: Plan,
) -> Index:
    """Runs whole vectors of iterations until a check fails, and returns the first that is left."""
    done, width = variable(to_i64(first)), plan.width
    with tasks.attempt() as give_up, scf.loop(first, last - width + 1, width) as counter:
        lanes = Lockstep(plan, give_up)
        with (
            _setting(lowering, target=lanes),
            _setting(lowering.queue, target=lanes),
            lowering.region(),
        ):
            lowering.run(mlir.body(op), [counter + lanes.lane.poly])
        done[0] = counter + width
    return symbolic.from_reg(done[0])
