"""Sends an operation on a list, a dict or a set to Python, or to the program's own version."""

import functools
from collections import deque
from collections.abc import Callable
from types import MethodDescriptorType, WrapperDescriptorType
from typing import Any

from ...ir import trace
from ..core import operands
from ..core.ownership import made
from ..core.values import Scalar
from ..flow import moves, sequences, successors
from ..flow.choices import Maybe, OneOf
from ..flow.generators import Clause, Generator
from ..flow.lists import TracedDeque, TracedList
from ..flow.tables import TracedTable, table_layout
from .calls import callee
from .stand_ins import python_lists, python_tables
from .stand_ins.python_builtins import model

_LIST_CHANGES = {"append", "appendleft", "insert", "pop", "popleft", "clear", "reverse"}
_VIEWS = {"keys", "values", "items"}
_REMOVERS = {"pop", "remove", "discard"}


def is_table(owner: Any, key: Any, *value: Any, is_removed: bool = False) -> bool:
    """Whether only the program can look up `key` in `owner`, remove it, or store `value` there."""
    if type(owner) not in moves.PYTHON_TABLES or not trace.is_tracing():
        return type(owner) is TracedTable
    is_blind = moves.is_run_time(key)
    if value:
        return moves.must_move(owner, is_blind) and bool(table_layout(owner, (key, *value)))
    is_wanted = (is_blind or is_removed) and moves.must_move(owner, is_blind)
    return is_wanted and bool(not owner or table_layout(owner))


def method(owner: Any, name: str) -> Callable[..., Any] | None:
    """The method `name` of `owner`, if that is a container, which may move before the call."""
    if type(owner) not in moves.MOVABLE or not hasattr(model(owner), name):
        return None
    if type(owner) not in moves.LISTS:
        if name in python_tables.METHODS or name in python_tables.WHOLE:
            return functools.partial(_table_method, owner, name)
    elif name in python_lists.METHODS:
        return functools.partial(_written_method, owner, name)
    elif name in _LIST_CHANGES:
        return functools.partial(_list_method, owner, name)
    is_method = isinstance(
        getattr(model(owner), name), MethodDescriptorType | WrapperDescriptorType
    )
    return functools.partial(_own_method, owner, name) if is_method else None


def _own_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return callee(getattr(moves.current(owner), name))(*args, **kwargs)


def _table_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        return _own_method(owner, name, *args, **kwargs)
    owner = moves.iterated(owner) if name in _VIEWS else moves.current(owner)
    if name in python_tables.WHOLE and (is_table(owner, None) or _is_filling(owner, name, args)):
        return callee(python_tables.WHOLE[name])(owner, *args)
    stored = {"add": [None], "setdefault": args[1:]}.get(name, [])
    has_table = any(type(x) is TracedTable for x in (owner, *args))
    if name in python_tables.WHOLE:
        return callee(getattr(owner, name))(*args)
    is_keyed, is_removed = name in python_tables.KEYED and args, name in _REMOVERS
    if has_table or (is_keyed and is_table(owner, args[0], *stored, is_removed=is_removed)):
        return callee(python_tables.METHODS[name])(owner, *args)
    return callee(getattr(owner, name))(*args)


def _is_filling(owner: Any, name: str, args: Any) -> bool:
    """Whether a method changes a table in a way that may have to be left to the program."""
    is_blind = any(type(x) is TracedTable or sequences.needs_a_loop(x) for x in args)
    return name != "copy" and moves.must_move(owner, is_blind)


def _written_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    owner = moves.current(owner)
    is_static = type(owner) in (list, deque) and not operands.has_traced([list(owner), args])
    if is_static and name in ("index", "count"):
        return getattr(owner, name)(*args, **kwargs)
    return callee(python_lists.METHODS[name])(owner, *args, **kwargs)


def _list_method(owner: Any, name: str, /, *args: Any) -> Any:
    added = args[-1:] if name in ("append", "appendleft", "insert") else ()
    target = moves.list_for(
        owner, *added, is_blind=moves.is_run_time(args[: len(args) - len(added)])
    )
    result = getattr(target, name)(*args)
    if added and isinstance(target, TracedDeque) and target.maxlen is not None:
        callee(python_lists.trim)(target, name)
    return result


def extended(start: Any, items: Any) -> Any:
    """`[*start, *items]`, where `start` is a new list."""
    items = sequences.looped(items)
    is_dynamic = isinstance(items, Generator) or sequences.run_time_length(items) is not None
    if not trace.is_tracing() or not (is_dynamic or isinstance(start, TracedList)):
        return made([*start, *items])
    callee(python_lists.extend)(start, items)
    return moves.current(start)


def matched(subject: Any, tests_flags: bool) -> Any:
    """The subject of a `match` that Python runs, whose patterns would fail on our containers."""
    for part in successors.parts_of([subject]) if trace.is_tracing() else ():
        is_ours = isinstance(part, TracedList | TracedTable | Maybe | OneOf | sequences.Range)
        is_flag = tests_flags and isinstance(part, Scalar) and model(part) is bool
        if is_ours or is_flag or successors.line_of(part):
            raise successors.refusal("a pattern")
    return subject


def clause(source: Any, *parts: Any) -> Clause:
    return Clause(sequences.looped(source), *parts)


def collected(kind: str, clause: Clause) -> Any:
    """The list, set or dict of a comprehension."""
    is_loop = clause.keep or clause.nests or sequences.is_long(clause.source)
    items = clause if is_loop and trace.is_tracing() else made(list(clause))
    if kind == "ListComp":
        return callee(python_lists.listed)(items) if items is clause else items
    return table("set" if kind == "SetComp" else "dict", items)


def table(kind: str, items: Any) -> Any:
    """The set of these keys, or the dict of these pairs."""
    keys = items if kind == "set" or isinstance(items, Clause) else [key for key, _ in items]
    if isinstance(keys, Clause) or (trace.is_tracing() and moves.is_run_time(tuple(keys))):
        return callee(python_tables.set_of if kind == "set" else python_tables.dict_of)(items)
    return made(set(items) if kind == "set" else dict(items))
