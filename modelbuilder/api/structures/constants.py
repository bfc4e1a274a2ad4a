"""Arguments that are part of the program, and when two of them may share code."""

import hashlib
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np


class Static:
    """A constant. It equals only what behaves the same: 2 is not 2.0, and 0.0 is not -0.0."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.can_change = not is_hashable(value) or hasattr(type(value), "__dlpack__")
        self._key = _snapshot(value) if self.can_change else _key(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return repr(self.value)

    def matches(self, other: Any) -> bool:
        return self == Static(other)

    @property
    def test(self) -> Callable[[Any], Any]:
        """`matches` for a value of the same type, with no Python in it where that can be."""
        value = self.value
        is_exact = type(value) in (str, bytes, int) or (type(value) is float and abs(value) > 0)
        return value.__eq__ if is_exact else self.matches


class AnyLike(Static):
    """An argument whose type alone is part of the program, as a random generator's is."""

    def __init__(self, class_: Any) -> None:
        self.class_, self._key = class_, (AnyLike, class_)

    def __repr__(self) -> str:
        return f"any {self.class_.__name__}"

    def matches(self, other: Any) -> bool:
        return type(other) is self.class_


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _key(value: Any) -> Hashable:
    class_: Any = type(value)
    if isinstance(value, tuple | frozenset):
        return class_, *map(_key, value)
    if isinstance(value, float | complex | np.inexact):  # NaN is not equal to itself
        return class_, np.asarray(value).tobytes()
    if class_ in (str, bytes, int, bool) or class_.__eq__ is object.__eq__:
        return class_, value
    return class_, value, repr(value)


def _snapshot(value: Any) -> Hashable:
    """Stands for the present contents of something that can change, such as an array."""
    class_: Any = type(value)
    try:
        return class_, hashlib.sha256(pickle.dumps(value)).digest()
    except (pickle.PicklingError, TypeError, AttributeError):
        return id(value), repr(value)
