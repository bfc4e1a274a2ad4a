"""Kernels with no grid, whose arrays are all in VMEM: the rule table and the loop that walks it."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ....errors import UnsupportedError
from ....ir import dtypes, effects, mlir
from ....ir.dtypes import DType
from ....ir.mlir import ir
from ....ir.walking import RuleTable, rule_for
from ..chips import Chip
from ..kernels import kernel
from ..kernels.builder import Builder
from ..kernels.host import Host
from ..kernels.kernel import STATUS, Failure, HbmArray, Kernel, when
from ..kernels.terms import shape_of
from ..registers import blocks
from ..registers.arithmetic import compare, number
from ..registers.blocks import Vregs
from . import buffers
from .buffers import Buffer

RULES = RuleTable()  # (resident, op) -> results
rule = RULES.register


@dataclass(frozen=True)
class Reshaped:
    """A view that Mosaic cannot address: part of a buffer, under another shape."""

    source: Buffer
    shape: tuple[int, ...]
    start: int
    views: tuple[Callable[[Buffer], Buffer], ...] = ()


class Resident:
    """The state of one kernel's lowering.

    A scalar, vector or tensor is `Vregs`, labelled by its axes, and a memref is a `Buffer`. A
    tensor that is an input stays in its buffer until it is used, since only part may be read.
    """

    def __init__(self, builder: Builder, host: Host, chip: Chip) -> None:
        self.builder, self.host, self.chip = builder, host, chip
        self.values: dict[mlir.Value, Any] = {}
        self.donated: dict[mlir.Value, Buffer] = {}  # tensors that may be updated where they are
        self._status: Buffer | None = None

    def run(self, ops: Sequence[mlir.Operation]) -> None:
        for op in ops:
            if len(op.results) == 1 and self.host.has(op.result):
                continue
            found = rule_for(op, RULES)
            assert found is not None
            try:
                with op.location:
                    self.values.update(zip(op.results, found(self, op), strict=True))
            except buffers.UnalignedError as error:
                raise UnsupportedError(error.args[0], fix=error.fix, where=mlir.where(op)) from None

    def run_block(self, block: mlir.Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Lowers a block, and returns the operands of its terminator."""
        *ops, end = mlir.operations(block)
        self.values.update(zip(block.arguments, arguments, strict=True))
        self.run(ops)
        return list(map(self.held, end.operands))

    def held(self, value: mlir.Value) -> Any:
        """A value as it is held. One from outside the kernel becomes an input."""
        if value in self.values:
            return self.values[value]
        op = mlir.producer(value)
        if op is not None and op.name in effects.VIEWS:
            return RULES[op.name](self, op)[0]
        if constant := self.host.inline(value):
            return constant
        array = HbmArray.of(value)
        refs = self.builder.input(array)
        if array.dtype == dtypes.BF16 or not isinstance(value.type, ir.RankedTensorType):
            return kernel.load(refs, array.dtype, len(array.shape))
        return Buffer.whole(refs, len(array.shape), array.dtype)

    def __getitem__(self, value: mlir.Value) -> Vregs:
        """A value in registers; of a memref, what it holds now."""
        return self.load(self.held(value))

    def operands(self, op: mlir.Operation, first: int = 0) -> list[Vregs]:
        return [self[operand] for operand in list(op.operands)[first:]]

    def allocate(self, shape: Sequence[int], dtype: DType, contents: Vregs | None = None) -> Buffer:
        buffer = Buffer.whole(self.builder.scratch(shape, dtype), len(shape), dtype)
        if contents:
            buffer.store(contents)
        return buffer

    def copy_of(self, value: mlir.Value) -> Buffer:
        if value in self.donated:
            return self.donated[value]
        return self.allocate(shape_of(value), dtypes.dtype_of(value.type), self[value])

    def memory(self, value: mlir.Value) -> Buffer | Reshaped:
        """A memref, or a tensor put where it can be read at dynamic positions."""
        held = self.held(value)
        return self.copy_of(value) if isinstance(held, Vregs) else held

    def part(
        self,
        whole: Buffer | Reshaped,
        shape: Sequence[int],
        box: Sequence[Sequence[Any]],
        kept: Sequence[int],
    ) -> Buffer | Reshaped:
        """A view, by offsets, sizes and strides, of an array of `shape`."""
        offsets, sizes, strides = box
        starts = [x if isinstance(x, Vregs) else number(x) for x in offsets]
        spans = zip(starts, sizes, strides, shape, strict=True)
        starts = [self.safe(at, size - 1 - (n - 1) * step) for at, n, step, size in spans]
        view = operator.methodcaller("view", starts, sizes, strides, kept)
        if isinstance(whole, Buffer):
            return view(whole)
        return Reshaped(whole.source, whole.shape, whole.start, (*whole.views, view))

    def safe(self, position: Vregs, last: int) -> Vregs:
        return buffers.clamped(position, max(last, 0)) if self.host.has_checks else position

    def load(self, held: Vregs | Buffer | Reshaped) -> Vregs:
        if isinstance(held, Reshaped):
            return self._unfolded(held)[1].load()
        return held if isinstance(held, Vregs) else held.load()

    def store(self, target: Buffer | Reshaped, x: Vregs) -> None:
        if isinstance(target, Buffer):
            return target.store(x)
        copy, part = self._unfolded(target)
        part.store(x)
        flat, run = self._flattened(target)
        run.store(blocks.reshaped(copy.load(), target.shape, run.shape))
        return target.source.store(blocks.reshaped(flat.load(), flat.shape, target.source.shape))

    def _flattened(self, view: Reshaped) -> tuple[Buffer, Buffer]:
        """A flat copy of the view's source, and the run of it that has been reshaped."""
        source = view.source
        total, count = (math.prod(shape) for shape in (source.shape, view.shape))
        flat = self.allocate(
            [total], source.dtype, blocks.reshaped(source.load(), source.shape, [total])
        )
        return flat, flat.view([number(view.start)], [count], [1], [0])

    def _unfolded(self, view: Reshaped) -> tuple[Buffer, Buffer]:
        """A copy that has the view's own shape, and the part of it that is meant."""
        run = self._flattened(view)[1]
        copy = self.allocate(
            view.shape, run.dtype, blocks.reshaped(run.load(), run.shape, view.shape)
        )
        return copy, functools.reduce(lambda part, step: step(part), view.views, copy)

    def is_healthy(self) -> Vregs:
        """Whether no check has failed yet."""
        if not self.host.has_checks:
            return number(1, dtypes.BOOL)
        return compare("eq", self._status_of(0).load(), 0)

    def check(self, ok: Vregs, values: Sequence[Vregs], failure: Failure) -> None:
        """A kernel cannot stop, so it records its first failure and goes on."""
        if ok.known == 1:
            return
        failures = self.builder.kernel.failures
        failures.append(failure)
        with when(compare("eq", ok, 0)), when(compare("eq", self._status_of(0).load(), 0)):
            for slot, value in enumerate([number(len(failures)), *values]):
                self._status_of(slot).store(value)

    def _status_of(self, slot: int) -> Buffer:
        if self._status is None:
            self.builder.ordered = len(self.builder.steps)
            self._status = Buffer.whole(self.builder.output(STATUS), 1, STATUS.dtype)
            with self.builder.at_entry(), when(self.builder.is_first()):
                self._status.store(number(0))
        return self._status.view([number(slot)], [1], [1], [])


def lower(
    ops: Sequence[mlir.Operation],
    inputs: Sequence[mlir.Value],
    outputs: Sequence[mlir.Value],
    host: Host,
    chip: Chip,
) -> Kernel:
    """A kernel that runs `ops`. A memref among the inputs or outputs stands for its contents."""
    # A refusal names the op with the largest array, since that is what fills the memory.
    largest = max(
        ops, key=lambda op: max(map(math.prod, map(shape_of, mlir.free_values(op))), default=0)
    )
    builder = Builder(largest, chip)
    resident = Resident(builder, host, chip)
    with ops[-1].location, builder.body():
        for value in inputs:
            if isinstance(value.type, ir.MemRefType):
                resident.values[value] = resident.copy_of(value)
        resident.run(ops)
        for value in outputs:
            kernel.store(builder.output(HbmArray.of(value)), resident[value], shape_of(value))
    return builder.kernel
