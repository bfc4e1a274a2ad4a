"""Sparse matrices in kernels. SciPy's own are arguments and results as they are."""

from typing import Any

import numpy as np

from .api.eager import anywhere
from .dsl.algebra import sparse_routines
from .dsl.algebra.sparse import COO, CSR

__all__ = ["COO", "CSR", "coo_fromdense", "csr_fromdense", "gtsv"]


@anywhere
def csr_fromdense(m: Any, *, nnz: Any, index_dtype: Any = np.int32) -> Any:
    """The nonzeros of `m`, in arrays of length `nnz`. Raises ShapeError if there are more.

    >>> mb.kernel(lambda m: mb.sparse.csr_fromdense(m, nnz=2))(np.eye(2)).indptr
    array([0, 1, 2], dtype=int32)
    """
    return CSR._of(*sparse_routines.fromdense("csr", m, nnz, index_dtype))


@anywhere
def coo_fromdense(m: Any, *, nnz: Any, index_dtype: Any = np.int32) -> Any:
    """`csr_fromdense` for coordinates. Spare entries are explicit zeros at (0, 0).

    >>> mb.kernel(lambda m: mb.sparse.coo_fromdense(m, nnz=3))(np.eye(2)).data
    array([1., 1., 0.])
    """
    return COO._of(*sparse_routines.fromdense("coo", m, nnz, index_dtype))


@anywhere
def gtsv(dl: Any, d: Any, du: Any, b: Any) -> Any:
    """Solves `a @ x = b`, with pivoting, for the tridiagonal `a` with these three diagonals.

    `dl` and `du` are one shorter than `d`, or as long, with `dl[0]` and `du[-1]` ignored. `b` is a
    vector or a matrix. Raises LinAlgError if `a` is singular.

    >>> mb.kernel(mb.sparse.gtsv)(np.ones(1), np.zeros(2), np.ones(1), np.array([3.0, 4.0]))
    array([4., 3.])
    """
    return sparse_routines.gtsv(dl, d, du, b)
