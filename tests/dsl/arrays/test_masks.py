"""Sizes that depend on the data, inside a kernel and as results."""

import gc

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random, refuses

X = random(5, 4, 3, dtype=np.float64)
X[1, 2, 0] = np.nan
INPUTS = [X, -abs(X), X[:0]]


def selections(x):
    rows, columns = x[:, 0, 0] > 0, x.sum((0, 2)) > 0
    return (
        x[x > 0], x[rows], x[:, columns], x[x[..., 0] > 0], x[..., None][rows, 1:], x.T[x.T != x.T],
        x[:, 1, x.sum((0, 1)) > 0], x[x > 0][1:], x[x > 0][x[x > 0] < 1], x[rows] @ x[rows].mT,
        x[np.ix_(np.flatnonzero(rows), [0, 1])], x.T[0, :, rows], x[rows, np.flatnonzero(rows) % 4],
    )  # fmt: skip


def positions(x):
    line = (x.ravel() > 0) * 2
    return (
        np.nonzero(x > 0), np.where(x < 0), x.nonzero(), np.flatnonzero(x > 1), np.argwhere(x > 0),
        np.argwhere(x.sum() > 0), np.compress(line[:4], x, 1) if x.size else 0, x.compress(line),
        np.extract(x > 0, x), np.trim_zeros(line), np.trim_zeros(line, "b"), np.bincount(line),
        np.bincount(line, x.ravel() > 1) if x.size else 0, np.repeat(x, line),
        np.repeat(x, (x[:, 0, 0] > 0) + 1, 0), np.delete(x, x[:, 0, 0] > 0, 0),
        np.delete(x.ravel(), np.flatnonzero(line)), np.ones(line.sum()), x[: line.sum() % 4],
    )  # fmt: skip


def updates(x):
    y, z, w = x.copy(), x.copy(), x.copy()
    y[y > 0] += 2
    z[x < 0] = np.sqrt(-x[x < 0]) * y[x < 0]
    w[x[:, 0, 0] > 0] *= x.sum(0)
    w[:, x.sum((0, 2)) > 0] -= 1
    return y, z, w


def summaries(x):
    kept, rows = x[x > 0], x[x[:, 0, 0] > 0]
    return (
        kept.sum(), np.log(kept).sum(keepdims=True), kept.mean(), kept.var(), kept.max(initial=0),
        (kept > 1).any(), rows.sum(0), (rows - rows.mean(0)).std(), kept.size, np.nanmean(rows),
    )  # fmt: skip


def scatters(x):
    y, z = x.copy(), x.copy()
    y[x > 0] = x[x > 0][::-1]
    y[:, x.sum((0, 2)) > 0] = x[:, x.sum((0, 2)) > 0].cumsum(1)
    z[np.where(x > 1)] = 7
    np.putmask(z, x < 0, [1, 2, 3])
    return y, z


@pytest.mark.parametrize("x", INPUTS, ids=["some", "none", "empty"])
@pytest.mark.parametrize("function", [selections, positions, updates, summaries, scatters])
def test_against_numpy(function, x):
    agree(function, x)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, ml_dtypes.bfloat16, np.complex64])
def test_dtypes(dtype):
    agree(lambda x, m: (x[m], (x * x)[m]), random(70, dtype=dtype), random(70) > 0)


@pytest.mark.parametrize("backends", [["xla"], {"tpu": {"simulate": True}}], ids=["xla", "tpu"])
def test_sums_and_updates_need_no_dynamic_shape(backends):
    def function(x, y):
        y = y.copy()
        y[x > 0] += 2
        y[x < 0] = np.sqrt(-x[x < 0])
        return y, x[x > 0].sum(), x[x > 0].mean(), np.log(x[x > 0]).max()

    agree(function, random(8, 16), random(8, 16, seed=1), backends=backends)


def test_masks_in_a_loop():
    def settle(x, loop=mb.range):
        outer = x > 1
        for _ in loop(3):
            x[x > 0] = np.sqrt(x[x > 0]) - 0.9
            x[outer] += 0.5
        return x

    agree(settle, X.copy(), twin=lambda x: settle(x, range))
    assert "compress" not in mb.kernel(settle).mlir(X).split("func.func @settle")[1]


def test_a_selection_keeps_the_values_that_it_was_made_from():
    def stale(x):
        mask = x > 0
        kept, written = x[mask], x[mask]
        x[...], written[:1] = x[::-1] + 1, 100
        mask[0] = False
        return kept.sum(), written.sum(), x[mask].sum(), x[x > 0].sum()

    agree(stale, random(9))


def test_the_derivative_ignores_what_is_not_selected():
    import jax

    kernel = mb.kernel(lambda x: np.sqrt(x[x > 0]).sum())
    assert jax.grad(kernel)(np.float32([-1, 0, 4])).tolist() == [0, 0, 0.25]


def test_results_own_their_memory():
    kernel = mb.kernel(lambda x: (y := x[x > 0], y[:], 2 * y)).compile(mb.spec((None,), float))
    inputs = [random(300_000, dtype=float, seed=seed) for seed in range(3)]
    results = [[result[1:] for result in kernel(x)] for x in inputs]
    del kernel
    gc.collect()
    for x, (first, second, third) in zip(inputs, results, strict=True):
        first += 1
        np.testing.assert_array_equal(
            [first, second, third], x[x > 0][1:] * [[1], [1], [2]] + [[1], [0], [0]]
        )


def test_callers_that_allocate_are_refused(tmp_path):
    import jax

    kernel = mb.kernel(lambda x: x[x > 0])
    with pytest.raises(mb.UnsupportedError, match="length beside it"):
        kernel.compile(X).export(tmp_path, name="positive")
    with pytest.raises(mb.UnsupportedError, match="length beside it"):
        jax.jit(kernel)(np.float32(X))
    refuses(mb.UnsupportedError, "depends on the data", lambda x: x[x > 0], X, backends=["xla"])


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (mb.ShapeError, "differ", lambda x: x[x > 0] + x[x > 1]),
        (mb.ShapeError, "no elements", lambda x: x[x > 100].max()),
        (mb.BoundsError, "mask of size 4", lambda x: x[x[0, :, 0] > 0]),
        (mb.BoundsError, "past the end", lambda x: np.compress(x.ravel() > 0, x, 0)),
        (ValueError, "negative count", lambda x: np.repeat(x, -(x.ravel() > 0).astype(int))),
        (mb.TraceError, "integer counts", lambda x: np.repeat(x, x.ravel())),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, X)


def test_counts_outgrow_minlength_unless_shapes_must_be_static(tmp_path):
    import jax

    def counts(x):
        return np.bincount(x, minlength=4)

    x, kernel = np.int32([0, 1, 1, 3]), mb.kernel(counts)
    agree(counts, 2 * x)
    refuses(mb.ShapeError, "below minlength", counts, 2 * x, backends=["xla"])
    for function in (kernel, kernel.compile(x)):
        assert function(x).tolist() == jax.jit(function)(x).tolist() == [1, 2, 0, 1]
    kernel.compile(x).export(tmp_path)
