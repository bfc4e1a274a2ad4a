"""`for` and `while`. Python runs a short loop itself, and any that it alone can run.

Any other becomes a real loop, one of the program. The two mix, since the first iterations may be
unrolled and the rest real.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...errors import TraceError, UnsupportedError
from ...ir import interrupts, trace
from ..core import ownership
from ..core.layouts import SharingError
from ..core.values import Scalar, from_index
from . import attempts, branches, joins, raising, sequences, successors
from .generators import Clause, Generator
from .headers import Header
from .joins import Block, Join, Variable
from .planning import MismatchError
from .real_loops import RealLoop, Traits
from .sequences import Counted

Body = Callable[["Loop", Any], bool | None]

_SHORT = 16  # iterations
_SHORT_NEST = 3  # iterations, of a loop that has another inside
_SHORT_OPS = 600  # after which the rest of even a short loop is real
_EXACT_OPS = 3000  # up to which a loop is unrolled, so that its ints and lists are Python's own
_PEELS = 2  # iterations that are unrolled in the hope that the rest are alike
_MOST_TRACES = 50  # of one loop's body
_MOST_JOINS = 200  # ahead of a generator
_MOST_GUARDS = 200  # in an unrolled `while` that only the data can end


@dataclass(frozen=True)
class Names:
    """The variables that a loop assigns."""

    assigned: Sequence[Variable] = ()
    again: Sequence[Variable] = ()  # those that an iteration, or the `else` block, may read
    after: Sequence[Variable] = ()  # those that are read after the loop


class _PlainSteps:
    count = 0


class Loop:
    """One run of a loop statement. `body` takes the loop, for its jumps, and an item."""

    def __init__(self, body: Body, names: Names, traits: Traits) -> None:
        shared = joins.paths().shared
        self._body, self.names, self._traits = body, names, traits
        self._again, self._after = [*names.again, *shared], [*names.after, *shared]
        self._items: Counted | None = None
        self._test: Callable[[], Any] = lambda: True
        self._more = joins.variable("the condition")
        self._done, self._may_be_short = 0, True

    def break_(self) -> bool:
        return self._broken.jump()

    def continue_(self) -> bool:
        return self._next.jump()

    def over(self, iterable: Any, otherwise: Block | None = None) -> bool:
        if isinstance(iterable, Generator) and iterable.is_fresh():
            return self._run(functools.partial(self._fed_by, iterable), otherwise)
        if not isinstance(iterable, Counted) and not sequences.is_counted(iterable):
            return self._run(functools.partial(self._unrolled, iterable), otherwise)
        self._items = iterable if isinstance(iterable, Counted) else sequences.counted(iterable)
        return self._run(self._iterate, otherwise)

    def repeat(self, test: Callable[[], Any], otherwise: Block | None = None) -> bool:
        self._test = test
        self._more.set(branches.truth(test(), self._traits.has_try))
        return self._run(self._iterate, otherwise)

    def take(self, item: Any) -> "Loop":
        """A generator's `yield`."""
        if self._iteration(item):
            raise raising.Unreachable
        return self

    def feeding(self, names: Names, traits: Traits) -> tuple[Names, Traits]:
        """What is true of a generator's loop, given that it runs this one's body too."""
        own, other = self.names, self._traits
        assigned, again = [*names.assigned, *own.assigned], [*names.again, *own.again]
        flags = {x: getattr(traits, x) or getattr(other, x) for x in ("exits", "nests", "has_try")}
        flags["is_plain"] = traits.is_eager or (traits.is_plain and other.is_plain)
        return Names(assigned, again, [*names.after, *own.again]), replace(traits, **flags)

    def through(self, clause: Clause) -> None:
        def body(loop: Loop, item: Any) -> bool:
            if clause.keep and branches.branch(clause.keep(item), lambda: False, loop.continue_):
                return True
            (self.through if clause.nests else self.take)(clause.element(item))
            return False

        traits = Traits(nests=clause.nests, is_plain=True, is_eager=clause.is_eager)
        if Loop(body, *self.feeding(Names(), traits)).over(clause.source):
            raise raising.Unreachable

    def _fed_by(self, generator: Generator) -> None:
        state = trace.current()
        if len(joins.paths().joins) > _MOST_JOINS:
            raise UnsupportedError("a generator cannot call itself as often as the data decides")
        ownership.spend(generator)
        state.has_guessed = True
        generator.feed(self)

    def _run(self, iterate: Block, otherwise: Block | None) -> bool:
        self._finished = self._broken = Join(self._after)
        if otherwise is None:
            return self._broken.after(iterate)
        self._finished = Join(self._again)
        return self._broken.after(lambda: self._finished.after(iterate) or otherwise())

    def _iteration(self, item: Any) -> bool:
        interrupts.deliver()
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
        for item in successors.watched(iterable):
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
        self._items = self._items.specialised()
        return operator.index(from_index(self._items.length))

    def _iterate(self) -> bool:
        state, guards = trace.current(), joins.paths().guards
        start, depth, peels, failure = state.op_count, len(guards), 0, None
        while (more := self._has_more()) is not False:
            if failure and self._origin() == "data":
                failure = None
            if failure and self._has_proved_long(state.op_count - start):
                failure, self._may_be_short = None, False
            if not failure and not self._is_short(state.op_count - start, len(guards) > depth):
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

    def _has_proved_long(self, ops: int) -> bool:
        """Whether a loop that was unrolled as the cheaper way will emit too much after all."""
        length = self._static_length() or 0
        is_costly = ops * length > _EXACT_OPS * self._done
        return self._may_be_short and self._done > 1 and length <= attempts.MANY and is_costly

    def _leave_unless(self, more: Any) -> bool:
        return branches.branch(branches.truth(more), lambda: False, self._finished.jump)

    def _static_length(self) -> int | None:
        """For a `while` that Python has decided so far, the iterations so far."""
        if self._items is None:
            return self._done if self._more.get() is True else None
        return self._items.length if isinstance(self._items.length, int) else None

    def _is_short(self, ops: int, has_exited: bool) -> bool:
        """Whether to unroll another iteration, after those that have emitted `ops`."""
        traits, length = self._traits, self._static_length()
        if traits.kind or length is None or (has_exited and self._items is None):
            return False
        if traits.is_plain and not ops and length <= attempts.MOST_PLAIN:
            steps = trace.current().note(_PlainSteps)
            steps.count += 1
            if steps.count <= attempts.MOST_PLAIN:
                return True
        if traits.is_eager and length <= attempts.MANY and ops < _SHORT_OPS:
            return True
        if 0 < attempts.unroll_limit(traits.has_try) >= length:
            return True
        if self._items is None:
            is_simple = not traits.nests and not traits.is_endless
            return is_simple and length < _SHORT and ops < _SHORT_OPS
        is_cheap = length <= (_SHORT_NEST if traits.nests else _SHORT) and ops < _SHORT_OPS
        return is_cheap or length - self._done <= 2

    def _real(self, may_lose: bool) -> bool:
        """Traces the iterations that are left as a loop of the program."""
        traits, shared, length = self._traits, joins.paths().shared, self._static_length()
        is_guess = not traits.kind and self._origin() != "data"
        is_modest = is_guess and (length or 0) <= attempts.MODEST_LIMIT
        is_short = self._can_unroll() and length is not None and length <= attempts.MANY
        is_short &= self._may_be_short
        is_cheap = is_short and self._items is not None and not traits.nests
        items = self._items and self._items.part(self._done, self._items.length)
        more = [] if items or traits.is_endless else [self._more]
        header = Header([*self.names.again, *more], shared, not is_short, may_lose)
        real = RealLoop(header, items, self._more, traits, self._iteration, self._leave_unless)
        state = trace.current()
        state.has_guessed |= is_guess
        restore = joins.saved([*self.names.assigned, *shared, self._more])
        for _ in range(_MOST_TRACES):
            try:
                with attempts.attempt(is_modest, is_cheap):
                    start, large = state.op_count, attempts.current().large_integers
                    ended = real.emit()
                    is_small = is_cheap and (state.op_count - start) * (length or 0) <= _EXACT_OPS
                    is_outermost = state.region is state.root  # so it has opened no guard either
                    if is_small and is_outermost and attempts.current().large_integers > large:
                        raise TraceError("a Python int may pass 64 bits")
                    return ended
            except Exception as error:
                restore()
                if not header.learns_from(error):
                    raise
            if real.would_end_early() and header.period <= _PEELS + 1 and not may_lose:
                raise MismatchError("the arrays do not end in their own names")
        raise MismatchError("the types of this loop's variables do not settle")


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
