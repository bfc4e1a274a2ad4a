"""How long the first call of a loop kernel takes, in a process that has compiled `a + b`."""

import os
import tempfile
import time
import types
from functools import partial

import numba
import numpy as np

import modelbuilder as mb

from .harness import Figure, duration, in_new_process, random
from .programs import cholesky, edit_distance, insertion_sort, mandelbrot


def _time_loop(steps):
    def shallow_water(h, u, v):
        for _ in range(steps):
            flow_x, flow_y = h * u, h * v
            push_x, push_y = flow_x * u + 0.5 * h**2, flow_y * v + 0.5 * h**2
            change_h = flow_x[2:, 1:-1] - flow_x[:-2, 1:-1] + flow_y[1:-1, 2:] - flow_y[1:-1, :-2]
            change_u = push_x[2:, 1:-1] - push_x[:-2, 1:-1]
            change_v = push_y[1:-1, 2:] - push_y[1:-1, :-2]
            h[1:-1, 1:-1] -= 1e-4 * change_h
            u[1:-1, 1:-1] -= 1e-4 * change_u / h[1:-1, 1:-1]
            v[1:-1, 1:-1] -= 1e-4 * change_v / h[1:-1, 1:-1]
            h[0], h[-1] = h[1], h[-2]
            h[:, 0], h[:, -1] = h[:, 1], h[:, -2]
            u = 0.999 * u
            v = 0.999 * v
        return u, v

    return shallow_water, 5 + random(64, 64), *random(2, 64, 64)


_PROGRAMS = {
    "Mandelbrot": lambda: (mandelbrot, np.zeros((40, 40), np.int64), 20),
    "edit distance": lambda: (edit_distance, np.arange(60) % 5, np.arange(70) % 4),
    "insertion sort": lambda: (insertion_sort, random(200, 32)),
    "Cholesky by slices": lambda: (cholesky, np.eye(200)),
    "500 time steps": partial(_time_loop, 500),
    "50 time steps": partial(_time_loop, 50),
}


def _first_call(cache: str, name: str, is_ours: bool) -> float:
    os.environ["MODELBUILDER_CACHE_DIR"] = cache
    decorator = mb.kernel if is_ours else numba.njit
    decorator(lambda a, b: a + b)(*random(2, 8))
    function, *args = _PROGRAMS[name]()
    if not is_ours:  # serial, which Numba compiles fastest
        function = types.FunctionType(function.__code__, function.__globals__ | {"prange": range})
    start = time.perf_counter()
    decorator(function)(*args)
    return time.perf_counter() - start


def _seconds(name: str, is_ours: bool = True) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process(_first_call, cache, name, is_ours)


def _ratio(first: float, second: float, limit: float) -> Figure:
    return Figure(first / second, "x", limit, f"{duration(first)} over {duration(second)}")


def over_numba(name: str) -> Figure:
    return _ratio(_seconds(name), _seconds(name, is_ours=False), 0.5)


BENCHMARKS = {
    **{
        f"first call: {name}, over Numba's": partial(over_numba, name)
        for name in ("Mandelbrot", "edit distance", "insertion sort")
    },
    **{
        f"first call: {name}": lambda name=name: Figure(_seconds(name), " s", 2)
        for name in ("500 time steps", "Cholesky by slices")
    },
    "first call: 500 time steps over 50": lambda: _ratio(
        _seconds("500 time steps"), _seconds("50 time steps"), 1.25
    ),
}
