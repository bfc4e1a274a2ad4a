"""What rewritten code calls. On values that are not traced, each hook does what Python would."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import trace
from ..arrays import creation
from ..core import dispatch, operands, ownership
from ..core.ownership import made
from ..core.values import Array, Scalar, Value
from ..flow import attempts, branches, joins, moves, raising, sequences
from ..flow.branches import choose, negation
from ..flow.choices import UNBOUND, Lost, Maybe, OneOf
from ..flow.lists import TracedList
from ..flow.raising import in_message, raised
from ..flow.tables import TracedTable, table_layout
from . import calls, captures, python_builtins, python_loops, python_tables, rewriting
from .blocks import frame_for as Frame  # noqa: N812
from .python_builtins import pattern

__all__ = ["Frame", "choose", "in_message", "made", "negation", "pattern", "raised"]

keys = np.s_

_PYTHON_DEPTH = 10_000  # each of the user's calls and blocks takes several frames

_LIST_CHANGES = {"append", "extend", "insert", "pop", "clear", "reverse", "sort"}
_PLAIN = {int, float, bool, str, type(None), Scalar, tuple, FunctionType}


def callee(function: Any) -> Any:
    return calls.callee(function, sys.modules[__name__])


def run(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a call from the package itself, of the function that the user has given it."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _PYTHON_DEPTH))
    try:
        return peek(calls.entry(function, sys.modules[__name__])(*args, **kwargs))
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


def peek(value: Any) -> Any:
    """The value of a name, which may be None on some paths."""
    if type(value) in _PLAIN or isinstance(value, Value):
        return value
    if isinstance(value, Lost):
        raise value.error
    if isinstance(value, Maybe) and value.absent is UNBOUND:
        return _present(value, UnboundLocalError("a variable is read before it is assigned"))
    if type(value) in moves.MOVABLE and trace.is_tracing():
        return moves.current(value)
    if hasattr(type(value), "__next__"):
        ownership.require_usable(value)
    return value


def load(value: Any) -> Any:
    """The value of a name, for a use that None is no good for."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value := peek(value), Maybe):
        return _present(value, TypeError("a value is None where a number or an array is needed"))
    return value


def _present(value: Maybe, error: Exception) -> Any:
    def fail() -> None:
        raise raised(error)

    choose(value.present, lambda: None, fail)
    return value.value


def captured(value: Any) -> Any:
    """The value of a global, or of a variable of a function that was not traced."""
    return load(captures.constant(value)) if trace.is_tracing() else value


def storing(name: str, reader: FunctionType) -> None:
    """Comes before a store to a variable that is global, or that `reader` has in its closure."""
    if ownership.in_region():
        cells = [variable.cell for variable in joins.paths().shared]
        if not any(cell is other for cell in reader.__closure__ or () for other in cells):
            raise ownership.changed(f"'{name}'")


def truth(value: Any) -> Any:
    if isinstance(value, Maybe):
        return choose(value.present, lambda: truth(value.value), lambda: False)
    return branches.truth(value)


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, second, lambda: first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, lambda: first, second)


def compare(names: Sequence[str], left: Any, right: Any, *later: Callable[[], Any]) -> Any:
    name = names[0]
    if name in ("is", "is not"):
        result = _is(left, right)
        result = negation(result) if name == "is not" else result
    elif name in ("in", "not in"):
        result = _contains(right, left)
        result = negation(result) if name == "not in" else result
    elif type(left) is type(right) is tuple and operands.has_traced([left, right]):
        result = callee(python_loops.compare_tuples)(getattr(operator, name), left, right)
    else:
        result = getattr(operator, name)(left, right)
    return (
        both(result, lambda: compare(names[1:], right, later[0](), *later[1:])) if later else result
    )


def _is(left: Any, right: Any) -> Any:
    if isinstance(left, OneOf) or isinstance(right, OneOf):
        return load(left) == load(right)
    traced, other = (left, right) if isinstance(left, Value | Maybe) else (right, left)
    if isinstance(traced, Maybe):
        return (
            negation(traced.present)
            if other is None
            else both(traced.present, lambda: _is(traced.value, other))
        )
    if isinstance(traced, Scalar) and traced._weak and traced.dtype == bool and type(other) is bool:
        return traced if other else negation(traced)
    return left is right


