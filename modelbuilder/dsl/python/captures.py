"""The arrays that a kernel finds in globals and closures. They are constants."""

import math
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import dtypes, trace
from ..algebra import sparse
from ..arrays import creation
from ..core import operands
from .stand_ins.numpy_stand_ins import traced_version


class Captured(np.ndarray[Any, Any]):
    """A captured array, which traced values can index."""

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        parts = [[k.start, k.stop, k.step] if isinstance(k, slice) else k for k in items]
        is_traced = operands.has_traced(parts)
        return creation.captured(self)[key] if is_traced else super().__getitem__(key)

    def copy(self, order: Any = "C") -> Any:
        """A copy is made to be written, and perhaps with traced values."""
        if (
            not trace.is_tracing()
            or trace.current().unroll_limit == math.inf
            or self.dtype not in dtypes.ALL
        ):
            return super().copy(order)
        trace.current().has_guessed = True
        return creation.asarray(self.view(np.ndarray)).copy(order)

    def dot(self, *args: Any, **kwargs: Any) -> Any:
        return np.dot(self, *args, **kwargs)

    def take(self, *args: Any, **kwargs: Any) -> Any:
        plain = self.view(np.ndarray)
        return traced_version(np.take)(plain, *args, **kwargs)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.flags.writeable:
            fix = "Pass it as an argument, or write to a copy: mb.asarray(array)."
            raise TraceError("a captured array is a constant, and cannot be written", fix=fix)
        super().__setitem__(key, value)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(Captured)


class _Made(dict[int, tuple[Any, Any]]):
    """By the id of an original: that, and what stands for it."""


def constant(value: Any) -> Any:
    """What stands for a captured value, which is usually the value itself."""
    if type(value) is np.ndarray:
        made = trace.current().note(_Made)
        if id(value) not in made:
            made[id(value)] = value, value.view(Captured)
            made[id(value)][1].flags.writeable = False
            made[id(value)][1].original = value
        return made[id(value)][1]
    if type(value).__module__ == "numba.core.types.scalars":
        return np.dtype(value.name).type
    return sparse.from_scipy(value) if sparse.is_scipy(value) and value.ndim == 2 else value
