"""The vector layer: values of static shape, with explicit transfers to and from arrays."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import BoundsError, ShapeError, TraceError, UnsupportedError
from ...ir import dtypes, routines, structured, symbolic, trace
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Shape
from ...ir.trace import create, emit
from ..arrays import elementwise, indexing, shapes
from ..core import broadcasting, hooks, operands
from ..core.values import Array, Tensor, Vector, as_index, describe, from_reg


def _type(shape: Any, dtype: dtypes.DType) -> Any:
    sizes = [operator.index(size) for size in (shape if np.iterable(shape) else [shape])]
    if not sizes or min(sizes) < 1:
        raise ShapeError(f"a vector needs at least one axis, and positive sizes, not {sizes}")
    if dtype.kind == "c":
        raise UnsupportedError("vectors cannot hold complex numbers")
    return ir.VectorType.get(sizes, dtypes.element_type(dtype))


def _vectors(name: str, *values: Any) -> None:
    for value in values:
        if not isinstance(value, Vector):
            raise TraceError(f"mb.vector.{name} needs a vector, not {describe(value)}")


def _window(
    array: Array, index: Any, shape: Sequence[int], strict: bool
) -> tuple[Shape, dict[str, Any]]:
    """The checked position of a transfer, and its attributes. Only upper ends may overhang."""
    at = tuple(map(as_index, index if isinstance(index, tuple | list) else [index]))
    if len(at) != array.ndim or len(shape) > array.ndim:
        problem = f"cannot place a vector of shape {list(shape)} in {describe(array)}"
        raise ShapeError(f"{problem} at {len(at)} indices")
    leading, inside = array.ndim - len(shape), []
    for axis, (start, size) in enumerate(zip(at, array._shape, strict=True)):
        lanes = 1 if axis < leading else shape[axis - leading]
        room, must_fit = size - start - lanes, strict or axis < leading
        if trace.current().bounds_check:
            message = (
                f"{lanes} lanes from index {{}} are out of bounds for axis {axis} with size {{}}"
            )
            routines.require([start, room if must_fit else 0], BoundsError, message, start, size)
        inside.append(must_fit or symbolic.is_nonnegative(room))
    lanes_map = ir.AffineMap.get_minor_identity(array.ndim, len(shape))
    return at, {"permutation_map": lanes_map, "in_bounds": inside[leading:]}


def _walks_forward(array: Array) -> bool:
    """Whether the array's axes are the last axes of its frame, so that no copy is needed."""
    view = array._view
    trailing = range(len(view.frame) - array.ndim, len(view.frame))
    return [axis.along for axis in view.axes] == list(trailing) and not view.flipped


def load(array: Any, index: Any, shape: Any, padding: Any = None) -> Vector:
    """Reads a vector from the last axes of `array`, starting at `index`.

    Lanes past the end hold `padding`. Without padding, they raise `BoundsError`.

    >>> @mb.kernel
    ... def tail(x):
    ...     return mb.vector.load(x, 3, 4, padding=-1)
    >>> tail(np.arange(5))
    array([ 3,  4, -1, -1])
    """
    array = operands.as_array(array)
    type_ = _type(shape, array.dtype)
    at, attributes = _window(array, index, type_.shape, strict=padding is None)
    source = None
    if _walks_forward(array) and 0 not in array._shape:
        source = array._cell.part(array._view)
        at = (0,) * (len(array._view.frame) - array.ndim) + at
        attributes["permutation_map"] = ir.AffineMap.get_minor_identity(len(at), type_.rank)
    fill = operands.to_reg(0 if padding is None else padding, array.dtype).value
    parts = [
        array._tensor() if source is None else source,
        list(map(symbolic.to_value, at)),
        fill,
        [],
    ]
    return Vector(Reg(emit("vector.transfer_read", parts, type_, **attributes), array.dtype))


