"""A function's arguments and results, as its callers need to know them.

They may carry these attributes, for what MLIR's types lack:

    mb.name    the name to use in errors
    mb.dtype   the NumPy dtype, since MLIR's integers are signless
    mb.dims    a name for each dynamic size; equal names are equal sizes
    mb.strides  on a tensor that is not row-major: for each axis a number of elements, or a name
    mb.weak    the scalar stands for a Python number
    mb.tied    on a result: it is the final value of the argument with this number
    mb.data_sized  on a result: its shape depends on the data
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ..errors import UnsupportedError
from . import dtypes, effects, mlir
from .dtypes import DType
from .mlir import DYNAMIC, ir

LARGEST_WEAK_INT = 2**61  # so that sums of a few of them need no overflow check
INNER = "mb.inner"  # marks a function that is no entry point


def attributes_of(function: mlir.Operation, of: str) -> list[dict[str, Any]]:
    """The attributes of each of a function's "arg"s or "res"ults."""
    type_ = mlir.attribute(function, "function_type")
    count = len(type_.inputs if of == "arg" else type_.results)
    return mlir.attribute(function, f"{of}_attrs") or [{} for _ in range(count)]


def dtype_with(type_: mlir.Type, attributes: dict[str, Any]) -> DType:
    return np.dtype(attributes["mb.dtype"]) if "mb.dtype" in attributes else dtypes.dtype_of(type_)


@dataclass(frozen=True)
class Parameter:
    """An argument or a result. Lanes of vector elements count as trailing axes."""

    name: str
    kind: Literal["scalar", "vector", "tensor", "memref"]
    shape: tuple[int | str, ...]  # equal names are equal sizes
    dtype: DType
    signless: bool  # either signedness is accepted
    weak: bool
    written: bool = False
    tied: int | None = None
    is_data_sized: bool = False
    strides: tuple[int | str, ...] = ()  # in elements; none if it is row-major
    is_used: bool = True  # its elements are, and not only its type

    def __str__(self) -> str:
        sizes = tuple("?" if str(size).startswith("?") else size for size in self.shape)
        text = dtypes.describe(self.dtype, sizes)
        return text.removesuffix("[]") if self.kind == "scalar" else text


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    reads_first: bool  # no argument is read after another has been written
    row_major: Sequence[int] = ()  # the arguments whose layout would change the answer
    native: Sequence[str] = ()  # the dtypes whose byte order would

    @property
    def size_names(self) -> list[str]:
        """The dynamic sizes and strides, in the order in which they first appear."""
        sizes = (size for x in self.parameters for size in (*x.shape, *x.strides))
        return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    def require_known_shapes(self, needed_by: str) -> None:
        """Refuses results that cannot be allocated before the call."""
        if any(result.is_data_sized for result in self.results):
            raise UnsupportedError(
                f"the shape of a result of '{self.name}' depends on the data, but {needed_by} "
                "must know it beforehand",
                fix="Return an array of the largest size, and the length beside it.",
            )

    @staticmethod
    def of(function: mlir.Operation) -> "Signature":
        function = function.operation
        type_, block = mlir.attribute(function, "function_type"), mlir.body(function)
        pairs = zip(type_.results, attributes_of(function, "res"), strict=True)
        results = tuple(_parameter(f"result {i}", *pair, False) for i, pair in enumerate(pairs))
        has_buffers = any(isinstance(x, ir.MemRefType) for x in type_.inputs)
        buffers = effects.written_buffers(function) if has_buffers else set()
        tied = {result.tied for result in results}
        described = enumerate(zip(block.arguments, attributes_of(function, "arg"), strict=True))
        parameters = tuple(
            replace(
                _parameter(f"argument {i}", value.type, attributes, i in tied or value in buffers),
                is_used=any(True for _ in value.uses),
            )
            for i, (value, attributes) in described
        )
        reads_first = mlir.attribute(function, "mb.reads_first", False)
        name = mlir.attribute(function, "sym_name")
        row_major = mlir.attribute(function, "mb.row_major", [])
        native = mlir.attribute(function, "mb.native", [])
        return Signature(name, parameters, results, reads_first, tuple(row_major), tuple(native))


def _parameter(
    place: str, type_: mlir.Type, attributes: dict[str, Any], written: bool
) -> Parameter:
    kinds = {ir.VectorType: "vector", ir.RankedTensorType: "tensor", ir.MemRefType: "memref"}
    kind: Any = kinds.get(type(type_), "scalar")
    if kind == "scalar" and isinstance(type_, ir.ShapedType):
        raise UnsupportedError(f"{place} has the unranked type {type_}")
    names = iter(attributes.get("mb.dims", []))
    shape = tuple(
        next(names, "") or f"?{place}.{axis}" if size == DYNAMIC else size
        for axis, size in enumerate(full_shape(type_))
    )
    name = f"'{attributes['mb.name']}'" if "mb.name" in attributes else place
    dtype, weak = dtype_with(type_, attributes), attributes.get("mb.weak", False)
    return Parameter(
        name,
        kind,
        shape,
        dtype,
        "mb.dtype" not in attributes,
        weak,
        written,
        attributes.get("mb.tied"),
        attributes.get("mb.data_sized", False),
        tuple(attributes.get("mb.strides", ())),
    )


def full_shape(type_: mlir.Type) -> tuple[int, ...]:
    """A type's sizes, followed by those of its elements if they are vectors."""
    return (
        (*type_.shape, *full_shape(type_.element_type)) if isinstance(type_, ir.ShapedType) else ()
    )


def defined_functions(module: mlir.Module) -> dict[str, mlir.Operation]:
    """The functions that have a body, by name, but for those that only the tracer calls."""
    ops = mlir.operations(module.body)
    functions = (op for op in ops if op.name == "func.func" and INNER not in op.attributes)
    return {mlir.attribute(op, "sym_name"): op for op in functions if len(op.regions[0].blocks)}
