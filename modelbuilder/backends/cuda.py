"""NVIDIA GPUs: the XLA back end, with sparse routines as cuSPARSE calls."""

from .xla.gpu import Vendor

_NVIDIA = Vendor("cuda", "cusparse", "an NVIDIA GPU and `pip install 'jax[cuda13]'`")
lower, compile, for_jax = _NVIDIA.lower, _NVIDIA.compile, _NVIDIA.for_jax
