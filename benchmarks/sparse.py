"""Products with a 100,000-square matrix of 20 nonzeros a row, our checks of it included."""

from functools import partial

import numpy as np
import scipy.sparse

import modelbuilder as mb

from .harness import Race, random

SIZE, PER_ROW = 100_000, 20


def _race(function, dtype, width: tuple[int, ...], target: float | None = None) -> Race:
    columns = np.sort(np.random.default_rng(0).integers(SIZE, size=(SIZE, PER_ROW), dtype=np.int32))
    indptr = np.arange(SIZE + 1, dtype=np.int32) * PER_ROW
    a = scipy.sparse.csr_array((random(SIZE * PER_ROW, dtype=dtype), columns.ravel(), indptr))
    x = random(SIZE, *width, dtype=dtype)
    return Race(partial(mb.kernel(function), a, x), {"SciPy": partial(function, a, x)}, target)


BENCHMARKS = {
    "sparse matvec f32": partial(_race, lambda a, x: a @ x, np.float32, (), 1.3),
    "sparse matvec f64": partial(_race, lambda a, x: a @ x, np.float64, (), 1.3),
    "sparse matmat f32, 32 columns": partial(_race, lambda a, x: a @ x, np.float32, (32,), 3),
    "sparse matmat f64, 32 columns": partial(_race, lambda a, x: a @ x, np.float64, (32,), 3),
    "sparse transposed matvec f32": partial(_race, lambda a, x: a.T @ x, np.float32, ()),
}
