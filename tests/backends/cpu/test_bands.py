"""Attention, and chains like it, run a band of rows at a time."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.backends.cpu.test_factors import allocations, assert_close  # noqa: F401
from tests.helpers import random


def softmax(s):
    weights = np.exp(s - s.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def causal(q, k, v):
    seen = np.arange(k.shape[-2]) <= np.arange(q.shape[-2])[:, None]
    return softmax(np.where(seen, q @ k.mT / 4, -np.inf)) @ v


CHAINS = {
    "plain": lambda q, k, v: softmax(q @ k.mT) @ v,
    "one head": lambda q, k, v: softmax(q[0] @ k[0].T) @ v[0],
    "shared keys": lambda q, k, v: softmax(q @ k[0].T) @ v[1],
    "keys shared by a batch": lambda q, k, v: mb.nn.attention(q, k[0], v[0], 2, causal=True),
    "repeated": lambda q, k, v: softmax(q @ k[:1].repeat(2, 0).mT) @ v[:1].repeat(2, 0),
    "causal": causal,
    "added mask": lambda q, k, v: (
        softmax(q @ k.mT + np.triu(np.full((500, 600), -1e9, "f"), 1)) @ v
    ),
    "values made late": lambda q, k, v: softmax(q @ k.mT) @ (v @ q[0, :16]),
    "nearest": lambda q, k, v: ((k * k).sum(-1)[:, None] - 2 * q @ k.mT).min(-1),
    "layer": lambda q, k, v: mb.nn.attention(q, k, v, 2, bias=k[0, :, 0], causal=True, offset=7),
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_scores_are_never_all_in_memory(name, allocations):  # noqa: F811
    function, args = (
        CHAINS[name],
        (random(2, 500, 16), random(2, 600, 16), random(2, 600, 16, seed=1)),
    )
    mb.kernel(function).lower(*args)
    assert 0 < max(allocations) < 500 * 600 // 4
    assert_close(mb.kernel(function)(*args), function(*args))


def test_the_forward_pass_of_self_attention_is_banded_too(allocations):  # noqa: F811
    def loss(x, w):
        return ((mb.nn.attention(x, x, x, 2) @ w) ** 2).sum()

    mb.grad(loss, 1).lower(random(2, 512, 32), random(32, 32))
    assert 0 < max(allocations) < 512 * 512 // 4


def overwrites_keys(q, k):
    weights = softmax(q @ k.T)
    k[...] = weights @ q


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k: softmax(q @ k.T).T @ q,
        lambda q, k: softmax((q @ k.T)[::-1]) @ q,
        lambda q, k: softmax((s := q @ k.T) + s.T) @ q,
        lambda q, k: ((s := q @ k.T) - s.max()) @ q,
        lambda q, k: ((s := q @ k.T) - s.mean(0)) @ q,
        lambda q, k: (p := softmax(q @ k.T)) @ (p @ q),
        lambda q, k: np.hstack([p := softmax(q @ k.T), p @ q]),
        lambda q, k: (overwrites_keys(q, k), k)[1],
    ],
)
def test_chains_that_need_other_rows(function):
    q, k = random(300, 16) / 2, random(300, 16, seed=1)
    assert_close(mb.kernel(function)(q, k.copy()), function(q, k.copy()))


def cached(q, k, v, offset):
    return mb.nn.attention(q, k, v, 4, causal=True, kv_heads=k.shape[1] // 16, offset=offset)


@pytest.mark.parametrize(("queries", "kv_heads"), [(1, 4), (1, 2), (130, 1), (None, 2)])
def test_keys_past_the_mask_are_not_read(queries, kv_heads):
    k, v = random(400, 16 * kv_heads), random(400, 16 * kv_heads, seed=1)
    run = mb.kernel(cached).compile(mb.spec((queries, 64), np.float32), k, v, mb.spec((), int))
    for count, offset in [(1, 0), (3, -2), (50, 17), (130, 200), (5, 398), (2, 2**40), (2, -500)]:
        q = random(queries or count, 64)
        unset = np.where(np.arange(400)[:, None] < offset + len(q), v, np.nan)
        assert_close(run(q, k, unset, np.array(offset)), cached(q, k, v, offset))
    for offset in (2**63 - 1, -(2**63)):
        assert_close(run(q, k, v, np.array(offset)), cached(q, k, v, offset))


def test_a_masked_array_that_is_read_across_its_rows():
    def function(q):
        w = np.where(np.arange(40) <= np.arange(30)[:, None] + 1, np.tanh(q), 0)
        return w.reshape(2, -1).sum(1) * w.max(1)[:2], mb.nn.attention(q, q, q, causal=True)

    q = abs(random(30, 40))
    assert_close(mb.kernel(function)(q)[0], function(q)[0])


def test_plain_numpy_still_multiplies_what_is_masked():
    def both(q, k, v):
        return causal(q, k, v), mb.nn.attention(q, k, k, causal=True)

    q, v = random(2, 300, 16), random(2, 300, 16, seed=1)
    v[:, -1, 0] = np.inf
    with np.errstate(invalid="ignore"):
        for result, expected in zip(mb.kernel(both)(q, q, v), both(q, q, v), strict=True):
            np.testing.assert_allclose(result, expected, atol=1e-5)
