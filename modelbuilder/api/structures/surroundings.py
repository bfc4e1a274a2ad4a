"""What a function can reach other than through its arguments: globals, closures and classes.

All of that is constant for a kernel, so no traced value may be left there.
"""

import dis
import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import BuiltinMethodType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ...dsl.core.values import Value
from ...errors import TraceError
from . import containers, trees

_BUDGET = 5_000  # objects looked at, nearest first
_ATOMS = {int, float, complex, bool, str, bytes, type(None)}
_LIBRARIES = {*sys.stdlib_module_names, "modelbuilder", "numpy", "scipy", "jax", "torch", "numba"}
_CACHED = type(functools.cache(len))
_UNSET = object()


class _Variable:
    """A global, a class's attribute or a closure's cell, and the value that it had."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.before = self.now()

    def now(self) -> Any:
        if isinstance(self.owner, CellType):
            return next(iter(gc.get_referents(self.owner)), _UNSET)
        names = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return names.get(self.name, _UNSET)

    def restore(self) -> None:
        owner, before = self.owner, self.before
        name = "cell_contents" if isinstance(owner, CellType) else self.name
        if not isinstance(owner, dict):
            delattr(owner, name) if before is _UNSET else setattr(owner, name, before)
        elif before is _UNSET:
            owner.pop(name, None)
        else:
            owner[name] = before


class Surroundings:
    """What a function, and the constants and classes in a call, reach before it is traced."""

    def __init__(self, function: Callable[..., Any], call: trees.Call) -> None:
        self._variables: list[_Variable] = []
        self._containers: list[tuple[Any, containers.Form, list[Any]]] = []
        self._attributes: set[str] = set()  # those that the functions assign, to whatever object
        self.reached = found = list(
            _reach([function, *map(type, call.nodes), *call.leaves], self._parts)
        )
        self._objects = {id(x): x for x in found if containers.is_object(type(x))}
        self._has_cache = any(type(x) is _CACHED for x in found)
        owners = [x for x in found if isinstance(x, type | ModuleType) and not is_library(x)]
        self._variables += [_Variable(x, name) for x in owners for name in self._attributes]

    def has(self, value: Any) -> bool:
        """Whether `value` is one of the objects, which the function could tell from a copy."""
        return id(value) in self._objects

    def like(self, nodes: Sequence[Any]) -> dict[int, Any]:
        """The objects, by id, that have the class of one of `nodes`."""
        classes = set(map(type, nodes))
        return {key: x for key, x in self._objects.items() if type(x) in classes}

    def may_look_up(self, nodes: Sequence[Any]) -> bool:
        """Whether one of `nodes` is captured too, or could become the key of a cache."""
        is_key = any(
            isinstance(x, Hashable) and not containers.has_identity(type(x)) for x in nodes
        )
        return any(map(self.has, nodes)) or (self._has_cache and is_key)

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, FunctionType):
            variables = list(variables_of(value))
            self._variables += variables
            if not is_library(value):
                self._attributes |= _names_in(value.__code__)["STORE_ATTR"]
            defaults = value.__defaults__, value.__kwdefaults__
            return [*(variable.before for variable in variables), *defaults, vars(value)]
        if isinstance(value, type):
            return [] if is_library(value) else [*vars(value).values(), *value.__bases__]
        if isinstance(value, property | classmethod | staticmethod | BuiltinMethodType):
            return gc.get_referents(value)
        if found := containers.split(value):
            self._containers.append((value, *found))
            return itertools.chain([type(value)], found[0].keys or (), found[1])
        # A kernel, or another wrapper.
        return [inspect.getattr_static(value, "__wrapped__", None)] if callable(value) else []

    def settle_logs(self, real: Mapping[int, Any]) -> None:
        """Where arguments have been appended to a list, puts the `real` ones, which are by id."""
        for log, _, before in self._containers:
            if type(log) is list and len(log) > len(before):
                log[len(before) :] = [real.get(id(x), x) for x in log[len(before) :]]

    def require_untouched(self) -> None:
        if places := self.restore():
            raise TraceError(
                f"the kernel leaves a traced value in {places[0]}, which is not an argument",
                fix="Return the value, or store it in a list, dict or object that is passed in.",
            )

    def restore(self) -> list[str]:
        """Takes traced values back out of wherever they have been stored, and says where."""
        places = []
        for container, form, parts in reversed(self._containers):
            if not containers.is_unchanged(container, form, parts):
                old = set(map(id, parts))
                now, new = containers.split(container) or (form, [])
                if holds_traced(*(x for x in (*new, *(now.keys or ())) if id(x) not in old)):
                    containers.fill(container, form, *parts)
                    places.append(f"a {type(container).__name__}")
        for variable in self._variables:
            if variable.now() is not variable.before and holds_traced(variable.now()):
                variable.restore()
                places.append(f"'{variable.name}'")
        return places


def holds_traced(*roots: Any) -> bool:
    def parts(value: Any) -> Iterable[Any]:
        if isinstance(value, FunctionType):
            return [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if isinstance(value, np.ndarray):
            return value.flat if value.dtype == object else ()
        return () if isinstance(value, type | ModuleType) else gc.get_referents(value)

    return any(isinstance(value, Value) for value in _reach(roots, parts))


def _reach(roots: Iterable[Any], parts: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    found = {id(root): root for root in roots if type(root) not in _ATOMS}
    queue = list(found.values())
    for value in queue:
        yield value
        for part in itertools.islice(parts(value), _BUDGET):
            if type(part) not in _ATOMS and id(part) not in found and len(queue) < _BUDGET:
                found[id(part)] = part
                queue.append(part)


def is_library(value: Any) -> bool:
    if isinstance(value, FunctionType):
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0] in _LIBRARIES


def variables_of(function: FunctionType) -> Iterator[_Variable]:
    yield from map(_Variable, function.__closure__ or (), function.__code__.co_freevars)
    if not is_library(function):
        names = _names_in(function.__code__)
        for name in names["GLOBAL"]:
            yield (variable := _Variable(function.__globals__, name))
            if isinstance(module := variable.before, ModuleType) and not is_library(module):
                yield from (_Variable(module, x) for x in names["all"] & vars(module).keys())


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> dict[str, set[str]]:
    """The names in `code` and the functions inside it: all, and those that some opcodes use."""
    steps = list(dis.get_instructions(code))
    names = {
        use: {step.argval for step in steps if step.opname.endswith(use)}
        for use in ("GLOBAL", "STORE_ATTR")
    } | {"all": set(code.co_names)}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names = {use: found | _names_in(inner)[use] for use, found in names.items()}
    return names
