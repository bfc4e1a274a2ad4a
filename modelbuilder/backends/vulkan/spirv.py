"""From a flat kernel to a SPIR-V binary, and the interface between that binary and its launcher.

In descriptor set 0, the `i`-th memref is binding `i`. Three arrays of i32 follow those:

    settings   the number 2, the room for each temporary of dynamic size, then the scalars
    scratch    the threads' larger arrays
    report     the checks that failed
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...errors import BackendError, Where
from ...ir import dtypes, gpu, mlir, scf, symbolic
from ...ir.dtypes import I32, DType
from ...ir.gpu import Triple
from ...ir.mlir import DYNAMIC, ir
from ...ir.registers import Reg
from ...ir.trace import create, emit, new_block
from ..gpu.launches import ANY_GRID, is_written
from . import formats, repairs
from .failures import Check
from .memory import Memory
from .thread import Thread, storage_type

CANARY_ROUNDS = 2
EXTRA_BINDINGS = 3
_TO_SPIRV = "cse,canonicalize,iree-convert-to-spirv,spirv.module(spirv-lower-abi-attrs,cse)"


@dataclass(frozen=True)
class Shader:
    """A compiled kernel. It holds nothing of MLIR's."""

    binary: bytes
    entry_point: str
    written: list[bool]  # for each memref
    takes_any_grid: bool
    workgroup_size: Triple
    workgroup_bytes: int
    scratch_words: int  # each thread takes these, and the room times scratch_rooms
    scratch_rooms: int
    uses_f64: bool
    checks: list[Check]
    where: Where | None


def text(kernel: mlir.Operation, stage: str) -> str:
    module, _ = _flatten(kernel)
    if stage == "spirv":
        _convert(module)
    return str(module)


def compile(kernels: Sequence[mlir.Operation]) -> list[Shader]:
    """All at once, since the serializer is a process that takes a while to start."""
    flattened = list(map(_flatten, kernels))
    uses_f64 = [_convert(module) for module, _ in flattened]
    pairs = zip(flattened, kernels, strict=True)
    texts = [_as_executable(i, module, kernel) for i, ((module, _), kernel) in enumerate(pairs)]
    return [
        Shader(
            binary,
            _entry_point(kernel),
            _written(kernel),
            ANY_GRID in kernel.attributes,
            thread.size,
            thread.workgroup_bytes,
            thread.scratch_words,
            thread.scratch_rooms,
            is_wide,
            thread.failures.checks,
            mlir.where(kernel),
        )
        for kernel, (_, thread), is_wide, binary in zip(
            kernels, flattened, uses_f64, mlir.serialize_spirv(texts), strict=True
        )
    ]


def _written(kernel: mlir.Operation) -> list[bool]:
    return [is_written(x) for x in mlir.body(kernel).arguments if isinstance(x.type, ir.MemRefType)]


def _entry_point(kernel: mlir.Operation) -> str:
    name: str = mlir.attribute(kernel, "sym_name")
    return name if re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII) else "main"


def _layout(kernel: mlir.Operation) -> str:
    count = len(_written(kernel)) + EXTRA_BINDINGS
    bindings = ["#hal.pipeline.binding<storage_buffer>"] * count
    return f"#hal.pipeline.layout<bindings = [{', '.join(bindings)}]>"


def _requirements(uses_f64: bool) -> str:
    capabilities = "Shader, Int64" + ", Float64" * uses_f64
    return f"#spirv.vce<v1.3, [{capabilities}], [SPV_KHR_storage_buffer_storage_class]>"


