"""Runs a program's kernels in order, on a TPU or in the simulator, and converts at its edges."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ...errors import BackendError, UnsupportedError
from ...ir import mlir
from ...ir.dtypes import I64, U32
from ..interpreter.folding import Folder
from . import device
from .device import Shapes
from .kernels.kernel import STATUS, HbmArray, Kernel
from .program import Move, Program
from .registers import blocks
from .simulator import simulate

NDArray = np.ndarray[Any, Any]
Launch = Callable[[Kernel, list[Any]], Sequence[Any]]


def _shapes(arrays: Iterable[HbmArray]) -> Shapes:
    """The shape and dtype of each part."""
    return [(x.stored_shape, dtype) for x in arrays for dtype in blocks.stored_as(x.dtype)]


def _as_taken(part: Any, array: HbmArray) -> Any:
    """A part as a kernel takes it: flat for scalar memory, or padded to whole tiles for DMA."""
    if part.shape == array.stored_shape or array.space == "smem":
        return part.reshape(array.stored_shape)
    margins = [(0, n - size) for n, size in zip(array.stored_shape, part.shape, strict=True)]
    return part.__array_namespace__().pad(part, margins)


def _unpadded(part: Any, array: HbmArray) -> Any:
    return part[tuple(map(slice, array._replace(space="vmem").stored_shape))]


def _to_parts(x: Any, array: HbmArray) -> list[Any]:
    """An array of NumPy's or JAX's, as it is stored."""
    shapes = _shapes([array])
    if 0 in array.shape:
        return [np.zeros(*part) for part in shapes]
    x = x.view(array.dtype).reshape(shapes[0][0])
    words = [x, x >> 32] if array.dtype == I64 else [x]
    return [word.astype(dtype) for word, (_, dtype) in zip(words, shapes, strict=True)]


def _from_parts(parts: Sequence[Any], array: HbmArray) -> Any:
    x = parts[0]
    if array.dtype == I64:
        x = (parts[1].astype(I64) << 32) | x.view(U32).astype(I64)
    x = x.reshape(-1)[:0] if 0 in array.shape else x
    return x.astype(array.dtype).reshape(array.shape)


def _grouped(arrays: Iterable[HbmArray], parts: Iterable[Any]) -> list[tuple[HbmArray, list[Any]]]:
    remaining = iter(parts)
    return [(x, [next(remaining) for _ in blocks.stored_as(x.dtype)]) for x in arrays]


class Function:
    """One function of a module, ready to be called."""

    def __init__(self, program: Program, is_simulated: bool) -> None:
        self.kernels = program.kernels
        self._program, self._is_simulated, self._is_ahead = program, is_simulated, False
        self._checked = [kernel for kernel in program.kernels if STATUS in kernel.outputs]
        self._returned = [*program.outputs, *[STATUS] * len(self._checked)]

    def compile_for(self, chip: Any, is_ahead: bool) -> None:
        """If `is_ahead`, the chip is only described, and cannot run anything."""
        shapes, self._is_ahead = _shapes(self._program.inputs), is_ahead
        self._compiled = device.compile(self._on_tpu, shapes, chip, self._program.kernels)

    @functools.cached_property
    def _on_tpu(self) -> Callable[..., list[Any]]:
        calls = {
            kernel.name: device.custom_call(kernel, _shapes(kernel.outputs))
            for kernel in self._program.kernels
            if kernel.outputs
        }
        return functools.partial(self._run, lambda kernel, parts: calls[kernel.name](*parts))

    def _run(self, launch: Launch, *parts: Any) -> list[Any]:
        """From the parts of the inputs to those of the outputs, and of each kernel's status."""
        program, statuses = self._program, []
        memory: dict[Hashable, list[Any]] = {
            x.key: held for x, held in _grouped(program.inputs, parts)
        }
        for step in program.steps:
            if isinstance(step, Move):
                shape = _shapes([step.target])[0][0]
                memory[step.target.key] = [part.reshape(shape) for part in memory[step.source.key]]
            elif step.outputs:
                memory |= {
                    x.key: _to_parts(step.literals[x.key], x)
                    for x in step.inputs
                    if x.key in step.literals
                }
                taken = [_as_taken(part, x) for x in step.inputs for part in memory[x.key]]
                for x, held in _grouped(step.outputs, launch(step, taken)):
                    memory[x.key] = [_unpadded(part, x) for part in held]
                statuses += memory.pop(STATUS.key, [])
        return [*(part for x in program.outputs for part in memory[x.key]), *statuses]

    def _simulated(self, *parts: Any) -> list[NDArray]:
        def launch(kernel: Kernel, inputs: list[NDArray]) -> list[NDArray]:
            return simulate(kernel.module, inputs, _shapes(kernel.outputs), kernel.aliases)

        return self._run(launch, *map(np.asarray, parts))

    def _inputs(self, arguments: Sequence[Any]) -> list[Any]:
        program = self._program
        given = dict(zip(program.arguments, arguments, strict=True))
        scalars = {x: given[x] for x in program.host.scalars if isinstance(given[x], np.ndarray)}
        folder, parts = Folder(scalars), []
        for array in program.inputs:
            x = given[array.key] if array.key in given else program.host.constant(array.key)
            if x is None:
                with array.key.context:
                    x = folder(array.key)
            parts += _to_parts(_converted(array, given) if x is None else x, array)
        return parts

    def _raise_failure(self, *parts: Any) -> None:
        statuses = _grouped([STATUS] * len(self._checked), map(np.asarray, parts))
        for kernel, (_, words) in zip(self._checked, statuses, strict=True):
            number, *values = _from_parts(words, STATUS).tolist()
            if number:
                raise kernel.failures[number - 1](values)

    def _outputs(self, parts: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """The results and the memrefs' contents, and the parts of the statuses."""
        program = self._program
        written = [p for p in program.signature.parameters if p.written and p.kind == "memref"]
        described = zip(
            _grouped(program.outputs, parts), [*program.signature.results, *written], strict=True
        )
        outputs = [_from_parts(words, x).view(p.dtype) for (x, words), p in described]
        return outputs, parts[len(_shapes(program.outputs)) :]

    def _require_runnable(self) -> None:
        if self._is_ahead and not self._is_simulated:
            raise BackendError(
                "this kernel was compiled for a topology, and there is no TPU to run it on",
                fix="Add simulate=True to run it here, or leave out topology= where there is one.",
            )

    def run(self, arguments: Sequence[NDArray]) -> list[NDArray]:
        self._require_runnable()
        parts = (self._simulated if self._is_simulated else self._compiled)(
            *self._inputs(arguments)
        )
        outputs, statuses = self._outputs(list(map(np.array, parts)))
        self._raise_failure(*statuses)
        signature = self._program.signature
        count, pairs = len(signature.results), zip(arguments, signature.parameters, strict=True)
        memrefs = [x for x, p in pairs if p.written and p.kind == "memref"]
        for memref, contents in zip(memrefs, outputs[count:], strict=True):
            memref[...] = contents
        return outputs[:count]

    def jax_call(self, arguments: Sequence[Any]) -> list[Any]:
        import jax

        signature = self._program.signature
        if not any(isinstance(x, jax.core.Tracer) for x in arguments):
            self._require_runnable()
        with jax.enable_x64(True):
            typed = [
                (
                    x
                    if isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and x.ndim)
                    else np.asarray(x)
                ).astype(p.dtype)
                for x, p in zip(arguments, signature.parameters, strict=True)
            ]
            inputs = self._inputs(typed)
        if self._is_simulated:
            shapes = device.structs(_shapes(self._returned))
            parts = jax.pure_callback(self._simulated, shapes, *inputs, vmap_method="sequential")
        else:
            parts = self._on_tpu(*inputs)
        with jax.enable_x64(True):
            outputs, statuses = self._outputs(list(map(jax.numpy.asarray, parts)))
        if any(isinstance(part, jax.core.Tracer) for part in statuses):
            jax.debug.callback(self._raise_failure, *statuses)
        else:
            self._raise_failure(*statuses)
        return outputs[: len(signature.results)]


