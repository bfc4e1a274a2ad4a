import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import modelbuilder as mb
from examples import poisson
from tests import helpers
from tests.helpers import random
from tests.sparse_cases import (
    dense_solve,
    everything,
    fromdense,
    messy,
    operands_for,
    tridiagonal,
)

BACKENDS = tuple(dict.fromkeys([*helpers.BACKENDS, "xla"]))
FORMATS = ["csr", "coo"]
INEXACT = [np.float32, np.float64, np.complex64, np.complex128]


def agree(*args, **options):
    return helpers.agree(*args, backends=BACKENDS, **options)


def refuses(*args):
    return helpers.refuses(*args, backends=BACKENDS)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    format=st.sampled_from(FORMATS),
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    nnz=st.integers(0, 300),
    width=st.sampled_from([1, 3, 7, 8, 9, 32, 33, 70]),
    dtype=st.sampled_from(INEXACT),
    index=st.sampled_from([np.int32, np.int64]),
)
def test_agrees_with_scipy(format, shape, nnz, width, dtype, index):
    a = messy(format, shape, nnz, dtype, index, seed=nnz)
    # SciPy's own COO product turns a result of length 1 into a scalar.
    agree(everything, a, *operands_for(a, width), twin=lambda a, *xs: everything(a.tocsr(), *xs))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("shape", "nnz", "width"), [((3, 4), 0, 2), ((0, 4), 0, 2), ((3, 0), 0, 2), ((3, 4), 5, 0)]
)
def test_empty(format, shape, nnz, width):
    a = messy(format, shape, nnz)
    agree(everything, a, *operands_for(a, width))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_large_enough_for_threads(format):
    a = messy(format, (3000, 2500), 200_000)
    agree(lambda a, x, xs, y, ys: (a @ x, a @ xs, a.T @ y, a.T @ ys), a, *operands_for(a, 9))


@pytest.mark.parametrize("format", FORMATS)
def test_one_row_holds_everything_and_sums_accurately(format):
    a = scipy.sparse.csr_array(np.full((1, 500_000), 0.1, np.float32)).asformat(format)
    x = np.ones((500_000, 2), np.float32)
    for backend in helpers.BACKENDS:
        for result in mb.kernel(lambda a, x: (a @ x, a @ x[:, 0]), backend=backend)(a, x):
            np.testing.assert_allclose(result, 50_000, rtol=1e-4 if format == "csr" else 1e-2)


@pytest.mark.smoke
def test_unsorted_coordinates():
    a = scipy.sparse.coo_array(([1.0, 2, 3, 4], ([2, 0, 1, 0], [0, 1, 1, 2])))
    assert agree(lambda a, x: a @ x, a, np.array([1.0, 10, 100])).tolist() == [420, 30, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "dense"),
    [("f4", "f8"), ("f8", "c8"), ("c8", "f4"), ("i4", "i8"), ("u1", "f4"), ("?", "?")],
)
def test_promotion(data, dense):
    a = messy("csr", (6, 5), 14, np.dtype(data))
    agree(everything, a, *operands_for(a, dtype=dense))


def test_compute_dtype():
    a = scipy.sparse.csr_array(np.array([[1e8, 1, -1e8]], np.float32))
    for backend in BACKENDS:
        product = mb.kernel(lambda a, x: a.dot(x, compute_dtype=np.float64), backend=backend)
        result = product(a, np.ones(3, np.float32))
        assert (result.dtype, result.tolist()) == (np.float64, [1])
    with pytest.raises(mb.TraceError, match="in float64"):
        product(a, np.ones(3, complex))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["csc_array", "dia_array", "csr_matrix", "coo_matrix"])
def test_scipy_classes(name):
    a = getattr(scipy.sparse, name)(messy("csr", (5, 4), 9).toarray())
    agree(lambda a, x, y: (a @ x, y @ a, a.dot(x), a.T.toarray()), a, random(4, 2), random(3, 5))


def test_star_is_a_product_only_for_scipy_matrices():
    a = messy("csr", (4, 4), 9)
    agree(lambda a, x: (a * x, x * a), scipy.sparse.csr_matrix(a), random(4))
    refuses(mb.UnsupportedError, "only by a number", lambda a, x: a / x, a, random(4))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_methods(format):
    def methods(a, s):
        scaled = (-a * s).conj() / 4
        return scaled.toarray(), a.diagonal(), a.T.diagonal(), a.sum(), a.sum(0), a.sum(axis=1)

    agree(methods, messy(format, (6, 5), 20, np.complex128), 1.5)


