"""NumPy's constructors, and captured arrays, inside kernels and their helpers."""

import functools

import numpy as np
import pytest
import scipy.stats
from numpy import zeros

import modelbuilder as mb
from tests.helpers import agree, random, refuses

X, AT = random(4), np.array([2, 0])
TABLE = random(4, 4)
POOLS = {np.max: 1, np.float32: 2}


def padded(x):
    out = zeros(len(x) + 1, x.dtype)
    out[1:] = x
    return out


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Model:
    def embed(self, x):
        out = np.ones(3)
        out[0] = x[0]
        return out


embed, bound = Model().embed, functools.partial(padded)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: (padded(x), embed(x), bound(x)),
        logged(lambda x, at: padded(x)),
        lambda x, at: (TABLE[at], TABLE[at[0]], TABLE.T[1, at[1]], (TABLE * 2)[at]),
        lambda x, at: (TABLE.dot(x), TABLE.take(at, 0), np.take(TABLE, at), np.roll(TABLE, at[0])),
        lambda x, at, table=TABLE: table[at],
        lambda x, at: (Model().embed(x), np.hanning(4)[x.argmax()], x.dtype.type(at[0])),
        lambda x, at: (type(int) is type, hasattr(float(x[0]), "shape"), np.ndarray(3).shape),
        lambda x, at: (np.float64(x[0]), np.int8(at), np.array([x[0], 1]), np.bool(x[1])),
        lambda x, at: (POOLS[np.max], POOLS[np.float32], x.dtype == np.float32, np.float32(2)),
        lambda x, at: (isinstance(x, np.ndarray), isinstance(x[0], np.floating), type(TABLE)),
        lambda x, at: (np.array(["a", "b"]).size, isinstance(int, type), np.prod(x.shape)),
    ],
)
def test_untraced_arrays_meet_traced_values(function):
    agree(function, X, AT)


def test_numpy_and_the_function_are_left_as_they_were():
    before = dict(vars(np)), dict(globals())
    mb.kernel(lambda x: padded(x) + TABLE[0, 0] + np.ones(1)).mlir(X)
    for old, new in zip(before, (vars(np), globals()), strict=True):
        assert all(new[name] is value for name, value in old.items())
    assert TABLE.flags.writeable


def test_captured_arrays_are_read_when_tracing():
    table = np.zeros(2)
    add = mb.kernel(lambda x: x + table, backend="interpreter")
    add(np.ones(2))
    table += 5
    assert add(np.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("match", "function"),
    [
        ("captured array", lambda x: TABLE.__setitem__(0, x)),
        ("captured array", lambda x: np.fill_diagonal(TABLE, x)),
        ("not a traced array", lambda x: np.add(x, 1, out=TABLE[0])),
        ("mb.zeros", lambda x: np.hanning(4).__setitem__(0, x[0])),
        ("NumPy itself needs", lambda x: scipy.stats.zscore(x)),
    ],
)
def test_what_escapes_is_refused(match, function):
    refuses(mb.TraceError, match, function, X)
