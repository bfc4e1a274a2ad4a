"""A list or a deque in the program's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import BoundsError, TraceError, UnsupportedError
from ...ir import routines, symbolic, trace
from ...ir.dtypes import I64
from ...ir.symbolic import Index
from ..core import dispatch, operands, ownership
from ..core.growable import Growable
from ..core.stretches import Queue
from ..core.values import Array, as_index, from_index
from . import attempts, numbers, successors
from .items import Layout, flattened, layout_for

RESIZED = "a list changes length inside a loop over it"
IN_A_LIST = "an array that has been put in a list inside a loop"


class TracedList(operands.Listed):
    """A list whose length only the program knows."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, layout: Layout) -> None:
        self.layout, self.home = layout, trace.current().region
        self._columns = self._storage()
        self._looped_in: list[trace.Region] = []
        self.renewed_in: trace.Region | None = None  # a loop that fills it for each iteration
        self.is_touched = False  # since it was given its items, whether or not a hook saw that

    def _storage(self) -> list[Any]:
        return [
            Growable(dtype, 1 + len(shape), {a: n for a, n in enumerate(shape, 1) if n is not None})
            for dtype, _, shape in self.layout.columns
        ]

    def columns(self) -> list[Array]:
        trace.require_visible(self.home)
        return [column.array() for column in self._columns]

    def arrays(self) -> list[Array]:
        """All of its state, as `assign` takes it."""
        return self.columns()

    def assign(self, arrays: Sequence[Any]) -> "TracedList":
        self._note_resize()
        for column, source in zip(self._columns, arrays, strict=True):
            column.assign(source)
        return self

    def fill(self, items: Sequence[Any]) -> "TracedList":
        if items and self.layout.is_flat:
            parts = zip(*map(flattened, items), strict=True)
            types = (column.dtype for column in self.layout.columns)
            return self.assign(list(map(numbers.listed, parts, types)))
        self.clear()
        for item in items:
            self.append(item)
        return self

    def copy_from(self, other: Any) -> None:
        if not isinstance(other, TracedList):
            self.fill(other)
        elif other.layout.is_known:
            self.assign(other.arrays())

    def take_over(self, old: Any, region: trace.Region | None) -> None:
        """Takes the items of a list that moves here, before `region`."""
        self.copy_from(old)
        self.is_touched = False

    def _note_write(self, *added: Any) -> None:
        """Code that has no hooks, such as `operator.setitem`, has not made room for `added`."""
        if added and layout_for(self, *added) != self.layout:
            raise successors.refusal("a library's function")
        self.is_touched = True

    def _note_resize(self) -> None:
        self._note_write()
        if any(region.open for region in self._looped_in):
            fix = "Loop with while and an index."
            raise UnsupportedError(RESIZED, fix=fix)

    @property
    def length(self) -> Index:
        return self.columns()[0]._shape[0]

    def visit(self, position: Index) -> Any:
        """The item at `position`, for a loop over the list."""
        if (region := trace.current().region).kind == "loop":
            self._looped_in.append(region)
        return self[from_index(position)]

    def __getitem__(self, key: Any) -> Any:
        parts = [column[key] for column in self.columns()]
        if isinstance(key, slice):
            if self.layout.class_ is not list:
                raise TypeError("sequence index must be integer, not 'slice'")
            return TracedList(self.layout).assign(parts)
        for number, column in enumerate(self.layout.columns):
            if column.shape:
                parts[number] = read_only_copy(parts[number])
            elif column.weak:
                parts[number] = parts[number].item()
        return self.layout.item(parts)

    def __setitem__(self, key: Any, item: Any) -> None:
        self._note_write(item)
        position, parts = from_index(as_index(key)), self._taken(item)
        for column, part in zip(self.columns(), parts, strict=True):
            column[position] = part

    def _taken(self, item: Any) -> Sequence[Any]:
        for part in flattened(item):
            if isinstance(part, Array):  # the list holds a copy, which a later write would miss
                ownership.freeze(part, IN_A_LIST)
        return flattened(item)

    def append(self, item: Any) -> None:
        self._note_write(item)
        self._note_resize()
        for column, part in zip(self._columns, self._taken(item), strict=True):
            column.append(part)

    def insert(self, index: Any, item: Any) -> None:
        at = from_index(self.columns()[0][:index]._shape[0])
        self.append(item)
        for column in self.columns():
            column[at + 1 :] = column[at:-1]
        self[at] = item

    def pop(self, index: Any = -1) -> Any:
        self._note_resize()
        routines.require(
            [self.length - 1], BoundsError, f"pop from empty {self.layout.class_.__name__}"
        )
        item, length = self[index], self.length
        for column in self._columns:
            if not (isinstance(index, int) and index == -1):
                rest = column.array()[index:]
                rest[:-1] = rest[1:]
            column.resize(from_index(symbolic.relu(length - 1)))
        return item

    def __delitem__(self, key: Any) -> None:
        if not isinstance(key, slice):
            self.pop(key)
        elif key.stop is None and key.step is None and self.layout.class_ is list:
            self._note_resize()
            length = self.length - self.columns()[0][key]._shape[0]
            for column in self._columns:
                column.resize(from_index(symbolic.relu(length)))
        else:
            is_kept = dispatch.call(np.ones, from_index(self.length), bool)
            is_kept[key] = False
            self._permute(is_kept)

    def span(self, key: slice) -> tuple[Any, Any]:
        """Where a slice with no step starts, and its length."""
        column = self.columns()[0]
        return column[: 0 if key.start is None else key.start].shape[0], column[key].shape[0]

    def clear(self) -> None:
        self._note_resize()
        for column in self._columns:
            column.resize(0)

    def copy(self) -> Any:
        return self[:]

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy()

    __deepcopy__ = __copy__  # its arrays are read-only, and a list of lists has no copy

    def _permute(self, order: Any) -> None:
        TracedList.assign(self, [column[order] for column in self.columns()])

    def reverse(self) -> None:
        self._permute(slice(None, None, -1))

    def sort_by(self, keys: "TracedList", reverse: bool) -> None:
        order = np.lexsort(tuple(x[::-1] if reverse else x for x in keys.columns()[::-1]))
        self._permute(from_index(self.length) - 1 - order[::-1] if reverse else order)

    def as_array(self, dtype: Any = None) -> Any:
        array = self._stacked()
        has_ints = any(x.weak and x.dtype == I64 for x in (self.layout.rows or self.layout).columns)
        if has_ints and dtype is not None and np.dtype(dtype).kind in "iu" and array.dtype != dtype:
            for end in (array.min(initial=0), array.max(initial=0)):
                operands.to_reg(end.item(), np.dtype(dtype))  # which checks that it fits
        return array if dtype is None else array.astype(dtype, copy=False)

    def _stacked(self) -> Any:
        return self.layout.stacked(self.columns()).copy()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*map(as_array, args), **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map(as_array, args), **kwargs)

    def _refuse(self, *args: Any) -> Any:
        attempts.current().needs_lengths = True  # in case a library catches this
        fix = "Index it, loop over it, or make an array of it."
        raise TraceError("Python cannot use a list whose length the data decides", fix=fix)

    __iter__ = __len__ = __array__ = __eq__ = __add__ = __radd__ = __mul__ = __repr__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(class_ := self.layout.class_, name):
            kind = class_.__name__
            raise UnsupportedError(
                f"{kind}.{name} is not supported on a {kind} that a loop changes"
            )
        raise AttributeError(name)


