"""Rules for reading and writing a part whose size is dynamic."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....ir import dtypes, mlir, nests, structured, symbolic
from ....ir.dtypes import BOOL
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.structured import Box, Operand
from ....ir.symbolic import Index
from ....ir.trace import create
from ..kernels.terms import shape_of
from .padder import (
    Padded,
    Padder,
    Size,
    UnboundedError,
    as_index,
    held,
    is_dynamic,
    rule,
    sliced,
)


class Part(NamedTuple):
    """A box of dynamic size, inside the static box `outer` of a tensor or a buffer."""

    outer: Box
    inner: Box  # its offsets are in `outer`
    sizes: Sequence[Size]
    bounds: Sequence[int]
    kept: Sequence[int]


def _part(
    padder: Padder, op: mlir.Operation, first: int, shape: Sequence[int], like: mlir.Value
) -> Part:
    """What a slicing op takes of an array of `shape`. Its box starts at operand `first`."""
    places, given, strides = nests.box_of(op, list(op.operands)[first:])
    if not all(isinstance(stride, int) for stride in strides):
        raise UnboundedError
    sizes, offsets = list(map(padder.size, given)), list(map(padder.size, places))
    starts = [at if isinstance(at, int) else 0 for at in offsets]
    room = [-((at - n) // step) for at, n, step in zip(starts, shape, strides, strict=True)]
    bounds = padder.shape(sizes, room)
    outer, inner = list[tuple[Index, ...]](), list[tuple[Index, ...]]()
    padder.bounds.update(zip(map(padder.indices, sizes), bounds, strict=True))
    for at, size, bound, step, n in zip(offsets, sizes, bounds, strides, shape, strict=True):
        offset, span = as_index(at), (bound - 1) * step + 1
        if isinstance(size, int) or symbolic.is_nonnegative(n - span - padder.indices(at)):
            outer.append((offset, bound, step))
            inner.append((0, as_index(size), 1))
        else:  # near the end of the axis, the outer box has to start before the part
            is_windowed = span < n and len(outer) < len(shape) - 1  # columns cannot be dynamic
            start = symbolic.minimum(offset, n - span) if is_windowed else 0
            outer.append((start, span if is_windowed else n, 1))
            inner.append((offset - start, as_index(size), step))
    kept = nests.kept_axes(mlir.attribute(op, "static_sizes"), like.type.shape)
    return Part(Box(*zip(*outer, strict=True)), Box(*zip(*inner, strict=True)), sizes, bounds, kept)


def _read(around: mlir.Value, part: Part) -> Padded:
    """A part, from the tensor of its outer box."""
    dtype, box = dtypes.dtype_of(around.type), part.inner
    shape = tuple(part.bounds[axis] for axis in part.kept)

    def element() -> Reg:
        steps = {axis: structured.loop_index(loop) for loop, axis in enumerate(part.kept)}
        spans = enumerate(zip(box.offsets, box.strides, shape_of(around), strict=True))
        at = [
            symbolic.minimum(offset + steps.get(axis, 0) * step, n - 1) if offset != 0
            else steps.get(axis, 0) * step
            for axis, (offset, step, n) in spans
        ]  # fmt: skip
        return structured.extract(around, at, dtype)

    is_itself = not any(x != 0 for x in box.offsets) and shape == shape_of(around)
    tensor = around if is_itself else structured.tabulate(shape, dtype, [], element)
    return held(tensor, [part.sizes[axis] for axis in part.kept])


def _written(old: Callable[[], mlir.Value], part: Part, source: Padded) -> mlir.Value:
    """The tensor of a part's outer box, once `source` has been written to the part."""
    box, wanted = part.inner, [part.bounds[axis] for axis in part.kept]
    pairs = zip(wanted, source.bounds, strict=True)
    new = source.make([n if bound is None else min(n, bound) for n, bound in pairs])
    dtype, shape = dtypes.dtype_of(new.type), part.outer.sizes
    if all(isinstance(size, int) for size in box.sizes) and shape_of(new) == shape:
        return new

    def element(before: Reg) -> Reg:
        inside, at = Reg.of(True, BOOL), list[Index]()
        for axis, (offset, size, step) in enumerate(zip(*box, strict=True)):
            assert isinstance(step, int)
            steps = structured.loop_index(axis) - offset
            if not isinstance(size, int):
                reg = symbolic.to_reg(steps)
                inside &= (reg >= 0) & (reg < symbolic.to_reg(size * step))
                inside &= (reg % step).eq(0) if step > 1 else Reg.of(True, BOOL)
            if axis in part.kept:
                last = shape_of(new)[len(at)] - 1
                is_aligned = offset == 0 and step == 1 and last + 1 == shape[axis]
                at.append(
                    steps if is_aligned else symbolic.minimum(symbolic.relu(steps) // step, last)
                )
        return inside.select(structured.extract(new, at, dtype), before)

    return structured.tabulate(
        shape, dtype, [Operand(old(), tuple(range(len(shape))), dtype)], element
    )


@rule("tensor.extract_slice")
def _extract_slice(padder: Padder, op: mlir.Operation) -> list[Any]:
    source = padder.tensor(op.operands[0])
    part = _part(padder, op, 1, shape_of(source), op.result)
    return [_read(sliced(source, part.outer), part)]


@rule("tensor.insert_slice")
def _insert_slice(padder: Padder, op: mlir.Operation) -> list[Any]:
    source, target = op.operands[0], padder.tensor(op.operands[1])
    part = _part(padder, op, 2, shape_of(target), source)
    new = _written(lambda: sliced(target, part.outer), part, padder[source])
    if shape_of(new) != shape_of(target):
        new = part.outer.emit("tensor.insert_slice", [new, target], target.type)
    return [held(new, padder[op.operands[1]].sizes)]


@rule("memref.subview")
def _subview(padder: Padder, op: mlir.Operation) -> list[Any]:
    if is_dynamic(buffer := op.operands[0]):
        raise UnboundedError
    part = _part(padder, op, 1, shape_of(buffer), op.result)
    return [(structured.subview(buffer, part.outer), part)]


def _view(padder: Padder, buffer: mlir.Value) -> tuple[mlir.Value, Part]:
    if buffer not in padder.values:
        raise UnboundedError
    view, part = padder.values[buffer]
    return view, part


@rule("bufferization.to_tensor")
def _to_tensor(padder: Padder, op: mlir.Operation) -> list[Any]:
    view, part = _view(padder, op.operands[0])
    return [_read(structured.snapshot(view), part)]


@rule("bufferization.materialize_in_destination")
def _overwrite(padder: Padder, op: mlir.Operation) -> list[Any]:
    view, part = _view(padder, op.operands[1])
    new = _written(lambda: structured.snapshot(view), part, padder[op.operands[0]])
    create(op.name, [new, view], writable=ir.UnitAttr.get())
    return []
