"""Functions with no traced implementation. NumPy runs them, if their arguments are known."""

from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...ir import dtypes
from ..core import hooks, operands
from ..core.values import Array, Value


@hooks.fold.define
def _fold(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    sources: list[tuple[Array, Any]] = []

    def known(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(map(known, x))
        if not isinstance(x, Value):
            return x
        if x._known() is None:
            raise UnsupportedError(f"{name} is not supported on traced values")
        array = np.asarray(x)
        if isinstance(x, Array):
            sources.append((x, array))
            return array
        return array.item() if operands.is_weak(x) else array[()]

    def traced(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(traced, x))
        if not isinstance(x, np.ndarray) or x.dtype not in dtypes.ALL:
            return x
        result = operands.constant(x)
        for source, array in sources:
            if np.may_share_memory(x, array):
                result._imitating(source)
        return result

    try:
        return traced(function(*known(args), **{key: known(x) for key, x in kwargs.items()}))
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        raise UnsupportedError(f"{name} cannot write to a traced array") from None
