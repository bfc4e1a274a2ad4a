"""Emits the code for a formula: one element of it, or a vector of them along an axis."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...fusion.formulas import (
    Apply,
    Constant,
    Given,
    Load,
    Node,
    Point,
    Position,
    in_order,
    stride_of,
)
from ...ir import scf, symbolic
from ...ir.registers import Reg
from ...ir.symbolic import Index, Symbol
from . import constants, unit
from .pointers import ALIGNMENT, Number, Pointer, each, first_lanes, iota, number
from .scalars import compute
from .unit import to_i64


@dataclass
class Lanes:
    """A place in a loop nest: `count` elements along `axis` from `point`, or just one."""

    point: Point
    axis: Symbol | None = None
    count: int = 0
    mask: Reg | None = None
    known: dict[Node, Number] = field(default_factory=dict)

    def moved(self, point: Point, **changes: Any) -> "Lanes":
        """A place inside further loops. What was computed out here is not computed again."""
        return replace(self, point={**self.point, **point}, known=dict(self.known), **changes)

    def hoist(self, root: Node) -> None:
        """Computes the parts of `root` that need no loop which is still to be opened."""
        for node in in_order([root], self.known.__contains__):
            if node.axes <= self.point.keys() and not isinstance(node, Position):
                self._compute(node)

    def __call__(self, root: Node) -> Any:
        """The value of `root`, in every lane."""
        return self._spread(self._compute(root))

    def _compute(self, root: Node) -> Number:
        for node in in_order([root], self.known.__contains__):
            self.known[node] = self._emit(node)
        return self.known[root]

    def _spread(self, value: Number) -> Number:
        return each(lambda reg: reg.broadcast((self.count,)), value) if self.count else value

    def _emit(self, node: Node) -> Number:
        varies = self.axis in node.axes
        inputs: list[Any] = [self.known[x] for x in node.inputs]
        if isinstance(node, Constant):
            return number(0 if node.number is None else node.number, node.dtype)
        if isinstance(node, Given):
            assert node.value is not None
            return node.value
        if isinstance(node, Apply):
            return compute(node.operation, *(map(self._spread, inputs) if varies else inputs))
        if isinstance(node, Position):
            first = to_i64(symbolic.substitute(node.index, self.point))
            return first.broadcast((self.count,)) + self._steps(node.index) if varies else first
        assert isinstance(node, Load)
        pointer, scattered = self.address(node), None
        for index, stride in zip(inputs, node.strides, strict=True):
            distance = index * to_i64(stride).broadcast(index.shape)
            if not index.shape:
                pointer += distance
            else:
                scattered = distance + (
                    self._steps(node.offset) if scattered is None else scattered
                )
        if scattered is not None:
            return (pointer + scattered).load(self.count, mask=self.mask)
        return (
            pointer.load(self.count, self._stride(node.offset), self.mask)
            if varies
            else pointer.load()
        )

    def _stride(self, index: Index) -> Index:
        return 0 if self.axis is None else stride_of(index, self.axis)

    def _steps(self, index: Index) -> Reg:
        return iota(self.count) * to_i64(self._stride(index)).broadcast((self.count,))

    def address(self, place: Load) -> Pointer:
        storage = place.storage
        if storage.constant is not None:  # only now, since weights may be needed only packed
            storage.pointer = constants.pointer_to(
                constants.Hidden(storage.constant), storage.dtype
            )
        assert storage.pointer is not None
        return storage.pointer + (symbolic.substitute(place.offset, self.point) - storage.bias)

    def prefetch(self, places: Sequence[Load]) -> None:
        for place in places:
            for offset in range(0, self.count, ALIGNMENT // place.dtype.itemsize):
                (self.address(place) + offset).prefetch()

    def store(self, place: Load, value: Number, *, whole: bool = False) -> None:
        self.address(place).store(value, self._stride(place.offset), self.mask, whole=whole)


def widest(roots: Sequence[Node], hoisted: Container[Node] = ()) -> int:
    """The bytes in the widest numbers that the formulas compute with. LLVM narrows positions."""
    sizes = (
        min(x.dtype.itemsize, 8)
        for x in in_order(roots, hoisted.__contains__)
        if isinstance(x, Load) or (isinstance(x, Apply) and x.operation.name != "arith.index_cast")
    )
    return max(sizes, default=4)


def width_for(roots: Sequence[Node], unroll: int, hoisted: Container[Node] = ()) -> int:
    """The lanes in `unroll` vectors of the `widest` numbers."""
    state = unit.current()
    return state.vector_bytes // widest(roots, hoisted) * (state.schedule.unroll or unroll)


def strips(
    outer: Lanes,
    axis: Symbol,
    start: Index,
    count: Index,
    width: int,
    body: Callable[[Lanes], None],
) -> None:
    """Calls `body` for whole vectors along `axis`, and then for what is left."""
    whole = count // width * width
    if whole == width:
        body(outer.moved({axis: start}, axis=axis, count=width))
    elif whole != 0 and not symbolic.is_nonnegative(width - 1 - count):
        with scf.loop(start, start + whole, width) as index:
            body(outer.moved({axis: index}, axis=axis, count=width))
    rest, tail = count % width, {axis: start + whole}
    if isinstance(rest, int):
        if rest:
            body(outer.moved(tail, axis=axis, count=rest))
        return
    with scf.when(to_i64(rest) > 0):
        body(outer.moved(tail, axis=axis, count=width, mask=first_lanes(rest, width)))
