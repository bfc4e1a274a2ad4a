"""A product of a few rows by a matrix that lies along the sum, as in `x @ w.T`.

Packing would cost more than the arithmetic. So the right factor's formula is computed in registers,
in vectors along the sum, for a few columns at a time. Those lie far apart, so that each is a long
stream through memory: the processor fetches several streams half as fast again as one.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from ....fusion import codes
from ....fusion.formulas import Node, Storage, can_merge, cost, load, loads, stride_of
from ....fusion.indices import to_i64, unravel
from ....fusion.stages import Stage
from ....ir import dtypes, scf, symbolic
from ....ir.dtypes import I32
from ....ir.registers import Reg
from ....ir.symbolic import Index, Symbol, ceildiv, is_nonnegative, minimum
from ...llvm import unit
from ...llvm.lanes import Lanes
from ...llvm.pointers import Pointer, first_lanes, lane, shuffle, transposed
from ..runtime.microkernels import add_product
from . import factors, tasks
from .blocks import Product
from .factors import Box

MOST_ROWS = 4
_COLUMNS = 4  # at a time
_FEWEST, _MOST = 16, 256  # columns in one piece of shared work
_UNROLLED = 8  # vectors of one column

# For a row and some columns, a vector for each whose lanes add up to its result.
Sums = Callable[[Lanes, list[Index]], list[Reg]]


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

    def sums(self, place: Lanes) -> list[Reg]:
        return self._from(self.stage.kept, place, self._zeros())


def _of_floats(product: Product, outer: Lanes, stack: ExitStack) -> Sums:
    stage, (left, right) = product.stage, product.stage.value.inputs
    if not factors.is_matrix(left, {}) or stride_of(left.indices[0], stage.axes[-1]) != 1:
        left = _stored(left, outer, {product.row_axis: product.m, **product.depth}, stack)
    return lambda place, columns: _Sums(stage, left, right, columns).sums(place)


def _stored(factor: Node, outer: Lanes, box: Box, stack: ExitStack) -> Node:
    room = stack.enter_context(tasks.scratch(factor.dtype, *box.values()))
    factors.compute(factor, outer.point, box, room, strides := factors.strides_of(box))
    offset = symbolic.dot((axis.poly for axis in box), strides)
    return load(Storage(factor.dtype, (), pointer=room), offset)


def _fixed_depth(product: Product) -> dict[Symbol, int]:
    return {axis: size for axis, size in product.depth.items() if isinstance(size, int)}


def _takes_codes(product: Product) -> bool:
    """Whether a vector of the right factor's codes is the last loop of whole blocks of them."""
    depth = _fixed_depth(product)
    if not product.scales or len(product.scaled(depth)) != 1 or depth != product.depth:
        return False
    (block, count), *middle, (axis, run) = depth.items()
    if run % product.group or product.tile.lanes * product.group % run:
        return False
    is_short = math.prod(size for _, size in middle) <= _UNROLLED
    return is_short and can_merge([product.b], [block, axis], (count, run))