def test_writing_the_data():
    def scale(a, x):
        before = a @ x
        a *= 2
        a.data[0] = 7
        return before, a @ x

    agree(scale, messy("csr", (6, 5), 12), random(5))


def test_indices_cannot_be_written():
    def corrupt(a):
        a.indices[0] = 99

    refuses(mb.TraceError, "indices of a sparse matrix", corrupt, messy("csr", (3, 3), 4))


def test_in_loops_containers_and_other_kernels():
    step = mb.kernel(lambda a, x: np.tanh(a @ x))

    def iterate(system):
        x = mb.var(system["x"])
        for _ in mb.range(3):
            x.value = step(system["a"], x.value)
        return x.value

    def twin(system):
        a = system["a"]
        return np.tanh(a @ np.tanh(a @ np.tanh(a @ system["x"])))

    agree(iterate, {"a": messy("csr", (6, 6), 20), "x": random(6, dtype=float)}, twin=twin)


def test_a_captured_matrix_is_a_constant():
    a = messy("csr", (5, 5), 12)
    agree(lambda x: (a @ x, x @ a.T, (a + a.T) @ x / (1 + a.diagonal() ** 2)), random(5))


def test_made_from_traced_arrays():
    a = messy("coo", (5, 4), 9)

    def product(data, row, col, x):
        return mb.sparse.COO((data, (row, col)), shape=(5, x.shape[0])) @ x

    agree(product, a.data, a.row.astype(np.uint8), a.col, random(4))


@pytest.mark.parametrize("backend", BACKENDS)
def test_dynamic_sizes(backend):
    def product(m, x):
        return mb.sparse.csr_fromdense(m, nnz=m.size) @ x

    specs = mb.spec(("m", "n"), float), mb.spec(("n", None), float)
    run = mb.kernel(product).compile(*specs, backend=backend)
    for rows, inner, width in [(3, 4, 5), (7, 2, 41)]:
        m, x = messy("csr", (rows, inner), 6).toarray(), random(inner, width, dtype=float)
        np.testing.assert_allclose(run(m, x), m @ x)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("dtype", "index", "spare"), [("f4", "i4", 0), ("c16", "i8", 3)])
def test_fromdense(format, dtype, index, spare):
    dense = messy("csr", (7, 9), 25, dtype).toarray()
    expected = scipy.sparse.csr_array(dense).asformat(format)

    def convert(m, x):
        a = fromdense(format)(m, nnz=expected.nnz + spare, index_dtype=index)
        return a, a @ x, a.T @ (a @ x), a.toarray()

    for backend in BACKENDS:
        x = random(9, dtype=dtype)
        a, y, z, again = mb.kernel(convert, backend=backend)(dense, x)
        assert type(a) is type(expected)
        for name in ("data", "row", "col") if format == "coo" else ("data", "indices", "indptr"):
            wanted = getattr(expected, name)
            np.testing.assert_array_equal(getattr(a, name)[: len(wanted)], wanted)
        np.testing.assert_array_equal(again, dense)
        np.testing.assert_allclose(y, dense @ x, rtol=1e-4)
        np.testing.assert_allclose(z, dense.T @ (dense @ x), rtol=1e-4)


def test_spare_room_in_csr_is_never_multiplied():
    def products(m, x):
        a = mb.sparse.csr_fromdense(m, nnz=5)
        return a @ x, a.T @ x

    agree(products, np.eye(2), np.array([np.inf, 1]), twin=lambda m, x: (x, x))


@pytest.mark.parametrize("format", FORMATS)
def test_fromdense_needs_room(format):
    convert = fromdense(format)
    refuses(mb.ShapeError, "3 nonzeros.*nnz=2", lambda m: convert(m, nnz=2), np.eye(3))


@pytest.mark.parametrize(
    ("format", "name", "at", "value", "error", "words"),
    [
        ("csr", "indices", 1, 2, mb.BoundsError, "column index 2 "),
        ("csr", "indices", 0, -1, mb.BoundsError, "column index -1 "),
        ("csr", "indptr", 0, 1, mb.ShapeError, "goes from 1 to 2"),
        ("csr", "indptr", 2, 2**30, mb.ShapeError, "at most the 2 entries"),
        ("csr", "indptr", 1, 2**30, mb.ShapeError, "never decrease"),
        ("csr", "indptr", 1, -5, mb.ShapeError, "never decrease"),
        ("coo", "row", 1, 2**30, mb.BoundsError, "row index"),
        ("coo", "col", 0, 2, mb.BoundsError, "column index 2 "),
    ],
)
def test_broken_matrices(format, name, at, value, error, words):
    a = scipy.sparse.eye_array(2, format=format)
    getattr(a, name)[at] = value
    for backend in BACKENDS:
        with pytest.raises(error, match=words):
            mb.kernel(everything, backend=backend)(a, *operands_for(a))


