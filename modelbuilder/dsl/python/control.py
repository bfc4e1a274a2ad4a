"""Loops and conditions that run in the compiled program."""

import builtins
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from ...errors import ShapeError, TraceError
from ...ir import scf, trace
from ...ir.registers import Reg
from ..core.values import Scalar, describe
from ..flow import branches, sequences
from ..flow.branches import to_condition
from ..flow.joins import Block, Variable
from ..flow.sequences import Counted
from .sourceless import frames


class Repetition:
    """A loop that must be real. Where there is no source, its single iteration traces the body."""

    def __init__(self, kind: str, axes: Sequence[Counted] = (), test: Any = None) -> None:
        self.kind, self.test, self._axes = kind, test, axes

    def counted(self) -> Counted:
        return sequences.nest(self._axes) if self.kind == "mb.loop_nest" else self._axes[0]

    def __iter__(self) -> Iterator[Any]:
        frames.require_for_statement(sys._getframe(1), self.kind)
        return self._run()

    def _run(self) -> Iterator[Any]:
        state, watch = trace.current(), frames.Watch(sys._getframe(1), self.kind)
        around, parallel = functools.partial(trace.nested, self.kind), self.kind == "mb.prange"
        try:
            with ExitStack() as stack:
                if self.test:
                    stack.enter_context(
                        scf.while_loop(lambda: to_condition(self.test()), around=around)
                    )
                    yield None
                else:
                    items = self.counted()
                    loops = (
                        scf.loop(*span, parallel=parallel, around=around) for span in items.spans
                    )
                    yield items.item(*map(stack.enter_context, loops))
        except GeneratorExit:
            state.fault = frames.early_exit(self.kind, watch.where)
            raise
        watch.require_no_carry()


def _counted(kind: str, start: Any, stop: Any, step: Any) -> Any:
    if not trace.is_tracing():
        return builtins.range(start) if stop is None else builtins.range(start, stop, step)
    return Repetition(kind, [sequences.of_range(kind, start, stop, step)])


def range(start: Any, stop: Any = None, step: Any = 1) -> Iterable[Any]:
    """Python's `range` as a loop in the compiled program. The bounds may be traced.

    >>> @mb.kernel
    ... def running_total(x):
    ...     for i in mb.range(1, x.shape[0]):
    ...         x[i] += x[i - 1]
    >>> x = np.ones(4)
    >>> running_total(x)
    >>> x
    array([1., 2., 3., 4.])
    """
    return _counted("mb.range", start, stop, step)


def prange(start: Any, stop: Any = None, step: Any = 1) -> Iterable[Any]:
    """`mb.range` on several threads. No iteration may touch what another one writes.

    >>> @mb.kernel
    ... def row_sums(a):
    ...     sums = mb.empty(a.shape[0])
    ...     for i in mb.prange(a.shape[0]):
    ...         sums[i] = a[i].sum()
    ...     return sums
    >>> row_sums(np.ones((2, 3)))
    array([3., 3.])
    """
    return _counted("mb.prange", start, stop, step)


def loop_nest(starts: Sequence[Any], stops: Sequence[Any], steps: Sequence[Any]) -> Iterable[Any]:
    """Nested `mb.range` loops, outermost first.

    >>> @mb.kernel
    ... def number(x):
    ...     for i, j in mb.loop_nest([0, 0], x.shape, [1, 1]):
    ...         x[i, j] = 10 * i + j
    ...     return x
    >>> number(np.zeros((2, 2), int))
    array([[ 0,  1],
           [10, 11]])
    """
    if not len(starts) == len(stops) == len(steps):
        raise ShapeError("mb.loop_nest needs as many starts as stops and steps")

    axes = map(functools.partial(sequences.of_range, "mb.loop_nest"), starts, stops, steps)
    return Repetition("mb.loop_nest", list(axes))


def while_(condition: Callable[[], Any]) -> Iterable[Any]:
    """Repeats the body while `condition()` holds.

    >>> @mb.kernel
    ... def halvings(x):
    ...     rest, count = mb.var(x), mb.var(0)
    ...     for _ in mb.while_(lambda: rest.value > 1):
    ...         rest.value /= 2
    ...         count.value += 1
    ...     return count.value
    >>> int(halvings(np.float32(20)))
    5
    """
    if not callable(condition):
        fix = "Write mb.while_(lambda: ...), so that it is evaluated before each iteration."
        raise TraceError(f"mb.while_ needs a function, not {describe(condition)}", fix=fix)
    trace.current()
    return Repetition("mb.while_", test=condition)


class Branch:
    """`mb.if_` or `mb.else_`. Rewritten code calls `around`, and any other enters it."""

    def __init__(self, kind: str, condition: Reg) -> None:
        self._kind, self._condition = kind, condition

    def around(self, block: Block, live: Sequence[Variable], assigned: Sequence[Variable]) -> bool:
        condition = Scalar(self._condition)
        ended = branches.branch(condition, block, lambda: False, live, assigned, self._kind)
        self._allow_else()
        return ended

    def _allow_else(self) -> None:
        state, is_if = trace.current(), self._kind == "mb.if_"
        state.region.last_if = (self._condition.value, state.op_count) if is_if else None

    def __enter__(self) -> None:
        frames.require_with_statement(sys._getframe(1), self._kind)
        self._watch = frames.Watch(sys._getframe(1), self._kind)
        self._region = scf.when(self._condition, around=functools.partial(trace.nested, "mb.if_"))
        self._region.__enter__()

    def __exit__(self, *exception: Any) -> None:
        state = trace.current()
        self._region.__exit__(*exception)
        if exception[0]:
            message = f"an exception left {self._kind} unfinished"
            state.fault = TraceError(message, where=self._watch.where)
            return
        self._watch.require_normal_exit()
        self._watch.require_no_carry()
        self._allow_else()

    def __bool__(self) -> bool:
        raise TraceError(f"{self._kind} works only directly in a with statement")


def if_(condition: Any) -> Branch:
    """Runs the `with` block only where `condition` holds at run time.

    >>> @mb.kernel
    ... def clamp(x):
    ...     for i in mb.range(x.shape[0]):
    ...         with mb.if_(x[i] < 0):
    ...             x[i] = 0
    ...         with mb.else_():
    ...             x[i] *= 2
    ...     return x
    >>> clamp(np.array([-1, 3]))
    array([0, 6])
    """
    return Branch("mb.if_", to_condition(condition))


def else_() -> Branch:
    """Runs the `with` block where the `mb.if_` just before it did not."""
    state = trace.current()
    if state.region.last_if is None or state.region.last_if[1] != state.op_count:
        raise TraceError("mb.else_ must directly follow an mb.if_ at the same level")
    return Branch("mb.else_", ~Reg(state.region.last_if[0]))