def _flatten(kernel: mlir.Operation) -> tuple[mlir.Module, Thread]:
    """A module whose one function is the kernel, in the types that the device has."""
    mlir.load_dialects(kernel.context, "hal", "spirv")
    module = ir.Module.create()
    target = f"#spirv.target_env<{_requirements(True)}, #spirv.resource_limits<>>"
    module.operation.attributes["spirv.target_env"] = ir.Attribute.parse(target)
    attributes = {"sym_name": _entry_point(kernel), "function_type": ir.FunctionType.get([], [])}
    with kernel.location, ir.InsertionPoint(module.body):
        abi = gpu.entry_point_abi(gpu.workgroup_size(kernel))
        with new_block(function := create("func.func", [], [], 1, **attributes, **abi)):
            thread = _emit_body(kernel, mlir.body(function))
            create("func.return")
    return module, thread


def _emit_body(kernel: mlir.Operation, entry: mlir.Block) -> Thread:
    layout = ir.Attribute.parse(_layout(kernel))

    def binding(number: int, dtype: DType) -> Memory:
        return Memory(
            emit(
                "hal.interface.binding.subspan",
                [[], [symbolic.to_value(1)]],  # a size that nothing reads
                storage_type(DYNAMIC, dtype, "StorageBuffer"),
                layout=layout,
                binding=ir.IntegerAttr.get(ir.IndexType.get(), number),
            ),
            dtype,
        )

    first = len(_written(kernel))
    settings, scratch, report = (binding(first + i, I32) for i in range(EXTRA_BINDINGS))
    thread = Thread(kernel, entry, report, scratch, settings.load(1))
    numbers, words = itertools.count(), map(settings.load, itertools.count(2))
    arguments = [
        binding(next(numbers), dtype) if isinstance(type_, ir.MemRefType) else _scalar(words, dtype)
        for type_ in (argument.type for argument in mlir.body(kernel).arguments)
        for dtype in [dtypes.dtype_of(type_)]
    ]
    _retire_idle_threads(thread, settings)
    thread.run(mlir.body(kernel), arguments)
    _require_loops_ran(thread, kernel, settings.load(0))
    thread.failures.flush()
    return thread


def _scalar(words: Iterator[Reg], dtype: DType) -> Reg:
    value = formats.from_words(words, formats.in_memory(dtype))
    return value.ne(0) if dtype == dtypes.BOOL else value


def _retire_idle_threads(thread: Thread, settings: Memory) -> None:
    """Mesa's software driver pads a workgroup to whole vectors. Inside a branch or a loop, the idle
    threads read 0 from all memory, so they could keep a `while` loop going for ever."""
    with scf.when(settings.load(1) > 0), scf.when(settings.load(0).eq(0)):
        thread.failures.give_up()


def _require_loops_ran(thread: Thread, kernel: mlir.Operation, rounds: Reg) -> None:
    """Mesa's software driver silently cuts every loop short once a thread has done 65,535
    iterations in all. One last loop, whose length the compiler cannot see, finds that out."""
    (done,) = scf.fold(0, symbolic.from_reg(rounds), 1, [rounds.like(0)], lambda _, n: [n[0] + 1])
    message = "the driver cut long loops short; spread the work over more threads or launches"
    thread.failures.check(done.eq(CANARY_ROUNDS), [], BackendError, message, kernel)


def _convert(module: mlir.Module) -> bool:
    """Converts the module to the spirv dialect, and says whether it needs f64."""
    mlir.run_passes(module, _TO_SPIRV)
    ops = list(mlir.walk(module.operation))
    uses_f64 = any("f64" in str(x.type) for op in ops for x in op.results)
    ops[0].attributes["vce_triple"] = ir.Attribute.parse(_requirements(uses_f64))
    repairs.repair(module)
    return uses_f64


def _as_executable(number: int, module: mlir.Module, kernel: mlir.Operation) -> str:
    """The module in the wrapping that IREE's serializer expects."""
    return f"""
    hal.executable @kernel{number:05} {{
      hal.executable.variant @vulkan target(<"vulkan-spirv", "vulkan-spirv-fb">) {{
        hal.executable.export @{_entry_point(kernel)} ordinal(0) layout({_layout(kernel)})
        builtin.{module}
      }}
    }}"""
