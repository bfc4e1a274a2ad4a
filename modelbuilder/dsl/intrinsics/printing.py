"""Printing from a running program."""

from typing import Any

from ...ir import routines
from ..core import text
from ..core.values import Array, Value


def print(*values: Any) -> None:
    """Python's `print`, each time the compiled program gets here.

    >>> @mb.kernel
    ... def show(x):
    ...     mb.print("doubled:", 2 * x)
    >>> show(np.arange(3))
    doubled: [0 2 4]
    """
    line, traced = "", []
    for number, x in enumerate(values):
        line += " " if number else ""
        for part in [text.Field(x, "", "")] if isinstance(x, Value) else text.parts(str(x)):
            if isinstance(part, text.Field):
                traced.append(part.value)
                line += f"{{:{part.spec}}}" if part.spec else "{}"
            else:
                line += routines.literal(part)
    operands = [x._tensor() if isinstance(x, Array) else x.value for x in traced]
    dtypes = [x.dtype.name for x in traced]
    routines.call_routine("print", operands, [], format=line, dtypes=dtypes)
