"""What a kernel calls in place of NumPy's functions.

NumPy dispatches on its arguments, and `np.zeros(n)`, `np.float32(t)` and `np.sum([t, u])` have no
traced one to dispatch on.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, cast

import numpy as np

from ....errors import ShapeError, UnsupportedError
from ....ir import routines, trace
from ...arrays import creation
from ...core import dispatch, operands, ownership
from ...core.values import Scalar
from ...flow import lists, nested, sequences
from .python_builtins import model

_CONSTRUCTORS = [
    np.zeros, np.ones, np.empty, np.full, np.zeros_like, np.ones_like, np.empty_like, np.full_like,
    np.arange, np.linspace, np.eye, np.identity, np.tri, np.indices, np.array, np.copy,
]  # fmt: skip
# These need a stand-in only to find traced values inside lists.
_CONVERTERS = [np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray]
# The first argument of every other function is one array.
_JOINERS = [np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.select]
_JOINERS += [np.block, np.lexsort, np.ravel_multi_index, np.linalg.multi_dot]


@functools.cache
def traced_version(function: Any, always: bool = False) -> Callable[..., Any]:
    """`function` as kernels see it. Outside a trace it is NumPy's own."""

    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if function in _OF_STACKS and args and lists.is_traced(args[0]):
            return _joined(function, *args, **kwargs)
        if not (function in (np.array, *_CONVERTERS) and args and lists.is_traced(args[0])):
            args = tuple(map(lists.as_array, args))
        has_traced = operands.has_traced([*args, *kwargs.values()])
        if has_traced and args and function not in (*_CONSTRUCTORS, *_CONVERTERS, *_JOINERS):
            args = (creation.captured(args[0]), *args[1:])
        if trace.is_tracing() and (always or has_traced or function in _CONSTRUCTORS):
            try:
                return dispatch.call(function, *args, **kwargs)
            except UnsupportedError:  # such as an array of strings, which NumPy can still make
                if has_traced:
                    raise
        return function(*args, **kwargs)

    return stand_in


def _merged(stack: Any, axis: int = 0) -> Any:
    """`np.concatenate` of the arrays along the first axis."""
    axis = np.lib.array_utils.normalize_axis_index(axis, stack.ndim - 1)
    count, *shape = stack.shape
    shape[axis] *= count
    return np.moveaxis(stack, 0, axis).reshape(shape)


_OF_STACKS: dict[Any, Callable[..., Any]] = {
    np.concatenate: _merged,
    np.stack: lambda x, axis=0: np.moveaxis(x, 0, axis),
    np.vstack: lambda x: _merged(x) if x.ndim > 2 else x if x.ndim == 2 else x[:, None],
    np.hstack: lambda x: _merged(x, 1) if x.ndim > 2 else x.ravel(),
    np.column_stack: lambda x: _merged(x, 1) if x.ndim > 2 else np.atleast_2d(x.T),
}


def _joined(function: Any, arrays: lists.TracedList, *args: Any, **kwargs: Any) -> Any:
    """Joins a list whose length only the program knows."""
    routines.require([arrays.length - 1], ShapeError, "need at least one array to join")
    is_along = function in (np.concatenate, np.hstack) and [*args, *kwargs.values()] in ([], [0])
    if is_along and isinstance(arrays, nested.RaggedList):
        return arrays.end_to_end()
    return _OF_STACKS[function](arrays.as_array(), *args, **kwargs).copy()


@functools.cache
def _caster(type_: Any) -> Callable[..., Any]:
    def converted(value: Any = 0) -> Any:
        if not operands.has_traced(value):
            return type_(value)
        if isinstance(value, Scalar):
            return Scalar(operands.to_reg(value, np.dtype(type_)))
        return operands.scalar_if_no_axes(creation.asarray(value, type_))

    return converted


def _ndarray(shape: Any, dtype: Any = float, *others: Any, order: Any = None, **more: Any) -> Any:
    plain: Any = np.ndarray
    if others or more:
        return plain(shape, dtype, *others, order=order, **more)
    empty: Any = np.empty
    return traced_version(empty)(shape, dtype, order or "C")


def _nditer(op: Any, *args: Any, **kwargs: Any) -> Any:
    if operands.has_traced(op):
        message = "np.nditer follows the order in memory, which a kernel does not know"
        raise UnsupportedError(message, fix="Loop over .flat, or over np.ndindex.")
    return ownership.made(np.nditer(op, *args, **kwargs))


def _iterable(y: Any) -> bool:
    if model(y) is type(y):
        return np.iterable(y)
    return bool(getattr(y, "ndim", 1)) and hasattr(model(y), "__iter__")


_OTHERS: dict[Any, Callable[..., Any]] = {
    np.isscalar: lambda x: isinstance(x, Scalar) or model(x) is str or np.isscalar(x),
    np.iterable: _iterable,
    np.ndarray: _ndarray,
    np.nditer: _nditer,
    np.ndindex: sequences.ndindex,
    np.ndenumerate: sequences.ndenumerate,
}


def is_constructor(value: Any) -> bool:
    return any(value is function for function in (*_CONSTRUCTORS, *_CONVERTERS))


def find(function: Any) -> Callable[..., Any] | None:
    """The stand-in for a function or class, which must be hashable, if it has one."""
    if isinstance(function, type) and issubclass(function, np.number | np.bool):
        return _caster(cast(Hashable, function))
    if function in dispatch.IMPLEMENTATIONS and not isinstance(function, np.ufunc):
        return traced_version(function) if function.__module__.startswith("numpy") else None
    return _OTHERS.get(function) or dispatch.stand_in_for(function)
