"""The language model of examples/chat.py, against llama.cpp on the same weights and threads.

The peer is optional: `pip install llama-cpp-python gguf` builds it for this processor.
"""

import functools
import os
import tempfile
import time
from functools import partial

import numpy as np

import modelbuilder as mb

from . import memory
from .harness import Figure, Race, in_new_process

_PROMPT = np.random.default_rng(0).integers(1000, 30000, 128).tolist()
_CONTEXT = 2048


def _write_gguf(path: str, bits: int) -> None:
    """The model in llama.cpp's format. With 4 bits, its output layer keeps 8, as ours does."""
    import gguf

    from examples import chat

    config, (table, layers, last_norm, _) = chat.load()
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    width = config["hidden_size"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(_CONTEXT)
    writer.add_embedding_length(width)
    writer.add_block_count(len(layers))
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(len(table))
    writer.add_tokenizer_model("none")

    def add(name, array, bits=bits):
        kind = "F32" if array.ndim == 1 else {16: "BF16", 8: "Q8_0", 4: "Q4_0"}[bits]
        kind = gguf.GGMLQuantizationType[kind]
        data = gguf.quantize(array.astype(np.float32), kind)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)

    def interleaved(rows):  # its rotary pairs are neighbours
        return rows.reshape(-1, 2, width // heads // 2, width).swapaxes(1, 2).reshape(rows.shape)

    add("token_embd", table, max(bits, 8))
    add("output_norm", last_norm)
    names = "attn_norm ffn_norm attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
    for number, (norm, mlp_norm, qkv, out, gate_up, down) in enumerate(layers):
        q, k, v = np.split(qkv, [width, (len(qkv) + width) // 2])
        arrays = norm, mlp_norm, interleaved(q), interleaved(k), v, out, *np.split(gate_up, 2), down
        for name, array in zip(names, arrays, strict=True):
            add(f"blk.{number}.{name}", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama_cpp(path: str, flash_attn: bool):
    """A function like the one that `chat.start` gives."""
    import llama_cpp

    threads = dict.fromkeys(["n_threads", "n_threads_batch"], mb.get_num_threads())
    model = llama_cpp.Llama(path, n_ctx=_CONTEXT, flash_attn=flash_attn, verbose=False, **threads)

    def step(tokens, position):
        model.n_tokens = position
        model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, (model.n_vocab(),)).copy()

    return step


@functools.lru_cache(1)
def _contenders(bits: int):
    import llama_cpp  # noqa: F401  (the row is skipped without it)

    from examples import chat

    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        _write_gguf(file.name, bits)
        peers = {
            "llama.cpp": _llama_cpp(file.name, False),
            "llama.cpp with flash attention": _llama_cpp(file.name, True),
        }
    return chat.start(*chat.load(bits=bits), _CONTEXT), peers


def _correlate(logits, expected) -> None:
    """Each library rounds the weights and the activations in its own way."""
    assert np.corrcoef(logits, expected)[0, 1] > 0.9


def speed(bits: int, is_prompt: bool, target: float | None) -> Race:
    ours, peers = _contenders(bits)
    args = (_PROMPT, 0) if is_prompt else (_PROMPT[64:65], 64)
    for step in () if is_prompt else (ours, *peers.values()):
        step(_PROMPT[:64], 0)
    peers = {name: partial(step, *args) for name, step in peers.items()}
    return Race(partial(ours, *args), peers, target, check=_correlate)


def _start(cache: str, bits: int) -> tuple[float, float]:
    os.environ["MODELBUILDER_CACHE_DIR"] = cache
    from examples import chat

    _, (table, layers, _, head) = model = chat.load(bits=bits)
    began = time.perf_counter()
    step = chat.start(*model, _CONTEXT)
    seconds = time.perf_counter() - began
    step(_PROMPT, 0)
    arrays = {id(x): x for x in (table, head, *(x for layer in layers for x in layer))}
    return seconds, (memory.resident("VmHWM") - sum(x.nbytes for x in arrays.values())) / 2**20


@functools.cache
def _cold_start(bits: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process(_start, cache, bits)


def cold_compile(bits: int) -> Figure:
    return Figure(_cold_start(bits)[0], " s", 5, "tracing and compiling, with the runtime")


def peak_memory(bits: int) -> Figure:
    return Figure(_cold_start(bits)[1], " MiB", 300, "the whole process, less the weights")


BENCHMARKS = {}
for _bits, _decode, _prompt in [(16, 1.3, 1.2), (8, 1.2, None), (4, 1.2, 1.2)]:
    _name = "SmolLM2 " + ("bfloat16" if _bits == 16 else f"{_bits} bits")
    BENCHMARKS |= {
        f"{_name}: the 65th token": partial(speed, _bits, False, _decode),
        f"{_name}: a prompt of 128": partial(speed, _bits, True, _prompt),
        f"{_name}: cold compile": partial(cold_compile, _bits),
        f"{_name}: peak memory": partial(peak_memory, _bits),
    }
