"""Inputs that broke other kernel compilers."""

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, random, refuses


def both_ways(function, *args):
    """The result, which must be the same for arguments as for constants."""
    found = agree(function, *args)
    np.testing.assert_array_equal(agree(lambda: function(*map(np.array, args))), found, strict=True)
    return np.asarray(found).tolist()


@pytest.mark.smoke
def test_floor_division():
    found = both_ways(lambda a, b: (a // b, a % b), np.array([-7, 7, -7]), np.array([2, -2, -2]))
    assert found == [[-4, -4, 3], [1, -1, -1]]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_division_does_not_trap(dtype):
    low = np.iinfo(dtype).min
    a, b = np.array([7, -7, low], dtype), np.array([0, 0, -1], dtype)
    assert both_ways(lambda a, b: (a // b, a % b), a, b) == [[0, 0, low], [0, 0, 0]]
    assert both_ways(lambda a: (a // 0, a % 0, a // -1), a)[2] == [-7, 7, low]


def test_offsets_past_two_to_the_31(tmp_path):
    huge = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(40_000, 60_000))

    @mb.kernel
    def mark(a, i, j):
        a[-1, -1] += 1
        a[i, j] += 2

    mark(huge, 39_999, 59_999)
    huge.flush()
    assert huge[-1, -3:].tolist() == [0, 0, 3]
    assert huge.reshape(-1)[huge.size - 1 - 2**31] == 0
    assert (tmp_path / "sparse").stat().st_blocks * 512 < 2**26  # the rest was never written


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_past_the_end_does_not_reach_the_next_row(backend):
    a = np.zeros((4, 2))
    for put in (lambda a, j: a.__setitem__((0, j), 1), lambda a, j: a.__setitem__((0, 2), 1)):
        with pytest.raises(IndexError):
            mb.kernel(put, backend=backend)(a, 2)
    assert not a.any()


def test_python_scalars_are_weak():
    results = agree(lambda x, s, n: (x * 0.1, x**2, x * s, x**n), random(3), 0.1, 2)
    assert {x.dtype for x in results} == {np.dtype(np.float32)}


def test_constants_are_not_narrowed():
    assert both_ways(lambda x: (x + 0.1, x + 1 + 1e40), np.zeros(1)) == [[0.1], [1e40]]
    assert agree(lambda x, s: x + s, np.zeros(1), 0.1) == 0.1


@pytest.mark.parametrize("size", [3, 67])
def test_nan_in_every_lane_of_a_reduction(size):
    def extremes(x):
        return x.max(1), x.min(1), x.argmax(1), x.argmin(1), x.max(0), x.argmax(0)

    x = np.where(np.eye(size), np.float32("nan"), np.arange(size, dtype=np.float32))
    largest, smallest, at, *_ = both_ways(extremes, x)
    assert np.isnan([largest, smallest]).all()
    assert at == list(range(size))


def test_tanh_saturates():
    assert both_ways(lambda x: np.tanh(x), np.float32([60, -60, 1e4])) == [1, -1, 1]


def test_a_negative_base():
    assert both_ways(lambda x, y: x**y, np.float32([-2, -2]), np.float32([3, 2])) == [-8, 4]
    assert both_ways(lambda x: (x**3.0, x**7.0), np.float32([-2])) == [[-8], [-128]]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_in_float32(dtype):
    def totals(x):
        return x.sum(), np.ones_like(x).sum(), np.dot(x, x), x.cumsum()[-1], x.mean()

    agree(totals, np.ones(4096, dtype), twin=lambda x: tuple(np.array([4096] * 4 + [1], dtype)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_strided_output(backend):
    a = np.zeros((3, 3))
    mb.kernel(lambda column: column.fill(7), backend=backend)(a[:, 1])
    assert a.tolist() == [[0, 7, 0]] * 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_read_only_array(backend):
    frozen, plain = np.arange(3.0), np.zeros(3)
    frozen.flags.writeable = False
    add = mb.kernel(lambda out, x: np.add(x, 1, out=out), backend=backend)
    assert add(plain, frozen).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):
        add(frozen, plain)
    assert frozen.tolist() == [0, 1, 2]


def test_empty_operands():
    assert both_ways(lambda a, b: a @ b, np.zeros((3, 0)), np.zeros(0)) == [0, 0, 0]
    assert both_ways(lambda a: np.linalg.inv(a), np.zeros((0, 0))) == []


def test_a_kernel_factory_is_not_served_a_stale_kernel():
    def scaled(scale):
        return lambda x: x * scale

    assert [agree(scaled(scale), np.ones(1)) for scale in (2, 3)] == [2, 3]


def test_and_on_arrays_suggests_a_reduction():
    error = refuses(mb.ShapeError, r"\.all\(\)", lambda x: x > 0 and x < 5, np.ones(2))
    assert "x > 0 and x < 5" in str(error)
