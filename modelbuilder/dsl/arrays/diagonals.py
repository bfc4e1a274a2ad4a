"""Diagonals and sliding windows: copies that imitate the read-only views that NumPy gives."""

from typing import Any

import numpy as np

from ...errors import ShapeError, UnsupportedError
from ...ir import routines, structured
from ...ir.registers import Reg
from ...ir.symbolic import Index, minimum
from ..core import operands
from ..core.dispatch import implements
from ..core.values import Array, describe, from_index
from . import creation, shapes


@implements(np.diagonal)
def _diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    matrices = shapes.moveaxis(a, (axis1, axis2), (-2, -1))
    corner: Any = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    shape, source = (*corner._shape[:-2], minimum(*corner._shape[-2:])), corner._tensor()
    result = creation.from_function(
        shape, a.dtype, lambda *at: structured.extract(source, [*at, at[-1]], a.dtype)
    )
    return result._imitating(a, "a diagonal")


@implements(np.diag)
def _diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(f"np.diag needs one or two axes, not {describe(v)}")
    result = creation.zeros([from_index(v._shape[0] + abs(k))] * 2, v.dtype)
    at = creation.arange(v.shape[0])
    result[at + max(-k, 0), at + max(k, 0)] = v
    return result


@implements(np.fill_diagonal)
def _fill_diagonal(a: Array, val: Any) -> None:
    if a.ndim != 2:
        raise UnsupportedError("np.fill_diagonal is supported on matrices only")
    at = creation.arange(from_index(minimum(a._shape[0], a._shape[1])))
    values = operands.as_operand(val)
    a[at, at] = values.ravel()[at % values.size] if isinstance(values, Array) else values


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(x: Array, window_shape: Any, axis: Any = None) -> Any:
    widths = operands.as_shape(window_shape)
    given = range(x.ndim) if axis is None else axis if np.iterable(axis) else [axis]
    axes, sizes = [operands.as_axis(one, x.ndim) for one in given], list(x._shape)
    if len(axes) != len(widths):
        raise ShapeError(f"a window of shape {list(widths)} cannot slide along {len(axes)} axes")
    for one, width in zip(axes, widths, strict=True):
        message = "a window of {} does not fit in a size of {}"
        routines.require([width, sizes[one] - width], ShapeError, message, width, sizes[one])
        sizes[one] -= width - 1
    source = x._tensor()

    def element(*at: Index) -> Reg:
        position = list(at[: x.ndim])
        for one, shift in zip(axes, at[x.ndim :], strict=True):
            position[one] += shift
        return structured.extract(source, position, x.dtype)

    return creation.from_function((*sizes, *widths), x.dtype, element)._imitating(x, "a window")