def _of_codes(product: Product, outer: Lanes, stack: ExitStack) -> Sums:
    """With integer dot products."""
    tile, dot, (column_axis,) = product.tile, product.tile.dot, product.columns
    assert dot
    (block, blocks), *others, (axis, run) = _fixed_depth(product).items()
    middle, together = dict(others), tile.lanes * product.group // run  # blocks in a vector
    box = {product.row_axis: product.m, **middle, block: blocks, axis: run}
    left = _stored(product.a, outer, box, stack)
    parts = [dict(zip(middle, part, strict=True)) for part in np.ndindex(*middle.values())]

    def words(place: Lanes, node: Node, count: int) -> list[Reg]:
        places = (place.moved({**x, axis: 0}, axis=axis, count=count * run) for x in parts)
        return [_spread(x(node), 1, together * run) for x in places]

    def scales(place: Lanes, node: Node, count: int) -> Reg:
        scales = place.moved({}, axis=block, count=count)(node)
        return _spread(scales, run // product.group, tile.lanes)

    def summed(left: list[Reg], right: list[Reg], total: Reg) -> Reg:
        for a, b in zip(left, right, strict=True):
            total = dot.add(a, b, total)
        return dot.finished(total)

    def over_blocks(place: Lanes, sums: list[Reg], step: Callable[..., list[Reg]]) -> list[Reg]:
        def at(first: Index, sums: list[Reg], count: int = together) -> list[Reg]:
            slot = (place.point[product.row_axis] * vectors + first // together) * 2 * tile.lanes
            return step(place.moved({block: first}), count, notes + slot, sums)

        whole, rest = blocks // together * together, blocks % together
        sums = scf.fold(0, whole, together, sums, at)
        return at(whole, sums, rest) if rest else sums

    def note(place: Lanes, count: int, room: Pointer, _: list[Reg]) -> list[Reg]:
        start, a = Reg.of(0, I32, (tile.lanes,)), words(place, left, count)
        if dot.offset:
            start = dot.start(summed(a, [dot.offsets(tile.lanes)] * len(a), start))
        room.store(scales(place, product.scales[0], count))
        (room + tile.lanes).of(I32).store(start)
        return []

    # For each vector of the left factor: its scales, and what its sums begin at.
    vectors = ceildiv(blocks, together)
    notes = stack.enter_context(tasks.scratch(tile.dtype, product.m, vectors, 2 * tile.lanes))
    with scf.loop(0, product.m) as row:
        over_blocks(outer.moved({product.row_axis: row}), [], note)

    def sums(place: Lanes, columns: list[Index]) -> list[Reg]:
        def add(place: Lanes, count: int, room: Pointer, totals: list[Reg]) -> list[Reg]:
            a, scale = words(place, left, count), room.load(tile.lanes)
            start = (room + tile.lanes).of(I32).load(tile.lanes)
            places = [place.moved({column_axis: column}) for column in columns]
            exact = (summed(a, words(x, product.b, count), start).cast(tile.dtype) for x in places)
            both = (scale * scales(x, product.scales[1], count) for x in places)
            return list(map(add_product, exact, both, totals))

        return over_blocks(place, [Reg.of(0, tile.dtype, (tile.lanes,))] * len(columns), add)

    return sums


def _spread(x: Reg, times: int, lanes: int) -> Reg:
    """Each lane of `x` so many times, and then zeros."""
    return shuffle(x, x.like(0), [min(i // times, x.shape[0]) for i in range(lanes)])


def _totals(sums: list[Reg]) -> Reg:
    """A lane for each of `sums`."""
    (lanes,) = sums[0].shape
    while lanes > _COLUMNS:
        lanes //= 2
        halves = range(lanes), range(lanes, 2 * lanes)
        sums = [shuffle(x, x, halves[0]) + shuffle(x, x, halves[1]) for x in sums]
    return functools.reduce(operator.add, transposed([_spread(x, 1, _COLUMNS) for x in sums]))


def emit(product: Product, epilogue: Sequence[Stage]) -> None:
    """Emits a product of at most `MOST_ROWS` rows, which has one loop of columns."""
    stage = product.stage
    *batches, m, n = stage.loops[: stage.kept]
    *batch_axes, row_axis, column_axis = stage.axes[: stage.kept]
    threads = 1 if unit.frame().serial else unit.current().threads
    blocks = symbolic.maximum(ceildiv(n, _MOST * threads), 1) * threads
    width = symbolic.maximum(ceildiv(n, blocks * _COLUMNS) * _COLUMNS, _FEWEST)
    counts = (*batches, ceildiv(n, width))
    work = symbolic.product(stage.loops) * min(cost(stage.value.inputs[1]) + 2, 6) // 16
    with tasks.parallel(symbolic.product(counts), work) as share, ExitStack() as stack:
        stack.enter_context(tasks.serially())
        *batch, block = unravel(stack.enter_context(scf.loop(*share)), counts)
        outer = Lanes(dict(zip(batch_axes, batch, strict=True)))
        sums = (_of_codes if _takes_codes(product) else _of_floats)(product, outer, stack)
        first, count = block * width, factors.part(n, block * width, width)
        gap = ceildiv(count, _COLUMNS) if count % _COLUMNS != 0 else count // _COLUMNS
        with scf.loop(0, gap) as step, scf.loop(0, m) as row:
            columns = [first + step + i * gap for i in range(_COLUMNS)]
            if count % _COLUMNS != 0:
                columns = [minimum(x, first + count - 1) for x in columns]
            place = outer.moved({row_axis: row})
            totals = _totals(sums(place, columns))
            for i, column in enumerate(columns):
                place.moved({column_axis: column}).store(stage.target, lane(totals, i))
        factors.finish(epilogue, (*batch, 0, first), (*[1] * len(batch), m, count))
