"""Functions with no traced implementation. NumPy runs them, if their arguments are known."""

from typing import Any

import numpy as np

from .dispatch import implements
from .errors import UnsupportedError
from .operands import is_weak
from .values import Value


@implements("fold")
def _fold(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    def known(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(map(known, x))
        if not isinstance(x, Value):
            return x
        if x._known() is None:
            raise UnsupportedError(f"{name} is not supported on traced values")
        array = np.asarray(x)
        return array.item() if is_weak(x) else array

    return function(*known(args), **{key: known(value) for key, value in kwargs.items()})
