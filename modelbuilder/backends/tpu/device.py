"""Hands Mosaic modules to JAX: to run on a TPU, or to compile for one that is not here."""

import contextlib
import functools
import glob
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import BackendError, UnsupportedError, Where
from .kernels.kernel import Kernel, Shapes, parts_of

_INSTALL = "Install it with: pip install 'modelbuilder[tpu]'."
_WITHOUT_ONE = (
    "Pass topology=\"v5e:2x2\" to compile for one, which needs pip install 'modelbuilder[tpu]', "
    "or simulate=True to run the lowered kernel here."
)
# Without these, libtpu asks a cloud host what it is running on, and locks out other processes.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


def _require_libtpu() -> None:
    if not (importlib.util.find_spec("jax") and importlib.util.find_spec("libtpu")):
        raise BackendError("the TPU compiler, libtpu, is not installed", fix=_INSTALL)


def kind_if_attached() -> str | None:
    with contextlib.suppress(BackendError):
        return str(attached().device_kind)
    return None


def attached() -> Any:
    """This machine's first TPU."""
    # Asked for a TPU that is not there, libtpu would search the network for minutes.
    if not glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*"):
        raise BackendError("this machine has no TPU", fix=_WITHOUT_ONE)
    _require_libtpu()
    import jax

    try:
        return jax.local_devices(backend="tpu")[0]
    except RuntimeError as error:
        raise BackendError(f"JAX found no TPU: {error}", fix=_WITHOUT_ONE) from None


@functools.cache
def described(topology: str) -> Any:
    """The first TPU of a topology, which can be compiled for and cannot run anything."""
    _require_libtpu()
    os.environ.update(_OFFLINE | dict(os.environ), TPU_SKIP_MDS_QUERY="1")
    from jax.experimental import topologies

    try:
        return topologies.get_topology_desc(topology, "tpu").devices[0]
    except (RuntimeError, ValueError) as error:
        fix = 'Name a generation and a size, such as "v5e:2x2" or "v6e:2x2".'
        raise BackendError(f"there is no topology {topology!r}: {error}", fix=fix) from None


def structs(shapes: Shapes, sharding: Any = None) -> list[Any]:
    import jax

    struct: Any = jax.ShapeDtypeStruct
    return [struct(*shape, sharding=sharding) for shape in shapes]


def custom_call(kernel: Kernel) -> Callable[..., Any]:
    """A function of JAX arrays that is one `tpu_custom_call`."""
    import jax
    from jax.experimental import mosaic
    from jax.experimental.mosaic.dialects import tpu
    from jax.interpreters import mlir as jax_mlir
    from jaxlib.mlir import ir

    context = jax_mlir.make_ir_context()
    tpu.register_dialect(context)
    # Two builds of MLIR meet here, and the generic form is what changes least between them.
    text = kernel.text(print_generic_op_form=True, enable_debug_info=True)
    module = ir.Module.parse(text, context)
    if jax.__version_info__ >= (0, 12, 2) and "tpu.wait_dma2" in text:
        _wait_as_pallas_does(module, tpu, ir)
    launch: Any = mosaic.as_tpu_kernel(
        module,
        structs(parts_of(kernel.outputs)),
        kernel_name=kernel.name,
        vmem_limit_bytes=kernel.vmem_limit,
        input_output_aliases=tuple(kernel.aliases),
    )
    return jax.named_call(launch.__wrapped__, name=kernel.name)  # which errors and profiles show


def _wait_as_pallas_does(module: Any, tpu: Any, ir: Any) -> None:
    """Newer releases still verify `tpu.wait_dma2`, but they themselves emit `tpu.wait_dma`."""

    def visit(op: Any) -> Any:
        if op.name == "tpu.wait_dma2":
            done, source, target = op.operands
            with ir.InsertionPoint(op), op.location:
                tpu.wait_dma(source, target, wait_target=True, target_semaphore=done)
            op.erase()
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)


def compile(
    function: Callable[..., Any], inputs: Shapes, device: Any, kernels: Sequence[Kernel]
) -> Any:
    """Compiles a function that launches `kernels`. A refusal is raised at the user's line."""
    import jax

    sharding: Any = jax.sharding
    placed = sharding.NamedSharding(sharding.Mesh([device], "x"), sharding.PartitionSpec())
    lowered = jax.jit(function, out_shardings=placed).lower(*structs(inputs, placed))
    try:
        return lowered.compile()
    except Exception as error:  # JAX's class for a Mosaic error is private, and not a RuntimeError
        raise _refusal(str(error), device.device_kind, kernels) from None


def _refusal(report: str, chip: str, kernels: Sequence[Kernel]) -> UnsupportedError:
    named = [kernel for kernel in kernels if re.search(rf"\b{re.escape(kernel.name)}\b", report)]
    where = next((kernel.where for kernel in named or kernels), None)
    if place := re.search(r'loc\("([^"]+)":(\d+)', report):
        where = Where(place[1], int(place[2]))
    reason = re.sub(r"^.*?failed to compile TPU kernel.*?: ", "", report.strip().splitlines()[0])
    return UnsupportedError(f"the compiler for {chip} refused this: {reason[:300]}", where=where)
