"""Rules for loops, conditions, calls, checks and printing."""

import ctypes
import itertools
import sys
from typing import Any

import numpy as np

from ...ir import effects, mlir, nests, routines
from ...ir.mlir import ir
from .. import symbols
from .machine import Machine, rule
from .scalars import result_dtype


@rule("scf.for")
def _for(
    machine: Machine, op: mlir.Operation, start: Any, stop: Any, step: Any, *state: Any
) -> Any:
    block, carried = mlir.body(op), list(state)
    for counter in range(start, stop, step):
        carried = machine.run(block, [start.dtype.type(counter), *carried])
    return carried


@rule("scf.parallel")
def _parallel(machine: Machine, op: mlir.Operation, *bounds: Any) -> list[Any]:
    nests.require_no_results(op)
    block, rank = mlir.body(op), len(bounds) // 3
    for point in itertools.product(*(range(*bounds[loop::rank]) for loop in range(rank))):
        machine.run(block, list(map(np.int64, point)))
    return []


@rule("scf.if")
def _if(machine: Machine, op: mlir.Operation, condition: Any) -> list[Any]:
    blocks = op.regions[0 if condition else 1].blocks
    return machine.run(blocks[0]) if len(blocks) else []


@rule("scf.while")
def _while(machine: Machine, op: mlir.Operation, *state: Any) -> list[Any]:
    before, after, carried = mlir.body(op), mlir.body(op, 1), list(state)
    while True:
        goes_on, *passed = machine.run(before, carried)
        if not goes_on:
            return passed
        carried = machine.run(after, passed)


@rule("func.call")
def _call(machine: Machine, op: mlir.Operation, *operands: Any) -> list[Any]:
    callee = machine.once(op, effects.callee_of)
    if effects.has_body(callee):
        return machine.call(callee, operands, op.operands)
    function = machine.once(
        callee, lambda f: symbols.prototype(f)(symbols.address_of(f, machine.symbols))
    )
    arguments: list[Any] = []
    for value, operand in zip(operands, op.operands, strict=True):
        if not isinstance(type_ := operand.type, ir.MemRefType):
            arguments.append(value.item())
            continue
        element = value.itemsize * int(np.prod(value.shape[type_.rank :]))
        strides = [stride // element for stride in value.strides[: type_.rank]]
        words = [value.ctypes.data, value.ctypes.data, 0, *value.shape[: type_.rank], *strides]
        arguments += (
            [(ctypes.c_int64 * len(words))(*words)] if symbols.has_c_interface(callee) else words
        )
    result = function(*arguments)
    return [result_dtype(op).type(result)] if len(op.results) else []


@rule(*routines.CHECKS)
def _check(machine: Machine, op: mlir.Operation, ok: Any, *values: Any) -> list[Any]:
    if not ok:
        raise routines.check_failure(op, values)
    return []


@rule("mb.print")
def _print(machine: Machine, op: mlir.Operation, *values: Any) -> list[Any]:
    sys.stdout.write(
        routines.printed_line(mlir.attribute(op, "format"), mlir.attribute(op, "dtypes"), values)
    )
    return []