def _is_table(owner: Any, key: Any, *value: Any) -> bool:
    """Whether only the program can look up `key` in `owner`, or store `value` there."""
    if type(owner) not in (dict, set) or not trace.is_tracing():
        return type(owner) is TracedTable
    is_needed = moves.must_move(owner, key) if value else moves.is_run_time(key)
    if not is_needed or ownership.home_of(owner) is None:
        return False
    return bool(table_layout(owner, (key, *value)) if value else not owner or table_layout(owner))


def _table_method(owner: Any, name: str, *args: Any) -> Any:
    stored = {"add": [None], "setdefault": args[1:]}.get(name, [])
    has_table = any(type(x) is TracedTable for x in (owner, *args))
    if has_table or (name in python_tables.KEYED and args and _is_table(owner, args[0], *stored)):
        return callee(python_tables.METHODS[name])(owner, *args)
    return callee(getattr(owner, name))(*args)


def _contains(container: Any, value: Any) -> Any:
    if _is_table(container, value):
        return callee(python_tables.has)(container, value)
    is_array = isinstance(container, Array) and not isinstance(container, dispatch.Overriding)
    if is_array or (isinstance(container, np.ndarray) and isinstance(value, Value)):
        return truth(np.any(container == value))
    if isinstance(container, TracedList) or (
        isinstance(value, OneOf) and type(container) is not str
    ):
        return callee(python_loops.contains)(container, value)
    is_listed = isinstance(container, tuple | list | set | frozenset | range | sequences.Range)
    if is_listed and (
        operands.has_traced([container, value]) or type(container) is sequences.Range
    ):
        return callee(python_loops.contains)(container, value)
    return value in container


def _special(value: Any, name: str) -> Any:
    """The method for an operator, if the user has written it."""
    found = None if type(value) in _PLAIN else getattr(type(value), name, None)
    return callee(found) if calls.is_the_users(found) else None


_BINARY = {"and": operator.and_, "or": operator.or_}


def binary(name: str, left: Any, right: Any) -> Any:
    if type(left) in _PLAIN:
        method, order = _special(right, f"__r{name}__"), (right, left)
    else:
        is_overridden = type(right) is not type(left) and isinstance(right, type(left))
        method, order = None if is_overridden else _special(left, f"__{name}__"), (left, right)
    if name == "add" and {type(left), type(right)} in ({TracedList}, {TracedList, list}):
        return callee(python_loops.concatenated)(left, right)
    if name in python_tables.OPERATORS and TracedTable in (type(left), type(right)):
        return callee(python_tables.OPERATORS[name])(left, right)
    if method and (found := method(*order)) is not NotImplemented:
        return found
    result = (_BINARY.get(name) or getattr(operator, name))(left, right)
    return made(result) if isinstance(result, list | np.ndarray | set | dict) else result


def in_place(name: str, left: Any, right: Any) -> Any:
    if method := _special(left, f"__i{name}__"):
        return method(left, right)
    if name == "add" and type(left) in (list, TracedList):
        callee(python_loops.extend)(left, right)
        return load(left)
    if not hasattr(type(left), f"__i{name}__"):
        return binary(name, left, right)
    if not isinstance(left, Value):
        ownership.require_own(left)
    return getattr(operator, f"i{name}")(left, right)


