"""Rules for scans, selections and scatters, whose elements depend on each other.

Long ones are cut into parts, whose number depends only on their size. So results are repeatable,
but floats may be added in another order than NumPy's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...fusion.formulas import Lazy, apply, axes
from ...fusion.indices import to_i64, unravel
from ...fusion.lowering import is_cheap
from ...fusion.operations import Operation, identity
from ...fusion.rules.arrays import reshaped
from ...ir import combiners, dtypes, gpu, mlir, scf, symbolic
from ...ir.dtypes import BOOL, I32, I64, U64, DType
from ...ir.symbolic import Index, ceildiv, is_nonnegative, maximum, minimum, product
from ...ir.trace import emit
from .memory import Memory, Place
from .numbers import compute, number
from .target import Lowering, rule

_RUN = 256  # elements that are not worth cutting up
_LONGEST_RUN = 2**13  # of one thread in one launch; drivers take a much longer one for a hang
_MOST_PARTS, _MANY_ROWS = 4096, 1024
_PARTIAL_ELEMENTS = 2**22  # in all the copies of a scatter's target


def _combiner(op: mlir.Operation, dtype: DType) -> Operation:
    held = dtypes.signless(dtype)
    return Operation(combiners.for_ufunc(mlir.attribute(op, "combine"), dtype).op, held, held)


def _at(lowering: Lowering, *indices: Index) -> Place:
    return lowering.device.place.moved(dict(zip(axes(len(indices)), indices, strict=True)))


@rule("mb.scan")
def _scan(lowering: Lowering, op: mlir.Operation, array: Lazy) -> list[Any]:
    return [_scanned(lowering, array, mlir.attribute(op, "axis"), _combiner(op, array.dtype))]


def _scanned(lowering: Lowering, array: Lazy, axis: int, combine: Operation) -> Lazy:
    """Scans each part, then the parts' ends, and then adds each end to the following part."""
    each = lowering.launcher
    array = array if is_cheap(array) else lowering.copy(array)
    result = lowering.new(array.shape, array.dtype)
    lowering.prepare(array, result)
    outer, length, inner = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    rows = product(outer) * product(inner)
    is_busy = is_nonnegative(rows - _MANY_ROWS) and is_nonnegative(_LONGEST_RUN - length)
    is_whole = each.is_inside or is_busy or is_nonnegative(_RUN - length)
    run = length if is_whole else maximum(ceildiv(length, _MOST_PARTS), _RUN)
    parts = minimum(length, 1) if is_whole else ceildiv(length, run)

    @contextmanager
    def threads(count: Index) -> Iterator[tuple[Index, Any]]:
        """`count` threads for each row. Yields the number, and the way to a place in the row."""
        with each.thread_each("scan", rows * count) as position:
            indices = unravel(position, (*outer, count, *inner))
            yield indices[axis], lambda i: _at(lowering, *indices[:axis], i, *indices[axis + 1 :])

    def absorb(earlier: Place, place: Place, term: Lazy) -> None:
        place.store(result.load, compute(combine, earlier(result.node), place(term.node)))

    if 0 in array.shape:
        return result
    with threads(parts) as (part, at):
        start = part * run
        at(start).store(result.load, at(start)(array.node))
        with scf.loop(start + 1, minimum(start + run, length)) as i:
            absorb(at(i - 1), at(i), array)
    if not is_whole:
        with threads(1) as (_, at), scf.loop(1, length // run) as part:
            absorb(at(part * run - 1), at(part * run + run - 1), result)
        with threads(symbolic.relu(length - run)) as (i, at), scf.when(to_i64((i + 1) % run) > 0):
            absorb(at(i // run * run + run - 1), at(i + run), result)
    return result


@rule("mb.compress")
def _compress(
    lowering: Lowering, op: mlir.Operation, array: Lazy, mask: Lazy, count: Index
) -> list[Any]:
    """A scan of the mask says where each element goes."""
    axis, length = mlir.attribute(op, "axis"), product(mask.shape)
    outer, inner = array.shape[:axis], array.shape[axis + len(mask.shape) :]
    flags = reshaped(lowering, lowering.copy(mask), (length,))
    ones = Lazy((length,), apply(Operation("arith.extui", BOOL, I64), flags.node))
    ends = _scanned(lowering, ones, 0, Operation("arith.addi", I64, I64))
    result = lowering.new((*outer, count, *inner), array.dtype)
    lowering.prepare(array, flags, result)
    with lowering.launcher.thread_each("compress", product(array.shape)) as position:
        indices = unravel(position, (*outer, length, *inner))
        before, i, after = indices[:axis], indices[axis], indices[axis + 1 :]
        end = _at(lowering, i)(ends.node)
        with scf.when(_at(lowering, i)(flags.node) & (end <= to_i64(count))):
            element = _at(lowering, *before, *unravel(i, mask.shape), *after)(array.node)
            _at(lowering, *before, symbolic.from_reg(end) - 1, *after).store(result.load, element)
    return [result]


class _Scatter:
    """Emits one scatter into flat memory."""

    def __init__(self, lowering: Lowering, target: Lazy, positions: Lazy, updates: Lazy) -> None:
        self.lowering, self.positions, self.updates = lowering, positions, updates
        self.launcher, self.device = lowering.launcher, lowering.device
        self.memory, self.offset = self.device.memory_of(target.load.storage), target.offset
        self.size, self.count = product(target.shape), product(positions.shape)

    @contextmanager
    def update(self, number: Index) -> Iterator[tuple[Index, Any]]:
        """Yields the position and the value of an update, unless it is outside the target."""
        place = _at(self.lowering, *unravel(number, self.positions.shape))
        position = place(self.positions.node)
        with scf.when(position.bitcast(U64) < to_i64(self.size).bitcast(U64)):
            yield symbolic.from_reg(position), place(self.updates.node)

    @contextmanager
    def runs(self, parts: Index) -> Iterator[tuple[Index, Index]]:
        """A thread for each part, which takes its updates in order. Yields both numbers."""
        if self.launcher.is_inside:
            with scf.loop(0, self.count) as number:
                yield 0, number
            return
        each = ceildiv(self.count, parts)
        with (
            scf.loop(0, each, _LONGEST_RUN) as done,
            self.launcher.thread_each("scatter", parts) as part,
        ):
            stop = minimum(part * each + minimum(done + _LONGEST_RUN, each), self.count)
            with scf.loop(part * each + done, stop) as number:
                yield part, number

    def in_order(self, combine: Operation | None) -> None:
        with self.runs(1) as (_, number), self.update(number) as (at, value):
            at += self.offset
            self.memory[at] = compute(combine, self.memory[at], value) if combine else value

    def last_wins(self) -> None:
        """Finds the last update for each position, which alone is stored."""
        last, _ = self.device.allocate(I32, (self.size,))
        each = self.launcher.thread_each
        with each("scatter", self.count) as i, self.update(i) as (at, _):
            last[at] = number(0, I32)
        with each("scatter", self.count) as i, self.update(i) as (at, _):
            operands = [to_i64(i).cast(I32).value, last.buffer, symbolic.to_value(at)]
            emit("memref.atomic_rmw", operands, operands[0].type, kind=gpu.ATOMIC_MAXIMUM)
        with each("scatter", self.count) as i, self.update(i) as (at, value):  # noqa: SIM117
            with scf.when(last[at].eq(to_i64(i).cast(I32))):
                self.memory[self.offset + at] = value
        self.device.free(last)

    def by_parts(self, combine: Operation) -> None:
        """Gives each part of the updates its own copy of the target, and combines the copies."""
        room = minimum(_PARTIAL_ELEMENTS // maximum(self.size, 1), _MOST_PARTS)
        parts = maximum(minimum(self.count // _RUN, room), 1)
        copies: Memory = self.device.allocate(combine.result, (parts, self.size))[0]
        nothing = -0.0 if combine.name == "arith.addf" else identity(combine)
        with self.launcher.thread_each("scatter", parts * self.size) as at:
            copies[at] = number(nothing, combine.result)
        with self.runs(parts) as (part, i), self.update(i) as (at, value):
            at += part * self.size
            copies[at] = compute(combine, copies[at], value)
        with self.launcher.thread_each("scatter", self.size) as at, scf.loop(0, parts) as part:
            total = compute(combine, self.memory[self.offset + at], copies[part * self.size + at])
            self.memory[self.offset + at] = total
        self.device.free(copies)


@rule("mb.scatter")
def _scatter(
    lowering: Lowering, op: mlir.Operation, array: Lazy, positions: Lazy, updates: Lazy
) -> list[Any]:
    target = lowering.owned(array) if len(op.results) else array
    storage = target.load.storage
    positions, updates = (
        lowering.copy(x) if storage in x.node.storages or not is_cheap(x) else x
        for x in (positions, updates)
    )
    lowering.prepare(target, write=True)
    lowering.prepare(positions, updates)
    scatter, dtype = _Scatter(lowering, target, positions, updates), mlir.attribute(op, "dtype")
    combine = None if mlir.attribute(op, "combine") == "set" else _combiner(op, np.dtype(dtype))
    # Regrouping would show in narrow floats, and complex infinities have no neutral factor.
    is_strict = combine and (
        dtypes.widened(target.dtype) != target.dtype or combine.name == "complex.mul"
    )
    if 0 in (scatter.count, scatter.size):
        pass
    elif lowering.launcher.is_inside or is_nonnegative(_RUN - scatter.count) or is_strict:
        scatter.in_order(combine)
    elif combine:
        scatter.by_parts(combine)
    else:
        scatter.last_wins()
    return [target] * len(op.results)
