"""Subscripts: views by slices, and gathers by integer arrays."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import BoundsError, DomainError, ShapeError, UnsupportedError
from ...ir import dtypes, mlir, redundancy, routines, structured, symbolic, trace
from ...ir.dtypes import BOOL, I64
from ...ir.registers import Reg
from ...ir.symbolic import Index, Shape, is_nonnegative, maximum, minimum, relu
from ..core import broadcasting, dispatch, hooks, operands, selections
from ..core.dispatch import implements
from ..core.layouts import Layout
from ..core.operands import as_array, as_axis, as_operand
from ..core.values import (
    CARRIED,
    Array,
    Scalar,
    Tensor,
    Value,
    Vector,
    as_extent,
    as_index,
    describe,
    form_of,
    from_index,
    from_reg,
)
from ..core.views import View
from . import creation
from .fallback import are_known

_FAR = 2**61  # beyond any array, yet sums of a few still fit in 64 bits
_REMEMBERED = 6  # bounds that a new one is compared with


def position(index: Index, size: Index, axis: int) -> Index:
    """A checked index, counted from the start."""
    state, is_static = trace.current(), isinstance(index, int)
    is_outside = isinstance(index, int) and isinstance(size, int) and not -size <= index < size
    if is_outside and state.region is not state.root and symbolic.magnitude(index) < _FAR:
        index = symbolic.from_reg(symbolic.to_reg(index))  # an error only if the region runs
    if is_static or state.bounds_check:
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


class _Bounds(list[tuple[mlir.Value, Index]]):
    """The bounds of slices that the data gave, each with its symbol."""


def _near(bound: Index) -> Index:
    """A slice's bound, small enough that no sum of a few overflows.

    Equal bounds are one symbol, so that `x[a:b]` and `y[a:b]` are known to have one size.
    """
    if isinstance(bound, int):
        return max(-_FAR, min(bound, _FAR))
    if not any(x.role == "data" and x.low is None for x in symbolic.leaves(bound)):
        return bound
    near = symbolic.to_reg(bound).cast(I64).minimum(_FAR).maximum(-_FAR)
    known, block = trace.current().note(_Bounds), near.value.owner.operation.block
    for value, symbol in known[-_REMEMBERED:]:
        if value.owner.operation.block == block and redundancy.are_equal(value, near.value):
            return symbol
    symbol = symbolic.from_reg(near, low=0 if is_nonnegative(bound) else -_FAR, high=_FAR)
    known.append((near.value, symbol))
    return symbol


def _wrapped(bound: Index, size: Index) -> Index:
    """A slice's bound counted from the start."""
    bound = _near(bound)
    return bound + size * minimum(relu(-bound), 1)


def _window(key: slice, size: Index) -> tuple[Index, int] | None:
    """The first position and the length of a slice of fixed length at a traced offset.

    Clamping would make its shape depend on the data, so it has to fit instead.
    """
    bounds = (key.start, key.stop)
    if not all(isinstance(x, Scalar) and dtypes.is_integer(x.dtype) for x in bounds):
        return None
    length = form_of(key.stop) - form_of(key.start)
    leaves = symbolic.leaves(form_of(key.start))
    roles = {symbol.role for symbol in leaves if symbol.name != CARRIED}
    if (
        not isinstance(length, int)
        or length <= 0
        or ("data" not in roles and roles != {"argument"})
    ):
        return None
    start, stop = map(as_index, bounds)
    first = _wrapped(start, size)
    if trace.current().bounds_check:
        margins = [first, size - first - length, _wrapped(stop, size) - first - length]
        message = "the slice {}:{} does not fit in a size of {}"
        routines.require(margins, BoundsError, message, start, stop, size)
    return first, length


def _clamped_bound(bound: Any, size: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(_wrapped(as_extent(bound, "a slice's bound"), size), low), high)


def _slice(key: slice, size: Index) -> tuple[Index, Index, int]:
    """The first position, the length and the step."""
    step = 1 if key.step is None else operator.index(key.step)
    if not step:
        raise DomainError("a slice cannot have a step of zero")
    step = max(-_FAR, min(step, _FAR))
    if step > 0 and (window := _window(key, size)):
        return window[0], symbolic.ceildiv(window[1], step), step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: Index) -> Index:
        return default if bound is None else _clamped_bound(bound, size, low, high)

    if step > 0:
        start, stop = clamped(key.start, low), clamped(key.stop, high)
        return start, symbolic.ceildiv(relu(stop - start), step), step
    start, stop = clamped(key.start, high), clamped(key.stop, low)
    return start, symbolic.ceildiv(relu(start - stop), -step), step


def has_run_time_step(item: Any) -> bool:
    """Whether `item` is a slice that no view can describe."""
    step = operands.scalar_if_no_axes(item.step) if isinstance(item, slice) else None
    return isinstance(step, Scalar) and trace.current().origin(step.value) == "data"


