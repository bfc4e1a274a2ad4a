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


@pytest.mark.slow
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


def test_a_prange_that_updates_its_own_row_gets_lanes():
    def all_pulls(places, out):
        for i in mb.prange(len(places)):
            for j in range(len(places)):
                gap = places[j] - places[i]
                out[i] += gap / np.sqrt(np.sum(gap * gap) + 1)

    args = random(45, 3, dtype=float), np.zeros((45, 3))
    assert re.search("sqrt.*vector<", mb.kernel(all_pulls).lower(*args))
    agree(all_pulls, *args, backends=CPU)


def test_lanes_that_join_an_inner_loop_late_keep_their_own_variables():
    def later_pairs(places, out):
        for i in range(len(places)):
            last, total = places[i, 1], 0.0
            for j in range(i + 1, len(places)):
                total += math.sqrt(abs(places[i, 0] - places[j, 0] * last))
                last = places[j, 1]
            out[i] = total

    args = random(45, 3, dtype=float), np.zeros(45)
    assert has_lanes(later_pairs, *args)
    agree(later_pairs, *args, backends=CPU)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_product_in_lanes_overflows_exactly_where_it_does_alone(sign):
    @mb.kernel
    def tripled(starts, out):
        for i in range(len(out)):
            n, x = int(starts[i]), 0.5
            while x < 9:
                x = math.exp(x)
            out[i] = 3 * n + int(x < 0)

    starts, out = np.full(64, sign * (2**63 // 3)), np.zeros(64, int)
    tripled(starts, out)
    assert "vector<" in tripled.lower(starts, out) and (out == 3 * starts).all()
    starts[11] += sign
    with pytest.raises(OverflowError):
        tripled(starts, out)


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


def largest_gap(x):
    gap = 0.0
    for i in range(1, len(x)):
        gap = max(gap, abs(x[i] - x[i - 1]))
    return gap


def lowest_place(x):
    low, place, sign = np.inf, -1, 0.0
    for i, value in enumerate(x):
        if i % 3 and value < low:
            low, place, sign = value, i, math.copysign(1.0, value)
    return low, place, sign


def highest_in_rows(x):
    rows, high, place, is_odd = x[:60_000].reshape(200, 300), -1.0, (0, 0), False
    for i in range(200):
        for j in range(300):
            if rows[i, j] > high:
                high, place = rows[i, j], (i, j)
            is_odd |= rows[i, j] != rows[i, j]
    return high, place, is_odd


def last_highest(x):
    high, place = 0.0, 0
    for i in range(len(x)):
        if x[i] >= high:
            high, place = x[i], i
    return place


def after_last_nan(x):
    high = 0.0
    for value in x:
        high = max(value, high)
    return high


def records_set(x):
    high, count = 0.0, 0
    for value in x:
        if value > high:
            high, count = value, count + 1
    return count


def drawdown(x):
    peak, worst = 0.0, 0.0
    for value in x:
        peak = max(peak, value)
        worst = min(worst, value - peak)
    return worst


@pytest.mark.parametrize(
    ("function", "is_split"),
    [(function, True) for function in (largest_gap, lowest_place, highest_in_rows)]
    + [(function, False) for function in (last_highest, after_last_nan, records_set, drawdown)],
)
def test_the_best_so_far_is_pythons_among_ties_and_nans(function, is_split):
    x = abs(random(80_003, dtype=float)).round(1).clip(0, 3)
    x[::997], x[1::499] = np.nan, -0.0
    kernel, rising = mb.kernel(function), np.sort(x)
    for values in (x, rising, rising[::-1].copy()):
        np.testing.assert_equal(kernel(values), function(values))
    loops = kernel.lower(x)
    assert ("@mb_parallel" in loops, "vector<" in loops) == (is_split, is_split)


def test_a_recurrence_has_pythons_bits_unless_it_may_be_fused():
    def henon(x, y, steps):
        for _ in range(steps):
            x, y = 1.0 - 1.4 * x * x + y, 0.3 * x
        return x

    fused = mb.kernel(henon, options=mb.CompilationOptions(fuse_multiply_adds=True))
    assert mb.kernel(henon)(0.1, 0.1, 999) == henon(0.1, 0.1, 999)
    assert fused(0.1, 0.1, 9) == pytest.approx(henon(0.1, 0.1, 9), 1e-12)
    assert (fused(0.1, 0.1, 999) != henon(0.1, 0.1, 999)) == host().has_fma


def test_a_slice_that_follows_the_counter_is_clipped_only_if_it_must_be():
    def windows(x, out, first, size):
        for i in range(first, len(x)):
            out[i] = x[i - size : i].sum() + x[i : i + size].sum()

    kernel, x = mb.kernel(windows), np.arange(300.0)
    for first, size in [(8, 8), (8, 1), (0, 5), (3, 400), (5, -2), (-4, 2), (301, 0)]:
        kernel(x, got := np.zeros(300), first, size)
        windows(x, expected := np.zeros(300), first, size)
        assert got.tolist() == expected.tolist()


def diffuse(x, steps):
    for _ in range(steps):
        new = x.copy()
        new[1:] += x[:-1]
        new[::2] %= 7
        x = new
    return x


def in_rounds(x, steps):
    old = x
    while steps and x[0] < 500:
        old, steps = x * 1, steps - 1
        for _ in range(steps + 1):
            x = np.concatenate([x[1:], x[:1] + 1])
    return x, old


@pytest.mark.parametrize("function", [diffuse, in_rounds])
def test_an_array_that_each_step_replaces_is_not_copied_back(function):
    kernel, x = mb.kernel(function), np.arange(3000) % 11
    for steps in range(4):
        np.testing.assert_equal(kernel(x, steps), function(x, steps))
    assert "@memcpy" in kernel.lower(x, 1)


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
