"""Finds the C functions that a module calls.

They follow MLIR's convention: a memref is passed as its two pointers, its offset, its sizes and its
strides. With `emit_c_interface`, the function is `_mlir_ciface_NAME`, and takes a pointer to those.
"""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import BackendError, UnsupportedError
from ..ir import dtypes, mlir
from ..ir.mlir import ir

_PROCESS = ctypes.CDLL(None)  # Python itself links libc and libm


def system_address(name: str) -> int | None:
    try:
        return ctypes.cast(_PROCESS[name], ctypes.c_void_p).value
    except (AttributeError, TypeError, ValueError):
        return None


def has_c_interface(function: mlir.Operation) -> bool:
    return "llvm.emit_c_interface" in function.attributes


def c_name(function: mlir.Operation) -> str:
    name: str = mlir.attribute(function, "sym_name")
    return "_mlir_ciface_" + name if has_c_interface(function) else name


def prototype(function: mlir.Operation) -> Any:
    """The ctypes function type of a declaration."""

    def scalar(type_: mlir.Type) -> Any:
        if isinstance(type_, ir.ShapedType) or dtypes.dtype_of(type_).char in "eEFD":
            message = f"{type_} cannot be passed to or from the C function '{c_name(function)}'"
            raise UnsupportedError(message, where=mlir.where(function))
        return np.ctypeslib.as_ctypes_type(dtypes.dtype_of(type_))

    type_, arguments = mlir.attribute(function, "function_type"), []
    for argument in type_.inputs:
        if not isinstance(argument, ir.MemRefType):
            arguments.append(scalar(argument))
        elif has_c_interface(function):
            arguments.append(ctypes.c_void_p)
        else:
            arguments += [*[ctypes.c_void_p] * 2, *[ctypes.c_int64] * (1 + 2 * argument.rank)]
    if len(type_.results) > 1:
        raise UnsupportedError("a C function has at most one result", where=mlir.where(function))
    return ctypes.CFUNCTYPE(scalar(type_.results[0]) if len(type_.results) else None, *arguments)


def address_of(function: mlir.Operation, symbols: Mapping[str, Any]) -> int:
    """Where a declared function is: among `symbols`, or else in the process."""
    name, where = mlir.attribute(function, "sym_name"), mlir.where(function)
    wanted = prototype(function)
    given = symbols.get(c_name(function), symbols.get(name))
    if given is None:
        if (address := system_address(c_name(function))) is None:
            fix = f"Pass it to compile, as symbols={{{name!r}: a ctypes function}}."
            raise BackendError(
                f"the symbol '{c_name(function)}' was not found", fix=fix, where=where
            )
        return address
    if not isinstance(given, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        raise BackendError(
            f"the symbol '{name}' must be a ctypes function", fix="Wrap it with ctypes.CFUNCTYPE."
        )
    if given.argtypes is not None:
        has, needs = [given.restype, *given.argtypes], [wanted._restype_, *wanted._argtypes_]
        if list(map(_register_class, has)) != list(map(_register_class, needs)):
            declared = mlir.attribute(function, "function_type")
            raise BackendError(
                f"the ctypes function given for '{name}' does not match {declared}", where=where
            )
    return ctypes.cast(given, ctypes.c_void_p).value or 0


def _register_class(type_: Any) -> tuple[bool, int] | None:
    is_float = type_ in (ctypes.c_float, ctypes.c_double)
    return None if type_ is None else (is_float, ctypes.sizeof(type_))
