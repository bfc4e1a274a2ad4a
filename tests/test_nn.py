"""Each layer against a reference that shares no code with it, on arrays and on each back end."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, random, refuses


def matches(expected, layer, *args, backends=BACKENDS):
    for result in (layer(*args), agree(layer, *args, backends=backends, rtol=1e-4, atol=1e-5)):
        assert (result.shape, result.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-5)


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "relu": lambda x: np.where(x < 0, 0, x),
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: x * scipy.stats.norm.cdf(x),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    x = np.float32([*np.linspace(-9, 9, 37), -1e4, 1e4, np.inf, np.nan])
    matches(ACTIVATIONS[name](x.astype(float)), lambda x: getattr(mb.nn, name)(x), x)


def test_approximate_gelu():
    x = np.linspace(-6, 6, 25, dtype=np.float32)
    matches(tanh_gelu(x.astype(float)), lambda x: mb.nn.gelu(x, approximate=True), x)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "tanh", None, np.sin])
def test_dense(activation):
    x, w, bias = random(2, 7, 33), random(33, 20), random(20)
    reference = (ACTIVATIONS | {"tanh": np.tanh, None: np.asarray}).get(activation, activation)
    expected = reference(x.astype(float) @ w + bias)
    matches(expected, lambda *args: mb.nn.dense(*args, activation=activation), x, w, bias)


@pytest.mark.parametrize("axis", [0, -1, (0, 2)])
def test_softmax(axis):
    x = random(3, 5, 17) + 1000
    matches(scipy.special.softmax(x.astype(float), axis), lambda x: mb.nn.softmax(x, axis), x)


def test_softmax_ignores_what_is_masked_and_keeps_other_nans():
    x = np.float32([[1, np.nan, 1], [1, 2, 3], [np.nan, 1, 1], [-np.inf, -1e30, -np.inf]])
    mask = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 1], [1, 1, 1]])
    expected = np.array([[0.5, 0, 0.5], [0, 0, 0], [np.nan] * 3, [0, 1, 0]])
    matches(expected, lambda x, mask: mb.nn.softmax(x, mask=mask), x, mask)


def test_layer_norm():
    x, scale, bias = random(2, 5, 70) + 30, random(70), random(70, seed=1)
    expected = scipy.stats.zscore(x.astype(float), axis=-1)
    matches(expected * scale + bias, lambda *args: mb.nn.layer_norm(*args, eps=0), x, scale, bias)
    matches(np.zeros((2, 9)), lambda x: mb.nn.layer_norm(x), np.ones((2, 9), np.float32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "name", ["gelu", "sigmoid", "silu", "softmax", "layer_norm", "rms_norm", "avg_pool2d"]
)
def test_narrow_floats_keep_their_dtype_and_do_not_overflow(name, dtype):
    layer, x = getattr(mb.nn, name), (random(2, 2, 40) * 3000).astype(dtype)
    for result in (layer(x), mb.kernel(layer)(x)):
        assert result.dtype == dtype
        np.testing.assert_allclose(result.astype(float), layer(x.astype(float)), 0.01, 1e-3)


def test_embedding_from_an_argument_or_a_constant():
    table, ids = random(11, 19), np.int32([[10, 0, 3], [3, 3, 7]])
    captured = {"table": table}
    matches(table[ids], lambda ids, table: mb.nn.embedding(ids, table), ids, table)
    matches(table[ids], lambda ids: mb.nn.embedding(ids, captured["table"]), ids)
    refuses(mb.BoundsError, "11", lambda ids: mb.nn.embedding(ids + 1, table), ids)


def plain_attention(query, key, value, heads, mask, bias=0, scale=None):
    result = np.zeros((*query.shape[:2], heads, value.shape[-1] // heads))
    mask = np.broadcast_to(mask, (len(query), heads, query.shape[1], key.shape[1]))
    for b, h, i in np.ndindex(mask.shape[:3]):
        q, k, v = (np.split(x[b].astype(float), heads, axis=1)[h] for x in (query, key, value))
        if (seen := mask[b, h, i]).any():
            scores = k[seen] @ q[i] * (scale or q.shape[1] ** -0.5)
            scores += np.broadcast_to(bias, mask.shape)[b, h, i, seen]
            result[b, i, h] = scipy.special.softmax(scores) @ v[seen]
    return result.reshape(*query.shape[:2], -1)


@pytest.mark.smoke
@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    args = random(3, 9, 24), random(3, 21, 24), random(3, 21, 15)
    mask = (np.arange(21) < np.array([21, 4, 0])[:, None])[:, None, None, :]
    expected = plain_attention(*args, 3, mask & np.tri(9, 21, dtype=bool) if causal else mask)

    def layer(query, key, value, mask):
        return mb.nn.attention(query, key, value, 3, mask, causal=causal)

    matches(expected, layer, *args, mask, backends=[*BACKENDS, "xla"])


@pytest.mark.parametrize(("kv_heads", "offset"), [(1, 0), (2, 11), (6, -3), (3, 100)])
def test_attention_with_shared_keys_a_bias_and_an_offset(kv_heads, offset):
    query, key, value = random(2, 9, 48), random(2, 21, 8 * kv_heads), random(2, 21, 5 * kv_heads)
    bias, mask = random(6, 9, 21), random(2, 1, 1, 21) > -1
    repeated = (
        x.reshape(2, 21, kv_heads, -1).repeat(6 // kv_heads, 2).reshape(2, 21, -1)
        for x in (key, value)
    )
    expected = plain_attention(query, *repeated, 6, mask & np.tri(9, 21, offset, bool), bias, 0.2)

    def layer(query, key, value, mask, bias, offset):
        options = {"kv_heads": kv_heads, "bias": bias, "scale": 0.2, "offset": offset}
        return mb.nn.attention(query, key, value, 6, mask, causal=True, **options)

    matches(expected, layer, query, key, value, mask, bias, offset, backends=[*BACKENDS, "xla"])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_multiplies_by_complex_units(interleaved):
    x = random(2, 5, 3, 8)
    parts = [np.s_[..., ::2], np.s_[..., 1::2]] if interleaved else [np.s_[..., :4], np.s_[..., 4:]]
    units = np.exp(1j * np.arange(7, 12)[:, None, None] / 100 ** (np.arange(4) / 4))
    turned, expected = (x[parts[0]] + 1j * x[parts[1]]) * units, np.empty(x.shape)
    expected[parts[0]], expected[parts[1]] = turned.real, turned.imag

    def layer(x, offset):
        return mb.nn.rope(x, 3, offset=offset, base=100, interleaved=interleaved)

    matches(expected.reshape(2, 5, 24), layer, x.reshape(2, 5, 24), 7, backends=[*BACKENDS, "xla"])


def test_rms_norm():
    x, scale = random(2, 5, 70) + 3, random(70)
    expected = x / np.linalg.norm(x, axis=-1, keepdims=True) * math.sqrt(70) * scale
    matches(expected, lambda x, scale: mb.nn.rms_norm(x, scale, eps=0), x, scale)


@settings(max_examples=40)
@given(
    bits=st.sampled_from([4, 8]),
    shape=st.tuples(st.integers(0, 100), st.integers(0, 5)),
    size=st.sampled_from([0, 1e-42, 1e-37, 1e-6, 1, 1e30]),
    centre=st.sampled_from([0, -5, 5]),
)
def test_quantizing_keeps_its_bound(bits, shape, size, centre):
    w = (random(*shape) + centre) * np.float32(size)
    error = abs(mb.nn.dequantize(mb.nn.quantize(w, bits)).astype(float) - w)
    for start in range(0, len(w), 32):
        largest = abs(w[start : start + 32]).max(0).astype(float)
        assert (error[start : start + 32] <= largest / {8: 252, 4: 14}[bits] + 1e-38).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_in_a_kernel_and_what_is_not_finite(bits):
    w = random(70, 4)
    w[3, 0], w[40, 1], w[69, 2] = np.nan, np.inf, -np.inf
    for run in (lambda f: f, mb.kernel):
        with np.errstate(invalid="ignore"):
            restored = run(lambda w: mb.nn.dequantize(mb.nn.quantize(w, bits)))(w)
        assert (~np.isfinite(restored)).sum(0).tolist() == [32, 32, 6, 0]
        np.testing.assert_allclose(restored[:, 3], w[:, 3], atol=abs(w[:, 3]).max() / 14)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("rows", "inputs"), [((), 96), ((3,), 70), ((2, 13), 640)])
def test_dense_with_quantized_weights(bits, rows, inputs):
    x, w, bias = random(*rows, inputs), mb.nn.quantize(random(inputs, 45) / 9, bits), random(45)
    expected = np.tanh(x.astype(float) @ mb.nn.dequantize(w) + bias)
    matches(expected, mb.nn.dense, x, w, bias, backends=[*BACKENDS, "xla"])
    matches(expected, lambda x: mb.nn.dense(x, w, bias), x)


def test_attention_with_dynamic_sizes():
    kernel = mb.kernel(lambda x: mb.nn.attention(x, x, x, heads=2, causal=True))
    run = kernel.compile(mb.spec(("batch", "tokens", 32), np.float32))
    for batch, tokens in [(1, 1), (2, 7), (3, 33)]:
        x = random(batch, tokens, 32)
        expected = plain_attention(x, x, x, 2, np.tri(tokens, dtype=bool))
        np.testing.assert_allclose(run(x), expected, atol=2e-5)
    assert run(random(2, 0, 32)).shape == (2, 0, 32)


def plain_windows(x, window, stride, padding, dilation=(1, 1), fill=0):
    """An array of (batch, row, column, channel, row in the window, column in the window)."""
    span, widths = [(n - 1) * gap + 1 for n, gap in zip(window, dilation, strict=True)], []
    for axis, size in enumerate(x.shape[1:3]):
        total = max((math.ceil(size / stride[axis]) - 1) * stride[axis] + span[axis] - size, 0)
        named = {"valid": (0, 0), "same": (total // 2, total - total // 2)}
        widths.append(named.get(padding) or (padding[axis], padding[axis]))
    x = np.pad(x.astype(float), [(0, 0), *widths, (0, 0)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(x, span, (1, 2))
    return windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def plain_conv2d(x, w, stride=(1, 1), padding="valid", dilation=(1, 1), groups=1):
    windows = plain_windows(x, w.shape[:2], stride, padding, dilation)
    pairs = zip(np.split(windows, groups, axis=3), np.split(w, groups, axis=3), strict=True)
    return np.concatenate([np.einsum("nyxcij,ijco->nyxo", *pair) for pair in pairs], -1)


def pairs(low, high):
    return st.tuples(*[st.integers(low, high)] * 2)


paddings = st.sampled_from(["valid", "same"]) | pairs(0, 2)


@settings(max_examples=15)
@given(
    size=pairs(5, 12),
    window=pairs(1, 3),
    channels=pairs(1, 9),
    options=st.fixed_dictionaries(
        {
            "stride": pairs(1, 3),
            "padding": paddings,
            "dilation": pairs(1, 2),
            "groups": st.integers(1, 3),
        }
    ),
)
def test_conv2d(size, window, channels, options):
    inputs, outputs = (count * options["groups"] for count in channels)
    x, w, bias = random(2, *size, inputs), random(*window, channels[0], outputs), random(outputs)
    expected = plain_conv2d(x, w, **options) + bias
    matches(expected, lambda *args: mb.nn.conv2d(*args, **options), x, w, bias)


@settings(max_examples=10)
@given(size=pairs(3, 9), window=pairs(1, 3), stride=st.none() | pairs(1, 3), padding=paddings)
def test_pooling(size, window, stride, padding):
    x, options = random(2, *size, 5) - 3, {"stride": stride, "padding": padding}
    for layer, reduce, fill in [
        (mb.nn.max_pool2d, np.max, -np.inf),
        (mb.nn.avg_pool2d, np.mean, 0),
    ]:
        expected = reduce(plain_windows(x, window, stride or window, padding, fill=fill), (4, 5))
        matches(expected, lambda x, layer=layer: layer(x, window, **options), x)


@pytest.mark.smoke
def test_a_convolutional_block_with_dynamic_sizes():
    w = random(3, 3, 4, 16)
    block = mb.kernel(lambda x: mb.nn.max_pool2d(mb.nn.conv2d(x, w, stride=2, padding="same")))
    run = block.compile(mb.spec((None, None, None, 4), np.float32))
    for size in itertools.product([3, 8], [4, 13]):
        x = random(2, *size, 4)
        windows = plain_windows(plain_conv2d(x, w, (2, 2), "same"), (2, 2), (2, 2), "valid")
        np.testing.assert_allclose(run(x), windows.max((4, 5)), atol=5e-5)
    with pytest.raises(mb.ShapeError, match="2 by 2 does not fit padded images of 1 by 4"):
        run(random(1, 2, 8, 4))


@pytest.mark.parametrize(
    ("error", "match", "layer"),
    [
        (ValueError, "no activation 'swish'", lambda x: mb.nn.dense(x, x[0, 0].T, None, "swish")),
        (mb.TraceError, "a mask cannot be", lambda x: mb.nn.softmax(x, mask=x)),
        (mb.TraceError, "ids must be integers", lambda x: mb.nn.embedding(x > 0, x)),
        (mb.ShapeError, "among 4 heads", lambda x: mb.nn.attention(x, x, x, heads=4)),
        (mb.ShapeError, "share 2 key heads", lambda x: mb.nn.attention(x, x, x, 3, kv_heads=2)),
        (mb.TraceError, "a bias cannot be", lambda x: mb.nn.attention(x, x, x, bias=x > 0)),
        (mb.TraceError, "must be one integer", lambda x: mb.nn.rope(x, offset=0.5)),
        (mb.ShapeError, "cannot pair the 3", lambda x: mb.nn.rope(x, 2)),
        (ValueError, "to 3 bits", lambda x: mb.nn.quantize(x[0, 0], 3)),
        (mb.ShapeError, "cannot quantize", lambda x: mb.nn.quantize(x)),
        (mb.ShapeError, "by quantized", lambda x: mb.nn.dense(x, mb.nn.quantize(x[0, 0]))),
        (mb.ShapeError, "cannot convolve", lambda x: mb.nn.conv2d(x, x)),
        (mb.ShapeError, "images must be", lambda x: mb.nn.max_pool2d(x[0, 0])),
        (mb.ShapeError, "does not fit", lambda x: mb.nn.avg_pool2d(x, 5)),
        (ValueError, "stride cannot be 0", lambda x: mb.nn.max_pool2d(x, stride=0)),
        (ValueError, "padding cannot be 'up'", lambda x: mb.nn.max_pool2d(x, padding="up")),
    ],
)
def test_mistakes_are_refused_in_a_kernel_and_outside(error, match, layer):
    refuses(error, match, layer, random(1, 4, 5, 6))
    with pytest.raises(error, match=match):
        layer(random(1, 4, 5, 6))


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4, 7])
def test_a_result_may_be_sized_by_dividing_what_could_be_negative(size):
    def parts(x):
        return x[: (len(x) - 4) // 3], x[: (len(x) - 4) % 3]

    x = random(size)
    results = mb.kernel(parts).compile(mb.spec((None,), np.float32))(x)
    assert [part.tolist() for part in results] == [part.tolist() for part in parts(x)]
