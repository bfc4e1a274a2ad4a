"""The hook for calls. It swaps functions by identity, and rewrites the user's own in turn.

In a region, a call must be to a rewritten function or to one that is known to change nothing.
"""

import functools
import inspect
import math
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any, TypeGuard

import numpy as np

from ...ir import trace
from ..arrays import fallback
from ..core import operands, ownership
from ..core.values import Value
from ..flow import moves, numbers, recursion, sequences, successors
from ..flow.lists import TracedList
from . import captures, purity
from .rewriter import rewriting
from .sourceless import copies
from .stand_ins import (
    numpy_loops,
    numpy_stand_ins,
    python_builtins,
    python_dataclasses,
    python_iterators,
    python_lists,
    python_loops,
    python_math,
    python_tables,
)

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_STAND_INS = python_builtins.STAND_INS | python_math.STAND_INS | python_loops.STAND_INS
_STAND_INS |= python_lists.STAND_INS | python_tables.STAND_INS
_NUMBA_CONTAINERS: dict[str, type] = {"List.empty_list": list, "Dict": dict, "Dict.empty": dict}
_DISPATCHER = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
# These are ours, but are rewritten too.
_WRITTEN_OUT = {
    x.__name__ for x in (python_loops, python_lists, python_tables, python_iterators, numpy_loops)
}


def is_the_users(function: Any) -> TypeGuard[FunctionType]:
    if not isinstance(function, FunctionType):
        return False
    module = function.__globals__.get("__name__")
    return module in _WRITTEN_OUT or not purity.is_library(module)


def callee(function: Any) -> Any:
    """What to call in place of `function`."""
    if not trace.is_tracing():
        return function
    if is_the_users(function):
        return _users(function)
    if isinstance(function, MethodType) and is_the_users(function.__func__):
        return MethodType(_users(function.__func__), function.__self__)
    if type(function) is functools.partial:
        args = (moves.current(captures.constant(x)) for x in function.args)
        keywords = {key: captures.constant(x) for key, x in function.keywords.items()}
        return functools.partial(callee(function.func), *args, **keywords)
    if (found := _from_numba(function)) is not None:
        return found
    if isinstance(function, FunctionType) and function.__code__ is _DISPATCHER:
        return functools.partial(_dispatched, function)
    if function is np.apply_along_axis:
        return functools.partial(_if_traced, function, numpy_loops.apply_along_axis)
    if isinstance(function, np.vectorize) and not (function.signature or function.excluded):
        return functools.partial(_if_traced, function, MethodType(numpy_loops.vectorized, function))
    if callable(function) and is_the_users(call := type(function).__call__):
        return MethodType(_users(call), function)
    if isinstance(function, Hashable) and python_iterators.iterates(function):
        return functools.partial(_iterating, function)
    return _for_library(function)


def _dispatched(function: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    return callee(function.dispatch(python_builtins.model(first)))(first, *args, **kwargs)


def _if_traced(function: Any, ours: Any, /, *args: Any, **kwargs: Any) -> Any:
    arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, Value | TracedList)]
    is_ours = any(not isinstance(x, Value) or not fallback.are_known(x) for x in arrays)
    return (callee(ours) if is_ours else _for_library(function))(*args, **kwargs)


