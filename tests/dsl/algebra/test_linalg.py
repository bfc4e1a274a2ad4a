"""`mb.linalg` and `np.linalg` in a kernel give what NumPy and SciPy give."""

import numpy as np
import pytest
import scipy.linalg

import modelbuilder as mb
from examples import kalman
from tests.helpers import BACKENDS, agree, refuses
from tests.matrices import PRECISIONS, adjoint, general, one_triangle, positive

la = np.linalg
SQUARES = [(1, 1), (5, 5), (2, 3, 4, 4), (2, 35, 35), (0, 0), (0, 3, 3), (2, 0, 0)]
RECTANGLES = [(5, 3), (2, 3, 5), (4, 0), (0, 4), (0, 3, 2)]


def cases(shapes):
    """Each shape once, taking the precisions in turn."""
    pairs = [(shape, PRECISIONS[i % 4]) for i, shape in enumerate(shapes)]
    return pytest.mark.parametrize(("shape", "dtype"), pairs)


def close(function, *args, **options):
    """`agree`, allowing for a factorization's rounding."""
    tolerance = 1e-3 if args[0].dtype in (np.float32, np.complex64) else 1e-10
    return agree(function, *args, rtol=tolerance, atol=tolerance, **options)


@cases(SQUARES)
def test_cholesky(shape, dtype):
    a = positive(*shape, dtype=dtype)
    close(
        lambda low, up: (la.cholesky(low), la.cholesky(up, upper=True)),
        one_triangle(a, True),
        one_triangle(a, False),
    )


@pytest.mark.slow
@cases(SQUARES)
def test_solve_inv_and_determinants(shape, dtype):
    def function(a, b, vector):
        return la.solve(a, b), la.solve(a, vector), la.inv(a), la.det(a), la.slogdet(a)

    a = general(*shape, dtype=dtype, condition=10)
    close(function, a, general(*shape[:-1], 2, dtype=dtype), general(shape[-1], dtype=dtype))


@pytest.mark.parametrize(("a", "b"), [((3, 3), (2, 4, 3, 2)), ((2, 1, 3, 3), (4, 3, 1))])
def test_solve_broadcasts(a, b):
    close(lambda a, b: la.solve(a, b), general(*a), general(*b))


def test_integers_are_solved_in_float64():
    a, b = np.array([[1, 2], [3, 5]], np.int8), np.ones(2, np.float32)
    agree(lambda a, b: (la.solve(a, b), la.det(a), la.norm(a), la.inv(a > 1)), a, b)


def test_determinants_survive_extreme_and_singular_matrices():
    a = np.stack([np.diag(d) for d in ([1e200, 1e200, -1e-300], [1e300, 1e300, 0], [1, 2, 3])])
    assert agree(lambda a: (la.det(a), la.slogdet(a)), a)[0][2] == 6


@pytest.mark.parametrize(
    ("lower", "trans", "unit"), [(True, 0, False), (False, "T", True), (True, "C", False)]
)
@cases([(4, 4), (3, 9, 9), (3, 3)])
def test_solve_triangular(shape, dtype, lower, trans, unit):
    def using(module, **extra):
        return lambda a, *bs: [
            module.solve_triangular(a, b, trans, lower, unit, **extra) for b in bs
        ]

    a, n = one_triangle(positive(*shape, dtype=dtype), lower), shape[-1]
    rights = general(n, dtype=dtype), general(3, n, 2, dtype=dtype)
    close(using(mb.linalg), a, *rights, twin=using(scipy.linalg, check_finite=False))


@cases([(4, 4), (5, 3), (2, 3, 5), (2, 20, 20)])
def test_lu(shape, dtype):
    def using(module):
        return lambda a: (module.lu(a), module.lu(a, True), module.lu(a, p_indices=True))

    close(using(mb.linalg), general(*shape, dtype=dtype), twin=using(scipy.linalg))


@cases([*SQUARES[1:4], *RECTANGLES])
def test_qr(shape, dtype):
    modes = ("reduced", "complete", "r", "raw")
    close(lambda a: [la.qr(a, mode) for mode in modes], general(*shape, dtype=dtype))


@pytest.mark.slow
@cases([*SQUARES[1:4], *RECTANGLES])
def test_svd(shape, dtype):
    def function(a):
        u, s, vt = la.svd(a, full_matrices=False)
        full = la.svd(a)
        bases = full.U @ adjoint(full.U), full.Vh @ adjoint(full.Vh)
        return s, u * s[..., None, :] @ vt, bases, la.svdvals(a), la.pinv(a)

    close(function, general(*shape, dtype=dtype, condition=10))


@cases(SQUARES)
def test_eigh(shape, dtype):
    def function(a):
        w, v = la.eigh(a)
        return w, v * w[..., None, :] @ adjoint(v), la.eigvalsh(a, "U"), la.svd(a, hermitian=True).S

    close(function, general(*shape, dtype=dtype))


@cases([(0, 0), (2, 6, 6), (1, 1), (3, 3)])
def test_eig(shape, dtype):
    def function(a):
        w, v = la.eig(a)
        return w + 0j, abs(v), la.eigvals(a) + 0j

    close(function, general(*shape, dtype=dtype))


