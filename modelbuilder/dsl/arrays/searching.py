"""Binary search, and the functions that put values into bins."""

from typing import Any

import numpy as np

from ...errors import DomainError, ShapeError, TraceError, UnsupportedError
from ...ir import dtypes, routines, structured, symbolic, trace
from ...ir.dtypes import F64, I32, I64
from ...ir.registers import Reg
from ..core import broadcasting, marks, operands
from ..core.dispatch import implements
from ..core.operands import as_array, require_all
from ..core.values import Array, as_size, describe, from_index
from . import creation, elementwise

_LONGEST_SEARCH = 40  # steps, where the size is dynamic: enough for any array that fits in memory


def _line(x: Any, name: str) -> Array:
    array = as_array(x)
    if array.ndim != 1 or array.dtype.kind == "c":
        raise ShapeError(f"{name} needs real numbers along one axis, not {describe(array)}")
    return array


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise DomainError(f"np.searchsorted has no side {side!r}")
    table, keys = _line(a, "np.searchsorted"), as_array(v)
    dtype, (size,) = dtypes.widened(operands.result_type(table, keys)), table._shape
    if dtype.kind == "c":
        raise UnsupportedError("np.searchsorted is not supported on complex numbers")
    if not isinstance(size, int):  # so that there is always an element to read
        table = as_array(np.append(table, creation.zeros(1, table.dtype)))
    source = table._tensor()

    def precedes(x: Reg, y: Reg) -> Reg:
        return (x < y) | (y.is_nan() & ~x.is_nan())  # NaN sorts last

    def position(key: Reg) -> Reg:
        count, found = symbolic.to_reg(size).cast(I64), Reg.of(0, I64)
        for step in reversed(
            range(size.bit_length() if isinstance(size, int) else _LONGEST_SEARCH)
        ):
            further = (found + 2**step).minimum(count)
            at = symbolic.from_reg((further - 1).maximum(0))
            entry = structured.extract(source, [at], table.dtype).cast(dtype)
            passed = precedes(entry, key) if side == "left" else ~precedes(key, entry)
            found = passed.select(further, found)
        return found

    return elementwise.pointwise(position, [keys], [dtype], I64)


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = _line(bins, "np.digitize")
    require_all(
        edges[1:] >= edges[:-1], DomainError, "np.digitize is supported only for rising bins"
    )
    return searchsorted(edges, x, "left" if right else "right")


@implements(np.interp)
@marks.marked("interp")
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x = as_array(x).astype(F64)
    knots, heights = (_line(line, "np.interp").astype(F64) for line in (xp, fp))
    message = "np.interp got {} points and {} values"
    size = routines.require_equal(knots._shape[0], heights._shape[0], ShapeError, message)
    routines.require([size - 1], ShapeError, "np.interp needs at least one point")
    low = np.maximum(searchsorted(knots, x, "right") - 1, 0)
    high = np.minimum(low + 1, from_index(size - 1))
    slope = (heights[high] - heights[low]) / (knots[high] - knots[low])
    y = slope * (x - knots[low]) + heights[low]
    # Where an end is infinite, the other may still give a number.
    y = np.where(y == y, y, slope * (x - knots[high]) + heights[high])
    y = np.where((y != y) & (heights[low] == heights[high]) & (x == x), heights[low], y)
    y = np.where(x == knots[low], heights[low], y)
    y = np.where(x < knots[0], heights[0] if left is None else left, y)
    return np.where(x > knots[-1], heights[-1] if right is None else right, y)


