"""The hooks for reading and assigning names."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from ...ir import trace
from ..core import ownership, text
from ..core.values import Scalar, Value
from ..flow import attempts, joins, moves, recursion, successors
from ..flow.branches import choose
from ..flow.choices import UNBOUND, Lost, Maybe
from ..flow.raising import raised
from . import captures, purity, unhooked
from .stand_ins import python_builtins

PLAIN = {int, float, bool, str, type(None), Scalar, tuple, FunctionType}
_TAKE_NONE = [python_builtins.STAND_INS[function] for function in (bool, isinstance)]


def peek(value: Any) -> Any:
    """The value of a name, which may be None on some paths."""
    if type(value) is str:
        return text.guarded(value)
    if type(value) in PLAIN or isinstance(value, Value):
        return value
    if isinstance(value, Lost):
        raise value.error
    if isinstance(value, Maybe) and value.absent is UNBOUND:
        return _present(value, UnboundLocalError("a variable is read before it is assigned"))
    if type(value) in moves.MOVABLE and trace.is_tracing():
        return moves.current(value)
    if type(value) in successors.VIEWS and trace.is_tracing():
        successors.require_in_place(value)
    if hasattr(type(value), "__next__"):
        ownership.require_usable(value)
    unhooked.note(value)
    return value


def load(value: Any) -> Any:
    """The value of a name, for a use that None is no good for."""
    if type(value) in PLAIN and type(value) is not str:
        return value
    if isinstance(value := peek(value), Maybe):
        return _present(
            value, TypeError("a value is None where a kernel needs a number or an array")
        )
    return value


def _present(value: Maybe, error: Exception) -> Any:
    def fail() -> None:
        raise raised(error)

    choose(value.present, lambda: None, fail)
    return value.value


def on_each_path(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which is given None where an argument is that."""
    for at, maybe in enumerate(args):
        if isinstance(maybe, Maybe):
            paths = ((*args[:at], x, *args[at + 1 :]) for x in (maybe.value, None))
            return choose(maybe.present, *(partial(on_each_path, function, *x) for x in paths))
    return function(*args)


def captured(value: Any) -> Any:
    """The value of a global, or of a variable of a function that was not traced."""
    return load(captures.constant(value)) if trace.is_tracing() else value


def storing(name: str, reader: FunctionType) -> None:
    """Comes before a store to a variable that is global, or that `reader` has in its closure."""
    if ownership.in_region():
        cells = [variable.cell for variable in joins.paths().shared]
        if not any(cell is other for cell in reader.__closure__ or () for other in cells):
            raise ownership.changed(f"'{name}'")


def passing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, which can take a value that may be None only if it is rewritten."""
    if getattr(getattr(function, "__func__", function), "func", None) is recursion.call:
        return function(*args, **kwargs)
    if any(function is other for other in _TAKE_NONE):
        return on_each_path(partial(function, **kwargs), *args)
    if any(isinstance(value, Maybe) for value in kwargs.values()):
        attempts.prefer_python("an option that may be None")
    args, kwargs = tuple(map(_now, args)), {key: _now(x) for key, x in kwargs.items()}
    may_look = trace.is_tracing() and successors.count() and not purity.is_shallow(function)
    owner = getattr(function, "__self__", None)
    if may_look and successors.holds_a_key(owner, *args, *kwargs.values()):
        raise successors.refusal("a library's function")
    return function(*args, **kwargs)


def _now(value: Any) -> Any:
    """It may have come out of a starred argument, or moved while the others were worked out."""
    return load(value) if isinstance(value, Maybe) or type(value) in moves.MOVABLE else value


def assigned(reader: Any, value: Any) -> Any:
    """`name := value`, for the one name that `reader` has in its closure."""
    reader.__closure__[0].cell_contents = value
    return value
