"""Emits the kernel for one loop, slice or scatter whose arrays are too large for VMEM."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....ir import effects, mlir, routines
from ....ir.dtypes import BF16
from ....ir.mlir import ir
from ..chips import Chip
from ..indices import Indices
from ..kernels import kernel
from ..kernels.builder import Builder
from ..kernels.host import Host
from ..kernels.kernel import HbmArray, Kernel, Point, Span
from ..kernels.terms import shape_of
from ..registers import arithmetic
from ..registers.arithmetic import add, both, compare, compute, multiply, number
from ..registers.blocks import Vregs
from . import placing
from .buffers import Buffer, Ints
from .placing import Placement, Stride
from .remote import Remote
from .resident import Resident

# For the ops whose result is an updated operand, the number of that operand.
_UPDATED = {"tensor.insert_slice": 1, "tensor.insert": 1, "mb.scatter": 0}


@dataclass(frozen=True)
class Window(Buffer):
    """The part of an array that one step of the grid has. Views take the array's positions."""

    follows: Sequence[Stride | None]
    indices: Sequence[Vregs]  # the steps of the grid

    def view(self, offsets: Sequence[Vregs], sizes: Ints, strides: Ints, kept: Ints) -> Buffer:
        def within(offset: Vregs, stride: Stride | None, span: int) -> Vregs:
            if stride is None:
                return offset
            if span == stride.width:
                return number(0)
            start = multiply(_block(stride, self.indices), stride.width)
            return arithmetic.bounded(arithmetic.subtract(offset, start), 0, stride.width - 1)

        whole = Buffer.whole(self.refs, len(self.kept), self.dtype)
        return whole.view(list(map(within, offsets, self.follows, sizes)), sizes, strides, kept)


def _position(stride: Stride, steps: Sequence[Vregs]) -> Vregs:
    return add(multiply(steps[stride.dim], stride.scale), stride.offset)


