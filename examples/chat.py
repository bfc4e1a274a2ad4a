"""Chats with SmolLM2, or another small model of Llama's design, as one kernel.

pip install ".[model]"
python examples/chat.py "Why is the sky blue?" --bits 8  # or - for a question on each line
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

import modelbuilder as mb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "<|im_start|>system\nYou are a helpful assistant."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
JOINED = ["self_attn.q self_attn.k self_attn.v", "self_attn.o", "mlp.gate mlp.up", "mlp.down"]


def model_file(model, name):
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def load(model=MODEL, bits=16):
    config = json.loads(model_file(model, "config.json").read_text())
    path = model_file(model, "model.safetensors")

    def read(name):
        with safe_open(path, "numpy") as file:
            return file.get_tensor(f"{name}.weight")

    def layer(name):
        joined = (np.concatenate([read(f"{name}.{x}_proj") for x in p.split()]) for p in JOINED)
        norms = (read(f"{name}.{x}_layernorm") for x in ("input", "post_attention"))
        return (*norms, *(w if bits == 16 else mb.nn.quantize(w.T, bits) for w in joined))

    table = read("model.embed_tokens")
    head = table if config["tie_word_embeddings"] else read("lm_head")
    layers = [layer(f"model.layers.{i}") for i in range(config["num_hidden_layers"])]
    head = head if bits == 16 else mb.nn.quantize(head.T, 8)
    return config, (table, layers, read("model.norm"), head)


def project(x, w):
    if isinstance(w, mb.nn.Quantized):  # with `x` rounded to 8 bits too, this multiplies integers
        return mb.nn.dense(mb.nn.dequantize(mb.nn.quantize(x.T)).T, w, activation=None)
    return mb.nn.dense(x, w.T, activation=None)


def define(config):
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    width, eps, base = config["hidden_size"], config["rms_norm_eps"], config["rope_theta"]

    @mb.kernel
    def forward(weights, cache, tokens):
        """The logits of what follows `tokens`, whose keys and values end `cache`."""
        table, layers, last_norm, head = weights
        x = mb.nn.embedding(tokens, table).astype(np.float32)
        seen, size = cache[0][0].shape
        at = max(seen - tokens.shape[0], 0)
        for (norm, mlp_norm, qkv, out, gate_up, down), (k, v) in zip(layers, cache, strict=True):
            y = project(mb.nn.rms_norm(x, norm, eps), qkv)
            turned = mb.nn.rope(y[:, :-size], heads + kv_heads, offset=at, base=base)
            q, k[at:], v[at:] = turned[:, :width], turned[:, width:], y[:, -size:]
            y = mb.nn.attention(q, k, v, heads, causal=True, kv_heads=kv_heads, offset=at)
            x = x + project(y, out)
            gate, up = np.split(project(mb.nn.rms_norm(x, mlp_norm, eps), gate_up), 2, axis=1)
            x = x + project(mb.nn.silu(gate) * up, down)
        return project(mb.nn.rms_norm(x[-1], last_norm, eps)[None], head)[0]

    return forward


def start(config, weights, context, compiled=True):
    """A function from the next tokens of one conversation to the logits of what follows them."""
    size = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    cache = [[np.zeros((context, size), np.float32) for _ in "kv"] for _ in weights[1]]
    specs = [[mb.spec(("seen", size), np.float32)] * 2] * len(cache), mb.spec(("new",), int)
    run = define(config).compile(weights, *specs) if compiled else define(config).__wrapped__

    def step(tokens, position):
        if (end := position + len(tokens)) > context:
            sys.exit(f"\nThe conversation is over {context} tokens: raise --context.")
        return run(weights, [[x[:end] for x in pair] for pair in cache], np.array(tokens))

    return step


def sample(logits, temperature, top_p, random):
    """Draws from the fewest likeliest tokens whose probabilities add up to `top_p`."""
    chances = mb.nn.softmax(logits / max(temperature, 1e-6))
    likely = np.flatnonzero(chances >= min((1 - top_p) / len(chances), chances.max()))
    likely = likely[np.argsort(-chances[likely])]
    totals = np.cumsum(chances[likely], dtype=float)
    mass = totals[min(np.searchsorted(totals, top_p), len(totals) - 1)]
    return int(likely[np.searchsorted(totals, random.random() * mass)])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--bits", type=int, choices=[16, 8, 4], default=16, help="16 is bfloat16")
    for name, default in {"temperature": 0.2, "top-p": 0.9, "tokens": 256, "context": 2048}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"{default=}")
    parser.add_argument("--seed", type=int)
    options = parser.parse_args(argv)
    tokenizer = Tokenizer.from_file(str(model_file(options.model, "tokenizer.json"))).compile()
    step = start(*load(options.model, options.bits), options.context)
    random = np.random.default_rng(options.seed)
    waiting, position = list(tokenizer.encode(SYSTEM).ids), 0
    for question in sys.stdin if options.question == "-" else [options.question]:
        waiting += tokenizer.encode(TURN.format(question.strip())).ids
        stream = tokenizer.decode_stream()
        for _ in range(options.tokens):
            while waiting:  # in runs, which bounds the temporaries
                tokens, waiting = waiting[:512], waiting[512:]
                logits, position = step(tokens, position), position + len(tokens)
            token = sample(logits, options.temperature, options.top_p, random)
            if token == tokenizer.token_to_id("<|im_end|>"):
                break
            waiting = [token]
            print(stream.step(token) or "", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
