"""Memrefs that a builder's function allocates and frees for itself."""

from typing import Any

from ...errors import TraceError
from ...ir import dtypes, mlir, structured, trace
from ...ir.mlir import DYNAMIC, ir
from ..arrays import creation
from ..core.cells import Cell
from ..core.values import MemRef


def alloc(type_: mlir.Type, sizes: list[Any]) -> MemRef:
    """A memref of `type_`, with `sizes` in place of its dynamic ones."""
    if not isinstance(type_, ir.MemRefType) or type_.shape.count(DYNAMIC) != len(sizes):
        raise TraceError(f"cannot allocate {type_} with {len(sizes)} dynamic sizes")
    dtype = dtypes.dtype_of(type_)
    shape = creation.new_shape([sizes.pop(0) if n == DYNAMIC else n for n in type_.shape], dtype)
    known = ir.MemRefType.get(
        structured.static_sizes(shape), type_.element_type, None, type_.memory_space
    )
    buffer = trace.emit("memref.alloc", [structured.dynamic_values(shape), []], known)
    return MemRef(Cell(buffer, shape, dtype))


def dealloc(memref: MemRef) -> None:
    op = mlir.producer(memref._cell.reach()) if isinstance(memref, MemRef) else None
    if op is None or op.name != "memref.alloc" or memref._cell.home is not trace.current().region:
        raise TraceError("only a memref from alloc can be freed, in the region that made it")
    trace.create("memref.dealloc", [op.result])
    memref._cell.home = trace.Region(
        "its life, which dealloc ended,", memref._cell.home, open=False
    )
