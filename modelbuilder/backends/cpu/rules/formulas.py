"""Rules for scalar ops and for linalg, both of which become formulas."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ....dsl import dtypes, mlir, symbolic
from ....dsl.errors import UnsupportedError
from ....dsl.mlir import ir
from ....dsl.registers import Reg
from ....dsl.symbolic import Index, Poly, Shape
from ... import linalg
from ...linalg import Structured
from .. import expressions, tasks, unit
from ..expressions import (
    Constant,
    Given,
    Lazy,
    Load,
    Node,
    Position,
    Storage,
    apply,
    axes,
    axis_indices,
    position,
)
from ..lowering import Lowering, is_cheap, rule
from ..memory import Pair, number, parts
from ..scalars import Operation
from ..unit import to_i64
from ..vectorize import Lanes

_LINEAR = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}
_SYMBOLIC = _LINEAR | {"arith.maxsi": symbolic.maximum, "arith.minsi": symbolic.minimum}
_UNSIGNED = {"arith.divui": operator.floordiv, "arith.remui": operator.mod}
_LARGEST_FILL = 2**42  # bytes


def node_of(scalar: Any, dtype: dtypes.DType) -> Node:
    if isinstance(scalar, int | Poly):
        return position(scalar)
    sources = [mlir.producer(part.value) for part in parts(scalar)]
    if all(op is not None and op.name == "arith.constant" for op in sources) and not isinstance(
        scalar, Pair
    ):
        return Constant(dtype, (), linalg.constant_of(sources[0]).view(dtype))
    return Given(dtype, (), scalar)


def scalar_of(lowering: Lowering, node: Node, type_: mlir.Type) -> Any:
    """Computes a formula that mentions no axis."""
    if isinstance(node, Position):
        return node.index if isinstance(type_, ir.IndexType) else to_i64(node.index)
    lowering.prepare(Lazy((), node))
    value = Lanes({})(node)
    return symbolic.from_reg(value) if isinstance(type_, ir.IndexType) else value


@rule("arith.constant", "complex.constant")
def _constant(lowering: Lowering, op: mlir.Operation) -> list[Any]:
    array, type_ = linalg.constant_of(op), op.result.type
    if not isinstance(type_, ir.ShapedType):
        return [int(array) if isinstance(type_, ir.IndexType) else number(array, array.dtype)]
    if op.attributes["value"].is_splat or not array.size:
        return [Lazy(array.shape, Constant(array.dtype, (), array.flat[0] if array.size else None))]
    storage = Storage(
        array.dtype, array.shape, mutable=False, is_temporary=False, constant=lowering.constants[op]
    )
    return [Lazy.over(storage)]


@rule("scalar", "vector.fma")
def _scalar(lowering: Lowering, op: mlir.Operation, *operands: Any) -> list[Any]:
    type_ = op.result.type
    if isinstance(type_, ir.ShapedType):
        if isinstance(type_, ir.MemRefType):
            raise UnsupportedError(f"{op.name} on memrefs is not supported", where=mlir.where(op))
        pairs = zip(operands, op.operands, strict=True)
        nodes = [
            x.node if isinstance(x, Lazy) else node_of(x, dtypes.dtype_of(v.type)) for x, v in pairs
        ]
        return [Lazy(operands[-1].shape, apply(Operation.of(op), *nodes))]
    if op.name == "arith.addf" and dtypes.dtype_of(type_).itemsize > 2 and _accumulates(op):
        return [_reorderable_sum(*operands)]
    is_index = isinstance(type_, ir.IndexType)
    if is_index and op.name in _SYMBOLIC:
        return [_SYMBOLIC[op.name](*operands)]
    if is_index and op.name in _UNSIGNED and operands[1] != 0:
        return [_UNSIGNED[op.name](*operands)]
    result: Any = Operation.of(op)(
        *(to_i64(x) if isinstance(x, int | Poly) else x for x in operands)
    )
    return [symbolic.from_reg(result) if is_index else result]


def _accumulates(add: mlir.Operation) -> bool:
    """Whether `add` is `total += x`, and nothing else reads the total before or after it."""
    users = [use.owner.operation for use in add.result.uses]
    if len(users) != 1 or users[0].name != "memref.store":
        return False
    sources = [mlir.producer(operand) for operand in add.operands if len(list(operand.uses)) == 1]
    return any(
        op and op.name == "memref.load" and op.operands[0] == users[0].operands[1] for op in sources
    )


def _reorderable_sum(*terms: Reg) -> Reg:
    """An addition that LLVM may split among lanes, and fuse with a product."""
    for source in map(mlir.producer, (term.value for term in terms)):
        if source is not None and source.name == "arith.mulf":
            source.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<contract>")
    flags = ir.Attribute.parse("#arith.fastmath<reassoc, contract>")
    return terms[0].apply("arith.addf", terms[1], fastmath=flags)


@rule("affine.apply", "affine.min", "affine.max")
def _affine(lowering: Lowering, op: mlir.Operation, *operands: Index) -> list[Any]:
    map_ = mlir.attribute(op, "map")
    values = [linalg.evaluate(x, operands, operands[map_.n_dims :]) for x in map_.results]
    return [
        functools.reduce(symbolic.maximum if op.name == "affine.max" else symbolic.minimum, values)
    ]


@rule("linalg.index")
def _index(lowering: Lowering, op: mlir.Operation) -> list[Any]:
    return [lowering.indices[mlir.attribute(op, "dim")]]


def require_equal(op: mlir.Operation, sizes: Sequence[Index]) -> Index:
    """One of `sizes`, which are checked to be equal where that is not known."""
    chosen = next((size for size in sizes if isinstance(size, int)), sizes[0])
    for size in dict.fromkeys(sizes):
        if size != chosen:
            message = f"the operands of {op.name} have the sizes {{}} and {{}}"
            tasks.check(
                to_i64(size - chosen).eq(0), "ShapeError", message, [chosen, size], mlir.where(op)
            )
    return chosen


@rule("linalg.*")
def _structured(lowering: Lowering, op: mlir.Operation, *operands: Any) -> list[Any]:
    nest = Structured(op)
    candidates = nest.extents(
        [operand.shape if isinstance(operand, Lazy) else () for operand in operands]
    )
    extents = tuple(require_equal(op, sizes) for sizes in candidates)
    outputs = operands[nest.input_count :]
    if (
        op.name == "linalg.fill"
        and (symbolic.upper_bound(symbolic.product(extents)) or 0) * outputs[0].dtype.itemsize
        > _LARGEST_FILL
    ):
        # Fused away, it would take no memory, but hours.
        size = tasks.byte_count(outputs[0].dtype, extents)
        tasks.check(
            size < _LARGEST_FILL,
            "AllocationError",
            "cannot allocate {} bytes",
            [size],
            mlir.where(op),
        )
    combiner = nest.combiner() if nest.reduced else None
    kept = nest.dims[-1]
    is_simple = (
        nest.is_pure
        and all(dims == kept for dims in nest.dims[nest.input_count :])
        and None not in kept
        and len(set(kept)) == len(kept)
        and (combiner is not None or not nest.reduced)
        and (len(op.results) > 0 or len(outputs) == 1)
    )
    if not is_simple:
        return _one_point_at_a_time(lowering, op, nest, operands, extents)
    # The formula's axes are the output's, followed by the reduced loops.
    order = [*(loop for loop in kept if loop is not None), *nest.reduced]
    indices = [axis_indices(nest.rank)[order.index(loop)] for loop in range(nest.rank)]
    shape = tuple(extents[loop] for loop in order)
    nodes: dict[mlir.Value, Node] = {}
    for number_, (argument, operand) in enumerate(
        zip(nest.block.arguments, operands, strict=False)
    ):
        if not isinstance(operand, Lazy):
            nodes[argument] = node_of(operand, dtypes.dtype_of(argument.type))
        elif any(True for _ in argument.uses):
            dims = nest.dims[number_]
            is_repeated = any(size != 1 and loop not in dims for loop, size in enumerate(extents))
            if is_repeated and number_ < nest.input_count and not is_cheap(operand):
                operand = _store(lowering, op.operands[number_], operand)
            at = [linalg.evaluate(index, indices) for index in nest.indices[number_]]
            if not all(map(_is_linear, at)):
                return _one_point_at_a_time(lowering, op, nest, operands, extents)
            nodes[argument] = operand.at(at)
    formula = _body(lowering, nest, nodes, indices, shape)
    if combiner:
        combine = Operation.of(mlir.producer(nest.yielded[0]))
        results = [
            lowering.reduce(
                Lazy(shape, formula(combiner[1])), len(nest.reduced), combine, outputs[0].node
            )
        ]
    else:
        results = [Lazy(shape, formula(value)) for value in nest.yielded]
    if len(op.results):
        return results
    lowering.write(outputs[0], results[0])
    return []


def _store(lowering: Lowering, value: mlir.Value, array: Lazy) -> Lazy:
    """Puts a tensor into memory, for its later readers too."""
    stored = lowering.stored(lowering.tensors.get(value, array))
    if value in lowering.tensors:
        lowering.tensors[value] = stored
    return stored


def _is_linear(index: Index) -> bool:
    used = expressions.axes_in(index)
    rest = index - symbolic.dot(
        (axis.poly for axis in used), (expressions.stride_of(index, axis) for axis in used)
    )
    return not expressions.axes_in(rest) and not any(
        expressions.axes_in(expressions.stride_of(index, axis)) for axis in used
    )


def _body(
    lowering: Lowering,
    nest: Structured,
    nodes: dict[mlir.Value, Node],
    indices: Sequence[Index],
    shape: Shape,
) -> Any:
    """Turns a pure body into formulas, and returns the function that looks one up."""

    def formula(value: mlir.Value) -> Node:
        return (
            nodes[value]
            if value in nodes
            else node_of(lowering[value], dtypes.dtype_of(value.type))
        )

    for op in nest.body:
        is_index = isinstance(op.result.type, ir.IndexType)
        if op.name == "linalg.index":
            node: Node = position(indices[mlir.attribute(op, "dim")])
        elif op.name.endswith(".constant"):
            array = linalg.constant_of(op)
            node = position(int(array)) if is_index else Constant(array.dtype, (), array)
        elif op.name == "tensor.extract":
            node = _gather(lowering, op.operands[0], [formula(x) for x in list(op.operands)[1:]])
        else:
            inputs: list[Any] = [formula(x) for x in op.operands]
            node = apply(Operation.of(op), *inputs)
            if (
                is_index
                and op.name in _SYMBOLIC | _UNSIGNED
                and all(isinstance(x, Position) for x in inputs)
            ):
                if op.name in _LINEAR or not node.axes:
                    index = (
                        (_SYMBOLIC | _UNSIGNED)[op.name](*(x.index for x in inputs))
                        if inputs[1].index != 0 or op.name not in _UNSIGNED
                        else 0
                    )
                    node = position(index) if _is_linear(index) else node
        nodes[op.result] = node
    return formula


def _gather(lowering: Lowering, source: mlir.Value, indices: Sequence[Node]) -> Node:
    array: Lazy = lowering[source]
    linear = [index.index if isinstance(index, Position) else 0 for index in indices]
    if all(isinstance(index, Position) for index in indices):
        return array.at(linear)
    array = _store(lowering, source, array)
    scattered = [
        (x, stride)
        for x, stride in zip(indices, array.strides, strict=True)
        if not isinstance(x, Position)
    ]
    offset = symbolic.substitute(
        array.load.offset, dict(zip(axes(len(linear)), linear, strict=True))
    )
    inputs, strides = zip(*scattered, strict=True)
    return Load(array.dtype, inputs, storage=array.load.storage, offset=offset, strides=strides)


def element(lowering: Lowering, array: Lazy, indices: Sequence[Index], type_: mlir.Type) -> Any:
    """One element, which is a vector if `indices` leave axes over."""
    lanes = array.shape[len(indices) :]
    node = array.at([*indices, *axis_indices(len(lanes))])
    return Lazy(lanes, node) if lanes else scalar_of(lowering, node, type_)


def store_element(lowering: Lowering, view: Lazy, indices: Sequence[Index], value: Any) -> None:
    lanes = view.shape[len(indices) :]
    place = Lazy(lanes, view.at([*indices, *axis_indices(len(lanes))]))
    if lanes:
        lowering.write(place, value)
    else:
        lowering.pointer(place, write=True).store(
            to_i64(value) if isinstance(value, int | Poly) else value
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
    unit.current().has_scalar_loops = True
    with tasks.nest(extents) as point, lowering.region():
        lowering.indices = point
        places = [[linalg.evaluate(index, point) for index in indices] for indices in nest.indices]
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
