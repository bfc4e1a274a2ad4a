"""Rules for tensors and memrefs. The lanes of a memref of vectors are its array's last axes."""

import math
from typing import Any

import numpy as np

from ...errors import AllocationError, ShapeError
from ...ir import dtypes, mlir, nests
from ...ir.signature import full_shape
from .machine import Machine, require_inside, rule
from .scalars import result_dtype


@rule("tensor.empty", "memref.alloc", "memref.alloca")
def _allocate(machine: Machine, op: mlir.Operation, *sizes: Any) -> list[Any]:
    static, dtype = machine.once(op, lambda op: (full_shape(op.result.type), result_dtype(op)))
    return [_zeros(op, tuple(map(int, nests.merged(static, iter(sizes)))), dtype)]


def _zeros(op: mlir.Operation, shape: tuple[int, ...], dtype: dtypes.DType) -> Any:
    try:
        return np.zeros(shape, dtype)
    except (MemoryError, ValueError):
        raise AllocationError(
            f"cannot allocate {dtypes.describe(dtype, shape)}", where=mlir.where(op)
        ) from None


@rule("memref.dealloc")
def _deallocate(machine: Machine, op: mlir.Operation, buffer: Any) -> list[Any]:
    return []


@rule("tensor.dim", "memref.dim")
def _dim(machine: Machine, op: mlir.Operation, array: Any, axis: Any) -> list[Any]:
    return [np.int64(array.shape[axis])]


@rule("tensor.cast", "memref.cast", "vector.type_cast")
def _cast(machine: Machine, op: mlir.Operation, array: Any) -> list[Any]:
    sizes = zip(full_shape(op.result.type), array.shape, strict=True)
    if any(wanted not in (mlir.DYNAMIC, size) for wanted, size in sizes):
        raise ShapeError(f"cannot cast {array.shape} to {op.result.type}", where=mlir.where(op))
    return [array]


@rule("bufferization.to_tensor", "bufferization.to_buffer")
def _copy(machine: Machine, op: mlir.Operation, array: Any) -> list[Any]:
    return [np.array(array, order="C", copy=None if "read_only" in op.attributes else True)]


@rule("bufferization.materialize_in_destination", "memref.copy")
def _overwrite(machine: Machine, op: mlir.Operation, source: Any, target: Any) -> list[Any]:
    if len(op.results):
        return [source]
    target[...] = source
    return []


@rule("tensor.extract", "memref.load")
def _load(machine: Machine, op: mlir.Operation, array: Any, *indices: Any) -> list[Any]:
    require_inside(op, array.shape, indices)
    element = array[indices]
    return [element.copy() if len(indices) < array.ndim else element]


@rule("memref.store")
def _store(
    machine: Machine, op: mlir.Operation, value: Any, array: Any, *indices: Any
) -> list[Any]:
    require_inside(op, array.shape, indices)
    array[indices] = value
    return []


@rule("tensor.insert")
def _insert(
    machine: Machine, op: mlir.Operation, value: Any, array: Any, *indices: Any
) -> list[Any]:
    _store(machine, op, value, result := np.array(array), *indices)
    return [result]


@rule("tensor.from_elements")
def _from_elements(machine: Machine, op: mlir.Operation, *elements: Any) -> list[Any]:
    return [np.array(elements, result_dtype(op)).reshape(op.result.type.shape)]


@rule("tensor.reshape")
def _reshape(machine: Machine, op: mlir.Operation, array: Any, shape: Any) -> list[Any]:
    return [np.reshape(array, shape)]


@rule("tensor.expand_shape", "memref.expand_shape")
def _expand(machine: Machine, op: mlir.Operation, array: Any, *sizes: Any) -> list[Any]:
    return [array.reshape(nests.merged(op.result.type.shape, iter(sizes)))]


