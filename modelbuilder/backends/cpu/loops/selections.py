"""Rules for arrays whose size depends on the data: selections, and memory that grows."""

from typing import Any

from ....fusion.formulas import Lazy, axes
from ....fusion.indices import nest, to_i64
from ....fusion.lowering import is_cheap
from ....ir import dtypes, mlir, scf, symbolic
from ....ir.dtypes import I64, DType
from ....ir.symbolic import Index
from ...llvm import unit
from ...llvm.lanes import Lanes
from ...llvm.pointers import Pointer, call, variable
from . import tasks
from .lowering import Lowering, rule

_FIRST_CAPACITY = 16  # elements


@rule("mb.compress")
def _compress(
    lowering: Lowering, op: mlir.Operation, array: Lazy, mask: Lazy, count: Index
) -> list[Any]:
    axis = mlir.attribute(op, "axis")
    outer, inner = array.shape[:axis], array.shape[axis + len(mask.shape) :]
    # The loop below is scalar, so anything costly is computed beforehand, in vectors.
    array, mask = (x if is_cheap(x) else lowering.copy(x) for x in (array, mask))
    result = lowering.new((*outer, count, *inner), array.dtype)
    lowering.prepare(array, mask, result)
    lowering.has_scalar_loops = True

    def at(*point: Index) -> Lanes:
        return Lanes(dict(zip(axes(len(point)), point, strict=True)))

    with nest(outer) as row:
        taken = variable(0)
        with nest(mask.shape) as point:
            is_taken, place = at(*point)(mask.node), symbolic.from_reg(taken[0])
            has_room = taken[0] < to_i64(count)
            # A lone element is stored either way, which is cheaper than a mispredicted branch.
            with scf.when(has_room & is_taken if inner else has_room), nest(inner) as rest:
                element = at(*row, *point, *rest)(array.node)
                at(*row, place, *rest).store(result.load, element)
            taken[0] += is_taken.cast(I64)
    return [result]


class Moving(Pointer):
    """The address of a heap block that may be replaced, so that every use loads it anew."""

    def __init__(self, dtype: DType, slot: Pointer, owner: Pointer, capacity: Pointer) -> None:
        vars(self).update(dtype=dtype, _slot=slot, _owner=owner, _capacity=capacity)

    _slot: Pointer
    _owner: Pointer  # the list of blocks that it stays in
    _capacity: Pointer

    @property
    def parts(self) -> list[Pointer]:
        return [self._slot, self._owner, self._capacity]

    @property
    def value(self) -> mlir.Value:
        return self._slot.follow().value

    def reserve(self, count: Index, keep: bool) -> None:
        capacity = self._capacity[0]
        with scf.when(to_i64(count) > capacity):
            larger = to_i64(count).maximum(capacity * 2)
            block = tasks.on_heap(self.dtype, (symbolic.from_reg(larger),), self._owner)
            if keep:
                call("memcpy", [block, self, capacity * self.dtype.itemsize], Pointer)
            tasks.free(self)
            self._slot[0], self._capacity[0] = block, larger


@rule("mb.growable")
def _growable(lowering: Lowering, op: mlir.Operation) -> list[Any]:
    # A size that equals no other keeps others from taking it over.
    size = symbolic.from_reg(to_i64(_FIRST_CAPACITY), low=0)
    memory = lowering.new((size,), dtypes.dtype_of(op.result.type))
    first = tasks.on_heap(memory.dtype, (size,), unit.frame().allocations)
    parts = variable(first), unit.frame().allocations, variable(_FIRST_CAPACITY)
    lowering.entrust(memory.load.storage, Moving(memory.dtype, *parts))
    return [memory]


@rule("mb.reserve")
def _reserve(lowering: Lowering, op: mlir.Operation, memory: Lazy, count: Index) -> list[Any]:
    lowering.prepare(memory, write=True)
    memory.load.storage.pointer.reserve(count, mlir.attribute(op, "keep"))
    return []
