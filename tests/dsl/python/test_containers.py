"""Lists of lists, deques, counters and Python's sequences, as loops use them."""

import bisect
import heapq
import math
from collections import Counter, defaultdict, deque
from types import GeneratorType

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import Cases, agree, random, refuses

X = random(24, dtype="d")
N = np.random.default_rng(0).integers(0, 20, 24)
EDGES = np.random.default_rng(1).integers(0, 20, (30, 2))
STARTS, SAMPLES = np.array([27, 1, 6, 97] * 5), random(40, dtype="d")
case = Cases()


@case(EDGES, 20)
def breadth_first(edges, n):
    neighbours = [[] for _ in range(n)]
    for a, b in edges:
        neighbours[a].append(b)
        neighbours[b].append(a)
    distance, queue = [-1] * n, deque([0])
    distance[0] = 0
    while queue:
        node = queue.popleft()
        for other in neighbours[node]:
            if distance[other] < 0:
                distance[other] = distance[node] + 1
                queue.append(other)
    return np.array(distance)


@case(EDGES, np.abs(X), slow=True)
def shortest_paths(edges, weights):
    graph = defaultdict(list)
    for (a, b), weight in zip(edges, weights, strict=False):
        graph[int(a)].append((int(b), float(weight)))
    best, heap = {}, [(0.0, int(edges[0, 0]))]
    while heap:
        cost, node = heapq.heappop(heap)
        if node not in best:
            best[node] = cost
            for other, weight in graph[node]:
                heapq.heappush(heap, (cost + weight, other))
    return best


@case(N, N[::-1][:17], slow=True)
def table_of_lists(a, b):
    table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
    for i in range(len(a)):
        for j in range(len(b)):
            longest = max(table[i][j + 1], table[i + 1][j])
            table[i + 1][j + 1] = table[i][j] + 1 if a[i] == b[j] else longest
    return table


@case(N)
def rows_keep_their_identity(n):
    rows = [[0], [1], [2]]
    first = rows[0]
    for v in n:
        rows[0], rows[v % 3] = rows[v % 3], rows[0]
        rows[0].append(int(v))
    return rows, len(first), sum(first)


@case(N)
def answers_as_pythons_own(n):
    kept, counts = [v for v in n if v > 5], Counter(n)
    word, lazy = "high" if n[0] > 5 else "low", (v for v in n if v > 5)
    values = kept, counts, word, lazy, n[n > 5], n[0], np.asarray(n[0])
    return [
        (np.iterable(v), np.isscalar(v), hasattr(v, "__len__"), isinstance(v, GeneratorType))
        for v in values
    ]


@case(N)
def views_have_lengths_and_members(n):
    counts, empty = Counter(n), Counter(n[n > 50])
    found = n[0] in counts.keys(), 50 in counts.keys(), 2 in counts.values()  # noqa: SIM118
    return found, len(counts.items()), bool(counts.keys()), bool(empty.values())


@case(N)
def two_values_are_both_none(n):
    def first_over(limit):
        return next((v for v in n if v > limit), None)

    return first_over(50) is first_over(60), first_over(50) is first_over(5)


@case(N)
def a_union_of_counters_takes_the_larger(n):
    counts = Counter({1: 2, 2: 1})
    counts |= Counter({1: 1, 2: 5})
    return counts[1], counts[2], n


@case(20)
def pascal(n):
    rows = [[1]]
    for _ in range(n):
        last = rows[-1]
        rows.append([1] + [last[k] + last[k + 1] for k in range(len(last) - 1)] + [1])
    return rows


@case(X, 5)
def sliding_maximum(x, width):
    window, found = deque(), []
    for i, v in enumerate(x):
        while window and x[window[-1]] <= v:
            window.pop()
        window.append(i)
        if window[0] <= i - width:
            window.popleft()
        found.append(x[window[0]])
    return np.array(found)


