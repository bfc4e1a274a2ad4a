"""`table[ids]` for a table that is too large for VMEM. Prefetched ids place windows on it."""

import functools
import math
from dataclasses import dataclass

from ....ir import dtypes, mlir
from ..chips import Chip
from ..kernels import kernel
from ..kernels.builder import Builder
from ..kernels.host import Host
from ..kernels.kernel import HbmArray, Kernel, Point, Span, parts_of
from ..kernels.terms import Nest, shape_of
from ..registers import arithmetic, blocks, gathers
from ..registers.arithmetic import add, compute, multiply
from ..registers.blocks import LANES, Vregs
from ..registers.gathers import Line

_MOST_WORDS = 2**17  # of ids, which take half of the scalar memory
_MOST_GATHERS = 2**12
_COPIES = 6  # of a column of tiles that a gather in VMEM takes
_SHARE = 8  # of the budget, for one step's windows


@dataclass(frozen=True)
class Lookup:
    """A nest whose first loops count the entries taken from a table. The others copy an entry."""

    nest: Nest
    extract: mlir.Operation  # reads the table, in the body of the nest
    table: HbmArray
    entry: tuple[int, ...]  # the table's last sizes, or none if it gives single elements
    ids: list[HbmArray]

    @property
    def _counts(self) -> list[int]:
        return list(self.nest.extents[: len(self.nest.extents) - len(self.entry)])

    @property
    def rows(self) -> HbmArray:
        """The result, with the entries along one axis."""
        shape = (math.prod(self._counts), *(self.entry or [1]))
        return HbmArray((self.nest.op.result, "rows"), shape, self.table.dtype)

    def _block(self, budget: int) -> list[int]:
        """What a step computes: whole tiles of the result, with a window for each entry."""
        (count, *sizes), dtype = self.rows.shape, self.table.dtype
        height, *units = blocks.tile(len(sizes) + 1, dtype)
        for axis, unit in enumerate(units):
            while sizes[axis] > unit and _SHARE * height * blocks.footprint(sizes, dtype) > budget:
                sizes[axis] = blocks.round_up(-(-sizes[axis] // 2), unit)
        return [min(height, count), *sizes]

    def lower(self, host: Host, chip: Chip) -> Kernel:
        shape, table = self._block(chip.budget), self.table
        grid = [-(-size // block) for size, block in zip(self.rows.shape, shape, strict=True)]
        spans = [Span(block, 0, 1, dim) for dim, block in enumerate(shape)]
        indexed = len(table.shape) - len(self.entry)
        units = list(map(min, blocks.tile(len(table.shape), table.dtype)[:indexed], table.shape))
        builder = Builder(self.nest.op, chip, grid)

        def index(name: str, number: int, axis: int, point: Point) -> Vregs:
            """The tile that holds one of a step's entries, or its place in that tile."""
            at = add(multiply(point.steps[0], shape[0]), number)
            at = self._index(axis, arithmetic.minimum(at, self.rows.shape[0] - 1), point, host)
            return compute(name, arithmetic.bounded(at, 0, table.shape[axis] - 1), units[axis])

        def entry(number: int) -> Vregs:
            tile = [
                Span(unit, place=functools.partial(index, "arith.divsi", number, axis))
                for axis, unit in enumerate(units)
            ]
            refs = builder.input(table, [*tile, *spans[1 : 1 + len(self.entry)]])
            x = kernel.load(refs, table.dtype, len(table.shape))
            x = gathers.element(
                x, [index("arith.remsi", number, axis, builder.point) for axis in range(indexed)]
            )
            return x.relabelled(range(1, len(shape)))

        with self.nest.op.location, builder.body():
            for array in self.ids:
                builder.prefetch(array)
            found = list(map(entry, range(shape[0])))
            rows = blocks.concatenated(found, [[1, *shape[1:]]] * len(found), 0)
            kernel.store(builder.output(self.rows, spans), rows, shape)
        return builder.kernel

    def _index(self, axis: int, entry: Vregs, point: Point, host: Host) -> Vregs:
        """Where an entry is along one axis of the table, as the body of the nest computes it."""
        counts, op = self._counts, self.nest.op

        def counter(loop: int) -> Vregs:
            steps = compute("arith.divsi", entry, math.prod(counts[loop + 1 :]))
            return compute("arith.remsi", steps, counts[loop]) if loop else steps

        @functools.cache
        def value_of(value: mlir.Value) -> Vregs:
            inner, flat = mlir.producer(value), arithmetic.number(0)
            if constant := host.inline(value):
                return constant
            if inner is not None and inner.parent == op:
                if inner.name == "linalg.index":
                    return counter(mlir.attribute(inner, "dim"))
                return arithmetic.RULES[inner.name](inner, *map(value_of, inner.operands))
            if value.owner == mlir.body(op):
                access = self.nest.reads[value]
                for line, size in zip(access.lines, shape_of(value := access.tensor), strict=True):
                    assert line is not None
                    flat = add(multiply(flat, size), 0 if line.loop is None else counter(line.loop))
            return point.integer(HbmArray.of(value), flat)

        return value_of(self.extract.operands[1 + axis])


def find(nest: Nest, host: Host, chip: Chip) -> Lookup | None:
    """The nest as a lookup, if it only gathers from one array, and could not do that in VMEM."""
    if nest.op.name != "linalg.generic" or nest.reduced:
        return None
    block = mlir.body(nest.op)
    extract = mlir.producer(mlir.operations(block)[-1].operands[0])
    if extract is None or extract.name != "tensor.extract" or extract.parent != nest.op:
        return None
    table, lines = HbmArray.of(extract.operands[0]), nest.reads[extract.result].lines
    rank, kept = len(nest.extents), 0
    while kept < min(rank, len(lines)) and lines[-1 - kept] == Line(rank - 1 - kept):
        if nest.extents[-1 - kept] != table.shape[-1 - kept]:
            break
        kept += 1
    indexed, ids = len(lines) - kept, dict[mlir.Value, None]()

    @functools.cache
    def is_arithmetic(value: mlir.Value) -> bool:
        """Whether a value is made of the first counters and of integers, which become `ids`."""
        op = mlir.producer(value)
        if host.is_inline(value) or dtypes.kind(dtypes.dtype_of(value.type)) == "f":
            return host.is_inline(value)
        if op is not None and op.parent == nest.op:
            if op.name == "linalg.index":
                return bool(mlir.attribute(op, "dim") < rank - kept)
            return op.name in arithmetic.RULES and all(map(is_arithmetic, op.operands))
        access = nest.reads.get(value)
        ids[access.tensor if access else value] = None
        return not access or all(x is None or x < rank - kept for x in access.labels)

    units = [*blocks.tile(len(lines), table.dtype)[:indexed], *[LANES] * kept]
    axes = zip(lines, table.shape, units, strict=True)
    column = [size if line is None else min(size, unit) for line, size, unit in axes]
    is_large = None in lines and _COPIES * blocks.footprint(column, table.dtype) > chip.comfortable
    is_large |= nest.gather_ops > _MOST_GATHERS
    if not is_large or not all(map(is_arithmetic, list(extract.operands)[1 : 1 + indexed])):
        return None
    arrays = list(map(HbmArray.of, ids))
    if sum(math.prod(shape) for shape, _ in parts_of(arrays)) > _MOST_WORDS:
        return None
    return Lookup(nest, extract, table, table.shape[indexed:], arrays)
