"""The CPU as a target of fusion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ....fusion import lowering
from ....fusion.formulas import Lazy, Load, Node, Storage, axes
from ....fusion.grouping import Group
from ....ir import mlir, scf, symbolic
from ....ir.symbolic import Index
from ....ir.walking import RuleTable
from ...llvm import scalars, unit
from ...llvm.lanes import Lanes
from ...llvm.pointers import Number, Pointer
from . import groups, tasks

RULES = RuleTable()
rule = RULES.register

_LONGEST_RUN = 512  # ops without a branch; LLVM takes quadratic time over a basic block
_INLINE_GROUPS = 8  # after these, groups get their own functions, to keep LLVM's time linear


class Loops:
    """Emits threaded vector loops into the current unit."""

    name, rules, computes_factors = "cpu", RULES, True
    allocate, free = staticmethod(tasks.allocate), staticmethod(tasks.free)
    check, compute = staticmethod(tasks.check), staticmethod(scalars.compute)
    row_loops = staticmethod(groups.row_loops)

    def __init__(self) -> None:
        self._emitted = 0

    def emit(
        self, group: Group, local: list[Storage], allocate: Callable[[Storage], None], depth: int
    ) -> None:
        self._emitted += 1
        groups.emit(group, local, allocate, self._emitted > _INLINE_GROUPS and not depth)

    def element(self, node: Node) -> Any:
        return Lanes({})(node)

    def store(self, place: Load, value: Number) -> None:
        Lanes({}).store(place, value)

    @contextmanager
    def parallel(self, count: Index, work: Index) -> Iterator[Index]:
        with tasks.parallel(count, work) as share, scf.loop(*share) as position:
            yield position

    def before_op(self, count: int) -> None:
        if count % _LONGEST_RUN == 0:
            tasks.end_basic_block()


class Lowering(lowering.Lowering):
    """Adds what rules that work on raw memory need."""

    def __init__(self, module: mlir.Module) -> None:
        super().__init__(module, Loops())
        self.module = module
        self.recursive: dict[Any, str] = {}  # the functions that have been emitted for calls

    def pointer(self, view: Lazy, *, write: bool = False) -> Pointer:
        """The address of the first element of `view`. Ask for it outside any loop of your own."""
        self.prepare(view, write=write)
        return Lanes(dict.fromkeys(axes(len(view.shape)), 0)).address(view.load)

    def adopt(self, storage: Storage, memory: Pointer) -> None:
        """Makes a temporary live in the caller's `memory` instead, from its very beginning."""
        if storage.pointer is not None:
            storage.pointer.value.replace_all_uses_with(memory.value)
            unit.current().bases.discard(storage.pointer.value)  # MLIR may reuse its address
            mlir.producer(storage.pointer.value).erase()  # type: ignore[union-attr]
            self._allocated.pop(storage, None)
        storage.pointer, storage.is_temporary = memory, False

    def entrust(self, storage: Storage, block: Pointer) -> None:
        """Makes a new temporary live in a heap `block`, which the lowering will free."""
        storage.pointer, self._allocated[storage] = block, None

    def surrender(self, array: Lazy) -> Pointer:
        """A heap block that will hold `array`, and that the lowering will not free."""
        storage = array.load.storage if is_whole_temporary(array) else None
        if storage is None or (storage.pointer is not None and storage not in self._allocated):
            storage = self.copy(array).load.storage
        if storage.pointer is None:
            storage.pointer = tasks.on_heap(storage.dtype, storage.shape, unit.frame().allocations)
        self._allocated.pop(storage, None)
        storage.is_temporary = False
        return storage.pointer


def is_whole_temporary(array: Lazy) -> bool:
    if not array.is_contiguous:
        return False
    storage = array.load.storage
    return storage.is_temporary and symbolic.product(storage.shape) == symbolic.product(array.shape)
