"""What a name holds when the paths to it disagree about more than numbers."""

import enum
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import TraceError
from ...ir import trace
from ..arrays import creation
from ..core import operands
from ..core.values import Scalar

UNBOUND: Any = type("Unbound", (), {})()


class Lost(NamedTuple):
    """In place of a value that could not be carried. Reading the name raises `error`."""

    error: Exception


@dataclass(eq=False)
class Maybe:
    """A value on some paths, and on the others `absent`, which is None or UNBOUND."""

    value: Any
    present: Any
    absent: Any

    def _refuse(self, *args: Any) -> Any:
        fix = "Take it out of its tuple, and test it with `is None`."
        raise TraceError("Python cannot use a value that is None on some paths only", fix=fix)

    __bool__ = __eq__ = __hash__ = __str__ = _refuse


class OneOf:
    """One of several strings, or members of an enum. It can be compared, and returned."""

    def __init__(self, options: Sequence[Any], index: Scalar) -> None:
        self.options, self.index = options, index

    def mapped(self, function: Callable[[Any], Any]) -> Any:
        """`function` of it, which must change nothing."""
        results = list(map(function, self.options))
        is_alike = len({*map(type, results)}) == 1 and isinstance(results[0], str | int | float)
        return gathered(results, self.index) if is_alike else function(self._known())

    def __eq__(self, other: object) -> Any:
        return self.index == position(other, self.options)

    def __ne__(self, other: object) -> Any:
        return (self == other) == 0

    def _known(self) -> Any:
        return self.options[operator.index(self.index)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.options[0], name):
            raise AttributeError(name)
        if type(self.options[0]) is str and hasattr(str, name):
            return lambda *args: self.mapped(operator.methodcaller(name, *args))
        return getattr(self._known(), name)

    def __bool__(self) -> bool:
        return bool(self._known())

    def __hash__(self) -> int:
        return hash(self._known())

    def __format__(self, spec: str) -> str:
        return format(self._known(), spec)

    def __str__(self) -> str:
        return str(self._known())


def position(value: Any, options: Sequence[Any]) -> Any:
    """The index of `value` among `options`, or else -1."""
    if not isinstance(value, OneOf):
        return options.index(value) if value in options else -1
    is_same = value.options == options
    return value.index if is_same else value.mapped(lambda option: position(option, options))


class _Gathered(dict[tuple[Any, ...], tuple[Any, list[Any]]]):
    """The arrays that have been made, with their items, whose ids are the keys."""


def gathered(items: Sequence[Any], index: Any) -> Any:
    """`items[index]`, of numbers or of strings that all have one type."""
    if isinstance(items[0], str):
        options = {option: number for number, option in enumerate(dict.fromkeys(items))}
        return OneOf(list(options), gathered([options[item] for item in items], index))
    # The array is made outside any loop that it does not depend on.
    state = trace.current()
    regions = [item._region for item in items if isinstance(item, Scalar)]
    for region in regions:
        trace.require_visible(region)
    home = max(regions, key=lambda region: region.serial, default=state.region)
    inside = state.region.inside(home)
    known, key = state.note(_Gathered), (home, *map(id, items))
    if key not in known:
        with trace.revisited(home, inside[0].op if inside else None):
            known[key] = creation.asarray(list(items)), list(items)
        trace.on_discard(lambda: known.pop(key), inside[0] if inside else None)
    array = known[key][0]
    return array[index].item() if operands.is_weak(items[0]) else array[index]


def options_of(value: Any) -> Sequence[Any] | None:
    if isinstance(value, OneOf):
        return value.options
    return [value] if isinstance(value, str | enum.Enum) and not isinstance(value, int) else None
