"""Decides how a kernel reaches each array that is too large to keep in VMEM.

The outer loops become its grid. An array whose slices step with them is taken through a window, and
any other stays in main memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....ir import dtypes, effects, mlir, nests, routines, symbolic
from ....ir.mlir import ir
from ....ir.symbolic import Index
from ..indices import Count, Indices
from ..kernels.terms import SLICED, shape_of
from ..registers import blocks

Box = list[tuple[Index | None, int]]  # for each axis, the offset if it is known, and the span
_SHARE = 8  # an array is large if fewer than this many of it fit in the budget
# For the ops that take one position, the number of the operand that is the array.
_INDEXED = {
    "memref.load": 0, "memref.store": 1, "tensor.extract": 0, "tensor.insert": 1,
    "vector.transfer_read": 0, "vector.transfer_write": 1, "vector.load": 0, "vector.store": 1,
}  # fmt: skip
_SLICED = {"memref.subview": 0, **SLICED}


class Stride(NamedTuple):
    """Slices that start at `scale * step + offset` along a grid dimension, each in one window."""

    dim: int
    scale: int
    offset: int
    width: int  # of the window: a multiple of `scale`


@dataclass(frozen=True)
class Placement:
    strides: Sequence[Stride | None]  # for each axis; None where the window covers it
    is_remote: bool = False

    @property
    def dims(self) -> list[int]:
        return sorted(stride.dim for stride in self.strides if stride)

    @property
    def exclusive_dims(self) -> int:
        """How many of the first dimensions of the grid give each step a window of its own."""
        own = {x.dim for x in self.strides if x and x.width == x.scale}
        return next(dim for dim in range(len(own) + 1) if dim not in own)

    def shape(self, whole: Sequence[int]) -> list[int]:
        return [x.width if x else size for x, size in zip(self.strides, whole, strict=True)]


def is_large(shape: Sequence[int], value: mlir.Value, budget: int) -> bool:
    return bool(shape) and blocks.footprint(shape, dtypes.dtype_of(value.type)) * _SHARE > budget


def grid_of(op: mlir.Operation, indices: Indices) -> list[tuple[mlir.Operation, Count]]:
    """`op` if it is a loop of static length, and so on inwards while little else is in the body."""
    count = indices.count(op)
    if count is None or not all(isinstance(x, int) for x in (count.start, count.trips)):
        return []
    if not symbolic.is_nonnegative(count.trips - 1):
        return []
    others = [x for x in mlir.operations(mlir.body(op))[:-1] if not _is_repeatable(x)]
    return [(op, count), *(grid_of(others[0], indices) if len(others) == 1 else [])]


def _is_repeatable(op: mlir.Operation) -> bool:
    is_scalar = op.name.startswith("arith.") and not shape_of(op.result)
    return is_scalar or op.name in effects.VIEWS or routines.rule_name(op) == "mb.check"


def _boxes(array: mlir.Value, op: mlir.Operation, indices: Indices) -> Iterator[Box]:
    """The part of `array` that each of its uses in `op` touches."""
    for inner in (op, *mlir.walk(op)):
        for number, operand in enumerate(inner.operands):
            if inner.name in effects.VIEWS or effects.root_buffer(operand) != array:
                continue
            user = inner
            while operand != array:
                user, number = operand.owner.operation, 0
                operand = user.operands[0]
            yield _box(user, number, indices) or [(0, size) for size in shape_of(array)]


def _box(op: mlir.Operation, number: int, indices: Indices) -> Box | None:
    operands = list(op.operands)
    shape = shape_of(operands[number])
    if routines.rule_name(op) == "mb.scatter":
        return [(None, 1)] * len(shape)
    if op.parent.name.startswith("linalg.") or len(shape) != operands[number].type.rank:
        return None
    if _SLICED.get(op.name) == number:
        axes = zip(*nests.box_of(op, operands[number + 1 :]), strict=True)
        return [(indices(at), (size - 1) * step + 1) for at, size, step in axes]
    if _INDEXED.get(op.name) == number:
        moved = operands[0] if number else op.result
        lanes = shape_of(moved) if isinstance(moved.type, ir.VectorType) else ()
        spans = [*[1] * (len(shape) - len(lanes)), *lanes]
        return list(zip(map(indices, operands[number + 1 :]), spans, strict=False))
    return None


def _stride(
    spans: Sequence[tuple[Index | None, int]], size: int, unit: int, grid: Sequence[Count]
) -> Stride | None:
    """How a window follows these slices of one axis, if one can."""
    for dim, count in enumerate(grid):
        lines = [symbolic.split(0 if at is None else at, count.trip) for at, _ in spans]
        scales, starts = (
            [x for x in part if isinstance(x, int)] for part in zip(*lines, strict=True)
        )
        if len(scales + starts) < 2 * len(spans) or len(set(scales)) > 1 or scales[0] < 1:
            continue
        scale, first = scales[0], min(starts) // scales[0] * scales[0]
        end = max(start + span for start, (_, span) in zip(starts, spans, strict=True))
        is_inside = first >= 0 and symbolic.is_nonnegative(
            size - 1 - first - scale * (count.trips - 1)
        )
        width = math.lcm(scale, unit)
        if end <= first + scale and is_inside and width < size:
            return Stride(dim, scale, first, width)
    return None


def place(
    array: mlir.Value, op: mlir.Operation, is_written: bool, grid: Sequence[Count],
    indices: Indices, budget: int,
) -> Placement:  # fmt: skip
    shape, boxes = shape_of(array), list(_boxes(array, op, indices))
    whole = Placement([None] * len(shape))
    if not boxes or not is_large(shape, array, budget):
        return whole
    units = blocks.tile(len(shape), dtypes.dtype_of(array.type))
    axes = zip(zip(*boxes, strict=True), shape, units, strict=True)
    placement = Placement([_stride(*axis, grid) for axis in axes])
    # What is written goes back when its window moves on, so the window must never return to it.
    dims = placement.dims
    if is_written and (dims != list(range(len(dims))) or placement.exclusive_dims < len(dims) - 1):
        placement = whole
    window, dtype = placement.shape(shape), dtypes.dtype_of(array.type)
    touched = max(blocks.footprint([span for _, span in box], dtype) for box in boxes)
    is_sparse = is_large(window, array, budget) and 2 * touched < blocks.footprint(window, dtype)
    return Placement(whole.strides, is_remote=True) if is_sparse else placement
