"""The hooks for attributes and subscripts, on both sides of an assignment."""

import functools
import sys
from collections import defaultdict
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from ...ir import trace
from ..arrays import creation, indexing
from ..core import dispatch, operands, ownership
from ..core.ownership import made
from ..core.values import Array, Scalar, Value, Vector
from ..flow import joins, moves
from ..flow.lists import TracedList
from ..flow.tables import TracedTable
from . import calls, containers
from .calls import callee
from .names import captured, load
from .operators import in_place, special
from .stand_ins import elements, python_builtins, python_lists, python_math, python_tables

_PLAIN_SETTERS: tuple[Any, ...] = (object.__setattr__, SimpleNamespace.__setattr__)


def attribute(owner: Any, name: str) -> Any:
    if trace.is_tracing() and (method := containers.method(owner, name)):
        return method
    if name == "__class__" and (class_ := python_builtins.model(owner)) is not type(owner):
        return class_
    if isinstance(owner, Scalar) and name in python_math.METHODS:
        return functools.partial(python_math.METHODS[name], owner)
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
    if type(owner) in moves.MOVABLE:
        owner = load(owner)  # it may have moved while the key was worked out
    if isinstance(owner, Array | Scalar | Vector | TracedList):
        return owner[key]
    if type(owner) is list and isinstance(key, slice) and moves.is_run_time(key):
        return moves.list_to_read(owner, key)[key]
    if type(owner) in (defaultdict, TracedTable) and owner.default_factory and trace.is_tracing():
        return callee(python_tables.item_or_default)(owner, key)
    if containers.is_table(owner, key):
        return callee(python_tables.item)(owner, key)
    if method := special(owner, "__getitem__"):
        return load(method(owner, key))
    if not isinstance(key, int | str) and _is_traced(key):
        if isinstance(owner, np.ndarray):
            return creation.captured(owner)[key]
        if type(owner) is list and (moved := moves.list_to_read(owner, key)) is not owner:
            return moved[key]
        if isinstance(key, Scalar) and isinstance(owner, elements.SEQUENCES):
            return load(elements.element(owner, key))
        if stand_in := dispatch.stand_in_for(getattr(owner, "__getitem__", None)):
            return stand_in(key)
    result = owner[key]
    return made(result) if isinstance(key, slice) and type(owner) is list else load(result)


def _is_carried(owner: Any, holder: Any, key: Any) -> bool:
    """Has the joins carry an entry of `owner`, if a region may rebind that."""
    home = ownership.home_of(owner) if ownership.in_region() else None
    if home is None or not moves.must_move(owner):
        return False
    joins.carry(f"'{key}'", holder, key, home)
    return True


def _holder_of(owner: Any, name: str, descriptor: Any) -> Any:
    """What holds an attribute that has been set: the object's dict, or for a slot, the object."""
    if isinstance(descriptor, MemberDescriptorType):
        return owner if hasattr(owner, name) else None
    holder = getattr(owner, "__dict__", None)
    return holder if type(holder) is dict and name in holder else None


class _Stores:
    """Stands for an object that is being stored to, or deleted from."""

    owner: Any

    def __init__(self, owner: Any) -> None:
        object.__setattr__(self, "owner", owner)

    def __setitem__(self, key: Any, value: Any) -> None:
        if method := special(self.owner, "__setitem__"):
            return method(self.owner, key, value)
        if type(self.owner) in moves.LISTS and trace.is_tracing():
            if isinstance(key, slice):
                return callee(python_lists.put_slice)(self.owner, key, value)
            moves.list_for(self.owner, value, is_blind=moves.is_run_time(key))[key] = value
            return None
        if containers.is_table(self.owner, key, value):
            return callee(python_tables.put)(self.owner, key, value)
        is_named = type(self.owner) is dict and isinstance(key, str) and key in self.owner
        if not (is_named and _is_carried(self.owner, self.owner, key)):
            ownership.require_own(self.owner)
        self.owner[key] = value

    def __delitem__(self, key: Any) -> None:
        if method := special(self.owner, "__delitem__"):
            return method(self.owner, key)
        if type(self.owner) in moves.LISTS and trace.is_tracing():
            del moves.list_for(self.owner, is_blind=moves.is_run_time(key))[key]
            return None
        if containers.is_table(self.owner, key, is_removed=True):
            return callee(python_tables.remove)(self.owner, key)
        ownership.require_own(self.owner)
        del self.owner[key]

    def __setattr__(self, name: str, value: Any) -> None:
        found = getattr(type(self.owner), name, None)
        if isinstance(found, property) and calls.is_the_users(found.fset):
            return callee(found.fset)(self.owner, value)
        is_plain = type(self.owner).__setattr__ in _PLAIN_SETTERS
        holder = _holder_of(self.owner, name, found) if is_plain else None
        if holder is None or not _is_carried(self.owner, holder, name):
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
        keys = key if isinstance(key, tuple) else [key]
        if isinstance(self._old, Array) and any(map(indexing.has_run_time_step, keys)):
            self._old = self._old.copy()  # it is no view, so only the assignment may write

    def update(self, name: str, value: Any) -> None:
        new = in_place(name, self._old, value)
        owner = target(load(self._owner))  # reading it may have moved it
        if new is self._old and isinstance(owner, _Stores) and ownership.in_region():
            return  # the container already holds what was changed in place
        if self._is_attribute:
            setattr(owner, self._key, new)
        else:
            owner[self._key] = new
