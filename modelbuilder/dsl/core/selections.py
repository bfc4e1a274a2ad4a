"""Remembers which arrays are `source[mask]`, so that what uses them can use the source instead.

A pointwise function of such arrays is traced twice: on them, and on their sources. A reduction or a
masked assignment then takes the second form, which has a static shape and needs no temporary.
Whichever form is left unused is erased when the function ends.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...ir import mlir, redundancy, routines, structured, symbolic, trace
from ...ir.symbolic import Index
from .layouts import Layout
from .values import Array, Tensor
from .views import View

_REMEMBERED = 8  # masks that a new one is compared with


@dataclass(eq=False)
class Mask:
    """The contents of a boolean array at one moment."""

    array: Tensor
    value: mlir.Value
    count: Index  # of its True elements


class Origin(NamedTuple):
    """An array is `source[:, ..., :, mask]`, and the selected elements lie along `axis`."""

    source: Array
    mask: Mask
    axis: int

    @property
    def where(self) -> Array:
        """The mask, lined up to broadcast against the source."""
        mask = self.mask.array
        return mask[(..., *[None] * (self.source.ndim - self.axis - mask.ndim))]

    def source_axes(self, axes: Sequence[int]) -> list[int]:
        """The axes of the source that these axes of the selection stand for."""
        owners = list(range(self.source.ndim - self.mask.array.ndim + 1))
        owners[self.axis : self.axis + 1] = [self.axis] * self.mask.array.ndim
        return [axis for axis, owner in enumerate(owners) if owner in axes]


@dataclass
class _Known:
    masks: list[Mask] = field(default_factory=list)
    origins: dict[mlir.Value, Origin] = field(default_factory=dict)


def mask_of(array: Array) -> Mask:
    """Equal masks are one, so that what they select is known to have equal sizes."""
    masks, value = trace.current().note(_Known).masks, array._tensor()
    for mask in reversed(masks[-_REMEMBERED:]):
        if mask.array._region.open and redundancy.are_equal(mask.value, value):
            return mask
    frozen, size = Tensor._of(value, array._shape, array.dtype), symbolic.product(array._shape)
    total: Any = np.sum(frozen) if size != 0 else None
    count = 0 if total is None else symbolic.from_reg(total._reg, low=0, high=size)
    masks.append(Mask(frozen, value, count))
    trace.on_discard(masks.pop)
    return masks[-1]


def select(source: Array, mask: Mask, axis: int = 0) -> Tensor:
    """What `mask` selects from the axes of `source` that begin at `axis`."""
    shape = (*source._shape[:axis], mask.count, *source._shape[axis + mask.array.ndim :])
    tensor, dtype = source._tensor(), source.dtype
    inputs = [tensor, mask.value, symbolic.to_value(mask.count)]
    types = [structured.tensor_type(shape, dtype)]
    (value,) = routines.call_routine("compress", inputs, types, axis=axis)
    result = Tensor._of(value, shape, dtype)
    if len(shape) > 1:
        result._cell.layout = Layout(row_major=False) if axis else source._layout
    origin = Origin(Tensor._of(tensor, source._shape, dtype), mask, axis)
    trace.current().note(_Known).origins[value] = origin
    return result


def origin_of(x: Any) -> Origin | None:
    state = trace.current()
    origins = state.note(_Known).origins
    if not origins or not isinstance(x, Array) or x._cell.home is not state.region:
        return None
    is_whole = x._view == View.whole(x._cell.shape)
    return origins.get(x._cell.value) if is_whole else None


def follow(result: Array, inputs: Sequence[Any], again: Callable[..., Array]) -> None:
    """Notes the origin of a pointwise `result`, if one mask selected all that varies along it.

    `again` traces the same function on a mask and on sources, given which inputs were selected.
    """
    origins = [origin_of(x) for x in inputs]
    found = {(o.mask, x.ndim - o.axis) for x, o in zip(inputs, origins, strict=True) if o}
    if len(found) != 1:
        return
    ((mask, from_end),) = found
    after, sources = [slice(None)] * (from_end - 1), []
    for x, origin in zip(inputs, origins, strict=True):
        if origin is None and isinstance(x, Array) and x.ndim >= from_end:
            if x._shape[-from_end] != 1:
                return
            x = x[(..., *[None] * (mask.array.ndim - 1), *after)]
        sources.append(origin.source if origin else x)
    where = next(filter(None, origins)).where
    whole = again(where, sources, [origin is not None for origin in origins])
    origin = Origin(whole, mask, result.ndim - from_end)
    trace.current().note(_Known).origins[result._cell.value] = origin


def finish(state: trace.Trace) -> None:
    if state.note(_Known).masks:
        redundancy.erase_unused(state.function)