def _block(stride: Stride, steps: Sequence[Vregs]) -> Vregs:
    trip = add(steps[stride.dim], stride.offset // stride.scale)
    return compute("arith.divsi", trip, stride.width // stride.scale)


def _span(stride: Stride | None, size: int) -> Span:
    def place(point: Point) -> Vregs:
        assert stride is not None
        return _block(stride, point.steps)

    return Span(stride.width, place=place) if stride else Span(size)


class Plan:
    """One op, the arithmetic of its positions, and where its arrays are."""

    def __init__(
        self,
        op: mlir.Operation,
        reads: Sequence[mlir.Value],
        start_of: Callable[[mlir.Value], mlir.Value],
        host: Host,
        chip: Chip,
    ) -> None:
        """`start_of` gives the value that holds what a buffer has in it when `op` begins."""
        self.op, self._host, self._chip = op, host, chip
        self._scalar_ops: dict[mlir.Operation, None] = {}
        values = list(dict.fromkeys(x for value in reads for x in self._sources(value)))
        self._written = effects.written_buffers(op)
        number = _UPDATED.get(routines.rule_name(op)) if len(op.results) else None
        self._updated = set() if number is None else {op.operands[number]}
        indices = Indices()
        self._loops = placing.grid_of(op, indices)
        counts = [count for _, count in self._loops]
        self._placements = {
            x: placing.place(x, op, x in self._written, counts, indices, chip.budget)
            for x in values
            if isinstance(x.type, ir.MemRefType | ir.RankedTensorType)
        }
        dims = [dim for placement in self._placements.values() for dim in placement.dims]
        del self._loops[max(dims, default=-1) + 1 :]
        self._starts = {x: start_of(x) for x in values}
        self.inputs = [start for x, start in self._starts.items() if not self._is_made_here(x)]

    def _sources(self, value: mlir.Value) -> list[mlir.Value]:
        """Repeating a position's arithmetic keeps what is known of its bounds and alignment."""
        op = mlir.producer(value)
        is_index = isinstance(value.type, ir.IndexType) and not self._host.has(value)
        if op is None or not is_index or not op.name.startswith("arith."):
            return [value]
        if op in self._scalar_ops:
            return []
        found = [x for operand in op.operands for x in self._sources(operand)]
        self._scalar_ops[op] = None
        return found

    def _is_made_here(self, array: mlir.Value) -> bool:
        """Whether a written array starts with nothing that the kernel cannot fill in itself."""
        source, placement = mlir.producer(self._starts[array]), self._placements.get(array)
        if source is None or placement is None or array not in self._written:
            return False
        covers = not placement.is_remote and all(
            x is None or (x.offset < x.width and self._end_of(x) >= size)
            for x, size in zip(placement.strides, shape_of(array), strict=True)
        )
        return source.name == "tensor.empty" or (covers and self._host.is_inline(source.results[0]))

    def _end_of(self, stride: Stride) -> int:
        last = stride.offset + stride.scale * (self._grid[stride.dim] - 1)
        return (last // stride.width + 1) * stride.width

    @property
    def _grid(self) -> list[int]:
        return [count.trips for _, count in self._loops if isinstance(count.trips, int)]

    def lower(self) -> Kernel:
        kinds = [loop.name for loop, _ in self._loops]
        free = [self._placements[x].exclusive_dims for x in self._written & self._placements.keys()]
        parallel = min([*free, [*kinds, "scf.for"].index("scf.for")])
        builder = Builder(self.op, self._chip, self._grid, len(kinds) - parallel)
        resident = Resident(builder, self._host, self._chip)
        with self.op.location, builder.body():
            endings = [self._open(resident, *pair) for pair in self._placements.items()]
            resident.run(list(self._scalar_ops))
            self._run(resident, [self.op], 0)
            for refs, target in filter(None, endings):
                kernel.copy(refs, target)
            for result in () if resident.donated else self.op.results:
                refs = builder.output(HbmArray.of(result))
                kernel.store(refs, resident[result], shape_of(result))
        return builder.kernel

    def _run(self, resident: Resident, ops: Sequence[mlir.Operation], dim: int) -> None:
        for op in ops:
            if dim < len(self._loops) and op == self._loops[dim][0]:
                count, block = self._loops[dim][1], mlir.body(op)
                assert isinstance(count.start, int)
                counter = add(multiply(resident.builder.steps[dim], count.step), count.start)
                resident.values[block.arguments[0]] = counter
                self._run(resident, mlir.operations(block)[:-1], dim + 1)
            else:
                resident.run([op])

    def _open(
        self, resident: Resident, value: mlir.Value, placement: Placement
    ) -> tuple[Sequence[mlir.Value], Sequence[mlir.Value]] | None:
        """Gives an array its refs. Returns what must be copied where at the end of each step."""
        builder, array = resident.builder, HbmArray.of(value)
        source = array._replace(key=self._starts[value])
        is_made_here, is_written = self._is_made_here(value), value in self._written
        if placement.is_remote:
            is_changed, source = is_written or value in self._updated, source._replace(space="any")
            refs = [] if is_made_here else builder.input(source, own=is_changed)
            if is_changed:
                key = value if is_written else self.op.result
                refs = builder.output(array._replace(key=key, space="any"), over=refs)
            table = resident.donated if value in self._updated else resident.values
            table[value] = Remote.of(builder, refs, array)
            return None
        if not isinstance(value.type, ir.MemRefType):
            return None
        spans = list(map(_span, placement.strides, array.shape))
        shape = placement.shape(array.shape)
        refs = [] if is_made_here else builder.input(source, spans, own=is_written)
        if is_written:
            given, refs = refs, builder.output(array, spans, over=refs if placement.dims else ())
            with kernel.when(self._is_first_visit(builder, placement)):
                if given:
                    kernel.copy(given, refs)
                elif (filler := self._host.inline(source.key)) is not None:
                    kernel.store(refs, filler, shape)
        # Rows of bfloat16 are packed in pairs, so they are reached in a wider copy.
        used = builder.scratch(shape, array.dtype) if array.dtype == BF16 else refs
        if used is not refs:
            kernel.copy(refs, used)
        whole = Buffer.whole(used, len(shape), array.dtype)
        window = Window(**vars(whole), follows=placement.strides, indices=builder.steps)
        resident.values[value] = window if placement.dims else whole
        return (used, refs) if is_written and used is not refs else None

    @staticmethod
    def _is_first_visit(builder: Builder, placement: Placement) -> Vregs:
        tests = [builder.is_first(len(placement.dims))]
        for stride in placement.strides:
            if stride and stride.width > stride.scale:
                within = compute("arith.remsi", _position(stride, builder.steps), stride.width)
                starts = compare("eq", within, 0), compare("eq", builder.steps[stride.dim], 0)
                tests.append(compute("arith.ori", *starts))
        return functools.reduce(both, tests)
