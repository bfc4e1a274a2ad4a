"""How a list in the program's memory lays out its items.

They must be alike: numbers, arrays of one shape, tuples of those, or lists of numbers or of their
tuples. Each number or array in an item has a column. Vectors whose lengths may differ are kept as
lists of numbers are.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...errors import UnsupportedError
from ...ir.dtypes import BOOL, I64, DType
from ..core import operands
from ..core.values import Array
from . import numbers, successors


class Column(NamedTuple):
    dtype: DType
    weak: bool
    shape: tuple[int | None, ...]  # of one item


Tuples = tuple[Any, ...] | None  # a tuple's class, then the same for each of its items


def _tuples(item: Any) -> Tuples:
    return (type(item), *map(_tuples, item)) if isinstance(item, tuple) else None


def flattened(item: Any) -> list[Any]:
    return [x for part in item for x in flattened(part)] if isinstance(item, tuple) else [item]


def _nested(tuples: Tuples, parts: Iterator[Any]) -> Any:
    if tuples is None:
        return next(parts)
    return tuple.__new__(tuples[0], [_nested(inner, parts) for inner in tuples[1:]])


@dataclass(frozen=True)
class Layout:
    columns: tuple[Column, ...]
    tuples: Tuples = None
    rows: "Layout | None" = None  # if the items are lists; then the one column numbers them
    class_: type = list
    maxlen: int | None = None  # of a deque
    is_known: bool = True  # not for rows that are all empty so far

    def examples(self) -> list[Any]:
        """One item that has this layout."""
        if self.rows and self.rows.class_ is np.ndarray:
            return [np.zeros(0, self.rows.columns[0].dtype)]
        if self.rows:
            return [self.rows.examples()]
        parts = [
            np.broadcast_to(np.zeros((), dtype), [size or 0 for size in shape]) if shape
            else np.zeros((), dtype).item() if weak else dtype.type(0)
            for dtype, weak, shape in self.columns
        ]  # fmt: skip
        return [self.item(parts)] if self.is_known else []

    def item(self, parts: Sequence[Any]) -> Any:
        return _nested(self.tuples, iter(parts))

    def stacked(self, columns: Sequence[Any]) -> Any:
        """What `np.array` makes of the items. It may be one of the `columns`."""
        if self.tuples and any(self.tuples[1:]):
            raise UnsupportedError("a list that a loop fills with nested tuples cannot be an array")
        return (
            np.stack(columns, axis=columns[0].ndim - len(self.columns[0].shape))
            if self.tuples
            else columns[0]
        )

    def with_rows(self, rows: "Layout") -> "Layout":
        return replace(self, rows=rows)

    @property
    def is_flat(self) -> bool:
        return not self.rows and not any(column.shape for column in self.columns)


INTS = Layout((Column(I64, True, ()),))
_UNKNOWN = Layout((Column(BOOL, True, ()),), is_known=False)


def layout_for(container: Any, *more: Any) -> Layout | None:
    """What can hold the items of a list or a deque, and `more`, if anything can."""
    layout, old = layout_of([*examples(container), *more]), getattr(container, "layout", None)
    if not layout or (old.class_ if old else type(container)) is not deque:
        return layout
    return replace(layout, class_=deque, maxlen=container.maxlen) if layout.is_flat else None


def examples(container: Any) -> Sequence[Any]:
    has_moved = hasattr(container, "layout")
    return container.layout.examples() if has_moved else successors.contents(container)


def layout_of(items: Sequence[Any]) -> Layout | None:
    if not items:
        return None
    if all(map(is_list, items)):
        inner = [item for row in items for item in examples(successors.latest(row))]
        rows = layout_of(inner) if inner else _UNKNOWN
        return INTS.with_rows(rows) if rows and rows.is_flat else None
    tuples, *others = {*map(_tuples, items)}
    if others or any(class_.__dictoffset__ for class_ in flattened(tuples) if class_):
        return None
    columns = [_column(values) for values in zip(*map(flattened, items), strict=True)]
    if not tuples and (column := columns[0]) and column.shape == (None,):
        return INTS.with_rows(Layout((column._replace(shape=()),), class_=np.ndarray))
    return Layout(tuple(filter(None, columns)), tuples) if columns and all(columns) else None


def is_list(value: Any) -> bool:
    layout = getattr(value, "layout", None)
    return type(value) is list or (isinstance(layout, Layout) and layout.class_ is list)


def _column(values: Sequence[Any]) -> Column | None:
    if all(map(numbers.is_number, values)):
        return Column(*numbers.common_type(values), ())
    if not all(isinstance(x, Array | np.ndarray) and x.ndim == values[0].ndim > 0 for x in values):
        return None
    axes = zip(*(getattr(x, "_shape", None) or x.shape for x in values), strict=True)
    shape = (x[0] if len({*x}) == 1 and isinstance(x[0], int) and x[0] else None for x in axes)
    return Column(operands.result_type(*values), False, tuple(shape))