@rule("tensor.collapse_shape", "memref.collapse_shape")
def _collapse(machine: Machine, op: mlir.Operation, array: Any) -> list[Any]:
    groups = mlir.attribute(op, "reassociation")
    return [array.reshape([math.prod(array.shape[axis] for axis in group) for group in groups])]


def _part(op: mlir.Operation, array: Any, dynamic: Any, type_: mlir.Type) -> Any:
    """The view that a slicing op names, with the rank of `type_`."""
    offsets, sizes, strides = nests.box_of(op, [int(value) for value in dynamic])
    spans = list(zip(offsets, sizes, strides, strict=True))
    if all(sizes):
        require_inside(op, array.shape, offsets, [at + (n - 1) * step for at, n, step in spans])
    else:
        spans = [(0, n, 1) for n in sizes]
    kept = nests.kept_axes(mlir.attribute(op, "static_sizes"), type_.shape)
    key = [
        slice(at, at + n * step, step) if i in kept else at for i, (at, n, step) in enumerate(spans)
    ]
    return np.asarray(array)[(*key, ...)]


@rule("tensor.extract_slice", "memref.subview")
def _slice(machine: Machine, op: mlir.Operation, array: Any, *dynamic: Any) -> list[Any]:
    return [_part(op, array, dynamic, op.result.type)]


@rule("tensor.insert_slice")
def _insert_slice(
    machine: Machine, op: mlir.Operation, source: Any, array: Any, *dynamic: Any
) -> list[Any]:
    _part(op, result := np.array(array), dynamic, op.operands[0].type)[...] = source
    return [result]


@rule("memref.reinterpret_cast")
def _reinterpret(machine: Machine, op: mlir.Operation, buffer: Any, *dynamic: Any) -> list[Any]:
    (offset,), sizes, strides = nests.box_of(op, [int(value) for value in dynamic])
    flat = buffer.reshape(-1, copy=False)
    if all(sizes):
        last = offset + sum(
            (size - 1) * stride for size, stride in zip(sizes, strides, strict=True)
        )
        require_inside(op, flat.shape, [offset], [last])
    steps = [stride * flat.itemsize for stride in strides]
    return [
        np.ndarray(
            sizes, flat.dtype, flat.view(np.uint8), offset * flat.itemsize * all(sizes), steps
        )
    ]


@rule("mb.scatter")
def _scatter(
    machine: Machine, op: mlir.Operation, target: Any, positions: Any, updates: Any
) -> list[Any]:
    result = np.array(target, order="C") if len(op.results) else target
    dtype, combine = np.dtype(mlir.attribute(op, "dtype")), mlir.attribute(op, "combine")
    flat, inside = (
        result.reshape(-1, copy=False).view(dtype),
        (positions >= 0) & (positions < result.size),
    )
    positions, updates = positions[inside], updates[inside].view(dtype)
    if combine == "set":
        flat[positions] = updates
    else:
        getattr(np, combine).at(flat, positions, updates)
    return [result] * len(op.results)


@rule("mb.scan")
def _scan(machine: Machine, op: mlir.Operation, array: Any) -> list[Any]:
    ufunc = getattr(np, mlir.attribute(op, "combine"))
    return [ufunc.accumulate(array, mlir.attribute(op, "axis"), array.dtype)]


@rule("mb.compress")
def _compress(machine: Machine, op: mlir.Operation, array: Any, mask: Any, count: Any) -> list[Any]:
    return [array[(*[slice(None)] * mlir.attribute(op, "axis"), mask)]]


@rule("mb.growable")
def _growable(machine: Machine, op: mlir.Operation) -> list[Any]:
    return [np.zeros(0, result_dtype(op))]


@rule("mb.reserve")
def _reserve(machine: Machine, op: mlir.Operation, memory: Any, count: Any) -> list[Any]:
    if count > memory.size:
        larger = _zeros(op, (max(int(count), 2 * memory.size),), memory.dtype)
        larger[: memory.size] = memory
        machine.values[op.operands[0]] = larger
    return []
