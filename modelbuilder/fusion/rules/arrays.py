"""Rules for tensors and memrefs. The lanes of a memref of vectors are its last axes."""

from typing import Any

import numpy as np

from ...ir import dtypes, mlir, nests, symbolic
from ...ir.mlir import DYNAMIC, ir
from ...ir.routines import rule_name
from ...ir.signature import full_shape
from ...ir.symbolic import Index, Shape
from ..formulas import Constant, Lazy, axis_indices, load
from ..lowering import Lowering, rule
from ..variables import users
from .elements import element, part_of, require_equal, require_inside, store_element

_INDEXING = (
    "memref.load", "memref.store", "memref.dim", "mb.scatter",
    "bufferization.to_tensor", "bufferization.materialize_in_destination",
)  # fmt: skip


@rule("tensor.empty")
def _empty(lowering: Lowering, op: mlir.Operation, *sizes: Index) -> list[Any]:
    type_ = op.result.type
    return [Lazy(nests.merged(type_.shape, iter(sizes)), Constant(dtypes.dtype_of(type_)))]


@rule("memref.alloc", "memref.alloca")
def _allocate(lowering: Lowering, op: mlir.Operation, *sizes: Index) -> list[Any]:
    type_ = op.result.type
    return [lowering.new(nests.merged(full_shape(type_), iter(sizes)), dtypes.dtype_of(type_))]


@rule("memref.dealloc")
def _deallocate(lowering: Lowering, op: mlir.Operation, buffer: Lazy) -> list[Any]:
    return []  # memory is freed after its last use anyway


@rule("tensor.dim", "memref.dim")
def _dim(lowering: Lowering, op: mlir.Operation, array: Lazy, axis: int) -> list[Any]:
    return [array.shape[axis]]


@rule("tensor.cast", "memref.cast", "vector.type_cast")
def _cast(lowering: Lowering, op: mlir.Operation, array: Lazy) -> list[Any]:
    pairs = zip(array.shape, full_shape(op.result.type), strict=True)
    shape = tuple(
        size if wanted == DYNAMIC else require_equal(lowering, op, [size, wanted])
        for size, wanted in pairs
    )
    return [Lazy(shape, array.node)]


@rule("bufferization.to_tensor")
def _to_tensor(lowering: Lowering, op: mlir.Operation, buffer: Lazy) -> list[Any]:
    return [Lazy(buffer.shape, buffer.node)]  # it is copied only if the buffer changes first


@rule("bufferization.to_buffer")
def _to_buffer(lowering: Lowering, op: mlir.Operation, tensor: Lazy) -> list[Any]:
    strided = _takes_any_strides(op.result)
    if "read_only" not in op.attributes:
        return [lowering.owned(tensor, strided=strided)]
    return [tensor if strided and tensor.is_whole else lowering.contiguous(tensor)]


def _takes_any_strides(buffer: mlir.Value) -> bool:
    """Whether `buffer` is only ever indexed, so that its layout makes no difference."""
    return all(
        _takes_any_strides(user.result)
        if user.name == "memref.subview"
        else rule_name(user) in _INDEXING
        for user in users(buffer)
    )


@rule("bufferization.materialize_in_destination", "memref.copy")
def _overwrite(lowering: Lowering, op: mlir.Operation, source: Lazy, target: Lazy) -> list[Any]:
    if len(op.results):
        return [source]
    for sizes in zip(source.shape, target.shape, strict=True):
        require_equal(lowering, op, sizes)
    lowering.write(target, source)
    return []


@rule("tensor.extract", "memref.load")
def _load(lowering: Lowering, op: mlir.Operation, array: Lazy, *indices: Index) -> list[Any]:
    return [element(lowering, array, indices, op.result.type)]


@rule("memref.store")
def _store(
    lowering: Lowering, op: mlir.Operation, value: Any, buffer: Lazy, *indices: Index
) -> list[Any]:
    store_element(lowering, buffer, indices, value)
    return []


@rule("tensor.insert")
def _insert(
    lowering: Lowering, op: mlir.Operation, value: Any, tensor: Lazy, *indices: Index
) -> list[Any]:
    store_element(lowering, result := lowering.owned(tensor, strided=True), indices, value)
    return [result]


