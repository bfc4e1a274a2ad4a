"""Arrays made of parts, and packed bits."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random, refuses

X = random(3, 4, dtype=float)
X[0, 1] = np.nan
AT = np.array([2, 0, 2, -1])

CASES = {
    "block": lambda x, at: (np.block([[x, x], [x[:1] * 0, np.ones(4)]]), np.block([1, x.ravel()])),
    "insert": lambda x, at: (
        np.insert(x, 0, 9), np.insert(x, at, x.sum(0), 1), np.insert(x, at[0], x[:, 0], axis=1),
        np.insert(x, [1], x, 1), np.insert(at, slice(1, 3), 2.5), np.insert(x, 0, at, 0),
    ),
    "vander": lambda x, at: (np.vander(x[:, 1]), np.vander(at, 3, True), np.vander(at, 0)),
    "unwrap": lambda x, at: (
        np.unwrap(9 * x), np.unwrap(x, 1, 0, period=1), np.unwrap(at, period=4),
    ),
    "ravel_multi_index": lambda x, at: (
        np.ravel_multi_index((at % 3, 1), (3, 4)),
        np.ravel_multi_index([at, at], (2, 5), "wrap", "F"),
        np.ravel_multi_index((at[0], at[1]), (2, 2), ("clip", "raise")),
    ),
    "packbits": lambda x, at: (
        packed := np.packbits(x > 0), np.packbits(x > 0, 0, "little"), np.unpackbits(packed),
        np.unpackbits(at.astype(np.uint8)[:, None], 1, 11, "little"),
        np.unpackbits(at.view(np.uint8), count=-3),
    ),
}  # fmt: skip


@pytest.mark.parametrize("x", [X, X[:0]], ids=["full", "empty"])
@pytest.mark.parametrize("name", CASES)
def test_against_numpy(name, x):
    mb.testing.check(CASES[name], x, AT, backends="interpreter")  # the next test compiles them


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_dynamic_sizes(name):
    kernel = mb.kernel(CASES[name]).compile(mb.spec((None, 4), float), AT)
    agree(CASES[name], X, AT, twin=kernel, backends=["interpreter"])


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (IndexError, "out of bounds", lambda x, at: np.insert(x, 9 * at, 0)),
        (ValueError, "equally deep", lambda x, at: np.block([[x], x])),
        (ValueError, "out of bounds", lambda x, at: np.ravel_multi_index([at], [3])),
        (TypeError, "needs uint8", lambda x, at: np.unpackbits(at)),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, X, AT)


def test_grids():
    def grids(x, at):
        n = at.max() + 1
        return (
            np.mgrid[:n, -1:2], np.mgrid[x[1, 0] : 5 : 4j], np.mgrid[0 : n : 0.5, :2],
            np.ogrid[1:n, :n:3j], np.r_[0, x[0], 1:n], np.c_[x, x[:, 0]],
        )  # fmt: skip

    agree(grids, X, AT)
