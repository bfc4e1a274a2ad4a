"""Python's built-ins that loop, written out. They are rewritten as the user's functions are."""

import builtins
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
}  # fmt: skip
