"""Array ops in one form: a nest of loops that reads tensors along lines, a block at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from ....ir import dtypes, mlir
from ....ir.signature import full_shape
from ..chips import Chip
from ..registers import arithmetic, blocks, gathers
from ..registers.blocks import Layout, Vregs
from ..registers.gathers import SOURCE, Line
from .host import Host

RESHAPES = ("tensor.reshape", "tensor.expand_shape", "tensor.collapse_shape", "tensor.cast")
SLICED = {"tensor.extract_slice": 0, "tensor.insert_slice": 1}  # the number of that operand
# Lists the reduced loops of a linalg op that end early. Its last inputs are their lengths.
LENGTHS = "mb.lengths"
WIDENINGS = ("arith.extf", "arith.extsi")


class Access(NamedTuple):
    """How a nest reads a tensor. An axis with no line is gathered from, so all of it is needed."""

    tensor: mlir.Value
    lines: tuple[Line | None, ...]

    @property
    def labels(self) -> list[int | None]:
        """What each axis is called inside the nest."""
        return [SOURCE + i if line is None else line.loop for i, line in enumerate(self.lines)]


@dataclass(frozen=True)
class Block:
    """The part of a nest that is computed at once, and the values that it reads."""

    sizes: Sequence[int]  # for each loop
    origins: Sequence[Vregs | None]  # None where the block is the whole loop
    read: Callable[[Access], Vregs]  # labelled as the access says
    host: Host
    chip: Chip

    def position(self, loop: int, layout: Layout = ()) -> Vregs:
        """The loop's counter, laid out to meet a value with this layout."""
        origin, size = self.origins[loop], self.sizes[loop]
        if loop not in layout:
            layout = blocks.in_order([i for i, n in enumerate(self.sizes) if n > 1])
        steps = blocks.positions(loop, layout, size) if size > 1 else arithmetic.number(0)
        return steps if origin is None else arithmetic.add(steps, origin)


class Step(Protocol):
    def __call__(self, block: Block, so_far: Vregs | None = None) -> list[Vregs]:
        """The results, labelled by loops. A reduction goes on from `so_far`, if that is given."""


@dataclass(frozen=True, eq=False)
class Nest:
    op: mlir.Operation
    extents: Sequence[int]
    accesses: Sequence[Access]
    results: Sequence[Sequence[int | None]]  # the loop behind each axis of each result
    step: Step
    reduced: Sequence[int] = ()
    start: Access | None = None  # what a reduction starts from
    unsplit: Sequence[int] = ()  # the loop of a running total
    factors: Sequence[Access] = ()  # of a product that the matrix unit computes
    combiner: str = ""  # the op of a reduction or a running total
    lengths: Mapping[int, mlir.Value] = field(default_factory=dict)  # of loops that end early
    reads: Mapping[mlir.Value, Access] = field(default_factory=dict)  # by the values of its body

    def by_axis(self, x: Vregs, result: int = 0) -> Vregs:
        return x.relabelled(
            {loop: axis for axis, loop in enumerate(self.results[result]) if loop is not None}
        )

    def reading(self, others: Mapping[Access, Access]) -> "Nest":
        """The same nest, which reads `others[access]` wherever it would read `access`."""

        def swap(access: Access) -> Access:
            return others.get(access, access)

        def step(block: Block, so_far: Vregs | None = None) -> list[Vregs]:
            return self.step(replace(block, read=lambda x: block.read(swap(x))), so_far)

        accesses, factors = (list(map(swap, xs)) for xs in (self.accesses, self.factors))
        start = self.start and swap(self.start)
        return replace(self, accesses=accesses, factors=factors, start=start, step=step)

    @property
    def gather_ops(self) -> int:
        """How many its gathers take, since each register of a result tries each of the source."""
        counts = [
            math.ceil(size / blocks.LANES) * math.ceil(n / blocks.LANES)
            for x in self.accesses
            for line, size in zip(x.lines, shape_of(x.tensor), strict=False)
            for loop, n in enumerate(self.extents)
            if line is None and loop not in x.labels
        ]
        return max(counts, default=0)

    def scratch_bytes(self, sizes: Sequence[int]) -> int:
        """The size of the largest value in a block of these sizes."""
        groups: list[Sequence[int | None]] = [range(len(sizes))]
        if self.factors:
            groups = [self.results[0], *(access.labels for access in self.factors)]
        shapes = [[sizes[i] for i in group if i is not None and sizes[i] > 1] for group in groups]
        return max(blocks.footprint(shape, dtypes.F32) for shape in shapes)


def shape_of(value: mlir.Value) -> tuple[int, ...]:
    return full_shape(value.type)


def bytes_of(value: mlir.Value) -> int:
    return blocks.footprint(shape_of(value), dtypes.dtype_of(value.type))


def body_of(op: mlir.Operation) -> list[mlir.Operation]:
    """What a `linalg.generic` computes, without its constants and its terminator."""
    ops = mlir.operations(mlir.body(op))[:-1] if op.name == "linalg.generic" else []
    return [inner for inner in ops if inner.name != "arith.constant"]


def widened(tensor: mlir.Value) -> mlir.Value | None:
    """The narrower tensor that `tensor` is an exact copy of, if there is one."""
    if (op := mlir.producer(tensor)) is None or len(op.operands) != 2:
        return None
    return op.operands[0] if [x.name in WIDENINGS for x in body_of(op)] == [True] else None


def picked(x: Vregs, access: Access, lines: Sequence[Line | None], sizes: Sequence[int]) -> Vregs:
    """What `access` reads in a block of `sizes`, given the part `x` of its tensor."""
    for axis, line in enumerate(lines):
        if line is not None:
            x = gathers.along(x, axis, line, 1 if line.loop is None else sizes[line.loop])
    return x.relabelled(access.labels)
