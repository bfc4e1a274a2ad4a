"""How a name's value gets from the end of one region to the start of another.

`plan` looks at the value on each path and gives a carrier: a tree whose leaves are slots for
numbers and buffers for arrays. A view of one outer array travels as its offsets, and so stays a
view. Any other array travels as a copy, which is linked to what it stands for: see `layouts`.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...errors import TraceError
from ...ir import dtypes, routines, structured, symbolic, trace
from ...ir.dtypes import I64, DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Index, Poly
from ..core import dispatch, operands, ownership
from ..core.cells import Cell
from ..core.growable import Growable
from ..core.values import (
    CARRIED,
    Array,
    MemRef,
    Scalar,
    Tensor,
    Value,
    Vector,
    as_index,
    describe,
    from_index,
)
from ..core.views import View
from . import items, moves, nested, successors, tables
from .choices import UNBOUND, Lost, Maybe, OneOf, options_of, position
from .lists import TracedList
from .numbers import common_type, is_number
from .sequences import Range
from .tables import TracedTable


class MismatchError(TraceError):
    """The paths' values have no carrier."""


class Held(NamedTuple):
    """A value as it was at the end of a path."""

    source: Any
    parts: Sequence["Held"] = ()  # of a container or a Maybe, or the numbers of an array's view
    contents: Array | None = None


def hold(value: Any, since: int) -> Held:
    """Records `value`. What is newer than the serial number `since` was made on this path."""
    if isinstance(value, Array):
        view = value._view
        if "_cell" not in vars(value) and value._region.serial > since:
            value = value._viewed(view)  # `.real` computes its cell on demand, which soon it cannot
        numbers = (view.start, *view.offsets, *view.shape)
        contents = Tensor._of(value._tensor(), value._shape, value.dtype)
        return Held(value, [Held(from_index(number)) for number in numbers], contents)
    if type(value) in moves.MOVABLE:
        value = moves.current(value, lazily=True)
    if isinstance(value, Exception):
        value = Lost(value)
    if isinstance(value, Lost):
        return Held(value)
    if isinstance(value, Maybe):
        parts = [hold(part, since) for part in (value.value, value.present)]
        return Held(value.absent) if value.present is False else Held(value, parts)
    if isinstance(value, nested.Row):
        return Held(value, [Held(value.owner), Held(value.number)])
    if type(value) in moves.PYTHON_TABLES:
        return Held(value, [Held(value.copy())])
    if isinstance(value, TracedList | TracedTable):
        return Held(value, [Held(array.copy()) for array in value.arrays()])
    if isinstance(value, range | Range):
        return Held(value, [Held(bound) for bound in (value.start, value.stop, value.step)])
    if isinstance(value, tuple) or (type(value) is list and ownership.is_newer(value, since)):
        return Held(value, [hold(item, since) for item in value])
    return Held(value)


Pairs = Iterator[tuple["Leaf", Held]]


class Carrier:
    """Two carriers are equal if they have the same types."""

    def leaves(self) -> Iterator["Leaf"]:
        return iter(())

    def pairs(self, held: Held) -> Pairs:
        """Each leaf that `held` has a value for, with that value."""
        return iter(())

    def load(self) -> Any:
        raise NotImplementedError


class Leaf(Carrier):
    def leaves(self) -> Iterator["Leaf"]:
        yield self

    def pairs(self, held: Held) -> Pairs:
        yield self, held

    def allocate(self) -> None:
        raise NotImplementedError

    def store(self, held: Held) -> None:
        raise NotImplementedError


@dataclass
class Same(Carrier):
    """A value that no path changes."""

    identity: Hashable
    value: Any = field(compare=False)

    def load(self) -> Any:
        return from_index(self.value) if isinstance(self.value, Poly) else self.value


@dataclass
class Number(Leaf):
    dtype: DType
    weak: bool = False
    lanes: tuple[int, ...] = ()
    low: int | None = None
    high: int | None = None
    zeroed: bool = False  # it may be loaded before it is stored

    def allocate(self) -> None:
        element = dtypes.element_type(self.dtype)
        element = ir.VectorType.get(self.lanes, element) if self.lanes else element
        self._slot = trace.emit("memref.alloca", [[], []], ir.MemRefType.get([], element))
        if self.zeroed:
            trace.create("memref.store", [Reg.of(0, self.dtype, self.lanes).value, self._slot])

    def store(self, held: Held) -> None:
        number = held.source if held.contents is None else held.contents[()]
        trace.create("memref.store", [operands.to_reg(number, self.dtype).value, self._slot])

    def load(self) -> Any:
        reg = Reg(trace.emit("memref.load", [self._slot], self._slot.type.element_type), self.dtype)
        if self.weak and self.dtype == I64:
            return Scalar(symbolic.from_reg(reg, low=self.low, high=self.high, name=CARRIED))
        return Vector(reg) if self.lanes else Scalar(reg, self.weak)


