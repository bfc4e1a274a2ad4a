"""Lays out blocks of a product's factors as the register tile reads them.

A factor that is a formula is computed as it is packed, so it is never all in memory.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

from ....fusion.formulas import Load, Node, stride_of
from ....fusion.indices import to_i64
from ....fusion.stages import Stage
from ....ir import dtypes, scf, symbolic
from ....ir.dtypes import U32
from ....ir.registers import Reg
from ....ir.symbolic import Index, ceildiv, from_reg, minimum
from ...llvm.lanes import Lanes
from ...llvm.pointers import Pointer, call, variable
from . import factors, tasks
from .blocks import Product
from .factors import Box, size_of, strides_of


class Panels(NamedTuple):
    """Where the tile finds a block of the right-hand matrix."""

    start: Pointer
    depth_stride: Index | Reg
    panel_stride: Index | Reg


class Kept(NamedTuple):
    """A whole right factor, packed as far as the bands so far have needed it."""

    room: Pointer
    depth: Index  # that the room has
    source: Pointer  # variables: the address of the matrix, and how much of it is packed
    packed_depth: Pointer
    packed_columns: Pointer

    @staticmethod
    def of(stage: Stage, stack: ExitStack) -> "Kept | None":
        """None unless `stage` is a product that packs a matrix in memory."""
        if not stage.is_tiled or not (product := Product(stage)).is_plain or product.prepacked:
            return None
        tile, depth = product.tile, size_of(product.depth)
        panels = ceildiv(size_of(product.columns), tile.columns)
        room = stack.enter_context(tasks.scratch(tile.dtype, panels, depth, tile.columns))
        return Kept(room, depth, variable(0), variable(0), variable(0))

    def extend(self, product: Product) -> None:
        assert isinstance(product.b, Load)
        source = Lanes(dict.fromkeys(product.stage.axes, 0)).address(product.b)
        width, (down, across) = product.tile.columns, product.b_strides()
        depth, columns = size_of(product.depth), size_of(product.columns)
        is_same = self.source[0].eq(source.address)
        with scf.loop(0, columns, width) as first:
            count = minimum(width, columns - first)
            is_begun = is_same & (self.packed_columns[0] >= to_i64(first + count))
            done = from_reg(is_begun.select(self.packed_depth[0], 0), low=0)
            with scf.when(to_i64(depth - done) > 0):
                part = [source + (done * down + first * across), depth - done, count, down, across]
                room = self.room + (first * self.depth + done * width)
                call(product.tile.symbol("pack"), [*part, room])
        self.source[0], self.packed_depth[0] = source.address, depth
        self.packed_columns[0] = columns


class Packer:
    """One thread's memory for the factors. Its methods take a block's first point and its loops."""

    def __init__(
        self, product: Product, kept: Kept | None, depth: Box, width: Index, stack: ExitStack
    ) -> None:
        self.product, self.kept, self.tile = product, kept, product.tile
        tile, words = product.tile, product.words(depth)

        def room(size: Index, is_needed: bool) -> Any:
            return stack.enter_context(tasks.scratch(tile.dtype, size)) if is_needed else None

        whole, blocks = words * self._row_stride(width), size_of(product.scaled(depth))
        self._panels = room(whole, not (product.prepacked or product.is_unpacked or kept))
        self._unpacked = room(
            words * tile.columns if product.is_depth_major else whole,
            not product.is_plain and (product.group > 1 or product.is_depth_major),
        )
        self._strips = room(product.together * tile.rows * words, not product.reads_in_place(depth))
        self._scales = [room(blocks * count, tile.is_scaled) for count in (tile.rows, width)]

    def _row_stride(self, columns: Index) -> Index:
        """An odd number of panels, so that rows do not all fall into the same sets of the cache."""
        return (ceildiv(columns, self.tile.columns) // 2 * 2 + 1) * self.tile.columns

    def right(self, corner: Lanes, depth: Box, columns: Box) -> Panels:
        product, width = self.product, self.tile.columns
        if product.scales:
            box = {**product.scaled(depth), **columns}
            factors.compute(product.scales[1], corner.point, box, self._scales[1], strides_of(box))
        if product.prepacked:
            return self._part_of(product.prepacked, size_of(product.depth), corner)
        if not product.is_plain:
            by = self._by_columns if product.is_depth_major else self._by_rows
            return by(corner, depth, columns)
        assert isinstance(product.b, Load)
        source, strides = corner.address(product.b), product.b_strides()
        if product.is_unpacked:
            return Panels(source, strides[0], width)
        packs, words = to_i64(product.spare_rows) < 0, product.words(depth)
        if self.kept:
            packed = self._part_of(self.kept.room, self.kept.depth, corner)
        else:
            packed = Panels(self._panels, width, words * width)
            with scf.when(packs):
                shape = words, size_of(columns)
                call(self.tile.symbol("pack"), [source, *shape, *strides, self._panels])
        return Panels(
            Pointer.at(packs.select(packed.start.address, source.address)),
            packs.select(width, to_i64(strides[0])),
            packs.select(to_i64(packed.panel_stride), width),
        )

    def _part_of(self, whole: Pointer, depth: Index, corner: Lanes) -> Panels:
        product, width = self.product, self.tile.columns
        above = symbolic.dot((corner.point[x] for x in product.depth), strides_of(product.depth))
        column = corner.point[next(iter(product.columns))]
        return Panels(whole + (column * depth + above * width), width, depth * width)

    def _rows(self, factor: Node, corner: Lanes, rows: Box, depth: Box, room: Pointer) -> None:
        """Computes some rows of a factor that run along the sum, each in whole words."""
        words, group = self.product.words(depth), self.product.group
        if size_of(depth) % group != 0:
            with scf.when(to_i64(words) > 0), scf.loop(1, 1 + size_of(rows)) as i:
                room[i * words - 1] = 0
        strides = (words * group, *strides_of(depth))
        factors.compute(factor, corner.point, {**rows, **depth}, room, strides)

    def _by_columns(self, corner: Lanes, depth: Box, columns: Box) -> Panels:
        """Computes a panel at a time, and turns it while it is in L1."""
        ((axis, count),), width = columns.items(), self.tile.columns
        words = self.product.words(depth)
        with scf.loop(0, ceildiv(count, width)) as panel:
            some = factors.part(count, panel * width, width)
            place = corner.moved({axis: corner.point[axis] + panel * width})
            self._rows(self.product.b, place, {axis: some}, depth, self._unpacked)
            room = self._panels + panel * width * words
            call(self.tile.symbol("pack"), [self._unpacked, words, some, 1, words, room])
        return Panels(self._panels, width, words * width)

    def _by_rows(self, corner: Lanes, depth: Box, columns: Box) -> Panels:
        """Computes the block in rows, which the tile can read as they are unless it takes words."""
        b, group, words = self.product.b, self.product.group, self.product.words(depth)
        width, count = self.tile.columns, size_of(columns)
        stride, room = self._row_stride(count), self._unpacked or self._panels
        strides = (*(x * stride for x in strides_of(depth)), *strides_of(columns))
        factors.compute(b, corner.point, {**depth, **columns}, room, strides)
        if group == 1:
            return Panels(room, stride, width)
        narrow = room.of(dtypes.signed(b.dtype))
        with scf.loop(size_of(depth), words * group) as k, scf.loop(0, count, width) as column:
            (narrow + (k * stride + column)).store(Reg.of(0, narrow.dtype, (width,)))
        with scf.loop(0, ceildiv(count, width)) as panel, scf.loop(0, words) as k:
            word = Reg.of(0, U32, (width,))
            for i in range(group):
                row = (narrow + ((k * group + i) * stride + panel * width)).load(width)
                word |= row.bitcast(dtypes.unsigned(row.dtype)).cast(U32) << 32 // group * i
            (self._panels.of(U32) + (panel * words + k) * width).store(word)
        return Panels(self._panels, width, words * width)

    def left(self, place: Lanes, number: Index, rows: Index, depth: Box) -> list[Any]:
        """Where a block's `number`-th strip of the left factor is, and its two strides."""
        product, tall = self.product, self.tile.rows
        if self._strips is None:
            assert isinstance(product.a, Load)
            steps = (stride_of(product.a.offset, x) for x in (product.row_axis, list(depth)[-1]))
            return [place.address(product.a), *steps]
        if product.together > 1:
            rows = minimum(product.together * tall, product.m - place.point[product.row_axis])
        turn, words = number % product.together, product.words(depth)
        with scf.when(to_i64(turn).eq(0)):
            self._rows(product.a, place, {product.row_axis: rows}, depth, self._strips)
        return [self._strips + turn * tall * words, words, 1]

    def scales(self, place: Lanes, rows: Index, depth: Box) -> list[Any]:
        """What a scaled tile also takes, for the strip at `place`."""
        if not (product := self.product).scales:
            return []
        box = {product.row_axis: rows, **product.scaled(depth)}
        factors.compute(product.scales[0], place.point, box, self._scales[0], strides_of(box))
        return [*self._scales, size_of(product.scaled(depth))]
