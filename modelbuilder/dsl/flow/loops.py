"""`for` and `while`. Python runs a short loop itself, and any that it alone can run.

Any other becomes a loop of the program: an `scf.for` if nothing can leave it early, and otherwise
an `scf.while`. The two mix, since the first iterations may be unrolled and the rest real.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from ...errors import TraceError
from ...ir import scf, symbolic, trace
from ...ir.dtypes import BOOL, I64
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ..core import operands, ownership
from ..core.layouts import SharingError
from ..core.values import Scalar, from_index
from . import attempts, branches, joins, raising, sequences
from .carriers import Held, MismatchError, Number
from .headers import Header, UnsettledError
from .joins import Block, Join, Variable
from .sequences import Counted

Body = Callable[["Loop", Any], bool | None]

_SHORT = 16  # iterations
_SHORT_NEST = 3  # iterations, of a loop that has another inside
_SHORT_OPS = 600  # after which the rest of even a short loop is real
_PLAIN = 2000  # iterations in one trace, of loops that touch nothing traced
_RESIZING = 100  # iterations, up to which a loop whose shapes change is unrolled
_PEELS = 2  # iterations that are unrolled in the hope that the rest are alike
_MOST_TRACES = 50  # of one loop's body
_MOST_GUARDS = 200  # in an unrolled `while` that only the data can end


@dataclass(frozen=True)
class Names:
    """The variables that a loop assigns."""

    assigned: Sequence[Variable] = ()
    again: Sequence[Variable] = ()  # those that an iteration, or the `else` block, may read
    after: Sequence[Variable] = ()  # those that are read after the loop


@dataclass(frozen=True)
class Traits:
    """What a loop's text shows."""

    exits: bool = False  # it has a `break` or a `return`
    nests: bool = False  # it has a loop inside
    has_try: bool = False
    is_plain: bool = False  # the variables that it reads are not traced
    is_endless: bool = False  # `while True`
    kind: str = ""  # "mb.range" and the like, for a loop that must be real


class _PlainSteps:
    count = 0


