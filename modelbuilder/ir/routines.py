"""Calls to declared symbols: routines that back ends implement, and users' own functions.

A routine is a call to a bodiless function `@mb.NAME.N`, where N tells signatures apart. Its
options are attributes of the call, and back ends find its rule under "mb.NAME".
"""

import string
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ..errors import BackendError, ModelBuilderError, TraceError, error_class
from . import mlir, symbolic, trace
from .dtypes import BOOL, I64
from .mlir import ir
from .registers import Reg
from .symbolic import Index

CHECKS = ("mb.check", "cf.assert")
MAX_CHECK_VALUES = 4
OVERFLOW = "a traced Python int passed 64 bits"
# Routines that do an upstream op's work, and share its rules. See `to_buffer`.
_SAME_RULE = {"mb.to_buffer": "bufferization.to_buffer"}


def call_symbol(
    name: str, operands: Sequence[mlir.Value], results: Sequence[mlir.Type], **options: Any
) -> list[mlir.Value]:
    """Calls the function `name`, which is declared first if the module does not have it."""
    symbols = trace.current().symbols
    type_ = ir.FunctionType.get([operand.type for operand in operands], list(results))
    if name not in symbols:
        with ir.InsertionPoint.at_block_begin(_module_body()):
            private = {"sym_name": name, "function_type": type_, "sym_visibility": "private"}
            symbols.insert(trace.create("func.func", [], [], 1, **private))
    elif (declared := mlir.attribute(symbols[name], "function_type")) != type_:
        raise TraceError(f"'{name}' is declared as {declared}, but is called as {type_}")
    callee = ir.FlatSymbolRefAttr.get(name)
    return list(trace.create("func.call", operands, results, callee=callee, **options).results)


def call_routine(
    name: str, operands: Sequence[mlir.Value], results: Sequence[mlir.Type], **options: Any
) -> list[mlir.Value]:
    """Calls the routine "mb.NAME"."""
    symbols = trace.current().symbols
    type_ = ir.FunctionType.get([operand.type for operand in operands], list(results))
    number = 0
    while (symbol := f"mb.{name}.{number}") in symbols:
        if mlir.attribute(symbols[symbol], "function_type") == type_:
            break
        number += 1
    return call_symbol(symbol, operands, results, **options)


def rule_name(op: mlir.Operation) -> str:
    """The key of `op` in a back end's rule table."""
    name = mlir.name_of(op)
    if name == "func.call" and (callee := mlir.attribute(op, "callee")).startswith("mb."):
        name = callee.rpartition(".")[0]
    return _SAME_RULE.get(name, name)


def _module_body() -> mlir.Block:
    return mlir.body(trace.current().function.parent)


def to_buffer(tensor: mlir.Value) -> mlir.Value:
    """A new buffer that holds a copy of `tensor`. It is `read_only` until that mark is removed.

    MLIR's own op is pure, so passes merge two of them, hoist one out of a loop, and read the tensor
    in its place. They know nothing about a call, and must leave it as it is.
    """
    type_ = ir.MemRefType.get(tensor.type.shape, tensor.type.element_type)
    return call_routine("to_buffer", [tensor], [type_], read_only=ir.UnitAttr.get())[0]


def check(ok: Reg, error: type[ModelBuilderError], message: str, *values: Index) -> None:
    """Raises `error` at run time unless `ok`. `values` fill the `{}` fields of `message`."""
    assert len(values) <= MAX_CHECK_VALUES
    operands = [ok.value, *map(symbolic.to_value, values)]
    call_routine("check", operands, [], error=error.__name__, message=message)


def require(
    nonnegative: Sequence[Index], error: type[ModelBuilderError], message: str, *values: Index
) -> None:
    """Makes sure that no entry of `nonnegative` is below zero, as early as that can be known."""
    doubtful = [index for index in nonnegative if not symbolic.is_nonnegative(index)]
    if any(isinstance(index, int) for index in doubtful):
        raise error(message.format(*values))
    if doubtful:
        ok = Reg.of(True, BOOL)
        for index in doubtful:
            ok &= symbolic.to_reg(index) >= 0
        check(ok, error, message, *values)


def require_equal(a: Index, b: Index, error: type[ModelBuilderError], message: str) -> Index:
    """Makes sure that two sizes are equal, and returns the better known of them."""
    require([a - b, b - a], error, message, a, b)
    return b if isinstance(b, int) else a


def require_fits(operation: Literal["add", "sub", "mul"], a: Index, b: Index) -> None:
    """Makes sure that arithmetic on two 64-bit integers does not wrap.

    The check names the `operation`, for back ends that have a quicker test than this one.
    """
    x, y = (symbolic.to_reg(index).cast(I64) for index in (a, b))
    if operation == "mul":
        divisor = (x.eq(0) | x.eq(-1)).select(1, x)
        ok = x.eq(-1).select(y.ne(-(2**63)), (divisor * y / divisor).eq(y))
    else:
        ok = (y < 0).eq(x + y < x if operation == "add" else x - y > x)
    operands = [ok.value, symbolic.to_value(a), symbolic.to_value(b)]
    call_routine("check", operands, [], error="RangeError", message=OVERFLOW, fits=operation)


def literal(text: object) -> str:
    """`text` as part of a check's message."""
    return str(text).replace("{", "{{").replace("}", "}}")


def check_failure(op: mlir.Operation, values: Sequence[int]) -> ModelBuilderError:
    """The error that one of the `CHECKS` raises for these values."""
    if op.name == "cf.assert":
        return BackendError(mlir.attribute(op, "msg"), where=mlir.where(op))
    error = error_class(mlir.attribute(op, "error"))
    return error(mlir.attribute(op, "message").format(*map(int, values)), where=mlir.where(op))


class _Printer(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        return format(value.item(), format_spec) if format_spec else str(value)


def printed_line(format: str, dtypes: Sequence[str], values: Sequence[Any]) -> str:
    """The line that an "mb.print" call with these options prints."""
    arrays = (np.asarray(x).view(dtype) for x, dtype in zip(values, dtypes, strict=True))
    return _Printer().format(format, *(array[()] for array in arrays)) + "\n"
