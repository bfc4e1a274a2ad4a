"""How a tiled product is cut into blocks: which tile it uses, and what it packs."""

import math
from dataclasses import replace

from ....fusion import codes
from ....fusion.formulas import Load, Node, stride_of
from ....fusion.products import is_depth_major
from ....fusion.stages import Stage, most_of
from ....ir import symbolic
from ....ir.symbolic import Index, ceildiv, is_nonnegative, maximum, minimum
from ...llvm import constants, unit
from ...llvm.pointers import Pointer
from ..runtime.microkernels import Tile
from . import factors
from .factors import Box, size_of

_DEPTH = 512
_PACKED_BYTES = 256 * 1024  # half of a small L2
_MOST_ROWS, _MOST_COLUMNS = 1026, 512  # in a block
_FEWEST_ROWS = 48  # with fewer, packing the same columns again would show
_FEWEST_PANELS = 4  # with fewer, reading the same rows again would
_UNPACKED_DEPTH = 32  # few enough rows for the processor's prefetcher to follow
_SHORTEST_RUN = 64  # of the sum, for which the tile reads the left factor where it is
_TURNED_STRIPS = 8
_WHOLE_VECTORS = 32  # elements


def even_blocks(size: Index, count: Index, multiple: int) -> Index:
    """The size of each of about `count` blocks."""
    return maximum(ceildiv(ceildiv(size, multiple), count), 1) * multiple


class Product:
    """The loops of `a @ b`, by their roles."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        pair = codes.of_factors(stage)
        left, right = [x.codes for x in pair] or stage.value.inputs
        terms = most_of(stage.loops[codes.first_unscaled(stage, *(x.scale for x in pair)) :])
        dot, self.a, self.b = factors.narrowest(left, right, terms)
        self.scales: list[Node] = [x.scale for x in pair] if dot else []
        if not dot:
            self.a, self.b = stage.value.inputs
        self.tile = Tile.of(stage.target.dtype, unit.current().vector_bytes, dot)
        self.group = self.tile.dtype.itemsize // self.a.dtype.itemsize  # steps of the sum in a word
        loops = list(zip(stage.axes, stage.loops, strict=True))
        row = stage.kept - stage.column_loops - 1
        # The last batches may be further rows, which use the same packed block.
        right = stage.value.inputs[1]
        first = next((i for i in range(row, 0, -1) if stage.axes[i - 1] in right.axes), 0)
        self.batches, self.repeats = dict(loops[:first]), dict(loops[first:row])
        self.row_axis, self.m = loops[row]
        self.rows = self.m * size_of(self.repeats)
        self.columns, self.depth = dict(loops[row + 1 : stage.kept]), dict(loops[stage.kept :])
        self.is_depth_major = stage.column_loops == 1 and is_depth_major(stage, self.b, row + 1)
        # A transposed left factor is copied several strips at a time, to use whole cache lines.
        alone = replace(stage, value=self.a)
        is_turned = alone.gathers_along(row) < alone.gathers_along(-1) and not self.repeats
        is_tall = not is_nonnegative(_TURNED_STRIPS * self.tile.rows - 1 - self.m)
        self.together = _TURNED_STRIPS if is_turned and is_tall else 1
        self.is_plain = not dot and len(self.columns) == 1 and factors.is_matrix(self.b, self.depth)
        self.prepacked = self._prepacked()
        # A single strip uses each element just once, so it reads contiguous rows where they are.
        is_dense = self.is_plain and self.b_strides()[1] == 1
        self.spare_rows = self.tile.rows - self.rows if is_dense else -1
        self.is_unpacked = self.prepacked is None and is_nonnegative(self.spare_rows)

    def b_strides(self) -> list[Index]:
        return [stride_of(self.b.indices[0], list(x)[-1]) for x in (self.depth, self.columns)]

    def _prepacked(self) -> Pointer | None:
        if not self.is_plain or not self.b.axes <= {*self.depth, *self.columns}:
            return None
        assert isinstance(self.b, Load)
        shape = size_of(self.depth), size_of(self.columns)
        return constants.packed(self.b, shape, self.b_strides(), self.tile.columns)

    def words(self, depth: Box) -> Index:
        return ceildiv(size_of(depth), self.group)

    def scaled(self, depth: Box) -> Box:
        """Those of the loops `depth` that count the blocks of codes."""
        axes = self.stage.axes[: codes.first_unscaled(self.stage, *self.scales)]
        return {axis: size for axis, size in depth.items() if axis in axes}

    def reads_in_place(self, depth: Box) -> bool:
        return not self.tile.dot and self.together == 1 and factors.is_matrix(self.a, depth)

    def _deepest(self) -> int:
        """The most words of the sum in one block."""
        if chosen := unit.current().schedule.tile_k:
            return chosen
        if self.is_unpacked:
            return _UNPACKED_DEPTH
        rows = symbolic.upper_bound(self.rows)
        # A left factor is turned again for each block of columns, so those had better be wide.
        most = _DEPTH // 2 if self.together > 1 and not self.tile.dot else _DEPTH
        if self.is_plain or self.is_depth_major or rows is None:
            return most
        # With few rows, the time goes on reading the right factor, which wants long runs.
        return min(max(4 * rows, _UNPACKED_DEPTH), most)

    def depth_block(self) -> Box:
        """The last loops of the sum. A block takes this much of the first, and all the others."""
        *outer, (axis, size) = self.depth.items()
        most = self._deepest() * self.group
        inner: Box = {}
        while outer and isinstance(size, int) and size <= most:
            run = {axis: size, **inner}
            is_long = is_nonnegative(size_of(run) - _SHORTEST_RUN)
            longer = dict([outer[-1]]) | run
            if is_long and self.reads_in_place(run) and not self.reads_in_place(longer):
                break
            most, inner, (axis, size) = most // size, run, outer.pop()
        is_computed = not inner and not (self.is_plain and self.reads_in_place({}))
        multiple = _WHOLE_VECTORS if is_computed and most % _WHOLE_VECTORS == 0 else 1
        return {axis: even_blocks(size, maximum(ceildiv(size, most), 1), multiple), **inner}

    def result_block(self, strips: Index, words: Index) -> tuple[Index, Index]:
        """How many strips, and how many columns, go into one block."""
        tile, schedule, threads = self.tile, unit.current().schedule, unit.current().threads
        if unit.frame().serial or is_nonnegative(size_of(self.batches) - 4 * threads):
            threads = 1
        n, period = size_of(self.columns), factors.strides_of(self.columns)[0]
        assert isinstance(period, int)
        fits = _PACKED_BYTES // tile.dtype.itemsize
        fits //= words if isinstance(words, int) else self._deepest()
        most = schedule.tile_n or min(fits, _MOST_COLUMNS * (1 + (self._deepest() < _DEPTH)))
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
        return even_blocks(strips, down, 1), even_blocks(n, across, step)
