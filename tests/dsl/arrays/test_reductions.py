"""Reductions, scans and statistics."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random, refuses

NAMES = "sum prod mean var std min max any all".split()
X, N = random(3, 4, 5), random(4, 6, dtype=np.int8)
HOLES = np.where(random(4, 5) > 0.5, np.nan, random(4, 5, seed=1))
HOLES[1] = np.nan


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f4", "f8"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (1, True), ((0, -1), False)])
def test_axes_and_dtypes(dtype, axis, keepdims):
    names = NAMES if isinstance(axis, tuple) else [*NAMES, "argmin", "argmax"]
    agree(
        lambda x: {name: getattr(x, name)(axis, keepdims=keepdims) for name in names},
        random(3, 2, 9, dtype=dtype),
    )


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (x.cumsum(), x.cumsum(1), np.cumprod(x, -1), np.ptp(x, 0)), X),
        (lambda x: (x.cumsum(0), x.sum(dtype=np.int8), x.mean(dtype="f"), np.trace(x, 1)), N),
        (lambda x: (x.sum(initial=5), x.max(0, initial=0.5), x.var(ddof=1), x.sum(())), X),
        (lambda x: [f(x, 1, where=x > -1) for f in (np.sum, np.mean, np.var, np.any, np.all)], X),
        (lambda x: np.max(x, 1, where=x < 0, initial=-9), X),
        (lambda x: np.sum(x, 0, out=np.zeros((4, 5), "f")), X),
        (lambda x: [f.reduce(x) for f in (np.add, np.maximum, np.bitwise_and, np.bitwise_xor)], N),
        (lambda x: [f.reduce(x, 1) for f in (np.fmax, np.logical_xor, np.logical_and)], HOLES),
        (lambda x: (np.logaddexp.reduce(x, None), np.logaddexp.accumulate(x, 2)), X),
        (lambda x: [f.accumulate(x, 1) for f in (np.add, np.maximum, np.logical_or)], N),
        (lambda x: [f(x, 1) for f in (np.nansum, np.nanmean, np.nanmax, np.nanmin)], HOLES),
        (lambda x: (np.nanstd(x, 1), np.nanvar(x, ddof=1), np.nanprod(x), np.nancumsum(x)), HOLES),
        (lambda x: (np.nanargmax(x), np.nanargmin(x, 0), np.count_nonzero(x > 0, 1)), HOLES),
        (lambda x: (np.average(x), np.average(x, 1, abs(x[0, :, 0])), np.average(x, 0, x * x)), X),
        (lambda x: (np.cov(x), np.cov(x, rowvar=False), np.cov(x[0]), np.corrcoef(x[0], x[1])), N),
        (lambda z: (z.sum(0), z.mean(), z.var(), z.prod(), z.cumsum()), random(3, 4, dtype="c16")),
        (lambda x: (x.sum(0), x.prod(1), x.mean(0), x.any(), x.all(0), x.max(1)), random(0, 3)),
        (lambda x: (x.sum(), x.max(), x.argmax(), x.cumsum(), x.std()), random()),
        (lambda x: (np.sum([x, x]), np.max([x[0, 0], x[1, 1]]), np.mean((x, 2 * x), 0)), N),
    ],
)
def test_functions(function, x):
    agree(function, x)


def test_the_first_of_equal_extremes_is_chosen():
    assert agree(lambda x: (x.argmax(), x.argmin()), np.tile([1, 5, 5, 1], 20)) == (1, 0)


def test_a_long_float32_sum_is_as_accurate_as_blocked_summation():
    x = np.full(1_000_000, 0.1, np.float32)
    agree(lambda x: x.sum(), x, twin=lambda x: np.float32(x.sum(dtype=float)), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (mb.ShapeError, "maximum of no elements", lambda x: x[:0].max()),
        (mb.ShapeError, "minimum of no elements", lambda x: x[:, :0].argmin(1)),
        (IndexError, "axis 2 is out of bounds", lambda x: x.sum(2)),
        (mb.ShapeError, "repeated", lambda x: x.sum((0, 0))),
        (ValueError, "only NaN", lambda x: np.nanargmax(x, 1)),
        (mb.UnsupportedError, "np.subtract.reduce", lambda x: np.subtract.reduce(x)),
        (mb.UnsupportedError, "np.histogramdd", lambda x: np.histogramdd(x)),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, HOLES)


def test_a_total_is_as_wide_as_its_out():
    def totals(x, h, whole, real):
        return np.einsum("ik,jk", x, x, out=whole), np.sum(h, out=real)

    outs = np.zeros((1, 1), "i8"), np.zeros((), "f4")
    assert agree(totals, np.int8([[100, 100]]), np.float16([60000] * 2), *outs) == (20000, 120000)


@pytest.mark.parametrize(("count", "weight"), [(5000, np.float16(1)), (10**6, np.float32(0.1))])
def test_the_weights_of_a_histogram_add_up_in_doubles(count, weight):
    def total(x, weights):
        return np.histogram(x, 1, weights=weights)[0]

    agree(total, np.zeros(count, "f4"), np.full(count, weight), rtol=1e-7, backends=["cpu"])


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_complex_numbers_are_ordered_by_their_real_parts_first(axis):
    def extremes(z):
        return z.max(axis), z.min(axis, keepdims=True), z.argmax(axis), z.argmin(axis)

    z = np.array([[1 + 2j, 1 + 3j, -1 + 9j], [1 - 1j, 0, -1 - 2j]])
    agree(extremes, z)
    z[1, 1] = complex(0, np.nan)
    agree(extremes, z)


def test_a_running_maximum_of_a_dynamic_size():
    run = mb.kernel(lambda x: np.maximum.accumulate(x)).compile(mb.spec(("n", 3), np.float32))
    for x in (random(0, 3), random(1, 3), random(9, 3)):
        np.testing.assert_array_equal(run(x), np.maximum.accumulate(x))
