"""Refuses writes that the iterations of `mb.prange` are certain to make to one place."""

from ...errors import TraceError
from ...ir import mlir, symbolic, trace
from ...ir.mlir import ir
from ...ir.symbolic import Index


def refuse_race(home: trace.Region, position: Index) -> None:
    """Checks a write at `position` in an array that was made in the region `home`."""
    for region in reversed(trace.current().region.inside(home)):
        if region.kind == "mb.if_":  # which may single out one iteration
            return
        if region.kind == "mb.prange" and not _varies(position, region.op):
            raise TraceError(
                "every iteration of mb.prange writes to this same place, so they would race",
                fix="Give each iteration its own element and reduce afterwards, or use mb.range.",
            )


def _varies(index: Index | None, loop: mlir.Operation) -> bool:
    """Whether `index` can differ between two iterations of `loop`."""
    for symbol in symbolic.leaves(index or 0):
        op = symbol.value.owner
        op = op.owner.operation if isinstance(op, ir.Block) else op.operation
        if symbol.role == "counter" and op != loop:
            if _varies(symbol.low, loop) or _varies(symbol.high, loop):
                return True
            continue
        while op is not None and op != loop:
            op = op.parent
        if op is not None:
            return True
    return False
