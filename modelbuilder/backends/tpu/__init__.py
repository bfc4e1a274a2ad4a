"""The TPU back end: fuse, block and vectorise a module into Mosaic kernels.

chips       what each generation has
padding/    gives dynamic sizes static bounds, with `indices`
limits      refuses what is left that a TPU cannot do
rewrites/   rearranges ops, so that they make better kernels
splitting   cuts a block into kernels, and the `moves` and other `steps` between them
grids/      emits the kernels for array ops, and `loops/` those for the rest
kernels/    what both are made of, which computes in `registers/`
program     all that, for one function
executable  runs it, on a `device` or in the `simulator`
"""

from ...ir import mlir
from ...ir.signature import defined_functions
from . import chips, device, program
from .chips import Chip, Precision
from .executable import Executable, Function

_SIMULATED = "v5e"  # the generation to plan for when none is named


def lower(
    module: mlir.Module,
    *,
    topology: str | None = None,
    simulate: bool = False,
    precision: Precision = "float32",
    vmem_bytes: int | None = None,
) -> str:
    """One Mosaic module for each kernel, in the order of launch."""
    executable = _executable(module, chips.named(topology or _SIMULATED, precision, vmem_bytes))
    return "\n".join(kernel.text() for kernel in executable.kernels)


def compile(
    module: mlir.Module,
    *,
    topology: str | None = None,
    simulate: bool = False,
    precision: Precision = "float32",
    vmem_bytes: int | None = None,
) -> Executable:
    """Compiles for this machine's TPU, or for `topology`; or simulates; or the last two.

    `precision` is that of the factors of a matrix product, and `vmem_bytes` is what the blocks of
    one kernel should fit in.
    """
    attached = None if simulate or topology is not None else device.attached()
    name = attached.device_kind if attached else topology or _SIMULATED
    executable = _executable(module, chips.named(name, precision, vmem_bytes), simulate)
    if topology is not None:
        executable.compile_for(device.described(topology), is_ahead=True)
    elif attached:
        executable.compile_for(attached, is_ahead=False)
    return executable


def for_jax(module: mlir.Module) -> Executable:
    """For a program that JAX will compile itself, so no device is needed."""
    return _executable(module, chips.named(device.kind_if_attached(), "float32", None))


def _executable(module: mlir.Module, chip: Chip, simulate: bool = False) -> Executable:
    module = mlir.clone(module)
    with module.context, module.operation.location:
        programs = {name: program.split(x, chip) for name, x in defined_functions(module).items()}
    return Executable(module, {name: Function(one, simulate) for name, one in programs.items()})
