"""The nine sparse routines.

With FORMAT "csr" or "coo", and `matrix` standing for (data, indices, indptr) or (data, row, col):

    mb.sparse.FORMAT_todense    (*matrix, rows, columns) -> dense
    mb.sparse.FORMAT_fromdense  (dense, nnz) -> matrix
    mb.sparse.FORMAT_matvec     (*matrix, rows, columns, x) {transpose} -> y
    mb.sparse.FORMAT_matmat     (*matrix, rows, columns, x) {transpose} -> y
    mb.sparse.gtsv2             (dl, d, du, b) -> x

The checks come before the call, so a back end may trust that indices are in range and that `nnz` is
enough. Entries may be unsorted or repeated, and those past the end of `indptr` do not count. A
product is computed in the dtype of `x`, to which `data`, if it differs, is a float to be converted.
"""

from typing import Literal

from . import mlir, routines

Format = Literal["csr", "coo"]
FORMATS: tuple[Format, ...] = ("csr", "coo")


def keys(*operations: str) -> list[str]:
    """The keys in a back end's rule table for these operations, in both formats."""
    return [f"mb.sparse.{format}_{name}" for format in FORMATS for name in operations]


def format_of(op: mlir.Operation) -> Format:
    return "csr" if routines.rule_name(op).startswith("mb.sparse.csr") else "coo"