def _weights(weights: Any, values: Array) -> Array:
    line = as_array(weights).reshape(-1)
    message = "there are {} weights for {} values"
    routines.require_equal(line._shape[0], values._shape[0], ShapeError, message)
    return line._sliced(0, 0, values._shape[0])


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    values, size = _line(x, "np.bincount"), as_size(minlength)
    if values.dtype.kind not in "biu":
        raise TraceError(f"np.bincount needs integers, not {describe(values)}")
    values = values.astype(I64)
    require_all(values >= 0, DomainError, "np.bincount cannot count negative values")
    largest = as_size(values.max(initial=-1))
    if size == 0 or trace.current().has_dynamic_sizes:
        trace.current().has_guessed |= size != 0  # the caller may yet need it to be static
        size = symbolic.maximum(size, largest + 1)
    message = "np.bincount needs values below minlength where shapes are static, but got {} with {}"
    routines.require([size - 1 - largest], ShapeError, message, largest, size)
    counts = creation.zeros(from_index(size), I64 if weights is None else F64)
    np.add.at(counts, values, 1 if weights is None else _weights(weights, values))
    return counts


def _even_edges(a: Any, count: int, limits: Any) -> Any:
    if count < 1:
        raise DomainError(f"np.histogram cannot have {count} bins")
    if limits is None and 0 not in a._shape:
        if not symbolic.is_nonnegative(a._shape[0] - 1):  # with no values, it is from 0 to 1
            a = np.append(
                a, creation.arange(2 * from_index(symbolic.relu(1 - a._shape[0])), dtype=a.dtype)
            )
        limits = a.min(), a.max()
    first, last = (0, 1) if limits is None else limits
    dtype = operands.result_type(first, last, a)
    dtype = dtype if dtypes.kind(dtype) == "f" else F64
    is_sound = as_array(np.isfinite(first) & np.isfinite(last) & (first <= last))
    require_all(is_sound, DomainError, "the range of np.histogram must be finite and rising")
    margin: Any = 0.5 * (first == last)
    if not operands.is_weak(margin):
        margin = margin.astype(operands.result_type(first, last, 0.5))
    return creation.linspace(first - margin, last + margin, count + 1, dtype=dtype)


def _even_slots(values: Array, edges: Any) -> Any:
    """The bin of each value, or -1. Arithmetic finds the nearest edge, which settles it."""
    dtype, last = dtypes.widened(operands.result_type(values, edges)), edges.size - 2
    edges = edges.astype(dtype)
    source, scale = edges._tensor(), (last + 1) / (edges[-1] / 2 - edges[0] / 2)

    def slot(x: Reg, low: Reg, high: Reg, scale: Reg) -> Reg:
        guess = (x * 0.5 - low * 0.5) * scale + 0.5
        guess = (guess > 0).select((guess < last).select(guess, last), 0)  # and never NaN
        nearest = guess.convert("arith.fptosi", I32).minimum(last)
        at = nearest - (x < structured.extract(source, [symbolic.from_reg(nearest)], dtype)).cast(
            I32
        )
        return ((x >= low) & (x <= high)).select(at, -1)

    return elementwise.pointwise(slot, [values, edges[0], edges[-1], scale], [dtype] * 4, I64)


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    values = _line(as_array(a).reshape(-1), "np.histogram")
    if isinstance(bins, str):
        raise UnsupportedError(f"np.histogram with bins={bins!r} is not supported")
    if np.ndim(bins):
        edges = _line(bins, "np.histogram")
        require_all(edges[1:] >= edges[:-1], DomainError, "the bins of np.histogram must rise")
        slots = searchsorted(edges, values, "right") - 1 - (values == edges[-1])
    else:
        edges = _even_edges(values, int(bins), range)
        slots = _even_slots(values, edges)
    amounts = np.int64(1) if weights is None else _weights(weights, values)
    # As in NumPy, the weights of even bins add up in doubles.
    is_double = weights is not None and not np.ndim(bins)
    work = operands.result_type(amounts, F64) if is_double else dtypes.widened(amounts.dtype)
    counts, terms = creation.zeros(edges.size - 1, work), as_array(amounts.astype(work))
    updates = broadcasting.spread(terms, values._shape)
    counts._cell.scatter(counts._view, slots._tensor(), updates, "add")  # which skips the outliers
    counts = counts.astype(amounts.dtype, copy=False)
    return counts / np.diff(edges).astype(F64) / counts.sum() if density else counts, edges
