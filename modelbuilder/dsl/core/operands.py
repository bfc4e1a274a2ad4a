"""Turning what users pass into operands: constants, promotion, shapes and axes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import (
    AllocationError,
    AxisError,
    ModelBuilderError,
    RangeError,
    ShapeError,
    TraceError,
    UnsupportedError,
)
from ...ir import dtypes, routines, structured, symbolic
from ...ir.dtypes import DType
from ...ir.registers import Reg
from ...ir.structured import Operand
from ...ir.symbolic import Shape
from . import dispatch, hooks
from .layouts import Layout, note_byte_order
from .values import Array, Scalar, Tensor, Value, Vector, as_index, as_size, describe

_PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}

_MANY = 100


class Listed:
    """A list that only the program holds. As an operand, it is the array of its items."""

    def as_array(self, dtype: Any = None) -> Any:
        raise NotImplementedError


def is_python_number(x: Any) -> bool:
    return isinstance(x, int | float | complex) and not isinstance(x, np.generic)


def is_weak(x: Any) -> bool:
    return x._weak if isinstance(x, Scalar) else is_python_number(x)


def python_type(x: Any) -> type:
    """The type of Python number that the weak `x` is, or stands for."""
    if isinstance(x, Scalar):
        return _PYTHON_TYPES[x.dtype.kind]
    return next(type_ for type_ in _PYTHON_TYPES.values() if isinstance(x, type_))


def has_traced(x: Any) -> bool:
    """Whether `x` is a traced value, or lists and tuples with one inside."""
    return any(map(has_traced, x)) if isinstance(x, list | tuple) else isinstance(x, Value | Listed)


def as_operand(x: Any) -> Any:
    """`x` as a traced value or a number, which may be a Python one."""
    if isinstance(x, Value) or is_python_number(x):
        return x
    if isinstance(x, Listed):
        return x.as_array()
    if has_traced(x):
        return one_by_one(x) if are_many_numbers(x) else dispatch.call(np.stack, list(x))
    array = to_numpy(x)
    return constant(array) if array.ndim else array[()]


def are_many_numbers(x: Sequence[Any]) -> bool:
    return len(x) > _MANY and all(isinstance(i, Scalar) or is_python_number(i) for i in x)


def one_by_one(numbers: Sequence[Any], dtype: Any = None) -> Tensor:
    """`np.stack` of numbers, in a tenth of the ops."""
    given = {getattr(x, "dtype", type(x)) for x in numbers} if dtype is None else [dtype]
    dtype = dtypes.canonical(np.result_type(*given))
    array = Tensor._of(structured.empty((len(numbers),), dtype), (len(numbers),), dtype)
    for at, number in enumerate(numbers):
        array._cell.store(array._view.indexed(0, at), to_reg(number, dtype))
    return array


def refuse_exotic(x: Any) -> None:
    """Refuses the subclasses of ndarray whose operators mean something else."""
    if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray | np.matrix):
        raise UnsupportedError(f"{type(x).__name__} is not supported", fix="Use a plain array.")


def to_numpy(x: Any) -> np.ndarray[Any, Any]:
    refuse_exotic(x)
    hooks.require_constant(x)
    note_byte_order((array := np.asarray(x)).dtype)
    if array.dtype.kind in "OSU" and not array.ndim:
        raise TraceError(f"expected numbers, but got {describe(x)}")
    return array.astype(dtypes.canonical(array.dtype), copy=False)


def as_array(x: Any) -> Array:
    """`x` as an array, with no axes if it is a number. An array is returned as it is."""
    x = as_operand(x)
    if isinstance(x, Array):
        return x
    if isinstance(x, Vector):
        fix = "Move between them with mb.vector.load and mb.vector.store."
        raise UnsupportedError(f"this needs an array, not the vector {describe(x)}", fix=fix)
    dtype = dtypes.canonical(x.dtype if hasattr(x, "dtype") else np.result_type(x))
    return Tensor._of(structured.fill((), to_reg(x, dtype)), (), dtype)


def constant(array: np.ndarray[Any, Any]) -> Tensor:
    shape, dtype = array.shape, array.dtype
    if not array.size:
        return Tensor._of(structured.empty(shape, dtype), shape, dtype)
    stored = dtypes.F32 if dtype == dtypes.BF16 else dtypes.real_part(dtype)
    parts = [array.real, array.imag] if dtype.kind == "c" else [array.astype(stored, copy=False)]
    type_, dims = structured.tensor_type(shape, stored), tuple(range(array.ndim))
    inputs = [Operand(structured.dense(part, type_), dims, stored) for part in parts]
    value = inputs[0].value
    if stored != dtype:
        element = Reg.complex if dtype.kind == "c" else lambda x: x.cast(dtype)
        value = structured.tabulate(shape, dtype, inputs, element)
    tensor = Tensor._of(value, shape, dtype)
    tensor._cell.layout = Layout(array.flags.c_contiguous)
    return tensor


def to_number(x: Any, dtype: DType) -> Any:
    """The static number `x` as a NumPy scalar of `dtype`."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(x, dtype)[()]
    except OverflowError:
        raise RangeError(f"Python integer {x} is out of bounds for {dtype}") from None


