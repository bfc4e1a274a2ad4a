"""The example's encoder against the model's published ONNX version. Both come from the hub."""

import numpy as np
import pytest

import modelbuilder as mb

for package in ("huggingface_hub", "onnxruntime", "safetensors", "tokenizers"):
    pytest.importorskip(package)

from benchmarks.transformer import onnx_encoder  # noqa: E402
from examples import sentence_embeddings as example  # noqa: E402


@pytest.mark.slow
def test_one_compilation_matches_onnx_runtime_at_every_size():
    folder = example.model_file(example.MODEL, "config.json").parent
    example.model_file(example.MODEL, "model.safetensors")
    tokenize, encode = example.load_tokenizer(), example.compile_encoder(folder)
    uneven = ["", "Hi", "Ünïcode, 数字 and emoji 🙂", "It goes on and on. " * 100]
    for sentences in ([""], [example.QUERY], example.SENTENCES * 7, uneven):
        ids, mask = tokenize(sentences)
        np.testing.assert_allclose(encode(ids, mask), onnx_encoder()(ids, mask), 0, 1e-5)

    assert ids.shape[1] == example.LONGEST
    np.testing.assert_allclose(encode(ids, mask)[1], encode(*tokenize(uneven[1:2]))[0], 0, 1e-5)
    scores = encode(*tokenize(example.SENTENCES)) @ encode(*tokenize(["baking bread"]))[0]
    assert "dough" in example.SENTENCES[scores.argmax()]

    with pytest.raises(mb.BoundsError, match="30522"):
        encode(ids + 30522, mask)
    with pytest.raises(mb.BoundsError, match="512"):
        encode(np.zeros((1, 513), np.int64), np.ones((1, 513), bool))
