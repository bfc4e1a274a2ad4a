"""Tracing that can be taken back, so that a loop or a branch can be traced another way."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...errors import TraceError
from ...ir import trace
from ...ir.mlir import ir
from ..core import hooks

Result = TypeVar("Result")

# If a trace fails, the function is traced again with loops up to the next of these lengths
# unrolled, and with its number arguments fixed wherever they decide anything.
UNROLL_LIMITS = (0, 100, math.inf)
MODEST_LIMIT = 1000  # how far loops unroll for a `try`, a function with no source, or JAX
MANY = 100  # items, up to which Python may go through them to keep shapes and lengths static
MOST_PLAIN = 2000  # iterations that Python runs in one trace, of loops that touch nothing traced


@dataclass
class Attempts:
    """The attempts and the `try` statements that are open in one trace."""

    has_fallback: list[bool] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # their serial numbers
    short: list[trace.Region] = field(default_factory=list)  # those around a short loop
    large_integers: int = 0  # the places so far where one may pass 64 bits, as Python's own can
    handlers: list[Callable[[], Any]] = field(default_factory=list)  # each gives its classes
    needs_lengths: bool = False  # some code is right only for lists that Python holds
    abandoned: list[BaseException] = field(default_factory=list)


def current() -> Attempts:
    return trace.current().note(Attempts)


@contextmanager
def attempt(has_fallback: bool, is_short: bool = False) -> Iterator[None]:
    """Removes all that the body traced if it raises.

    `has_fallback` says that Python could run the construct itself, at a modest cost.
    """
    state, attempts = trace.current(), current()
    block = ir.InsertionPoint.current.block
    length, op_count, marks = len(block.operations), state.op_count, len(state.marks)
    attempts.has_fallback.append(has_fallback)
    attempts.starts.append(next(trace.clock))
    attempts.short += [state.region] * is_short
    try:
        with state.journal.undone_on_error():
            yield
    except Exception as error:
        state.discard(list(block.operations)[length:])
        state.op_count = op_count
        del state.marks[marks:]
        abandon(error)
        raise
    finally:
        attempts.has_fallback.pop()
        attempts.starts.pop()
        del attempts.short[len(attempts.short) - is_short :]


def abandon(error: BaseException) -> None:
    """Notes that `error` left a construct unfinished, so that nothing may handle it and go on."""
    current().abandoned.append(error)


def is_abandoned(error: BaseException | None) -> bool:
    return any(error is other for other in current().abandoned)


def can_fall_back() -> bool:
    return any(current().has_fallback)


def is_short() -> bool:
    """Whether this is the very body of a loop that is cheap to unroll."""
    region = trace.current().region
    return region.kind == "loop" and region.parent in current().short


@hooks.large_integer.define
def _note_large_integer() -> None:
    current().large_integers += 1


def prefer_python(what: str) -> None:
    """Gives up a loop or a branch around `what`, if Python can run that instead."""
    if can_fall_back():
        raise TraceError(f"{what} is better run by Python")


def unroll_limit(has_try: bool = False) -> float:
    """The length up to which Python runs a loop. Above 0, it also runs every branch that it can."""
    limit = trace.current().unroll_limit
    return max(limit, MODEST_LIMIT) if has_try or current().handlers else limit


class _GuessError(Exception):
    """Its cause may be that something was left to run time."""


@contextmanager
def reporting() -> Iterator[None]:
    """Goes around a whole trace, for `with_more_unrolling`."""
    state = trace.current()
    try:
        yield
    except Exception as error:
        if state.has_guessed:
            raise _GuessError from error
        raise


@contextmanager
def as_a_last_resort() -> Iterator[None]:
    """Goes around what Python runs once all is unrolled. An earlier trace's error says more."""
    try:
        yield
    except TraceError as error:
        if trace.is_tracing() and trace.current().unroll_limit == math.inf:
            vars(error)["_is_incidental"] = True
        raise


def _is_telling(error: BaseException) -> bool:
    return not isinstance(error, trace.TooLongError) and not hasattr(error, "_is_incidental")


class _AgainError(BaseException):
    """The trace has learnt something that it needed earlier."""


_known: ContextVar[set[Hashable] | None] = ContextVar("known", default=None)


def knows(fact: Hashable) -> bool:
    return fact in (_known.get() or ())


def start_again_knowing(fact: Hashable) -> None:
    """Traces the whole function again, unless the builder is in use or `fact` is not news."""
    if (known := _known.get()) is not None and fact not in known:
        known.add(fact)
        raise _AgainError


def _until_known(traced: Callable[[], Result], reset: Callable[[], object]) -> Result:
    token = _known.set(set())
    try:
        while True:
            with suppress(_AgainError):
                return traced()
            reset()
    finally:
        _known.reset(token)


def with_more_unrolling(
    traced: Callable[[float], Result], reset: Callable[[], object], least: float
) -> Result:
    """Calls `traced` with each of the limits, until one works."""
    errors: list[Any] = []
    for limit in (least, *(limit for limit in UNROLL_LIMITS if limit > least)):
        try:
            return _until_known(functools.partial(traced, limit), reset)
        except Exception as error:
            errors.append(error.__cause__ if isinstance(error, _GuessError) else error)
            if errors[-1] is error or isinstance(errors[-1], trace.TooLongError):
                break
        reset()
    raise next(filter(_is_telling, errors[::-1]), errors[0])
