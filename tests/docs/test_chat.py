"""The chat example against its undecorated function. The model comes from the hub."""

import itertools

import numpy as np
import pytest

import modelbuilder as mb

for package in ("huggingface_hub", "safetensors", "tokenizers"):
    pytest.importorskip(package)

from examples import chat  # noqa: E402

TEXT = "The capital of France is Paris. It lies on the river Seine, and is known for its museums."


@pytest.mark.slow
def test_logits_match_numpy_and_quantized_weights_agree_with_them():
    tokenizer = chat.Tokenizer.from_file(str(chat.model_file(chat.MODEL, "tokenizer.json")))
    tokens = list(tokenizer.compile().encode(chat.SYSTEM + chat.TURN.format(TEXT) + TEXT).ids)
    cuts = [0, 30, 33, *range(len(tokens) - 6, len(tokens) + 1)]

    def logits(step):
        return np.array([step(tokens[a:b], a) for a, b in itertools.pairwise(cuts)])

    model = chat.load()
    expected, plain = logits(chat.start(*model, 64)), chat.start(*model, 64, compiled=False)
    np.testing.assert_allclose(expected[1], plain(tokens[:33], 0), atol=1e-3)
    np.testing.assert_allclose(expected[-1], plain(tokens[33:], 33), atol=1e-3)
    for bits, most in [(8, 0.01), (4, 0.5)]:
        p, q = map(mb.nn.softmax, (expected, logits(chat.start(*chat.load(bits=bits), 64))))
        assert (p * np.log(p / q)).sum(1).mean() < most


def test_top_p_keeps_the_fewest_likeliest_tokens():
    logits, random = np.log([0.1, 0.5, 0.15, 0.25]), np.random.default_rng(0)
    for top_p, shares in [(0, [0, 1, 0, 0]), (0.7, [0, 2 / 3, 0, 1 / 3]), (1, np.exp(logits))]:
        draws = [chat.sample(logits, 1, top_p, random) for _ in range(1000)]
        np.testing.assert_allclose(np.bincount(draws, minlength=4) / 1000, shares, atol=0.04)
