"""Subscripts: views by slices, gathers and scatters by integer arrays, and assignment."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import creation, dispatch, dtypes, operands, routines, structured, symbolic, trace
from .dispatch import implements
from .dtypes import BOOL, I64
from .errors import BoundsError, DomainError, ShapeError, TraceError, UnsupportedError
from .operands import as_array, as_axis, as_operand
from .registers import Reg
from .symbolic import Index, Shape, is_nonnegative, maximum, minimum, relu
from .values import (
    Array,
    Scalar,
    Tensor,
    Value,
    Vector,
    as_index,
    as_size,
    describe,
    from_index,
    from_reg,
)  # fmt: skip
from .views import View

_FAR = 2**61  # beyond any array, yet sums of a few still fit in 64 bits
_COMBINES = (np.add, np.multiply, np.maximum, np.minimum)


def position(index: Index, size: Index, axis: int) -> Index:
    """A checked index, counted from the start."""
    if isinstance(index, int) or trace.current().bounds_check:
        message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
        routines.require([index + size, size - 1 - index], BoundsError, message, index, size)
    if is_nonnegative(index):
        return index
    if is_nonnegative(-index - 1):
        return index + size
    reg = symbolic.to_reg(index)
    return symbolic.from_reg(
        (reg < 0).select(reg + symbolic.to_reg(size), reg), low=0, high=size - 1
    )


def _slice(key: slice, size: Index) -> tuple[Index, Index, int]:
    """The first position, the length and the step."""
    step = 1 if key.step is None else operator.index(key.step)
    if not step:
        raise DomainError("a slice cannot have a step of zero")
    step = max(-_FAR, min(step, _FAR))

    def wrapped(bound: Index) -> Index:
        return bound + size * minimum(relu(-bound), 1)

    if step > 0 and isinstance(key.start, Scalar) and isinstance(key.stop, Scalar):
        start, stop = as_index(key.start), as_index(key.stop)
        length = stop - start
        is_counted = any(symbol.role in ("counter", "size") for symbol in symbolic.leaves(start))
        if isinstance(length, int) and length > 0 and not is_counted:
            # Clamping would make the shape depend on data, so the window has to fit instead.
            first = wrapped(start)
            if trace.current().bounds_check:
                margins = [first, size - first - length, wrapped(stop) - first - length]
                message = "the slice {}:{} does not fit in a size of {}"
                routines.require(margins, BoundsError, message, start, stop, size)
            return first, symbolic.ceildiv(length, step), step

    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: Index) -> Index:
        if bound is None:
            return default
        index = as_size(bound, "a slice's bound")
        index = max(-_FAR, min(index, _FAR)) if isinstance(index, int) else index
        return minimum(maximum(wrapped(index), low), high)

    if step > 0:
        start, stop = clamped(key.start, low), clamped(key.stop, high)
        return start, symbolic.ceildiv(relu(stop - start), step), step
    start, stop = clamped(key.start, high), clamped(key.stop, low)
    return start, symbolic.ceildiv(relu(start - stop), -step), step


@dataclass
class _Selection:
    """What a subscript selects: a view, some of whose axes are then indexed by arrays."""

    view: View
    arrays: dict[int, Array]  # by axis of the view
    place: int  # where the arrays' broadcast shape goes in the result
    is_element: bool

    def __post_init__(self) -> None:
        try:
            self.index_shape = operands.broadcast_shapes(list(self.arrays.values()))
        except ShapeError as error:
            raise BoundsError(error.args[0]) from None

    @property
    def shape(self) -> Shape:
        kept = [size for axis, size in enumerate(self.view.shape) if axis not in self.arrays]
        return (*kept[: self.place], *self.index_shape, *kept[self.place :])

    def tabulate(self, dtype: dtypes.DType, element: Any) -> Any:
        """A tensor of the result's shape, given `element` of the positions in the view."""
        sizes, end = self.view.shape, self.place + len(self.index_shape)
        if 0 not in self.index_shape:
            for axis, array in self.arrays.items():
                _check_positions(array, sizes[axis], axis)
        if 0 in sizes:
            return structured.empty(self.shape, dtype)

        def body(*indices: Reg) -> Any:
            given = dict(zip(self.arrays, indices, strict=True))
            loops = (loop for loop in range(len(self.shape)) if not self.place <= loop < end)
            at = [
                _clamped(given[axis], size) if axis in given else structured.loop_index(next(loops))
                for axis, size in enumerate(sizes)
            ]
            return element(at)

        inputs = [operands.aligned(array, end) for array in self.arrays.values()]
        return structured.tabulate(self.shape, dtype, inputs, body)


