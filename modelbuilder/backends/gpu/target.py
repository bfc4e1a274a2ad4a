"""The GPU as a target of fusion. Code goes into the host function, or into the open kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ...errors import Where
from ...fusion import formulas, lowering
from ...fusion.formulas import Lazy, Load, Node, Storage
from ...fusion.grouping import Group
from ...fusion.indices import byte_count
from ...fusion.stages import Stage
from ...ir import mlir, nests, scf, symbolic
from ...ir.dtypes import DType, NDArray
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Index, Shape
from ...ir.trace import create
from ...ir.walking import RuleTable
from ..llvm.pointers import Number
from . import groups, numbers, tiles
from .launches import Launcher, strided
from .memory import Memory, Place, flat_type

RULES = RuleTable()
rule = RULES.register

_LOOP_THREADS = 64  # users' loops differ in length, and small workgroups balance that better
_ROUNDED_UP = 2**20  # elements; up to this, memory is allocated by the bound on its size
_IN_REGISTERS, _REPEATED_COST = 64, 32
_LARGEST = 2**42  # bytes


class Device:
    name, computes_factors = "GPU", False
    compute = staticmethod(numbers.compute)

    def __init__(
        self, module: mlir.Module, host: mlir.Block, launcher: Launcher, rules: RuleTable
    ) -> None:
        self.rules = rules
        self.launcher, self.place = launcher, Place(self.memory_of)
        self.constants: list[NDArray] = []  # the host function's last arguments
        self.shared: list[Storage] = []  # in a user's kernel: what other threads may write
        # How many threads each step of the next parallel loop gets, or None if it is to be serial.
        # Those of one step share out the one parallel loop that is inside it.
        self.spread: Index | None = None
        self._lane: Index = 0  # the thread's place among them
        self._constant_buffers: dict[Any, mlir.Value] = {}
        self._host, self._constant_ops = host, lowering.array_constants(module)

    def memory_of(self, storage: Storage) -> Memory:
        if storage.pointer is None:
            assert storage.constant is not None
            array = nests.constant_of(self._constant_ops[storage.constant])
            key = array.ctypes.data, array.nbytes, array.dtype  # one array may be used many times
            if key not in self._constant_buffers:
                self.constants.append(array)
                type_, nowhere = flat_type(storage.dtype), ir.Location.unknown()
                self._constant_buffers[key] = self._host.add_argument(type_, nowhere)
            storage.pointer = Memory(self._constant_buffers[key], storage.dtype)
        return storage.pointer

    def allocate(self, dtype: DType, shape: Shape) -> tuple[Memory, bool]:
        count = symbolic.product(shape)
        most = symbolic.upper_bound(count)
        if most is not None and most <= _ROUNDED_UP:
            count = most
        if self.launcher.is_inside:
            return Memory.private(dtype, count), False
        if most is None or most * dtype.itemsize >= _LARGEST:
            size = byte_count(dtype, shape)
            self.check(size < _LARGEST, "AllocationError", "cannot allocate {} bytes", [size], None)
        return Memory.new("memref.alloc", dtype, count), True

    def free(self, pointer: Memory) -> None:
        create("memref.dealloc", [pointer.buffer])

    def row_loops(self, stage: Stage) -> int:
        return 0 if self.launcher.is_inside else groups.row_loops(stage)

    def emit(
        self, group: Group, local: list[Storage], allocate: Callable[[Storage], None], depth: int
    ) -> None:
        first, *others = group.stages
        if not (first.loops or first.reads or first.combine or others):  # the host has the value
            allocate(first.target.storage)
            self.store(first.target, self.element(first.value))
        elif self.launcher.is_inside:
            groups.emit_apart(self, group, allocate)
        else:
            (tiles if first.is_tiled else groups).emit(self, group, local, allocate)

    def element(self, node: Node) -> Any:
        return self.place(node)

    def store(self, place: Load, value: Number) -> None:
        self.place.store(place, value)

    @contextmanager
    def parallel(self, count: Index, work: Index) -> Iterator[Index]:
        spread, self.spread = self.spread, None
        if spread is None:
            with scf.loop(0, count) as position:
                yield position
        elif self.launcher.is_inside:
            with strided(self._lane, count, spread) as position:
                yield position
        else:
            with self.launcher.thread_each("loop", count * spread, _LOOP_THREADS) as thread:
                self._lane, self.spread = thread % spread, None if spread == 1 else spread
                yield thread // spread
            self.spread = None

    def check(
        self, ok: Reg, error: str, message: str, values: Sequence[Any], where: Where | None
    ) -> None:
        operands = [x.as_index() if isinstance(x, Reg) else symbolic.to_value(x) for x in values]
        with ir.Location.file(*where, 0) if where else nullcontext():
            create("mb.check", [ok.value, *operands], error=error, message=message)

    def before_op(self, count: int) -> None:
        pass


class Lowering(lowering.Lowering):
    def __init__(self, module: mlir.Module, device: Device) -> None:
        super().__init__(module, device)
        self.device, self.launcher = device, device.launcher
        self.inlined: list[mlir.Operation] = []  # the functions whose bodies are being lowered

    def _settled(self, array: Lazy, is_fork: bool) -> Lazy:
        """A thread would rather repeat a formula than keep a long array, which is far away."""
        is_long = not symbolic.is_nonnegative(_IN_REGISTERS - symbolic.product(array.shape))
        if is_fork and is_long and self.launcher.is_inside:
            is_fork = formulas.cost(array.node) > _REPEATED_COST
        return super()._settled(array, is_fork)
