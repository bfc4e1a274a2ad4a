"""The inner routines of a matrix product, generated once for each dtype and vector width.

The right-hand matrix is cut into panels, each as wide as the register tile. A strip of a few rows
is multiplied by one panel after another, with the whole tile of sums held in registers.
"""

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....fusion.codes import SHORTEST_BLOCK
from ....ir import scf, symbolic
from ....ir.dtypes import I32, I64, DType
from ....ir.registers import Reg
from ....ir.symbolic import Index, Shape, from_reg
from ...llvm import unit
from ...llvm.functions import define
from ...llvm.pointers import (
    ALIGNMENT,
    Pointer,
    compiler_barrier,
    first_lanes,
    lane,
    stack,
    transposed,
    variable,
)
from ...llvm.scalars import multiply_add
from ...llvm.target import MAX_DEPTH
from .instructions import DOTS, Dot

_MOST_BLOCKS = 4 * MAX_DEPTH // SHORTEST_BLOCK


@dataclass(frozen=True)
class Tile:
    """The register tile: `rows` by `vectors` accumulators of `lanes` each.

    With `dot`, each element of the factors is a word that holds several steps of the sum. If its
    sums are integers and `dtype` is not, each block of the sum is scaled and added as floats.
    """

    dtype: DType
    lanes: int
    vectors: int
    dot: Dot | None = None
    rows: int = 6

    @staticmethod
    def of(dtype: DType, vector_bytes: int, dot: Dot | None = None) -> "Tile":
        # Three quarters of the registers hold sums, and the rest hold operands.
        vectors = unit.current().target.registers // 8
        return Tile(dtype, vector_bytes // dtype.itemsize, vectors, dot)

    @staticmethod
    def named(library: str) -> "Tile":
        _, *kinds, width = library.split("_")
        dot = DOTS.get(kinds[0])
        return Tile.of(dot.sums if dot and not kinds[1:] else np.dtype(kinds[-1]), int(width), dot)

    @property
    def is_scaled(self) -> bool:
        return self.dot is not None and self.dot.sums != self.dtype

    def multiply_add(self, a: Reg, b: Reg, total: Reg) -> Reg:
        return self.dot.add(a, b, total) if self.dot else add_product(a, b, total)

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors

    @property
    def library(self) -> str:
        kind = (self.dot or self.dtype).name + f"_{self.dtype.name}" * self.is_scaled
        return f"matmul_{kind}_{self.lanes * self.dtype.itemsize}"

    def symbol(self, routine: str) -> str:
        return f"mb_{self.library}_{routine}"


def add_product(a: Reg, b: Reg, total: Reg) -> Reg:
    return multiply_add(a, b, total) if a.kind == "f" else a * b + total


def emit_library(tile: Tile) -> None:
    _emit_pack(tile)
    _emit_strip(tile)


def _emit_pack(tile: Tile) -> None:
    """pack(source, depth, columns, depth stride, column stride, panels)"""
    with define(tile.symbol("pack"), None, [Pointer, I64, I64, I64, I64, Pointer]) as arguments:
        source, panels = arguments[0].of(tile.dtype), arguments[-1].of(tile.dtype)
        depth, columns = (from_reg(x, low=0) for x in arguments[1:3])
        down, across = map(from_reg, arguments[3:5])
        lanes, width = tile.lanes, tile.columns

        def place(k: Index, column: Index) -> Pointer:
            return panels + (column // width * width * depth + k * width + column % width)

        # Whole vectors go by the fastest way that the strides allow; `done` is how far that got.
        done_depth, done_columns = variable(0), variable(0)
        with scf.when(arguments[4].eq(1)):
            whole = columns // width
            with scf.loop(0, depth) as k, scf.loop(0, whole) as panel:
                row = (source + (k * down + panel * width)).load(width)
                (panels + (panel * depth + k) * width).store(row)
            done_depth[0], done_columns[0] = depth, whole * width
        with scf.when(arguments[4].ne(1) & arguments[3].eq(1)):
            deep, wide = depth // lanes * lanes, columns // lanes * lanes
            with scf.loop(0, wide, lanes) as column, scf.loop(0, deep, lanes) as k:
                square = [(source + ((column + i) * across + k)).load(lanes) for i in range(lanes)]
                for i, row in enumerate(transposed(square)):
                    (place(k, column) + i * width).store(row)
            done_depth[0], done_columns[0] = deep, wide
        with scf.loop(0, columns, lanes) as column:
            mask = first_lanes(symbolic.minimum(columns - column, lanes), lanes)
            first = (done_columns[0] > unit.to_i64(column)).select(done_depth[0], 0)
            for is_dense, stride in ((arguments[4].eq(1), 1), (arguments[4].ne(1), across)):
                with scf.when(is_dense), scf.loop(from_reg(first, low=0), depth) as k:
                    row = (source + (k * down + column * stride)).load(lanes, stride, mask)
                    place(k, column).store(row)


class _Scales(NamedTuple):
    left: Pointer  # of (rows, blocks)
    right: Pointer  # of (blocks, columns)
    columns: Index


@dataclass(frozen=True)
class _Strip:
    tile: Tile
    blocks: Index  # one, unless there are scales
    depth: Index  # of each
    a: Pointer
    a_stride: Index
    b: Pointer
    b_stride: Index  # from one step of the sum to the next
    panel_stride: Index
    c: Pointer
    c_stride: Index
    accumulate: Reg
    starts: Pointer | None  # for each block and row, what its sums begin at, if not zero
    scales: _Scales | None

    def multiply(self, rows: int, column: Index, count: int, mask: Reg | None = None) -> None:
        """One tile of `rows` by `count` vectors. `mask` is for the last of them.

        It starts at the edge of a panel, or else stays inside one.
        """
        tile, lanes = self.tile, self.tile.lanes
        # Each row keeps a register, or LLVM would spend instructions deriving one from another.
        a_rows = [(self.a + i * self.a_stride).opaque() for i in range(rows)]
        first = self.b + (column // tile.columns * self.panel_stride + column % tile.columns)
        b_columns = [
            first + (j // tile.vectors * self.panel_stride + j % tile.vectors * lanes)
            for j in range(count)
        ]
        masks = [*[None] * (count - 1), mask]
        corners = [self.c + (i * self.c_stride + column) for i in range(rows)]
        # The side with fewer registers is loaded first, and the other streams past it.
        cells = sorted(itertools.product(range(rows), range(count)), key=lambda x: x[rows < count])
        # Each panel also fetches one row of the next strip.
        upcoming = self.a + (rows + column // tile.columns % rows) * self.a_stride

        def step(k: Index, sums: list[Reg]) -> list[Reg]:
            @functools.cache
            def left(i: int) -> Reg:
                return a_rows[i][k].broadcast((lanes,))

            @functools.cache
            def right(j: int) -> Reg:
                return (b_columns[j] + k * self.b_stride).load(lanes, mask=masks[j])

            return [
                tile.multiply_add(left(i), right(j), x)
                for (i, j), x in zip(cells, sums, strict=True)
            ]

        def two_steps(k: Index, sums: list[Reg]) -> list[Reg]:
            # With more steps, or without the barrier, LLVM loads ahead and spills registers.
            (upcoming + k).prefetch()
            sums = step(k, sums)
            compiler_barrier()
            return step(k + 1, sums)

        def summed(block: Index) -> list[Reg]:
            sums = [Reg.of(0, tile.dot.sums if tile.dot else tile.dtype, (lanes,))] * len(cells)
            if self.starts:
                sums = [self.starts[block * tile.rows + i].broadcast((lanes,)) for i, _ in cells]
            begin = rest = block * self.depth
            if rows == tile.rows and mask is None:
                sums = scf.fold(begin, rest := begin + self.depth // 2 * 2, 2, sums, two_steps)
            sums = scf.fold(rest, begin + self.depth, 1, sums, step)
            return list(map(tile.dot.finished, sums)) if tile.dot else sums

        def with_scaled(block: Index, totals: list[Reg]) -> list[Reg]:
            assert self.scales
            (left, right, stride), sums = self.scales, summed(block)
            right += block * stride + column
            across = [(right + j * lanes).load(lanes, mask=masks[j]) for j in range(count)]
            down = [left[i * self.blocks + block].broadcast((lanes,)) for i in range(rows)]
            return [
                multiply_add(x.cast(tile.dtype), down[i] * across[j], total)
                for (i, j), x, total in zip(cells, sums, totals, strict=True)
            ]

        def added() -> list[Reg]:
            old = [(corners[i] + j * lanes).load(lanes, mask=masks[j]) for i, j in cells]
            return list(map(operator.add, sums, old))

        lines = {*range(0, count * lanes, ALIGNMENT // tile.dtype.itemsize), count * lanes - 1}
        for corner, ahead in itertools.product(corners, lines):
            (corner + ahead).prefetch()
        zeros = [Reg.of(0, tile.dtype, (lanes,))] * len(cells)
        sums = scf.fold(0, self.blocks, 1, zeros, with_scaled) if self.scales else summed(0)
        totals = scf.choose(self.accumulate, added, lambda: sums, sums)
        for (i, j), total in zip(cells, totals, strict=True):
            (corners[i] + j * lanes).store(total, mask=masks[j])

    def sweep(self, rows: int, columns: Index) -> None:
        """All the columns. Few rows leave registers free, so they take several panels at once."""
        tile, lanes = self.tile, self.tile.lanes
        widest = min(tile.rows // rows, 8 // tile.vectors // min(rows, 2))
        start: Index = 0
        for panels in sorted({widest, 1}, reverse=True):
            span = panels * tile.columns
            count = (columns - start) // span
            with scf.loop(0, count) as number:
                self.multiply(rows, start + number * span, panels * tile.vectors)
            start += count * span
        if rows == tile.rows:  # two vectors keep the multipliers busy, where one does not
            pairs = symbolic.relu(columns - start + lanes - 1) // (2 * lanes)
            with scf.loop(start, start + pairs * 2 * lanes, 2 * lanes) as column:
                self.multiply(rows, column, 2, first_lanes(columns - column - lanes, lanes))
            start += pairs * 2 * lanes
        with scf.loop(start, columns, lanes) as column:
            self.multiply(rows, column, 1, first_lanes(columns - column, lanes))


def _copy_strip(tile: Tile, strip: Pointer, source: Pointer, shape: Shape, strides: Shape) -> None:
    """Copies a few rows that are not contiguous, such as those of a transposed matrix."""
    (rows, depth), (down, along) = shape, strides
    done, side = variable(0), 8
    with scf.when(unit.to_i64(down).eq(1) & unit.to_i64(rows).eq(tile.rows)):
        mask = first_lanes(tile.rows, side)
        with scf.loop(0, depth // side * side, side) as k:
            square = [(source + (k + i) * along).load(side, mask=mask) for i in range(side)]
            for i, row in enumerate(transposed(square)[: tile.rows]):
                (strip + (i * depth + k)).store(row)
        done[0] = depth // side * side
    with scf.loop(from_reg(done[0]), depth) as k, scf.loop(0, rows) as r:
        strip[r * depth + k] = source[r * down + k * along]


def _corrections(
    tile: Tile, a: Pointer, stride: Index, rows: Index, blocks: Index, depth: Index
) -> Pointer:
    """For each block and row, minus what the offset of the right factor adds to its sums."""
    starts = stack(I32, tile.rows * (_MOST_BLOCKS if tile.is_scaled else 1))
    lanes = min(tile.lanes, 8) if tile.is_scaled else tile.lanes
    assert tile.dot
    offsets = tile.dot.offsets(lanes)
    with scf.loop(0, rows) as i, scf.loop(0, blocks) as block:

        def step(k: Index, sums: list[Reg]) -> list[Reg]:
            place = a + (i * stride + block * depth + k)
            words = place.load(lanes, mask=first_lanes(depth - k, lanes))
            return [tile.multiply_add(words, offsets, sums[0])]

        (sums,) = scf.fold(0, depth, lanes, [offsets.like(0)], step)
        sums = tile.dot.finished(sums)
        total = functools.reduce(operator.add, (lane(sums, j) for j in range(lanes)))
        starts[block * tile.rows + i] = tile.dot.start(total)
    return starts


def _emit_strip(tile: Tile) -> None:
    """strip(a, b, c, rows, columns, depth, a's two strides, b's two, c's, accumulate)

    A scaled tile also takes a's scales, b's, and the number of blocks.
    """
    types = [*[Pointer] * 3, *[I64] * 9, *[Pointer, Pointer, I64] * tile.is_scaled]
    with define(tile.symbol("strip"), None, types) as arguments:
        a, b, c = (pointer.of(tile.dtype) for pointer in arguments[:3])
        rows, columns, depth = (from_reg(x, low=0) for x in arguments[3:6])
        a_stride, a_step, b_stride, panel_stride, c_stride = map(from_reg, arguments[6:11])
        # The tile walks along rows of `a`, so rows that are not contiguous are copied first.
        copy, left, left_stride = (
            stack(tile.dtype, tile.rows * MAX_DEPTH),
            variable(a),
            variable(a_stride),
        )
        with scf.when(arguments[7].ne(1)):
            _copy_strip(tile, copy, a, (rows, depth), (a_stride, a_step))
            left[0], left_stride[0] = copy, depth
        a, a_stride = left.follow(0, tile.dtype), from_reg(left_stride[0])
        blocks: Index = 1
        scales = starts = None
        if tile.is_scaled:
            blocks = from_reg(arguments[14], low=0)
            depth = from_reg(unit.to_i64(depth // blocks), low=0)
            scales = _Scales(arguments[12].of(tile.dtype), arguments[13].of(tile.dtype), columns)
        if tile.dot and tile.dot.offset:
            starts = _corrections(tile, a, a_stride, rows, blocks, depth)
        strip = _Strip(
            tile, blocks, depth, a, a_stride, b, b_stride, panel_stride, c, c_stride,
            arguments[11].ne(0), starts, scales,
        )  # fmt: skip
        for count in range(1, tile.rows + 1):
            with scf.when(arguments[3].eq(count)):
                strip.sweep(count, columns)
