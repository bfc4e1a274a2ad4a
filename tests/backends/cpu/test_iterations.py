"""Users' loops: which get threads, lanes and fewer checks, and that nothing else changes."""

import math
import re

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.backends.llvm.target import host
from tests.backends.cpu import loop_programs
from tests.helpers import agree, random

CPU = ["cpu"]


def has_threads(function, *args):
    return "@mb_parallel" in mb.kernel(function).lower(*args)


def has_lanes(function, *args):
    return "vector<" in mb.kernel(function).lower(*args)


@pytest.mark.parametrize("seed", range(12))
def test_random_loops_do_what_python_does(seed):
    loop_programs.check(seed)


def escape_times(c, out, limit):
    for i in range(len(c)):
        z = 0j
        for step in range(limit):  # noqa: B007
            z = z * z + c[i]
            if z.real * z.real + z.imag * z.imag > 4:
                break
        out[i] = step + z.real


def collatz(out):
    for i in range(len(out)):
        n, steps = i + 1, 0
        while n != 1:
            n = 3 * n + 1 if n & 1 else n >> 1
            steps += 1
        out[i] = steps


def pulls(places, out):
    for i in range(len(places)):
        for j in range(i + 1, len(places)):
            gap = places[j] - places[i]
            out[i] += gap / np.sqrt(gap @ gap) ** 3


@pytest.mark.parametrize("size", [7, 64, 131])
def test_iterations_in_lanes(size):
    agree(escape_times, random(size, dtype=complex) / 2, np.zeros(size), 60, backends=CPU, rtol=0)
    agree(collatz, np.zeros(size, int), backends=CPU)
    agree(pulls, random(size, 3, dtype=float), np.zeros((size, 3)), backends=CPU)
    assert has_lanes(escape_times, np.zeros(64, complex), np.zeros(64), 60)


def test_a_counter_that_is_read_after_its_loop():
    def stale(stops):
        found = np.zeros(len(stops))
        for i in range(len(stops)):
            for k in range(stops[i]):  # noqa: B007
                pass
            found[i] = k
        return found

    agree(stale, np.arange(1, 41) % 3, backends=CPU)
    with pytest.raises(UnboundLocalError):
        mb.kernel(escape_times)(np.zeros(64, complex), np.zeros(64), 0)


def rows(a):
    for i in range(len(a)):
        for j in range(1, a.shape[1]):
            a[i, j] += a[i, j - 1]


def columns(a):
    for j in range(a.shape[1]):
        for i in range(1, len(a)):
            a[i, j] += a[i - 1, j]


