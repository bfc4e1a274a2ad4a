"""AMD GPUs: the XLA back end, with our own kernels and with hipSPARSE."""

from .gpu.native.chips import AMD
from .xla.gpu import Vendor

_AMD = Vendor(AMD, "hipsparse", "an AMD GPU and `pip install 'jax[rocm7]'`")
lower, compile, for_jax = _AMD.lower, _AMD.compile, _AMD.for_jax
