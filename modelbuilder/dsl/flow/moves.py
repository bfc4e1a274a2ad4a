"""A list, a dict or a set that a region changes moves into the program's memory.

Python's object stays behind as a key, by which the hooks find what stands for it.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

from ...errors import TraceError
from ...ir import symbolic, trace
from ..core import ownership
from ..core.values import Scalar, describe
from . import attempts
from .lists import TracedList, layout_of
from .tables import TracedTable, table_layout

MOVABLE = (list, dict, set, TracedList, TracedTable)


@dataclass
class _Moves:
    wanted: dict[int, Any] = field(default_factory=dict)  # by id; this outlasts an attempt
    made: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # the key, and what it is now
    # For each change to `wanted`: its serial number, that of the list's region, and the list.
    changes: list[tuple[int, int, Any]] = field(default_factory=list)


def has_moved_since(serial: int) -> bool:
    """Whether a loop or a branch that began then may have used a container before it moved."""
    return any(home < serial < at for at, home, _ in trace.current().note(_Moves).changes)


def current(value: Any, lazily: bool = False) -> Any:
    """What stands for `value` now. An error that does is raised, or `lazily` returned."""
    moves = trace.current().note(_Moves)
    while id(value) in moves.made:
        value = moves.made[id(value)][1]
    if isinstance(value, Exception) and not lazily:
        raise value
    layout = moves.wanted.get(id(value))
    if layout is None or layout == getattr(value, "layout", None) or not ownership.in_region():
        return value
    return _moved(value, layout)


def is_run_time(key: Any) -> bool:
    """Whether only the program can look up `key`."""
    if isinstance(key, tuple):
        return any(map(is_run_time, key))
    return isinstance(key, Scalar) and trace.current().origin(key.value) == "data"


def must_move(value: Any, key: Any = None) -> bool:
    """Whether Python itself cannot change `value`, which the trace has made, at `key`."""
    home, region = _home_of(value), trace.current().region
    is_outer = home is not region and not attempts.is_short()
    return home is not None and (is_outer or is_run_time(key))


def list_for(value: Any, *items: Any, at: Any = None) -> Any:
    """The list in which to make a change that puts in `items`, perhaps `at` an index."""
    value = current(value)
    if isinstance(value, TracedList):
        return _widened(value, layout_of([*value.layout.examples(), *items]), items)
    if must_move(value, at) and (layout := layout_of([*value, *items])):
        return _widened(value, layout, items)
    ownership.require_own(value)
    return value


def table_for(value: Any, *entries: tuple[Any, Any]) -> Any:
    """The table in which to look up a run-time key, or put `entries`. An empty one needs none."""
    value = current(value)
    if not entries and not isinstance(value, TracedTable) and not value:
        return value
    return _widened(value, table_layout(value, *entries), [x for entry in entries for x in entry])


def _widened(value: Any, layout: Any, items: Any) -> Any:
    if layout is None:
        listed = " and ".join(describe(item) for item in items if item is not None) or "these"
        raise TraceError(f"a container that the data fills cannot also hold {listed}")
    if layout == getattr(value, "layout", None):
        return value
    state, moves = trace.current(), trace.current().note(_Moves)
    home = _home_of(value)
    inside = state.region.inside(home) if hasattr(value, "layout") else []
    # What a region has done to the narrower one is lost, unless that region is traced again.
    if inside and not any(home.serial < x < inside[0].serial for x in attempts.current().starts):
        message = "a container's items widen after a jump that the data decides"
        raise TraceError(message, fix="Convert the first items to the widest type.")
    keys = [id(key) for key, now in moves.made.values() if now is value]
    moves.wanted |= dict.fromkeys([id(value), *keys], layout)
    moves.changes.append((next(trace.clock), home.serial, value))
    state.has_guessed = True
    return _moved(value, layout)


def _home_of(value: Any) -> Any:
    return value.home if isinstance(value, TracedList | TracedTable) else ownership.home_of(value)


def _moved(value: Any, layout: Any) -> Any:
    home = _home_of(value)
    outermost = next(iter(trace.current().region.inside(home)), None)
    with trace.revisited(home, outermost.op if outermost else None):
        new = layout.holding(value)
    retire(value, new, outermost)
    return new


def retire(value: Any, successor: Any, region: trace.Region | None = None) -> None:
    """Makes the hooks give `successor` for `value`, or raise it."""
    made = trace.current().note(_Moves).made
    made[id(value)] = value, successor
    trace.on_discard(functools.partial(made.pop, id(value), None), region)
    if isinstance(value, list | dict | set):
        trace.on_discard(functools.partial(_refill, value, value.copy()), region)
        item = _left_behind()
        _refill(
            value,
            {"moved": item}
            if isinstance(value, dict)
            else [item if isinstance(value, list) else _Holder(item)],
        )


class _Holder:
    """Makes an item hashable."""

    def __init__(self, item: Scalar) -> None:
        self.item = item


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(items)


def _left_behind() -> Scalar:
    """An item that any use raises for, in case the container is reached without a hook."""
    item = Scalar(symbolic.Symbol().poly)
    item._region = trace.Region(
        "list", trace.current().root, name="a loop that fills a container", open=False
    )
    return item
