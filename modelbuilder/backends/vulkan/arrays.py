"""Rules for memrefs, tensors and linalg.

A thread cannot allocate, so a tensor stays a recipe for its elements until something stores them:
`out[i, :] = 2 * x[i, :] + 1` is one loop, however long the rows are.
"""

import functools
from collections.abc import Sequence
from typing import Any

from ...errors import UnsupportedError
from ...ir import dtypes, gpu, mlir, nests, scf, symbolic
from ...ir.mlir import DYNAMIC
from ...ir.nests import Structured
from ...ir.registers import Reg
from ...ir.signature import full_shape
from ...ir.symbolic import Index, Shape
from ...ir.trace import create, new_block
from . import formats, memory
from .memory import Array, Position, positions
from .scalars import compute
from .thread import SMALL, Thread, integer, position, rule, snapshot

_CHEAP = 16  # loads for each element, past which a small tensor is computed once and kept
_COMBINES = {
    "add": {"f": "addf", "i": "addi", "u": "addi", "b": "ori"},
    "multiply": {"f": "mulf", "i": "muli", "u": "muli", "b": "andi"},
    "maximum": {"f": "maximumf", "i": "maxsi", "u": "maxui", "b": "ori"},
    "minimum": {"f": "minimumf", "i": "minsi", "u": "minui", "b": "andi"},
}


def _shape(op: mlir.Operation, dynamic: Sequence[Reg]) -> Shape:
    return nests.merged(full_shape(op.result.type), iter(position(dynamic)))


@rule("memref.alloc", "memref.alloca")
def _allocate(thread: Thread, op: mlir.Operation, *dynamic: Reg) -> list[Any]:
    type_ = op.result.type
    if op.name == "memref.alloca" and not type_.rank:  # an mb.var, whose lanes are never indexed
        return [thread.variable(dtypes.dtype_of(type_), full_shape(type_))]
    if not gpu.is_workgroup_memory(type_):
        return [thread.private(_shape(op, dynamic), dtypes.dtype_of(type_))]
    if dynamic:
        raise UnsupportedError("workgroup memory needs a static shape")
    return [thread.shared(full_shape(type_), dtypes.dtype_of(type_))]


@rule("memref.dealloc")
def _deallocate(thread: Thread, op: mlir.Operation, buffer: Array) -> list[Any]:
    return []


@rule("tensor.empty")
def _empty(thread: Thread, op: mlir.Operation, *dynamic: Reg) -> list[Any]:
    dtype = dtypes.dtype_of(op.result.type)
    zero = Reg.of(0, formats.in_register(dtype))
    return [Array(_shape(op, dynamic), dtype, lambda at: zero, cost=0)]


@rule("tensor.from_elements")
def _from_elements(thread: Thread, op: mlir.Operation, *elements: Reg) -> list[Any]:
    array = thread.private(_shape(op, ()), dtypes.dtype_of(op.result.type))
    for at, element in enumerate(elements):
        array.flat().write([at], element)
    return [array.frozen()]


@rule("tensor.dim", "memref.dim")
def _dim(thread: Thread, op: mlir.Operation, array: Array, axis: Reg) -> list[Any]:
    if not isinstance(number := position([axis])[0], int):
        raise UnsupportedError(f"on Vulkan, {op.name} needs a constant axis")
    return [integer(array.sizes[number])]


@rule("tensor.cast", "memref.cast", "vector.type_cast")
def _cast(thread: Thread, op: mlir.Operation, array: Array) -> list[Any]:
    return [array]


@rule("tensor.extract", "memref.load")
def _load(thread: Thread, op: mlir.Operation, array: Array, *indices: Reg) -> list[Any]:
    return [array.read(position(indices))]


@rule("memref.store")
def _store(thread: Thread, op: mlir.Operation, value: Any, array: Array, *indices: Reg) -> Any:
    array.write(position(indices), value)
    return []


@rule("tensor.insert")
def _insert(thread: Thread, op: mlir.Operation, value: Any, array: Array, *indices: Reg) -> Any:
    _store(thread, op, value, result := thread.copy_of(array), *indices)
    return [result.frozen()]