@rule("tensor.from_elements")
def _from_elements(lowering: Lowering, op: mlir.Operation, *elements: Any) -> list[Any]:
    shape, dtype = tuple(op.result.type.shape), dtypes.dtype_of(op.result.type)
    if all(use.owner.name == "tensor.reshape" and use.operand_number for use in op.result.uses):
        return [elements]  # a shape, which stays symbolic
    result = lowering.new(shape, dtype)
    for index, value in zip(np.ndindex(shape), elements, strict=True):
        store_element(lowering, result, index, value)
    return [result]


def reshaped(lowering: Lowering, array: Lazy, shape: Shape) -> Lazy:
    if 0 in shape:
        return Lazy(shape, Constant(array.dtype))
    result = array.reshaped(shape) or lowering.copy(array).reshaped(shape)
    assert result is not None
    return result


@rule("tensor.reshape")
def _reshape(lowering: Lowering, op: mlir.Operation, array: Lazy, sizes: Any) -> list[Any]:
    if isinstance(sizes, Lazy):
        sizes = [
            element(lowering, sizes, [i], ir.IndexType.get()) for i in range(op.result.type.rank)
        ]
    require_equal(lowering, op, [symbolic.product(array.shape), symbolic.product(sizes)])
    return [reshaped(lowering, array, tuple(sizes))]


@rule("tensor.expand_shape", "memref.expand_shape", "vector.shape_cast")
def _expand(lowering: Lowering, op: mlir.Operation, array: Lazy, *sizes: Index) -> list[Any]:
    shape = nests.merged(op.result.type.shape, iter(sizes))
    require_equal(lowering, op, [symbolic.product(array.shape), symbolic.product(shape)])
    return [reshaped(lowering, array, shape)]


@rule("tensor.collapse_shape", "memref.collapse_shape")
def _collapse(lowering: Lowering, op: mlir.Operation, array: Lazy) -> list[Any]:
    groups = mlir.attribute(op, "reassociation")
    shape = tuple(symbolic.product(array.shape[i] for i in group) for group in groups)
    return [reshaped(lowering, array, shape)]


def _part(
    lowering: Lowering, op: mlir.Operation, array: Lazy, dynamic: Any, type_: mlir.Type
) -> Lazy:
    offsets, sizes, steps = nests.box_of(op, dynamic)
    lanes = array.shape[len(sizes) :]
    box = [(*offsets, *[0] * len(lanes)), (*sizes, *lanes), (*steps, *[1] * len(lanes))]
    kept = nests.kept_axes(mlir.attribute(op, "static_sizes"), type_.shape)
    return part_of(lowering, array, box, [*kept, *range(len(sizes), len(array.shape))])


@rule("tensor.extract_slice", "memref.subview")
def _slice(lowering: Lowering, op: mlir.Operation, array: Lazy, *dynamic: Index) -> list[Any]:
    return [_part(lowering, op, array, dynamic, op.result.type)]


@rule("tensor.insert_slice")
def _insert_slice(
    lowering: Lowering, op: mlir.Operation, source: Lazy, tensor: Lazy, *dynamic: Index
) -> list[Any]:
    result = lowering.owned(tensor, strided=True)
    lowering.write(_part(lowering, op, result, dynamic, op.operands[0].type), source)
    return [result]


@rule("memref.reinterpret_cast")
def _reinterpret(
    lowering: Lowering, op: mlir.Operation, buffer: Lazy, *dynamic: Index
) -> list[Any]:
    (offset,), sizes, strides = nests.box_of(op, dynamic)
    lanes = full_shape(op.result.type.element_type)
    last = offset + symbolic.dot((size - 1 for size in sizes), strides)
    room = symbolic.product(buffer.shape[: len(buffer.shape) - len(lanes)])
    require_inside(lowering, (room,), [offset], [last], count=symbolic.product(sizes))
    within = symbolic.row_major_strides((1, *lanes))
    steps = (*(stride * within[0] for stride in strides), *within[1:])
    place = buffer.offset + offset * within[0] + symbolic.dot(axis_indices(len(steps)), steps)
    return [Lazy((*sizes, *lanes), load(buffer.load.storage, place))]
