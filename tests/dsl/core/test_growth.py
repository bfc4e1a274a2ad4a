"""The size of a trace, and of the code made from it, is linear in the steps of the program."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, random

LINE = mb.spec(("n",), np.float32)


def hashed(x, n, k, j):
    return x, n, (k * k + 1) % 61


def binomial(x, n, k, j):
    return x, n, k * (n + 1 - j) // j % 1009


def polynomial(x, n, k, j):
    return x, k, n * k - n - k + 2  # which stays at 2, while its degree soars


def chased(x, n, k, j):
    x[k] += 1
    return x, n, (k * 5 + n) % 97


def stencil(x, n, k, j):
    return (x[2:] + x[1:-1] + x[:-2]) / 3, n, k


def shuffled(x, n, k, j):
    return np.concatenate([x[1::2], x[::2]])[1:], n, k


def trimmed(x, n, k, j):
    return x[x.shape[0] // 50 :] + 1, n, k


def repeated(step, count):
    def program(x, n, k):
        for j in range(1, count + 1):
            x, n, k = step(x, n, k, j)
        return x, k

    return program


STEPS = [hashed, binomial, polynomial, chased, stencil, shuffled, trimmed]


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_twice_the_steps_are_twice_the_code(step):
    def lines(count):
        kernel = mb.kernel(repeated(step, count))
        texts = kernel.mlir(LINE, 2, 2), kernel.lower(LINE, 2, 2)
        return np.array([text.count("\n") for text in texts])

    assert (lines(24) < 2.5 * lines(12)).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("step", STEPS)
def test_long_chains_keep_their_values(step, backend):
    program = repeated(step, 10)
    run = mb.kernel(program).compile(LINE, 2, 2, backend=backend)
    for size in (100, 257):
        (x, k), (wanted_x, wanted_k) = run(random(size), 2, 2), program(random(size), 2, 2)
        np.testing.assert_allclose(x, wanted_x, rtol=1e-4, atol=1e-5, strict=True)
        assert k == wanted_k
