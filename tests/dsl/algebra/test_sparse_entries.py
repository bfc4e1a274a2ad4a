"""Elementwise arithmetic on sparse matrices, whose entries repeat and come in any order."""

import numpy as np
import pytest
from scipy import sparse

import modelbuilder as mb
from tests.helpers import agree, random, refuses


def matrix(format, count, dtype, seed=0):
    rng = np.random.default_rng(seed)
    rows, columns = np.sort(rng.integers(0, 4, count)), rng.integers(0, 4, count)
    data = rng.choice([-2, 0, 1, 2, 100.5], count).astype(dtype)
    if format == "coo":
        return sparse.coo_array((data, (rng.permutation(rows), columns)), (4, 4))
    return getattr(sparse, f"{format}_array")(
        (data, columns, np.searchsorted(rows, range(5))), (4, 4)
    )


def arithmetic(a, b, x):
    return (
        a.copy().sum(), abs(a.copy()), a.mean(), a.mean(0), a.multiply(x), a * x[0], a.multiply(b),
        a + b.T, a - x, x + a, a.astype(np.uint8) @ x, (a + b) @ x, sum([a, a]),
    )  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "count", "dtype"),
    [("csr", 14, float), ("csc", 14, np.int8), ("coo", 14, bool), ("csr", 0, np.float32)],
)
def test_against_scipy(format, count, dtype):
    x = random(4, 4, dtype=float)
    a, b = matrix(format, count, dtype), matrix("csr", 9, dtype, seed=1)
    agree(arithmetic, a, b, x, backends=["interpreter"])


@pytest.mark.slow
def test_compiled():
    a, b = matrix("csr", 14, float), matrix("coo", 9, float, seed=1)
    agree(lambda a, b: (a + b, abs(b.copy())), a, b)


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_a_sum_is_stored_as_scipys_is(format):
    a, b = matrix(format, 12, float), matrix("coo", 12, float, seed=1)
    b.data[0] = np.nan
    found, wanted = mb.kernel(lambda a, b: a - b, backend="interpreter")(a, b), a - b
    wanted.sort_indices()
    assert type(found) is type(wanted)
    for name in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(found, name), getattr(wanted, name))


def test_the_padding_of_a_matrix_is_ignored():
    def padded(x):
        a = mb.sparse.csr_fromdense(x, nnz=6)
        return (a + a).toarray(), a.multiply(np.array([2, 2])).toarray(), abs(a).toarray()

    x = np.array([[1.0, 0], [-2, 3]])
    agree(padded, x, twin=lambda x: (2 * x, 2 * x, abs(x)), backends=["interpreter"])


def test_shapes_must_match():
    a = matrix("csr", 3, float)
    refuses(mb.ShapeError, "sizes 4 and 3", lambda a, b: a + b, a, a[:3], backends=["interpreter"])
