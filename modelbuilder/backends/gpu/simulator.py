"""Runs a program in the interpreter: its host function, and its kernels thread by thread."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import dtypes, mlir
from ...ir.dtypes import DType, NDArray
from ...ir.gpu import Triple
from ...ir.mlir import ir
from ...ir.walking import RuleTable
from ..interpreter import gpu, machine
from .launches import kernel_name
from .native.layout import Layout
from .program import Prepared, Program

RULES = RuleTable()


def flattened(array: NDArray) -> NDArray:
    """A contiguous array as flat memory, which it shares."""
    return array.reshape(-1).view(dtypes.signless(dtypes.real_part(array.dtype)))


def unflattened(memory: NDArray, shape: Sequence[int], dtype: DType, offset: int = 0) -> NDArray:
    width = 1 + (dtype.kind == "c")
    return memory[offset * width :][: width * math.prod(shape)].view(dtype).reshape(shape)


class _CheckError(Exception):
    """Holds a check that has failed, and then its values."""


def _check(thread: machine.Machine, op: mlir.Operation, ok: Any, *values: int) -> list[Any]:
    if not ok:
        raise _CheckError(op, *values)
    return []


def launch(layout: Layout, grid: Triple, *memories: NDArray) -> None:
    """Does what the kernel's machine code would, given all its parameters but the scratch."""
    settings, (*arguments, status) = machine.Machine({}, {}), memories
    settings.tables = RuleTable({"mb.check": _check}), *Host.tables
    pairs = zip(arguments, mlir.body(layout.kernel).arguments, strict=True)
    values = [x if isinstance(value.type, ir.MemRefType) else x[0] for x, value in pairs]
    try:
        if not status[0]:
            gpu.run_grid(layout.kernel, settings, values, grid)
    except _CheckError as error:
        status[: len(error.args)] = layout.checks.index(error.args[0]) + 1, *error.args[1:]


class Host(machine.Machine):
    """Runs a host function, with NumPy's arrays as its memory."""

    tables: Sequence[RuleTable] = (RULES, machine.RULES)

    def __init__(self, program: Program) -> None:
        super().__init__({}, {})
        self.program, self.kernels = program, program.kernels

    def call_host(
        self,
        arguments: Sequence[Any],
        memories: Sequence[Any],
        grid: Sequence[int],
        as_array: Callable[[Any, tuple[int, ...], DType], Any],
    ) -> list[Any]:
        """The results. A tied one is its argument, which the caller has yet to update."""
        program = self.program
        with np.errstate(all="ignore"), program.host.context:
            found = iter(self.call(program.host, program.host_arguments(arguments, memories, grid)))
        return [
            as_array(next(found), tuple(int(next(found)) for _ in result.shape), result.dtype)
            if result.tied is None
            else arguments[result.tied]
            for result in program.signature.results
        ]


@RULES.register("gpu.launch_func")
def _launch(host: Host, op: mlir.Operation, *operands: Any) -> list[Any]:
    gpu.run_grid(host.kernels[kernel_name(op)], host, operands[6:], tuple(map(int, operands[:3])))
    return []


@RULES.register("memref.atomic_rmw")
def _atomic(thread: Any, op: mlir.Operation, x: Any, memory: NDArray, index: int) -> list[Any]:
    """The maximum, which is the one kind that kernels use."""
    old, memory[index] = memory[index], max(memory[index], x)
    return [old]


@RULES.register("mb.unflatten")
def unflatten(host: Host, op: mlir.Operation, memory: NDArray, offset: int, *shape: int) -> Any:
    return [unflattened(memory, shape, dtypes.dtype_of(op.result.type), offset).copy()]


@RULES.register("mb.flatten")
def flatten(host: Host, op: mlir.Operation, array: NDArray) -> list[Any]:
    return [flattened(np.array(array, order="C"))]


class Simulated:
    """A module's functions and kernels. Their arguments are updated only if no check fails."""

    def __init__(self, module: mlir.Module) -> None:
        self._programs = Prepared(module, lambda program: program)

    def run(self, name: str, arguments: Sequence[NDArray]) -> list[NDArray]:
        return self.launch(name, arguments, ())

    def launch(self, name: str, arguments: Sequence[NDArray], workgroups: Triple) -> list[NDArray]:
        program = self._programs[name]
        memories = [flattened(np.array(x, order="C")) for x in (*arguments, *program.constants)]
        results = Host(program).call_host(arguments, memories, workgroups, unflattened)
        for number, parameter in enumerate(program.signature.parameters):
            if parameter.written:
                flattened(arguments[number])[...] = memories[number]
        return results