@case(X)
def bounded_deque(x):
    last, total = deque(maxlen=3), 0.0
    for v in x:
        last.append(v) if v > 0 else last.appendleft(v)
        total += sum(last) / len(last)
    return total, list(last)


@case(N, slow=True)
def counters(n):
    counts, sums = defaultdict(int), defaultdict(float)
    for i, v in enumerate(n):
        counts[v] += 1
        sums[v % 3, i % 2] += v / 2
    seen = Counter(v % 5 for v in n)
    return max(counts.values()), len(counts), sums[0, 1], seen[2], seen[9]


@case(N, slow=True)
def searches_a_list(n):
    order, ranks = list(range(20)), []
    for v in n:
        ranks.append(order.index(v))
        order.remove(v)
        order.insert(0, int(v))
    return ranks, ranks.count(0), order


@case(X)
def sorts_by_a_key(x):
    pairs = [(round(float(v)), i) for i, v in enumerate(x) if v > -1]
    pairs.sort(key=lambda pair: pair[0], reverse=True)
    return pairs, sorted(range(len(x)), key=lambda i: abs(x[i]))


@case(X, slow=True)
def longest_rise(x):
    tails, everything = [], []
    for v in x:
        at = bisect.bisect_left(tails, v)
        if at == len(tails):
            tails.append(v)
        else:
            tails[at] = v
        bisect.insort(everything, v)
    return tails, everything


