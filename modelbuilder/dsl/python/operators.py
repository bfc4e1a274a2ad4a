"""The hooks for operators."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import trace
from ..core import dispatch, hooks, ownership, text
from ..core.ownership import made
from ..core.values import Array, Scalar, Value
from ..flow import branches, moves, sequences, successors
from ..flow.branches import choose, negation
from ..flow.choices import Maybe, OneOf
from ..flow.generators import Generator
from ..flow.items import is_list
from ..flow.lists import TracedList
from ..flow.nested import Row
from ..flow.tables import TracedTable
from . import calls, containers
from .calls import callee
from .names import PLAIN, load, on_each_path
from .stand_ins import python_builtins, python_lists, python_loops, python_strings, python_tables
from .stand_ins.python_builtins import model

_SIMPLE = PLAIN - {tuple}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def truth(value: Any) -> Any:
    if isinstance(value, Maybe):
        return choose(value.present, lambda: truth(value.value), lambda: False)
    return branches.truth(value)


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(truth(first), second, lambda: first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(truth(first), lambda: first.value if isinstance(first, Maybe) else first, second)


def compare(names: Sequence[str], left: Any, right: Any, *later: Callable[[], Any]) -> Any:
    name = names[0]
    if name in ("is", "is not"):
        result = _is(left, right)
        result = negation(result) if name == "is not" else result
    elif name in ("eq", "ne", "in", "not in") and Maybe in (type(left), type(right)):
        result = on_each_path(functools.partial(compare, [name]), left, right)
    elif name in ("in", "not in"):
        result = _contains(right, left)
        result = negation(result) if name == "not in" else result
    elif (found := _users_comparison(name, left, right)) is not NotImplemented:
        result = found
    elif _are_traced_sequences(left, right):
        result = callee(python_loops.compare_sequences)(getattr(operator, name), left, right)
    elif not (type(left) in _SIMPLE or type(right) in _SIMPLE) and successors.holds_a_key(
        left, right
    ):
        raise successors.refusal("a comparison")
    else:
        result = getattr(operator, name)(left, right)
    return (
        both(result, lambda: compare(names[1:], right, later[0](), *later[1:])) if later else result
    )


def _users_comparison(name: str, left: Any, right: Any) -> Any:
    result = _users_operator(protocol, name, _MIRRORED[name], left, right)
    if result is NotImplemented and name == "ne" and not special(left, "__ne__"):
        is_equal = _users_operator(protocol, "eq", "eq", left, right)
        return is_equal if is_equal is NotImplemented else negation(is_equal)
    return result


def _are_traced_sequences(left: Any, right: Any) -> bool:
    if not (type(left) is type(right) is tuple or (is_list(left) and is_list(right))):
        return False
    return any(_has_choices(x) for x in (left, right))


def _has_choices(value: Any) -> bool:
    """Whether the program decides what `value` is equal to."""
    if isinstance(value, tuple | list):
        return any(map(_has_choices, value))  # the key of a list that has moved has a traced item
    return isinstance(value, Value | TracedList | Maybe | OneOf)


def _is(left: Any, right: Any) -> Any:
    if isinstance(left, OneOf) or isinstance(right, OneOf):
        return load(left) == load(right)
    if isinstance(left, Maybe) and isinstance(right, Maybe):
        return on_each_path(_is, left, right)
    if isinstance(left, Row) and isinstance(right, Row) and left is not right:
        return left.owner is right.owner and left.number == right.number
    traced, other = (left, right) if isinstance(left, Value | Maybe) else (right, left)
    if isinstance(traced, Maybe):
        return (
            negation(traced.present)
            if other is None
            else both(traced.present, lambda: _is(traced.value, other))
        )
    if isinstance(traced, Scalar) and _is_interned(other) and model(traced) is model(other):
        return truth(traced == other)
    are_two = isinstance(left, Array) and isinstance(right, Array) and left is not right
    if are_two and (left._may_be_another or right._may_be_another):
        fix = "Keep a flag that says which array it is."
        raise TraceError("`is` on an array that a loop or a branch has chosen", fix=fix)
    return python_builtins.is_same(left, right)


def _is_interned(value: Any) -> bool:
    """Whether there is only one object of its type and value."""
    return model(value) in (bool, np.bool) or (type(value) is int and -5 <= value <= 256)


def _contains(container: Any, value: Any) -> Any:
    if method := protocol(container, "__contains__"):
        return truth(method(container, value))
    if sequences.has_own_iterator(container) and not hasattr(type(container), "__contains__"):
        return callee(python_loops.contains)(container, value)
    if isinstance(container, sequences.Entries) and container.are_keys:
        container = container.table()
    if containers.is_table(container, value):
        return callee(python_tables.has)(container, value)
    if isinstance(container, dispatch.Overriding):
        return truth(container._has(value))
    if isinstance(container, bytes | bytearray) and isinstance(value, Scalar):
        container = tuple(container)
    is_array = isinstance(container, Array)
    if is_array or (isinstance(container, np.ndarray) and isinstance(value, Value)):
        return truth(np.any(container == value))
    if isinstance(value, OneOf) and type(container) is str:
        return value.mapped(container.__contains__)
    if isinstance(container, TracedList | Generator) or isinstance(value, OneOf):
        return callee(python_loops.contains)(container, value)
    is_listed = isinstance(container, tuple | list | set | frozenset | range | sequences.Range)
    if is_listed and (_has_choices([container, value]) or type(container) is sequences.Range):
        return callee(python_loops.contains)(container, value)
    return text.refuse("`in`") if isinstance(value, text.Text) else value in container


def special(value: Any, name: str) -> Any:
    """The method for an operator, if the user has written it."""
    found = None if type(value) in PLAIN else getattr(type(value), name, None)
    return callee(found) if calls.is_the_users(found) else None


@hooks.protocol.define
def protocol(value: Any, name: str) -> Any:
    """`special`, for one such as `__len__`. Python runs that of a package's captured object."""
    if not (method := trace.is_tracing() and special(value, name)):
        return None
    is_left = calls.is_installed(getattr(type(value), name)) and not ownership.home_of(value)
    return None if is_left else method


