"""Arguments that are not in C order, and array code that reads against the grain."""

import numba
import numpy as np

import modelbuilder as mb

from .harness import Race, random


def _against_numpy(function, *args: np.ndarray) -> Race:
    kernel = mb.kernel(function)
    return Race(lambda: kernel(*args), {"NumPy": lambda: function(*args)}, target=0.9)


def fortran_product() -> Race:
    return _against_numpy(lambda a, v: a @ v, random(4100, 4100).T, random(4100))


def corner() -> Race:
    return _against_numpy(lambda a: a[:50, :50] * 2, random(4000, 4000)[::2, ::2])


def both_products() -> Race:
    return _against_numpy(lambda a, y: (a @ y, y @ a), random(5500, 5500), random(5500))


def histogram() -> Race:
    def counts(x):
        return np.histogram(x, 64)[0]

    x, ours, theirs = random(10**6, dtype=float), mb.kernel(counts), numba.njit(counts)
    return Race(lambda: ours(x), {"Numba": lambda: theirs(x)}, target=0.9)


def weighted_histogram() -> Race:
    @numba.njit(fastmath=True)
    def by_numba(x, weights):  # its np.histogram takes no weights
        sums = np.zeros(64)
        for value, weight in zip(x, weights):  # noqa: B905
            if -4 <= value <= 4:
                sums[min(int((value + 4) * 8), 63)] += weight
        return sums

    ours = mb.kernel(lambda x, weights: np.histogram(x, 64, (-4, 4), weights=weights)[0])
    args = random(2, 10**6, dtype=float)
    return Race(lambda: ours(*args), {"Numba": lambda: by_numba(*args)}, target=0.9)


BENCHMARKS = {
    "layout: a @ v, Fortran order 4100x4100": fortran_product,
    "layout: 50x50 corner of a strided view": corner,
    "layout: (a @ y, y @ a) 5500x5500": both_products,
    "histogram: 1000000 values": histogram,
    "histogram: 1000000 values, weighted": weighted_histogram,
}
