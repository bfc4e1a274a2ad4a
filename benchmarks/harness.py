"""What a benchmark is, and how it is timed."""

import functools
import importlib.util
import multiprocessing
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

import modelbuilder as mb

Call = Callable[[], Any]
OURS = "modelbuilder"


@dataclass(frozen=True)
class Race:
    """Several ways to compute one result. Each call must finish its work before it returns."""

    ours: Call
    peers: dict[str, Call]  # the first one's result is the reference
    target: float | None = None  # the fastest peer's time over ours
    flops: float = 0  # in float32; a float64 operation counts twice
    bytes: int = 0  # read and written, if memory is what limits the work
    tolerance: float = 1e-4  # relative to the largest element
    check: Callable[[Any, Any], None] | None = None  # of a result and the reference, if not unique
    group: tuple[str, float] | None = None  # a name, and the target of its rows' geometric mean


@dataclass(frozen=True)
class Figure:
    """A measurement that is not a race, and the most that it should be."""

    value: float
    unit: str
    limit: float | None
    detail: str = ""


@dataclass(frozen=True)
class Effort:
    """How long to measure, in rounds and seconds."""

    rounds: int = 3
    pause: float = 0.25  # for the last library's workers, which spin before they sleep
    block: float = 0.25


QUICK = Effort(rounds=1, pause=0.15, block=0.15)


def random(*shape: int, dtype: Any = np.float32, scale: float = 1) -> np.ndarray:
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype(dtype)


def with_jax(function: Callable[..., Any], *args: Any) -> Call:
    """`jax.jit(function)`, on arguments that are already JAX's."""
    import jax

    jax.config.update("jax_enable_x64", True)
    jitted, args = jax.jit(function), jax.device_put(args)
    if isinstance(jitted(*args), jax.Array):
        return lambda: jitted(*args).block_until_ready()
    return lambda: jax.block_until_ready(jitted(*args))


def array_race(
    function: Callable[..., Any],
    *args: np.ndarray,
    in_jax: Callable[..., Any] | None = None,
    in_torch: Callable[..., Any] | None = None,
    in_numba: Callable[..., Any] | None = None,
    **details: Any,
) -> Race:
    """Races `function(xp, *args)`, where `xp` is each library's NumPy-like module.

    Where a library has a better way to write it, `in_jax` and `in_torch` give that.
    """
    import jax.numpy as jnp

    peers = {
        "NumPy": functools.partial(function, np, *args),
        "JAX": with_jax(functools.partial(in_jax or function, jnp), *args),
    }
    if in_numba:
        peers["Numba"] = functools.partial(in_numba, *args)
    if importlib.util.find_spec("torch"):
        import torch

        tensors = map(torch.from_numpy, args)
        peers["PyTorch"] = functools.partial(in_torch or function, torch, *tensors)
    kernel = mb.kernel(lambda *arrays: function(np, *arrays))
    return Race(functools.partial(kernel, *args), peers, **details)


def _assert_close(got: Any, expected: Any, tolerance: float) -> None:
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            _assert_close(*pair, tolerance)
    else:
        got, expected = np.asarray(got), np.asarray(expected)
        margin = tolerance * abs(expected).max()
        np.testing.assert_allclose(got, expected, 0, margin, equal_nan=False, strict=True)


def run(race: Race, effort: Effort) -> dict[str, float]:
    """Checks every contender's result, then gives each one's time for a call."""
    check = race.check or functools.partial(_assert_close, tolerance=race.tolerance)
    reference, *others = race.peers.values()
    expected = reference()
    for call in (race.ours, *others):
        check(call(), expected)
    return times({OURS: race.ours, **race.peers}, effort)


def times(calls: dict[str, Call], effort: Effort) -> dict[str, float]:
    """Gives each call a block of its own in every round, and keeps its best block."""
    rounds = [[_block(call, effort) for call in calls.values()] for _ in range(effort.rounds)]
    return dict(zip(calls, map(min, zip(*rounds, strict=True)), strict=True))


def _block(call: Call, effort: Effort) -> float:
    """The median time of a call, over batches that are long enough for the clock."""
    time.sleep(effort.pause)
    timer = timeit.Timer(call)
    timer.timeit(1)  # wakes the workers
    count = max(1, int(2e-3 / timer.timeit(1)))
    batches, end = [], time.perf_counter() + effort.block
    while len(batches) < 3 or time.perf_counter() < end:
        batches.append(timer.timeit(count) / count)
    return statistics.median(batches)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3)
    unit, scale = ("µs", 1e6) if seconds < 0.9995e-3 else (unit, scale)
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"
