"""The functions that GPUs have no libm for, and those of complex numbers."""

import numpy as np
import pytest
import scipy.special

import modelbuilder as mb
from tests.backends.gpu.helpers import on_each, options_of
from tests.helpers import random

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 2, 3, -3, 10, 1e-3, 41.5, np.inf, -np.inf, np.nan]


def compare(backends, functions, *inputs, rtol, atol=0):
    found = mb.kernel(lambda *xs: [f(*xs) for f in functions], **options_of(backends))(*inputs)
    with np.errstate(all="ignore"):
        for function, result in zip(functions, found, strict=True):
            np.testing.assert_allclose(result, function(*inputs), rtol, atol, err_msg=str(function))


@pytest.mark.slow
@on_each
def test_functions_of_float64(backends):
    x = np.array([*SPECIAL, *random(40, dtype="f8"), *np.geomspace(1e-200, 700, 30), -700, 1e9])
    names = "exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan sinh cosh tanh"
    names += " arcsin arccos arctan arcsinh arccosh arctanh"
    functions = [*map(vars(np).get, names.split()), scipy.special.erf, scipy.special.erfc]
    compare(backends, functions, x, rtol=1e-13, atol=1e-300)


@on_each
@pytest.mark.parametrize(("dtype", "atol"), [("f4", 1e-6), ("f8", 1e-15)])
def test_huge_angles(backends, dtype, atol):
    x = np.geomspace(2.0**18, np.finfo(dtype).max / 2, 90).astype(dtype) * np.resize(
        np.int8([1, -1]), 90
    )
    compare(backends, [np.sin, np.cos], x, rtol=0, atol=atol)


@on_each
def test_powers_and_remainders(backends):
    a, b = (x.ravel() for x in np.meshgrid(*[[*SPECIAL, 1e100, -300.5]] * 2))
    compare(backends, [np.power, np.arctan2], a, b, rtol=1e-13, atol=1e-300)
    compare(backends, [np.fmod], a, b, rtol=0)
    compare(backends, [np.power], np.array([10.0, 3, -7]), np.array([22.0, 30, 5]), rtol=0)
    compare(backends, [np.power], np.float32([10, 5, -3]), np.float32([3, 2, 15]), rtol=0)


@pytest.mark.parametrize("backends", ["vulkan", "hardware"], indirect=True)
@pytest.mark.parametrize(("dtype", "count"), [("f4", 11), ("f8", 23)])
def test_logarithms_of_powers_of_ten_are_whole(backends, dtype, count):
    powers = np.array([10**n for n in range(count)], dtype)
    found = mb.kernel(lambda x: np.log10(x), **options_of(backends))(powers)
    assert found.tolist() == list(range(count))


@on_each
def test_float64_is_rounded_once_to_float16(backends):
    x = np.array([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, 2**-25 + 2**-60, 1e300, 1e-300])
    compare(backends, [lambda x: x.astype("f2")], np.array([*x, *-x, *SPECIAL]), rtol=0)


@pytest.mark.slow
@on_each
@pytest.mark.parametrize(("dtype", "rtol"), [("c8", 3e-5), ("c16", 1e-13)])
def test_complex_functions(backends, dtype, rtol):
    z = np.array([*random(30, dtype=dtype), 1, -4, 2j, -3j, 30 + 1j, complex(-1, -0.0)], dtype)
    functions = [np.exp, np.expm1, np.log, np.sqrt, np.sin, np.cos, np.tan, np.tanh, np.abs]
    compare(backends, functions, z, rtol=rtol, atol=rtol / 10)
    exponents = np.resize(np.array([2, -3, 0, 0.5, 1 + 1j], dtype), z.shape)
    compare(backends, [np.power, np.divide], z, exponents + (exponents == 0) * 7, rtol=rtol)


@on_each
def test_the_bits_of_float16(backends):
    bits = np.array([0, 1, 0x3FF, 0x400, 0x3C00, 0x7BFF, 0x7C00, 0x8000, 0x8001, 0xFC00], "u2")
    function = lambda n, x: (n.view("f2").astype("f8"), x.view("u2"))  # noqa: E731
    found = mb.kernel(function, **options_of(backends))(bits, bits.view("f2"))
    assert [x.tobytes() for x in found] == [x.tobytes() for x in function(bits, bits.view("f2"))]
