"""Replays a module as JAX primitives, which XLA compiles for JAX's default device.

replay      walks a block under a JAX trace, with the rules in `scalars`, `arrays`, `buffers`,
            `structured`, `products`, `vectors`, `control`, `lapack`, `sparse` and `native`
executable  makes each function a jitted one
gpu         the same for ROCm and CUDA, with our own `kernels`, which `launchers` start,
            and with `sparse_calls`
"""

from typing import Any

from ...errors import BackendError
from ...ir import mlir

try:
    import jax
except ImportError:
    raise BackendError(
        "this back end needs JAX", fix="Install it: pip install 'modelbuilder[jax]'."
    ) from None

# These fill the rule table.
from . import arrays, buffers, control, lapack, native, scalars, sparse, structured, vectors  # noqa: F401
from .executable import Replayed
from .replay import RULES


def lower(
    module: mlir.Module, *, precision: str = "float32", options: Any = None, schedule: Any = None
) -> str:
    return Replayed(module, RULES, precision=precision).stablehlo(jax.default_backend())


def compile(
    module: mlir.Module, *, precision: str = "float32", options: Any = None, schedule: Any = None
) -> Replayed:
    """`precision` is that of the factors of a matrix product.

    `options` and `schedule` are accepted and ignored, since XLA makes those choices itself.
    """
    return Replayed(module, RULES, precision=precision)
