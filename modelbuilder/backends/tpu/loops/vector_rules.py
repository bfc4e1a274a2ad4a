"""Rules for the vector dialect and for `mb.tpu`, in a kernel with no grid."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....ir import dtypes, mlir, nests
from ....ir.dtypes import BOOL, I32
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import emit
from ...interpreter import tpu as meaning
from ..kernels.kernel import when
from ..kernels.terms import shape_of
from ..registers import blocks, gathers, reductions
from ..registers.arithmetic import add, both, compare, compute, multiply, number, subtract
from ..registers.blocks import LANES, SUBLANES, Vregs
from . import buffers
from .resident import Resident, rule


def _positions(op: mlir.Operation, axis: int) -> Vregs:
    shape = shape_of(op.result)
    return blocks.positions(axis, blocks.in_order(range(len(shape))), shape[axis])


@rule("vector.broadcast")
def _broadcast(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    rank, (source,) = len(shape_of(op.result)), op.operands
    return [resident[source].relabelled(range(rank - len(shape_of(source)), rank))]


@rule("vector.step")
def _step(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    return [_positions(op, 0)]


@rule("vector.transpose")
def _transpose(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    order = mlir.attribute(op, "permutation")
    return [resident[op.operands[0]].relabelled({old: new for new, old in enumerate(order)})]


def _position(resident: Resident, op: mlir.Operation, first: int) -> list[Vregs]:
    at = nests.merged(mlir.attribute(op, "static_position"), iter(resident.operands(op, first)))
    return [x if isinstance(x, Vregs) else number(x) for x in at]


@rule("vector.extract")
def _extract(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    return [gathers.element(resident[op.operands[0]], _position(resident, op, 1))]


@rule("vector.insert")
def _insert(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    new, x = resident.operands(op)[:2]
    return [gathers.replaced(x, shape_of(op.result), _position(resident, op, 2), new)]


@rule("vector.extract_strided_slice")
def _extract_slice(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    x = resident[op.operands[0]]
    for axis, span in enumerate(
        zip(mlir.attribute(op, "offsets"), mlir.attribute(op, "sizes"), strict=True)
    ):
        x = blocks.sliced(x, axis, *span)
    return [x]


@rule("vector.multi_reduction", "vector.reduction")
def _reduce(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    (x, *start), shape = resident.operands(op), shape_of(op.operands[0])
    axes, combiner = mlir.attribute(op, "reduction_dims", [0]), nests.vector_combiner(op)
    total = reductions.reduce(combiner, x, {axis: shape[axis] for axis in axes})
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    total = total.relabelled({old: new for new, old in enumerate(kept)})
    return [compute(combiner, start[0], total) if start else total]


def _contract(resident: Resident, op: mlir.Operation, loops: Sequence[Sequence[int]]) -> Vregs:
    """A sum of products, given the loop behind each axis of the two factors and of the total."""
    a, b, start = (x.relabelled(of) for x, of in zip(resident.operands(op), loops, strict=True))
    inner = zip(loops[0], shape_of(op.operands[0]), strict=True)
    reduced = {loop: size for loop, size in inner if loop not in loops[2]}
    total = reductions.contract(a, b, start, reduced, resident.chip)
    return total.relabelled({loop: axis for axis, loop in enumerate(loops[2])})


@rule("vector.contract")
def _vector_contract(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    return [_contract(resident, op, nests.contraction_loops(op))]


@rule("vector.outerproduct")
def _outerproduct(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    a, b, *start = resident.operands(op)
    product = compute("arith.mulf" if a.bounds is None else "arith.muli", a, b.relabelled([1]))
    return [compute(nests.vector_combiner(op), start[0], product) if start else product]


def _transfers(
    resident: Resident, op: mlir.Operation, array: mlir.Value, whole: Any, vector: mlir.Value
) -> Iterator[tuple[Any, list[int]]]:
    """Each part of `array` that a transfer may touch, with its shape, under its own condition."""
    nests.require_plain_transfer(op)
    shape, wanted = shape_of(array), shape_of(vector)
    at = resident.operands(op, list(op.operands).index(array) + 1)[: len(shape)]
    leading = len(shape) - len(wanted)
    inside = [True] * leading + mlir.attribute(op, "in_bounds", [True] * len(wanted))
    axes = zip(at, [1] * leading + [*wanted], shape, inside, strict=True)
    cases = [
        [(number(1, BOOL), start, count)] if fits else buffers.overhangs(start, count, size)
        for start, count, size, fits in axes
    ]
    for case in itertools.product(*cases):
        conditions, starts, counts = zip(*case, strict=True)
        with when(functools.reduce(both, conditions)):
            box = starts, counts, [1] * len(shape)
            yield resident.part(whole, shape, box, range(leading, len(shape))), [*counts[leading:]]


@rule("vector.transfer_read", "vector.load")
def _read(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    array, shape = op.operands[0], shape_of(op.result)
    parts = _transfers(resident, op, array, resident.memory(array), op.result)
    if all(mlir.attribute(op, "in_bounds", [True])):
        return [resident.load(part) for part, _ in parts]
    padding = resident[op.operands[1 + array.type.rank]]
    result = resident.allocate(shape, padding.dtype, padding)
    for part, counts in parts:
        corner = [number(0)] * len(shape), counts, [1] * len(shape)
        result.view(*corner, range(len(shape))).store(resident.load(part))
    return [result.load()]


@rule("vector.transfer_write", "vector.store")
def _write(resident: Resident, op: mlir.Operation) -> list[Any]:
    vector, array = op.operands[0], op.operands[1]
    target = resident.copy_of(array) if len(op.results) else resident.memory(array)
    for part, counts in _transfers(resident, op, array, target, vector):
        x = resident[vector]
        for axis, count in enumerate(counts):
            x = blocks.sliced(x, axis, 0, count)
        resident.store(part, x)
    return [target] * len(op.results)


@rule("tpu.matmul")
def _matmul(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    return [_contract(resident, op, meaning.matmul_loops(op))]


@rule("tpu.iota")
def _iota(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    return [replace(_positions(op, meaning.axis_of(op)), dtype=I32)]


@rule("tpu.concatenate")
def _concatenate(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    return [
        blocks.concatenated(
            resident.operands(op), list(map(shape_of, op.operands)), meaning.axis_of(op)
        )
    ]


@rule("tpu.dynamic_gather")
def _dynamic_gather(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    (x, index), axis = resident.operands(op), meaning.axis_of(op)
    if "dimension" in op.attributes:  # the first row of indices, as the op once meant
        index = blocks.sliced(index, 0, 0, 1).relabelled({1: axis})
    return [gathers.take_along(x, axis, index)]


@rule("tpu.gather")
def _gather(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    """Mosaic's own gather takes only some shapes and patterns, and its dynamic one takes all."""
    axis, indices = meaning.axis_of(op), np.array(mlir.attribute(op, "indices"), I32)
    return [
        gathers.take_along(
            resident[op.operands[0]], axis, resident.builder.literal(indices).relabelled([axis])
        )
    ]


