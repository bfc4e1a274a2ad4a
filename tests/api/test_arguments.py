"""Arguments of any layout, overlap and origin give the answer that NumPy gives, or raise."""

import array
import concurrent.futures

import hypothesis
import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.testing.strategies import LAYOUTS, laid_out
from tests.helpers import BACKENDS, agree, random, refuses

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def accumulate(out, x):
    out += 2 * x


def two_steps(out, x):
    out[0] = 9
    out[1] = x[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    agree(accumulate, laid_out(random(5, 9), layout), laid_out(random(5, 9, seed=1), layout))


@hypothesis.settings(max_examples=15)
@hypothesis.given(*[mb.testing.shapes(1, 1, max_side=70)] * 3)
def test_a_layer_over_shapes(m, k, n):
    agree(lambda x, w, b: np.tanh(x @ w + b), random(*m, *k), random(*k, *n) / 4, random(*n))


def test_overlapping_arguments():
    x = random(8)
    agree(accumulate, x[1:], x[:-1])
    agree(accumulate, x, x[::-1])
    agree(accumulate, x, np.broadcast_to(x[:1], 8))
    agree(two_steps, x, x)
    agree(two_steps, x[::2], x[1::2])


@every_backend
def test_overlap_that_would_change_the_answer_is_refused(backend):
    x = np.zeros(4)
    with pytest.raises(mb.ShapeError, match="overlaps"):
        mb.kernel(two_steps, backend=backend)(x, x[:2])
    assert not x.any()


@every_backend
def test_buffers_and_dlpack_are_read_and_written(backend):
    class Exporter:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    run, numbers, x = mb.kernel(accumulate, backend=backend), array.array("d", [1, 2]), np.ones(2)
    run(numbers, Exporter(x))
    run(Exporter(x), memoryview(numbers))
    assert (numbers.tolist(), x.tolist()) == ([3, 4], [7, 9])


@every_backend
def test_a_wrong_dtype_shape_or_count_is_refused(backend):
    run = mb.kernel(accumulate).compile(random(3), random(3), backend=backend)
    with pytest.raises(mb.TraceError, match=r"'x' must be f32\[3\], but is f64\[3\]"):
        run(random(3), np.zeros(3))
    with pytest.raises(mb.ShapeError, match=r"'out' must be f32\[3\], but is f32\[4\]"):
        run(random(4), random(3))
    with pytest.raises(mb.TraceError, match="got 1"):
        run(random(3))


@every_backend
@pytest.mark.parametrize("size", [2**50, 2**62])
def test_a_failed_allocation_raises_memory_error(size, backend):
    def scratch(sizes):
        cells = np.zeros(sizes[0])
        cells[sizes[1]] = 1
        return cells[sizes[2]]

    run = mb.kernel(scratch, backend=backend)
    with pytest.raises(MemoryError):
        run(np.array([size, 1, 1]))
    assert run(np.array([4, 1, 1])) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda n: np.zeros((n[0], n[0])).sum(),
        lambda n: n[:0].reshape(n[0], n[0]).sum(),
        lambda n: np.pad(n, n[1]).sum(),
    ],
)
def test_sizes_from_the_data_do_not_wrap(function):
    refuses(MemoryError, "too big", function, np.array([2**32, 2**63 - 1]))


@every_backend
def test_threads_trace_and_call_at_once(backend):
    @mb.kernel(backend=backend)
    def total(x):
        so_far = mb.var(0)
        for i in mb.range(len(x)):
            so_far.value += x[i]
        return so_far.value

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: total(np.arange(n)), [3, 4, 5] * 8))
    assert found == [3, 6, 10] * 8
