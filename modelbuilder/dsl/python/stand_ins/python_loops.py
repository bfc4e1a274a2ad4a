"""Python's own functions that loop, written out. They are rewritten as the user's functions are."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.operands import has_traced
from ...flow.sequences import needs_a_loop
from ...flow.successors import holds_a_key
from .python_builtins import extreme, unhooked
from .python_tables import members

_NOTHING: Any = object()
_MOST_PARTS = 2100  # of an exact sum: one for each bit that a float can have


def _sum(items: Any, /, start: Any = 0) -> Any:
    if not needs_a_loop(items) and not holds_a_key(items):
        return unhooked(builtins.sum, items, start)
    for item in members(items):
        start = start + item
    return start


def _any(items: Any, /) -> Any:
    for item in members(items):  # noqa: SIM110
        if item:
            return True
    return False


def _all(items: Any, /) -> Any:
    for item in members(items):  # noqa: SIM110
        if not item:
            return False
    return True


def _best(plain: Any, args: tuple[Any, ...], key: Any, default: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    best = best_key = None
    for item in members(items) if key is None else items:  # among ties, order would count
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


def _fsum(items: Any, /) -> Any:
    """Shewchuk's method: the exact sum is kept as floats that do not overlap, smallest first."""
    if not needs_a_loop(items) and not has_traced(items):
        return unhooked(math.fsum, items)
    parts, count, special = np.empty(_MOST_PARTS), 0, 0.0
    for item in items:
        total, kept = float(item), 0
        if not math.isfinite(total):
            if total == -special:
                raise ValueError("-inf + inf in fsum")
            special += total
            continue
        for at in range(count):
            total, parts[kept] = _with_error(total, float(parts[at]))
            kept += int(parts[kept] != 0)
        if not math.isfinite(total):
            raise OverflowError("intermediate overflow in fsum")
        parts[kept], count = total, kept + 1
    total = error = 0.0
    while count > 0 and error == 0:
        count -= 1
        total, error = _with_error(total, float(parts[count]))
    is_past_a_tie = count > 0 and (error < 0) == (parts[count - 1] < 0)
    if is_past_a_tie and (total + 2 * error) - total == 2 * error:
        total += 2 * error
    return total if special == 0 else special


def _with_error(a: Any, b: Any) -> Any:
    total = a + b
    return total, b - (total - a) if abs(a) >= abs(b) else a - (total - b)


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


def contains(container: Any, value: Any) -> Any:
    for item in container:  # noqa: SIM110
        if item is value or item == value:
            return True
    return False


def compare_sequences(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    for a, b in zip(left, right, strict=False):
        if a is not b and a != b:
            if compare(0, 1) == compare(1, 0):
                return compare(0, 1)
            is_nested = isinstance(a, tuple | list) and type(a) is type(b)
            return compare_sequences(compare, a, b) if is_nested else bool(compare(a, b))
    return compare(len(left), len(right))


STAND_INS: dict[Any, Callable[..., Any]] = {
    builtins.sum: _sum, builtins.any: _any, builtins.all: _all,
    builtins.min: _min, builtins.max: _max, builtins.pow: _pow,
    math.prod: _prod, math.fsum: _fsum, math.comb: _comb, math.factorial: _factorial,
}  # fmt: skip
