"""Rules for scatters and scans, whose elements are taken in order."""

import functools
from typing import Any

import numpy as np

from ....fusion.formulas import Lazy, axes
from ....fusion.indices import nest, to_i64
from ....fusion.lowering import is_cheap
from ....fusion.operations import Operation
from ....ir import combiners, dtypes, mlir, scf, symbolic
from ....ir.symbolic import Index
from ...llvm.lanes import Lanes
from ...llvm.scalars import compute
from . import tasks
from .lowering import Lowering, rule


def _combiner(name: str, dtype: dtypes.DType) -> Any:
    """A ufunc, by name, on registers that hold `dtype`."""
    held = dtypes.signless(dtype)
    return functools.partial(compute, Operation(combiners.for_ufunc(name, dtype).op, held, held))


@rule("mb.scatter")
def _scatter(
    lowering: Lowering, op: mlir.Operation, array: Lazy, positions: Lazy, updates: Lazy
) -> list[Any]:
    target = lowering.owned(array) if len(op.results) else array
    storage, name = target.load.storage, mlir.attribute(op, "combine")
    # The loop below is scalar, so anything costly is computed beforehand, in vectors.
    positions, updates = (
        lowering.copy(x) if storage in x.node.storages else x for x in (positions, updates)
    )
    updates = updates if is_cheap(updates) else lowering.copy(updates)
    base = lowering.pointer(target, write=True)
    lowering.prepare(positions, updates)
    lowering.has_scalar_loops = True
    with nest(positions.shape) as point:
        place = Lanes(dict(zip(axes(len(point)), point, strict=True)))
        at, value = place(positions.node), place(updates.node)
        with scf.when(
            at.bitcast(dtypes.U64) < to_i64(symbolic.product(target.shape)).bitcast(dtypes.U64)
        ):
            if name != "set":
                value = _combiner(name, np.dtype(mlir.attribute(op, "dtype")))(base[at], value)
            base[at] = value
    return [target] * len(op.results)


@rule("mb.scan")
def _scan(lowering: Lowering, op: mlir.Operation, array: Lazy) -> list[Any]:
    axis, combine = (
        mlir.attribute(op, "axis"),
        _combiner(mlir.attribute(op, "combine"), array.dtype),
    )
    array = array if is_cheap(array) else lowering.copy(array)
    result, symbols = lowering.new(array.shape, array.dtype), axes(len(array.shape))
    lowering.prepare(array, result)
    lowering.has_scalar_loops = True
    outer, length, inner = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]

    def at(*point: Index) -> Lanes:
        return Lanes(dict(zip(symbols, point, strict=True)))

    with tasks.grid(outer, 3 * symbolic.product(array.shape)) as row, scf.when(to_i64(length) > 0):
        with nest(inner) as rest:
            at(*row, 0, *rest).store(result.load, at(*row, 0, *rest)(array.node))
        with scf.loop(1, length) as i, nest(inner) as rest:
            place = at(*row, i, *rest)
            place.store(
                result.load, combine(at(*row, i - 1, *rest)(result.node), place(array.node))
            )
    return [result]