@case(N)
def list_grows_under_its_loop(n):
    work = [int(n[0]) + 30]
    for v in work:
        if v > 1:
            work.append(v // 2)
    return work


@case(N)
def indexes_pythons_sequences(n):
    steps, total = ((0, 1), (1, 0), (-1, 0)), 0
    for v in n:
        dx, dy = steps[v % 3]
        total += dx * range(3, 90, 4)[v] + dy * b"abc"[v % 3] + ord("ACGT"[v % 4])
    return total


@case(N, [[1, 2], [3]])
def fills_an_arguments_rows(n, rows):
    for v in n:
        rows[v % 2].append(int(v))
    return len(rows[0])


@case(N, slow=True)
def assigns_slices(n):
    items = [int(v) for v in n if v % 3]
    for v in n[:20]:
        items[1:v] = items[1:v][::-1]
        items[v % 5 : 4] = [int(v)]
        del items[:1]
        items[::2] = items[::2][::-1]
        items[len(items) :] = (7, 8, 9)
    return items


@case(random(20, 2, dtype="d"))
def joins_a_list_of_arrays(a):
    rows = [row * 2 for row in a if row[0] > 0]
    return np.vstack(rows), np.concatenate(rows), np.stack(rows, axis=1), np.hstack(rows)


@case(X, N, slow=True)
def vectors_of_any_length(x, n):
    parts, by_key = [x[:2] * 2], {}
    for v in n:
        if v % 2:
            parts.append(x[:v] + parts[-1].sum())
            by_key[v] = x[v:]
    parts[1], parts[2] = parts[2], parts[1]
    return parts[1:], np.concatenate(parts), by_key, max(len(part) for part in parts)


@case(N)
def unpacks_a_list(n):
    found = [v for v in n if v == n.max()][:1] + [v for v in n if v == n.min()][:1]
    high, low = found
    return high - low


@case(N, X * 1e16)
def methods_of_numbers(n, x):
    bits = sum(int(v - 5).bit_length() * 3 + int(v - 5).bit_count() for v in n)
    whole = sum(float(v / 4).is_integer() for v in n)
    return bits, whole, math.fsum([*x[:3], 1.0, *-x[:3]]), math.fsum(x) == math.fsum(x[::-1])


@case(N, slow=True)
def changes_tables(n):
    seen, other, weights = set(), set(), {}
    for i, v in enumerate(n):
        seen |= {int(v), i}
        other.update((int(v) + 1, 2 * i))
        weights.update({int(v): i})
        if i == 20:
            seen.clear()
            kept = weights.copy()
    seen -= other
    return seen, other.copy(), weights, kept


@case(N[:20] % 4, slow=True)
def rebinds_a_dict(coins):
    ways = {0: 1}
    for coin in map(int, coins):
        following = ways.copy()
        for total, count in ways.items():
            following[total + coin] = following.get(total + coin, 0) + count
        ways = following
    return ways


@case(N, slow=True)
def keeps_the_longest_run(n):
    best, run = [], []
    for v in n:
        if run and v < run[-1]:
            run = []
        run.append(v)
        if len(run) > len(best):
            best = run[:]
    return best


@case(random(120, dtype="d").tolist())
def reads_a_long_list(x):
    return sum(x[i] > x[i - 1] for i in range(len(x))), np.array([*x, 1, True])


@case(np.arange(90) ** 2 % 37, slow=True)
def counts_in_a_dict(n):
    counts, first = {}, {-1: 0.5}
    for i, v in enumerate(n):
        counts[v] = counts.get(v, 0) + 1
        if v % 5 not in first:
            first[int(v % 5)] = i / 2
        if i % 7 == 0:
            del counts[v]
    total = 0
    for key, count in counts.items():
        total = total * 3 % 1001 + key * count
    return counts, len(counts), total, first[-1], list(first.values())


@case(np.arange(30) ** 2 % 37, STARTS, slow=True)
def sets(a, b):
    common, seen = set(a).intersection(set(b)), set()
    for v in a:
        if v in common:
            common.remove(v)
        seen.add((v % 3, v % 2))
    return sorted(set(a) - set(b)), len(common), len(seen), (1, 1) in seen


@case(STARTS.reshape(4, 5), slow=True)
def set_in_each_iteration(rows):
    for i in range(20):
        shared = set(rows[i % 4]).intersection(rows[0, :2])
        rows[i % 4, 4] += rows[i % 4, 0] in shared


@case(SAMPLES, slow=True)
def heaps(x):
    heap = [(x[i], i) for i in range(int(x[0] * 0) + 5)]
    heapq.heapify(heap)
    for i, v in enumerate(x):
        if v > 0:
            heapq.heappush(heap, (v, i))
        else:
            heapq.heappushpop(heap, (-v, i))
    return heapq.heappop(heap), heap, sorted([x[0], x[1], x[2]])


@case(STARTS)
def list_widens_in_the_second_arm(n):
    found = []
    if n[0] > 5:
        found.append(3)
    else:
        found.append(n[1])
    return np.array(found)


@case(SAMPLES)
def appends(x):
    peaks, pairs = [], [(0, x[0])]
    for i in range(1, len(x)):
        if x[i] > x[i - 1] and (not peaks or peaks[-1] < i - 1):
            peaks.append(i)
            pairs.append((len(peaks), x[i]))
    return peaks, np.array(peaks), pairs, sum(peaks), 7 in peaks, sorted(pairs, reverse=True)


@case(STARTS)
def stack(n):
    pending, total = [n[0]], 0
    while pending:
        top = pending.pop()
        total += top
        if top > 3:
            pending += [top // 2, top // 3]
    return total


@case(STARTS)
def frontier(n):
    level, seen = [int(n[0])], 0
    while len(level) > 0:
        following = []
        for v in level:
            seen += 1
            if v > 1:
                following.append(v // 2)
                following.append(v // 5)
        level = following
    return seen


@case(SAMPLES, 150)
def history(x, steps):
    states = []
    for _ in range(steps):
        x = x * 0.9 + 0.1
        states.append(x)
    return np.array(states)


@case(SAMPLES)
def comprehension(x):
    return np.array([v * 2 for v in x if v > 0]), [i for i in range(int(x[0] * 0) + 3)]  # noqa: C416


@case(STARTS)
def list_as_an_array(n):
    counts = [0] * 4
    for v in n:
        counts[v % 4] += 1
    return counts


@case(X)
def stars(x):
    positive = [v for v in x if v > 0]
    first, *middle, last = positive
    head, *_ = x[:3]
    return [*middle, first, *x[:2], last, head]


@case(X, slow=True)
def nested_tuples(x):
    heap, order, last = [(0.0, (0, 0))], [], {}
    for i, v in enumerate(x):
        heapq.heappush(heap, (round(v) + 0.0, (i % 3, i)))
        last[i % 2, (1, i % 3)] = i
    while heap:
        cost, (a, b) = heapq.heappop(heap)
        order.append(((a, cost), b))
    return order, sorted(order), last


@case(N, slow=True)
def goes_through_a_dict(n):
    table = {}
    for i, v in enumerate(n):
        table[int(v)] = i
    copies = dict(table), dict.fromkeys(table, 1), Counter(table)
    return list(enumerate(table)), max(table, key=table.get), sorted(table.values()), copies


@case(N, slow=True)
def reduces_a_set(n):
    seen = {int(v) for v in n}
    return sum(seen), min(seen), max(seen), any(seen), all(seen)


@case([1, 2, 2])
def keys_from_arguments(items):
    return set(items), {(v, v + 1): v for v in items}


@case(N[:5])
def returns_rows_that_have_moved(n):
    rows = [[0, 0], [0, 0]]
    for v in n:
        if v > 9:
            rows[1][0] = int(v)
    return rows


@case(X, 5)
def rows_as_an_array(x, n):
    return np.array([[x[i] - x[j] for i in range(n)] for j in range(n)])


@pytest.mark.parametrize(("function", "args"), case)
def test_agrees_with_python(function, args):
    agree(function, *args)


def test_a_list_of_any_length_compiles_once():
    def sieve(n):
        is_prime = [True] * n
        for i in range(2, n):
            for multiple in range(i * i, n if is_prime[i] else 0, i):
                is_prime[multiple] = False
        return sum(is_prime)

    kernel = mb.kernel(sieve)
    assert [kernel(n) for n in (0, 30, 10**5)] == [0, 12, 9594]
    assert kernel.mlir(30) == kernel.mlir(31)


def test_a_loop_over_a_long_list_is_not_unrolled():
    def tally(items):
        return sum(1 for v in items if v > 0 and v % 3 == 0)

    agree(tally, list(range(-50, 150)))
    assert mb.kernel(tally).mlir(list(range(200))).count("scf.if") < 20


def test_a_row_that_is_in_a_list_twice_is_refused():
    def shares(n):
        rows = [[0] * 3] * 3
        for v in n:
            rows[v % 3][1] += 1
        return rows

    refuses(mb.TraceError, "shares a row", shares, N)


def test_an_empty_deque_cannot_be_popped():
    def pops(n):
        queue = deque()
        for v in n:
            queue.append(v) if v > 15 else queue.popleft()
        return len(queue)

    refuses(IndexError, "empty deque", pops, N)


def test_a_gradient_does_not_pass_over_a_list_that_a_loop_fills():
    def loss(x):
        kept = [v for v in x if v > 0]
        return sum(mb.stop_gradient(kept)) + x.sum()

    with pytest.raises(mb.TraceError, match="a gradient cannot look into a container"):
        mb.kernel(loss)(np.tile(X, 10))


@pytest.mark.parametrize("iterator", [enumerate, lambda x: enumerate(zip(x, x, strict=False))])
def test_a_list_cannot_grow_under_an_iterator_that_has_counted_it(iterator):
    def grows(n):
        pairs = iterator(kept := [v for v in n if v > 5])
        kept.append(n[0])
        return len(list(pairs))

    with pytest.raises(mb.UnsupportedError, match="from 17 items to 18 under an iterator"):
        mb.kernel(grows)(N)


@pytest.mark.slow
def test_views_are_not_compared():
    def compares(n):
        counts = Counter()
        for v in n:
            counts[v] += 1
        return counts.keys() == counts.keys()

    refuses(mb.TraceError, "views", compares, np.tile(N, 1000))
