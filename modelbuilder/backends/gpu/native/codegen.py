"""A flat kernel in LLVM, by way of the CPU's scalar code, and from there a code object or PTX."""

import math
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .... import elementary
from ....fusion.operations import KNOWN, Operation
from ....ir import dtypes, gpu, mlir, nests, scf, trace
from ....ir.dtypes import I8, I32, I64
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import create, emit, new_block
from ....ir.walking import RuleTable
from ... import cache
from ...llvm import codegen, scalars, unit
from ...llvm.functions import define
from ...llvm.pointers import Pointer, call, held_as, number
from .chips import AMD, Chip
from .layout import CLAIM, Layout, bytes_of

ENTRY = "mb_kernel"
_GLOBAL, _WORKGROUP = 1, 3  # address spaces
_ACQUIRE, _RELEASE, _RELAXED, _MAXIMUM = 4, 5, 2, 7  # in the llvm dialect's enumerations
_NVIDIA_REGISTERS = {"gpu.thread_id": "tid", "gpu.block_id": "ctaid", "gpu.grid_dim": "nctaid"}
_AMD_REGISTERS = {"gpu.thread_id": "workitem", "gpu.block_id": "workgroup"}

_RULES = RuleTable()  # (thread, op, *operands) -> results
_rule = _RULES.register


def _pointer_type(space: int) -> mlir.Type:
    return ir.Type.parse(f"!llvm.ptr<{space}>")


def _generic(address: mlir.Value) -> Pointer:
    """LLVM finds its way back to the address space, so that loads and stores need not name it."""
    if address.type == unit.pointer_type():
        return Pointer(address)
    return Pointer(emit("llvm.addrspacecast", [address], unit.pointer_type()))


def _held(type_: mlir.Type) -> mlir.Type:
    is_index = isinstance(type_, ir.IndexType)
    return type_ if is_index else dtypes.element_type(held_as(dtypes.dtype_of(type_)))


class _Thread:
    """The state of lowering one kernel."""

    def __init__(self, layout: Layout, chip: Chip, status: Pointer, scratch: Pointer) -> None:
        self.layout, self.maker, self.status, self.scratch = layout, chip.maker, status, scratch
        self.values: dict[mlir.Value, Any] = {}

    def run(self, ops: Sequence[mlir.Operation]) -> None:
        for op in ops:
            found = _RULES.get(op.name, _copy)
            results = found(self, op, *(self.values[operand] for operand in op.operands))
            self.values.update(zip(op.results, results, strict=True))

    def ask(self, name: str, axis: int) -> Reg:
        letter = gpu.AXES[axis]
        if self.maker is not AMD:
            return call(f"llvm.nvvm.read.ptx.sreg.{_NVIDIA_REGISTERS[name]}.{letter}", [], I32)
        if name in _AMD_REGISTERS:
            return call(f"llvm.amdgcn.{_AMD_REGISTERS[name]}.id.{letter}", [], I32)
        # The runtime puts the workgroup counts first among the arguments that it adds.
        hidden = unit.call_values("llvm.amdgcn.implicitarg.ptr", [], _pointer_type(4))
        return _generic(hidden).of(I32)[axis]


def _copy(thread: _Thread, op: mlir.Operation, *operands: Reg) -> list[Reg]:
    """Loops, conditions and arithmetic on indices stay as they are."""
    attributes = {name: op.attributes[name] for name in op.attributes}
    types, values = [_held(x.type) for x in op.results], [x.value for x in operands]
    copy = create(op.name, values, types, len(op.regions), **attributes)
    for position, region in enumerate(op.regions):
        for block in region.blocks:
            with new_block(copy, [_held(x.type) for x in block.arguments], position) as arguments:
                thread.values.update(zip(block.arguments, map(Reg, arguments), strict=True))
                thread.run(mlir.operations(block))
    return list(map(Reg, copy.results))


