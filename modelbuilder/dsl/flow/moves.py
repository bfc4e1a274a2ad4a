"""A list, a deque, a dict or a set that a region changes moves into the program's memory."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from ...errors import TraceError
from ...ir import trace
from ..core import ownership
from ..core.values import Array, Scalar, describe
from . import attempts, items, numbers, successors
from .lists import IN_A_LIST, TracedDeque, TracedList
from .nested import NestedList, RaggedList, Row, new_list
from .tables import TableLayout, TracedTable, table_layout

LISTS = (list, deque, TracedList, TracedDeque, NestedList, RaggedList, Row)
PYTHON_TABLES = (dict, set, defaultdict, Counter)
MOVABLE = {*LISTS, *PYTHON_TABLES, TracedTable}


@dataclass
class _Moves:
    """All of this outlasts an attempt. The keys are ids."""

    wanted: dict[int, Any] = field(default_factory=dict)  # layouts
    holders: dict[int, Any] = field(default_factory=dict)  # of rows, which move with them
    written: dict[int, int] = field(default_factory=dict)  # when each was last changed, once moved
    kept: list[Any] = field(default_factory=list)  # so that no other object comes to have their ids
    # For each change to `wanted`: its serial number, and that of the container's region.
    changes: list[tuple[int, int]] = field(default_factory=list)


def has_moved_since(serial: int) -> bool:
    """Whether a loop or a branch that began then may have used a container before it moved."""
    return any(home < serial < at for at, home in trace.current().note(_Moves).changes)


def current(value: Any, lazily: bool = False) -> Any:
    """What stands for `value` now. An error that does is raised, or `lazily` returned."""
    if type(value) not in MOVABLE:
        return value
    moves = trace.current().note(_Moves)
    if id(value) in moves.holders:
        current(moves.holders[id(value)], lazily=True)
    value = successors.latest(value, lazily)
    if isinstance(value, Row):
        current(value.owner.holder, lazily=True)
        owner = successors.latest(value.owner, lazily)
        if owner is not value.owner and isinstance(owner, NestedList):
            successors.retire(value, value := Row(owner, value.number))
        return owner if isinstance(owner, Exception) else value
    layout = moves.wanted.get(id(value))
    if layout is None or layout == getattr(value, "layout", None) or not ownership.in_region():
        return value
    return _moved(value, layout)


def is_run_time(key: Any) -> bool:
    """Whether only the program can look up `key`."""
    if isinstance(key, slice):
        key = key.start, key.stop, key.step
    if isinstance(key, tuple):
        return any(map(is_run_time, key))
    return isinstance(key, Scalar) and trace.current().origin(key.value) == "data"


def must_move(value: Any, is_blind: bool = False) -> bool:
    """Whether Python itself cannot change `value`, which the trace has made."""
    home, region = home_of(value), trace.current().region
    is_outer = home is not region and not attempts.is_short()
    return home is not None and (is_outer or is_blind)


def list_for(value: Any, *added: Any, is_blind: bool = False) -> Any:
    """The list in which to make a change that puts in `added`. Only the program can make one
    that `is_blind`.
    """
    value = current(value)
    if isinstance(value, Row):
        rows = items.layout_for(value, *added) or (None if added else value.layout)
        holder = value.owner.holder
        _widened(holder, rows and rows.is_flat and holder.layout.with_rows(rows), added)
        note_written(current(value).owner.pools)
        return current(value)
    is_traced = isinstance(value, TracedList)
    layout = (is_traced or must_move(value, is_blind)) and items.layout_for(value, *added)
    if is_traced or layout:
        return note_written(_widened(value, layout, added))
    ownership.require_own(value)
    return value


def sort(value: Any, keys: Any, reverse: bool) -> None:
    """`value.sort`, given the key of each item."""
    is_blind = any(isinstance(x, TracedList) for x in (value, keys)) or is_run_time(tuple(keys))
    target = list_for(value, is_blind=is_blind)
    if isinstance(target, TracedList):
        keys = current(keys)
        layout = items.layout_for(keys)
        if not layout or not layout.is_flat:
            raise TraceError("a list that a loop changes can be sorted only by numbers or tuples")
        target.sort_by(
            keys if isinstance(keys, TracedList) else TracedList(layout).fill(keys), reverse
        )
    else:
        order = sorted(range(len(target)), key=keys.__getitem__, reverse=reverse)
        target[:] = [target[at] for at in order]


def list_to_read(value: list[Any], at: Any) -> Any:
    """`value`, or what stands for it if the program picks a slice of it, or one of its lists."""
    is_wanted = is_run_time(at) and home_of(value) and not attempts.is_short()
    is_wanted = is_wanted and (isinstance(at, slice) or all(map(items.is_list, value)))
    layout = is_wanted and items.layout_of(value)
    return _widened(value, layout, ()) if layout else value


def iterated(value: Any) -> Any:
    """`value`, or what stands for it if a loop of the program must go through it, or had better."""
    if type(value) not in MOVABLE or not trace.is_tracing():
        return value
    value, state = current(value), trace.current()
    if hasattr(value, "layout") or not value or not home_of(value) or state.unroll_limit:
        return value
    if not (attempts.knows(successors.MOVED_UNDER_ITERATOR) or _is_long(value)):
        return value
    layout: Any = table_layout(value) if isinstance(value, dict) else None
    layout = items.layout_for(value) if isinstance(value, list | deque) else layout
    return _widened(value, layout, ()) if layout else value


def _is_long(value: Any) -> bool:
    """Whether it is a list of like numbers that would take long to unroll a loop over."""
    if type(value) is not list or len(value) <= attempts.MANY:
        return False
    kinds = {(x.dtype, x._weak) if isinstance(x, Scalar) else type(x) for x in value}
    is_costly = isinstance(value[0], Scalar) or len(value) > attempts.MOST_PLAIN
    is_alike = len(kinds) == 1 and numbers.is_number(value[0])
    return is_alike and is_costly and trace.current().has_dynamic_sizes


def is_repeated_at_run_time(*pair: Any) -> bool:
    """Whether the program is to multiply a list and an integer."""
    (value, times), state = pair if type(pair[0]) is list else pair[::-1], trace.current()
    if is_run_time(times):
        return True
    is_open = (
        state.origin(times.value) == "argument"
        if isinstance(times, Scalar)
        else times > attempts.MOST_PLAIN
    )
    is_open = is_open and len(value) == 1 and numbers.is_number(value[0])
    is_open = is_open and state.has_dynamic_sizes and not state.unroll_limit
    state.has_guessed |= is_open
    return bool(is_open)


def table_for(value: Any, *entries: tuple[Any, Any]) -> Any:
    """The table in which to look up a run-time key, or put `entries`. An empty one needs none."""
    value = current(value)
    if not entries and not isinstance(value, TracedTable) and not value:
        return value
    table = _widened(value, table_layout(value, *entries), [x for entry in entries for x in entry])
    return note_written(table) if entries else table


def note_written(value: Any) -> Any:
    moves = trace.current().note(_Moves)
    moves.written[id(value)] = next(trace.clock)
    moves.kept.append(value)
    return value


def is_written(value: Any, since: int = -1) -> bool:
    """Whether the program changes `value`, or one of its rows, after that serial number."""
    written = trace.current().note(_Moves).written
    versions = [value, *successors.line_of(value)]
    holders = [x.values_ if isinstance(x, TracedTable) else x for x in versions]
    pools = [x.pools for x in holders if isinstance(x, NestedList)]
    return any(written.get(id(part), -1) > since for part in (*versions, *pools))


def has_changed(value: Any) -> bool:
    """Of a list that began in the program's memory, or empty."""
    return is_written(value) or (type(value) is list and bool(value))


