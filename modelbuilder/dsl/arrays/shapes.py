"""Functions that rearrange an array. Like NumPy's, they give views where they can."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import ShapeError, UnsupportedError
from ...ir import routines, structured, symbolic
from ...ir.symbolic import Shape
from ..core import broadcasting, hooks, operands
from ..core.dispatch import implements
from ..core.functions import packed
from ..core.layouts import Alias
from ..core.operands import as_array, as_axes, as_axis
from ..core.values import Array, Tensor, Value, Vector, describe, from_index
from ..core.views import Axis, View
from . import creation

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
implements(np.result_type)(operands.result_type)
implements(np.can_cast)(lambda a, *args, **kwargs: np.can_cast(a.dtype, *args, **kwargs))
implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.isrealobj)(lambda x: x.dtype.kind != "c")


def resolve_shape(a: Value, shape: Any) -> Shape:
    """`shape` with its -1 filled in, checked to hold as many elements as `a`."""
    sizes, count = list(operands.as_shape(shape, a._shape)), symbolic.product(a._shape)
    problem = f"cannot reshape {describe(a)} to {sizes}"
    if sizes.count(-1) == 1:
        others = -symbolic.product(sizes)
        routines.require([others - 1] if isinstance(others, int) else [], ShapeError, problem)
        missing = symbolic.exact_quotient(count, others)
        sizes[sizes.index(-1)] = count // others if missing is None else missing
    routines.require(sizes, ShapeError, routines.literal(problem))
    operands.require_addressable(tuple(sizes))
    message = routines.literal(problem) + ": it has {} elements, not {}"
    routines.require_equal(count, symbolic.product(sizes), ShapeError, message)
    return tuple(sizes)


@implements(np.reshape)
def _reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    if order not in ("C", "F"):
        raise UnsupportedError(f"order={order!r} is not supported in np.reshape or np.ravel")
    sizes = resolve_shape(a, shape)
    if order == "F":
        return _reshape(a.T, tuple(map(from_index, sizes[::-1])), copy=copy).T
    if isinstance(a, Vector):
        return hooks.vector_reshape(a, sizes)
    array = as_array(a).copy() if copy else as_array(a)
    if squeezed := array._view.with_unit_axes(sizes):
        return array._viewed(squeezed)
    if 0 in sizes:
        return Tensor._of(structured.empty(sizes, a.dtype), sizes, a.dtype)
    return _regrouped(array, sizes)


def _regrouped(array: Array, sizes: Shape) -> Any:
    """A reshape that splits or merges axes: a view, if NumPy's is one and ours can be."""
    view, cell = array._view, array._cell
    alias, (row_major, assumes) = cell.alias_of(view), cell.layout
    if view.is_contiguous and (_only_splits(view.shape, sizes) or (row_major and not assumes)):
        return array._viewed(View.whole(sizes, view.origin, view.alias))
    if view.is_contiguous and row_major:
        result = array._viewed(View.whole(sizes, view.origin, Alias()))
    else:
        result = Tensor._of(
            structured.reshape(array._tensor(), sizes, array.dtype), sizes, array.dtype
        )
        if not row_major or _strides_allow(view, sizes):
            return result._imitating(array)
    if assumes:
        alias.link(result._cell.alias_of(result._view), assumes)
    return result


def _only_splits(old: Shape, new: Shape) -> bool:
    """Whether no two axes merge, so that the reshape is a view whatever the strides."""
    before, after = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (old, new))
    return before <= after


def _strides_allow(view: View, shape: Shape) -> bool:
    """Whether NumPy could reshape `view` without copying."""
    numbers: Any = (*view.shape, *view.strides, *shape)
    if not all(isinstance(number, int) for number in numbers):
        return True
    rank = len(view.shape)
    sizes, strides = numbers[:rank], numbers[rank : 2 * rank]
    model = np.lib.stride_tricks.as_strided(np.empty(0, np.uint8), sizes, strides)  # never read
    try:
        model.reshape(numbers[2 * rank :], copy=False)
    except ValueError:
        return False
    return True


