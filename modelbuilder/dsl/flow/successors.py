"""What stands for a container that has moved into the program's memory.

Python's object stays behind as a key, by which the hooks find its successor.
"""

import functools
import gc
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import TraceError
from ...ir import symbolic, trace
from ..core import hooks, ownership
from ..core.values import Scalar
from . import attempts

VIEWS: Any = tuple(map(type, ({}.keys(), {}.values(), {}.items())))
MOVED_UNDER_ITERATOR = object()  # a fact for `attempts`: move containers before loops over them
_KEY = "<moved>"


@dataclass
class _Successors:
    made: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # the key, and what it is now
    contents: dict[int, Any] = field(default_factory=dict)  # what each key held


def line_of(value: Any) -> list[Any]:
    """The successor of `value`, then its own, and so on."""
    made, line = trace.current().note(_Successors).made, []
    while id(value) in made:
        line.append(value := made[id(value)][1])
    return line


def latest(value: Any, lazily: bool = False) -> Any:
    """What stands for `value` now. An error that does is raised, or `lazily` returned."""
    *_, value = value, *line_of(value)
    if isinstance(value, Exception) and not lazily:
        raise value
    return value


def predecessors(value: Any) -> list[Any]:
    made = trace.current().note(_Successors).made.values()
    return [key for key, now in made if now is value]


def retire(value: Any, successor: Any, region: trace.Region | None = None) -> None:
    """Makes the hooks give `successor` for `value`, or raise it."""
    known = trace.current().note(_Successors)
    known.made[id(value)] = value, successor
    trace.on_discard(functools.partial(known.made.pop, id(value), None), region)
    if isinstance(value, list | deque | dict | set):
        known.contents[id(value)] = value.copy()
        trace.on_discard(functools.partial(refill, value, value.copy()), region)
        item = _left_behind()
        key = _Holder(item) if isinstance(value, set) else item
        refill(value, {_KEY: item} if isinstance(value, dict) else [key])
        hooks.key_left()


def count() -> int:
    return len(trace.current().note(_Successors).made)


def pardon(since: int) -> list[tuple[Any, Exception]]:
    """Takes back the errors among the successors past a `count`, for a path that has none."""
    made = trace.current().note(_Successors).made
    lost = [pair for pair in list(made.values())[since:] if isinstance(pair[1], Exception)]
    for value, _ in lost:
        del made[id(value)]
        if isinstance(value, list | deque | dict | set):
            restore(value)
    return lost


def revive(value: Any) -> None:
    """Makes a container of the program's usable again, since it has been given new items."""
    made = trace.current().note(_Successors).made
    if isinstance(made.get(id(value), (None, None))[1], Exception):
        del made[id(value)]


def expire(value: Any, error: Exception) -> None:
    """Puts `error` in place of the successor of `value`, if it still has one."""
    if id(value) in (made := trace.current().note(_Successors).made):
        made[id(value)] = value, error


def forbid(value: Any, error: Exception) -> None:
    if not isinstance(now := latest(value, lazily=True), Exception):
        retire(now, error)


def contents(value: Any) -> Any:
    """One of Python's containers, or if that is only a key by now, what it held."""
    known = trace.current().note(_Successors)
    return known.contents[id(value)] if id(value) in known.made else value


def restore(value: Any) -> None:
    """Gives a key back what it held when it moved."""
    refill(value, trace.current().note(_Successors).contents[id(value)])


def parts_of(values: Sequence[Any]) -> Iterator[Any]:
    """These, and all that containers and the trace's own objects hold inside them."""
    pending, seen = list(values), set()
    for value in pending:
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            if isinstance(value, tuple | list | deque | dict):
                pending += value.values() if isinstance(value, dict) else value
            elif ownership.home_of(value) and not isinstance(value, Iterator):
                pending += gc.get_referents(value)


def holds_a_key(*values: Any) -> bool:
    """Whether Python's own code, which has no hooks, could meet a key inside these."""
    made = trace.is_tracing() and trace.current().note(_Successors).made
    return bool(made) and any(id(part) in made for part in parts_of(values))  # type: ignore[operator]


def refusal(what: str) -> TraceError:
    message = f"{what} cannot look into a container whose contents the data decides"
    return TraceError(message, fix="Write it out with loops and indices.")


def require_in_place(value: Any) -> None:
    """Python's own iterators and views would see only the key that a container has left behind."""
    if _KEY in value.mapping if isinstance(value, VIEWS) else line_of(value):
        if not isinstance(value, VIEWS):
            latest(value)  # which raises if it has been renamed
        attempts.start_again_knowing(MOVED_UNDER_ITERATOR)
        message = "the data decides a change to a container that an iterator or a view is using"
        raise TraceError(message, fix="Loop over a copy, or over a range of indices.")


class _Watched:
    def __init__(self, iterator: Iterator[Any], sources: Sequence[Any]) -> None:
        self._iterator, self._sources = iterator, sources

    def __iter__(self) -> "_Watched":
        return self

    def __next__(self) -> Any:
        for source in self._sources if trace.is_tracing() else ():
            require_in_place(source)
        return next(self._iterator)


def watched(iterable: Any, *sources: Any) -> Any:
    """`iterable`, which Python is to go through. It is a container, or else draws on `sources`."""
    movable = [x for x in (iterable, *sources) if isinstance(x, (list, deque, dict, set, *VIEWS))]
    return _Watched(iter(iterable), movable) if movable else iterable


class _Holder:
    """Makes an item hashable."""

    def __init__(self, item: Scalar) -> None:
        self.item = item


def refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        dict.update(container, items)  # a Counter's own would add them
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _left_behind() -> Scalar:
    """An item that any use raises for, in case the container is reached without a hook."""
    item = Scalar(symbolic.Symbol().poly)
    item._region = trace.Region(
        "list", trace.current().root, name="a loop that fills a container", open=False
    )
    return item