def _part(op: mlir.Operation, array: Array, dynamic: Any, type_: Any) -> Array:
    """The view that a slicing op names, with the rank of `type_`."""
    offsets, sizes, strides = nests.box_of(op, position(dynamic))
    kept = nests.kept_axes(mlir.attribute(op, "static_sizes"), type_.shape)

    def source(at: Position) -> Position:
        steps = dict(zip(kept, at, strict=False))
        leading = (first + steps.get(i, 0) * strides[i] for i, first in enumerate(offsets))
        return [*leading, *at[len(kept) :]]

    return array.view((*(sizes[axis] for axis in kept), *array.sizes[len(sizes) :]), source)


@rule("tensor.extract_slice", "memref.subview")
def _slice(thread: Thread, op: mlir.Operation, array: Array, *dynamic: Reg) -> list[Any]:
    return [_part(op, array, dynamic, op.result.type)]


@rule("tensor.insert_slice")
def _insert_slice(thread: Thread, op: mlir.Operation, part: Array, array: Array, *rest: Reg) -> Any:
    result = thread.copy_of(array)
    memory.copy(part, _part(op, result, rest, op.operands[0].type))
    return [result.frozen()]


def _strided(array: Array, offset: Index, sizes: Shape, strides: Shape) -> Array:
    return array.flat().view(sizes, lambda at: [offset + symbolic.dot(at, strides)])


@rule("memref.reinterpret_cast")
def _reinterpret(thread: Thread, op: mlir.Operation, array: Array, *dynamic: Reg) -> list[Any]:
    (offset,), sizes, strides = nests.box_of(op, position(dynamic))
    lanes = full_shape(op.result.type.element_type)
    unit = symbolic.product(lanes)
    strides = (*(stride * unit for stride in strides), *symbolic.row_major_strides(lanes))
    return [_strided(array, offset * unit, (*sizes, *lanes), strides)]


@rule("tensor.reshape")
def _reshape(thread: Thread, op: mlir.Operation, array: Array, shape: Array) -> list[Any]:
    sizes = tuple(
        symbolic.from_reg(shape.load([axis])) if size == DYNAMIC else size
        for axis, size in enumerate(op.result.type.shape)
    )
    return [_strided(array, 0, sizes, symbolic.row_major_strides(sizes))]


@rule("bufferization.to_tensor")
def _to_tensor(thread: Thread, op: mlir.Operation, buffer: Array) -> list[Any]:
    return [snapshot(buffer)]


@rule("bufferization.to_buffer")
def _to_buffer(thread: Thread, op: mlir.Operation, tensor: Array) -> list[Any]:
    return [tensor if "read_only" in op.attributes else thread.copy_of(tensor)]


@rule("bufferization.materialize_in_destination", "memref.copy")
def _assign(thread: Thread, op: mlir.Operation, source: Array, target: Array) -> list[Any]:
    if len(op.results):
        return [source]
    if source.reads & target.reads and not _reads_in_step(source, target):
        source = thread.copy_of(source)
    memory.copy(source, target)
    return []


def _reads_in_step(source: Array, target: Array) -> bool:
    """Whether each element of `source` reads, of the target's memory, only what it replaces."""
    (storage,) = target.reads
    storage.loads.clear()
    trial = create("scf.if", [Reg.of(False, dtypes.BOOL).value], [], 2)
    with new_block(trial):
        memory.copy(source, target)
        create("scf.yield")
    trial.erase()
    return all(address == storage.last_store for address in storage.loads)


@rule("linalg.index")
def _index(thread: Thread, op: mlir.Operation) -> list[Any]:
    return [integer(thread.indices[mlir.attribute(op, "dim")])]


