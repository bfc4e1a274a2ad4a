"""Attention, products on the matrix unit, and the layers of a decoder."""

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from tests.backends.tpu.models import decoder, dense
from tests.helpers import random


@pytest.mark.parametrize("vmem_bytes", [2**19, 2**23])
@pytest.mark.parametrize(
    "keywords",
    [{}, {"causal": True}, {"causal": True, "kv_heads": 1, "offset": -20}, {"scale": 30.0}],
)
def test_attention_is_one_kernel(on_tpu, launched, keywords, vmem_bytes):
    def attend(q, k, v):
        return mb.nn.attention(q, k, v, 2, **keywords)

    k, v = random(2, 300, 16 * keywords.get("kv_heads", 2))
    on_tpu(attend, random(200, 32), k, v, vmem_bytes=vmem_bytes)
    assert len(launched) == 1


def test_attention_in_bfloat16_is_one_kernel_that_rounds_no_factor(on_tpu, launched):
    def attend(q, k, v):
        return mb.nn.attention(q, k, v, 4, causal=True, kv_heads=2)

    k, v = random(2, 2, 140, 32, dtype=ml_dtypes.bfloat16)
    on_tpu(attend, random(2, 140, 64, dtype=k.dtype), k, v, vmem_bytes=2**20)
    (kernel,) = launched
    assert (kernel.text().count("tpu.matmul"), kernel.text().count("precision<fp32>")) == (2, 1)


def test_a_running_maximum_meets_infinities_as_a_whole_one_does(on_tpu, launched):
    def attend(q, k, bias):
        scores = q @ k.T + bias
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights @ k / weights.sum(1, keepdims=True)

    bias = random(16, 600)
    bias[0, :400] = bias[1, 100:] = bias[2] = -np.inf
    bias[3, 300], bias[4, 7] = np.inf, np.nan
    on_tpu(attend, random(16, 8), random(600, 8), bias, blocked=True)
    assert len(launched) == 1
    assert "arbitrary" in launched[0].text()


def test_the_vmem_of_attention_does_not_depend_on_the_sequence(launched):
    def vmem(tokens):
        x = mb.spec((tokens, 512), np.float32)
        mb.kernel(lambda x: mb.nn.attention(x, x, x, 8, causal=True)).lower(x, backend="tpu")
        (kernel,) = launched
        return kernel.vmem

    assert vmem(4096) == vmem(65536)


PRODUCTS = {
    "int8": lambda a, b: a @ b,
    "int8 into int32": lambda a, b: a.astype(np.int32) @ b.astype(np.int32),
    "int8 by its transpose": lambda a, b: np.matmul(a, a.T, dtype=np.int64),
    "one row of int8": lambda a, b: np.matmul(a[0], b, dtype=np.int32),
    "one row": lambda a, b: a[0].astype("f4") @ b.astype("f4"),
    "one column": lambda a, b: b.astype("f4") @ b[0].astype("f4"),
}


@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_use_the_matrix_unit(on_tpu, launched, name, blocked):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 300, 300), np.int8)
    on_tpu(PRODUCTS[name], a[:20], b[:, :130], blocked=blocked)
    assert any("tpu.matmul" in kernel.text() for kernel in launched)


FACTORS = {
    "a norm": lambda x, w: mb.nn.layer_norm(x) @ w,
    "a gate": lambda x, w: (np.tanh(x[:, :150]) * x[:, 150:]) @ w[:150],
    "decoded weights": lambda x, w: x @ (np.rint(w).astype(np.int8).astype("f4") * w[0]),
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_factor_is_computed_in_the_kernel_of_its_product(on_tpu, launched, name):
    on_tpu(FACTORS[name], random(70, 300), random(300, 520) / 9, vmem_bytes=2**22, atol=1e-4)
    assert len(launched) == 1


def test_a_factor_that_would_be_repeated_too_often_is_not(launched):
    def long_chain(x, w):
        for function in [np.sin, np.cos] * 15:
            x = function(x)
        return x @ w

    mb.kernel(long_chain).lower(*[mb.spec((4096, 4096), np.float32)] * 2, backend="tpu")
    assert len(launched) == 2


def test_attention_on_a_cache_that_ends_at_run_time_is_one_kernel(on_tpu, launched):
    def attend(q, k, v, at):
        return mb.nn.attention(q, k[: at[0]], v[: at[0]], 2, causal=True, offset=at[0] - 3)

    on_tpu(attend, random(3, 64), *random(2, 600, 64), np.array([140]), vmem_bytes=2**19)
    assert sum("tpu.matmul" in kernel.text() for kernel in launched) == 1


def test_one_compilation_decodes_at_every_position(options):
    def decode(q, keys, new, position):
        keys[position] = new
        return mb.nn.attention(q, keys[: position + 1], keys[: position + 1], 4)

    q, keys, new = random(1, 64), random(300, 64), random(64)
    run = mb.kernel(decode).compile(q, keys, new, 5, backend="tpu", vmem_bytes=2**18, **options)
    for position in (0, 128, 299):
        expected = decode(q, keys.copy(), new, position)
        np.testing.assert_allclose(run(q, keys, new, position), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 20])
def test_a_small_decoder_matches_numpy(on_tpu, launched, tokens):
    def make(shape, dtype):
        values = random(*shape) / 8 if dtype != np.int64 else np.arange(*shape) * 13 + 5
        return values.astype(dtype)

    step = decoder(make, 2, tokens, 140, sizes=(300, 96, 160), heads=(6, 2))
    on_tpu(*step, vmem_bytes=2**18, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("tokens", "seen"), [(1, 2048), (40, 1000), (512, 512), (512, 2048)])
def test_a_layer_is_eight_kernels_with_every_product_on_the_matrix_unit(launched, tokens, seen):
    def counts(layers):
        step, *specs = decoder(mb.spec, layers, tokens, seen)
        text = step.lower(*specs, backend="tpu")
        return np.array([len(launched), text.count("tpu.matmul")])

    kernels, products = counts(2) - counts(1)
    assert kernels <= 8
    assert products == 6


@pytest.mark.parametrize("blocked", [False, True])
def test_the_gradient_of_a_dense_layer(on_tpu, blocked):
    gradient = mb.grad(lambda w, bias, x: (dense(x, w, bias) ** 2).mean(), (0, 1))
    on_tpu(
        lambda *xs: gradient(*xs),
        random(140, 130) / 9,
        random(130),
        random(20, 140),
        blocked=blocked,
    )
