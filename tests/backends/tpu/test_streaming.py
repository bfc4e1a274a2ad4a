"""Arrays that do not fit in VMEM: loops as grids, DMA, and the rows of large tables."""

import re

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from tests.backends.tpu.models import blocked_attention
from tests.helpers import random, refuses

DTYPES = [np.float32, ml_dtypes.bfloat16, np.int64, np.uint8]


def grids(kernels):
    found = (re.search(r"iteration_bounds = array<i64: ([\d, ]+)>", x.text()) for x in kernels)
    return [[*map(int, match[1].split(","))] for match in found if match]


def has_dma(kernels):
    return any("tpu.enqueue_dma" in kernel.text() for kernel in kernels)


def test_loops_over_blocks_are_the_grid(on_tpu, launched):
    on_tpu(blocked_attention, *random(3, 8, 64, 32), vmem_bytes=2**18)
    assert grids(launched) == [[8, 4]]
    assert not has_dma(launched)
    assert "arbitrary" not in launched[0].text()


def tiles(x):
    for i in mb.range(0, x.shape[0], 16):
        for j in mb.range(0, x.shape[1], 128):
            x[i : i + 16, j : j + 128] += 1


def rows(x):
    out = np.zeros_like(x)
    for i in mb.prange(3, len(x) - 5):
        out[i] = x[i] * 2
    return out


def ragged(x):
    for i in mb.range(0, len(x), 40):
        x[i : i + 40] -= x[i : i + 40].max(0)


