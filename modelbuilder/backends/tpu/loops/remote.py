"""Arrays that stay in main memory. Each load and store copies the tiles that it touches, by DMA."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ....ir import dtypes, mlir
from ....ir.dtypes import BF16
from ....ir.mlir import ir
from ....ir.trace import create, emit
from ..kernels import kernel
from ..kernels.builder import Builder
from ..registers import arithmetic, blocks
from ..registers.arithmetic import compute, multiply, number, subtract
from ..registers.blocks import LANES, Vregs
from . import buffers
from .buffers import Buffer


@dataclass(frozen=True)
class Remote(Buffer):
    """A view of an array whose refs are in main memory, padded to whole tiles."""

    builder: Builder

    @staticmethod
    def of(builder: Builder, refs: Sequence[mlir.Value], array: kernel.HbmArray) -> "Remote":
        whole = Buffer.whole(refs, len(array.shape), array.dtype)
        sizes = blocks.stored_shape(array.shape)
        return Remote(whole.offsets, sizes, whole.strides, whole.kept, refs, array.dtype, builder)

    def load(self) -> Vregs:
        tiles = _Tiles(self)
        tiles.fetch()
        return tiles.part.load()

    def store(self, x: Vregs) -> None:
        tiles = _Tiles(self)
        if list(self.sizes) != tiles.shape:
            tiles.fetch()
        tiles.part.store(x)
        tiles.send()


class _Tiles:
    """The whole tiles around a view, and a copy of them in VMEM."""

    def __init__(self, view: Remote) -> None:
        self._view, sizes = view, view.refs[0].type.shape
        units = [*[1] * (len(sizes) - 2), blocks.tile_height(view.dtype, sizes[-2]), LANES]
        self._starts: list[mlir.Value] = []
        self.shape: list[int] = []
        within = []
        for offset, span, size, unit in zip(view.offsets, view.spans, sizes, units, strict=True):
            offset = offset or number(0)
            slack = unit - math.gcd(offset.multiple, unit)
            slack = slack if offset.known is None else offset.known % unit
            self.shape.append(width := min(blocks.round_up(span + slack, unit), size))
            offset = arithmetic.bounded(offset, 0, size - 1)
            start = multiply(compute("arith.divsi", offset, unit), unit) if slack else offset
            start = arithmetic.minimum(start, size - width) if slack else start
            self._starts.append(buffers.word(start, unit))
            within.append(subtract(offset, start) if slack else number(0))
        self._staged = view.builder.staging(self.shape, view.dtype)
        # Rows of bfloat16 are packed in pairs, so they are reached in a wider copy.
        is_packed = view.dtype == BF16 and list(view.sizes) != self.shape
        self._refs = view.builder.staging(self.shape, dtypes.F32) if is_packed else self._staged
        self.part = Buffer(
            tuple(within), view.sizes, view.strides, view.kept, self._refs, view.dtype
        )

    def fetch(self) -> None:
        self._copy(is_outward=False)
        if self._refs is not self._staged:
            kernel.copy(self._staged, self._refs)

    def send(self) -> None:
        if self._refs is not self._staged:
            kernel.copy(self._refs, self._staged)
        self._copy(is_outward=True)

    def _copy(self, is_outward: bool) -> None:
        done, no = self._view.builder.semaphore, {"strict_ordering": False}
        first = ir.IntegerAttr.get(dtypes.element_type(dtypes.I32), 0)
        for ref, staged in zip(self._view.refs, self._staged, strict=True):
            type_ = ir.MemRefType.get(
                self.shape, ref.type.element_type, None, ref.type.memory_space
            )
            part = emit("tpu.memref_slice", [ref, self._starts, []], type_)
            source, target = (staged, part) if is_outward else (part, staged)
            create("tpu.enqueue_dma", [source, [], target, done, [], [], []], priority=first, **no)
            create("tpu.wait_dma2", [done, source, target, [], []], **no)
