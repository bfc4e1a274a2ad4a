"""Awkward sparse matrices, and the nine operations, for the tests of every back end."""

import numpy as np
import scipy.sparse

import modelbuilder as mb
from tests.helpers import random


def messy(format, shape, nnz, dtype=np.float64, index=np.int32, seed=0):
    """A matrix with repeated, unsorted and zero entries, and empty rows."""
    rng, nnz = np.random.default_rng(seed), nnz * all(shape)
    rows, columns = (rng.integers(max(size, 1), size=nnz) for size in shape)
    rows[rows % 3 == 1] -= 1
    rows[-1:], columns[-1:] = rows[:1], columns[:1]
    data = random(nnz, dtype=dtype, seed=seed)
    data[2::5] = 0
    if format == "coo":
        matrix = scipy.sparse.coo_array((data, (rows, columns)), shape)
        matrix.coords = (rows.astype(index), columns.astype(index))
        return matrix
    order = np.argsort(rows, kind="stable")
    indptr = np.searchsorted(rows[order], np.arange(shape[0] + 1))
    matrix = scipy.sparse.csr_array((data[order], columns[order], indptr), shape)
    matrix.indices, matrix.indptr = matrix.indices.astype(index), indptr.astype(index)
    return matrix


def fromdense(format):
    return getattr(mb.sparse, f"{format}_fromdense")


def everything(a, x, xs, y, ys):
    """The dense matrix, and the four products."""
    return a.toarray(), a @ x, a @ xs, a.T @ y, a.T @ ys


def operands_for(a, width=3, dtype=None):
    rows, columns = a.shape
    shapes = [(columns,), (columns, width), (rows,), (rows, width)]
    return [random(*shape, dtype=dtype or a.dtype) for shape in shapes]


def tridiagonal(n, width, dtype):
    """gtsv's arguments, for a system that needs pivoting."""
    dl, d, du = (random(n, dtype=dtype, seed=seed) for seed in range(3))
    d += 10 * np.where(d.real < 0, -1, 1).astype(dtype)
    if n > 1:
        d[0], dl[1], du[0] = 0, 10, 10
    return dl, d, du, random(n, *width, dtype=dtype, seed=3)


def dense_solve(dl, d, du, b):
    matrix = np.diag(d) + np.diag(dl[1:], -1) + np.diag(du[:-1], 1)
    return np.linalg.solve(matrix, b)
