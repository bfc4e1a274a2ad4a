"""Refuses writes that the iterations of `mb.prange` are certain to make to one place."""

from ...errors import TraceError
from ...ir import effects, mlir, routines, symbolic, trace
from ...ir.symbolic import Index, Poly

_DETERMINED = ("memref.load", "memref.dim", "scf.for", "scf.parallel")  # besides the pure ops


def refuse_race(home: trace.Region, position: Index | mlir.Value) -> None:
    """Checks a write at `position`, or a tensor of them, in an array made in `home`."""
    for region in reversed(trace.current().region.inside(home)):
        if region.kind == "mb.if_":  # which may single out one iteration
            return
        if region.kind == "mb.prange" and region.op and not _varies(position, region.op):
            raise TraceError(
                "every iteration of mb.prange writes to this same place, so they would race",
                fix="Give each iteration its own element and reduce afterwards, or use range.",
            )


def _varies(position: Index | mlir.Value, loop: mlir.Operation) -> bool:
    """Whether `position` can differ between two iterations of `loop`.

    Memory from outside the loop counts as fixed: if iterations change it, that is a race too.
    """
    if isinstance(position, int | Poly):
        pending = [leaf.value for leaf in symbolic.leaves(position)]
    else:
        pending = [position]
    seen = set(pending)
    for value in pending:
        op = mlir.producer(value) or value.owner.owner.operation
        if not _is_within(op, loop):
            continue
        if op == loop or not _is_determined(op):
            return True
        sources = list(op.operands) if op.name.startswith("scf.") else mlir.free_values(op)
        pending += [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(sources)
    return False


def _is_determined(op: mlir.Operation) -> bool:
    """Whether its results, or its counters, are the same whenever its operands are."""
    name = routines.rule_name(op)
    return name in _DETERMINED or (effects.is_pure(op) and name != "bufferization.to_buffer")


def _is_within(op: mlir.Operation | None, loop: mlir.Operation) -> bool:
    while op is not None and op != loop:
        op = op.parent
    return op is not None
