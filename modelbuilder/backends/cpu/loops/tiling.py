"""The blocked loops of a matrix product, around the register tile.

For each block of the result, shared among threads, and each block of the sum: pack that part of the
right-hand matrix, which then stays in L2, and multiply one strip of rows after another by it. After
the last block of the sum, the epilogue runs on each strip while that is still in L1.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ....fusion.formulas import Load, stride_of
from ....fusion.indices import unravel
from ....fusion.stages import Stage
from ....ir import scf, symbolic
from ....ir.registers import Reg
from ....ir.symbolic import Index, Shape, ceildiv, is_nonnegative, maximum, minimum
from ...llvm import constants, unit
from ...llvm.lanes import Lanes
from ...llvm.pointers import Pointer, call
from ...llvm.unit import to_i64
from ..runtime.microkernels import Tile
from . import pointwise, tasks

_DEPTH = 512
_PACKED_BYTES = 256 * 1024  # half of a small L2
_MOST_ROWS, _MOST_COLUMNS = 1026, 512  # in a block
_FEWEST_ROWS = 48  # with fewer, packing the same columns again would show
_FEWEST_PANELS = 4  # with fewer, reading the same rows again would
_UNPACKED_DEPTH = 32  # few enough rows for the processor's prefetcher to follow


class _Panels(NamedTuple):
    """Where the tile finds a block of the right-hand matrix."""

    start: Pointer
    depth_stride: Index | Reg
    panel_stride: Index | Reg


def _even_blocks(size: Index, count: Index, multiple: int) -> Index:
    """The size of each of about `count` blocks."""
    return maximum(ceildiv(ceildiv(size, multiple), count), 1) * multiple


def _block_sizes(loops: Shape, tile: Tile) -> tuple[Index, Index, Index]:
    """How many rows, columns and steps of the sum go into one block."""
    *batches, m, n, k = loops
    schedule, threads = unit.current().schedule, unit.current().threads
    if unit.frame().serial or is_nonnegative(symbolic.product(batches) - 4 * threads):
        threads = 1
    deepest = schedule.tile_k or _DEPTH
    depth = _even_blocks(k, maximum(ceildiv(k, deepest), 1), 1)
    fits = _PACKED_BYTES // tile.dtype.itemsize // (depth if isinstance(depth, int) else deepest)
    widest = max((schedule.tile_n or min(fits, _MOST_COLUMNS)) // tile.columns, 1) * tile.columns
    down = maximum(ceildiv(m, schedule.tile_m or _MOST_ROWS), 1)
    across = maximum(ceildiv(n, widest), 1)
    # Cutting columns packs nothing twice, but it balances only if they make enough whole panels.
    panels, wanted = ceildiv(n, tile.columns), ceildiv(across, threads) * threads
    fewest = _FEWEST_PANELS if panels % wanted == 0 else 4 * _FEWEST_PANELS
    if is_nonnegative(panels - fewest * wanted):
        across = wanted
    else:
        balanced = ceildiv(ceildiv(down * across, threads) * threads, across)
        down = minimum(balanced, maximum(down, m // _FEWEST_ROWS))
        across = maximum(across, ceildiv(threads, down))
    return _even_blocks(m, down, tile.rows), _even_blocks(n, across, tile.columns), depth


class _Product:
    def __init__(self, stage: Stage) -> None:
        state = unit.current()
        self.stage, self.tile = stage, Tile.of(stage.target.dtype, state.vector_bytes)
        state.libraries.add(self.tile.library)
        *self.batches, self.m, self.n, self.k = stage.loops
        *self.batch_axes, self.row_axis, self.column_axis, self.depth_axis = stage.axes
        self.a, self.b = (factor for factor in stage.value.inputs if isinstance(factor, Load))
        self.b_strides = [stride_of(self.b.offset, x) for x in (self.depth_axis, self.column_axis)]
        self.prepacked = None
        if self.b.axes.isdisjoint(self.batch_axes):
            shape = (self.k, self.n)
            self.prepacked = constants.packed(self.b, shape, self.b_strides, self.tile.columns)
        # A single strip uses each element just once, so it reads contiguous rows where they are.
        self.spare_rows = self.tile.rows - self.m if self.b_strides[1] == 1 else -1
        self.is_unpacked = self.prepacked is None and is_nonnegative(self.spare_rows)

    def panels(self, corner: Lanes, depth: Index, columns: Index, room: Pointer | None) -> _Panels:
        """The block of the right-hand matrix at `corner`, packed into `room` if that is needed."""
        width = self.tile.columns
        if self.prepacked is not None:
            offset = corner.point[self.column_axis] * self.k + corner.point[self.depth_axis] * width
            return _Panels(self.prepacked + offset, width, self.k * width)
        source = corner.address(self.b)
        if room is None:
            return _Panels(source, self.b_strides[0], width)
        packs = to_i64(self.spare_rows) < 0
        with scf.when(packs):
            call(self.tile.symbol("pack"), [source, depth, columns, *self.b_strides, room])
        return _Panels(
            Pointer.at(packs.select(room.address, source.address)),
            packs.select(width, to_i64(self.b_strides[0])),
            packs.select(to_i64(depth * width), width),
        )

    def multiply(self, place: Lanes, panels: _Panels, shape: Shape, accumulate: Index) -> None:
        """One strip of `shape`: its rows, columns and depth."""
        a, c = self.a, self.stage.target
        pointers = [place.address(a), panels.start, place.address(c)]
        a_strides = [stride_of(a.offset, axis) for axis in (self.row_axis, self.depth_axis)]
        strides = [*a_strides, *panels[1:], stride_of(c.offset, self.row_axis)]
        call(self.tile.symbol("strip"), [*pointers, *shape, *strides, accumulate])


def emit(stage: Stage, epilogue: Sequence[Stage]) -> None:
    """Emits a tiled product. The stages of `epilogue` have its kept loops."""
    product = _Product(stage)
    tile, m, n, k = product.tile, product.m, product.n, product.k
    height, width, deepest = _block_sizes(stage.loops, tile)
    if product.is_unpacked and not unit.current().schedule.tile_k:
        deepest = minimum(deepest, _UNPACKED_DEPTH)
    counts = (*product.batches, ceildiv(m, height), ceildiv(n, width))
    steps = maximum(ceildiv(k, deepest), 1)  # an empty sum still stores its zeros
    work = symbolic.product((*product.batches, m + 4, n, k + 16)) // (2 * tile.lanes)
    with tasks.parallel(symbolic.product(counts), work) as share, ExitStack() as stack:
        packs = product.prepacked is None and not product.is_unpacked
        room = stack.enter_context(tasks.scratch(tile.dtype, deepest * width)) if packs else None
        *batch, down, across = unravel(stack.enter_context(scf.loop(*share)), counts)
        outer = Lanes(dict(zip(product.batch_axes, batch, strict=True)))
        top, left = down * height, across * width
        bottom = minimum(top + height, m)
        columns = width if n % width == 0 else minimum(width, n - left)
        step = stack.enter_context(scf.loop(0, steps))
        corner = outer.moved({product.column_axis: left, product.depth_axis: step * deepest})
        depth = minimum(deepest, k - step * deepest)
        panels = product.panels(corner, depth, columns, room)
        with scf.loop(top, bottom, tile.rows) as row:
            rows = minimum(tile.rows, bottom - row)
            place = corner.moved({product.row_axis: row})
            product.multiply(place, panels, (rows, columns, depth), step)
            with scf.when(to_i64(steps - step).eq(1)), scf.loop(row, row + rows) as i:
                for follower in epilogue:
                    pointwise.emit_row(follower, outer.moved({product.row_axis: i}), left, columns)