def _converted(array: HbmArray, given: dict[mlir.Value, Any]) -> Any:
    """A value that the host should compute, from an argument that JAX is tracing."""
    op = mlir.producer(array.key)
    if op is None or op.name != "arith.truncf" or op.operands[0] not in given:
        raise UnsupportedError(
            "a TPU has no float64, and this one is traced by JAX, so the host cannot compute it",
            fix="Pass an np.float32, or make the argument static.",
            where=mlir.where(op) if op else None,
        )
    return given[op.operands[0]].astype(array.dtype)


class Executable:
    def __init__(self, module: mlir.Module, functions: dict[str, Function]) -> None:
        self._module, self._functions = module, functions  # its ops do not keep a module alive
        self.kernels = [kernel for function in functions.values() for kernel in function.kernels]

    def compile_for(self, chip: Any, is_ahead: bool) -> None:
        for function in self._functions.values():
            function.compile_for(chip, is_ahead)

    def run(self, name: str, arguments: Sequence[NDArray]) -> list[NDArray]:
        return self._functions[name].run(arguments)

    def jax_call(self, name: str, *arrays: Any) -> list[Any]:
        """All the results of a function, as JAX arrays. JAX can trace this, not differentiate it.

        A failed check raises; under `jax.jit`, from a callback.
        """
        return self._functions[name].jax_call(arrays)
