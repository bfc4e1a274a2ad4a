"""The table from NumPy's functions to their traced implementations."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ...errors import UnsupportedError
from . import hooks

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def implements(*functions: Any) -> Callable[[Function], Function]:
    def register(implementation: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def display_name(function: Any) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module.replace('numpy', 'np')}.{function.__name__}"


@functools.cache
def _names_from_out(function: Any) -> tuple[int, list[str]]:
    """Where `out` is among the function's positional parameters, and the names from there on."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = list(code.co_varnames[: code.co_argcount]) if code else []
    return (names.index("out"), names[names.index("out") :]) if "out" in names else (0, [])


def call(function: Any, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """Traces `function(*args, **kwargs)`, storing the result in `out` if that is given."""
    start, names = _names_from_out(function)
    if 0 < len(args) - start <= len(names):
        return call(
            function, *args[:start], **dict(zip(names, args[start:], strict=False)), **kwargs
        )
    result = checked(IMPLEMENTATIONS[function], display_name(function), *args, **kwargs)
    return result if out is None else hooks.store(out, result)


def checked(implementation: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the implementation of `name`, and refuses the arguments that it has no place for."""
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(implementation).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise UnsupportedError(f"{name} does not support these arguments: {mismatch}") from None
        raise
