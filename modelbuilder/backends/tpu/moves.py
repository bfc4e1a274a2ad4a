"""Finds the ops that only move an array, and that cost less between kernels than in one.

A reshape changes the tiles of an array, so XLA copies it. A slice or a transposition beside the
reshape is part of the same copy.
"""

from collections.abc import Collection

from ...ir import mlir, nests
from .kernels import nesting, terms
from .kernels.kernel import HbmArray
from .kernels.terms import SLICED, Nest, bytes_of
from .steps import Box, Move

FEW_BYTES = 2**16  # which registers can rearrange


def is_copy(op: mlir.Operation | None) -> bool:
    """Whether `op` is a reshape that only XLA does."""
    if op is None or op.name not in terms.RESHAPES or nesting.with_unit_axes(op):
        return False
    return max(bytes_of(op.operands[0]), bytes_of(op.result)) > FEW_BYTES


def of_box(op: mlir.Operation) -> Move | None:
    """One of the `SLICED` ops, unless it skips elements."""
    of = SLICED[op.name]
    starts, sizes, strides = nests.box_of(op, list(op.operands)[of + 1 :])
    if any(stride != 1 for stride in strides) or not all(sizes):
        return None
    box = Box([x if isinstance(x, int) else HbmArray.of(x) for x in starts], sizes)
    into = HbmArray.of(op.operands[1]) if of else None
    return Move(HbmArray.of(op.operands[0]), HbmArray.of(op.result), box, into)


def beside_copy(nest: Nest, users: Collection[mlir.Operation]) -> Move | None:
    """A slice before a reshape, or a transposition before or after one."""
    op, is_before = nest.op, all(map(is_copy, users))
    if op.name == "tensor.extract_slice":
        return of_box(op) if is_before else None
    if op.name != "linalg.generic" or [*nest.reads] != nests.Structured(op).yielded:
        return None
    (access,), (kept,) = nest.accesses, nest.results
    source, target = HbmArray.of(access.tensor), HbmArray.of(op.result)
    loops = [loop for loop, size in zip(access.labels, source.shape, strict=True) if size != 1]
    wanted = [loop for loop, size in zip(kept, target.shape, strict=True) if size != 1]
    is_transposition = not terms.body_of(op) and len(loops) == len(wanted) and {*loops} == {*wanted}
    is_after = is_copy(mlir.producer(access.tensor))
    if not is_transposition or not (is_before or is_after):
        return None
    return Move(source, target, order=list(map(loops.index, wanted)))