def _check_positions(indices: Array, size: Index, axis: int) -> None:
    if trace.current().bounds_check or size == 0:
        wide = indices.astype(I64, copy=False)
        for extreme in (np.min(wide, initial=_FAR), np.max(wide, initial=-_FAR)):
            # The initial values, which only an empty array leaves in place, pass.
            index, count = as_index(extreme), symbolic.product(indices._shape)
            inside = (symbolic.to_reg(index + size) >= 0) & (symbolic.to_reg(size - index) > 0)
            message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
            routines.check(inside | symbolic.to_reg(count).eq(0), BoundsError, message, index, size)


def _clamped(index: Reg, size: Index) -> Index:
    """A position that is safe to read, so that the body needs no check and stays pure."""
    index, last = index.cast(I64), symbolic.to_reg(size - 1).cast(I64)
    return symbolic.from_reg((index < 0).select(index + last + 1, index).minimum(last).maximum(0))


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array) and item.dtype == BOOL


def items_of(key: Any) -> list[Any]:
    """The parts of a subscript: None, Ellipsis, slices, integers, and arrays."""
    items = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, list | tuple | range | np.ndarray):
            item = as_operand(np.zeros(0, I64) if _is_empty(item) else item)
        item = operands.scalar_if_no_axes(item)
        if not (item is None or item is Ellipsis or isinstance(item, slice) or _is_mask(item)):
            dtype = getattr(item, "dtype", I64 if hasattr(item, "__index__") else None)
            if isinstance(item, bool) or dtype == BOOL or isinstance(item, Vector):
                raise UnsupportedError(f"indexing by {describe(item)} is not supported")
            if dtype is None or not dtypes.is_integer(dtype):
                raise BoundsError(f"an index must be an integer or a slice, not {describe(item)}")
        items.append(item)
    return items


def _is_empty(item: Any) -> bool:
    return not isinstance(item, np.ndarray) and not len(item)


def spelled_out(array: Value, items: list[Any]) -> list[Any]:
    """`items` with the Ellipsis, written or implied, followed by the slices it stands for."""
    used = sum(i.ndim if _is_mask(i) else i is not None and i is not Ellipsis for i in items)
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if used > array.ndim or len(ellipses) > 1:
        raise BoundsError(f"too many indices for {describe(array)}")
    at = ellipses[0] + 1 if ellipses else len(items)
    return [*items[:at], *[slice(None)] * (array.ndim - used), *items[at:]]


def _require_mask_fits(mask: Array, sizes: Shape) -> None:
    for have, want in zip(mask._shape, sizes, strict=False):
        routines.require_equal(
            have, want, BoundsError, "a mask of size {} cannot index a size of {}"
        )


def _select(array: Array, items: list[Any]) -> _Selection:
    view, axis, source_axis = array._view, 0, 0
    arrays: dict[int, Array] = {}
    advanced: list[tuple[int, int]] = []  # for each integer or array: its item, and its axis
    for number, item in enumerate(spelled_out(array, items)):
        if item is Ellipsis:
            continue
        if item is None:
            view, axis = view.expanded(axis), axis + 1
            continue
        if isinstance(item, slice):
            view, axis = view.sliced(axis, *_slice(item, view.shape[axis])), axis + 1
        elif isinstance(item, Array):
            advanced.append((number, axis))
            for indices in _positions_of(item, view.shape[axis:]) if _is_mask(item) else [item]:
                arrays[axis], axis = indices, axis + 1
        else:
            advanced.append((number, axis))
            view = view.indexed(axis, position(as_index(item), view.shape[axis], source_axis))
        source_axis += item.ndim if _is_mask(item) else 1
    # NumPy puts the arrays' axes first unless all the integers and arrays stand together.
    together = bool(arrays) and advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    is_element = not view.axes and not any(item is Ellipsis for item in items)
    return _Selection(view, arrays, advanced[0][1] if together else 0, is_element)


