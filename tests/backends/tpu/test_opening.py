"""Loops and branches around arrays that need grids, which run between kernels."""

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.backends.tpu import simulator
from modelbuilder.backends.tpu.executable import Function
from modelbuilder.backends.tpu.kernels.kernel import parts_of
from modelbuilder.backends.tpu.steps import Runner
from tests.helpers import random, refuses


def clipped(x, n):
    if (norm := np.sqrt((x * x).sum())) > n.astype(np.float32):
        x = x / norm
    return x + 1


def guarded(x, n):
    if np.isfinite(x).all() and n:
        x -= x.T


def relaxed(x, n):
    for _ in range(n):
        x[1:-1, 1:-1] = (x[2:, 1:-1] + x[1:-1, :-2]) / 2
        x[0] = x[-1] = 0


def converged(x, n):
    v, steps = x[0].copy(), 0
    while abs(v).max() > 0.1 and steps < n:
        v, steps = (x * x) @ v / 999, steps + 1
    return v, steps


def stacked(x, n):
    layers = np.stack([x, x.T, -x, 2 * x]) / 30
    for i in mb.range(n, 0, -1):
        if i == 2:
            continue
        x = x + np.tanh(x @ layers[i])
        layers[i - 1, :, 1:] += x[:, 1:] / 99
    return x, layers


def nested(x, n):
    total, flat = np.zeros(len(x), x.dtype), x.reshape(-1)
    for i in mb.range(n):
        for j in mb.range(0, 2 * i, 2):
            x[i + j] = x.max(0)
            flat *= 0.5
    for i in range(n):
        total += (x * x[i]).sum(1)
        if total[0] > 0:
            break
    return total


@pytest.mark.parametrize("function", [clipped, guarded, relaxed, converged, stacked, nested])
def test_plain_python_on_arrays_that_need_grids(on_tpu, launched, function):
    for at in np.array([[0], [3]]):
        on_tpu(lambda x, at: function(x, at[0]), random(132, 132), at, vmem_bytes=2**16)
    assert any("iteration_bounds" in kernel.text() for kernel in launched)
    assert "stablehlo.while" in launched.stablehlo or "stablehlo.case" in launched.stablehlo


def test_a_loop_is_not_unrolled(launched):
    def kernels(n):
        mb.kernel(lambda x: relaxed(x, n)).lower(mb.spec((4096, 4096), np.float32), backend="tpu")
        return len(launched)

    assert kernels(100) == kernels(1000)


def endless(x, at):
    i = 0
    while x.min() < np.inf:
        x, i = x * x[at[i]], i + 1
    return x


def test_the_first_failed_check_ends_a_loop(options):
    x, backends = np.ones((130, 130), np.float32), {"tpu": options | {"vmem_bytes": 2**16}}
    refuses(mb.BoundsError, "index 131", endless, x, np.array([1, 131, 132]), backends=backends)


def test_xla_does_what_the_simulator_does_between_kernels(options, monkeypatch):
    jax = pytest.importorskip("jax")

    def launch(kernel, parts):
        shapes = [jax.ShapeDtypeStruct(*part) for part in parts_of(kernel.outputs)]
        return jax.pure_callback(
            lambda *xs: simulator.launch(kernel, list(map(np.asarray, xs))), shapes, *parts
        )

    def through_xla(self, *parts):
        return jax.jit(lambda *xs: self._run(Runner(launch, jax.numpy, jax.lax), *xs))(*parts)

    monkeypatch.setattr(Function, "_simulated", through_xla)
    x, backends = random(130, 130), {"tpu": options | {"vmem_bytes": 2**16}}
    mb.testing.check(lambda x, at: stacked(x, at[0]), x, np.array([3]), backends=backends)
    refuses(mb.BoundsError, "index 1 ", endless, x, np.array([0]), backends=backends)
