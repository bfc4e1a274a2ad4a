"""Python's own ints and floats, as arguments and as loop counters."""

import itertools
import math
import operator

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.dsl.core.values import as_index, from_index
from tests.helpers import BACKENDS, agree, random, refuses

X = random(6)
TABLE = {2: 10.0, 3: 20.0}


@pytest.mark.parametrize("n", [3, -4])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: (n + 1, n * n, -n // 2, n % 3, 7 // n, n / 2, n**2, 2.0**n, abs(n), n << 2),
        lambda x, n: (x * n, x * (n / 7), x[n], x[n:], np.float32(n), np.sqrt(n * n)),
        lambda x, n: ((n > 0) + (n > 1), (n > 0) * x, n == n, divmod(n, 2)),
        lambda x, n: x * TABLE.get(n, 1.0) + (n in {3, 5}),
        lambda x, n: ([1.0] * n, n * (2,), "ab" * n, f"layer{n:02d}", str(n)),
        lambda x, n: (n == "auto", n != None, n in (None, 3), n == [3]),  # noqa: E711
        lambda x, n: (type(n) is int, isinstance(n, int), type(x) is np.ndarray, np.isscalar(n)),
        lambda x, n: (min(n, 2), max(n, 0, 1), max(x[0], x[1]), min(n / 2, 1.0), max(n, 0.5)),
        lambda x, n: (round(n / 2), math.floor(n / 2), math.trunc(n / 2), n.bit_length()),
        lambda x, n: [x * f(n / 2) for f in (np.copy, np.transpose, np.flip, np.real, np.imag)],
        lambda x, n: x * 2 if n > 0 else np.zeros(-n),
        lambda x, n: sum(x[i] for i in range(n)) + x[0],
    ],
)
def test_an_int_behaves_as_in_python(function, n):
    agree(function, X, n)


def test_a_kernel_is_specialised_only_on_what_the_trace_needs():
    traces = []

    @mb.kernel(backend="interpreter")
    def head(x, n, scale):
        traces.append(None)
        return x.reshape(n, -1)[:, :scale] * scale

    for n, scale in [(2, 1), (2, 5), (3, 7), (2, 9)]:
        np.testing.assert_array_equal(head(X, n, scale), X.reshape(n, -1)[:, :scale] * scale)
    assert len(traces) == 2


def test_max_of_a_scalar_and_a_python_number_has_the_scalars_dtype():
    agree(lambda x: [max(v, 0) for v in x], X, twin=lambda x: list(np.maximum(x, 0)))


def test_invert_negates_a_comparison_even_when_it_is_proved():
    def count():
        total = mb.var(0)
        for i in mb.range(4):
            with mb.if_(~(i >= 0) | ~(i > 1)):
                total.value += 1
        return total.value

    assert agree(count, twin=lambda: np.int64(2)) == 2


@pytest.mark.parametrize(
    ("error", "match", "function", "n"),
    [
        (ZeroDivisionError, "division by zero", lambda n: 1 // n, 0),
        (ZeroDivisionError, "division by zero", lambda n: 1.0 / n, 0.0),
        (OverflowError, "64 bits", lambda n: n * n, 2**40),
        (OverflowError, "300 is out of bounds for int8", lambda n: np.int8(1) + n, 300),
        (ValueError, "negative shift", lambda n: 1 << n, -1),
    ],
)
def test_errors(error, match, function, n):
    refuses(error, match, function, n)


EDGES = [0, 1, -1, 2, 3, 62, 63, 64, 2**31, -(2**32), 3037000500, 2**62, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "function",
    [
        operator.add,
        operator.sub,
        operator.mul,
        lambda a, b: a // (b | 1),
        lambda a, b: a << (b & 127),
        lambda a, b: a**3,
        lambda a, b: -a,
        lambda a, b: abs(a),
    ],
)
def test_an_int_overflows_exactly_when_it_passes_64_bits(function, backend):
    @mb.kernel(backend=backend)
    def kernel(x):
        return function(*(from_index(as_index(value)) for value in x))

    for a, b in itertools.product(EDGES, repeat=2):
        if -(2**63) <= (expected := function(a, b)) < 2**63:
            assert kernel(np.array([a, b])) == expected
        else:
            with pytest.raises(OverflowError, match="64 bits"):
                kernel(np.array([a, b]))
