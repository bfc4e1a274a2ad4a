"""Arrays as formulas. An array is not computed until something needs it in memory.

A formula gives one element in terms of the axis symbols `d0, d1, ...`. Every address in it is
linear in those, so slicing, transposing and broadcasting are substitutions, and fusion is free.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..ir import symbolic
from ..ir.dtypes import I64, DType
from ..ir.symbolic import Index, Shape, Symbol
from .operations import Operation

Point = Mapping[Symbol, Index]

_MAX_RANK = 128  # of a loop nest
_AXES = [Symbol(low=0, name=f"d{axis}") for axis in range(_MAX_RANK)]


@dataclass(eq=False)
class Storage:
    """Memory for an array. It has no address until code that uses it is emitted."""

    dtype: DType
    shape: Shape
    depth: int = 0  # of the loop or condition that made it
    pointer: Any = None  # the target's name for the memory
    mutable: bool = True
    is_temporary: bool = True
    bias: Index = 0  # the offset of the first element that is really there
    constant: int | None = None  # which of the module's constants it holds
    strides: Shape | None = None  # of an argument that is not row-major

    @property
    def element_strides(self) -> Shape:
        return symbolic.row_major_strides(self.shape) if self.strides is None else self.strides


def axes(count: int) -> list[Symbol]:
    return _AXES[:count]


def axis_indices(count: int) -> list[Index]:
    return [axis.poly for axis in axes(count)]


def axes_in(index: Index) -> frozenset[Symbol]:
    return frozenset(symbol for symbol in symbolic.leaves(index) if symbol.value is None)


def stride_of(index: Index, axis: Symbol) -> Index:
    return symbolic.split(index, axis)[0]


@dataclass(eq=False)
class Node:
    """One step of a formula."""

    dtype: DType
    inputs: tuple["Node", ...] = ()
    axes: frozenset[Symbol] = field(init=False)
    storages: frozenset[Storage] = field(init=False)

    def __post_init__(self) -> None:
        self.axes = frozenset().union(
            *(node.axes for node in self.inputs), *map(axes_in, self.indices)
        )
        self.storages = frozenset().union(*(node.storages for node in self.inputs))

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    def rebuilt(self, inputs: tuple["Node", ...], point: Point) -> "Node":
        raise NotImplementedError


@dataclass(eq=False)
class Constant(Node):
    number: Any = None  # None for memory that nothing has written


@dataclass(eq=False)
class Given(Node):
    """A scalar that the program has already computed."""

    value: Any = None


@dataclass(eq=False)
class Position(Node):
    index: Index = 0

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)

    def rebuilt(self, inputs: tuple[Node, ...], point: Point) -> Node:
        return position(symbolic.substitute(self.index, point))


@dataclass(eq=False, kw_only=True)
class Load(Node):
    """The element at `offset`, plus each input times its stride if this is a gather."""

    storage: Storage
    offset: Index
    strides: Shape = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.storages |= {self.storage}

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset,)

    def rebuilt(self, inputs: tuple[Node, ...], point: Point) -> Node:
        offset = symbolic.substitute(self.offset, point)
        return Load(self.dtype, inputs, storage=self.storage, offset=offset, strides=self.strides)


@dataclass(eq=False, kw_only=True)
class Apply(Node):
    operation: Operation

    def rebuilt(self, inputs: tuple[Node, ...], point: Point) -> Node:
        return apply(self.operation, *inputs)


def position(index: Index) -> Position:
    return Position(I64, (), index)


def load(storage: Storage, offset: Index) -> Load:
    return Load(storage.dtype, storage=storage, offset=offset)


def apply(operation: Operation, *inputs: Node) -> Apply:
    return Apply(operation.result, inputs, operation=operation)


def in_order(
    roots: Iterable[Node], skip: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    """Each node once, after its inputs. It does not recurse, since chains may be long."""
    found: dict[Node, None] = {}
    pending = [(root, False) for root in roots]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            found[node] = None
        elif node not in found and not skip(node):
            pending += [(node, True), *((x, False) for x in reversed(node.inputs))]
    return list(found)


def loads(*roots: Node) -> list[Load]:
    return [
        node for node in in_order(roots, lambda node: not node.storages) if isinstance(node, Load)
    ]


def cost(root: Node, skip: Callable[[Node], bool] = lambda node: False) -> int:
    """Roughly the cycles that one vector of the formula takes."""
    nodes = in_order([root], skip)
    return sum(x.operation.cost if isinstance(x, Apply) else isinstance(x, Load) for x in nodes)


def substituted(root: Node, point: Point) -> Node:
    point = {axis: index for axis, index in point.items() if index != axis.poly}
    made: dict[Node, Node] = {}
    for node in in_order([root], lambda node: node.axes.isdisjoint(point)):
        made[node] = node.rebuilt(tuple(made.get(x, x) for x in node.inputs), point)
    return made.get(root, root)


def replaced(root: Node, nodes: Mapping[Any, Node]) -> Node:
    made: dict[Node, Node] = {**nodes}
    for node in in_order([root], made.__contains__):
        if any(x in made for x in node.inputs):
            made[node] = node.rebuilt(tuple(made.get(x, x) for x in node.inputs), {})
    return made.get(root, root)


def can_merge(roots: Sequence[Node], group: Sequence[Symbol], sizes: Shape) -> bool:
    """Whether the axes of `group` can be walked as one, with the stride of the last."""
    indices = [index for node in in_order(roots) for index in node.indices]
    return all(
        stride_of(index, outer) == stride_of(index, inner) * size
        for (outer, inner), size in zip(itertools.pairwise(group), sizes[1:], strict=True)
        for index in indices
    )


@dataclass(frozen=True)
class Lazy:
    """A tensor, vector or memref. If its formula is one plain load, it is a view of memory."""

    shape: Shape
    node: Node

    @staticmethod
    def over(storage: Storage) -> "Lazy":
        offset = symbolic.dot(axis_indices(len(storage.shape)), storage.element_strides)
        return Lazy(storage.shape, load(storage, offset))

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def is_view(self) -> bool:
        return isinstance(self.node, Load) and not self.node.inputs

    @property
    def load(self) -> Load:
        assert isinstance(self.node, Load)
        return self.node

    @property
    def strides(self) -> Shape:
        return tuple(stride_of(self.load.offset, axis) for axis in axes(len(self.shape)))

    @property
    def offset(self) -> Index:
        return symbolic.substitute(self.load.offset, dict.fromkeys(axes(len(self.shape)), 0))

    @property
    def is_whole(self) -> bool:
        """Whether this is all of one storage, as it lies."""
        if not self.is_view or self.shape != self.load.storage.shape:
            return False
        return self.load.offset == Lazy.over(self.load.storage).load.offset

    @property
    def is_contiguous(self) -> bool:
        if not self.is_view:
            return False
        spans = zip(self.shape, self.strides, symbolic.row_major_strides(self.shape), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in spans)

    def at(self, indices: Sequence[Index]) -> Node:
        """The formula for one element, whose indices may mention axes."""
        return substituted(self.node, dict(zip(axes(len(self.shape)), indices, strict=True)))

    def sliced(
        self, offsets: Shape, sizes: Shape, steps: Shape, kept: Sequence[int] | None = None
    ) -> "Lazy":
        """A box of this array. The axes that are not `kept` have size 1, and are dropped."""
        kept = range(len(sizes)) if kept is None else kept
        indices = list(offsets)
        for new, old in zip(axis_indices(len(kept)), kept, strict=True):
            indices[old] += new * steps[old]
        return Lazy(tuple(sizes[axis] for axis in kept), self.at(indices))

    def permuted(self, order: Sequence[int]) -> "Lazy":
        new = axis_indices(len(order))
        indices = [new[order.index(axis)] for axis in range(len(order))]
        return Lazy(tuple(self.shape[axis] for axis in order), self.at(indices))

    def reshaped(self, shape: Shape) -> "Lazy | None":
        """The same elements under another shape, unless that would need a division."""
        old = [axis for axis, size in enumerate(self.shape) if size != 1]
        new = [axis for axis, size in enumerate(shape) if size != 1]
        indices: list[Index] = [0] * len(self.shape)
        symbols = axes(max(len(shape), len(self.shape)))
        while old:
            # The shortest runs of axes that hold equally many elements; at worst, all the rest.
            runs = itertools.product(range(1, len(old)), range(1, len(new)))
            i, j = next(
                ((i, j) for i, j in runs if _count(self.shape, old[:i]) == _count(shape, new[:j])),
                (len(old), len(new)),
            )
            if not can_merge(
                [self.node],
                [symbols[axis] for axis in old[:i]],
                tuple(self.shape[axis] for axis in old[:i]),
            ):
                return None
            strides = symbolic.row_major_strides(tuple(shape[axis] for axis in new[:j]))
            indices[old[i - 1]] = symbolic.dot((symbols[axis].poly for axis in new[:j]), strides)
            old, new = old[i:], new[j:]
        return Lazy(shape, self.at(indices))


def _count(shape: Shape, among: Sequence[int]) -> Index:
    return symbolic.product(shape[axis] for axis in among)
