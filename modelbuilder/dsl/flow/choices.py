"""What a name holds when the paths to it disagree about more than numbers."""

import enum
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class OneOf:
    """One of several strings, or members of an enum. It can be compared, and returned."""

    def __init__(self, options: Sequence[Any], index: Scalar) -> None:
        self.options, self.index = options, index

    def _test(self, holds: Any) -> Any:
        return sum(self.index == at for at, x in enumerate(self.options) if holds(x)) > 0

    def __eq__(self, other: object) -> Any:
        if isinstance(other, OneOf):
            return sum((self == x) * (other == x) for x in self.options) > 0
        return self._test(lambda option: option == other)

    def __ne__(self, other: object) -> Any:
        return (self == other) == 0

    def _known(self) -> Any:
        return self.options[operator.index(self.index)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._known(), name)

    def __bool__(self) -> bool:
        return bool(self._known())

    def __hash__(self) -> int:
        return hash(self._known())

    def __format__(self, spec: str) -> str:
        return format(self._known(), spec)

    def __str__(self) -> str:
        return str(self._known())


def options_of(value: Any) -> Sequence[Any] | None:
    if isinstance(value, OneOf):
        return value.options
    return [value] if isinstance(value, str | enum.Enum) and not isinstance(value, int) else None
