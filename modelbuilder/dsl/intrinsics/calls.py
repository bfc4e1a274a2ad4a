"""Calls from one of a builder's functions to another, or to a declared one."""

from collections.abc import Sequence
from typing import Any

from ...errors import TraceError
from ...ir import mlir, routines
from ...ir.mlir import ir
from ...ir.signature import attributes_of
from ..core import functions
from ..core.values import MemRef
from ..core.views import View


def call(function: mlir.Operation, args: Sequence[Any]) -> Any:
    """Checks `args` against the function's type. Gives None, its result, or a tuple of results."""
    name, type_ = (mlir.attribute(function, key) for key in ("sym_name", "function_type"))
    if len(args) != len(type_.inputs):
        raise TraceError(f"'{name}' takes {len(type_.inputs)} arguments, but got {len(args)}")
    pairs = list(enumerate(zip(args, type_.inputs, strict=True)))
    for i, (arg, wanted) in pairs:
        is_slice = isinstance(arg, MemRef) and arg._view != View.whole(arg._cell.shape)
        if is_slice and isinstance(wanted, ir.MemRefType) and arg.value.type != wanted:
            fix = "Pass the whole memref, and the slice's bounds beside it."
            raise TraceError(f"argument {i} of '{name}' must be {wanted}, not a slice", fix=fix)
    values = [
        functions.as_type(arg, wanted, f"argument {i} of '{name}'") for i, (arg, wanted) in pairs
    ]
    results = zip(
        routines.call_symbol(name, values, type_.results),
        attributes_of(function, "res"),
        strict=True,
    )
    return functions.packed([functions.wrap(value, facts, {}) for value, facts in results])
