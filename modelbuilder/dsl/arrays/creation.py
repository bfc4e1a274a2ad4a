"""Functions that make new arrays."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import DomainError, ShapeError, UnsupportedError
from ...ir import dtypes, routines, structured, symbolic
from ...ir.dtypes import BOOL, F64, I64, DType
from ...ir.registers import Reg
from ...ir.symbolic import Index, Shape
from ..core import dispatch, operands
from ..core.dispatch import implements
from ..core.layouts import Alias, Layout, note_byte_order
from ..core.operands import as_array, as_operand
from ..core.values import Array, Scalar, Tensor, Value, Vector, as_extent, as_size, from_index


def new_shape(shape: Any, dtype: DType) -> Shape:
    """The shape of a new array, checked."""
    is_sequence = isinstance(shape, list | tuple) or getattr(shape, "ndim", 0) > 0
    sizes = tuple(map(as_extent, shape if is_sequence else [shape]))
    for size in sizes:
        routines.require([size], ShapeError, "an array cannot have the negative size {}", size)
    if math.prod(size for size in sizes if isinstance(size, int)) * dtype.itemsize >= 2**63:
        raise ShapeError(f"{dtypes.describe(dtype, sizes)} is too big for 64-bit addresses")
    operands.require_addressable(sizes)
    return sizes


def from_function(shape: Shape, dtype: DType, element: Callable[..., Reg]) -> Tensor:
    """An array whose elements are `element` of their indices."""

    def body() -> Reg:
        return element(*map(structured.loop_index, range(len(shape)))).cast(dtype)

    return Tensor._of(structured.tabulate(shape, dtype, [], body), shape, dtype)


def _ordered(new: Tensor, order: str, model: Any = None) -> Tensor:
    """Notes the layout that `order` asks for. It shows only in which reshapes are views."""
    if order not in ("C", "F", "A", "K"):
        raise DomainError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
    if order in ("A", "K") and isinstance(model, Array):
        return new._laid_out_like(model)
    new._cell.layout = Layout(order != "F")
    return new


@implements(np.empty)
def empty(shape: Any, dtype: Any = float, order: str = "C") -> Tensor:
    note_byte_order(dtype)
    dtype = dtypes.canonical(dtype)
    sizes = new_shape(shape, dtype)
    return _ordered(Tensor._of(structured.empty(sizes, dtype), sizes, dtype), order)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tensor:
    note_byte_order(dtype)
    value = operands.scalar_if_no_axes(as_operand(fill_value))
    dtype = operands.result_type(value) if dtype is None else dtypes.canonical(dtype)
    if isinstance(value, Array):
        result = empty(shape, dtype, order)
        result[...] = value
        return result
    sizes = new_shape(shape, dtype)
    filled = structured.fill(sizes, operands.to_reg(value, dtype))
    return _ordered(Tensor._of(filled, sizes, dtype), order)


@implements(np.zeros)
def zeros(shape: Any, dtype: Any = float, order: str = "C") -> Tensor:
    return full(shape, 0, np.dtype(dtype), order)


@implements(np.ones)
def ones(shape: Any, dtype: Any = float, order: str = "C") -> Tensor:
    return full(shape, 1, np.dtype(dtype), order)


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Any:
    a = a if isinstance(a, np.ndarray) else as_operand(a)
    dtype = operands.result_type(a) if dtype is None else dtypes.canonical(dtype)
    if isinstance(a, Vector):
        return Vector(
            operands.to_reg(0 if fill_value is None else fill_value, dtype).broadcast(a.shape)
        )
    shape = getattr(a, "shape", ()) if shape is None else shape
    result = empty(shape, dtype) if fill_value is None else full(shape, fill_value, dtype)
    return _ordered(result, order, a)


def _like(function: Any, fill_value: int | None) -> None:
    @implements(function)
    def like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Any:
        return full_like(a, fill_value, dtype, order, shape=shape)


_like(np.zeros_like, 0)
_like(np.ones_like, 1)
_like(np.empty_like, None)


@implements(np.copy)
def copy(a: Any, order: str = "K") -> Any:
    if isinstance(a, Scalar | Vector) and not operands.is_weak(a):
        return a
    source = as_array(a)
    return _ordered(Tensor._of(source._tensor(), source._shape, source.dtype), order, source)


def contiguous(array: Array) -> Array:
    """`array` itself if NumPy would have it in C order, and otherwise a copy."""
    view, cell = array._view, array._cell
    if view.is_contiguous and cell.layout == Layout():
        return array
    if view.is_contiguous and cell.layout.row_major:
        result = array._viewed(replace(view, alias=Alias()))
    else:
        result = array.copy()
    if cell.layout != Layout():
        doubt = cell.layout.assumes if cell.layout.row_major else None
        cell.alias_of(view).link(result._cell.alias_of(result._view), doubt)
    return result


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Array:
    if not operands.has_traced(a):
        return operands.constant(operands.to_numpy(np.asanyarray(a, dtype, order)))
    if isinstance(a, operands.Listed):
        a = a.as_array(dtype)
    if isinstance(a, list | tuple) and dtype is not None:
        is_flat = operands.are_many_numbers(a)
        a = operands.one_by_one(a, dtype) if is_flat else np.stack([asarray(x, dtype) for x in a])
    array = full((), a, dtype) if operands.is_weak(a) else as_array(a)
    array = array if dtype is None else as_array(array.astype(dtype, copy=False))
    if copy:
        return array.copy(order or "K")
    if order == "F":
        return contiguous(array.T).T
    return contiguous(array) if order == "C" else array


def captured(value: Any) -> Any:
    """A list or a NumPy array as a traced array. A write would not reach the original."""
    if not isinstance(value, list | tuple | np.ndarray):
        return value
    array = asarray(value)
    array._cell.read_only = "a captured array" if isinstance(value, np.ndarray) else ""
    return array


@implements(np.array)
def _array(
    a: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0
) -> Any:
    result = asarray(a, dtype, order, copy=copy)
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


implements(np.ascontiguousarray)(
    lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1)
)
implements(np.asfortranarray)(lambda a, dtype=None: _array(a, dtype, copy=None, order="F", ndmin=1))


@implements(np.indices)
def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = [arange(size, dtype=dtype) for size in dimensions]
    grids = dispatch.call(np.meshgrid, *lines, indexing="ij", sparse=sparse)
    return grids if sparse else asarray(grids, dtype)


def steps_in(span: Index, distance: Index) -> Index:
    """How many points lie `distance` apart, which is positive, in a span that is not negative."""
    if isinstance(distance, int):
        return symbolic.ceildiv(span, distance)
    length, step = symbolic.to_reg(span), symbolic.to_reg(distance).maximum(1)
    return symbolic.from_reg((length + step - 1).apply("arith.divui", step), low=0, high=span)


@implements(np.arange)
def arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    bounds = [0, start, step] if stop is None else [start, stop, step]
    if not all(dtypes.is_integer(operands.result_type(bound)) for bound in bounds):
        fix = "Scale an arange of integers."
        known = [b._demand("np.arange", fix)[()] if isinstance(b, Value) else b for b in bounds]
        return asarray(np.arange(*known, dtype=dtype))
    first, last, stride = as_extent(bounds[0]), as_extent(bounds[1]), as_size(bounds[2])
    distance = symbolic.maximum(stride, -stride)
    routines.require([distance - 1], DomainError, "np.arange cannot have a step of zero")
    sign = 1 - 2 * symbolic.minimum(symbolic.relu(-stride), 1)
    count = steps_in(symbolic.relu((last - first) * sign), distance)
    for bound in bounds:
        if operands.result_type(bound) == dtypes.U64:
            message = "np.arange in a kernel needs bounds below 2**63"
            routines.check(operands.to_reg(bound, dtypes.U64) < 2**63, UnsupportedError, message)
    dtype = operands.result_type(I64, *bounds) if dtype is None else dtypes.canonical(dtype)
    shape = new_shape(from_index(count), dtype)
    return from_function(shape, dtype, lambda i: symbolic.to_reg(first + i * stride))


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    if not operands.has_traced([start, stop, num]):
        return asarray(np.linspace(start, stop, num, endpoint, dtype=dtype))
    if np.ndim(start) or np.ndim(stop) or dtypes.is_integer(np.dtype(dtype)):
        raise UnsupportedError("np.linspace with traced ends needs scalars and a float dtype")
    count = as_size(num)
    work = operands.result_type(start, stop, 1.0)
    steps = from_index(symbolic.maximum(count - 1 if endpoint else count, 1))
    position = arange(from_index(count))
    start, stop = (full((), end, work)[()] for end in (start, stop))
    points = position.astype(work) * ((stop - start) / steps) + start
    points = np.where(position == steps, stop, points) if endpoint else points
    return points.astype(dtype or work, copy=False)


def _band(rows: Any, columns: Any, k: Any, dtype: Any, test: Callable[[Reg], Reg]) -> Tensor:
    dtype, diagonal = dtypes.canonical(dtype), as_size(k)
    shape = new_shape((rows, rows if columns is None else columns), dtype)

    def element(i: Index, j: Index) -> Reg:
        return test(symbolic.to_reg(j - i - diagonal))

    return from_function(shape, dtype, element)


@implements(np.eye)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = F64) -> Tensor:  # noqa: N803
    return _band(N, M, k, dtype, lambda above: above.eq(0))


@implements(np.identity)
def _identity(n: Any, dtype: Any = F64) -> Tensor:
    return _eye(n, dtype=dtype)


@implements(np.tri)
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = F64) -> Tensor:  # noqa: N803
    return _band(N, M, k, dtype, lambda above: above <= 0)


def _lower_mask(m: Array, k: Any) -> Tensor:
    if not m.ndim:
        raise ShapeError("a triangle needs an array with at least one axis")
    return _tri(m.shape[-min(m.ndim, 2)], m.shape[-1], k, BOOL)


@implements(np.tril)
def _tril(m: Array, k: Any = 0) -> Any:
    return np.where(_lower_mask(m, k), m, m.dtype.type(0))


@implements(np.triu)
def _triu(m: Array, k: Any = 0) -> Any:
    return np.where(_lower_mask(m, k - 1), m.dtype.type(0), m)
