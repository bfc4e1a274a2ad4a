"""AMD GPUs: the XLA back end, with sparse routines as hipSPARSE calls."""

from .xla.gpu import Vendor

_AMD = Vendor("rocm", "hipsparse", "an AMD GPU and `pip install 'jax[rocm7]'`")
lower, compile, for_jax = _AMD.lower, _AMD.compile, _AMD.for_jax