def _iterating(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_table = function in (dict, Counter)
    args = tuple(map(moves.iterated if is_table else sequences.iterable, args))
    is_needed, ours = python_iterators.WRITTEN_OUT.get(function, (None, None))
    is_own = not is_table and any(map(sequences.has_own_iterator, args))
    is_blind = (is_own or not purity.is_shallow(function)) and successors.holds_a_key(*args)
    may_be_ours = trace.current().unroll_limit < math.inf
    if may_be_ours and is_needed and (is_blind or is_needed(*args, **kwargs)):
        trace.current().has_guessed = True
        return callee(ours)(*args, **kwargs)
    if is_blind:
        raise successors.refusal(function.__name__)
    made = _for_library(function)(*args, **kwargs)
    is_lazy = hasattr(type(made), "__next__")
    return ownership.made(successors.watched(made, *args)) if is_lazy else made


def _for_library(function: Any) -> Any:
    found = _stand_in(function)
    if function is min or function is max:
        return functools.partial(_extreme, function, found)
    if is_the_users(found):
        return _converted(found)
    if found is None and isinstance(function, type) and not purity.is_library(function.__module__):
        return functools.partial(_construct, function)
    if purity.takes_functions(function):
        return functools.partial(_with_callees, function, found)
    return found or purity.checked(function)


def _extreme(plain: Any, written_out: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Of a few numbers it needs no loop, which would take time to rewrite."""
    if len(args) > 1 and not kwargs and all(map(numbers.is_number, args)):
        return functools.reduce(functools.partial(python_builtins.extreme, plain), args)
    return _converted(written_out)(*args, **kwargs)


def _stand_in(function: Any) -> Any:
    if not isinstance(function, Hashable) or isinstance(function, Value):
        return None
    return _STAND_INS.get(function) or numpy_stand_ins.find(function)


def _with_callees(function: Any, stand_in: Any, /, *args: Any, **kwargs: Any) -> Any:
    def hooked(value: Any) -> Any:
        is_function = callable(value) and not (isinstance(value, type) and function is not map)
        return (lambda *a, **k: callee(value)(*a, **k)) if is_function else value

    call = stand_in or purity.checked(function)
    return call(*map(hooked, args), **{key: hooked(x) for key, x in kwargs.items()})


def _from_numba(function: Any) -> Any:
    if (numba := sys.modules.get("numba")) is None:
        return None
    if function is numba.prange:
        return sequences.range_ if any(trace.current().note(_Serial)[-1:]) else sequences.NumbaRange
    if isinstance(function, numba.core.dispatcher.Dispatcher):
        return functools.partial(_jitted, function)
    if type(function).__name__ == "DUFunc":
        return functools.partial(_vectorized, function)
    if isinstance(function, numba.core.types.Number | numba.core.types.Boolean):
        return numpy_stand_ins.find(captures.constant(function))
    if str(getattr(function, "__module__", "")).startswith("numba.typed."):
        if function.__qualname__ == "List":
            return callee(list)
        if class_ := _NUMBA_CONTAINERS.get(function.__qualname__):
            return lambda *_, **__: ownership.made(class_())
    return None


class _Serial(list[bool]):
    """For each of Numba's functions that is running: whether it takes `prange` for `range`."""


def _jitted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    running = trace.current().note(_Serial)
    running.append(not function.targetoptions.get("parallel"))
    try:
        return _converted(function.py_func)(*args, **kwargs)
    finally:
        running.pop()


def _vectorized(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != function.nin or not operands.has_traced(args):
        return _for_library(function)(*args, **kwargs)
    types = None
    if function._frozen:  # it was given signatures
        given = (
            operands.python_type(x) if operands.is_weak(x) else x.dtype
            for x in map(operands.as_operand, args)
        )
        types = function.ufunc.resolve_dtypes((*given, None))
    return callee(numpy_loops.numba_ufunc)(function.__wrapped__, types, *args)


class _OwnPackages(set[str]):
    """Those of the functions that have been decorated."""


def _package(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def is_installed(function: FunctionType) -> bool:
    """Whether it is from a package other than that of a decorated function."""
    is_own = _package(function) in trace.current().note(_OwnPackages)
    return not is_own and function.__code__.co_filename.startswith(_INSTALLED)


def _users(function: FunctionType) -> Callable[..., Any]:
    if generated := python_dataclasses.find(function, callee):
        return generated
    if not is_installed(function) or function.__module__ in _WRITTEN_OUT or ownership.in_region():
        return _converted(function)

    # Another package may be large, and needs rewriting only where it meets traced values.
    def call(*args: Any, **kwargs: Any) -> Any:
        is_wanted = operands.has_traced([*args, *kwargs.values()])
        return (_converted(function) if is_wanted else function)(*args, **kwargs)

    return call


def entry(function: Any) -> Callable[..., Any]:
    """`callee`, for the function that the user has decorated."""
    if is_the_users(inner := getattr(function, "py_func", function)):
        trace.current().note(_OwnPackages).add(_package(inner))
    return callee(function)


def _converted(function: FunctionType) -> Callable[..., Any]:
    made: Any = function
    if not rewriting.is_rewritten(function):
        made = rewriting.rewritten(function)
        if made is None:
            return copies.traced(function, callee)
        made.__defaults__ = tuple(map(captures.constant, function.__defaults__ or ()))
        made.__kwdefaults__ = function.__kwdefaults__
    if made.__code__.co_flags & inspect.CO_GENERATOR:
        return lambda *args, **kwargs: ownership.made(made(*args, **kwargs))
    is_ours = function.__module__ in _WRITTEN_OUT
    return made if is_ours else functools.partial(recursion.call, made)


def _construct(class_: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of the user's classes."""
    if type(class_).__call__ is not type.__call__ or is_the_users(class_.__new__):
        if not issubclass(class_, tuple) and not hasattr(class_, "__members__"):
            purity.require_outside_regions(class_.__name__)
        return class_(*args, **kwargs)
    made = ownership.made(class_.__new__(class_, *args, **kwargs))
    if not isinstance(made, class_):
        return made
    start: Any = type(made).__init__
    if is_the_users(start):
        start = _users(start)
    if start is not object.__init__ or args or kwargs:
        start(made, *args, **kwargs)
    return made
