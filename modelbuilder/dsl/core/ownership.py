"""Which Python objects a region may change: only those that were made in it.

Python traces a region's body once, however often the program runs it. So a change to any older
object would happen the wrong number of times.
"""

import functools
from typing import Any, TypeVar

import numpy as np

from ...errors import TraceError
from ...ir import trace

Object = TypeVar("Object")


class _Homes(dict[int, tuple[Any, trace.Region]]):
    """By id, each object that the trace is known to have made, and the region that did."""


def in_region() -> bool:
    return trace.is_tracing() and trace.current().region.parent is not None


def made(value: Object) -> Object:
    """Notes that `value` is new, and so keeps it. Arrays are large, and matter only in a region."""
    if in_region() if isinstance(value, np.ndarray) else trace.is_tracing():
        state = trace.current()
        state.note(_Homes).setdefault(id(value), (value, state.region))
    return value


def home_of(value: Any) -> trace.Region | None:
    return trace.current().note(_Homes).get(id(value), (None, None))[1]


def is_newer(value: Any, serial: int) -> bool:
    home = home_of(value)
    return home is not None and home.serial > serial


def require_own(value: Any, what: str = "") -> None:
    """Refuses a change to `value` unless it belongs to the current region."""
    if in_region() and home_of(value) is not trace.current().region:
        kind = "a NumPy array" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        raise changed(what or f"{kind} from outside")


def changed(what: str) -> TraceError:
    return TraceError(
        f"{what} is changed inside {trace.current().region.name}, whose body Python runs only once",
        fix="Keep what changes in a local variable or in an array.",
    )


class _Spent(dict[int, Any]):
    """The iterators that Python has advanced further than the program may."""


def spend(iterator: Any) -> None:
    spent = trace.current().note(_Spent)
    spent[id(iterator)] = iterator
    trace.on_discard(lambda: spent.pop(id(iterator), None))


def require_usable(iterator: Any) -> None:
    """Any use of an iterator may advance it."""
    require_own(iterator, "an iterator from outside")
    if trace.is_tracing() and id(iterator) in trace.current().note(_Spent):
        message = "an iterator is used after a loop over it whose end the data decides"
        raise TraceError(message, fix="Loop over a range, and index.")


def freeze(array: Any, why: str, since: trace.Region | None = None) -> None:
    """Refuses later writes to an array, and those `since` a region that it is outside of began."""
    cell = array._cell
    since = since or next(iter(trace.current().region.inside(cell.home)), None)
    if since and cell.alias.written_at > since.serial:
        raise TraceError(f"{why} is written in the same loop", fix="Append a .copy() of it.")
    trace.on_discard(functools.partial(setattr, cell, "read_only", cell.read_only))
    cell.read_only = why
