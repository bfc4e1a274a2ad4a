"""Functions: their arguments' types, their bodies and their results. See ir/signature.py."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import ShapeError, TraceError
from ...ir import dtypes, mlir, routines, symbolic, trace
from ...ir.dtypes import DType
from ...ir.mlir import DYNAMIC, ir
from ...ir.registers import Reg
from ...ir.signature import LARGEST_WEAK_INT, attributes_of, dtype_with
from ...ir.symbolic import Index, Symbol
from ...ir.trace import create, emit
from . import operands, selections
from .cells import Cell
from .values import Array, MemRef, Scalar, Tensor, Value, Vector, describe
from .views import View


@dataclass(frozen=True)
class Spec:
    """The shape and dtype of an array that is not at hand. Made by `mb.spec`."""

    shape: tuple[int | str | None, ...]
    dtype: DType

    def __repr__(self) -> str:
        return dtypes.describe(
            self.dtype, tuple("?" if size is None else size for size in self.shape)
        )


def spec(shape: Any, dtype: Any) -> Spec:
    """Describes an array argument. A size may be a name, or None, to leave it dynamic.

    >>> mb.spec(("batch", None, 784), np.float32)
    f32[batch, ?, 784]
    """
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    sizes = [
        size if size is None or isinstance(size, str) else operator.index(size) for size in sizes
    ]
    if any(isinstance(size, int) and size < -1 for size in sizes):
        raise ShapeError(f"{sizes} is not a shape")
    return Spec(
        tuple(None if size in (-1, "") else size for size in sizes), dtypes.canonical(dtype)
    )


def declare(like: Any) -> tuple[mlir.Type, dict[str, Any]]:
    """The type and attributes for an MLIR type, a spec, a dtype or a Python number type."""
    if isinstance(like, ir.Type):
        dtypes.dtype_of(like)
        return like, {}
    if isinstance(like, Spec):
        sizes = [size if isinstance(size, int) else DYNAMIC for size in like.shape]
        names = [size or "" for size in like.shape if not isinstance(size, int)]
        type_ = ir.RankedTensorType.get(sizes, dtypes.element_type(like.dtype))
        return type_, {"mb.dtype": like.dtype.name} | ({"mb.dims": names} if names else {})
    dtype = dtypes.canonical(like)
    weak = (
        {"mb.weak": True} if any(like is number for number in (bool, int, float, complex)) else {}
    )
    return dtypes.element_type(dtype), {"mb.dtype": dtype.name} | weak


def wrap(value: mlir.Value, attributes: dict[str, Any], sizes: dict[str, Index]) -> Value:
    """The wrapper for an argument or a call's result. `sizes` holds the named sizes so far."""
    type_, dtype = value.type, dtype_with(value.type, attributes)
    if isinstance(type_, ir.VectorType):
        return Vector(Reg(value, dtype))
    role: Any = "data" if mlir.producer(value) else "argument"
    if not isinstance(type_, ir.ShapedType):
        reg = Reg(value, dtype)
        if isinstance(type_, ir.IndexType) or (attributes.get("mb.weak") and dtype.kind == "i"):
            low, high = (
                (-LARGEST_WEAK_INT, LARGEST_WEAK_INT) if role == "argument" else (None, None)
            )
            return Scalar(Symbol(reg.as_index(), low, high, role=role).poly)
        return Scalar(reg, attributes.get("mb.weak", False))
    is_memref = isinstance(type_, ir.MemRefType)
    names, shape = iter(attributes.get("mb.dims", [])), []
    for axis, size in enumerate(type_.shape):
        name = next(names, "") if size == DYNAMIC else ""
        if size == DYNAMIC and name not in sizes:
            dim = "memref.dim" if is_memref else "tensor.dim"
            length = emit(dim, [value, symbolic.to_value(axis)], ir.IndexType.get())
            size = Symbol(length, 0, None, name or "?", "size" if role == "argument" else role).poly
        shape.append(sizes.setdefault(name, size) if name else size)
    number = ir.BlockArgument(value).arg_number if role == "argument" else None
    return (MemRef if is_memref else Tensor)(Cell(value, tuple(shape), dtype, number))


@contextmanager
def opened(state: trace.Trace) -> Iterator[tuple[Value, ...]]:
    """Traces into the entry block of `state.function`, and yields its arguments."""
    function = state.function
    with trace.activated(state), ir.InsertionPoint(block := mlir.body(function)):
        try:
            sizes: dict[str, Index] = {}
            pairs = zip(block.arguments, attributes_of(function, "arg"), strict=True)
            yield tuple(wrap(argument, attributes, sizes) for argument, attributes in pairs)
            selections.finish(state)
        finally:
            state.root.open = False


