"""A whole model: the sentence encoder of examples/, against ONNX Runtime in float32."""

import functools
import os
import tempfile
import time
from functools import partial
from typing import NamedTuple

import numpy as np

import modelbuilder as mb

from . import memory
from .harness import Figure, Race, in_new_process

_ONNX_MODEL = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_SHAPES = [(1, 16), (1, 128), (32, 128)]


@functools.cache
def onnx_encoder():
    """The model's published ONNX version, with the example's pooling in NumPy."""
    import onnxruntime

    from examples.sentence_embeddings import model_file, pooled

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = mb.get_num_threads()
    session = onnxruntime.InferenceSession(model_file(*_ONNX_MODEL), options)

    def encode(ids, mask):
        inputs = {"attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        return pooled(session.run(None, {"input_ids": ids, **inputs})[0], mask)

    return encode


@functools.cache
def _encoder():
    from examples.sentence_embeddings import compile_encoder

    return compile_encoder()


def _tokens(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(shape).integers(1000, 30000, shape), np.ones(shape, bool)


def speed(batch: int, length: int) -> Race:
    tokens = _tokens(batch, length)
    per_token = 4 * 384 * 384 + 2 * 384 * 1536 + 2 * 384 * length
    return Race(
        partial(_encoder(), *tokens),
        {"ONNX Runtime": partial(onnx_encoder(), *tokens)},
        flops=2 * 6 * batch * length * per_token,
        group=("MiniLM", 1.0),
    )


class _Start(NamedTuple):
    seconds: float  # to load and compile
    peak: int  # bytes, over that and a call at each shape
    code: int  # the part of the peak that is imported libraries being paged in
    weights: int


def _start(cache: str) -> _Start:
    from examples import sentence_embeddings as example

    os.environ["MODELBUILDER_CACHE_DIR"] = cache
    weights = example.model_file(example.MODEL, "model.safetensors")
    example.model_file(example.MODEL, "config.json")
    code, peak, start = memory.resident("RssFile"), memory.watch_peak(), time.perf_counter()
    encode = example.compile_encoder(weights.parent)
    seconds = time.perf_counter() - start
    for shape in _SHAPES:
        encode(*_tokens(*shape))
    return _Start(seconds, peak(), memory.resident("RssFile") - code, weights.stat().st_size)


@functools.cache
def _cold_start() -> _Start:
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process(_start, cache)


def cold_compile() -> Figure:
    return Figure(_cold_start().seconds, " s", 30, "loading, tracing and compiling")


def peak_memory() -> Figure:
    _, peak, code, weights = _cold_start()
    detail = f"{peak / 1e6:.0f} MB after the imports, {code / 1e6:.0f} of it their code paging in"
    return Figure(peak / weights, "x", 3, detail)


def peak_data() -> Figure:
    _, peak, code, weights = _cold_start()
    return Figure((peak - code) / weights, "x", 3, "a cold compile, then all three shapes")


BENCHMARKS = {
    **{f"MiniLM {b}x{n} tokens": partial(speed, b, n) for b, n in _SHAPES},
    "MiniLM: cold compile": cold_compile,
    "MiniLM: peak memory, over its weights": peak_memory,
    "MiniLM: the same without libraries' code": peak_data,
}
