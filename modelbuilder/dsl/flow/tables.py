"""A dict or a set of numbers that the data fills: its storage. `python_tables` has its methods.

The entries are lists, in the order of insertion. A hash table with linear probing indexes them.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import dtypes, trace
from ..core import operands
from ..core.values import Scalar
from . import successors
from .items import INTS, Layout, flattened, layout_of
from .lists import TracedList
from .nested import NestedList, new_list

EMPTY = -1


def first_slot(key: Any, size: Any) -> Any:
    """Where probing starts. Equal numbers of any dtype start alike. `size` is a power of two."""
    mixed: Any = np.uint64(0)
    for part in flattened(key):
        is_traced = isinstance(part, Scalar)
        wide = Scalar(operands.to_reg(part, dtypes.F64)) if is_traced else np.float64(part)
        with np.errstate(over="ignore"):
            mixed ^= (wide + 0.0).view(np.uint64)
            mixed = (mixed ^ mixed >> 32) * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed ^ mixed >> 32) >> 1).astype(np.int64).item() & (size - 1)


@dataclass(frozen=True)
class TableLayout:
    keys: Layout
    values: Layout | None  # for a set
    class_: Any
    factory: Any = None  # of a defaultdict

    def with_rows(self, rows: Layout) -> "TableLayout":
        return replace(self, values=self.values and self.values.with_rows(rows))


def table_layout(table: Any, *entries: tuple[Any, Any]) -> TableLayout | None:
    """What can hold `table` and these (key, value) pairs, if anything can."""
    old, entries = _kind(table), (*_examples(table), *entries)
    for_keys = layout_of([key for key, _ in entries])
    if not for_keys or not for_keys.is_flat or any(x.dtype.kind == "c" for x in for_keys.columns):
        return None
    if old.class_ is set:
        return replace(old, keys=for_keys)
    for_values = layout_of([value for _, value in entries])
    return replace(old, keys=for_keys, values=for_values) if for_values else None


def common_layout(tables: Sequence[Any]) -> TableLayout | None:
    is_alike = len({*map(_kind, tables)}) == 1
    entries = (entry for table in tables[1:] for entry in _examples(table))
    return table_layout(tables[0], *entries) if is_alike else None


def _kind(table: Any) -> TableLayout:
    class_ = table.layout.class_ if isinstance(table, TracedTable) else type(table)
    return TableLayout(INTS, None, class_, getattr(table, "default_factory", None))


def _examples(table: Any) -> list[tuple[Any, Any]]:
    if isinstance(table, TracedTable):
        keys, values = table.layout.keys, table.layout.values
        return [(*keys.examples(), *(values.examples() if values else [None]))]
    table = successors.contents(table)
    return list(table.items()) if isinstance(table, dict) else [(key, None) for key in table]


class TracedTable:
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, layout: TableLayout) -> None:
        self.layout, self.home = layout, trace.current().region
        self.keys_ = TracedList(layout.keys)
        self.values_ = new_list(layout.values) if layout.values else None
        self.slots, self.alive, self.removed = (TracedList(INTS) for _ in range(3))
        if isinstance(self.values_, NestedList):
            self.values_.holder = self

    @property
    def default_factory(self) -> Any:
        return self.layout.factory

    def take_over(self, old: Any, region: trace.Region | None) -> None:
        """Takes the entries of a table that moves here, before `region`."""
        if isinstance(old, TracedTable):
            sources: list[Any] = old._lists()
            if old.values_ is not None:
                successors.retire(old.values_, self.values_, region)
        else:
            slots = [EMPTY] * (8 << len(old).bit_length())
            for number, key in enumerate(old):
                at = first_slot(key, len(slots))
                while slots[at] != EMPTY:
                    at = (at + 1) % len(slots)
                slots[at] = number
            values = [list(old.values())] if self.layout.values else []
            sources = [slots, [1] * len(old), [0], list(old), *values]
        for new, source in zip(self._lists(), sources, strict=True):
            new.take_over(source, region)

    def _lists(self) -> list[TracedList]:
        values = [] if self.values_ is None else [self.values_]
        return [self.slots, self.alive, self.removed, self.keys_, *values]

    def adopted(self, value: Any) -> Any:
        """`value`, which is about to be stored. A list becomes one of the table's rows."""
        return self.values_.row_for(value) if isinstance(self.values_, NestedList) else value

    def clear_all(self) -> None:
        for column in self._lists():
            column.clear()
        self.slots.fill([EMPTY] * 8)
        self.removed.fill([0])

    def arrays(self) -> list[Any]:
        """All of its state, as `assign` takes it."""
        return [array for column in self._lists() for array in column.arrays()]

    def assign(self, arrays: Sequence[Any]) -> "TracedTable":
        *firsts, last = self._lists()
        rest = iter(arrays)
        for column in firsts:
            column.assign([next(rest) for _ in column.layout.columns])
        last.assign(list(rest))
        return self

    def duplicate(self) -> "TracedTable":
        if type(self.values_) is NestedList:
            raise TraceError("a copy of a dict of lists would share them, which cannot be done")
        return TracedTable(self.layout).assign(self.arrays())

    def __copy__(self, memo: Any = None) -> "TracedTable":
        return self.duplicate()

    __deepcopy__ = __copy__

    def _refuse(self, *args: Any) -> Any:
        fix = "Use `in`, len, sorted or its methods. A set's order is not Python's, so it has none."
        raise TraceError("Python cannot use a dict or a set that the data fills", fix=fix)

    __iter__ = __len__ = __eq__ = __repr__ = _refuse


def to_python(layout: TableLayout, alive: Any, keys: list[Any], values: Any = None) -> Any:
    """The dict or the set that a kernel returns."""
    if layout.values is None:
        return {*itertools.compress(keys, alive)}
    entries = dict(itertools.compress(zip(keys, values, strict=True), alive))
    return (
        defaultdict(layout.factory, entries)
        if layout.class_ is defaultdict
        else layout.class_(entries)
    )


def is_table(value: Any) -> bool:
    return isinstance(value, TracedTable)
