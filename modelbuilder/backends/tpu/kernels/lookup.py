"""`table[ids]` for a table that is too large for VMEM. Prefetched ids place windows on its rows."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ....ir import mlir
from ..chips import Chip
from ..registers import arithmetic, blocks, gathers
from ..registers.arithmetic import add, compute, multiply
from ..registers.blocks import LANES, Vregs
from ..registers.gathers import Line
from . import gridded, kernel
from .builder import Builder
from .host import Host
from .kernel import HbmArray, Kernel, Point, Span
from .terms import Nest, shape_of

_MOST_IDS = 2**16  # which take half of the scalar memory, at two words each
_WIDEST = 16 * LANES  # of a window
_COPIES = 6  # of a column of tiles that a gather in VMEM takes


@dataclass(frozen=True)
class Lookup:
    nest: Nest
    extract: mlir.Operation  # reads the table, in the body of the nest
    table: HbmArray
    ids: HbmArray

    @property
    def rows(self) -> HbmArray:
        """The result, with the ids along one axis."""
        shape = (math.prod(self.ids.shape), *self.table.shape[1:])
        return HbmArray((self.nest.op.result, "rows"), shape, self.table.dtype)

    def lower(self, name: str, host: Host, chip: Chip) -> Kernel:
        """Each step fills one tile's height of the result, with a window for each of its rows."""
        count, *rest, width = self.rows.shape
        height = 1 if rest else blocks.tile_height(self.table.dtype)
        shape = [min(height, count), *rest, min(width, _WIDEST)]
        grid = [-(-count // shape[0]), -(-width // shape[-1])]
        builder = Builder(name, self.nest.op, chip, grid)
        others = [*map(Span, rest), Span(shape[-1], 0, 1, 1)]

        def row(point: Point, number: int) -> Vregs:
            at = arithmetic.minimum(add(multiply(point.steps[0], shape[0]), number), count - 1)
            index = self._evaluate(self.extract.operands[1], point.integer(self.ids, at), host)
            return arithmetic.bounded(index, 0, self.table.shape[0] - 1)

        def place(number: int) -> Callable[[Point], Vregs]:
            return lambda point: compute("arith.divsi", row(point, number), height)

        with self.nest.op.location, builder.body():
            builder.prefetch(self.ids)
            found = []
            for number in range(shape[0]):
                refs = builder.input(self.table, [Span(height, place=place(number)), *others])
                tile = kernel.load(refs, self.table.dtype, len(shape))
                within = compute("arith.remsi", row(builder.point, number), height)
                found.append(gathers.gather(tile, 0, within))
            rows = blocks.concatenated(found, [[1, *shape[1:]]] * len(found), 0)
            kernel.store(builder.output(self.rows, [Span(shape[0], 0, 1, 0), *others]), rows, shape)
        return builder.kernel

    def _evaluate(self, index: mlir.Value, given: Vregs, host: Host) -> Vregs:
        @functools.cache
        def value_of(value: mlir.Value) -> Vregs:
            if (op := mlir.producer(value)) is None:
                return given
            constant = gridded.inline(host, value)
            return constant or arithmetic.RULES[op.name](op, *map(value_of, op.operands))

        return value_of(index)


def find(nest: Nest, host: Host, chip: Chip) -> Lookup | None:
    """The nest as a lookup, if it takes whole rows of a large table, at one array of ids."""
    if nest.op.name != "linalg.generic" or nest.reduced or len(nest.accesses) != 2:
        return None
    (ids, table), block = nest.accesses, mlir.body(nest.op)
    extract = mlir.producer(mlir.operations(block)[-1].operands[0])
    shape, result = shape_of(table.tensor), shape_of(nest.op.result)
    first = len(result) - len(shape) + 1  # the loop of the table's second axis
    if extract is None or extract.name != "tensor.extract" or len(shape) < 2 or first < 0:
        return None
    loops = [line.loop if line else -1 for line in ids.lines if line != Line(None)]
    is_plain = table.lines == (None, *map(Line, range(first, len(result))))
    is_plain &= loops == [loop for loop in range(first) if result[loop] > 1]
    is_plain &= result[first:] == shape[1:] and math.prod(shape_of(ids.tensor)) <= _MOST_IDS

    def is_arithmetic(value: mlir.Value) -> bool:
        if (op := mlir.producer(value)) is None:
            return value == block.arguments[0]
        is_inner = op.parent == nest.op and op.name in arithmetic.RULES
        return host.is_inline(value) or (is_inner and all(map(is_arithmetic, op.operands)))

    lookup = Lookup(nest, extract, HbmArray.of(table.tensor), HbmArray.of(ids.tensor))
    column = [shape[0], *(min(size, LANES) for size in shape[1:])]
    is_large = _COPIES * blocks.footprint(column, lookup.table.dtype) > chip.comfortable
    return lookup if is_plain and is_large and is_arithmetic(extract.operands[1]) else None
