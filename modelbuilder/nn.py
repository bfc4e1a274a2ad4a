"""Layers, written with NumPy's operators. They work on traced values and on plain arrays.

Features are the last axis, so images are `(batch, height, width, channels)`, and a weight's last
two axes are `(inputs, outputs)`. Layers that round more than once compute 16-bit floats in float32.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from .dsl.arrays import elementwise
from .dsl.core import operands
from .dsl.core.values import Value, as_size, describe, from_index
from .dsl.python import standin
from .errors import DomainError, ShapeError, TraceError
from .ir import dtypes, routines, scalar_ops, symbolic, trace

__all__ = [
    "attention",
    "avg_pool2d",
    "conv2d",
    "dense",
    "embedding",
    "gelu",
    "layer_norm",
    "max_pool2d",
    "relu",
    "sigmoid",
    "softmax",
]

Pair = int | tuple[int, int]  # for the height and the width
Padding = Pair | Literal["valid", "same"]


def _array(x: Any) -> Any:
    return x if isinstance(x, Value) else np.asarray(x)


def _widened(x: Any) -> tuple[Any, dtypes.DType]:
    """`x` as floats of at least 32 bits, and the dtype that a result should go back to."""
    x = _array(x)
    dtype = x.dtype if dtypes.kind(x.dtype) in "fc" else dtypes.F64
    return x.astype(dtypes.widened(dtype), copy=False), dtype


def relu(x: Any) -> Any:
    """`max(x, 0)`.

    >>> mb.nn.relu(np.array([-1.0, 2.0]))
    array([0., 2.])
    """
    return np.maximum(x, 0)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`.

    >>> mb.nn.sigmoid(np.array([-1000.0, 0.0, 1000.0]))
    array([0. , 0.5, 1. ])
    """
    x, dtype = _widened(x)
    with np.errstate(over="ignore"):
        return (1 / (1 + np.exp(-x))).astype(dtype, copy=False)


def _erf(x: Any) -> Any:
    if isinstance(x, Value):
        return elementwise.pointwise(scalar_ops.RULES["erf"], [x], [x.dtype], x.dtype)
    import scipy.special  # large and slow to import, so kernels do without it

    return scipy.special.erf(x)


def gelu(x: Any, *, approximate: bool = False) -> Any:
    """`x` times the normal distribution function of `x`, or with `approximate` its tanh form.

    >>> mb.nn.gelu(np.array([-1.0, 1.0])).round(4)
    array([-0.1587,  0.8413])
    """
    x, dtype = _widened(x)
    if approximate:
        curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        curve = _erf(x * math.sqrt(0.5))
    return (x * (0.5 + 0.5 * curve)).astype(dtype, copy=False)


_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": relu,
    "sigmoid": sigmoid,
    "gelu": gelu,
}


def dense(
    x: Any, w: Any, bias: Any = None, activation: str | Callable[[Any], Any] | None = "tanh"
) -> Any:
    """`activation(x @ w + bias)`. The activation is a name, a function, or None for none.

    >>> mb.nn.dense(np.ones((1, 2)), np.ones((2, 2)), np.array([-5.0, 1.0]), activation="relu")
    array([[0., 3.]])
    """
    if not callable(activation):
        if activation not in _ACTIVATIONS:
            choices = ", ".join(map(repr, _ACTIVATIONS))
            raise DomainError(
                f"there is no activation {activation!r}", fix=f"Choose from: {choices}."
            )
        activation = _ACTIVATIONS[activation]
    return activation(x @ w if bias is None else x @ w + bias)


