"""Loops, conditions and vectors, against plain Python."""

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random, refuses


@pytest.mark.smoke
def test_scalar_loops_and_conditions(on_tpu):
    def score(a, out):
        for i in mb.prange(len(a)):
            points = mb.var(np.float32(0))
            for j in mb.range(len(a[i])):
                with mb.if_(a[i, j] < 0):
                    points.value -= 1
                with mb.else_():
                    points.value += a[i, j]
            out[i] = points.value

    def twin(a, out):
        out[:] = np.where(a < 0, -1, a).sum(1)

    on_tpu(score, random(9, 7), random(9), twin=twin)


def test_while(on_tpu):
    def steps(n):
        rest, count = mb.var(n), mb.var(0)
        for _ in mb.while_(lambda: rest.value != 1):
            rest.value = np.where(rest.value % 2 == 0, rest.value // 2, 3 * rest.value + 1)
            count.value += 1
        return count.value

    on_tpu(steps, np.int32(27), twin=lambda n: np.int64(111))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64])
def test_dynamic_rows(on_tpu, dtype):
    def running(x, n):
        for i in mb.range(1, n):
            x[i] += x[i - 1]
            x[i, 3:140:2] = x[0, 5:142:2]

    def twin(x, n):
        for i in range(1, n):
            x[i] += x[i - 1]
            x[i, 3:140:2] = x[0, 5:142:2]

    on_tpu(running, random(11, 200, dtype=dtype), 9, twin=twin)


def test_tiles_with_a_carried_vector(on_tpu):
    def tiled(a, b):
        out = mb.empty((a.shape[0], b.shape[1]), np.float32)
        for i, j in mb.loop_nest([0, 0], out.shape, [8, 128]):
            total = mb.var(mb.vector.broadcast(np.float32(0), (8, 128)))
            for k in mb.range(0, a.shape[1], 128):
                rows = mb.vector.load(a, (i, k), (8, 128), padding=0)
                total.value += rows @ mb.vector.load(b, (k, j), (128, 128), padding=0)
            mb.vector.store(total.value, out, (i, j))
        return out

    on_tpu(tiled, random(19, 300), random(300, 140), twin=lambda a, b: a @ b)


@pytest.mark.parametrize("row", [0, 3, 9, 20])
def test_an_unaligned_row_may_overhang(on_tpu, row):
    def twin(x, row):
        return np.pad(x, ((0, 30), (0, 0)), constant_values=-1)[row : row + 4, 5:135]

    on_tpu(
        lambda x, row: mb.vector.load(x, (row, 5), (4, 130), -1), random(11, 200), row, twin=twin
    )


def test_a_dynamic_row_at_an_aligned_dynamic_column(on_tpu):
    def kernel(x):
        for i, j in mb.loop_nest([1, 0], x.shape, [1, 128]):
            mb.vector.store(2 * mb.vector.load(x, (i - 1, j), 128), x, (i, j))

    def twin(x):
        x[:] = x[0] * 2 ** np.arange(len(x))[:, None]

    on_tpu(kernel, random(5, 256), twin=twin)


def test_vector_ops(on_tpu):
    def kernel(x, i):
        v = mb.vector.load(x, (0, 0), x.shape)
        lanes = mb.vector.iota(v.shape, axis=0).astype(np.float32)
        return (
            (v.T * 2, v.reshape(4, 45), v.reshape(-1), v[2:5, 3:20], v[i], v[i, i], v[:, 7]),
            (v.sum(0), v.max(), (v / 2).prod(1), v.argmax(1), v @ v[0], v + lanes),
            (
                mb.vector.fma(v, v, 1),
                mb.vector.outerproduct(v[0], v[:, 1]),
                v + np.arange(30, dtype="f4"),
            ),
        )

    def twin(v, i):
        lanes = np.arange(6, dtype="f4")[:, None]
        return (
            (v.T * 2, v.reshape(4, 45), v.reshape(-1), v[2:5, 3:20], v[i], v[i, i], v[:, 7]),
            (v.sum(0), v.max(), (v / 2).prod(1), v.argmax(1), v @ v[0], v + lanes),
            (v * v + 1, np.outer(v[0], v[:, 1]), v + np.arange(30, dtype="f4")),
        )

    on_tpu(kernel, random(6, 30), np.int32(-2), twin=twin)


def test_an_array_carried_through_a_loop(on_tpu):
    def power_iteration(a, x):
        v = mb.var(x)
        for _ in mb.range(3):
            y = a @ v.value
            v.value = y / abs(y).max()
        return np.tanh(a * v.value)

    def twin(a, x):
        for _ in range(3):
            x = a @ x / abs(a @ x).max()
        return np.tanh(a * x)

    on_tpu(power_iteration, random(140, 140), random(140), twin=twin, blocked=True)


def test_a_reshaped_view_in_a_loop(on_tpu):
    def kernel(x):
        grid = x.reshape(4, 6)
        for i in mb.range(1, 4):
            grid[i] += grid[i - 1]

    def twin(x):
        x[:] = x.reshape(4, 6).cumsum(0).ravel()

    on_tpu(kernel, random(24), twin=twin)


@pytest.mark.parametrize("width", [20, 256])
def test_dynamic_elements_and_scatter(on_tpu, width):
    def kernel(x, i, rows):
        x[i, i + 1] = x[-i, 2 * i]
        x[i] *= 2
        np.add.at(x, (rows, 3), 1)
        x[rows, rows] = x[0, :4]

    on_tpu(kernel, random(9, width), 4, np.array([1, -1, 1, 5]))


def test_a_failed_check_raises_and_leaves_the_arguments(options):
    def kernel(x, n):
        for i in mb.range(n):
            x[i] = 1

    x = np.zeros((4, 3), np.float32)
    refuses(mb.BoundsError, "index 4 is out of bounds", kernel, x, 9, backends={"tpu": options})
    refuses(OverflowError, "32 bits", kernel, x, 2**40, backends={"tpu": options})
    refuses(
        mb.BoundsError,
        "index -7",
        lambda x, i: x[i],
        x,
        np.array([0, -7]),
        backends={"tpu": options},
    )
    assert not x.any()


def clipped_steps(x, limit):
    steps, total = 0, np.float32(0)
    while x.max() > limit:
        x, steps = x / 2, steps + 1
    for i in range(len(x)):
        if x[i, 0] < 0:
            continue
        total += x[i].sum()
        if total > 1000:
            break
    return x, steps, total


def relaxed(x, limit):
    for _ in range(70):
        x[1:] = (x[1:] + x[:-1]) / 2
    for j in range(len(x)):
        x[j:, j] *= 2
    return x


@pytest.mark.parametrize("function", [clipped_steps, relaxed])
def test_plain_python(on_tpu, function):
    on_tpu(function, random(12, 130), np.float32(0.3))
