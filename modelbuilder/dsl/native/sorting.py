"""Sorting, in NumPy's order: NaN goes last, and complex numbers go by their real parts first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import AxisError, DomainError, ShapeError, TraceError
from ...ir import dtypes, routines, structured, symbolic
from ...ir.dtypes import BF16, F32, I64
from ..arrays import shapes
from ..arrays.fallback import implements_unless_known
from ..core import operands
from ..core.operands import as_array, as_axis
from ..core.values import Array, Tensor, as_index, describe

_IS_STABLE = {"q": False, "h": False, "m": True, "s": True}  # by the first letter of `kind`


def _along(name: str, a: Any, axis: Any, is_stable: bool, places: Sequence[Any] = ()) -> Any:
    """Sorts, or only from the first of `places` to the second, and partitions the rest."""
    array: Any = as_array(a) if axis is not None else as_array(a).reshape(-1)
    axis = as_axis(axis or 0, array.ndim)
    work = F32 if array.dtype == BF16 else array.dtype
    rows = np.moveaxis(array, axis, -1).astype(work, copy=False)
    dtype = I64 if name == "argsort" else work
    types = [structured.tensor_type(rows._shape, dtype)]
    options = {"dtype": work.name, "stable": is_stable}
    inputs = [rows._tensor(), *(symbolic.to_value(as_index(place)) for place in places)]
    (value,) = routines.call_routine(f"native.{name}", inputs, types, **options)
    result = shapes.moveaxis(Tensor._of(value, rows._shape, dtype), -1, axis)
    if name == "argsort":
        return result.copy()
    return result.astype(array.dtype).copy()._laid_out_like(array)


def sorted_between(rows: Any, first: Any, last: Any) -> Any:
    """`rows`, in which at least the places from `first` to `last` are as if sorted."""
    return _along("sort", rows, -1, False, (first, last))


def _is_stable(kind: Any, order: Any, stable: Any) -> bool:
    if order is not None:
        raise DomainError("order= needs an array with fields, which a kernel cannot have")
    if kind is None:
        return bool(stable)
    if stable is not None or str(kind)[:1].lower() not in _IS_STABLE:
        raise DomainError(f"cannot sort with kind={kind!r} and stable={stable!r}")
    return _IS_STABLE[kind[0].lower()]


@implements_unless_known(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Any:
    return _along("sort", a, axis, _is_stable(kind, order, stable))


@implements_unless_known(np.argsort)
def argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Any:
    return _along("argsort", np.atleast_1d(as_array(a)), axis, _is_stable(kind, order, stable))


def _partition(function: Any, name: str) -> None:
    @implements_unless_known(function)
    def partition(
        a: Any, kth: Any, axis: Any = -1, kind: str = "introselect", order: Any = None
    ) -> Any:
        array, places = as_array(a), as_array(kth)
        if not dtypes.is_integer(places.dtype) or places.ndim > 1:
            raise TraceError(f"kth must be an integer or a list of them, not {describe(places)}")
        if kind != "introselect":
            raise DomainError(f"np.{function.__name__} has no kind {kind!r}")
        size = array.size if axis is None else array.shape[as_axis(axis, array.ndim)]
        is_inside = np.all((places >= -size) & (places < size)) | (array.size == 0)
        operands.require_all(is_inside, DomainError, "kth is out of bounds")
        at = as_array(places.astype(I64) + (places < 0) * size)
        ends = at.min(initial=size), at.max(initial=0)
        return _along(name, array, axis, _is_stable(None, order, None), ends)


_partition(np.partition, "sort")
_partition(np.argpartition, "argsort")


@implements_unless_known(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Any:
    columns: list[Array] = [as_array(key) for key in keys]
    if not columns:
        raise TraceError("np.lexsort needs at least one key")
    first, *rest = columns
    if not first.ndim:
        raise AxisError("np.lexsort needs keys with at least one axis")
    order = _along("argsort", first, axis, True)
    for key in rest:
        if key.ndim != first.ndim:
            raise ShapeError(f"np.lexsort got the keys {describe(first)} and {describe(key)}")
        for sizes in zip(first._shape, key._shape, strict=True):
            routines.require_equal(*sizes, ShapeError, "np.lexsort got keys of sizes {} and {}")
        step = _along("argsort", np.take_along_axis(key, order, axis), axis, True)
        order = np.take_along_axis(order, step, axis)
    return order
