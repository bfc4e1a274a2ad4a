"""Assignment to subscripts: slices, masks and scatters."""

import operator
from typing import Any

import numpy as np

from ...errors import DomainError, RangeError, ShapeError, TraceError, UnsupportedError
from ...ir import dtypes, routines, structured, symbolic, trace
from ...ir.dtypes import BOOL, I64
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ..core import broadcasting, hooks, operands, selections
from ..core.dispatch import display_name, implements
from ..core.operands import as_array, as_operand
from ..core.values import Array, Scalar, Tensor, Value, Vector, as_index, describe
from . import creation
from .indexing import (
    Selection,
    along_axis,
    items_of,
    select,
    under_mask,
)

_COMBINES = (np.add, np.multiply, np.maximum, np.minimum)


def _converted(value: Any, array: Array) -> Any:
    """What is assigned, in the array's dtype."""
    if isinstance(value, operands.Listed):
        return value.as_array(array.dtype)
    if not operands.has_traced(value):
        if np.ndim(value):
            return creation.asarray(value, array.dtype)
        return Scalar(operands.to_reg(as_operand(value), array.dtype))
    value = operands.scalar_if_no_axes(as_operand(value))
    if isinstance(value, Scalar):
        return Scalar(operands.to_reg(value, array.dtype))
    return value.astype(array.dtype, copy=False)


def _require_integral(value: Scalar, dtype: dtypes.DType) -> None:
    """Refuses a float that Python's `int` would, or whose integer part is outside `dtype`."""
    x, limits = value._reg.cast(dtypes.widened(value.dtype)), np.iinfo(dtype)
    routines.check(~x.is_nan(), DomainError, "cannot convert float NaN to integer")
    fits = ((x > float(limits.min - 1)) | x.eq(float(limits.min))) & (x < float(limits.max + 1))
    routines.check(fits, RangeError, f"a float is out of bounds for {dtype}")


@implements(operator.setitem)
def _setitem(array: Array, key: Any, value: Any) -> None:
    is_complex = isinstance(value, Scalar) and value._weak and value.dtype.kind == "c"
    if is_complex and array.dtype.kind not in "bc":
        message = f"cannot assign a Python complex to an array of {array.dtype}"
        raise TraceError(message, fix="Assign its .real, or use a complex array.")
    is_float = isinstance(value, Scalar) and dtypes.kind(value.dtype) == "f"
    if is_float and dtypes.is_integer(array.dtype) and trace.current().bounds_check:
        is_basic = not any(isinstance(item, Array) for item in items_of(key))
        if value._weak or (is_basic and array.dtype.kind == "i"):  # NumPy casts the others
            _require_integral(value, array.dtype)
    cell, value = array._target(), _converted(value, array)
    if isinstance(key, Scalar) and key.dtype == BOOL:  # a mask with no axes
        return _setitem(array, ..., np.where(key, value, array))
    items = items_of(key)
    if (masked := under_mask(array, items)) and (spread := _spread(value, *masked)) is not None:
        return _assign_masked(*masked, spread)
    selection = select(array, items)
    view = selection.view
    if selection.arrays or selection.strides:
        return _scatter(array, selection, value, "set")
    if lanes := tuple(getattr(cell.value.type.element_type, "shape", ())):
        broadcasting.require_broadcasts(value, lanes)
        if not view.axes and not isinstance(value, Array):
            return cell.store(view, value._reg.broadcast(lanes))
    if isinstance(value, Vector):
        fix = "Use mb.vector.store(vector, array, index)."
        raise TraceError(f"cannot assign the vector {describe(value)} to an array", fix=fix)
    broadcasting.require_broadcasts(value, view.shape)
    if not view.axes:
        return cell.store(view, value[(0,) * value.ndim]._reg)
    if isinstance(value, Scalar):
        filled = structured.fill(view.shape, value._reg)
        value = Tensor._of(filled, view.shape, array.dtype)
    if value._cell is not cell or value._view != view:  # `x[i] += y` assigns x[i] to itself
        cell.write(view, broadcasting.aligned(value, view.shape))
    return None


