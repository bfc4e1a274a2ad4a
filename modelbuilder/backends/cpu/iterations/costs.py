"""Roughly what the ops in a loop take."""

import math

from ....fusion.operations import KNOWN, Operation
from ....ir import dtypes, mlir
from ....ir.mlir import DYNAMIC, ir

TYPICAL_TRIPS = 32
_DIVISION = 25  # of integers, in ops; vectors have no instruction for it
_DIVISIONS = ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui", "arith.floordivsi")


def cycles(op: mlir.Operation) -> int:
    """Of an op's own arithmetic."""
    if op.name.startswith(("linalg.", "vector.")):
        shapes = (getattr(x.type, "shape", ()) for x in op.operands)
        counts = (math.prod(TYPICAL_TRIPS if n == DYNAMIC else n for n in x) for x in shapes)
        return max(counts, default=0) * (sum(map(cycles, mlir.walk(op))) if len(op.regions) else 1)
    if op.name not in KNOWN or op.name == "arith.index_cast":
        return 0
    if op.name in _DIVISIONS and mlir.constant_integer(op.operands[1]) is None:
        return _DIVISION
    is_address = isinstance(op.operands[-1].type, ir.IndexType) or op.name == "arith.andi"
    return 0 if is_address else Operation.of(op).cost


def is_scalar_only(op: mlir.Operation) -> bool:
    """Whether vectors would do `op` a lane at a time."""
    is_wide = op.name == "arith.muli" and dtypes.dtype_of(op.result.type).itemsize == 8
    return is_wide or op.name in _DIVISIONS