def _positions_of(mask: Array, sizes: Shape) -> list[Array]:
    _require_mask_fits(mask, sizes)
    if (known := mask._known()) is None:
        raise UnsupportedError(
            "the shape of x[mask] would depend on the data",
            fix="Use np.where(mask, x, other), or assign with x[mask] = value.",
        )
    return [operands.constant(indices) for indices in np.nonzero(known)]


@implements(operator.getitem)
def _getitem(x: Any, key: Any) -> Any:
    if isinstance(x, Scalar) and isinstance(key, tuple) and not key:
        return x
    array = as_array(x)
    selection = _select(array, items_of(key))
    part = array._viewed(selection.view)
    if selection.is_element:
        return from_reg(part._cell.load(part._view))
    if not selection.arrays:
        return part
    source = part._tensor()
    gathered = selection.tabulate(part.dtype, lambda at: structured.extract(source, at, part.dtype))
    result = Tensor._of(gathered, selection.shape, part.dtype)
    result._cell.row_major = not selection.place and not part._view.is_transposed
    return result


def _converted(value: Any, array: Array) -> Any:
    """What is assigned, in the array's dtype."""
    if not any(True for _ in operands.traced_inside(value)):
        if np.ndim(value):
            return creation.asarray(value, array.dtype)
        return Scalar(operands.to_reg(as_operand(value), array.dtype))
    value = operands.scalar_if_no_axes(as_operand(value))
    if isinstance(value, Scalar):
        return Scalar(operands.to_reg(value, array.dtype))
    return value.astype(array.dtype, copy=False)


@implements(operator.setitem)
def _setitem(array: Array, key: Any, value: Any) -> None:
    cell, items = array._target(), items_of(key)
    value = _converted(value, array)
    if any(_is_mask(item) and item._known() is None for item in items):
        return _assign_masked(array, items, value)
    selection = _select(array, items)
    view = selection.view
    if selection.arrays:
        return _scatter(array, selection, value, "set")
    if lanes := tuple(getattr(cell.value.type.element_type, "shape", ())):
        operands.require_broadcasts(value, lanes)
        if not view.axes and not isinstance(value, Array):
            return cell.store(view, value._reg.broadcast(lanes))
    if isinstance(value, Vector):
        fix = "Use mb.vector.store(vector, array, index)."
        raise TraceError(f"cannot assign the vector {describe(value)} to an array", fix=fix)
    operands.require_broadcasts(value, view.shape)
    if not view.axes:
        return cell.store(view, value[(0,) * value.ndim]._reg)
    if isinstance(value, Scalar):
        filled = structured.fill(view.shape, value._reg)
        value = Tensor._of(filled, view.shape, array.dtype)
    if value._cell is not cell or value._view != view:  # `x[i] += y` assigns x[i] to itself
        cell.write(view, operands.aligned(value, len(view.shape)))
    return None


