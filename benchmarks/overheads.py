"""What a kernel costs besides its work: the call, the compile, memory, and how they grow."""

import functools
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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


def _distance(a, b):
    total = 0.0
    for i in range(3):
        total += (a[i] - b[i]) ** 2
    return np.sqrt(total)


class _Body(NamedTuple):
    position: np.ndarray
    mass: float


def _moment(body, scale):
    return body.position[0] * body.mass * scale, body.mass + scale


def scalar_call() -> Race:
    a, b = random(2, 3).astype(np.float64)
    theirs = partial(numba.njit(_distance, fastmath=True), a, b)
    return Race(partial(mb.kernel(_distance), a, b), {"Numba": theirs}, target=0.9)


def nested_call() -> Race:
    body = _Body(random(3).astype(np.float64), 2.0)
    theirs = partial(numba.njit(_moment), body, scale=0.5)
    return Race(partial(mb.kernel(_moment), body, scale=0.5), {"Numba": theirs}, target=0.9)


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


def sum_memory() -> Figure:
    return Figure(in_new_process(memory.sum_over_result, 40), "x", 2.1, "peak resident memory")


def leak() -> Figure:
    return Figure(in_new_process(memory.growth, 100_000) / 2**20, " MiB", 0.25, "resident memory")


def more_rows() -> Figure:
    kernel = mb.kernel(lambda x, w, bias: layer(np, x, w, bias))
    calls = {f"{m} rows": partial(kernel, *layer_arguments(m, 784, 256)) for m in (5120, 512)}
    return _ratio(*times(calls, Effort()).values(), 12)


def _chain(steps: int) -> tuple[Any, ...]:
    def chain(x, y):
        for step in list(range(steps)):  # a list, so that the loop is unrolled
            x = np.maximum(x * y + step, -x)
        return x

    return chain, *random(2, 256, 256)


def _integers(steps: int) -> tuple[Any, ...]:
    def binomial(n, v):
        for j in list(range(1, steps + 1)):
            v = v * (n + 1 - j) // j % 1009
        return v

    return binomial, 500, 1


def _stencils(steps: int) -> tuple[Any, ...]:
    def smooth(x):
        for _ in list(range(steps)):
            x = x[2:] + x[1:-1] + x[:-2]
        return x

    return smooth, mb.spec(("n",), np.float32)


Program = Callable[[int], tuple[Any, ...]]  # from a number of steps to a function and arguments


def _compile(cache: str, program: Program, steps: int) -> float:
    function, *args = program(steps)
    _start_up(cache)
    return _seconds(partial(mb.kernel(function).compile, *args))


def more_steps(program: Program, steps: int) -> Figure:
    def cold(count: int) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return in_new_process(_compile, cache, program, count)

    return _ratio(cold(10 * steps), cold(steps), 12)


BENCHMARKS = {
    "call: 8-element a + b": call,
    "call: the distance of two 3-vectors": scalar_call,
    "call: a named tuple and a keyword in, a tuple out": nested_call,
    "compile: the layer, over jax.jit": partial(first_call, "cold", "JAX", 2),
    "compile: the same, with the runtime": partial(first_call, "cold", "JAX", None, warm=False),
    "compile: from disk, over cold": partial(first_call, "cached", "cold", 0.25),
    "memory: fused chain, over its result": chain_memory,
    "memory: sum of 40 products, over its result": sum_memory,
    "memory: added by 100,000 calls": leak,
    "growth: 5120 rows over 512": more_rows,
    "growth: compiling 1000 ops over 100": partial(more_steps, _chain, 25),
    "growth: compiling 80 integer steps over 8": partial(more_steps, _integers, 8),
    "growth: compiling 80 dynamic slices over 8": partial(more_steps, _stencils, 8),
}
