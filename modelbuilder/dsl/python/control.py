"""Loops and conditions that run in the compiled program."""

import builtins
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np

from ...errors import DomainError, ShapeError, TraceError
from ...ir import routines, scf, symbolic, trace
from ...ir.dtypes import BOOL
from ...ir.registers import Reg
from ..core import operands
from ..core.values import Array, Vector, as_index, describe, from_index
from . import frames


def _around(kind: str) -> scf.Around:
    return functools.partial(trace.nested, kind)


class _Loop:
    """An iterable whose single iteration traces the body of a loop."""

    def __init__(self, kind: str, region: Callable[[], AbstractContextManager[Any]]) -> None:
        self._kind, self._region = kind, region
        trace.current()

    def __iter__(self) -> Iterator[Any]:
        frames.require_for_statement(sys._getframe(1), self._kind)
        return self._run()

    def _run(self) -> Iterator[Any]:
        state, watch = trace.current(), frames.Watch(sys._getframe(1), self._kind)
        try:
            with self._region() as counter:
                yield counter
        except GeneratorExit:
            state.fault = frames.early_exit(self._kind, watch.where)
            raise
        watch.require_no_carry()


@contextmanager
def _counted(kind: str, start: Any, stop: Any, step: Any) -> Iterator[Any]:
    start, stop = (0, start) if stop is None else (start, stop)
    first, last, stride = (as_index(x, f"a bound of {kind}") for x in (start, stop, step))
    if stride == 1:
        span, first = (first, last), 0
    elif isinstance(stride, int) and stride:
        distance = last - first if stride > 0 else first - last
        span = (0, symbolic.ceildiv(symbolic.relu(distance), abs(stride)))
    else:
        size = symbolic.maximum(stride, -stride)
        routines.require([size - 1], DomainError, f"the step of {kind} cannot be zero")
        span = (0, -as_index(from_index(first - last) // from_index(stride)))
    with scf.loop(*span, parallel=kind == "mb.prange", around=_around(kind)) as counter:
        yield from_index(first + counter * stride)


def range(start: Any, stop: Any = None, step: Any = 1) -> _Loop:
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
    return _Loop("mb.range", lambda: _counted("mb.range", start, stop, step))


def prange(start: Any, stop: Any = None, step: Any = 1) -> _Loop:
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
    return _Loop("mb.prange", lambda: _counted("mb.prange", start, stop, step))


def loop_nest(starts: Sequence[Any], stops: Sequence[Any], steps: Sequence[Any]) -> _Loop:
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

    @contextmanager
    def nest() -> Iterator[tuple[Any, ...]]:
        with ExitStack() as stack:
            loops = builtins.map(functools.partial(_counted, "mb.range"), starts, stops, steps)
            yield tuple(builtins.map(stack.enter_context, loops))

    return _Loop("mb.loop_nest", nest)


def while_(condition: Callable[[], Any]) -> _Loop:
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
    around = _around("mb.while_")
    return _Loop("mb.while_", lambda: scf.while_loop(lambda: _truth(condition()), around=around))


def _truth(condition: Any) -> Reg:
    condition = operands.as_operand(condition)
    if isinstance(condition, Array | Vector):
        if any(size != 1 for size in condition._shape):
            fix = "Use .any() or .all(), or np.where to choose element by element."
            raise ShapeError(f"a condition must be one value, not {describe(condition)}", fix=fix)
        condition = np.any(condition)
    return operands.to_reg(condition, BOOL)


class _Branch:
    def __init__(self, kind: str, condition: Reg) -> None:
        self._kind, self._condition = kind, condition

    def __enter__(self) -> None:
        frames.require_with_statement(sys._getframe(1), self._kind)
        self._watch = frames.Watch(sys._getframe(1), self._kind)
        self._region = scf.when(self._condition, around=_around("mb.if_"))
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
        state.region.last_if = (
            (self._condition.value, state.op_count) if self._kind == "mb.if_" else None
        )

    def __bool__(self) -> bool:
        raise TraceError(f"{self._kind} works only directly in a with statement")


def if_(condition: Any) -> _Branch:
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
    return _Branch("mb.if_", _truth(condition))


def else_() -> _Branch:
    """Runs the `with` block where the `mb.if_` just before it did not."""
    state = trace.current()
    if state.region.last_if is None or state.region.last_if[1] != state.op_count:
        raise TraceError("mb.else_ must directly follow an mb.if_ at the same level")
    return _Branch("mb.else_", ~Reg(state.region.last_if[0]))
