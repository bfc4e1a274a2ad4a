"""Every scalar operation on the device, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import modelbuilder as mb
from tests.backends.vulkan.helpers import build, elementwise

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
FLOATS = ["f2", ml_dtypes.bfloat16, "f4", "f8"]
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -2, 3, -7, 100, np.inf, -np.inf, np.nan]
COMPARISONS = [np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal]


def pairs(values):
    return [x.ravel() for x in np.meshgrid(values, values)]


def integers(dtype):
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, 8, 31, 33, 64, 100, -1, -2, -7]).astype(dtype)
    rest = np.random.default_rng(0).integers(info.min, info.max, 5, dtype)
    return np.concatenate([small, rest, np.array([info.min, info.max], dtype)])


def exactly(functions, *inputs):
    results = elementwise(lambda *xs: [f(*xs) for f in functions], *inputs)
    for function, found, expected in zip(functions, *results, strict=True):
        wide = found.dtype if found.dtype.kind in "biu" else float
        np.testing.assert_array_equal(found.astype(wide), expected.astype(wide), str(function))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    functions = [
        np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.fmod, np.maximum,
        np.minimum, np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift,
        *COMPARISONS, lambda a, b: abs(a) > b, lambda a, b: -a < ~b, lambda a, b: a ** (b & 7),
        lambda a, b: (a * b) // 3,
    ]  # fmt: skip
    exactly(functions, *pairs(integers(dtype)))


@pytest.mark.parametrize("dtype", ["i4", "u4"])
def test_widened_integers_against_constants(dtype):
    functions = [
        lambda x, f=f, n=n: f(x.astype("i8"), n) for f in COMPARISONS for n in (-2, 7, 2**31)
    ]
    functions += [lambda x, f=f: f(x.astype("u8"), 7) for f in COMPARISONS]
    exactly(functions, integers(dtype))


def test_bools():
    functions = [np.add, np.multiply, np.logical_xor, np.maximum, np.minimum, *COMPARISONS]
    exactly([*functions, lambda a, b: np.where(a, b, ~b)], *pairs([False, True]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(dtype):
    functions = [
        np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, np.copysign,
        np.fmod, np.remainder, np.floor_divide, *COMPARISONS,
    ]  # fmt: skip
    values = np.array([*SPECIAL, 0.1, 6e4, 1234.5], dtype)
    exactly(functions, *pairs(values))
    unary = [np.floor, np.ceil, np.trunc, np.rint, np.sign, np.isnan, np.isinf, np.isfinite]
    exactly([*unary, np.signbit, abs, np.negative], values)


@pytest.mark.parametrize("source", ["?", *INTEGERS, *FLOATS])
def test_casts(source):
    if source in FLOATS:
        values = np.array([0, 0.1, 1e-6, 3e-8, 0.99, 1.00390625, 1.00048828125, 100.7, 127], source)
    else:
        values = np.array([False, True]) if source == "?" else integers(source)
    exactly([lambda x, to=to: x.astype(to) for to in ["?", *INTEGERS, *FLOATS]], values)


def test_elementary_functions():
    functions = [
        np.sqrt, np.cbrt, np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sinh,
        np.cosh, np.tanh, np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh,
        scipy.special.erf, scipy.special.erfc, scipy.special.expit,
    ]  # fmt: skip
    sizes = np.concatenate([np.logspace(-30, 30, 600), np.linspace(0, 3, 600), np.arange(130)])
    x = np.concatenate([SPECIAL, sizes, -sizes]).astype("f4")
    results = elementwise(lambda x: [f(x) for f in functions], x)
    for function, found, expected in zip(functions, *results, strict=True):
        np.testing.assert_allclose(found, expected, 2e-5, 1e-37, err_msg=str(function))


def test_trigonometry():
    x = np.concatenate([SPECIAL, np.linspace(-100, 100, 999), np.logspace(-30, 0, 31)]).astype("f4")
    found, expected = elementwise(lambda x: [np.sin(x), np.cos(x), np.tan(x / 100)], x)
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)


def test_functions_of_two_floats():
    functions = [np.power, np.arctan2, np.hypot, np.logaddexp, np.divide]
    inputs = pairs(np.array([*SPECIAL, 0.01, 1.001, 17.3], "f4"))
    results = elementwise(lambda a, b: [f(a, b) for f in functions], *inputs)
    for function, found, expected in zip(functions, *results, strict=True):
        np.testing.assert_allclose(found, expected, 2e-5, 1e-37, err_msg=str(function))


@pytest.mark.parametrize(
    ("work", "match"),
    [
        (lambda x: mb.print(x[0]), "mb.print"),
        (lambda x: np.linalg.cholesky(x[:, None]), "mb.lapack.potrf"),
    ],
)
def test_what_the_device_lacks_is_refused_at_its_line(work, match):
    def body(x):
        if (result := work(x)) is not None:
            x[0] = np.sum(result)

    with pytest.raises(mb.UnsupportedError, match=match) as caught:
        mb.ModelRunner(build(body, np.ones(1)), "vulkan").compile()
    assert caught.value.where == (__file__, work.__code__.co_firstlineno)
