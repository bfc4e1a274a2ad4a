"""The methods of a dict or a set that the data fills. They are rewritten as the user's are.

Each takes a `TracedTable`, or a plain one that has not had to move into the program yet.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...flow.moves import note_written, table_for
from ...flow.sequences import Entries, needs_a_loop
from ...flow.tables import EMPTY, TracedTable, first_slot, is_table

_NOTHING: Any = object()


def _slot(table: TracedTable, key: Any) -> Any:
    """The slot that leads to `key`, or else the empty one where it would go."""
    at = first_slot(key, len(table.slots))
    while (entry := table.slots[at]) != EMPTY:
        if table.alive[entry] and table.keys_[entry] == key:
            break
        at = (at + 1) & (len(table.slots) - 1)
    return at


def _entry(table: Any, key: Any) -> Any:
    table = table_for(table)
    return table.slots[_slot(table, key)] if is_table(table) else EMPTY


def _grow(table: TracedTable) -> None:
    size = 4 * len(table.slots)
    table.slots.assign([np.full(size, EMPTY)])
    for entry in range(len(table.alive)):
        at = first_slot(table.keys_[entry], size)
        while table.slots[at] != EMPTY:
            at = (at + 1) & (size - 1)
        table.slots[at] = entry


def put(table: Any, key: Any, value: Any = None) -> None:
    table = table_for(table, (key, value))
    value = table.adopted(value)
    if 2 * len(table.alive) >= len(table.slots):
        _grow(table)
    at = _slot(table, key)
    if table.slots[at] == EMPTY:
        table.slots[at] = len(table.alive)
        table.alive.append(1)
        table.keys_.append(key)
        if table.values_ is not None:
            table.values_.append(value)
    elif table.values_ is not None:
        table.values_[table.slots[at]] = value


def has(table: Any, key: Any) -> Any:
    return _entry(table, key) != EMPTY


def get(table: Any, key: Any, default: Any = None) -> Any:
    entry = _entry(table, key)
    if entry != EMPTY:
        return table.values_[entry]
    if default is _NOTHING:
        raise KeyError(key)
    return default


def item(table: Any, key: Any) -> Any:
    return get(table, key, 0 if isinstance(table, Counter) else _NOTHING)


def item_or_default(table: Any, key: Any) -> Any:
    if key not in table:
        table[key] = table.default_factory()
    return item(table, key) if is_table(table) else table.get(key)


def _setdefault(table: Any, key: Any, default: Any) -> Any:
    if not has(table, key):
        put(table, key, default)
    return item(table, key)


def _discard(table: Any, key: Any) -> None:
    entry = _entry(table, key)
    if entry != EMPTY:
        note_written(table).alive[entry] = 0
        table.removed[0] += 1


def remove(table: Any, key: Any) -> None:
    if not has(table, key):
        raise KeyError(key)
    _discard(table, key)


def _pop(table: Any, key: Any, default: Any = _NOTHING) -> Any:
    value = get(table, key, default)
    _discard(table, key)
    return value


def members(items: Any) -> Any:
    """The keys of a table, or else `items` itself."""
    return Entries(items) if is_table(items) else items


def _values(table: Any) -> Any:
    return Entries(table, lambda table, at: table.values_[at])


def _items(table: Any) -> Any:
    return Entries(table, lambda table, at: (table.keys_[at], table.values_[at]))


def set_of(items: Any = ()) -> Any:
    result: set[Any] = {*()}
    for key in members(items):
        result.add(key)
    return result


def dict_of(pairs: Any) -> Any:
    result = {}
    for key, value in pairs.items() if hasattr(pairs, "keys") else pairs:
        result[key] = value
    return result


def dict_of_keys(keys: Any, value: Any = None, /) -> Any:
    return dict_of((key, value) for key in keys)


def counter_of(items: Any) -> Any:
    result: Any = Counter()
    if isinstance(items, Mapping):
        _update(result, items)
        return result
    for key in members(items):
        result[key] += 1
    return result


def _update(table: Any, *others: Any) -> None:
    for other in others:
        if isinstance(table, set):
            for key in members(other):
                table.add(key)
        elif isinstance(table, Counter):
            for key, count in (
                other.items() if isinstance(other, Mapping) else counter_of(other).items()
            ):
                table[key] += count
        else:
            for key, value in other.items() if hasattr(other, "keys") else other:
                table[key] = value


def _difference_update(table: Any, other: Any) -> None:
    for key in members(other):
        table.discard(key)


def _clear(table: Any) -> None:
    if table:
        note_written(table_for(table)).clear_all()


def _copy(table: Any) -> Any:
    return table.duplicate()


def _union(table: Any, other: Any) -> Any:
    result = set_of(table)
    _update(result, other)
    return result


def _intersection(table: Any, other: Any) -> Any:
    return set_of(key for key in members(other) if key in table)


def _difference(table: Any, other: Any) -> Any:
    other = set_of(other)
    return set_of(key for key in members(table) if key not in other)


def _set(items: Any = ()) -> Any:
    is_ours = needs_a_loop(items) or is_table(items)
    return set_of(items) if is_ours else {*items}


# These take a key first.
KEYED: dict[str, Callable[..., Any]] = {
    "add": put, "get": get, "setdefault": _setdefault, "discard": _discard, "remove": remove,
    "pop": _pop,
}  # fmt: skip
METHODS: dict[str, Callable[..., Any]] = {
    **KEYED, "keys": members, "values": _values, "items": _items, "union": _union,
    "intersection": _intersection, "difference": _difference,
}  # fmt: skip
WHOLE: dict[str, Callable[..., Any]] = {
    "clear": _clear, "copy": _copy, "update": _update, "difference_update": _difference_update,
}  # fmt: skip
IN_PLACE = {"or": "update", "sub": "difference_update"}
OPERATORS: dict[str, Callable[..., Any]] = {"or": _union, "and": _intersection, "sub": _difference}
STAND_INS: dict[Any, Callable[..., Any]] = {set: _set}
