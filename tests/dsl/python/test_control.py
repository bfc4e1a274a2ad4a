"""Loops, conditions and variables, against plain Python twins."""

import math

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, random, refuses


@pytest.mark.smoke
def test_histogram():
    def histogram(x, low, high):
        counts = np.zeros(8, np.int32)
        for i in mb.range(len(x)):
            with mb.if_((x[i] >= low) & (x[i] < high)):
                counts[((x[i] - low) / (high - low) * 8).astype(int)] += 1
        return counts

    def twin(x, low, high):
        counts = np.zeros(8, np.int32)
        for value in x:
            if low <= value < high:
                counts[int((value - low) / (high - low) * 8)] += 1
        return counts

    assert agree(histogram, random(200), -2.0, 2.0, twin=twin).all()


def test_mandelbrot_with_early_exit():
    def mandelbrot(points, limit):
        steps = np.empty(points.shape, np.int64)
        for i in mb.prange(points.shape[0]):
            for j in mb.range(points.shape[1]):
                z, n = mb.var(0j), mb.var(0)
                for _ in mb.while_(lambda: (abs(z.value) <= 2) & (n.value < limit)):  # noqa: B023
                    z.value = z.value * z.value + points[i, j]
                    n.value += 1
                steps[i, j] = n.value
        return steps

    def twin(points, limit):
        def escape(c):
            z = 0j
            for n in range(limit):
                if abs(z) > 2:
                    return n
                z = z * z + c
            return limit

        return np.array([[escape(c) for c in row] for row in points])

    points = np.linspace(-2.1, 0.7, 11) + 1j * np.linspace(-1.2, 1.1, 9)[:, None]
    assert len(np.unique(agree(mandelbrot, points, 20, twin=twin))) > 5


@pytest.mark.parametrize("n", [0, 1, 19])
def test_forward_substitution(n):
    def solve(a, b):
        x = np.zeros_like(b)
        for i in mb.range(len(b)):
            x[i] = (b[i] - a[i, :i] @ x[:i]) / a[i, i]
        return x

    def twin(a, b):
        x = []
        for row, value in zip(a, b, strict=True):
            x.append((value - sum(p * q for p, q in zip(row, x, strict=False))) / row[len(x)])
        return np.array(x)

    agree(solve, random(n, n, dtype="d") + 5 * np.eye(n), random(n, dtype="d"), twin=twin)


def test_causal_attention_with_scratch_arrays():
    def attention(q, k, v, out):
        for i in mb.prange(len(q)):
            weights = np.zeros(len(q), q.dtype)
            weights[: i + 1] = k[: i + 1] @ q[i] / math.sqrt(q.shape[1])
            weights[: i + 1] = np.exp(weights[: i + 1] - weights[: i + 1].max())
            out[i] = weights @ v / weights.sum()

    def twin(q, k, v, out):
        for i, query in enumerate(q):
            weights = [math.exp(sum(query * key) / math.sqrt(len(key))) for key in k[: i + 1]]
            out[i] = sum(w * row for w, row in zip(weights, v, strict=False)) / sum(weights)

    agree(attention, *random(4, 21, 9), twin=twin)


@pytest.mark.parametrize("bounds", [(5, 0, 1), (1, 9, 3), (8, -2, -4), (-3, 2, 1), (0, 5, -1)])
def test_range_counts_as_python_does(bounds):
    def digits(bounds):
        static, traced = mb.var(0), mb.var(0)
        for i in mb.range(*map(int, np.array(given))):
            static.value = static.value * 20 + i + 5
        for i in mb.range(*bounds):
            traced.value = traced.value * 20 + i + 5
        return static.value, traced.value

    given, wanted = bounds, 0
    for i in range(*bounds):
        wanted = wanted * 20 + i + 5
    agree(digits, np.array(bounds), twin=lambda _: (np.int64(wanted),) * 2)


def test_branches_nest_and_guard_their_reads():
    def classify(x):
        out = np.zeros(len(x) + 1, np.int8)
        for i in mb.range(len(x) + 1):
            with mb.if_(i == len(x)):
                out[i] = 9
            with mb.else_():
                with mb.if_(x[i] > 0.5):
                    out[i] = 1
                with mb.else_(), mb.if_(x[i] < -0.5):
                    out[i] = -1
        return out

    agree(classify, random(20), twin=lambda x: np.int8([*np.sign(x) * (abs(x) > 0.5), 9]))


def test_an_index_is_an_error_only_if_its_region_runs():
    def first(x, wanted):
        found = mb.var(-1.0)
        with mb.if_(wanted):
            found.value = x[0]
        return found.value

    agree(first, np.zeros(0), np.False_, twin=lambda x, wanted: np.float64(-1))
    refuses(mb.BoundsError, "index 0 is out", first, np.zeros(0), np.True_)


