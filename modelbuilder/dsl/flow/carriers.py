"""How a name's value gets from the end of one region to the start of another.

A carrier is a tree whose leaves are slots for numbers and buffers for arrays. A view of one outer
array travels as its offsets, and so stays a view. Any other array travels as a copy, which is
linked to what it stands for: see `layouts`.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...ir import dtypes, routines, structured, symbolic, trace
from ...ir.dtypes import I64, DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Index, Poly
from ..core import operands, ownership
from ..core.cells import Cell
from ..core.growable import Growable
from ..core.values import (
    CARRIED,
    Array,
    Scalar,
    Tensor,
    Vector,
    as_index,
    from_index,
)
from . import moves, nested, renames, successors
from .choices import Lost, Maybe, OneOf, position
from .lists import IN_A_LIST, TracedList
from .sequences import Range
from .tables import TracedTable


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
        value = Lost(value) if isinstance(value, Exception) else value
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


def leaves_of(plan: Iterable["Carrier"]) -> list[Any]:
    return [leaf for carrier in plan for leaf in carrier.leaves()]


Pairs = Iterator[tuple["Leaf", Held]]


class Carrier:
    """Two carriers are equal if they have the same types."""

    def leaves(self) -> Iterator["Leaf"]:
        return iter(())

    def pairs(self, held: Held) -> Pairs:
        """Each leaf that `held` has a value for, with that value."""
        return iter(())

    def copied(self, held: Held) -> Iterator[Any]:
        """The containers in `held` for which `load` gives other objects."""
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
        if held.contents is not None and not held.source._cell.shape:
            ownership.freeze(held.source, "an array with no axes that stands in for a number")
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
    read_only: str = ""  # why, if the array on some path is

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
        array._cell.read_only = why_read_only(self.sources)
        array._may_be_another = True
        array._writeable = all(source._writeable for source in sources)
        return array._laid_out_like(*sources)


def why_read_only(arrays: Sequence[Any]) -> str:
    reasons = (x._cell.read_only if isinstance(x, Array) else "a captured array" for x in arrays)
    return max(reasons, default="")


@dataclass
class Listed(Leaf):
    """A list, a dict or a set, which takes the place of those on the paths."""

    layout: Any
    is_reused: bool = field(default=False, compare=False)  # while what was loaded is still in use

    def allocate(self) -> None:
        self.container = moves.new_container(self.layout)
        self._sources: list[Any] = []

    def store(self, held: Held) -> None:
        if (source := held.source) is self.container:
            return
        self._rename(source)
        if isinstance(source, TracedList | TracedTable):
            self.container.assign([part.source for part in held.parts])
            return
        if isinstance(self.container, TracedTable):
            self.container.take_over(held.parts[0].source, None)
            return
        parts = [x.source if x.contents is None else x.contents for x in held.parts]
        parts = parts or successors.contents(source)
        self.container.fill(parts)
        for part in successors.parts_of([x.source for x in held.parts] or parts):
            if isinstance(part, Array):
                ownership.freeze(part, IN_A_LIST)
        for row in parts if self.layout.rows else ():
            self._rename(row)

    def copied(self, held: Held) -> Iterator[Any]:
        yield held.source

    def _rename(self, source: Any) -> None:
        self._sources.append(source)
        renames.note(source, self.container)

    def load(self) -> Any:
        if self.is_reused:
            return moves.new_container(self.layout).assign(self.container.arrays())
        return self.container


def take_names(leaves: Iterable[Leaf]) -> list[Any]:
    """Gives the containers that these leaves hold, after which those that they copied are gone."""
    listed = [leaf for leaf in leaves if isinstance(leaf, Listed)]
    for leaf in listed:
        while leaf._sources:
            renames.forbid(leaf._sources.pop())
    for leaf in listed:
        successors.revive(leaf.container)
    return [leaf.container for leaf in listed]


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

    def copied(self, held: Held) -> Iterator[Any]:
        if self.class_ is list:
            yield held.source
        for part, item in zip(self.parts, held.parts, strict=True):
            yield from part.copied(item)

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

    def copied(self, held: Held) -> Iterator[Any]:
        if held.source is not self.absent:
            yield from self.inner.copied(held.parts[0] if isinstance(held.source, Maybe) else held)

    def load(self) -> Maybe:
        return Maybe(self.inner.load(), self.present.load(), self.absent)
