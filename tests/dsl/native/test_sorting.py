"""Sorting, quantiles and sets, against NumPy."""

import ctypes
import itertools
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import modelbuilder as mb
from modelbuilder.backends.cpu.native import networks
from tests.helpers import BACKENDS, agree, random, refuses

# Options change only what is traced, so one compiled case of each function is enough.
TRACED = ["interpreter"]
DTYPES = [bool, np.int8, np.uint32, np.int64, np.uint64, np.float16, np.float32, float, complex]


def tied(*shape, dtype=float, seed=0):
    """Values with many ties, the extremes of their dtype, and NaN."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    pool = [0, 1]
    if dtype.kind in "iu":
        pool += [2, 3, 5, np.iinfo(dtype).min, np.iinfo(dtype).max]
    elif dtype.kind != "b":
        pool += [-0.0, 2.5, -3, 7, np.inf, -np.inf, np.nan, -np.nan]
    return rng.choice(
        np.array([*pool, 1 + 1j, 1 - 1j] if dtype.kind == "c" else pool, dtype), shape
    )


@settings(max_examples=12)
@given(st.sampled_from(DTYPES), st.sampled_from([0, 1, 3, 9]), st.sampled_from([0, 1, 2, 7, 70]))
def test_sorts(dtype, rows, length):
    def sorts(x):
        y = x.copy()
        y[::2].sort(0)
        stable = np.argsort(x, kind="stable"), x.argsort(None, stable=True)
        return np.sort(x), np.sort(x, None), y, x.argsort(), *stable, np.lexsort([x, x[::-1]], 0)

    agree(sorts, tied(rows, length, dtype=dtype))


def test_a_stable_sort_keeps_the_order_of_zeros():
    agree(lambda x: np.signbit(np.sort(x, kind="stable")), np.array([[0.0, -0.0, -1, 0.0] * 4] * 9))


@pytest.mark.parametrize("length", range(2, 33))
def test_networks_sort(length):
    rows = np.random.default_rng(0).integers(0, 2, (length, 20_000))
    if length <= 14:  # a network that sorts all rows of 0 and 1 sorts everything
        rows = np.array(list(itertools.product([0, 1], repeat=length))).T
    for i, j in networks._exchanges(length):
        rows[[i, j]] = np.minimum(rows[i], rows[j]), np.maximum(rows[i], rows[j])
    assert (np.diff(rows, axis=0) >= 0).all()


@pytest.mark.parametrize("length", [5, 32, 100])
def test_many_rows_of_a_dynamic_count(length):
    kernel = mb.kernel(lambda x: np.sort(x)).compile(mb.spec((None, length), np.float32))
    for count in (0, 1, 3001):
        x = tied(count, length, dtype=np.float32)
        np.testing.assert_array_equal(kernel(x), np.sort(x))


def test_partitions():
    def middles(x):
        y, at = x.copy(), np.argpartition(x, [1, -3], axis=0)
        y.partition(4)
        return y[:, 4], np.sort(y[:, :4]), np.take_along_axis(x, at, 0)[[1, -3]]

    agree(middles, tied(6, 50))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64, np.float32])
def test_partitions_of_long_rows(dtype):
    @mb.kernel
    def parts(x, k):
        by_index = np.take_along_axis(x, x.argpartition([k, 7]), -1)
        return (
            np.partition(x, k),
            by_index,
            np.median(x, -1),
            np.quantile(x, 0.9, -1, method="lower"),
        )

    spread = np.random.default_rng(0).integers(0, 10**6, 6000).astype(dtype)
    x = np.stack([spread, np.sort(spread), spread * 0, tied(6000, dtype=dtype), spread])
    x[-1, ::9] = np.nan if dtype is np.float32 else 3
    for k in (0, 2999, -1):
        *rows, middle, high = parts(x, k)
        for found in rows:
            halves = [np.sort(half) for half in np.split(found, [k % 6000, k % 6000 + 1], -1)]
            np.testing.assert_array_equal(np.hstack(halves), np.sort(x))
        np.testing.assert_array_equal(middle, np.median(x, -1))
        np.testing.assert_array_equal(high, np.quantile(x, 0.9, -1, method="lower"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, float])
@pytest.mark.parametrize("shape", [(4, 5), (3, 40), (0, 3)])
def test_medians(dtype, shape):
    def medians(x):
        plain = np.median(x), np.median(x, 0), np.median(x, (1, 0), keepdims=True)
        return *plain, np.nanmedian(x, 1), np.nanmedian(x), np.median(x[x > 0]), np.median(x[x > 7])

    agree(medians, tied(*shape, dtype=dtype), backends=BACKENDS if dtype is float else TRACED)


@pytest.mark.parametrize(
    "method",
    "linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation "
    "interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased".split(),
)
def test_methods_of_quantile(method):
    def quantiles(x, q):
        return np.quantile(x, q, 1, method=method), np.nanquantile(x, q, 1, method=method)

    x = random(3, 10, dtype=float)
    x[1, :3] = x[2] = np.nan
    q = np.array([0, 0.05, 0.1, 0.25, 0.5, 0.7, 0.99, 1])
    agree(quantiles, x, q, backends=BACKENDS if "cdf" in method else TRACED)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_forms_of_quantile(dtype):
    def quantiles(x, q):
        return (
            np.percentile(x, 30), np.percentile(x, [25, 75], axis=(0, 2), keepdims=True),
            np.quantile(x, q, -1), np.quantile(x, 1), np.nanpercentile(x[x > 0], 10),
            np.nanpercentile(x[x > 999] / 2, 10),
        )  # fmt: skip

    agree(quantiles, random(3, 4, 5, dtype=dtype), 0.3)


@pytest.mark.parametrize("dtype", [bool, np.uint64, np.float32, complex])
@pytest.mark.parametrize("rows", [0, 1, 40])
def test_unique(dtype, rows):
    def distinct(x):
        return (
            np.unique(x), np.unique(x, True, True, True), np.unique(x, equal_nan=False),
            tuple(np.unique_counts(x)), np.unique(x == 1, True, True, True, axis=0),
            np.unique(x.T == 0, axis=1),
        )  # fmt: skip

    agree(
        distinct, tied(rows, 2, dtype=dtype), backends=BACKENDS if dtype is np.float32 else TRACED
    )


@pytest.mark.parametrize("count", [0, 5, 900])
def test_sets(count):
    def sets(a, b):
        found = np.isin(a, b), np.isin(a, b[b > 3], invert=True)
        return *found, np.union1d(a, b), np.intersect1d(a, b), np.setdiff1d(a, b), np.setxor1d(a, b)

    a, b = (np.random.default_rng(n).integers(0, 700, n).astype(float) for n in (300, count))
    a[:2], b[:1] = (0, np.nan), np.nan
    agree(sets, a, b, backends=BACKENDS if count > 5 else TRACED)


def test_a_large_isin_sorts():
    assert "mb.native.sort" in mb.kernel(lambda a, b: np.isin(a, b)).mlir(random(999), random(999))


def test_a_back_end_with_no_sort_compares_every_pair():
    tpu = {"tpu": {"simulate": True}}
    agree(lambda x: np.isin(x, x[0]), random(8, 128), backends=tpu)


def test_known_values_keep_static_shapes():
    assert mb.kernel(lambda: len(np.unique(np.arange(9) // 2)))() == 5


def test_xla():
    def function(x):
        return np.sort(x, 0), np.argsort(x, stable=True), np.median(x, 1), np.quantile(x, 0.3, 0)

    agree(function, random(6, 5), backends=["xla"])
    for dtype in (np.uint32, np.float32):
        agree(lambda x: np.sort(x), tied(30, dtype=dtype), backends=["xla"])


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (ValueError, "kind='bubble'", lambda x: np.sort(x, kind="bubble")),
        (ValueError, "kth", lambda x: np.partition(x, 4)),
        (ValueError, "from 0 to 100", lambda x: np.percentile(x, 101)),
        (IndexError, "no elements", lambda x: np.quantile(x[x > 99], 0.5)),
        (mb.ShapeError, "sizes 4 and 3", lambda x: np.lexsort([x, x[1:]])),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, random(4))


def test_exported_sorts_need_no_numpy(tmp_path):
    def function(x):
        return np.sort(x), np.argsort(x, stable=True), np.isin(x, x[::2] + 1), np.nanmedian(x)

    x = tied(999, dtype=np.float32)
    _, code = mb.kernel(function).compile(x).export(tmp_path, name="ranks")
    subprocess.run(["cc", "-shared", "-o", tmp_path / "ranks.so", code, "-lm"], check=True)
    found = [np.zeros_like(result) for result in function(x)]
    assert not ctypes.CDLL(tmp_path / "ranks.so").ranks(*(y.ctypes for y in (x, *found)))
    np.testing.assert_equal(tuple(found), function(x))
    with pytest.raises(mb.UnsupportedError, match="inside NumPy or SciPy"):
        mb.kernel(lambda x: np.fft.fft(x)).compile(x).export(tmp_path, name="spectrum")