_BINARY = {"and": operator.and_, "or": operator.or_}


def _users_operator(
    find: Callable[[Any, str], Any], name: str, reflected: str, left: Any, right: Any
) -> Any:
    """The result of the method that Python would try first, if the user has written that."""
    if type(left) in PLAIN:
        method, order = find(right, f"__{reflected}__"), (right, left)
    else:
        is_overridden = type(right) is not type(left) and isinstance(right, type(left))
        method, order = None if is_overridden else find(left, f"__{name}__"), (left, right)
    return method(*order) if method else NotImplemented


def unary(name: str, value: Any) -> Any:
    result = (protocol(value, f"__{name}__") or getattr(operator, name))(value)
    return made(result) if isinstance(result, np.ndarray) else result


def binary(name: str, left: Any, right: Any) -> Any:
    if written_out := _of_containers(name, left, right):
        return callee(written_out)(left, right)
    if (found := _users_operator(special, name, f"r{name}", left, right)) is not NotImplemented:
        return found
    if name == "mod" and type(left) is str:
        return text.guarded(python_strings.interpolated(left, right))
    result = (_BINARY.get(name) or getattr(operator, name))(left, right)
    if type(result) is str:
        return text.guarded(result)
    return made(result) if isinstance(result, list | np.ndarray | set | dict) else result


def _of_containers(name: str, *pair: Any) -> Callable[[Any, Any], Any] | None:
    """The operator, if it is one on containers that Python cannot do."""
    if moves.MOVABLE.isdisjoint(map(type, pair)) or not trace.is_tracing():
        return None
    classes = {*map(model, pair)}
    has_moved = any(isinstance(x, TracedList | TracedTable) for x in pair)
    if name == "mul" and list in classes and any(issubclass(x, int | np.integer) for x in classes):
        return python_lists.repeated if has_moved or moves.is_repeated_at_run_time(*pair) else None
    if has_moved and classes == {list} and name == "add":
        return python_lists.concatenated
    return python_tables.OPERATORS.get(name) if has_moved and classes <= {set, frozenset} else None


def in_place(name: str, left: Any, right: Any) -> Any:
    if method := special(left, f"__i{name}__"):
        return method(left, right)
    if name == "add" and type(left) in moves.LISTS:
        callee(python_lists.extend)(left, right)
        return load(left)
    is_pythons = model(left) is Counter  # whose `|=` is not its `update`
    method_name = "" if is_pythons else python_tables.IN_PLACE.get(name, "")
    if change := trace.is_tracing() and containers.method(left, method_name):
        change(right)
        return load(left)
    if isinstance(left, TracedList | TracedTable):
        raise TraceError(f"a container that a loop changes has no operator __i{name}__")
    if not hasattr(type(left), f"__i{name}__"):
        return binary(name, left, right)
    if not isinstance(left, Value):
        ownership.require_own(left)
    return getattr(operator, f"i{name}")(left, right)
