"""Values in a TPU's registers, and the ops that rearrange them.

Every register is f32 or i32, since only those have all of Mosaic's ops: a bfloat16 is held as the
float32 it equals, a bool as 0 or 1, a narrow integer sign-extended, and an int64 as two words.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ....ir import dtypes, mlir
from ....ir.dtypes import BF16, F32, I32, I64, DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import emit

SUBLANES, LANES = 8, 128  # the shape of one vector register

Layout = tuple[int | None, ...]  # the label of each axis of a vector; None where its size is 1
Sizes = Mapping[int, int]  # by label
Bounds = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Vregs:
    """A scalar, or an array whose axes have labels: their own numbers, or the loops of a nest.

    The value is constant along any label that `layout` lacks. So broadcasts and transposes cost
    nothing until two layouts meet, and a row's sum stays in the column where it was computed.
    """

    parts: tuple[Reg, ...]  # an int64 has a second, high word unless its bounds fit in the first
    dtype: DType
    layout: Layout = ()  # of no axes, or of at least two
    bounds: Bounds | None = None  # of an integer, inclusive
    multiple: int = 1  # a number that divides this integer

    @property
    def reg(self) -> Reg:
        return self.parts[0]

    @property
    def sizes(self) -> dict[int, int]:
        pairs = zip(self.layout, self.reg.shape, strict=True)
        return {label: size for label, size in pairs if label is not None}

    @property
    def words(self) -> tuple[Reg, ...]:
        """The parts, with an int64's high word even where it only repeats the sign."""
        is_short = self.dtype == I64 and len(self.parts) == 1
        return (self.reg, self.reg >> 31) if is_short else self.parts

    @property
    def known(self) -> int | None:
        """The value of an integer that is constant."""
        return self.bounds[0] if self.bounds and self.bounds[0] == self.bounds[1] else None

    def map(self, move: Callable[[Reg], Reg], layout: Layout | None = None) -> "Vregs":
        """Moves the lanes of each part, without changing their values."""
        parts, layout = tuple(map(move, self.parts)), self.layout if layout is None else layout
        return replace(self, parts=parts, layout=_without_units(layout, parts[0].shape))

    def relabelled(self, labels: Mapping[int, int | None] | Sequence[int | None]) -> "Vregs":
        return replace(self, layout=tuple(None if x is None else labels[x] for x in self.layout))


def held_as(dtype: DType) -> DType:
    return F32 if dtypes.kind(dtype) == "f" else I32


def stored_as(dtype: DType) -> list[DType]:
    """The dtypes of the arrays that hold an array of `dtype` in memory."""
    return (
        [I32, I32] if dtypes.signless(dtype) == I64 else [BF16 if dtype == BF16 else held_as(dtype)]
    )


def stored_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*[1] * (2 - len(shape)), *shape)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def tile_height(dtype: DType, rows: int = SUBLANES) -> int:
    """The rows of one tile of an array in memory. A single row of words is not padded."""
    return 2 * SUBLANES if dtype == BF16 else 1 if rows == 1 else SUBLANES


def tile(rank: int, dtype: DType) -> list[int]:
    """What a window's size must be a multiple of, on each axis."""
    return [*[1] * rank, tile_height(dtype), LANES][2:] if rank else []


def footprint(shape: Sequence[int], dtype: DType) -> int:
    """The bytes of VMEM that an array takes, in whole tiles."""
    *leading, rows, columns = stored_shape(shape)
    width = sum(part.itemsize for part in stored_as(dtype))
    rows = round_up(rows, tile_height(dtype))
    return math.prod(leading) * rows * round_up(columns, LANES) * width


def _without_units(layout: Layout, shape: Sequence[int]) -> Layout:
    return tuple(None if size == 1 else label for label, size in zip(layout, shape, strict=True))


def in_order(labels: Sequence[int | None]) -> Layout:
    return (*[None] * (2 - len(labels)), *labels)


def from_words(words: Sequence[Reg], dtype: DType, layout: Layout) -> Vregs:
    """A value of which nothing is known but its dtype."""
    half = 1 << (8 * dtype.itemsize - 1)
    bounds = {"b": (0, 1), "i": (-half, half - 1)}.get(dtype.kind)
    return Vregs(tuple(words), dtype, _without_units(layout, words[0].shape), bounds)


def vector_type(shape: Sequence[int], dtype: DType) -> mlir.Type:
    return ir.VectorType.get(list(shape), dtypes.element_type(dtype))


def to_bfloat16(reg: Reg) -> Reg:
    """`reg` rounded to bfloat16, which is free if it has just been widened from that."""
    op = mlir.producer(reg.value)
    return Reg(op.operands[0]) if op is not None and op.name == "arith.extf" else reg.cast(BF16)


def shape_cast(reg: Reg, shape: Sequence[int]) -> Reg:
    if reg.shape == tuple(shape):
        return reg
    return Reg(emit("vector.shape_cast", [reg.value], vector_type(shape, reg.dtype)))


def iota(shape: Sequence[int], axis: int) -> Reg:
    dimensions = ir.DenseI32ArrayAttr.get([axis])
    return Reg(emit("tpu.iota", [], vector_type(shape, I32), dimensions=dimensions))


def join(regs: Sequence[Reg], axis: int) -> Reg:
    if len(regs) == 1:
        return regs[0]
    shape = list(regs[0].shape)
    shape[axis] = sum(reg.shape[axis] for reg in regs)
    dimension = ir.IntegerAttr.get(dtypes.element_type(I32), axis)
    type_ = vector_type(shape, regs[0].dtype)
    return Reg(emit("tpu.concatenate", [reg.value for reg in regs], type_, dimension=dimension))


