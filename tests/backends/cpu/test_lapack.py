"""The generated code for small matrices agrees with LAPACK, and LAPACK is called with care."""

import ctypes
import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg.cython_lapack

import modelbuilder as mb
from modelbuilder import lapack
from modelbuilder.backends.cpu.calling import linking
from tests.matrices import PRECISIONS, general, one_triangle, positive

COUNTS = (0, 1, 7, 8, 9, 33, 700)
# Both the unrolled and the looped form, with every remainder of the transposition.
SIZES = pytest.mark.parametrize(
    ("n", "dtype"), list(zip([4, 7, 3, 1, 15, 32, 9, 6], PRECISIONS * 2, strict=True))
)


def generated(function, *arrays, **options):
    """`function` for any size of batch, checked to call no LAPACK."""
    specs = [mb.spec(("batch", *a.shape[1:]), a.dtype) for a in arrays]
    kernel = mb.kernel(function, **options)
    assert linking.SET_THREADS not in kernel.lower(*specs)
    return kernel.compile(*specs)


def assert_matches_lapack(function, *arrays, **options):
    run = generated(function, *arrays, **options)
    expected = function(*arrays)  # outside a kernel, these run SciPy's LAPACK
    tolerance = 2000 * np.finfo(arrays[0].dtype).eps
    for count in COUNTS:
        for found, wanted in zip(run(*(a[:count] for a in arrays)), expected, strict=True):
            np.testing.assert_allclose(found, wanted[:count], tolerance, tolerance, strict=True)
    return expected


