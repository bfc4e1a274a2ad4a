"""Functions that join, split, pad or repeat arrays, written with slices."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import DomainError, ShapeError, UnsupportedError
from ...ir import routines, symbolic
from ..core import operands
from ..core.dispatch import implements
from ..core.operands import as_array, as_axis
from ..core.values import Array, as_size, describe, from_index
from . import creation, masks, shapes
from .fallback import are_known


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


@implements(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: Any = 0, *, dtype: Any = None) -> Array:
    given = list(map(operands.as_operand, arrays))
    parts = [as_array(a) if axis is not None else as_array(a).ravel() for a in given]
    if not parts:
        raise ShapeError("np.concatenate needs at least one array")
    first = parts[0]
    axis = as_axis(axis or 0, first.ndim)
    sizes = list(first._shape)
    for part in parts[1:]:
        problem = f"cannot join {describe(first)} and {describe(part)} along axis {axis}"
        if part.ndim != first.ndim:
            raise ShapeError(problem)
        message = routines.literal(problem) + ": the sizes {} and {} differ"
        sizes = [
            a + b if i == axis else routines.require_equal(a, b, ShapeError, message)
            for i, (a, b) in enumerate(zip(sizes, part._shape, strict=True))
        ]
    dtype = operands.result_type(*given) if dtype is None else dtype
    result = creation.empty([from_index(size) for size in sizes], dtype)
    start: symbolic.Index = 0
    for part in parts:
        result._sliced(axis, start, part._shape[axis])[...] = part
        start += part._shape[axis]
    return result._laid_out_like(*parts)


@implements(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Array:
    return _concatenate([shapes.expand_dims(as_array(a), axis) for a in arrays], axis, dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Sequence[Any]) -> Array:
    return _concatenate([np.atleast_2d(as_array(a)) for a in tup])


@implements(np.hstack)
def _hstack(tup: Sequence[Any]) -> Array:
    parts = [np.atleast_1d(as_array(a)) for a in tup]
    return _concatenate(parts, min(parts[0].ndim - 1, 1))


@implements(np.dstack)
def _dstack(tup: Sequence[Any]) -> Array:
    return _concatenate([np.atleast_3d(as_array(a)) for a in tup], 2)


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Array:
    return _concatenate([as_array(arr), as_array(values)], axis)


@implements(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Array:
    parts = [as_array(a) for a in tup]
    return _concatenate([a if a.ndim > 1 else a.reshape(-1, 1) for a in parts], 1)


@implements(np.split)
def _split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis, cuts = as_axis(axis, ary.ndim), indices_or_sections
    if not np.iterable(cuts):
        count, size = operator.index(cuts), ary._shape[axis]
        message = f"cannot split a size of {{}} into {count} equal parts"
        routines.require([count - 1, -(size % max(count, 1))], ShapeError, message, size)
        each = size // count
        return [ary._sliced(axis, i * each, each) for i in range(count)]
    return [ary[_along(axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None])]


@implements(np.array_split)
def _array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if np.iterable(cuts := indices_or_sections):
        return _split(ary, cuts, axis)
    if (count := operator.index(cuts)) < 1:
        raise ShapeError(f"np.array_split cannot make {count} parts")
    size = ary._shape[as_axis(axis, ary.ndim)]
    ends = [i * (size // count) + symbolic.minimum(i, size % count) for i in range(1, count)]
    return _split(ary, list(map(from_index, ends)), axis)


implements(np.vsplit)(lambda ary, cuts: _split(ary, cuts, 0))
implements(np.hsplit)(lambda ary, cuts: _split(ary, cuts, min(ary.ndim - 1, 1)))
implements(np.unstack)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))


def _for_each_axis(value: Any, rank: int) -> list[Any]:
    """np.pad's spelling of a (before, after) pair for each axis."""
    if isinstance(value, dict):
        given = {as_axis(axis, rank): _for_each_axis(pair, 1)[0] for axis, pair in value.items()}
        return [given.get(axis, (0, 0)) for axis in range(rank)]
    if not np.iterable(value):
        return [(value, value)] * rank
    items = list(value)
    pairs = [tuple(item) for item in items] if np.iterable(items[0]) else [tuple(items)]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ShapeError(f"np.pad cannot use {value} for an array with {rank} axes")
    return [(pair[0], pair[-1]) for pair in pairs] * (rank if len(pairs) == 1 else 1)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError(f"np.pad with mode={mode!r} is not supported")
    array = as_array(array)
    pairs = [(as_size(a), as_size(b)) for a, b in _for_each_axis(pad_width, array.ndim)]
    routines.require([n for pair in pairs for n in pair], ShapeError, "np.pad got a negative width")
    for pair in pairs:
        operands.require_addressable((symbolic.maximum(*pair),))
    widths = [(from_index(before), from_index(after)) for before, after in pairs]
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            array = _pad_from_inside(array, axis, before, after, mode)
        return array
    shape = [size + sum(pair) for size, pair in zip(array.shape, widths, strict=True)]
    result = creation.empty(shape, array.dtype)
    inner = result._view
    for axis, values in enumerate(_for_each_axis(constant_values, array.ndim)):
        (before, after), size = pairs[axis], array._shape[axis]
        inner = inner.sliced(axis, before, size)
        result._sliced(axis, 0, before)[...] = values[0]
        result._sliced(axis, before + size, after)[...] = values[1]
    result._viewed(inner)[...] = array
    return result._laid_out_like(array)


