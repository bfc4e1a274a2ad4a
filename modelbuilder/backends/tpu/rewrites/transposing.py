"""Transposes the operands of a reduction whose tiles would not suit its blocks."""

from collections.abc import Collection

from ....ir import dtypes, mlir, structured
from ....ir.mlir import ir
from ....ir.structured import Operand
from ....ir.trace import to_attribute
from .. import moves
from ..chips import Chip
from ..kernels import nesting
from ..kernels.terms import Access, Nest, shape_of
from ..registers.blocks import LANES, SUBLANES

_SHARE = 8  # of VMEM, that one value of the least block may take


def arrange(op: mlir.Operation, chip: Chip) -> None:
    """Gives a `linalg.generic` copies of those operands. Once is enough."""
    if op.name != "linalg.generic" or any(mlir.DYNAMIC in shape_of(x) for x in op.operands):
        return
    if not (nest := nesting.nest_of(op, chip)) or not nest.reduced:
        return
    for number, argument in enumerate(list(mlir.body(op).arguments)[:-1]):
        if (access := nest.reads.get(argument)) and access.lines and None not in access.lines:
            _transpose(op, number, access, _wanted_last(nest, access, chip))


def _wanted_last(nest: Nest, access: Access, chip: Chip) -> Collection[int]:
    inner = nest.reduced[-1]
    if access in nest.factors:
        # A reshape into heads leaves those in the tiles, where the matrix unit wants a matrix.
        other = nest.factors[1 - nest.factors.index(access)].labels
        own = [x for x in access.labels if x is not None and x not in other and nest.extents[x] > 1]
        return {inner, *sorted(own)[-1:]} if moves.is_copy(mlir.producer(access.tensor)) else ()
    # No block is narrower than the lanes along a loop that is the last axis of some array.
    lanes = {loop for x in nest.accesses for loop in x.labels[-1:]}
    least = [min(n, LANES if i in lanes else SUBLANES) for i, n in enumerate(nest.extents)]
    is_crossed = access.labels[-1] not in nest.results[0][-1:]
    return {inner} if is_crossed and _SHARE * nest.scratch_bytes(least) > chip.vmem_limit else ()


def _transpose(op: mlir.Operation, number: int, access: Access, last: Collection[int]) -> None:
    tensor, loops, maps = access.tensor, access.labels, mlir.indexing_maps(op) or []
    order = sorted(range(len(loops)), key=lambda axis: loops[axis] in last)
    if order == sorted(order):
        return
    shape = tuple(shape_of(tensor)[axis] for axis in order)
    source = Operand(tensor, tuple(map(order.index, sorted(order))), dtypes.dtype_of(tensor.type))
    maker = mlir.producer(tensor)
    # Straight after its source, a move parts no run of small ops that was not parted already.
    is_near = maker is not None and maker.block == op.block
    with ir.InsertionPoint.after(maker) if is_near else ir.InsertionPoint(op), op.location:
        op.operands[number] = structured.arranged(source, shape)
        maps[number] = structured.affine_map(maps[0].n_dims, tuple(loops[axis] for axis in order))
        op.attributes["indexing_maps"] = to_attribute(maps)
