"""The derivatives of slices, reshapes, buffers, scatters and running totals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir import dtypes, mlir, nests, structured, symbolic
from ....ir.dtypes import I64
from ....ir.registers import Reg
from ...arrays import creation, elementwise
from ...core import operands
from ...core.values import Array, Tensor
from ...core.views import View
from ..activity import is_buffer
from ..sweep import Sweep, refusal, rule
from .functions import running_product_gradient
from .nests import Body


def _box(sweep: Sweep, op: mlir.Operation, array: Array, dynamic: Sequence[mlir.Value]) -> Any:
    """The part of `array` that a slicing op names."""
    view = array._view
    for axis, (offset, size, step) in enumerate(zip(*nests.box_of(op, dynamic), strict=True)):
        view = view.sliced(axis, sweep.forward.index(offset), sweep.forward.index(size), step)
    return array._viewed(view)


def place_of(sweep: Sweep, value: mlir.Value, indices: Sequence[mlir.Value] = ()) -> Any:
    """The gradient of an array, of a view of a buffer or of one element, to change in place."""
    op = mlir.producer(value)
    if op is not None and op.name == "memref.subview":
        array = _box(sweep, op, place_of(sweep, op.operands[0]), list(op.operands)[1:])
    elif op is not None and op.name == "memref.reinterpret_cast":
        (offset,), sizes, _ = nests.box_of(op, list(op.operands)[1:])
        view = View.whole(tuple(map(sweep.forward.index, sizes)), sweep.forward.index(offset))
        array = sweep.total(op.operands[0])._viewed(view)
    else:
        array = sweep.total(value)
    for index in indices:
        array = array._viewed(array._view.indexed(0, sweep.forward.index(index)))
    return array


def cleared(place: Array) -> Any:
    """What `place` holds. It is left with zeros, since its old contents were overwritten."""
    gradient = place.copy() if place.ndim else place[()]
    place[...] = 0
    return gradient


def accumulate(place: Array, gradient: Any) -> None:
    place[...] = operands.scalar_if_no_axes(place) + gradient


@rule("tensor.extract", "memref.load", "bufferization.to_tensor")
def _read(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    if isinstance(sweep, Body):
        sweep.add_at(op, gradient)
    else:
        accumulate(place_of(sweep, op.operands[0], list(op.operands)[1:]), gradient)


@rule("memref.store", "bufferization.materialize_in_destination")
def _write(sweep: Sweep, op: mlir.Operation) -> None:
    source, target, *indices = op.operands
    sweep.add(source, cleared(place_of(sweep, target, indices)))


@rule("tensor.extract_slice")
def _slice(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    source, *dynamic = op.operands
    accumulate(_box(sweep, op, sweep.total(source), dynamic), gradient)


@rule("tensor.insert", "tensor.insert_slice")
def _insert(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    source, target, *dynamic = op.operands
    place = rest = operands.as_array(gradient)
    if op.name == "tensor.insert_slice":
        place = _box(sweep, op, rest, dynamic)
    for index in dynamic if op.name == "tensor.insert" else ():
        place = place._viewed(place._view.indexed(0, sweep.forward.index(index)))
    sweep.add(source, cleared(place) if target in sweep.active else place)
    sweep.add(target, rest)


@rule("bufferization.to_buffer", "tensor.cast", "vector.broadcast")
def _same(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    sweep.add(op.operands[0], gradient)


@rule("memref.alloca", "memref.alloc", "mb.growable", "mb.reserve")
def _allocate(sweep: Sweep, op: mlir.Operation, *gradients: Any) -> None:
    """New memory has no contents that came from anywhere."""


@rule("tensor.reshape", "vector.shape_cast")
def _reshape(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    shape, dtype = sweep.shape(op.operands[0]), dtypes.dtype_of(op.result.type)
    tensor = structured.reshape(operands.as_array(gradient)._tensor(), shape, dtype)
    sweep.add(op.operands[0], Tensor._of(tensor, shape, dtype))


@rule("mb.scan")
def _scan(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    source, axis = op.operands[0], mlir.attribute(op, "axis")
    if mlir.attribute(op, "combine") == "add":
        sweep.add(source, np.flip(np.cumsum(np.flip(gradient, axis), axis), axis))
    else:
        x, y = sweep.primal(source), sweep.primal(op.result)
        sweep.add(source, running_product_gradient(gradient, y, x, axis))


@rule("mb.compress")
def _compress(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    source, mask, axis = op.operands[0], sweep.primal(op.operands[1]), mlir.attribute(op, "axis")
    padded = np.pad(gradient, [(int(i == axis), 0) for i in range(gradient.ndim)])
    places = np.where(mask, mask.cumsum().reshape(mask.shape), 0)
    sweep.add(source, np.take(padded, places, axis))


def _gather(array: Any, positions: Any, outside: Any) -> Any:
    """The elements at flat `positions`, or `outside` where a scatter would skip those."""
    flat, size = np.ravel(array.copy()), array.size
    inside = (positions >= 0) & (positions < size)
    source = flat._tensor()  # type: ignore[attr-defined]

    def element(position: Reg) -> Reg:
        return structured.extract(source, [symbolic.from_reg(position)], array.dtype)

    found = elementwise.pointwise(element, [np.where(inside, positions, 0)], [I64], array.dtype)
    return np.where(inside, found, outside)


def _scattered(array: Any, positions: Any, updates: Any, combine: str) -> Any:
    filled = creation.full(positions.shape, updates, array.dtype)
    array._cell.scatter(array._view, positions._tensor(), filled._tensor(), combine)
    return array


@rule("mb.scatter")
def _scatter(sweep: Sweep, op: mlir.Operation, *gradients: Any) -> None:
    target, places, updates = op.operands
    combine, at = mlir.attribute(op, "combine"), sweep.primal(places)
    total = sweep.total(target) if is_buffer(target) else operands.as_array(gradients[0])
    if combine == "set":
        if updates in sweep.active:  # of several writes to one place, only the last counts
            order = creation.arange(at.size).reshape(at.shape)
            last = _scattered(creation.full(total.shape, -1), at, order, "set")
            sweep.add(updates, np.where(_gather(last, at, -1) == order, _gather(total, at, 0), 0))
        _scattered(total, at, 0, "set")
    elif combine == "add":
        sweep.add(updates, _gather(total, at, 0))
    elif combine == "multiply" or is_buffer(target):
        where = " in a loop or branch" if is_buffer(target) else ""
        raise refusal(op, f"np.{combine}.at{where}")
    else:  # an extreme shares its gradient among all that equal it
        result = sweep.primal(op.result)
        stays = sweep.primal(target) == result
        wins = sweep.primal(updates) == _gather(result, at, 0)
        share = total / _scattered(stays.astype(total.dtype), at, wins, "add")
        sweep.add(updates, np.where(wins, _gather(share, at, 0), 0))
        total = np.where(stays, share, 0)
    if not is_buffer(target):
        sweep.add(target, total)
