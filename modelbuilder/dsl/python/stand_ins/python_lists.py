"""The methods of lists, `heapq` and `bisect`, written out. They are rewritten as users' code is."""

import bisect
import builtins
import heapq
import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core.ownership import made
from ...flow import moves
from ...flow.items import examples
from ...flow.lists import is_traced
from ...flow.nested import Row
from ...flow.sequences import needs_a_loop
from .python_builtins import unhooked
from .python_tables import members


def extend(target: Any, items: Any) -> None:
    may_be_target = unhooked(isinstance, items, Row) or items is target
    for item in items[:] if may_be_target else items:
        target.append(item)


def listed(items: Any = ()) -> Any:
    if not needs_a_loop(items) or isinstance(items, tuple):
        return made(unhooked(list, items))
    result = []
    for item in items:
        result.append(item)
    return result


def put_slice(items: Any, key: slice, values: Any) -> None:
    values = listed(values)
    items = moves.list_for(items, *examples(values), is_blind=_is_blind(key, values))
    if not is_traced(items):
        return unhooked(operator.setitem, items, key, values)
    start, count = items.span(key)
    if key.step is not None and key.step != 1:
        if len(values) != count:
            raise ValueError(f"cannot assign {len(values)} items to an extended slice of {count}")
        for at, value in zip(np.arange(len(items))[key], values, strict=False):
            items[at] = value
    elif len(values) == count:
        for at, value in enumerate(values):
            items[start + at] = value
    else:
        rest = items[start + count :]
        del items[start:]
        extend(items, values)
        extend(items, rest)


def _is_blind(key: slice, values: Any) -> bool:
    return is_traced(values) or moves.is_run_time(key)


def concatenated(left: Any, right: Any) -> Any:
    result = left[:]
    extend(result, right)
    return result


def starred(items: Any, before: int, after: int) -> Any:
    """`items`, with a list in place of all but the first few and the last few."""
    if len(items) < before + after:
        wanted = f"expected at least {before + after}, got {len(items)}"
        raise ValueError(f"not enough values to unpack ({wanted})")
    rest = listed(items[before : len(items) - after])
    return *[items[at] for at in range(before)], rest, *[items[at] for at in range(-after, 0)]


def repeated(left: Any, right: Any) -> Any:
    items, times = (left, right) if isinstance(left, list) else (right, left)
    result: list[Any] = []
    for _ in range(times):
        extend(result, items)
    return result


def as_it_grows(items: Any) -> Iterator[Any]:
    at = 0
    while at < len(items):
        at += 1
        yield items[at - 1]


def new_deque(iterable: Any, maxlen: Any = None) -> Any:
    result: Any = deque(maxlen=maxlen)
    extend(result, iterable)
    return result


def trim(queue: Any, after: str) -> None:
    """Keeps a deque to its `maxlen`, after the method that has added an item."""
    if len(queue) > queue.maxlen:
        if after == "insert":
            raise IndexError("deque already at its maximum size")
        queue.popleft() if after == "append" else queue.pop()


def _index(items: Any, value: Any, start: Any = 0, stop: Any = None, /) -> Any:
    length = len(items)
    start = max(start + length, 0) if start < 0 else start
    stop = length if stop is None else stop + length if stop < 0 else min(stop, length)
    for at, item in enumerate(items):
        if start <= at < stop and (item is value or item == value):
            return at
    raise ValueError(f"{value} is not in list")


def _count(items: Any, value: Any, /) -> Any:
    return sum(1 for item in items if item is value or item == value)


def _remove(items: Any, value: Any, /) -> None:
    del items[_index(items, value)]


def _sort(items: Any, /, *, key: Any = None, reverse: bool = False) -> None:
    moves.sort(items, items if key is None else [key(item) for item in items], reverse)


def _sorted(items: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    is_range, result = isinstance(items, range), listed(members(items))
    source = items if is_range else result  # a loop can count through a range
    moves.sort(result, result if key is None else [key(item) for item in source], reverse)
    return result


def _bisection(is_right: bool) -> Callable[..., Any]:
    def place(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
        if lo < 0:
            raise ValueError("lo must be non-negative")
        hi = len(a) if hi is None else hi
        while lo < hi:
            middle = (lo + hi) // 2
            item = a[middle] if key is None else key(a[middle])
            if x < item if is_right else not item < x:
                hi = middle
            else:
                lo = middle + 1
        return lo

    return place


def _insertion(place: Callable[..., Any]) -> Callable[..., Any]:
    def insert(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> None:
        a.insert(place(a, x if key is None else key(x), lo, hi, key=key), x)

    return insert


def _rise(heap: Any, at: Any, item: Any, top: Any = 0) -> None:
    """Puts `item` at the hole `at`, or as far above it as it belongs."""
    while at > top and item < heap[(at - 1) // 2]:
        heap[at] = heap[(at - 1) // 2]
        at = (at - 1) // 2
    heap[at] = item


def _sink(heap: Any, top: Any, item: Any) -> None:
    """Fills the hole `top`. As in `heapq`, it goes down to a leaf, and `item` rises from there."""
    at = top
    while (child := 2 * at + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[at], at = heap[child], child
    _rise(heap, at, item, top)


def _heappush(heap: Any, item: Any, /) -> None:
    heap.append(item)
    _rise(heap, len(heap) - 1, item)


def _heapreplace(heap: Any, item: Any, /) -> Any:
    least = heap[0]
    _sink(heap, 0, item)
    return least


def _heappop(heap: Any, /) -> Any:
    last = heap.pop()
    return _heapreplace(heap, last) if heap else last


def _heappushpop(heap: Any, item: Any, /) -> Any:
    return _heapreplace(heap, item) if heap and heap[0] < item else item


def _heapify(heap: Any, /) -> None:
    for top in reversed(range(len(heap) // 2)):
        _sink(heap, top, heap[top])


METHODS: dict[str, Callable[..., Any]] = {
    "extend": extend, "index": _index, "count": _count, "remove": _remove, "sort": _sort,
}  # fmt: skip
STAND_INS: dict[Any, Callable[..., Any]] = {
    builtins.list: listed, builtins.sorted: _sorted,
    bisect.bisect_left: _bisection(False), bisect.insort_left: _insertion(bisect.bisect_left),
    bisect.bisect_right: _bisection(True), bisect.insort_right: _insertion(bisect.bisect_right),
    heapq.heappush: _heappush, heapq.heappop: _heappop, heapq.heapreplace: _heapreplace,
    heapq.heappushpop: _heappushpop, heapq.heapify: _heapify,
}  # fmt: skip
