"""Finds how much room a tape needs, by running a loop beforehand on copies of what it writes."""

from collections.abc import Mapping

from ...ir import effects, mlir, routines, structured, symbolic
from ...ir.mlir import ir
from ...ir.symbolic import Index
from ...ir.trace import create, new_block
from . import pruning
from .sizes import Sizes, Tally, is_growable, writable


def cloned(op: mlir.Operation, values: Mapping[mlir.Value, mlir.Value]) -> mlir.Operation:
    """A copy of `op` at the insertion point, which uses `values` in place of their keys."""
    copy = op.clone(ir.InsertionPoint.current).operation
    for user in (copy, *mlir.walk(copy)):
        for number, operand in enumerate(user.operands):
            if operand in values:
                user.operands[number] = values[operand]
    return copy


def largest(extent: Index, block: mlir.Block, outermost: mlir.Operation, sizes: Sizes) -> Index:
    """The most that `extent` is in `block`, by a run of as much of `outermost` as decides it."""
    counts = {x: sizes.reserved(x) for x in _shared(outermost) if is_growable(x)}
    with ir.InsertionPoint(outermost):
        copies = {x: _copied(x, counts.get(x)) for x in _shared(outermost)}
        tally, count = Tally(), len(block.operations)
        with ir.InsertionPoint.at_block_terminator(block):
            tally.raise_to(extent)
        trial = cloned(outermost, copies)
        pruning.erase_others(mlir.operations(block)[count - 1 : -1], set())
        needed = pruning.needs_of([trial], [tally.buffer], pruning.is_check, {}).ops
        pruning.require_repeatable(needed)
        pruning.erase_others([trial], needed)
        for op in reversed([trial, *mlir.walk(trial)]):
            if op.name == "scf.parallel":
                _run_in_order(op)
        return tally.read()


def _shared(op: mlir.Operation) -> list[mlir.Value]:
    """The buffers from outside `op` that it writes."""
    written = effects.written_buffers(op)
    return [x for x in mlir.free_values(op) if x in written]


def _copied(buffer: mlir.Value, reserved: Tally | None) -> mlir.Value:
    if reserved is None:
        return writable(structured.snapshot(buffer))
    (copy,), count = routines.call_routine("growable", [], [buffer.type]), reserved.read()
    routines.call_routine("reserve", [copy, symbolic.to_value(count)], [], keep=False)
    old, new = (structured.subview(x, structured.Box((0,), (count,), (1,))) for x in (buffer, copy))
    operands = [structured.snapshot(old), new]
    create("bufferization.materialize_in_destination", operands, writable=ir.UnitAttr.get())
    return copy


def _run_in_order(parallel: mlir.Operation) -> None:
    with ir.InsertionPoint(parallel):
        loop = create("scf.for", list(parallel.operands), [], 1)
    with new_block(loop, [ir.IndexType.get()]) as (counter,):
        end = create("scf.yield")
    mlir.body(parallel).arguments[0].replace_all_uses_with(counter)
    for op in mlir.operations(mlir.body(parallel))[:-1]:
        op.move_before(end)
    parallel.erase()
