"""How long a function can take at most, judged from its shapes and its loops' bounds."""

import math

from ...fusion.operations import KNOWN, Operation
from ...ir import mlir, nests, routines

_ACCESS = 30  # cycles for one element, which may be far from the last
_ELEMENT_OPS = ("tensor.extract", "memref.load", "memref.store")
_SIZED_ROUTINES = ("mb.check", "mb.scan", "mb.scatter")


def is_within(function: mlir.Operation, cycles: int) -> bool:
    """Whether a call is sure to end within about this many cycles, even with no vectors."""

    def bound(op: mlir.Operation) -> float:
        if (repeats := _repeats(op)) > cycles:
            return math.inf
        total = _own_cycles(op)
        for block in (block for region in op.regions for block in region.blocks):
            for inner in mlir.operations(block):
                if (total := total + bound(inner)) > cycles:
                    return math.inf
        return max(repeats, 1) * total

    return bound(function) <= cycles


def _own_cycles(op: mlir.Operation) -> float:
    if op.name in KNOWN:
        return Operation.of(op).cost
    return _ACCESS if routines.rule_name(op) in (*_ELEMENT_OPS, "mb.scatter") else 0.5


def _repeats(op: mlir.Operation) -> float:
    name = routines.rule_name(op)
    if name in _ELEMENT_OPS:
        return 1
    if name == "scf.while" or (op.name == "func.call" and name not in _SIZED_ROUTINES):
        return math.inf
    if name in ("scf.for", "scf.parallel"):
        start, stop = map(mlir.constant_integer, op.operands[:2])
        is_one_loop = len(mlir.body(op).arguments) == 1 + len(op.results)
        return stop - start if is_one_loop and start is not None and stop is not None else math.inf
    shapes = [getattr(value.type, "shape", ()) for value in (*op.operands, *op.results)]
    if any(mlir.DYNAMIC in shape for shape in shapes):
        return math.inf
    if name.startswith("linalg.") and len(op.regions):
        extents = nests.Structured(op).extents(shapes[: len(op.operands)])
        return math.prod(max(sizes, default=1) for sizes in extents)
    return max(map(math.prod, shapes), default=1)
