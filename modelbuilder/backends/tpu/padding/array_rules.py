"""Rules for whole arrays whose sizes are dynamic."""

import math
from collections.abc import Sequence
from typing import Any

from ....ir import dtypes, effects, mlir, nests, structured, symbolic
from ....ir.dtypes import DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.structured import Operand
from ....ir.trace import create, new_block, to_attribute
from ..kernels.terms import LENGTHS, shape_of
from .padder import (
    Padded,
    Padder,
    Size,
    UnboundedError,
    as_index,
    at_origin,
    corner,
    held,
    rule,
)


@rule("tensor.empty")
def _empty(padder: Padder, op: mlir.Operation) -> list[Any]:
    sizes = list(map(padder.size, nests.merged(op.result.type.shape, iter(op.operands))))
    dtype = dtypes.dtype_of(op.result.type)
    return [Padded(sizes, [None] * len(sizes), lambda shape: structured.empty(tuple(shape), dtype))]


@rule("linalg.fill")
def _fill(padder: Padder, op: mlir.Operation) -> list[Any]:
    value = Reg(op.operands[0])
    return [
        padder[op.operands[1]]._replace(make=lambda shape: structured.fill(tuple(shape), value))
    ]


@rule("tensor.dim")
def _dim(padder: Padder, op: mlir.Operation) -> list[Any]:
    if not isinstance(axis := padder.indices(op.operands[1]), int):
        raise UnboundedError
    return [symbolic.to_value(as_index(padder[op.operands[0]].sizes[axis]))]


@rule("tensor.cast")
def _cast(padder: Padder, op: mlir.Operation) -> list[Any]:
    return [padder[op.operands[0]]]


@rule("tensor.extract")
def _extract(padder: Padder, op: mlir.Operation) -> list[Any]:
    tensor, *at = op.operands
    is_inner = op.parent.name.startswith("linalg.")
    with ir.InsertionPoint(op.parent if is_inner else op):
        static = padder.tensor(tensor)
    return list(create(op.name, [static, *at], [op.result.type]).results)


@rule("tensor.reshape")
def _reshape(padder: Padder, op: mlir.Operation) -> list[Any]:
    """Padding stays in place if one axis is dynamic, with as many elements before it as before."""
    source, listing = padder[op.operands[0]], mlir.producer(op.operands[1])
    if listing is None or listing.name != "tensor.from_elements":
        raise UnboundedError
    tensor, sizes = padder.tensor(op.operands[0]), list(map(padder.size, listing.operands))

    def before(sizes: Sequence[Size]) -> list[int]:
        static = [size if isinstance(size, int) else 1 for size in sizes]
        return [math.prod(static[:i]) for i, size in enumerate(sizes) if not isinstance(size, int)]

    others = math.prod(size for size in sizes if isinstance(size, int))
    bound, rest = divmod(math.prod(shape_of(tensor)), others or 1)
    if before(source.sizes) != before(sizes) or len(before(sizes)) > 1 or rest:
        raise UnboundedError
    shape = tuple(size if isinstance(size, int) else bound for size in sizes)
    return [held(structured.reshape(tensor, shape, dtypes.dtype_of(tensor.type)), sizes)]


@rule("mb.scan")
def _scan(padder: Padder, op: mlir.Operation) -> list[Any]:
    source, callee = padder.tensor(op.operands[0]), effects.callee_of(op)
    name = f"mb.scan.{len(mlir.operations(mlir.body(callee.parent)))}_static"
    declared = callee.clone(ir.InsertionPoint(callee)).operation
    declared.attributes["sym_name"] = to_attribute(name)
    declared.attributes["function_type"] = to_attribute(ir.FunctionType.get(*[[source.type]] * 2))
    options = {key: op.attributes[key] for key in ("axis", "combine")}
    call = create(
        op.name, [source], [source.type], callee=ir.FlatSymbolRefAttr.get(name), **options
    )
    return [held(call.result, padder[op.operands[0]].sizes)]


def repeats_of(op: mlir.Operation) -> tuple[mlir.Value, dict[int, mlir.Value]] | None:
    """If `op` is a broadcast that the run decides: its source, and by axis each step of 0 or 1."""
    if op.name != "linalg.generic" or len(op.operands) != 1:
        return None
    extract = mlir.producer(mlir.operations(mlir.body(op))[-1].operands[0])
    if extract is None or extract.name != "tensor.extract" or extract.parent != op:
        return None
    (source, *at), steps = extract.operands, {}
    for axis, position in enumerate(at):
        counter = mlir.producer(position)
        if counter is not None and counter.name == "arith.muli":
            steps[axis], counter = counter.operands[0], mlir.producer(counter.operands[1])
        if (
            counter is None
            or counter.name != "linalg.index"
            or mlir.attribute(counter, "dim") != axis
        ):
            return None
    is_whole = len(at) == op.result.type.rank
    return (source, steps) if steps and is_whole and all(map(_is_bit, steps.values())) else None


