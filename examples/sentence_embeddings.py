"""Ranks sentences by how close they are in meaning to a query, with all-MiniLM-L6-v2.

    pip install ".[model]"
    python examples/sentence_embeddings.py "How do I bake bread?" "Knead the dough." "It rained."

The whole six-layer transformer is one kernel, compiled once for any batch and sequence length.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Padding, Tokenizer, Truncation

import modelbuilder as mb

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST = 256  # tokens; the model's authors cut sentences here
BATCH = 32
QUERY = "How can I make my program run faster?"
SENTENCES = [
    "The cat slept on the warm windowsill.",
    "Profile the code, then optimise its hottest loop.",
    "She ran the marathon in under three hours.",
    "Compilers can vectorise numerical software to speed it up.",
    "Knead the dough and let it rise overnight.",
]


def token_states(ids, mask, weight, config):
    """BERT: a vector for each token. `mask` is false at padding, and `weight` reads an array."""

    def dense(x, name, activation=None):
        return mb.nn.dense(x, weight(f"{name}.weight").T, weight(f"{name}.bias"), activation)

    def norm(x, name):
        scale, bias = weight(f"{name}.LayerNorm.weight"), weight(f"{name}.LayerNorm.bias")
        return mb.nn.layer_norm(x, scale, bias, config["layer_norm_eps"])

    x = mb.nn.embedding(ids, weight("embeddings.word_embeddings.weight"))
    x += mb.nn.embedding(np.arange(ids.shape[1]), weight("embeddings.position_embeddings.weight"))
    x = norm(x + weight("embeddings.token_type_embeddings.weight")[0], "embeddings")
    for number in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{number}"
        q, k, v = (dense(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value"))
        mixed = mb.nn.attention(q, k, v, config["num_attention_heads"], mask[:, None, None, :])
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        hidden = dense(x, f"{layer}.intermediate.dense", config["hidden_act"])
        x = norm(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output")
    return x


def pooled(states, mask):
    """The mean of each sentence's tokens, scaled to unit length."""
    total = np.where(mask[:, :, None], states, 0).sum(axis=1)
    return total / np.sqrt((total * total).sum(axis=1, keepdims=True))


def model_file(model, name):
    """`model` is a folder, or a name on the Hugging Face hub."""
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def compile_encoder(model=MODEL, **options):
    """A compiled function from token ids and their mask to one embedding for each sentence."""
    config = json.loads(model_file(model, "config.json").read_text())
    path = model_file(model, "model.safetensors")

    # Arrays that are not arguments become constants, which the kernel copies and packs just once.
    def weight(name):
        with safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    @mb.kernel
    def encode(ids, mask):
        return pooled(token_states(ids, mask, weight, config), mask)

    shape = ("batch", "tokens")
    return encode.compile(mb.spec(shape, np.int64), mb.spec(shape, bool), **options)


def load_tokenizer(model=MODEL):
    """A function from sentences to their token ids, padded to the longest, and the mask."""
    tokenizer = Tokenizer.from_file(str(model_file(model, "tokenizer.json")))
    tokenizer.truncation, tokenizer.padding = Truncation(max_length=LONGEST), Padding()
    compiled = tokenizer.compile()

    def tokenize(sentences):
        rows = compiled.encode_batch(sentences)
        ids, mask = [row.ids for row in rows], [row.attention_mask for row in rows]
        return np.array(ids, np.int64), np.array(mask, bool)

    return tokenize


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub")
    arguments = parser.parse_args()

    tokenize, encode = load_tokenizer(arguments.model), compile_encoder(arguments.model)
    texts = [arguments.query, *arguments.sentences]
    batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    embeddings = np.concatenate([encode(*tokenize(batch)) for batch in batches])
    print(arguments.query)
    scores = embeddings[1:] @ embeddings[0]
    for score, sentence in sorted(zip(scores, arguments.sentences, strict=True), reverse=True):
        print(f"{score:7.3f}  {sentence}")


if __name__ == "__main__":
    main()
