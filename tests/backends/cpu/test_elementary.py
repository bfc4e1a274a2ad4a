"""Every elementary function of the language keeps its bound of 5 ulp, over its whole range."""

import functools
import itertools

import mpmath
import numpy as np
import pytest
import scipy.special

import modelbuilder as mb
from tests.helpers import BACKENDS

BOUND = 5

# The ufunc, and the same function in mpmath.
UNARY = {
    **{
        getattr(np, name): getattr(mpmath, name.replace("arc", "a"))
        for name in "sqrt exp expm1 log log10 log1p sin cos tan sinh cosh tanh".split()
        + "arcsin arccos arctan arcsinh arccosh arctanh".split()
    },
    np.exp2: lambda x: 2**x,
    np.log2: lambda x: mpmath.log(x, 2),
    np.cbrt: lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    scipy.special.erf: mpmath.erf,
    scipy.special.erfc: mpmath.erfc,
    scipy.special.expit: lambda x: 1 / (1 + mpmath.exp(-x)),
}
BINARY = {np.power: mpmath.power, np.arctan2: mpmath.atan2, np.hypot: mpmath.hypot}

every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def every(functions):
    return pytest.mark.parametrize("ufunc", functions, ids=lambda ufunc: ufunc.__name__)


@functools.cache
def compiled(ufunc, dtype, backend):
    vectors = [mb.spec(("n",), dtype)] * ufunc.nin
    return mb.kernel(lambda *xs: ufunc(*xs), backend=backend).compile(*vectors)


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1, 2, 3, info.max, np.inf]
    return np.array([*sizes, *(-np.array(sizes, dtype)), np.nan], dtype)


def samples(dtype, count, seed=0):
    """Any bit pattern, ordinary sizes, and the floats around each point where a method changes."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    integer = np.dtype(f"i{info.bits // 8}")
    limits = np.log(float(info.max)), -np.log(float(info.smallest_normal))
    edges = [1, 0.5**0.5, 2**0.5, np.log(2) / 2, 3.7374618, 8.310066, 20, 2**17, 2**30, 2**40]
    edges += [*limits, limits[0] + np.log(2), info.maxexp, -info.minexp, info.smallest_normal]
    turns = np.round(2 ** rng.uniform(0, 42, count // 8)) * (np.pi / 2)
    centres = np.concatenate([np.repeat(edges, count // 128 + 1), turns]).astype(dtype)
    sizes = [
        rng.integers(0, np.array(np.inf, dtype).view(integer), count // 4, integer).view(dtype),
        (centres.view(integer) + rng.integers(-3, 4, centres.size, integer)).view(dtype),
        2 ** rng.uniform(-30, 11, count // 4),
        rng.uniform(0, 10, count // 8),
        rng.uniform(0, 1, count // 8),
    ]
    sizes = rng.permutation(np.concatenate(sizes, dtype=dtype))
    return sizes * rng.choice(np.array([-1, 1], dtype), sizes.size)


@functools.cache
def cases(ufunc, dtype):
    """Operands, the exact results rounded to float64, and what that rounding lost."""
    count = 200_000 if dtype == np.float32 else 1200
    operands = [samples(dtype, count, seed) for seed in range(ufunc.nin)]
    if ufunc is np.power:
        operands[1][::3] = np.round(operands[1][::3])
    with np.errstate(all="ignore"):
        exact = ufunc(*(x.astype(np.float64) for x in operands))
    lost = np.zeros_like(exact)
    if dtype == np.float64:
        with mpmath.workprec(120):
            for i in np.flatnonzero(np.isfinite(exact) & (exact != 0)):
                xs = [x[i] for x in operands]
                if ufunc is not scipy.special.erfc or abs(xs[0]) < 30:
                    lost[i] = (UNARY | BINARY)[ufunc](*map(mpmath.mpf, xs)).real - exact[i]
    return operands, exact, lost


def ulps(got, exact, lost=0.0):
    """The errors. A subnormal result may be zero, but NaN and infinities have to match."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype)
        size = np.clip(abs(exact), float(info.smallest_normal), float(info.max))
        errors = abs((got - exact) - lost) / np.ldexp(float(info.eps), np.frexp(size)[1] - 1)
    flushed = (got == 0) & (abs(exact) < info.smallest_normal)
    same = ~np.isfinite(rounded) & ((got == rounded) | (np.isnan(got) & np.isnan(rounded)))
    return np.where(flushed | same, 0, np.where(np.isnan(errors), np.inf, errors))


