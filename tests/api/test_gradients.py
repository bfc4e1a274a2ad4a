import dataclasses

import numpy as np
import pytest
import scipy.sparse

import modelbuilder as mb
from tests.helpers import BACKENDS, random, refuses

X = np.array([1.0, 2.0, 3.0])


def close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.smoke
def test_arguments_and_results_are_as_in_jax():
    def loss(x, layers, scale=1.0):
        y = x * layers["w"][0] + layers["b"]
        return scale * y.sum(), {"y": y, "name": "y"}

    layers = {"w": [2 * X], "b": 0.5}
    (value, aux), (of_layers, of_x) = mb.value_and_grad(loss, (1, 0), True)(X, layers, scale=2.0)
    assert value == 59 and aux["name"] == "y" and of_layers["b"] == 6
    close([aux["y"], of_layers["w"][0], of_x], [2 * X * X + 0.5, 2 * X, 4 * X])
    gradient, aux = mb.grad(loss, has_aux=True)(X, layers)
    close([gradient, aux["y"]], [2 * X, 2 * X * X + 0.5])


@pytest.mark.parametrize("dtype", [np.float16, "bfloat16", np.float32, np.complex64])
def test_a_gradient_has_the_dtype_of_its_argument(dtype):
    found = mb.grad(lambda x: (np.tanh(x * 0) + x * x * np.ones(3)).real.max())(X.astype(dtype))
    assert found.dtype == dtype and found.tolist() == [0, 0, 6]


@pytest.mark.parametrize("backend", [*BACKENDS, "xla"])
def test_a_whole_step_is_one_kernel(backend):
    @mb.kernel(backend=backend)
    def step(w, x):
        value, gradient = mb.value_and_grad(lambda w: (np.tanh(x @ w) ** 2).sum())(w)
        w -= 0.1 * gradient
        return value

    w, x = random(3, 2, dtype=float), random(5, 3, dtype=float)
    y = np.tanh(x @ w)
    expected = w - 0.1 * x.T @ (2 * y * (1 - y * y))
    close(step(w, x), (y * y).sum())
    close(w, expected)


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    gain: float
    name: str = "layer"
    repeats: int = 2

    def loss(self, x):
        return (self.gain * self.w * x).sum() * self.repeats

    @mb.kernel
    def train(self, x):
        self.w -= mb.grad(Layer.loss)(self, x).w


def test_objects_and_sparse_matrices():
    layer = Layer(X.copy(), 0.5)
    found = mb.grad(Layer.loss)(layer, X)
    close([*found.w, found.gain], [*X, 28])
    assert (type(found), found.name, found.repeats) == (Layer, "layer", 2)
    close(mb.grad(layer.loss)(X), X)
    layer.train(X)
    close(layer.w, 0 * X)
    found = mb.grad(lambda a: (a @ X).sum())(scipy.sparse.csr_array(np.eye(3)))
    close(found.toarray(), np.diag(X))


def test_random_numbers_are_drawn_once():
    def dropped(x, rng):
        total = 0.0
        for i in range(len(x)):
            total += x[i] * rng.normal()
        return total

    value, gradient = mb.value_and_grad(dropped)(np.ones(30), np.random.default_rng(0))
    close(gradient, np.random.default_rng(0).normal(size=30))
    close(value, gradient.sum())


def test_equal_values_are_different_variables():
    close(mb.kernel(lambda x: mb.grad(lambda y: (x * y).sum())(x))(X), X)
    close(mb.grad(lambda a, b: (a * b * b).sum(), (0, 1))(X, X), [X * X, 2 * X * X])
    assert mb.grad(lambda x: x * mb.grad(lambda y: x + y)(x))(1.0) == 1


def test_what_does_not_matter_has_zeros():
    close(mb.grad(lambda x: 1.0)(X), 0 * X)
    close(mb.grad(lambda x, y: y.sum() + x.argmax())(X, X), 0 * X)
    assert mb.grad(lambda x: x.sum())(np.zeros((0, 2))).shape == (0, 2)


def test_the_function_writes_to_a_copy():
    def squares(x):
        x *= x
        return x.sum()

    close(mb.grad(squares)(x := X.copy()), 2 * X)
    close(x, X)


