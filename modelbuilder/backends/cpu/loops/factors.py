"""A product's factors and its epilogue, a block at a time."""

import math
from collections.abc import Mapping, Sequence

from ....fusion import codes
from ....fusion.formulas import (
    Apply,
    Constant,
    Lazy,
    Node,
    Point,
    Storage,
    apply,
    axis_indices,
    can_merge,
    load,
    substituted,
)
from ....fusion.operations import Operation
from ....fusion.stages import Stage
from ....ir import symbolic
from ....ir.dtypes import BF16, I8, I32, DType
from ....ir.symbolic import Index, Shape, Symbol
from ...llvm.lanes import Lanes
from ...llvm.pointers import Pointer
from ..runtime.instructions import DOTS, Dot
from . import pointwise

Box = Mapping[Symbol, Index]  # how many steps each of some loops takes, outermost first


def part(size: Index, start: Index, most: Index) -> Index:
    """The size of the block at `start`, a multiple of `most`, in a form that shows its factors."""
    if size % most == 0:
        return most
    common = math.gcd(size, most) if isinstance(size, int) and isinstance(most, int) else 1
    return common * symbolic.minimum(most // common, (size - start) // common)


def strides_of(box: Box) -> Shape:
    return symbolic.row_major_strides(tuple(box.values()))


def size_of(box: Box) -> Index:
    return symbolic.product(box.values())


def is_matrix(factor: Node, box: Box) -> bool:
    """Whether `factor` is in memory, where the loops of `box` can be walked as one."""
    return Lazy((), factor).is_view and can_merge([factor], list(box), tuple(box.values()))


def compute(factor: Node, corner: Point, box: Box, room: Pointer, strides: Shape) -> None:
    """Stores the `box` of `factor` that starts at `corner`."""
    indices = axis_indices(len(box))
    point = {**corner, **{x: corner.get(x, 0) + i for x, i in zip(box, indices, strict=True)}}
    storage = Storage(factor.dtype, (), pointer=room.of(factor.dtype), is_temporary=False)
    target = load(storage, symbolic.dot(indices, strides))
    stage = Stage(tuple(box.values()), target, substituted(factor, point))
    pointwise.emit(stage.without_unit_loops(), Lanes({}))


def finish(epilogue: Sequence[Stage], starts: Shape, sizes: Shape) -> None:
    """Runs the epilogue on a box of the result."""
    for stage in epilogue:
        pointwise.emit(stage.boxed(starts, sizes).without_unit_loops(), Lanes({}))


def _narrowed(factor: Node, dtype: DType) -> Node | None:
    """`factor` as `dtype`, if that is sure to lose nothing."""
    if dtype == BF16:
        is_widened = isinstance(factor, Apply) and factor.operation[:2] == ("arith.extf", BF16)
        return factor.inputs[0] if is_widened else None
    return codes.narrowed(factor, dtype) if factor.dtype == I32 else None


def narrowest(left: Node, right: Node, terms: float) -> tuple[Dot | None, Node, Node]:
    """The fastest instruction for sums of so many `terms`, and the factors as it takes them."""
    for dot in DOTS.values():
        a, b = _narrowed(left, dot.left), _narrowed(right, dot.right)
        if not (a and b and dot.is_available) or 0 < dot.most_terms < terms:
            continue
        if not dot.offset:
            return dot, a, b
        low, high = codes.bounds(right)
        if -dot.offset <= low and high < dot.offset:
            return dot, a, apply(Operation("arith.subi", I8, I8), b, Constant(I8, (), -dot.offset))
    return None, left, right
