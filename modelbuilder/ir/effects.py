"""Which buffers a piece of IR may write."""

from . import mlir, routines
from .mlir import ir

_VIEWS = {
    "memref.subview", "memref.reinterpret_cast", "memref.cast", "memref.collapse_shape",
    "memref.expand_shape", "memref.transpose", "vector.type_cast",
}  # fmt: skip
_READERS = {
    "memref.load", "memref.dim", "memref.dealloc", "bufferization.to_tensor", "vector.load",
    "vector.transfer_read", "mb.print", "func.return", *_VIEWS,
}  # fmt: skip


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
    while (op := mlir.producer(buffer)) is not None and op.name in _VIEWS:
        buffer = op.operands[0]
    return buffer


def written_buffers(
    op: mlir.Operation, callers: tuple[mlir.Operation, ...] = ()
) -> set[mlir.Value]:
    """The root buffers that `op`, or anything inside it, may write. Unknown ops may write all."""
    written = set()
    for inner in (op.operation, *mlir.walk(op)):
        operands = list(inner.operands)
        if not any(isinstance(operand.type, ir.MemRefType) for operand in operands):
            continue
        name = routines.rule_name(inner)
        if name in _READERS:
            operands = []
        elif name == "memref.copy":
            operands = operands[1:]
        elif name.startswith("linalg.") and len(inner.regions):
            operands = operands[-len(mlir.operations(mlir.body(inner))[-1].operands) :]
        elif name == "func.call" and has_body(callee := callee_of(inner)) and callee not in callers:
            inside = written_buffers(callee, (*callers, callee))
            pairs = zip(operands, mlir.body(callee).arguments, strict=True)
            operands = [operand for operand, argument in pairs if argument in inside]
        written |= {root_buffer(x) for x in operands if isinstance(x.type, ir.MemRefType)}
    return written
