"""Strided, transposed, reversed and broadcast arguments are used where they lie."""

import tracemalloc

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random

CPU = ["cpu"]
VIEWS = {
    "fortran": lambda x: np.asfortranarray(x[:70, :67]),
    "corner": lambda x: x[3:73, 5:72],
    "stepped": lambda x: x[:140:2, 1:201:3],
    "reversed": lambda x: x[:70, :67][::-1, ::-1],
    "turned": lambda x: x[:134:2, 70:0:-1].T,
}
on_views = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def reads(a):
    soft = np.exp(a - a.max(1, keepdims=True))
    sums = a.sum(), a.sum(0), a @ a[0], a[:, 0] @ a, a.T @ a, a.cumsum(1), a.ravel()[::7]
    return a + 1, soft / soft.sum(1, keepdims=True), a[a[0].argmax()], a[[3, 1]], *sums


def writes(a):
    a *= 2
    a[1:, 3] = a[:-1, 4]
    a[[5, 2], 1] += 1
    a -= a.mean(1, keepdims=True)
    a[2, 2] = 7


def loops(a):
    for i in mb.range(1, a.shape[0]):
        a[i, 1:] += a[i - 1, :-1] / 2
        for j in mb.range(a.shape[1]):
            a[i, j] -= np.sin(a[0, j])


def loops_in_python(a):
    for i in range(1, a.shape[0]):
        a[i, 1:] += a[i - 1, :-1] / 2
        a[i] -= np.sin(a[0])


@on_views
def test_reading(view):
    agree(reads, view(random(150, 210, dtype=float)), backends=CPU)


def test_reading_a_broadcast_array():
    agree(reads, np.broadcast_to(random(67, dtype=float), (70, 67)), backends=CPU)


@on_views
@pytest.mark.parametrize(("function", "twin"), [(writes, writes), (loops, loops_in_python)])
def test_writing_leaves_the_gaps_alone(view, function, twin):
    ours, theirs = random(150, 210, dtype=float), random(150, 210, dtype=float)
    mb.kernel(function)(got := view(ours))
    twin(expected := view(theirs))
    np.testing.assert_allclose(got, expected, atol=1e-12)
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


@on_views
def test_no_copy_is_made(view):
    kernel, a = mb.kernel(lambda a: np.negative(a, out=a).sum()), view(random(150, 210))
    kernel(a)
    tracemalloc.start()
    kernel(a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_ever_new_strides_share_code(dynamic):
    kernel = mb.kernel(lambda a, out: np.multiply(a, a.sum(0), out=out))
    spec = mb.spec((None if dynamic else 5, 3), float)
    compiled = kernel.compile(spec, spec)
    for width in range(4, 20):
        a, out = random(5, width, dtype=float)[::-1, :3], np.zeros((width, 5)).T[:, :3]
        (compiled if dynamic else kernel)(a, out)
        np.testing.assert_allclose(out, a * a.sum(0))


def test_views_of_one_array_may_interleave_or_overlap():
    add, x = mb.kernel(lambda a, b: np.add(a, b, out=a)), np.arange(40.0)
    expected = x.copy()
    for a, b in [np.s_[::2, 1::2], np.s_[:20, 29:9:-1], np.s_[:20, :19:-1], np.s_[:20, 29:9:-1]]:
        add(x[a], x[b])
        expected[a] += expected[b]
        np.testing.assert_array_equal(x, expected)
