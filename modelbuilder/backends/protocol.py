"""What a back end must provide, what it may provide, and how it is found."""

import functools
import importlib
import importlib.metadata
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

from ..errors import BackendError
from ..ir import interrupts, mlir, trace
from ..ir.mlir import ir
from ..ir.signature import defined_functions
from . import progress
from .shortcut import Shortcut

ENTRY_POINT_GROUP = "modelbuilder.backends"
_BUILT_IN = ("cpu", "cuda", "interpreter", "rocm", "tpu", "vulkan", "xla")


class Executable(Protocol):
    def run(self, name: str, arguments: Sequence[np.ndarray[Any, Any]]) -> Sequence[Any]:
        """Calls a function and returns all its results, tied ones too.

        The arguments are checked, contiguous and aligned, and those written overlap no other.
        Scalars have no axes. Memrefs are updated in place, and a tied argument may be.
        """


class Backend(Protocol):
    """An object, or a module, with these two functions. Neither may change `module`."""

    def lower(self, module: mlir.Module, **options: Any) -> str:
        """The back end's own IR, as text. This needs no device."""

    def compile(self, module: mlir.Module, **options: Any) -> Executable: ...


@dataclass(frozen=True)
class CompilationOptions:
    """How the CPU back end compiles.

    `llvm_opt_level` and `llc_opt_level`, from 0 to 3, are for LLVM's optimiser and its code
    generator. `contraction_lowering` says how a contraction that is too small for the tiled path is
    vectorised: along its sum ("dot"), across its results ("outerproduct"), or by its strides
    ("auto"). `pipeline` replaces the MLIR passes that optimise the generated loops.
    `fuse_multiply_adds` lets any `a * b + c` be rounded once, which shortens a chain of scalar
    arithmetic and changes its last bits.
    """

    llvm_opt_level: int = 3
    llc_opt_level: int = 3
    contraction_lowering: Literal["auto", "dot", "outerproduct"] = "auto"
    pipeline: str = "loop-invariant-code-motion,cse"
    fuse_multiply_adds: bool = False

    def __post_init__(self) -> None:
        if not {self.llvm_opt_level, self.llc_opt_level} <= {0, 1, 2, 3}:
            raise ValueError("optimisation levels go from 0 to 3")
        if self.contraction_lowering not in ("auto", "dot", "outerproduct"):
            raise ValueError('contraction_lowering must be "auto", "dot" or "outerproduct"')


def require_precision(precision: str) -> None:
    """Checks the option that says what the factors of a matrix product may be rounded to."""
    if precision not in ("float32", "bfloat16"):
        raise BackendError(
            f"there is no precision {precision!r}", fix='Use "float32" or "bfloat16".'
        )


def names() -> list[str]:
    """Every back end that is installed, whether or not it can work here."""
    return sorted({*_BUILT_IN, *importlib.metadata.entry_points(group=ENTRY_POINT_GROUP).names})


@functools.cache
def find(name: str) -> Backend:
    if name in _BUILT_IN:
        return importlib.import_module(f"{__package__}.{name}")
    plugins = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        choices = ", ".join(names())
        raise BackendError(f"there is no back end called {name!r}", fix=f"Choose from: {choices}.")
    return plugins[name].load()


def lower(backend: str, module: mlir.Module, options: dict[str, Any]) -> str:
    return _invoke(find(backend).lower, backend, module, options)


def compile(backend: str, module: mlir.Module, options: dict[str, Any]) -> Executable:
    return _invoke(find(backend).compile, backend, module, options)


def _invoke(
    step: Callable[..., Any], backend: str, module: mlir.Module, options: dict[str, Any]
) -> Any:
    try:
        inspect.signature(step).bind(module, **options)
    except TypeError as error:
        raise BackendError(f"the {backend} back end does not take these options: {error}") from None
    verify(module.operation)
    functions = ", ".join(map(repr, defined_functions(module))) or "a module"
    activity = progress.announced(f"compiling {functions} for the {backend} back end")
    with interrupts.held(), activity, trace.activated(None), module.context, ir.Location.unknown():
        return step(module, **options)


def verify(op: mlir.Operation) -> None:
    try:
        op.verify()
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        raise BackendError(
            f"the module is not valid: {first.message}", where=mlir.where(first)
        ) from None


# What follows is optional. Callers ask with `isinstance`, which only looks for the methods' names.


@runtime_checkable
class HasShortcut(Executable, Protocol):
    def shortcut(self, name: str, request: Shortcut) -> Callable[..., Any]: ...


@runtime_checkable
class HasLaunch(Executable, Protocol):
    def launch(
        self, name: str, arguments: Sequence[np.ndarray[Any, Any]], workgroups: tuple[int, int, int]
    ) -> Sequence[Any]:
        """Like `run`, for a GPU kernel."""


@runtime_checkable
class HasSpirv(Executable, Protocol):
    def spirv(self, name: str) -> bytes:
        """A GPU kernel's binary. This needs no device."""


@runtime_checkable
class HasJaxCall(Executable, Protocol):
    def jax_call(self, name: str, *arrays: Any) -> list[Any]:
        """Like `run`, on JAX's tracers. Without it, `jax.jit` calls back to `run`."""


@runtime_checkable
class HasForJax(Backend, Protocol):
    """A back end that is named after one of JAX's platforms."""

    def for_jax(self, module: mlir.Module) -> HasJaxCall:
        """What a CPU kernel becomes in a JAX program for that platform. This needs no device."""
