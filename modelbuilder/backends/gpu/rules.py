"""The ops that a GPU lowers in its own way: where loops run, calls, and what threads share."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import UnsupportedError
from ...fusion import rules  # noqa: F401  (fills the table that these rules fall back on)
from ...fusion.formulas import Lazy, Storage
from ...fusion.lowering import RULES as SHARED
from ...ir import dtypes, effects, gpu, mlir, nests, routines, symbolic
from ...ir.mlir import DYNAMIC, ir
from ...ir.registers import Reg
from ...ir.signature import full_shape
from ...ir.symbolic import Index
from ...ir.trace import create, emit
from ...ir.walking import RuleTable, rule_for
from ..llvm.pointers import Pair
from . import launches
from .memory import Memory, flat_type
from .target import RULES, Lowering, rule

_SMALL = 256  # elements; an op on more is worth a launch of its own
_REPEATABLE = (*effects.ARITHMETIC, "tensor.extract", "tensor.dim", "memref.dim", "mb.check")
_SOME_THREADS = 64  # for an inner loop whose length differs from step to step
_FEW_STEPS = 16  # a parallel loop with so few is run by the host, if its body can use the device


def _as_usual(lowering: Lowering, op: mlir.Operation, *operands: Any) -> Sequence[Any]:
    found = rule_for(op, SHARED)
    assert found is not None
    return found(lowering, op, *operands)


def _reached(op: mlir.Operation, callers: tuple[mlir.Operation, ...] = ()) -> Iterator[Any]:
    """The ops inside `op`, and those of the functions that it calls."""
    for inner in mlir.walk(op):
        is_call = routines.rule_name(inner) == "func.call"
        if (
            is_call
            and effects.has_body(callee := effects.callee_of(inner))
            and callee not in callers
        ):
            yield from _reached(callee, (*callers, callee))
        else:
            yield inner


def _is_outside(op: mlir.Operation) -> bool:
    """Whether `op` is a call that no kernel can make, such as one to LAPACK."""
    name = routines.rule_name(op)
    return name == "func.call" or (name.startswith("mb.") and not rule_for(op, RULES, SHARED))


def fits_a_thread(op: mlir.Operation) -> bool:
    return not any(map(_is_outside, _reached(op)))


def _is_wide(op: mlir.Operation) -> bool:
    """Whether `op` alone might keep many threads busy."""
    name = routines.rule_name(op)
    if not name.startswith(("linalg.", "mb.sc", "bufferization.materialize", "memref.copy")):
        return name == "scf.parallel"
    shapes = [full_shape(operand.type) for operand in op.operands]
    return any(DYNAMIC in shape or math.prod(shape) > _SMALL for shape in shapes)


def suits_threads(op: mlir.Operation, bounds: Sequence[Any]) -> bool:
    """Whether each step of a parallel loop should be a thread."""
    rank = len(bounds) // 3
    if all(isinstance(bound, int) for bound in bounds):
        steps = math.prod(len(range(*bounds[loop::rank])) for loop in range(rank))
        if steps <= _FEW_STEPS and any(map(_is_wide, _reached(op))):
            return False
    return fits_a_thread(op)


@rule("scf.parallel")
def _parallel(lowering: Lowering, op: mlir.Operation, *bounds: Index) -> Sequence[Any]:
    if not lowering.launcher.is_inside and suits_threads(op, bounds):
        lowering.device.spread = _spread(lowering, op)
    with op.location:
        return _in_place(lowering, op, *bounds)


def _spread(lowering: Lowering, op: mlir.Operation) -> Index:
    """The threads for each step: several, if all that it does but read is a parallel loop."""
    written = effects.written_buffers(op)

    def is_repeatable(step: mlir.Operation) -> bool:
        if step.name == "memref.load":
            return effects.root_buffer(step.operands[0]) not in written
        name = routines.rule_name(step)
        return name.startswith(_REPEATABLE) or name in effects.VIEWS

    others = [x for x in mlir.operations(mlir.body(op))[:-1] if not is_repeatable(x)]
    if [x.name for x in others] != [op.name]:
        return 1
    stop, outside = others[0].operands[len(others[0].operands) // 3], mlir.free_values(op)
    if (source := mlir.producer(stop)) is not None and source.name == "arith.constant":
        return max(int(mlir.attribute(source, "value")), 1)
    return symbolic.maximum(lowering[stop], 1) if stop in outside else _SOME_THREADS


@rule("scf.if")
def _in_place(lowering: Lowering, op: mlir.Operation, *operands: Any) -> Sequence[Any]:
    if lowering.device.shared and gpu.has_barrier(op):
        _settle(lowering)
    return _as_usual(lowering, op, *operands)


@rule("scf.for", "scf.while")
def _loop(lowering: Lowering, op: mlir.Operation, *operands: Any) -> Sequence[Any]:
    """A loop over elements goes whole into one thread, since the host would wait for each."""
    if lowering.launcher.is_inside or not is_serial(op):
        return _in_place(lowering, op, *operands)
    lowering.enter(op)
    lowering.flush()
    with op.location, lowering.launcher.one_thread(), lowering.region():
        return _as_usual(lowering, op, *operands)


def is_serial(op: mlir.Operation) -> bool:
    """Whether a loop has nothing in it for a second thread to do."""
    return not len(op.results) and fits_a_thread(op) and not any(map(_is_wide, _reached(op)))


@rule("linalg.generic")
def _generic(lowering: Lowering, op: mlir.Operation, *operands: Any) -> Sequence[Any]:
    """One that has to take its points in order is a loop over elements, too."""
    nest = nests.Structured(op)
    is_parallel = nest.is_pure and (not nest.reduced or nest.combiner())
    if lowering.launcher.is_inside or is_parallel or not fits_a_thread(op):
        return _as_usual(lowering, op, *operands)
    inputs, outputs = operands[: nest.input_count], operands[nest.input_count :]
    results = [lowering.new(x.shape, x.dtype) for x in outputs[: len(op.results)]]
    lowering.enter(op)
    lowering.prepare(*results, *(x for x in operands if isinstance(x, Lazy)))
    with lowering.launcher.one_thread(), lowering.region():
        for result, value in zip(results, _as_usual(lowering, op, *inputs, *outputs), strict=True):
            lowering.write(result, value)
    return results


@rule("func.call")
def _call(lowering: Lowering, op: mlir.Operation, *operands: Any) -> Sequence[Any]:
    callee, fix = effects.callee_of(op), "Use the cpu back end."
    if not effects.has_body(callee):
        message = f"a GPU cannot call the C function '{mlir.attribute(op, 'callee')}'"
        raise UnsupportedError(message, fix=fix, where=mlir.where(op))
    if callee in lowering.inlined:
        raise UnsupportedError("recursion is not supported on a GPU", fix=fix, where=mlir.where(op))
    lowering.inlined.append(callee)
    results = lowering.run(mlir.body(callee), operands)
    lowering.inlined.pop()
    return results


def table_for(module: mlir.Module) -> RuleTable:
    """The rules, and one for each routine of the module that kernels cannot do."""
    outside = (routines.rule_name(op) for op in mlir.walk(module.operation) if _is_outside(op))
    return RuleTable({**dict.fromkeys(outside, _call_outside), **RULES})


def _call_outside(lowering: Lowering, op: mlir.Operation, *operands: Any) -> list[Any]:
    """Leaves a routine to whatever runs the host function, with its arrays in their own shapes."""
    name = routines.rule_name(op)
    if name == "mb.growable":
        message = "on a GPU, a list or an array cannot change its size in a loop or a condition"
        fix = "Fill an array of the largest size and keep a count, or use the cpu back end."
        raise UnsupportedError(message, fix=fix, where=mlir.where(op))
    makes_buffer = any(isinstance(result.type, ir.MemRefType) for result in op.results)
    if lowering.launcher.is_inside or makes_buffer or effects.written_buffers(op):
        fix = "Do this step outside the kernel, or use the cpu back end."
        raise UnsupportedError(f"a GPU kernel cannot call {name}", fix=fix, where=mlir.where(op))
    values = [_whole(lowering, x, y.type) for x, y in zip(operands, op.operands, strict=True)]
    attributes = {key: op.attributes[key] for key in op.attributes}
    with op.location:
        call = create(name, values, [result.type for result in op.results], **attributes)
    return list(map(_flat, call.results))


def _whole(lowering: Lowering, operand: Any, type_: mlir.Type) -> mlir.Value:
    if not isinstance(operand, Lazy):
        if isinstance(type_, ir.IndexType):
            return symbolic.to_value(operand)
        return (operand if isinstance(operand, Reg) else Reg.complex(*operand)).value
    array = lowering.contiguous(operand)
    lowering.prepare(array)
    sizes = map(symbolic.to_value, (array.offset, *array.shape))
    whole = ir.RankedTensorType.get(full_shape(type_), dtypes.element_type(array.dtype))
    return emit(
        "mb.unflatten", [lowering.device.memory_of(array.load.storage).buffer, *sizes], whole
    )


def _flat(result: mlir.Value) -> Any:
    dtype = dtypes.dtype_of(result.type)
    if not isinstance(result.type, ir.ShapedType):
        reg = Reg(result)
        if isinstance(result.type, ir.IndexType):
            return symbolic.from_reg(reg)
        return Pair(reg.real, reg.imag) if dtype.kind == "c" else reg

    def size(axis: int) -> Index:
        value = emit("tensor.dim", [result, symbolic.to_value(axis)], ir.IndexType.get())
        return symbolic.from_reg(Reg(value), low=0)

    shape = tuple(size(axis) if n == DYNAMIC else n for axis, n in enumerate(result.type.shape))
    memory = Memory(emit("mb.flatten", [result], flat_type(dtype)), dtype)
    return Lazy.over(Storage(dtype, shape, depth=-1, pointer=memory, is_temporary=False))


@rule("memref.alloc")
def _allocate(lowering: Lowering, op: mlir.Operation, *sizes: Index) -> Sequence[Any]:
    type_ = op.result.type
    if not (gpu.is_workgroup_memory(type_) and lowering.launcher.is_inside):
        return _as_usual(lowering, op, *sizes)
    if sizes:
        raise UnsupportedError("workgroup memory needs a static shape", where=mlir.where(op))
    shape, dtype = full_shape(type_), dtypes.dtype_of(type_)
    with op.location:
        storage = Storage(dtype, shape, depth=-1, pointer=Memory.shared(dtype, math.prod(shape)))
    lowering.device.shared.append(storage)
    return [Lazy.over(storage)]


def _settle(lowering: Lowering) -> None:
    """Does the reads and the writes so far, before other threads get their turn."""
    for storage in lowering.device.shared:
        lowering.protect(storage)
    lowering.flush()


@rule("gpu.barrier")
def _barrier(lowering: Lowering, op: mlir.Operation) -> list[Any]:
    _settle(lowering)
    with op.location:
        launches.barrier()
    return []


@rule("gpu.thread_id", "gpu.block_id", "gpu.grid_dim", "gpu.block_dim")
def _place(lowering: Lowering, op: mlir.Operation) -> list[Any]:
    kernel, axis = op, gpu.axis_of(op)
    while kernel is not None and kernel.name != "gpu.func":
        kernel = kernel.parent
    if kernel is None:
        raise UnsupportedError(f"{op.name} is outside a GPU kernel", where=mlir.where(op))
    name, size = op.name.removeprefix("gpu."), gpu.workgroup_size(kernel)[axis]
    high = size - 1 if name == "thread_id" else None
    return [size if name == "block_dim" else launches.ask(name, gpu.AXES[axis], high=high)]
