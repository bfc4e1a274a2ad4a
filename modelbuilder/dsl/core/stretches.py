"""Stretches of a `Growable` that grow on their own: the rows of a list of lists, and a deque."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import scf, symbolic, trace
from ...ir.dtypes import I64, NDArray
from ...ir.symbolic import Index
from . import operands
from .growable import Growable
from .values import Array, Scalar, as_index, from_index

_START, _LENGTH, _ROOM = range(3)


class Pool:
    """The items of many stretches. One that outgrows its room moves to the end."""

    def __init__(self, items: Growable) -> None:
        self.items, self.places = items, Growable(I64, 2, {1: 3})

    def arrays(self) -> list[Array]:
        return [self.places.array(), self.items.array()]

    def assign(self, places: Any, items: Any = None) -> None:
        self.places.assign(places)
        if items is not None:
            self.items.assign(items)

    def add(self) -> Any:
        """The number of a new, empty stretch."""
        number = self.places.array().shape[0]
        self.places.append(operands.as_array([0, 0, 0]))
        return number


class Stretch:
    """One of a pool's, with the methods of a `Growable`."""

    def __init__(self, pool: Pool, number: Any) -> None:
        self._pool, self._number = pool, as_index(number)

    def _place(self) -> Array:
        places = self._pool.places.array()
        return places._viewed(places._view.indexed(0, self._number))

    def _fact(self, which: int) -> Index:
        return symbolic.from_reg(self._place()[which]._reg, low=0)

    def _part(self, start: Index, length: Index) -> Array:
        items = self._pool.items.array()
        return items._viewed(items._view.sliced(0, start, length, 1))

    def array(self) -> Array:
        return self._part(self._fact(_START), self._fact(_LENGTH))

    def resize(self, length: Any) -> None:
        size = as_index(length)
        _when(from_index(size) > from_index(self._fact(_ROOM)), lambda: self._move(0, size))
        self._place()[_LENGTH] = from_index(size)

    def _move(self, gap: Index, size: Index) -> None:
        """Leaves `gap` free items before the stretch, and room for at least `size`."""
        length = self._fact(_LENGTH)
        start, room = self._free() + gap, symbolic.maximum(size, 2 * length)
        old = self.array().copy()
        self._pool.items.resize(from_index(start + room))
        self._part(start, length)[...] = old
        self._place()[_START], self._place()[_ROOM] = from_index(start), from_index(room)

    def _free(self) -> Index:
        return self._pool.items.array()._shape[0]

    def assign(self, array: Any) -> None:
        source = operands.as_array(array).copy()
        self.resize(source.shape[0])
        self._part(self._fact(_START), source._shape[0])[...] = source

    def append(self, item: Any) -> None:
        length = self._fact(_LENGTH)
        self.resize(from_index(length + 1))
        self._part(self._fact(_START) + length, 1)[0] = item


class Queue(Stretch):
    """The only stretch of its pool. It can change at both ends."""

    def __init__(self, items: Growable) -> None:
        pool = Pool(items)
        pool.add()
        super().__init__(pool, 0)

    def _free(self) -> Index:
        return 0

    def _shift(self, step: int) -> None:
        for which, sign in ((_START, 1), (_LENGTH, -1), (_ROOM, -1)):
            self._place()[which] = from_index(self._fact(which) + sign * step)

    def drop_first(self) -> None:
        self._shift(1)

    def prepend(self, item: Any) -> None:
        length = self._fact(_LENGTH)
        _when(from_index(self._fact(_START)) == 0, lambda: self._move(length + 1, length))
        self._shift(-1)
        self._part(self._fact(_START), 1)[0] = item


def _when(condition: Scalar | bool, block: Callable[[], None]) -> None:
    if isinstance(condition, Scalar):
        with scf.when(condition._reg, around=functools.partial(trace.nested, "mb.if_")):
            block()
    elif condition:
        block()


def packed(lengths: Sequence[int]) -> NDArray:
    """The places of stretches that lie end to end."""
    sizes = np.array(lengths, I64)
    return np.stack([sizes.cumsum() - sizes, sizes, sizes], axis=1)


def unpacked(places: Any, items: Any) -> list[Any]:
    return [items[start : start + length] for start, length, _ in places.tolist()]
