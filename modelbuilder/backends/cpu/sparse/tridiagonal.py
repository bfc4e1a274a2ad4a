"""A tridiagonal solve: elimination with partial pivoting, on all right-hand sides at once."""

import functools
from collections.abc import Sequence
from typing import Any

from ....fusion.formulas import Lazy
from ....ir import mlir, scf, symbolic
from ....ir.symbolic import Index
from ...llvm.pointers import Pointer, number, variable
from ...llvm.unit import to_i64
from ..loops import tasks
from ..loops.lowering import Lowering, rule
from ..numbers import divide, exchanged, magnitude, multiply_add, negative
from .rows import Piece, across


@rule("mb.sparse.gtsv2")
def _gtsv(lowering: Lowering, op: mlir.Operation, *operands: Lazy) -> list[Any]:
    *diagonals, result = *map(lowering.contiguous, operands[:3]), lowering.copy(operands[3])
    n, width = result.shape
    if 0 not in result.shape:
        dl, d, du = map(lowering.pointer, diagonals)
        x = lowering.pointer(result, write=True)
        with tasks.scratch(x.dtype, n, 3) as upper, scf.when(to_i64(n) > 0):
            _eliminate(dl, d, du, upper, x, n, width)
            _substitute(upper, x, n, width)
    return [result]


def _eliminate(
    dl: Pointer, d: Pointer, du: Pointer, upper: Pointer, x: Pointer, n: Index, width: Index
) -> None:
    """Leaves three diagonals of a triangular matrix in `upper`, and does the same to `x`."""
    zero, pending = number(0, x.dtype), [variable(array[0], x.dtype) for array in (d, du)]

    def update(pieces: Sequence[Piece]) -> None:
        here, below = x + i * width, x + (i + 1) * width
        for piece in pieces:
            top, bottom = exchanged(swap, piece.load(here), piece.load(below))
            piece.store(here, top)
            piece.store(below, multiply_add(factor, top, bottom))

    with scf.loop(0, n - 1) as i:
        above, under = [pending[0][0], pending[1][0], zero], [dl[i + 1], d[i + 1], du[i + 1]]
        swap = magnitude(above[0]) < magnitude(under[0])
        pivots, others = zip(*map(functools.partial(exchanged, swap), above, under), strict=True)
        factor = negative(divide(others[0], pivots[0]))
        for column, pivot in enumerate(pivots):
            upper[3 * i + column] = pivot
        for slot, pivot, other in zip(pending, pivots[1:], others[1:], strict=True):
            slot[0] = multiply_add(factor, pivot, other)
        across(width, x.dtype, update)
    for column, last in enumerate([pending[0][0], zero, zero]):
        upper[3 * (n - 1) + column] = last


def _substitute(upper: Pointer, x: Pointer, n: Index, width: Index) -> None:
    def solve(pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            rest = piece.load(x + i * width)
            for step in (2, 1):  # past the last row, the coefficient is zero
                known = piece.load(x + symbolic.minimum(i + step, n - 1) * width)
                rest = multiply_add(negative(upper[3 * i + step]), known, rest)
            piece.store(x + i * width, divide(rest, upper[3 * i]))

    with scf.loop(0, n) as counter:
        i = n - 1 - counter
        across(width, x.dtype, solve)
