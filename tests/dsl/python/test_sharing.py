"""One array or container under two names, or under an iterator, while the data decides the path."""

import copy
import functools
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


@case(N)
def gives_python_a_list_that_has_moved(n):
    items = [1]
    both, length = (items, [2]), functools.partial(len, items)
    for v in n[: n[0]]:
        items.append(int(v))
    (_, *rest), _ = both
    copies = copy.copy(items), copy.deepcopy(items)
    items.append(0)
    return len(*both[:1]), length(), sum(both, []), rest, copies  # noqa: RUF017


@case(N)
def gathers_runs(n):
    runs, run = [], [0]
    for v in n[: n[5]]:
        if v > 3:
            runs.append(run)
            run = [int(v)]
        else:
            run.append(int(v))
    if run:
        runs.append(run)
    return runs


@case(N)
def changes_a_list_from_the_only_way_out(n):
    at = n[0]
    while True:
        at += 1
        if n[at] > 8:
            found = [1, 2]
            break
    found[0] = 5
    return found


@case(N)
def removes_a_known_key_in_a_branch(n):
    table, marks = {1: 2, 3: 4}, {5, 6}
    if n[0] > 1:
        del table[1]
        marks.discard(5)
    return table, marks


@case(N)
def extends_the_callers_list(n):
    def collect(into, marks):
        for v in n[: n[5]]:
            into += [int(v)]
            marks |= {int(v)}

    found, marks = [1], {0}
    collect(found, marks)
    return found, marks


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


@case(N)
def keeps_a_view(n):
    table = {1: 2, 3: 4}
    keys = table.keys()
    table[n[2]] = 1
    return len(keys)


@case(N)
def keeps_an_iterator(n):
    items = [1] * 5
    iterator = iter(items)
    items[n[3]] += 1
    return sum(iterator)


@refused("an iterator or a view")
def keeps_an_iterator_that_has_begun(n):
    items = [1] * 5
    next(iterator := iter(items))
    items[n[3]] += 1
    return sum(iterator)


@refused("put in a list")
def writes_an_array_that_began_in_a_list(n):
    first = n[:2].copy()
    arrays = [first]
    for i in range(n[5]):
        first[0] += 1
        arrays.append(n[:2] + i)
    return arrays


@refused("put in a list")
def writes_an_array_of_a_chosen_list(n):
    first = n[:2].copy()
    arrays = [first] if n[0] > 1 else [first + 1, first]
    first[0] = 5
    return arrays


@refused("shares a row")
def keeps_changing_a_row(n):
    runs, run = [], [0]
    for v in n[: n[5]]:
        run.append(int(v))
        if v > 3:
            runs.append(run)
    return runs


@refused("None on some paths")
def filters_what_may_be_none(n):
    found = None
    for v in n:
        found = v if v > 80 else found
    pair = found, 1
    return list(filter(None, pair))


@pytest.mark.parametrize(("function", "args"), refused)
def test_a_copy_that_could_be_told_from_the_original_is_refused(function, args):
    refuses(mb.TraceError, *args, function, N)


def matches(holder):
    match holder:
        case {"items": [_]}:
            return 1
    return 2


@pytest.mark.parametrize(
    "look", [lambda x: len(copy.deepcopy(x)["items"]), lambda x: x == {"items": [1, 1]}, matches]
)
def test_python_may_not_look_into_a_list_that_has_moved(look):
    def function(n):
        holder = {"items": [1]}
        if n[0] > 1:
            holder["items"].append(1)
        return look(holder)

    with pytest.raises(mb.TraceError, match="cannot look into"):
        mb.kernel(function)(N)


def test_a_container_cannot_grow_under_a_loop():
    def outer_loop(n):
        def push(v):
            items.append(v)

        items, total = [v for v in n if v > 7], 0
        for a in items:
            for b in items:
                total += b
            if len(items) < 9:
                push(a)
        return total

    def keys(n):
        table = {int(v): 1 for v in n[: n[0]]}
        for key in table:
            table[key + 100] = 2

    refuses(mb.UnsupportedError, "changes length", outer_loop, N)
    refuses(mb.UnsupportedError, "gained a key", keys, N)


@pytest.mark.slow
def test_random_programs():
    assert sum(container_programs.check(seed, ["cpu"]) for seed in range(12)) > 8
