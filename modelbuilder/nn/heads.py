"""Attention on arrays of `(..., heads, tokens, features)`, and its derivative.

The backward pass computes the weights again, for one head and one run of queries at a time. So its
memory is linear in the tokens, and what it works on stays in the cache.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dsl.core import marks, operands
from ..dsl.core.values import Array, Tensor
from ..dsl.derivatives.sweep import zeros
from ..ir import scf, structured, symbolic, trace
from ..ir.symbolic import Index, Shape
from .operands import arange

_QUERIES = 256  # in a run
_FEW_SCORES = 2**16  # all of which may be in memory at once
_MANY_HEADS = 4  # enough to share among threads


def _weights(products: Any, scale: Any, bias: Any, mask: Any, last: Any) -> tuple[Any, Any]:
    """The weights before they are scaled to sum to 1, and the factor that does so."""
    scores = products * scale
    if bias is not None:
        scores = scores + bias.astype(scores.dtype, copy=False)
    if mask is not None:
        scores = np.where(mask, scores, -math.inf)
    if last is not None:
        scores = np.where(arange(scores.shape[-1]) <= last, scores, -math.inf)
    weights = np.exp(scores - np.max(scores, -1, keepdims=True, initial=np.finfo(scores.dtype).min))
    # The largest weight is 1, unless there is none.
    return weights, 1 / np.maximum(weights.sum(-1, keepdims=True), 1)


@marks.marked("attention")
def attend(query: Any, key: Any, value: Any, scale: Any, bias: Any, mask: Any, last: Any) -> Any:
    """If attention is causal, `last` is a column of the last key that each query sees."""
    weights, factor = _weights(query @ key.mT, scale, bias, mask, last)
    mixed = weights @ value
    if last is not None and isinstance(mixed, Array):
        structured.allow_skipping(mixed.value)
    return mixed * factor


def _part(x: Any, head: Sequence[Index], rows: tuple[Index, Index] | None = None) -> Any:
    """The matrix of `x` for one head, or a run of its rows. Axes of size 1 broadcast."""
    if not isinstance(x, Array):
        return x
    view = x._view
    for position in head[len(head) - max(x.ndim - 2, 0) :]:
        view = view.indexed(0, 0 if view.shape[0] == 1 else position)
    if rows and len(view.shape) > 1 and view.shape[-2] != 1:
        view = view.sliced(len(view.shape) - 2, *rows)
    return x._viewed(view)


def _add(total: Any, terms: Any) -> None:
    """Adds `terms` to the gradient of something that was broadcast to their shape."""
    extra = terms.ndim - total.ndim
    axes = tuple(i for i in range(terms.ndim) if i < extra or total._shape[i - extra] == 1)
    total += terms.sum(axes, keepdims=True)[(0,) * extra] if axes else terms


def _token_major(shape: Shape, dtype: Any) -> Any:
    """An empty array whose heads lie side by side, as they do before they are split."""
    *batch, heads, tokens, features = shape
    stored = (*batch, tokens, heads, features)
    return Tensor._of(structured.empty(stored, dtype), stored, dtype).swapaxes(-2, -3)


@marks.RULES.register("attention")
def _backward(gradient: Any, result: Any, *arguments: Any) -> list[Any]:
    moving = [marks.is_inexact(x) for x in arguments[:5]]
    given = [operands.as_array(x) if np.ndim(x) else x for x in arguments]
    (*batch, queries, _), keys = result._shape, given[1]._shape[-2]
    count = symbolic.product(batch)
    is_whole = symbolic.is_nonnegative(_FEW_SCORES - count * queries * keys)
    is_one_run = is_whole or (isinstance(queries, int) and 0 < queries <= _QUERIES)
    # Each head has its own, so that threads share nothing. The caller sums those of shared keys.
    totals = [_token_major((*batch, *x._shape[-2:]), result.dtype) for x in given[:3]]
    for total in () if is_one_run else totals[1:]:
        total[...] = 0
    totals += [
        zeros(x._shape, result.dtype) if is_moving else None
        for x, is_moving in zip(given[3:5], moving[3:], strict=True)
    ]
    # Their values, since an array from outside a loop would be copied into a buffer.
    known = [(x.value, x._shape, x.dtype) if np.ndim(x) else x for x in (*given, gradient)]

    def run(head: Sequence[Index], rows: tuple[Index, Index] | None) -> None:
        def parts(arrays: Sequence[Any]) -> list[Any]:
            if rows is None:
                return list(arrays)
            return [_part(x, head, None if i in (1, 2) else rows) for i, x in enumerate(arrays)]

        query, key, value, scale, *others, of_y = parts(
            [Tensor._of(*x) if isinstance(x, tuple) else x for x in known]
        )
        of_query, of_key, of_value, of_scale, of_bias = parts(totals)
        weights, factor = _weights(products := query @ key.mT, scale, *others)
        of_y = of_y * factor
        of_weights = of_y @ value.mT
        of_scores = weights * (of_weights - factor * (weights * of_weights).sum(-1, keepdims=True))
        of_products = of_scores * scale
        of_query[...] = of_products @ key
        for total, terms in (of_key, of_products.mT @ query), (of_value, weights.mT @ of_y):
            total[...] = terms if is_one_run else total + terms
        if of_scale is not None:
            _add(of_scale, of_scores * products)
        if of_bias is not None:
            _add(of_bias, of_scores)

    if is_whole:
        run((), None)
        return totals
    is_parallel = not any(moving[3:]) and not symbolic.is_nonnegative(_MANY_HEADS - 1 - count)
    with _loop(count, is_parallel) as number:
        strides = symbolic.row_major_strides(tuple(batch))
        head = [number // stride % size for stride, size in zip(strides, batch, strict=True)]
        if (whole := queries // _QUERIES) != 0:
            with _loop(whole, False) as step:
                run(head, (step * _QUERIES, _QUERIES))
        if (rest := queries % _QUERIES) != 0:
            run(head, (whole * _QUERIES, rest))
    return totals


def _loop(count: Index, is_parallel: bool) -> Any:
    around = functools.partial(trace.nested, "mb.prange" if is_parallel else "mb.range")
    return scf.loop(0, count, parallel=is_parallel, around=around)
