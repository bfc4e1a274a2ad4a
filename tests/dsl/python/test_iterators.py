"""Generators, comprehensions and `itertools` become the loops that consume them."""

import functools
import itertools
import operator

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import Cases, agree, random

X = random(20, dtype="d")
N = np.arange(20) % 6 + 1
case = Cases()


def chain_from(n):
    while n != 1:
        yield n
        n = n // 2 if n % 2 == 0 else 3 * n + 1


def neighbours(i, j, size):
    for di, dj in ((0, 1), (1, 0), (0, -1), (-1, 0)):
        if 0 <= i + di < size and 0 <= j + dj < size:
            yield i + di, j + dj


def until_large(x, limit):
    for v in x:
        if v > limit:
            return
        yield v
    yield from x[::-1]


@case(N)
def consumes_a_generator(starts):
    return [(sum(1 for _ in chain_from(n)), max(chain_from(n + 1))) for n in starts]


@case(random(20, 20, dtype="d"))
def counts_peaks(a):
    peaks = 0
    for i, j in np.ndindex(a.shape):
        for p, q in neighbours(i, j, len(a)):
            if a[p, q] > a[i, j]:
                break
        else:
            peaks += 1
    return peaks


@case(X, 1.0)
def jumps_out_of_a_generator(x, limit):
    total = sum(until_large(x, limit))
    for i, v in enumerate(until_large(x, 100 * limit)):
        if v < 0:
            continue
        total += v
        if i > 30:
            return total, i
    return total, -1


@case(X, slow=True)
def nested_comprehensions(x):
    gaps = [b - a for i, a in enumerate(x) if a > 0 for b in x[:i] if b > a]
    return gaps, {int(v * 2) for v in x}, {i: v for i, v in enumerate(x) if v > 1}


@case(X)
def closures_see_the_last_item(x):
    scalers = [lambda v: v * k for k in range(30)]  # noqa: B023
    return scalers[3](x)


@case(X)
def combines(x):
    closest = min(abs(a - b) for a, b in itertools.combinations(x, 2))
    rises = sum(b > a for a, b in itertools.pairwise(x))
    return closest, rises, list(itertools.accumulate(x)), sum(itertools.chain(x, x[:5]))


@case(X)
def counts_without_end(x):
    for i in itertools.count(3, 2):
        if x[i % len(x)] > 0 and i > 20:
            return i, list(itertools.islice(chain_from(i), 4))
    return None


@case(X)
def maps_and_filters(x):
    positive = list(map(np.sqrt, filter(lambda v: v > 0, x)))
    return positive, functools.reduce(operator.add, x), next((v for v in x if v > 0), -1.0)


@case(X, 2)
def repeats_and_permutes(x, r):
    total = 0.0
    for step in itertools.repeat(x[0], 100_000):
        total += step
    return total, [a - b for a, b in itertools.permutations(x[:3], r)]


@case(X)
def zips_a_filled_list_with_a_plain_one(x):
    return [a * b for a, b in zip([1, 2, 3], [v for v in x if v > 0], strict=False)]


@case(X)
def sorts_a_generator(x):
    return sorted((v, i) for i, v in enumerate(x))


@case(X)
def applies_a_function(x):
    folded = np.vectorize(lambda v, k: v if v > 0 else -v * k)(x.reshape(4, 5), np.arange(5))
    ranges = np.apply_along_axis(np.ptp, 0, folded)
    return folded, ranges, np.apply_along_axis(lambda line: line[:2] * 2, 0, folded)


@pytest.mark.parametrize(("function", "args"), case)
def test_agrees_with_python(function, args):
    agree(function, *args)


def test_a_long_generator_is_not_unrolled():
    def squares(x):
        for v in x:
            yield v * v

    kernel = mb.kernel(lambda x: sum(squares(x)))
    assert len(kernel.mlir(np.ones(9000)).splitlines()) < 100
