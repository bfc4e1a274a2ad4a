"""Which of the libraries' functions may be called in a region: those known to change nothing."""

import builtins
import copy
import functools
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import trace
from ..core import ownership
from ..core.values import Value
from .rewriter import rewriting

_LIBRARIES = {
    *sys.stdlib_module_names, "modelbuilder", "numpy", "scipy", "jax", "torch", "ml_dtypes",
    "numba",
}  # fmt: skip
_PURE_MODULES = {
    "modelbuilder", "numpy", "scipy", "ml_dtypes", "math", "cmath", "itertools", "functools",
    "_functools", "operator", "_operator", "collections", "copy", "fractions", "bisect", "_bisect",
    "typing", "types", "dataclasses", "contextlib", "builtins", "statistics",
}  # fmt: skip
# Functions of those modules that change their first argument, and that change something else.
_WRITERS = set(
    """setattr delattr setitem delitem iadd isub imul ior iand ixor iconcat insort insort_left
    insort_right put putmask place copyto fill_diagonal put_along_axis at next""".split()
)
_OTHERS = set(
    """input open exec eval breakpoint exit quit __import__ save savez savetxt savez_compressed
    load loadtxt fromfile genfromtxt seterr set_printoptions""".split()
)
# The methods of Python's containers, and of NumPy's arrays, that change them.
_MUTATORS = set(
    """append appendleft extend extendleft insert remove pop popleft popitem clear sort reverse
    rotate add discard update setdefault move_to_end subtract difference_update intersection_update
    symmetric_difference_update fill put partition resize setfield setflags byteswap tofile dump
    __setitem__ __delitem__ __setattr__ __delattr__ __iadd__ __next__ send throw close""".split()
)
_COPIERS = {"copy", "deepcopy", "sorted", "split", "tolist", "iter", "astype", "flatten"}
_HIGHER_ORDER = (map, filter, functools.reduce, itertools.starmap, itertools.accumulate)


# These only pass on what their arguments hold, as do the containers' methods that compare nothing.
_SHALLOW = (
    list,
    tuple,
    dict,
    deque,
    enumerate,
    zip,
    reversed,
    iter,
    next,
    operator.getitem,
    copy.copy,
    functools.partial,
    SimpleNamespace,
)
_COMPARERS = {"index", "count", "remove", "sort", "__contains__", "__eq__"}


def is_shallow(function: Any) -> bool:
    """Whether `function` is ours, or else looks at nothing inside its arguments' items."""
    if isinstance(function, functools.partial):
        function = function.args[0] if function.func is _call else function.func
    if isinstance(owner := getattr(function, "__self__", None), tuple | list | deque | dict):
        return function.__name__ not in _COMPARERS
    is_rewritten = (
        rewriting.is_rewritten(inner)
        if isinstance(inner := getattr(function, "__func__", function), FunctionType)
        else False
    )
    return (
        is_rewritten
        or _is_ours(function)
        or _is_ours(owner)
        or any(function is x for x in _SHALLOW)
    )


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def takes_functions(function: Any) -> bool:
    return any(function is other for other in _HIGHER_ORDER)


def require_outside_regions(name: str) -> None:
    if ownership.in_region():
        region = trace.current().region.name
        raise TraceError(
            f"{name} may change Python's state, and is called inside {region}, whose body Python "
            "runs only once",
            fix="Call it before, and pass its result in.",
        )


def checked(function: Any) -> Any:
    """`function`, which refuses to change in a region what the region has not made."""
    owner = getattr(function, "__self__", None)
    if _is_ours(function) or _is_ours(owner) or not callable(function):
        return function
    name = getattr(function, "__name__", type(function).__name__)
    if ownership.in_region():
        _require_harmless(function, name, None if isinstance(owner, ModuleType) else owner)
    elif not isinstance(function, type) and name not in _COPIERS:
        return function
    if function is super or function is builtins.vars or function is builtins.globals:
        return function
    return functools.partial(_call, function, name)


def _is_ours(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    module = (
        value.__globals__["__name__"] if isinstance(value, FunctionType) else type(value).__module__
    )
    return bool(module.partition(".")[0] == "modelbuilder")


def _require_harmless(function: Any, name: str, owner: Any) -> None:
    source = function if owner is None else owner if isinstance(owner, type) else type(owner)
    source = getattr(source, "__objclass__", source)
    source = source if hasattr(source, "__module__") else type(source)
    module = "numpy" if isinstance(function, np.ufunc) else source.__module__ or "numpy"
    if owner is not None and not is_library(module):  # a method that a user's class inherits
        module = "builtins"
    is_pure = module.partition(".")[0] in _PURE_MODULES and ".random" not in module
    if name in _OTHERS or not (is_pure or type(function).__name__ == "_lru_cache_wrapper"):
        require_outside_regions(name)
    if owner is not None and name in _MUTATORS:
        ownership.require_own(owner)


def _call(function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    is_unbound = name in _MUTATORS and hasattr(function, "__objclass__")
    written = [*args[:1]] if name in _WRITERS or is_unbound else []
    outputs = args[function.nin :] if isinstance(function, np.ufunc) else kwargs.get("out", ())
    for target in (
        *written,
        *(outputs if isinstance(outputs, tuple) else [outputs]),
        kwargs.get("out"),
    ):
        if target is not None and not isinstance(target, Value | tuple):
            ownership.require_own(target)
    result = function(*args, **kwargs)
    is_array = isinstance(result, np.ndarray) and result.base is None
    is_new = isinstance(function, type) or name in _COPIERS or is_array
    is_new |= hasattr(type(result), "__next__") and name not in ("get", "next", "getattr", "pop")
    if is_new and not isinstance(result, Value) and not any(result is x for x in args):
        ownership.made(result)
    return result