def softmax(x: Any, axis: int | tuple[int, ...] = -1, *, mask: Any = None) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`.

    The result is 0 where `mask` is false or `x` is -inf, even if that leaves nothing to sum to 1.

    >>> mb.nn.softmax(np.zeros(3), mask=np.array([True, False, True]))
    array([0.5, 0. , 0.5])
    """
    x, dtype = _widened(x)
    if mask is not None:
        if dtypes.kind((mask := _array(mask)).dtype) not in "biu":
            fix = "Pass booleans that are true for what to keep, such as `mask == 0` or `mask > 0`."
            raise TraceError(f"a mask cannot be {describe(mask)}", fix=fix)
        x = np.where(mask, x, -math.inf)
    weights = np.exp(x - np.max(x, axis, keepdims=True, initial=np.finfo(x.dtype).min))
    # The largest weight is 1, unless there is none.
    total = np.maximum(weights.sum(axis, keepdims=True), 1)
    return (weights * (1 / total)).astype(dtype, copy=False)


def layer_norm(x: Any, scale: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Gives the last axis a mean of 0 and a variance of 1, then applies `scale` and `bias`.

    >>> mb.nn.layer_norm(np.array([1.0, 5.0]), eps=0)
    array([-1.,  1.])
    """
    x, dtype = _widened(x)
    x = x - x.mean(-1, keepdims=True)
    x = x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps))
    x = x if scale is None else x * scale
    return (x if bias is None else x + bias).astype(dtype, copy=False)


def embedding(ids: Any, table: Any) -> Any:
    """The rows of `table` that the integers `ids` name, as in `table[ids]`.

    >>> mb.nn.embedding(np.array([2, 0]), np.eye(3))
    array([[0., 0., 1.],
           [1., 0., 0.]])
    """
    if dtypes.kind((ids := _array(ids)).dtype) not in "iu":
        raise TraceError(f"ids must be integers, not {describe(ids)}")
    return np.take(operands.as_array(table) if trace.is_tracing() else table, ids, axis=0)


def attention(
    query: Any, key: Any, value: Any, heads: int = 1, mask: Any = None, *, causal: bool = False
) -> Any:
    """Multi-head scaled dot-product attention, over arrays of `(..., tokens, features)`.

    Each head takes an equal run of the features. `mask` is true where a query may see a key, and
    broadcasts to `(..., heads, queries, keys)`: for padding, pass `keep[:, None, None, :]`. With
    `causal`, query `i` sees keys 0 to `i`. A query that sees no key gives zeros.

    >>> x = np.array([[0.0], [2.0]])
    >>> mb.nn.attention(0 * x, x, x, causal=True)
    array([[0.],
           [1.]])
    """
    heads = operator.index(heads)

    def by_head(x: Any) -> Any:
        x = _widened(x)[0]
        if x.ndim < 2 or heads < 1 or (features := operator.index(x.shape[-1])) % heads:
            fix = "Pass (..., tokens, features), where the heads divide the features."
            raise ShapeError(f"cannot split {describe(x)} among {heads} heads", fix=fix)
        return x.reshape(*x.shape[:-1], heads, features // heads).swapaxes(-2, -3)

    dtype = _widened(value)[1]
    query, key, value = by_head(query), by_head(key), by_head(value)
    scores = query @ key.mT * max(query.shape[-1], 1) ** -0.5
    if causal:
        arange = standin.traced_version(np.arange)
        is_earlier = arange(key.shape[-2]) <= arange(query.shape[-2])[:, None]
        scores = np.where(is_earlier, scores, -math.inf)
    mixed = (softmax(scores, mask=mask) @ value).swapaxes(-2, -3)
    return mixed.reshape(*mixed.shape[:-2], heads * mixed.shape[-1]).astype(dtype, copy=False)


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    pair = tuple(value) if np.iterable(value) else (value, value)
    if len(pair) != 2 or isinstance(value, str) or min(map(operator.index, pair)) < least:
        also = ', "valid", "same"' if name == "padding" else ""
        fix = f"Pass an integer of at least {least}{also} or a pair of integers."
        raise DomainError(f"the {name} cannot be {value!r}", fix=fix)
    return operator.index(pair[0]), operator.index(pair[1])


def _padded(x: Any, span: tuple[int, ...], stride: Pair, padding: Padding, fill: Any) -> Any:
    """The images `x`, padded for windows that cover `span` rows and columns."""
    if x.ndim < 3:
        raise ShapeError(f"images must be (..., height, width, channels), not {describe(x)}")
    if padding == "same":
        sizes = zip(x.shape[-3:-1], span, _pair("stride", stride, 1), strict=True)
        totals = [window - 1 - (size - 1) % step for size, window, step in sizes]
        totals = [from_index(symbolic.relu(as_size(total))) for total in totals]
        widths = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = [(n, n) for n in _pair("padding", 0 if padding == "valid" else padding, 0)]
    if any(as_size(after) != 0 for _, after in widths):
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 3), *widths, (0, 0)], constant_values=fill)
    height, width = map(as_size, x.shape[-3:-1])
    message = f"a window of {span[0]} by {span[1]} does not fit padded images of {{}} by {{}}"
    routines.require([height - span[0], width - span[1]], ShapeError, message, height, width)
    return x


def _taps(x: Any, axis: int, window: int, stride: int, dilation: int = 1) -> list[Any]:
    """For each place in a window along `axis`, a view of that element of every window."""
    length, rest = x.shape[axis] - (window - 1) * dilation, [slice(None)] * (-1 - axis)
    starts = range(0, window * dilation, dilation)
    return [x[..., start : start + length : stride, *rest] for start in starts]


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Pair = 1,
    padding: Padding = "valid",
    dilation: Pair = 1,
    groups: int = 1,
) -> Any:
    """Correlates images with the filters `w`, of `(height, width, channels / groups, outputs)`.

    `padding` counts the zeros on each side. "same" gives `ceil(size / stride)` results, and puts
    an odd zero at the end.

    >>> mb.nn.conv2d(np.ones((1, 2, 2, 1)), np.ones((2, 2, 1, 1)), padding="same")[0, :, :, 0]
    array([[4., 2.],
           [2., 1.]])
    """
    x, w, groups = _array(x), _array(w), operator.index(groups)
    problem = f"cannot convolve {describe(x)} with {describe(w)}"
    fix = "Filters are (height, width, channels / groups, outputs), and groups divide the outputs."
    if w.ndim != 4:
        raise ShapeError(problem, fix=fix)
    height, width, inputs, outputs = map(operator.index, w.shape)
    window = _pair("window", (height, width), 1)
    steps, gaps = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    span = tuple((size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True))
    x = _padded(x, span, stride, padding, 0)
    if groups < 1 or outputs % groups or operator.index(x.shape[-1]) != groups * inputs:
        raise ShapeError(problem + (f" in {groups} groups" if groups != 1 else ""), fix=fix)
    dtype = np.result_type(x.dtype, w.dtype)
    x, w = (array.astype(dtypes.widened(dtype), copy=False) for array in (x, w))
    columns = _taps(x, -2, width, steps[1], gaps[1])

    def rows(x: Any) -> list[Any]:
        return _taps(x, -3, height, steps[0], gaps[0])

    if groups > 1:
        products = [
            _grouped_product(tap, w[i, j], groups)
            for j, column in enumerate(columns)
            for i, tap in enumerate(rows(column))
        ]
    else:
        # Each row of the window is one product, unless joining the rows moves less than summing.
        factors = rows(np.concatenate(columns, -1))
        if width * inputs < outputs:
            factors = [np.concatenate(factors, -1)]
        w = w.reshape(len(factors), height * width * inputs // len(factors), outputs)
        products = [factor @ w[i] for i, factor in enumerate(factors)]
    y = functools.reduce(np.add, products).astype(dtype, copy=False)
    return y if bias is None else y + bias


def _grouped_product(x: Any, w: Any, groups: int) -> Any:
    """Multiplies each run of the channels of `x` by its own run of the columns of `w`."""
    points, (inputs, outputs) = x.shape[:-1], w.shape
    x, w = x.reshape(*points, groups, inputs), w.reshape(inputs, groups, outputs // groups)
    return np.einsum("...gi,igo->...go", x, w).reshape(*points, outputs)


def _pool(
    combine: Callable[[Any, Any], Any],
    fill: Any,
    x: Any,
    window: Pair,
    stride: Pair | None,
    padding: Padding,
) -> Any:
    window = _pair("window", window, 1)
    stride = window if stride is None else _pair("stride", stride, 1)
    x = _padded(x, window, stride, padding, fill)
    for axis, size, step in zip((-3, -2), window, stride, strict=True):
        x = functools.reduce(combine, _taps(x, axis, size, step))
    return x.copy() if window == (1, 1) else x


def max_pool2d(
    x: Any, window: Pair = 2, *, stride: Pair | None = None, padding: Padding = "valid"
) -> Any:
    """The largest element of each window. The stride is the window's size unless given.

    >>> mb.nn.max_pool2d(np.arange(8).reshape(1, 2, 4, 1))[0, :, :, 0]
    array([[5, 7]])
    """
    kind = dtypes.kind((x := _array(x)).dtype)
    lowest = np.iinfo(x.dtype).min if kind in "iu" else False if kind == "b" else -math.inf
    return _pool(np.maximum, lowest, x, window, stride, padding)


def avg_pool2d(
    x: Any, window: Pair = 2, *, stride: Pair | None = None, padding: Padding = "valid"
) -> Any:
    """The mean of each window, in which padding counts as zeros. Otherwise as `max_pool2d`.

    >>> mb.nn.avg_pool2d(np.arange(8.0).reshape(1, 2, 4, 1))[0, :, :, 0]
    array([[2.5, 4.5]])
    """
    x, dtype = _widened(x)
    sums = _pool(np.add, 0, x, window, stride, padding)
    return (sums / math.prod(_pair("window", window, 1))).astype(dtype, copy=False)
