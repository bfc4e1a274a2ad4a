"""The rule for linalg ops. A pure body becomes a formula, and any other plain loops."""

from collections.abc import Sequence
from typing import Any

from ...ir import dtypes, mlir, nests, symbolic
from ...ir.mlir import ir
from ...ir.nests import Structured
from ...ir.symbolic import Index, Shape
from ..formulas import (
    Constant,
    Lazy,
    Load,
    Node,
    Position,
    apply,
    axes,
    axes_in,
    axis_indices,
    position,
    stride_of,
)
from ..indices import byte_count
from ..indices import nest as loop_nest
from ..lowering import Lowering, is_cheap, rule
from ..operations import Operation
from .arithmetic import symbolic_result
from .elements import element, node_of, require_equal, require_inside, store_element

_LARGEST_FILL = 2**42  # bytes


@rule("linalg.index")
def _index(lowering: Lowering, op: mlir.Operation) -> list[Any]:
    return [lowering.indices[mlir.attribute(op, "dim")]]


@rule("linalg.*")
def _structured(lowering: Lowering, op: mlir.Operation, *operands: Any) -> list[Any]:
    nest = Structured(op)
    shapes = [operand.shape if isinstance(operand, Lazy) else () for operand in operands]
    extents = tuple(require_equal(lowering, op, sizes) for sizes in nest.extents(shapes))
    output = operands[nest.input_count]
    if op.name == "linalg.fill":
        _require_allocatable(lowering, op, output)
    for sizes, indices in zip(shapes, nest.indices, strict=True) if lowering.checks_indices else ():
        points = [0] * nest.rank, [extent - 1 for extent in extents]
        corners = ([nests.evaluate(index, point) for index in indices] for point in points)
        require_inside(lowering, sizes, *corners, count=symbolic.product(extents))
    gathers = any(inner.name == "tensor.extract" for inner in nest.body)
    if not _is_formula(op, nest) or (gathers and lowering.checks_indices):
        return _one_point_at_a_time(lowering, op, nest, operands, extents)
    # The formula's axes are the output's, followed by the reduced loops.
    order = [*(loop for loop in nest.dims[-1] if loop is not None), *nest.reduced]
    indices = [axes(nest.rank)[order.index(loop)].poly for loop in range(nest.rank)]
    shape, body = tuple(extents[loop] for loop in order), _Body(lowering)
    for number, argument in enumerate(nest.block.arguments):
        operand = operands[number]
        if not isinstance(operand, Lazy):
            body.nodes[argument] = node_of(operand, dtypes.dtype_of(argument.type))
        elif any(True for _ in argument.uses):
            is_repeated = any(n != 1 and i not in nest.dims[number] for i, n in enumerate(extents))
            if is_repeated and number < nest.input_count and not is_cheap(operand):
                operand = _store(lowering, op.operands[number], operand)
            if is_repeated and nest.reduced and _needs_packing(operand):
                operand = lowering.copy(operand)
            at = [nests.evaluate(index, indices) for index in nest.indices[number]]
            body.nodes[argument] = operand.at(at)
    for inner in nest.body:
        body.add(inner, indices)
    if nest.reduced and (combiner := nest.combiner()):
        name, term = combiner
        terms, combine = Lazy(shape, body[term]), Operation(name, output.dtype, output.dtype)
        results = [lowering.reduce(terms, len(nest.reduced), combine, output.node)]
    else:
        results = [Lazy(shape, body[value]) for value in nest.yielded]
    if not len(op.results):
        lowering.write(output, results.pop())
    return results


def _needs_packing(factor: Lazy) -> bool:
    """Whether a matrix is contiguous along no axis. Tiled products see to that for floats."""
    is_matrix = factor.is_view and len(factor.shape) > 1 and factor.dtype.kind != "f"
    return is_matrix and all(stride not in (0, 1, -1) for stride in factor.strides)


def _require_allocatable(lowering: Lowering, op: mlir.Operation, array: Lazy) -> None:
    """Refuses an absurd array. Fused away it would take no memory, but it would take hours."""
    if not symbolic.is_nonnegative(
        _LARGEST_FILL - symbolic.product(array.shape) * array.dtype.itemsize
    ):
        size, message = byte_count(array.dtype, array.shape), "cannot allocate {} bytes"
        lowering.target.check(
            size < _LARGEST_FILL, "AllocationError", message, [size], mlir.where(op)
        )


