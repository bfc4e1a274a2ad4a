"""Explicit loops, with our bounds checks on, against the same loops in parallel Numba."""

from functools import partial

import numba
import numpy as np

import modelbuilder as mb

from .harness import Race, random

# Numba gets the freedom that we take: to reorder sums and to fuse multiply-adds.
parallel_numba = numba.njit(parallel=True, fastmath={"reassoc", "contract"}, error_model="numpy")


@mb.kernel
def _stencil(a, out):
    for i in mb.prange(1, a.shape[0] - 1):
        for j in mb.range(1, a.shape[1] - 1):
            out[i, j] = 0.2 * (a[i, j] + a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])


@parallel_numba
def _numba_stencil(a, out):
    for i in numba.prange(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            total = a[i, j] + a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1]
            out[i, j] = np.float32(0.2) * total


@mb.kernel
def _distances(points, out):
    for i in mb.prange(points.shape[0]):
        for j in mb.range(points.shape[0]):
            total = mb.var(0.0, np.float32)
            for k in mb.range(points.shape[1]):
                gap = points[i, k] - points[j, k]
                total.value += gap * gap
            out[i, j] = np.sqrt(total.value)


@parallel_numba
def _numba_distances(points, out):
    for i in numba.prange(points.shape[0]):
        for j in range(points.shape[0]):
            total = np.float32(0)
            for k in range(points.shape[1]):
                gap = points[i, k] - points[j, k]
                total += gap * gap
            out[i, j] = np.sqrt(total)


def _race(ours, theirs, source: np.ndarray, shape: tuple[int, int], **details) -> Race:
    def filling(kernel):
        out = np.zeros(shape, np.float32)

        def call():
            kernel(source, out)
            return out

        return call

    return Race(filling(ours), {"Numba": filling(theirs)}, target=1.0, **details)


def stencil() -> Race:
    a = random(2048, 1024)
    return _race(_stencil, _numba_stencil, a, a.shape, bytes=2 * a.nbytes)


def distances(count: int, size: int) -> Race:
    return _race(_distances, _numba_distances, random(count, size), (count, count))


BENCHMARKS = {
    "loops: 5-point stencil 2048x1024": stencil,
    "loops: pairwise distances 1000x3": partial(distances, 1000, 3),
    "loops: pairwise distances 1000x64": partial(distances, 1000, 64),
}
