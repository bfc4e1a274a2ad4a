"""A module's functions as jitted JAX functions: to run, to print, and to trace into others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import (
    AllocationError,
    BackendError,
    ModelBuilderError,
    UnsupportedError,
    error_class,
)
from ...ir import mlir, routines
from ...ir.signature import Signature, defined_functions
from ..protocol import require_precision
from .buffers import Buffer, contents
from .replay import NO_FAULT, CertainFailure, Fault, Replay, Rules, UnknownSizeError, to_host

Known = tuple[tuple[int, int], ...]  # integer arguments to specialise on: their numbers and values
# Otherwise XLA may skip a rounding to float16 or bfloat16 that the program asks for.
_COMPILER_OPTIONS = {"xla_allow_excess_precision": False}


@contextmanager
def _in_jax() -> Iterator[None]:
    """Lets JAX keep 64-bit types, on this thread only, and makes its errors ours."""
    try:
        with jax.enable_x64(True):
            yield
    except ModelBuilderError:
        raise
    except NotImplementedError as error:
        raise UnsupportedError(f"JAX cannot compile this for the device: {error}") from None
    except jax.errors.JaxRuntimeError as error:
        is_memory = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        raise (AllocationError if is_memory else BackendError)(f"XLA failed: {error}") from None


class Replayed:
    """Functions that XLA compiles, once for each set of shapes that they are called with."""

    def __init__(
        self, module: mlir.Module, rules: Rules, device: Any = None, precision: str = "float32"
    ) -> None:
        require_precision(precision)
        self._precision = precision
        self._module = mlir.clone(module)  # its ops do not keep it alive
        self._rules, self._device = rules, device
        functions = defined_functions(self._module)
        self._functions = {name: (op, Signature.of(op)) for name, op in functions.items()}
        self._sites: dict[mlir.Operation, int] = {}  # the checks that replays have met
        self._alone = jax.jit(
            self._replay, static_argnums=(0, 1), compiler_options=_COMPILER_OPTIONS
        )
        self._nested = jax.jit(self._replay, static_argnums=(0, 1))
        self._needs_integers: set[str] = set()

    def _replay(self, name: str, known: Known, *arrays: Any) -> tuple[list[Any], list[Any], Any]:
        """The results, the contents of the memrefs written, and the fault if there can be one."""
        function, signature = self._functions[name]
        replay = Replay(self._rules, self._sites, self._precision)
        arguments = list(arrays)
        for number, value in known:
            arguments[number] = signature.parameters[number].dtype.type(value)
        for number, parameter in enumerate(signature.parameters):
            if (x := arguments[number]).dtype.kind == "u":
                arguments[number] = x.astype(f"i{x.dtype.itemsize}")
            if parameter.kind == "memref":
                arguments[number] = Buffer.holding(replay, arguments[number])
        try:
            with function.context:
                results = self._call(replay, name, arguments)
        except CertainFailure as failure:
            raise failure.error from None
        pairs = zip(results, signature.results, strict=True)
        results = [jnp.asarray(contents(x)).astype(result.dtype) for x, result in pairs]
        written = [arguments[number].read() for number in _written_memrefs(signature)]
        return results, written, None if replay.fault is NO_FAULT else replay.fault

    def _call(self, replay: Replay, name: str, arguments: Sequence[Any]) -> list[Any]:
        return replay.call(self._functions[name][0], arguments)

    def _integers(self, name: str, arguments: Sequence[Any]) -> Known:
        pairs = enumerate(zip(arguments, self._functions[name][1].parameters, strict=True))
        return tuple(
            (number, int(x))
            for number, (x, parameter) in pairs
            if parameter.kind == "scalar"
            and parameter.dtype.kind in "iu"
            and not isinstance(x, jax.Array)
        )

    def _raise_from(self, site: Any, values: Any) -> None:
        if site >= 0:
            raise routines.check_failure(list(self._sites)[int(site)], np.asarray(values).tolist())

    def run(self, name: str, arguments: Sequence[np.ndarray[Any, Any]]) -> list[Any]:
        known = self._integers(name, arguments) if name in self._needs_integers else ()
        try:
            with _in_jax(), jax.default_device(self._device):
                # Copies, because JAX's own buffers are read-only and may be the arguments.
                outcome = jax.tree.map(np.array, self._alone(name, known, *arguments))
                jax.effects_barrier()  # type: ignore[no-untyped-call]
        except UnknownSizeError:
            if known or not self._integers(name, arguments):
                raise
            self._needs_integers.add(name)
            return self.run(name, arguments)
        results, written, fault = outcome
        self._raise_from(*fault or NO_FAULT)
        for number, array in zip(_written_memrefs(self._functions[name][1]), written, strict=True):
            arguments[number][...] = array
        return [np.asarray(result, order="C") for result in results]

    def jax_call(self, name: str, *arrays: Any) -> list[Any]:
        """All the results of a function, as JAX arrays. JAX can trace and differentiate this.

        An integer argument that is not a JAX array is a constant, so that a loop which it bounds
        has a gradient. A failed check raises, under `jax.jit` from a callback. The exception is
        LinAlgError, which a traced call turns into NaNs as JAX's own routines do.
        """
        parameters = self._functions[name][1].parameters
        with jax.enable_x64(True):
            known = self._integers(name, arrays)
            typed = [jnp.asarray(x, p.dtype) for x, p in zip(arrays, parameters, strict=True)]
            results, _, fault = self._nested(name, known, *typed)
            if fault is not None and isinstance(fault.site, jax.core.Tracer):
                return self._reported(results, fault)
            self._raise_from(*fault or NO_FAULT)
            return results

    def _reported(self, results: list[Any], fault: Fault) -> list[Any]:
        errors = [error_class(mlir.attribute(op, "error", "")) for op in list(self._sites)]
        quiet = [i for i, error in enumerate(errors) if issubclass(error, np.linalg.LinAlgError)]
        is_quiet = jnp.isin(fault.site, np.array(quiet, np.int32))
        if len(quiet) < len(errors):
            site = jnp.where(is_quiet, NO_FAULT.site, fault.site)
            jax.lax.cond(
                site >= 0, lambda: to_host(self._raise_from, [site, fault.values]), lambda: None
            )
        if not quiet:
            return results
        return [
            x * jnp.where(is_quiet, np.nan, 1).astype(x.dtype) if x.dtype.kind in "fcV" else x
            for x in results
        ]

    def stablehlo(self, platform: str) -> str:
        """Each public function, lowered for a platform that need not be present."""
        texts = []
        for name, (op, signature) in self._functions.items():
            if mlir.attribute(op, "sym_visibility") == "private":
                continue
            with _in_jax():
                traced = self._alone.trace(name, (), *_shapes(signature))
                texts.append(traced.lower(lowering_platforms=(platform,)).as_text())
        return "\n".join(texts)


def _written_memrefs(signature: Signature) -> list[int]:
    return [i for i, p in enumerate(signature.parameters) if p.kind == "memref" and p.written]


def _shapes(signature: Signature) -> list[Any]:
    if signature.size_names:
        raise UnsupportedError(
            f"XLA compiles '{signature.name}' for each shape, so lower needs static ones",
            fix="Pass example arrays, or specs with every size.",
        )
    return [jax.ShapeDtypeStruct(p.shape, p.dtype) for p in signature.parameters]  # type: ignore[no-untyped-call]