def cut(reg: Reg, axis: int, start: int, count: int) -> Reg:
    """`count` positions along an axis. Those outside it hold zeros."""

    def shape(size: int) -> tuple[int, ...]:
        return (*reg.shape[:axis], size, *reg.shape[axis + 1 :])

    first, end = max(start, 0), min(start + count, reg.shape[axis])
    if end <= first:
        return Reg.of(0, reg.dtype, shape(count))
    if (inside := shape(end - first)) != reg.shape:
        offsets = [first * (i == axis) for i in range(len(inside))]
        box = {"offsets": offsets, "sizes": inside, "strides": [1] * len(inside)}
        type_ = vector_type(inside, reg.dtype)
        reg = Reg(emit("vector.extract_strided_slice", [reg.value], type_, **box))
    before, after = (
        [Reg.of(0, reg.dtype, shape(size))] if size else []
        for size in (first - start, start + count - end)
    )
    return join([*before, reg, *after], axis)


def sliced(x: Vregs, label: int, start: int, count: int) -> Vregs:
    if label not in x.layout:
        return x
    return x.map(lambda reg: cut(reg, x.layout.index(label), start, count))


def laid_out(x: Vregs, layout: Layout, sizes: Sizes) -> Vregs:
    """`x`, transposed and broadcast to a vector with this layout."""
    have = x.sizes
    order, target = list(have), [label for label in layout if label in have]

    def move(reg: Reg) -> Reg:
        if order != target:
            source = shape_cast(reg, list(have.values())).value
            type_ = vector_type([have[label] for label in target], reg.dtype)
            permutation = ir.DenseI64ArrayAttr.get([order.index(label) for label in target])
            reg = Reg(emit("vector.transpose", [source], type_, permutation=permutation))
        if reg.shape:
            reg = shape_cast(reg, [1 if label is None else have.get(label, 1) for label in layout])
        return reg.broadcast(tuple(1 if label is None else sizes[label] for label in layout))

    return x.map(move, layout)


def row_major(x: Vregs, shape: Sequence[int]) -> Vregs:
    """An array whose labels are its axes, as a vector of its stored shape."""
    return laid_out(x, in_order(range(len(shape))), dict(enumerate(shape)))


def spanning(x: Vregs, sizes: Sizes) -> Vregs:
    """`x` with real lanes along each of these labels."""
    every = {label: size for label, size in sizes.items() if size > 1} | x.sizes
    return x if every == x.sizes else laid_out(x, in_order(sorted(every)), every)


def unified(*xs: Vregs) -> list[Vregs]:
    """The values in one layout: one that they already have, if any has all the labels."""
    if all(x.layout == xs[0].layout for x in xs):
        return list(xs)
    sizes = {label: size for x in xs for label, size in x.sizes.items()}
    layouts = [x.layout for x in xs if x.layout and x.sizes == sizes]
    plain = in_order(sorted(sizes))
    layout = layouts[0] if layouts and plain not in layouts else plain
    return [laid_out(x, layout, sizes) for x in xs]


def positions(label: int, layout: Layout, size: int) -> Vregs:
    """0, 1, 2... along `label`, on the axis that it has in `layout`."""
    own = tuple(label if other == label else None for other in layout)
    steps = iota([size if other == label else 1 for other in layout], layout.index(label))
    return Vregs((steps,), I64, _without_units(own, steps.shape), (0, size - 1))


def scalar(x: Vregs) -> Reg:
    """The low word of a value with one lane, in a scalar register."""
    if not x.layout:
        return x.reg
    origin = ir.DenseI64ArrayAttr.get([0] * len(x.layout))
    type_ = dtypes.element_type(x.reg.dtype)
    return Reg(emit("vector.extract", [x.reg.value], type_, static_position=origin))


def concatenated(xs: Sequence[Vregs], shapes: Sequence[Sequence[int]], axis: int) -> Vregs:
    layout = in_order(range(len(shapes[0])))
    words = zip(
        *(row_major(x, shape).words for x, shape in zip(xs, shapes, strict=True)), strict=True
    )
    return from_words([join(regs, layout.index(axis)) for regs in words], xs[0].dtype, layout)


def reshaped(x: Vregs, old: Sequence[int], new: Sequence[int]) -> Vregs:
    before, after = ([i for i, size in enumerate(shape) if size != 1] for shape in (old, new))
    if not x.sizes or [old[i] for i in before] == [new[i] for i in after]:
        return x.relabelled(dict(zip(before, after, strict=False)))
    total, width, wanted = math.prod(old), old[-1], new[-1]

    def move(reg: Reg) -> Reg:
        reg = shape_cast(reg, [total // width, width])
        if width != wanted:  # Mosaic refuses most such casts, so the rows are cut and joined

            def row(start: int) -> Reg:
                ends = [start, *range(round_up(start + 1, width), start + wanted, width)]
                spans = zip(ends, [*ends[1:], start + wanted], strict=True)
                runs = [cut(cut(reg, 0, a // width, 1), 1, a % width, b - a) for a, b in spans]
                return join(runs, 1)

            reg = join([row(start) for start in range(0, total, wanted)], 0)
        return shape_cast(reg, stored_shape(new))

    return row_major(x, old).map(move, in_order(range(len(new))))
