"""Rules for loops, conditions, calls and checks. Whatever they carry goes through VMEM."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ....errors import RangeError, UnsupportedError
from ....ir import dtypes, effects, mlir, nests, routines
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import create, new_block
from ..kernels.kernel import when
from ..kernels.terms import shape_of
from ..registers import arithmetic, blocks
from ..registers.arithmetic import WORD, both, bounds, compare
from ..registers.blocks import Vregs
from .buffers import Buffer
from .resident import Resident, rule


@contextmanager
def loop(start: Vregs, stop: Vregs, step: Vregs) -> Iterator[Vregs]:
    """A loop whose bounds fit in a word. Yields its counter."""
    low, high, multiple = (
        bounds(start)[0],
        bounds(stop)[1] - 1,
        math.gcd(start.multiple, step.multiple),
    )
    op = create("scf.for", [blocks.scalar(x).value for x in (start, stop, step)], [], 1)
    with new_block(op, [op.operands[0].type]) as (counter,):
        yield Vregs((Reg(counter),), start.dtype, (), (low, max(low, high)), multiple)
        create("scf.yield")


def _as_word(resident: Resident, op: mlir.Operation, bound: Vregs) -> Vregs:
    where = mlir.where(op)

    def failure(values: Sequence[int]) -> RangeError:
        message = f"a TPU counts in 32 bits, so a loop cannot go to {values[0]}"
        return RangeError(message, where=where)

    fits = both(compare("sge", bound, WORD[0]), compare("sle", bound, WORD[1]))
    resident.check(fits, [bound], failure)
    return arithmetic.bounded(arithmetic.select(fits, bound, 0), *WORD)


def _slots(resident: Resident, op: mlir.Operation, values: Sequence[mlir.Value]) -> list[Buffer]:
    if any(isinstance(value.type, ir.MemRefType) for value in values):
        raise UnsupportedError(f"on a TPU, {op.name} cannot yield a memref", where=mlir.where(op))
    return [resident.allocate(shape_of(x), dtypes.dtype_of(x.type)) for x in values]


def _fill(resident: Resident, slots: Sequence[Buffer], held: Sequence[Any]) -> None:
    for slot, x in zip(slots, list(map(resident.load, held)), strict=True):
        slot.store(x)


@rule("scf.for")
def _for(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    start, stop, step, *state = resident.operands(op)
    if compare("sge", start, stop).known:
        return state
    slots = _slots(resident, op, op.results)
    _fill(resident, slots, state)
    with loop(*(_as_word(resident, op, bound) for bound in (start, stop, step))) as counter:
        _fill(
            resident, slots, resident.run_block(mlir.body(op), [counter, *map(Buffer.load, slots)])
        )
    return list(map(Buffer.load, slots))


@rule("scf.parallel")
def _parallel(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    nests.require_no_results(op)
    limits = [_as_word(resident, op, bound) for bound in resident.operands(op)]
    rank = len(limits) // 3
    if not any(compare("sge", limits[i], limits[rank + i]).known for i in range(rank)):
        with ExitStack() as stack:
            counters = [stack.enter_context(loop(*limits[i::rank])) for i in range(rank)]
            resident.run_block(mlir.body(op), counters)
    return []


@rule("scf.if")
def _if(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    condition, slots = resident[op.operands[0]], _slots(resident, op, op.results)
    for region, taken in zip(op.regions, (condition, compare("eq", condition, 0)), strict=True):
        if len(region.blocks) and taken.known != 0:
            with when(taken):
                _fill(resident, slots, resident.run_block(region.blocks[0]))
    return list(map(Buffer.load, slots))


@rule("scf.while")
def _while(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    state, passed = _slots(resident, op, op.operands), _slots(resident, op, op.results)
    _fill(resident, state, resident.operands(op))
    loop_ = create("scf.while", [], [], 2)
    with new_block(loop_):
        goes_on, *rest = resident.run_block(mlir.body(op), list(map(Buffer.load, state)))
        _fill(resident, passed, rest)
        # After a failed check, the loop may have lost its reason to end.
        create(
            "scf.condition",
            [arithmetic.mask(blocks.scalar(both(goes_on, resident.is_healthy()))).value],
        )
    with new_block(loop_, region=1):
        _fill(resident, state, resident.run_block(mlir.body(op, 1), list(map(Buffer.load, passed))))
        create("scf.yield")
    return list(map(Buffer.load, passed))


@rule("func.call")
def _call(resident: Resident, op: mlir.Operation) -> list[Any]:
    return resident.run_block(
        mlir.body(effects.callee_of(op)), list(map(resident.held, op.operands))
    )


@rule(*routines.CHECKS)
def _check(resident: Resident, op: mlir.Operation) -> list[Any]:
    ok, *values = resident.operands(op)
    resident.check(ok, values, lambda found: routines.check_failure(op, found[: len(values)]))
    return []
