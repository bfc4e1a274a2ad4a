"""Lets `x = f(x)` in a loop take turns between two blocks of memory, and not copy at each step."""

from typing import Any

from ....fusion import lowering as fusion
from ....fusion.formulas import Lazy, Storage
from ....fusion.indices import byte_count
from ....ir import mlir, scf, symbolic
from ....ir.mlir import ir
from ...llvm import unit
from ...llvm.pointers import Pointer, call, variable
from . import tasks
from .lowering import Lowering, is_whole_temporary, rule

_SMALL = 2048  # elements; fewer are copied in no time


@rule("bufferization.materialize_in_destination")
def _overwrite(lowering: Lowering, op: mlir.Operation, source: Lazy, target: Lazy) -> list[Any]:
    if not len(op.results) and source.shape == target.shape and _is_carried(lowering, op, target):
        storage = target.load.storage
        source = lowering.apart_from(target, source)
        if _is_disposable(lowering, source):
            lowering.protect(storage)
            _swap(lowering, storage, source.load.storage)
            return []
    return fusion.RULES[op.name](lowering, op, source, target)


def _is_carried(lowering: Lowering, op: mlir.Operation, target: Lazy) -> bool:
    """Whether `op` is a step's last use of all of a large temporary from outside its loop."""
    if op.parent.name not in ("scf.for", "scf.while") or not is_whole_temporary(target):
        return False
    if op.block != mlir.body(op.parent, len(op.parent.regions) - 1):
        return False
    storage, ops = target.load.storage, mlir.operations(op.block)
    if storage.depth >= lowering.queue.depth or type(storage.pointer) is not Pointer:
        return False
    later = (x for other in ops[ops.index(op) + 1 :] for x in mlir.free_values(other))
    buffers = (lowering.buffers.get(x) for x in later)
    is_last = not any(x is not None and x.load.storage is storage for x in buffers)
    return is_last and not symbolic.is_nonnegative(_SMALL - symbolic.product(target.shape))


def _is_disposable(lowering: Lowering, source: Lazy) -> bool:
    """Whether `source` is memory that this step has made, and has no further use for."""
    if not is_whole_temporary(source):
        return False
    storage, named = source.load.storage, (*lowering.tensors.values(), *lowering.buffers.values())
    is_plain = storage.pointer is None or type(storage.pointer) is Pointer
    is_own = storage.depth == lowering.queue.depth
    return is_plain and is_own and not any(storage in x.node.storages for x in named)


def _is_within(op: mlir.Operation, block: mlir.Block) -> bool:
    while op.name != "llvm.func" and op.block != block:
        op = op.parent
    return op.name != "llvm.func"


def _swap(lowering: Lowering, old: Storage, new: Storage) -> None:
    """Has `new` made in a spare block, which `old` then lives in for the next step."""
    block, home = ir.InsertionPoint.current.block, old.pointer
    loop = block.owner.operation
    with ir.InsertionPoint(loop):
        spare = tasks.on_heap(old.dtype, old.shape, unit.frame().allocations)
        current, other = variable(home), variable(spare)

    def loaded(slot: Pointer, within: mlir.Block) -> Pointer:
        with ir.InsertionPoint.at_block_begin(within):
            pointer = slot.follow(dtype=old.dtype)
        unit.current().bases.add(pointer.value)
        return pointer

    lowering.adopt(new, made := loaded(other, block))
    new.is_temporary = True
    lowering.flush()
    current[0], other[0] = made, current.follow()
    for body in (region.blocks[0] for region in loop.regions):
        now = loaded(current, body)
        for user, position in [(x.owner.operation, x.operand_number) for x in home.value.uses]:
            if _is_within(user, body):
                user.operands[position] = now.value
    with ir.InsertionPoint(loop.block):
        with scf.when(current[0].ne(home.address)):
            call("memcpy", [home, spare, byte_count(old.dtype, old.shape)], Pointer)
        tasks.free(spare)
