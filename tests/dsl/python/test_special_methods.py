"""A class of the user's may keep its state in a container that the data fills."""

import functools
import heapq
import sys
from collections import ChainMap, Counter, deque
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from types import MappingProxyType

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import Cases, agree, random

X = random(120, dtype="d")
N = np.random.default_rng(0).integers(0, 20, 120)
case = Cases()


class Stack:
    def __init__(self):
        self.items = []

    def push(self, value):
        self.items.append(value)

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        return iter(self.items)

    def __delitem__(self, at):
        del self.items[at]

    def __eq__(self, other):
        return len(self) == len(other)

    def __lt__(self, other):
        return len(self) < (other if isinstance(other, int) else len(other))

    def __hash__(self):
        return 0

    def __neg__(self):
        return -len(self.items)

    def __format__(self, spec):
        return str(len(self.items))

    def __index__(self):
        return len(self.items)

    def __enter__(self):
        return len(self.items)

    def __exit__(self, *error):
        pass

    @functools.cached_property
    def size(self):
        return len(self.items)


class Evens(Stack):
    def __iter__(self):
        for value in self.items:
            if value % 2 == 0:
                yield value

    def __bool__(self):
        return len(self.items) > 100


class Slotted:
    __slots__ = ("items",)

    def __init__(self):
        self.items = deque()

    push, __len__, __format__ = Stack.push, Stack.__len__, Stack.__format__


@dataclass
class Heap:
    items: list = field(default_factory=list)
    seen: set = field(default_factory=set)

    def push(self, value):
        heapq.heappush(self.items, value)
        self.seen.add(value)

    def __len__(self):
        return len(self.items)

    def __contains__(self, value):
        return value in self.seen


@dataclass(frozen=True)
class Pair:
    first: Stack
    second: Stack


@dataclass(slots=True)
class Histogram:
    size: int
    start: InitVar[int] = 0
    scale: int = field(default=2, init=False)
    outliers: list = field(default_factory=lambda: [-1], init=False)
    counts: list = field(init=False)

    def __post_init__(self, start):
        self.counts = [start] * self.size


class Labelled(Histogram):
    def __init__(self, label):
        super().__init__(size=10, start=1)
        self.label = label


@dataclass(order=True)
class Entry:
    cost: int
    node: int
    note: float = field(default=0.0, compare=False)


class Doubles(Mapping):
    def __iter__(self):
        return iter([(1, 2), (3, 4)])

    def __len__(self):
        return 2

    def __getitem__(self, key):
        return 2 * key[0]


class Interval:
    def __contains__(self, value):
        return -0.5 < value < 0.5


class Meter:
    def __init__(self):
        self.uses = 0

    def __abs__(self):
        self.uses += 1
        return self.uses

    __neg__ = __int__ = __enter__ = __abs__

    def __float__(self):
        return abs(self) / 2

    def __exit__(self, *error):
        self.uses += 10


MIDDLE = Interval()


def filled(made, values):
    for value in values:
        if value > 0:
            made.push(value)
    return made


@case(X)
def has_a_length(x):
    return len(filled(Stack(), x)), len(filled(Slotted(), x))


@case(X, Stack())
def is_an_argument(x, stack):
    return len(filled(stack, x))


@case(X)
def is_drained(x):
    stack, total = filled(Stack(), x), 0.0
    while stack:
        total = 0.5 * total + stack.items.pop()
    return total, not stack


@case(N)
def has_its_own_truth(n):
    return bool(filled(Evens(), n)), 1 if filled(Evens(), n[:50]) else 2


@case(N)
def is_looped_over(n):
    stack, total = filled(Stack(), n), 0
    for value in stack:
        total += value
    return total, [i * value for i, value in enumerate(stack)], 7 in stack, 70 in stack


@case(N)
def is_consumed(n):
    evens = filled(Evens(), n)
    return sum(evens), max(evens), sorted(evens), [*evens]


@case(X)
def is_compared(x):
    pair = Pair(filled(Stack(), x), filled(Stack(), x[:50]))
    return pair.first == pair.second, pair.first != pair.second, 30 > pair.second  # noqa: SIM300


@case(X)
def is_negated_and_entered(x):
    with (stack := filled(Stack(), x)) as size:
        return size, -stack


@case(np.tile(X, 100), slow=True)
def is_changed_by_its_methods(x):
    meter, total = Meter(), 0.0
    for value in x:
        with meter as uses:
            total += value * (uses + -meter + abs(meter) + int(meter) + float(meter))
    return total, meter.uses


@case(X)
def loses_an_item(x):
    stack = filled(Stack(), x)
    del stack[0]
    return stack.items


@case(N, slow=True)
def is_a_dataclass(n):
    heap = Heap()
    for value in n:
        if value not in heap:
            heap.push(value)
    return len(heap), heap.items[0]


@case(N)
def has_defaults_and_a_post_init(n):
    first, second = Histogram(15), Labelled("second")
    for value in map(int, n):
        for each in first, second:
            if value < each.size:
                each.counts[value] += each.scale
            else:
                each.outliers.append(value)
    return first.counts, first.outliers, second.counts, second.outliers


@case(N)
def compares_fields(n):
    below = equal = 0
    for i in range(len(n) - 1):
        entry = Entry(n[i] // 5, n[i + 1] // 5, i / 2)
        below += entry < Entry(2, 2)
        equal += entry == Entry(2, 2) or entry == (2, 2)
    return int(below), int(equal)


@case(np.tile(N, 100), Histogram(3))
def has_slots(n, histogram):
    for value in map(int, n):
        if value > histogram.size % 7:
            histogram.size += value
    return histogram.size


@case(X)
def is_captured(x):
    return sum(1 for value in x if value in MIDDLE)


@case(N, slow=True)
def is_a_mapping(n):
    plain, counts = {}, Counter()
    for value in map(int, n):
        plain[value, value] = counts[value, value] = 1
    plain.update(Doubles())
    counts.update(Doubles())
    return plain, dict(counts)


@pytest.mark.parametrize(("function", "args"), case)
def test_agrees_with_python(function, args):
    agree(function, *args)


@pytest.mark.parametrize(
    ("class_", "use", "name"),
    [
        (Stack, lambda stack: f"{stack}", "__format__"),
        pytest.param(Slotted, lambda stack: f"{stack}", "__format__", marks=pytest.mark.slow),
        (Stack, lambda stack: X[stack], "__index__"),
        (Stack, lambda stack: stack.size, "size"),
    ],
)
def test_a_method_that_python_calls_by_itself_is_refused(class_, use, name):
    before = sys.gettrace()
    with pytest.raises(mb.TraceError, match=f"Stack.{name}, which Python calls by itself"):
        mb.kernel(lambda x: use(filled(class_(), x)))(X)
    assert sys.gettrace() is before


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [ChainMap, MappingProxyType])
def test_a_wrapper_of_a_dict_that_the_data_fills_is_refused(wrapper):
    def count(n):
        view = wrapper(seen := {})
        for value in n:
            seen[value] = True
        return len(view)

    with pytest.raises(mb.TraceError, match=f"a {wrapper.__name__} cannot look into"):
        mb.kernel(count)(N)


def nested(x):
    pair = [], []
    for value in x:
        if value > 0:
            pair[0].append(value)
    return pair


def test_a_function_with_no_source_does_not_take_a_key_for_its_list():
    inner, outer = eval("lambda pair: len(pair[0]), lambda x: bool(nested(x)[0])")
    for function in (lambda x: inner(nested(x)), outer):
        with pytest.raises(mb.TraceError, match="no source cannot look into"):
            mb.kernel(function)(X)
