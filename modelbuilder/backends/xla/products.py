"""Sums of products, in the forms that XLA has fast code for.

The language widens narrow factors, and writes a convolution as a product with shifted slices. Both
are undone here, by looking at where a factor comes from.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ir import dtypes, mlir, nests
from ...ir.dtypes import BF16, F16, F32, I8, I32, I64, DType
from ...ir.nests import Structured
from ..interpreter.structured import contracted_shape
from .replay import Replay, is_traced

_NARROW = {F32: (BF16, F16), I32: (I8,), I64: (I8,)}  # for each dtype of a sum, its factors' ones
_ANY = frozenset([BF16, F16, I8])
_EXACT_TERMS = 2**17  # fewer products of int8 than this add up within 32 bits
_KEEP_VALUES = (
    "arith.extf", "arith.extsi", "arith.sitofp", "tensor.extract", "tensor.cast", "tensor.reshape",
    "tensor.expand_shape", "tensor.collapse_shape",
)  # fmt: skip
_FURTHEST = 200  # ops to look back through
_DEEPEST_PATCHES = 3  # joins within joins: one for each axis of a volume


def _sources(value: mlir.Value) -> Sequence[mlir.Value] | None:
    """The values whose elements `value` has, unchanged but for their type, if it is such a one."""
    if (op := mlir.producer(value)) is None:
        owner = value.owner.owner.operation
        return [owner.operands[value.arg_number]] if owner.name.startswith("linalg.") else None
    if op.name.startswith(_KEEP_VALUES):
        return op.operands[:1]
    if op.name == "tensor.insert_slice":
        return op.operands[:2]
    if op.name == "linalg.fill" or (op.name == "linalg.generic" and len(op.results) == 1):
        return None if (nest := Structured(op)).reduced else nest.yielded
    is_zero = op.name == "arith.constant" and not getattr(value.type, "rank", 0)
    return [] if op.name == "tensor.empty" or (is_zero and not nests.constant_of(op)) else None


def _holders(factor: mlir.Value) -> frozenset[DType]:
    """The narrow dtypes that are sure to hold each element of a value exactly."""
    found, pending = _ANY, [factor]
    for value in itertools.islice(pending, _FURTHEST):
        dtype = dtypes.dtype_of(value.type)
        if dtype in (BF16, F16):
            found &= {dtype}
        elif dtype != I8:
            if (sources := _sources(value)) is None:
                return frozenset()
            pending += (x for x in sources if x not in pending)
    return found if len(pending) <= _FURTHEST else frozenset()


def _narrowed(
    replay: Replay, factors: Sequence[mlir.Value], total: DType, terms: int, is_matrix: bool
) -> tuple[DType, DType]:
    """The dtype to multiply `factors` in, and the one to add their products in."""
    holders = frozenset.intersection(*map(_holders, factors))
    narrow = next((dtype for dtype in _NARROW.get(total, ()) if dtype in holders), None)
    if narrow is None or (total == I64 and terms >= _EXACT_TERMS):
        rounds = total == F32 and is_matrix and replay.precision == "bfloat16"
        return BF16 if rounds else total, total
    return narrow, I32 if narrow == I8 else total


def einsum(*operands: Any, total: DType | None = None) -> Any:
    # By default, GPUs and TPUs multiply float32 in a lower precision.
    return jnp.einsum(*operands, precision=lax.Precision.HIGHEST, preferred_element_type=total)


def contract(
    replay: Replay, product: mlir.Operation, nest: Structured, extents: Sequence[int]
) -> Any:
    """The sum of a body's `product` over the reduced loops, which stay as axes of size 1."""
    a, b = (jnp.array(replay.values[x], ndmin=len(extents), copy=False) for x in product.operands)
    reduced, factors, labels = nest.reduced, [], []
    for factor in (a, b):
        shape = [extents[i] if i in reduced else n for i, n in enumerate(factor.shape)]
        factors.append(jnp.broadcast_to(factor, shape).squeeze())
        labels.append([axis for axis, size in enumerate(shape) if size != 1])
    shape = contracted_shape(a, b, reduced)
    is_matrix = not ({*labels[0]} <= {*labels[1]} or {*labels[1]} <= {*labels[0]})
    terms = math.prod(extents[loop] for loop in reduced)
    narrow, total = _narrowed(replay, product.operands, a.dtype, terms, is_matrix)
    if (windows := _windows(replay, product, nest, extents)) is not None:
        found = _convolve(
            windows, replay.values[windows.image].astype(narrow), b.astype(narrow), total
        )
    else:
        left, right = (x.astype(narrow) for x in factors)
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        found = einsum(left, labels[0], right, labels[1], kept, total=total)
    return found.astype(a.dtype).reshape(shape)


class _Tap(NamedTuple):
    """A slice of an array that has all of its last axis."""

    image: mlir.Value
    starts: tuple[int, ...]
    steps: tuple[int, ...]


