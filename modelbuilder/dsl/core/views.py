"""Views: every chain of slices, transposes, flips and reshapes, in one normal form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...ir import symbolic
from ...ir.structured import Box, Dims
from ...ir.symbolic import Index, Shape
from .layouts import Alias


class Axis(NamedTuple):
    """One axis of a view."""

    size: Index
    along: int | None = None  # the axis of the frame that it walks; None if new or broadcast
    step: int = 1


@dataclass(frozen=True)
class View:
    """Part of a row-major cell.

    The cell's elements from flat position `start` on are read as an array of shape `frame`. The
    view begins at `offsets` in that frame, and each of its axes walks one axis of the frame.
    """

    start: Index
    frame: Shape
    offsets: Shape
    axes: tuple[Axis, ...]
    alias: Alias | None = field(default=None, compare=False)  # if not the cell's own

    @staticmethod
    def whole(shape: Shape, start: Index = 0, alias: Alias | None = None) -> "View":
        axes = tuple(Axis(size, along) for along, size in enumerate(shape))
        return View(start, shape, (0,) * len(shape), axes, alias)

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def strides(self) -> Shape:
        """Distances in the cell, in elements."""
        strides = symbolic.row_major_strides(self.frame)
        return tuple(0 if a.along is None else a.step * strides[a.along] for a in self.axes)

    @property
    def origin(self) -> Index:
        """The flat position in the cell of the first element."""
        return self.start + symbolic.dot(self.offsets, symbolic.row_major_strides(self.frame))

    @property
    def is_contiguous(self) -> bool:
        expected = symbolic.row_major_strides(self.shape)
        axes = zip(self.shape, self.strides, expected, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)

    @property
    def is_transposed(self) -> bool:
        order = [a.along for a in self.axes if a.along is not None and a.size != 1]
        return order != sorted(order)

    @property
    def dims(self) -> Dims:
        """For each axis of the frame, the view's axis that walks it."""
        walker = {a.along: i for i, a in enumerate(self.axes) if a.size != 1}
        return tuple(walker.get(along) for along in range(len(self.frame)))

    @property
    def flipped(self) -> list[int]:
        """The axes of the frame that are walked backwards."""
        return [a.along for a in self.axes if a.along is not None and a.step < 0 and a.size != 1]

    @property
    def box(self) -> Box:
        """The part of the frame that the view covers, walked forwards."""
        axes = [Axis(1) if dim is None else self.axes[dim] for dim in self.dims]
        offsets = (
            offset + (axis.size - 1) * axis.step if axis.step < 0 else offset
            for offset, axis in zip(self.offsets, axes, strict=True)
        )
        return Box(tuple(offsets), tuple(a.size for a in axes), tuple(abs(a.step) for a in axes))

    def with_axes(self, axes: Sequence[Axis]) -> "View":
        return replace(self, axes=tuple(axes))

    def sliced(self, axis: int, first: Index, size: Index, step: int = 1) -> "View":
        old, offsets, axes = self.axes[axis], list(self.offsets), list(self.axes)
        if old.along is not None:
            offsets[old.along] = symbolic.pinned(offsets[old.along] + first * old.step)
        axes[axis] = Axis(symbolic.pinned(size), old.along, old.step * step)
        return replace(self, offsets=tuple(offsets), axes=tuple(axes))

    def indexed(self, axis: int, position: Index) -> "View":
        """Drops `axis`, fixing it at `position`."""
        view = self.sliced(axis, position, 1)
        return view.with_axes(view.axes[:axis] + view.axes[axis + 1 :])

    def expanded(self, axis: int) -> "View":
        return self.with_axes([*self.axes[:axis], Axis(1), *self.axes[axis:]])

    def with_unit_axes(self, shape: Shape) -> "View | None":
        """The view reshaped, if that only adds and removes axes of size 1."""
        kept = [axis for axis in self.axes if axis.size != 1]
        if [axis.size for axis in kept] != [size for size in shape if size != 1]:
            return None
        return self.with_axes([Axis(1) if size == 1 else kept.pop(0) for size in shape])
