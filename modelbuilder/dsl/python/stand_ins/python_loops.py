"""Python's own functions that loop, written out. They are rewritten as the user's functions are."""

import builtins
import heapq
import math
import operator
from collections.abc import Callable
from typing import Any

from ...core.ownership import made
from ...flow.sequences import needs_a_loop
from .python_builtins import extreme, unhooked
from .python_tables import members

_NOTHING: Any = object()


def _sum(items: Any, /, start: Any = 0) -> Any:
    if not needs_a_loop(items):
        return unhooked(builtins.sum, items, start)
    for item in items:
        start = start + item
    return start


def _any(items: Any, /) -> Any:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def _all(items: Any, /) -> Any:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def _best(plain: Any, args: tuple[Any, ...], key: Any, default: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    best = best_key = None
    for item in items:
        item_key = item if key is None else key(item)
        if best_key is None:
            best, best_key = item, item_key
        elif key is None and not isinstance(item, tuple):
            best = best_key = extreme(plain, best, item)
        elif item_key < best_key if plain is builtins.min else item_key > best_key:
            best, best_key = item, item_key
    if best_key is None:
        if default is _NOTHING:
            raise ValueError(f"{plain.__name__}() iterable argument is empty")
        return default
    return best


def _min(*args: Any, key: Any = None, default: Any = _NOTHING) -> Any:
    return _best(builtins.min, args, key, default)


def _max(*args: Any, key: Any = None, default: Any = _NOTHING) -> Any:
    return _best(builtins.max, args, key, default)


def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return base**exp
    if not needs_a_loop((base, exp, mod)):
        return unhooked(builtins.pow, base, exp, mod)
    if exp < 0:
        raise ValueError("pow() of traced values cannot take a negative exponent and a modulus")
    result, base = 1 % mod, base % mod
    while exp > 0:
        if exp & 1:
            result = result * base % mod
        base, exp = base * base % mod, exp >> 1
    return result


def _prod(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def _comb(n: Any, k: Any, /) -> Any:
    if not needs_a_loop((n, k)):
        return unhooked(math.comb, n, k)
    n, k, result = operator.index(n), operator.index(k), 1
    if n < 0 or k < 0:
        raise ValueError("comb() takes non-negative integers")
    for step in range(min(k, n - k)):
        result = result * (n - step) // (step + 1)
    return result if k <= n else 0


def _factorial(n: Any, /) -> Any:
    if not needs_a_loop((n,)):
        return unhooked(math.factorial, n)
    if n < 0:
        raise ValueError("factorial() not defined for negative values")
    return _prod(range(2, n + 1))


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


def extend(target: Any, items: Any) -> None:
    for item in items[:] if items is target else items:
        target.append(item)


def listed(items: Any = ()) -> Any:
    if not needs_a_loop(items) or isinstance(items, tuple):
        return made(unhooked(list, items))
    result = []
    for item in items:
        result.append(item)
    return result


def concatenated(left: Any, right: Any) -> Any:
    result = left[:]
    extend(result, right)
    return result


def _sorted(items: Any, /, **options: Any) -> Any:
    result = listed(members(items))
    result.sort(**options)
    return result


def contains(container: Any, value: Any) -> Any:
    for item in container:  # noqa: SIM110
        if item is value or item == value:
            return True
    return False


def compare_tuples(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    for a, b in zip(left, right, strict=False):
        if a is not b and a != b:
            return compare(0, 1) if compare(0, 1) == compare(1, 0) else bool(compare(a, b))
    return compare(len(left), len(right))


STAND_INS: dict[Any, Callable[..., Any]] = {
    builtins.sum: _sum, builtins.any: _any, builtins.all: _all,
    builtins.min: _min, builtins.max: _max, builtins.pow: _pow,
    builtins.list: listed, builtins.sorted: _sorted,
    math.prod: _prod, math.comb: _comb, math.factorial: _factorial,
    heapq.heappush: _heappush, heapq.heappop: _heappop, heapq.heapreplace: _heapreplace,
    heapq.heappushpop: _heappushpop, heapq.heapify: _heapify,
}  # fmt: skip
