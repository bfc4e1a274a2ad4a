"""A long list is passed as arrays, and the function cannot tell."""

import contextlib
import copy
import functools
import heapq
import operator
import types
from collections import namedtuple

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.api.structures import long_lists, trees
from tests.helpers import Cases

Point = namedtuple("Point", "x y")
RNG = np.random.default_rng(0)
INTS = RNG.integers(0, 900, 600).tolist()
FLOATS = RNG.normal(size=600).tolist()
POINTS = list(map(Point, INTS, FLOATS))
GRID = RNG.integers(0, 9, (24, 24)).tolist()
packed, unpacked = Cases(), Cases()


@packed(INTS)
def prefix_sums(items):
    for i in range(1, len(items)):
        items[i] += items[i - 1]
    return items, items[-1]


@packed(FLOATS)
def pops_the_least(items):
    heapq.heapify(items)
    return [heapq.heappop(items) for _ in range(3)]


@packed(list(np.float32(FLOATS)))
def keeps_numpys_types(items):
    items.reverse()
    return max(items)


@packed(POINTS)
def lowest(points):
    points.sort()
    return min(points, key=lambda point: point.y)


@packed(INTS)
def meets_arrays(items):
    counts, row = np.zeros(900), np.zeros(600, np.int16)
    counts[items] = 1
    row[:] = items
    return counts, row * items, np.array(items, np.int16)


@packed(INTS)
def looks_like_a_list(items):
    names = [hasattr(items, name) for name in ("append", "layout", "shape", "__array__")]
    return isinstance(items, list), items.__class__ is list, np.iterable(items), names


@packed(INTS)
def is_changed_by_a_library(items):
    operator.setitem(items, 0, items[1])
    operator.methodcaller("append", items[2])(items)


@packed(GRID)
def swaps_and_grows_rows(grid):
    grid[0], grid[1] = grid[1], grid[0]
    grid[2] += grid[2]
    grid.append([grid[0][0]])
    return grid.pop(3), grid[0], grid[0] is grid[0], grid[0] is grid[1]


@packed(GRID)
def a_row_is_changed_by_a_library(grid):
    operator.setitem(grid[1], 0, 100)


@packed(types.SimpleNamespace(items=INTS, total=0))
def is_an_attribute(state):
    state.total = sum(state.items)
    state.items.append(state.total)


@packed([INTS, INTS, {"items": INTS}])
def is_passed_twice(holder):
    holder[0].append(-1)
    return holder[1][-1], len(holder[2]["items"])


@unpacked(INTS)
def widens(items):
    items[0] = 0.5


@unpacked(INTS)
def is_widened_by_a_library(items):
    operator.setitem(items, 0, 0.5)


@unpacked(INTS)
def handles_an_error(items):
    with contextlib.suppress(IndexError):
        return items[5000]
    return -1


@unpacked(INTS)
def has_its_refusal_caught(items):
    return operator.length_hint(items)


@unpacked(GRID)
def slices_rows(grid):
    return grid[:2]


@unpacked([GRID[0]] * 24)
def shares_rows(grid):
    grid[0][0] = -1
    return grid[5][0]


@unpacked((GRID, GRID[3]))
def has_a_row_elsewhere(pair):
    pair[1][0] = -1
    return pair[0][3][0]


@unpacked([*INTS, 0.5])
def mixes_types(items):
    return items[0], items[-1]


def picture(value, seen):
    """Values, with their types and which lists are the same."""
    if isinstance(value, list) and id(value) in seen:
        return seen[id(value)]
    if isinstance(value, list | tuple):
        seen[id(value)] = len(seen)
        return type(value), [picture(item, seen) for item in value]
    if isinstance(value, dict | types.SimpleNamespace):
        return {key: picture(x, seen) for key, x in getattr(value, "__dict__", value).items()}
    return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else (type(value), value)


def outcome(function, given):
    given = copy.deepcopy(given)
    before = copy.copy(given)  # which holds the rows that it began with
    return picture([before, given, function(given)], {})


def is_packed(kernel):
    (variant,) = kernel._ages
    return len(variant.program.kinds) < long_lists.LONG / 25


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
@pytest.mark.parametrize(("function", "args"), packed)
def test_a_packed_list_behaves_as_pythons(function, args, backend):
    kernel = mb.kernel(function, backend=backend)
    for _ in range(2):  # the second call may take a shortcut
        assert outcome(kernel, *args) == outcome(function, *args)
    assert is_packed(kernel)


@pytest.mark.parametrize(("function", "args"), unpacked)
def test_a_function_that_needs_the_items_gets_them(function, args):
    kernel = mb.kernel(function, backend="interpreter")
    for _ in range(2):
        assert outcome(kernel, *args) == outcome(function, *args)
    assert not is_packed(kernel)


def test_one_compilation_serves_every_length():
    kernel = mb.kernel(lambda items: sum(x * x for x in items))
    for length in (501, 600, 2 * trees.MAX_SIZE):
        assert kernel(list(range(length))) == sum(x * x for x in range(length))
    assert is_packed(kernel)


def test_each_call_looks_at_every_item():
    kernel = mb.kernel(lambda items: items[-1] * 2)
    for last in (3, 3, 2.5, True, np.int8(4), 2**70, -(2**63)):
        assert picture(kernel([*INTS, last]), {}) == picture(last * 2, {})


def test_a_failure_leaves_the_list_alone():
    def fails(items):
        items[0] = -1
        return items[items[1] + 1000]

    with pytest.raises(IndexError):
        mb.kernel(fails)(items := INTS[:])
    assert items == INTS


def test_an_integer_must_fit_the_array_that_is_made_of_it():
    with pytest.raises(OverflowError, match=f"{max(INTS)} is out of bounds for uint8"):
        mb.kernel(lambda items: np.array(items, np.uint8))(INTS)


def test_a_list_too_long_to_unpack_keeps_its_own_error():
    with pytest.raises(AttributeError, match="shape"):
        mb.kernel(lambda items: items.shape)([0] * (trees.MAX_SIZE + 1))


@pytest.mark.parametrize(
    ("make_item", "limit"),
    [
        (lambda: functools.reduce(lambda x, _: (x, x), range(60), 1), "50,000 values"),
        (lambda: functools.reduce(lambda x, _: (x,), range(5000), 1), "100 levels"),
    ],
    ids=["wide", "deep"],
)
def test_a_tuple_past_the_limits_is_not_expanded(make_item, limit):
    with pytest.raises(mb.TraceError, match=limit):
        mb.kernel(lambda x: x[1])([make_item()] * 600)


def test_a_shared_row_is_packed_once():
    def writes(grid):
        grid[0][-1] = 7
        return grid[5][-1]

    grid = [[0] * 60_000] * 600
    assert long_lists.split(grid) is None
    assert mb.kernel(writes)(grid) == grid[9][-1] == 7


def test_a_gradient_reaches_each_item():
    assert mb.grad(lambda w: w[0] * w[1])(FLOATS) == [FLOATS[1], FLOATS[0]] + [0.0] * 598
