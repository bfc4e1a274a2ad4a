"""A function that calls itself becomes a function of the module, where inlining would not end.

It is traced where it is called, as a loop's body is, so it can use and change what is around it.
Its result's type is found as a loop's are too: a first trace follows only the paths that end
without another call, and more traces follow until nothing widens.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...ir import lifting, trace
from ...ir.dtypes import I64
from ...ir.registers import Reg
from ..core.values import Scalar, Value
from . import attempts, branches, joins, moves, raising, renames
from .joins import Variable
from .parameters import Passed, Received
from .planning import MismatchError
from .relays import Origins, Relay

MAX_DEPTH = 3000
_MOST_INLINED = 64  # levels, where only inlining can work
_MANY_CALLS, _MANY_OPS = (
    32,
    3000,
)  # past both, even a recursion that Python could end is not inlined
_MOST_KINDS = 6  # of arguments, in one chain of calls
_MOST_TRACES = 30
_NAME = "a function that calls itself"


class _UnsettledError(Exception):
    """The function must be traced again."""


@dataclass(eq=False)
class _Routine:
    """The function for one kind of arguments."""

    key: Hashable
    kind: Any
    serial: int = field(default_factory=trace.clock.__next__)
    shared: Relay = field(default_factory=lambda: Relay(is_result=False))
    results: Relay = field(default_factory=lambda: Relay(is_result=True))
    result: Variable = field(default_factory=lambda: joins.variable("the result"))
    written: frozenset[int] = frozenset()  # among its arrays
    origins: Origins = field(default_factory=Origins)
    # These are of the latest trace.
    function: Any = None
    depth: Any = None
    variables: Sequence[Variable] = ()
    region: Any = None


@dataclass
class _Calls:
    active: list[tuple[Hashable, trace.Region, int]] = field(default_factory=list)
    counts: dict[Hashable, int] = field(default_factory=dict)  # since the outermost call
    inlined: dict[Hashable, Exception] = field(default_factory=dict)  # each with the reason
    open: list[_Routine] = field(default_factory=list)
    nested: list[lifting.Nested] = field(default_factory=list)  # inside the outermost of those


def call(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a rewritten function."""
    state = trace.current()
    calls, key = state.note(_Calls), (function.__code__, *map(id, _cells(function)))
    outer = [(region, ops) for other, region, ops in calls.active if other == key]
    calls.counts[key] = calls.counts[key] + 1 if outer else 1
    is_nested = bool(outer) and outer[-1][0] is not state.region
    if is_nested and state.unroll_limit == math.inf:
        calls.inlined.setdefault(key, trace.TooLongError("this recursion does not end"))
    if key not in calls.inlined:
        is_long = calls.counts[key] > _MANY_CALLS and state.op_count > outer[0][1] + _MANY_OPS
        is_long = is_long and not state.unroll_limit and all(map(_is_plain, args))
        is_open = any(routine.key == key for routine in calls.open)
        if (is_nested or is_long) and not is_open:
            attempts.start_again_knowing(function.__code__)  # so that one function does for all
        if is_nested or is_open or attempts.knows(function.__code__):
            state.has_guessed = True
            restore = joins.saved(joins.paths().shared)
            try:
                return _call_routine(key, function, args, kwargs)
            except Exception as error:
                if calls.open:
                    raise
                restore()
                calls.inlined[key] = error
    if is_nested and len({region for region, _ in outer}) > _MOST_INLINED:
        raise calls.inlined[key]
    with _active(key):
        return function(*args, **kwargs)


@contextmanager
def _active(key: Hashable) -> Iterator[None]:
    state = trace.current()
    state.note(_Calls).active.append((key, state.region, state.op_count))
    try:
        yield
    finally:
        state.note(_Calls).active.pop()


def _cells(function: FunctionType) -> list[Any]:
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [cell for name, cell in pairs if not name.startswith("_mb_")]


def _is_plain(value: Any) -> bool:
    return isinstance(value, Value | np.generic | int | float | complex | str | None)


