"""What a kernel costs besides its work: the call, the compile, memory, and how they grow."""

import functools
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

import modelbuilder as mb

from . import memory
from .arrays import layer, layer_arguments
from .harness import Effort, Figure, Race, duration, in_new_process, random, times, with_jax

_SHAPE = (64, 784, 256)
_TRIES = 2


def _add(a, b):
    return a + b


def call() -> Race:
    a, b = random(2, 8)
    theirs = partial(numba.njit(_add), a, b)
    return Race(partial(mb.kernel(_add), a, b), {"Numba": theirs}, target=1 / 1.5)


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _start_up(cache: str, warm: bool = True) -> None:
    os.environ["MODELBUILDER_CACHE_DIR"] = cache
    if warm:
        mb.kernel(_add)(*random(2, 8))


def _our_first_call(cache: str, warm: bool) -> float:
    _start_up(cache, warm)
    kernel = mb.kernel(lambda x, w, bias: layer(np, x, w, bias))
    return _seconds(partial(kernel, *layer_arguments(*_SHAPE)))


def _jax_first_call(warm: bool) -> float:
    import jax

    if warm:
        with_jax(_add, *random(2, 8))()
    jitted, args = jax.jit(partial(layer, jax.numpy)), jax.device_put(layer_arguments(*_SHAPE))
    return _seconds(lambda: jitted(*args).block_until_ready())


@functools.cache
def _first_calls(warm: bool) -> dict[str, float]:
    """Times to the layer's first result in a new process, which if `warm` has run `a + b`."""

    def once() -> list[float]:
        with tempfile.TemporaryDirectory() as cache:
            ours = [in_new_process(_our_first_call, cache, warm) for _ in ("cold", "cached")]
        return [*ours, in_new_process(_jax_first_call, warm)]

    best = np.min([once() for _ in range(_TRIES)], axis=0).tolist()
    return dict(zip(("cold", "cached", "JAX"), best, strict=True))


def _ratio(first: float, second: float, limit: float | None) -> Figure:
    return Figure(first / second, "x", limit, f"{duration(first)} over {duration(second)}")


def first_call(ours: str, other: str, limit: float | None, warm: bool = True) -> Figure:
    seconds = _first_calls(warm)
    return _ratio(seconds[ours], seconds[other], limit)


def chain_memory() -> Figure:
    return Figure(in_new_process(memory.chain_over_result), "x", 1.05, "peak resident memory")


def leak() -> Figure:
    return Figure(in_new_process(memory.growth, 100_000) / 2**20, " MiB", 0.25, "resident memory")


def more_rows() -> Figure:
    kernel = mb.kernel(lambda x, w, bias: layer(np, x, w, bias))
    calls = {f"{m} rows": partial(kernel, *layer_arguments(m, 784, 256)) for m in (5120, 512)}
    return _ratio(*times(calls, Effort()).values(), 12)


def _compile_chain(cache: str, steps: int) -> float:
    def chain(x, y):
        for step in range(steps):
            x = np.maximum(x * y + step, -x)
        return x

    _start_up(cache)
    return _seconds(partial(mb.kernel(chain).compile, *random(2, 256, 256)))


def more_ops() -> Figure:
    def cold(steps: int) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return in_new_process(_compile_chain, cache, steps)

    return _ratio(cold(250), cold(25), 12)


BENCHMARKS = {
    "call: 8-element a + b": call,
    "compile: the layer, over jax.jit": partial(first_call, "cold", "JAX", 2),
    "compile: the same, with the runtime": partial(first_call, "cold", "JAX", None, warm=False),
    "compile: from disk, over cold": partial(first_call, "cached", "cold", 0.25),
    "memory: fused chain, over its result": chain_memory,
    "memory: added by 100,000 calls": leak,
    "growth: 5120 rows over 512": more_rows,
    "growth: compiling 1000 ops over 100": more_ops,
}
