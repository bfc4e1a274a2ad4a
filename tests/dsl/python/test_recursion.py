"""Functions that call themselves."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import Cases, agree, random, refuses

X = random(40, dtype="d")
GRAPH = np.random.default_rng(0).random((20, 20)) < 0.1
case = Cases()


@case(X)
def merge_sort(x):
    if len(x) < 2:
        return x.copy()
    left, right = merge_sort(x[: len(x) // 2]), merge_sort(x[len(x) // 2 :])
    merged, i = np.empty(len(x)), 0
    for k in range(len(x)):
        if k - i == len(right) or (i < len(left) and left[i] <= right[k - i]):
            merged[k] = left[i]
            i += 1
        else:
            merged[k] = right[k - i]
    return merged


@case(X)
def partition_sort(x):
    if len(x) < 2:
        return x
    rest = x[1:]
    return np.concatenate(
        (partition_sort(rest[rest < x[0]]), x[:1], partition_sort(rest[rest >= x[0]]))
    )


@case(random(3, 3, dtype="d") / 2, np.int64(13))
def power(a, n):
    if n == 0:
        return np.eye(len(a))
    half = power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@case(np.int64(5))
def queens(n):
    columns, count = np.zeros(8, int), 0

    def place(row):
        nonlocal count
        if row == n:
            count += 1
            return
        for c in range(n):
            if all(c != columns[r] and abs(c - columns[r]) != row - r for r in range(row)):
                columns[row] = c
                place(row + 1)

    place(0)
    return count


@case(GRAPH)
def depth_first(graph):
    seen, order = set(), []

    def visit(node):
        seen.add(node)
        for other in range(len(graph)):
            if graph[node, other] and other not in seen:
                visit(other)
        order.append(node)

    for node in range(len(graph)):
        if node not in seen:
            visit(node)
    return order


def extend(path, found, n, target):
    if sum(path) == target:
        found.append(path[:])
    for v in range(path[-1] + 1 if path else 1, n):
        path.append(v)
        extend(path, found, n, target)
        path.pop()


@case(np.int64(7), 9)
def backtracks(n, target):
    found = []
    extend([], found, n, target)
    return found


def chain(n, memo):
    if n not in memo:
        memo[n] = 1 + chain(n // 2 if n % 2 == 0 else 3 * n + 1, memo)
    return memo[n]


@case(np.array([7, 9, 6]), slow=True)
def memoizes(starts):
    memo = {1: 0}
    return [chain(int(n), memo) for n in starts], len(memo)


@case(np.array([3, 9, 8, 4, 5, 7]), 15, slow=True)
def keeps_the_best(weights, limit):
    best, most = [], 0

    def choose(at, chosen, total):
        nonlocal best, most
        if total > most:
            best, most = chosen[:], total
        for i in range(at, len(weights)):
            if total + weights[i] <= limit:
                choose(i + 1, chosen + [i], total + weights[i])  # noqa: RUF005

    choose(0, [], 0)
    return best, most


def is_even(n):
    return True if n == 0 else is_odd(n - 1)


def is_odd(n):
    return False if n == 0 else is_even(n - 1)


@case(np.array([0, 7, 10]))
def mutual(n):
    return [is_even(v) for v in n]


@case(np.int64(1234567))
def digits(n):
    return [n] if n < 10 else digits(n // 10) + [n % 10]  # noqa: RUF005


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@case(np.array([27, 1, 6, 97] * 5), 9)
def recursion(x, n):
    return fibonacci(n), fibonacci(x[2])


def quicksort(x):
    if len(x) < 2:
        return
    pivot, k = x[-1], 0
    for i in range(len(x)):
        if x[i] <= pivot:
            x[i], x[k] = x[k], x[i]
            k += 1
    quicksort(x[: k - 1])
    quicksort(x[k:])


@case(X)
def recursion_on_views(x):
    quicksort(x)


@case(X)
def recursion_in_a_closure(x):
    def even(i):
        return (0, 0) if i >= len(x) or x[i] > 1.9 else odd(i + 1)

    def odd(i):
        total, count = even(i + 1)
        return total + scale * i, count + 1

    scale = x[0]
    return even(int(x[0] > 100))


@pytest.mark.parametrize(("function", "args"), case)
def test_agrees_with_python(function, args):
    agree(function, *args)


def test_a_recursion_that_sizes_end_is_not_inlined_for_ever():
    x = random(3000, dtype="d")
    kernel = mb.kernel(merge_sort)
    assert np.array_equal(kernel(x), np.sort(x))
    assert len(kernel.mlir(x).splitlines()) < 1000


def returns_its_argument(x):
    def tail(x):
        return x if x[0] > 0 else tail(x[1:])

    tail(x)[0] = 5


def test_an_array_that_a_recursion_only_reads_is_not_copied():
    def total(x, at):
        return 0.0 if at < 0 else x[at] + total(x, at - 1)

    def in_either_branch(x, n):
        found = 0.0
        for at in range(n):
            found += total(x, at) if at % 2 else -total(x, at + 1)
        return found

    x, kernel = np.arange(10**6, dtype=float), mb.kernel(in_either_branch)
    agree(in_either_branch, x[:19], 7)
    assert kernel(x, 7) == in_either_branch(x, 7)
    assert "mb_allocate" not in kernel.lower(x, 7, stage="loops")


def returns_an_outer_array(x):
    totals = np.zeros(3)

    def find(at):
        return totals if x[at] > 0 else find(at + 1)

    found = find(0)
    totals[0] = 3
    return found


def returns_a_list_that_it_was_given(x):
    def find(at, given):
        if x[at] > 0:
            return given
        own = [at, at]
        find(at + 1, own).append(1)
        return own

    return find(0, [0])


@pytest.mark.parametrize(
    "function", [returns_its_argument, returns_an_outer_array, returns_a_list_that_it_was_given]
)
def test_a_result_that_can_be_told_from_a_copy_is_refused(function):
    refuses(mb.TraceError, "share memory|may have returned it", function, X)
