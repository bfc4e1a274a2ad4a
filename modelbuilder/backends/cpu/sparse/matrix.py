"""A sparse matrix in memory, and how its entries are shared among threads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ....ir import mlir, scf, symbolic
from ....ir.dtypes import I32
from ....ir.sparse_routines import format_of
from ....ir.symbolic import Index
from ...llvm.pointers import Pointer, call, variable
from ...llvm.unit import to_i64
from ..loops.lowering import Lowering


def index_at(array: Pointer, position: Index) -> Index:
    return symbolic.from_reg(array[position], low=0)


def clear(array: Pointer, count: Index) -> None:
    call("memset", [array, to_i64(0).cast(I32), count * array.dtype.itemsize], Pointer)


@dataclass(frozen=True)
class Matrix:
    is_csr: bool
    nnz: Index
    shape: tuple[Index, Index]
    data: Pointer
    first: Pointer  # indices, or row
    second: Pointer  # indptr, or col

    @staticmethod
    def of(lowering: Lowering, op: mlir.Operation, operands: Sequence[Any]) -> "Matrix":
        *arrays, rows, columns = operands
        pointers = map(lowering.pointer, [lowering.contiguous(array) for array in arrays])
        return Matrix(format_of(op) == "csr", arrays[0].shape[0], (rows, columns), *pointers)

    @property
    def steps(self) -> Index:
        """The length of a walk through the matrix: a step for each entry, and each row of CSR.

        Threads take equal parts of it, so that neither full rows nor empty ones unbalance them.
        """
        return self.nnz + self.shape[0] if self.is_csr else self.nnz

    def _first_row_from(self, step: Index) -> Index:
        low, high = variable(0), variable(to_i64(self.shape[0]))
        with scf.while_loop(lambda: low[0] < high[0]):
            middle = (low[0] + high[0]) >> 1
            is_before = to_i64(self.second[middle]) + middle < to_i64(step)
            low[0] = is_before.select(middle + 1, low[0])
            high[0] = is_before.select(high[0], middle)
        return index_at(low, 0)

    @contextmanager
    def rows(self, start: Index, stop: Index) -> Iterator[tuple[Index, Index, Index]]:
        """Loops over the CSR rows that begin in these steps. Yields each, and its entries' span."""
        with scf.loop(self._first_row_from(start), self._first_row_from(stop)) as row:
            yield row, index_at(self.second, row), index_at(self.second, row + 1)

    @contextmanager
    def entries(self, start: Index, stop: Index) -> Iterator[tuple[Any, Index, Index]]:
        """Loops over the entries of these steps. Yields each one's value, row and column."""
        if self.is_csr:
            with self.rows(start, stop) as (row, begin, end), scf.loop(begin, end) as k:
                yield self.data[k], row, index_at(self.first, k)
        else:
            with scf.loop(start, stop) as k:
                yield self.data[k], index_at(self.first, k), index_at(self.second, k)
