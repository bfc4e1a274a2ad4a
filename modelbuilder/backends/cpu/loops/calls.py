"""Rules for calls: to the module's own functions, to C, and to Python's print."""

from typing import Any

from ....fusion.formulas import Lazy
from ....fusion.rules.control import Slots
from ....fusion.rules.elements import node_of
from ....ir import dtypes, effects, mlir, symbolic
from ....ir.mlir import ir
from ... import symbols
from ...llvm import unit
from ...llvm.pointers import Pointer, call, words
from . import recursion, tasks
from .lowering import Lowering, rule

PRINT, CALL_PYTHON = "mb_print", "mb_call_python"  # a Python function, and what calls it


def import_name(number: int) -> str:
    """What native code calls a declared function. Users' names might mean something to LLVM."""
    return f"mb_import_{number}"


@rule("func.call")
def _call(lowering: Lowering, op: mlir.Operation, *operands: Any) -> list[Any]:
    callee = effects.callee_of(op)
    if not effects.has_body(callee):
        return _call_c(lowering, op, callee, operands)
    if recursion.is_recursive(callee):
        return recursion.emit_call(lowering, op, operands)
    attributes = mlir.attribute(callee, "llvm.passthrough")
    if not attributes or any(mlir.DYNAMIC in getattr(x.type, "shape", ()) for x in op.results):
        results = lowering.run(mlir.body(callee), operands)
    else:  # its attributes need a function to stand on
        slots = Slots(lowering, op, op.results)
        arguments = list(operands)
        for number, operand in enumerate(op.operands):
            if isinstance(operand.type, ir.MemRefType):
                lowering.protect(operands[number].load.storage)
            elif isinstance(operands[number], Lazy):
                arguments[number] = lowering.copy(operands[number])
        lowering.flush()
        lowering.prepare(*(x for x in arguments if isinstance(x, Lazy)))
        with tasks.outlined(attributes), lowering.region():
            slots.store(lowering.run(mlir.body(callee), arguments))
        results = slots.load()
    return results


def _call_c(
    lowering: Lowering, op: mlir.Operation, callee: mlir.Operation, operands: Any
) -> list[Any]:
    symbols.prototype(callee)  # which refuses types that C cannot take
    imports, name = unit.current().imports, mlir.attribute(callee, "sym_name")
    if name not in imports:
        imports.append(name)
    arguments: list[Any] = []
    for operand, value in zip(operands, op.operands, strict=True):
        if not isinstance(operand, Lazy):
            # C expects its caller to widen what is narrower than an int.
            is_narrow = not isinstance(operand, int | symbolic.Poly) and operand.dtype.itemsize < 4
            arguments.append(operand.cast(dtypes.I32) if is_narrow else operand)
            continue
        rank, pointer = value.type.rank, lowering.pointer(operand, write=True)
        lanes = symbolic.product(operand.shape[rank:])
        strides = (x // lanes for x in operand.strides[:rank])
        fields = [pointer, pointer, 0, *operand.shape[:rank], *strides]
        arguments += [words(fields)] if symbols.has_c_interface(callee) else fields
    if not len(op.results):
        call(import_name(imports.index(name)), arguments)
        return []
    result = call(import_name(imports.index(name)), arguments, dtypes.dtype_of(op.result.type))
    return [symbolic.from_reg(result) if isinstance(op.result.type, ir.IndexType) else result]


@rule("mb.print")
def _print(lowering: Lowering, op: mlir.Operation, *operands: Any) -> list[Any]:
    """Calls back with a site, and words that hold each value's address, rank and sizes."""
    fields: list[Any] = []
    for operand, value in zip(operands, op.operands, strict=True):
        array = (
            operand
            if isinstance(operand, Lazy)
            else Lazy((), node_of(operand, dtypes.dtype_of(value.type)))
        )
        fields += [lowering.pointer(lowering.contiguous(array)), len(array.shape), *array.shape]
    sites = unit.current().sites
    sites.append({name: mlir.attribute(op, name) for name in ("format", "dtypes")})
    if PRINT not in unit.current().names:
        unit.declare(PRINT, None, [])  # only its address is used
    arguments = [Pointer.to(PRINT), len(sites) - 1, words(fields).address]
    tasks.pass_on(call(CALL_PYTHON, arguments, dtypes.I32))
    return []