def pairs(a):
    flat = a.reshape(-1)
    for i in range(len(flat) // 2):
        flat[2 * i], flat[2 * i + 1] = flat[2 * i + 1], math.sin(flat[2 * i])


def below_a_pivot(a):
    for i in range(4, len(a)):
        a[i] -= a[i, 3] * a[3]


def shifted(a):
    flat = a.reshape(-1)
    for i in range(len(flat) - 1):
        flat[i] = math.sin(flat[i + 1])


def wrapping(a):
    flat = a.reshape(-1)
    for i in range(-len(flat), len(flat)):
        flat[i] = math.sin(flat[i])


def running_total(a):
    flat, total = a.reshape(-1), 0.0
    for i in range(len(flat)):
        total += flat[i]
        flat[i] = total


def passed_on(a):
    flat, counts = a.reshape(-1), np.zeros(4)
    for i in range(len(flat)):
        counts[i % 4] = counts[i % 3] + flat[i]
    return counts


def reset(a):
    total = 0.0
    for x in a.reshape(-1):
        total = 0.0 if x > 3 else total + math.sin(x)
    return total


def totals(a):
    total, count, counts = 1.0, 5, np.ones(7)
    for x in a.reshape(-1):
        if x > 0:
            total -= math.sin(x)
            count += 1
        counts[int(x)] += 2
    return total, count, counts


@pytest.mark.parametrize(
    ("function", "is_shared"),
    [(function, True) for function in (rows, columns, pairs, below_a_pivot, totals)]
    + [(function, False) for function in (shifted, wrapping, running_total, passed_on, reset)],
)
def test_threads_take_only_iterations_that_cannot_meet(function, is_shared):
    a = random(300, 401, dtype=float)
    assert has_threads(function, a) == is_shared
    agree(function, a, backends=CPU, atol=1e-8)


def test_totals_in_lanes_do_not_depend_on_the_threads():
    @mb.kernel
    def area(x):
        total, count = 0.0, 0
        for value in x:
            while value > 0.01:
                total, count, value = total + value * value, count + 1, value * 0.9
        return total, count

    x, before = random(50_003, dtype=float), mb.get_num_threads()
    try:
        results = {(mb.set_num_threads(count), area(x))[1] for count in (1, 2, 3)}
    finally:
        mb.set_num_threads(before)
    (result,) = results
    np.testing.assert_allclose(result, area.__wrapped__(x))


@pytest.mark.parametrize("bad", [(5, 6), (6, 5), (40_000, 3), (99_999, 99_998)])
def test_the_error_is_the_earliest_iterations(bad):
    @mb.kernel
    def look_up(table, first, second, out):
        for i in range(len(out)):
            x = table[first[i]]
            while x < 100:
                x = x * x + 2
            out[i] = x + table[second[i]]

    first, second = np.zeros((2, 100_000), int)
    first[bad[0]], second[bad[1]] = 10, 20
    with pytest.raises(mb.BoundsError, match=f"index {10 if bad[0] < bad[1] else 20} "):
        look_up(np.ones(4), first, second, np.zeros(100_000))


def segment(x, ends):
    total = np.float32(0)
    for k in range(ends[0], ends[1]):
        total += x[k]
    return total


@pytest.mark.parametrize("ends", [(3, 90), (-20, 10), (50, 40), (2**63 - 1, -(2**63))])
def test_a_range_from_the_data_is_tested_once(ends):
    x, ends = random(100), np.array(ends)
    agree(segment, x, ends, backends=CPU)
    assert re.search(r"fadd[ a-z]* <\d+ x float>", mb.kernel(segment).lower(x, ends, stage="llvm"))


@pytest.mark.parametrize("ends", [(90, 101), (-101, 5), (0, 2**63 - 1), (-(2**63), 5)])
def test_a_range_that_leaves_the_array_still_fails(ends):
    with pytest.raises(mb.BoundsError):
        mb.kernel(segment)(random(100), np.array(ends))


def test_a_counter_is_not_checked_but_what_doubles_is():
    def grow(x, doubles):
        k = 1
        for value in x:
            if value > 0:
                k += k if doubles else 1
        return k

    assert "with.overflow" not in mb.kernel(grow).lower(np.ones(70), False, stage="llvm")
    with pytest.raises(OverflowError, match="64 bits"):
        mb.kernel(grow)(np.ones(70), True)


def eliminate(a):
    for k in range(len(a)):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :]
        for i in range(len(a)):
            a[i, :5] -= 0.01 * a[k, :5]


def smear(a):
    for k in range(1, len(a)):
        a[k, 1:] += a[k, :-1] / 8
        a[k:, k] += a[k - 1 : -1, k] / 8
        a[k:, k:] -= a[k, k:] / 8


@pytest.mark.parametrize(("function", "copies"), [(eliminate, False), (smear, True)])
def test_only_ranges_that_may_overlap_are_copied(function, copies):
    a = random(40, 40, dtype=float) + 20 * np.eye(40)
    agree(function, a, backends=CPU)
    assert bool(re.search(r"\bt\d+:", mb.kernel(function).lower(a, stage="fused"))) == copies


@pytest.mark.skipif(not host().is_x86, reason="names x86 processors")
@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v4"])
def test_lanes_compile_with_and_without_registers_for_masks(cpu, tmp_path):
    compiled = mb.kernel(escape_times).compile(np.zeros(640, complex), np.zeros(640), 9)
    assert compiled.export(tmp_path, cpu=cpu)[1].stat().st_size
