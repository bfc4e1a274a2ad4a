"""Between dense and sparse matrices."""

import functools
import operator
from typing import Any

from ....fusion.formulas import Constant, Lazy
from ....ir import dtypes, mlir, scf
from ....ir.sparse_routines import format_of, keys
from ....ir.symbolic import Index
from ...llvm.pointers import each, parts, variable
from ...llvm.unit import to_i64
from ..loops import tasks
from ..loops.lowering import Lowering, rule
from .matrix import Matrix, clear


@rule(*keys("todense"))
def _todense(lowering: Lowering, op: mlir.Operation, *operands: Any) -> list[Any]:
    matrix = Matrix.of(lowering, op, operands)
    result = lowering.copy(Lazy(matrix.shape, Constant(matrix.data.dtype, number=0)))
    dense = lowering.pointer(result, write=True)
    # Only in CSR do different threads have different rows.
    work = 4 * matrix.steps if matrix.is_csr else 0
    with tasks.parallel(matrix.steps, work) as share, matrix.entries(*share) as (x, row, column):
        place = dense + (row * matrix.shape[1] + column)
        place.store(each(operator.add, place.load(), x))
    return [result]


@rule(*keys("fromdense"))
def _fromdense(lowering: Lowering, op: mlir.Operation, array: Lazy, nnz: Index) -> list[Any]:
    (rows, columns), is_csr = array.shape, format_of(op) == "csr"
    lengths = [nnz, nnz, rows + 1 if is_csr else nnz]
    pairs = zip(lengths, op.results, strict=True)
    results = [lowering.new((length,), dtypes.dtype_of(x.type)) for length, x in pairs]
    dense = lowering.pointer(lowering.contiguous(array))
    data, first, second = pointers = [lowering.pointer(x, write=True) for x in results]
    for pointer, length in zip(pointers, lengths, strict=True):
        clear(pointer, length)
    count = variable(0)
    with scf.loop(0, rows) as row:
        with scf.loop(0, columns) as column:
            value, k = dense[row * columns + column], count[0]
            is_nonzero = functools.reduce(operator.or_, [part.ne(0) for part in parts(value)])
            with scf.when(is_nonzero & (k < to_i64(nnz))):
                data[k], first[k], count[0] = value, column if is_csr else row, k + 1
                if not is_csr:
                    second[k] = column
        if is_csr:
            second[row + 1] = count[0].cast(second.dtype)
    return results
