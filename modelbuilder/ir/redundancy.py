"""Values that a function computes twice, and those that it never uses."""

from . import effects, mlir

_READS = ("bufferization.to_tensor", "memref.load")


def are_equal(a: mlir.Value, b: mlir.Value) -> bool:
    """Whether two values are certain to be equal, since like ops compute them from equal ones."""
    assumed, pending = set(), [(a, b)]
    while pending:
        x, y = pair = pending.pop()
        if x == y or pair in assumed:
            continue
        first, second = mlir.producer(x), mlir.producer(y)
        if first is None or second is None or x.type != y.type or not _are_alike(first, second):
            return False
        if list(first.results).index(x) != list(second.results).index(y):
            return False
        assumed.add(pair)
        pending += zip(first.operands, second.operands, strict=True)
        if len(first.regions):
            one, other = mlir.body(first), mlir.body(second)
            assumed.update(zip(one.arguments, other.arguments, strict=True))
            yielded = (mlir.operations(block)[-1].operands for block in (one, other))
            pending += zip(*yielded, strict=True)
    return True


def _are_alike(a: mlir.Operation, b: mlir.Operation) -> bool:
    def form(op: mlir.Operation) -> object:
        return op.name, len(op.operands), {name: op.attributes[name] for name in op.attributes}

    if form(a) != form(b):
        return False
    if a.name not in _READS:
        return effects.is_pure(a) and (a.name in effects.VIEWS or not _makes_buffer(a))
    if a.block != b.block:
        return False
    ops, buffer = mlir.operations(a.block), effects.root_buffer(a.operands[0])
    start, stop = sorted([ops.index(a), ops.index(b)])
    return not any(buffer in effects.written_buffers(op) for op in ops[start:stop])


def _makes_buffer(op: mlir.Operation) -> bool:
    return isinstance(op.results[0].type, mlir.ir.MemRefType)


def erase_unused(function: mlir.Operation) -> None:
    """Erases the pure ops whose results nothing needs."""
    for op in reversed(list(mlir.walk(function))):
        if not any(True for result in op.results for _ in result.uses) and effects.is_removable(op):
            op.erase()
