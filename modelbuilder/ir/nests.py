"""Reads structured linalg ops and constants, for every back end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from . import blobs, dtypes, effects, mlir
from .combiners import COMBINERS
from .mlir import DYNAMIC, ir

_IN_PURE_BODY = (*effects.ARITHMETIC, "linalg.index", "tensor.extract")


class Structured:
    """A linalg op as a nest of loops around a body."""

    def __init__(self, op: mlir.Operation) -> None:
        maps = mlir.indexing_maps(op) if len(op.regions) else None
        if maps is None:
            raise UnsupportedError(f"{op.name} is not supported", where=mlir.where(op))
        self.block = mlir.body(op)
        *self.body, end = mlir.operations(self.block)
        self.yielded = list(end.operands)
        self.input_count = len(maps) - len(self.yielded)
        self.rank: int = maps[0].n_dims
        self.indices: list[list[Any]] = [list(one.results) for one in maps]
        # The loop behind each dimension of each operand; None where it is not just a loop.
        self.dims = [tuple(map(loop_of, indices)) for indices in self.indices]
        kept = {loop for dims in self.dims[self.input_count :] for loop in dims}
        self.reduced = [loop for loop in range(self.rank) if loop not in kept]

    def extents(self, shapes: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """For each loop, the sizes that the operands give it."""
        found: list[list[Any]] = [[] for _ in range(self.rank)]
        for dims, shape in zip(self.dims, shapes, strict=True):
            for loop, size in zip(dims, shape, strict=False):
                if loop is not None:
                    found[loop].append(size)
        return found

    @property
    def is_pure(self) -> bool:
        """Whether the body is arithmetic on scalars, which can run on many points at once."""
        values = [*self.block.arguments, *(x for op in self.body for x in op.results)]
        is_scalar = not any(isinstance(value.type, ir.ShapedType) for value in values)
        return is_scalar and all(op.name.startswith(_IN_PURE_BODY) for op in self.body)

    def combiner(self) -> tuple[str, mlir.Value] | None:
        """`(op, x)` if the one output is updated as `total = op(total, x)` and may be regrouped."""
        if len(self.yielded) != 1:
            return None
        total, op = self.block.arguments[self.input_count], mlir.producer(self.yielded[0])
        if op is None or op.name not in COMBINERS or len(list(total.uses)) != 1:
            return None
        others = [operand for operand in op.operands if operand != total]
        return (op.name, others[0]) if len(others) == 1 else None


def vector_combiner(op: mlir.Operation) -> str:
    """The scalar op for the `kind` of a vector reduction, contraction or outer product."""
    kind = mlir.attribute(op, "kind", "<add>").partition("<")[2].rstrip(">")
    is_float = dtypes.kind(dtypes.dtype_of(op.result.type)) == "f"
    suffix = "f" if is_float else "i"
    return f"arith.{kind}{suffix if kind in ('add', 'mul', 'and', 'or', 'xor') else ''}"


def contraction_loops(op: mlir.Operation) -> list[list[int]]:
    """The loop behind each axis of the two factors of a `vector.contract`, and of its result."""
    if COMBINERS[vector_combiner(op)].ufunc is not np.add:
        raise UnsupportedError("vector.contract is supported only for sums", where=mlir.where(op))
    return [[x.position for x in one.results] for one in mlir.attribute(op, "indexing_maps")]


def loop_of(expression: Any) -> int | None:
    return expression.position if isinstance(expression, ir.AffineDimExpr) else None


def evaluate(expression: Any, dims: Sequence[Any], symbols: Sequence[Any] = ()) -> Any:
    """An affine expression's value, for any kind of integers that have Python's operators."""
    if isinstance(expression, ir.AffineDimExpr):
        return dims[expression.position]
    if isinstance(expression, ir.AffineSymbolExpr):
        return symbols[expression.position]
    if isinstance(expression, ir.AffineConstantExpr):
        return expression.value
    a, b = (evaluate(side, dims, symbols) for side in (expression.lhs, expression.rhs))
    if isinstance(expression, ir.AffineAddExpr | ir.AffineMulExpr):
        return a + b if isinstance(expression, ir.AffineAddExpr) else a * b
    if isinstance(expression, ir.AffineModExpr):
        return a % b
    return (a + b - 1 if isinstance(expression, ir.AffineCeilDivExpr) else a) // b


def merged(static: Sequence[int], dynamic: Any) -> tuple[Any, ...]:
    """`static`, with the next item of the iterator `dynamic` in place of each dynamic entry."""
    return tuple(next(dynamic) if entry == DYNAMIC else entry for entry in static)


def box_of(op: mlir.Operation, dynamic: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The offsets, sizes and strides of a slicing op, given its dynamic operands."""
    values = iter(dynamic)
    return [
        merged(mlir.attribute(op, f"static_{part}"), values)
        for part in ("offsets", "sizes", "strides")
    ]


def kept_axes(sizes: Sequence[int], reduced: Sequence[int]) -> list[int]:
    """The axes of a slice with these static sizes that remain in its rank-reduced shape."""
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        if len(kept) < len(reduced) and size == reduced[len(kept)]:
            kept.append(axis)
    return kept


def constant_of(op: mlir.Operation) -> np.ndarray[Any, Any]:
    """The value of an `arith.constant` or `complex.constant`. It may share the module's memory."""
    type_, value = op.result.type, op.attributes["value"]
    dtype = dtypes.dtype_of(type_)
    if isinstance(value, ir.ArrayAttr):
        return np.asarray(complex(*mlir.attribute(op, "value")), dtype)
    if not isinstance(type_, ir.ShapedType):
        return np.asarray(value.value).astype(dtype)
    if not isinstance(value, ir.DenseElementsAttr) and str(value).startswith("dense_resource"):
        return blobs.bytes_of(op).view(dtype).reshape(type_.shape)
    if isinstance(value, ir.DenseElementsAttr) and dtype.kind != "c":
        if dtype != dtypes.BF16:
            return np.asarray(memoryview(value)).view(dtype)
        if value.is_splat:
            return np.broadcast_to(np.asarray(value.get_splat_value().value, dtype), type_.shape)
    raise UnsupportedError(
        f"a constant of type {type_} in this form is not supported", where=mlir.where(op)
    )


def require_plain_transfer(op: mlir.Operation) -> None:
    """Refuses a vector transfer that is masked or permuted, or whose memref holds vectors."""
    array = op.operands[0 if op.name in ("vector.transfer_read", "vector.load") else 1].type
    map_ = mlir.attribute(op, "permutation_map")
    is_masked = map_ is not None and mlir.attribute(op, "operandSegmentSizes")[-1]
    is_permuted = map_ is not None and map_ != ir.AffineMap.get_minor_identity(
        array.rank, len(map_.results), op.context
    )
    if is_masked or is_permuted or isinstance(array.element_type, ir.VectorType):
        raise UnsupportedError(f"this form of {op.name} is not supported", where=mlir.where(op))


def require_no_results(op: mlir.Operation) -> None:
    if len(op.results):
        raise UnsupportedError(f"{op.name} with results is not supported", where=mlir.where(op))