def carried(x):
    total = np.zeros_like(x[:16])
    for i in mb.range(len(x) // 16):
        total = np.maximum(total, x[16 * i : 16 * i + 16])
        x[16 * i : 16 * i + 16] = total
    return total


def revisited(x):
    out = np.ones((len(x), 128), x.dtype)
    for i in mb.prange(0, len(x), 32):
        for j in mb.range(0, x.shape[1], 128):
            out[i : i + 32] += x[i : i + 32, j : j + 128]
    return out


def vectors(x):
    for i in mb.range(0, len(x), 16):
        if isinstance(x, np.ndarray):
            x[i : i + 16, 128:] = x[i : i + 16, :128] * 2
            continue
        mb.vector.store(mb.vector.load(x, (i, 0), (16, 128)) * 2, x, (i, 128))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", [tiles, rows, ragged, carried, revisited, vectors])
def test_slices_that_step_are_windows(on_tpu, launched, function, dtype):
    on_tpu(function, random(256, 256, dtype=dtype), vmem_bytes=3 * 2**15)
    assert grids(launched)


def stencil(x, at):
    for i in mb.range(1, 20):
        x[i] = x[i - 1] + x[i + 1]


def chased(x, at):
    for i in mb.range(len(at)):
        x[at[i], 5] = x[at[i - 1], at[i]]


def across(x, at):
    for j in mb.range(3):
        for i in mb.range(0, 48, 16):
            x[i : i + 16] += x[100 + j : 116 + j]


def updated(x, at):
    x[at[0] : at[0] + 3] = x[:3]
    x[at[1], at[2]] = 7
    return x[at[0] + 1]


def scattered(x, at):
    np.add.at(x, (at, at[::-1]), x[0, :5])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", [stencil, chased, across, updated, scattered])
def test_other_slices_are_copied_by_dma(on_tpu, launched, function, dtype):
    on_tpu(function, random(250, 200, dtype=dtype), np.array([127, 3, -1, 199, 3]), blocked=True)
    assert has_dma(launched)


def test_copies_of_one_array_stay_apart(on_tpu):
    def mirrored(x):
        p, q = x.copy(), x.copy()
        for i in mb.range(6):
            p[5 - i] = x[i] + x[200 - i]
            q[5 - i] += 2 * x[i]
        return p, q

    on_tpu(mirrored, random(256, 128), blocked=True)


def test_a_cache_is_updated_where_it_is(on_tpu, launched):
    def update(cache, new, at):
        cache[:, at] = new

    on_tpu(update, random(4, 256, 128), random(4, 128), 77, blocked=True)
    assert launched[-1].aliases
    assert launched[-1].vmem < 2**16


def test_a_small_write_at_a_fixed_place_does_not_copy_the_array(on_tpu, launched):
    def update(cache, new):
        cache[-3:, 5:], cache[7] = new[:, 5:] * 2, new[0]

    on_tpu(update, random(500, 200, dtype=np.int64), random(3, 200, dtype=np.int64), blocked=True)
    assert all(x.shape != (500, 200) for kernel in launched for x in kernel.outputs)


def test_a_failed_check_survives_later_steps(options):
    def shifted(x, at):
        for i in mb.prange(len(x)):
            x[i] = x[i] + at[at[i]]

    at = np.zeros(256, np.int32)
    at[7] = 256
    backends = {"tpu": options | {"vmem_bytes": 2**16}}
    refuses(
        mb.BoundsError, "index 256", shifted, random(256, 128, dtype="i4"), at, backends=backends
    )


@pytest.mark.parametrize(
    ("shape", "ids", "dtype"),
    [
        ((300, 72), np.array([5]), np.float32),
        ((300, 72), np.int32([[299, -300, 7], [7, -1, 150], [0, 8, 296]]), np.int64),
        ((301, 2100), np.arange(20, dtype=np.uint8) * 12, ml_dtypes.bfloat16),
        ((90, 3, 20), np.array([89, -2]), np.float32),
    ],
)
def test_rows_of_a_table_follow_prefetched_ids(on_tpu, launched, shape, ids, dtype):
    on_tpu(lambda table, ids: table[ids] * 2, random(*shape, dtype=dtype), ids, blocked=True)
    assert any("memory_space<smem>" in kernel.text() for kernel in launched)


GATHERS = {
    "one of each row": lambda x, at: x[np.arange(len(at)), at],
    "along rows": lambda x, at: np.take_along_axis(x[:9].reshape(3, -1), at[:6].reshape(3, 2), 1),
    "of a vector": lambda x, at: x.reshape(-1)[at * 250],
    "rows by two ids": lambda x, at: x.reshape(300, 100, 3)[at[:3, None], at % 7],
    "rows of each matrix": lambda x, at: x.reshape(2, 4500, 10)[:, at],
    "whole matrices": lambda x, at: x.reshape(3, 100, 300)[at[:2] % 3],
}


@pytest.mark.parametrize("dtype", DTYPES[1:3])
@pytest.mark.parametrize("name", GATHERS)
def test_other_gathers_follow_prefetched_ids(on_tpu, launched, name, dtype):
    at = np.int32([299, -300, 7, 7, -1, 150, 0, 8, 128, 127, 16])
    on_tpu(GATHERS[name], random(300, 300, dtype=dtype), at, vmem_bytes=2**15)
    assert any("memory_space<smem>" in kernel.text() for kernel in launched)


def added_rows(x, at, new):
    np.add.at(x, at, new)


def placed_rows(x, at, new):
    x.reshape(5, 50, 200)[np.arange(5), at % 50] = new


@pytest.mark.parametrize("function", [added_rows, placed_rows])
def test_a_scatter_of_rows_moves_a_row_at_a_time(on_tpu, launched, function):
    on_tpu(function, random(250, 200), np.array([127, 3, -1, 199, 3]), random(5, 200), blocked=True)
    assert has_dma(launched)
    assert launched[-1].text().count("scf.for") == 1


def test_a_dynamic_slice_too_large_for_vmem(on_tpu, launched):
    def halves(x, at):
        x[at[0] % 2] = x[at[1] % 2] * 2

    on_tpu(halves, random(2, 128, 256, dtype=np.int64), np.array([1, 0]), blocked=True)
    mb.kernel(halves).lower(mb.spec((2, 4096, 4096), "f4"), mb.spec((2,), int), backend="tpu")


def test_an_id_outside_a_table_raises(options):
    backends, ids = {"tpu": options | {"vmem_bytes": 2**17}}, np.array([1, 300])
    refuses(mb.BoundsError, "index 300", lambda x, i: x[i], random(300, 8), ids, backends=backends)


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (lambda x: np.cumsum(x), (3000,), np.int32),
        (lambda x: np.cumsum(x * 2, 0) - x, (700, 130), np.float32),
        (lambda x: np.cumprod(x | 1, 1, np.int8), (2, 2000, 3), np.int8),
    ],
)
def test_a_running_total_carries_across_the_grid(on_tpu, launched, function, shape, dtype):
    on_tpu(function, random(*shape, dtype=dtype), blocked=True)
    assert any("arbitrary" in kernel.text() for kernel in launched)
