"""A product of a few rows by a matrix that lies along the sum, as in `x @ w.T`.

Packing would cost more than the arithmetic. So the right factor's formula is computed in registers,
in vectors along the sum, for a few columns at a time. Those lie far apart, so that each is a long
stream through memory: the processor fetches several streams half as fast again as one.
"""

import functools
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ....fusion import codes
from ....fusion.formulas import Node, Storage, cost, load, loads, stride_of
from ....fusion.indices import to_i64, unravel
from ....fusion.stages import Stage
from ....ir import dtypes, scf, symbolic
from ....ir.registers import Reg
from ....ir.symbolic import Index, ceildiv, is_nonnegative, minimum
from ...llvm import unit
from ...llvm.lanes import Lanes
from ...llvm.pointers import first_lanes, lane, shuffle, transposed
from ..runtime.microkernels import add_product
from . import factors, tasks

MOST_ROWS = 4
_COLUMNS = 4  # at a time
_FEWEST, _MOST = 16, 256  # columns in one piece of shared work
_UNROLLED = 8  # vectors of one column


@dataclass
class _Sums:
    """The sums of one row with a few columns."""

    stage: Stage
    left: Node
    right: Node
    columns: list[Index]

    def __post_init__(self) -> None:
        stage, right = self.stage, self.right
        self.lanes = unit.current().vector_bytes // right.dtype.itemsize
        if not is_nonnegative(_UNROLLED * self.lanes - stage.loops[-1]):
            self.lanes *= 2  # one vector for each column would wait for its own results
        # A scale of a whole block of integer codes multiplies that block's total.
        self.scale: Node | None = None
        self.scaled_loop = 0
        for rest, scale in codes.splits(right, stage.axes[-1]):
            if all(dtypes.is_integer(read.dtype) for read in loads(rest)):
                self.scale, self.right = scale, rest
                self.scaled_loop = codes.first_unscaled(stage, scale)

    def _each(self, place: Lanes, node: Node) -> list[Reg]:
        axis = self.stage.axes[self.stage.kept - 1]
        return [place.moved({axis: column})(node) for column in self.columns]

    def _zeros(self) -> list[Reg]:
        return [Reg.of(0, self.right.dtype, (self.lanes,))] * len(self.columns)

    def _terms(
        self, place: Lanes, at: Index, sums: list[Reg], mask: Reg | None = None
    ) -> list[Reg]:
        axis = self.stage.axes[-1]
        place = place.moved({axis: at}, axis=axis, count=self.lanes, mask=mask)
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
    threads = 1 if unit.frame().serial else unit.current().threads
    blocks = symbolic.maximum(ceildiv(n, _MOST * threads), 1) * threads
    width = symbolic.maximum(ceildiv(n, blocks * _COLUMNS) * _COLUMNS, _FEWEST)
    counts = (*batches, ceildiv(n, width))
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
        first, count = block * width, factors.part(n, block * width, width)
        gap = ceildiv(count, _COLUMNS) if count % _COLUMNS != 0 else count // _COLUMNS
        with scf.loop(0, gap) as step, scf.loop(0, m) as row:
            columns = [first + step + i * gap for i in range(_COLUMNS)]
            if count % _COLUMNS != 0:
                columns = [minimum(x, first + count - 1) for x in columns]
            place = outer.moved({row_axis: row})
            totals = _Sums(stage, left, right, columns).totals(place)
            for i, column in enumerate(columns):
                place.moved({column_axis: column}).store(stage.target, lane(totals, i))
        factors.finish(epilogue, (*batch, 0, first), (*[1] * len(batch), m, count))
