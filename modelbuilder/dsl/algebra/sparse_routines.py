"""Calls the routines of ir/sparse_routines.py, after the checks that make them safe."""

from typing import Any, NamedTuple

import numpy as np

from ...errors import BoundsError, LinAlgError, ShapeError, TraceError
from ...ir import dtypes, mlir, routines, structured, symbolic, trace
from ...ir.dtypes import I32, I64, DType
from ...ir.sparse_routines import Format
from ...ir.symbolic import Index, Shape
from ..arrays import creation
from ..core import operands
from ..core.values import Array, Tensor, as_index, as_size, describe, from_index

INDEX_NAMES = {"csr": ("indices", "indptr"), "coo": ("row", "col")}


class Pattern(NamedTuple):
    """Where a matrix has entries. It holds values, not arrays, so no write can undo its checks."""

    format: Format
    shape: tuple[Index, Index]
    nnz: Index
    dtype: DType
    values: tuple[mlir.Value, mlir.Value]
    region: trace.Region

    @staticmethod
    def of(format: Format, shape: Any, nnz: Index, first: Array, second: Array) -> "Pattern":
        dtype = I32 if first.dtype == second.dtype == I32 else I64
        values = (first.astype(dtype, copy=False).value, second.astype(dtype, copy=False).value)
        return Pattern(format, shape, nnz, dtype, values, trace.current().region)

    def arrays(self) -> list[Array]:
        trace.require_visible(self.region)
        sizes = (self.nnz, self.shape[0] + 1 if self.format == "csr" else self.nnz)
        found = [Tensor._of(x, (n,), self.dtype) for x, n in zip(self.values, sizes, strict=True)]
        for array in found:
            array._cell.read_only = "the indices of a sparse matrix"
        return list(found)

    def operands(self, data: Array) -> list[mlir.Value]:
        trace.require_visible(self.region)
        return [data.value, *self.values, *map(symbolic.to_value, self.shape)]


def require_fit(format: Format, shape: Shape, data: Array, first: Array, second: Array) -> None:
    """Makes sure that the three arrays of a matrix have the right types and lengths."""
    names = ("data", *INDEX_NAMES[format])
    for name, array in zip(names, (data, first, second), strict=True):
        if array.ndim != 1:
            raise ShapeError(f"a sparse matrix's {name} must have one axis, not {describe(array)}")
        if name != "data" and not dtypes.is_integer(array.dtype):
            raise TraceError(f"a sparse matrix's {name} must be integers, not {describe(array)}")
        wanted = shape[0] + 1 if name == "indptr" else data._shape[0]
        message = f"a sparse matrix's {name} has length {{}}, but should have {{}}"
        routines.require_equal(array._shape[0], wanted, ShapeError, message)


def check(pattern: Pattern) -> None:
    """Raises at run time unless every index is inside the matrix."""
    (first, second), (rows, columns) = pattern.arrays(), pattern.shape
    if pattern.format == "coo":
        _check_range(first, rows, "row")
        _check_range(second, columns, "column")
        return
    start, end = as_index(second[0]), as_index(second[-1])
    message = "indptr must go from 0 to at most the {} entries, but goes from {} to {}"
    routines.require(
        [start, -start, pattern.nnz - end], ShapeError, message, pattern.nnz, start, end
    )
    operands.require_all(second[:-1] <= second[1:], ShapeError, "indptr must never decrease")
    _check_range(first, columns, "column")


def _check_range(indices: Array, size: Index, what: str) -> None:
    # Read as unsigned, a negative index is the largest, so that one pass finds both mistakes.
    largest: Any = np.max(indices.astype(dtypes.unsigned(indices.dtype)), initial=0)
    index = as_index(largest.astype(indices.dtype))
    inside = (symbolic.to_reg(index) >= 0) & (symbolic.to_reg(index) < symbolic.to_reg(size))
    message = f"{what} index {{}} is out of bounds for a sparse matrix with {{}} {what}s"
    is_empty = symbolic.to_reg(indices._shape[0]).eq(0)
    routines.check(inside | is_empty, BoundsError, message, index, size)


def _call(name: str, sources: list[mlir.Value], shape: Shape, dtype: DType, **options: Any) -> Any:
    type_ = structured.tensor_type(shape, dtype)
    (value,) = routines.call_routine(f"sparse.{name}", sources, [type_], **options)
    return Tensor._of(value, shape, dtype)


def todense(pattern: Pattern, data: Array) -> Any:
    work = dtypes.widened(data.dtype)
    sources = pattern.operands(data.astype(work, copy=False))
    dense = _call(f"{pattern.format}_todense", sources, pattern.shape, work)
    return dense.astype(data.dtype, copy=False)


