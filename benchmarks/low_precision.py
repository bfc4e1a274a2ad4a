"""Layers as language and image models run them: narrow weights, attention and convolution."""

from functools import partial

import numpy as np
from ml_dtypes import bfloat16

import modelbuilder as mb

from . import memory
from .harness import Figure, Race, in_new_process, random, with_jax


def _tensors(*arrays):
    import torch

    return [
        torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        if x.dtype == bfloat16
        else torch.from_numpy(x)
        for x in arrays
    ]


def _close(result, expected, tolerance=1e-2):
    result, expected = (
        np.asarray(x.float() if hasattr(x, "float") else x, float) for x in (result, expected)
    )
    np.testing.assert_allclose(
        result.reshape(expected.shape), expected, 0, tolerance * abs(expected).max()
    )


def bfloat16_product(m: int, k: int, n: int) -> Race:
    import torch

    a, b = random(m, k, dtype=bfloat16), random(k, n, dtype=bfloat16, scale=0.5)
    x, turned = _tensors(a, b.T.copy())
    peers = {
        "JAX": with_jax(lambda a, b: a @ b, a, b),
        "PyTorch": partial(torch.nn.functional.linear, x, turned),  # its faster layout
    }
    ours = mb.kernel(lambda a, b: (a @ b).astype(bfloat16))
    return Race(partial(ours, a, b), peers, 1.0, check=_close)


def int8_product(size: int) -> Race:
    import jax
    import torch

    a, b = np.random.default_rng(0).integers(-128, 128, (2, size, size), np.int8)
    peers = {
        "JAX": with_jax(partial(jax.lax.dot, preferred_element_type=np.int32), a, b),
        "PyTorch": partial(torch._int_mm, *_tensors(a, b)),
    }
    ours = mb.kernel(lambda a, b: a.astype(np.int32) @ b.astype(np.int32))
    return Race(partial(ours, a, b), peers, 1.0, tolerance=0)


def _causal(query, key, value):
    return mb.nn.attention(query, key, value, causal=True)


def attention(heads: int, tokens: int, size: int, target: float) -> Race:
    import jax
    import torch

    arrays = random(3, heads, tokens, size)
    in_torch = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    peers = {"PyTorch": partial(in_torch, *_tensors(*arrays[:, None]))}
    if tokens <= 1024:  # beyond that JAX, which holds all the scores, is far behind
        in_jax = partial(jax.nn.dot_product_attention, is_causal=True)
        peers["JAX"] = with_jax(in_jax, *arrays[:, :, :, None])
    ours, flops = partial(mb.kernel(_causal), *arrays), 2 * heads * tokens**2 * size
    return Race(ours, peers, target, flops, check=partial(_close, tolerance=1e-4))


def _convolve(x, w):
    return mb.nn.conv2d(x, w, padding=1)


def convolution() -> Race:
    import jax
    import torch

    x, w = random(1, 56, 56, 64), random(3, 3, 64, 64)
    images, filters = _tensors(x, w.transpose(3, 0, 1, 2).copy())
    images, filters = images.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2)  # channels last
    in_jax = partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    peers = {
        "JAX": with_jax(in_jax, x, w),
        "PyTorch": lambda: torch.conv2d(images, filters, padding=1).permute(0, 2, 3, 1),
    }
    return Race(partial(mb.kernel(_convolve), x, w), peers, 1.2, 2 * 56 * 56 * w.size)


def _peak(function, dtype, *shapes) -> float:
    args = [np.ones(shape, dtype) for shape in shapes]
    run, peak = mb.kernel(function).compile(*args), memory.watch_peak()
    result = run(*args)
    return (peak() - result.nbytes) / 2**20


def added_memory(limit: float, *case) -> Figure:
    return Figure(in_new_process(_peak, *case), " MiB", limit, "the peak, less the result")


def _product(a, b):
    return a @ b


BENCHMARKS = {
    "bfloat16 16x4096x4096": partial(bfloat16_product, 16, 4096, 4096),
    "bfloat16 1024": partial(bfloat16_product, 1024, 1024, 1024),
    "int8 1024": partial(int8_product, 1024),
    "causal attention 8x512x64": partial(attention, 8, 512, 64, 2.5),
    "causal attention 8x4096x64": partial(attention, 8, 4096, 64, 2),
    "convolution 3x3 of 56x56x64": convolution,
    "memory: bfloat16 16x4096x4096": partial(
        added_memory, 4, _product, bfloat16, (16, 4096), (4096, 4096)
    ),
    "memory: causal attention 8x4096x64": partial(
        added_memory, 24, _causal, np.float32, *[(8, 4096, 64)] * 3
    ),
    "memory: convolution of 32 images, 24.5 MiB": partial(
        added_memory, 32, _convolve, np.float32, (32, 56, 56, 64), (3, 3, 64, 64)
    ),
}
