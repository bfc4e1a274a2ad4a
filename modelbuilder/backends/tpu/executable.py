"""Runs a program's kernels in order, on a TPU or in the simulator, and converts at its edges."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import BackendError, UnsupportedError
from ...ir import mlir
from ...ir.dtypes import I32, NDArray
from ..interpreter.folding import Folder
from . import device
from .kernels.kernel import STATUS, HbmArray, grouped, parts_of
from .program import Program
from .simulator import launch
from .steps import Eager, Runner


class Function:
    """One function of a module, ready to be called."""

    def __init__(self, program: Program, is_simulated: bool) -> None:
        self.kernels = program.kernels
        self._program, self._is_simulated, self._is_ahead = program, is_simulated, False
        can_fail = any(STATUS in kernel.outputs for kernel in self.kernels)
        self._status = [*parts_of([STATUS]), ((), I32)] if can_fail else []

    def compile_for(self, chip: Any, is_ahead: bool) -> None:
        """If `is_ahead`, the chip is only described, and cannot run anything."""
        shapes, self._is_ahead = parts_of(self._program.inputs), is_ahead
        self._compiled = device.compile(self._on_tpu, shapes, chip, self.kernels)

    @functools.cached_property
    def _on_tpu(self) -> Callable[..., list[Any]]:
        import jax

        calls = {kernel.name: device.custom_call(kernel) for kernel in self.kernels}
        runner = Runner(lambda kernel, parts: calls[kernel.name](*parts), jax.numpy, jax.lax)
        return functools.partial(self._run, runner)

    def _run(self, runner: Runner, *parts: Any) -> list[Any]:
        """From the parts of the inputs to those of the outputs, and of the status."""
        program = self._program
        memory = {x.key: held for x, held in grouped(program.inputs, parts)}
        memory |= {fill.target.key: runner.filled(fill) for fill in program.fills}
        memory |= {STATUS.key: [np.zeros(*part) for part in self._status]} if self._status else {}
        memory = runner.run(program.steps, memory)
        return [part for x in (*program.outputs, STATUS) for part in memory.get(x.key, ())]

    def _simulated(self, *parts: Any) -> list[NDArray]:
        return self._run(Runner(launch, np, Eager), *map(np.asarray, parts))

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
            parts += array.split(_converted(array, given) if x is None else x)
        return parts

    def _raise_failure(self, *parts: Any) -> None:
        if parts and (status := STATUS.joined(list(map(np.asarray, parts))).tolist())[0]:
            raise self.kernels[int(parts[-1]) - 1].failures[status[0] - 1](status[1:])

    def _outputs(self, parts: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """The results and the memrefs' contents, and the parts of the status."""
        program = self._program
        written = [p for p in program.signature.parameters if p.written and p.kind == "memref"]
        described = zip(
            grouped(program.outputs, parts), [*program.signature.results, *written], strict=True
        )
        outputs = [x.joined(words).view(p.dtype) for (x, words), p in described]
        return outputs, parts[len(parts_of(program.outputs)) :]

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
        outputs, status = self._outputs(list(map(np.array, parts)))
        self._raise_failure(*status)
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
            shapes = device.structs([*parts_of(self._program.outputs), *self._status])
            parts = jax.pure_callback(self._simulated, shapes, *inputs, vmap_method="sequential")
        else:
            parts = self._on_tpu(*inputs)
        with jax.enable_x64(True):
            outputs, status = self._outputs(list(map(jax.numpy.asarray, parts)))
        if any(isinstance(part, jax.core.Tracer) for part in status):
            jax.debug.callback(self._raise_failure, *status)
        else:
            self._raise_failure(*status)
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
