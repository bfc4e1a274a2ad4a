import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random
from tests.sparse_cases import messy

jax = pytest.importorskip("jax")
jnp = jax.numpy


def replayed(function, *args):
    executable = mb.kernel(function).compile(*args, backend="xla")._variant.executable
    return lambda *arrays: executable.jax_call(function.__name__.strip("<>"), *arrays)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda np, x: np.tanh(x * 1e3).sum(),
        lambda np, x: (np.maximum(x, 0) + abs(x) + np.where(x > 1, x**3, x)).sum() + x.max(),
        lambda np, x: (np.exp(x - x.max()) / np.exp(x - x.max()).sum())[1],
        lambda np, x: (abs(x) ** 2.5 + 2.0**x).sum(),
        lambda np, x: x[::-1].cumsum() @ x[np.array([0, 0, 3, 1, 2])] + x[x.argmax()],
        lambda np, x: np.linalg.solve(np.outer(x, x) + np.eye(5, dtype=x.dtype), x).sum(),
        lambda np, x: np.linalg.cholesky(np.outer(x, x) + np.eye(5, dtype=x.dtype)).sum(),
    ],
)
def test_gradients_are_those_of_jax_numpy(function):
    x = np.array([-2, 0, 0.5, 3, 3], np.float32)
    ours = jax.vmap(jax.grad(replayed(lambda x: function(np, x), x)))(np.stack([x, x]))
    theirs = jax.jit(jax.grad(lambda x: function(jnp, x)))(x)
    np.testing.assert_allclose(ours[1], theirs, 1e-3, 1e-5)


def test_a_saturated_sigmoid_has_no_gradient():
    x = np.array([-200, 0, 200], np.float32)
    assert jax.grad(replayed(lambda x: mb.expit(x).sum(), x))(x).tolist() == [0, 0.25, 0]


def test_gradient_through_a_loop_and_a_sparse_product():
    a, x = messy("csr", (5, 5), 12, np.float32), random(5)

    def recur(a, x, steps):
        h = mb.var(x)
        for i in mb.range(steps):
            h.value = np.tanh(a @ h.value + x[i])
        return h.value.sum()

    def twin(x):
        h = x
        for i in range(3):
            h = jnp.tanh(a.toarray() @ h + x[i])
        return h.sum()

    ours = replayed(recur, a, x, 3)
    gradient = jax.jit(jax.grad(lambda x: ours(a.data, a.indices, a.indptr, x, 3)))(x)
    np.testing.assert_allclose(gradient, jax.grad(twin)(x), 1e-4, 1e-6)


def test_failed_checks():
    x, i = random(3), np.array([5], np.int32)
    gather = replayed(lambda x, i: x[i], x, i)
    with pytest.raises(mb.BoundsError):
        gather(x, i)
    with pytest.raises(Exception, match="index 5 is out of bounds"):
        jax.jit(gather)(x, i).block_until_ready()

    indefinite = np.array([[1, 3], [3, 1]], np.float32)
    factor = replayed(lambda a: np.linalg.cholesky(a), indefinite)
    with pytest.raises(np.linalg.LinAlgError):
        factor(indefinite)
    assert np.isnan(jax.jit(factor)(indefinite)).all()