@dataclass
class Copy(Leaf):
    dtype: DType
    shape: tuple[Index | None, ...]  # None where the paths differ

    def allocate(self) -> None:
        self.sources: list[Any] = []
        self.loaded: Array | None = None
        fixed = {axis: size for axis, size in enumerate(self.shape) if size is not None}
        if None in self.shape:
            self._storage: Any = Growable(self.dtype, len(self.shape), fixed)
        else:
            self._storage = routines.to_buffer(structured.empty((*fixed.values(),), self.dtype))
            del self._storage.owner.attributes["read_only"]

    def store(self, held: Held) -> None:
        if held.source is self.loaded:
            return
        self.sources.append(held.source)
        contents = operands.as_array(held.source) if held.contents is None else held.contents
        contents = contents.astype(self.dtype, copy=False)
        if isinstance(self._storage, Growable):
            self._storage.assign(contents)
        else:
            name, unit = "bufferization.materialize_in_destination", ir.UnitAttr.get()
            trace.create(name, [contents.value, self._storage], writable=unit)

    def lend(self) -> Array:
        """The storage itself, for the length of one iteration."""
        if isinstance(self._storage, Growable):
            return self._storage.array()
        return Tensor(Cell(self._storage, self.shape, self.dtype))  # type: ignore[arg-type]

    def load(self) -> Array:
        return self.standing_for_sources(self.lend().copy()) if self.loaded is None else self.loaded

    def standing_for_sources(self, array: Array) -> Array:
        sources = [source for source in self.sources if isinstance(source, Array)]
        for source in sources:
            source._cell.alias_of(source._view).join(array._cell.alias)
        reasons = (source._cell.read_only for source in sources)
        is_captured = len(sources) < len(self.sources)
        array._cell.read_only = "a captured array" if is_captured else max(reasons, default="")
        array._may_be_another = True
        array._writeable = all(source._writeable for source in sources)
        return array._laid_out_like(*sources)


@dataclass
class Listed(Leaf):
    """A list, a dict or a set, which takes the place of those on the paths."""

    layout: Any
    is_reused: bool = field(default=False, compare=False)  # while what was loaded is still in use

    def allocate(self) -> None:
        self._list = moves.new_container(self.layout)
        self._sources: list[Any] = []

    def store(self, held: Held) -> None:
        if (source := held.source) is self._list:
            return
        self._sources.append(source)
        if isinstance(source, TracedList | TracedTable):
            self._list.assign([part.source for part in held.parts])
            return
        if isinstance(self._list, TracedTable):
            self._list.take_over(held.parts[0].source, None)
            return
        parts = [x.source if x.contents is None else x.contents for x in held.parts] or source
        self._list.fill(parts)
        self._sources += parts if self.layout.rows else []

    def load(self) -> Any:
        while self._sources:
            fix = "Copy it where it gets its second name."
            error = TraceError(
                "a container is used after a loop or a branch has renamed it", fix=fix
            )
            successors.forbid(self._sources.pop(), error)
        successors.revive(self._list)
        if self.is_reused:
            return moves.new_container(self.layout).assign(self._list.arrays())
        return self._list


@dataclass
class Group(Carrier):
    """A tuple, a range, a row, or a list that only these paths have."""

    class_: type
    parts: list[Carrier]

    def leaves(self) -> Iterator[Leaf]:
        return itertools.chain.from_iterable(part.leaves() for part in self.parts)

    def pairs(self, held: Held) -> Pairs:
        for part, item in zip(self.parts, held.parts, strict=True):
            yield from part.pairs(item)

    def load(self) -> Any:
        values = [part.load() for part in self.parts]
        return ownership.made(getattr(self.class_, "_make", self.class_)(values))


@dataclass
class Window(Group):
    """A view that moves over one array."""

    cell: Cell
    model: Array = field(compare=False)

    def load(self) -> Array:
        view, (start, *numbers) = self.model._view, (as_index(part.load()) for part in self.parts)
        offsets, sizes = numbers[: len(view.frame)], numbers[len(view.frame) :]
        axes = (axis._replace(size=size) for axis, size in zip(view.axes, sizes, strict=True))
        moved = replace(view, start=start, offsets=tuple(offsets), axes=tuple(axes))
        return self.class_(self.cell, moved, self.model._writeable)


@dataclass
class Chosen(Leaf):
    options: list[Any]

    def allocate(self) -> None:
        self._index = Number(I64, weak=True, low=0, high=len(self.options) - 1, zeroed=True)
        self._index.allocate()

    def store(self, held: Held) -> None:
        self._index.store(Held(position(held.source, self.options)))

    def load(self) -> OneOf:
        return OneOf(self.options, self._index.load())


@dataclass
class Optional(Carrier):
    inner: Carrier
    present: Number
    absent: Any

    def leaves(self) -> Iterator[Leaf]:
        return itertools.chain([self.present], self.inner.leaves())

    def pairs(self, held: Held) -> Pairs:
        is_maybe = isinstance(held.source, Maybe)
        yield self.present, held.parts[1] if is_maybe else Held(held.source is not self.absent)
        if held.source is not self.absent:
            yield from self.inner.pairs(held.parts[0] if is_maybe else held)

    def load(self) -> Maybe:
        return Maybe(self.inner.load(), self.present.load(), self.absent)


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
        return Copy(operands.result_type(*arrays), shape)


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