@SIZES
def test_cholesky_and_its_failures(n, dtype):
    a = positive(700, n, n, dtype=dtype)
    a[1, 0, 0], a[6, -1, -1], a[8, n // 2, n // 2], a[30] = -1, 0, np.nan, 0
    lower = n % 2 == 1
    _, info = assert_matches_lapack(lambda a: lapack.potrf(a, lower=lower), one_triangle(a, lower))
    assert info[[1, 6, 8, 30]].tolist() == [1, n, n // 2 + 1, 1] and np.count_nonzero(info) == 4


@SIZES
def test_solve_and_its_failures(n, dtype):
    a, b = general(700, n, n, dtype=dtype, condition=10), general(700, n, 1 + n % 3, dtype=dtype)
    a[3] = np.eye(n)[::-1]  # every diagonal pivot would be wrong
    run = generated(lambda a, b: np.linalg.solve(a, b), a, b)
    tolerance = 2000 * np.finfo(dtype).eps
    for count in COUNTS:
        expected = np.linalg.solve(a[:count], b[:count])
        np.testing.assert_allclose(run(a[:count], b[:count]), expected, tolerance, tolerance)
    for index, part in [(699, np.s_[:, -1]), (41, np.s_[0]), (0, np.s_[:])]:
        a[index][part] = 0
        with pytest.raises(np.linalg.LinAlgError, match=f"batch index {index} is singular"):
            run(a, b)


@pytest.mark.parametrize(
    ("m", "n", "dtype"), [(5, 5, "f4"), (3, 6, "c16"), (14, 9, "f8"), (8, 8, "c16")]
)
def test_lu_has_lapacks_pivots_and_info(m, n, dtype):
    a = general(700, m, n, dtype=dtype)
    a[2, :, 1], a[5], a[8] = 0, 0, 1
    *_, info = assert_matches_lapack(lambda a: lapack.getrf(a), a)
    assert info[[2, 5, 8]].tolist() == [2, 1, 2]


@pytest.mark.parametrize(("n", "dtype"), [(2, np.complex64), (11, np.float64)])
def test_every_form_of_triangular_solve(n, dtype):
    def function(upper, lower, b):
        return [
            lapack.trsm(
                1, lower if low else upper, b if left else b.mT, left_side=left, lower=low,
                trans_a=trans, conj_a=left ^ low, diag=low ^ trans,
            )
            for left, low, trans in itertools.product([False, True], repeat=3)
        ]  # fmt: skip

    a = positive(700, n, n, dtype=dtype)
    b = general(700, n, n - 1, dtype=dtype)
    assert_matches_lapack(function, one_triangle(a, False), one_triangle(a, True), b)


@pytest.mark.smoke
@pytest.mark.parametrize("width", [128, 512])
def test_other_vector_widths(width):
    def function(a):
        return *lapack.potrf(a), *lapack.getrf(a)

    a = positive(700, 3, 3, dtype=np.float32)
    assert_matches_lapack(function, a, schedule=mb.Schedule(vector_width=width))


@pytest.mark.parametrize(
    "shapes", [(("n", 3), (3, 3)), ((3, "n"), (3, 3)), (("n", "n"), (3, 3)), ((3, 3), ("n", 3))]
)
def test_a_side_that_only_another_operand_knows(shapes):
    def function(a, b):
        return np.linalg.solve(a, b), lapack.trsm(1, a, b), lapack.trsm(1, a, b, left_side=True)

    a, b = positive(3, 3, dtype=float), general(3, 3, dtype=float)
    run = mb.kernel(function).compile(*(mb.spec(shape, float) for shape in shapes))
    np.testing.assert_allclose(run(a, b), function(a, b), 1e-12)


def test_no_result_is_stored_as_a_vector_of_one_lane():
    a = positive(2, 2)
    text = mb.kernel(lambda a: np.linalg.solve(a, a) + 1).lower(a, stage="loops")
    assert "llvm.store" in text and not re.search(r"llvm.store.*vector<1x", text)


def test_tiny_and_huge_pivots():
    scales = np.float32([1e-38, 1e-20, 1e20, 1e37])[:, None, None]
    a = positive(4, 3, 3, dtype=np.float32) * scales
    x, root = generated(lambda a: (np.linalg.solve(a, a), np.linalg.cholesky(a)), a)(a)
    np.testing.assert_allclose(x, np.broadcast_to(np.eye(3), x.shape), atol=1e-4)
    np.testing.assert_allclose(root, np.linalg.cholesky(a), rtol=1e-3)


@pytest.mark.smoke
def test_lapack_is_called_by_its_own_names():
    text = mb.kernel(lambda a: np.linalg.eigh(a)).lower(general(3, 3, dtype=np.complex64))
    assert "@cheevd_(" in text


@pytest.fixture
def blas_threads():
    """Gives OpenBLAS three threads, and yields a function that counts them."""
    if "openblas" not in scipy.show_config("dicts")["Build Dependencies"]["lapack"]["name"]:
        pytest.skip("SciPy's LAPACK is not OpenBLAS")
    get = ctypes.CFUNCTYPE(ctypes.c_int)(linking.address_of(linking.GET_THREADS))
    put = ctypes.CFUNCTYPE(None, ctypes.c_int)(linking.address_of(linking.SET_THREADS))
    original, ours = get(), mb.get_num_threads()
    put(3)
    mb.set_num_threads(2)
    yield get
    mb.set_num_threads(ours)
    put(original)


def spy_on_potrf(monkeypatch, function):
    """Links kernels to `function` instead."""
    spy, find = ctypes.CFUNCTYPE(None)(function), linking.address_of

    def resolve(name):
        return ctypes.cast(spy, ctypes.c_void_p).value if name == "dpotrf_" else find(name)

    monkeypatch.setattr(linking, "address_of", resolve)


def test_only_one_pool_works_at_a_time(blas_threads, monkeypatch):
    seen = []
    spy_on_potrf(monkeypatch, lambda: seen.append(blas_threads()))
    run = mb.kernel(lambda a: lapack.potrf(a)).compile(mb.spec((None, "n", "n"), float))
    for shape, expected in [((1, 300, 300), [2]), ((3, 300, 300), [1] * 3), ((1, 50, 50), [1])]:
        seen.clear()
        run(np.zeros(shape))
        assert seen == expected and blas_threads() == 3


def test_concurrent_callers_leave_lapacks_threads_as_they_were(blas_threads):
    a = positive(6, 40, 40)
    run = mb.kernel(lambda a: np.linalg.eigvalsh(a)).compile(a)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [a] * 40))
    np.testing.assert_allclose(results, [np.linalg.eigvalsh(a)] * 40)
    assert blas_threads() == 3


def all_at_once(a):
    return lapack.potrf(a)


def one_by_one(a):
    for i in mb.prange(len(a)):
        a[i] = lapack.potrf(a[i])[0]


@pytest.mark.parametrize("function", [all_at_once, one_by_one])
def test_no_more_threads_call_lapack_than_it_was_built_for(function, monkeypatch):
    callers = set()
    spy_on_potrf(monkeypatch, lambda: callers.add(threading.get_ident()) or time.sleep(0.01))
    ours = mb.get_num_threads()
    mb.set_num_threads(100)
    try:
        mb.kernel(function)(np.zeros((400, 40, 40)))
    finally:
        mb.set_num_threads(ours)
    assert 1 < len(callers) <= 64
