"""XLA on a GPU: with our own kernels, and with the maker's library for sparse matrices."""

from collections.abc import Callable
from typing import Any

import jax

from ...errors import BackendError
from ...ir import gpu, mlir
from ..gpu import program
from ..gpu.native import codegen
from ..gpu.native.chips import Chip, arch_of
from ..gpu.native.layout import Layout
from .executable import Replayed
from .kernels import WithKernels
from .launchers import OnStream, simulated
from .replay import RULES
from .sparse_calls import Library

_SHOWN: dict[str, Callable[[Layout, Chip], Any]] = {
    "kernels": lambda layout, chip: layout.kernel,
    "llvm": codegen.to_llvm,
    "asm": codegen.assembly,
}


class Vendor(Library):
    """A back end for one maker's GPUs."""

    def _staged(
        self, module: mlir.Module, kernels: str, arch: str | None, precision: str
    ) -> tuple[Replayed, OnStream]:
        """The functions for this platform, and what launches their kernels."""
        device, maker = self._device(), self.maker
        found = arch_of(maker, getattr(device, "compute_capability", ""))
        launcher = OnStream(
            Chip(maker, arch or found or maker.archs[0]),
            self._ordinals() if device is not None and (found or arch) else (),
        )
        if device is not None and not (found or arch):  # XLA alone knows this GPU
            if kernels == "all" or gpu.kernels(module):
                fix = f"Code is generated for: {', '.join(maker.archs)}."
                raise BackendError(f"there are no kernels for {device.device_kind}", fix=fix)
            kernels = "none"
        return WithKernels(module, self._rules, device, launcher, kernels, precision), launcher

    def for_jax(self, module: mlir.Module) -> Replayed:
        """The functions, to be traced into a program that is lowered for this platform."""
        return self._staged(module, "loops", None, "float32")[0]

    def lower(
        self,
        module: mlir.Module,
        *,
        stage: str = "stablehlo",
        arch: str | None = None,
        kernels: str = "loops",
        precision: str = "float32",
        simulate: bool = False,
        options: Any = None,
        schedule: Any = None,
    ) -> str:
        """XLA's program, or the kernels that it launches: as MLIR ("kernels"), "llvm" or "asm"."""
        if stage != "stablehlo" and stage not in _SHOWN:
            fix = f"Choose from: stablehlo, {', '.join(_SHOWN)}."
            raise BackendError(f"there is no stage {stage!r}", fix=fix)
        replayed, launcher = self._staged(module, kernels, arch, precision)
        text = replayed.stablehlo(self.platform)
        if stage == "stablehlo":
            return text
        programs = [program.lower(module, kernel) for kernel in gpu.kernels(module).values()]
        flat = [kernel for found in programs for kernel in found.kernels.values()]
        if layouts := [*launcher.launched, *map(Layout, flat)]:
            return "\n".join(str(_SHOWN[stage](layout, launcher.chip)) for layout in layouts)
        comment = {"kernels": "//", "llvm": ";", "asm": self.maker.comment}[stage]
        if kernels != "loops":
            return f"{comment} No kernel is generated.\n"
        others = self.lower(module, stage=stage, arch=arch, kernels="all")
        return f'{comment} XLA compiles all of this. With kernels="all", it would be:\n{others}'

    def compile(
        self,
        module: mlir.Module,
        *,
        arch: str | None = None,
        kernels: str = "loops",
        precision: str = "float32",
        simulate: bool = False,
        options: Any = None,
        schedule: Any = None,
    ) -> Replayed:
        """`kernels` says what is generated rather than left to XLA: "loops", "all" or "none"."""
        if simulate:
            return WithKernels(module, RULES, jax.devices("cpu")[0], simulated, kernels, precision)
        if self._device() is None:
            fix = f"It needs {self.needs}. simulate=True runs the same kernel without one."
            raise BackendError(f"JAX has found no {self.platform} device", fix=fix)
        return self._staged(module, kernels, arch, precision)[0]

    def _ordinals(self) -> list[int]:
        return [device.local_hardware_id for device in jax.local_devices(backend=self.platform)]