def _assign_masked(array: Array, items: list[Any], value: Value) -> None:
    items = [item for item in spelled_out(array, items) if item is not Ellipsis]
    (at, mask), *others = [(at, item) for at, item in enumerate(items) if isinstance(item, Array)]
    if others:
        raise UnsupportedError("a traced mask cannot be combined with other index arrays")
    part = array[(*items[:at], *[slice(None)] * mask.ndim, *items[at + 1 :])]
    first = sum(item is None or isinstance(item, slice) for item in items[:at])
    _require_mask_fits(mask, part._shape[first:])
    after = part.ndim - first - mask.ndim
    if value.ndim > after and any(size != 1 for size in value._shape[: value.ndim - after]):
        if first or value.ndim != after + 1:
            raise UnsupportedError("one value for each True needs the mask to be the first index")
        # The k-th value goes to the k-th True.
        message = "cannot assign {} values to the {} places where the mask is True"
        routines.require_equal(value._shape[0], as_index(mask.sum()), ShapeError, message)
        if value._shape[0] == 0:
            return
        value = as_array(value)[np.maximum(mask.cumsum() - 1, 0).reshape(mask.shape)]
    operands.require_broadcasts(value, part._shape)
    mask = mask[(..., *[None] * after)]
    if not any(
        region.kind == "mb.prange" for region in trace.current().region.inside(part._cell.home)
    ):
        part[...] = np.where(mask, value, part)
        return
    # Other iterations own the rest of the array, so it must not even be rewritten.
    view = part._view
    flat = creation.from_function(
        view.shape, I64, lambda *i: symbolic.to_reg(view.origin + symbolic.dot(i, view.strides))
    )
    updates = structured.arranged(operands.aligned(as_array(value), part.ndim), view.shape)
    part._cell.scatter(np.where(mask, flat, -1).value, updates, "set")  # type: ignore[attr-defined]


def _scatter(array: Array, selection: _Selection, value: Value, combine: str) -> None:
    view, shape = selection.view, selection.shape
    operands.require_broadcasts(value, shape)

    def flat(at: list[Index]) -> Reg:
        return symbolic.to_reg(view.origin + symbolic.dot(at, view.strides)).cast(I64)

    positions = selection.tabulate(I64, flat)
    if 0 not in (*shape, *view.shape):
        updates = structured.arranged(operands.aligned(as_array(value), len(shape)), shape)
        array._target().scatter(positions, updates, combine)


@implements("ufunc.at")
def _at(ufunc: np.ufunc, array: Any, key: Any, value: Any = None) -> None:
    if not isinstance(array, Array):
        fix = "Make it with mb.zeros or mb.asarray."
        raise TraceError(
            f"np.{ufunc.__name__}.at cannot write traced values to {describe(array)}", fix=fix
        )
    value = as_operand(value) if value is not None else None
    if ufunc is np.subtract and array.dtype != BOOL:
        ufunc, value = np.add, np.negative(_converted(value, array))
    if ufunc not in _COMBINES[: 2 if array.dtype.kind == "c" else None]:
        raise UnsupportedError(f"np.{ufunc.__name__}.at is not supported on {describe(array)}")
    if not np.can_cast(operands.result_type(array, value), array.dtype, "same_kind"):
        raise TraceError(
            f"cannot combine {describe(value)} into {describe(array)}", fix="Use .astype."
        )
    _scatter(array, _select(array, items_of(key)), _converted(value, array), ufunc.__name__)


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    array = as_array(a) if axis is not None else as_array(a).reshape(-1)
    return array[(*[slice(None)] * as_axis(axis or 0, array.ndim), indices)]


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    array, indices = (
        as_array(arr) if axis is not None else as_array(arr).reshape(-1),
        as_array(indices),
    )
    if indices.ndim != array.ndim:
        raise ShapeError(f"{describe(indices)} and {describe(array)} need the same number of axes")
    key = [
        creation.arange(size)[(..., *[None] * (array.ndim - 1 - i))]
        for i, size in enumerate(array.shape)
    ]
    key[as_axis(axis or 0, array.ndim)] = indices
    return array[tuple(key)]


@implements(np.copyto)
def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    source = _converted(src, dst) if operands.is_weak(src) else as_operand(src)
    dispatch.call("out=", dst, source, where)


@implements(np.diagonal)
def _diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    matrices = np.moveaxis(a, (axis1, axis2), (-2, -1))
    corner: Any = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    shape, source = (*corner._shape[:-2], minimum(*corner._shape[-2:])), corner._tensor()
    result = creation.from_function(
        shape, a.dtype, lambda *at: structured.extract(source, [*at, at[-1]], a.dtype)
    )
    result._cell.read_only = "a diagonal"
    a._cell.maybe_views.append(result._cell)
    return result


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
    a[at, at] = val
