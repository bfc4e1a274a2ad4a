"""Cells: the mutable storage behind traced arrays.

A cell normally holds a pure tensor, and a write replaces it. Inside a loop or a condition that
began after the cell was made, the cell is reached through a buffer instead, until that region ends.
"""

from collections.abc import Callable

from ...errors import TraceError, UnsupportedError
from ...ir import mlir, routines, structured, symbolic, trace
from ...ir.dtypes import DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.structured import Box, Operand
from ...ir.symbolic import Index, Shape
from ...ir.trace import create, emit
from . import races
from .layouts import Alias, Layout
from .views import View


class Cell:
    """The current contents of one array and of all its views."""

    def __init__(
        self, value: mlir.Value, shape: Shape, dtype: DType, argument: int | None = None
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.value = value
        self.home = trace.current().region
        self.writes = 0
        self.read_only = ""  # why writes are refused, if they are
        self.alias = Alias(argument)
        self.layout = Layout(assumes=frozenset(() if argument is None else [argument]))
        self.loaded: dict[View, Index] = {}  # a name for each element read since the last write
        self.mirror: Callable[[], Cell | None] | None = None  # gives a cell that shares writes
        self.on_access: Callable[[bool], None] | None = None  # called with True for a write
        self._lent: tuple[mlir.Value, trace.Region] | None = None

    @property
    def in_buffer(self) -> bool:
        return isinstance(self.value.type, ir.MemRefType)

    def reach(self, write: bool = False) -> mlir.Value:
        """The tensor or buffer to use at the insertion point."""
        trace.require_visible(self.home)
        region = trace.current().region
        if region is not self.home and not self.in_buffer:
            self._lend_to(region.inside(self.home)[0])
        if self.on_access:
            self.on_access(write)
        if write:
            self._note_write()
        return self.value

    def _lend_to(self, region: trace.Region) -> None:
        tensor, writes = self.value, self.writes
        with ir.InsertionPoint(region.op):
            self.value = routines.to_buffer(tensor)
        self._lent = (self.value, region)

        def take_back() -> None:
            self._lent = None
            self.value = structured.snapshot(self.value) if self.writes > writes else tensor

        region.on_close.append(take_back)
        trace.on_discard(lambda: vars(self).update(value=tensor, writes=writes, _lent=None), region)

    def _note_write(self) -> None:
        if self.read_only:
            raise TraceError(f"cannot write to {self.read_only}", fix="Call .copy() on it first.")
        self.loaded.clear()
        self.writes += 1
        if self._lent and "read_only" in (attributes := self._lent[0].owner.attributes):
            del attributes["read_only"]

    def alias_of(self, view: View) -> Alias:
        return view.alias or self.alias

    def _framed(self, view: View, write: bool = False) -> mlir.Value:
        """The tensor or buffer whose shape is the view's frame."""
        base, count = self.reach(write), symbolic.product(view.frame)
        self.alias_of(view).use(write)
        if view.frame == self.shape:
            return base
        if self.in_buffer:
            box = Box((view.start,), view.frame, symbolic.row_major_strides(view.frame))
            strides, (offset,) = map(structured.static_sizes, (box.strides, box.offsets))
            type_ = structured.strided_memref_type(base.type, view.frame, strides, offset)
            return box.emit("memref.reinterpret_cast", [base], type_)
        if count != symbolic.product(self.shape):
            type_ = structured.tensor_type((count,), self.dtype)
            run = Box((view.start,), (count,), (1,))
            base = run.emit("tensor.extract_slice", [self._flat(base)], type_)
        return structured.reshape(base, view.frame, self.dtype)

    def _flat(self, tensor: mlir.Value) -> mlir.Value:
        return structured.reshape(tensor, (symbolic.product(self.shape),), self.dtype)

    def _replace_frame(self, view: View, tensor: mlir.Value) -> None:
        count = symbolic.product(view.frame)
        if view.frame != self.shape:
            if count != symbolic.product(self.shape):
                flat = self._flat(self.value)
                part = structured.reshape(tensor, (count,), self.dtype)
                run = Box((view.start,), (count,), (1,))
                tensor = run.emit("tensor.insert_slice", [part, flat], flat.type)
            tensor = structured.reshape(tensor, self.shape, self.dtype)
        self.value = tensor

    def _flip(self, tensor: mlir.Value, view: View) -> mlir.Value:
        sizes, flipped = view.box.sizes, view.flipped

        def element() -> Reg:
            at = [structured.loop_index(axis) for axis in range(len(sizes))]
            for axis in flipped:
                at[axis] = sizes[axis] - 1 - at[axis]
            return structured.extract(tensor, at, self.dtype)

        return structured.tabulate(sizes, self.dtype, [], element) if flipped else tensor

    def part(self, view: View, write: bool = False) -> mlir.Value:
        """The tensor or buffer that holds just the view's box."""
        framed, box = self._framed(view, write), view.box
        if box == View.whole(view.frame).box:
            return framed
        if self.in_buffer:
            return structured.subview(framed, box)
        type_ = structured.tensor_type(box.sizes, self.dtype)
        return box.emit("tensor.extract_slice", [framed], type_)

    def _require_scalar_elements(self) -> None:
        if isinstance(self.value.type.element_type, ir.VectorType):
            raise UnsupportedError("a memref of vectors is read and written one element at a time")

    def read(self, view: View) -> Operand:
        """The view's elements, as an operand whose loops are the view's axes."""
        self._require_scalar_elements()
        if 0 in view.shape:
            dims = tuple(None if size == 1 else i for i, size in enumerate(view.shape))
            return Operand(structured.empty(view.shape, self.dtype), dims, self.dtype)
        part = self.part(view)
        tensor = structured.snapshot(part) if self.in_buffer else part
        return Operand(self._flip(tensor, view), view.dims, self.dtype)

    def write(self, view: View, source: Operand) -> None:
        """Overwrites the view with `source`, whose loops are the view's axes."""
        self._require_scalar_elements()
        if 0 in view.shape:
            return
        box = view.box
        loops = [None if axis.size == 1 else axis.along for axis in view.axes]
        tensor = self._flip(structured.arranged(source.through(loops), box.sizes), view)
        if mirror := self._mirror_for(view):
            mirror.write(view, source)
        self.reach(write=True)
        self.alias_of(view).use(write=True)
        if self.in_buffer:
            operands = [tensor, self.part(view, write=True)]
            create("bufferization.materialize_in_destination", operands, writable=ir.UnitAttr.get())
            return
        if box != View.whole(view.frame).box:
            framed = self._framed(view, write=True)
            tensor = box.emit("tensor.insert_slice", [tensor, framed], framed.type)
        self._replace_frame(view, tensor)

    def load(self, view: View) -> Reg:
        """The single element of a view with no axes."""
        framed = self._framed(view)
        name = "memref.load" if self.in_buffer else "tensor.extract"
        operands = [framed, *map(symbolic.to_value, view.offsets)]
        return Reg(emit(name, operands, framed.type.element_type), self.dtype)

    def store(self, view: View, element: Reg) -> None:
        if mirror := self._mirror_for(view):
            mirror.store(view, element)
        framed = self._framed(view, write=True)
        operands = [element.value, framed, *map(symbolic.to_value, view.offsets)]
        if self.in_buffer:
            create("memref.store", operands)
        else:
            self._replace_frame(view, emit("tensor.insert", operands, framed.type))

    def scatter(self, view: View, positions: mlir.Value, updates: mlir.Value, combine: str) -> None:
        """Combines `updates` into the flat `positions`, in order, skipping any out of range."""
        races.refuse_race(self.home, positions)
        if self.mirror and (mirror := self.mirror()):
            mirror.scatter(view, positions, updates, combine)
        target = self.reach(write=True)
        self.alias_of(view).use(write=True)
        results = [] if self.in_buffer else [target.type]
        options = {"combine": combine, "dtype": self.dtype.name}
        inputs = [target, positions, updates]
        for result in routines.call_routine("scatter", inputs, results, **options):
            self.value = result

    def _mirror_for(self, view: View) -> "Cell | None":
        races.refuse_race(self.home, view.origin)
        return self.mirror() if self.mirror else None
