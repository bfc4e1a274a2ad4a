"""Cholesky, LU and the solvers for small static sizes, with a matrix in each vector lane.

On such sizes LAPACK's time goes on calls and on loops too short to vectorise. Here each operation
of the textbook algorithm serves a whole group of matrices, and each branch becomes a select.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from ....fusion.formulas import Lazy
from ....ir import dtypes, scf, symbolic
from ....ir.dtypes import I32
from ....ir.lapack_table import Call, Options
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm import unit
from ...llvm.pointers import Number, each, joined, parts
from ..interleaved import Group, Matrix
from ..loops import tasks
from ..loops.lowering import Lowering
from ..numbers import conjugate, divide, exchanged, magnitude, multiply_add, negative

_LARGEST_SIDE = 32  # beyond it, a group no longer fits in the nearest cache
_LARGEST_UNROLLED = 600  # in `_steps`; LLVM's time grows faster than the code

Matrices = dict[str, Matrix]


def _steps(call: Call) -> int:
    """A measure of the arithmetic for one matrix."""
    cores: Any = [call.shape(slot)[-2:] for slot in call.routine.operands]
    return int(min(cores[0]) * sum(map(math.prod, cores))) * (4 if call.dtype.kind == "c" else 1)


def _lanes(call: Call) -> int:
    full = unit.current().vector_bytes // dtypes.real_part(call.dtype).itemsize
    count = symbolic.upper_bound(symbolic.product(call.batch))
    return full if count is None else min(full, 1 << max(count - 1, 0).bit_length())


def covers(call: Call) -> bool:
    sides = (call.sizes[axis] for slot in call.routine.operands for axis in slot.axes)
    is_small = all(side in range(1, _LARGEST_SIDE + 1) for side in sides)
    if call.name not in _ALGORITHMS or not is_small:
        return False
    # With few lanes in use, LAPACK catches up sooner.
    return _lanes(call) >= 4 or _steps(call) <= _LARGEST_UNROLLED


def lower(lowering: Lowering, call: Call, operands: Sequence[Lazy]) -> list[Lazy]:
    inputs = [lowering.pointer(lowering.contiguous(operand)) for operand in operands]
    results = [lowering.new(call.shape(slot), slot.dtype(call.dtype)) for slot in call.results]
    outputs = list(map(lowering.pointer, results))
    count, lanes, steps = symbolic.product(call.batch), _lanes(call), _steps(call)
    groups = symbolic.ceildiv(count, lanes)
    with tasks.parallel(groups, groups * (steps + 50)) as share, ExitStack() as cleanup:
        group = Group(dtypes.real_part(call.dtype), lanes, steps <= _LARGEST_UNROLLED, cleanup)
        held: Matrices = {}
        sizes: Any = call.sizes
        for slot in dict.fromkeys([*call.routine.operands, *call.results]):
            rows, columns, *_ = [*(sizes[axis] for axis in slot.axes), 1, 1]
            held[slot.name] = group.matrix(rows, columns, slot.dtype(call.dtype))
        info = held.get("info") or group.matrix(1, 1)
        held["search"] = group.matrix(2, 1)  # the best pivot so far, and its row
        with scf.loop(*share) as number:
            group.move_to(number * lanes, count)
            for slot, array in zip(call.routine.operands, inputs, strict=True):
                group.load(array, held[slot.name])
            info[0, 0] = group.number(0)
            _ALGORITHMS[call.name](group, held, call.options)
            failed = _real(info[0, 0]).ne(0) & call.routine.fails
            for slot, array in zip(call.results, outputs, strict=True):
                if slot.element == "integer":
                    group.store(held[slot.name], array, lambda x: x.convert("arith.fptosi", I32))
                else:
                    group.store(held[slot.name], array, lambda x: failed.select(math.nan, x))
    return results


def _real(x: Number) -> Reg:
    return parts(x)[0]


def _note_failure(group: Group, info: Matrix, failed: Reg, column: Index) -> None:
    so_far = _real(info[0, 0])
    info[0, 0] = (failed & so_far.eq(0)).select(group.number(column + 1), so_far)


def _potrf(group: Group, held: Matrices, options: Options) -> None:
    a, zero = held["a"].transposed(not options["lower"]), group.number(0)
    n = a.shape[0]
    for k in group.range(0, n):
        pivot = _real(a[k, k])
        _note_failure(group, held["info"], ~(pivot > 0), k)
        root = pivot.apply("math.sqrt")
        a[k, k], scale = joined([root, zero][: a.part_count]), 1 / root
        for i in group.range(k + 1, n):
            a[i, k] = factor = each(scale.__mul__, a[i, k])
            a[k, i] = joined([zero] * a.part_count)
            for j in group.range(k + 1, i + 1):
                a[i, j] = multiply_add(negative(factor), conjugate(a[j, k]), a[i, j])


def _substitute(group: Group, a: Matrix, b: Matrix, is_unit: bool, conjugates: bool) -> None:
    """Solves the lower triangle of `a` for `b`, in place."""
    n, columns = b.shape
    for k in group.range(0, n):
        if not is_unit:
            pivot = conjugate(a[k, k], conjugates)
            for j in group.range(0, columns):
                b[k, j] = divide(b[k, j], pivot)
        for i in group.range(k + 1, n):
            _subtract_row(group, b, i, k, conjugate(a[i, k], conjugates), 0)


def _subtract_row(
    group: Group, a: Matrix, i: Index, k: Index, factor: Number, first: Index
) -> None:
    for j in group.range(first, a.shape[1]):
        a[i, j] = multiply_add(negative(factor), a[k, j], a[i, j])


def _trsm(group: Group, held: Matrices, options: Options) -> None:
    on_right = not options["left_side"]
    turned = options["trans_a"] != on_right
    is_upper = options["lower"] == turned
    a = held["a"].transposed(turned).reversed(is_upper)
    b = held["b"].transposed(on_right).reversed(is_upper)
    _substitute(group, a, b, options["unit_diagonal"], options["conj_a"])


def _pivot_row(group: Group, a: Matrix, k: Index, search: Matrix) -> Reg:
    """The first row from `k` on whose element in column `k` is largest."""
    search[0, 0], search[1, 0] = magnitude(a[k, k]), group.number(k)
    for i in group.range(k + 1, a.shape[0]):
        size, best = magnitude(a[i, k]), _real(search[0, 0])
        is_better = size > best
        search[0, 0] = is_better.select(size, best)
        search[1, 0] = is_better.select(group.number(i), search[1, 0])
    return _real(search[1, 0])


def _eliminate(group: Group, held: Matrices, options: Options) -> None:
    """LU with row exchanges. If there is a `b`, it is solved for L, and L is not kept."""
    a, b, rows = held["a"], held.get("b"), held.get("rows")
    m, n = a.shape
    for i in group.range(0, m) if rows else ():
        held["rows"][i, 0] = group.number(i)
    for k in group.range(0, min(m, n)):
        chosen = _pivot_row(group, a, k, held["search"])
        if "ipiv" in held:
            held["ipiv"][k, 0] = chosen + 1
        for i in group.range(k + 1, m):
            is_chosen = chosen.eq(group.number(i))
            for matrix in filter(None, (a, b, rows)):
                for j in group.range(k if b and matrix is a else 0, matrix.shape[1]):
                    matrix[k, j], matrix[i, j] = exchanged(is_chosen, matrix[k, j], matrix[i, j])
        is_zero = magnitude(a[k, k]).eq(0)
        _note_failure(group, held["info"], is_zero, k)
        # The whole column is then zero, and dividing by one leaves it so.
        pivot = each(lambda part: is_zero.select(1, part), a[k, k])  # noqa: B023
        for i in group.range(k + 1, m):
            a[i, k] = factor = divide(a[i, k], pivot)
            _subtract_row(group, a, i, k, factor, k + 1)
            if b:
                _subtract_row(group, b, i, k, factor, 0)
    if b:
        _substitute(group, a.reversed(), b.reversed(), is_unit=False, conjugates=False)


_ALGORITHMS: dict[str, Callable[[Group, Matrices, Options], None]] = {
    "potrf": _potrf, "trsm": _trsm, "getrf": _eliminate, "gesv": _eliminate,
}  # fmt: skip