@every(UNARY | BINARY)
@every_dtype
@every_backend
def test_error_bound(ufunc, dtype, backend):
    operands, exact, lost = cases(ufunc, dtype)
    errors = ulps(compiled(ufunc, dtype, backend)(*operands), exact, lost)
    worst = errors.argmax()
    assert errors[worst] <= BOUND, f"at {[x[worst] for x in operands]}"


@every(UNARY | BINARY)
@every_dtype
@every_backend
def test_special_values(ufunc, dtype, backend):
    operands = np.array(list(itertools.product(special_values(dtype), repeat=ufunc.nin))).T
    with np.errstate(all="ignore"):
        expected = ufunc(*operands.astype(np.float64))
    got = compiled(ufunc, dtype, backend)(*operands)
    np.testing.assert_array_equal(operands.T[ulps(got, expected) > BOUND], operands.T[:0])
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


@pytest.mark.smoke
@every([np.tanh, scipy.special.erf])
@every_dtype
@every_backend
def test_sigmoids_saturate_at_exactly_one(ufunc, dtype, backend):
    run = compiled(ufunc, dtype, backend)
    assert run(np.array([60, -60, 1e4, -np.inf], dtype)).tolist() == [1, -1, 1, -1]
    every_float32 = np.arange(*np.float32([3, 10]).view(np.int32), dtype=np.int32).view(np.float32)
    step = 1 if (dtype, backend) == (np.float32, "cpu") else 64
    assert run(every_float32[::step].astype(dtype)).max() <= 1


@every_dtype
def test_a_constant_whole_power_keeps_the_bound(dtype):
    exponents = 7, 12, -6, 101, -128
    x = np.concatenate([samples(dtype, 4000), special_values(dtype)])
    with np.errstate(all="ignore"):
        for n, got in zip(
            exponents, mb.kernel(lambda x: [x**k for k in exponents])(x), strict=True
        ):
            exact = x.astype(np.float64) ** n
            assert ulps(got, exact).max() <= BOUND
            assert (np.signbit(got) == np.signbit(exact))[~np.isnan(x)].all()


@every_dtype
@np.errstate(all="ignore")
def test_remainders_are_exact(dtype):
    b = samples(dtype, 20_000)
    near = b * np.round(samples(dtype, 20_000, 1) % 2.0 ** (np.arange(b.size) % 60)).astype(dtype)
    pairs = np.array(list(itertools.product(special_values(dtype), repeat=2))).T
    for x, y in (near, b), (b[::-1].copy(), b), pairs:
        got, expected = compiled(np.fmod, dtype, BACKENDS[-1])(x, y), np.fmod(x, y)
        np.testing.assert_array_equal(got, expected)
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all()


@every_dtype
def test_results_that_people_count_on_are_exact(dtype):
    def run(ufunc, *operands):
        return compiled(ufunc, dtype, BACKENDS[-1])(*(np.array(x, dtype) for x in operands))

    info = np.finfo(dtype)
    twos, tens = np.arange(info.minexp, info.maxexp), np.arange(11 if dtype == np.float32 else 23)
    np.testing.assert_array_equal(run(np.exp2, twos), 2.0**twos)
    np.testing.assert_array_equal(run(np.log2, 2.0**twos), twos)
    np.testing.assert_array_equal(run(np.log10, [10**n for n in tens.tolist()]), tens)
    assert run(np.power, [3, -3, 10, 49], [2, 3, 7, 0.5]).tolist() == [9, -27, 1e7, 7]
    if dtype == np.float64:
        np.testing.assert_array_equal(run(np.power, twos * 0 + 2, twos), 2.0**twos)
        np.testing.assert_array_equal(run(np.power, tens * 0 + 10, tens), (10.0,) ** tens)
    assert [run(ufunc, [0])[0] for ufunc in (np.exp, np.cos, np.cosh)] == [1, 1, 1]


@every_dtype
@every_backend
def test_a_huge_angle_does_not_change_its_neighbours(dtype, backend):
    run, angles = compiled(np.sin, dtype, backend), np.linspace(-50, 50, 64, dtype=dtype)
    mixed = np.where(np.arange(64) % 2, angles, dtype(1e30))
    np.testing.assert_array_equal(run(mixed)[1::2], run(angles)[1::2])