class Loop:
    """One run of a loop statement. `body` takes the loop, for its jumps, and an item."""

    def __init__(self, body: Body, names: Names, traits: Traits) -> None:
        shared = joins.paths().shared
        self._body, self._names, self._traits = body, names, traits
        self._again, self._after = [*names.again, *shared], [*names.after, *shared]
        self._items: Counted | None = None
        self._test: Callable[[], Any] = lambda: True
        self._more = joins.variable("the condition")
        self._done = 0

    def break_(self) -> bool:
        return self._broken.jump()

    def continue_(self) -> bool:
        return self._next.jump()

    def over(self, iterable: Any, otherwise: Block | None = None) -> bool:
        if isinstance(iterable, sequences.Generated) and iterable.is_fresh():
            ownership.spend(iterable)
            trace.current().has_guessed = True
            self._body = functools.partial(_through, iterable, self._body)
            self._traits = replace(self._traits, is_plain=False)
            return self.over(iterable.source, otherwise)
        if not isinstance(iterable, Counted) and not sequences.is_counted(iterable):
            return self._run(functools.partial(self._unrolled, iterable), otherwise)
        self._items = iterable if isinstance(iterable, Counted) else sequences.counted(iterable)
        return self._run(self._iterate, otherwise)

    def repeat(self, test: Callable[[], Any], otherwise: Block | None = None) -> bool:
        self._test = test
        self._more.set(branches.truth(test(), self._traits.has_try))
        return self._run(self._iterate, otherwise)

    def _run(self, iterate: Block, otherwise: Block | None) -> bool:
        self._finished = self._broken = Join(self._after)
        if otherwise is None:
            return self._broken.after(iterate)
        self._finished = Join(self._again)
        return self._broken.after(lambda: self._finished.after(iterate) or otherwise())

    def _iteration(self, item: Any) -> bool:
        self._next = Join(self._again)
        if self._next.after(lambda: self._body(self, item)):
            return True
        if self._items is None:
            self._more.set(branches.truth(self._test(), self._traits.has_try))
        return False

    def _unrolled(self, iterable: Iterable[Any]) -> bool:
        state = trace.current()
        region, guards = state.region, joins.paths().guards
        depth = len(guards)
        for item in iterable:
            if state.region is not region and len(guards) == depth:
                require_unchanged(functools.partial(self._iteration, item), self._again)
            elif self._iteration(item):
                return True
            if len(guards) > depth and hasattr(iterable, "__next__"):
                ownership.spend(iterable)
        return False

    def _has_more(self) -> Any:
        """Whether there is another iteration: Python's bool, or a traced one."""
        if self._items is None:
            return self._more.get()
        length = self._items.length
        if not isinstance(length, int) and not self._traits.kind:
            limit, origin = attempts.unroll_limit(self._traits.has_try), self._origin()
            if origin == "constant" or (origin == "argument" and limit):
                length = self._fix_length()
        return self._done < length if isinstance(length, int) else from_index(length) > self._done

    def _origin(self) -> str:
        """What decides whether there is another iteration."""
        decider = self._more.get() if self._items is None else from_index(self._items.length)
        return trace.current().origin(decider.value) if isinstance(decider, Scalar) else "constant"

    def _can_unroll(self) -> bool:
        return not (self._traits.kind or self._traits.is_endless or self._origin() == "data")

    def _fix_length(self) -> int:
        assert self._items
        bounds = [tuple(map(from_index, span)) for span in self._items.spans]
        length = operator.index(from_index(self._items.length))
        if all(
            trace.current().origin(x.value) != "data"
            for b in bounds
            for x in b
            if not isinstance(x, int)
        ):
            spans = tuple((operator.index(start), operator.index(stop)) for start, stop in bounds)
            self._items = replace(self._items, spans=spans)
        else:
            self._items = Counted(((0, length),), self._items.nth)
        return length

    def _iterate(self) -> bool:
        state, guards = trace.current(), joins.paths().guards
        start, depth, peels, failure = state.op_count, len(guards), 0, None
        while (more := self._has_more()) is not False:
            if failure and self._origin() == "data":
                failure = None
            if not failure and not (more is True and self._is_short(start, len(guards) > depth)):
                try:
                    return self._real(may_lose=peels == _PEELS and not self._can_unroll())
                except Exception as error:
                    if isinstance(error, MismatchError | SharingError) and peels < _PEELS:
                        peels += 1
                    elif self._traits.kind or self._origin() == "data":
                        raise
                    else:
                        failure = state.unrolled_for = error
            if failure and self._items is None and len(guards) > depth + _MOST_GUARDS:
                raise failure
            if failure and more is not True:
                more = self._done < self._fix_length() if self._items else bool(more)
                if not more:
                    break
            if self._leave_unless(more):
                return True
            self._done += 1
            item = self._items.nth(self._done - 1) if self._items else None
            if self._iteration(item):
                return True
        return False

    def _leave_unless(self, more: Any) -> bool:
        return branches.branch(branches.truth(more), lambda: False, self._finished.jump)

    def _is_short(self, start: int, has_exited: bool) -> bool:
        if self._traits.kind:
            return False
        limit, ops = attempts.unroll_limit(self._traits.has_try), trace.current().op_count - start
        length = self._items.length if self._items else 0
        if self._traits.is_plain and not ops and isinstance(length, int) and length <= _PLAIN:
            steps = trace.current().note(_PlainSteps)
            steps.count += 1
            if steps.count <= _PLAIN:
                return True
        if self._items is None:
            if has_exited or self._done < limit:
                return not has_exited
            is_cheap = self._done < _SHORT and ops < _SHORT_OPS and not self._traits.nests
            is_cheap &= not self._traits.is_endless
            return is_cheap
        if not isinstance(length, int) or length <= limit or length - self._done <= 2:
            return isinstance(length, int)
        return length <= (_SHORT_NEST if self._traits.nests else _SHORT) and ops < _SHORT_OPS

    def _real(self, may_lose: bool) -> bool:
        """Traces the iterations that are left as a loop of the program."""
        state, shared = trace.current(), joins.paths().shared
        origin = "data" if self._traits.kind else self._origin()
        length = self._items.length if self._items else 0
        is_modest = origin != "data" and (
            not isinstance(length, int) or length <= attempts.TRY_LIMIT
        )
        more = [] if self._items or self._traits.is_endless else [self._more]
        header = Header([*self._names.again, *more], shared)
        header.may_lose = may_lose
        is_short = self._can_unroll() and origin == "constant" and isinstance(length, int)
        is_short = (
            is_short and length <= _RESIZING and (bool(self._items) or self._done < _RESIZING)
        )  # type: ignore[operator]
        header.may_resize = not is_short
        state.has_guessed |= origin != "data"
        restore = joins.saved([*self._names.assigned, *shared, self._more])
        for _ in range(_MOST_TRACES):
            try:
                with attempts.attempt(
                    is_modest, is_short and bool(self._items) and not self._traits.nests
                ):
                    branches.require_statements("a loop")
                    return self._emit(header)
            except UnsettledError:
                restore()
                is_odd = (
                    self._items
                    and isinstance(length, int)
                    and (length - self._done) % header.period
                )
                if is_odd and header.period <= _PEELS + 1 and not may_lose:
                    raise MismatchError("the arrays do not end in their own names") from None
            except Exception as error:
                restore()
                if header.copies_arrays or not isinstance(error, SharingError):
                    raise
                header.copies_arrays = True  # then the body no longer reads the arrays on entry
        raise MismatchError("the types of this loop's variables do not settle")

    def _emit(self, header: Header) -> bool:
        items, period, before = self._items, header.period, joins.edge_counts()
        if items and self._done:
            items = items.part(self._done, items.length)
        around = joins.around("loop", self._traits.kind or "a loop that the program runs")
        length = items.length if items else None
        is_even = period == 1 or (isinstance(length, int) and not length % period)

        def body(position: Sequence[Index]) -> bool:
            header.begin()
            if period == 1:
                return self._iteration(items.item(*position) if items else None)
            for turn in range(period):
                number = position[0] * period + turn
                more = from_index(length - number) > 0 if length is not None else self._more.get()
                if turn and not is_even and self._leave_unless(more):
                    return True
                if self._iteration(items.nth(number) if items else None):
                    return True
            return False

        spans = items.spans if items else ()
        if items and period > 1:
            spans = ((0, symbolic.ceildiv(symbolic.relu(items.length), period)),)
        has_run = isinstance(length, int) or self._more.get() is True
        header.enter()
        if items and is_even and not self._traits.exits:
            with ExitStack() as stack:
                loops = [scf.loop(*span, around=around) for span in spans or [(0, 1)]]
                position = [stack.enter_context(loop) for loop in loops][: len(spans)]
                joins.run_region(lambda: body(position), header.go_back)
        else:
            self._emit_while(header, Counted(spans, lambda *at: at), body, around, before)
        header.settle()
        if self._traits.is_endless:
            return True
        header.leave(has_run)
        joins.guard(before)
        return False

    def _emit_while(
        self,
        header: Header,
        positions: Counted,
        body: Callable[[Sequence[Index]], bool],
        around: scf.Around,
        before: Sequence[int],
    ) -> None:
        counter = Number(I64, weak=True, low=0, zeroed=True)
        if self._items:
            counter.allocate()
        op = trace.create("scf.while", [], [], 2)
        with around(op):
            with trace.new_block(op, region=1):
                position = [0]
                if self._items:
                    # It steps whether or not the body jumps, so that it is plainly a counter.
                    loaded = counter.load()._reg
                    counter.store(Held(Scalar((loaded + 1).cast(I64))))
                    last = positions.length - 1
                    number = symbolic.Symbol(loaded.value, 0, last, "i", "counter").poly
                    position = positions.nth(number)
                joins.run_region(lambda: body(position), header.go_back)
                trace.create("scf.yield")
            with trace.new_block(op, region=0):
                if self._items:
                    more: Reg = counter.load()._reg < symbolic.to_reg(positions.length)
                elif self._traits.is_endless:
                    more = Reg.of(True, BOOL)
                else:
                    more = operands.to_reg(header.carrier(self._more).load(), BOOL)
                jumped = joins.has_jumped(before)
                trace.create("scf.condition", [(more if jumped is None else more & ~jumped).value])


def _through(generated: sequences.Generated, body: Body, loop: Loop, item: Any) -> bool:
    is_kept = generated.keep is None or generated.keep(item)
    if branches.branch(is_kept, lambda: False, loop.continue_):
        return True
    return bool(body(loop, generated.element(item)))


def require_unchanged(block: Block, variables: Sequence[Variable]) -> None:
    """Runs `block` in a region that other code has opened, and which carries nothing."""
    name, values = trace.current().region.name, [variable.get() for variable in variables]
    with joins.unbroken(name):
        if block():
            raise TraceError(f"Python's break, continue and return cannot leave {name}")
    for variable, value in zip(variables, values, strict=True):
        if variable.get() is not value:
            raise ownership.changed(variable.name)


def fold(iterable: Any, initial: Any, step: Callable[[Any, Any], Any], kind: str = "") -> Any:
    """`functools.reduce`, as a loop of the program where that is better."""
    total = joins.variable("the total", initial)
    names = Names([total], [total], [total])
    loop = Loop(lambda _, item: total.set(step(total.get(), item)), names, Traits(kind=kind))
    if loop.over(iterable):
        raise raising.Unreachable
    return branches.result_of(total)
