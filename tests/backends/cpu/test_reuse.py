"""Memory that is shared or handed on: a dying temporary's rows, and a large constant."""

import gc

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random


def allocations(function, *args):
    return mb.kernel(function, schedule=mb.Schedule(threads=1)).lower(*args).count("call @mb_free")


def test_a_softmax_between_products_works_in_place():
    def mixed(a, b, c):
        return mb.nn.softmax(a @ b) @ c

    args = random(200, 8), random(8, 100), random(100, 16)
    agree(mixed, *args)
    assert allocations(mixed, *args) == allocations(lambda a, b, c: (a @ b) @ c, *args)


@pytest.mark.parametrize(
    "between",
    [
        lambda s: mb.nn.softmax(s[::-1]),
        lambda s: mb.nn.softmax(s.T),
        lambda s: mb.nn.softmax(s[:, ::-1]),
        lambda s: mb.nn.softmax(s + s[0]),
        lambda s: mb.nn.softmax(s) @ s,
        lambda s: mb.nn.layer_norm(s)[:, ::-1],
    ],
)
def test_rows_that_are_still_needed_are_not_overwritten(between):
    agree(lambda a: between(a @ a.T) @ a, random(100, 8) / 4, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("results", "freed"),
    [
        (lambda t: (t + 1,), 0),
        (lambda t: (t + 1, t * t), 0),
        (lambda t: (t + 1, t), 0),
        (lambda t: (t[::-1], t + 1), 0),
        (lambda t: (t + t.T,), 1),
        (lambda t: (t - t[0],), 1),
        (lambda t: (t > 0,), 1),
    ],
)
def test_a_result_takes_the_place_of_what_it_is_made_from(results, freed):
    def late(x):
        t = x.cumsum(0)
        return results(t * t[-1, -1])

    agree(late, x := random(100, 100), rtol=1e-4, atol=1e-4)
    assert allocations(late, x) == freed


def test_updates_are_the_epilogues_of_their_gradients():
    def loss(weights, x):
        return np.sum(np.tanh(np.tanh(x @ weights[0]) @ weights[1]) @ weights[2] * x)

    def step(weights, x):
        return [w - g for w, g in zip(weights, mb.grad(loss)(weights, x), strict=True)]

    args = [random(64, 64, seed=i) / 8 for i in range(3)], random(48, 64)
    assert "loops [64, 64]" not in mb.kernel(step).lower(*args, stage="fused")
    agree(step, *args, rtol=1e-4, atol=1e-4)


def test_a_large_table_is_a_snapshot_that_outlives_its_kernel():
    table = np.arange(2.0**20)
    run = mb.kernel(lambda ids: table[ids]).compile(np.arange(2))
    table[:] = 0
    gc.collect()
    assert run(np.array([5, 2**20 - 1])).tolist() == [5, 2**20 - 1]
