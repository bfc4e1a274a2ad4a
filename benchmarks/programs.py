"""Loop programs as people write them for Numba. We compile the same source, with bounds checks."""

import math
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import scipy.sparse

import modelbuilder as mb
from modelbuilder import prange

from .harness import Race

GROUP = "loop programs", 2.0


def mandelbrot(out, limit):
    height, width = out.shape
    for i in prange(height):
        for j in range(width):
            cr, ci = -2.0 + 2.6 * j / width, -1.2 + 2.4 * i / height
            x, y, count = 0.0, 0.0, 0
            while count < limit and x * x + y * y <= 4.0:
                x, y = x * x - y * y + cr, 2.0 * x * y + ci
                count += 1
            out[i, j] = count
    return out


def julia(out, c, limit):
    size = out.shape[0]
    for i in prange(size):
        for j in range(size):
            z = (3.0 * j / size - 1.5) + (3.0 * i / size - 1.5) * 1j
            out[i, j] = limit
            for step in range(limit):
                z = z * z + c
                if z.real * z.real + z.imag * z.imag > 4.0:
                    out[i, j] = step
                    break
    return out


def heat_swapping(start, steps):
    u, v = start.copy(), start.copy()
    for _ in range(steps):
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                v[i, j] = u[i, j] + 0.2 * (around - 4.0 * u[i, j])
        u, v = v, u
    return u


def heat_in_place(start, steps):
    u = start.copy()
    for _ in range(steps):
        u[1:-1] += 0.2 * (u[2:] - 2.0 * u[1:-1] + u[:-2])
    return u


def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    for i in range(len(a) + 1):
        table[i, 0] = i
    for j in range(len(b) + 1):
        table[0, j] = j
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            change = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, change)
    return table[-1, -1]


def knapsack(weights, values, best):
    for i in range(len(weights)):
        weight, value = weights[i], values[i]
        best[i + 1, :weight] = best[i, :weight]
        for room in range(weight, best.shape[1]):
            best[i + 1, room] = max(best[i, room], best[i, room - weight] + value)
    return best[-1, -1]


def bodies_by_scalars(places, masses):
    pulls = np.zeros_like(places)
    for i in prange(len(places)):
        ax, ay, az = 0.0, 0.0, 0.0
        for j in range(len(places)):
            dx = places[j, 0] - places[i, 0]
            dy = places[j, 1] - places[i, 1]
            dz = places[j, 2] - places[i, 2]
            square = dx * dx + dy * dy + dz * dz + 0.01
            scale = masses[j] / (square * math.sqrt(square))
            ax += scale * dx
            ay += scale * dy
            az += scale * dz
        pulls[i, 0], pulls[i, 1], pulls[i, 2] = ax, ay, az
    return pulls


def bodies_by_vectors(places, masses):
    pulls = np.zeros_like(places)
    for i in prange(len(places)):
        for j in range(len(places)):
            gap = places[j] - places[i]
            square = np.sum(gap * gap) + 0.01
            pulls[i] += masses[j] / (square * np.sqrt(square)) * gap
    return pulls


def sparse_product(starts, columns, entries, x):
    y = np.zeros(len(starts) - 1)
    for i in prange(len(y)):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += entries[k] * x[columns[k]]
        y[i] = total
    return y


def insertion_sort(unsorted):
    rows = unsorted.copy()
    for r in prange(rows.shape[0]):
        for i in range(1, rows.shape[1]):
            key, j = rows[r, i], i - 1
            while j >= 0 and rows[r, j] > key:
                rows[r, j + 1] = rows[r, j]
                j -= 1
            rows[r, j + 1] = key
    return rows


def sorting_network(unsorted):
    rows = unsorted.copy()
    size = rows.shape[1]
    for r in prange(rows.shape[0]):
        for turn in range(size):
            for k in range(turn % 2, size - 1, 2):
                a, b = rows[r, k], rows[r, k + 1]
                rows[r, k], rows[r, k + 1] = min(a, b), max(a, b)
    return rows


