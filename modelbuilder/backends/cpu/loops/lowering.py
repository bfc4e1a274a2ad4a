"""The CPU as a target of fusion."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ....errors import Where
from ....fusion import lowering as fusion
from ....fusion import repeats
from ....fusion.formulas import Lazy, Load, Node, Storage, axes, loads, position, substituted
from ....fusion.grouping import Group
from ....fusion.liveness import Liveness
from ....fusion.operations import Operation
from ....fusion.stages import Stage
from ....ir import mlir, scf, symbolic
from ....ir.dtypes import DType
from ....ir.registers import Reg
from ....ir.symbolic import Index, Shape
from ....ir.walking import RuleTable
from ...llvm import scalars, unit
from ...llvm.lanes import Lanes
from ...llvm.pointers import Number, Pointer
from . import groups, layers, sharing, tasks

RULES = RuleTable()
rule = RULES.register

_TINY = 9  # elements
_LONGEST_RUN = 512  # ops without a branch; LLVM takes quadratic time over a basic block
_INLINE_GROUPS = 8  # after these, groups get their own functions, to keep LLVM's time linear


class Loops:
    """Emits threaded vector loops into the current unit."""

    name, rules, computes_factors = "cpu", RULES, True
    free, row_loops = staticmethod(tasks.free), staticmethod(groups.row_loops)

    def __init__(self) -> None:
        self._emitted = 0
        self._functions = sharing.Functions()

    def allocate(self, dtype: DType, shape: Shape) -> tuple[Pointer, bool]:
        return tasks.allocate(dtype, shape)

    def emit(
        self, group: Group, local: list[Storage], allocate: Callable[[Storage], None], depth: int
    ) -> None:
        if depth and all(map(self.is_tiny, group.stages)):
            for storage in group.storages:
                allocate(storage)
            for stage in group.stages:
                self._unroll(stage)
            return
        self._emitted += 1
        emit = groups.prepared(group, local, allocate)
        if self._emitted > _INLINE_GROUPS and not depth and group.stages[0].loops:
            self._functions.call(group, emit)
        else:
            emit()

    def is_tiny(self, stage: Stage) -> bool:
        """Whether `stage` is best done on scalars, which LLVM can keep in registers."""
        count = symbolic.product(stage.loops)
        return isinstance(count, int) and count <= _TINY and (count < 4 or count % 4 != 0)

    def _unroll(self, stage: Stage) -> None:
        loops: Any = stage.loops

        def at(node: Any, *indices: int) -> Any:
            return substituted(node, dict(zip(stage.axes, indices, strict=False)))

        for kept in np.ndindex(loops[: stage.kept]):
            inner = np.ndindex(loops[stage.kept :])
            value, *others = (self.element(at(stage.value, *kept, *rest)) for rest in inner)
            if stage.combine:
                for other in (*others, self.element(at(stage.start, *kept))):
                    value = self.compute(stage.combine, value, other)
            self.store(at(stage.target, *kept), value)

    def compute(self, operation: Operation, *operands: Any) -> Any:
        return scalars.compute(operation, *operands)

    def check(
        self, ok: Reg, error: str, message: str, values: Sequence[Any], where: Where | None
    ) -> None:
        tasks.check(ok, error, message, values, where)

    def element(self, node: Node) -> Any:
        return Lanes({})(node)

    def store(self, place: Load, value: Number) -> None:
        Lanes({}).store(place, value)

    @contextmanager
    def parallel(self, count: Index, work: Index) -> Iterator[Index]:
        with tasks.parallel(count, work) as share, scf.loop(*share) as counter:
            yield counter

    def before_op(self, count: int) -> None:
        if count % _LONGEST_RUN == 0:
            tasks.end_basic_block()


class Lowering(fusion.Lowering):
    """Adds what rules that work on raw memory need."""

    def __init__(self, module: mlir.Module) -> None:
        super().__init__(module, Loops())
        self.module = module
        self.is_fallback = False  # in a loop that runs only when its guard has failed
        self.recursive: dict[Any, str] = {}  # the functions that have been emitted for calls

    def run_steps(self, plan: Liveness) -> None:
        def run(steps: Sequence[repeats.Step]) -> None:
            fusion.Lowering.run_steps(self, plan._replace(steps=list(steps)))

        done = 0
        if not self.queue.depth and (found := repeats.find(plan.steps, plan.yielded)):
            run(plan.steps[: (done := found.start)])
            if layers.can_roll(self, found):
                mark = len(self._held)
                layers.roll(self, found, run)
                done, self._held[mark:] = found.stop, []
        run(plan.steps[done:])

    def pointer(self, view: Lazy, *, write: bool = False) -> Pointer:
        """The address of the first element of `view`. Ask for it outside any loop of your own."""
        self.prepare(view, write=write)
        return Lanes(dict.fromkeys(axes(len(view.shape)), 0)).address(view.load)

    def spent_on(self, array: Lazy) -> Storage | None:
        """A heap block that only `array` still needs, and that it could replace in place."""
        reads = loads(array.node)
        for storage in (x.storage for x in reads if x.storage in self._allocated):
            is_in_step = all(Lazy(array.shape, x).is_whole for x in reads if x.storage is storage)
            is_shared = any(storage in x.node.storages for x in self.tensors.values())
            if is_in_step and not is_shared and storage.dtype == array.dtype:
                return storage
        return None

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


@rule("mb.check")
def check(lowering: Lowering, op: mlir.Operation, ok: Reg, *values: Index) -> Any:
    if operation := mlir.attribute(op, "fits"):
        ok = ~scalars.overflows(operation, *(lowering.target.element(position(x)) for x in values))
    return fusion.RULES["mb.check"](lowering, op, ok, *values)


def is_whole_temporary(array: Lazy) -> bool:
    if not array.is_contiguous:
        return False
    storage = array.load.storage
    return storage.is_temporary and symbolic.product(storage.shape) == symbolic.product(array.shape)