def _is_formula(op: mlir.Operation, nest: Structured) -> bool:
    kept, loops = nest.dims[-1], axis_indices(nest.rank)
    compound = (x for indices in nest.indices for x in indices if nests.loop_of(x) is None)
    return (
        nest.is_pure
        and all(dims == kept for dims in nest.dims[nest.input_count :])
        and len(set(kept) - {None}) == len(kept)
        and (not nest.reduced or nest.combiner() is not None)
        and (len(op.results) > 0 or len(nest.yielded) == 1)
        and all(_is_linear(nests.evaluate(x, loops)) for x in compound)
    )


def _is_linear(index: Index) -> bool:
    strides = {axis.poly: stride_of(index, axis) for axis in axes_in(index)}
    rest = index - symbolic.dot(strides, strides.values())
    return not any(map(axes_in, [rest, *strides.values()]))


def _store(lowering: Lowering, value: mlir.Value, array: Lazy) -> Lazy:
    """Puts a tensor into memory, for its later readers too."""
    stored = lowering.stored(lowering.tensors.get(value, array))
    if value in lowering.tensors:
        lowering.tensors[value] = stored
    return stored


class _Body:
    """The formula for each value of a pure body."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self.nodes: dict[mlir.Value, Node] = {}

    def __getitem__(self, value: mlir.Value) -> Node:
        return self.nodes.get(value) or node_of(self.lowering[value], dtypes.dtype_of(value.type))

    def add(self, op: mlir.Operation, indices: Sequence[Index]) -> None:
        self.nodes[op.result] = self._formula(op, indices)

    def _formula(self, op: mlir.Operation, indices: Sequence[Index]) -> Node:
        if op.name == "linalg.index":
            return position(indices[mlir.attribute(op, "dim")])
        if op.name.endswith(".constant"):
            array, is_index = nests.constant_of(op), isinstance(op.result.type, ir.IndexType)
            return position(int(array)) if is_index else Constant(array.dtype, (), array)
        if op.name == "tensor.extract":
            source, *at = op.operands
            return self._gather(source, [self[index] for index in at])
        inputs = [self[operand] for operand in op.operands]
        known = [node.index for node in inputs if isinstance(node, Position)]
        index = symbolic_result(op, known) if len(known) == len(inputs) else None
        is_position = index is not None and _is_linear(index)
        return position(index or 0) if is_position else apply(Operation.of(op), *inputs)

    def _gather(self, source: mlir.Value, indices: Sequence[Node]) -> Node:
        array: Lazy = self.lowering[source]
        linear = [index.index if isinstance(index, Position) else 0 for index in indices]
        scattered = [axis for axis, index in enumerate(indices) if not isinstance(index, Position)]
        if not scattered:
            return array.at(linear)
        array = _store(self.lowering, source, array)
        point = dict(zip(axes(len(linear)), linear, strict=True))
        return Load(
            array.dtype,
            tuple(indices[axis] for axis in scattered),
            storage=array.load.storage,
            offset=symbolic.substitute(array.load.offset, point),
            strides=tuple(array.strides[axis] for axis in scattered),
        )


def _one_point_at_a_time(
    lowering: Lowering,
    op: mlir.Operation,
    nest: Structured,
    operands: Sequence[Any],
    extents: Shape,
) -> list[Any]:
    """Plain loops, for a body with effects or vectors, or a reduction that has to stay in order."""
    inputs, outputs = operands[: nest.input_count], operands[nest.input_count :]
    outputs = [lowering.copy(output) for output in outputs] if len(op.results) else outputs
    lowering.enter(op)
    arrays, outer = [*inputs, *outputs], lowering.indices
    lowering.prepare(*(array for array in arrays if isinstance(array, Lazy)))
    lowering.has_scalar_loops = True
    with loop_nest(extents) as point, lowering.region():
        lowering.indices = point
        places = [[nests.evaluate(index, point) for index in indices] for indices in nest.indices]
        arguments = [
            element(lowering, array, place, argument.type) if isinstance(array, Lazy) else array
            for array, place, argument in zip(arrays, places, nest.block.arguments, strict=False)
        ]
        results = lowering.run(nest.block, arguments)
        results = [
            lowering.copy(x) if isinstance(x, Lazy) and len(results) > 1 else x for x in results
        ]
        for output, place, result in zip(outputs, places[nest.input_count :], results, strict=True):
            store_element(lowering, output, place, result)
    lowering.indices = outer
    return list(outputs[: len(op.results)])
