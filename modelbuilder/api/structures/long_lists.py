"""A long list of like numbers goes into a kernel as arrays, and not as a parameter for each.

So does one of their tuples, or of their lists. The trace sees a list in the program's memory.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...dsl.core import dispatch, stretches
from ...dsl.flow import nested, successors
from ...dsl.flow.items import INTS, Column, Layout
from ...dsl.flow.lists import TracedList
from ...errors import TraceError
from ...ir import dtypes
from ...ir.dtypes import NDArray
from ...ir.signature import LARGEST_WEAK_INT
from .containers import Form

LONG = 500  # numbers. Fewer compile in under a second, and are quicker to pass one by one.
_MOST_PARTS = 32  # of one item, at any depth
_COLUMNS: dict[type, Column] = {x.type: Column(x, False, ()) for x in dtypes.ALL}
_COLUMNS |= {x: Column(np.dtype(x), True, ()) for x in (bool, int, float, complex)}

Packed = tuple[Layout, list[NDArray]]


def is_packed(form: Form) -> bool:
    return isinstance(form.type, Layout)


def split(value: Any) -> tuple[Form, list[NDArray]] | None:
    """If `value` is such a list: its form, with a layout in place of a type, and its arrays."""
    if type(value) is not list or not (class_ := _class_of(value)) or size([value]) <= LONG:
        return None
    if not (found := _of_rows(value) if class_ is list else _of_items(value, class_)):
        return None
    layout, arrays = found
    return Form(layout, (), tuple(f"part{at}" for at in range(len(arrays)))), arrays


def size(lists: Sequence[list[Any]]) -> int:
    """About how many values these hold. The items of each have one class."""
    deep = (x for x in lists if isinstance(x[0], list | tuple))
    return sum(map(len, itertools.chain(lists, *deep)))


def _class_of(values: Sequence[Any]) -> Any:
    """The class of these, if they all have the same."""
    class_ = type(values[0]) if values else None
    return class_ if operator.countOf(map(type, values), class_) == len(values) else None


def _is_tuple(class_: Any) -> bool:
    is_plain = class_ and issubclass(class_, tuple) and not class_.__dictoffset__
    names = "__getitem__", "__iter__", "__len__"
    return is_plain and all(getattr(class_, name) is getattr(tuple, name) for name in names)


def _is_small(item: Any) -> bool:
    """Tuples that share their parts can stand for far more numbers than memory holds."""
    parts = [item]
    for part in parts:
        parts += part[:_MOST_PARTS] if _is_tuple(type(part)) else ()
        if len(parts) > _MOST_PARTS:
            return False
    return True


def _of_numbers(values: Sequence[Any], column: Column) -> Packed | None:
    try:
        array = np.fromiter(values, column.dtype, len(values))
    except OverflowError:
        return None
    is_large = column in INTS.columns and max(array.max(), -int(array.min())) > LARGEST_WEAK_INT
    return None if is_large else (Layout((column,)), [array])


def _of_items(values: Sequence[Any], class_: Any) -> Packed | None:
    if column := _COLUMNS.get(class_):
        return _of_numbers(values, column)
    width, *others = {*map(len, values)} if _is_tuple(class_) else {0}
    if others or not width or not _is_small(values[0]):
        return None
    fields = ([*map(operator.itemgetter(at), values)] for at in range(width))
    parts = [found for field in fields if (found := _of_items(field, _class_of(field)))]
    if len(parts) < width:
        return None
    columns = tuple(column for layout, _ in parts for column in layout.columns)
    tuples = class_, *(layout.tuples for layout, _ in parts)
    return Layout(columns, tuples), [array for _, arrays in parts for array in arrays]


def _of_rows(rows: list[Any]) -> Packed | None:
    if share_rows([rows], ()):  # which could be very long, end to end
        return None
    values = list(itertools.chain.from_iterable(rows))
    if not (found := _of_items(values, _class_of(values))):
        return None
    return INTS.with_rows(found[0]), [stretches.packed([*map(len, rows)]).ravel(), *found[1]]


def share_rows(packed: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether a row of one of these lists is also another row, or one of the `others`."""
    rows = [row for whole in packed if type(whole[0]) is list for row in whole]
    ids = set(map(id, rows))
    return len(ids) < len(rows) or not ids.isdisjoint(map(id, others))


def joined(layout: Layout, arrays: Sequence[Any]) -> TracedList:
    """What the function gets, from the parameters that stand for the arrays of `split`."""
    if layout.rows:
        places = arrays[0].reshape(-1, 3)
        pools = [array for column in arrays[1:] for array in (places, column)]
        arrays = [dispatch.call(np.arange, places.shape[0]), *pools]
    made = nested.new_list(layout).assign(arrays)
    made.is_touched = False
    return made


def is_changed(given: TracedList) -> bool:
    if successors.latest(given) is not given:  # the items that it keeps would widen too
        raise TraceError("a long list that is an argument cannot take items of a wider type")
    return given.is_touched or (isinstance(given, nested.NestedList) and given.has_touched_rows)


def write_back(target: list[Any], layout: Layout, *arrays: NDArray) -> list[Any]:
    """Gives the caller's list these contents, in the rows that it had. Returns rows by number."""
    if not layout.rows:
        target[:] = nested.to_python(layout, *arrays)
        return []
    order, *pools = arrays
    rows: list[Any] = nested.to_python(layout, range(len(pools[0])), *pools)
    for number, own in enumerate(target):
        own[:], rows[number] = rows[number], own
    target[:] = [rows[number] for number in order]
    return rows
