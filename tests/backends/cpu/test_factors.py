"""Products whose factors are formulas: narrow, unpacked, repeated, joined or windowed."""

import itertools
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import modelbuilder as mb
from modelbuilder.backends.cpu.loops import tasks
from modelbuilder.backends.llvm.target import host
from tests.backends.cpu.large_programs import rounded
from tests.helpers import random

K, N = 1088, 200


def codes(*shape, dtype=np.uint8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def nibbles(q, axis):
    shape = [2 * size if i == axis else size for i, size in enumerate(q.shape)]
    return np.stack([q & 15, q >> 4], axis + 1).reshape(shape).astype(np.float32) - 8


def assigned(q):
    w = np.zeros((2 * len(q), q.shape[1]), np.float32)
    w[::2], w[1::2] = q & 15, q >> 4
    return w


WEIGHTS = {
    "cast": (lambda w: w.astype(np.float32), random(K, N).astype(bfloat16)),
    "turned": (lambda w: w.T.astype(np.float32), random(N, K).astype(np.float16)),
    "costly": (lambda w: np.tanh(w.astype(np.float32)).T, random(N, K).astype(bfloat16)),
    "scales down": (lambda q, s: q * np.repeat(s, 32, 0), codes(K, N), random(K // 32, N)),
    "scales across": (lambda q, s: q * np.repeat(s, 40, 1), codes(K, N), random(K, N // 40)),
    "scales along": (
        lambda q, s: (q.reshape(N, -1, 64) * s).reshape(N, K).T,
        codes(N, K, dtype=np.int8),
        random(N, K // 64, 1),
    ),
    "nibbles down": (lambda q: nibbles(q, 0), codes(K // 2, N)),
    "nibbles across": (lambda q: nibbles(q, 1), codes(K, N // 2)),
    "nibbles along": (
        lambda q, s: (nibbles(q, 1) * np.repeat(s, 32, 1)).T,
        codes(N, K // 2),
        random(N, K // 32),
    ),
    "halves": (lambda q: np.vstack([q & 15, q >> 4]).astype(np.float32), codes(K // 2, N)),
    "assigned": (assigned, codes(K // 2, N)),
    "codebook": (lambda q, book: book[q & 15].T, codes(N, K), random(16)),
    "4 bits": (mb.nn.dequantize, mb.nn.quantize(random(K, N), 4)),
}


@pytest.fixture
def allocations(monkeypatch):
    """The static sizes, in elements, of the memory that is asked for while kernels compile."""
    sizes, byte_count = [], tasks.byte_count

    def recording(dtype, shape):
        sizes.extend([size] if isinstance(size := np.prod(shape, dtype=object), int) else [])
        return byte_count(dtype, shape)

    monkeypatch.setattr(tasks, "byte_count", recording)
    return sizes


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, 0, 1e-5 * abs(expected).max(initial=0))


@pytest.mark.slow
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_formula_is_computed_a_block_at_a_time_for_any_number_of_rows(name, allocations):
    weights, *arrays = WEIGHTS[name]

    def layer(x, bias, *arrays):
        return np.maximum(x @ weights(*arrays) + bias, 0)

    bias, spec = random(N), mb.spec((None, K), np.float32)
    mb.kernel(layer).lower(spec, bias, *arrays)
    assert max(allocations, default=0) < K * N // 2
    run = mb.kernel(layer).compile(spec, bias, *arrays)
    for rows in (0, 1, 4, 5, 50):
        assert_close(run(random(rows, K), bias, *arrays), layer(random(rows, K), bias, *arrays))


@pytest.mark.parametrize("name", ["cast", "scales across", "4 bits"])
@pytest.mark.parametrize("form", ["v @ w", "w @ u", "w @ y", "w.T @ z"])
def test_a_formula_on_either_side(name, form, allocations):
    weights, *arrays = WEIGHTS[name]
    multiply = eval(f"lambda w, v, u, y, z: {form}")

    def function(v, u, y, z, *arrays):
        return multiply(weights(*arrays), v, u, y, z)

    args = random(K), random(N), random(N, 19), random(K, 19), *arrays
    mb.kernel(function).lower(*args)
    assert max(allocations, default=0) < K * N // 2
    assert_close(mb.kernel(function)(*args), function(*args))


def test_repeated_heads_and_windows_are_not_copied(allocations):
    def shared(q, k):
        return q @ np.repeat(k, 3, 0).mT

    def windows(x, w):
        patches = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (0, 1))
        return patches.reshape(38 * 38, -1) @ w

    for function, *args in [
        (shared, random(6, 20, 64), random(2, 300, 64)),
        (windows, random(40, 40, 16), random(144, 24)),
    ]:
        mb.kernel(function).lower(*args)
        assert max(allocations, default=0) < 40_000
        assert_close(mb.kernel(function)(*args), function(*args))


def overwritten(x, q):
    w = np.repeat(q, 2, 0)
    q[...] = 0
    return x @ w


def changed(x, q):
    w = np.repeat(q, 2, 0)
    w[3] = 7
    return x @ w


def kept(x, q):
    w = np.repeat(q, 2, 0)
    y = x @ w
    w += 1
    return y + x @ w + w.sum(0)


@pytest.mark.parametrize(
    "function",
    [
        overwritten,
        changed,
        kept,
        lambda x, q: x[:, 1:] @ np.repeat(q, 2, 0)[1:],
        lambda x, q: x[:, 2:] @ np.repeat(q, 2, 0)[1:-1],
        lambda x, q: x @ np.repeat(q, 2, 0)[::-1],
        lambda x, q: x[:, :100] @ np.repeat(q, 2, 0)[::3],
        lambda x, q: x @ np.vstack([q[:100], q, q[100:]]),
        lambda x, q: x @ np.repeat(q, 2, 0).T.copy().reshape(300, -1),
    ],
)
def test_a_copy_is_taken_back_only_where_that_changes_nothing(function):
    x, q = random(9, 300), random(150, 120)
    assert_close(mb.kernel(function)(x, q.copy()), function(x, q.copy()))


def test_a_factor_that_is_also_a_result_is_stored():
    def function(x, q):
        return x @ (w := np.repeat(q, 2, 0)), w

    args = random(9, 300), random(150, 120)
    for result, expected in zip(mb.kernel(function)(*args), function(*args), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [("i1", "i1"), ("u1", "i1"), ("i2", "i2"), ("u1", "u1"), ("u2", "u1"), (bfloat16, bfloat16)],
)
def test_narrow_products_of_any_size(left, right, turned):
    wide = np.float32 if left is bfloat16 else np.int32

    def product(a, b):
        return a.astype(wide) @ (b.T if turned else b).astype(wide)

    def matrix(dtype, *shape):
        return codes(*shape, dtype=np.int8 if dtype is bfloat16 else dtype).astype(dtype)

    run = mb.kernel(product).compile(mb.spec((None, None), left), mb.spec((None, None), right))
    for m, k, n in [(1, 1, 1), (7, 0, 5), (3, 35, 6), (13, 67, 70), (8, 2051, 17), (20, 6, 600)]:
        a, b = matrix(left, m, k), matrix(right, *((n, k) if turned else (k, n)))
        np.testing.assert_array_equal(run(a, b), product(a, b), strict=True)


@pytest.mark.parametrize("zero", [128, -32512, -32513, 40000])
def test_integer_sums_are_exact_at_the_limits_of_the_narrow_types(zero):
    def product(a, b):
        return (a.astype(np.int32) - zero) @ b.astype(np.int32)

    a, b = np.full((7, 70), 255, np.uint8), np.full((70, 20), -32768, np.int16)
    np.testing.assert_array_equal(mb.kernel(product)(a, b), product(a, b))


def in_blocks(q, scales):
    return (q.reshape(*scales.shape[:-1], -1).astype(np.float32) * scales).reshape(q.shape)


CODED = {
    "8 bits": (lambda x, w: rounded(x) @ mb.nn.dequantize(w), mb.nn.quantize(random(2304, 70))),
    "4 bits": (lambda x, w: rounded(x) @ mb.nn.dequantize(w), mb.nn.quantize(random(576, N), 4)),
    "longer blocks": (
        lambda x, q, s: rounded(x) @ in_blocks(q, s).T,
        codes(N, 192),
        random(N, 2, 1),
    ),
    "whole columns": (
        lambda x, q, s: (x.astype(np.int8) * x[:, :1]) @ ((q.astype(np.float32) - 128) * s),
        codes(2051, 70),
        random(70),
    ),
    "no scales": (
        lambda x, q: x.astype(np.int8).astype(np.float32) @ q.astype(np.float32).T,
        codes(70, 67, dtype=np.int8),
    ),
}


@pytest.mark.parametrize(
    ("name", "depth"), list(zip(CODED, [2304, 576, 192, 2051, 67], strict=True))
)
def test_floats_that_are_scaled_codes_are_multiplied_as_integers(name, depth):
    function, *arrays = CODED[name]
    kernel, spec = mb.kernel(function), mb.spec((None, depth), np.float32)
    if host().has("avx2") or host().has("dotprod"):
        is_signed = name != "longer blocks"  # Arm has no product of signed by unsigned
        assert re.search(r"matmul_\w+_float32", kernel.lower(spec, *arrays)) or not is_signed
    run = kernel.compile(spec, *arrays)
    for rows in (0, 1, 4, 5, 50):
        x = 9 * random(rows, depth)
        assert_close(run(x, *arrays), function(x, *arrays))


@pytest.mark.parametrize(
    ("block", "bits", "zero"), [(32, 15, 8), (16, 7, 0), (64, 15, 8), (32, 31, 16)]
)
def test_sums_of_small_codes_are_exact_at_their_limits(block, bits, zero):
    """Those of 4 bits may be summed in 16, but only for a short block."""

    def product(x, q, scales):
        return x.astype(np.float32) @ in_blocks((q.astype(np.int32) & bits) - zero, scales).T

    x, q = (
        np.tile(list(itertools.product(ends, repeat=4)), 3 * block // 4).astype(np.int8)
        for ends in [(-128, 127), (0, bits)]
    )
    q, scales = np.tile(q, (3, 1)), np.tile(np.float32([[1], [2], [4]]), (48, 1, 1))
    run = mb.kernel(product).compile(mb.spec((None, 3 * block), np.int8), q, scales)
    for part in (x, *np.split(x, 4)):
        np.testing.assert_array_equal(run(part, q, scales), product(part, q, scales))
