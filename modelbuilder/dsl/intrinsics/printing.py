"""Printing from a running program."""

from typing import Any

from ...ir import routines
from ..core.values import Array, Value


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
