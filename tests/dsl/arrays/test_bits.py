"""Results that depend on single bits: byte order, the sign of zero, and NaN as an integer."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random, refuses

SWAPPED = np.dtype("f4").newbyteorder()
X, TABLE = random(4), random(4).astype(SWAPPED)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.view("u4"), lambda x: x[::-1].copy().view("i4"), lambda x: x.view("f4")],
)
def test_the_bits_of_an_argument_need_native_byte_order(function):
    agree(function, X)
    with pytest.raises(mb.ShapeError, match="native byte order"):
        mb.kernel(function)(X.astype(SWAPPED))


def test_computed_bits_do_not():
    agree(lambda x: ((x * 2).view("u4"), x[0].view("u4"), x.view() + 1), X.astype(SWAPPED))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(SWAPPED),
        lambda x: x.astype(SWAPPED).view("u4"),
        lambda x: (x * 2).astype(SWAPPED).view("u4"),
        lambda x: mb.asarray(TABLE).view("u4"),
        lambda x: mb.ones(4, SWAPPED).view("u4"),
    ],
)
def test_the_bits_of_a_swapped_array_are_refused(function):
    refuses(mb.UnsupportedError, "ndarray.view", function, X)


@pytest.mark.parametrize("exponent", [0.5, np.float64(0.5), 1.5])
def test_a_half_power_is_a_square_root(exponent):
    agree(lambda x, p: (x**p, np.signbit(x[1:] ** p)), np.array([-np.inf, -0.0, 0, 4]), exponent)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8"])
@pytest.mark.parametrize("key", [0, slice(None), [1]])
@pytest.mark.parametrize("value", [np.nan, np.inf, 2.0**63, -(2.0**63), -128.9, -0.5, 127.9, 256.0])
def test_a_float_is_stored_as_an_integer_only_if_it_fits(dtype, key, value):
    def store(ints, x):
        ints[key] = x

    mb.testing.check(store, np.zeros(2, dtype), value, backends="interpreter")


def test_nor_is_a_numpy_nan():
    def store(ints, x):
        ints[0] = x[0]

    refuses(ValueError, "NaN to integer", store, np.zeros(2, int), np.float32([np.nan]))


@pytest.mark.parametrize("dtype", ["?", "u1", "f4", "c8"])
def test_a_python_complex_does_not_lose_its_imaginary_part(dtype):
    def store(x, z):
        x[1:] = z

    mb.testing.check(store, np.zeros(2, dtype), 2 + 1j, backends="interpreter")
