"""Python's own buffers are sequences of Python's numbers, which never wrap."""

import array

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, refuses

TEXT = b"The quick brown fox\0 jumps over \xff\xfe the lazy dog\0"
KINDS = [bytes, bytearray, memoryview, lambda x: array.array("B", x)]


def hashed(data):
    h = 0
    for byte in data:
        h = (h * 31 + byte * byte - 300) % 1_000_003
    return h


def rises(data):
    return sum(data[i] - data[i - 1] > 0 for i in range(1, len(data))), data[-1] - 1, ~data[0]


def longest_word(data):
    best = start = 0
    for i, byte in enumerate(data):
        if byte in b" \0":
            best, start = max(best, i - start), i + 1
    return best


def pairs(data):
    return [a * 256 + b for a, b in zip(data[::2], reversed(data[1:]), strict=False)]


def packets(data):
    total = at = 0
    while at < len(data):
        size = data[at] % 7 + 1
        total, at = total + sum(data[at : at + size]), at + size
    return total, max(data) + 1, min(data) - 1


def looked_up(data):
    counts = np.zeros(256, int)
    for byte in data:
        counts[b"0123456789abcdef"[byte >> 4]] += byte
    return counts


def searched(data):
    return 255 in data, data[3] + 1 in data, bool(data), not data[:0], isinstance(data, np.ndarray)


def compared(data):
    found = 0
    for i in range(len(data)):
        found += data[i : i + 2] == data[1:3]
    return found, data != data[1:], data[:0] == data[5:5]


def as_arrays(data):
    return np.frombuffer(data, np.uint8) + 200, np.frombuffer(data, np.int16, 4, offset=2)


def assert_same(function, make):
    expected = function(wanted := make())
    for backend in BACKENDS:
        found = mb.kernel(function, backend=backend)(given := make())
        np.testing.assert_equal(found, expected)
        assert repr(found) == repr(expected) and given == wanted


@pytest.mark.parametrize(
    "function",
    [hashed, rises, longest_word, pairs, packets, looked_up, searched, compared, as_arrays],
)
def test_bytes(function):
    assert_same(function, lambda: TEXT)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("function", [hashed, rises, searched, compared, as_arrays])
def test_other_buffers(function, kind):
    assert_same(function, lambda: kind(TEXT))


def test_floats_are_pythons():
    assert_same(lambda x: (sum(x), x[0] * 0.1), lambda: array.array("f", [0.1] * 40))


def test_a_constant_can_be_compared():
    assert_same(lambda x: (x[:3] == b"The", x[:4] != b"The", x == "The"), lambda: TEXT)


def test_the_contents_are_data():
    kernel = mb.kernel(hashed)
    for data in (TEXT, TEXT[::-1], np.frombuffer(TEXT, np.uint8).astype(int), b""):
        assert kernel(data) == hashed(data)
    assert len(kernel._ages) == 3
    any_size = kernel.compile(mb.spec((None,), np.uint8))
    assert [any_size(TEXT), any_size(TEXT[:5])] == [hashed(TEXT), hashed(TEXT[:5])]


def rewritten(data):
    head = data[:4]
    for i in range(len(data)):
        data[i] = (data[i] + 200) % 256
    head[1] = 7
    return sum(head)


@pytest.mark.parametrize("kind", [*KINDS[1:2], lambda x: memoryview(bytearray(x)), KINDS[3]])
def test_writes(kind):
    assert_same(rewritten, lambda: kind(TEXT))


def test_what_python_refuses_is_refused():
    def overflow(data):
        data[0] += 200

    refuses(TypeError, "bytes", overflow, b"\1")
    refuses((ValueError, OverflowError), "out of bounds", overflow, bytearray(b"d"))
    refuses(IndexError, "out of bounds", lambda data: data[data[0]], b"ab")


@pytest.mark.parametrize(
    "function",
    [lambda x: x + x, lambda x: x * 2, lambda x: x.find(b"a"), lambda x: x[1:] < x,
     lambda x: b"he" in x, lambda x: np.asarray(x), lambda x: x.decode()],
)  # fmt: skip
def test_other_uses_of_bytes_are_refused(function):
    refuses(mb.ModelBuilderError, "bytes", function, TEXT, backends=["interpreter"])
