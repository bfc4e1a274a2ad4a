"""Storage whose shape changes while the program runs, also inside loops and conditions."""

from collections.abc import Mapping
from typing import Any

from ...errors import ShapeError, TraceError
from ...ir import dtypes, mlir, routines, structured, symbolic, trace
from ...ir.dtypes import I64
from ...ir.mlir import DYNAMIC, ir
from ...ir.structured import Box
from ...ir.symbolic import Index, Shape
from . import operands
from .cells import Cell
from .values import Array, Tensor, as_index, describe
from .views import View


class Growable:
    """An array of one dtype and rank. It starts empty, and is freed after its last use.

    `fixed` gives the sizes of any axes that never change, which then stay known while tracing.
    """

    def __init__(self, dtype: Any, ndim: int, fixed: Mapping[int, Index] | None = None) -> None:
        self.dtype, self.ndim, self._fixed = dtypes.canonical(dtype), ndim, dict(fixed or {})
        self._home = trace.current().region
        type_ = ir.MemRefType.get([DYNAMIC], dtypes.element_type(self.dtype))
        (self._memory,) = routines.call_routine("growable", [], [type_])
        self._sizes = {axis: _size_slot() for axis in range(ndim) if axis not in self._fixed}
        self._take((0,) * ndim if self._sizes else self._shape(), keep=False)

    def array(self) -> Array:
        """The contents, with no copy. It is valid until the next change of shape."""
        return self._over(self._shape())

    def assign(self, array: Any) -> None:
        """Replaces the contents."""
        source = operands.as_array(array).astype(self.dtype)
        shape = self._fitted(source._shape, array)
        self._take(shape, keep=False)
        self._over(shape)[...] = source

    def append(self, item: Any) -> None:
        """Adds a number, or a row. The first row may have any shape."""
        item = operands.scalar_if_no_axes(operands.as_operand(item))
        item = item.astype(self.dtype) if isinstance(item, Array) else item
        length, *row = self._shape()
        shape = self._fitted((length + 1, *getattr(item, "_shape", ())), item)
        for axis, (old, new) in enumerate(zip(row, shape[1:], strict=True), 1):
            if axis not in self._fixed:
                fits = symbolic.to_reg(length).eq(0) | symbolic.to_reg(old - new).eq(0)
                message = "cannot append a row of size {} to rows of size {}"
                routines.check(fits, ShapeError, message, new, old)
        self._take(shape, keep=True)
        whole = self._over(shape)
        whole._viewed(whole._view.indexed(0, length))[...] = item

    def resize(self, length: Any) -> None:
        """Changes the size of the first axis. New elements are undefined."""
        size = as_index(length, "a size")
        routines.require([size], ShapeError, "an array cannot have the negative size {}", size)
        shape = self._fitted((size, *self._shape()[1:]), length)
        operands.require_addressable(shape)
        self._take(shape, keep=True)

    def _shape(self) -> Shape:
        trace.require_visible(self._home)
        return tuple(
            self._fixed[axis]
            if axis in self._fixed
            else symbolic.from_reg(self._sizes[axis].load(View.whole(())), low=0)
            for axis in range(self.ndim)
        )

    def _fitted(self, shape: Shape, given: Any) -> Shape:
        if len(shape) != self.ndim:
            raise ShapeError(f"an array with {self.ndim} axes cannot take {describe(given)}")
        message = "an axis of size {} cannot change to {}"
        for axis, size in self._fixed.items():
            routines.require_equal(size, shape[axis], ShapeError, message)
        return tuple(self._fixed.get(axis, size) for axis, size in enumerate(shape))

    def _take(self, shape: Shape, keep: bool) -> None:
        """Makes room for `shape`, and records it."""
        trace.require_visible(self._home)
        if trace.current().region.is_parallel_to(self._home):
            raise TraceError(
                "an array or list from outside mb.prange changes size in it, so iterations race",
                fix="Give each iteration its own element of an array, or use a serial loop.",
            )
        count = symbolic.to_value(symbolic.product(shape))
        routines.call_routine("reserve", [self._memory, count], [], keep=keep)
        for axis, slot in self._sizes.items():
            slot.store(View.whole(()), symbolic.to_reg(shape[axis]).cast(I64))

    def _over(self, shape: Shape) -> Array:
        box = Box((0,), shape, symbolic.row_major_strides(shape))
        strides = structured.static_sizes(box.strides)
        type_ = structured.strided_memref_type(self._memory.type, shape, strides, 0)
        buffer: mlir.Value = box.emit("memref.reinterpret_cast", [self._memory], type_)
        cell = Cell(buffer, shape, self.dtype)
        cell.home = self._home
        return Tensor(cell)


def _size_slot() -> Cell:
    type_ = ir.MemRefType.get([], dtypes.element_type(I64))
    return Cell(trace.emit("memref.alloca", [[], []], type_), (), I64)
