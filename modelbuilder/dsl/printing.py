"""Printing from a running program."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import routines
from .values import Array, Value


def print(*values: Any) -> None:
    """Python's `print`, each time the compiled program gets here.

    >>> @mb.kernel
    ... def show(x):
    ...     mb.print("doubled:", 2 * x)
    >>> show(np.arange(3))
    doubled: [0 2 4]
    """
    traced = [x for x in values if isinstance(x, Value)]
    fields = ("{}" if isinstance(x, Value) else routines.literal(x) for x in values)
    operands = [x._tensor() if isinstance(x, Array) else x.value for x in traced]
    dtypes = [x.dtype.name for x in traced]
    routines.call_routine("print", operands, [], format=" ".join(fields), dtypes=dtypes)


def render(format: str, dtypes: Sequence[str], values: Sequence[Any]) -> str:
    """The line that an "mb.print" call with these options prints."""
    arrays = (np.asarray(x).view(dtype) for x, dtype in zip(values, dtypes, strict=True))
    return format.format(*(str(array[()]) for array in arrays)) + "\n"