def oscillators(starts, steps, dt):
    ends = np.empty_like(starts)
    for i in prange(len(starts)):
        x, v = starts[i], 0.0
        for _ in range(steps):
            a1 = (1.0 - x * x) * v - x
            x2, v2 = x + 0.5 * dt * v, v + 0.5 * dt * a1
            a2 = (1.0 - x2 * x2) * v2 - x2
            x3, v3 = x + 0.5 * dt * v2, v + 0.5 * dt * a2
            a3 = (1.0 - x3 * x3) * v3 - x3
            x4, v4 = x + dt * v3, v + dt * a3
            a4 = (1.0 - x4 * x4) * v4 - x4
            x += dt / 6.0 * (v + 2.0 * v2 + 2.0 * v3 + v4)
            v += dt / 6.0 * (a1 + 2.0 * a2 + 2.0 * a3 + a4)
        ends[i] = x
    return ends


def forward_substitution(lower, b):
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def cholesky(a):
    lower = np.zeros_like(a)
    for j in range(len(a)):
        lower[j, j] = math.sqrt(a[j, j] - lower[j, :j] @ lower[j, :j])
        for i in range(j + 1, len(a)):
            lower[i, j] = (a[i, j] - lower[i, :j] @ lower[j, :j]) / lower[j, j]
    return lower


def lu(matrix):
    a = matrix.copy()
    for k in range(len(a)):
        for i in prange(k + 1, len(a)):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
    return a


def histogram(x, low, high):
    counts = np.zeros(64, np.int64)
    for value in x:
        if low <= value < high:
            counts[int((value - low) / (high - low) * 64)] += 1
    return counts


def k_means(points, first, rounds):
    centres, labels = first.copy(), np.zeros(len(points), np.int64)
    for _ in range(rounds):
        for i in prange(len(points)):
            best, nearest = np.inf, 0
            for c in range(len(centres)):
                square = 0.0
                for d in range(points.shape[1]):
                    square += (points[i, d] - centres[c, d]) ** 2
                if square < best:
                    best, nearest = square, c
            labels[i] = nearest
        sums, counts = np.zeros_like(centres), np.zeros(len(centres))
        for i in range(len(points)):
            counts[labels[i]] += 1.0
            for d in range(points.shape[1]):
                sums[labels[i], d] += points[i, d]
        for c in range(len(centres)):
            centres[c] = sums[c] / counts[c]
    return centres


def longest_collatz(stop):
    longest, start = 0, 0
    for i in range(1, stop):
        n, steps = i, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        if steps > longest:
            longest, start = steps, i
    return longest, start


def lennard_jones(places, box):
    forces = np.zeros_like(places)
    for i in range(len(places)):
        for j in range(i + 1, len(places)):
            dx = places[i, 0] - places[j, 0]
            dy = places[i, 1] - places[j, 1]
            dz = places[i, 2] - places[j, 2]
            dx -= box * round(dx / box)
            dy -= box * round(dy / box)
            dz -= box * round(dz / box)
            square = dx * dx + dy * dy + dz * dz
            if square < 6.25:
                sixth = (1.0 / square) ** 3
                scale = 24.0 * (2.0 * sixth * sixth - sixth) / square
                for axis, gap in enumerate((dx, dy, dz)):
                    forces[i, axis] += scale * gap
                    forces[j, axis] -= scale * gap
    return forces


def race(
    program: Any,
    *args: Any,
    target: float = 0.9,
    parallel: bool = True,
    options: Any = None,
    **details: Any,
) -> Race:
    """Against the better of serial and parallel Numba, with all of fastmath and no checks."""

    def by_numba(parallel: bool) -> Callable[[], Any]:
        names = program.__globals__ | {"prange": numba.prange}
        twin = types.FunctionType(program.__code__, names)
        jit = numba.njit(parallel=parallel, fastmath=True, error_model="numpy")
        return partial(jit(twin), *map(_own, args))

    peers = {"Numba": by_numba(False)} | ({"parallel Numba": by_numba(True)} if parallel else {})
    return Race(
        partial(mb.kernel(program, options=options), *args), peers, target, group=GROUP, **details
    )


