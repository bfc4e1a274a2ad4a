"""Which ops of a block matter, when its arrays die, and which of them have several readers."""

from typing import NamedTuple

from ..ir import effects, mlir
from ..ir.mlir import ir
from ..ir.walking import steps_of


class Liveness(NamedTuple):
    steps: list[tuple[mlir.Operation, list[mlir.Value]]]  # each op, and the arrays that die with it
    yielded: list[mlir.Value]
    remaining: list[mlir.Value]  # the block's own arrays that last to its end
    forks: set[mlir.Value]  # arrays whose formula would be computed in more than one place


def _keeps_positions(op: mlir.Operation, value: mlir.Value) -> bool:
    """Whether `op` computes each element of its result from the same element of `value`."""
    if op.name != "linalg.generic":
        return op.name.startswith(("arith.", "math.", "vector.fma"))
    if len(op.results) != 1 or value.type.shape != op.result.type.shape:
        return False
    maps = mlir.indexing_maps(op) or []
    used = [one for one, operand in zip(maps, op.operands, strict=True) if operand == value]
    is_parallel = maps[-1].is_permutation
    return (
        is_parallel and bool(used) and all(one == maps[-1] or 1 in value.type.shape for one in used)
    )


def liveness_of(block: mlir.Block) -> Liveness:
    ops, end = steps_of(block)
    own = {*block.arguments, *(result for op in ops for result in op.results)}
    yielded = list(end.operands)
    needed, steps = set(yielded), []
    # For each array, what each of its readers ends up in: a reader that fuses passes on its own.
    readers: dict[mlir.Value, set[frozenset[mlir.Operation]]] = {
        x: {frozenset([end])} for x in yielded
    }
    for op in reversed(ops):
        results = list(op.results)
        if needed.isdisjoint(results) and effects.is_removable(op):
            continue
        used = mlir.free_values(op)
        arrays = [value for value in used if isinstance(value.type, ir.ShapedType)]
        steps.append((op, [x for x in (*arrays, *results) if x in own and x not in needed]))
        needed.update(used)
        for value in arrays:
            sinks = frozenset([op])
            if op.name != "tensor.dim":
                if _keeps_positions(op, value) and len(readers.get(op.result, ())) == 1:
                    (sinks,) = readers[op.result]
                readers.setdefault(value, set()).add(sinks)
    forks = {value for value, sinks in readers.items() if len(sinks) > 1}
    remaining = [value for value in (*yielded, *block.arguments) if value in own]
    return Liveness(steps[::-1], yielded, remaining, forks)
