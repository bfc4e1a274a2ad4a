"""Gradients through loops and branches."""

import math

import numpy as np
import pytest

import modelbuilder as mb
from tests.differences import slopes_agree, weighted
from tests.helpers import BACKENDS, random, refuses

X, W = random(4, 3, dtype=float) / 4, random(3, 3, dtype=float) / 4


def recurrence(x, w):
    state, states = mb.var(w[0]), mb.empty(x.shape)
    for t in mb.range(x.shape[0]):
        state.value = np.tanh(x[t] + state.value @ w)
        states[t] = state.value
    return states, state.value


def scalars(x, w):
    total, scale = mb.var(1.0), w.sum()
    for i, j in mb.loop_nest([0, 0], x.shape, [1, 1]):
        with mb.if_(x[i, j] > 0):
            total.value *= np.sin(x[i, j]) + scale
        with mb.else_():
            total.value += np.logaddexp(total.value, w[j, j])
    return total.value


def in_place(x, w):
    x = x.copy()
    for i in mb.range(x.shape[0] - 1, 0, -1):
        x[i - 1] *= np.cos(x[i])
        x.reshape(-1)[i] += x[i, 0] ** 2
        x[i, [0, 0]] = w[1, :2] * x[0, 1]
    return x


def triangular(x, w):
    a = w @ w.T + np.eye(3)
    factor = np.zeros_like(a)
    for i in mb.range(3):
        for j in mb.range(i):
            factor[i, j] = (a[i, j] - factor[i, :j] @ factor[j, :j]) / factor[j, j]
        factor[i, i] = np.sqrt(a[i, i] - (factor[i, :i] ** 2).sum())
    return factor


def rows_from_the_data(x, w):
    out, ends = mb.ones(3), np.cumsum(x[:, 0] > 0)
    for i in mb.prange(3):
        row = np.exp(w[i])
        for j in mb.range(ends[i + 1]):
            out[i] = np.sin(out[i] * row[j % 3]) + x[j, i]
    return out


def search_beside_the_gradient(x, w):
    at = mb.var(0)
    for _ in mb.while_(lambda: (at.value < 3) & (x[at.value, 0] < 0.1)):
        at.value += 1
    return x[at.value] @ w


def branch(x, w):
    y = x.copy()
    for sign in (1, -1):
        with mb.if_(sign * w.sum() > 0):
            y[1:] = np.sqrt(sign * w.sum()) * np.exp(y[:-1] @ w)
    return y


def plain_python(x, w):
    state, total = w[0], 0
    for t in range(20):
        state = np.tanh(state @ w + x[t % 4])
        if state[0] > 0.1:
            continue
        total += math.sin(state[1]) if state[2] > 0 else max(state[1], w[0, 0]) ** 2
    if total > 100:
        return state, total
    return state * total, total


def plain_while(x, w):
    steps, (a, b) = 0, x[:2]
    while steps < 40:
        a, b = b, np.sin(a @ w + b)
        steps += 2
    return a


def parallel_sum(x, w):
    total, best = 0.0, -np.inf
    for i in mb.prange(x.shape[0]):
        total += np.sin(x[i] @ w).sum()
        best = max(best, x[i, 0] * w[0, 0])
    return total, best


def until_converged(x, w):
    roots = x * x + 1
    for i in mb.range(len(x)):
        square = roots[i].copy()
        while abs(roots[i] ** 2 - square).max() > 1e-12:
            roots[i] = (roots[i] + square / roots[i]) / 2
    return roots @ w


def early_exit(x, w):
    state = w[0]
    for t in range(10**9):
        state = state + np.exp(x[t % 4] @ w) / 8
        if state.sum() > 5:
            break
    return state


def growing(x, w):
    kept, tail = [], w[0]
    for item in x.ravel():
        if item > 0:
            kept.append(item * w[1, 1])
            tail = np.append(np.sin(tail), kept[-1])
    return np.array(kept).cumsum().sum(), (tail**2).sum()


STATIC = [recurrence, scalars, in_place, branch]
PROGRAMS = [*STATIC, triangular, rows_from_the_data, search_beside_the_gradient]
PROGRAMS += [plain_python, plain_while, parallel_sum, until_converged, early_exit, growing]


@pytest.mark.parametrize("function", PROGRAMS)
def test_loops_and_branches(function):
    slopes_agree(function, X, W, backends=["cpu"])


@pytest.mark.slow
@pytest.mark.parametrize("function", [recurrence, branch])
def test_dynamic_sizes(function):
    slopes_agree(function, X, W, backends=["cpu"], dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("function", [*STATIC, triangular, rows_from_the_data, early_exit])
def test_second_derivatives(function):
    slopes_agree(mb.grad(lambda x, w: weighted(function(x, w)), (0, 1)), X, W)


@pytest.mark.slow
@pytest.mark.parametrize("function", STATIC)
def test_on_xla(function):
    slopes_agree(function, X, W, backends=["xla"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_count_may_be_an_argument_and_zero(backend):
    def power(x, n):
        total = mb.var(1.0)
        for _ in mb.range(n):
            total.value *= x
        return total.value

    slope = mb.grad(mb.kernel(power, backend=backend))
    assert [slope(2.0, n) for n in (-1, 0, 1, 5)] == [0, 0, 1, 80]


def test_a_gradient_inside_a_loop():
    def descend(x):
        for _ in mb.range(50):
            x -= 0.25 * mb.grad(lambda x: ((x - W[0]) ** 2).sum())(x)
        return x

    np.testing.assert_allclose(mb.kernel(descend)(np.zeros(3)), W[0])


def test_a_loop_that_the_data_end_may_make_no_trip():
    def halved(x):
        while x > 1:
            x = x * x / 10
        return x

    slope = mb.grad(halved)
    assert [slope(x) for x in (0.5, 2.5, 5.0)] == [1, 0.5, 0.5]
    pytest.importorskip("jax")
    with pytest.raises(mb.UnsupportedError, match=r"(?s)static shapes.*x = x \* x / 10"):
        slope.compile(5.0, backend="xla")(5.0)


HALVED = """
def halved(x):
    rest = mb.var(x)

    def step():
        rest.value /= 2
        return rest.value > 1

    for _ in mb.while_(step):
        pass
    return rest.value
"""


def test_a_condition_that_writes_is_refused_in_code_with_no_source():
    exec(HALVED, names := {"mb": mb})
    with pytest.raises(mb.UnsupportedError, match="condition writes"):
        mb.grad(names["halved"])(5.0)


def test_a_recursion_that_the_data_end_is_refused():
    def root(x):
        return x if x < 2 else root(math.sqrt(x))

    refuses(mb.UnsupportedError, "recursion that the data end", lambda x: mb.grad(root)(x), 5.0)