def outcome(argument: Any) -> Any:
    """What to write back to a container that has moved, which gets its own items again."""
    written, versions = trace.current().note(_Moves).written, successors.line_of(argument)
    if not versions:
        return None
    now = current(argument)
    successors.restore(argument)
    if isinstance(now, Row):
        owners = [versions[0].owner, *successors.line_of(versions[0].owner)]
        return now if any(id(x.pools) in written or x.has_touched_rows for x in owners) else None
    if not any(id(x) in written or getattr(x, "is_touched", False) for x in versions):
        return None
    if isinstance(getattr(now, "values_", now), NestedList) and argument:
        raise TraceError("a loop cannot change which lists are in a container that is an argument")
    return now


def _widened(value: Any, layout: Any, added: Any) -> Any:
    if not layout:
        listed = " and ".join(describe(item) for item in added if item is not None) or "these"
        raise TraceError(f"a container that the data fills cannot also hold {listed}")
    if layout == getattr(value, "layout", None):
        return value
    state, moves = trace.current(), trace.current().note(_Moves)
    home = home_of(value)
    inner = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    rows = list(filter(items.is_list, inner))
    has_moved = any(hasattr(successors.latest(x), "layout") for x in (value, *rows))
    inside = state.region.inside(home) if has_moved else []
    # What a region has done to the narrower one is lost, unless that region is traced again.
    if inside and not any(home.serial < x < inside[0].serial for x in attempts.current().starts):
        message = "a container's items widen after a jump that the data decides"
        raise TraceError(message, fix="Convert the first items to the widest type.")
    moved = _moved(value, layout)
    moves.wanted |= dict.fromkeys(map(id, [value, *successors.predecessors(value)]), layout)
    moves.kept += [value, *rows]
    moves.holders |= dict.fromkeys(map(id, rows), value)
    moves.changes.append((next(trace.clock), home.serial))
    state.has_guessed = True
    return moved


def home_of(value: Any) -> Any:
    return value.home if isinstance(value, TracedList | TracedTable) else ownership.home_of(value)


def new_container(layout: Any) -> Any:
    return TracedTable(layout) if isinstance(layout, TableLayout) else new_list(layout)


def _moved(value: Any, layout: Any) -> Any:
    home = home_of(value)
    outermost = next(iter(trace.current().region.inside(home)), None)
    is_pythons = outermost and not hasattr(value, "layout")
    for part in successors.parts_of([value]) if is_pythons else ():
        if isinstance(part, Array):
            ownership.freeze(part, IN_A_LIST, outermost)
    with trace.revisited(home, outermost.op if outermost else None):
        new = new_container(layout)
        new.take_over(value, outermost)
    successors.retire(value, new, outermost)
    return new
