"""The tables from NumPy's and SciPy's functions to their traced implementations."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ...errors import UnsupportedError
from . import hooks

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
# These are keyed by name, since their modules may not have been imported.
_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {}  # by function, then by module
_METHODS: dict[tuple[str, str], Callable[..., Any]] = {}  # by module and class


class Overriding:
    """A traced value that has its own say in every call that it is an argument of."""

    _example: Any  # of what it stands for

    def _override(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _nth(self, position: Any) -> Any:
        """What a loop over it gives."""
        raise NotImplementedError

    def _has(self, item: Any) -> Any:
        """`item in self`, which may be traced."""
        raise NotImplementedError

    def _condition(self) -> Any:
        """What `if` tests in its place."""
        raise NotImplementedError


def overrider(args: Sequence[Any]) -> Overriding | None:
    for argument in args:
        if isinstance(argument, Overriding):
            return argument
    return None


def implements(*functions: Any) -> Callable[[Function], Function]:
    def register(implementation: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def stands_in_for(*paths: str) -> Callable[[Function], Function]:
    """Registers a stand-in for functions that never dispatch, such as "scipy.linalg.expm"."""

    def register(implementation: Function) -> Function:
        for module, _, name in (path.rpartition(".") for path in paths):
            _FUNCTIONS.setdefault(name, {})[module] = implementation
        return implementation

    return register


def stands_in_for_methods(*classes: str) -> Callable[[Function], Function]:
    """Registers a function from a bound method of these classes to its stand-in, or to None."""

    def register(finder: Function) -> Function:
        for module, _, name in (path.rpartition(".") for path in classes):
            _METHODS[module, name] = finder
        return finder

    return register


def stand_in_for(function: Any) -> Callable[..., Any] | None:
    """What a kernel calls in place of a function or bound method that never dispatches."""
    if not isinstance(name := getattr(function, "__name__", None), str):
        return None
    for module, implementation in _FUNCTIONS.get(name, {}).items():
        if getattr(sys.modules.get(module), name, None) is function:
            return functools.partial(checked, implementation, f"{module}.{name}")
    owner = getattr(function, "__self__", None)
    for (module, class_), finder in _METHODS.items():
        if isinstance(owner, getattr(sys.modules.get(module), class_, ())):
            return finder(function)
    return None


def display_name(function: Any) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    if getattr(sys.modules.get("scipy.special"), function.__name__, None) is function:
        module = "scipy.special"  # its ufuncs do not say where they are from
    return f"{module.replace('numpy', 'np')}.{function.__name__}"


@functools.cache
def _names_from_out(function: Any) -> tuple[int, list[str]]:
    """Where `out` is among the function's positional parameters, and the names from there on."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = list(code.co_varnames[: code.co_argcount]) if code else []
    return (names.index("out"), names[names.index("out") :]) if "out" in names else (0, [])


def call(function: Any, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """Traces `function(*args, **kwargs)`, storing the result in `out` if that is given."""
    if (other := overrider(args)) is not None:
        return other._override(function, args, kwargs if out is None else kwargs | {"out": out})
    start, names = _names_from_out(function)
    if 0 < len(args) - start <= len(names):
        return call(
            function, *args[:start], **dict(zip(names, args[start:], strict=False)), **kwargs
        )
    implementation = IMPLEMENTATIONS[function]
    kwargs |= out_options(implementation, out)
    result = checked(implementation, display_name(function), *args, **kwargs)
    return result if out is None else hooks.store(out, result)


def out_options(implementation: Callable[..., Any], out: Any) -> dict[str, Any]:
    """A total is as wide as its `out`, so an implementation may take the keyword `out_dtype`."""
    is_wanted = out is not None and "out_dtype" in inspect.signature(implementation).parameters
    return {"out_dtype": getattr(out, "dtype", None)} if is_wanted else {}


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
