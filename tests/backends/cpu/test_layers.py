"""Like layers that tracing has unrolled: rolled into a loop, or else sharing their functions."""

import copy
import re

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random


def model(count):
    return [
        {"w": random(16, 16, seed=i) / 4, "gain": random(16, seed=i), "seen": random(9, 16, seed=i)}
        for i in range(count)
    ]


def block(x, layer):
    return x + np.tanh(mb.nn.rms_norm(x, layer["gain"]) @ layer["w"])


def plain(x, layers):
    for layer in layers:
        x = block(x, layer)
    return x


def with_caches(x, layers):
    for layer in layers:
        layer["seen"][2:7] = x
        x = block(x, layer) + layer["seen"].mean(0)
    return x


def two_states(x, layers):
    first, y = np.exp(x), x * 2
    for layer in layers:
        x, y = block(y, layer) - first, x / 2
    return x + y


def skips_a_layer(x, layers):
    y = x * 2
    for layer in layers:
        x, y = block(y, layer), x
    return x + y


def there_and_back(x, layers):
    for layer in layers + layers[::-1]:
        x = block(x, layer) / 2
    return x


def one_is_tapped(x, layers):
    states = []
    for layer in layers:
        states.append(x := block(x, layer))
    return x + states[7]


def one_differs(x, layers):
    for number, layer in enumerate(layers):
        x = block(x, layer) * (0.5 if number == 7 else 0.75)
    return x


def reads_the_last_cache(x, layers):
    for before, layer in zip(layers, layers[1:], strict=False):  # noqa: RUF007
        layer["seen"][2:7] = x
        x = block(x, layer) + before["seen"].mean(0)
    return x


def keeps_the_old_caches(x, layers):
    old = [layer["seen"] * 2 for layer in layers]
    return with_caches(x, layers) + sum(old)[:5]


def one_cache(x, layers):
    cache = np.zeros((len(layers), *x.shape), x.dtype)
    for number, layer in enumerate(layers):
        cache[number] = x = block(x, layer)
    return cache


def functions(function, *args):
    return len(re.findall(r"llvm\.func", mb.kernel(function).lower(*args)))


ROLLED = [plain, with_caches, two_states, there_and_back]
OTHERS = [skips_a_layer, one_is_tapped, one_differs, reads_the_last_cache, keeps_the_old_caches]


@pytest.mark.parametrize("function", [*ROLLED, *OTHERS, one_cache])
def test_results_and_writes(function):
    x, ours = random(5, 16), model(14)
    theirs = copy.deepcopy(ours)
    np.testing.assert_allclose(mb.kernel(function)(x, ours), function(x, theirs), 1e-3, 1e-3)
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a["seen"], b["seen"], 1e-3, 1e-3)


@pytest.mark.parametrize("function", ROLLED)
def test_the_layer_is_lowered_once(function):
    fused = mb.kernel(function).lower(random(5, 16), model(14), stage="fused")
    assert 1 <= fused.count("tanh") <= 3


def test_captured_layers_share_their_functions():
    x, few, many = random(20, 16), model(12), model(18)
    assert functions(lambda x: one_cache(x, few), x) == functions(lambda x: one_cache(x, many), x)
    result = mb.kernel(lambda x: one_cache(x, few))(x)
    np.testing.assert_allclose(result, one_cache(x, few), 1e-3, 1e-3)
