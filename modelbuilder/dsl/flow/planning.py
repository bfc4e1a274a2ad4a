"""Looks at a name's value on each path, and finds the carrier that can hold them all."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import dtypes, symbolic
from ...ir.dtypes import I64
from ...ir.symbolic import Index, Poly
from ..core import dispatch, operands
from ..core.values import (
    Array,
    MemRef,
    Scalar,
    Tensor,
    Value,
    Vector,
    describe,
)
from ..core.views import View
from . import carriers, items, moves, nested, tables
from .carriers import Carrier, Chosen, Copy, Group, Held, Listed, Number, Optional, Same, Window
from .choices import UNBOUND, Lost, Maybe, OneOf, options_of
from .lists import TracedList
from .numbers import common_type, is_number
from .sequences import Range
from .tables import TracedTable


class MismatchError(TraceError):
    """The paths' values have no carrier."""


@dataclass(frozen=True)
class Planner:
    """Finds carriers for the paths that began after the serial number `since`."""

    since: int
    may_resize: bool = True
    copies_arrays: bool = False  # even those that no path has been seen to change
    in_loop: bool = False  # then types must hold for every iteration, and bounds settle at once

    def plan(self, values: Sequence[Held], is_moving: bool = False) -> Carrier:
        """The carrier of these values. A lone number that `is_moving` gets a slot too."""
        sources = [held.source for held in values]
        if lost := next((x for x in sources if isinstance(x, Lost)), None):
            return Same(Lost, lost)
        first, is_one = sources[0], len({identity(source) for source in sources}) == 1
        if is_moving and self.copies_arrays and all(isinstance(x, Array) for x in sources):
            return self._copy(sources)
        if is_moving and self.copies_arrays and is_one and type(first) is TracedList:
            return Listed(first.layout)
        if is_one and not (is_moving and (is_number(first) or isinstance(first, tuple))):
            if (index := _poly(first)) is not None and self._is_old(index):
                return Same(index, index)
            for source in filter(_is_visible, sources):
                return Same(identity(source), source)
        if any(x is None or x is UNBOUND or isinstance(x, Maybe) for x in sources):
            return self._optional(values, is_moving)
        others = [source for source in sources if not is_number(source)]
        if len(others) < len(sources) and all(isinstance(x, Array) and not x.ndim for x in others):
            return self._number(sources)
        if dispatch.overrider(sources) is not None:  # a carrier would make a plain array of it
            raise _mismatch(sources)
        if all(isinstance(source, Array | np.ndarray) for source in sources):
            return self._window(values) or self._copy(sources)
        if isinstance(first, tuple | list) and all(
            type(held.source) is type(first) and len(held.parts) == len(held.source) == len(first)
            for held in values
        ):
            return Group(type(first), self._columns(values, is_moving))
        if self.may_resize and all(map(options_of, sources)):
            options = list(dict.fromkeys(x for source in sources for x in options_of(source) or ()))
            if len({*map(type, options)}) == 1:
                return Chosen(options)
        if all(isinstance(source, range | Range) for source in sources):
            return Group(Range, self._columns(values))
        owners = [x.owner for x in sources if isinstance(x, nested.Row)]
        if len(owners) == len(sources) and len({*map(id, owners)}) == 1 and owners[0].home.open:
            return Group(nested.Row, self._columns(values))
        if all(items.is_list(x) and not isinstance(x, nested.Row) for x in sources):
            held = [item for source in sources for item in items.examples(source)]
            return self._listed(sources, items.layout_of(held))
        if all(type(x) in (*moves.PYTHON_TABLES, TracedTable) for x in sources):
            return self._listed(sources, tables.common_layout(sources))
        raise _mismatch(sources)

    def _listed(self, sources: Sequence[Any], layout: Any) -> Listed:
        may_move = self.may_resize or any(hasattr(x, "layout") for x in sources)
        if layout and may_move and all(map(moves.home_of, sources)):
            return Listed(layout)
        raise _mismatch(sources)

    def _columns(self, values: Sequence[Held], is_moving: bool = False) -> list[Carrier]:
        return [
            self.plan(column, is_moving) for column in zip(*(x.parts for x in values), strict=True)
        ]

    def _is_old(self, index: Index) -> bool:
        """Whether `index` can be computed before the paths part."""
        symbols = () if isinstance(index, int) else itertools.chain.from_iterable(index.terms)
        return all(
            symbol.serial < self.since
            or (symbol.value is None and all(map(self._is_old, (symbol.definition or ())[1:])))
            for symbol in symbols
        )

    def _optional(self, values: Sequence[Held], is_moving: bool) -> Carrier:
        sources = [held.source for held in values]
        marks = [x.absent if isinstance(x, Maybe) else x for x in sources]
        absent = UNBOUND if any(mark is UNBOUND for mark in marks) else None
        if absent is UNBOUND and any(mark is None for mark in marks):
            raise _mismatch(sources)
        present = [x.parts[0] if isinstance(x.source, Maybe) else x for x in values]
        inner = self.plan([held for held in present if held.source is not absent], is_moving)
        for leaf in inner.leaves():
            if isinstance(leaf, Number):
                leaf.zeroed = True
        return Optional(inner, Number(dtypes.BOOL, weak=True), absent)

    def _number(self, numbers: Sequence[Any]) -> Number:
        lanes: set[Any] = {x._shape if isinstance(x, Vector) else () for x in numbers}
        dtype, weak = common_type(numbers)
        if len(lanes) > 1 or (dtype.kind == "f" and all(map(_is_integer, numbers))):
            raise _mismatch(numbers)
        number = Number(dtype, weak, lanes.pop())
        if number.weak and dtype == I64:
            indices = [_poly(x) or x for x in numbers if operands.python_type(x) is int]
            if all(map(symbolic.is_nonnegative, indices)):
                number.low = 0
            if not self.in_loop and all(isinstance(x, int) for x in numbers):
                number.low, number.high = int(min(numbers)), int(max(numbers))
        return number

    def _window(self, values: Sequence[Held]) -> Window | None:
        def form(array: Any) -> Hashable:
            view: View = array._view
            walks = tuple(axis[1:] for axis in view.axes)
            return array._cell, view.frame, view.alias, walks, array._writeable

        arrays = [held.source for held in values]
        if not all(isinstance(x, Array) for x in arrays) or len({*map(form, arrays)}) > 1:
            return None
        model = arrays[0]
        if not model._cell.home.open or not all(map(self._is_old, model._view.frame)):
            return None
        window = Window(
            MemRef if isinstance(model, MemRef) else Tensor,
            self._columns(values),
            model._cell,
            model,
        )
        sizes = window.parts[len(window.parts) - model.ndim :]
        is_fixed = all(isinstance(size, Same) for size in sizes)
        if not is_fixed and not self._may_take([array._shape for array in arrays]):
            raise _mismatch(arrays)
        for leaf in window.leaves():
            leaf.low, leaf.high = 0, None  # type: ignore[attr-defined]
        return window

    def _may_take(self, shapes: Sequence[Sequence[Index]]) -> bool:
        """Sizes that come from the data would differ even if Python ran the loop or the branch."""
        symbols = (leaf for shape in shapes for size in shape for leaf in symbolic.leaves(size))
        return self.may_resize or any(symbol.role == "data" for symbol in symbols)

    def _copy(self, arrays: Sequence[Any]) -> Copy:
        shapes = [x._shape if isinstance(x, Array) else x.shape for x in arrays]
        if len({*map(len, shapes)}) > 1 or (self.in_loop and len({x.dtype for x in arrays}) > 1):
            raise _mismatch(arrays)
        shape = tuple(
            sizes[0] if len({*sizes}) == 1 and self._is_old(sizes[0]) else None
            for sizes in zip(*shapes, strict=True)
        )
        if None in shape and not self._may_take(shapes):
            raise _mismatch(arrays)
        return Copy(operands.result_type(*arrays), shape, carriers.why_read_only(arrays))