class TracedDeque(TracedList):
    """Its `maxlen` is kept by those that call it."""

    def _storage(self) -> list[Any]:
        return list(map(Queue, super()._storage()))

    @property
    def maxlen(self) -> int | None:
        return self.layout.maxlen

    def appendleft(self, item: Any) -> None:
        self._note_write(item)
        self._note_resize()
        for column, part in zip(self._columns, flattened(item), strict=True):
            column.prepend(part)

    def popleft(self) -> Any:
        self._note_resize()
        routines.require([self.length - 1], BoundsError, "pop from an empty deque")
        item = self[0]
        for column in self._columns:
            column.drop_first()
        return item

    def copy(self) -> Any:
        return TracedDeque(self.layout).assign(self.arrays())


def read_only_copy(item: Array) -> Array:
    """A view would not survive the next append."""
    made: Array = item.copy()
    made._cell.read_only = "an array in a list that a loop has made"
    return made


def is_traced(value: Any) -> bool:
    return isinstance(value, TracedList)


def as_array(value: Any) -> Any:
    """`value`, with an array for each list in it that is in the program's memory."""
    if type(value) in (list, tuple) and trace.is_tracing():
        value = successors.latest(value)
    if type(value) in (list, tuple) and any(isinstance(x, list | TracedList) for x in value):
        return type(value)(map(as_array, value))
    return value.as_array() if isinstance(value, TracedList) else value
