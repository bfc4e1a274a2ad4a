"""Layers, written with NumPy's operators. They work on traced values and on plain arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .dsl.errors import DomainError

__all__ = ["dense"]

_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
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