def _spread(value: Value, part: Array, mask: Array, first: int) -> Value | None:
    """What is assigned to `part[..., mask]`, with an element for each of the mask's."""
    after = part.ndim - first - mask.ndim
    origin = selections.origin_of(value)
    if origin and origin.mask is selections.mask_of(mask) and value.ndim - origin.axis == after + 1:
        return origin.source
    if value.ndim <= after or value._shape[-after - 1] == 1:
        new = [None] * (mask.ndim - 1)
        return as_array(value)[(..., *new, *[slice(None)] * after)] if value.ndim > after else value
    count = value._shape[0]
    if first or value.ndim != after + 1 or not isinstance(count, int) or not count:
        return None
    message = "cannot assign {} values to the {} places where the mask is True"
    routines.require_equal(count, as_index(mask.sum()), ShapeError, message)
    return as_array(value)[np.maximum(mask.cumsum() - 1, 0).reshape(mask.shape)]


def _assign_masked(part: Array, mask: Array, first: int, value: Value) -> None:
    broadcasting.require_broadcasts(value, part._shape)
    mask = mask[(..., *[None] * (part.ndim - first - mask.ndim))]
    if not trace.current().region.is_parallel_to(part._cell.home):
        part[...] = np.where(mask, value, part)
        return
    # Other iterations own the rest of the array, so it must not even be rewritten.
    view = part._view
    flat = creation.from_function(
        view.shape, I64, lambda *i: symbolic.to_reg(view.origin + symbolic.dot(i, view.strides))
    )
    updates = broadcasting.spread(as_array(value), view.shape)
    part._cell.scatter(view, np.where(mask, flat, -1).value, updates, "set")  # type: ignore[attr-defined]


def _scatter(array: Array, selection: Selection, value: Value, combine: str) -> None:
    view, shape = selection.view, selection.shape
    broadcasting.require_broadcasts(value, shape)

    def flat(at: list[Index]) -> Reg:
        return symbolic.to_reg(view.origin + symbolic.dot(at, view.strides)).cast(I64)

    positions = selection.tabulate(I64, flat)
    if 0 not in (*shape, *view.shape):
        updates = broadcasting.spread(as_array(value), shape)
        array._target().scatter(view, positions, updates, combine)


def _written(array: Any, by: str) -> Array:
    if not isinstance(array, Array):
        fix = "Make it with mb.zeros or mb.asarray."
        raise TraceError(f"{by} cannot write traced values to {describe(array)}", fix=fix)
    return array


@hooks.ufunc_at.define
def _at(ufunc: np.ufunc, array: Any, key: Any, value: Any = None) -> None:
    array = _written(array, f"{display_name(ufunc)}.at")
    value = as_operand(value) if value is not None else None
    if ufunc is np.subtract and array.dtype != BOOL:
        ufunc, value = np.add, np.negative(_converted(value, array))
    if ufunc not in _COMBINES[: 2 if array.dtype.kind == "c" else None]:
        raise UnsupportedError(f"{display_name(ufunc)}.at is not supported on {describe(array)}")
    # Sums and products of integers wrap alike, whether or not each is narrowed first.
    wraps = ufunc in _COMBINES[:2] and dtypes.is_integer(array.dtype)
    dtype = operands.result_type(array, value)
    if dtypes.kind(dtype) != dtypes.kind(array.dtype) and not (wraps and dtypes.is_integer(dtype)):
        message = f"cannot combine {describe(value)} into {describe(array)}"
        raise TraceError(message, fix="Convert with .astype.")
    _scatter(array, select(array, items_of(key)), _converted(value, array), ufunc.__name__)


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    array = _written(arr, "np.put_along_axis")
    array = array if axis is not None else array.reshape(-1)
    array[along_axis(array, indices, axis or 0)] = values


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    dst, source = _written(dst, "np.copyto"), as_operand(src)
    if operands.is_weak(source):
        source = creation.asarray(source, operands.result_type(dst, source))
    hooks.store(dst, source, where, casting)
