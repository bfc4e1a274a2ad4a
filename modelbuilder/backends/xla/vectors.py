"""Rules for the vector dialect. To XLA, a vector is one more array."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...ir import mlir, nests
from . import arrays
from .buffers import contents, updated
from .products import einsum
from .replay import Replay, rule
from .scalars import FUNCTIONS
from .structured import combine


@rule("vector.broadcast")
def _broadcast(replay: Replay, op: mlir.Operation, value: Any) -> list[Any]:
    return [jnp.broadcast_to(value, op.result.type.shape)]


@rule("vector.step")
def _step(replay: Replay, op: mlir.Operation) -> list[Any]:
    return [jnp.arange(op.result.type.shape[0], dtype=np.int64)]


def _position(op: mlir.Operation, dynamic: Sequence[Any]) -> tuple[Any, ...]:
    return nests.merged(mlir.attribute(op, "static_position"), iter(dynamic))


@rule("vector.extract")
def _extract(replay: Replay, op: mlir.Operation, vector: Any, *dynamic: Any) -> list[Any]:
    return [arrays.element(vector, _position(op, dynamic))]


@rule("vector.insert")
def _insert(
    replay: Replay, op: mlir.Operation, value: Any, vector: Any, *dynamic: Any
) -> list[Any]:
    return [arrays.with_element(vector, _position(op, dynamic), value)]


@rule("vector.multi_reduction")
def _multi_reduction(replay: Replay, op: mlir.Operation, vector: Any, start: Any) -> list[Any]:
    axes = mlir.attribute(op, "reduction_dims")
    return [combine(nests.vector_combiner(op), start, vector, axes)]


@rule("vector.reduction")
def _reduction(replay: Replay, op: mlir.Operation, vector: Any, *start: Any) -> list[Any]:
    first, rest = (start[0], vector) if start else (vector[0], vector[1:])
    return [combine(nests.vector_combiner(op), first, rest, [0]) if rest.size else first]


@rule("vector.contract")
def _contract(replay: Replay, op: mlir.Operation, lhs: Any, rhs: Any, start: Any) -> list[Any]:
    left, right, kept = nests.contraction_loops(op)
    return [start + einsum(lhs.astype(start.dtype), left, rhs.astype(start.dtype), right, kept)]


@rule("vector.outerproduct")
def _outerproduct(replay: Replay, op: mlir.Operation, lhs: Any, rhs: Any, *start: Any) -> list[Any]:
    product = jnp.outer(lhs, rhs).reshape(op.result.type.shape)
    return [FUNCTIONS[nests.vector_combiner(op)](start[0], product) if start else product]


def _lanes(op: mlir.Operation, at: Sequence[Any], shape: Sequence[int]) -> list[Any]:
    """The indices in the array of each lane of a transfer."""
    nests.require_plain_transfer(op)
    steps = [*[0] * (len(at) - len(shape)), *jnp.indices(shape, np.int64, sparse=True)]
    return [start + step for start, step in zip(at, steps, strict=True)]


@rule("vector.transfer_read", "vector.load")
def _read(replay: Replay, op: mlir.Operation, source: Any, *rest: Any) -> list[Any]:
    array = contents(source)
    indices = _lanes(op, rest[: array.ndim], op.result.type.shape)
    vector = arrays.element(array, indices)
    for padding in rest[array.ndim :]:
        for index, size in zip(indices, array.shape, strict=True):
            vector = jnp.where(index < size, vector, padding)
    return [vector]


@rule("vector.transfer_write", "vector.store")
def _write(replay: Replay, op: mlir.Operation, vector: Any, target: Any, *at: Any) -> list[Any]:
    array = contents(target)
    indices = _lanes(op, at[: array.ndim], vector.shape)
    return updated(target, arrays.with_element(array, indices, vector) if array.size else array)
