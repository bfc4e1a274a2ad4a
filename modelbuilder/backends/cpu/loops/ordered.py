"""Rules for scatters and scans, whose elements are taken in order."""

import functools
from contextlib import ExitStack
from typing import Any

import numpy as np

from ....fusion import formulas
from ....fusion.formulas import Lazy, Storage, axes, axis_indices
from ....fusion.indices import nest, to_i64, unravel
from ....fusion.lowering import is_cheap
from ....fusion.operations import Operation
from ....fusion.stages import Stage
from ....ir import combiners, dtypes, mlir, scf, symbolic
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm.lanes import Lanes
from ...llvm.pointers import Pointer
from ...llvm.scalars import compute
from . import partial_sums, pointwise, tasks
from .lowering import Lowering, rule

_RUN = 256  # updates that are computed at a time


def _combiner(name: str, dtype: dtypes.DType) -> Any:
    """A ufunc, by name, on registers that hold `dtype`."""
    held = dtypes.signless(dtype)
    return functools.partial(compute, Operation(combiners.for_ufunc(name, dtype).op, held, held))


@rule("mb.scatter")
def _scatter(
    lowering: Lowering, op: mlir.Operation, array: Lazy, positions: Lazy, updates: Lazy
) -> list[Any]:
    target = lowering.owned(array, strided=True) if len(op.results) else array
    storage, name = target.load.storage, mlir.attribute(op, "combine")
    positions, updates = (
        lowering.copy(x) if storage in x.node.storages else x for x in (positions, updates)
    )
    base, size = lowering.pointer(target, write=True), symbolic.product(target.shape)
    lowering.prepare(positions, updates)
    lowering.has_scalar_loops = True
    combine = None if name == "set" else _combiner(name, np.dtype(mlir.attribute(op, "dtype")))
    count = symbolic.product(positions.shape)
    flat = positions.reshaped((count,)), updates.reshaped((count,))
    if not target.is_contiguous:
        with nest(positions.shape) as point:
            at, value = (Lanes({})(x.at(point)) for x in (positions, updates))
            with scf.when(_is_below(at, size)):
                indices = unravel(symbolic.from_reg(at, low=0), target.shape)
                place = base + symbolic.dot(indices, target.strides)
                place[0] = combine(place[0], value) if combine else value
    elif flat[0] is None or flat[1] is None:
        with nest(positions.shape[:-1]) as row:
            rows = (
                Lazy(x.shape[-1:], x.at([*row, *axis_indices(1)])) for x in (positions, updates)
            )
            _scatter_run(base, size, combine, *rows)
    elif name == "add" and partial_sums.can_split(storage):
        work = count * (2 + formulas.cost(positions.node) // 4)
        with partial_sums.in_parts([storage], count, work) as (first, last):
            runs = (x.sliced((first,), (symbolic.relu(last - first),), (1,)) for x in flat if x)
            _scatter_run(storage.pointer + target.offset, size, combine, *runs)
    else:
        _scatter_run(base, size, combine, flat[0], flat[1])
    return [target] * len(op.results)


def _is_below(position: Reg, size: Index) -> Reg:
    is_below = position.bitcast(dtypes.U64) < to_i64(size).bitcast(dtypes.U64)
    return is_below.apply("llvm.intr.expect", True)


def _scatter_run(base: Pointer, size: Index, combine: Any, positions: Lazy, updates: Lazy) -> None:
    """The loop that stores is scalar, so what is costly is computed ahead of it, in vectors."""
    (count,), (axis,) = positions.shape, axes(1)
    with ExitStack() as stack:
        first = stack.enter_context(scf.loop(0, count, _RUN))
        length, sources = symbolic.minimum(_RUN, count - first), []
        for array in (positions, updates):
            if not is_cheap(array):
                room = stack.enter_context(tasks.scratch(array.dtype, _RUN))
                ahead = Lazy.over(Storage(array.dtype, (_RUN,), pointer=room, bias=first))
                stage = Stage(array.shape, ahead.load, array.node)
                pointwise.emit_row(stage, Lanes({}), first, length)
                array = ahead
            sources.append(array.node)
        with scf.loop(first, first + length) as i:
            at, value = map(Lanes({axis: i}), sources)
            with scf.when(_is_below(at, size)):
                base[at] = combine(base[at], value) if combine else value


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