def test_variables_hold_arrays_and_vectors():
    def iterate(x):
        older, newer = mb.var(x), mb.var(x + 1)
        lanes = mb.var(mb.vector.load(x, 0, 4))
        for i in mb.range(4):
            older.value, newer.value = newer.value, older.value + newer.value
            newer.value[i] = 0
            newer.value *= 2
            lanes.value += mb.vector.load(newer.value, 1, 4)
        return older.value, newer.value, lanes.value

    def twin(x):
        older, newer, lanes = x, x + 1, x[:4].copy()
        for i in range(4):
            older, newer = newer, older + newer
            newer[i] = 0
            newer *= 2
            lanes += newer[1:]
        return older, newer, lanes

    agree(iterate, random(5), twin=twin)


def test_a_value_read_before_a_loop_keeps_its_value():
    def snapshot(x):
        doubled, first, view = x * 2, x[0], x[::2]
        for i in mb.range(len(x)):
            x[i] += doubled[-1 - i] + first
        return doubled, view + 0

    agree(snapshot, random(5), twin=lambda x: (d := x * 2, np.add(x, d[::-1] + x[0], x)[::2] + 0))


def test_kernels_call_kernels():
    @mb.kernel
    def scale(row, by):
        for j in mb.range(len(row)):
            row[j] *= by

    def scale_rows(a):
        for i in mb.prange(len(a)):
            scale(a[i], i)

    agree(
        scale_rows, random(4, 3), twin=lambda a: np.copyto(a, a * np.arange(4, dtype="f")[:, None])
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_print_runs_with_the_program(backend, capfd):
    @mb.kernel(backend=backend)
    def show(x):
        for i in mb.range(2):
            mb.print("{row}", i, x[i], x[i, 0] > 1)

    show(np.array([[1, 2], [200, 4]], np.uint8))
    assert capfd.readouterr().out == "{row} 0 [1 2] False\n{row} 1 [200   4] True\n"


def test_an_index_past_the_end_stops_a_parallel_loop():
    def gather(x, at, out):
        for i in mb.prange(len(at)):
            out[i] = x[at[i]]

    at = np.zeros(3000, int)
    at[2500] = 7
    error = refuses(mb.BoundsError, "index 7 is out .* size 5", gather, random(5), at, random(3000))
    assert "out[i] = x[at[i]]" in str(error)


def test_checks_that_can_be_proved_are_not_emitted():
    def stencil(x, out):
        for i in mb.range(1, len(x) - 1):
            out[i] = x[i - 1] + x[i + 1] + x[:i].sum()

    line = mb.spec(("n",), np.float32)
    assert "mb.check" not in mb.kernel(stencil).mlir(line, line)
    unrelated = (line, mb.spec(("m",), np.float32))
    assert "mb.check" in mb.kernel(stencil).mlir(*unrelated)
    assert "mb.check" not in mb.kernel(stencil, bounds_check=False).mlir(*unrelated)


def idle(*bounds):
    for _ in mb.range(*bounds):
        pass


def shared_variable(a):
    total = mb.var(0.0)
    for i in mb.prange(len(a)):
        total.value += a[i, 0]


def shared_element(a):
    for i in mb.prange(len(a)):
        a[0, 0] += a[i, 1]


def shared_row(a):
    for i in mb.prange(len(a)):
        for j in mb.range(3):
            a[0, j] += a[i, j]


def shared_by_the_inner_loop(a):
    for i in mb.prange(len(a)):
        for j in mb.prange(3):
            a[i, 0] += a[i, j]


@pytest.mark.parametrize(
    "function", [shared_variable, shared_element, shared_row, shared_by_the_inner_loop]
)
def test_a_certain_race_is_refused(function):
    refuses(mb.TraceError, "would race", function, random(3, 3))


def test_blocks_of_a_parallel_loop_do_not_race():
    def double(x):
        for block in mb.prange(0, len(x), 4):
            for i in mb.range(block, min(block + 4, len(x))):
                x[i] *= 2

    agree(double, random(10), twin=lambda x: np.copyto(x, 2 * x))


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (mb.TraceError, "cannot hold f32", lambda x: setattr(mb.var(0), "value", x[0])),
        (mb.ShapeError, "cannot hold", lambda x: setattr(mb.var(x[0]), "value", x)),
        (mb.TraceError, "used directly", lambda x: x / mb.var(1.0)),
        (mb.ShapeError, "must be one value", lambda x: mb.if_(x > 0)),
        (mb.TraceError, "must directly follow", lambda x: mb.else_()),
        (mb.TraceError, "needs a function", lambda x: mb.while_(x[0] > 0)),
        (mb.TraceError, "must be an integer", lambda x: idle(x[0])),
        (ValueError, "cannot be zero", lambda x: idle(0, 3, 0)),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, random(3))
