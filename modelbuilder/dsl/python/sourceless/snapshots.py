"""The state of Python objects, to learn whether the body of a traced region changed them."""

import collections
import dis
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

_BUDGET = 20_000  # objects looked at, nearest first
_PLAIN = (int, float, complex, str, bytes)
# Packages whose objects change for reasons of their own, such as caches.
_IGNORED = {
    "modelbuilder", "iree", "jax", "jaxlib", "scipy", "torch", "logging", "threading", "_pytest",
    "hypothesis",
}  # fmt: skip


def state_of(root: Any) -> list[Any]:
    """Everything that can be reached from `root`, in a fixed order."""
    found, seen = [root], set()
    for value in found:
        if type(value) not in _PLAIN and id(value) not in seen and len(found) < _BUDGET:
            seen.add(id(value))
            found += itertools.islice(_parts(value), _BUDGET)
    return found


def same(old: Any, new: Any) -> bool:
    is_plain = type(old) is type(new) and (type(old) in _PLAIN or isinstance(old, np.generic))
    return old is new or (is_plain and bool(old == new))


def has_changed(state: list[Any]) -> bool:
    now = state_of(state[0])
    return len(now) != len(state) or not all(map(same, state, now))


def _is_ignored(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _IGNORED


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, np.ndarray):
        return [value.tobytes()] if value.flags.writeable and value.size <= _BUDGET else []
    if isinstance(value, dict):
        return itertools.chain.from_iterable(value.items())
    if isinstance(value, list | tuple | set | bytearray | collections.deque):
        return value
    if isinstance(value, FunctionType):
        return [] if _is_ignored(value.__module__) else _reachable(value)
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return [frame.f_lasti, *frame.f_locals.values()] if frame and not value.gi_running else []
    if isinstance(value, type):
        return [] if _is_ignored(value.__module__) else list(vars(value).values())
    if isinstance(value, ModuleType) or _is_ignored(type(value).__module__):
        return []
    if isinstance(value, itertools.count):
        return [repr(value)]
    if isinstance(value, Iterator):
        return [operator.length_hint(value)]
    slots = (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))
    return [*_parts(getattr(value, "__dict__", {})), *slots]


def _reachable(function: FunctionType) -> Iterator[Any]:
    """The variables that a call of `function` assigns outside itself."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name in _assigned(function.__code__):
        try:
            yield cells[name].cell_contents if name in cells else function.__globals__[name]
        except (KeyError, ValueError):  # not assigned yet
            continue


@functools.lru_cache(maxsize=256)
def _assigned(code: CodeType) -> list[str]:
    steps = dis.get_instructions(code)
    return [
        step.argval
        for step in steps
        if step.opname == "STORE_GLOBAL"
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
    ]