def _pad_from_inside(array: Any, axis: int, before: Any, after: Any, mode: str) -> Any:
    size = array.shape[axis]
    at: Any = creation.arange(-before, size + after)
    if mode == "edge":
        at = np.clip(at, 0, size - 1)
    elif mode == "wrap":
        at = at % size
    else:
        repeats_edge = int(mode == "symmetric")
        period = np.maximum(2 * (size - 1 + repeats_edge), 1)
        at = np.minimum(at % period, period - repeats_edge - at % period)
    return array[_along(axis, at)]


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.reshape(-1), shift, 0).reshape(a.shape)
    axes = list(axis) if np.iterable(axis) else [axis] * np.size(shift)
    for one, by in zip(axes, shift if np.iterable(shift) else [shift] * len(axes), strict=True):
        position = as_axis(one, a.ndim)
        size = a._shape[position]
        moved = as_size(by) % size if size != 0 else 0
        result = creation.empty(a.shape, a.dtype)
        for to, start, count in ((moved, 0, size - moved), (0, size - moved, moved)):
            source = a._sliced(position, start, count)
            result._sliced(position, to, count)[...] = source
        a = result._laid_out_like(a)
    return a


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = operands.with_axis(a, axis)
    if np.ndim(repeats):
        if not are_known(a.shape[axis], repeats):
            counts = shapes.broadcast_to(repeats, a.shape[axis])
            return a[_along(axis, masks.repeated_positions(counts))]
        return a[_along(axis, np.repeat(np.arange(a.shape[axis]), np.asarray(repeats)))]
    times = from_index(as_size(repeats))
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, size, times, *after))
    return spread.copy().reshape((*before, size * times, *after))


@implements(np.tile)
def _tile(a: Any, reps: Any) -> Any:
    counts = [from_index(count) for count in operands.as_shape(reps)]
    rank = max(a.ndim, len(counts))
    pairs = list(
        zip([1] * (rank - len(counts)) + counts, (1,) * (rank - a.ndim) + a.shape, strict=True)
    )
    spaced = a.reshape([n for _, size in pairs for n in (1, size)])
    spread = np.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return spread.copy().reshape([count * size for count, size in pairs])


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ShapeError(f"np.diff cannot have the order {n}")
    axis = as_axis(axis, a.ndim)
    parts = [as_array(x) for x in (prepend, a, append) if x is not None]
    if n and len(parts) > 1:
        edge = [1 if i == axis else size for i, size in enumerate(a.shape)]
        a = _concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], axis)
    for _ in range(n):
        later, earlier = a[_along(axis, slice(1, None))], a[_along(axis, slice(-1))]
        a = later != earlier if a.dtype.kind == "b" else later - earlier
    return a


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise DomainError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    order = list(range(len(xi)))
    if indexing == "xy":
        order[:2] = order[1::-1]
    lines = [
        as_array(x).reshape([-1 if i == at else 1 for i in range(len(xi))])
        for x, at in zip(xi, order, strict=True)
    ]
    return tuple(grid.copy() for grid in (lines if sparse else np.broadcast_arrays(*lines)))
