"""Rules for Mosaic's `tpu` ops, in today's forms and in the earlier ones with other attributes."""

import re
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...ir import combiners, dtypes, mlir
from .machine import Machine, require_inside, rule
from .scalars import result_dtype
from .structured import combine


def axis_of(op: mlir.Operation) -> int:
    axes = mlir.attribute(op, "dimensions") or [mlir.attribute(op, "dimension")]
    if len(axes) != 1 or axes[0] is None:
        raise UnsupportedError(f"{op.name} is supported along one axis", where=mlir.where(op))
    return int(axes[0])


def combiner_of(op: mlir.Operation) -> str:
    """The scalar op for the `kind` of a `tpu.all_reduce`."""
    kind = str(op.attributes["kind"]).partition("<")[2].rstrip(">")
    names = {"sum": "add", "max": "maximum", "min": "minimum"}
    if kind not in names:
        raise UnsupportedError(f"{op.name} is not supported for {kind}", where=mlir.where(op))
    return combiners.for_ufunc(names[kind], result_dtype(op)).op


def matmul_loops(op: mlir.Operation) -> list[list[int]]:
    """The loop behind each axis of the two factors of a `tpu.matmul`, and of its result."""
    if "dimension_numbers" not in op.attributes:
        steps = (-1 if mlir.attribute(op, f"transpose_{side}") else 1 for side in ("lhs", "rhs"))
        return [[0, 2][:: next(steps)], [2, 1][:: next(steps)], [0, 1]]
    lists = re.findall(r"\[(.*?)\]", str(op.attributes["dimension_numbers"]))
    left_sum, right_sum, _, _, order, left_batch, right_batch = (
        list(map(int, re.findall(r"\d+", text))) for text in lists
    )
    # Each axis of the result is a pair: which factor it comes from, and its axis there.
    loops = {pair: i for i, pair in enumerate(zip(order[::2], order[1::2], strict=True))}
    rank = len(loops)
    loops |= {(0, axis): rank + i for i, axis in enumerate(left_sum)}
    shared = zip(left_sum + left_batch, right_sum + right_batch, strict=True)
    loops |= {(1, right): loops[0, left] for left, right in shared}
    factors = [[loops[side, i] for i in range(op.operands[side].type.rank)] for side in (0, 1)]
    return [*factors, list(range(rank))]


def matmul(op: mlir.Operation, a: Any, b: Any, start: Any) -> Any:
    left, right, kept = matmul_loops(op)
    work = np.float64 if dtypes.kind(start.dtype) == "f" else start.dtype
    total = np.einsum(a.astype(work), left, b.astype(work), right, kept, optimize=True)
    return (start + total).astype(start.dtype)


@rule("tpu.matmul")
def _matmul(machine: Machine, op: mlir.Operation, *operands: Any) -> list[Any]:
    return [matmul(op, *operands)]


@rule("tpu.iota")
def _iota(machine: Machine, op: mlir.Operation) -> list[Any]:
    shape = op.result.type.shape
    return [np.broadcast_to(np.indices(shape, result_dtype(op), sparse=True)[axis_of(op)], shape)]


def _taken(op: mlir.Operation, x: Any, indices: Any) -> Any:
    axis = axis_of(op)
    require_inside(op, x.shape, [0] * axis + [indices])
    return np.take(x, indices, axis) if indices.ndim == 1 else np.take_along_axis(x, indices, axis)


@rule("tpu.gather")
def _gather(machine: Machine, op: mlir.Operation, x: Any) -> list[Any]:
    return [_taken(op, x, np.array(mlir.attribute(op, "indices")))]


@rule("tpu.dynamic_gather")
def _dynamic_gather(machine: Machine, op: mlir.Operation, x: Any, indices: Any) -> list[Any]:
    # With `dimension`, the op meant its first row of indices for every row of `x`.
    return [_taken(op, x, indices[0] if "dimension" in op.attributes else indices)]


@rule("tpu.dynamic_rotate", "tpu.rotate")
def _rotate(machine: Machine, op: mlir.Operation, x: Any, *given: Any) -> list[Any]:
    axis, at = axis_of(op), np.indices(x.shape, sparse=True)
    amount = int(given[0]) if given else mlir.attribute(op, "amount")
    amount += mlir.attribute(op, "stride", 0) * at[mlir.attribute(op, "stride_dimension", 0)]
    return [np.take_along_axis(x, (at[axis] - amount) % x.shape[axis], axis)]


@rule("tpu.concatenate")
def _concatenate(machine: Machine, op: mlir.Operation, *parts: Any) -> list[Any]:
    return [np.concatenate(parts, axis_of(op))]


@rule("tpu.create_mask")
def _create_mask(machine: Machine, op: mlir.Operation, *limits: Any) -> list[Any]:
    mask = np.zeros(op.result.type.shape, bool)
    ends = np.maximum(limits, 0).reshape(2, -1)
    mask[tuple(map(slice, *ends))] = True
    return [mask]


@rule("tpu.all_reduce")
def _all_reduce(machine: Machine, op: mlir.Operation, x: Any) -> list[Any]:
    axis = mlir.attribute(op, "dim")
    first, rest = np.split(x, [1], axis)
    return [
        np.broadcast_to(
            combine(combiner_of(op), first, rest, [axis]) if rest.size else first, x.shape
        )
    ]


@rule("tpu.broadcast_in_sublanes")
def _broadcast_in_sublanes(machine: Machine, op: mlir.Operation, x: Any) -> list[Any]:
    lane = mlir.attribute(op, "lane")
    require_inside(op, x.shape, [0, lane], [0, lane + len(x) - 1])
    return [np.broadcast_to(x[0, lane : lane + len(x), None], x.shape)]
