"""What the rules share: single elements of arrays, and checks of sizes."""

from collections.abc import Sequence
from typing import Any

from ...ir import dtypes, mlir, nests, symbolic
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Index, Poly, Shape
from ..formulas import Constant, Given, Lazy, Node, Position, axis_indices, position
from ..indices import to_i64
from ..lowering import Lowering


def node_of(value: Any, dtype: dtypes.DType) -> Node:
    """The formula for any lowered value."""
    if isinstance(value, Lazy):
        return value.node
    if isinstance(value, int | Poly):
        return position(value)
    source = mlir.producer(value.value) if isinstance(value, Reg) else None
    if source is not None and source.name == "arith.constant":
        return Constant(dtype, (), nests.constant_of(source).view(dtype))
    return Given(dtype, (), value)


def _scalar_of(lowering: Lowering, node: Node, type_: mlir.Type) -> Any:
    """Computes a formula that mentions no axis."""
    if isinstance(node, Position) and isinstance(type_, ir.IndexType):
        return node.index
    lowering.prepare(Lazy((), node))
    value = lowering.target.element(node)
    return symbolic.from_reg(value) if isinstance(type_, ir.IndexType) else value


def require_inside(
    lowering: Lowering, shape: Shape, *corners: Sequence[Index], count: Index = 1
) -> None:
    """Checks the corners of an access to `count` elements, unless the module does so itself."""
    for corner in corners if lowering.checks_indices else ():
        for index, size in zip(corner, shape, strict=False):
            if not (symbolic.is_nonnegative(index) and symbolic.is_nonnegative(size - 1 - index)):
                inside = (to_i64(index) >= 0) & (to_i64(index) < to_i64(size))
                ok, message = inside | to_i64(count).eq(0), "index {} is out of bounds for size {}"
                lowering.target.check(
                    ok, "BoundsError", message, [index, size], mlir.where(lowering.op)
                )


def part_of(lowering: Lowering, array: Lazy, box: Sequence[Shape], kept: Sequence[int]) -> Lazy:
    """The part of `array` with the offsets, sizes and steps of `box`."""
    offsets, sizes, steps = box
    last = [first + (size - 1) * step for first, size, step in zip(*box, strict=True)]
    require_inside(lowering, array.shape, offsets, last, count=symbolic.product(sizes))
    return array.sliced(offsets, sizes, steps, kept)


def element(lowering: Lowering, array: Lazy, indices: Sequence[Index], type_: mlir.Type) -> Any:
    """One element, which is a vector if `indices` leave axes over."""
    require_inside(lowering, array.shape, indices)
    lanes = array.shape[len(indices) :]
    node = array.at([*indices, *axis_indices(len(lanes))])
    return Lazy(lanes, node) if lanes else _scalar_of(lowering, node, type_)


def store_element(lowering: Lowering, view: Lazy, indices: Sequence[Index], value: Any) -> None:
    require_inside(lowering, view.shape, indices)
    lanes = view.shape[len(indices) :]
    place = Lazy(lanes, view.at([*indices, *axis_indices(len(lanes))]))
    if lanes:
        lowering.write(place, value)
    else:
        lowering.prepare(place, write=True)
        value = lowering.target.element(position(value)) if isinstance(value, int | Poly) else value
        lowering.target.store(place.load, value)


def require_equal(lowering: Lowering, op: mlir.Operation, sizes: Sequence[Index]) -> Index:
    """One of `sizes`, which are checked to be equal where that is not known."""
    chosen = next((size for size in sizes if isinstance(size, int)), sizes[0])
    for size in dict.fromkeys(sizes):
        if size != chosen:
            message = f"the operands of {op.name} have the sizes {{}} and {{}}"
            lowering.target.check(
                to_i64(size - chosen).eq(0), "ShapeError", message, [chosen, size], mlir.where(op)
            )
    return chosen
