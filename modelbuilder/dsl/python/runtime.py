"""Runs a user's function, and gives rewritten code its hooks.

On values that are not traced, each hook does what Python would.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import trace
from ..core import ownership, text
from ..core.ownership import made
from ..flow import attempts, generators, joins, raising
from ..flow.branches import choose, negation
from ..flow.raising import in_message, raised
from . import blocks, calls, containers, names, operators, places, unhooked, unpacking
from .rewriter import rewriting
from .stand_ins.python_builtins import pattern

_PYTHON_DEPTH = 10_000  # each of the user's calls and blocks takes several frames


def run(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a call from the package itself, of the function that the user has given it."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _PYTHON_DEPTH))
    try:
        with unhooked.watching():
            return names.peek(calls.entry(function)(*args, **kwargs))
    except raising.Unreachable:
        if ownership.in_region():
            raise
    except Exception as error:
        error.with_traceback(rewriting.as_written(error.__traceback__))
        cause = error.__cause__ or error.__context__
        if type(error) is ValueError and isinstance(cause, TraceError):
            raise cause from None  # NumPy has hidden it behind an error of its own
        if ownership.in_region() or not raising.needs_values(error):
            raise
        raising.defer(error)
    finally:
        sys.setrecursionlimit(limit)
    return None


@contextmanager
def trying(classes: Callable[[], Any]) -> Iterator[None]:
    """Goes around the body of a `try` that has handlers."""
    handlers = attempts.current().handlers if trace.is_tracing() else []
    if trace.is_tracing():
        attempts.prefer_python("a try statement")
        attempts.current().needs_lengths = True
    handlers.append(classes)
    try:
        yield
    finally:
        handlers.pop()


def handling() -> None:
    """Starts a handler, which must not go on after a loop or a branch that was left unfinished."""
    error = sys.exception()
    if error and trace.is_tracing():
        if isinstance(error, raising.Unreachable) or attempts.is_abandoned(error):
            raise error
        if isinstance(error, TraceError) and trace.current().has_guessed:
            raise error


def finishing() -> Any:
    return joins.unbroken("a try statement that has a finally block")


vars(rewriting.HOOKS).update(
    peek=names.peek, load=names.load, captured=names.captured, storing=names.storing,
    truth=operators.truth, both=operators.both, either=operators.either, choose=choose,
    negation=negation, compare=operators.compare, binary=operators.binary,
    in_place=operators.in_place, attribute=places.attribute, item=places.item, keys=np.s_,
    target=places.target, Place=places.Place, unpacked=unpacking.unpacked, callee=calls.callee,
    passing=names.passing, assigned=names.assigned, made=made, table=containers.table,
    Clause=containers.clause, collected=containers.collected, generator=generators.called,
    Frame=blocks.frame_for, extended=containers.extended,
    raised=raised, in_message=in_message, pattern=pattern, trying=trying, handling=handling,
    finishing=finishing, shown=text.plain, matched=containers.matched, unary=operators.unary,
    isinstance=isinstance,
)  # fmt: skip
