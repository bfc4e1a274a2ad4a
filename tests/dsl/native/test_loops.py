"""Ufuncs that run through their own inner loops."""

import numpy as np
import pytest
from scipy import special

import modelbuilder as mb
from modelbuilder.backends.cpu.calling import linking
from tests.helpers import agree, random, refuses

X = np.array([[-2.5, -1, -0.0, 0.3], [1, 40, np.inf, np.nan]])


@pytest.mark.parametrize("x", [X, np.float32(X), X[:0], X[0, 3], np.arange(4)], ids=np.shape)
def test_special_functions(x):
    def functions(x):
        return (
            special.gammaln(x), special.ndtr(x), special.xlogy(x, 2), special.xlogy(0.5, x),
            special.jv(np.arange(3)[:, None, None], x), special.airy(x), special.gamma(x + 1j),
            special.betainc(2, 3, x), special.digamma(x), special.eval_legendre(3, x),
        )  # fmt: skip

    agree(functions, x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, float])
def test_the_parts_of_floats(dtype):
    def parts(x, k):
        return np.frexp(x), np.ldexp(x, k), np.ldexp(x, 2), np.nextafter(x, 1), np.spacing(x)

    agree(parts, X.astype(dtype), np.int32([-3, 0, 1, 5000]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
def test_divisors(dtype):
    x = np.array([0, 1, 12, 18, 100, -30]).astype(dtype)
    agree(lambda x: (np.gcd(x, x[:, None]), np.lcm(x, 4), np.gcd(x[2], x[3])), x)


def test_threads_and_loops():
    def total(x):
        so_far = mb.var(0.0)
        for i in mb.range(len(x)):
            so_far.value += special.gammaln(x[i])
        return so_far.value, special.gammaln(x)

    x = abs(random(5000, dtype=float))
    agree(total, x, twin=lambda x: (special.gammaln(x).sum(), special.gammaln(x)), backends=["cpu"])


def test_xla():
    names = "gammaln ndtr ndtri logit entr".split()
    agree(lambda x: [getattr(special, name)(x) for name in names], abs(X) / 3, backends=["xla"])
    refuses(mb.UnsupportedError, "scipy.special.j0", lambda x: special.j0(x), X, backends=["xla"])


def test_a_missing_routine_is_named():
    with pytest.raises(mb.BackendError, match=r"no native ufunc routine for numpy\.gcd float32"):
        linking.address_of(linking.symbol("ufunc", "numpy.gcd", "float32"))
