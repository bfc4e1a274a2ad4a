"""A product of a few rows by a matrix that lies along the sum, as in `x @ w.T`.

Packing would cost more than the arithmetic. So the right factor's formula is computed in registers,
in vectors along the sum, for a few columns at a time.
"""

import functools
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from ....fusion.formulas import Apply, Load, Node, Storage, cost, load, loads, stride_of
from ....fusion.indices import to_i64, unravel
from ....fusion.stages import Stage
from ....ir import scf, symbolic
from ....ir.registers import Reg
from ....ir.symbolic import Index, ceildiv, is_nonnegative, minimum
from ...llvm import unit
from ...llvm.lanes import Lanes
from ...llvm.pointers import ALIGNMENT, first_lanes, shuffle, transposed
from ..runtime.microkernels import add_product
from . import factors, tasks

MOST_ROWS = 4
_COLUMNS = 4  # at a time
_BLOCK = 32  # columns in one piece of shared work
_UNROLLED = 8  # vectors of one column
_AHEAD = 2048  # bytes that are fetched early


@dataclass
class _Sums:
    """The sums of one row with a few columns."""

    stage: Stage
    left: Node
    right: Node
    columns: list[Index]
    _fetched: set[Index] = field(default_factory=set)

    def __post_init__(self) -> None:
        stage, right = self.stage, self.right
        self.lanes = unit.current().vector_bytes // right.dtype.itemsize
        if not is_nonnegative(_UNROLLED * self.lanes - stage.loops[-1]):
            self.lanes *= 2  # one vector for each column would wait for its own results
        # A scale that holds for a whole block of the sum multiplies that block's total.
        self.scale: Node | None = None
        self.scaled_loop = 0
        if isinstance(right, Apply) and right.operation.name in ("arith.mulf", "arith.muli"):
            scale, rest = sorted(right.inputs, key=lambda x: stage.axes[-1] in x.axes)
            if stage.axes[-1] not in scale.axes:
                used = (loop + 1 for loop, axis in enumerate(stage.axes) if axis in scale.axes)
                self.scale, self.right, self.scaled_loop = scale, rest, max(stage.kept, *used, 0)

    def _each(self, place: Lanes, node: Node) -> list[Reg]:
        axis = self.stage.axes[self.stage.kept - 1]
        return [place.moved({axis: column})(node) for column in self.columns]

    def _zeros(self) -> list[Reg]:
        return [Reg.of(0, self.right.dtype, (self.lanes,))] * len(self.columns)

    def _prefetch(self, place: Lanes, read: Load) -> None:
        """Fetches in the order of memory, taking the columns to lie one after another."""
        stage, size = self.stage, read.dtype.itemsize
        first = {stage.axes[stage.kept - 1]: self.columns[0]}
        corner = place.moved(first | dict.fromkeys(stage.axes[stage.kept :], 0))
        here, start = (
            symbolic.substitute(read.offset, x.point) for x in (place.moved(first), corner)
        )
        span = _COLUMNS * stride_of(read.offset, stage.axes[stage.kept - 1])
        for ahead in range(0, _COLUMNS * self.lanes * size, ALIGNMENT):
            offset = _COLUMNS * (here - start) * size + ahead
            if offset % ALIGNMENT == 0 and offset not in self._fetched:
                self._fetched.add(offset)
                (corner.address(read) + (span + (offset + _AHEAD) // size)).prefetch()

    def _terms(
        self, place: Lanes, at: Index, sums: list[Reg], mask: Reg | None = None
    ) -> list[Reg]:
        axis = self.stage.axes[-1]
        place = place.moved({axis: at}, axis=axis, count=self.lanes, mask=mask)
        for read in loads(self.right):
            if not read.inputs and stride_of(read.offset, axis) == 1:
                self._prefetch(place, read)
        left = place(self.left)
        pairs = list(zip(self._each(place, self.right), sums, strict=True))
        if mask is None:
            return [add_product(left, right, total) for right, total in pairs]
        return [mask.select(add_product(left, right, total), total) for right, total in pairs]

    def _unscaled(self, loop: int, place: Lanes, sums: list[Reg]) -> list[Reg]:
        stage = self.stage
        is_last, size = loop == len(stage.loops) - 1, stage.loops[loop]
        step = self.lanes if is_last else 1
        whole, rest = size // step * step, size % step

        def body(at: Index, sums: list[Reg]) -> list[Reg]:
            if is_last:
                return self._terms(place, at, sums)
            return self._from(loop + 1, place.moved({stage.axes[loop]: at}), sums)

        vectors = symbolic.product(stage.loops[loop:-1]) * ceildiv(stage.loops[-1], self.lanes)
        if isinstance(whole, int) and is_nonnegative(_UNROLLED - vectors):
            sums = functools.reduce(lambda x, at: body(at, x), range(0, whole, step), sums)
        else:
            sums = scf.fold(0, whole, step, sums, body)
        if rest == 0:
            return sums
        with_rest = functools.partial(self._terms, place, whole, sums, first_lanes(rest, step))
        return scf.choose(to_i64(rest) > 0, with_rest, lambda: sums, sums)

    def _from(self, loop: int, place: Lanes, sums: list[Reg]) -> list[Reg]:
        """Adds the terms of `loop` and those inside it."""
        if self.scale is None or loop != self.scaled_loop:
            return self._unscaled(loop, place, sums)
        parts = self._unscaled(loop, place, self._zeros())
        scales = (x.broadcast((self.lanes,)) for x in self._each(place, self.scale))
        return list(map(add_product, parts, scales, sums))

    def totals(self, place: Lanes) -> Reg:
        """A lane for each column."""
        sums, lanes = self._from(self.stage.kept, place, self._zeros()), self.lanes
        while lanes > _COLUMNS:
            lanes //= 2
            halves = range(lanes), range(lanes, 2 * lanes)
            sums = [shuffle(x, x, halves[0]) + shuffle(x, x, halves[1]) for x in sums]
        if lanes < _COLUMNS:
            sums = [shuffle(x, x.like(0), range(_COLUMNS)) for x in sums]
        return functools.reduce(operator.add, transposed(sums))


def emit(stage: Stage, epilogue: Sequence[Stage]) -> None:
    """Emits a product of at most `MOST_ROWS` rows, which has one loop of columns."""
    *batches, m, n = stage.loops[: stage.kept]
    *batch_axes, row_axis, column_axis = stage.axes[: stage.kept]
    left, right = stage.value.inputs
    box = {row_axis: m, **dict(list(zip(stage.axes, stage.loops, strict=True))[stage.kept :])}
    is_ready = factors.is_matrix(left, {}) and stride_of(left.indices[0], stage.axes[-1]) == 1
    counts = (*batches, ceildiv(n, _BLOCK))
    work = symbolic.product(stage.loops) * min(cost(right) + 2, 6) // 16
    with tasks.parallel(symbolic.product(counts), work) as share, ExitStack() as stack:
        stack.enter_context(tasks.serially())
        room = None if is_ready else stack.enter_context(tasks.scratch(left.dtype, *box.values()))
        *batch, block = unravel(stack.enter_context(scf.loop(*share)), counts)
        outer = Lanes(dict(zip(batch_axes, batch, strict=True)))
        if room:
            strides = symbolic.row_major_strides(tuple(box.values()))
            factors.compute(left, outer.point, box, room, strides)
            offset = symbolic.dot((axis.poly for axis in box), strides)
            left = load(Storage(left.dtype, (), pointer=room), offset)
        first, count = block * _BLOCK, factors.part(n, block * _BLOCK, _BLOCK)
        with scf.loop(first, first + count, _COLUMNS) as column, scf.loop(0, m) as row:
            columns, mask = [column + i for i in range(_COLUMNS)], None
            if n % _COLUMNS != 0:
                columns = [minimum(x, n - 1) for x in columns]
                mask = first_lanes(minimum(n - column, _COLUMNS), _COLUMNS)
            place = outer.moved({row_axis: row})
            totals = _Sums(stage, left, right, columns).totals(place)
            place.moved({column_axis: column}).address(stage.target).store(totals, mask=mask)
        factors.finish(epilogue, (*batch, 0, first), (*[1] * len(batch), m, count))