def _is_integer(number: Any) -> bool:
    return dtypes.is_integer(operands.result_type(number))


def _poly(value: Any) -> Poly | None:
    is_index = isinstance(value, Scalar) and isinstance(value._content, Poly)
    return value._content if is_index else None


def identity(value: Any) -> Any:
    """Equal for two values that nothing but `is` can tell apart."""
    if isinstance(value, Array):
        return value._cell, value._view
    if isinstance(value, int | float | complex | str | bytes | np.generic):
        return type(value), repr(value)
    return _poly(value) or id(value)


def _is_visible(value: Any) -> bool:
    if isinstance(value, Value | TracedList | TracedTable):
        return (value._region if isinstance(value, Value) else value.home).open
    if type(value) is list and (home := moves.home_of(value)) and not home.open:
        return False  # or it could never be changed
    if isinstance(value, Maybe):
        value = value.value, value.present
    if isinstance(value, OneOf):
        value = value.index
    if isinstance(value, Range):
        value = value.start, value.stop, value.step
    return all(map(_is_visible, value)) if isinstance(value, tuple | list) else True


def _mismatch(values: Sequence[Any]) -> MismatchError:
    def kind(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"a {type(value).__name__} of {len(value)}"
        return "unassigned" if value is UNBOUND else describe(value)

    first, *others = dict.fromkeys(map(kind, values))
    return MismatchError(
        f"{first} on one path, and {others[0] if others else 'another'} on the next"
    )
