"""`scipy.linalg`'s own names, against SciPy."""

import numpy as np
import pytest
from scipy import linalg

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, random, refuses


def positive(size, dtype):
    a = random(size, size, dtype=dtype)
    return a @ a.conj().T + size * np.eye(size, dtype=dtype)


def solutions(a, s, b):
    factors, lower, upper = linalg.lu_factor(a), linalg.cho_factor(s, True), linalg.cho_factor(s)
    return (
        factors, [linalg.lu_solve(factors, x, trans) for x in (b, b[:, 0]) for trans in range(3)],
        np.tril(lower[0]), linalg.cho_solve(lower, b), linalg.cho_solve(upper, b[:, 0]),
        linalg.solve_triangular(s, b, "C", lower=True, check_finite=False), linalg.cholesky(s),
        linalg.solve(a, b), linalg.solve(s, b, assume_a="pos"), linalg.inv(s), linalg.norm(a),
        linalg.eigvalsh(s), linalg.svdvals(a), linalg.svd(a, False, False),
    )  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("size", "dtype"), [(0, float), (3, complex), (20, np.float32)])
def test_factors_and_solutions(size, dtype):
    a, b = random(size, size, dtype=dtype), random(size, 2, dtype=dtype)
    backends = BACKENDS if dtype is complex else ["interpreter"]
    agree(solutions, a, positive(size, dtype), b, backends=backends)


def test_factors_from_outside():
    a, b = random(4, 4, dtype=float), random(4, dtype=float)
    agree(lambda f, b: linalg.lu_solve(f, b), linalg.lu_factor(a), b, backends=[*BACKENDS, "xla"])
    refuses(IndexError, "bounds", lambda f, b: linalg.lu_solve(f, b), (a, np.arange(1, 5)), b)


@pytest.mark.parametrize("dtype", [np.float32, float, complex, int])
def test_exponentials(dtype):
    a = (random(3, 4, 4, dtype=float) * [[[0.01]], [[1]], [[9]]]).astype(dtype)
    rtol = 1e-4 if dtype is np.float32 else 1e-11
    agree(lambda a: (linalg.expm(a), linalg.expm(a[0, :0, :0])), a, rtol=rtol)


def test_an_option_by_position_is_not_taken_for_numpys():
    refuses(mb.UnsupportedError, "svd", lambda a: linalg.svd(a, False, False, True), np.eye(2))


def test_a_determinant_is_in_double_precision():
    agree(lambda a: linalg.det(a), np.eye(3, dtype=np.float32) * 3)


def test_nan():
    a = np.array([[1, np.nan], [2, 3]])
    refuses(ValueError, "NaN", lambda a: linalg.lu_factor(a), a)
    assert np.isnan(mb.kernel(lambda a: linalg.expm(a))(a)).all()
