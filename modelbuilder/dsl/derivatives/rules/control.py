"""The derivatives of loops and branches: the same ones, run backwards."""

import functools
from collections.abc import Sequence
from typing import Any

from ....ir import effects, mlir, scf, trace
from ....ir.registers import Reg
from ..sweep import Sweep, refusal, rule


def _open_totals(sweep: Sweep, op: mlir.Operation, gradients: Sequence[Any]) -> None:
    """Makes, before the region opens, the arrays that its reverse adds to."""
    if gradients:
        raise refusal(op, f"an {op.name} with results")
    for value in map(effects.root_buffer, mlir.free_values(op)):
        if value in sweep.active:
            sweep.total(value)


def _reverse(sweep: Sweep, op: mlir.Operation, region: int, trip: Any = None) -> None:
    with sweep.forward.inside(op, trace.current().region.op, trip):
        sweep.run(mlir.operations(mlir.body(op, region))[:-1])


@rule("scf.for", "scf.parallel", "scf.while")
def _loop(sweep: Sweep, op: mlir.Operation, *gradients: Any) -> None:
    # In order, even for mb.prange: iterations that read one element all add to its gradient.
    _open_totals(sweep, op, gradients)
    for test in mlir.operations(mlir.body(op)) if op.name == "scf.while" else ():
        if sweep.active & effects.written_buffers(test):
            raise refusal(op, "a loop whose condition writes to what is differentiated")
    trips = sweep.forward.trips(op)
    with scf.loop(0, trips, around=functools.partial(trace.nested, "mb.range")) as counter:
        _reverse(sweep, op, len(op.regions) - 1, trips - 1 - counter)


@rule("scf.if")
def _branch(sweep: Sweep, op: mlir.Operation, *gradients: Any) -> None:
    _open_totals(sweep, op, gradients)
    condition = Reg(sweep.forward.value(op.operands[0]))
    for number, region in enumerate(op.regions):
        if len(region.blocks):
            around = functools.partial(trace.nested, "mb.if_")
            with scf.when(~condition if number else condition, around=around):
                _reverse(sweep, op, number)


@rule("func.call")
def _call(sweep: Sweep, op: mlir.Operation, *gradients: Any) -> None:
    is_ours = effects.has_body(effects.callee_of(op))
    raise refusal(op, "a recursion that the data end" if is_ours else "a C function")
