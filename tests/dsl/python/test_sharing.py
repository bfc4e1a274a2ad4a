"""One array or container under two names, or under an iterator, while the data decides the path."""

import itertools

import numpy as np
import pytest

import modelbuilder as mb
from tests import container_programs
from tests.helpers import Cases, agree, refuses

N = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4])
ONES = np.ones(20, int)
case, refused = Cases(), Cases()


@case(60)
def sieve(limit):
    is_prime, primes = [False, False] + [True] * limit, []
    for i, flag in enumerate(is_prime):
        if flag:
            primes.append(i)
            for multiple in range(i * i, limit + 2, i):
                is_prime[multiple] = False
    return primes


@case(N)
def changes_the_list_it_is_in(n):
    forward, paired, backward, total = [1] * 7, [1] * 10, [1] * 7, 0
    for v in forward:
        forward[n[3]] += v
    for v, at in zip(paired, n, strict=False):
        paired[at] += v
    for v in reversed(backward):
        total += v
        backward[n[3]] += 1
    return forward, paired, total


@case(N)
def changes_the_list_of_a_comprehension(n):
    items = [1] * 5

    def bump(v):
        items[n[3]] += 1
        return v

    return [bump(v) for v in items]


@case(N)
def changes_the_dict_it_is_in(n):
    table, total = {1: 2, 3: 4, 5: 6}, 0
    for _, value in table.items():
        total += value
        table[n[0]] += 1
    return total


@case(N)
def widens_the_list_it_is_in(n):
    items, total = [int(v) for v in n], 0
    for i, v in enumerate(items):
        total += v
        items[(i + 1) % len(items)] = v / 2
    return total


@case(N)
def reaches_a_list_through_a_tuple(n):
    items = [1, 2]
    both, duplicate = (items, [3]), items.copy
    for i in range(n[0]):
        items.append(i)
    return list(map(len, both)), list(itertools.chain.from_iterable(both)), duplicate()


@case(N)
def swaps_lists(n):
    xs, ys = [1], [2, 3]
    for i in range(n[5]):
        xs.append(i)
        xs, ys = ys, xs
    return xs, ys


@case(N)
def reads_either_list(n):
    xs, ys, total = [1], [2, 3], 0
    for v in n:
        either = xs if v > 3 else ys
        total += len(either) + either[0]
    return total


@case(N, {1: 2, 3: 4, 50: 1})
def only_deletes_from_an_argument(n, table):
    for v in n:
        if v in table:
            del table[v]
    return table


@pytest.mark.parametrize(("function", "args"), case)
def test_agrees_with_python(function, args):
    agree(function, *args)


@refused("share memory")
def leaves_by_break(n):
    u, steps = n.copy(), n[0]
    while True:
        steps -= 1
        if steps < 0:
            break
        u = n
    u %= 2


@refused("share memory")
def leaves_by_return(n):
    def pick(u):
        for v in n:
            if v > 8:
                return u
            u = n
        return u * 2

    pick(n + 1)[0] = 7


@refused("share memory")
def leaves_with_two_names(n):
    u, v, steps = n.copy(), n.copy(), n[0]
    while True:
        steps -= 1
        if steps < 0:
            break
        u = v = u + 1
    u[0] = 100
    return v


@refused("captured array")
def comes_to_hold_a_captured_array(n):
    u = n.copy()
    for _ in range(n[0]):
        u[0] += 1
        u = ONES
    return u


@refused("from one iteration to the next")
def changes_the_new_name(n):
    xs, ys, total = [1], [2, 3], 0
    for i in range(n[5]):
        total += len(ys)
        xs.append(i)
        xs = ys
    return total


@refused("from one iteration to the next")
def changes_the_old_name(n):
    xs, ys, total = [1], [2, 3], 0
    for i in range(n[5]):
        ys.append(i)
        total += len(xs)
        xs = ys
    return total


@refused("from one iteration to the next")
def changes_either_list(n):
    xs, ys, total = [1], [2, 3], 0
    for v in n[: n[5]]:
        either = xs if v > 3 else ys
        total += len(either)
        either.append(v)
    return total


@refused("has renamed it")
def renames_in_an_endless_loop(n):
    xs, ys, steps = [1], [2, 3], n[0]
    while True:
        steps -= 1
        if steps < 0:
            break
        xs = ys
    xs.append(1)
    return len(ys)


@refused("two names share a container")
def names_a_list_twice(n):
    if n[0] > 1:
        xs = ys = [n[1], 4]
    else:
        xs, ys = [1, 2], [2, 3]
    xs[0] = 9
    return ys[0]


@refused("an iterator or a view")
def keeps_a_view(n):
    table = {1: 2, 3: 4}
    keys = table.keys()
    table[n[2]] = 1
    return len(keys)


@refused("an iterator or a view")
def keeps_an_iterator(n):
    items = [1] * 5
    iterator = iter(items)
    items[n[3]] += 1
    return sum(1 for _ in iterator)


@pytest.mark.parametrize(("function", "args"), refused)
def test_a_copy_that_could_be_told_from_the_original_is_refused(function, args):
    refuses(mb.TraceError, *args, function, N)


@pytest.mark.slow
def test_random_programs():
    assert sum(container_programs.check(seed, ["cpu"]) for seed in range(12)) > 8
