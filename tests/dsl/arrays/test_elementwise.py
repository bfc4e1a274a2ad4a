"""Operators, ufuncs, promotion and casts."""

import copy
import operator

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import modelbuilder as mb
from modelbuilder.ir import dtypes, scalar_ops
from modelbuilder.testing.strategies import extremes
from tests.helpers import agree, random, refuses

UFUNCS = sorted(
    {getattr(np, name, None) or getattr(scipy.special, name) for name in scalar_ops.RULES},
    key=lambda ufunc: ufunc.__name__,
)
OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()
# NumPy's own results at the limits of these depend on the machine, or are not the nearest.
ORDINARY_ONLY = {"reciprocal", "expit", "log_expit", "logaddexp2"}


def awkward(dtype):
    dtype = np.dtype(dtype)
    limits = [] if dtype.kind == "c" else extremes(dtype)
    return np.concatenate([np.array(limits, dtype), random(5, dtype=dtype)])


def takes(ufunc, x):
    try:
        with np.errstate(all="ignore"):
            ufunc(*[x] * ufunc.nin)
        mb.kernel(lambda x: ufunc(*[x] * ufunc.nin)).mlir(x)
    except (TypeError, ValueError):  # NumPy refuses it too
        return False
    except mb.UnsupportedError:
        assert x.dtype.kind == "c"
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i4", "u8", "i8", "f2", "f4", "f8", "c8"])
def test_every_ufunc_on_awkward_values(dtype):
    x = awkward(dtype)
    if x.dtype.kind == "f":  # results may flush subnormals, so a later step must not see one
        x = x[~((x != 0) & (abs(x) < np.finfo(dtype).tiny))]
    special = np.isfinite(x) & (abs(x.astype(complex)) < 20) & (abs(x.astype(complex)) > 0.1)
    usable = [ufunc for ufunc in UFUNCS if takes(ufunc, x)]

    def results(x, tame):
        operands = {ufunc: tame if ufunc.__name__ in ORDINARY_ONLY else x for ufunc in usable}
        return {f.__name__: f(*[v[:, None], v][: f.nin]) for f, v in operands.items()}

    assert len(usable) > 25
    agree(results, x, x[special])


@pytest.mark.smoke
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_reflected_and_in_place(name):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    a = np.arange(1, 7, dtype=np.float64 if name == "truediv" else np.int32).reshape(2, 3)
    row = np.array([1, 2, 3], np.int16)
    agree(lambda a, b: (plain(a, b), plain(2, a), plain(row, a), in_place(a, b)), a, row)


@pytest.mark.parametrize("left", dtypes.ALL, ids=str)
def test_promotion_and_casts(left):
    def common(right):
        try:
            return np.add.resolve_dtypes((left, right, None))
        except TypeError:
            return None

    others = [abs(random(3, dtype=right)).astype(right) for right in dtypes.ALL if common(right)]
    x = abs(random(3, dtype=left)).astype(left)

    def mix(x, others):
        casts = [x.astype(y.dtype) for y in others if x.dtype.kind != "c" or y.dtype.kind == "c"]
        return [x + y for y in others], casts, x + 1, x * 0.5, x < 2

    agree(mix, x, others)


