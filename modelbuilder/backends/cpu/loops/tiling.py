"""The blocked loops of a matrix product, around the register tile.

For each block of the result, shared among threads, and each block of the sum: pack that part of the
right-hand matrix, which then stays in L2, and multiply one strip of rows after another by it. After
the last block of the sum, the epilogue runs on each strip while that is still in L1.

A factor that is a formula is computed as it is packed, so it is never all in memory.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from ....fusion.formulas import Load, Node, stride_of
from ....fusion.indices import to_i64, unravel
from ....fusion.products import is_depth_major
from ....fusion.stages import Stage
from ....ir import dtypes, scf, symbolic
from ....ir.dtypes import U32
from ....ir.registers import Reg
from ....ir.symbolic import Index, Shape, ceildiv, is_nonnegative, maximum, minimum
from ...llvm import constants, unit
from ...llvm.lanes import Lanes
from ...llvm.pointers import Pointer, call
from ..runtime.microkernels import Tile
from . import factors, tasks, thin
from .factors import Box

_DEPTH = 512
_PACKED_BYTES = 256 * 1024  # half of a small L2
_MOST_ROWS, _MOST_COLUMNS = 1026, 512  # in a block
_FEWEST_ROWS = 48  # with fewer, packing the same columns again would show
_FEWEST_PANELS = 4  # with fewer, reading the same rows again would
_UNPACKED_DEPTH = 32  # few enough rows for the processor's prefetcher to follow
_SHORTEST_RUN = 64  # of the sum, for which the tile reads the left factor where it is
_TURNED_STRIPS = 8
_WHOLE_VECTORS = 32  # elements


class _Panels(NamedTuple):
    """Where the tile finds a block of the right-hand matrix."""

    start: Pointer
    depth_stride: Index | Reg
    panel_stride: Index | Reg


def _even_blocks(size: Index, count: Index, multiple: int) -> Index:
    """The size of each of about `count` blocks."""
    return maximum(ceildiv(ceildiv(size, multiple), count), 1) * multiple


def _strides(box: Box) -> Shape:
    return symbolic.row_major_strides(tuple(box.values()))


class _Product:
    def __init__(self, stage: Stage) -> None:
        state, self.stage = unit.current(), stage
        dot, self.a, self.b = factors.narrowest(*stage.value.inputs)
        self.tile = Tile.of(stage.target.dtype, state.vector_bytes, dot)
        self.group = self.tile.dtype.itemsize // self.a.dtype.itemsize  # steps of the sum in a word
        state.libraries.add(self.tile.library)
        loops = list(zip(stage.axes, stage.loops, strict=True))
        row = stage.kept - stage.column_loops - 1
        # The last batches may be further rows, which use the same packed block.
        first = next((i for i in range(row, 0, -1) if stage.axes[i - 1] in self.b.axes), 0)
        self.batches, self.repeats = dict(loops[:first]), dict(loops[first:row])
        self.row_axis, self.m = loops[row]
        self.columns, self.depth = dict(loops[row + 1 : stage.kept]), dict(loops[stage.kept :])
        self.is_depth_major = stage.column_loops == 1 and is_depth_major(stage, self.b, row + 1)
        # A transposed left factor is copied several strips at a time, to use whole cache lines.
        alone = replace(stage, value=self.a)
        is_turned = alone.gathers_along(row) < alone.gathers_along(-1) and not self.repeats
        is_tall = not is_nonnegative(_TURNED_STRIPS * self.tile.rows - 1 - self.m)
        self.together = _TURNED_STRIPS if is_turned and is_tall else 1
        self.prepacked = _prepacked(stage, self.tile)
        self.is_plain = not dot and len(self.columns) == 1 and factors.is_matrix(self.b, self.depth)
        # A single strip uses each element just once, so it reads contiguous rows where they are.
        self.spare_rows: Index = -1
        if self.is_plain and self._b_strides()[1] == 1:
            self.spare_rows = self.tile.rows - self.m * symbolic.product(self.repeats.values())
        self.is_unpacked = self.prepacked is None and is_nonnegative(self.spare_rows)

    def _b_strides(self) -> list[Index]:
        return [stride_of(self.b.indices[0], list(x)[-1]) for x in (self.depth, self.columns)]

    def deepest(self) -> int:
        """The most words of the sum in one block."""
        if chosen := unit.current().schedule.tile_k:
            return chosen
        if self.is_unpacked:
            return _UNPACKED_DEPTH
        rows = symbolic.upper_bound(self.m * symbolic.product(self.repeats.values()))
        if self.is_plain or self.is_depth_major or rows is None:
            return _DEPTH
        # With few rows, the time goes on reading the right factor, which wants long runs.
        return min(max(4 * rows, _UNPACKED_DEPTH), _DEPTH)

    def depth_block(self) -> Box:
        """The last loops of the sum. A block takes this much of the first, and all the others."""
        *outer, (axis, size) = self.depth.items()
        most = self.deepest() * self.group
        inner: Box = {}
        while outer and isinstance(size, int) and size <= most:
            run = {axis: size, **inner}
            is_long = is_nonnegative(symbolic.product(run.values()) - _SHORTEST_RUN)
            longer = dict([outer[-1]]) | run
            if is_long and self.reads_in_place(run) and not self.reads_in_place(longer):
                break
            most, inner, (axis, size) = most // size, run, outer.pop()
        is_computed = not inner and not (self.is_plain and self.reads_in_place({}))
        multiple = _WHOLE_VECTORS if is_computed and most % _WHOLE_VECTORS == 0 else 1
        return {axis: _even_blocks(size, maximum(ceildiv(size, most), 1), multiple), **inner}

    def reads_in_place(self, depth: Box) -> bool:
        return not self.tile.dot and self.together == 1 and factors.is_matrix(self.a, depth)

    def blocks(self, strips: Index, words: Index) -> tuple[Index, Index]:
        """How many strips, and how many columns, go into one block."""
        tile, schedule, threads = self.tile, unit.current().schedule, unit.current().threads
        batches = symbolic.product(self.batches.values())
        if unit.frame().serial or is_nonnegative(batches - 4 * threads):
            threads = 1
        n, period = symbolic.product(self.columns.values()), _strides(self.columns)[0]
        assert isinstance(period, int)
        fits = _PACKED_BYTES // tile.dtype.itemsize
        fits //= words if isinstance(words, int) else self.deepest()
        most = schedule.tile_n or min(fits, _MOST_COLUMNS * (1 + (self.deepest() < _DEPTH)))
        step = math.lcm(tile.columns, period)
        step = step if step <= max(most, tile.columns) else period
        widest = max(most // step, 1) * step
        down = maximum(ceildiv(strips, ceildiv(schedule.tile_m or _MOST_ROWS, tile.rows)), 1)
        across = maximum(ceildiv(n, widest), 1)
        # Cutting columns packs nothing twice, but balances only if they make enough whole panels.
        panels, wanted = ceildiv(n, tile.columns), ceildiv(across, threads) * threads
        fewest = _FEWEST_PANELS if panels % wanted == 0 else 4 * _FEWEST_PANELS
        if is_nonnegative(panels - fewest * wanted):
            across = wanted
        else:
            balanced = ceildiv(ceildiv(down * across, threads) * threads, across)
            down = minimum(balanced, maximum(down, strips // (_FEWEST_ROWS // tile.rows)))
            across = maximum(across, ceildiv(threads, down))
        return _even_blocks(strips, down, 1), _even_blocks(n, across, step)

    def words(self, depth: Box) -> Index:
        return ceildiv(symbolic.product(depth.values()), self.group)

    def panels(self, corner: Lanes, depth: Box, columns: Box, rooms: Sequence[Pointer]) -> _Panels:
        """The block of the right-hand matrix at `corner`, packed into `rooms` if that is needed."""
        width, words = self.tile.columns, self.words(depth)
        if self.prepacked is not None:
            k = symbolic.product(self.depth.values())
            above = symbolic.dot(map(corner.point.__getitem__, self.depth), _strides(self.depth))
            offset = corner.point[next(iter(columns))] * k + above * width
            return _Panels(self.prepacked + offset, width, k * width)
        if not self.is_plain:
            by = self._by_columns if self.is_depth_major else self._by_rows
            return by(corner, depth, columns, *rooms)
        assert isinstance(self.b, Load)
        source, strides = corner.address(self.b), self._b_strides()
        if self.is_unpacked:
            return _Panels(source, strides[0], width)
        packs = to_i64(self.spare_rows) < 0
        with scf.when(packs):
            call(self.tile.symbol("pack"), [source, words, *columns.values(), *strides, rooms[0]])
        return _Panels(
            Pointer.at(packs.select(rooms[0].address, source.address)),
            packs.select(width, to_i64(strides[0])),
            packs.select(to_i64(words * width), width),
        )

    def room_sizes(self, words: Index, width: Index) -> list[Index]:
        """The memory that `panels` needs, in words."""
        if self.prepacked is not None or self.is_unpacked:
            return []
        whole = words * self._row_stride(width)
        if self.is_plain or (self.group == 1 and not self.is_depth_major):
            return [whole]
        return [whole, words * self.tile.columns if self.is_depth_major else whole]

    def _row_stride(self, columns: Index) -> Index:
        """An odd number of panels, so that rows do not all fall into the same sets of the cache."""
        return (ceildiv(columns, self.tile.columns) // 2 * 2 + 1) * self.tile.columns

    def _rows(self, factor: Node, corner: Lanes, rows: Box, depth: Box, room: Pointer) -> None:
        """Computes some rows of a factor that run along the sum, each in whole words."""
        words = self.words(depth)
        if symbolic.product(depth.values()) % self.group != 0:
            with scf.when(to_i64(words) > 0), scf.loop(1, 1 + symbolic.product(rows.values())) as i:
                room[i * words - 1] = 0
        strides = (words * self.group, *_strides(depth))
        factors.compute(factor, corner.point, {**rows, **depth}, room, strides)

    def _by_columns(
        self, corner: Lanes, depth: Box, columns: Box, room: Pointer, spare: Pointer
    ) -> _Panels:
        """Computes a panel at a time, and turns it while it is in L1."""
        ((axis, count),), width, words = columns.items(), self.tile.columns, self.words(depth)
        with scf.loop(0, ceildiv(count, width)) as panel:
            some = factors.part(count, panel * width, width)
            place = corner.moved({axis: corner.point[axis] + panel * width})
            self._rows(self.b, place, {axis: some}, depth, spare)
            call(
                self.tile.symbol("pack"),
                [spare, words, some, 1, words, room + panel * width * words],
            )
        return _Panels(room, width, words * width)

    def _by_rows(
        self, corner: Lanes, depth: Box, columns: Box, room: Pointer, spare: Pointer | None = None
    ) -> _Panels:
        """Computes the block in rows, which the tile can read as they are unless it takes words."""
        width, words, count = (
            self.tile.columns,
            self.words(depth),
            symbolic.product(columns.values()),
        )
        stride = self._row_stride(count)
        strides = (*(x * stride for x in _strides(depth)), *_strides(columns))
        factors.compute(self.b, corner.point, {**depth, **columns}, spare or room, strides)
        if spare is None:
            return _Panels(room, stride, width)
        narrow, steps = spare.of(dtypes.signed(self.b.dtype)), symbolic.product(depth.values())
        with scf.loop(steps, words * self.group) as k, scf.loop(0, count, width) as column:
            (narrow + (k * stride + column)).store(Reg.of(0, narrow.dtype, (width,)))
        with scf.loop(0, ceildiv(count, width)) as panel, scf.loop(0, words) as k:
            word = Reg.of(0, U32, (width,))
            for i in range(self.group):
                row = (narrow + ((k * self.group + i) * stride + panel * width)).load(width)
                word |= row.bitcast(dtypes.unsigned(row.dtype)).cast(U32) << 32 // self.group * i
            (room.of(U32) + (panel * words + k) * width).store(word)
        return _Panels(room, width, words * width)

    def strip(
        self, place: Lanes, number: Index, rows: Index, depth: Box, room: Pointer | None
    ) -> list[Any]:
        """Where a block's `number`-th strip of the left factor is, and its two strides."""
        if room is not None:
            if self.together > 1:
                rows = minimum(self.together * self.tile.rows, self.m - place.point[self.row_axis])
            turn, words = number % self.together, self.words(depth)
            with scf.when(to_i64(turn).eq(0)):
                self._rows(self.a, place, {self.row_axis: rows}, depth, room)
            return [room + turn * self.tile.rows * words, words, 1]
        assert isinstance(self.a, Load)
        steps = (stride_of(self.a.offset, x) for x in (self.row_axis, list(depth)[-1]))
        return [place.address(self.a), *steps]


