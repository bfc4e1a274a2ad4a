"""GPU kernels: `gpu.func` ops whose bodies say what one thread does."""

import operator
from collections.abc import Sequence
from typing import Any

from . import creation, dtypes, functions, mlir, trace
from .cells import Cell
from .errors import DomainError, ModelBuilderError, ShapeError, TraceError, UnsupportedError
from .mlir import ir
from .symbolic import Symbol
from .values import MemRef, Scalar, as_size

Triple = tuple[int, ...]

AXES = ("x", "y", "z")
_WORKGROUP_SPACE = 3
_LARGEST_COUNT = 2**31 - 1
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
    if not 1 <= len(found) <= 3 or not all(least <= n <= _LARGEST_COUNT for n in found):
        limits = f"from {least} to {_LARGEST_COUNT}"
        raise ShapeError(f"{what} must be one to three numbers {limits}, not {found}")
    return found + (1,) * (3 - len(found))


def container_attributes() -> dict[str, Any]:
    """What a module that holds GPU modules says about itself."""
    target = ir.Attribute.parse(_TARGET)
    return {"gpu.container_module": ir.UnitAttr.get(), "spirv.target_env": target}


def entry_point_abi(size: Triple) -> dict[str, Any]:
    abi = ir.Attribute.parse(f"#spirv.entry_point_abi<workgroup_size = {list(size)}>")
    return {"spirv.entry_point_abi": abi}


def declare(like: Any) -> tuple[mlir.Type, dict[str, Any]]:
    """`functions.declare` for a kernel's argument. A spec stands for a memref."""
    type_, facts = functions.declare(like)
    if isinstance(like, functions.Spec):
        return ir.MemRefType.get(type_.shape, type_.element_type), facts
    if isinstance(type_, ir.RankedTensorType):
        raise TraceError(f"a GPU kernel cannot take a {type_}", fix="Use get_memref_type.")
    if is_workgroup_memory(type_):
        fix = "Make it inside the kernel, with mb.gpu.workgroup_memory."
        raise TraceError("workgroup memory cannot be an argument", fix=fix)
    return type_, facts


def is_workgroup_memory(type_: mlir.Type) -> bool:
    space = type_.memory_space if isinstance(type_, ir.MemRefType) else None
    return getattr(space, "value", None) == _WORKGROUP_SPACE or "<workgroup>" in str(space)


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


def _kernel(what: str) -> mlir.Operation:
    if not trace.is_tracing() or mlir.name_of(trace.current().function) != "gpu.func":
        fix = "Use it in `with b.scope(kernel)`, with a kernel from b.make_gpu_kernel."
        raise TraceError(f"mb.gpu.{what} only works inside a GPU kernel", fix=fix)
    return trace.current().function


def _size_along(what: str, axis: str) -> int:
    kernel = _kernel(what)
    if not isinstance(axis, str) or axis not in AXES:
        raise DomainError(f'mb.gpu.{what} takes "x", "y" or "z", not {axis!r}')
    return workgroup_size(kernel)[AXES.index(axis)]


def read(name: str, axis: str) -> mlir.Value:
    """Emits `gpu.thread_id`, or another op of its family."""
    dimension = ir.Attribute.parse(f"#gpu.dim<{axis}>")
    return trace.emit(f"gpu.{name}", [], ir.IndexType.get(), dimension=dimension)


def _bounded(name: str, axis: str, low: int, high: int) -> Scalar:
    return Scalar(Symbol(read(name, axis), low, high, f"{name}.{axis}", "counter").poly)


def thread_id(axis: str = "x") -> Scalar:
    """This thread's position in its workgroup, along "x", "y" or "z".

    >>> b = mb.ModelBuilder()
    >>> row = b.get_memref_type([-1], b.i32)
    >>> kernel = b.make_gpu_kernel("number", b.make_gpu_module("kernels"), [2], [row])
    >>> with b.scope(kernel) as (out,):
    ...     i = mb.gpu.block_id("x") * mb.gpu.block_dim("x") + mb.gpu.thread_id("x")
    ...     out[i] = 10 * mb.gpu.block_id("x") + mb.gpu.thread_id("x")
    >>> out = np.zeros(4, np.int32)
    >>> mb.ModelRunner(b, "interpreter").invoke("number", out, workgroups=(2, 1, 1))
    >>> out.tolist()
    [0, 1, 10, 11]
    """
    return _bounded("thread_id", axis, 0, _size_along("thread_id", axis) - 1)


def block_id(axis: str = "x") -> Scalar:
    """The position of this thread's workgroup in the launch. See `thread_id` for an example."""
    _size_along("block_id", axis)
    return _bounded("block_id", axis, 0, _LARGEST_COUNT - 1)


def block_dim(axis: str = "x") -> int:
    """The workgroup's size. It is fixed with the kernel, so this is a Python int."""
    return _size_along("block_dim", axis)


def grid_dim(axis: str = "x") -> Scalar:
    """The number of workgroups in the launch."""
    _size_along("grid_dim", axis)
    return _bounded("grid_dim", axis, 1, _LARGEST_COUNT)


def barrier() -> None:
    """Waits for all the workgroup's threads, and makes their writes visible to each other.

    Every thread of the workgroup must reach the same barrier. See `workgroup_memory`.
    """
    _kernel("barrier")
    trace.create("gpu.barrier")


def workgroup_memory(shape: Any, dtype: Any) -> MemRef:
    """An uninitialised array of static shape, which the threads of one workgroup share.

    >>> b = mb.ModelBuilder()
    >>> row = b.get_memref_type([4], b.f32)
    >>> kernel = b.make_gpu_kernel("reverse", b.make_gpu_module("kernels"), [4], [row])
    >>> with b.scope(kernel) as (x,):
    ...     shared, t = mb.gpu.workgroup_memory(4, np.float32), mb.gpu.thread_id("x")
    ...     shared[t] = x[t]
    ...     mb.gpu.barrier()
    ...     x[t] = shared[3 - t]
    >>> x = np.arange(4, dtype=np.float32)
    >>> mb.ModelRunner(b, "interpreter").invoke("reverse", x, workgroups=1)
    >>> x.tolist()
    [3.0, 2.0, 1.0, 0.0]
    """
    _kernel("workgroup_memory")
    dtype = dtypes.canonical(dtype)
    given: Sequence[Any] = shape if isinstance(shape, tuple | list) else [shape]
    if not all(isinstance(as_size(size), int) for size in given):
        raise ShapeError("workgroup memory needs a static shape", fix="Use Python ints.")
    sizes = creation.new_shape(given, dtype)
    space = trace.to_attribute(_WORKGROUP_SPACE)
    type_ = ir.MemRefType.get(list(sizes), dtypes.element_type(dtype), None, space)
    return MemRef(Cell(trace.emit("memref.alloc", [[], []], type_), sizes, dtype))
