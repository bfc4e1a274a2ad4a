"""Distinct values, and the functions that treat arrays as sets."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...errors import UnsupportedError
from ...ir import dtypes, symbolic, trace
from ...ir.dtypes import BOOL, I64
from ..arrays import creation
from ..arrays.fallback import implements_unless_known
from ..core import dispatch, operands
from ..core.dispatch import implements
from ..core.operands import as_array, as_axis
from ..core.values import Array, from_index
from .sorting import argsort, lexsort, sort

# Up to either of these, comparing every pair in vectors beats sorting and searching.
_FEW_VALUES, _FEW_PAIRS = 64, 2**16


class UniqueAllResult(NamedTuple):
    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any


class UniqueCountsResult(NamedTuple):
    values: Any
    counts: Any


class UniqueInverseResult(NamedTuple):
    values: Any
    inverse_indices: Any


def starts(ordered: Any, equal_nan: bool) -> Any:
    """Whether each element, or each row, differs from the one before it."""
    later, earlier = ordered[1:], ordered[:-1]
    differs = later != earlier
    if equal_nan and ordered.dtype.kind not in "biu":
        differs &= earlier == earlier
    flags = creation.ones(ordered.shape[0], BOOL)
    flags[1:] = differs.any(tuple(range(1, differs.ndim)))
    return flags


def _row_order(rows: Array) -> Any:
    width = symbolic.product(rows._shape[1:])
    if not isinstance(width, int):
        raise UnsupportedError("np.unique along an axis needs the other axes to have static sizes")
    columns = rows.reshape(rows.shape[0], width).T[::-1]
    return lexsort(columns) if width else creation.arange(rows.shape[0])


@implements_unless_known(np.unique)
def _unique(
    ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False,
    axis: Any = None, *, equal_nan: bool = True, sorted: bool = True,
) -> Any:  # fmt: skip
    array: Any = as_array(ar)
    rows = array.reshape(-1) if axis is None else np.moveaxis(array, as_axis(axis, array.ndim), 0)
    if rows.ndim > 1:
        ordered = rows[order := _row_order(rows)]
    elif return_index or return_inverse:
        ordered = rows[order := argsort(rows, stable=return_index)]
    else:
        ordered = sort(rows)
    is_first = starts(ordered, equal_nan and rows.ndim == 1)
    results = [np.moveaxis(ordered[is_first], 0, axis or 0)]
    if return_index:
        results.append(order[is_first])
    if return_inverse:
        inverse = creation.empty(rows.shape[0], I64)
        inverse[order] = is_first.cumsum() - 1
        results.append(inverse.reshape(array.shape) if axis is None else inverse)
    if return_counts:
        results.append(np.diff(np.flatnonzero(is_first), append=from_index(rows._shape[0])))
    return tuple(results) if len(results) > 1 else results[0]


@implements_unless_known(np.unique_all)
def _unique_all(x: Any) -> UniqueAllResult:
    return UniqueAllResult(*_unique(x, True, True, True, equal_nan=False))


@implements_unless_known(np.unique_counts)
def _unique_counts(x: Any) -> UniqueCountsResult:
    return UniqueCountsResult(*_unique(x, return_counts=True, equal_nan=False))


@implements_unless_known(np.unique_inverse)
def _unique_inverse(x: Any) -> UniqueInverseResult:
    return UniqueInverseResult(*_unique(x, return_inverse=True, equal_nan=False))


implements_unless_known(np.unique_values)(lambda x: _unique(x, equal_nan=False))


def _is_within(size: symbolic.Index, limit: int) -> bool:
    return symbolic.is_nonnegative(limit - size)


@implements(np.isin)
def _isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *,
    kind: Any = None,
) -> Any:  # fmt: skip
    keys, table = as_array(element), as_array(test_elements).reshape(-1)
    size, common = table._shape[0], operands.result_type(keys, table)
    is_small = _is_within(size, _FEW_VALUES) or _is_within(
        size * symbolic.product(keys._shape), _FEW_PAIRS
    )
    # A binary search needs real numbers, and a dtype that holds both sides exactly.
    are_integers = all(dtypes.is_integer(x.dtype) for x in (keys, table))
    state = trace.current()
    is_last_resort = state.unroll_limit == math.inf  # as for a back end that has refused the sort
    if is_small or is_last_resort or common.kind == "c" or (are_integers and common.kind == "f"):
        found = (keys[..., None] == table).any(-1)
    else:
        state.has_guessed = True
        ordered: Any = np.append(np.sort(table), creation.zeros(1, table.dtype))
        at = np.searchsorted(ordered._sliced(0, 0, size), keys)
        found = (ordered[at] == keys) & (at < from_index(size))
    return ~found if invert else found


def _joined(ar1: Any, ar2: Any, assume_unique: bool) -> Any:
    """The distinct values of each, sorted together."""
    parts = [as_array(x).ravel() if assume_unique else np.unique(as_array(x)) for x in (ar1, ar2)]
    return sort(np.concatenate(parts))


@implements_unless_known(np.union1d)
def _union(ar1: Any, ar2: Any) -> Any:
    return _unique(dispatch.call(np.concatenate, [ar1, ar2], None))


@implements_unless_known(np.intersect1d)
def _intersection(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both = _joined(ar1, ar2, assume_unique)
    return both[~starts(both, equal_nan=False)]


@implements_unless_known(np.setxor1d)
def _symmetric_difference(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both = _joined(ar1, ar2, assume_unique)
    return both[starts(both, equal_nan=False) & starts(both[::-1], equal_nan=False)[::-1]]


@implements_unless_known(np.setdiff1d)
def _difference(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    values = as_array(ar1).ravel() if assume_unique else np.unique(as_array(ar1))
    return values[_isin(values, ar2, invert=True)]
