"""The loop that walks a kernel, and the table of rules that it consults.

Rules emit scalar arith, math, scf and memref ops. An `index` is held as an i64, so that a user's
integers are exact; only addresses have the device's 32 bits.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ...errors import UnsupportedError
from ...ir import dtypes, effects, gpu, mlir, routines, structured, symbolic
from ...ir.dtypes import DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.signature import full_shape
from ...ir.symbolic import Index, Shape
from ...ir.trace import emit
from ...ir.walking import RuleTable
from . import formats, memory
from .failures import Failures, NoRoomError
from .memory import Array, Memory, Scratch

RULES = RuleTable()  # (thread, op, *operands) -> results
rule = RULES.register
SMALL = 64  # elements; drivers take minutes to compile a much larger array of registers


def storage_type(size: int, dtype: DType, storage_class: str) -> mlir.Type:
    space = ir.Attribute.parse(f"#spirv.storage_class<{storage_class}>")
    return ir.MemRefType.get([size], dtypes.element_type(formats.in_memory(dtype)), None, space)


class _Index(Reg):
    """A value of type `index`: exact as a register, and symbolic for use in addresses."""

    __slots__ = ("address",)

    def __init__(self, exact: Reg, address: Index) -> None:
        super().__init__(exact.value, dtypes.I64)
        self.address = address


def position(indices: Sequence[Any]) -> list[Index]:
    """Values of type `index`, for address arithmetic."""
    return [x.address for x in indices]


def integer(index: Index) -> Reg:
    """The reverse of `position`."""
    is_constant = isinstance(index, int)
    exact = Reg.of(index, dtypes.I64) if is_constant else symbolic.to_reg(index).cast(dtypes.I64)
    return _Index(exact, index)


class Thread:
    """The state of lowering one kernel."""

    def __init__(
        self,
        kernel: mlir.Operation,
        entry: mlir.Block,
        report: Memory,
        scratch: Memory,
        room: Index,
    ) -> None:
        """`room` is how many elements of `scratch` each array of dynamic size may have."""
        self.size = gpu.workgroup_size(kernel)
        self.values: dict[mlir.Value, Any] = {}
        self.indices: Sequence[Index] = ()  # of the enclosing linalg op
        self.op = kernel  # the one being lowered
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

    def bind(self, values: Sequence[mlir.Value], lowered: Sequence[Any]) -> None:
        for value, x in zip(values, lowered, strict=True):
            if isinstance(value.type, ir.IndexType) and not isinstance(x, _Index):
                op = mlir.producer(x.value)
                known: Any = (
                    mlir.attribute(op, "value") if op and op.name == "arith.constant" else None
                )
                fits = known is not None and abs(known) < 2**31
                x = _Index(x, known if fits else symbolic.from_reg(x))
            self.values[value] = x

    def run(self, block: mlir.Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Lowers a block, and returns the operands of its terminator."""
        *ops, end = everything = mlir.operations(block)
        self.bind(block.arguments, arguments)
        last_use = {x: at for at, op in enumerate(everything) for x in mlir.free_values(op)}
        tensors: list[mlir.Value] = []
        for at, op in enumerate(ops):
            with self._lowering(op):
                # An op with a body may read its tensors after it has begun to write.
                first = at if len(op.regions) or routines.rule_name(op) == "mb.scatter" else at + 1
                tensors = [x for x in tensors if last_use.get(x, -1) >= at]
                self._protect([x for x in tensors if last_use[x] >= first], op)
                self.bind(op.results, self._rule(op)(self, op, *map(self.values.get, op.operands)))
            tensors += [x for x in op.results if _is_pending(self.values[x])]
        if len(end.successors):
            raise UnsupportedError(f"{end.name} is not supported", where=mlir.where(end))
        return [self.values[operand] for operand in end.operands]

    @contextmanager
    def _lowering(self, op: mlir.Operation) -> Iterator[None]:
        """Points what is emitted, and what is refused, at the line that made `op`."""
        outer, self.op = self.op, op
        try:
            with op.location:
                yield
        except UnsupportedError as error:
            if self.op is op:
                error.where = mlir.where(op) or error.where
            raise
        self.op = outer

    def _rule(self, op: mlir.Operation) -> Callable[..., Sequence[Any]]:
        for result in op.results:
            formats.in_register(dtypes.dtype_of(result.type))
        name = routines.rule_name(op)
        if found := RULES.get(name) or RULES.get(name.partition(".")[0] + ".*"):
            return found
        fix = 'Run the kernel with backend="interpreter", or do this step outside it.'
        raise UnsupportedError(f"Vulkan does not support {name}", fix=fix)

    def _protect(self, tensors: Sequence[mlir.Value], op: mlir.Operation) -> None:
        """Computes now those `tensors` that read memory which may change during `op`."""
        if not tensors:
            return
        buffers = [self.values[x] for x in effects.written_buffers(op) if x in self.values]
        written, everything = {m for buffer in buffers for m in buffer.reads}, gpu.has_barrier(op)
        for value in tensors:
            tensor = self.values[value]
            if tensor.reads & written or (everything and tensor.reads):
                self.values[value] = self.copy_of(tensor).frozen()

    def _allocate(self, op: str, sizes: Sequence[int], dtype: DType, storage_class: str) -> Array:
        with ir.InsertionPoint.at_block_begin(self._entry):
            type_ = storage_type(max(math.prod(sizes), 1), dtype, storage_class)
            return Array.over(Memory(emit(op, [[], []], type_), dtype), tuple(sizes))

    def shared(self, sizes: Sequence[int], dtype: DType) -> Array:
        """New workgroup memory."""
        self.workgroup_bytes += math.prod(sizes) * formats.in_memory(dtype).itemsize
        if (total := self.workgroup_bytes) >= 2**31:
            raise UnsupportedError(
                f"workgroup memory of {total} bytes is beyond any device's limit"
            )
        return self._allocate("memref.alloc", sizes, dtype, "Workgroup")

    def variable(self, dtype: DType, lanes: Sequence[int] = ()) -> Array:
        """A new array of registers."""
        return self._allocate("memref.alloca", lanes, dtype, "Function")

    def private(self, sizes: Shape, dtype: DType) -> Array:
        """A new array of the thread's own: registers if it is small, and otherwise scratch."""
        count = symbolic.product(sizes)
        if isinstance(count, int) and count <= SMALL:
            return self.variable(dtype, structured.static_sizes(sizes))
        words, me, threads, room = self._scratch
        used = self.scratch_words + self.scratch_rooms * room
        storage = Scratch(words, dtype, used * threads + me, threads)
        if isinstance(count, int):
            self.scratch_words += count * storage.width
            if self.scratch_words >= 2**29:
                raise UnsupportedError(f"an array of {count} elements is too large for a thread")
        else:
            self.scratch_rooms += storage.width
            needed = functools.reduce(operator.mul, map(integer, sizes))
            self.failures.check(needed <= integer(room), [needed], NoRoomError, "{}", self.op)
        return Array.over(storage, sizes)

    def variables(self, values: Sequence[mlir.Value]) -> list[Array]:
        """Somewhere to keep each of the scalars and vectors that a loop or condition carries."""
        if any(isinstance(x.type, ir.MemRefType | ir.RankedTensorType) for x in values):
            raise UnsupportedError("on Vulkan, loops and conditions carry only scalars and vectors")
        return [self.variable(dtypes.dtype_of(x.type), full_shape(x.type)) for x in values]

    def copy_of(self, array: Array) -> Array:
        memory.copy(array, copy := self.private(array.sizes, array.dtype))
        return copy


def snapshot(buffer: Array) -> Array:
    """A tensor of what `buffer` holds. `Thread.run` copies it if the buffer changes too soon."""
    return replace(buffer, store=None)


def _is_pending(x: Any) -> bool:
    return isinstance(x, Array) and x.store is None and bool(x.reads)
