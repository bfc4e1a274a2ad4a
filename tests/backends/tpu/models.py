"""The kernels that are both simulated and compiled at full size."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random


def dense(x, w, bias):
    return mb.nn.dense(x, w, bias)


def network(x, *parameters):
    for w, bias in zip(parameters[::2], parameters[1::2], strict=True):
        x = dense(x, w, bias)
    return x


def network_arguments(batch):
    layers = itertools.pairwise([784, 256, 256, 10])
    return [random(batch, 784), *(x for k, n in layers for x in (random(k, n) / 30, random(n)))]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x, scale, shift):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift


def blocked_attention(q, k, v):
    out, rows = np.empty_like(q), min(q.shape[1] // 4, 128)
    for head in mb.prange(len(q)):
        for i in mb.prange(0, q.shape[1], rows):
            out[head, i : i + rows] = softmax(q[head, i : i + rows] @ k[head].T) @ v[head]
    return out


def decoder(make, layers, tokens, seen, sizes=(49152, 576, 1536), heads=(9, 3)):
    """The step of examples/chat.py and its arguments, from `make(shape, dtype)`.

    The sizes are those of the vocabulary, the model and the hidden layer, by default SmolLM2's.
    """
    for name in ("huggingface_hub", "safetensors", "tokenizers"):
        pytest.importorskip(name)
    from examples import chat

    words, width, hidden = sizes
    shared = width // heads[0] * heads[1]
    config = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    config |= {"hidden_size": width, "rms_norm_eps": 1e-5, "rope_theta": 1e5}
    matrices = [(width + 2 * shared, width), (width, width), (2 * hidden, width), (width, hidden)]

    def weights(*shapes):
        return [make(shape, ml_dtypes.bfloat16) for shape in shapes]

    table, norm, head = weights((words, width), (width,), (words, width))
    stack = [weights((width,), (width,), *matrices) for _ in range(layers)]
    cache = [[make((seen, shared), np.float32) for _ in "kv"] for _ in stack]
    return chat.define(config), (table, stack, norm, head), cache, make((tokens,), np.int64)