def store(vector: Vector, array: Array, index: Any) -> None:
    """Writes `vector` to the last axes of `array` at `index`. Lanes past the end are dropped."""
    _vectors("store", vector)
    if not isinstance(array, Array):
        raise TraceError(
            f"mb.vector.store needs a traced array, not {describe(array)}", fix="Use mb.asarray."
        )
    cell, lanes = array._target(), vector._reg.cast(array.dtype).value
    at, attributes = _window(array, index, vector.shape, strict=False)
    cell.reach()
    if cell.in_buffer and _walks_forward(array) and not cell.mirror:
        at = (0,) * (len(array._view.frame) - array.ndim) + at
        attributes["permutation_map"] = ir.AffineMap.get_minor_identity(len(at), vector.ndim)
        target = cell.part(array._view, write=True)
        create(
            "vector.transfer_write",
            [lanes, target, list(map(symbolic.to_value, at)), []],
            **attributes,
        )
        return
    # Otherwise the lanes go through a tensor, of which the part that fits is assigned.
    blank = structured.empty(vector._shape, array.dtype)
    origin = [symbolic.to_value(0)] * vector.ndim
    whole = {
        "permutation_map": ir.AffineMap.get_identity(vector.ndim),
        "in_bounds": [True] * vector.ndim,
    }
    tensor = emit("vector.transfer_write", [lanes, blank, origin, []], blank.type, **whole)
    source: Array = Tensor._of(tensor, vector._shape, array.dtype)
    view = array._view
    for start in at[: array.ndim - vector.ndim]:
        view = view.indexed(0, start)
    for axis, start in enumerate(at[array.ndim - vector.ndim :]):
        start = symbolic.minimum(start, view.shape[axis])
        count = symbolic.minimum(vector._shape[axis], view.shape[axis] - start)
        view = view.sliced(axis, start, count)
        source = source._sliced(axis, 0, count)
    cell.write(view, source._operand())


def broadcast(value: Any, shape: Any, dtype: Any = None) -> Vector:
    """A scalar or a smaller vector, repeated to fill `shape`."""
    value = operands.scalar_if_no_axes(operands.as_operand(value))
    dtype = operands.result_type(value) if dtype is None else dtypes.canonical(dtype)
    sizes = tuple(_type(shape, dtype).shape)
    if isinstance(value, Array):
        raise TraceError(f"cannot broadcast the array {describe(value)}", fix="Use mb.vector.load.")
    if isinstance(value, Vector):
        return shapes.broadcast_to(value.astype(dtype), sizes)
    return Vector(operands.to_reg(value, dtype).broadcast(sizes))


def iota(shape: Any, dtype: Any = np.int32, axis: int = -1) -> Vector:
    """A vector whose lanes hold their own position along `axis`."""
    dtype = dtypes.canonical(dtype)
    sizes = tuple(_type(shape, dtype).shape)
    axis = operands.as_axis(axis, len(sizes))
    steps = emit("vector.step", [], ir.VectorType.get([sizes[axis]], ir.IndexType.get()))
    line = Vector(Reg(steps).convert("arith.index_cast", dtypes.I64).cast(dtype))
    return broadcast(line.reshape(-1, *[1] * (len(sizes) - 1 - axis)), sizes)


def contract(lhs: Vector, rhs: Vector, acc: Any = None, subscripts: str | None = None) -> Any:
    """`acc` plus a sum of products: `lhs @ rhs`, or what einsum's `subscripts` say.

    >>> @mb.kernel
    ... def dot():
    ...     steps = mb.vector.iota(4, np.float32)
    ...     return mb.vector.contract(3 * steps, 2 * steps)
    >>> dot()
    np.float32(84.0)
    """
    _vectors("contract", lhs, rhs)
    if isinstance(acc, str):
        acc, subscripts = None, acc
    if subscripts is None:
        rows, columns = "m"[: lhs.ndim - 1], "n"[: rhs.ndim - 1]
        batch = "abcdefgh"[: max(lhs.ndim - 2, 0)]
        subscripts = f"{batch}{rows}k,{batch}k{columns}->{batch}{rows}{columns}"
    inputs, _, output = subscripts.replace(" ", "").partition("->")
    left, _, right = inputs.partition(",")
    sizes = dict(zip(left + right, lhs.shape + rhs.shape, strict=False))
    loops = list(dict.fromkeys(output + left + right))
    appearances = [sum(loop in labels for labels in (left, right, output)) for loop in loops]
    fits = all(
        tuple(map(sizes.get, labels)) == x.shape and len(set(labels)) == x.ndim
        for labels, x in ((left, lhs), (right, rhs))
    )
    if not fits or min(appearances) < 2 or len(loops) == len(output):
        raise ShapeError(f"cannot contract {describe(lhs)} with {describe(rhs)} as '{subscripts}'")
    dtype = operands.result_type(lhs, rhs, *([] if acc is None else [acc]))
    if dtype == dtypes.BOOL:
        raise UnsupportedError("vectors of bool cannot be contracted")
    work, shape = dtypes.widened(dtype), tuple(sizes[loop] for loop in output)
    if getattr(acc, "ndim", 0):
        broadcasting.require_broadcasts(acc, shape)
    total = operands.to_reg(0 if acc is None else acc, work).broadcast(shape).value
    maps = [
        structured.affine_map(len(loops), tuple(map(loops.index, x))) for x in (left, right, output)
    ]
    kinds = structured.iterator_types("vector", len(loops), range(len(output)))
    factors = [x._reg.cast(dtype).cast(work).value for x in (lhs, rhs)]
    value = emit(
        "vector.contract", [*factors, total], total.type, indexing_maps=maps, iterator_types=kinds
    )
    return from_reg(Reg(value, work).cast(dtype))


