"""Arrays that loops write: each has a buffer of its own, which threads must not share."""

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.ir import mlir
from tests.backends.vulkan.helpers import launch, on_each
from tests.helpers import agree, random, refuses


def twins(x):
    p, q = mb.zeros(4), mb.zeros(4)
    for i in mb.range(4):
        p[i] = x[i]
        q[i] = 10 * x[i]
    return p + q


def fresh_each_time(x):
    out = mb.zeros(4)
    for i in mb.range(4):
        total = mb.zeros(1)
        for j in mb.range(4):
            total[0] += x[j]
        out[i] = total[0]
    return out


def copied_between_loops(x):
    new = mb.zeros(4)
    for i in mb.range(4):
        new[i] = x[i]
    old = new.copy()
    for i in mb.range(4):
        new[i] = old[i - 1]
    return new


@pytest.mark.parametrize("passes", ["cse", "canonicalize,cse", "loop-invariant-code-motion,cse"])
@pytest.mark.parametrize(
    ("function", "wanted"),
    [(twins, [11, 22, 33, 44]), (fresh_each_time, [10] * 4), (copied_between_loops, [4, 1, 2, 3])],
)
def test_no_pass_merges_two_buffers(function, wanted, passes):
    x = np.arange(1.0, 5)
    module = mlir.ir.Module.parse(mb.kernel(function).mlir(x), mlir.new_context())
    mlir.run_passes(module, passes)
    for backend in ("interpreter", "cpu"):
        assert mb.ModelRunner(str(module), backend).invoke(function.__name__, x).tolist() == wanted


@on_each
def test_a_gpu_thread_keeps_its_buffers_apart(backend):
    def body(x, out):
        p, q = mb.zeros(4, "f4"), mb.zeros(4, "f4")
        for i in mb.range(4):
            p[i] = x[i]
            q[i] = 10 * x[i]
        out[:] = p + q

    launch(backend, body, np.arange(1, 5, dtype="f4"), out := np.zeros(4, "f4"))
    assert out.tolist() == [11, 22, 33, 44]


def accumulating(key):
    def accumulate(out, x, at, row):
        for i in mb.prange(len(x)):
            out[key(i, at, row)] += x[i]

    return accumulate


ARGUMENTS = (np.zeros((4, 4)), random(4), np.array([2, 0, 3, 1]), 1)


@pytest.mark.parametrize(
    "key",
    [
        lambda i, at, row: row,
        lambda i, at, row: (row - 2, abs(row) ^ 1),
        lambda i, at, row: at[row],
        lambda i, at, row: at.argmax(),
        lambda i, at, row: slice(row, row + 2),
        lambda i, at, row: at[:2],
    ],
)
def test_a_place_that_every_iteration_writes_is_refused(key):
    refuses(mb.TraceError, "would race", accumulating(key), *ARGUMENTS)


@pytest.mark.parametrize(
    "key",
    [
        lambda i, at, row: (row, i),
        lambda i, at, row: i - row,
        lambda i, at, row: at[i],
        lambda i, at, row: (at[:2], i),
        lambda i, at, row: (at == i).argmax(),
    ],
)
def test_places_that_follow_the_counter_are_not(key):
    def twin(out, x, at, row):
        for i in range(len(x)):
            out[key(i, at, row)] += x[i]

    agree(accumulating(key), *ARGUMENTS, twin=twin)
