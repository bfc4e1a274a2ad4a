"""The shapes of arrays in the IR as polynomials again, so that equal sizes are seen to be equal."""

import operator

from ...ir import mlir, nests, routines, symbolic
from ...ir.mlir import DYNAMIC, ir
from ...ir.signature import full_shape
from ...ir.symbolic import Index, Shape, Symbol
from ...ir.trace import emit

_ARITHMETIC = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}
# The operand whose shape the result has.
_SHAPED_LIKE = {
    "bufferization.to_buffer": 0, "bufferization.to_tensor": 0, "mb.scan": 0, "mb.scatter": 0,
    "mb.native.sort": 0, "mb.native.argsort": 0, "tensor.insert": 1, "tensor.insert_slice": 1,
}  # fmt: skip


class Sizes:
    """Its answers mention only values that are visible wherever the value asked about is."""

    def __init__(self) -> None:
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

    def trips(self, loop: mlir.Operation) -> Index:
        start, stop, step = map(self.index, loop.operands)
        return symbolic.ceildiv(symbolic.relu(stop - start), step)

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