def _call_routine(key: Hashable, function: FunctionType, args: Any, kwargs: Any) -> Any:
    calls, bound = trace.current().note(_Calls), inspect.signature(function).bind(*args, **kwargs)
    chain = [routine for routine in calls.open if routine.key == key]
    passed = Passed(chain[0].serial if chain else math.inf)
    kind = {name: passed.add(value) for name, value in bound.arguments.items()}
    if routine := next((routine for routine in chain if routine.kind == kind), None):
        if trace.current().region.is_parallel_to(routine.region):
            raise UnsupportedError("a function cannot call itself from inside mb.prange")
        routine.shared.put(routine.variables)
        with trace.nested("recursion", Reg.of(0, I64).value.owner.operation, _NAME):
            _emit_call(routine, passed)
        return _outcome(routine, passed)
    if len(chain) >= _MOST_KINDS:
        raise UnsupportedError(f"{_NAME} must pass on numbers, arrays, lists or the same objects")

    def body(received: Received) -> Any:
        bound.arguments.update({name: received.take(part) for name, part in kind.items()})
        with _active(key):
            return function(*bound.args, **bound.kwargs)

    return _outcome(_defined(_Routine(key, kind), passed, body), passed)


def _emit_call(routine: _Routine, passed: Passed) -> None:
    calls = trace.current().note(_Calls)
    depth = calls.open[-1].depth if calls.open else Reg.of(0, I64)
    routine.function.call([depth.value, *passed.operands(routine.written)])


def _outcome(routine: _Routine, passed: Passed) -> Any:
    routine.shared.take(Origins())
    if not routine.results.take(routine.origins, passed):
        raise raising.Unreachable
    return branches.result_of(routine.result)


def _defined(routine: _Routine, passed: Passed, body: Callable[[Received], Any]) -> _Routine:
    """Traces the function until it settles, with the first call of it."""
    state, restore = trace.current(), joins.saved(joins.paths().shared)
    calls, marks = state.note(_Calls), len(state.marks)
    for _ in range(_MOST_TRACES):
        try:
            with attempts.attempt(has_fallback=False):
                _trace(routine, passed, body)
                if not calls.open:
                    lifting.lift(calls.nested)
                    calls.nested = []
            del state.marks[marks:]
            return routine
        except _UnsettledError:
            restore()
    raise MismatchError(f"the types of {_NAME} do not settle")


def _trace(routine: _Routine, passed: Passed, body: Callable[[Received], Any]) -> None:
    calls, known = trace.current().note(_Calls), (routine.written, routine.origins)
    routine.variables = [*joins.paths().shared, *joins.entries()]
    routine.shared.note(routine.variables)
    routine.shared.allocate()
    routine.results.allocate()
    routine.shared.put(routine.variables)
    began, facts = next(trace.clock), {"sym_name": "recursive", "sym_visibility": "private"}
    op = trace.create("func.func", [], [], 1, **facts)
    routine.function = lifting.Nested(op)
    calls.nested.append(routine.function)
    trace.on_discard(calls.nested.pop)
    with trace.nested("recursion", op, _NAME) as routine.region:
        with trace.new_block(op, [Reg.of(0, I64).value.type, *passed.types()]) as parameters:
            calls.open.append(routine)
            try:
                _trace_body(
                    routine, Reg(parameters[0], I64), Received(passed, parameters[1:]), body
                )
            finally:
                calls.open.pop()
            trace.create("func.return")
        _emit_call(routine, passed)
    is_settled = routine.shared.is_settled() and routine.results.is_settled()
    is_settled &= all(entry in routine.variables for entry in joins.entries())
    has_learnt = known != (routine.written, routine.origins)
    if has_learnt or not is_settled or moves.has_moved_since(began):
        raise _UnsettledError
    renames.require_unwritten(began, routine.shared.containers() + routine.results.containers())


def _trace_body(
    routine: _Routine, depth: Reg, received: Received, body: Callable[[Received], Any]
) -> None:
    routine.depth = depth + 1

    def run() -> None:
        branches.branch(Scalar(depth >= MAX_DEPTH), _too_deep, lambda: False)
        routine.shared.take(Origins())
        routine.result.set(body(received))

    def keep() -> None:
        if any(map(moves.has_changed, received.lists)):
            raise UnsupportedError(f"{_NAME} changes a list that an earlier call has made")
        routine.shared.put(routine.variables)
        routine.results.put([routine.result])
        routine.origins = routine.results.origins(routine.origins, received)

    with trace.nested("recursion", routine.function.op, _NAME):
        joins.run_region(run, keep)
    routine.written |= {number for number, cell in enumerate(received.cells) if cell.writes}


def _too_deep() -> None:
    raise raising.raised(RecursionError(f"a kernel cannot recurse more than {MAX_DEPTH} deep"))
