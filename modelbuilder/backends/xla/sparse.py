"""Rules for the sparse routines, as gathers and scatters that any XLA device has."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ir import mlir
from ...ir.sparse_routines import format_of, keys
from ..interpreter.scalars import result_dtype
from .arrays import element, index_dtype
from .replay import Replay, rule, static


def coordinates(op: mlir.Operation, first: Any, second: Any) -> tuple[Any, Any]:
    """The row and the column of each entry. Past the end of `indptr`, the row is one too large."""
    if format_of(op) == "coo":
        return jnp.asarray(first), jnp.asarray(second)
    ends = jnp.zeros(first.shape, first.dtype).at[second[1:]].add(1, mode="drop")
    return lax.cumsum(ends), jnp.asarray(first)


def _added(target: Any, indices: tuple[Any, ...], terms: Any) -> Any:
    place = target.at[tuple(x.astype(index_dtype(target.size + 1)) for x in indices)]
    return (place.max if target.dtype.kind == "b" else place.add)(terms, mode="drop")


@rule(*keys("todense"))
def todense(replay: Replay, op: mlir.Operation, data: Any, *rest: Any) -> list[Any]:
    dense = jnp.zeros(static(op, rest[2:]), data.dtype)
    return [_added(dense, coordinates(op, *rest[:2]), data) if dense.size else dense]


@rule(*keys("fromdense"))
def fromdense(replay: Replay, op: mlir.Operation, dense: Any, nnz: Any) -> list[Any]:
    (size,), dtype = static(op, [nnz]), result_dtype(op, 1)
    present = jnp.not_equal(dense, 0)
    rows, columns = (x.astype(dtype) for x in jnp.nonzero(present, size=size, fill_value=0))
    data = unpadded(element(dense, [rows, columns]), present.sum())
    if format_of(op) == "coo":
        return [data, rows, columns]
    return [data, columns, jnp.cumulative_sum(present.sum(1), dtype=dtype, include_initial=True)]


def unpadded(entries: Any, count: Any) -> Any:
    """`entries`, with zeros from position `count` on."""
    return jnp.where(jnp.arange(len(entries)) < count, entries, entries.dtype.type(0))


@rule(*keys("matvec", "matmat"))
def product(replay: Replay, op: mlir.Operation, data: Any, *rest: Any) -> list[Any]:
    first, second, *sizes, x = rest
    (height, width), (rows, columns) = static(op, sizes), coordinates(op, first, second)
    if mlir.attribute(op, "transpose"):
        rows, columns, height = columns, rows, width
        rows = jnp.where(columns < len(x), rows, height)
    y = jnp.zeros((height, *x.shape[1:]), x.dtype)
    if not (y.size and x.size and data.size):
        return [y]
    return [_added(y, (rows,), (data.astype(x.dtype) * element(x, [columns]).T).T)]


@rule("mb.sparse.gtsv2")
def gtsv(replay: Replay, op: mlir.Operation, dl: Any, d: Any, du: Any, b: Any) -> list[Any]:
    return [lax.linalg.tridiagonal_solve(dl, d, du, b) if b.size else b]
