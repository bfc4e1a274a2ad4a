"""The TPU back end: fuse, block and vectorise a module into Mosaic kernels."""

from ...errors import BackendError
from ...ir import mlir
from ...ir.signature import defined_functions
from ..protocol import require_precision
from . import device, program
from .executable import Executable, Function
from .kernels.kernel import VMEM_LIMIT
from .program import Program
from .registers.reductions import Precision

_VMEM_BYTES = 12 * 2**20


def _programs(module: mlir.Module, precision: Precision, vmem_bytes: int) -> dict[str, Program]:
    require_precision(precision)
    if not isinstance(vmem_bytes, int) or not 0 < vmem_bytes <= VMEM_LIMIT:
        raise BackendError(f"vmem_bytes must be an int from 1 to {VMEM_LIMIT}, not {vmem_bytes!r}")
    return {
        name: program.split(function, precision, vmem_bytes)
        for name, function in defined_functions(module).items()
    }


def lower(
    module: mlir.Module,
    *,
    topology: str | None = None,
    simulate: bool = False,
    precision: Precision = "float32",
    vmem_bytes: int = _VMEM_BYTES,
) -> str:
    """One Mosaic module for each kernel, in the order of launch. They suit every topology."""
    programs = _programs(module, precision, vmem_bytes).values()
    return "\n".join(str(kernel.module) for one in programs for kernel in one.kernels)


def compile(
    module: mlir.Module,
    *,
    topology: str | None = None,
    simulate: bool = False,
    precision: Precision = "float32",
    vmem_bytes: int = _VMEM_BYTES,
) -> Executable:
    """Compiles for this machine's TPU, or for `topology`; or simulates; or the last two.

    `precision` is that of the factors of a matrix product, and `vmem_bytes` is what the blocks of
    one kernel should fit in.
    """
    executable = _executable(module, simulate, precision, vmem_bytes)
    if topology is not None:
        executable.compile_for(device.described(topology), is_ahead=True)
    elif not simulate:
        executable.compile_for(device.attached(), is_ahead=False)
    return executable


def for_jax(module: mlir.Module) -> Executable:
    """For a program that JAX will compile itself, so no device is looked for."""
    return _executable(module, False, "float32", _VMEM_BYTES)


def _executable(
    module: mlir.Module, simulate: bool, precision: Precision, vmem_bytes: int
) -> Executable:
    module = mlir.clone(module)
    programs = _programs(module, precision, vmem_bytes)
    return Executable(module, {name: Function(one, simulate) for name, one in programs.items()})
