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


def test_a_large_table_is_a_snapshot_that_outlives_its_kernel():
    table = np.arange(2.0**20)
    run = mb.kernel(lambda ids: table[ids]).compile(np.arange(2))
    table[:] = 0
    gc.collect()
    assert run(np.array([5, 2**20 - 1])).tolist() == [5, 2**20 - 1]
