"""Rules for the sparse routines, in plain NumPy, so that comparing them with SciPy is a test."""

from typing import Any

import numpy as np

from ...ir import mlir
from ...ir.sparse_routines import format_of, keys
from .machine import Machine, require_inside, rule
from .scalars import result_dtype


def _entries(op: mlir.Operation, data: Any, first: Any, second: Any, *shape: Any) -> list[Any]:
    """The value, the row and the column of each entry."""
    if format_of(op) == "csr":
        rows = np.repeat(np.arange(len(second) - 1), np.diff(second))
        data, first, second = data[: len(rows)], rows, first[: len(rows)]
    if len(data):
        require_inside(op, shape, (first, second))
    return [data, first, second]


@rule(*keys("todense"))
def _todense(machine: Machine, op: mlir.Operation, *matrix: Any) -> list[Any]:
    data, rows, columns = _entries(op, *matrix)
    dense = np.zeros(matrix[3:], data.dtype)
    np.add.at(dense, (rows, columns), data)
    return [dense]


@rule(*keys("fromdense"))
def _fromdense(machine: Machine, op: mlir.Operation, dense: Any, nnz: Any) -> list[Any]:
    rows, columns = np.nonzero(dense)
    data, row, column = (
        np.pad(x, (0, nnz - len(x))) for x in (dense[rows, columns], rows, columns)
    )
    indptr = np.searchsorted(rows, np.arange(len(dense) + 1))
    indices = (column, indptr) if format_of(op) == "csr" else (row, column)
    return [data, *(x.astype(result_dtype(op, 1)) for x in indices)]


@rule(*keys("matvec", "matmat"))
def _product(machine: Machine, op: mlir.Operation, *operands: Any) -> list[Any]:
    *matrix, x = operands
    (data, rows, columns), height = _entries(op, *matrix), matrix[3]
    if mlir.attribute(op, "transpose"):
        rows, columns, height = columns, rows, matrix[4]
    # In double precision, so that the sums are at least as accurate as any order.
    precise = np.promote_types(x.dtype, np.float64) if x.dtype.kind in "fc" else x.dtype
    y = np.zeros((height, *x.shape[1:]), precise)
    np.add.at(y, rows, (data.astype(x.dtype).astype(precise) * x[columns].T).T)
    return [y.astype(x.dtype)]


@rule("mb.sparse.gtsv2")
def _gtsv(machine: Machine, op: mlir.Operation, dl: Any, d: Any, du: Any, b: Any) -> list[Any]:
    import scipy.linalg  # slow to import

    if len(d) < 2 or not b.size:
        return [b / d[:, None]]
    *_, x, info = scipy.linalg.get_lapack_funcs("gtsv", [b])(dl[1:], d, du[:-1], b)
    return [np.full_like(b, np.nan) if info else x]
