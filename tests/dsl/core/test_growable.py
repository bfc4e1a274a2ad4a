"""Storage whose shape changes inside loops."""

import numpy as np

import modelbuilder as mb
from modelbuilder.dsl.core.growable import Growable
from tests.helpers import agree, random, refuses


def test_appending_numbers_and_rows():
    def collect(x):
        numbers, rows = Growable(np.float64, 1), Growable(x.dtype, 2)
        for i in mb.range(len(x)):
            with mb.if_(x[i, 0] > 0):
                numbers.append(x[i, 0])
                rows.append(2 * x[i])
        return numbers.array(), rows.array()

    def twin(x):
        return x[x[:, 0] > 0, 0].astype(float), 2 * x[x[:, 0] > 0]

    agree(collect, random(200, 3), twin=twin)


def test_assigning_what_was_computed_from_the_contents():
    def step(x):
        return np.concatenate([x[::-1], x[x > 0] - 1, x[1:]])

    def evolve(x):
        held = Growable(x.dtype, 1)
        held.assign(x)
        before = held.array() * 2
        for _ in mb.range(4):
            held.assign(step(held.array()))
            held.array()[0] = 5
        return held.array(), before

    def twin(x):
        before = x * 2
        for _ in range(4):
            x = step(x)
            x[0] = 5
        return x, before

    agree(evolve, random(9000), twin=twin)


def test_a_stack_for_each_parallel_iteration():
    def totals(counts):
        out = np.zeros(len(counts), int)
        for i in mb.prange(len(counts)):
            stack = Growable(int, 2, {1: 2})
            for j in mb.range(counts[i]):
                stack.append(np.array([j, 1]))
            stack.resize(counts[i] // 2)
            out[i] = (stack.array() @ np.array([1, 2])).sum()
        return out

    agree(totals, np.arange(0, 99, 7), twin=lambda n: n // 2 * (n // 2 + 3) // 2)


def test_errors():
    def ragged(x):
        rows = Growable(x.dtype, 2)
        for i in mb.range(1, 3):
            rows.append(x[:i])

    def shared(x):
        numbers = Growable(x.dtype, 1)
        for i in mb.prange(3):
            numbers.append(x[i])

    refuses(mb.ShapeError, "a row of size 2 to rows of size 1", ragged, random(3))
    refuses(mb.TraceError, "race", shared, random(3))
