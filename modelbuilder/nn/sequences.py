"""Attention, and rotary positions. Arrays are `(..., tokens, features)`."""

import math
import operator
from typing import Any

import numpy as np

from ..dsl.core.values import describe
from ..errors import ShapeError, TraceError
from ..ir import dtypes
from .heads import attend
from .operands import arange, array_of, mask_of, widened_floats


def _head_size(x: Any, heads: int) -> int:
    if x.ndim < 2 or heads < 1 or (features := operator.index(x.shape[-1])) % heads:
        fix = "Pass (..., tokens, features), where the heads divide the features."
        raise ShapeError(f"cannot split {describe(x)} among {heads} heads", fix=fix)
    return features // heads


def _positions(x: Any, offset: Any) -> Any:
    """A column of the positions of the tokens of `x`."""
    offset = array_of(offset)
    if offset.ndim or not dtypes.is_integer(offset.dtype):
        raise TraceError(f"the offset must be one integer, not {describe(offset)}")
    return arange(x.shape[-2])[:, None] + offset.astype(np.int64)


def attention(
    query: Any,
    key: Any,
    value: Any,
    heads: int = 1,
    mask: Any = None,
    *,
    causal: bool = False,
    kv_heads: int | None = None,
    bias: Any = None,
    scale: Any = None,
    offset: Any = 0,
) -> Any:
    """Multi-head attention: `softmax(query @ key.T * scale + bias) @ value` for each head.

    Each head takes an equal run of the features. `key` and `value` have `kv_heads`, each of which
    serves a run of the query's. `scale` defaults to one over the root of a head's size.

    `mask` is true where a query may see a key. It and `bias` broadcast to
    `(..., heads, queries, keys)`: for padding, pass `keep[:, None, None, :]`. With `causal`, query
    `i` sees keys 0 to `offset + i`. A query that sees no key gives zeros.

    >>> x = np.array([[0.0], [2.0]])
    >>> mb.nn.attention(0 * x, x, x, causal=True)
    array([[0.],
           [1.]])
    """
    heads = operator.index(heads)
    kv_heads = heads if kv_heads is None else operator.index(kv_heads)
    (query, _), (key, _), (value, dtype) = map(widened_floats, (query, key, value))
    size = _head_size(query, heads)
    if kv_heads < 1 or heads % kv_heads:
        fix = "Pass a kv_heads that divides the heads."
        raise ShapeError(f"cannot share {kv_heads} key heads among {heads} heads", fix=fix)
    # Heads that share keys get an axis of their own, so that the keys are only broadcast.
    axes = (heads,) if kv_heads == heads else (kv_heads, heads // kv_heads)
    kv_axes = (kv_heads, 1)[: len(axes)]

    def by_head(x: Any, split: tuple[int, ...]) -> Any:
        size = _head_size(x, math.prod(split))
        return np.moveaxis(x.reshape(*x.shape[:-1], *split, size), -2 - len(split), -2)

    def like_scores(x: Any) -> Any:
        if x.ndim < 3 or len(axes) == 1:
            return x
        if (count := operator.index(x.shape[-3])) not in (1, heads):
            raise ShapeError(f"cannot broadcast {describe(x)} to {heads} heads")
        return x.reshape(*x.shape[:-3], *(axes if count == heads else (1, 1)), *x.shape[-2:])

    if bias is not None:
        if dtypes.kind((bias := array_of(bias)).dtype) in "bc":
            raise TraceError(f"a bias cannot be {describe(bias)}", fix="Pass booleans as the mask.")
        bias = like_scores(bias)
    mixed = attend(
        by_head(query, axes),
        by_head(key, kv_axes),
        by_head(value, kv_axes),
        max(size, 1) ** -0.5 if scale is None else scale,
        bias,
        None if mask is None else like_scores(mask_of(mask)),
        _positions(query, offset) if causal else None,
    )
    mixed = np.moveaxis(mixed, -2, -2 - len(axes))
    shape = (*mixed.shape[: -1 - len(axes)], heads * mixed.shape[-1])
    return mixed.reshape(shape).astype(dtype, copy=False)


def rope(
    x: Any, heads: int = 1, *, offset: Any = 0, base: Any = 10000.0, interleaved: bool = False
) -> Any:
    """Turns pair `j` of each head by the angle `(offset + token) * base ** (-2 * j / size)`.

    A pair is a feature of the head's first half and the same of its second, as in Llama's published
    weights, or with `interleaved` two neighbours.

    >>> mb.nn.rope(np.array([[1.0, 0.0], [1.0, 0.0]])).round(4)
    array([[1.    , 0.    ],
           [0.5403, 0.8415]])
    """
    heads, (x, dtype) = operator.index(heads), widened_floats(x)
    half, odd = divmod(_head_size(x, heads), 2)
    if odd:
        raise ShapeError(f"cannot pair the {2 * half + 1} features of each head of {describe(x)}")
    real = dtypes.real_part(x.dtype)
    rates = (base ** (-np.arange(half) / max(half, 1))).astype(real)
    angles = (_positions(x, offset).astype(real) * rates)[:, None, None]
    pairs = x.reshape(*x.shape[:-1], heads, *((half, 2) if interleaved else (2, half)))
    pairs = pairs.mT if interleaved else pairs
    signs = 2 * arange(2, real)[:, None] - 1
    turned = pairs * np.cos(angles) + pairs[..., ::-1, :] * signs * np.sin(angles)
    return (turned.mT if interleaved else turned).reshape(x.shape).astype(dtype, copy=False)