def _own(argument: Any) -> Any:
    return argument.copy() if isinstance(argument, np.ndarray) else argument


def _mostly_equal(got: np.ndarray, expected: np.ndarray) -> None:
    """Fastmath changes the rounding, and with it a few of the points on a fractal's edge."""
    assert np.mean(got != expected) < 0.01


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape)


def _integers(stop: int, count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(1, stop, count)


def _definite(size: int) -> np.ndarray:
    return np.cov(_normal(size, 2 * size)) + np.eye(size)


def _sparse(size: int) -> Race:
    a = scipy.sparse.random_array((size, size), density=20 / size, format="csr", rng=0)
    return race(sparse_product, a.indptr, a.indices, a.data, _normal(size))


def _fractal(program: Any, *args: Any, **details: Any) -> Race:
    return race(program, np.zeros((400, 400), np.int64), *args, check=_mostly_equal, **details)


BENCHMARKS = {
    "program: Mandelbrot 400x400": lambda: _fractal(mandelbrot, 200, target=3.0),
    "program: Julia set, complex 400x400": lambda: _fractal(julia, -0.8 + 0.156j, 200),
    "program: heat, swapping 256x256": lambda: race(heat_swapping, _normal(256, 256), 100),
    # Parallel Numba gets this one wrong: it stores into `u` while it still reads the neighbours.
    "program: heat, in place 10000": lambda: race(
        heat_in_place, _normal(10_000), 200, parallel=False
    ),
    "program: edit distance 600x700": lambda: race(
        edit_distance, _integers(5, 600), _integers(5, 700)
    ),
    "program: knapsack 100x5000": lambda: race(
        knapsack, _integers(200, 100), _integers(999, 100), np.zeros((101, 5000), np.int64)
    ),
    "program: N-body, scalars 1000": lambda: race(
        bodies_by_scalars, _normal(1000, 3), abs(_normal(1000))
    ),
    "program: N-body, 3-vectors 300": lambda: race(
        bodies_by_vectors, _normal(300, 3), abs(_normal(300))
    ),
    "program: CSR product 20000": lambda: _sparse(20_000),
    "program: insertion sort 2000x32": lambda: race(insertion_sort, _normal(2000, 32)),
    "program: sorting network 20000x8": lambda: race(sorting_network, _normal(20_000, 8)),
    "program: RK4 of 512 oscillators": lambda: race(oscillators, _normal(512), 500, 0.01),
    "program: RK4 of 1 oscillator": lambda: race(oscillators, _normal(1), 20_000, 0.01),
    "program: RK4 of 1, multiply-adds fused": lambda: race(
        oscillators,
        _normal(1),
        20_000,
        0.01,
        options=mb.CompilationOptions(fuse_multiply_adds=True),
    ),
    "program: longest Collatz chain 30000": lambda: race(longest_collatz, 30_000, parallel=False),
    "program: Lennard-Jones 500": lambda: race(
        lennard_jones, _normal(500, 3) * 9, 10.0, parallel=False
    ),
    "program: forward substitution 500": lambda: race(
        forward_substitution, np.linalg.cholesky(_definite(500)), _normal(500)
    ),
    "program: Cholesky by slices 200": lambda: race(cholesky, _definite(200)),
    "program: LU by slices 200": lambda: race(lu, _definite(200)),
    "program: histogram 1000000": lambda: race(histogram, _normal(10**6), -3.0, 3.0),
    "program: k-means 20000x4, 24 centres": lambda: race(
        k_means, _normal(20_000, 4), _normal(20_000, 4)[:24].copy(), 3
    ),
}
