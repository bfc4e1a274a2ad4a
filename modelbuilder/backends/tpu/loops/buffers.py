"""Arrays in VMEM, views of them, and loads and stores at positions known only at run time.

Mosaic takes a dynamic row only if it is a multiple of 8 or the access is one whole row, and a
dynamic column only if it is a multiple of 128. Other accesses are made of those.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ....errors import UnsupportedError
from ....ir import dtypes, mlir, symbolic
from ....ir.dtypes import I32, DType
from ....ir.mlir import ir
from ....ir.trace import emit
from ..kernels import kernel
from ..registers import arithmetic, blocks, gathers
from ..registers.arithmetic import add, both, compare, compute, multiply, number, select, subtract
from ..registers.blocks import LANES, SUBLANES, Vregs
from ..registers.gathers import Line

Ints = Sequence[int]


class UnalignedError(UnsupportedError):
    """Raised where the user's line is not known. The rule that made the access adds it."""


@dataclass(frozen=True)
class Buffer:
    """An evenly stepped box in an array. The first three fields follow the refs' own axes."""

    offsets: tuple[Vregs | None, ...]  # None is 0
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    kept: tuple[int, ...]  # for each axis of the view, the axis of the refs
    refs: Sequence[mlir.Value]
    dtype: DType

    @staticmethod
    def whole(refs: Sequence[mlir.Value], rank: int, dtype: DType) -> "Buffer":
        shape = tuple(refs[0].type.shape)
        kept = tuple(range(len(shape) - rank, len(shape)))
        return Buffer((None,) * len(shape), shape, (1,) * len(shape), kept, refs, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in self.kept)

    def view(self, offsets: Sequence[Vregs], sizes: Ints, strides: Ints, kept: Ints) -> "Buffer":
        starts, counts, steps = list(self.offsets), list(self.sizes), list(self.strides)
        for axis, offset, size, stride in zip(self.kept, offsets, sizes, strides, strict=True):
            shift, start = multiply(offset, steps[axis]), starts[axis]
            starts[axis] = shift if start is None else add(start, shift)
            counts[axis], steps[axis] = size, steps[axis] * stride if size > 1 else 1
        remaining = tuple(self.kept[axis] for axis in kept)
        return replace(
            self, offsets=tuple(starts), sizes=tuple(counts), strides=tuple(steps), kept=remaining
        )

    @property
    def spans(self) -> list[int]:
        return [
            (size - 1) * stride + 1 for size, stride in zip(self.sizes, self.strides, strict=True)
        ]

    def load(self) -> Vregs:
        """The view's elements, labelled by its axes."""
        x = self._load_spans()
        for axis, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            x = gathers.along(x, axis, Line(axis, stride), size)
        return x.relabelled({axis: i for i, axis in enumerate(self.kept)})

    def store(self, x: Vregs) -> None:
        x, spans = x.relabelled(self.kept), self.spans
        if max(self.strides) > 1:
            hit = number(1, dtypes.BOOL)
            for axis, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
                x = gathers.along(x, axis, Line(axis, divisor=stride), spans[axis])
                steps = blocks.positions(axis, tuple(range(len(spans))), spans[axis])
                hit = both(hit, gathers.in_slice(steps, 0, size, stride))
            x = select(hit, x, self._load_spans())
        column = len(spans) - 1
        for row, (at, shape, within) in enumerate(self._accesses()):
            part = x if shape[-2] == spans[-2] else blocks.sliced(x, column - 1, row, 1)
            if shape[-1] != spans[-1]:
                steps = subtract(
                    blocks.positions(column, tuple(range(column + 1)), shape[-1]), within
                )
                part = gathers.shifted(part, column, subtract(0, within), shape[-1])
                part = select(gathers.in_slice(steps, 0, spans[-1], 1), part, self._read(at, shape))
            kernel.write(self.refs, at, blocks.row_major(part, shape).words)

    def _read(self, at: Sequence[mlir.Value], shape: Sequence[int]) -> Vregs:
        return blocks.from_words(
            kernel.read(self.refs, at, shape), self.dtype, tuple(range(len(shape)))
        )

    def _load_spans(self) -> Vregs:
        spans, accesses = self.spans, list(self._accesses())
        column, (_, shape, within) = len(spans) - 1, accesses[0]
        rows = [self._read(at, shape) for at, _, _ in accesses]
        x = blocks.concatenated(rows, [shape] * len(rows), column - 1)
        return gathers.shifted(x, column, within, spans[-1])

    def _accesses(self) -> Iterator[tuple[list[mlir.Value], list[int], Vregs]]:
        """The position and shape of each access, and the column in it where the view begins."""
        *leading, row, column = (number(0) if x is None else x for x in self.offsets)
        *outer, height, width = self.spans
        size = self.refs[0].type.shape[-1]
        if not _is_aligned(column, LANES) and math.prod(self.sizes) > 1:
            raise UnalignedError(
                "a TPU cannot reach a dynamic column unless it is provably a multiple of 128",
                fix="Step by 128, make the dynamic axis the rows, or use Python's range.",
            )
        at, start = [_index(x, 1) for x in leading], number(0)
        if not _is_aligned(row, SUBLANES):
            for step in range(height):
                yield (
                    [*at, _index(add(row, step), 1), symbolic.to_value(0)],
                    [*outer, 1, size],
                    column,
                )
            return
        if _is_aligned(column, LANES):
            start, size, column = column, width, start
        elif size % LANES == 0:
            start = multiply(compute("arith.shrsi", column, 7), LANES)
            size, column = LANES, subtract(column, start)
        yield [*at, _index(row, SUBLANES), _index(start, LANES)], [*outer, height, size], column


def _is_aligned(position: Vregs, unit: int) -> bool:
    return position.known is not None or position.multiple % unit == 0


def word(position: Vregs, unit: int) -> mlir.Value:
    """A position in a scalar register, with the promise that `unit` divides it."""
    value = blocks.scalar(position).value
    if unit == 1 or position.known is not None:
        return value
    multiple = ir.IntegerAttr.get(dtypes.element_type(I32), unit)
    return emit("tpu.assume_multiple", [value], value.type, multiple=multiple)


def _index(position: Vregs, unit: int) -> mlir.Value:
    if position.known is not None:
        return symbolic.to_value(position.known)
    return emit("arith.index_cast", [word(position, unit)], ir.IndexType.get())


def clamped(position: Vregs, last: int) -> Vregs:
    """A position that is safe even after its check has failed, and no less aligned."""
    if arithmetic.within(arithmetic.bounds(position), (0, last)):
        return position
    unit = math.gcd(position.multiple, LANES)
    return arithmetic.minimum(arithmetic.maximum(position, 0), last // unit * unit)


def overhangs(position: Vregs, count: int, size: int) -> list[tuple[Vregs, Vregs, int]]:
    """The cases of `count` lanes that may pass an end: a condition, a position, and how many fit.

    Few positions hang over the end, so each has a case, in which its shape is static.
    """
    low, high = arithmetic.bounds(position)
    unit = math.gcd(position.multiple, LANES)
    cases = [
        (compare("eq", position, at), number(at), size - at)
        for at in range(
            blocks.round_up(max(size - count + 1, low, 0), unit), min(size, high + 1), unit
        )
    ]
    if low <= size - count >= 0:
        cases.append((compare("sle", position, size - count), position, count))
    return cases
