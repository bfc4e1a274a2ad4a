"""A sparse matrix, or its transpose, times a dense vector or matrix."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ....ir import mlir, scf, symbolic
from ....ir.sparse_routines import keys
from ....ir.symbolic import Index
from ...llvm.pointers import Number, Pointer, each, joined, number, parts
from ...llvm.unit import to_i64
from ..loops import tasks
from ..loops.lowering import Lowering, rule
from ..numbers import converted, fold, multiply_add
from .matrix import Matrix, clear, index_at
from .rows import Piece, across

_BLOCK = 512  # entries that are summed before their total joins the row's, for accuracy
_AHEAD = 16  # entries by which the fetch of a dense row leads its use
_LINE = 64
_CHAINS = 4
_ENTRIES_PER_COPY = 4  # for each row of the result, to make a thread's own copy of it pay


@rule(*keys("matvec", "matmat"))
def _product(lowering: Lowering, op: mlir.Operation, *operands: Any) -> list[Any]:
    *arrays, dense = operands
    dense, transpose = lowering.contiguous(dense), mlir.attribute(op, "transpose")
    matrix = Matrix.of(lowering, op, arrays)
    result = lowering.new((matrix.shape[transpose], *dense.shape[1:]), dense.dtype)
    if 0 not in result.shape:
        x, y = lowering.pointer(dense), lowering.pointer(result, write=True)
        width = symbolic.product(dense.shape[1:])
        if matrix.is_csr and not transpose:
            _gather(matrix, x, y, width)
        else:
            _scatter(matrix, x, y, width, transpose)
    return [result]


def _work(matrix: Matrix, width: Index) -> Index:
    return matrix.steps * (2 + width // 4)


def _gather(matrix: Matrix, x: Pointer, y: Pointer, width: Index) -> None:
    """Each row of the result is summed in registers, and stored once."""

    def add_entry(k: Index, totals: list[Number], pieces: Sequence[Piece]) -> list[Number]:
        value, row = converted(matrix.data[k], x.dtype), x + index_at(matrix.first, k) * width
        if pieces[0].lanes:
            later = symbolic.from_reg(to_i64(k + _AHEAD).minimum(to_i64(matrix.nnz - 1)))
            wanted = x + (index_at(matrix.first, later) * width + pieces[0].start)
            size = sum(piece.lanes for piece in pieces) * x.dtype.itemsize
            for offset in range(0, size + _LINE - 1, _LINE):
                (wanted + min(offset, size - 1) // x.dtype.itemsize).prefetch()
        return [multiply_add(value, p.load(row), t) for p, t in zip(pieces, totals, strict=True)]

    def sum_row(pieces: Sequence[Piece]) -> None:
        shapes = [(piece.lanes,) if piece.lanes else () for piece in pieces]
        zero = number(0, x.dtype)
        zeros = [joined([part.broadcast(shape) for part in parts(zero)]) for shape in shapes]

        def add_several(k: Index, chains: list[Number]) -> list[Number]:
            return [add_entry(k + i, [total], pieces)[0] for i, total in enumerate(chains)]

        def add_block(k: Index, totals: list[Number]) -> list[Number]:
            stop = symbolic.from_reg(to_i64(k + _BLOCK).minimum(to_i64(end)))
            sums = zeros
            if not pieces[0].lanes:  # one scalar sum would wait for each of its own additions
                first, k = k, symbolic.from_reg(to_i64(stop) - (to_i64(stop - k) & (_CHAINS - 1)))
                chains = fold((first, k, _CHAINS), zeros * _CHAINS, add_several)
                sums = [functools.reduce(functools.partial(each, operator.add), chains)]
            sums = fold((k, stop, 1), sums, lambda k, sums: add_entry(k, sums, pieces))
            return [each(operator.add, *pair) for pair in zip(totals, sums, strict=True)]

        for piece, total in zip(pieces, fold((begin, end, _BLOCK), zeros, add_block), strict=True):
            piece.store(y + row * width, total)

    with (
        tasks.parallel(matrix.steps, _work(matrix, width)) as share,
        matrix.rows(*share) as (row, begin, end),
    ):
        across(width, x.dtype, sum_row)


def _scatter(matrix: Matrix, x: Pointer, y: Pointer, width: Index, transpose: bool) -> None:
    """Any entry may add to any row, so each thread fills its own copy of the result."""
    height, work = matrix.shape[transpose], _work(matrix, width)
    size = height * width
    count: Index = 1
    if tasks.is_worth_threads(work):
        most = to_i64(matrix.nnz // (_ENTRIES_PER_COPY * height + 1))
        count = symbolic.from_reg(most.minimum(to_i64(tasks.thread_count())).maximum(1), low=1)

    def add_entry(pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            piece.store(target, multiply_add(factor, piece.load(source), piece.load(target)))

    def add_copy(pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            piece.store(y, each(operator.add, piece.load(y), piece.load(copies + other * size)))

    with tasks.scratch(y.dtype, count - 1, size) as copies:
        with tasks.parallel(count, work) as share, scf.loop(*share) as part:
            address = to_i64(part).eq(0).select(y.address, (copies + (part - 1) * size).address)
            mine = Pointer.at(address, y.dtype)
            clear(mine, size)
            span = (matrix.steps * (part + edge) // count for edge in (0, 1))
            with matrix.entries(*span) as (value, row, column):
                row, column = (column, row) if transpose else (row, column)
                factor = converted(value, x.dtype)
                source, target = x + column * width, mine + row * width
                across(width, x.dtype, add_entry)
        with scf.loop(0, count - 1) as other:
            across(size, x.dtype, add_copy)
