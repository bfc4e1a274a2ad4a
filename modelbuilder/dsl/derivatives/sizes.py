"""The shapes of arrays in the IR as polynomials again, so that equal sizes are seen to be equal.

What the IR does not say, such as the trips of a `while` loop, the forward pass is made to count.
"""

import operator

from ...ir import mlir, nests, routines, structured, symbolic
from ...ir.dtypes import I64
from ...ir.mlir import DYNAMIC, ir
from ...ir.registers import Reg
from ...ir.signature import full_shape
from ...ir.symbolic import Index, Shape, Symbol
from ...ir.trace import create, emit

_ARITHMETIC = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}
# The operand whose shape the result has.
_SHAPED_LIKE = {
    "bufferization.to_buffer": 0, "bufferization.to_tensor": 0, "mb.scan": 0, "mb.scatter": 0,
    "mb.native.sort": 0, "mb.native.argsort": 0, "tensor.insert": 1, "tensor.insert_slice": 1,
}  # fmt: skip


def writable(tensor: mlir.Value) -> mlir.Value:
    buffer = routines.to_buffer(tensor)
    del buffer.owner.attributes["read_only"]
    return buffer


def is_growable(value: mlir.Value) -> bool:
    return (op := mlir.producer(value)) is not None and routines.rule_name(op) == "mb.growable"


def _reservations(memory: mlir.Value) -> list[mlir.Operation]:
    users = (use.owner.operation for use in memory.uses)
    return [op for op in users if routines.rule_name(op) == "mb.reserve"]


class Tally:
    """A number in memory, which starts at 0 and never falls."""

    def __init__(self) -> None:
        self.buffer = writable(structured.fill((), Reg.of(0, I64)))

    def _load(self) -> Reg:
        return Reg(emit("memref.load", [self.buffer], self.buffer.type.element_type))

    def read(self) -> Index:
        return symbolic.from_reg(self._load(), low=0)

    def raise_to(self, count: Index) -> None:
        most = self._load().maximum(symbolic.to_reg(count).cast(I64))
        create("memref.store", [most.value, self.buffer])


class Sizes:
    """Its answers mention only values that are visible wherever the value asked about is.

    The exception is growable memory, whose size is known only after its last change.
    """

    def __init__(self) -> None:
        self.tallies: set[mlir.Value] = set()  # the buffers that it has added
        self._counts: dict[mlir.Operation, tuple[Index, Index]] = {}
        self._reserved: dict[mlir.Value, Tally] = {}
        self._indices: dict[mlir.Value, Index] = {}
        self._shapes: dict[mlir.Value, Shape] = {}

    def symbol(self, value: mlir.Value) -> Index:
        """An index, without a look at how it is computed."""
        return self._indices.setdefault(value, Symbol(value, role="size").poly)

    def index(self, value: mlir.Value) -> Index:
        if value not in self._indices and (op := mlir.producer(value)) is not None:
            if op.name == "arith.constant":
                return int(mlir.attribute(op, "value"))
            if op.name in _ARITHMETIC:
                self._indices[value] = _ARITHMETIC[op.name](*map(self.index, op.operands))
            elif op.name in ("tensor.dim", "memref.dim"):
                axis = self.index(op.operands[1])
                if isinstance(axis, int):
                    self._indices[value] = self.shape(op.operands[0])[axis]
        return self.symbol(value)

    def trip(self, loop: mlir.Operation) -> Index:
        """In the body of `loop`, how many trips came before."""
        if loop.name == "scf.while":
            return self._counted(loop)[0]
        start, _, step = map(self.index, loop.operands)
        return (self.symbol(mlir.body(loop).arguments[0]) - start) // step

    def trips(self, loop: mlir.Operation) -> Index:
        """After `loop`, how many it made."""
        if loop.name == "scf.while":
            return self._counted(loop)[1]
        start, stop, step = map(self.index, loop.operands)
        return symbolic.ceildiv(symbolic.relu(stop - start), step)

    def _tally(self, before: mlir.Operation) -> Tally:
        with ir.InsertionPoint(before):
            self.tallies.add((tally := Tally()).buffer)
        return tally

    def _counted(self, loop: mlir.Operation) -> tuple[Index, Index]:
        if loop not in self._counts:
            tally = self._tally(loop)
            with ir.InsertionPoint.at_block_begin(mlir.body(loop, 1)):
                tally.raise_to((trip := tally.read()) + 1)
            with ir.InsertionPoint.after(loop):
                self._counts[loop] = trip, tally.read()
        return self._counts[loop]

    def reserved(self, memory: mlir.Value) -> Tally:
        """The most elements that growable `memory` has had so far."""
        if memory not in self._reserved:
            tally = self._reserved[memory] = self._tally(memory.owner.operation)
            for op in _reservations(memory):
                with ir.InsertionPoint(op):
                    tally.raise_to(self.symbol(op.operands[1]))
        return self._reserved[memory]

    def _most_reserved(self, memory: mlir.Value) -> Index:
        tally, changes = self.reserved(memory), set(_reservations(memory))
        ops = reversed(mlir.operations(memory.owner.operation.block))
        with ir.InsertionPoint.after(next(x for x in ops if changes & {x, *mlir.walk(x)})):
            return tally.read()

    def shape(self, value: mlir.Value) -> Shape:
        static = full_shape(value.type)
        if DYNAMIC not in static:
            return static
        if value not in self._shapes:
            source = value
            while source not in self._shapes and (model := _model_of(source)) is not None:
                source = model
            if source not in self._shapes:
                self._shapes[source] = nests.merged(static, iter(self._dynamic_sizes(source)))
            self._shapes[value] = self._shapes[source]
        return self._shapes[value]

    def _dynamic_sizes(self, value: mlir.Value) -> list[Index]:
        op = mlir.producer(value)
        axes = [axis for axis, size in enumerate(value.type.shape) if size == DYNAMIC]
        name = "" if op is None else op.name
        if is_growable(value):
            return [self._most_reserved(value)]
        if op is not None and name in ("tensor.empty", "memref.alloc", "memref.alloca"):
            return list(map(self.index, op.operands))
        if op is not None and name in ("tensor.extract_slice", "memref.subview"):
            sizes = nests.box_of(op, list(op.operands)[1:])[1]
            return [self.index(size) for size in sizes if not isinstance(size, int)]
        if op is not None and name == "tensor.reshape":
            return [self.index(op.operands[1].owner.operands[axis]) for axis in axes]
        dim = "memref.dim" if isinstance(value.type, ir.MemRefType) else "tensor.dim"
        with ir.InsertionPoint.after(op) if op else ir.InsertionPoint.at_block_begin(value.owner):
            found = [emit(dim, [value, symbolic.to_value(x)], ir.IndexType.get()) for x in axes]
        return [self._indices.setdefault(x, Symbol(x, 0, role="size").poly) for x in found]


def _model_of(value: mlir.Value) -> mlir.Value | None:
    """An earlier array of the same shape."""
    if (op := mlir.producer(value)) is None:
        return None
    if op.name.startswith("linalg."):
        return op.operands[len(op.operands) - len(op.results) + value.result_number]
    number = _SHAPED_LIKE.get(routines.rule_name(op))
    return None if number is None else op.operands[number]
