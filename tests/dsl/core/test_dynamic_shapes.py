"""Kernels compiled for `mb.spec`, whose sizes are symbols."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, random

MATRIX = mb.spec(("rows", "columns"), np.float32)


def smooth(x):
    x[1:-1] = (x[:-2] + x[2:]) / 2
    return x[::-2]


def spread(x):
    x[1:] = x[:1]
    return x


def row_totals(x):
    totals = np.zeros(len(x), x.dtype)
    for i in (mb.prange if isinstance(x, mb.Tensor) else range)(len(x)):
        totals[i] = x[i, :i].sum()
    return totals


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.exp(x - x.max(1, keepdims=True)) / len(x.T),
        lambda x: (x @ x.T, x.mean(1), x.var(1), x.argmax(1), x.cumsum(0), x.sum()),
        lambda x: (x.reshape(-1), x.T.reshape(x.shape), x.reshape(-1, 2), x[:, : x.shape[1] // 2]),
        lambda x: (np.concatenate([x, x[1:]]), np.pad(x, 1), np.roll(x, 1, 1), np.tile(x, 2)),
        lambda x: (np.tril(x), np.eye(*x.shape), np.arange(x.size), x.diagonal(), np.diff(x)),
        lambda x: (x[:, np.arange(x.shape[1]) // 2], np.searchsorted(np.arange(len(x)), x)),
        lambda x: np.convolve(np.append(x, [1, 2]), [1, 2], "same"),
        lambda x: (x - x[:1], x[-1:] * x, x[:1] + x[-1:], x / x[:, :1], x[:1, None] @ x[..., None]),
        lambda x: (np.broadcast_to(x[:1], x.shape), np.where(x[:, :1] > 0, x[:1], x)),
        spread,
        smooth,
        row_totals,
    ],
)
def test_one_compilation_serves_every_size(function, backend):
    run = mb.kernel(function).compile(MATRIX, backend=backend)
    for shape in [(5, 4), (1, 2), (0, 6), (19, 34)]:
        got, want = run(random(*shape)), function(random(*shape))
        for a, b in zip(*((x if isinstance(x, tuple) else [x]) for x in (got, want)), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_mismatched_sizes_raise(backend):
    line, named = mb.spec((None,), np.float32), mb.spec(("n",), np.float32)
    add = mb.kernel(lambda a, b: a + b, backend=backend)
    with pytest.raises(mb.ShapeError, match="sizes 3 and 1 differ"):
        add.compile(line, line)(random(3), random(1))
    with pytest.raises(mb.ShapeError, match="has made n 3"):
        add.compile(named, named)(random(3), random(2))
    with pytest.raises(mb.ShapeError, match=r"f32\[max\(n - 1, 0\)\]: the sizes 3 and 2"):
        mb.kernel(lambda a: a + a[1:], backend=backend).compile(named)(random(3))
    with pytest.raises(mb.ShapeError, match="sizes 0 and 3 differ"):
        mb.kernel(lambda a: a + a[3:4], backend=backend).compile(named)(random(3))
    with pytest.raises(mb.ShapeError, match="it has 5 elements"):
        mb.kernel(lambda a: a.reshape(-1, 2), backend=backend).compile(line)(random(5))
    with pytest.raises(mb.ShapeError, match="maximum of no elements"):
        mb.kernel(lambda a: a.max(), backend=backend).compile(line)(random(0))


def test_python_loops_over_a_dynamic_size():
    rows = mb.kernel(lambda x: [2 * v for v in x]).compile(mb.spec(("n",), np.float64))
    assert [rows(np.arange(n, dtype=float)) for n in (0, 3)] == [[], [0, 2, 4]]
