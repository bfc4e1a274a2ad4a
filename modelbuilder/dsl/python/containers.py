"""Sends an operation on a list, a dict or a set to Python, or to the program's own version."""

import functools
from collections.abc import Callable
from typing import Any

from ...ir import trace
from ..core import ownership
from ..core.ownership import made
from ..flow import moves, sequences
from ..flow.generators import Clause
from ..flow.lists import TracedList
from ..flow.tables import TracedTable, table_layout
from .calls import callee
from .stand_ins import python_loops, python_tables

_LIST_CHANGES = {"append", "extend", "insert", "pop", "clear", "reverse", "sort"}


def is_table(owner: Any, key: Any, *value: Any) -> bool:
    """Whether only the program can look up `key` in `owner`, or store `value` there."""
    if type(owner) not in (dict, set) or not trace.is_tracing():
        return type(owner) is TracedTable
    is_needed = moves.must_move(owner, key) if value else moves.is_run_time(key)
    if not is_needed or ownership.home_of(owner) is None:
        return False
    return bool(table_layout(owner, (key, *value)) if value else not owner or table_layout(owner))


def method(owner: Any, name: str) -> Callable[..., Any] | None:
    """The method `name` of `owner`, if that is a container and the call may have to move it."""
    if type(owner) in (list, TracedList) and name in _LIST_CHANGES:
        return functools.partial(_list_method, owner, name)
    has_it = type(owner) is TracedTable or (type(owner) in (dict, set) and hasattr(owner, name))
    if has_it and name in python_tables.METHODS:
        return functools.partial(_table_method, owner, name)
    return None


def _table_method(owner: Any, name: str, /, *args: Any) -> Any:
    stored = {"add": [None], "setdefault": args[1:]}.get(name, [])
    has_table = any(type(x) is TracedTable for x in (owner, *args))
    if has_table or (name in python_tables.KEYED and args and is_table(owner, args[0], *stored)):
        return callee(python_tables.METHODS[name])(owner, *args)
    return callee(getattr(owner, name))(*args)


def _list_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name == "extend":
        return callee(python_loops.extend)(owner, *args)
    items = args[-1:] if name in ("append", "insert") else ()
    is_blind = name == "sort" and type(owner) is list and not kwargs.get("key")
    at = tuple(owner) if is_blind and len(owner) > 1 else None  # the data would decide the order
    return getattr(moves.list_for(owner, *items, at=at), name)(*args, **kwargs)


def collected(kind: str, clause: Clause) -> Any:
    """The list, set or dict of a comprehension."""
    is_loop = clause.keep or clause.nests or sequences.is_long(clause.source)
    items = clause if is_loop and trace.is_tracing() else made(list(clause))
    if kind == "ListComp":
        return callee(python_loops.listed)(items) if items is clause else items
    return callee(python_tables.set_of if kind == "SetComp" else python_tables.dict_of)(items)