class _Windows(NamedTuple):
    """Taps that form a grid. Each field but the first has an entry for all axes but the last."""

    image: mlir.Value
    starts: Sequence[int]
    steps: Sequence[int]
    sizes: Sequence[int]  # of a tap
    counts: Sequence[int]  # of taps
    gaps: Sequence[int]  # between them


def _box(replay: Replay, op: mlir.Operation | None, name: str) -> list[tuple[int, ...]] | None:
    """The offsets, sizes and strides of `op`, if it is this slicing op and they are known."""
    if op is None or op.name != f"tensor.{name}_slice":
        return None
    part, whole = (op.result, op.operands[0]) if name == "extract" else op.operands[:2]
    dynamic: list[Any] = [replay.values.get(x) for x in op.operands[1 + (name == "insert") :]]
    if part.type.rank != whole.type.rank or any(x is None or is_traced(x) for x in dynamic):
        return None
    return nests.box_of(op, list(map(int, dynamic)))


def _joined(replay: Replay, value: mlir.Value) -> list[mlir.Value]:
    """The arrays that `value` joins along its last axis, if it does."""
    *leading, end = replay.values[value].shape
    parts: list[mlir.Value] = []
    while end and (box := _box(replay, op := mlir.producer(value), "insert")):
        offsets, sizes, strides = box
        if [*sizes[:-1]] != leading or offsets[-1] + sizes[-1] != end or {*strides} != {1}:
            break
        assert op is not None
        parts, value, end = [op.operands[0], *parts], op.operands[1], offsets[-1]
    return [] if end else parts


def _taps(replay: Replay, value: mlir.Value, depth: int) -> list[_Tap]:
    """`value` as slices side by side, looking through `depth` joins."""
    op, rank = mlir.producer(value), value.type.rank
    if op is not None and (box := _box(replay, op, "extract")):
        offsets, sizes, strides = box
        if sizes[-1] == replay.values[op.operands[0]].shape[-1]:
            return [
                _Tap(
                    image,
                    tuple(a + b * c for a, b, c in zip(starts, offsets, steps, strict=False)),
                    tuple(a * b for a, b in zip(steps, strides, strict=False)),
                )
                for image, starts, steps in _taps(replay, op.operands[0], depth)
            ]
    parts = _joined(replay, value) if depth else []
    found = [tap for part in parts for tap in _taps(replay, part, depth - 1)]
    return found or [_Tap(value, (0,) * (rank - 1), (1,) * (rank - 1))]


def _windows(
    replay: Replay, product: mlir.Operation, nest: Structured, extents: Sequence[int]
) -> _Windows | None:
    """What the left factor is, if the op is `patches @ weights` of floats."""
    *points, column, depth = range(max(nest.rank, 2))
    wanted = [(*points, depth), (depth, column), (*points, column)]
    if len(points) < 2 or list(map(len, nest.dims)) != list(map(len, wanted)):
        return None
    given = zip(itertools.chain(*nest.dims), itertools.chain(*wanted), strict=True)
    if any(loop != other and (loop is not None or extents[other] > 1) for loop, other in given):
        return None
    if [*product.operands] != [*nest.block.arguments][:2] or product.name != "arith.mulf":
        return None
    patches = product.parent.operands[0]
    for joins in range(_DEEPEST_PATCHES, 0, -1):
        first, *others = taps = _taps(replay, patches, joins)
        if not others or any((x.image, x.steps) != (first.image, first.steps) for x in others):
            continue
        along = [sorted({*starts}) for starts in zip(*(tap.starts for tap in taps), strict=True)]
        gaps = [starts[1] - starts[0] if len(starts) > 1 else 1 for starts in along]
        grid = (range(x[0], x[0] + gap * len(x), gap) for x, gap in zip(along, gaps, strict=True))
        counts, sizes = list(map(len, along)), replay.values[patches].shape[:-1]
        if [tap.starts for tap in taps] == list(itertools.product(*grid)):
            return _Windows(first.image, first.starts, first.steps, sizes, counts, gaps)
    return None


def _convolve(windows: _Windows, image: Any, weights: Any, total: DType) -> Any:
    """The axes before the first that has several taps are the batch."""
    _, starts, steps, sizes, counts, gaps = windows
    batch = next(axis for axis, count in enumerate(counts) if count > 1)
    ends = np.add(starts, 1) + np.subtract(sizes, 1) * steps + np.subtract(counts, 1) * gaps
    skips = [*steps[:batch], *[1] * (len(steps) - batch)]
    image = image[tuple(map(slice, starts, ends, skips))]
    image = image.reshape(-1, *image.shape[batch:])
    filters = weights.reshape(-1, *counts[batch:], image.shape[-1])  # their loops are column, depth
    last = image.ndim - 1
    order = (0, last, *range(1, last))
    return lax.conv_general_dilated(
        image,
        filters,
        steps[batch:],
        "VALID",
        rhs_dilation=gaps[batch:],
        dimension_numbers=lax.ConvDimensionNumbers(order, order, order),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=total,
    )
