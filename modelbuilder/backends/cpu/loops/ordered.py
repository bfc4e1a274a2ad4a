"""Rules for scatters and scans, whose elements are taken in order."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from ....fusion import formulas
from ....fusion.formulas import (
    Apply,
    Lazy,
    Node,
    Position,
    Storage,
    axes,
    axis_indices,
    load,
    stride_of,
)
from ....fusion.indices import nest, to_i64, unravel
from ....fusion.lowering import is_cheap
from ....fusion.operations import Operation
from ....fusion.stages import Stage
from ....ir import combiners, dtypes, mlir, scf, symbolic
from ....ir.registers import Reg
from ....ir.symbolic import Index, Symbol
from ...llvm.lanes import Lanes
from ...llvm.pointers import Pointer
from ...llvm.scalars import compute
from . import partials, pointwise, tasks
from .lowering import Lowering, rule

_RUN = 256  # updates that are computed at a time
_SHORT_ROW = 7


def _combiner(name: str, dtype: dtypes.DType) -> Operation:
    """A ufunc, by name, on registers that hold `dtype`."""
    held = dtypes.signless(dtype)
    return Operation(combiners.for_ufunc(name, dtype).op, held, held)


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
    if _is_in_rows(positions):
        _scatter_rows(target, base, combine, positions, updates)
    elif not target.is_contiguous:
        _scatter_each(target, base, combine, positions, updates)
    elif flat[0] is None or flat[1] is None:
        with nest(positions.shape[:-1]) as row:
            rows = (
                Lazy(x.shape[-1:], x.at([*row, *axis_indices(1)])) for x in (positions, updates)
            )
            _scatter_run(base, size, combine, *rows)
    elif name == "add" and partials.can_sum(storage):
        work = count * (2 + formulas.cost(positions.node) // 4)
        with partials.in_parts([partials.Sum((storage,))], count, work) as (first, last):
            runs = (x.sliced((first,), (symbolic.relu(last - first),), (1,)) for x in flat if x)
            _scatter_run(storage.pointer + target.offset, size, combine, *runs)
    else:
        _scatter_run(base, size, combine, flat[0], flat[1])
    return [target] * len(op.results)


def _scatter_each(
    target: Lazy, base: Pointer, combine: Operation | None, positions: Lazy, updates: Lazy
) -> None:
    with nest(positions.shape) as point:
        at, value = (Lanes({})(x.at(point)) for x in (positions, updates))
        with scf.when(_is_below(at, symbolic.product(target.shape))):
            indices = unravel(symbolic.from_reg(at, low=0), target.shape)
            place = base + symbolic.dot(indices, target.strides)
            place[0] = compute(combine, place[0], value) if combine else value


def _step_along(node: Node, axis: Symbol) -> Index | None:
    """How much an integer grows with each step along `axis`, if that is always the same."""
    if axis not in node.axes:
        return 0
    if isinstance(node, Position):
        return stride_of(node.index, axis)
    is_sum = isinstance(node, Apply) and node.operation.name in ("arith.addi", "arith.index_cast")
    if not is_sum or any(x.dtype != dtypes.I64 for x in (node, *node.inputs)):
        return None
    steps = [_step_along(x, axis) for x in node.inputs]
    return None if None in steps else sum(steps)  # type: ignore[arg-type]


def _is_in_rows(positions: Lazy) -> bool:
    """Whether the last axis lists neighbouring places, and enough of them for vectors."""
    if not positions.shape or symbolic.is_nonnegative(_SHORT_ROW - positions.shape[-1]):
        return False
    return _step_along(positions.node, axes(len(positions.shape))[-1]) == 1


def _scatter_rows(
    target: Lazy, base: Pointer, combine: Operation | None, positions: Lazy, updates: Lazy
) -> None:
    """Updates a row at a time, as in `x[indices] = rows`."""
    target = target.reshaped((symbolic.product(target.shape),)) or target
    (length,), (along,) = positions.shape[-1:], axis_indices(1)
    with nest(positions.shape[:-1]) as outer:
        places, row = (Lazy((length,), x.at([*outer, along])) for x in (positions, updates))
        first = Lanes({})(places.at([0]))
        indices = unravel(symbolic.from_reg(first.maximum(0), low=0), target.shape)
        is_inside = _is_below(first, symbolic.product(target.shape))
        is_inside &= to_i64(target.shape[-1] - length - indices[-1]) >= 0
        with scf.when(is_inside):
            start = base + symbolic.dot(indices, target.strides)
            place = load(Storage(row.dtype, (length,), pointer=start), along * target.strides[-1])
            value = formulas.apply(combine, place, row.node) if combine else row.node
            pointwise.emit(Stage((length,), place, value), Lanes({}))
        with scf.when(~is_inside):
            _scatter_each(target, base, combine, places, row)


def _is_below(position: Reg, size: Index) -> Reg:
    is_below = position.bitcast(dtypes.U64) < to_i64(size).bitcast(dtypes.U64)
    return is_below.apply("llvm.intr.expect", True)


def _scatter_run(
    base: Pointer, size: Index, combine: Operation | None, positions: Lazy, updates: Lazy
) -> None:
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
                base[at] = compute(combine, base[at], value) if combine else value


@rule("mb.scan")
def _scan(lowering: Lowering, op: mlir.Operation, array: Lazy) -> list[Any]:
    axis = mlir.attribute(op, "axis")
    combine = _combiner(mlir.attribute(op, "combine"), array.dtype)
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
            before = at(*row, i - 1, *rest)(result.node)
            place.store(result.load, compute(combine, before, place(array.node)))
    return [result]
