"""Rules for the vector dialect."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import mlir, nests
from ...ir.mlir import ir
from .machine import Machine, require_inside, rule
from .scalars import FUNCTIONS
from .structured import combine


@rule("vector.broadcast")
def _broadcast(machine: Machine, op: mlir.Operation, value: Any) -> list[Any]:
    return [np.broadcast_to(value, op.result.type.shape)]


@rule("vector.step")
def _step(machine: Machine, op: mlir.Operation) -> list[Any]:
    return [np.arange(op.result.type.shape[0])]


@rule("vector.shape_cast")
def _shape_cast(machine: Machine, op: mlir.Operation, vector: Any) -> list[Any]:
    return [vector.reshape(op.result.type.shape)]


@rule("vector.transpose")
def _transpose(machine: Machine, op: mlir.Operation, vector: Any) -> list[Any]:
    return [vector.transpose(mlir.attribute(op, "permutation"))]


def _position(op: mlir.Operation, vector: Any, dynamic: Sequence[Any]) -> tuple[Any, ...]:
    position = nests.merged(mlir.attribute(op, "static_position"), iter(dynamic))
    require_inside(op, vector.shape, position)
    return position


@rule("vector.extract")
def _extract(machine: Machine, op: mlir.Operation, vector: Any, *dynamic: Any) -> list[Any]:
    return [vector[_position(op, vector, dynamic)]]


@rule("vector.insert")
def _insert(
    machine: Machine, op: mlir.Operation, value: Any, vector: Any, *dynamic: Any
) -> list[Any]:
    result = np.array(vector)
    result[_position(op, vector, dynamic)] = value
    return [result]


@rule("vector.extract_strided_slice")
def _extract_slice(machine: Machine, op: mlir.Operation, vector: Any) -> list[Any]:
    spans = zip(mlir.attribute(op, "offsets"), mlir.attribute(op, "sizes"), strict=True)
    return [vector[tuple(slice(start, start + size) for start, size in spans)]]


@rule("vector.multi_reduction")
def _multi_reduction(machine: Machine, op: mlir.Operation, vector: Any, start: Any) -> list[Any]:
    return [combine(nests.vector_combiner(op), start, vector, mlir.attribute(op, "reduction_dims"))]


@rule("vector.reduction")
def _reduction(machine: Machine, op: mlir.Operation, vector: Any, *start: Any) -> list[Any]:
    first, rest = (start[0], vector) if start else (vector[0], vector[1:])
    return [combine(nests.vector_combiner(op), first, rest, [0]) if len(rest) else first]


@rule("vector.contract")
def _contract(machine: Machine, op: mlir.Operation, lhs: Any, rhs: Any, start: Any) -> list[Any]:
    left, right, kept = nests.contraction_loops(op)
    return [start + np.einsum(lhs.astype(start.dtype), left, rhs.astype(start.dtype), right, kept)]


@rule("vector.outerproduct")
def _outerproduct(
    machine: Machine, op: mlir.Operation, lhs: Any, rhs: Any, *start: Any
) -> list[Any]:
    product = np.multiply.outer(lhs, rhs)
    return [FUNCTIONS[nests.vector_combiner(op)](start[0], product) if start else product]


def _window(
    op: mlir.Operation, array: Any, at: Sequence[Any], lanes: Sequence[int]
) -> tuple[Any, Any]:
    """The part of `array` that a transfer touches, and the lanes that match it."""
    nests.require_plain_transfer(op)
    leading = len(at) - len(lanes)
    promised = [True] * leading + mlir.attribute(op, "in_bounds", [True] * len(lanes))
    counts = [1] * leading + list(lanes)
    ends = [
        start + n - 1 if inside else 0
        for start, n, inside in zip(at, counts, promised, strict=True)
    ]
    require_inside(
        op,
        [size if inside else 2**63 for size, inside in zip(array.shape, promised, strict=False)],
        at,
        ends,
    )
    part = array[
        (*at[:leading], *(slice(i, i + n) for i, n in zip(at[leading:], lanes, strict=True)), ...)
    ]
    return part, tuple(map(slice, part.shape))


@rule("vector.transfer_read", "vector.load")
def _read(machine: Machine, op: mlir.Operation, array: Any, *rest: Any) -> list[Any]:
    at, padding = rest[: array.ndim], rest[array.ndim :] or [0]
    part, lanes = _window(op, array, at, op.result.type.shape)
    result = np.full(op.result.type.shape, padding[0], array.dtype)
    result[lanes] = part
    return [result]


@rule("vector.transfer_write", "vector.store")
def _write(machine: Machine, op: mlir.Operation, vector: Any, array: Any, *at: Any) -> list[Any]:
    target = array if isinstance(op.operands[1].type, ir.MemRefType) else np.array(array)
    part, lanes = _window(op, target, at[: array.ndim], vector.shape)
    part[...] = vector[lanes]
    return [target] * len(op.results)
