"""Sorting, transforms, masks and random numbers, against NumPy. Monte Carlo is against Numba."""

from functools import partial

import numba
import numpy as np

import modelbuilder as mb
from examples import monte_carlo

from .harness import Race, random

MILLION = 10**6


def _race(function, *args, target: float | None = 0.9) -> Race:
    return Race(partial(mb.kernel(function), *args), {"NumPy": partial(function, *args)}, target)


def _drawing(function, *args):
    """Each call gets a generator in the same state, so that the results can be compared."""
    return lambda: function(np.random.default_rng(0), *args)


def normal_draws() -> Race:
    def draw(rng):
        return rng.normal(size=MILLION)

    return Race(_drawing(mb.kernel(draw)), {"NumPy": _drawing(draw)}, 0.9)


def option_price() -> Race:
    price = monte_carlo.asian_call
    theirs = numba.njit(price.__wrapped__)
    return Race(_drawing(price, 2000, 250), {"Numba": _drawing(theirs, 2000, 250)}, 1.0)


def _labels() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 100_000, MILLION)


BENCHMARKS = {
    "sort: a million float32": lambda: _race(lambda x: np.sort(x), random(MILLION)),
    "sort: 10,000 rows of 32": lambda: _race(lambda x: np.sort(x), random(10_000, 32), target=1.5),
    "median: a million float64": lambda: _race(
        lambda x: np.median(x), random(MILLION, dtype=float), target=None
    ),
    "argpartition: the least 100 of a million": lambda: _race(
        lambda x: np.sort(np.argpartition(x, 100)[:100]), random(MILLION), target=None
    ),
    "unique: a million int64": lambda: _race(lambda x: np.unique(x), _labels()),
    "unique: a million float32": lambda: _race(lambda x: np.unique(x), random(MILLION)),
    "fft2: 512x512 float64": lambda: _race(lambda x: np.fft.fft2(x), random(512, 512, dtype=float)),
    "mask: x[x > 0].sum()": lambda: _race(lambda x: x[x > 0].sum(), random(MILLION), target=5.0),
    "mask: x[x > 0]": lambda: _race(lambda x: x[x > 0], random(MILLION), target=None),
    "random: a million normal draws": normal_draws,
    "random: Monte Carlo option price": option_price,
}
