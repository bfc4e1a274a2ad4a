"""Mosaic's own ops on vectors. They run on the TPU back end and in the interpreter."""

from .dsl.intrinsics.tpu import (
    all_reduce,
    broadcast_in_sublanes,
    concatenate,
    create_mask,
    dynamic_gather,
    gather,
    iota,
    matmul,
    rotate,
)

__all__ = [
    "all_reduce", "broadcast_in_sublanes", "concatenate", "create_mask", "dynamic_gather",
    "gather", "iota", "matmul", "rotate",
]  # fmt: skip