@rule("linalg.*")
def _structured(thread: Thread, op: mlir.Operation, *operands: Any) -> list[Any]:
    nest = Structured(op)
    shapes = [x.sizes if isinstance(x, Array) else () for x in operands]
    extents = [min(sizes, key=lambda n: not isinstance(n, int)) for sizes in nest.extents(shapes)]
    inputs, outputs = operands[: nest.input_count], operands[nest.input_count :]
    if len(op.results) == 1 and nest.is_pure and _is_addressable(nest):
        used = [x for x in map(thread.values.get, mlir.free_values(op)) if isinstance(x, Array)]
        element = functools.partial(_element, thread, nest, extents, inputs, outputs[0])
        reads, cost = frozenset().union(*(x.reads for x in used)), sum(x.cost for x in used)
        recipe = Array(outputs[0].sizes, outputs[0].dtype, element, None, reads, cost + 1)
        count = symbolic.product(recipe.sizes)
        is_small = isinstance(count, int) and count <= SMALL
        is_kept = is_small and (nest.reduced or cost > _CHEAP)
        return [thread.copy_of(recipe).frozen() if is_kept else recipe]
    outputs = tuple(map(thread.copy_of, outputs)) if len(op.results) else outputs
    with positions(tuple(extents)) as point:
        _run_body(thread, nest, point, [*inputs, *outputs])
    return [output.frozen() for output in outputs[: len(op.results)]]


def _is_addressable(nest: Structured) -> bool:
    """Whether each position of the output names one point of the loops that are not reduced."""
    return None not in nest.dims[-1] and len(set(nest.dims[-1])) == len(nest.dims[-1])


def _element(
    thread: Thread, nest: Structured, extents: Any, inputs: Any, start: Array, at: Position
) -> Reg:
    total = thread.variable(start.dtype)
    total.write((), start.load(at))
    with positions(tuple(extents[loop] for loop in nest.reduced)) as inner:
        known = dict(zip((*nest.dims[-1], *nest.reduced), (*at, *inner), strict=True))
        point = [known[loop] for loop in range(nest.rank)]
        _run_body(thread, nest, point, [*inputs, total.view(start.sizes, lambda at: ())])
    return total.load(())


def _run_body(thread: Thread, nest: Structured, point: Position, arrays: Sequence[Any]) -> None:
    places = [[nests.evaluate(index, point) for index in indices] for indices in nest.indices]
    pairs = list(zip(arrays, places, strict=True))
    elements = [x.read(at) if isinstance(x, Array) else x for x, at in pairs]
    outer, thread.indices = thread.indices, point
    results = thread.run(nest.block, elements)
    thread.indices = outer
    for (output, at), result in zip(pairs[nest.input_count :], results, strict=True):
        output.write(at, result)


def _combine(op: mlir.Operation, dtype: dtypes.DType, a: Reg, b: Reg) -> Reg:
    """The ufunc that a scan or a scatter names."""
    kind, name = dtypes.kind(dtype), mlir.attribute(op, "combine")
    return compute("arith." + _COMBINES[name][kind], dtypes.signless(dtype), a, b)


@rule("mb.scan")
def _scan(thread: Thread, op: mlir.Operation, array: Array) -> list[Any]:
    result, axis = thread.copy_of(array), mlir.attribute(op, "axis")
    with positions(tuple(n - (i == axis) for i, n in enumerate(array.sizes))) as at:
        following = [index + (i == axis) for i, index in enumerate(at)]
        result.write(following, _combine(op, array.dtype, result.load(at), result.load(following)))
    return [result.frozen()]


@rule("mb.scatter")
def _scatter(thread: Thread, op: mlir.Operation, target: Array, places: Array, new: Array) -> Any:
    result = thread.copy_of(target) if len(op.results) else target
    flat, dtype = result.flat(), dtypes.canonical(mlir.attribute(op, "dtype"))
    with positions(places.sizes) as at:
        place, update = places.load(at), new.load(at)
        with scf.when((place >= 0) & (place < integer(flat.sizes[0]))):
            address = [symbolic.from_reg(place)]
            if mlir.attribute(op, "combine") != "set":
                update = _combine(op, dtype, flat.load(address), update)
            flat.write(address, update)
    return [result.frozen()] * len(op.results)
