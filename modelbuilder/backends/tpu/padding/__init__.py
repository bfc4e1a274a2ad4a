"""Gives each array of dynamic size a static size that it never passes.

What lies past its true end may be anything, so reductions are told where to stop, and writes leave
it alone. A loop whose last block alone is shorter has that iteration split off instead. Whatever
has no bound is left as it is, for `limits` to refuse.

peeling      splits those iterations off
padder       what stands for each dynamic array
array_rules  pads whole arrays
slice_rules  pads parts of them
"""

import contextlib

from ....ir import mlir, symbolic
from ....ir.mlir import ir
from . import slice_rules  # noqa: F401  (it fills the rule table)
from .array_rules import repeats_of
from .padder import Padder, UnboundedError, is_dynamic
from .peeling import peel_all


def _dynamic_ops(op: mlir.Operation) -> list[mlir.Operation]:
    """Those inside `op` that take or give a dynamic shape, each after the ops of its own body."""
    found = []
    for block in (block for region in op.regions for block in region.blocks):
        for inner in mlir.operations(block):
            repeats = repeats_of(inner)
            found += [] if repeats else _dynamic_ops(inner)
            values = (*inner.operands, *inner.results, *(repeats or ())[:1])
            found += [inner] * any(map(is_dynamic, values))
    return found


def make_static(function: mlir.Operation) -> None:
    """Rewrites a function in place. An op that cannot be made static stays, with what it uses."""
    if not _dynamic_ops(function):
        return
    peel_all(function)
    padder, done = Padder(), []
    for op in mlir.walk(function):
        is_sum = op.name.startswith("arith.") and isinstance(op.results[0].type, ir.IndexType)
        if (
            is_sum
            and op.name != "arith.constant"
            and isinstance(x := padder.indices(op.result), int)
        ):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(symbolic.to_value(x))
    for op in _dynamic_ops(function):
        with contextlib.suppress(UnboundedError):
            padder.run(op)
            if op.parent.name.startswith("linalg."):  # before that body is copied
                op.erase()
            else:
                done.append(op)
    for op in reversed(done):
        if not any(list(result.uses) for result in op.results):
            op.erase()
