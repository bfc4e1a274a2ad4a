"""Rules for scalars, tensors and memrefs in a kernel with no grid."""

import math
from contextlib import ExitStack
from typing import Any

from ....errors import UnsupportedError
from ....ir import combiners, dtypes, mlir, nests
from ..chips import TooLargeError
from ..indices import Indices
from ..kernels import kernel, nesting, terms
from ..kernels.terms import Access, Block, Nest, shape_of
from ..registers import arithmetic, blocks, gathers
from ..registers.arithmetic import both, compare, compute, number
from ..registers.blocks import Vregs
from . import control_rules
from .buffers import Buffer
from .resident import Reshaped, Resident, rule

_MOST_GATHERS = 2**14


@rule(*arithmetic.RULES)
def _arithmetic(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    return [arithmetic.RULES[op.name](op, *resident.operands(op))]


def _run_nest(resident: Resident, nest: Nest) -> list[Vregs]:
    def read(access: Access) -> Vregs:
        return terms.picked(resident[access.tensor], access, access.lines, nest.extents)

    if nest.gather_ops > _MOST_GATHERS:  # this would take minutes to emit
        raise TooLargeError(
            "this gathers too much for one step of a TPU kernel",
            fix="Take fewer positions at a time, or move it out of the loop.",
            where=mlir.where(nest.op),
        )
    block = Block(nest.extents, [None] * len(nest.extents), read, resident.host, resident.chip)
    return [nest.by_axis(x, i) for i, x in enumerate(nest.step(block))]


@rule("linalg.*", "mb.scan")
def _nest(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    nest = nesting.nest_of(op, resident.chip)
    if nest is None:
        raise UnsupportedError(f"{op.name} is not supported on a TPU", where=mlir.where(op))
    results = _run_nest(resident, nest)
    if len(op.results):
        return results
    for target, x in zip(list(op.operands)[-len(results) :], results, strict=True):
        resident.store(resident.memory(target), x)
    return []


@rule(*terms.RESHAPES, "vector.shape_cast")
def _reshape(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    source = op.operands[0]
    return [blocks.reshaped(resident[source], shape_of(source), shape_of(op.result))]


@rule("tensor.dim", "memref.dim")
def _dim(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    result = number(0)
    for axis, size in enumerate(shape_of(op.operands[0])):
        result = arithmetic.select(
            compare("eq", resident[op.operands[1]], axis), number(size), result
        )
    return [result]


@rule("tensor.from_elements")
def _from_elements(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    elements = resident.operands(op)
    flat = blocks.concatenated(elements, [[1]] * len(elements), 0)
    return [blocks.reshaped(flat, [len(elements)], shape_of(op.result))]


@rule("memref.alloc", "memref.alloca")
def _allocate(resident: Resident, op: mlir.Operation) -> list[Buffer]:
    return [resident.allocate(shape_of(op.result), dtypes.dtype_of(op.result.type))]


@rule("memref.dealloc")
def _deallocate(resident: Resident, op: mlir.Operation) -> list[Any]:
    return []


@rule("memref.cast")
def _cast(resident: Resident, op: mlir.Operation) -> list[Any]:
    return [resident.memory(op.operands[0])]


@rule("bufferization.to_buffer")
def _to_buffer(resident: Resident, op: mlir.Operation) -> list[Any]:
    return [(resident.memory if "read_only" in op.attributes else resident.copy_of)(op.operands[0])]


@rule("bufferization.to_tensor")
def _to_tensor(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    return resident.operands(op)


@rule("bufferization.materialize_in_destination", "memref.copy")
def _overwrite(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    source, target = op.operands
    if len(op.results):
        return [resident[source]]
    resident.store(resident.memory(target), resident[source])
    return []


def _sliced(resident: Resident, op: mlir.Operation, whole: Any, of: int, like: mlir.Value) -> Any:
    """The view that a slicing op takes of `whole`, which is its operand number `of`."""
    box = nests.box_of(op, resident.operands(op, of + 1))
    if any(isinstance(x, Vregs) for x in (*box[1], *box[2])):
        raise UnsupportedError("a TPU cannot slice by a dynamic step", where=mlir.where(op))
    kept = nests.kept_axes(box[1], like.type.shape)
    return resident.part(whole, shape_of(op.operands[of]), box, kept)


@rule("memref.subview")
def _subview(resident: Resident, op: mlir.Operation) -> list[Any]:
    return [_sliced(resident, op, resident.memory(op.operands[0]), 0, op.result)]


@rule("memref.reinterpret_cast")
def _reinterpret(resident: Resident, op: mlir.Operation) -> list[Any]:
    source, shape = resident.memory(op.operands[0]), shape_of(op.result)
    (start,), _, strides = nests.box_of(op, resident.operands(op, 1))
    is_dense = list(strides) == [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not (isinstance(source, Buffer) and isinstance(start, int) and is_dense):
        raise UnsupportedError(
            "a TPU cannot reshape a view that starts at a dynamic position",
            fix="Call .copy() on the view before reshaping it.",
            where=mlir.where(op),
        )
    return [Reshaped(source, shape, start)]


@rule("tensor.extract_slice")
def _extract_slice(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    if nest := nesting.nest_of(op, resident.chip):
        return _run_nest(resident, nest)
    return [resident.load(_sliced(resident, op, resident.memory(op.operands[0]), 0, op.result))]


@rule("tensor.insert_slice")
def _insert_slice(resident: Resident, op: mlir.Operation) -> list[Any]:
    if nest := nesting.nest_of(op, resident.chip):
        return _run_nest(resident, nest)
    source, result = op.operands[0], resident.copy_of(op.operands[1])
    resident.store(_sliced(resident, op, result, 1, source), resident[source])
    return [result]


def _element(resident: Resident, whole: Any, shape: Any, at: list[Vregs]) -> Any:
    """The view of one element, which has axes if it is a vector."""
    lane_axes = range(len(at), len(shape))
    box = [*at, *[0] * len(lane_axes)], [1] * len(at) + [*shape[len(at) :]], [1] * len(shape)
    return resident.part(whole, shape, box, lane_axes)


@rule("tensor.extract", "memref.load")
def _load(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    array, at = op.operands[0], resident.operands(op, 1)
    if isinstance(x := resident.held(array), Vregs):
        return [gathers.element(x, at)]
    return [resident.load(_element(resident, x, shape_of(array), at))]


@rule("tensor.insert", "memref.store")
def _store(resident: Resident, op: mlir.Operation) -> list[Any]:
    element, array, at = resident[op.operands[0]], op.operands[1], resident.operands(op, 2)
    if len(op.results) and array not in resident.donated:
        return [gathers.replaced(resident[array], shape_of(array), at, element)]
    target = resident.donated.get(array) or resident.memory(array)
    resident.store(_element(resident, target, shape_of(array), at), element)
    return [target] * len(op.results)


def _are_rows(positions: mlir.Value, width: int) -> bool:
    """Whether flat positions run through whole rows of `width`, along their last axis."""
    op, last = mlir.producer(positions), len(shape_of(positions)) - 1
    if op is None or op.name != "linalg.generic" or shape_of(positions)[-1:] != (width,):
        return False
    nest, indices = nests.Structured(op), Indices()
    if nest.reduced or nest.dims[-1][-1] != last or any(last in dims for dims in nest.dims[:-1]):
        return False
    counters = [
        x for x in nest.body if x.name == "linalg.index" and mlir.attribute(x, "dim") == last
    ]
    cast = mlir.producer(nest.yielded[0])
    if cast is None or cast.name != "arith.index_cast":
        return False
    if [len(list(x.result.uses)) for x in counters] != [1]:
        return False
    return width > 1 and (indices(cast.operands[0]) - indices(counters[0].result)) % width == 0


@rule("mb.scatter")
def _scatter(resident: Resident, op: mlir.Operation) -> list[Any]:
    """A row or an element at a time, since updates are ordered and a TPU has no scatter."""
    array, *sources = op.operands
    target = resident.copy_of(array) if len(op.results) else resident.memory(array)
    shape, counts = shape_of(array), shape_of(sources[0])
    positions, updates = map(resident.memory, sources)
    combine, total = mlir.attribute(op, "combine"), math.prod(shape)
    whole_axes = int(bool(shape) and _are_rows(sources[0], shape[-1]))
    with ExitStack() as stack:
        at = [
            stack.enter_context(control_rules.loop(number(0), number(count), number(1)))
            for count in counts[: len(counts) - whole_axes]
        ]
        flat = resident.load(_element(resident, positions, counts, at + [number(0)] * whole_axes))
        new = resident.load(_element(resident, updates, counts, at))
        stack.enter_context(kernel.when(both(compare("sge", flat, 0), compare("slt", flat, total))))
        flat = arithmetic.bounded(flat, 0, total - 1)
        place = [
            compute("arith.remsi", compute("arith.divsi", flat, math.prod(shape[axis + 1 :])), size)
            for axis, size in enumerate(shape[: len(shape) - whole_axes])
        ]
        part = _element(resident, target, shape, place)
        if combine != "set":
            dtype = dtypes.canonical(mlir.attribute(op, "dtype"))
            new = compute(combiners.for_ufunc(combine, dtype).op, resident.load(part), new)
        resident.store(part, new)
    return [target] * len(op.results)
