"""Subscripts, assignment, views and what they share."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis.extra import numpy as hnp

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, random, refuses

X, V = random(4, 5, 3), random(10)
AT = np.array([[3, -1], [0, 3]], np.int32)


def running(source):
    """A function of `x` and `at` that runs these statements, and returns `y` if they make one."""
    names = {"np": np}
    exec(f"def statements(x, at):\n    y = None\n    {source}\n    return y", names)
    return names["statements"]


@hypothesis.settings(max_examples=25)
@hypothesis.given(hnp.basic_indices(X.shape, allow_newaxis=True))
def test_any_basic_index_reads_and_writes(key):
    def swap(x):
        old = x[key] + 0
        x[key] = old * 2 + 1
        return old

    agree(swap, X)


@pytest.mark.parametrize(
    "source",
    [
        "y = x[at], x[:, at], x[at, :, 1], x[1, at, None], x[..., at % 3], x[at, at[0]], x[[]]",
        "y = x[at[0, 0]], x[at[0, 1], at[1, 0]], x[np.array([True, False, True, True])]",
        "y = x.take(at), np.take(x, at * 3, 1, mode='wrap'), np.take(x, at * 3, 0, mode='clip')",
        "y = np.take_along_axis(x, x.argmax(1, keepdims=True), 1)",
        "np.put_along_axis(x, x.argmin(2, keepdims=True), 9, 2)",
        "x[at] = x[:2, 0, None, None]",
        "x[at, 1] += 1",
        "np.add.at(x, (at, 0), x[0, 0]); np.maximum.at(x[1], at, 0); np.subtract.at(x, 0, 1)",
        "y = np.zeros(4, np.uint8); np.add.at(y, at, at)",
        "x[x > 0] = 0",
        "x[x[:, 0, 0] > 0] = x[0]",
        "x[:, x[0, :, 0] > 0, 1] = -1",
        "x[x == x] = np.arange(60)",
        "x[x.sum() < 99] = 1",
        "x[1:] += x[:-1]",
        "x[...] = x[::-1, :, ::-1]",
        "x[0, :3] = x[0, :3].T",
        "x[0], x[1] = x[1], x[0]",
        "y = x[1].T[::-1]; y[0] = 7; x[1, 2] = 8",
        "y = x[0, 0, 0]; x[0] = 1",
        "y = x.reshape(10, 6); y[::3, 1] = 0; x[0] = 5",
        "y = x.flatten(); y[0] = 0",
        "y = x.T.reshape(-1); y[0] = 0",
        "y = x[at]; y += 1",
        "y = np.zeros((3, 3)); y[1] = x[0, 0]; y.T[0] += 1; np.fill_diagonal(y, x[1, 1, :2])",
        "y = np.einsum('ijk,ijk->ji', x, x).reshape(-1); y += 1",
        "y = (x.T * 2).reshape(3, -1); y /= y.sum()",
        "y = x.astype(np.float32); y += 1; z = np.asarray(x); z -= 1",
        "np.copyto(x, x[0], where=x < 0); x[0].fill(2)",
        "at[0] = 2.7; at[1] = x[0, 0, :2] * 5",
    ],
)
def test_gathers_scatters_and_views(source):
    agree(running(source), X, AT)


@pytest.mark.parametrize("start", [0, 6, -5])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x[at[0] : at[0] + 4],
        lambda x, at: x[(k := at[0].astype(np.int8)) : k + 4 : 3],
        lambda x, at: x[(k := at[0] // 2) * 2 : (k + 1) * 2],
        lambda x, at: x[(k := x.argmin() % 3) : 2 + k],
        lambda x, at: np.copyto(x[at[0] : at[0] + 2], 0),
    ],
)
def test_a_window_at_a_traced_offset_has_a_static_shape(function, start):
    agree(function, V, np.array([start]))


def test_a_window_does_not_specialise_the_kernel():
    for backend in BACKENDS:
        window = mb.kernel(lambda x, k: x[k : k + 3]).compile(V, 0, backend=backend)
        np.testing.assert_array_equal(window(V, 5), V[5:8])
        with pytest.raises(mb.BoundsError, match="8:11 does not fit in a size of 10"):
            window(V, 8)


@pytest.mark.parametrize("bound", [0, 3, -3, 99, -99, 2**63 - 1, -(2**63)])
def test_slices_with_bounds_from_the_data_clamp(bound):
    def totals(x, at):
        return x[: at[0]].sum(), x[at[0] :: 2].sum(), x[at[0] :: -1].sum(), x[at[0] : at[1]].sum()

    agree(totals, V, np.array([bound, 7]))


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (mb.BoundsError, "index 4 is out of bounds for axis 0 with size 4", lambda x, at: x[4]),
        (mb.BoundsError, "index 3 is out of bounds for axis 2", lambda x, at: x[..., at]),
        (mb.BoundsError, "index -9 is out", lambda x, at: x[at[0, 1] * 9]),
        (mb.BoundsError, "out of bounds", lambda x, at: x[at[0, 1].astype(np.uint64)]),
        (mb.BoundsError, "index 6 is out", lambda x, at: np.add.at(x, 2 * at, 1)),
        (mb.BoundsError, "too many", lambda x, at: x[0, 0, 0, 0]),
        (mb.BoundsError, "must be an integer", lambda x, at: x[1.0]),
        (mb.ShapeError, "read-only", lambda x, at: np.broadcast_to(x, x.shape).fill(0)),
        (mb.TraceError, "a diagonal", lambda x, at: x.diagonal().fill(0)),
        (mb.TraceError, "may share memory", lambda x, at: x[..., ::3].reshape(-1).fill(0)),
        (mb.TraceError, "may share memory", lambda x, at: np.add(x.diagonal(), x.fill(0) or 1)),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, X.copy(), AT)


def test_a_view_that_goes_stale_in_a_later_iteration_is_refused():
    def shrink(a):
        diagonal = a.diagonal()
        for _ in mb.range(2):
            a -= diagonal

    refuses(mb.TraceError, "may share memory", shrink, random(3, 3))


@pytest.mark.parametrize(
    "source",
    [
        "y = x.ravel(); y += 1",
        "y = x.T.reshape(-1); y[0] = 9",
        "y = x.reshape(-1); x += 1",
        "y = np.zeros_like(x); y.reshape(-1)[1] = 9",
        "y = np.ascontiguousarray(x); y += 1",
    ],
)
def test_sharing_that_depends_on_an_arguments_layout_needs_c_order(source):
    agree(running(source), X, AT)
    for backend in BACKENDS:
        with pytest.raises(mb.ShapeError, match="C order"):
            mb.kernel(running(source), backend=backend)(np.asfortranarray(X), AT)


@pytest.mark.parametrize(
    "source",
    [
        "x /= x.reshape(-1).max()",
        "y = np.exp(x).reshape(4, -1); y /= y.sum()",
        "x.reshape(2, 2, 5, 3)[1] = 0",
        "y = x.copy(); y.ravel()[1] = 0",
    ],
)
def test_other_reshapes_take_any_layout(source):
    agree(running(source), np.asfortranarray(X), AT)


STEPPED = [
    "y = x[::k], x[:, a::k], x[..., :b:k], x[a:b:k, None, ::-k, 1], np.arange(a, b, k)",
    "y = x[at, a:b:k], x[::k, at], x[at, ::k, at % 3], x[::-1][a::k]",
    "x[a:b:k, ::k] = -1; x[at[0], ::k] = x[1, ::k]",
    "x[:, a::k] = x[:, a::k][:, ::-1] * 2",
]


@pytest.mark.parametrize("source", STEPPED)
def test_a_step_from_the_data(source):
    names = {"np": np}
    exec(f"def f(x, at, n):\n    y = None; a, b, k = n\n    {source}\n    return y, x", names)
    kernels = [mb.kernel(names["f"], backend=backend) for backend in BACKENDS]
    bounds = [-9, -4, -1, 0, 1, 3, 9]
    for numbers in itertools.product(bounds, bounds, [-7, -2, -1, 1, 2, 3, 2**40]):
        wanted = names["f"](X.copy(), AT, numbers)
        for kernel in kernels[numbers[0] != -4 :]:  # the interpreter is slow
            np.testing.assert_equal(kernel(X.copy(), AT, np.array(numbers)), wanted)
    with pytest.raises(ValueError, match="step of zero"):
        kernels[1](X.copy(), AT, np.array([0, 3, 0]))


def test_a_sieve_by_slices_is_a_loop():
    def divisors(n):
        counts, is_prime = np.zeros(n, int), np.ones(n, bool)
        for i in range(2, n):
            counts[i::i] += 1
            is_prime[i * i :: i] = False
        return counts, is_prime

    agree(divisors, 50)
    np.testing.assert_equal(mb.kernel(divisors)(20_000), divisors(20_000))


def test_a_slice_with_a_step_from_the_data_is_not_written_through():
    def function(x, at):
        part = x[:: at[0, 0]]
        part[0] = 1

    refuses(mb.TraceError, "share memory", function, X, AT)
