"""GPU kernels: `gpu.func` ops whose bodies say what one thread does."""

from collections.abc import Sequence
from typing import Any

from ...errors import DomainError, ShapeError, TraceError
from ...ir import dtypes, mlir, trace
from ...ir.gpu import (
    AXES,
    LARGEST_COUNT,
    WORKGROUP_SPACE,
    is_workgroup_memory,
    read,
    workgroup_size,
)
from ...ir.mlir import ir
from ...ir.symbolic import Symbol
from ..arrays import creation
from ..core import functions
from ..core.cells import Cell
from ..core.values import MemRef, Scalar, as_size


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
    return _bounded("block_id", axis, 0, LARGEST_COUNT - 1)


def block_dim(axis: str = "x") -> int:
    """The workgroup's size. It is fixed with the kernel, so this is a Python int."""
    return _size_along("block_dim", axis)


def grid_dim(axis: str = "x") -> Scalar:
    """The number of workgroups in the launch."""
    _size_along("grid_dim", axis)
    return _bounded("grid_dim", axis, 1, LARGEST_COUNT)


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
    space = trace.to_attribute(WORKGROUP_SPACE)
    type_ = ir.MemRefType.get(list(sizes), dtypes.element_type(dtype), None, space)
    return MemRef(Cell(trace.emit("memref.alloc", [[], []], type_), sizes, dtype))
