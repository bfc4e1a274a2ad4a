"""`match`, `is` and dispatch by type, on values that the data decides."""

import enum
import functools

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import Cases, agree, refuses

N = np.random.default_rng(0).integers(0, 20, 20_000)
case = Cases()


class Level(enum.Enum):
    LOW, HIGH = range(2)


@functools.singledispatch
def kind(value):
    return 0


for _number, _class in enumerate((int, float, np.ndarray, list), 1):
    kind.register(_class, lambda value, number=_number: number)


@case(N[:300])
def fizz_buzz(n):
    total = 0
    for v in map(int, n):
        match v % 3 == 0, v % 5 == 0, v:
            case (True, True, _) | (_, _, 7):
                total += 1
            case True, False, rest if rest > 10:
                total += 100 * rest
            case False, _, 1 | 2 as rest:
                total -= rest
            case whole:
                total += 1000 * whole[2]
    return total


@case(N)
def matches_none_and_classes(n):
    found = []
    for limit in (5, 50):
        match next((int(v) for v in n if v > limit), None):
            case None:
                found.append(-1)
            case float():
                found.append(-2)
            case int() as value:
                found.append(value)
    match Level.HIGH if n[0] > 5 else Level.LOW:
        case str() | Level.LOW:
            return found, 1
        case Level():
            return found, 2


@case(True)
@case(False)
def matches_an_argument(flag):
    kept = 7
    match flag, 1:
        case True, kept:
            pass
    return kept


@case(N)
def flags_are_singletons(n):
    high, low = n[0] > 5, n[1] > 50
    mixed = high is True, high is np.True_, low is high, (n[1] > 5) is high
    return mixed, bool(high) is (not low), bool(high) is bool(low)


@case(N[:200])
def dispatches_by_type(n):
    values = int(n[0]), n[0] / 2, n, [v for v in n if v > 5], n[0]
    return list(map(kind, values)), list(map(type, values[:1])) == [int]


@pytest.mark.parametrize(("function", "args"), case)
def test_agrees_with_python(function, args):
    agree(function, *args)


def test_a_flag_inside_a_list_is_not_matched():
    def matches(n):
        match [bool(n[0] > 5)]:
            case [True]:
                return 1
        return 2

    refuses(mb.TraceError, "a pattern", matches, N)


def test_an_array_that_stands_in_for_a_number_is_not_written():
    def writes(n):
        array = np.zeros(())
        either = array if n[0] > 5 else 1.0
        array += 1
        return either

    refuses(mb.ModelBuilderError, "stands in for a number", writes, N)
