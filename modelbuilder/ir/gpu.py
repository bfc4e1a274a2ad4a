"""GPU kernels in a module: `gpu.func` ops, their workgroups, and what their threads ask."""

import operator
from typing import Any

from ..errors import ModelBuilderError, ShapeError, TraceError, UnsupportedError
from . import mlir, trace
from .mlir import ir

Triple = tuple[int, ...]
AXES = ("x", "y", "z")
WORKGROUP_SPACE = 3
ATOMIC_ADD, ATOMIC_MAXIMUM = 1, 6  # in MLIR's AtomicRMWKind, for signed integers
LARGEST_COUNT = 2**31 - 1
_TARGET = """#spirv.target_env<
    #spirv.vce<v1.0,
        [Shader, CooperativeMatrixKHR, Int8, Float16, StorageUniform16, StorageBuffer8BitAccess,
         Float16Buffer],
        [SPV_KHR_storage_buffer_storage_class, SPV_KHR_cooperative_matrix, SPV_KHR_8bit_storage,
         SPV_KHR_16bit_storage]>,
    #spirv.resource_limits<>>"""


def triple(sizes: Any, what: str, least: int) -> Triple:
    """One to three integers as (x, y, z), padded with ones."""
    try:
        found = tuple(map(operator.index, sizes if hasattr(sizes, "__len__") else [sizes]))
    except TypeError:
        raise TraceError(f"{what} must be integers, not {sizes!r}") from None
    if not 1 <= len(found) <= 3 or not all(least <= n <= LARGEST_COUNT for n in found):
        limits = f"from {least} to {LARGEST_COUNT}"
        raise ShapeError(f"{what} must be one to three numbers {limits}, not {found}")
    return found + (1,) * (3 - len(found))


def container_attributes() -> dict[str, Any]:
    """What a module that holds GPU modules says about itself."""
    target = ir.Attribute.parse(_TARGET)
    return {"gpu.container_module": ir.UnitAttr.get(), "spirv.target_env": target}


def entry_point_abi(size: Triple) -> dict[str, Any]:
    abi = ir.Attribute.parse(f"#spirv.entry_point_abi<workgroup_size = {list(size)}>")
    return {"spirv.entry_point_abi": abi}


def is_workgroup_memory(type_: mlir.Type) -> bool:
    space = type_.memory_space if isinstance(type_, ir.MemRefType) else None
    return getattr(space, "value", None) == WORKGROUP_SPACE or "<workgroup>" in str(space)


def kernels(module: mlir.Module) -> dict[str, mlir.Operation]:
    """The kernels of all the module's GPU modules, by name."""
    found: dict[str, mlir.Operation] = {}
    holders = (op for op in mlir.operations(module.body) if op.name == "gpu.module")
    for op in (op for holder in holders for op in mlir.operations(mlir.body(holder))):
        if op.name == "gpu.func" and {"kernel", "gpu.kernel"} & set(op.attributes):
            name, where = mlir.attribute(op, "sym_name"), mlir.where(op)
            if name in found:
                raise UnsupportedError(f"two GPU kernels are called '{name}'", where=where)
            if len(mlir.body(op).arguments) != len(mlir.attribute(op, "function_type").inputs):
                fix = "Use memref.alloc in the workgroup address space, or memref.alloca."
                message = f"'{name}' has memory attributions, which are not supported"
                raise UnsupportedError(message, fix=fix, where=where)
            found[name] = op
    return found


def workgroup_size(kernel: mlir.Operation) -> Triple:
    listed = mlir.attribute(kernel, "spirv.entry_point_abi", "").partition("[")[2].partition("]")[0]
    if not listed:
        fix = "Give it the attribute spirv.entry_point_abi."
        raise TraceError("the kernel has no workgroup size", fix=fix, where=mlir.where(kernel))
    return triple([int(n) for n in listed.split(",")], "a workgroup's size", 1)


def axis_of(op: mlir.Operation) -> int:
    """Which of x, y and z an op such as `gpu.thread_id` asks about."""
    return AXES.index(mlir.attribute(op, "dimension").rstrip(">")[-1])


def has_barrier(op: mlir.Operation) -> bool:
    return any(inner.name == "gpu.barrier" for inner in (op, *mlir.walk(op)))


def in_thread(error: ModelBuilderError, thread: Triple, block: Triple) -> ModelBuilderError:
    """`error`, saying which thread met it."""
    error.args = (f"{error.args[0]}, in thread {thread} of workgroup {block}",)
    return error


def read(name: str, axis: str) -> mlir.Value:
    """Emits `gpu.thread_id`, or another op of its family."""
    dimension = ir.Attribute.parse(f"#gpu.dim<{axis}>")
    return trace.emit(f"gpu.{name}", [], ir.IndexType.get(), dimension=dimension)