def test_a_constant_keeps_its_gradient():
    close(mb.kernel(lambda: mb.grad(lambda x: np.sin(x).sum())(X))(), np.cos(X))
    with pytest.raises(mb.ModelBuilderError):
        mb.grad(lambda x: x + (x * X).__array__().sum())(2.5)


def test_higher_derivatives():
    function = np.sin
    for expected in (np.cos(1), -np.sin(1), -np.cos(1)):
        close((function := mb.grad(function))(1.0), expected)


def test_a_branch_that_is_not_taken_does_no_harm():
    def safe(x):
        return np.where(x > 0, np.sqrt(x) * np.log(x), x).sum()

    points = np.array([-1.0, 0, 1])
    close(mb.grad(safe)(points), [1, 1, 1])
    close(mb.grad(lambda x: mb.grad(safe)(x).sum())(points), [0, 0, 0])


def test_a_gradient_can_be_checked_like_any_kernel():
    close(mb.testing.check(mb.grad(lambda x: (x * x).sum()), X, backends=BACKENDS), 2 * X)


def test_stop_gradient():
    close(mb.grad(lambda x: (x * mb.stop_gradient({"a": [x * x]})["a"][0]).sum())(X), X * X)
    assert mb.stop_gradient(X) is X


def newton_backward(gradient, result, x, steps):
    root, count = result
    return gradient[0] / (2 * root) + 0 * count, None


@mb.with_backward(newton_backward)
def newton(x, steps):
    root, count = mb.var(x), mb.var(0)
    for _ in mb.while_(lambda: (abs(root.value**2 - x).max() > 1e-12) & (count.value < steps)):
        root.value = (root.value + x / root.value) / 2
        count.value += 1
    return root.value, count.value


def test_a_rule_of_ones_own():
    def total(x):
        out = mb.var(0.0)
        for i in mb.range(1, 3):
            out.value += newton(x * i, 50)[0].sum()
        return out.value

    close(mb.grad(total)(X), (1 + 2**0.5) / 2 / np.sqrt(X))
    close(mb.grad(lambda x: mb.grad(total)(x).sum())(X), -(1 + 2**0.5) / 4 / X**1.5)


@pytest.mark.parametrize(
    ("error", "match", "rule", "function"),
    [
        (mb.TraceError, "tuple of 1", lambda g, y, x: g, lambda x, _: x),
        (mb.TraceError, "arranged", lambda g, y, x: ([g],), lambda x, _: x),
        (mb.ShapeError, r"gave f64\[2\]", lambda g, y, x: (g[1:],), lambda x, _: x),
        (mb.TraceError, "cannot write", lambda g, y, x: (g,), lambda x, _: x.__imul__(2)),
        (mb.UnsupportedError, "from outside", lambda g, y, x: (g,), lambda x, other: x * other),
    ],
)
def test_mistakes_in_a_rule(error, match, rule, function):
    def loss(x):
        return mb.with_backward(rule)(lambda y: function(y, x))(x).sum()

    refuses(error, match, lambda x: mb.grad(loss)(x), X)


@pytest.mark.parametrize(
    ("match", "function"),
    [
        (r"one real float, not of f64\[3\]", lambda x: mb.grad(np.sin)(x)),
        ("one real float, not of i64", lambda x: mb.grad(np.argmax)(x)),
        ("one real float, not of c128", lambda x: mb.grad(lambda x: x.sum() * 1j)(x)),
        ("must return a pair", lambda x: mb.grad(np.sum, has_aux=True)(x)),
        (r"with respect to i64\[3\]", lambda x: mb.grad(np.sum)(x.astype(int))),
        ("with respect to int", lambda x: mb.grad(lambda p: p[0].sum())((x, 2))),
        ("1 arguments are positional", lambda x: mb.grad(np.sum, 1)(x)),
        ("repeated", lambda x: mb.grad(np.sum, (0, -1))(x)),
        ("argnums must be", lambda x: mb.grad(np.sum, "x")(x)),
    ],
)
def test_mistakes(match, function):
    refuses(mb.TraceError, match, function, X)


def test_what_has_no_derivative_is_refused_at_its_line():
    def loss(a):
        form = mb.linalg.schur(a)[0]
        return form.sum()

    error = refuses(mb.UnsupportedError, "no derivative", lambda a: mb.grad(loss)(a), np.eye(2))
    assert "schur" in str(error)
