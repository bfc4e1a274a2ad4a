"""Takes back a copy that is still waiting, by putting its formula where it would be read.

Addresses are linear, so reshaping, repeating or joining a formula makes a copy. But a reader can
split its own loops until they line up with the formula's, and then it needs no copy.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..ir import symbolic
from ..ir.dtypes import BOOL, I64
from ..ir.registers import INT_PREDICATES
from ..ir.symbolic import Index, exact_quotient, is_nonnegative
from .formulas import (
    Lazy,
    Load,
    Node,
    apply,
    axes_in,
    axis_indices,
    load,
    position,
    replaced,
    stride_of,
)
from .operations import Operation
from .stages import Stage

_EQUAL = Operation("arith.cmpi", I64, BOOL, INT_PREDICATES.index("eq"))


def _chosen(parts: Sequence[Node], number: Index) -> Node:
    """The `number`-th of `parts`. Evenly spaced views of one array are just another view."""
    node, *others = parts
    views = [x for x in parts if isinstance(x, Load) and not x.inputs]
    if others and len(views) == len(parts) and len({x.storage for x in views}) == 1:
        start, step = views[0].offset, views[1].offset - views[0].offset
        if not axes_in(step) and all(x.offset == start + i * step for i, x in enumerate(views)):
            return load(views[0].storage, start + number * step)
    select = Operation("arith.select", node.dtype, node.dtype)
    for i, other in enumerate(others, 1):
        node = apply(select, apply(_EQUAL, position(number), position(i)), other, node)
    return node


def definition(writers: Sequence[Stage]) -> Lazy | None:
    """One formula for all of a storage, in row-major order, if the last of `writers` fill it.

    Several must be alike and evenly spaced, as the parts of `np.stack` are.
    """
    last = writers[-1]
    size, loops = symbolic.product(last.target.storage.shape), last.loops
    count = exact_quotient(size, symbolic.product(loops))
    if not isinstance(count, int) or not 0 < count <= len(writers):
        return None
    if any(writer.loops != loops for writer in writers[-count:]):
        return None
    values = {x.target.offset: Lazy(loops, x.value) for x in writers[-count:]}
    for at in range(len(loops) + 1):  # where the axis that counts the parts might be
        shape, indices = (*loops[:at], count, *loops[at:]), axis_indices(len(loops) + 1)
        strides, part = list(symbolic.row_major_strides(shape)), indices.pop(at)
        step = strides.pop(at)
        first = symbolic.dot(axis_indices(len(loops)), strides)
        if values.keys() == {first + i * step for i in range(count)}:
            node = _chosen([values[first + i * step].at(indices) for i in range(count)], part)
            whole = Stage(shape, Lazy.over(replace(last.target.storage, shape=shape)).load, node)
            whole = whole.without_unit_loops().merged()
            return Lazy(whole.loops, whole.value)
    return None


def _lined_up(stage: Stage, source: Lazy, read_number: int) -> Stage:
    """`stage`, with each loop split where its read would step into another axis of `source`."""
    for edge in symbolic.row_major_strides(source.shape)[:-1]:
        for loop, axis in enumerate(stage.axes):
            inner = exact_quotient(edge, stride_of(stage.reads[read_number].offset, axis))
            if inner is None or inner == 1 or not is_nonnegative(inner):
                continue
            if exact_quotient(stage.loops[loop], inner) not in (None, 1):
                stage = stage.split(loop, inner)
                break
    return stage


def _indices(stage: Stage, read: Load, source: Lazy) -> list[Index] | None:
    """The element of `source` that `read` names, if no index ever carries into the next."""
    strides = symbolic.row_major_strides(source.shape)
    start = symbolic.substitute(read.offset, dict.fromkeys(stage.axes, 0))
    if start != 0 and not all(isinstance(x, int) for x in (start, *strides)):
        return None
    indices = [start // x % size for x, size in zip(strides, source.shape, strict=True)]
    largest = list(indices)
    for axis, extent in zip(stage.axes, stage.loops, strict=True):
        steps = (exact_quotient(stride_of(read.offset, axis), x) for x in strides)
        number, step = next((i, x) for i, x in enumerate(steps) if x is not None)
        if not is_nonnegative(step):
            return None
        indices[number] += step * axis.poly
        largest[number] += step * (extent - 1)
    margins = (size - 1 - most for size, most in zip(source.shape[1:], largest[1:], strict=True))
    return indices if all(map(is_nonnegative, margins)) else None


def inlined(stage: Stage, read: Load, source: Lazy) -> Stage | None:
    """`stage`, with the formula `source` in place of `read` of the storage that it fills."""
    number = stage.reads.index(read)
    stage = _lined_up(stage, source, number)
    read = stage.reads[number]
    if read.inputs or not source.shape or (at := _indices(stage, read, source)) is None:
        return None
    return replace(stage, value=replaced(stage.value, {read: source.at(at)}))
