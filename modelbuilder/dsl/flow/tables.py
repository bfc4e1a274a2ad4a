"""A dict or a set of numbers that the data fills: its storage. `python_tables` has its methods.

The entries are lists, in the order of insertion. A hash table with linear probing indexes them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import dtypes, trace
from ..core import operands
from ..core.values import Scalar, from_index
from .generators import Clause
from .lists import Column, Layout, TracedList, layout_of
from .sequences import Range

EMPTY = -1
_INTS = Layout((Column(dtypes.I64, True, ()),), is_tuple=False)


def first_slot(key: Any, size: Any) -> Any:
    """Where probing starts. Equal numbers of any dtype start alike. `size` is a power of two."""
    mixed: Any = np.uint64(0)
    for part in key if isinstance(key, tuple) else [key]:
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

    def holding(self, old: Any) -> "TracedTable":
        return TracedTable(self, old)


def table_layout(table: Any, *entries: tuple[Any, Any]) -> TableLayout | None:
    """What can hold `table` and these (key, value) pairs, if anything can."""
    if isinstance(table, TracedTable):
        old = table.layout
        keys, values = old.keys.examples(), old.values.examples() if old.values else None
    else:
        keys, values = list(table), list(table.values()) if isinstance(table, dict) else None
    for_keys = layout_of([*keys, *(key for key, _ in entries)])
    if not for_keys or any(x.shape or x.dtype.kind == "c" for x in for_keys.columns):
        return None
    if values is None:
        return TableLayout(for_keys, None)
    for_values = layout_of([*values, *(value for _, value in entries)])
    return TableLayout(for_keys, for_values) if for_values else None


class TracedTable:
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, layout: TableLayout, old: Any) -> None:
        self.layout, self.home = layout, trace.current().region
        self.keys_, self.values_ = (
            TracedList(layout.keys),
            TracedList(layout.values) if layout.values else None,
        )
        self.slots, self.alive, self.removed = (TracedList(_INTS) for _ in range(3))
        if isinstance(old, TracedTable):
            for new, source in zip(self._lists(), old._lists(), strict=True):
                new.assign(source.columns())
            return
        slots = [EMPTY] * (8 << len(old).bit_length())
        for number, key in enumerate(old):
            at = first_slot(key, len(slots))
            while slots[at] != EMPTY:
                at = (at + 1) % len(slots)
            slots[at] = number
        values = [list(old.values())] if layout.values else []
        for new, items in zip(
            self._lists(), [slots, [1] * len(old), [0], list(old), *values], strict=True
        ):
            new.fill(items)

    def _lists(self) -> list[TracedList]:
        values = [] if self.values_ is None else [self.values_]
        return [self.slots, self.alive, self.removed, self.keys_, *values]

    def entries(self, part: Callable[[Any], Any]) -> Clause:
        """`part` of the number of each entry that has not been removed."""
        count = Range(from_index(self.alive.length))
        return Clause(count, part, lambda entry: self.alive[entry] > 0)

    def _refuse(self, *args: Any) -> Any:
        fix = "Use `in`, len, sorted or its methods. A set's order is not Python's, so it has none."
        raise TraceError("Python cannot use a dict or a set that the data fills", fix=fix)

    __iter__ = __len__ = __eq__ = __str__ = _refuse


def to_python(layout: TableLayout, alive: Any, keys: list[Any], values: Any = None) -> Any:
    """The dict or the set that a kernel returns."""
    if layout.values is None:
        return {key for key, is_alive in zip(keys, alive, strict=True) if is_alive}
    entries = zip(keys, values, alive, strict=True)
    return {key: value for key, value, is_alive in entries if is_alive}


def is_table(value: Any) -> bool:
    return isinstance(value, TracedTable)
