"""Rules that sort each row: with NumPy's own sorts, or in registers if the rows are short.

A sort may name the first and last place that it needs. The rest then has only to be partitioned.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ....fusion.formulas import Lazy, axis_indices, position
from ....ir import mlir, scf, symbolic
from ....ir.dtypes import F32, F64, I32, I64, DType
from ....ir.registers import Reg
from ....ir.symbolic import Index, Shape
from ...llvm.pointers import Pointer, call, variable
from ...llvm.unit import to_i64
from ..calling import linking
from ..loops import tasks
from ..loops.lowering import Lowering, rule
from . import networks

_ELEMENT_CYCLES = 20
_FEW, _ROUNDS = 512, 40  # partitioning stops at this size, or after this many rounds


@contextmanager
def _each_row(shape: Shape) -> Iterator[Index]:
    """Yields the position of a row's first element, if there is anything to sort."""
    rows, length = symbolic.product(shape[:-1]), shape[-1]
    with tasks.grid((rows,), rows * length * _ELEMENT_CYCLES) as (row,):  # noqa: SIM117
        with scf.when(to_i64(length) > 1):
            yield row * length


def _call(name: str, op: mlir.Operation, *arguments: Any) -> None:
    kind = "stable" if mlir.attribute(op, "stable") else "quick"
    symbol = linking.symbol("sort", name, kind, mlir.attribute(op, "dtype"))
    status = call(symbol, [*arguments, Pointer.null()], I32)
    tasks.check(status >= 0, "AllocationError", "there is no memory to sort in", (), mlir.where(op))


def _narrowed(
    items: Pointer, length: Index, places: Sequence[Index], key: Callable[[Reg], Reg]
) -> tuple[Pointer, Index]:
    """Partitions a row around pivots, and returns the start and size of what is left to sort.

    NumPy's selection needs the GIL. NaN and ties only waste a round here, and the sort orders them.
    """
    first, last = map(to_i64, places)
    start, stop, rounds = variable(0), variable(to_i64(length)), variable(_ROUNDS)
    with scf.while_loop(lambda: (stop[0] - start[0] > _FEW) & (rounds[0] > 0)):
        low, high = start[0], stop[0]
        a, b, c = (key(items[low + (high - low) * i / 4]) for i in (1, 2, 3))
        pivot = (a < b).select((b < c).select(b, a.maximum(c)), (a < c).select(a, b.maximum(c)))
        split = variable(low)
        with scf.loop(symbolic.from_reg(low), symbolic.from_reg(high)) as at:  # with no branch
            item = items[at]
            items[at], items[split[0]] = items[split[0]], item
            split[0] += (key(item) < pivot).cast(I64)
        is_before, is_after = split[0] <= first, split[0] > last
        start[0], stop[0] = is_before.select(split[0], low), is_after.select(split[0], high)
        rounds[0] = (split[0].ne(low) & (is_before | is_after)).select(rounds[0] - 1, 0)
    return items + start[0], symbolic.from_reg(stop[0] - start[0], low=0)


def _gains_from_pivots(dtype: DType, length: Index, places: Sequence[Index]) -> bool:
    is_plain = dtype.kind in "iu" or dtype in (F32, F64)
    return bool(places) and is_plain and not symbolic.is_nonnegative(_FEW - length)


@rule("mb.native.sort")
def _sort(lowering: Lowering, op: mlir.Operation, rows: Lazy, *places: Index) -> list[Any]:
    dtype = np.dtype(mlir.attribute(op, "dtype"))
    if networks.covers(rows.shape, dtype, mlir.attribute(op, "stable")):
        return [networks.sort(lowering, rows, dtype)]
    result = lowering.owned(rows)
    values = lowering.pointer(result, write=True)
    with _each_row(rows.shape) as start:
        part, size = values + start, rows.shape[-1]
        if _gains_from_pivots(dtype, size, places):
            lowering.has_scalar_loops = True
            part, size = _narrowed(part, size, places, lambda x: x.bitcast(dtype))
        _call("sort", op, part, size)
    return [result]


@rule("mb.native.argsort")
def _argsort(lowering: Lowering, op: mlir.Operation, rows: Lazy, *places: Index) -> list[Any]:
    rows, dtype = lowering.contiguous(rows), np.dtype(mlir.attribute(op, "dtype"))
    result = lowering.copy(Lazy(rows.shape, position(axis_indices(len(rows.shape))[-1])))
    values, order = lowering.pointer(rows), lowering.pointer(result, write=True)
    with _each_row(rows.shape) as start:
        row, part, size = values + start, order + start, rows.shape[-1]
        if _gains_from_pivots(dtype, size, places):
            lowering.has_scalar_loops = True
            _argsort_some(op, row, *_narrowed(part, size, places, lambda i: row[i].bitcast(dtype)))
        else:
            _call("argsort", op, row, part, size)
    return [result]


def _argsort_some(op: mlir.Operation, row: Pointer, indices: Pointer, size: Index) -> None:
    """Orders `indices` by their values. NumPy's routine takes only the indices from 0 upwards."""
    with tasks.scratch(row.dtype, size) as values, tasks.scratch(I64, size) as given:
        with scf.loop(0, size) as at:
            values[at], given[at], indices[at] = row[indices[at]], indices[at], to_i64(at)
        _call("argsort", op, values, indices, size)
        with scf.loop(0, size) as at:
            indices[at] = given[indices[at]]
