"""Lets a function of the language be called on NumPy arrays too, outside any kernel."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ..ir import trace
from .kernel import kernel

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def anywhere(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`function`, run by the interpreter when nothing is being traced.

    A kernel that uses it then still works with its decorator taken off.
    """

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if trace.is_tracing():
            return function(*args, **kwargs)
        return kernel(lambda: function(*args, **kwargs), backend="interpreter")()

    return call