def product(pattern: Pattern, data: Array, x: Array, transpose: bool, dtype: DType) -> Any:
    """The matrix, or its transpose, times a vector or a matrix."""
    rows, inner = pattern.shape[::-1] if transpose else pattern.shape
    problem = (
        f"cannot multiply a sparse {dtypes.describe(data.dtype, (rows, inner))} by {describe(x)}"
    )
    if x.ndim not in (1, 2):
        raise ShapeError(problem, fix="The dense operand needs one or two axes.")
    message = routines.literal(problem) + ": the inner sizes {} and {} differ"
    routines.require_equal(inner, x._shape[0], ShapeError, message)
    work = dtypes.widened(dtype)
    if not (data.dtype.kind in "fc" and work.kind in "fc" and work == dtype):
        data = data.astype(dtype, copy=False).astype(work, copy=False)
    x = x.astype(dtype, copy=False).astype(work, copy=False)
    name = f"{pattern.format}_{'matvec' if x.ndim == 1 else 'matmat'}"
    sources, shape = [*pattern.operands(data), x.value], (rows, *x._shape[1:])
    return _call(name, sources, shape, work, transpose=transpose).astype(dtype, copy=False)


def fromdense(format: Format, dense: Any, nnz: Any, index_dtype: Any) -> tuple[Pattern, Array]:
    """The pattern and the data of a matrix's nonzeros, row by row, padded with zeros to `nnz`."""
    dense, size, index = operands.as_array(dense), as_size(nnz, "nnz"), np.dtype(index_dtype)
    if dense.ndim != 2:
        raise ShapeError(f"a sparse matrix has two axes, unlike {describe(dense)}")
    if index not in (I32, I64):
        raise TraceError(f"index_dtype must be int32 or int64, not {index}")
    rows, columns = dense._shape
    creation.new_shape(from_index(size), dense.dtype)
    for count in (rows, columns, size) if index == I32 else ():
        message = "{} is too large for int32 indices: pass index_dtype=np.int64"
        routines.require([np.iinfo(I32).max - count], ShapeError, message, count)
    count = as_index(np.count_nonzero(dense))
    message = "the matrix has {} nonzeros, which do not fit in nnz={}"
    routines.require([size - count], ShapeError, message, count, size)
    size = size * symbolic.minimum(rows * columns, 1)  # padding needs a place to point at
    work = dtypes.widened(dense.dtype)
    lengths = [(size, work), (size, index), (rows + 1 if format == "csr" else size, index)]
    data, first, second = routines.call_routine(
        f"sparse.{format}_fromdense",
        [dense.astype(work, copy=False).value, symbolic.to_value(size)],
        [structured.tensor_type((length,), dtype) for length, dtype in lengths],
    )
    pattern = Pattern(format, (rows, columns), size, index, (first, second), trace.current().region)
    return pattern, Tensor._of(data, (size,), work).astype(dense.dtype, copy=False)


def gtsv(dl: Any, d: Any, du: Any, b: Any) -> Any:
    """Solves a tridiagonal system. The routine gets three diagonals of equal length."""
    *diagonals, b = arrays = [operands.as_array(x) for x in (dl, d, du, b)]
    if any(x.ndim != 1 for x in diagonals) or b.ndim not in (1, 2):
        listed = ", ".join(map(describe, arrays))
        raise ShapeError(f"gtsv needs three vectors, and then a vector or a matrix, not {listed}")
    dtype = operands.result_type(*arrays)
    dtype = dtypes.F64 if dtype.kind in "biu" else dtypes.widened(dtype)
    dl, d, du, b = (x.astype(dtype, copy=False) for x in arrays)
    message = "gtsv got a diagonal of length {} and a right-hand side of length {}"
    n = routines.require_equal(d._shape[0], b._shape[0], ShapeError, message)
    parts = [_off_diagonal(dl, n, slice(1, None)), d, _off_diagonal(du, n, slice(None, -1))]
    parts.append(b if b.ndim == 2 else b[:, None])
    x = _call("gtsv2", [part.value for part in parts], parts[-1]._shape, dtype)
    # hipSPARSE has no `info`, so a zero pivot is told by what it leaves behind.
    ok = np.isfinite(x).all()
    for part in parts:
        ok |= ~np.isfinite(part).all()
    message = "the tridiagonal matrix is singular, or the solution overflows"
    operands.require_all(ok, LinAlgError, message)
    return x if b.ndim == 2 else x[:, 0]


def _off_diagonal(given: Array, n: Index, used: slice) -> Array:
    """`given` at length `n`, with a zero in the place that lies outside the matrix."""
    if given._shape[0] not in (n - 1, symbolic.relu(n - 1)):
        message = "gtsv got an off-diagonal of length {} for a diagonal of length {}"
        routines.require_equal(given._shape[0], n, ShapeError, message)
        given = given[used]
    result = creation.zeros(from_index(n), given.dtype)
    result[used] = given
    return result
