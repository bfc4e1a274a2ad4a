"""The rule for LAPACK's routines: generated code for small matrices, and calls for the rest."""

from typing import Any

from ....fusion.formulas import Lazy
from ....ir import mlir
from ....ir.lapack_table import PREFIX, ROUTINES, Call
from ..loops.lowering import Lowering, rule
from . import drivers, small


@rule(*(f"mb.{PREFIX}{name}" for name in ROUTINES))
def _routine(lowering: Lowering, op: mlir.Operation, *operands: Lazy) -> list[Any]:
    call = Call.of(op, [operand.shape for operand in operands])
    if small.covers(call):
        return small.lower(lowering, call, operands)
    results = zip(call.results, op.results, strict=True)
    used = {slot.name for slot, value in results if list(value.uses)}
    return drivers.lower(lowering, call, operands, used)
