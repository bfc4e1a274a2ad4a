"""The functions of `scipy.special` that are no ufuncs."""

import numpy as np
import pytest
from scipy import special

import modelbuilder as mb
from tests.helpers import BACKENDS, agree

INF = np.inf
X = np.array([[0, -40, -50], [900, 901, 2], [-INF, -INF, -INF], [1, INF, 0], [1, np.nan, -2.5]])


def sums(x):
    weights = np.array([1, 0, -0.5], x.dtype)
    return (
        special.logsumexp(x[:2]), special.logsumexp(x, 1), special.logsumexp(x, 0, keepdims=True),
        special.logsumexp(x[:3], 1, weights, return_sign=True), special.logsumexp(x[:0], 0),
        special.softmax(x, 1), special.softmax(x[:2]), special.log_softmax(x, axis=1),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_sums_of_exponentials(dtype):
    agree(sums, X.astype(dtype), backends=[*BACKENDS, "xla"])


def test_a_total_just_above_one_keeps_its_digits():
    agree(lambda x: special.logsumexp(x), X[0], atol=0)


def test_wrappers_of_ufuncs():
    def wrappers(x):
        n = np.arange(3)[:, None]
        kinds = special.spherical_jn, special.spherical_yn, special.spherical_in
        spherical = [f(n, x, d) for f in (*kinds, special.spherical_kn) for d in (False, True)]
        return special.zeta(x), special.zeta(2, x), special.lambertw(x, 1), spherical

    agree(wrappers, np.array([-2.5, 0.5, 3, np.nan]))


def test_narrow_arguments_give_scipys_dtypes():
    def narrow(n, x):
        return special.softmax(n), special.log_softmax(n), special.spherical_yn(1, x)

    agree(narrow, np.array([1, 2, 5], np.int16), np.array([-2.5, 0.5, 3], np.float32), rtol=1e-5)


def test_an_error_that_scipy_is_told_to_raise_is_raised():
    kernel = mb.kernel(lambda x: special.gammaln(x) + 1)
    kernel(np.ones(3))
    with special.errstate(singular="raise"), pytest.raises(special.SpecialFunctionError):
        kernel(np.zeros(3))
