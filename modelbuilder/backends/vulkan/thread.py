"""The loop that walks a flat kernel, the table of rules that it consults, and those for memory.

An `index` is held as an i64, so that a user's integers are exact; only addresses have the device's
32 bits.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ...errors import UnsupportedError
from ...ir import dtypes, gpu, mlir, routines, scf, symbolic
from ...ir.dtypes import I64, DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Shape
from ...ir.trace import emit
from ...ir.walking import RuleTable, steps_of
from . import formats
from .failures import Failures, NoRoomError
from .memory import Memory, Scratch

RULES = RuleTable()  # (thread, op, *operands) -> results
rule = RULES.register
_SMALL = 64  # elements; drivers take minutes to compile a much larger array of registers


def storage_type(size: int, dtype: DType, storage_class: str) -> mlir.Type:
    space = ir.Attribute.parse(f"#spirv.storage_class<{storage_class}>")
    return ir.MemRefType.get([size], dtypes.element_type(formats.in_memory(dtype)), None, space)


class Thread:
    """The state of lowering one kernel."""

    def __init__(
        self, kernel: mlir.Operation, entry: mlir.Block, report: Memory, scratch: Memory, room: Reg
    ) -> None:
        """`room` is how many elements of `scratch` each array of dynamic size may have."""
        self.size = gpu.workgroup_size(kernel)
        self.can_fail = any(op.name == "mb.check" for op in mlir.walk(kernel))
        self.values: dict[mlir.Value, Any] = {}
        self.workgroup_bytes = 0
        self.scratch_words = self.scratch_rooms = 0  # it takes words + rooms * room
        self._entry = entry
        self.failures = Failures(report, self.variable)
        thread, block, grid = (
            [symbolic.from_reg(Reg(gpu.read(name, axis))) for axis in gpu.AXES]
            for name in ("thread_id", "block_id", "grid_dim")
        )
        counts: Shape = (*grid[::-1], *self.size[::-1])
        me = symbolic.dot([*thread, *block][::-1], symbolic.row_major_strides(counts))
        self._scratch = (scratch, me, symbolic.product(counts), room)

    def run(self, block: mlir.Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Lowers a block, and returns the operands of its terminator."""
        ops, end = steps_of(block)
        self.values.update(zip(block.arguments, arguments, strict=True))
        for op in ops:
            if (name := routines.rule_name(op)) not in RULES:
                raise UnsupportedError(f"Vulkan does not support {name}", where=mlir.where(op))
            with op.location:
                results = RULES[name](self, op, *map(self.values.get, op.operands))
            self.values.update(zip(op.results, results, strict=True))
        return [self.values[operand] for operand in end.operands]

    def _allocate(self, op: str, count: int, dtype: DType, storage_class: str) -> Memory:
        with ir.InsertionPoint.at_block_begin(self._entry):
            return Memory(emit(op, [[], []], storage_type(count, dtype, storage_class)), dtype)

    def shared(self, count: int, dtype: DType, op: mlir.Operation) -> Memory:
        """New workgroup memory."""
        self.workgroup_bytes += count * formats.in_memory(dtype).itemsize
        if (total := self.workgroup_bytes) >= 2**31:
            message = f"workgroup memory of {total} bytes is beyond any device's limit"
            raise UnsupportedError(message, where=mlir.where(op))
        return self._allocate("memref.alloc", count, dtype, "Workgroup")

    def variable(self, dtype: DType, count: int = 1) -> Memory:
        """New registers."""
        return self._allocate("memref.alloca", count, dtype, "Function")

    def private(self, count: int | Reg, dtype: DType, op: mlir.Operation) -> Memory:
        """A new array of the thread's own: registers if it is small, and otherwise scratch."""
        if isinstance(count, int) and count <= _SMALL:
            return self.variable(dtype, count)
        words, me, threads, room = self._scratch
        used = self.scratch_words + self.scratch_rooms * symbolic.from_reg(room)
        storage = Scratch(words, dtype, used * threads + me, threads)
        if isinstance(count, int):
            self.scratch_words += count * storage.width
            if self.scratch_words >= 2**29:
                message = f"an array of {count} elements is too large for a thread"
                raise UnsupportedError(message, where=mlir.where(op))
        else:
            self.scratch_rooms += storage.width
            self.failures.check(count <= room.cast(I64), [count], NoRoomError, "{}", op)
        return storage


@rule("memref.alloc")
def _allocate_shared(thread: Thread, op: mlir.Operation) -> list[Any]:
    return [thread.shared(op.result.type.shape[0], dtypes.dtype_of(op.result.type), op)]


@rule("memref.alloca")
def _allocate_private(thread: Thread, op: mlir.Operation, count: Reg | None = None) -> list[Any]:
    type_ = op.result.type
    return [thread.private(type_.shape[0] if count is None else count, dtypes.dtype_of(type_), op)]


@rule("memref.load")
def _load(thread: Thread, op: mlir.Operation, memory: Memory, index: Reg) -> list[Any]:
    return [memory.load(symbolic.from_reg(index))]


@rule("memref.store")
def _store(thread: Thread, op: mlir.Operation, x: Reg, memory: Memory, index: Reg) -> list[Any]:
    """A thread that has failed leaves the arguments alone, as if it had stopped."""
    is_guarded = thread.can_fail and mlir.producer(op.operands[1]) is None
    with scf.when(~thread.failures.has_failed()) if is_guarded else nullcontext():
        memory.store(symbolic.from_reg(index), x)
    return []


@rule("memref.atomic_rmw")
def _atomic(thread: Thread, op: mlir.Operation, x: Reg, memory: Memory, index: Reg) -> list[Any]:
    return [memory.atomic(mlir.attribute(op, "kind"), symbolic.from_reg(index), x)]
