"""The Vulkan back end: GPU kernels become SPIR-V, and wgpu launches them.

thread    walks a kernel with a table of rules, and emits scalar code on flat memory
spirv     has MLIR convert that code, and wraps it for the serializer
device    moves arrays to and from the device, and launches
"""

import threading
from collections.abc import Sequence
from typing import Any

from ...errors import BackendError, UnsupportedError
from ...ir import gpu, mlir
from ...ir.dtypes import NDArray
from ...ir.gpu import Triple
from . import arrays, control, elementary, scalars, spirv, vectors  # noqa: F401  (they fill the rule table)
from .device import Pipeline


class Kernels:
    """A module's kernels, compiled. The device is first needed when one is launched."""

    def __init__(self, module: mlir.Module) -> None:
        self._shaders = {name: spirv.compile(kernel) for name, kernel in _kernels(module).items()}
        self._pipelines: dict[str, Pipeline] = {}
        self._lock = threading.Lock()

    def spirv(self, name: str) -> bytes:
        return self._shaders[name].binary

    def launch(self, name: str, arguments: Sequence[NDArray], workgroups: Triple) -> list[Any]:
        with self._lock:
            if name not in self._pipelines:
                self._pipelines[name] = Pipeline(self._shaders[name])
        self._pipelines[name].launch(arguments, workgroups)
        return []

    def run(self, name: str, arguments: Sequence[NDArray]) -> list[Any]:
        fix = 'Run it with backend="cpu".'
        raise UnsupportedError(f"'{name}' is not a GPU kernel, so Vulkan cannot run it", fix=fix)


def _kernels(module: mlir.Module) -> dict[str, mlir.Operation]:
    if not (found := gpu.kernels(module)):
        fix = "Make one with ModelBuilder.make_gpu_kernel, and launch it with ModelRunner.invoke."
        raise UnsupportedError("the vulkan back end runs GPU kernels, and there are none", fix=fix)
    return found


def lower(module: mlir.Module, *, stage: str = "spirv", options: Any = None) -> str:
    """Each kernel as "scalar" code on flat memory, or in MLIR's "spirv" dialect."""
    if stage not in ("scalar", "spirv"):
        raise BackendError(f"there is no stage {stage!r}", fix='Choose "scalar" or "spirv".')
    return "\n".join(spirv.text(kernel, stage) for kernel in _kernels(module).values())


def compile(module: mlir.Module, *, options: Any = None) -> Kernels:
    """`options` is accepted and ignored: the driver does the optimising."""
    return Kernels(module)