hooks.vector_matmul.define(contract)


def outerproduct(lhs: Vector, rhs: Vector, acc: Any = None) -> Any:
    """`acc + lhs[:, None] * rhs[None, :]`, for vectors with one axis."""
    _vectors("outerproduct", lhs, rhs)
    if lhs.ndim != 1 or rhs.ndim != 1:
        raise ShapeError(
            f"an outer product needs one axis each, not {describe(lhs)} and {describe(rhs)}"
        )
    return lhs.reshape(-1, 1) * rhs if acc is None else fma(lhs.reshape(-1, 1), rhs, acc)


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    inputs = [operands.as_operand(x) for x in (a, b, c)]
    dtype = operands.result_type(*inputs)
    if dtypes.kind(dtype) != "f":
        return a * b + c
    return elementwise.pointwise(Reg.fma, inputs, [dtypes.widened(dtype)] * 3, dtype)


def transpose(vector: Vector, permutation: Sequence[int] | None = None) -> Any:
    """The vector with its axes reordered; reversed, by default."""
    _vectors("transpose", vector)
    return vector.transpose(permutation)


@hooks.vector_transpose.define
def _transpose(vector: Vector, order: list[int]) -> Vector:
    type_ = _type([vector.shape[axis] for axis in order], vector.dtype)
    value = emit(
        "vector.transpose", [vector.value], type_, permutation=ir.DenseI64ArrayAttr.get(order)
    )
    return Vector(Reg(value, vector.dtype))


def shape_cast(vector: Vector, shape: Any) -> Any:
    """The same lanes, in row-major order, under another shape."""
    _vectors("shape_cast", vector)
    return vector.reshape(shape)


@hooks.vector_reshape.define
def _reshape(vector: Vector, shape: Shape) -> Any:
    if not shape:
        return extract(vector, (0,) * vector.ndim)
    if shape == vector._shape:
        return vector
    return Vector(
        Reg(emit("vector.shape_cast", [vector.value], _type(shape, vector.dtype)), vector.dtype)
    )


@hooks.vector_index.define
def extract(vector: Vector, position: Any) -> Any:
    """`vector[position]`: integers, which may be traced, None, and slices with a step of 1."""
    _vectors("extract", vector)
    spelled = indexing.spelled_out(vector, indexing.items_of(position))
    items = [item for item in spelled if item is not Ellipsis]
    keys = [item for item in items if item is not None]
    if any(
        isinstance(key, Array) or (isinstance(key, slice) and key.step not in (None, 1))
        for key in keys
    ):
        raise UnsupportedError("a vector takes integers and slices with a step of 1 as indices")
    spans = [
        range(size)[key if isinstance(key, slice) else slice(None)]
        for key, size in zip(keys, vector.shape, strict=True)
    ]
    if (sizes := tuple(map(len, spans))) != vector.shape:
        part = {
            "offsets": [span.start for span in spans],
            "sizes": sizes,
            "strides": [1] * len(spans),
        }
        value = emit(
            "vector.extract_strided_slice", [vector.value], _type(sizes, vector.dtype), **part
        )
        vector = Vector(Reg(value, vector.dtype))
    fixed = [axis for axis, key in enumerate(keys) if not isinstance(key, slice)]
    result: Any = vector
    if fixed:
        at = [indexing.position(as_index(keys[axis]), sizes[axis], axis) for axis in fixed]
        if fixed != list(range(len(fixed))):
            vector = shapes.moveaxis(vector, fixed, range(len(fixed)))
        rest = vector.shape[len(fixed) :]
        type_ = _type(rest, vector.dtype) if rest else dtypes.element_type(vector.dtype)
        static = ir.DenseI64ArrayAttr.get(structured.static_sizes(at))
        sources = [vector.value, *structured.dynamic_values(at)]
        result = from_reg(
            Reg(emit("vector.extract", sources, type_, static_position=static), vector.dtype)
        )
    kept = iter(result.shape)
    shape = [
        1 if item is None else next(kept)
        for item in items
        if item is None or isinstance(item, slice)
    ]
    if not shape:
        return result
    return result.reshape(shape) if result.ndim else broadcast(result, shape)
