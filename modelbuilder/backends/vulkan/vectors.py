"""Rules for the vector dialect. A vector is a NumPy array of scalar registers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...ir import dtypes, mlir, nests, scf
from ...ir.registers import Reg
from ..interpreter import machine
from . import formats
from .memory import Array, Lanes, Position, lanes
from .scalars import compute
from .thread import RULES, Thread, integer, position, rule

# These only move lanes around, which the interpreter's rules do to arrays of anything.
for _name in ("shape_cast", "transpose", "extract_strided_slice"):
    RULES[f"vector.{_name}"] = machine.RULES[f"vector.{_name}"]


@rule("vector.broadcast")
def _broadcast(thread: Thread, op: mlir.Operation, value: Any) -> list[Any]:
    return [np.broadcast_to(np.array(value, object), op.result.type.shape)]


@rule("vector.step")
def _step(thread: Thread, op: mlir.Operation) -> list[Any]:
    return [lanes(op.result.type.shape, lambda lane: integer(lane[0]))]


def _place(op: mlir.Operation, dynamic: Sequence[Reg]) -> Any:
    return nests.merged(mlir.attribute(op, "static_position"), iter(position(dynamic)))


def _spilled(thread: Thread, op: mlir.Operation, vector: Lanes) -> Array:
    """The vector in memory, where a position need not be static."""
    array = thread.private(vector.shape, dtypes.dtype_of(op.result.type))
    array.write((), vector)
    return array


@rule("vector.extract")
def _extract(thread: Thread, op: mlir.Operation, vector: Lanes, *dynamic: Reg) -> list[Any]:
    at = _place(op, dynamic)
    return [_spilled(thread, op, vector).read(at) if dynamic else vector[at]]


@rule("vector.insert")
def _insert(thread: Thread, op: mlir.Operation, value: Any, vector: Lanes, *dynamic: Reg) -> Any:
    array = _spilled(thread, op, vector)
    array.write(_place(op, dynamic), value)
    return [array.read()]


def _combiner(op: mlir.Operation) -> Callable[[Reg, Reg], Reg]:
    return functools.partial(compute, nests.vector_combiner(op), dtypes.dtype_of(op.result.type))


def _multiply(op: mlir.Operation, a: Reg, b: Reg) -> Reg:
    dtype = dtypes.dtype_of(op.result.type)
    a, b = (x.cast(formats.in_register(dtype)) for x in (a, b))
    return compute("arith.mulf" if a.kind == "f" else "arith.muli", dtype, a, b)


@rule("vector.multi_reduction")
def _multi_reduction(thread: Thread, op: mlir.Operation, vector: Lanes, start: Any) -> list[Any]:
    reduced, starts = mlir.attribute(op, "reduction_dims"), np.array(start, object)
    terms = np.moveaxis(vector, reduced, range(-len(reduced), 0))
    combine = _combiner(op)
    return [lanes(starts.shape, lambda at: functools.reduce(combine, terms[at].flat, starts[at]))]


@rule("vector.reduction")
def _reduction(thread: Thread, op: mlir.Operation, vector: Lanes, *start: Reg) -> list[Any]:
    return [functools.reduce(_combiner(op), [*start, *vector])]


@rule("vector.contract")
def _contract(thread: Thread, op: mlir.Operation, lhs: Lanes, rhs: Lanes, start: Any) -> list[Any]:
    maps = [[x.position for x in one.results] for one in mlir.attribute(op, "indexing_maps")]
    extents = dict(zip(maps[0] + maps[1], lhs.shape + rhs.shape, strict=True))
    totals, combine = np.array(start, object), _combiner(op)
    for point in np.ndindex(*(extents[loop] for loop in sorted(extents))):
        left, right, kept = (tuple(point[loop] for loop in loops) for loops in maps)
        totals[kept] = combine(totals[kept], _multiply(op, lhs[left], rhs[right]))
    return [totals[()]]


@rule("vector.outerproduct")
def _outerproduct(thread: Thread, op: mlir.Operation, lhs: Lanes, rhs: Any, *start: Lanes) -> Any:
    def element(lane: tuple[int, ...]) -> Reg:
        product = _multiply(op, lhs[lane[0]], np.array(rhs, object)[lane[1:]])
        return _combiner(op)(start[0][lane], product) if start else product

    return [lanes(op.result.type.shape, element)]


def _window(
    op: mlir.Operation, array: Array, start: Sequence[Reg], shape: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Position, Reg | None]]:
    """Each lane of a transfer, its position, and whether that is inside, unless promised."""
    nests.require_plain_transfer(op)
    leading, origin = len(start) - len(shape), position(start)
    promised = mlir.attribute(op, "in_bounds", [True] * len(shape))
    rooms = {
        axis: integer(array.sizes[leading + axis]) - start[leading + axis]
        for axis, is_inside in enumerate(promised)
        if not is_inside
    }
    for lane in np.ndindex(*shape):
        at = [first + step for first, step in zip(origin, (0,) * leading + lane, strict=True)]
        fits = [room > lane[axis] for axis, room in rooms.items()]
        yield lane, at, functools.reduce(Reg.__and__, fits) if fits else None


@rule("vector.transfer_read", "vector.load")
def _read(thread: Thread, op: mlir.Operation, array: Array, *rest: Reg) -> list[Any]:
    rank = op.operands[0].type.rank
    vector, padding = np.empty(op.result.type.shape, object), rest[rank:]
    for lane, at, is_inside in _window(op, array, rest[:rank], vector.shape):
        if is_inside is None:
            vector[lane] = array.load(at)
        else:
            load = functools.partial(lambda at: [array.load(at)], at)
            (vector[lane],) = scf.choose(is_inside, load, lambda: padding, padding)
    return [vector]


@rule("vector.transfer_write", "vector.store")
def _write(thread: Thread, op: mlir.Operation, vector: Lanes, array: Array, *start: Reg) -> Any:
    target = thread.copy_of(array) if len(op.results) else array
    for lane, at, is_inside in _window(op, array, start, vector.shape):
        with nullcontext() if is_inside is None else scf.when(is_inside):
            target.write(at, vector[lane])
    return [target.frozen()] * len(op.results)
