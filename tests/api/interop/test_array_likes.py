"""Array-likes give their own library's values, or an error that points to np.asarray."""

import array

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import refuses

pd = pytest.importorskip("pandas")

X = np.array([1.0, 2.0, 3.0, 4.0])
SERIES, DATED = pd.Series(X), pd.Series(X, pd.date_range("2020-01-01", periods=4))
FRAME = pd.DataFrame(np.arange(16.0).reshape(4, 4) ** 2)


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


class Sample(np.ndarray):
    def std(self, **options):
        return np.asarray(self).std(**{"ddof": 1} | options)

    def __mul__(self, other):
        return self @ other


class Saturating(np.ndarray):
    def __add__(self, other):
        return np.minimum(np.asarray(self, int) + other, 255).astype(np.uint8)


def halved(s):
    for _ in range(30):
        s = s / 2
    return s


def product(s):
    total = 1
    for item in s:
        total = total * item % 1000
    return total


def overwrite(s):
    t = s * 2
    t[t > 4] = 0
    t += 1
    return t


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda s: np.tanh(s * 2 + 1) - 1 / s, [DATED]),
        (lambda s: (s - s.mean()) / s.std(ddof=0) + np.std(s) + np.sum(s) + s.max(), [SERIES]),
        (lambda s: np.where(s > 2, s, 0).std() + np.asarray(s).std() + s.values.std(), [DATED]),
        (lambda s: s[0] + s[1:].sum() + len(s) + s.size + sum(s), [SERIES]),
        (lambda s, t, x: s + t * x + x @ s, [DATED, DATED * 2, X]),
        (lambda f, x: mb.nn.softmax(f / 100) @ x + f.sum(axis=1) + f.T @ x, [FRAME, X]),
        (lambda f: f - f.mean(axis=0), [FRAME]),
        (lambda s: s[s > 2].sum(), [DATED]),
        (overwrite, [SERIES]),
        (halved, [SERIES]),
        (product, [pd.Series(np.arange(80, 120, dtype=np.int8) | 1)]),
        (lambda s, a, b: s[a:b].std(ddof=0), [SERIES, 0, 3]),
        (lambda s: s.values if isinstance(s, pd.Series) and hasattr(s, "iloc") else -s, [SERIES]),
        (lambda x: (x * x).std(), [X.view(Tagged)]),
        (lambda x: (x + x).sum() + x.std(ddof=1), [X.view(Sample)]),
        (lambda x: np.sqrt(x) + x[0], [array.array("d", X)]),
    ],
)
def test_uses_that_agree(function, args):
    np.testing.assert_allclose(mb.kernel(function)(*args), np.asarray(function(*args)))


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda s: s.std(), [SERIES]),
        (lambda s: s.var(), [SERIES * 0]),
        (lambda s, x: (x.sum() - np.exp(x * s)).std(), [SERIES, X]),
        (lambda s, x: np.subtract(x[0], s).std(), [SERIES, X]),
        (lambda s: s[1:] - s[:-1], [SERIES]),
        (lambda s: s + s[::-1], [SERIES * 0]),
        (lambda s: s[0], [pd.Series(X, [0, 3, 2, 1])]),
        (lambda s: s[-1], [SERIES]),
        (lambda s, a, b: s[a:b].std(), [SERIES, 0, 3]),
        (lambda s: s[s > 9].std(), [SERIES]),
        (lambda s, t: s + t, [SERIES, SERIES[::-1]]),
        (lambda s: s.rolling(2).mean(), [SERIES]),
        (lambda s: 1 // s, [pd.Series([1, 2, 3])]),
        (lambda s: 4.0 in s, [SERIES]),
        (lambda s: halved(s).std(), [SERIES]),
        (lambda f: f[0], [FRAME]),
        (lambda f: f - f.mean(), [FRAME]),
        (lambda f: [row for row in f], [FRAME]),  # noqa: C416
        (lambda x: (x + 1).std(), [X.view(Sample)]),
        (lambda x: x * x, [X.view(Sample)]),
        (lambda x: x + 1, [np.uint8([1, 2, 3]).view(Saturating)]),
        (lambda x: x * 2, [array.array("d", X)]),
    ],
)
def test_uses_that_differ(function, args):
    refuses(mb.UnsupportedError, r"np\.asarray", function, *args, backends=["interpreter"])


def test_nan_that_pandas_would_skip_is_refused_when_it_comes():
    mean, holed = mb.kernel(lambda s: s.mean()), SERIES.where(SERIES > 1)
    assert mean(SERIES) == 2.5
    with pytest.raises(mb.UnsupportedError, match=r"NaN.*np\.asarray"):
        mean(holed)
    assert np.isnan(mean(holed.to_numpy()))
    assert np.isnan(mb.kernel(lambda s: s + 1)(holed)[0])


def test_labels_compile_again_only_where_they_could_matter():
    add, long = mb.kernel(lambda s, t: s + t), pd.Series(np.arange(9.0))
    for start in range(1, 5):
        window = long[start : start + 4]
        np.testing.assert_array_equal(add(window, window * 2), window * 3)
    assert len(add._ages) == 1
    with pytest.raises(mb.UnsupportedError, match=r"np\.asarray"):
        add(long[1:5], long[2:6])


def test_a_kernel_compiled_for_arrays_is_held_to_the_same():
    sized = mb.spec(("n",), float)
    assert mb.kernel(lambda s, x: (s * x).max()).compile(sized, sized)(SERIES, X) == 16
    with pytest.raises(mb.UnsupportedError, match=r"np\.asarray"):
        mb.kernel(lambda s: s.std()).compile(sized)(SERIES)