@_rule(*KNOWN)
def _scalar(thread: _Thread, op: mlir.Operation, *operands: Reg) -> Sequence[Any]:
    if any(isinstance(x.type, ir.IndexType) for x in (*op.operands, op.result)):
        return _copy(thread, op, *operands)
    operation = Operation.of(op)
    if (key := (op.name, operation.result)) in elementary.GUARDS:  # the kernel has seen to those
        return [elementary.APPROXIMATIONS[key](*operands)]
    return [scalars.compute(operation, *operands)]


@_rule("arith.constant")
def _constant(thread: _Thread, op: mlir.Operation) -> Sequence[Any]:
    if isinstance(op.result.type, ir.IndexType):
        return _copy(thread, op)
    value = nests.constant_of(op)
    return [number(value, value.dtype)]


@_rule("gpu.thread_id", "gpu.block_id", "gpu.grid_dim")
def _place(thread: _Thread, op: mlir.Operation) -> list[Reg]:
    return [Reg(thread.ask(op.name, gpu.axis_of(op)).bitcast(dtypes.U32).as_index())]


@_rule("gpu.barrier")
def _barrier(thread: _Thread, op: mlir.Operation) -> list[Any]:
    if thread.maker is AMD:
        create("llvm.fence", ordering=_RELEASE, syncscope="workgroup")
        call("llvm.amdgcn.s.barrier")
        create("llvm.fence", ordering=_ACQUIRE, syncscope="workgroup")
    else:
        call("llvm.nvvm.barrier.cta.sync.aligned.all", [Reg.of(0, I32)])
    return []


@_rule("memref.alloc")
def _shared(thread: _Thread, op: mlir.Operation) -> list[Pointer]:
    state = unit.current()
    name, type_ = f"shared{len(state.names)}", ir.Type.parse(f"!llvm.array<{bytes_of(op)} x i8>")
    state.names.add(name)
    space = ir.IntegerAttr.get(dtypes.element_type(I32), _WORKGROUP)
    options = {"linkage": ir.Attribute.parse("#llvm.linkage<internal>"), "addr_space": space}
    with ir.InsertionPoint(state.module.body):
        create(
            "llvm.mlir.global", [], [], 1, sym_name=name, global_type=type_, alignment=16, **options
        )
    symbol = ir.FlatSymbolRefAttr.get(name)
    address = emit("llvm.mlir.addressof", [], _pointer_type(_WORKGROUP), global_name=symbol)
    return [_generic(address).of(dtypes.dtype_of(op.result.type))]


@_rule("memref.alloca")
def _private(thread: _Thread, op: mlir.Operation) -> list[Pointer]:
    layout, dtype = thread.layout, dtypes.dtype_of(op.result.type)
    if op in layout.scratch_offsets:
        me = Reg.of(0, I64)
        for axis, threads in enumerate(layout.size):
            me = me * thread.ask("gpu.grid_dim", axis).cast(I64)
            me = (me + thread.ask("gpu.block_id", axis).cast(I64)) * threads
            me += thread.ask("gpu.thread_id", axis).cast(I64)
        start = thread.scratch.of(I8) + (me * layout.scratch_bytes + layout.scratch_offsets[op])
        return [start.of(dtype)]
    with ir.InsertionPoint.at_block_begin(mlir.body(unit.frame().op)):
        size, type_ = Reg.of(bytes_of(op), I32).value, _pointer_type(thread.maker.stack_space)
        slot = emit("llvm.alloca", [size], type_, elem_type=dtypes.element_type(I8), alignment=16)
    return [_generic(slot).of(dtype)]


@_rule("memref.load")
def _load(thread: _Thread, op: mlir.Operation, memory: Pointer, index: Reg) -> list[Reg]:
    return [memory[index]]


@_rule("memref.store")
def _store(thread: _Thread, op: mlir.Operation, x: Reg, memory: Pointer, index: Reg) -> list[Reg]:
    memory[index] = x
    return []


@_rule("memref.atomic_rmw")
def _atomic(thread: _Thread, op: mlir.Operation, x: Reg, memory: Pointer, index: Reg) -> list[Reg]:
    return [_atomic_maximum(thread, memory + index, x)]


def _atomic_maximum(thread: _Thread, place: Pointer, x: Reg) -> Reg:
    options = {"ordering": _RELAXED, "syncscope": "agent" if thread.maker is AMD else "device"}
    return Reg(
        emit("llvm.atomicrmw", [place.value, x.value], x.value.type, bin_op=_MAXIMUM, **options)
    )


