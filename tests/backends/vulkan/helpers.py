"""Builds GPU kernels from Python functions, and runs them wherever this machine can."""

import functools

import numpy as np
import pytest

import modelbuilder as mb


@functools.cache
def require_device():
    adapters = pytest.importorskip("wgpu").gpu.enumerate_adapters_sync()
    if not any(adapter.info["backend_type"] == "Vulkan" for adapter in adapters):
        pytest.skip("no Vulkan driver")


def runner_for(module, backend):
    if backend == "vulkan":
        require_device()
    return mb.ModelRunner(module, backend)


on_each = pytest.mark.parametrize("backend", ["interpreter", "vulkan"])


def build(body, *args, size=1, dynamic=False):
    """A builder with the kernel "k", whose body is `body` of arguments like `args`."""
    b = mb.ModelBuilder()
    types = [
        mb.spec([None] * x.ndim if dynamic else x.shape, x.dtype)
        if isinstance(x, np.ndarray)
        else type(x)
        for x in args
    ]
    with b.scope(b.make_gpu_kernel("k", b.make_gpu_module("m"), size, types)) as values:
        body(*values)
    return b


def launch(backend, body, *args, workgroups=1, **options):
    runner_for(build(body, *args, **options), backend).invoke("k", *args, workgroups=workgroups)


def global_id():
    return mb.gpu.block_id("x") * mb.gpu.block_dim("x") + mb.gpu.thread_id("x")


def elementwise(function, *inputs):
    """`function` of arrays with one axis, by one thread for each element, and by NumPy."""
    with np.errstate(all="ignore"):
        expected = function(*inputs)
    found = [np.zeros_like(x) for x in expected]

    def body(*arrays):
        i = global_id()
        with mb.if_(i < len(inputs[0])):
            results = function(*(x[i] for x in arrays[: len(inputs)]))
            for out, result in zip(arrays[len(inputs) :], results, strict=True):
                out[i] = result

    launch("vulkan", body, *inputs, *found, size=64, workgroups=-(-len(inputs[0]) // 64))
    return found, expected