def _list_method(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if name == "extend":
        return callee(python_loops.extend)(owner, *args)
    items = args[-1:] if name in ("append", "insert") else ()
    return getattr(moves.list_for(owner, *items), name)(*args, **kwargs)


def attribute(owner: Any, name: str) -> Any:
    is_table = type(owner) is TracedTable or (type(owner) in (dict, set) and hasattr(owner, name))
    if is_table and name in python_tables.METHODS and trace.is_tracing():
        return functools.partial(_table_method, owner, name)
    if name in _LIST_CHANGES and type(owner) in (list, TracedList) and trace.is_tracing():
        return functools.partial(_list_method, owner, name)
    if not isinstance(owner, Value | np.ndarray):
        found = getattr(type(owner), name, None)
        if isinstance(found, property) and calls.is_the_users(found.fget):
            return load(callee(found.fget)(owner))
        if isinstance(owner, type(sys)):
            return captured(getattr(owner, name))
    return load(getattr(owner, name))


def _is_traced(key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    return operands.has_traced(
        [[k.start, k.stop, k.step] if isinstance(k, slice) else k for k in items]
    )


def item(owner: Any, key: Any) -> Any:
    if isinstance(owner, Value | TracedList):
        return owner[key]
    if _is_table(owner, key):
        return callee(python_tables.item)(owner, key)
    if method := _special(owner, "__getitem__"):
        return load(method(owner, key))
    if not isinstance(key, int | str) and _is_traced(key):
        if isinstance(owner, np.ndarray):
            return creation.captured(owner)[key]
        if isinstance(owner, tuple | list) and isinstance(key, Scalar):
            return python_builtins.element(owner, key)
        if stand_in := dispatch.stand_in_for(getattr(owner, "__getitem__", None)):
            return stand_in(key)
    result = owner[key]
    return made(result) if isinstance(key, slice) and type(owner) is list else load(result)


def _is_carried(owner: Any, holder: Any, key: Any) -> bool:
    """Has the joins carry an entry of `owner`, if a region may rebind that."""
    if not ownership.in_region() or type(holder) is not dict or not isinstance(key, str):
        return False
    home = ownership.home_of(owner)
    if home is None or key not in holder or not moves.must_move(owner):
        return False
    joins.carry(f"'{key}'", holder, key, home)
    return True


class _Stores:
    """Stands for an object that is being stored to, or deleted from."""

    def __init__(self, owner: Any) -> None:
        object.__setattr__(self, "owner", owner)

    def __setitem__(self, key: Any, value: Any) -> None:
        if method := _special(self.owner, "__setitem__"):
            return method(self.owner, key, value)
        if (
            type(self.owner) in (list, TracedList)
            and trace.is_tracing()
            and not isinstance(key, slice)
        ):
            moves.list_for(self.owner, value, at=key)[key] = value
            return None
        if _is_table(self.owner, key, value):
            return callee(python_tables.put)(self.owner, key, value)
        if not _is_carried(self.owner, self.owner, key):
            ownership.require_own(self.owner)
        self.owner[key] = value

    def __delitem__(self, key: Any) -> None:
        if type(self.owner) in (list, TracedList) and trace.is_tracing():
            del moves.list_for(self.owner)[key]
            return
        if _is_table(self.owner, key):
            return callee(python_tables.remove)(self.owner, key)
        ownership.require_own(self.owner)
        del self.owner[key]

    def __setattr__(self, name: str, value: Any) -> None:
        found = getattr(type(self.owner), name, None)
        if isinstance(found, property) and calls.is_the_users(found.fset):
            return callee(found.fset)(self.owner, value)
        is_plain = type(self.owner).__setattr__ in (object.__setattr__, SimpleNamespace.__setattr__)
        if not (is_plain and _is_carried(self.owner, getattr(self.owner, "__dict__", None), name)):
            ownership.require_own(self.owner, f"the attribute '{name}'")
        setattr(self.owner, name, value)

    def __delattr__(self, name: str) -> None:
        ownership.require_own(self.owner)
        delattr(self.owner, name)


def target(owner: Any) -> Any:
    is_ours = isinstance(owner, Value) or type(owner).__module__.startswith("modelbuilder.dsl.")
    return (
        owner
        if is_ours and not isinstance(owner, np.ndarray | TracedList | TracedTable)
        else _Stores(owner)
    )


class Place:
    """The left side of `a[i] += x` or `a.b += x`, which is read before the right side."""

    def __init__(self, owner: Any, key: Any, is_attribute: bool) -> None:
        self._owner, self._key, self._is_attribute = owner, key, is_attribute
        self._old = attribute(owner, key) if is_attribute else item(owner, key)

    def update(self, name: str, value: Any) -> None:
        new, owner = in_place(name, self._old, value), target(self._owner)
        if new is self._old and isinstance(owner, _Stores) and ownership.in_region():
            return  # the container already holds what was changed in place
        if self._is_attribute:
            setattr(owner, self._key, new)
        else:
            owner[self._key] = new


def generated(source: Any, element: Callable[[Any], Any], keep: Any) -> Any:
    return sequences.Generated(source, element, keep)


def listed(source: Any, element: Callable[[Any], Any], keep: Any) -> Any:
    items = generated(source, element, keep)
    is_loop = keep is not None or sequences.needs_a_loop(source)
    return (
        callee(python_loops.listed)(items) if is_loop and trace.is_tracing() else made(list(items))
    )


@contextmanager
def trying(classes: Callable[[], Any]) -> Iterator[None]:
    """Goes around the body of a `try` that has handlers."""
    handlers = attempts.current().handlers if trace.is_tracing() else []
    if trace.is_tracing():
        attempts.prefer_python("a try statement")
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
