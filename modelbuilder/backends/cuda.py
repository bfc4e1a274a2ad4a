"""NVIDIA GPUs: the XLA back end, with our own kernels and with cuSPARSE."""

from .gpu.native.chips import NVIDIA
from .xla.gpu import Vendor

_NVIDIA = Vendor(NVIDIA, "cusparse", "an NVIDIA GPU and `pip install 'jax[cuda13]'`")
lower, compile, for_jax = _NVIDIA.lower, _NVIDIA.compile, _NVIDIA.for_jax