def to_reg(x: Any, dtype: DType) -> Reg:
    """A number, scalar or vector, converted to `dtype`. A weak integer must fit in it."""
    if not isinstance(x, Value):
        return Reg.of(to_number(x, dtype), dtype)
    assert isinstance(x, Scalar | Vector)
    if is_weak(x) and x.dtype.kind == "i" and dtypes.is_integer(dtype) and dtype != x.dtype:
        index, limits = as_index(x), np.iinfo(dtype)
        margins = [index] if dtype == dtypes.U64 else [index - limits.min, limits.max - index]
        message = f"Python integer {{}} is out of bounds for {dtype}"
        routines.require(margins, RangeError, message, index)
    return x._reg.cast(dtype)


def require_all(condition: Any, error: type[ModelBuilderError], message: str) -> None:
    """Raises `error` at run time unless every element of `condition` holds."""
    if isinstance(condition, Value) or not np.all(condition):
        holds = np.all(condition) if np.ndim(condition) else scalar_if_no_axes(condition)
        routines.check(to_reg(holds, dtypes.BOOL), error, message)


def result_type(*operands: Any) -> DType:
    """NumPy's promotion, in which Python numbers are weak."""
    stand_ins = [
        python_type(x)() if is_weak(x) else x.dtype if isinstance(x, Value) else x for x in operands
    ]
    try:
        return dtypes.canonical(np.result_type(*stand_ins))
    except TypeError:
        listed = " and ".join(map(describe, operands))
        raise TraceError(f"{listed} have no common dtype", fix="Convert with .astype.") from None


def as_shape(shape: Any, kept: Shape = ()) -> Shape:
    """A shape as users write it. The sizes are not checked. Those `kept` may stay dynamic."""
    is_sequence = isinstance(shape, list | tuple) or (hasattr(shape, "ndim") and shape.ndim > 0)
    sizes = shape if is_sequence else [shape]
    return tuple(n if (n := as_index(x, "a size")) in kept else as_size(x) for x in sizes)


def require_addressable(sizes: Shape) -> None:
    """Makes sure that sizes taken from the data cannot overflow when they are multiplied."""
    if any(symbol.role == "data" for size in sizes for symbol in symbolic.leaves(size)):
        count = Reg.of(1, dtypes.F32)
        for size in sizes:
            count *= symbolic.to_reg(size).cast(dtypes.F32).maximum(1)
        routines.check(count < 2.0**58, AllocationError, "an array is too big for 64-bit addresses")


def as_axis(axis: Any, rank: int) -> int:
    position = operator.index(axis)
    if not -rank <= position < rank:
        raise AxisError(f"axis {position} is out of bounds for an array with {rank} axes")
    return position % rank


def with_axis(a: Any, axis: Any) -> tuple[Any, int]:
    """`a` as an array, and its `axis`. With no axis given or none to give, it is flattened."""
    array = as_array(a) if axis is not None and np.ndim(a) else as_array(a).reshape(-1)
    return array, as_axis(axis or 0, array.ndim)


def as_axes(axes: Any, rank: int) -> list[int]:
    """One axis, several, or with None all of them."""
    if axes is None:
        return list(range(rank))
    found = [as_axis(axis, rank) for axis in (axes if np.iterable(axes) else [axes])]
    if len(set(found)) != len(found):
        raise ShapeError(f"an axis is repeated in {tuple(found)}")
    return found


def scalar_if_no_axes(x: Any) -> Any:
    """NumPy gives a scalar where a result has no axes."""
    return Scalar(x._cell.load(x._view)) if isinstance(x, Array) and not x.ndim else x
