"""Flat memory, and the code for one element of a formula."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ...fusion.formulas import (
    Apply,
    Constant,
    Given,
    Load,
    Node,
    Point,
    Position,
    Storage,
    in_order,
)
from ...fusion.indices import to_i64
from ...ir import dtypes, gpu, mlir, symbolic
from ...ir.dtypes import DType
from ...ir.mlir import DYNAMIC, ir
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ...ir.trace import create, emit
from ..llvm.pointers import Number, joined, parts
from .numbers import compute, number


def flat_type(dtype: DType, size: int = DYNAMIC, space: int | None = None) -> mlir.Type:
    """A memref for elements of `dtype`, in which a complex one takes two places."""
    place = None if space is None else ir.IntegerAttr.get(dtypes.element_type(dtypes.I64), space)
    return ir.MemRefType.get([size], dtypes.element_type(dtypes.real_part(dtype)), None, place)


@dataclass(frozen=True)
class Memory:
    """A `Storage.pointer`."""

    buffer: mlir.Value
    dtype: DType
    is_scalar: bool = False  # it stands for a whole array, of which a thread needs one element

    @staticmethod
    def new(op: str, dtype: DType, count: Index, space: int | None = None) -> "Memory":
        size = count * (1 + (dtype.kind == "c"))
        if isinstance(size, int) and (op == "memref.alloca" or space):
            return Memory(emit(op, [[], []], flat_type(dtype, max(size, 1), space)), dtype)
        return Memory(emit(op, [[symbolic.to_value(size)], []], flat_type(dtype)), dtype)

    @staticmethod
    def private(dtype: DType, count: Index = 1) -> "Memory":
        return Memory.new("memref.alloca", dtype, count)

    @staticmethod
    def shared(dtype: DType, count: int) -> "Memory":
        return Memory.new("memref.alloc", dtype, count, gpu.WORKGROUP_SPACE)

    def _places(self, offset: Index) -> list[mlir.Value]:
        offset, width = 0 if self.is_scalar else offset, 1 + (self.dtype.kind == "c")
        return [symbolic.to_value(offset * width + part) for part in range(width)]

    def __getitem__(self, offset: Index) -> Any:
        type_ = self.buffer.type.element_type
        loads = (emit("memref.load", [self.buffer, at], type_) for at in self._places(offset))
        return joined(list(map(Reg, loads)))

    def __setitem__(self, offset: Index, value: Number) -> None:
        for part, at in zip(parts(value), self._places(offset), strict=True):
            create("memref.store", [part.value, self.buffer, at])


@dataclass(frozen=True)
class Place:
    """A point of a loop nest, at which formulas are evaluated."""

    memory_of: Callable[[Storage], Memory]
    point: Point = field(default_factory=dict)

    def moved(self, point: Point) -> "Place":
        return replace(self, point={**self.point, **point})

    def index(self, index: Index) -> Index:
        return symbolic.substitute(index, self.point)

    def __call__(self, root: Node) -> Any:
        known: dict[Node, Any] = {}
        for node in in_order([root]):
            known[node] = self._emit(node, [known[x] for x in node.inputs])
        return known[root]

    def _emit(self, node: Node, inputs: list[Any]) -> Any:
        if isinstance(node, Constant):
            return number(0 if node.number is None else node.number, node.dtype)
        if isinstance(node, Given):
            return node.value
        if isinstance(node, Apply):
            return compute(node.operation, *inputs)
        if isinstance(node, Position):
            return to_i64(self.index(node.index))
        assert isinstance(node, Load)
        scattered = symbolic.dot(map(symbolic.from_reg, inputs), node.strides)
        return self.memory_of(node.storage)[self._offset(node) + scattered]

    def _offset(self, place: Load) -> Index:
        return self.index(place.offset) - place.storage.bias

    def store(self, place: Load, value: Number) -> None:
        self.memory_of(place.storage)[self._offset(place)] = value