def _stride(key: slice, size: Index) -> tuple[Index, Index, Index]:
    """`_slice`, for such a step."""
    step = _near(as_index(key.step, "a slice's step"))
    distance = maximum(step, -step)
    routines.require([distance - 1], DomainError, "a slice cannot have a step of zero")
    is_backward = minimum(relu(-step), 1)
    ends = (is_backward * (size - 1), size - is_backward * (size + 1))
    start, stop = (
        end if bound is None else _clamped_bound(bound, size, -is_backward, size - is_backward)
        for bound, end in zip((key.start, key.stop), ends, strict=True)
    )
    span = symbolic.pinned(relu((stop - start) * (1 - 2 * is_backward)))
    return symbolic.pinned(start), creation.steps_in(span, distance), step


@dataclass
class Selection:
    """What a subscript selects: a view, some of whose axes are then indexed by arrays.

    Others may be walked with a step that only the program knows.
    """

    view: View
    arrays: dict[int, Array]  # by axis of the view
    place: int  # where the arrays' broadcast shape goes in the result
    is_element: bool
    strides: dict[int, tuple[Index, Index, Index]]  # by axis of the view, as `_slice` gives them

    def __post_init__(self) -> None:
        try:
            self.index_shape = broadcasting.common_shape(list(self.arrays.values()))
        except ShapeError as error:
            raise BoundsError(error.args[0]) from None

    @property
    def shape(self) -> Shape:
        sizes = dict(enumerate(self.view.shape)) | {x: s[1] for x, s in self.strides.items()}
        kept = [size for axis, size in sizes.items() if axis not in self.arrays]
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
            for axis, (first, _, step) in self.strides.items():
                at[axis] = first + at[axis] * step
            return element(at)

        inputs = [broadcasting.aligned(array, self.shape[:end]) for array in self.arrays.values()]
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


def is_mask(item: Any) -> bool:
    return isinstance(item, Array) and item.dtype == BOOL


def items_of(key: Any) -> list[Any]:
    """The parts of a subscript: None, Ellipsis, slices, integers, and arrays."""
    items = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, list | tuple | range | np.ndarray | operands.Listed):
            item = as_operand(np.zeros(0, I64) if _is_empty(item) else item)
        item = operands.scalar_if_no_axes(item)
        if not (item is None or item is Ellipsis or isinstance(item, slice) or is_mask(item)):
            dtype = getattr(item, "dtype", I64 if hasattr(item, "__index__") else None)
            if isinstance(item, bool) or dtype == BOOL or isinstance(item, Vector):
                raise UnsupportedError(f"indexing by {describe(item)} is not supported")
            if dtype is None or not dtypes.is_integer(dtype):
                raise BoundsError(f"an index must be an integer or a slice, not {describe(item)}")
        items.append(item)
    return items


def _is_empty(item: Any) -> bool:
    return not isinstance(item, np.ndarray | operands.Listed) and not len(item)


def spelled_out(array: Value, items: list[Any]) -> list[Any]:
    """`items` with the Ellipsis, written or implied, followed by the slices it stands for."""
    used = sum(i.ndim if is_mask(i) else i is not None and i is not Ellipsis for i in items)
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if used > array.ndim or len(ellipses) > 1:
        raise BoundsError(f"too many indices for {describe(array)}")
    at = ellipses[0] + 1 if ellipses else len(items)
    return [*items[:at], *[slice(None)] * (array.ndim - used), *items[at:]]


def require_mask_fits(mask: Array, sizes: Shape) -> None:
    for have, want in zip(mask._shape, sizes, strict=False):
        routines.require_equal(
            have, want, BoundsError, "a mask of size {} cannot index a size of {}"
        )


def select(array: Array, items: list[Any]) -> Selection:
    view, axis, source_axis = array._view, 0, 0
    arrays: dict[int, Array] = {}
    strides = {}
    advanced: list[tuple[int, int]] = []  # for each integer or array: its item, and its axis
    for number, item in enumerate(spelled_out(array, items)):
        if item is Ellipsis:
            continue
        if item is None:
            view, axis = view.expanded(axis), axis + 1
            continue
        if has_run_time_step(item):
            strides[axis], axis = _stride(item, view.shape[axis]), axis + 1
        elif isinstance(item, slice):
            view, axis = view.sliced(axis, *_slice(item, view.shape[axis])), axis + 1
        elif isinstance(item, Array):
            advanced.append((number, axis))
            if is_mask(item):
                require_mask_fits(item, view.shape[axis:])
            for indices in positions_of(item) if is_mask(item) else [item]:
                arrays[axis], axis = indices, axis + 1
        else:
            advanced.append((number, axis))
            view = view.indexed(axis, position(as_index(item), view.shape[axis], source_axis))
        source_axis += item.ndim if is_mask(item) else 1
    # NumPy puts the arrays' axes first unless all the integers and arrays stand together.
    together = bool(arrays) and advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    is_element = not view.axes and not any(item is Ellipsis for item in items)
    return Selection(view, arrays, advanced[0][1] if together else 0, is_element, strides)


