"""Scatters at sizes that are computed ahead, and summed in parts."""

import numpy as np
import pytest

from tests.helpers import agree, random


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2"])
@pytest.mark.parametrize("limits", [None, (-1, 1.5)])
def test_a_histogram_counts_values_on_its_edges_as_numpy_does(dtype, limits):
    x = random(50_001, dtype=dtype)
    x[:24] = np.histogram_bin_edges(x, 23, limits)
    agree(lambda x: np.histogram(x, 23, limits)[0], x)


def test_a_histogram_leaves_out_what_is_beyond_its_range():
    x = np.array([np.nan, -np.inf, np.inf, -1e300, 1e300, 0, 1, 0.5])
    agree(lambda x: (np.histogram(x, 4, (0, 1)), np.histogram(x[1:], [0, 0.5, 1])), x)


@pytest.mark.parametrize("dtype", ["i4", "f8", "c16"])
@pytest.mark.parametrize("count", [1, 257, 100_003])
def test_many_sums_into_few_places(dtype, count):
    def tally(totals, x, weights):
        np.add.at(totals, (np.sin(x) * 7).astype(int), weights * weights + weights * 3)

    agree(tally, random(9, dtype=dtype), random(count, dtype=float), random(count, dtype=dtype))


def test_the_last_of_many_assignments_wins():
    def assign(out, x):
        out[(np.sin(x[:, 1:]) * 7).astype(int)] = np.exp(x[:, 1:])

    agree(assign, np.zeros(9), random(5, 300, dtype=float))


@pytest.mark.parametrize("order", ["C", "F"])
def test_whole_rows_are_updated_in_vectors_and_in_order(order):
    def update(table, at, rows):
        table[at[:4], 2:-1] = rows[:4, 3:]
        np.add.at(table, at, rows)
        np.maximum.at(table.T, at[:1], table[0, 0])
        table[at[5:]] = table[:4] + 1

    at = np.array([3, -1, 3, 0, 9, 9, 3, 1, -2])
    agree(update, np.array(random(11, 37), order=order), at, random(9, 37))
