"""Runs a program's host function in the interpreter, with its memory and kernels on the device."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import dtypes, mlir
from ...ir.dtypes import DType, NDArray
from ...ir.walking import RuleTable
from ..gpu import simulator
from ..gpu.launches import kernel_name
from ..gpu.program import Program
from ..gpu.simulator import flattened, unflattened
from ..interpreter.machine import require_inside
from . import spirv
from .buffers import Buffer
from .pipeline import Pipeline

RULES = RuleTable()
rule = RULES.register


class DeviceArray:
    """An array that stays on the Vulkan device. `np.asarray` copies it back."""

    def __init__(self, buffer: Buffer, shape: tuple[int, ...], dtype: DType) -> None:
        self.buffer, self.shape, self.dtype = buffer, shape, dtype

    @staticmethod
    def of(array: NDArray) -> "DeviceArray":
        buffer = Buffer.holding(flattened(np.ascontiguousarray(array)))
        buffer.on_device()
        return DeviceArray(buffer, array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def stand_in(self) -> NDArray:
        """An array of this type, for checks of arguments. Its pages are never touched."""
        return np.empty(self.shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("an array on the device cannot be read without a copy")
        array = np.asarray(unflattened(self.buffer.read(), self.shape, self.dtype), dtype)
        array.flags.writeable = bool(copy)  # a write to it would not reach the device
        return array

    def __repr__(self) -> str:
        return f"<{dtypes.describe(self.dtype, self.shape)} on the Vulkan device>"


class Loaded:
    """A program whose kernels are compiled. The device is first needed when it runs."""

    def __init__(self, program: Program) -> None:
        self.program, kernels = program, program.kernels
        shaders = spirv.compile(list(kernels.values())) if kernels else []
        self.shaders = dict(zip(kernels, shaders, strict=True))
        self._constants = [
            Buffer.holding(flattened(np.ascontiguousarray(x))) for x in program.constants
        ]
        self._pipelines: dict[str, Pipeline] = {}
        self._lock = threading.Lock()

    def pipeline(self, name: str) -> Pipeline:
        with self._lock:
            if name not in self._pipelines:
                self._pipelines[name] = Pipeline(self.shaders[name])
        return self._pipelines[name]

    def run(self, arguments: Sequence[Any], grid: Sequence[int] = ()) -> list[Any]:
        """Like `Executable.run`, but any argument may be a DeviceArray, and new results are.

        NumPy's arrays are updated only if no check fails.
        """
        pairs = list(zip(self.program.signature.parameters, arguments, strict=True))
        buffers = [
            x.buffer
            if isinstance(x, DeviceArray)
            else Buffer.holding(flattened(x.copy() if parameter.written else x))
            for parameter, x in pairs
        ]
        results = _Host(self).call_host(arguments, [*buffers, *self._constants], grid, DeviceArray)
        for (parameter, x), buffer in zip(pairs, buffers, strict=True):
            if parameter.written and not isinstance(x, DeviceArray):
                flattened(x)[...] = buffer.read()
        return results


class _Host(simulator.Host):
    tables = (RULES, *simulator.Host.tables)

    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded.program)
        self.loaded = loaded


@rule("gpu.launch_func")
def _launch(host: _Host, op: mlir.Operation, *operands: Any) -> list[Any]:
    if all(grid := tuple(map(int, operands[:3]))):
        host.loaded.pipeline(host.once(op, kernel_name)).launch(operands[6:], grid)
    return []


@rule("memref.alloc")
def _allocate(host: _Host, op: mlir.Operation, size: int) -> list[Any]:
    return [Buffer(dtypes.dtype_of(op.result.type), max(int(size), 0))]


@rule("memref.dealloc")
def _deallocate(host: _Host, op: mlir.Operation, buffer: Buffer) -> list[Any]:
    buffer.release()
    return []


@rule("memref.load")
def _load(host: _Host, op: mlir.Operation, buffer: Buffer, index: int) -> list[Any]:
    require_inside(op, [buffer.size], [index])
    return [buffer[int(index)]]


@rule("memref.store")
def _store(host: _Host, op: mlir.Operation, value: Any, buffer: Buffer, index: int) -> list[Any]:
    require_inside(op, [buffer.size], [index])
    buffer[int(index)] = value
    return []


@rule("mb.unflatten")
def _unflatten(host: _Host, op: mlir.Operation, buffer: Buffer, *box: int) -> Any:
    return simulator.unflatten(host, op, buffer.read(), *box)


@rule("mb.flatten")
def _flatten(host: _Host, op: mlir.Operation, array: NDArray) -> list[Any]:
    return [Buffer.holding(*simulator.flatten(host, op, array))]
