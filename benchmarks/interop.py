"""What it costs to call a kernel from inside jax.jit."""

from functools import partial

import numpy as np

import modelbuilder as mb

from .harness import Effort, Figure, duration, random, times, with_jax


def dense_in_jit(size: int) -> Figure:
    layer = mb.kernel(lambda x, w, bias: np.tanh(x @ w + bias))
    args = random(size, size), random(size, size, scale=size**-0.5), random(size)
    calls = {"jitted": with_jax(layer, *args), "direct": partial(layer, *args)}
    np.testing.assert_array_equal(calls["jitted"](), calls["direct"]())
    jitted, direct = times(calls, Effort()).values()
    return Figure(jitted / direct, "x", 1.1, f"{duration(jitted)}, against {duration(direct)}")


def small_kernel_in_jit() -> Figure:
    add, args = mb.kernel(lambda a, b: a + b), (random(8), random(8, scale=2))
    calls = {
        "with": with_jax(lambda a, b: add(a * 2, b), *args),
        "without": with_jax(lambda a, b: a * 2 + b, *args),
    }
    np.testing.assert_allclose(calls["with"](), calls["without"](), 1e-6)
    with_, without = times(calls, Effort()).values()
    detail = f"{duration(with_)}, against {duration(without)} with JAX's own +"
    return Figure((with_ - without) * 1e6, "µs", 5, detail)


BENCHMARKS = {
    **{
        f"in jax.jit: dense {size}x{size}x{size} over its direct call": partial(dense_in_jit, size)
        for size in (256, 512, 1024)
    },
    "in jax.jit: time added by an 8-element kernel": small_kernel_in_jit,
}
