"""Each ufunc and cast gives NumPy's values from a TPU's 32-bit registers."""

import itertools

import ml_dtypes
import numpy as np
import pytest

FLOATS = [0, -0.0, 1e-20, 3e-4, 0.3, 0.5, 0.999, 1, 1.5, 2.5, 7, 88, 1e6, 1e30, np.inf, np.nan]
UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp exp2 expm1 floor
isfinite isnan log log10 log1p log2 negative reciprocal rint sign signbit sin sinh sqrt tan tanh
trunc"""
COMPARISONS = "equal greater greater_equal less less_equal not_equal maximum minimum"
BINARY = f"{COMPARISONS} add subtract multiply floor_divide remainder"
ON_INTEGERS = f"{BINARY} bitwise_and bitwise_or bitwise_xor fmod left_shift right_shift"
ON_FLOATS = f"{BINARY} arctan2 copysign divide fmax fmin hypot logaddexp power"


def edges(dtype):
    if dtype == np.float32:
        return np.array([*FLOATS, *(-x for x in FLOATS)], dtype)
    powers = [0, 1, 2, 5, 7, 15, 16, 31, 32, 33, 53, 63]
    values = {sign * 2**power + step for power in powers for sign in (1, -1) for step in (-1, 0, 1)}
    return np.array([value % 2**64 for value in sorted(values)], np.uint64).astype(dtype)


def test_functions_of_one_float(on_tpu):
    def kernel(x):
        return {name: getattr(np, name)(x) for name in UNARY.split()}

    on_tpu(kernel, edges(np.float32), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", ["f4", "i1", "u1", "i4", "u4", "i8", "u8"])
def test_functions_of_two(on_tpu, dtype):
    names = (ON_FLOATS if dtype == "f4" else ON_INTEGERS).split()
    x = edges(np.dtype(dtype))
    on_tpu(lambda a, b: {name: getattr(np, name)(a, b) for name in names}, x[:, None], x)


@pytest.mark.parametrize("dtype", ["i2", "i4", "i8", "u4"])
def test_integer_powers_and_constants(on_tpu, dtype):
    def kernel(x, n):
        return x**n, abs(x), -x, ~x, x // 7, x % 8, x >> 3, x << 9, np.clip(x, 2, 300) * 1000

    on_tpu(kernel, edges(np.dtype(dtype))[:, None], np.arange(0, 70, 9).astype(dtype))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u4", "i8", "u8"])
def test_casts_from_integers(on_tpu, dtype):
    targets = ["?", "i1", "u1", "i4", "u4", "i8", "f4"]
    on_tpu(lambda x: [x.astype(t) for t in targets], edges(np.dtype(dtype)), rtol=0, atol=0)


def test_casts_from_floats(on_tpu):
    sizes = itertools.product([0.7, 1, 100.5, 3e4], [1, -1])
    x = np.array([size * sign for size, sign in sizes], np.float32)

    def kernel(x):
        narrow = x.astype(ml_dtypes.bfloat16)
        return x.astype("i2"), x.astype("i4"), (x * 1e12).astype("i8"), narrow * narrow + narrow

    on_tpu(kernel, x, rtol=0, atol=0)
