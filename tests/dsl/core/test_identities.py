"""`is` between arguments gives what Python gives, on every call."""

import operator

import numpy as np
import pytest

import modelbuilder as mb

A, B, C = np.ones(3), np.ones(3), np.ones(3)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: a is b,
        lambda a, b, c: (c is not a, c is b, a is a, a is None, a[:] is a),
        lambda a, b, c: (np.asarray(a) is b, operator.is_(b, c)),
        lambda a, b, c: (a is A, B is b),
        lambda a, b, c: (id(a) == id(b), len({*map(id, (a, b, c))})),
    ],
)
def test_arrays(function):
    kernel = mb.kernel(function)
    for arguments in [(A, B, C), (A, A, C), (B, A, A), (C, C, C), (A, A[:], C)] * 2:
        assert kernel(*arguments) == function(*arguments)


def test_a_number_and_a_constant():
    kernel = mb.kernel(lambda x, fill: x if fill is np.nan else x + fill)
    assert [kernel(1.0, fill) for fill in [2.0, np.nan, 3.0, np.nan] * 2] == [3, 1, 4, 1] * 2


def test_written_arguments():
    @mb.kernel
    def bump(x, out):
        out += 0 * x + (1 if out is x else 2)

    x, y = np.zeros(2), np.zeros(2)
    for arguments in [(x, x), (x, y)] * 2:
        bump(*arguments)
    assert (x[0], y[0]) == (2, 4)
    with pytest.raises(mb.TraceError, match="view the same memory"):
        bump(x, x[:])


def test_a_compiled_kernel_refuses_the_other_answer():
    line = mb.spec(3, np.float64)
    same = mb.kernel(lambda a, b: a is b).compile(line, line)
    assert not same(A, B)
    with pytest.raises(mb.TraceError, match="b is not a"):
        same(A, A)