def _is_bit(step: mlir.Value) -> bool:
    """Whether `step` is `min(max(x, 0), 1)`, from outside any linalg op."""
    for name, limit in (("arith.minsi", 1), ("arith.maxsi", 0)):
        op = mlir.producer(step)
        if op is None or op.name != name or op.parent.name.startswith("linalg."):
            return False
        if mlir.constant_integer(op.operands[1]) != limit:
            return False
        step = op.operands[0]
    return True


def _repeated(
    source: Padded, sizes: Sequence[Size], steps: dict[int, mlir.Value], dtype: DType
) -> Padded:
    """A choice between each element and the first, since a gather would need the whole axis."""

    def make(shape: Sequence[int]) -> mlir.Value:
        shape, loops = tuple(shape), tuple(range(len(shape)))
        x = source.make([min(n, most or n) for n, most in zip(shape, source.bounds, strict=True)])
        if shape_of(x) != shape:
            box, larger = at_origin(shape_of(x)), structured.empty(shape, dtype)
            x = box.emit("tensor.insert_slice", [x, larger], larger.type)
        for axis, step in steps.items():
            first = corner(x, [1 if i == axis else n for i, n in enumerate(shape)])
            dims = tuple(None if i == axis else i for i in loops)
            operands = [Operand(first, dims, dtype), Operand(x, loops, dtype)]
            x = structured.tabulate(shape, dtype, operands, Reg(step).eq(0).select)
        return x

    return Padded(sizes, [None if i in steps else n for i, n in enumerate(source.bounds)], make)


@rule("linalg.generic", "linalg.matmul")
def _structured(padder: Padder, op: mlir.Operation) -> list[Any]:
    if found := repeats_of(op):
        sizes, dtype = padder[op.operands[0]].sizes, dtypes.dtype_of(op.result.type)
        return [_repeated(padder[found[0]], sizes, found[1], dtype)]
    nest = nests.Structured(op)
    operands = [padder[operand] for operand in op.operands]
    sizes = [
        next((size for size in given if isinstance(size, int)), given[0])
        for given in nest.extents([x.sizes for x in operands])
    ]
    bounds = [
        size
        if isinstance(size, int)
        else min((x for x in given if x is not None), default=None) or padder.choice_bound(size)
        for size, given in zip(sizes, nest.extents([x.bounds for x in operands]), strict=True)
    ]
    short = [loop for loop in nest.reduced if not isinstance(sizes[loop], int)]
    count, maps = nest.input_count, mlir.indexing_maps(op) or []
    if len(op.results) != 1:
        raise UnboundedError

    def make(shape: Sequence[int]) -> mlir.Value:
        wanted = dict(zip(nest.dims[-1], shape, strict=True))
        extents = [
            wanted.get(loop) or padder.shape([sizes[loop]], [bounds[loop]])[0]
            for loop in range(nest.rank)
        ]
        tensors = [
            x.make([1 if loop is None else extents[loop] for loop in dims])
            for x, dims in zip(operands, nest.dims, strict=True)
        ]
        inputs = [*tensors[:count], *(sizes[loop] for loop in short)]
        scalars = [structured.affine_map(nest.rank, ())] * len(short)
        new = create(
            "linalg.generic", [inputs, tensors[count:]], [tensors[-1].type], 1,
            indexing_maps=[*maps[:count], *scalars, maps[-1]],
            iterator_types=structured.iterator_types("linalg", nest.rank, nest.dims[-1]),
        )  # fmt: skip
        for name in op.attributes:
            if name.startswith("mb."):
                new.attributes[name] = op.attributes[name]
        new.attributes[LENGTHS] = to_attribute(short)
        _copy_body(op, new)
        return new.result

    def pick(values: Sequence[Any], unit: int) -> list[Any]:
        return [unit if loop is None else values[loop] for loop in nest.dims[-1]]

    result = Padded(pick(sizes, 1), pick(bounds, 1), make)
    if None in result.bounds:
        return [result]
    return [held(make(padder.shape(result.sizes, result.bounds)), result.sizes)]


def _copy_body(old: mlir.Operation, new: mlir.Operation) -> None:
    types = [getattr(operand.type, "element_type", operand.type) for operand in new.operands]
    with new_block(new, types) as arguments:
        given = list(mlir.body(old).arguments)
        values = dict(zip(given, [*arguments[: len(given) - 1], arguments[-1]], strict=True))
        for op in mlir.operations(mlir.body(old)):
            copy = op.clone().operation
            for number, operand in enumerate(op.operands):
                copy.operands[number] = values.get(operand, operand)
            values.update(zip(op.results, copy.results, strict=True))
