"""Array code inside a thread does what it does under NumPy."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.backends.vulkan.helpers import build, launch
from tests.helpers import random


def pointwise(x, out, i):
    out[i] = 2 * x[i] + x[0]


def in_place(x, out, i):
    out[i, :] += x[i, :]
    out[i, 1:] *= out[i, 1:]


def softmax(x, out, i):
    weights = np.exp(x[i] - x[i].max())
    out[i] = weights / weights.sum()


def product(x, out, i):
    out[i] = x[i] @ x.T @ x / 100 + x[i].mean() + x[i].var() + x[i].argmax()


def strides(x, out, i):
    out[i, ::-1] = x[i]
    out[i, 1::2] = x.T[1::2, i] + x.reshape(-1)[i + 3]


def overlap(x, out, i):
    out[i, 1:] = out[i, :-1] + 1
    out[i] = out[i, ::-1]


def stale_read(x, out, i):
    before = out[i] * 2
    out[i] = x[i]
    out[i, 0] = before.sum()


def own_array(x, out, i):
    parts = np.zeros_like(x[i, :4], shape=(2, 3))
    parts[0, 1], parts[1] = x[i, 0], x[i, 1]
    parts[1, i % 3] += 5
    out[i, :6] = parts.T.reshape(-1) + np.array([1, 2, 3, 4, 5, 6], "f4")


def scan_and_join(x, out, i):
    out[i] = np.cumsum(np.concatenate([x[i, 2:], x[i, :2]]))


def gather_and_scatter(x, out, i):
    out[i, :3] = x[i][np.array([4, 0, -1])]
    np.add.at(out[i], np.array([1, 1, 5]), x[i, :3])
    out[i][x[i] > 0] = 0


PROGRAMS = [
    pointwise, in_place, softmax, product, strides, overlap, stale_read, own_array, scan_and_join,
    gather_and_scatter,
]  # fmt: skip


def compare(program, columns, dynamic):
    x, found = random(4, columns), random(4, columns, seed=1)
    expected = found.copy()
    for i in range(4):
        program(x, expected, i)
    body = lambda x, out: program(x, out, mb.gpu.thread_id())  # noqa: E731
    launch("vulkan", body, x, found, size=4, dynamic=dynamic)
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_agrees_with_numpy(program, dynamic):
    compare(program, 7, dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", [softmax, overlap, scan_and_join])
def test_long_rows(program, dynamic):
    compare(program, 1001, dynamic)


@pytest.mark.parametrize("dtype", ["?", "i2", "i8", "f8"])
def test_each_thread_has_its_own_temporaries(dtype):
    def body(x):
        ids = [ask(axis) for ask in (mb.gpu.thread_id, mb.gpu.block_id) for axis in "xy"]
        row = x[tuple(ids)]
        reversed_row = row[::-1].copy()
        mb.gpu.barrier()
        row[:] = reversed_row

    x = random(2, 3, 4, 2, 37, dtype=dtype)
    launch("vulkan", body, found := x.copy(), size=(2, 3), workgroups=(4, 2), dynamic=True)
    np.testing.assert_array_equal(found, x[..., ::-1])


@pytest.mark.parametrize("program", [pointwise, in_place, softmax])
def test_streaming_needs_no_temporary(program):
    b = build(lambda x, out: program(x, out, mb.gpu.thread_id()), *[random(1, 1)] * 2, dynamic=True)
    text = mb.ModelRunner(b, "vulkan").lower(stage="spirv")
    assert "bind(0, 2)" in text
    assert "bind(0, 3)" not in text  # the scratch


def test_a_loop_writes_what_an_earlier_expression_read():
    def body(x, histogram):
        doubled, counts = x * 2, mb.zeros(3, np.int32)
        for i in mb.prange(x.shape[0]):
            x[i] = doubled[4 - i]
        for i in mb.range(x.shape[0]):
            counts[doubled[i] % 3] += 1
        histogram[:] = counts

    x, histogram = np.arange(5, dtype="i4"), np.zeros(3, "i4")
    launch("vulkan", body, x, histogram)
    assert (x.tolist(), histogram.tolist()) == ([8, 6, 4, 2, 0], [2, 1, 2])


def test_generic_with_two_outputs():
    def body(x, low, high):
        step = lambda x, a, b: (np.minimum(a, x), np.maximum(b, x))  # noqa: E731
        mb.generic(step, [(x, "ij")], [(low, "i"), (high, "i")])

    x, low, high = random(3, 5), np.full(3, np.inf, "f4"), np.full(3, -np.inf, "f4")
    launch("vulkan", body, x, low, high)
    np.testing.assert_array_equal([low, high], [x.min(1), x.max(1)])