def as_type(value: Any, type_: mlir.Type, what: str) -> mlir.Value:
    """The MLIR value of `value`, which must have the declared type."""
    dtype, value = dtypes.dtype_of(type_), operands.as_operand(value)
    if not isinstance(type_, ir.ShapedType):
        value = operands.scalar_if_no_axes(value)
        if operands.is_weak(value) and operands.result_type(dtype, value) == dtype:
            value = Scalar(operands.to_reg(value, dtype))
        elif isinstance(value, np.generic):
            value = Scalar(operands.to_reg(value, value.dtype))
        if isinstance(value, Scalar) and isinstance(type_, ir.IndexType) and value.dtype == dtype:
            return value._reg.as_index()
    has_rank = isinstance(value, Array) and value.ndim == getattr(type_, "rank", None)
    if (
        has_rank
        and isinstance(type_, ir.RankedTensorType)
        and dtypes.signless(value.dtype) == dtype
    ):
        _require_sizes(value, type_, what)
        tensor = value._tensor()
        return tensor if tensor.type == type_ else emit("tensor.cast", [tensor], type_)
    if isinstance(value, MemRef) and isinstance(type_, ir.MemRefType):
        value._cell.reach(write=True)
        is_whole, given = value._view == View.whole(value._cell.shape), value.value.type
        if has_rank and is_whole and given != type_ and given.element_type == type_.element_type:
            _require_sizes(value, type_, what)
            return emit("memref.cast", [value.value], type_)
    if not isinstance(value, Value) or (found := value.value).type != type_:
        raise TraceError(f"{what} must be {type_}, but is {describe(value)}")
    return found


def _require_sizes(array: Array, type_: mlir.Type, what: str) -> None:
    message = routines.literal(f"{what} must be {type_}") + ", but a size is {} instead of {}"
    for size, wanted in zip(array._shape, type_.shape, strict=True):
        if wanted != DYNAMIC:
            routines.require_equal(size, wanted, ShapeError, message)


def packed(results: Sequence[Any]) -> Any:
    """Results as a Python function would return them: None, the only one, or a tuple."""
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def _require_returnable() -> None:
    state = trace.current()
    if state.region is not state.root:
        raise TraceError(f"cannot return from inside {state.region.kind}", fix="Use an mb.var.")


def _mark_data_sized(values: Sequence[Any], attributes: list[dict[str, Any]]) -> None:
    late = ("data", "argument") if trace.current().has_dynamic_sizes else ("data",)
    for value, facts in zip(values, attributes, strict=True):
        sizes = getattr(value, "_shape", ())
        if any(symbol.role in late for size in sizes for symbol in symbolic.leaves(size)):
            facts["mb.data_sized"] = True
    if any(attributes):
        trace.current().function.attributes["res_attrs"] = trace.to_attribute(attributes)


def return_declared(values: Sequence[Any]) -> None:
    """Ends the current function, whose result types are already declared."""
    function = trace.current().function
    types = list(mlir.attribute(function, "function_type").results)
    if len(values) != len(types):
        name = mlir.attribute(function, "sym_name")
        raise TraceError(f"'{name}' has {len(types)} results, but {len(values)} were returned")
    _require_returnable()
    _mark_data_sized(values, attributes_of(function, "res"))
    pairs = enumerate(zip(values, types, strict=True))
    end = "gpu.return" if mlir.name_of(function) == "gpu.func" else "func.return"
    create(end, [as_type(value, type_, f"result {i}") for i, (value, type_) in pairs])
    trace.current().has_returned = True


def return_inferred(values: Sequence[Value], ties: dict[int, int]) -> None:
    """Ends the current function and sets its result types. `ties` maps results to arguments."""
    function, attributes = trace.current().function, []
    results: list[mlir.Value] = []
    _require_returnable()
    for number, value in enumerate(values):
        facts: dict[str, Any] = {"mb.dtype": value.dtype.name}
        if operands.is_weak(value):
            facts["mb.weak"] = True
        if number in ties:
            facts["mb.tied"] = ties[number]
        attributes.append(facts)
        is_array = isinstance(value, Array)
        results.append(value._tensor() if is_array else value._reg.cast(value.dtype).value)
    create("func.return", results)
    inputs = list(mlir.attribute(function, "function_type").inputs)
    type_ = ir.FunctionType.get(inputs, [result.type for result in results])
    function.attributes["function_type"] = trace.to_attribute(type_)
    _mark_data_sized(values, attributes)
