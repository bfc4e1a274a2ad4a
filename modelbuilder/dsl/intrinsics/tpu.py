"""Mosaic's own ops on vectors, emitted in its `tpu` dialect."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import BoundsError, DomainError, ShapeError, TraceError
from ...ir import dtypes, mlir, routines, symbolic, trace
from ...ir.dtypes import BF16, BOOL, F32, I32, I64, DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ..core import operands
from ..core.operands import as_axis
from ..core.values import Vector, as_index, describe
from . import vector


def _emit(
    name: str, inputs: Sequence[mlir.Value], shape: Any, dtype: DType, **attributes: Any
) -> Vector:
    type_ = vector._type(shape, dtype)
    return Vector(Reg(trace.emit(f"tpu.{name}", inputs, type_, **attributes), dtype))


def _require_vectors(name: str, *values: Any) -> None:
    for value in values:
        if not isinstance(value, Vector):
            raise TraceError(
                f"mb.tpu.{name} needs a vector, not {describe(value)}", fix="Use mb.vector.load."
            )


def _word(number: int, signed: bool = False) -> Any:
    return ir.IntegerAttr.get(
        (ir.IntegerType.get_signed if signed else ir.IntegerType.get_signless)(32), number
    )


def matmul(
    lhs: Vector,
    rhs: Vector,
    acc: Any = None,
    *,
    transpose_lhs: bool = False,
    transpose_rhs: bool = False,
) -> Vector:
    """`acc + lhs @ rhs` in float32, for matrices of float32 or bfloat16.

    >>> @mb.kernel(backend="tpu", simulate=True)
    ... def gram(x):
    ...     rows = mb.vector.load(x, (0, 0), x.shape)
    ...     return mb.tpu.matmul(rows, rows, transpose_rhs=True)
    >>> gram(np.ones((2, 3), np.float32))
    array([[3., 3.],
           [3., 3.]], dtype=float32)
    """
    _require_vectors("matmul", lhs, rhs)
    problem = f"cannot multiply {describe(lhs)} by {describe(rhs)}"
    if not {lhs.dtype, rhs.dtype} <= {F32, BF16}:
        raise TraceError(f"{problem}: the matrix unit takes float32 and bfloat16", fix="Use @.")
    m, n = int(bool(transpose_lhs)), int(not transpose_rhs)  # the axes that are kept
    if lhs.ndim != 2 or rhs.ndim != 2 or lhs.shape[1 - m] != rhs.shape[1 - n]:
        raise ShapeError(f"{problem}: they must be matrices whose inner sizes are equal")
    shape, dtype = (lhs.shape[m], rhs.shape[n]), lhs.dtype if lhs.dtype == rhs.dtype else F32
    total = vector.broadcast(0 if acc is None else acc, shape, F32)
    numbers = f"[{1 - m}], [{1 - n}], [{m}], [{n}], [0, {m}, 1, {n}], [], []"
    return _emit(
        "matmul",
        [lhs._reg.cast(dtype).value, rhs._reg.cast(dtype).value, total.value],
        shape,
        F32,
        dimension_numbers=ir.Attribute.parse(f"#tpu.dot_dimension_numbers<{numbers}>"),
        transpose_lhs_hint=False,
    )


def iota(shape: Sequence[int], axis: int = -1) -> Vector:
    """An int32 vector whose lanes hold their own position along `axis`.

    >>> mb.kernel(lambda: mb.tpu.iota((2, 2), 0), backend="interpreter")().tolist()
    [[0, 0], [1, 1]]
    """
    axis = as_axis(axis, vector._type(shape, I32).rank)
    return _emit("iota", [], shape, I32, dimensions=ir.DenseI32ArrayAttr.get([axis]))


def rotate(
    x: Vector, amount: Any, axis: int = -1, *, stride: int = 0, stride_axis: int | None = None
) -> Vector:
    """`np.roll` by an amount that may be traced, and grows by `stride` along `stride_axis`.

    >>> skewed = lambda: mb.tpu.rotate(mb.tpu.iota((2, 4)), 1, stride=1, stride_axis=0)
    >>> mb.kernel(skewed, backend="interpreter")().tolist()
    [[3, 0, 1, 2], [2, 3, 0, 1]]
    """
    _require_vectors("rotate", x)
    axis, options = as_axis(axis, x.ndim), {}
    if stride := operator.index(stride):
        if stride_axis is None or as_axis(stride_axis, x.ndim) == axis:
            raise DomainError("a rotation with a stride needs a stride_axis other than its axis")
        options["stride"] = _word(stride % x.shape[axis], signed=True)
        options["stride_dimension"] = _word(as_axis(stride_axis, x.ndim), signed=True)
    by = symbolic.to_reg(as_index(amount, "an amount") % x.shape[axis]).cast(I32)
    return _emit(
        "dynamic_rotate",
        [x.value, by.value],
        x.shape,
        x.dtype,
        dimension=_word(axis, signed=True),
        **options,
    )


def gather(x: Vector, indices: Sequence[int], axis: int = -1) -> Vector:
    """`np.take`, by indices that are known while tracing.

    >>> picks = lambda: mb.tpu.gather(10 * mb.tpu.iota((1, 4)), [3, 0, -2])
    >>> mb.kernel(picks, backend="interpreter")().tolist()
    [[30, 0, 20]]
    """
    _require_vectors("gather", x)
    axis, positions = as_axis(axis, x.ndim), [operator.index(index) for index in indices]
    size = x.shape[axis]
    for index in positions:
        if not -size <= index < size:
            raise BoundsError(f"index {index} is out of bounds for axis {axis} with size {size}")
    shape = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
    listed = ir.DenseI32ArrayAttr.get([index % size for index in positions])
    return _emit("gather", [x.value], shape, x.dtype, dimension=_word(axis), indices=listed)


def dynamic_gather(x: Vector, indices: Vector, axis: int = -1) -> Vector:
    """`np.take_along_axis`, by a vector of integers.

    >>> @mb.kernel(backend="interpreter")
    ... def reverse():
    ...     at = mb.tpu.iota((1, 4))
    ...     return mb.tpu.dynamic_gather(10 * at, 3 - at)
    >>> reverse().tolist()
    [[30, 20, 10, 0]]
    """
    _require_vectors("dynamic_gather", x, indices)
    axis = as_axis(axis, x.ndim)
    if not dtypes.is_integer(indices.dtype):
        raise TraceError(f"the indices must be integers, not {describe(indices)}")
    if indices.ndim != x.ndim:
        raise ShapeError(f"{describe(indices)} needs as many axes as {describe(x)}")
    size, shape = x.shape[axis], (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    at: Any = vector.broadcast(indices, shape, I64)
    if trace.current().bounds_check:
        message = f"index {{}} is out of bounds for axis {axis} with size {size}"
        low, high = as_index(at.min()), as_index(at.max())
        routines.require([low + size], BoundsError, message, low)
        routines.require([size - 1 - high], BoundsError, message, high)
    at = np.where(at < 0, at + size, at).astype(I32)
    return _emit(
        "dynamic_gather",
        [x.value, at.value],
        shape,
        x.dtype,
        dimensions=ir.DenseI32ArrayAttr.get([axis]),
    )


def concatenate(vectors: Sequence[Vector], axis: int = 0) -> Vector:
    """`np.concatenate`.

    >>> twice = lambda: mb.tpu.concatenate([mb.tpu.iota((1, 2))] * 2, axis=1)
    >>> mb.kernel(twice, backend="interpreter")().tolist()
    [[0, 1, 0, 1]]
    """
    if not (parts := list(vectors)):
        raise ShapeError("mb.tpu.concatenate needs at least one vector")
    _require_vectors("concatenate", *parts)
    axis, dtype = as_axis(axis, parts[0].ndim), operands.result_type(*parts)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ShapeError(f"cannot join {' and '.join(map(describe, parts))} along axis {axis}")
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return _emit(
        "concatenate",
        [x._reg.cast(dtype).value for x in parts],
        shape,
        dtype,
        dimension=_word(axis),
    )


def create_mask(shape: Sequence[int], low: Sequence[Any], high: Sequence[Any]) -> Vector:
    """A bool vector that is True where `low <= position < high` on every axis.

    >>> mb.kernel(lambda n: mb.tpu.create_mask((1, 3), (0, 1), (1, n)), backend="interpreter")(2)
    array([[False,  True, False]])
    """
    if not len(low) == len(high) == vector._type(shape, BOOL).rank:
        raise ShapeError(f"a mask of shape {shape} needs a low and a high end for each axis")
    limits = [symbolic.to_value(as_index(end, "an end of a mask")) for end in (*low, *high)]
    return _emit("create_mask", limits, shape, BOOL)


def all_reduce(x: Vector, axis: int = -1, kind: str = "sum") -> Vector:
    """The "sum", "max" or "min" along `axis`, in every lane of it, with the dtype of `x`.

    >>> mb.kernel(lambda: mb.tpu.all_reduce(mb.tpu.iota((1, 4))), backend="interpreter")().tolist()
    [[6, 6, 6, 6]]
    """
    _require_vectors("all_reduce", x)
    if kind not in ("sum", "max", "min"):
        raise DomainError(f"there is no reduction {kind!r}", fix='Use "sum", "max" or "min".')
    if dtypes.kind(x.dtype) not in "fi":
        raise TraceError(f"mb.tpu.all_reduce needs floats or signed integers, not {describe(x)}")
    work, named = dtypes.widened(x.dtype), ir.Attribute.parse(f"#tpu.reduction_kind<{kind}>")
    total = _emit(
        "all_reduce",
        [x._reg.cast(work).value],
        x.shape,
        work,
        dim=as_axis(axis, x.ndim),
        kind=named,
    )
    return Vector(total._reg.cast(x.dtype))


def broadcast_in_sublanes(x: Vector, lane: int) -> Vector:
    """A matrix like `x`, whose row `i` is filled with `x[0, lane + i]`.

    >>> spread = lambda: mb.tpu.broadcast_in_sublanes(mb.tpu.iota((2, 3)), 1)
    >>> mb.kernel(spread, backend="interpreter")().tolist()
    [[1, 1, 1], [2, 2, 2]]
    """
    _require_vectors("broadcast_in_sublanes", x)
    if x.ndim != 2:
        raise ShapeError(f"mb.tpu.broadcast_in_sublanes needs a matrix, not {describe(x)}")
    if not 0 <= (lane := operator.index(lane)) <= x.shape[1] - x.shape[0]:
        raise BoundsError(f"{x.shape[0]} lanes from {lane} are out of bounds for {describe(x)}")
    return _emit("broadcast_in_sublanes", [x.value], x.shape, x.dtype, lane=_word(lane))
