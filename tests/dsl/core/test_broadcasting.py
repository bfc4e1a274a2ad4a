"""Sizes that turn out to be 1 only when the program runs."""

import itertools

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, random

X = random(20, dtype=np.float64)
# How many elements of X two masks select.
COUNTS = [(1, 19), (19, 1), (19, 19), (1, 1), (0, 1), (1, 0), (0, 0), (2, 3), (5, 4), (0, 2)]


def assigned(a, b, x):
    whole, scattered = a.copy(), x.copy()
    whole[...] = b
    whole += b
    scattered[np.arange(len(a))] = b
    return whole, scattered


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, x: (a * b, np.where(a > 0, b, a), a[:, None] - b[:, None] * x[:3]),
        lambda a, b, x: (a + x[:19], x[None, :19] * b),
        lambda a, b, x: (np.einsum("i,i", a, b), a[:, None, None] @ b[:, None, None]),
        lambda a, b, x: [np.outer(x, x)[np.arange(len(a)), np.arange(len(b))]],
        lambda a, b, x: (np.broadcast_to(b, a.shape).copy(), np.nextafter(a, b)),
        lambda a, b, x: [a @ b],
        lambda a, b, x: [a + b.item()],
        lambda a, b, x: (np.array_equal(a, b), np.array_equal(a, a[:1]), *np.atleast_2d(a, b)),
        lambda a, b, x: (np.convolve(a, b), np.convolve(a, b, "same"), np.correlate(a, b, "same")),
        lambda a, b, x: (*np.histogram(a, 3, weights=b), np.bincount((a > 0) * 1, b) * 1.0),
        assigned,
    ],
)
def test_selections_broadcast_or_raise_as_in_numpy(function):
    def selected(x, first, second):
        return function(x[first], x[::-1][second], x)

    kernels = [mb.kernel(selected, backend=backend) for backend in BACKENDS]
    for counts, kernel in itertools.product(COUNTS, kernels):
        masks = [np.arange(len(X)) < count for count in counts]
        try:
            wanted = selected(X, *masks)
        except (ValueError, IndexError):
            with pytest.raises(mb.ShapeError):
                kernel(X, *masks)
            continue
        for got, want in zip(kernel(X, *masks), wanted, strict=True):
            np.testing.assert_allclose(got, want, strict=True)


def windows(x):
    total = np.zeros(3)
    for i in range(0, len(x), 3):
        total += x[i : i + 3]  # the last has one element
    return total


def suffixes(x):
    out = np.zeros_like(x)
    for i in range(1, 9):
        out[:i] += x[1 : 2 + i % 2 * (i - 1)] * x[:i]
    return out


@pytest.mark.parametrize("function", [windows, suffixes])
def test_slices_in_a_loop(function):
    agree(function, X[:10])


def test_bincount_and_number_arguments():
    agree(lambda x, y: np.bincount(x, minlength=1) + y, np.zeros(4, int), X)
    agree(lambda x, n: x[n:] + x[: n + 1], X, 19)
    tail = mb.kernel(lambda x, n: x + x[:n]).compile(mb.spec((None,), X.dtype), 1)
    np.testing.assert_array_equal(tail(X, 1), X + X[0])


def test_a_stretched_element_gets_the_whole_gradient():
    gradient = mb.grad(lambda x, mask: (x[mask] * X).sum())
    np.testing.assert_allclose(gradient(X, np.arange(20) == 3), np.eye(20)[3] * X.sum())
    np.testing.assert_allclose(gradient(X, np.ones(20, bool)), X)
