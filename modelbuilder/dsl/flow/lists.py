"""A list in the program's memory.

Its items must be alike: numbers, arrays of one shape, or tuples of those. Each number or array in
an item has a column.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...errors import BoundsError, TraceError, UnsupportedError
from ...ir import routines, symbolic, trace
from ...ir.dtypes import DType
from ...ir.symbolic import Index
from ..core import operands, ownership
from ..core.growable import Growable
from ..core.values import Array, as_index, from_index
from . import numbers


class Column(NamedTuple):
    dtype: DType
    weak: bool
    shape: tuple[int | None, ...]  # of one item


@dataclass(frozen=True)
class Layout:
    columns: tuple[Column, ...]
    is_tuple: bool

    def holding(self, old: Any) -> "TracedList":
        new = TracedList(self)
        return new.assign(old.columns()) if isinstance(old, TracedList) else new.fill(old)

    def examples(self) -> list[Any]:
        """One item that has this layout."""
        parts = [
            np.broadcast_to(np.zeros((), dtype), [size or 0 for size in shape]) if shape
            else np.zeros((), dtype).item() if weak else dtype.type(0)
            for dtype, weak, shape in self.columns
        ]  # fmt: skip
        return [tuple(parts) if self.is_tuple else parts[0]]


def layout_of(items: Sequence[Any]) -> Layout | None:
    """What can hold all of `items`, if anything can."""
    is_tuple = all(type(item) is tuple for item in items)
    rows = items if is_tuple else [(item,) for item in items]
    if not items or len({*map(len, rows)}) > 1:
        return None
    columns = [_column(values) for values in zip(*rows, strict=True)]
    return Layout(tuple(filter(None, columns)), is_tuple) if columns and all(columns) else None


def _column(values: Sequence[Any]) -> Column | None:
    if all(map(numbers.is_number, values)):
        return Column(*numbers.common_type(values), ())
    if not all(isinstance(x, Array | np.ndarray) and x.ndim == values[0].ndim > 0 for x in values):
        return None
    axes = zip(*(getattr(x, "_shape", None) or x.shape for x in values), strict=True)
    shape = (x[0] if len({*x}) == 1 and isinstance(x[0], int) and x[0] else None for x in axes)
    return Column(operands.result_type(*values), False, tuple(shape))


class TracedList:
    """A list whose length only the program knows."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, layout: Layout) -> None:
        self.layout, self.home = layout, trace.current().region
        self._columns = [
            Growable(dtype, 1 + len(shape), {a: n for a, n in enumerate(shape, 1) if n is not None})
            for dtype, _, shape in layout.columns
        ]
        self._looped_in: trace.Region | None = None

    def columns(self) -> list[Array]:
        return [column.array() for column in self._columns]

    def assign(self, columns: Sequence[Any]) -> "TracedList":
        self._note_resize()
        for column, source in zip(self._columns, columns, strict=True):
            column.assign(source)
        return self

    def fill(self, items: Sequence[Any]) -> "TracedList":
        if items and not any(column.shape for column in self.layout.columns):
            parts = zip(*map(self._parts, items), strict=True)
            types = (column.dtype for column in self.layout.columns)
            return self.assign(list(map(numbers.listed, parts, types)))
        self.clear()
        for item in items:
            self.append(item)
        return self

    def _parts(self, item: Any) -> Sequence[Any]:
        return item if self.layout.is_tuple else [item]

    def _note_resize(self) -> None:
        if self._looped_in and self._looped_in.open:
            fix = "Loop with while and an index."
            raise UnsupportedError("a list changes length inside a loop over it", fix=fix)

    @property
    def length(self) -> Index:
        return self._columns[0].array()._shape[0]

    def visit(self, position: Index) -> Any:
        """The item at `position`, for a loop over the list."""
        region = trace.current().region
        self._looped_in = region if region.kind == "loop" else None
        return self[from_index(position)]

    def __getitem__(self, key: Any) -> Any:
        parts = [column[key] for column in self.columns()]
        if isinstance(key, slice):
            return TracedList(self.layout).assign(parts)
        for number, column in enumerate(self.layout.columns):
            if column.shape:  # a view would not survive the next append
                parts[number] = parts[number].copy()
                parts[number]._cell.read_only = "an array in a list that a loop has made"
            elif column.weak:
                parts[number] = parts[number].item()
        return tuple(parts) if self.layout.is_tuple else parts[0]

    def __setitem__(self, key: Any, item: Any) -> None:
        position = from_index(as_index(key))
        for column, part in zip(self.columns(), self._taken(item), strict=True):
            column[position] = part

    def _taken(self, item: Any) -> Sequence[Any]:
        for part in self._parts(item):
            if isinstance(part, Array):  # the list holds a copy, which a later write would miss
                ownership.freeze(part, "an array that has been put in a list inside a loop")
        return self._parts(item)

    def append(self, item: Any) -> None:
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
        routines.require([self.length - 1], BoundsError, "pop from empty list")
        item, length = self[index], self.length
        for column in self._columns:
            if not (isinstance(index, int) and index == -1):
                rest = column.array()[index:]
                rest[:-1] = rest[1:]
            column.resize(from_index(symbolic.relu(length - 1)))
        return item

    __delitem__ = pop

    def clear(self) -> None:
        self._note_resize()
        for column in self._columns:
            column.resize(0)

    def copy(self) -> Any:
        return self[:]

    def reverse(self) -> None:
        self.assign([column[::-1] for column in self.columns()])

    def sort(self, *, reverse: bool = False) -> None:
        order = np.lexsort(tuple(x[::-1] if reverse else x for x in self.columns()[::-1]))
        self.assign([x[::-1][order][::-1] if reverse else x[order] for x in self.columns()])

    def as_array(self) -> Any:
        columns = self.columns()
        return np.stack(columns, axis=1) if self.layout.is_tuple else columns[0].copy()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*map(as_array, args), **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map(as_array, args), **kwargs)

    def _refuse(self, *args: Any) -> Any:
        fix = "Index it, loop over it, or make an array of it."
        raise TraceError("Python cannot use a list whose length the data decides", fix=fix)

    __iter__ = __len__ = __array__ = __eq__ = __add__ = __radd__ = __mul__ = __str__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if hasattr(list, name) and not name.startswith("_"):
            raise UnsupportedError(f"list.{name} is not supported on a list that a loop changes")
        raise AttributeError(name)


def as_array(value: Any) -> Any:
    return value.as_array() if isinstance(value, TracedList) else value


def to_python(layout: Layout, *columns: Any) -> list[Any]:
    """The list that a kernel returns."""
    pairs = zip(layout.columns, columns, strict=True)
    parts = [array.tolist() if column.weak else list(array) for column, array in pairs]
    return list(zip(*parts, strict=True)) if layout.is_tuple else parts[0]
