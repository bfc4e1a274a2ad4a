import hypothesis
import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, random


def check(*args, **options):
    return mb.testing.check(*args, backends=BACKENDS, **options)


def double(x):
    x *= 2


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: x + np.float32(1.001), r"result\[0\] is .* 3 of 3|3 of 3"),
        (lambda x: (x + 1).astype(float), "float64"),
        (lambda x: (x + 1)[None], r"\[1, 3\]"),
        (lambda x: (x + 1, x), "gave"),
        (lambda x: np.add(x, 1, out=x), r"args\[0\]"),
        (lambda x: x[5], "IndexError"),
        (lambda x: x + np.float32("nan"), "nan"),
    ],
)
def test_each_kind_of_difference_is_found(reference, message):
    with pytest.raises(AssertionError, match=message):
        check(lambda x: x + 1, random(3), reference=reference)


def test_a_huge_element_does_not_excuse_the_others():
    with pytest.raises(AssertionError):
        check(lambda x: x + 1, np.float32([1e30, 1, 2]), reference=lambda x: x)


def test_a_jump_does_not_excuse_a_difference():
    with pytest.raises(AssertionError):
        check(lambda x: np.floor(x), np.float32([1, 2]), reference=lambda x: np.ceil(x) - 1)


def test_cancellation_is_allowed_for():
    x = random(1000)
    x -= x.mean()
    assert abs(check(lambda x: x.sum(), x)) < 1e-3


def test_an_error_that_numpy_shares_is_returned():
    assert isinstance(check(lambda x, i: x[i], random(3), np.array([3])), mb.BoundsError)


def test_a_mistake_in_the_function_does_not_pass():
    with pytest.raises(AssertionError, match="AttributeError"):
        check(lambda x: x.summ(), random(3))


def test_the_arguments_are_copied_with_their_layout_and_overlap():
    base, seen = np.arange(8.0), []

    def reference(a, b):
        seen.append((a.strides, np.shares_memory(a, b), np.shares_memory(a, base)))
        a[...] = b + 1

    check(lambda a, b: np.copyto(a, b + 1), base[::-2], base[2:6], reference=reference)
    assert seen == [((-16,), True, False)]
    assert base.tolist() == list(range(8))


def test_a_read_only_argument_stays_read_only():
    x = random(3)
    x.flags.writeable = False
    assert isinstance(check(double, x), mb.ShapeError)


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x: x.flags.f_contiguous and not x.flags.c_contiguous,
        lambda x: not x.flags.aligned,
        lambda x: not x.dtype.isnative,
        lambda x: min(x.strides, default=0) < 0,
        lambda x: x.size == 0,
        lambda x: np.isinf(x).any(),
    ],
)
def test_the_strategy_reaches_awkward_arrays(wanted):
    settings = hypothesis.settings(
        derandomize=True, database=None, phases=["generate"], max_examples=500
    )
    assert wanted(hypothesis.find(mb.testing.arrays(np.float32), wanted, settings=settings))


@hypothesis.settings(max_examples=12, derandomize=True, deadline=None)
@hypothesis.given(mb.testing.arrays(mb.testing.dtypes("iuf")))
def test_writes_reach_arrays_of_any_layout(x):
    assert check(double, x) is None


def test_a_buffer_that_is_written_is_compared():
    def mark(data, value=1):
        data[0] = value

    mb.testing.check(mark, bytearray(2))
    with pytest.raises(AssertionError, match=r"args\[0\]\[0\] is 1"):
        mb.testing.check(mark, bytearray(2), reference=lambda data: mark(data, 2))
