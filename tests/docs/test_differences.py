"""Each difference from NumPy that docs/language.md lists is one, and is what it says."""

import array
import re
import types
from pathlib import Path

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import refuses

X = np.array([1.0, 2.0, 3.0])
CHECKS = {}


def row(subject):
    return lambda check: CHECKS.setdefault(subject, check)


def only_numpy_takes(error, match, function, *args):
    refuses(error, match, function, *args, backends=["cpu"])
    function(*args)


@row("Floating-point sums")
def _():
    ones = np.ones((4096, 2), np.float16)
    assert (mb.kernel(lambda x: x.sum(0))(ones)[0], ones.sum(0)[0]) == (4096, 2048)


@row("Elementary functions")
def _():
    x = np.linspace(-20, 20, 999, dtype=np.float32)
    np.testing.assert_array_max_ulp(mb.kernel(np.exp)(x), np.exp(x.astype(float)).astype("f"), 5)
    with np.errstate(all="raise"):
        assert np.isnan(mb.kernel(np.log)(-X)).all()


@row("Where NumPy depends on the machine")
def _():
    def narrowed(out, x):
        out[0] = x[0]
        return out

    assert mb.kernel(lambda x: x.astype(np.int32))(X * 1e30).tolist() == [-(2**31)] * 3
    assert mb.kernel(narrowed)(np.zeros(1, np.int8), np.array([300]))[0] == 44


@row("What is not an argument")
def _():
    scale, log = [2], []
    kernel = mb.kernel(lambda x: log.append("traced") or x * scale[0])
    kernel(1)
    scale[0] = 3
    assert (kernel(1), log) == (2, ["traced"])


@row("Results")
def _():
    def views(x, state):
        state.tail = x[1:]
        return x, x.T, np.asarray(x[0, 0])

    x, state = np.ones((2, 3)), types.SimpleNamespace()
    same, turned, corner = mb.kernel(views)(x, state)
    assert not any(np.shares_memory(x, result) for result in (same, turned, state.tail))
    assert turned.flags.c_contiguous
    assert np.shape(corner) == ()


@row("Where paths meet")
def _():
    def first_positive(x):
        found = 0
        if x[0] > 0:
            found = x[0]
        return found, max(x[0], 7)

    assert list(map(type, first_positive(-X))) == [int, int]
    assert list(map(type, mb.kernel(first_positive)(-X))) == [np.float64, np.float64]


@row("`~` on a comparison of Python numbers")
def _():
    assert mb.kernel(lambda n: ~(n > 0))(1) is False


@row("`mb.prange`")
def _():
    def certain(out, x):
        for i in mb.prange(len(x)):
            out[0] += x[i]

    def possible(out, at):
        for i in mb.prange(len(at)):
            out[at[i]] = i

    only_numpy_takes(mb.TraceError, "mb.prange", certain, np.zeros(1), X)
    mb.kernel(possible)(out := np.zeros(1), np.zeros(3, int))
    assert out[0] in (0, 1, 2)


@row("A run-time error")
def _():
    def guarded(x, at, state):
        state["calls"] += 1
        try:
            return x[at[0]]
        except IndexError:
            return x[0]

    state = {"calls": 0}
    with pytest.raises(IndexError):
        mb.kernel(guarded)(X, np.array([9]), state)
    assert state == {"calls": 0}


@row("Python ints")
def _():
    only_numpy_takes(OverflowError, None, lambda n: n * n, 2**40)


@row("A Python int past 2^53")
def _():
    def exceeds(n, x):
        return n > x

    assert (mb.kernel(exceeds)(2**53 + 1, 2.0**53), exceeds(2**53 + 1, 2.0**53)) == (False, True)


@row("Text made from a traced value")
def _():
    with pytest.raises(mb.TraceError, match="text"):
        mb.kernel(lambda x: len(f"{x[0]}"))(X)


@row("A size that `mb.spec` leaves dynamic")
def _():
    with pytest.raises(mb.ShapeError):
        mb.kernel(np.add).compile(mb.spec(("n",), float), X)(X[:1], X)


@row("Overlapping arguments, one of them written")
def _():
    def two_steps(out, x):
        out[0] = 9
        out[1] = x[0]

    x = X.copy()
    with pytest.raises(mb.ShapeError, match="overlaps"):
        mb.kernel(two_steps)(x, x[:2])


@row(
    "A strided reshape, a diagonal, a window, `.view`, "
    "a slice whose step a loop or the data decides"
)
def _():
    def stale(x):
        diagonal = x.diagonal()
        x += 1
        return diagonal * 2

    def stale_slice(x, step):
        some = x[:: step[0]]
        x += 1
        return some * 2

    only_numpy_takes(mb.TraceError, "share memory", stale, np.eye(2))
    only_numpy_takes(mb.TraceError, "share memory", stale_slice, X.copy(), np.array([2]))


@row("An argument's layout")
def _():
    def through_ravel(x):
        x.ravel()[0] = 5

    with pytest.raises(mb.ShapeError, match="C order"):
        mb.kernel(through_ravel)(np.ones((2, 3)).T)
    with pytest.raises(mb.ModelBuilderError, match="byte order"):
        mb.kernel(lambda x: x.view(np.uint64))(X.astype(X.dtype.newbyteorder()))
    refuses(mb.ModelBuilderError, "shape", lambda x: setattr(x, "shape", (1, 3)), X.copy())


@row("`out=`")
def _():
    only_numpy_takes(mb.TraceError, "store", lambda x, y: x.cumsum(out=y), X, np.zeros(3, int))


@row("Changing what is captured")
def _():
    table, log = X.copy(), []

    def write(x):
        table[0] = x[1]

    only_numpy_takes(mb.TraceError, "captured", write, X)
    only_numpy_takes(mb.TraceError, "leaves a traced", lambda x: log.append(x * 2), X)


@row("Python's state under a condition")
def _():
    state = {"seen": False}

    def note(x):
        if x.sum() > 0:
            state["seen"] = True

    only_numpy_takes(mb.TraceError, "data decides", note, X)


@row("A size that only the run knows")
def _():
    only_numpy_takes(mb.ShapeError, "axis=", lambda x: np.squeeze(x[x > 1]), X)
    only_numpy_takes(mb.TraceError, "not known", lambda x: x[x > 1].tolist(), X)
    only_numpy_takes(mb.TraceError, "not known", lambda x: np.polyval(x[x > 1], x), X)
    only_numpy_takes(mb.ShapeError, "longer", lambda x: np.correlate(x[x > 1], x), X)


@row("An empty mask")
def _():
    only_numpy_takes(mb.BoundsError, "mask", lambda x: x[x[:0] > 1], X)


@row("pandas, and subclasses that override")
def _():
    only_numpy_takes(mb.UnsupportedError, "asarray", lambda x: x * 2, array.array("d", X))


@pytest.mark.parametrize("subject", CHECKS)
def test_a_difference(subject):
    CHECKS[subject]()


def test_every_listed_difference_is_checked():
    page = (Path(__file__).parents[2] / "docs/language.md").read_text()
    section = page.partition("## Differences from NumPy")[2]
    assert set(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)) == {"Subject", *CHECKS}
