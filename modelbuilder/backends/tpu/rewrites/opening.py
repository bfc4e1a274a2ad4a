"""Opens a loop or a branch whose arrays need grids, so that it runs between kernels.

Its body becomes array ops on whole tensors, which are split into kernels as a function's are.
"""

import math
from collections.abc import Iterable

from ....ir import dtypes, effects, mlir, nests, routines, scf, structured, symbolic
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.structured import Box
from ....ir.symbolic import Symbol
from ....ir.trace import create, emit
from ..indices import Indices, is_counted
from ..kernels.terms import shape_of

_OPEN = "mb.open"


def is_open(op: mlir.Operation) -> bool:
    return _OPEN in op.attributes


def can_open(op: mlir.Operation) -> bool:
    """Whether `op` is a loop or a branch that changes nothing but buffers."""
    is_while = op.name == "scf.while" and not len(op.operands)
    return is_counted(op) or ((is_while or op.name == "scf.if") and not len(op.results))


def open_up(op: mlir.Operation) -> None:
    """Leaves an `scf.if` or an `scf.while` that `is_open`, in place of `op`."""
    with op.location:
        op = _as_while(op) if is_counted(op) else op
        op.attributes[_OPEN] = ir.UnitAttr.get()
    for block in (block for region in op.regions for block in region.blocks):
        _Unbuffering().rewrite(block)


def _as_while(loop: mlir.Operation) -> mlir.Operation:
    """It counts trips, so that what is known of the counter's alignment is not lost in memory."""
    start, stop, step = loop.operands
    index, count = ir.IndexType.get(), Indices().count(loop)
    most = symbolic.upper_bound(count.trips) if count else None

    def apply(name: str, *operands: mlir.Value | int) -> mlir.Value:
        values = [symbolic.to_value(x) if isinstance(x, int) else x for x in operands]
        return emit(name, values, index)

    def counter() -> mlir.Value:
        trip = apply("memref.load", trips)
        if most is not None:  # this changes nothing, but shows that one word is enough
            trip = apply("arith.minsi", apply("arith.maxsi", trip, 0), max(most, 0))
        return apply("arith.addi", start, apply("arith.muli", trip, step))

    with ir.InsertionPoint(loop):
        trips = emit("memref.alloca", [[], []], ir.MemRefType.get([], index))
        create("memref.store", [symbolic.to_value(0), trips])
        with scf.while_loop(lambda: Reg(counter()) < Reg(stop)):
            mlir.body(loop).arguments[0].replace_all_uses_with(counter())
            following = apply("arith.addi", apply("memref.load", trips), 1)
            store = create("memref.store", [following, trips])
    for op in reversed(mlir.operations(mlir.body(loop))[:-1]):
        op.move_after(store)
    loop.erase()
    return store.parent


def _box(view: mlir.Operation) -> Box:
    return Box(*nests.box_of(view, [Symbol(x).poly for x in list(view.operands)[1:]]))


def _is_plain(buffer: mlir.Value) -> bool:
    """Whether a buffer is whole, or a view that tensors have too: a slice, or a reshape."""
    op = mlir.producer(buffer)
    if op is None or op.name not in effects.VIEWS:
        return isinstance(buffer.type, ir.MemRefType)
    source, shape = op.operands[0], shape_of(buffer)
    if op.name == "memref.reinterpret_cast":
        dense = [(0,), shape, tuple(symbolic.row_major_strides(shape))]
        is_whole = effects.root_buffer(buffer) == source
        return is_whole and list(_box(op)) == dense and math.prod(shape) == _size(source)
    return op.name == "memref.subview" and _is_plain(source)


def _size(array: mlir.Value) -> int:
    return math.prod(shape_of(array))


class _Unbuffering:
    """Turns a block's copies from and to views into slices of tensors, and joins them up."""

    def __init__(self) -> None:
        self._contents: dict[mlir.Value, mlir.Value] = {}  # of whole buffers
        self._unsaved: dict[mlir.Value, None] = {}

    def rewrite(self, block: mlir.Block) -> None:
        *ops, end = mlir.operations(block)
        for op in ops:
            with ir.InsertionPoint(op), op.location:
                self._visit(op)
        with ir.InsertionPoint(end), end.location:
            self._save(list(self._unsaved))

    def _visit(self, op: mlir.Operation) -> None:
        name = routines.rule_name(op)
        if name == "bufferization.to_tensor" and _is_plain(op.operands[0]):
            op.result.replace_all_uses_with(self._read(op.operands[0]))
            op.erase()
        elif name == "bufferization.materialize_in_destination" and _is_plain(op.operands[1]):
            self._write(op.operands[1], op.operands[0])
            op.erase()
        elif name not in effects.VIEWS:
            self._save(map(effects.root_buffer, mlir.free_values(op)))
            for buffer in effects.written_buffers(op):
                self._contents.pop(buffer, None)

    def _save(self, buffers: Iterable[mlir.Value]) -> None:
        for buffer in (x for x in buffers if x in self._unsaved):
            del self._unsaved[buffer]
            operands = [self._contents[buffer], buffer]
            create("bufferization.materialize_in_destination", operands, writable=ir.UnitAttr.get())

    def _read(self, buffer: mlir.Value) -> mlir.Value:
        if effects.root_buffer(buffer) == buffer:
            if buffer not in self._contents:
                self._contents[buffer] = structured.snapshot(buffer)
            return self._contents[buffer]
        view, shape, dtype = buffer.owner.operation, shape_of(buffer), dtypes.dtype_of(buffer.type)
        whole = self._read(view.operands[0])
        if view.name != "memref.subview":
            return structured.reshape(whole, shape, dtype)
        type_ = ir.RankedTensorType.get(buffer.type.shape, buffer.type.element_type)
        return _box(view).emit("tensor.extract_slice", [whole], type_)

    def _write(self, buffer: mlir.Value, new: mlir.Value) -> None:
        while effects.root_buffer(buffer) != buffer:
            view = buffer.owner.operation
            buffer = view.operands[0]
            if view.name == "memref.subview":
                whole = self._read(buffer)
                new = _box(view).emit("tensor.insert_slice", [new, whole], whole.type)
            else:
                new = structured.reshape(new, shape_of(buffer), dtypes.dtype_of(buffer.type))
        self._contents[buffer], self._unsaved[buffer] = new, None
