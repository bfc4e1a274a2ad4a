"""Splits off the last iteration of a loop whose last block alone is shorter."""

from ....ir import mlir, nests, symbolic
from ....ir.mlir import ir
from ..indices import Indices, is_counted


def _varies(loop: mlir.Operation) -> int:
    """How many slices in a loop have a size that is not constant."""
    indices = Indices()
    boxes = (
        nests.box_of(op, list(op.operands)[1:])
        for op in mlir.walk(loop)
        if op.name == "memref.subview"
    )
    return sum(not isinstance(indices(size), int) for _, sizes, _ in boxes for size in sizes)


def _peel(loop: mlir.Operation) -> None:
    """Splits off a loop's last iteration, if that leaves more of the others' slices one size."""
    count = Indices().count(loop)
    if count is None or not isinstance(count.trips, int) or count.trips < 2:
        return
    before, stop = _varies(loop), loop.operands[1]
    final = count.start + count.step * (count.trips - 1)
    with ir.InsertionPoint(loop), loop.location:
        last = symbolic.to_value(final)
    loop.operands[1] = last
    if _varies(loop) == before:
        loop.operands[1] = stop
        return
    rest = loop.clone(ir.InsertionPoint(loop)).operation
    with ir.InsertionPoint(rest), loop.location:
        loop.operands[0], loop.operands[1] = last, symbolic.to_value(final + 1)


def peel_all(op: mlir.Operation) -> None:
    def children() -> list[mlir.Operation]:
        return [
            x for region in op.regions for block in region.blocks for x in mlir.operations(block)
        ]

    for inner in children():
        if is_counted(inner) and isinstance(Indices()(inner.operands[0]), int):
            _peel(inner)
    for inner in children():
        peel_all(inner)
