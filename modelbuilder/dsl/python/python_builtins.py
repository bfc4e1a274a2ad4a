"""Stand-ins for the Python built-ins that would misjudge, or refuse, a traced value."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import symbolic
from ..core import operands
from ..core.values import Array, Scalar, as_index, from_index


def _model(value: Any) -> type:
    """The type that `value` would have under NumPy."""
    if isinstance(value, Scalar):
        return operands.python_type(value) if value._weak else value.dtype.type
    return np.ndarray if isinstance(value, Array | np.ndarray) else type(value)


def _isinstance(value: Any, types: Any) -> bool:
    is_traced = isinstance(value, Scalar | Array)
    return isinstance(value, types) or (is_traced and issubclass(_model(value), types))


class _TypeMeta(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _model(args[0]) if len(args) == 1 else type(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(type, metaclass=_TypeMeta):
    def __class_getitem__(cls, item: Any) -> Any:
        return type[item]


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Array) and value.ndim else len(value)


def _have_one_type(values: Sequence[Any]) -> bool:
    """Whether the type of the least of `values` is the same whichever that is."""
    strong = {_model(x) for x in values if not operands.is_weak(x)}
    if not strong:
        return len(set(map(_model, values))) == 1
    model, *others = strong
    return (
        not others and issubclass(model, np.generic) and operands.result_type(*values).type is model
    )


def _extreme(plain: Callable[..., Any]) -> Callable[..., Any]:
    """`min` or `max`, with no branch. A Python number takes the dtype of the NumPy scalars."""

    def pair(best: Any, other: Any) -> Any:
        if _model(best) is _model(other) is int:
            choose = symbolic.minimum if plain is builtins.min else symbolic.maximum
            return from_index(choose(as_index(best), as_index(other)))
        wins = other < best if plain is builtins.min else other > best
        chosen: Any = np.where(wins, other, best)
        return chosen.item() if operands.is_weak(best) and operands.is_weak(other) else chosen[()]

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        is_traced = any(isinstance(x, Scalar) for x in args)
        if kwargs or len(args) < 2 or not is_traced or not _have_one_type(args):
            return plain(*args, **kwargs)
        best, *others = args
        for other in others:
            best = pair(best, other)
        return best

    return stand_in


STAND_INS: dict[str, Any] = {
    "isinstance": _isinstance,
    "len": _len,
    "max": _extreme(max),
    "min": _extreme(min),
    "type": _Type,
}