@rule("tpu.dynamic_rotate", "tpu.rotate")
def _rotate(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    (x, *given), axis, shape = resident.operands(op), meaning.axis_of(op), shape_of(op.result)
    amount = replace(given[0], dtype=dtypes.I64) if given else number(mlir.attribute(op, "amount"))
    size, stored = shape[axis], blocks.stored_shape(shape)

    def wrapped(position: Vregs) -> Vregs:
        return compute("arith.remsi", add(compute("arith.remsi", position, size), size), size)

    amount, stride = wrapped(amount), mlir.attribute(op, "stride", 0) % size
    if not stride and stored[-2] % SUBLANES == stored[-1] % LANES == 0 and axis >= len(shape) - 2:
        dimension = ir.IntegerAttr.get(ir.IntegerType.get_signed(32), axis)
        by = blocks.scalar(amount).value

        def rotated(reg: Reg) -> Reg:
            return Reg(
                emit("tpu.dynamic_rotate", [reg.value, by], reg.value.type, dimension=dimension)
            )

        return [blocks.row_major(x, shape).map(rotated)]
    if stride:
        amount = add(
            amount, multiply(_positions(op, mlir.attribute(op, "stride_dimension")), stride)
        )
    return [gathers.take_along(x, axis, wrapped(subtract(_positions(op, axis), amount)))]


# Mosaic has the next three, but only makes them itself and refuses them as input.


@rule("tpu.create_mask")
def _create_mask(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    limits, inside = resident.operands(op), number(1, BOOL)
    for axis in range(rank := len(limits) // 2):
        at = _positions(op, axis)
        inside = both(
            inside, both(compare("sge", at, limits[axis]), compare("slt", at, limits[rank + axis]))
        )
    return [inside]


@rule("tpu.all_reduce")
def _all_reduce(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    axis = mlir.attribute(op, "dim")
    return [
        reductions.reduce(
            meaning.combiner_of(op), resident[op.operands[0]], {axis: shape_of(op.result)[axis]}
        )
    ]


@rule("tpu.broadcast_in_sublanes")
def _broadcast_in_sublanes(resident: Resident, op: mlir.Operation) -> list[Vregs]:
    row = blocks.sliced(resident[op.operands[0]], 0, 0, 1)
    return [
        blocks.sliced(row, 1, mlir.attribute(op, "lane"), shape_of(op.result)[0]).relabelled({1: 0})
    ]
