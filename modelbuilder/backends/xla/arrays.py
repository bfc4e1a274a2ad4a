"""Rules for tensors.

The module checks its own indices, and a failed check does not stop an XLA program. So every access
here stays inside its array, whatever the indices are.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...errors import AllocationError
from ...ir import dtypes, mlir, nests
from ...ir.signature import full_shape
from ..interpreter.scalars import result_dtype
from .replay import Replay, is_traced, rule, static

_LARGEST_ARRAY = 2**48  # bytes. XLA aborts the process on sizes near the limit of its integers.


@rule("tensor.empty")
def allocate(replay: Replay, op: mlir.Operation, *sizes: Any) -> list[Any]:
    shape = static(op, nests.merged(full_shape(op.result.type), iter(sizes)))
    dtype = result_dtype(op)
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > _LARGEST_ARRAY:
        message = f"cannot allocate {dtypes.describe(dtype, shape)}"
        raise AllocationError(message, where=mlir.where(op))
    return [lax.full(shape, 0, dtype)]


@rule("tensor.dim", "memref.dim")
def _dim(replay: Replay, op: mlir.Operation, array: Any, axis: Any) -> list[Any]:
    return [np.int64(array.shape[static(op, [axis])[0]])]


def window(array: Any, offsets: Sequence[Any], sizes: Sequence[int], steps: Sequence[int]) -> Any:
    """An evenly stepped box of `array`."""
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, steps, strict=True)]
    if 0 in sizes or np.greater(spans, array.shape).any():
        return jnp.zeros(sizes, array.dtype)
    part = lax.dynamic_slice(array, _narrow(offsets, array), spans, allow_negative_indices=False)
    return part if spans == list(sizes) else lax.slice(part, [0] * len(spans), spans, steps)


def with_window(array: Any, offsets: Sequence[Any], part: Any, steps: Sequence[int]) -> Any:
    """`array`, with `part` in the place of such a box."""
    spans = [(size - 1) * step + 1 for size, step in zip(part.shape, steps, strict=True)]
    if not part.size or np.greater(spans, array.shape).any():
        return array
    if spans != list(part.shape):
        around = window(array, offsets, spans, [1] * len(spans))
        part = around.at[tuple(slice(None, None, step) for step in steps)].set(part)
    return lax.dynamic_update_slice(
        array, part, _narrow(offsets, array), allow_negative_indices=False
    )


def index_dtype(size: int) -> Any:
    """32 bits where they suffice: JAX cannot transpose or batch wider indices unless x64 is on."""
    return np.int32 if size < 2**31 else np.int64


def _narrow(indices: Sequence[Any], array: Any) -> tuple[Any, ...]:
    """`indices` in the index dtype for `array`. Those that were outside it still are."""
    dtype = index_dtype(array.size)
    clips: list[Any] = [jnp.clip if is_traced(index) else np.clip for index in indices]
    triples = zip(clips, indices, array.shape, strict=False)
    return tuple(clip(index, -1, size).astype(dtype) for clip, index, size in triples)


def element(array: Any, indices: Sequence[Any]) -> Any:
    """`array[indices]`, where the indices may be arrays."""
    rest = array.shape[len(indices) :]
    shape = (*np.broadcast_shapes(*map(np.shape, indices)), *rest)
    if not indices or not array.size:
        return jnp.zeros(shape, array.dtype) if indices else array
    if shape != rest:
        place = jnp.asarray(array).at[_narrow(indices, array)]
        return place.get(mode="clip", wrap_negative_indices=False)
    if not any(map(is_traced, [array, *indices])):
        return array[tuple(np.clip(indices, 0, np.subtract(array.shape[: len(indices)], 1)))]
    sizes = [*[1] * len(indices), *rest]
    return window(array, [*indices, *[0] * len(rest)], sizes, [1] * array.ndim).reshape(rest)


def with_element(array: Any, indices: Sequence[Any], value: Any) -> Any:
    """`array`, with `value` in the place of `array[indices]`."""
    if not indices:
        return jnp.reshape(value, array.shape)
    if any(map(np.ndim, indices)):
        place = jnp.asarray(array).at[_narrow(indices, array)]
        return place.set(value, mode="drop", wrap_negative_indices=False)
    rest = array.shape[len(indices) :]
    part = jnp.reshape(value, (*[1] * len(indices), *rest))
    return with_window(array, [*indices, *[0] * len(rest)], part, [1] * array.ndim)


@rule("tensor.extract")
def _extract(replay: Replay, op: mlir.Operation, array: Any, *indices: Any) -> list[Any]:
    return [element(array, indices)]


@rule("tensor.insert")
def _insert(replay: Replay, op: mlir.Operation, value: Any, array: Any, *indices: Any) -> list[Any]:
    return [with_element(array, indices, value)]


@rule("tensor.from_elements")
def _from_elements(replay: Replay, op: mlir.Operation, *elements: Any) -> list[Any]:
    make: Any = jnp.array if any(map(is_traced, elements)) else np.array
    return [make(elements, result_dtype(op)).reshape(op.result.type.shape)]


@rule("tensor.reshape")
def _reshape(replay: Replay, op: mlir.Operation, array: Any, shape: Any) -> list[Any]:
    return [array.reshape(static(op, shape))]


def regrouped(op: mlir.Operation, shape: Sequence[int], sizes: Sequence[Any]) -> tuple[int, ...]:
    """The shape that an expand_shape or a collapse_shape gives."""
    if op.name.endswith("expand_shape"):
        return static(op, nests.merged(op.result.type.shape, iter(sizes)))
    groups = mlir.attribute(op, "reassociation")
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


@rule("tensor.expand_shape", "tensor.collapse_shape")
def _regroup(replay: Replay, op: mlir.Operation, array: Any, *sizes: Any) -> list[Any]:
    return [array.reshape(regrouped(op, array.shape, sizes))]


class Box:
    """The part of an array that a slicing op names. `type_` is that of the part."""

    def __init__(
        self, op: mlir.Operation, whole: Sequence[int], dynamic: Sequence[Any], type_: mlir.Type
    ) -> None:
        offsets, sizes, steps = nests.box_of(op, dynamic)
        lanes = whole[len(sizes) :]  # of a memref of vectors
        self._offsets = (*offsets, *[0] * len(lanes))
        self._sizes = (*static(op, sizes), *lanes)
        self._steps = (*static(op, steps), *[1] * len(lanes))
        kept = nests.kept_axes(mlir.attribute(op, "static_sizes"), type_.shape)
        self.shape = (*(self._sizes[axis] for axis in kept), *lanes)

    def read(self, array: Any) -> Any:
        return window(array, self._offsets, self._sizes, self._steps).reshape(self.shape)

    def write(self, array: Any, part: Any) -> Any:
        return with_window(array, self._offsets, part.reshape(self._sizes), self._steps)


@rule("tensor.extract_slice")
def _slice(replay: Replay, op: mlir.Operation, array: Any, *dynamic: Any) -> list[Any]:
    return [Box(op, array.shape, dynamic, op.result.type).read(array)]


@rule("tensor.insert_slice")
def _insert_slice(
    replay: Replay, op: mlir.Operation, part: Any, array: Any, *dynamic: Any
) -> list[Any]:
    return [Box(op, array.shape, dynamic, op.operands[0].type).write(array, part)]


def scattered(op: mlir.Operation, target: Any, positions: Any, updates: Any) -> Any:
    """What "mb.scatter" makes of `target`."""
    if not target.size or not positions.size:
        return target
    dtype, combine = np.dtype(mlir.attribute(op, "dtype")), mlir.attribute(op, "combine")
    flat, updates = (jnp.ravel(x).astype(dtype) for x in (target, updates))
    positions = jnp.where(positions < 0, flat.size, jnp.minimum(positions, flat.size))
    positions = positions.ravel().astype(index_dtype(flat.size + positions.size))
    if combine == "set":
        # The last of several writes to one place wins, whereas XLA may choose any.
        order = jnp.arange(positions.size, dtype=positions.dtype)
        last = jnp.zeros(flat.size, order.dtype).at[positions].max(order, mode="drop")
        positions = jnp.where(element(last, [positions]) == order, positions, flat.size + order)
        flat = flat.at[positions].set(updates, mode="drop", unique_indices=True)
    else:
        method = {"maximum": "max", "minimum": "min"}.get(combine, combine)
        method = (
            {"add": "max", "multiply": "min"}.get(method, method)
            if dtype == dtypes.BOOL
            else method
        )
        flat = getattr(flat.at[positions], method)(updates, mode="drop")
    return flat.astype(target.dtype).reshape(target.shape)


@rule("mb.scan")
def _scan(replay: Replay, op: mlir.Operation, array: Any) -> list[Any]:
    running = jnp.cumsum if mlir.attribute(op, "combine") == "add" else jnp.cumprod
    return [running(array, mlir.attribute(op, "axis"), array.dtype)]
