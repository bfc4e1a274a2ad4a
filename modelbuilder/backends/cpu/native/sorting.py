"""Rules that sort each row: with NumPy's own sorts, or in registers if the rows are short."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ....fusion.formulas import Lazy, axis_indices, position
from ....ir import mlir, scf, symbolic
from ....ir.dtypes import I32
from ....ir.symbolic import Index, Shape
from ...llvm.pointers import Pointer, call
from ...llvm.unit import to_i64
from ..calling import linking
from ..loops import tasks
from ..loops.lowering import Lowering, rule
from . import networks

_ELEMENT_CYCLES = 20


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


@rule("mb.native.sort")
def _sort(lowering: Lowering, op: mlir.Operation, rows: Lazy) -> list[Any]:
    dtype = np.dtype(mlir.attribute(op, "dtype"))
    if networks.covers(rows.shape, dtype, mlir.attribute(op, "stable")):
        return [networks.sort(lowering, rows, dtype)]
    result = lowering.owned(rows)
    values = lowering.pointer(result, write=True)
    with _each_row(rows.shape) as start:
        _call("sort", op, values + start, rows.shape[-1])
    return [result]


@rule("mb.native.argsort")
def _argsort(lowering: Lowering, op: mlir.Operation, rows: Lazy) -> list[Any]:
    rows = lowering.contiguous(rows)
    result = lowering.copy(Lazy(rows.shape, position(axis_indices(len(rows.shape))[-1])))
    values, order = lowering.pointer(rows), lowering.pointer(result, write=True)
    with _each_row(rows.shape) as start:
        _call("argsort", op, values + start, order + start, rows.shape[-1])
    return [result]