@_rule("mb.check")
def _check(thread: _Thread, op: mlir.Operation, ok: Reg, *values: Reg) -> list[Reg]:
    """The thread ends there. Those that have ended count as having reached any barrier."""
    with scf.when(~ok):
        with scf.when(
            _atomic_maximum(thread, (thread.status + CLAIM).of(I32), Reg.of(1, I32)).eq(0)
        ):
            for word, value in enumerate(values, 1):
                thread.status[word] = value.cast(I64)
            thread.status[0] = thread.layout.checks.index(op) + 1
        call(unit.FAIL)
    return []


def _emit(layout: Layout, chip: Chip) -> None:
    block, count = mlir.body(layout.kernel), len(layout.written) + 2
    with define(unit.FAIL, None, [], internal=True):
        pass
    # The body is a function of its own, since what ends early has to return a status.
    types, inlined = [unit.pointer_type()] * count, ["alwaysinline", "convergent"]
    with unit.function(
        "body", dtypes.element_type(I32), types, internal=True, attributes=inlined
    ) as addresses:
        *arguments, status, scratch = map(Pointer, addresses)
        thread = _Thread(layout, chip, status, scratch)
        with scf.when(status[0].eq(0)):
            for value, address in zip(block.arguments, arguments, strict=True):
                memory = address.of(dtypes.dtype_of(value.type))
                x: Any = memory if isinstance(value.type, ir.MemRefType) else memory[0]
                thread.values[value] = (
                    Reg(x.as_index()) if isinstance(value.type, ir.IndexType) else x
                )
            thread.run(mlir.operations(block)[:-1])
        unit.ret(Reg.of(0, I32))
    threads = math.prod(layout.size)
    limit = ["amdgpu-flat-work-group-size", f"{threads},{threads}"]
    if chip.maker is not AMD:
        limit = ["nvvm.reqntid", ",".join(map(str, layout.size))]
    with unit.function(
        ENTRY, None, [_pointer_type(_GLOBAL)] * count, attributes=["convergent", limit]
    ) as addresses:
        function = unit.frame().op
        function.attributes["CConv"] = ir.Attribute.parse(f"#llvm.cconv<{chip.maker.convention}>")
        # LLVM would move accesses to a `noalias` array past a barrier, which others may write.
        is_alone, distinct = not gpu.has_barrier(layout.kernel), {"llvm.noalias": ir.UnitAttr.get()}
        facts = [distinct if is_alone or not is_written else {} for is_written in layout.written]
        unit.set_attribute(function, "arg_attrs", [*facts, {}, distinct])
        call("body", list(map(_generic, addresses)), I32)
        unit.ret()


def to_llvm(layout: Layout, chip: Chip) -> Any:
    layout.require_fits(chip.maker)
    with (
        trace.activated(None),
        layout.kernel.context,
        ir.Location.unknown(),
        unit.building(unit.Unit(chip.target, has_scalar_loops=True)) as state,
    ):
        _emit(layout, chip)
        return codegen.to_llvm(state)


def assembly(layout: Layout, chip: Chip) -> str:
    module = to_llvm(layout, chip)
    return str(codegen.machine(chip.target, 3).emit_assembly(module))


def binary(layout: Layout, chip: Chip) -> bytes:
    """What the driver loads: a linked code object, or PTX with a zero at its end."""

    def build() -> cache.Entry:
        if chip.maker is not AMD:
            return {}, assembly(layout, chip).encode() + b"\0"
        module = to_llvm(layout, chip)
        with tempfile.TemporaryDirectory() as folder:
            unlinked, linked = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
            unlinked.write_bytes(codegen.machine(chip.target, 3).emit_object(module))
            command = [mlir.LINKER, "-flavor", "gnu", "-shared", "--no-undefined"]
            subprocess.run([*command, unlinked, "-o", linked], check=True)
            return {}, linked.read_bytes()

    return cache.fetch(cache.key_of(str(layout.kernel), chip), build)[1]
