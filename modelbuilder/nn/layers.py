"""Activations, dense layers, norms and embeddings."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..dsl.arrays import elementwise
from ..dsl.core import marks, operands
from ..dsl.core.values import Value, describe
from ..dsl.derivatives.rules.functions import recomputed
from ..dsl.derivatives.rules.pointwise import times
from ..errors import DomainError, TraceError
from ..ir import dtypes, scalar_ops, trace
from . import quantized
from .operands import array_of, mask_of, widened_floats

_CUBIC = 0.044715  # of GELU's tanh form


@marks.marked("relu")
def relu(x: Any) -> Any:
    """`max(x, 0)`.

    >>> mb.nn.relu(np.array([-1.0, 2.0]))
    array([0., 2.])
    """
    return np.maximum(x, 0)


@marks.RULES.register("relu")
def _relu_backward(gradient: Any, y: Any, x: Any) -> list[Any]:
    return [np.where(y > 0, gradient, 0)]


@marks.marked("expit")
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`.

    >>> mb.nn.sigmoid(np.array([-1000.0, 0.0, 1000.0]))
    array([0. , 0.5, 1. ])
    """
    x, dtype = widened_floats(x)
    with np.errstate(over="ignore"):
        return (1 / (1 + np.exp(-x))).astype(dtype, copy=False)


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`.

    >>> mb.nn.silu(np.array([0.0, 1.0])).round(4)
    array([0.    , 0.7311])
    """
    x, dtype = widened_floats(x)
    return (x * sigmoid(x)).astype(dtype, copy=False)


def _erf(x: Any) -> Any:
    if isinstance(x, Value):
        return elementwise.pointwise(scalar_ops.RULES["erf"], [x], [x.dtype], x.dtype)
    import scipy.special  # large and slow to import, so kernels do without it

    return scipy.special.erf(x)


@marks.marked("gelu")
def gelu(x: Any, *, approximate: bool = False) -> Any:
    """`x` times the normal distribution function of `x`, or with `approximate` its tanh form.

    >>> mb.nn.gelu(np.array([-1.0, 1.0])).round(4)
    array([-0.1587,  0.8413])
    """
    x, dtype = widened_floats(x)
    return (x * (0.5 + 0.5 * _gelu_curve(x, approximate))).astype(dtype, copy=False)


def _gelu_curve(x: Any, approximate: bool) -> Any:
    if approximate:
        return np.tanh(math.sqrt(2 / math.pi) * (x + _CUBIC * x * x * x))
    return _erf(x * math.sqrt(0.5))


@marks.RULES.register("gelu")
def _gelu_backward(gradient: Any, y: Any, x: Any, approximate: bool) -> list[Any]:
    """From `x` alone, so that the forward pass keeps nothing else."""
    curve = _gelu_curve(x := widened_floats(x)[0], approximate)
    bell = times(1 - curve * curve, 1 + 3 * _CUBIC * x * x) if approximate else np.exp(-0.5 * x * x)
    return [times(gradient, 0.5 + 0.5 * curve + times(bell, x * math.tau**-0.5))]


_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": relu,
    "sigmoid": sigmoid,
    "silu": silu,
    "gelu": gelu,
}


def dense(
    x: Any, w: Any, bias: Any = None, activation: str | Callable[[Any], Any] | None = "tanh"
) -> Any:
    """`activation(x @ w + bias)`. The activation is a name, a function, or None for none.

    `w` is an array, or what `quantize` made of one.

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
    y = quantized.product(x, w) if isinstance(w, quantized.Quantized) else x @ w
    return activation(y if bias is None else y + bias)


@marks.marked("softmax")
def softmax(x: Any, axis: int | tuple[int, ...] = -1, *, mask: Any = None) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`.

    The result is 0 where `mask` is false or `x` is -inf, even if that leaves nothing to sum to 1.

    >>> mb.nn.softmax(np.zeros(3), mask=np.array([True, False, True]))
    array([0.5, 0. , 0.5])
    """
    x, dtype = widened_floats(x)
    if mask is not None:
        x = np.where(mask_of(mask), x, -math.inf)
    weights = np.exp(x - np.max(x, axis, keepdims=True, initial=np.finfo(x.dtype).min))
    # The largest weight is 1, unless there is none.
    total = np.maximum(weights.sum(axis, keepdims=True), 1)
    return (weights * (1 / total)).astype(dtype, copy=False)


@marks.RULES.register("softmax")
def _softmax_backward(gradient: Any, y: Any, x: Any, axis: Any, mask: Any) -> list[Any]:
    gradient, y = widened_floats(gradient)[0], widened_floats(y)[0]
    # Where the result is 0 its gradient may well be infinite, as that of a logarithm is.
    weighted = times(y, gradient)
    return [weighted - y * weighted.sum(axis, keepdims=True)]


@recomputed
def layer_norm(x: Any, scale: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Gives the last axis a mean of 0 and a variance of 1, then applies `scale` and `bias`.

    >>> mb.nn.layer_norm(np.array([1.0, 5.0]), eps=0)
    array([-1.,  1.])
    """
    x, dtype = widened_floats(x)
    x = x - x.mean(-1, keepdims=True)
    x = x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps))
    x = x if scale is None else x * scale
    return (x if bias is None else x + bias).astype(dtype, copy=False)


@recomputed
def rms_norm(x: Any, scale: Any = None, eps: float = 1e-5) -> Any:
    """Gives the last axis a mean square of 1, then applies `scale`.

    >>> mb.nn.rms_norm(np.array([-3.0, 3.0]), eps=0)
    array([-1.,  1.])
    """
    x, dtype = widened_floats(x)
    x = x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps))
    return (x if scale is None else x * scale).astype(dtype, copy=False)


def embedding(ids: Any, table: Any) -> Any:
    """The rows of `table` that the integers `ids` name, as in `table[ids]`.

    >>> mb.nn.embedding(np.array([2, 0]), np.eye(3))
    array([[0., 0., 1.],
           [1., 0., 0.]])
    """
    if dtypes.kind((ids := array_of(ids)).dtype) not in "iu":
        raise TraceError(f"ids must be integers, not {describe(ids)}")
    return np.take(operands.as_array(table) if trace.is_tracing() else table, ids, axis=0)
