"""Rules for the vector dialect.

Vectors are formulas like tensors. So a small one ends up in registers, and one that is far larger
than the registers becomes loops.
"""

from collections.abc import Sequence
from typing import Any

from ...ir import dtypes, mlir, nests, symbolic
from ...ir.mlir import ir
from ...ir.symbolic import Index, Shape
from ..formulas import Constant, Lazy, Node, apply, axis_indices, position
from ..lowering import Lowering, is_cheap, rule
from ..operations import Operation, identity
from .elements import element, node_of, part_of, store_element


def _reusable(lowering: Lowering, vector: Lazy) -> Lazy:
    return vector if is_cheap(vector) else lowering.copy(vector)


@rule("vector.broadcast")
def _broadcast(lowering: Lowering, op: mlir.Operation, value: Any) -> list[Any]:
    shape = tuple(op.result.type.shape)
    if not isinstance(value, Lazy):
        return [Lazy(shape, node_of(value, dtypes.dtype_of(op.result.type)))]
    pairs = zip(value.shape, axis_indices(len(shape))[len(shape) - len(value.shape) :], strict=True)
    return [
        Lazy(
            shape,
            _reusable(lowering, value).at([0 if size == 1 else index for size, index in pairs]),
        )
    ]


@rule("vector.step")
def _step(lowering: Lowering, op: mlir.Operation) -> list[Any]:
    return [Lazy(tuple(op.result.type.shape), position(*axis_indices(1)))]


@rule("vector.transpose")
def _transpose(lowering: Lowering, op: mlir.Operation, vector: Lazy) -> list[Any]:
    return [vector.permuted(mlir.attribute(op, "permutation"))]


@rule("vector.extract")
def _extract(lowering: Lowering, op: mlir.Operation, vector: Lazy, *dynamic: Index) -> list[Any]:
    indices = nests.merged(mlir.attribute(op, "static_position"), iter(dynamic))
    return [element(lowering, vector, indices, op.result.type)]


@rule("vector.insert")
def _insert(
    lowering: Lowering, op: mlir.Operation, value: Any, vector: Lazy, *dynamic: Index
) -> list[Any]:
    indices = nests.merged(mlir.attribute(op, "static_position"), iter(dynamic))
    store_element(lowering, result := lowering.owned(vector), indices, value)
    return [result]


@rule("vector.extract_strided_slice")
def _extract_slice(lowering: Lowering, op: mlir.Operation, vector: Lazy) -> list[Any]:
    rank, offsets = len(vector.shape), mlir.attribute(op, "offsets")
    return [
        vector.sliced(
            (*offsets, *[0] * (rank - len(offsets))), tuple(op.result.type.shape), (1,) * rank
        )
    ]


def _combine(op: mlir.Operation) -> Operation:
    dtype = dtypes.dtype_of(op.result.type)
    return Operation(nests.vector_combiner(op), dtype, dtype)


def _reduced(
    lowering: Lowering, op: mlir.Operation, terms: Lazy, count: int, start: Any
) -> list[Any]:
    combine = _combine(op)
    first = (
        Constant(terms.dtype, (), identity(combine))
        if start is None
        else node_of(start, terms.dtype)
    )
    return [element(lowering, lowering.reduce(terms, count, combine, first), (), op.result.type)]


@rule("vector.multi_reduction", "vector.reduction")
def _reduction(
    lowering: Lowering, op: mlir.Operation, vector: Lazy, start: Any = None
) -> list[Any]:
    reduced = mlir.attribute(op, "reduction_dims", [0])
    order = [*(axis for axis in range(len(vector.shape)) if axis not in reduced), *reduced]
    return _reduced(lowering, op, vector.permuted(order), len(reduced), start)


def _product(dtype: dtypes.DType, *factors: Node) -> Node:
    is_float = dtypes.kind(dtype) == "f"
    widen = "arith.extf" if is_float else "arith.extsi"
    wide = (x if x.dtype == dtype else apply(Operation(widen, x.dtype, dtype), x) for x in factors)
    return apply(Operation("arith.mulf" if is_float else "arith.muli", dtype, dtype), *wide)


@rule("vector.contract")
def _contract(
    lowering: Lowering, op: mlir.Operation, lhs: Lazy, rhs: Lazy, start: Any
) -> list[Any]:
    left, right, kept = (
        [x.position for x in one.results] for one in mlir.attribute(op, "indexing_maps")
    )
    sizes = dict(zip(left + right, lhs.shape + rhs.shape, strict=True))
    order = list(dict.fromkeys(kept + left + right))
    indices = dict(zip(order, axis_indices(len(order)), strict=True))
    factors = [
        _reusable(lowering, x).at([indices[loop] for loop in loops])
        for x, loops in ((lhs, left), (rhs, right))
    ]
    terms = Lazy(
        tuple(sizes[loop] for loop in order), _product(dtypes.dtype_of(op.result.type), *factors)
    )
    return _reduced(lowering, op, terms, len(order) - len(kept), start)


@rule("vector.outerproduct")
def _outerproduct(
    lowering: Lowering, op: mlir.Operation, lhs: Lazy, rhs: Any, start: Any = None
) -> list[Any]:
    right = rhs.at(axis_indices(2)[1:]) if isinstance(rhs, Lazy) else node_of(rhs, lhs.dtype)
    product = _product(lhs.dtype, lhs.node, right)
    total = apply(_combine(op), start.node, product) if start else product
    return [Lazy(tuple(op.result.type.shape), total)]


def _window(
    lowering: Lowering, op: mlir.Operation, array: Lazy, at: Sequence[Index], lanes: Shape
) -> Lazy:
    """The part of `array` that a transfer touches. It is smaller than `lanes` at the far edges."""
    nests.require_plain_transfer(op)
    leading, promised = len(at) - len(lanes), mlir.attribute(op, "in_bounds", [True] * len(lanes))
    sizes = [
        count if inside else symbolic.minimum(count, symbolic.relu(size - start))
        for count, inside, size, start in zip(
            lanes, promised, array.shape[leading:], at[leading:], strict=True
        )
    ]
    box = [tuple(at), (*[1] * leading, *sizes), (1,) * len(at)]
    return part_of(lowering, array, box, range(leading, len(at)))


@rule("vector.transfer_read", "vector.load")
def _read(lowering: Lowering, op: mlir.Operation, array: Lazy, *rest: Any) -> list[Any]:
    lanes, rank = tuple(op.result.type.shape), len(array.shape)
    part = _window(lowering, op, array, rest[:rank], lanes)
    if part.shape == lanes:
        return [part]
    padded = lowering.copy(Lazy(lanes, node_of(rest[rank], array.dtype)))
    lowering.write(Lazy(part.shape, padded.node), part)
    return [padded]


@rule("vector.transfer_write", "vector.store")
def _write(
    lowering: Lowering, op: mlir.Operation, vector: Lazy, array: Lazy, *at: Index
) -> list[Any]:
    target = array if isinstance(op.operands[1].type, ir.MemRefType) else lowering.owned(array)
    part = _window(lowering, op, target, at[: len(array.shape)], vector.shape)
    lowering.write(part, Lazy(part.shape, vector.node))
    return [target] * len(op.results)
