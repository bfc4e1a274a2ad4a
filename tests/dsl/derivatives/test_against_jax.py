"""Random programs against finite differences, and against `jax.numpy` where those cannot tell."""

import functools
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import modelbuilder as mb
from tests.differences import slopes_agree

jax = pytest.importorskip("jax")
jnp = jax.numpy
OURS, THEIRS = types.SimpleNamespace(np=np, nn=mb.nn), types.SimpleNamespace(np=jnp, nn=jax.nn)


def looped(m, x, y):
    for i in range(20):
        x = m.np.sin(x) + 0.1 * y[i % len(y)]
    return x


# Each maps two square matrices to another.
STEPS = {
    "product": lambda m, x, y: m.np.tanh(x @ y.T),
    "arithmetic": lambda m, x, y: x * y[0] / (2 + m.np.cos(y[:, :1])) - x**2 / 9,
    "relu": lambda m, x, y: m.nn.relu(x) + m.np.maximum(x, y) - abs(y),
    "clip": lambda m, x, y: m.np.clip(x, -1, 1) * m.np.fmin(x, y),
    "sigmoid": lambda m, x, y: m.nn.sigmoid(x) + m.nn.silu(y) + m.np.logaddexp(x, y),
    "softmax": lambda m, x, y: m.nn.softmax(x, 0) * m.nn.gelu(y, approximate=True),
    "extremes": lambda m, x, y: x - x.max(1, keepdims=True) + y.min(0),
    "products": lambda m, x, y: m.np.cumprod(m.np.tanh(x), 1) + m.np.tanh(y).prod(0),
    "moments": lambda m, x, y: (x - y.mean()) / m.np.sqrt(1 + x.var(0)),
    "remainder": lambda m, x, y: x % 2 + m.np.sinc(y),
    "choice": lambda m, x, y: m.np.where(x > y, m.np.sin(x), m.np.sign(y) * y),
    "sorting": lambda m, x, y: m.np.sort(x, 0) + m.np.cumsum(y[::-1], 1),
    "gather": lambda m, x, y: x[y.argmax(0)] + m.np.roll(y, 1, 1),
    "joining": lambda m, x, y: m.np.concatenate([x[1:], y[:1]]).T.reshape(x.shape),
    "interp": lambda m, x, y: m.np.interp(x, m.np.arange(len(y)) - 1.0, y[0]),
    "solve": lambda m, x, y: m.np.linalg.solve(y @ y.T + m.np.eye(len(y)), x),
    "loop": looped,
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 9)), min_size=2, max_size=4
)


def run(m, program, *values):
    for name, other in program:
        values += (STEPS[name](m, values[-1], values[other % len(values)]),)
    return values[-1] + values[0]


@pytest.mark.slow
@settings(max_examples=10)
@given(PROGRAMS, st.integers(2, 3), st.integers(0, 999))
def test_random_programs_against_finite_differences(program, size, seed):
    args = np.random.default_rng(seed).normal(size=(2, size, size))
    slopes_agree(lambda x, y: run(OURS, program, x, y), *args, backends=["cpu"], tolerance=1e-5)


@pytest.mark.parametrize("name", STEPS)
@settings(max_examples=4)
@given(st.integers(0, 999))
def test_zeros_ties_knots_and_saturation(name, seed):
    args = np.random.default_rng(seed).choice([0.0, 0, 1, -1, 2, 40, -800], (2, 3, 3))
    ours, theirs = gradients_of(name)
    with jax.enable_x64(True):
        np.testing.assert_allclose(ours(*args), theirs(*args), 1e-7, 1e-7, equal_nan=False)


@functools.cache
def gradients_of(name):
    def loss(m):
        return lambda x, y: m.np.sum(STEPS[name](m, x, y) * np.arange(1, 10).reshape(3, 3))

    ours = mb.grad(mb.kernel(loss(OURS), backend="interpreter"), (0, 1))
    return ours, jax.jit(jax.grad(loss(THEIRS), (0, 1)))


KNOTS = np.array([0.0, 1, 2])
POINTS = {
    "sigmoid": (mb.nn.sigmoid, -100.0, 0),
    "relu": (mb.nn.relu, 0.0, 0),
    "interp": (lambda x: np.interp(x, KNOTS, 2 * KNOTS), [0.5, 1, 2, 3], [2, 2, 2, 0]),
    "det": (np.linalg.det, [[1.0, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "det of rank 1": (np.linalg.det, np.ones((3, 3)), np.zeros((3, 3))),
    "det with a zero first": (np.linalg.det, [[0.0, 2], [0, 4]], [[4, 0], [-2, 0]]),
    "nanvar": (np.nanvar, [1, np.nan, 3], [-1, 0, 1]),
    "sinc": (np.sinc, 0.0, 0),
    "remainder": (lambda x: x % 1, 2.0, 1),
    "complex abs": (lambda x: abs(x + 0j), 0.0, 0),
    "power": (lambda x: x[0] ** x[1], [0.0, 2], [0, 0]),
    "masked softmax": (lambda x: mb.nn.softmax(x)[0], [-np.inf, -np.inf], [0, 0]),
}


@pytest.mark.parametrize("name", POINTS)
def test_special_points_by_every_route(name):
    function, point, expected = POINTS[name]
    kernel, x = mb.kernel(lambda x: np.sum(function(x))), np.array(point, np.float32)
    for derivative in mb.grad, jax.grad, jax.jacfwd:
        np.testing.assert_allclose(derivative(kernel)(x), expected, atol=2e-6)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_second_derivatives_at_special_points(backend):
    kernel = mb.kernel(lambda x: np.logaddexp(x[0], 0) + np.sinc(x[1]), backend=backend)
    found = jax.hessian(kernel)(jnp.zeros(2))
    np.testing.assert_allclose(found, np.diag([0.25, -(np.pi**2) / 3]), 1e-6)