def test_arrays_of_the_wrong_length():
    a = scipy.sparse.eye_array(3, format="csr")
    a.indptr = a.indptr[:-1]
    with pytest.raises(mb.ShapeError, match="indptr has length 3, but should have 4"):
        mb.kernel(lambda a: a.toarray())(a)


def test_refusals():
    a = messy("csr", (3, 4), 5)
    refuses(mb.ShapeError, "inner sizes 4 and 3", lambda a, x: a @ x, a, random(3))
    refuses(mb.UnsupportedError, "two sparse", lambda a: a @ a.T, a)
    refuses(mb.UnsupportedError, "toarray", lambda a: a + 1, a)
    refuses(mb.UnsupportedError, "toarray", lambda a: a.tolil(), a)
    refuses(mb.TraceError, "shape=", lambda x: mb.sparse.CSR(x), random(3))


@pytest.mark.parametrize("dtype", INEXACT)
@pytest.mark.parametrize(("n", "width"), [(1, ()), (2, (3,)), (37, (9,))])
def test_gtsv(dtype, n, width):
    agree(mb.sparse.gtsv, *tridiagonal(n, width, dtype), twin=dense_solve)


def test_gtsv_takes_short_diagonals_and_ignores_the_corners_of_long_ones():
    dl, d, du, b = tridiagonal(6, (), np.float64)
    dl[0] = du[-1] = np.nan
    agree(mb.sparse.gtsv, dl, d, du, b, twin=dense_solve)
    agree(
        lambda dl, d, du, b: mb.sparse.gtsv(dl[1:], d, du[:-1], b), dl, d, du, b, twin=dense_solve
    )


def test_gtsv_refusals():
    def solve(d, b):
        return mb.sparse.gtsv(d, d, d, b)

    refuses(np.linalg.LinAlgError, "singular", solve, np.ones(2), np.ones(2))
    refuses(
        mb.ShapeError, "length 2 and a right-hand side of length 3", solve, np.ones(2), np.ones(3)
    )


def test_a_new_pattern_does_not_recompile():
    traces = []

    @mb.kernel
    def product(a, x):
        traces.append(a)
        return a @ x

    x = random(10)[::2]
    for nnz in (7, 0, 19):
        a = messy("csr", (6, 5), nnz)
        np.testing.assert_allclose(product(a, x), a @ x)
    assert len(traces) == 1


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_the_poisson_example(backend, capsys):
    poisson.main(backend, n=12)
    assert "144 unknowns" in capsys.readouterr().out


def test_matrices_pass_through_jax():
    jax = pytest.importorskip("jax")
    a = messy("csr", (4, 3), 6, np.float32)
    flipped = jax.jit(lambda a: a.T)(mb.sparse.CSR(a))
    np.testing.assert_array_equal(flipped.toarray(), a.T.toarray())


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_a_returned_matrix_is_scipys(format):
    a = messy("csr", (4, 6), 9).asformat(format)
    scaled, flipped = agree(lambda a, w: (a * w[0], a.T), a, random(2, dtype=float))
    assert (type(scaled), type(flipped)) == (type(a), type(a.T))


def test_compiled_from_specs():
    entries = [mb.spec(("nnz",), dtype) for dtype in (float, np.int32)]
    like = mb.sparse.CSR((*entries, mb.spec((5,), np.int32)), shape=(4, 6))
    run = mb.kernel(lambda a: a.toarray()).compile(like)
    a = messy("csr", (4, 6), 9)
    np.testing.assert_array_equal(run(a), a.toarray())
    with pytest.raises(mb.ModelBuilderError, match=r"csr.*\(4, 6\)|arranged differently"):
        run(messy("csr", (4, 7), 9))


def test_products_inside_a_parallel_loop():
    def each_row(a, xs):
        out = np.zeros_like(xs)
        for i in mb.prange(xs.shape[0]):
            out[i] = a.T @ (a @ xs[i])
        return out

    a, xs = messy("csr", (300, 200), 20_000), random(4, 200, dtype=float)
    agree(each_row, a, xs, twin=lambda a, xs: (a.T @ (a @ xs.T)).T)


def test_gradient_with_respect_to_the_entries():
    jax = pytest.importorskip("jax")
    a, x = messy("coo", (4, 3), 6, np.float32), random(3)
    total = mb.kernel(lambda a, x: (a @ x).sum())
    gradient = jax.grad(lambda data: total(mb.sparse.COO((data, a.coords), a.shape), x))(a.data)
    np.testing.assert_allclose(gradient, x[a.col])