@cases([(3, 3), (2, 6, 6), (4, 4), (5, 5)])
def test_schur_and_hessenberg(shape, dtype):
    def using(module):
        def function(a):
            t, z = module.schur(a, "complex")
            forms = module.schur(a), module.hessenberg(a), module.hessenberg(a, True)
            return z @ t @ adjoint(z), np.tril(t, -1), forms

        return function

    close(using(mb.linalg), general(*shape, dtype=dtype), twin=using(scipy.linalg))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_norms(dtype):
    def function(x):
        vectors = [la.norm(x, p, 1) for p in (None, 0, 1, 3, -1, np.inf, -np.inf)]
        orders = (None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
        others = la.norm(x), la.norm(x, keepdims=True), la.vector_norm(x, ord=1), la.matrix_norm(x)
        return vectors, [la.norm(x, p, (2, 0), True) for p in orders], others, la.norm(x[0], 1)

    close(function, general(3, 4, 5, dtype=dtype))


@cases([(7, 3), (3, 7), (4, 4), (6, 2), (0, 3)])
def test_lstsq(shape, dtype):
    a, m = general(*shape, dtype=dtype), shape[0]
    rights = general(m, dtype=dtype), general(m, 2, dtype=dtype)
    close(lambda a, *bs: [la.lstsq(a, b) for b in bs], a, *rights)


def test_rank_deficient_matrices():
    def function(a, b):
        x, _, rank, _ = la.lstsq(a, b)
        ranks = la.matrix_rank(a), la.matrix_rank(a, 1e3), np.int64(la.matrix_rank(b))
        return x, rank, ranks, la.lstsq(a, b, 0.9)[0], la.pinv(a, rtol=None), la.cond(a[:4] * 0, 1)

    close(function, general(6, 2) @ general(2, 4), general(6))


def test_the_rest_of_numpys_linalg():
    def function(a):
        powers = [la.matrix_power(a, n) for n in (0, 1, 5, -2)]
        products = la.multi_dot([a[0], a[1], a[0, 0]]), la.matmul(a, a), la.outer(a[0, 0], a[1, 1])
        others = la.trace(a), la.diagonal(a), la.matrix_transpose(a), la.vecdot(a, a, axis=1)
        return (
            powers,
            products,
            others,
            la.tensordot(a, a[0]),
            [la.cond(a, p) for p in (None, -2, 1)],
        )

    close(function, general(2, 3, 3, condition=5))


@pytest.mark.smoke
def test_factorizations_mix_with_loops_and_writes():
    def function(a, b, loop):
        for i in loop(a.shape[0]):
            b[i] = la.solve(la.cholesky(a[i] + 1), np.tanh(b[i]))
        return la.norm(b)

    a, b = positive(3, 4, 4), general(3, 4)
    close(lambda a, b: function(a, b, mb.prange), a, b, twin=lambda a, b: function(a, b, range))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_dynamic_sizes(backend):
    def function(a, b):
        gram = a.mT @ a + np.eye(a.shape[-1])
        solved = la.solve(gram[0], a.mT), mb.linalg.solve_triangular(gram, a.mT)
        forms = mb.linalg.lu(a), mb.linalg.hessenberg(gram, True), la.qr(a), la.det(gram)
        return *solved, *forms[0], *forms[1], *forms[2], forms[3], *la.lstsq(a[0], b)

    specs = mb.spec(("batch", "m", "n"), float), mb.spec(("m",), float)
    run = mb.kernel(function).compile(*specs, backend=backend)
    for shape in [(2, 5, 3), (1, 2, 4)]:
        a, b = general(*shape), general(shape[1])
        for found, expected in zip(run(a, b), function(a, b), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-10, strict=True)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda a: la.cholesky(a), "is not positive definite"),
        (lambda a: la.solve(a, a), "is singular"),
        (lambda a: la.inv(a), "is singular"),
        (lambda a: mb.linalg.solve_triangular(a, a), "is singular"),
        (lambda a: la.svd(1 / (a + 1 - np.eye(2))), "holds NaN or infinity"),
        (lambda a: la.eigh(1 / (a + 1 - np.eye(2))), "holds NaN or infinity"),
        (lambda a: la.eig(1 / (a + 1 - np.eye(2))), "holds NaN or infinity"),
        (lambda a: mb.linalg.schur(1 / (a + 1 - np.eye(2))), "holds NaN or infinity"),
    ],
)
def test_a_failure_names_the_first_bad_matrix(function, problem):
    a = np.tile(np.eye(2), (3, 7, 1, 1))
    a[1, 4] = a[2, 0] = 0
    refuses(la.LinAlgError, rf"the matrix at batch index \(1, 4\) {problem}", function, a)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("batch", "place"),
    [((), ""), ((1,), "at batch index 0 "), ((1,) * 5, "at flat batch index 0 ")],
)
def test_a_failure_in_any_rank_of_batch(batch, place):
    a = np.broadcast_to([[1.0, 3], [3, 1]], (*batch, 2, 2))
    refuses(la.LinAlgError, f"the matrix {place}is not positive", lambda a: la.cholesky(a), a)


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (la.LinAlgError, "expected square", lambda a: la.inv(a)),
        (mb.ShapeError, "2 and 3 differ", lambda a: la.solve(a[:, :2], a[0])),
        (mb.ShapeError, "expected a matrix", lambda a: la.solve(a[:, :2], 1.0)),
        (mb.ShapeError, "2 rows, and 3", lambda a: la.lstsq(a, a[0])),
        (mb.ShapeError, "one axis or two", lambda a: la.norm(a[None], 2)),
        (ValueError, "mode cannot be 'thin'", lambda a: la.qr(a, "thin")),
        (ValueError, "cannot be 3", lambda a: la.norm(a, 3)),
        (ValueError, "not of vectors", lambda a: la.norm(a[0], "fro")),
        (ValueError, "not both", lambda a: la.pinv(a, 0.1, rtol=0.1)),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, general(2, 3))


def test_the_kalman_example(capsys):
    kalman.main(count=20, steps=5)  # which compares the kernel with NumPy
    assert "20 filters" in capsys.readouterr().out
