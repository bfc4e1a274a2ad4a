"""Arithmetic on the entries of sparse matrices, which may be stored in any order or repeatedly."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import ShapeError
from ...ir.dtypes import I32, I64
from ...ir.symbolic import Index
from ..arrays import creation
from ..core import operands
from ..core.values import from_index
from ..native import sets
from .sparse_routines import Pattern

Entries = tuple[Any, Any, Any]  # values, rows and columns


def coordinates(pattern: Pattern, data: Any) -> Entries:
    """The entries. Those that only pad a CSR matrix become zeros in its last row."""
    first, second = pattern.arrays()
    if pattern.format == "coo":
        return data, first, second
    # An entry's row is the number of rows that end before it.
    ends = creation.zeros(from_index(pattern.nnz + 1), pattern.dtype)
    np.add.at(ends, second[1:], 1)
    rows = ends._sliced(0, 0, pattern.nnz).cumsum(dtype=pattern.dtype)
    last = from_index(pattern.shape[0] - 1)
    return np.where(rows <= last, data, data.dtype.type(0)), np.minimum(rows, last), first


def _places(width: Any, rows: Any, columns: Any) -> Any:
    """Positions in row-major order."""
    operands.require_all(
        rows * (width + 1.0) < 2.0**62,
        ShapeError,
        "this sparse matrix has too many places to number",
    )
    return rows.astype(I64) * width + columns


def merged(pattern: Pattern, data: Any) -> Any:
    """`data`, with each place's total in its first entry, and zeros in the others."""
    values, rows, columns = coordinates(pattern, data)
    places = _places(from_index(pattern.shape[1]), rows, columns)
    order = np.argsort(places, stable=True)
    is_first = sets.starts(places[order], equal_nan=False)
    slots, totals, result = is_first.cumsum() - 1, np.zeros_like(values), np.empty_like(values)
    np.add.at(totals, slots, values[order])
    result[order] = np.where(is_first, totals[slots], values.dtype.type(0))
    return result


def combined(
    operation: Callable[[Any, Any], Any], shape: tuple[Index, Index], left: Entries, right: Entries
) -> tuple[Pattern, Any]:
    """An elementwise operation that keeps zeros, as a sorted CSR matrix with no zeros stored."""
    height, width = map(from_index, shape)
    given = [_places(width, rows, columns) for _, rows, columns in (left, right)]
    places, slots = np.unique(np.concatenate(given), return_inverse=True)
    dtype, count = np.result_type(left[0].dtype, right[0].dtype), given[0].shape[0]
    totals = [creation.zeros(places.shape, dtype) for _ in given]
    np.add.at(totals[0], slots[:count], left[0].astype(dtype))
    np.add.at(totals[1], slots[count:], right[0].astype(dtype))
    values = operation(*totals)
    places, values = places[values != 0], values[values != 0]
    rows, columns = np.divmod(places, width)
    index = I32 if all(x.dtype == I32 for x in (left[2], right[2])) else I64
    counts = creation.zeros(height + 1, index)
    np.add.at(counts, rows + 1, 1)
    arrays = columns.astype(index), counts.cumsum(dtype=index)
    return Pattern.of("csr", shape, values._shape[0], *arrays), values
