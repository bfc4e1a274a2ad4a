"""What ops do besides giving results: which are pure, which are views, and what they write."""

from collections.abc import Mapping

from . import mlir, routines
from .mlir import ir

ARITHMETIC = ("arith.", "math.", "complex.")
_ON_VALUES = (
    *ARITHMETIC, "tensor.", "vector.", "linalg.", "bufferization.to_", "mb.scan", "mb.scatter",
    "mb.compress", "mb.lapack.", "mb.native.",
)  # fmt: skip
VIEWS = {
    "memref.subview", "memref.reinterpret_cast", "memref.cast", "memref.collapse_shape",
    "memref.expand_shape", "memref.transpose", "vector.type_cast",
}  # fmt: skip
_READERS = {
    "memref.load", "memref.dim", "memref.dealloc", "bufferization.to_tensor", "vector.load",
    "vector.transfer_read", "mb.print", "func.return", *VIEWS,
}  # fmt: skip


def is_pure(op: mlir.Operation) -> bool:
    """Whether `op` only computes its results. The ops inside it are not looked at."""
    name = routines.rule_name(op)
    return len(op.results) > 0 and (name.startswith(_ON_VALUES) or name in VIEWS)


def is_removable(op: mlir.Operation) -> bool:
    """Whether `op` is pure, and so is everything inside it."""
    return is_pure(op) and all(is_pure(x) or x.name == "linalg.yield" for x in mlir.walk(op))


def runs_code(op: mlir.Operation) -> bool:
    """Whether `op` is a loop, a branch or a call of a user's function, which may do anything."""
    return routines.rule_name(op).startswith(("scf.", "cf.", "func."))


def callee_of(call: mlir.Operation) -> mlir.Operation:
    """The function that a `func.call` calls."""
    module = call.operation
    while module.parent is not None:
        module = module.parent
    return ir.SymbolTable(module)[mlir.attribute(call, "callee")].operation


def has_body(function: mlir.Operation) -> bool:
    return len(function.regions[0].blocks) > 0


def root_buffer(buffer: mlir.Value) -> mlir.Value:
    """The argument or allocation that `buffer` is a view of."""
    while (op := mlir.producer(buffer)) is not None and op.name in VIEWS:
        buffer = op.operands[0]
    return buffer


def written_buffers(
    op: mlir.Operation, callers: Mapping[mlir.Operation, set[mlir.Value]] = {}
) -> set[mlir.Value]:
    """The root buffers that `op`, or anything inside it, may write. Unknown ops may write all."""
    written = set()
    for inner in (op.operation, *mlir.walk(op)):
        if (name := routines.rule_name(inner)) in _READERS or name.startswith(ARITHMETIC):
            continue
        operands = list(inner.operands)
        if not any(isinstance(operand.type, ir.MemRefType) for operand in operands):
            continue
        if name == "memref.copy":
            operands = operands[1:]
        elif name.startswith("linalg.") and len(inner.regions):
            operands = operands[-len(mlir.operations(mlir.body(inner))[-1].operands) :]
        elif name == "func.call" and has_body(callee := callee_of(inner)):
            inside = callers[callee] if callee in callers else _written_by(callee, callers)
            pairs = zip(operands, mlir.body(callee).arguments, strict=True)
            operands = [operand for operand, argument in pairs if argument in inside]
        written |= {root_buffer(x) for x in operands if isinstance(x.type, ir.MemRefType)}
    return written


def _written_by(
    function: mlir.Operation, callers: Mapping[mlir.Operation, set[mlir.Value]]
) -> set[mlir.Value]:
    """Its parameters that it may write. Its calls of itself write those found so far."""
    known, parameters = set[mlir.Value](), set(mlir.body(function).arguments)
    while (found := written_buffers(function, {**callers, function: known}) & parameters) != known:
        known = found
    return known