def _prepacked(stage: Stage, tile: Tile) -> Pointer | None:
    right, across = stage.value.inputs[1], stage.kept - 1
    depth = dict(list(zip(stage.axes, stage.loops, strict=True))[stage.kept :])
    if not isinstance(right, Load) or tile.dot or not factors.is_matrix(right, depth):
        return None
    if not right.axes <= {*depth, stage.axes[across]} or stage.column_loops > 1:
        return None
    shape = symbolic.product(depth.values()), stage.loops[across]
    strides = [stride_of(right.offset, stage.axes[loop]) for loop in (-1, across)]
    return constants.packed(right, shape, strides, tile.columns)


def _emit_tiled(product: _Product, epilogue: Sequence[Stage]) -> None:
    tile, m, stage = product.tile, product.m, product.stage
    block = product.depth_block()
    (cut, deepest), words = next(iter(block.items())), product.words(block)
    whole = {axis: size for axis, size in product.depth.items() if axis not in block}
    steps = (*whole.values(), ceildiv(product.depth[cut], deepest))
    last_step = maximum(symbolic.product(steps), 1) - 1  # an empty sum still stores its zeros
    # Short runs of rows are cut evenly, so that none ends in a strip too thin to be fast.
    tall = _even_blocks(m, maximum(ceildiv(m, tile.rows), 1), 1) if product.repeats else tile.rows
    strips = (*product.repeats.values(), ceildiv(m, tall))
    height, width = product.blocks(symbolic.product(strips), words)
    (column_axis, across), *inner_columns = product.columns.items()
    wide = width // _strides(product.columns)[0]
    counts = (
        *product.batches.values(),
        ceildiv(symbolic.product(strips), height),
        ceildiv(across, wide),
    )
    n, k = (symbolic.product(x.values()) for x in (product.columns, product.depth))
    rows = m * symbolic.product(product.repeats.values())
    work = symbolic.product((*product.batches.values(), rows + 4, n, k + 16)) // (2 * tile.lanes)
    with tasks.parallel(symbolic.product(counts), work) as share, ExitStack() as stack:
        stack.enter_context(tasks.serially())
        sizes = product.room_sizes(words, width)
        rooms = [stack.enter_context(tasks.scratch(tile.dtype, size)) for size in sizes]
        strip_room = None
        if not product.reads_in_place(block):
            size = product.together * tile.rows * words
            strip_room = stack.enter_context(tasks.scratch(tile.dtype, size))
        *batch, down, right = unravel(stack.enter_context(scf.loop(*share)), counts)
        step = stack.enter_context(scf.loop(0, last_step + 1))
        *outer, deep = unravel(step, steps) if whole else [step]
        corner = Lanes(
            dict.fromkeys(stage.axes, 0)
            | dict(zip([*product.batches, *whole], [*batch, *outer], strict=True))
            | {column_axis: right * wide, cut: deep * deepest}
        )
        columns = {column_axis: factors.part(across, right * wide, wide), **dict(inner_columns)}
        depth = {**block, cut: factors.part(product.depth[cut], deep * deepest, deepest)}
        depth[cut] *= minimum(symbolic.product(steps), 1)
        panels = product.panels(corner, depth, columns, rooms)
        stop = minimum((down + 1) * height, symbolic.product(strips))
        number = stack.enter_context(scf.loop(0, stop - down * height))
        *repeat, strip = unravel(down * height + number, strips)
        rows = factors.part(m, strip * tall, tall)
        place = corner.moved(dict(zip(product.repeats, repeat, strict=True)))
        place = place.moved({product.row_axis: strip * tall})
        a, *a_strides = product.strip(place, number, rows, depth, strip_room)
        shape = rows, symbolic.product(columns.values()), product.words(depth)
        strides = [*a_strides, *panels[1:], stride_of(stage.target.offset, product.row_axis)]
        pointers = [a, panels.start, place.address(stage.target)]
        call(tile.symbol("strip"), [*pointers, *shape, *strides, step])
        with scf.when(to_i64(last_step - step).eq(0)):
            starts = tuple(place.point[axis] for axis in stage.axes[: stage.kept])
            ones = [1] * (len(batch) + len(repeat))
            factors.finish(epilogue, starts, (*ones, rows, *columns.values()))


def emit(stage: Stage, epilogue: Sequence[Stage]) -> None:
    """Emits a tiled product. The stages of `epilogue` have its kept loops."""
    product = _Product(stage)
    spare_rows = thin.MOST_ROWS - product.m * symbolic.product(product.repeats.values())
    if not product.is_depth_major or product.prepacked or is_nonnegative(-1 - spare_rows):
        _emit_tiled(product, epilogue)
    elif is_nonnegative(spare_rows):
        thin.emit(stage, epilogue)
    else:
        with scf.when(to_i64(spare_rows) >= 0):
            thin.emit(stage, epilogue)
        with scf.when(to_i64(spare_rows) < 0):
            _emit_tiled(product, epilogue)