@implements(np.ravel)
def _ravel(a: Any, order: str = "C") -> Any:
    if order == "F":
        return _ravel(a.T)
    if isinstance(a, Array):
        a = creation.contiguous(a)
        if a.ndim > 1 and order == "C":
            return a._viewed(
                View.whole((symbolic.product(a._shape),), a._view.origin, a._view.alias)
            )
    return _reshape(a, -1, order)


@implements(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Any:
    reverses = axes is None or (isinstance(axes, tuple) and not axes)
    order = list(range(a.ndim))[::-1] if reverses else as_axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise ShapeError(f"the axes {tuple(order)} do not match {describe(a)}")
    if isinstance(a, Vector):
        return hooks.vector_transpose(a, order)
    array = as_array(a)
    return array._viewed(array._view.with_axes([array._view.axes[i] for i in order]))


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order, i, j = list(range(a.ndim)), as_axis(axis1, a.ndim), as_axis(axis2, a.ndim)
    order[i], order[j] = j, i
    return _transpose(a, order)


implements(np.matrix_transpose)(lambda x: _swapaxes(x, -1, -2))


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    sources, destinations = as_axes(source, a.ndim), as_axes(destination, a.ndim)
    if len(sources) != len(destinations):
        raise ShapeError("np.moveaxis needs as many destinations as sources")
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for to, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(to, axis)
    return _transpose(a, order)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    rank = a.ndim + np.size(axis)
    new, sizes = as_axes(axis, rank), iter(a.shape)
    return _reshape(a, [1 if i in new else next(sizes) for i in range(rank)])


@implements(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    if axis is None and not all(isinstance(size, int) for size in a._shape):
        raise ShapeError(f"cannot tell which axes of {describe(a)} have size 1", fix="Pass axis=.")
    dropped = [i for i in as_axes(axis, a.ndim) if axis is not None or a._shape[i] == 1]
    return _reshape(a, [size for i, size in enumerate(a.shape) if i not in dropped])


def _at_least(function: Any, rank: int, raised: Callable[[Any], Any]) -> None:
    @implements(function)
    def at_least(*arys: Any) -> Any:
        arrays = (a if isinstance(a, Value) else as_array(a) for a in arys)
        return packed([a if a.ndim >= rank else raised(a) for a in arrays])


_at_least(np.atleast_1d, 1, lambda a: _reshape(a, 1))
_at_least(np.atleast_2d, 2, lambda a: _reshape(a, (1, a.size)))
_at_least(np.atleast_3d, 3, lambda a: np.atleast_2d(a)[..., None])


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    sizes = operands.as_shape(shape)
    source = array if isinstance(array, Vector) else as_array(array)
    problem = f"cannot broadcast {describe(source)} to the shape {list(sizes)}"
    routines.require([*sizes, len(sizes) - source.ndim], ShapeError, routines.literal(problem))
    operands.require_addressable(sizes)
    broadcasting.require_broadcasts(source, sizes)
    if isinstance(source, Vector):
        return Vector(source._reg.broadcast(tuple(map(operator.index, shape))))
    if not broadcasting.is_settled(source, sizes):
        copy = broadcasting.spread(source, sizes)
        return Tensor._of(copy, sizes, source.dtype)._imitating(source, "a broadcast array")
    axes = [*[Axis(1)] * (len(sizes) - source.ndim), *source._view.axes]
    axes = [Axis(n) if a.size == 1 else a for a, n in zip(axes, sizes, strict=True)]
    return source._viewed(source._view.with_axes(axes), writeable=False)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    arrays = [as_array(a) for a in args]
    shape = tuple(map(from_index, broadcasting.common_shape(arrays)))
    return tuple(broadcast_to(array, shape) for array in arrays)


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    m, flipped = m if m.ndim else as_array(m), as_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in flipped else 1) for i in range(m.ndim))]


implements(np.flipud)(lambda m: _flip(m, 0))
implements(np.fliplr)(lambda m: _flip(m, 1))


@implements(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = as_axes(axes, m.ndim)
    for _ in range(k % 4):
        m = _swapaxes(_flip(m, second), first, second)
    return m[...]
