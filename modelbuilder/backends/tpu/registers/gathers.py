"""Picking lanes along an axis: by evenly stepped positions, or by positions known at run time."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....ir.dtypes import BOOL, I32, I64
from ....ir.mlir import ir
from ....ir.registers import Reg
from . import arithmetic, blocks, reductions
from .arithmetic import add, both, compare, compute, multiply, subtract
from .blocks import LANES, SUBLANES, Vregs

SOURCE = 1000  # labels from here on mark axes that are about to be gathered from
Reach = Callable[[int, int], tuple[int, int]]


class Line(NamedTuple):
    """The position `(scale * i + offset) // divisor` on an axis, at step `i` of a loop."""

    loop: int | None
    scale: int = 1
    offset: int = 0
    divisor: int = 1

    def reach(self, start: int, stop: int) -> tuple[int, int]:
        """The least and the greatest position over these steps."""
        ends = [(self.scale * i + self.offset) // self.divisor for i in (start, stop - 1)]
        return min(ends), max(ends)


def gather(
    x: Vregs,
    label: int,
    index: Vregs,
    reach: Reach | None = None,
) -> Vregs:
    """`x` at `index` along `label`. A position outside the axis gives some value, and no fault.

    `reach` bounds the positions in a range of an index that has one label.
    """
    if label not in x.layout:
        return x
    if index.known is not None:
        return blocks.sliced(x, label, index.known, 1)
    size, sizes = x.sizes[label], x.sizes | index.sizes
    own = [other for other in index.sizes if other not in x.layout]
    if not own:
        return _single(x, label, index)
    # The hardware gathers within one register, so each piece of the result tries each of `x`.
    others, count = sorted(sizes.keys() - {label, own[-1]}), sizes[own[-1]]
    rows, layout = math.prod(sizes[other] for other in others), blocks.in_order([*others, own[-1]])

    def as_tiles(reg: Reg) -> Reg:
        flat = blocks.shape_cast(reg, [rows, reg.shape[-1]])
        return blocks.cut(flat, 0, 0, blocks.round_up(rows, SUBLANES))

    wanted = as_tiles(blocks.laid_out(index, layout, sizes).reg)

    def sources(start: int) -> Iterable[int]:
        low, high = reach(start, min(start + LANES, count)) if reach else (0, size - 1)
        low, high = (min(max(end, 0), size - 1) for end in (low, high))
        return range(low // LANES * LANES, high + 1, LANES)

    def move(reg: Reg) -> Reg:
        source, pieces = as_tiles(reg), []
        for start in range(0, count, LANES):
            at, piece = blocks.cut(wanted, 1, start, LANES), None
            for first in sources(start):
                found = blocks.cut(source, 1, first, LANES).apply(
                    "tpu.dynamic_gather", at & (LANES - 1), dimensions=ir.DenseI32ArrayAttr.get([1])
                )
                piece = found if piece is None else (at >= first).select(found, piece)
            assert piece is not None
            pieces.append(piece)
        result = blocks.cut(blocks.cut(blocks.join(pieces, 1), 1, 0, count), 0, 0, rows)
        return blocks.shape_cast(result, [*reg.shape[:-1], count])

    return blocks.laid_out(x, blocks.in_order([*others, label]), sizes).map(move, layout)


def _single(x: Vregs, label: int, index: Vregs) -> Vregs:
    """A gather of one lane from each row: the sum of its bits and of zeros."""
    hit = compare(
        "eq", blocks.positions(label, x.layout, x.sizes[label]), replace(index, dtype=I64)
    )
    words = []
    for part in x.parts:
        bits = arithmetic.select(hit, blocks.from_words([part.bitcast(I32)], I32, x.layout), 0)
        total = reductions.reduce("arith.addi", bits, {label: x.sizes[label]})
        words.append(total.reg.bitcast(part.dtype))
    return replace(x, parts=tuple(words), layout=total.layout)


def take_along(x: Vregs, label: int, index: Vregs, reach: Reach | None = None) -> Vregs:
    """NumPy's `take_along_axis`, where `index` may have that same label."""
    labels = {other: other for other in x.sizes} | {label: SOURCE}
    return gather(x.relabelled(labels), SOURCE, index, reach)


def along(x: Vregs, label: int, line: Line, count: int) -> Vregs:
    """`x` at the first `count` positions of `line`, along the axis `label`, which stays."""
    if label not in x.layout:
        return x
    if count == 1 or line.scale == line.divisor:
        return blocks.sliced(x, label, line.offset // line.divisor, count)
    steps = blocks.positions(label, (None, label), count)
    index = compute("arith.divsi", add(multiply(steps, line.scale), line.offset), line.divisor)
    return take_along(x, label, index, line.reach)


def shifted(x: Vregs, label: int, start: Vregs, count: int) -> Vregs:
    """`count` positions along `label`, from a start that may be dynamic."""
    if start.known is not None:
        return blocks.sliced(x, label, start.known, count)
    return take_along(x, label, add(blocks.positions(label, (None, label), count), start))


def in_slice(position: Vregs, offset: int, size: int, stride: int) -> Vregs:
    """Whether a position is one of those that a slice takes."""
    steps = subtract(position, offset)
    inside = compare("ule", steps, (size - 1) * stride)  # a negative step is huge as unsigned
    return (
        inside
        if stride == 1
        else both(inside, compare("eq", compute("arith.remsi", steps, stride), 0))
    )


def element(x: Vregs, at: Sequence[Vregs]) -> Vregs:
    """`x[at]`, for an array that is labelled by its axes."""
    for axis, position in enumerate(at):
        x = gather(x, axis, position)
    return x.relabelled({label: label - len(at) for label in x.sizes})


def replaced(x: Vregs, shape: Sequence[int], at: Sequence[Vregs], new: Vregs) -> Vregs:
    """`x` after `x[at] = new`."""
    hit, layout = arithmetic.number(1, BOOL), blocks.in_order(range(len(shape)))
    for axis, position in enumerate(at):
        hit = both(hit, compare("eq", blocks.positions(axis, layout, shape[axis]), position))
    return arithmetic.select(hit, new.relabelled(range(len(at), len(shape))), x)
