"""The Vulkan back end: the flat kernels of `gpu/` become SPIR-V, and wgpu launches them.

thread      walks a kernel, with the rules of `control`, `scalars` and `elementary`
formats     the device's types, and `memory`, its addresses
failures    run-time checks
spirv       has MLIR convert that code, which `repairs` then mends
device      opens the device, which has `buffers`, and a `pipeline` for each kernel
host        runs a program's host function; arrays that stay on the device
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import BackendError
from ...fusion import listing
from ...ir import mlir
from ...ir.dtypes import NDArray
from ...ir.gpu import Triple
from ..gpu import program, simulator
from . import control, elementary, scalars, spirv  # noqa: F401  (they fill the rule table)
from .host import DeviceArray, Loaded

_STAGES = ("fused", "kernels", "scalar", "spirv")


class Shaders:
    """A module's functions and kernels, compiled. The device is first needed when one runs."""

    def __init__(self, module: mlir.Module) -> None:
        self._loaded = program.Prepared(module, Loaded)

    def spirv(self, name: str) -> bytes:
        return self._loaded[name].shaders[name].binary

    def launch(self, name: str, arguments: Sequence[NDArray], workgroups: Triple) -> list[Any]:
        return self._loaded[name].run(arguments, workgroups)

    def run(self, name: str, arguments: Sequence[NDArray]) -> list[Any]:
        results = self.run_on_device(name, arguments)
        return [np.array(x) if isinstance(x, DeviceArray) else x for x in results]

    def run_on_device(self, name: str, arguments: Sequence[NDArray | DeviceArray]) -> list[Any]:
        return self._loaded[name].run(arguments)


def lower(
    module: mlir.Module,
    *,
    stage: str = "spirv",
    options: Any = None,
    schedule: Any = None,
    simulate: bool = False,
) -> str:
    """The "fused" groups, the host function and its "kernels", those in the "scalar" types of the
    device, or in MLIR's "spirv" dialect."""
    if stage not in _STAGES:
        raise BackendError(
            f"there is no stage {stage!r}", fix=f"Choose from: {', '.join(_STAGES)}."
        )
    with listing.recording() as fused:
        programs = [program.lower(module, op) for op in program.entries(module).values()]
    if stage == "fused":
        return str(fused)
    if stage == "kernels":
        return "\n".join(str(x.module) for x in programs)
    return "\n".join(spirv.text(kernel, stage) for x in programs for kernel in x.kernels.values())


def compile(
    module: mlir.Module, *, options: Any = None, schedule: Any = None, simulate: bool = False
) -> Shaders | simulator.Simulated:
    """`options` and `schedule` are accepted and ignored: the driver does the optimising."""
    return simulator.Simulated(module) if simulate else Shaders(module)
