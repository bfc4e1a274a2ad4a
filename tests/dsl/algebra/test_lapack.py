"""Every routine, in every precision, is judged by its residuals."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import modelbuilder as mb
from modelbuilder import lapack
from tests.helpers import BACKENDS, agree, refuses
from tests.matrices import (
    PRECISIONS,
    adjoint,
    assert_small,
    general,
    largest,
    one_triangle,
    positive,
)

sides = st.sampled_from([0, 1, 2, 3, 5, 8, 9, 17, 40])
batches = st.sampled_from([0, 1, 2, 5])
conditions = st.sampled_from([None, 1e3, 1e7, 1e20])


def everywhere(**strategies):
    def decorate(test):
        test = settings(max_examples=15)(given(batch=batches, n=sides, **strategies)(test))
        test = pytest.mark.parametrize("dtype", PRECISIONS)(test)
        return pytest.mark.parametrize("backend", BACKENDS)(test)

    return decorate


@functools.cache
def compiled(function, backend, dtype, ranks):
    specs = [mb.spec((None,) * rank, dtype) for rank in ranks]
    return mb.kernel(function).compile(*specs, backend=backend)


def run(function, backend, *arrays):
    """Calls `function`, compiled once for all sizes, and checks that it spares its inputs."""
    before = [a.copy() for a in arrays]
    results = compiled(function, backend, arrays[0].dtype, tuple(a.ndim for a in arrays))(*arrays)
    for array, original in zip(arrays, before, strict=True):
        np.testing.assert_array_equal(array, original)
    return results


def assert_orthonormal(q):
    assert_small(adjoint(q) @ q - np.eye(q.shape[-1], dtype=q.dtype))


def reflected(vectors, tau):
    """The product of the reflectors stored below the diagonal of `vectors`."""
    m = vectors.shape[-2]
    v = np.tril(vectors, -1) + np.eye(*vectors.shape[-2:], dtype=tau.dtype)
    q = np.broadcast_to(np.eye(m, dtype=tau.dtype), (len(v), m, m))
    for j in range(tau.shape[-1]):
        column = v[:, :, j, None]
        q = q - tau[:, j, None, None] * (q @ column) @ adjoint(column)
    return q


def bordered(q, n):
    whole = np.tile(np.eye(n, dtype=q.dtype), (len(q), 1, 1))
    whole[:, 1:, 1:] = q
    return whole


TRSM_OPTIONS = [
    {"left_side": left, "lower": lower, "trans_a": trans, "conj_a": conj, "diag": unit}
    for left, lower, trans in itertools.product([False, True], repeat=3)
    for conj, unit in [(left ^ lower, lower ^ trans)]
]


def trsm(upper, lower, b):
    return [
        lapack.trsm(2, lower if o["lower"] else upper, b if o["left_side"] else b.mT, **o)
        for o in TRSM_OPTIONS
    ]


@pytest.mark.slow
@everywhere(m=sides)
def test_trsm(backend, dtype, batch, m, n):
    a, b = general(batch, m, m, dtype=dtype), general(batch, m, n, dtype=dtype)
    a = a / 4 + np.eye(m, dtype=dtype)
    found = run(trsm, backend, one_triangle(a, False), one_triangle(a, True), b)
    for x, option in zip(found, TRSM_OPTIONS, strict=True):
        t = np.tril(a) if option["lower"] else np.triu(a)
        t = np.where(np.eye(m, dtype=bool) & option["diag"], 1, t)
        t = t.mT if option["trans_a"] else t
        t = t.conj() if option["conj_a"] else t
        residual = t @ x - 2 * b if option["left_side"] else x @ t - 2 * b.mT
        assert_small(residual, largest(t) * largest(x))


@everywhere(m=sides, condition=conditions)
def test_getrf(backend, dtype, batch, m, n, condition):
    a = general(batch, m, n, dtype=dtype, condition=condition)
    lu, pivots, info = run(lapack.getrf, backend, a)
    k = min(m, n)
    for matrix, exchanges in zip(a, pivots - 1, strict=True):
        for row, other in enumerate(exchanges):
            matrix[[row, other]] = matrix[[other, row]]
    lower = np.tril(lu[..., :k], -1) + np.eye(m, k, dtype=dtype)
    assert_small(lower @ np.triu(lu[:, :k]) - a, largest(a))
    assert np.all(abs(lower) < 1.5)
    np.testing.assert_array_equal(info > 0, np.any(lu.diagonal(0, 1, 2) == 0, axis=-1))


def geqrf_orgqr(a):
    packed, tau, info = lapack.geqrf(a)
    return packed, tau, info, *lapack.orgqr(packed[..., : tau.shape[-1]], tau)


@everywhere(m=sides, condition=conditions)
def test_geqrf_and_orgqr(backend, dtype, batch, m, n, condition):
    a = general(batch, m, n, dtype=dtype, condition=condition)
    packed, tau, info, q, other_info = run(geqrf_orgqr, backend, a)
    assert_small(reflected(packed, tau) @ np.triu(packed) - a, largest(a))
    assert_small(q @ np.triu(packed[:, : min(m, n)]) - a, largest(a))
    assert_orthonormal(q)
    assert not info.any() and not other_info.any()


def potrf(upper, lower):
    return lapack.potrf(upper), lapack.potrf(lower, lower=True)


@everywhere(condition=st.sampled_from([1, 1e2, 1e5]))
def test_potrf(backend, dtype, batch, n, condition):
    a = positive(batch, n, n, dtype=dtype, condition=condition)
    (u, info), (low, other) = run(potrf, backend, one_triangle(a, False), one_triangle(a, True))
    assert_small(adjoint(u) @ u - a)
    assert_small(low @ adjoint(low) - a)
    assert not (info.any() or other.any() or np.tril(u, -1).any() or np.triu(low, 1).any())


def gesdd(a):
    options = [{}, {"full_matrices": False}, {"compute_uv": False}]
    return [lapack.gesdd(a, **option) for option in options]


@pytest.mark.slow
@everywhere(m=sides, condition=conditions)
def test_gesdd(backend, dtype, batch, m, n, condition):
    a, k = general(batch, m, n, dtype=dtype, condition=condition), min(m, n)
    full, thin, (values, no_u, no_vt, info) = run(gesdd, backend, a)
    assert no_u is None and no_vt is None and not info.any()
    for (s, u, vt, info), inner in ((full, (m, n)), (thin, (k, k))):
        assert (u.shape[-1], vt.shape[-2]) == inner and not info.any()
        assert_small(u[..., :k] * s[:, None] @ vt[:, :k] - a, largest(s[:, None]))
        assert_small((s - values)[:, None], largest(s[:, None]))
        assert_orthonormal(u)
        assert_orthonormal(adjoint(vt))
        assert np.all(np.diff(s) <= 0)


def syevd(upper, lower):
    values = lapack.syevd(upper, compute_v=False)[1]
    return lapack.syevd(upper), lapack.heevd(lower, lower=True), values


def hermitian(batch, n, dtype, condition):
    a = general(batch, n, n, dtype=dtype, condition=condition)
    return a + adjoint(a)


@pytest.mark.slow
@everywhere(condition=conditions)
def test_syevd(backend, dtype, batch, n, condition):
    a = hermitian(batch, n, dtype, condition)
    *both, values = run(syevd, backend, one_triangle(a, False), one_triangle(a, True))
    for v, w, info in both:
        assert_small(a @ v - v * w[:, None], largest(w[:, None]))
        assert_small((w - values)[:, None], largest(w[:, None]))
        assert_orthonormal(v)
        assert np.all(np.diff(w) >= 0) and not info.any()


def geev(a):
    return lapack.geev(a), lapack.geev(a, jobvl=False), lapack.geev(a, jobvr=False)


@pytest.mark.slow
@everywhere(condition=conditions)
def test_geev(backend, dtype, batch, n, condition):
    a = general(batch, n, n, dtype=dtype, condition=condition)
    found = run(geev, backend, a)
    assert found[1][1] is None and found[2][2] is None
    for w, left, right, info in found:
        assert w.dtype == np.promote_types(dtype, np.complex64) and not info.any()
        for matrix, values, vectors in ((adjoint(a), w.conj(), left), (a, w, right)):
            if vectors is not None:
                assert_small(matrix @ vectors - vectors * values[:, None], largest(a))
                np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)


def gees(a):
    return lapack.gees(a), lapack.gees(a, jobvs=False)


@everywhere(condition=conditions)
def test_gees(backend, dtype, batch, n, condition):
    a = general(batch, n, n, dtype=dtype, condition=condition)
    (t, z, info), (alone, nothing, _) = run(gees, backend, a)
    assert_small(z @ t @ adjoint(z) - a, largest(a))
    assert_small(alone - t, largest(a))
    assert_orthonormal(z)
    assert not np.tril(t, -1 if a.dtype.kind == "c" else -2).any()
    assert nothing is None and not info.any()


@everywhere(condition=conditions)
def test_gehrd(backend, dtype, batch, n, condition):
    a = general(batch, n, n, dtype=dtype, condition=condition)
    packed, tau, info = run(lapack.gehrd, backend, a)
    q = bordered(reflected(packed[:, 1:, :-1], tau), n)
    assert_small(q @ np.triu(packed, -1) @ adjoint(q) - a, largest(a))
    assert not info.any()


def sytrd(upper, lower):
    return lapack.sytrd(upper), lapack.hetrd(lower, lower=True)


@pytest.mark.slow
@everywhere(condition=conditions)
def test_sytrd(backend, dtype, batch, n, condition):
    a = hermitian(batch, n, dtype, condition)
    upper, lower = run(sytrd, backend, one_triangle(a, False), one_triangle(a, True))
    # The upper form is the lower one with every axis reversed.
    mirrored = [np.flip(x, range(1, x.ndim)) for x in (a, *upper)]
    for matrix, packed, d, e, tau, info in ([a, *lower], mirrored):
        q, t = bordered(reflected(packed[:, 1:, :-1], tau), n), np.zeros_like(a)
        i = np.arange(n)
        t[:, i, i], t[:, i[1:], i[:-1]], t[:, i[:-1], i[1:]] = d, e, e
        assert_small(q @ t @ adjoint(q) - matrix, largest(a))
        assert not info.any()


def iterative(a):
    return lapack.gesdd(a), lapack.syevd(a), lapack.geev(a), lapack.gees(a)


def direct(a):
    return lapack.getrf(a), geqrf_orgqr(a), lapack.potrf(a), lapack.gehrd(a), lapack.sytrd(a)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_matrix_that_is_not_finite_spoils_only_its_own_results(backend, dtype, capfd):
    a = positive(4, 3, 3, dtype=dtype)
    a[1, 0, 0], a[2, 1, 2] = np.inf, np.nan
    for *floats, info in run(iterative, backend, a):
        assert info.tolist() == [0, -1, -1, 0]
        assert all(np.isnan(x[1:3]).all() and np.isfinite(x[::3]).all() for x in floats)
    assert all(np.isfinite(x[::3]).all() for found in run(direct, backend, a) for x in found)
    assert capfd.readouterr() == ("", "")


@pytest.mark.smoke
def test_info_says_where_each_matrix_failed():
    a = np.array([[[4.0, 2], [2, 2]], [[1, 2], [2, 4]], [[0, 0], [0, 1]], [[1, 0], [0, np.nan]]])
    factor, info, lu_info = agree(lambda a: (*lapack.potrf(a), lapack.getrf(a[:3])[2]), a)
    assert info.tolist() == [0, 2, 1, 2] and lu_info.tolist() == [0, 2, 1]
    assert factor[0].tolist() == [[2, 1], [0, 1]] and np.isnan(factor[1:]).all()


def test_batches_broadcast_and_dtypes_promote():
    a, b = np.triu(general(2, 1, 3, 3, dtype=np.float32)), general(4, 3, 2, dtype=np.complex64)
    x = agree(lambda alpha, a, b: lapack.trsm(alpha, a, b, left_side=True), 0.5, a, b)
    np.testing.assert_allclose(x, np.linalg.solve(a, b / 2), rtol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sizes_that_overflow_lapacks_integers_are_refused(backend):
    def eigenvalues(x):
        n = x.shape[1]
        return lapack.syevd(np.ones((x.shape[0], n, n), np.float32))[1]

    kernel = mb.kernel(eigenvalues, backend=backend)
    assert kernel(np.empty((0, 32766))).shape == (0, 32766)
    for form in (kernel, kernel.compile(mb.spec((None, None), float))):
        with pytest.raises(mb.ShapeError, match="32767 by 32767 matrix is too large for syevd"):
            form(np.empty((0, 32767)))
    refuses(mb.ShapeError, "32-bit", lambda a: lapack.getrf(a), np.empty((2**31, 0), np.float32))


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (np.linalg.LinAlgError, "expected a matrix", lambda a: lapack.getrf(a[0])),
        (mb.ShapeError, "2 rows and 3 columns", lambda a: lapack.potrf(a)),
        (mb.ShapeError, "2 and 3 differ", lambda a: lapack.trsm(1, a[:, :2], a)),
        (mb.ShapeError, "one number", lambda a: lapack.trsm(a, a[:, :2], a.T)),
        (mb.ShapeError, "are 2, 3 and 2", lambda a: lapack.orgqr(a, a[:, 0])),
        (mb.ShapeError, "tau needs an axis", lambda a: lapack.orgqr(a.T, 1.0)),
        (mb.TraceError, r"no routines for f16\[2, 3\]", lambda a: lapack.geqrf(a.astype("f2"))),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, general(2, 3))