X, N = random(3, 4), random(3, 4, dtype=np.int16)
Z = random(3, dtype=np.complex128)
NONFINITE = np.float32([np.nan, np.inf, -np.inf, -0.0, 1.5, -2.5])


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (np.clip(x, -1, 0.5), x.clip(max=0), np.clip(x, x[0], None)), X),
        (lambda x: (np.clip(x, -100_000, 3), x < 100_000, x == -(2**70), divmod(x, 3)), N),
        (lambda x: np.clip(x, 0, 1, out=x), X),
        (lambda x: (np.round(x, 2), np.round(x * 100, -1), x.round(), np.sinc(x)), X),
        (lambda x: (np.where(x > 0, x, 0), np.where(x > 0, 1, 2.0), np.where(x, x[0], -1)), X),
        (lambda x: np.select([x > 1, x > 0], [x, 2], -x), X),
        (lambda x: (np.subtract.outer(x[0], x), np.add(x, 1, dtype=float)), N),
        (lambda x: np.add(x, 1, out=x, where=x > 0), X),
        (lambda x: np.multiply(x, 1.5, out=x, casting="unsafe"), N),
        (lambda x: np.divmod(x, 4, out=(x.copy(), x)), N),
        (lambda x: (np.nan_to_num(x), np.isposinf(x), np.isneginf(x), *np.modf(x)), NONFINITE),
        (lambda x: np.nan_to_num(x, copy=False, posinf=9), NONFINITE),
        (lambda x: (np.isclose(x, x + 1e-7), np.allclose(x, 1), np.array_equal(x, x)), NONFINITE),
        (lambda x: (x.view(np.uint32) >> 31, x.view(np.int32).view(np.float32)), X),
        (lambda z: (z.real, z.imag, np.angle(z, deg=True), np.round(z, 1), np.isreal(z)), Z),
        (lambda z: (z * 1j, z**2, z**-1, 1 / z, np.nan_to_num(z), z.astype(bool)), Z),
        (lambda x: (x**0.5, x**-1, x**3, 2**x, x**0), NONFINITE),
        (lambda x: (x[0, 0] * 2, x[0, 0].item() * x, x.tolist(), x.nbytes, round(x[0, 0], 1)), X),
        (lambda x: (mb.erf(x), mb.tanh(x), mb.sum(x), mb.maximum(x, 0)), X),
    ],
)
def test_functions(function, x):
    agree(function, x)


def test_copy_module_makes_a_real_copy():
    def bump(x):
        for y in (copy.copy(x), copy.deepcopy({"x": x})["x"]):
            y += 1

    agree(bump, X)


def test_bfloat16_is_computed_in_float32():
    x = random(40, dtype=ml_dtypes.bfloat16)
    assert agree(lambda x: np.tanh(x) * x + x, x).dtype == ml_dtypes.bfloat16
    agree(lambda x: (np.clip(x, 0, 1), np.clip(x, 0, None), np.where(x > 0, x, 0.5), x @ x), x)


def test_float_to_integer_casts_out_of_range_are_the_same_everywhere():
    def cast(x):
        mb.generic(lambda y: y, [], [(x, "i")])  # which NumPy cannot run
        return [x.astype(dtype) for dtype in ("i1", "u1", "i4", "u4", "i8", "u8")]

    assert agree(cast, np.float32([np.nan, np.inf, -1e30, 3e9, -1.5]))[2][0] == -(2**31)


@pytest.mark.parametrize(
    ("error", "match", "function", "x"),
    [
        (mb.ShapeError, r"f32\[3, 4\] with f32\[4, 3\]", lambda x: x + x.T, X),
        (mb.TraceError, "bitwise_and does not take", lambda x: x & 1, X),
        (mb.TraceError, r"cannot store f64\[3, 4\] in i16", lambda x: operator.iadd(x, 0.5), N),
        (mb.TraceError, "cannot cast", lambda x: x.astype(int, casting="safe"), X),
        (OverflowError, "100000 is out of bounds for int16", lambda x: x + 100_000, N),
        (ValueError, "negative integer powers", lambda x: x**x, N),
        (mb.UnsupportedError, "np.add.reduceat", lambda x: np.add.reduceat(x, [0]), X),
        (mb.UnsupportedError, "np.i0", lambda x: np.i0(x), X),
        (mb.UnsupportedError, "np.roots", lambda x: np.roots(x), X),
        (mb.UnsupportedError, "ndarray.strides", lambda x: x.strides, X),
        (mb.UnsupportedError, "dtype", lambda x: x.astype(np.longdouble), X),
    ],
)
def test_errors(error, match, function, x):
    assert refuses(error, match, function, x).where.line == function.__code__.co_firstlineno


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_small_whole_powers(dtype):
    x = np.array([*random(50), 0.0, -0.0, np.inf, -np.inf, np.nan, 1e30, -1e-30], dtype)
    with np.errstate(all="ignore"):
        agree(lambda x: [x**n for n in range(-6, 8)], x, rtol=5 * np.finfo(dtype).eps, atol=0)
