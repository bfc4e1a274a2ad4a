"""A list of lists in the program's memory. It holds the numbers of rows, so they can be shared."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import ShapeError, TraceError, UnsupportedError
from ...ir import routines, trace
from ...ir.dtypes import BOOL
from ...ir.symbolic import Index
from ..core import dispatch, operands, ownership, stretches
from ..core.growable import Growable
from ..core.layouts import SharingError
from ..core.stretches import Pool, Stretch
from ..core.values import Array, from_index
from . import numbers, successors
from .items import Layout, flattened
from .lists import RESIZED, TracedDeque, TracedList, read_only_copy


def new_list(layout: Layout) -> TracedList:
    if layout.rows:
        return (NestedList if layout.rows.class_ is list else RaggedList)(layout)
    return (TracedDeque if layout.class_ is deque else TracedList)(layout)


class Row(TracedList):
    def __init__(self, owner: "NestedList", number: Any) -> None:
        self.owner, self.number = owner, number
        super().__init__(owner.row_layout)

    @classmethod
    def _make(cls, parts: Sequence[Any]) -> "Row":
        return cls(*parts)

    def _storage(self) -> list[Any]:
        return [Stretch(pool, self.number) for pool in self.owner.pools]

    def visit(self, position: Index) -> Any:
        if (region := trace.current().region).kind == "loop":
            self.owner.visited.append((region, self.number))
        return self[from_index(position)]

    def _note_write(self, *added: Any) -> None:
        super()._note_write(*added)
        self.owner.has_touched_rows = True

    def _note_resize(self) -> None:
        self._note_write()
        for number in (number for region, number in self.owner.visited if region.open):
            routines.check(operands.to_reg(self.number != number, BOOL), UnsupportedError, RESIZED)


class NestedList(TracedList):
    def __init__(self, layout: Layout) -> None:
        assert layout.rows
        super().__init__(layout)
        self.row_layout = layout.rows
        self.pools = [Pool(Growable(column.dtype, 1)) for column in layout.rows.columns]
        self.visited: list[tuple[trace.Region, Any]] = []  # loops over rows, with their numbers
        self.holder: Any = self  # or the dict whose values these are
        self.has_touched_rows = False

    def arrays(self) -> list[Array]:
        return [*self.columns(), *(array for pool in self.pools for array in pool.arrays())]

    def assign(self, arrays: Sequence[Any]) -> TracedList:
        """The rows that it has may be all empty, and laid out in another way."""
        order, *rest = arrays
        for number, pool in enumerate(self.pools):
            pool.assign(*rest[2 * number : 2 * number + 2] or rest[:1])
        return super().assign([order])

    def fill(self, items: Sequence[Any]) -> TracedList:
        """Copies the rows."""
        rows = list(map(successors.latest, items))
        if len({*map(id, rows)}) < len(rows) or any(isinstance(row, Row) for row in rows):
            raise _shared()
        plain = [row if type(row) is list else [] for row in rows]
        places = stretches.packed([*map(len, plain)])
        parts = [flattened(item) for row in plain for item in row]
        for at, (pool, column) in enumerate(zip(self.pools, self.row_layout.columns, strict=True)):
            pool.assign(places, numbers.listed([x[at] for x in parts], column.dtype))
        for number, row in enumerate(rows):
            if isinstance(row, TracedList):
                Row(self, number).copy_from(row)
        return super().assign([np.arange(len(rows))])

    def take_over(self, old: Any, region: trace.Region | None) -> None:
        super().take_over(old, region)
        self.has_touched_rows = False
        for number, row in enumerate(old if type(old) is list else ()):
            self._adopt(successors.latest(row), number, region)

    def _adopt(self, row: Any, number: Any, region: trace.Region | None = None) -> None:
        home = row.home if isinstance(row, TracedList) else ownership.home_of(row)
        here, loop = trace.current().region, getattr(row, "renewed_in", None)
        between = here.inside(loop if loop and loop.open else home) if home else []
        if home is None or any(x.kind != "mb.if_" for x in between):
            raise _shared()
        successors.retire(row, Row(self, number), region)
        if home is not here:  # on other paths it is still a list of its own
            here.on_close.append(functools.partial(successors.expire, row, _shared()))

    def row_for(self, item: Any) -> Row:
        row = successors.latest(item)
        if isinstance(row, Row):
            if successors.latest(row.owner) is not self:
                raise _shared()
            return row
        number, *_ = [pool.add() for pool in self.pools]
        Row(self, number).copy_from(row)
        self._adopt(row, number)
        return Row(self, number)

    def _taken(self, item: Any) -> Sequence[Any]:
        return [self.row_for(item).number]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            raise _shared()
        return Row(self, self.columns()[0][key].item())

    def _stacked(self) -> Any:
        (order,) = self.columns()
        routines.require([self.length - 1], ShapeError, "an empty list has no rows to give a shape")
        width, parts = from_index(Row(self, order[0].item()).length), []
        for pool in self.pools:
            places, items = pool.arrays()
            starts, lengths = places[order, 0], places[order, 1]
            is_even = operands.to_reg((lengths == width).all(), BOOL)
            routines.check(is_even, ShapeError, "the rows of this list have different lengths")
            parts.append(items[starts[:, None] + dispatch.call(np.arange, width)])
        return self.row_layout.stacked(parts)


class RaggedList(NestedList):
    """Its rows are vectors. As any list of arrays, it holds copies, which are read-only."""

    fill, take_over = TracedList.fill, TracedList.take_over

    def copy_from(self, other: Any) -> None:
        if not isinstance(other, TracedList) or isinstance(other, RaggedList):
            return super().copy_from(other)
        (rows,) = other.columns()
        starts = dispatch.call(np.arange, rows.shape[0]) * rows.shape[1]
        widths = np.full_like(starts, rows.shape[1])
        places = np.stack([starts, widths, widths], axis=1)
        self.assign([dispatch.call(np.arange, rows.shape[0]), places, rows.ravel()])

    def row_for(self, item: Any) -> Any:
        return item

    def _taken(self, item: Any) -> Sequence[Any]:
        number = self.pools[0].add()
        Row(self, number).assign(TracedList._taken(self, item))
        return [number]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            order, *rest = self.arrays()
            return RaggedList(self.layout).assign([order[key], *rest])
        return read_only_copy(*super().__getitem__(key).columns())

    def end_to_end(self) -> Any:
        order, places, items = self.arrays()
        starts, lengths = places[order, 0], places[order, 1]
        shifts = np.repeat(starts + lengths - np.cumsum(lengths), lengths)
        return items[shifts + dispatch.call(np.arange, shifts.shape[0])]


def _shared() -> TraceError:
    return SharingError(
        "a list of lists that a loop uses shares a row with another list, or with itself",
        fix="Give it copies, as in `row[:]`.",
    )


def to_python(layout: Layout, *arrays: Any) -> Any:
    """The list that a kernel returns, from what `arrays` gave."""
    if layout.rows:
        pools = [stretches.unpacked(*pair) for pair in zip(arrays[1::2], arrays[2::2], strict=True)]
        rows = [to_python(layout.rows, *columns) for columns in zip(*pools, strict=True)]
        return [rows[number] for number in arrays[0]]
    if layout.class_ is np.ndarray:
        return arrays[0].copy()
    pairs = zip(layout.columns, arrays, strict=True)
    parts = [array.tolist() if column.weak else list(array) for column, array in pairs]
    items = list(map(layout.item, zip(*parts, strict=True))) if layout.tuples else parts[0]
    return deque(items, layout.maxlen) if layout.class_ is deque else items