def positions_of(mask: Array) -> list[Array]:
    """`np.nonzero`."""
    if (known := mask._known()) is not None:
        return [operands.constant(indices) for indices in np.nonzero(known)]
    chosen = selections.mask_of(mask)
    grids = (
        creation.from_function(mask._shape, I64, lambda *at, axis=axis: symbolic.to_reg(at[axis]))
        for axis in range(mask.ndim)
    )
    return [selections.select(grid, chosen) for grid in grids]


def under_mask(array: Array, items: list[Any]) -> tuple[Array, Array, int] | None:
    """If a subscript's only array is a traced mask: a view, that mask, and its axis in the view."""
    arrays = [item for item in items if isinstance(item, Array)]
    if len(arrays) != 1 or not is_mask(mask := arrays[0]) or mask._known() is not None:
        return None
    items = spelled_out(array, items)
    at = next(at for at, item in enumerate(items) if item is mask)
    key = [*items[:at], *[slice(None)] * mask.ndim, *items[at + 1 :]]
    part = array[tuple(item for item in key if item is not Ellipsis)]
    is_basic = [item is None or item is Ellipsis or isinstance(item, slice) for item in items]
    first = sum(item is None or isinstance(item, slice) for item in items[:at])
    require_mask_fits(mask, part._shape[first:])
    advanced = [number for number, basic in enumerate(is_basic) if not basic]
    if advanced[-1] - advanced[0] >= len(advanced):  # as in `select`
        return np.moveaxis(part, range(first, first + mask.ndim), range(mask.ndim)), mask, 0
    return part, mask, first


@implements(operator.getitem)
def _getitem(x: Any, key: Any) -> Any:
    if isinstance(x, Scalar) and isinstance(key, tuple) and not key:
        return x
    array, items = as_array(x), items_of(key)
    if masked := under_mask(array, items):
        part, mask, axis = masked
        return selections.select(part, selections.mask_of(mask), axis)
    selection = select(array, items)
    part = array._viewed(selection.view)
    if selection.is_element:
        element = from_reg(part._cell.load(part._view))
        if isinstance(element, Scalar) and dtypes.is_integer(element.dtype):
            element._form = part._cell.loaded.setdefault(part._view, form_of(element))
        return element
    if not (selection.arrays or selection.strides):
        # An array with no axes selects as an integer does, but copies.
        given = key if isinstance(key, tuple) else (key,)
        return part.copy("K") if any(isinstance(x, Array | np.ndarray) for x in given) else part
    source = part._tensor()
    gathered = selection.tabulate(part.dtype, lambda at: structured.extract(source, at, part.dtype))
    result = Tensor._of(gathered, selection.shape, part.dtype)
    if not selection.arrays:
        return result._imitating(part)
    is_plain = not selection.place or result.ndim < 2
    result._laid_out_like(part, *selection.arrays.values())
    result._cell.layout = result._cell.layout if is_plain else Layout(row_major=False)
    return result


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    (array, axis), indices = operands.with_axis(a, axis), as_array(indices)
    if mode not in ("raise", "wrap", "clip"):
        raise DomainError(f"np.take has no mode {mode!r}")
    if mode != "raise" or indices.dtype == BOOL:
        size, indices = array.shape[axis], indices.astype(I64, casting="same_kind")
        indices = indices % size if mode == "wrap" else indices
        indices = np.clip(indices, 0, size - 1) if mode == "clip" else indices
    taken = array[(*[slice(None)] * axis, indices)]
    return taken.copy()


def along_axis(array: Array, indices: Any, axis: int) -> tuple[Any, ...]:
    indices = as_array(indices)
    if indices.ndim != array.ndim:
        raise ShapeError(f"{describe(indices)} and {describe(array)} need the same number of axes")
    key = list(dispatch.call(np.indices, array.shape, sparse=True))
    key[as_axis(axis, array.ndim)] = indices
    return tuple(key)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    array = as_array(arr) if axis is not None else as_array(arr).reshape(-1)
    return array[along_axis(array, indices, axis or 0)]


@implements(np.ix_)
def _ix(*lines: Any) -> tuple[Any, ...]:
    arrays = [as_array(line) for line in lines]
    if any(x.ndim != 1 or not dtypes.is_integer(x.dtype) for x in arrays):
        raise UnsupportedError("np.ix_ is supported only on integer arrays with one axis")
    return tuple(dispatch.call(np.meshgrid, *arrays, indexing="ij", sparse=True))


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    sizes, flat = operands.as_shape(shape), indices.astype(I64, casting="same_kind")
    inside = (flat >= 0) & (flat < from_index(symbolic.product(sizes)))
    operands.require_all(inside, DomainError, "np.unravel_index is out of bounds")
    pairs = zip(symbolic.row_major_strides(sizes), sizes, strict=True)
    return tuple(flat // from_index(stride) % from_index(size) for stride, size in pairs)


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    count = arr.size if axis is None else arr.shape[as_axis(axis, arr.ndim)]
    if not isinstance(obj, slice) and not are_known(count, obj):
        kept = creation.ones(count, BOOL)
        kept[obj] = False
        return np.compress(kept, arr, axis)
    return _take(arr, hooks.fold(np.delete, "np.delete", [np.arange(count), obj], {}), axis)
