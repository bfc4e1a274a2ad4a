"""What a launch is made of: arrays, windows onto them, and reads and writes of refs."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from ....errors import ModelBuilderError, Where
from ....ir import dtypes, mlir, scf, symbolic
from ....ir.dtypes import BF16, F32, I64, U32, DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.signature import full_shape
from ....ir.trace import create, emit, to_attribute
from ..registers import arithmetic, blocks
from ..registers.blocks import Vregs

# This MLIR cannot hold the tpu dialect's memory spaces and semaphores, so strings stand for them.
_SEMAPHORE = 'memref<i32, "semaphore_mem">', 'memref<!tpu.dma_semaphore, "semaphore_mem">'
_SPACE = re.compile(r'(memref<[^<>]*), "(\w+)">')

Shapes = Sequence[tuple[Sequence[int], DType]]
Failure = Callable[[Sequence[int]], ModelBuilderError]  # from the values that a check recorded


class HbmArray(NamedTuple):
    """An array in the TPU's main memory."""

    key: Any  # the value that it holds, or some other name
    shape: tuple[int, ...]
    dtype: DType
    # How a kernel takes it: through windows, as words in scalar memory, or where it is, by DMA.
    space: Literal["vmem", "smem", "any"] = "vmem"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Of each part. An empty array has one element, and DMA needs whole tiles."""
        *outer, rows, columns = (max(size, 1) for size in blocks.stored_shape(self.shape))
        if self.space == "any":
            height = blocks.tile_height(self.dtype, rows)
            rows, columns = blocks.round_up(rows, height), blocks.round_up(columns, blocks.LANES)
        return (math.prod(self.shape),) if self.space == "smem" else (*outer, rows, columns)

    @staticmethod
    def of(value: mlir.Value) -> "HbmArray":
        return HbmArray(value, full_shape(value.type), dtypes.dtype_of(value.type))

    def split(self, x: Any) -> list[Any]:
        """An array of NumPy's or JAX's, as the parts that are stored."""
        if 0 in self.shape:
            return [np.zeros(*part) for part in parts_of([self])]
        x = x.view(self.dtype).reshape(self.stored_shape)
        words = [x, x >> 32] if self.dtype == I64 else [x]
        return [word.astype(blocks.stored_as(self.dtype)[0]) for word in words]

    def joined(self, parts: Sequence[Any]) -> Any:
        x = parts[0]
        if self.dtype == I64:
            x = (parts[1].astype(I64) << 32) | x.view(U32).astype(I64)
        x = x.reshape(-1)[:0] if 0 in self.shape else x
        return x.astype(self.dtype).reshape(self.shape)


def parts_of(arrays: Iterable[HbmArray]) -> Shapes:
    return [(x.stored_shape, dtype) for x in arrays for dtype in blocks.stored_as(x.dtype)]


def grouped(arrays: Iterable[HbmArray], parts: Iterable[Any]) -> list[tuple[HbmArray, list[Any]]]:
    remaining = iter(parts)
    return [(x, [next(remaining) for _ in blocks.stored_as(x.dtype)]) for x in arrays]


class Span(NamedTuple):
    """A window along one axis: the block `first + sign * i`, at step `i` of a grid dimension.

    Or else, the block that the function `place` computes.
    """

    size: int
    first: int = 0
    sign: int = 0
    dim: int = 0
    place: Callable[["Point"], Vregs] | None = None


class Point(NamedTuple):
    """What the position of a window may depend on."""

    steps: Sequence[Vregs]
    prefetched: Mapping[Hashable, Sequence[mlir.Value]]

    def integer(self, array: HbmArray, position: Vregs) -> Vregs:
        """An element of a prefetched array."""
        at = emit("arith.index_cast", [blocks.scalar(position).value], ir.IndexType.get())
        words = [
            Reg(emit("memref.load", [ref, at], ref.type.element_type))
            for ref in self.prefetched[array.key]
        ]
        return blocks.from_words(words, array.dtype, ())


@dataclass
class Kernel:
    """One launch. Each array is passed as the parts that `blocks.stored_as` lists."""

    where: Where | None
    module: mlir.Module
    inputs: list[HbmArray] = field(default_factory=list)
    outputs: list[HbmArray] = field(default_factory=list)
    literals: dict[Hashable, Any] = field(default_factory=dict)  # constants that lowering made
    failures: list[Failure] = field(default_factory=list)  # if any, an output is keyed STATUS
    aliases: list[tuple[int, int]] = field(default_factory=list)  # input parts that are outputs too
    vmem: int = 0  # the bytes that its refs take
    vmem_limit: int = 0
    name: str = ""
    number: int = 0  # in its program, from 1

    def identify(self, function: str, number: int) -> None:
        self.name, self.number = f"{function}_{number}", number
        self.module.operation.attributes["sym_name"] = to_attribute(self.name)

    def text(self, **options: bool) -> str:
        text = self.module.operation.get_asm(**options).replace(*_SEMAPHORE)
        return _SPACE.sub(r"\1, #tpu.memory_space<\2>>", text)


STATUS = HbmArray("status", (5,), I64)  # 1 + the number of the first failed check, and its values


def read(refs: Sequence[mlir.Value], at: Sequence[mlir.Value], shape: Sequence[int]) -> list[Reg]:
    regs = [
        Reg(emit("vector.load", [ref, *at], ir.VectorType.get(list(shape), ref.type.element_type)))
        for ref in refs
    ]
    return [reg.cast(F32) if reg.dtype == BF16 else reg for reg in regs]


def write(refs: Sequence[mlir.Value], at: Sequence[mlir.Value], words: Sequence[Reg]) -> None:
    for ref, reg in zip(refs, words, strict=True):
        is_narrow = dtypes.dtype_of(ref.type) == BF16
        create("vector.store", [(blocks.to_bfloat16(reg) if is_narrow else reg).value, ref, *at])


def read_all(refs: Sequence[mlir.Value]) -> list[Reg]:
    return read(refs, [symbolic.to_value(0)] * refs[0].type.rank, refs[0].type.shape)


def copy(source: Sequence[mlir.Value], target: Sequence[mlir.Value]) -> None:
    write(target, [symbolic.to_value(0)] * target[0].type.rank, read_all(source))


def load(refs: Sequence[mlir.Value], dtype: DType, rank: int) -> Vregs:
    return blocks.from_words(read_all(refs), dtype, blocks.in_order(range(rank)))


def store(refs: Sequence[mlir.Value], x: Vregs, shape: Sequence[int]) -> None:
    write(refs, [symbolic.to_value(0)] * refs[0].type.rank, blocks.row_major(x, shape).words)


@contextmanager
def when(condition: Vregs) -> Iterator[None]:
    is_certain = condition.known == 1
    with nullcontext() if is_certain else scf.when(arithmetic.mask(blocks.scalar(condition))):
        yield
