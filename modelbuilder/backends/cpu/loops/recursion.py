"""Functions that call themselves. Other calls are inlined, but these have to stay calls.

Such a function takes the entry point's table of arguments, which holds the constants, the error
record, and room for its results. Then come its numbers, and for each array the address and length
of its storage, its offset, its sizes and its strides.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ....errors import UnsupportedError
from ....fusion.formulas import Lazy, Storage, axis_indices, load
from ....fusion.indices import to_i64
from ....ir import dtypes, effects, mlir, symbolic
from ....ir.dtypes import I32
from ....ir.mlir import DYNAMIC, ir
from ....ir.registers import Reg
from ....ir.signature import full_shape
from ....ir.symbolic import Index, Poly
from ...llvm import unit
from ...llvm.pointers import Pair, Pointer, call, joined, parts, stack, variable
from . import tasks
from .lowering import Lowering
from .selections import Moving

# For each array: the first that has its storage, and whether that can grow.
Sharing = tuple[tuple[int, bool], ...]

_RESULT_WORDS = 2  # enough for a complex number


def is_recursive(function: mlir.Operation) -> bool:
    """Whether `function` can lead to another call of itself."""
    reached, pending = set[mlir.Operation](), [function]
    while pending:
        calls = (op for op in mlir.walk(pending.pop()) if op.name == "func.call")
        callees = set(map(effects.callee_of, calls)) - reached
        reached |= callees
        pending += callees
    return function in reached


def emit_call(lowering: Lowering, op: mlir.Operation, operands: Sequence[Any]) -> list[Any]:
    callee, state = effects.callee_of(op), unit.current()
    if any(isinstance(result.type, ir.ShapedType) for result in op.results):
        raise UnsupportedError("a recursive function can return only numbers", where=mlir.where(op))
    operands = [
        lowering.copy(x) if isinstance(x, Lazy) and not isinstance(v.type, ir.MemRefType) else x
        for x, v in zip(operands, op.operands, strict=True)
    ]
    arrays = [x for x in operands if isinstance(x, Lazy)]
    lowering.prepare(*arrays, write=True)
    # The body is emitted for each way in which arrays share storage, so that it knows of overlaps.
    storages = [array.load.storage for array in arrays]
    sharing = tuple((storages.index(x), isinstance(x.pointer, Moving)) for x in storages)
    table = Pointer(mlir.body(state.frames[0].op).arguments[0])
    state.bases.add(table.value)
    results = stack(dtypes.I64, _RESULT_WORDS * max(len(op.results), 1))
    words = [table, unit.frame().error, results]
    words += [word for operand in operands for word in _words(lowering, operand)]
    key = callee, sharing
    if key not in lowering.recursive:
        lowering.recursive[key] = f"recursive_{len(state.names)}"
        _define(lowering, callee, sharing, [word.value.type for word in words])
    tasks.pass_on(call(lowering.recursive[key], words, I32))
    values = [place.load() for place in _places(results, op.results)]
    return [
        symbolic.from_reg(x) if isinstance(result.type, ir.IndexType) else x
        for x, result in zip(values, op.results, strict=True)
    ]


def _words(lowering: Lowering, operand: Any) -> list[Any]:
    if isinstance(operand, Reg | Pair):
        return parts(operand)
    if isinstance(operand, int | Poly):
        return [to_i64(operand)]
    storage = operand.load.storage
    indices = (symbolic.product(storage.shape), operand.offset, *operand.shape, *operand.strides)
    if isinstance(storage.pointer, Moving):
        return [*storage.pointer.parts, *map(to_i64, indices)]
    return [lowering.pointer(Lazy((), load(storage, 0))), *map(to_i64, indices)]


def _places(room: Pointer, values: Sequence[mlir.Value]) -> list[Pointer]:
    return [(room + _RESULT_WORDS * i).of(dtypes.dtype_of(x.type)) for i, x in enumerate(values)]


def _define(
    caller: Lowering, function: mlir.Operation, sharing: Sharing, types: list[mlir.Type]
) -> None:
    state, block = unit.current(), mlir.body(function)
    outer, state.frames = state.frames, []
    name = caller.recursive[function, sharing]
    with unit.function(name, dtypes.element_type(I32), types, internal=True) as arguments:
        _, error, results, *words = arguments
        frame, lowering = unit.frame(), Lowering(caller.module)
        frame.error, frame.allocations = Pointer(error), variable(0)
        frame.is_recursive = True
        frame.parameter_count = outer[0].parameter_count
        frame.stack_bytes = tasks.STACK_FRAME_BYTES  # its frames pile up, so arrays go elsewhere
        lowering.recursive = caller.recursive
        values = list(_unpacked(block.arguments, iter(words), sharing))
        lowering.hold(*values)
        returned = lowering.run(block, values)
        places = _places(Pointer(results), mlir.operations(block)[-1].operands)
        for place, value in zip(places, returned, strict=True):
            place[0] = value
        lowering.finish()
        unit.ret(Reg.of(0, I32))
    state.frames = outer
    caller.has_scalar_loops = True  # the whole optimiser is worth its time


def _unpacked(
    parameters: Sequence[mlir.Value], words: Iterator[mlir.Value], sharing: Sharing
) -> Iterator[Any]:
    def index(known: int = DYNAMIC, low: int | None = None) -> Index:
        reg = Reg(next(words))
        return symbolic.from_reg(reg, low=low) if known == DYNAMIC else known

    storages: list[Storage] = []
    for type_ in (parameter.type for parameter in parameters):
        dtype = dtypes.dtype_of(type_)
        if isinstance(type_, ir.IndexType):
            yield index()
        elif not isinstance(type_, ir.ShapedType):
            yield joined([Reg(next(words)) for _ in range(2 if dtype.kind == "c" else 1)])
        else:
            first, is_moving = sharing[len(storages)]
            places = [Pointer(next(words), dtypes.I64) for _ in range(3 if is_moving else 1)]
            pointer = Moving(dtype, *places) if is_moving else places[0].of(dtype)
            length, offset = index(low=0), index()
            shape = tuple(index(size, low=0) for size in full_shape(type_))
            strides = tuple(index() for _ in shape)
            if not isinstance(getattr(type_, "layout", None), ir.StridedLayoutAttr):
                strides = symbolic.row_major_strides(shape)
            # It is the caller's, so at no depth here may it be reused.
            storages.append(Storage(dtype, (length,), -1, pointer, is_temporary=False))
            place = offset + symbolic.dot(axis_indices(len(shape)), strides)
            yield Lazy(shape, load(storages[first], place))
