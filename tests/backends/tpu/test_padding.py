"""Sizes that are known only at run time, up to a static bound."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random, refuses

PARTS = {
    "sums": lambda x, n: (x[: n + 1].sum(0), x[:, : n + 1].max(1)),
    "product": lambda x, n: x[:n].T @ x[:n],
    "tail": lambda x, n: (x[n:].sum(0), (x[n::3] * 2).sum(), x[2:n, n:].sum()),
    "scan": lambda x, n: np.cumsum(x[: n + 1], 0)[-1],
    "positions": lambda x, n: (x[: n + 1] * np.arange(n + 1, dtype="f4")[:, None]).argmax(0),
    "flipped": lambda x, n: (x[:n][::-1] * x[:n]).sum(0),
    "a size of 1": lambda x, n: (x[: n % 13 * n + 1, 1 : n + 1] * x[: n + 1, :n][:, :39]).sum(),
    "into a fixed size": lambda x, n: x[:14, :3] + x[: n % 49 + 1, :3],
    "heads": lambda x, n: x[: n + 1].reshape(-1, 2, 20).mean(0),
    "write": lambda x, n: x.__setitem__(slice(n), x[:n] * 2),
    "write tail": lambda x, n: x.__setitem__((slice(3), slice(n, None, 2)), 7),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_what_lies_past_the_end_does_not_count(on_tpu, launched, name):
    for n in (0, 13, 49):
        on_tpu(lambda x, at: PARTS[name](x, at[0]), random(50, 40), np.array([n]), blocked=n == 13)


def test_a_size_of_1_that_stretches_past_every_bound_raises(options):
    def kernel(x, at):
        return (x[: at[0]] * np.arange(at[1], dtype="f4")).sum()

    refuses(
        mb.BackendError, "passed 9", kernel, random(9), np.array([1, 10]), backends={"tpu": options}
    )


def test_slices_that_may_broadcast_need_no_gather(launched):
    specs = [mb.spec((n, 512), np.float32) for n in (50000, 60000)]
    mb.kernel(lambda x, y, at: (x[: at[0]] * y[: at[0]]).sum(0)).lower(
        *specs, mb.spec((1,), int), backend="tpu"
    )
    assert not any("gather" in kernel.text() for kernel in launched)


def test_one_compilation_serves_every_int_argument(options):
    kernel = mb.kernel(lambda x, n: x[:, : n + 1].sum(1), backend="tpu", **options)
    run = kernel.compile(x := random(8, 300), 0)
    for n in (0, 150, 400, -3):
        np.testing.assert_allclose(run(x, n), x[:, : n + 1].sum(1), atol=1e-4)


def triangle(x):
    for i in mb.range(len(x)):
        x[i, :i] = x[i, i:].sum()


def test_slices_that_change_size_in_a_loop(on_tpu, launched):
    on_tpu(triangle, random(8, 140))


def first_blocks(x, at):
    for i in range(0, at[0], 24):
        x[i : i + 24, 1::2] += x[i : i + 24, ::2].max(0)


@pytest.mark.parametrize("stop", [30, 250])
def test_a_loop_over_blocks_that_ends_at_run_time(on_tpu, launched, stop):
    on_tpu(first_blocks, random(250, 130), np.array([stop]), vmem_bytes=2**18)
    mb.kernel(first_blocks).lower(mb.spec((65536, 512), "f4"), mb.spec((1,), int), backend="tpu")
    assert max(kernel.vmem for kernel in launched) < 2**20


def test_long_slices_that_start_at_run_time_take_few_ops(on_tpu, launched):
    def segments(x, ends):
        out = np.empty((len(ends) - 1, *x.shape[1:]), x.dtype)
        for i in mb.range(len(out)):
            out[i] = x[ends[i] : ends[i + 1]].sum(0)
        return out

    on_tpu(segments, random(100, 130), np.array([0, 37, 37, 100]), blocked=True)
    for shape in (65536, 512), (100_000,):
        mb.kernel(segments).lower(mb.spec(shape, "f4"), mb.spec((99,), int), backend="tpu")
        assert not any("gather" in kernel.text() for kernel in launched)


def decode(q, keys, values, at):
    scores = np.einsum("hd,htd->ht", q, keys[:, : at[0] + 1])
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("ht,htd->hd", weights, values[:, : at[0] + 1]) / weights.sum(1)[:, None]


@pytest.mark.parametrize("position", [0, 127, 128, 499])
def test_the_blocks_after_a_position_are_skipped(on_tpu, launched, position):
    keys, values = random(2, 2, 500, 64)
    keys[:, position + 1 :] = values[:, position + 1 :] = np.nan
    on_tpu(decode, random(2, 64), keys, values, np.array([position]), vmem_bytes=2**20)
    assert "scalar_prefetch = 2" in launched[-1].text()
