"""Functions with no traced implementation. NumPy runs them, if their arguments are known."""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...ir import dtypes
from ..core import dispatch, hooks, operands
from ..core.values import Array, Value


def implements_unless_known(function: Any) -> Callable[[dispatch.Function], dispatch.Function]:
    """`implements`, but NumPy still runs it on known arguments, so that the shapes are static."""

    def register(implementation: dispatch.Function) -> dispatch.Function:
        @dispatch.implements(function)
        def either(*args: Any, **kwargs: Any) -> Any:
            name = dispatch.display_name(function)
            if are_known(*args, *kwargs.values()):
                return _fold(function, name, args, kwargs)
            return dispatch.checked(implementation, name, *args, **kwargs)

        return implementation

    return register


def stands_in_unless_known(*paths: str) -> Callable[[dispatch.Function], dispatch.Function]:
    """The same for functions that never dispatch, such as SciPy's."""

    def register(implementation: dispatch.Function) -> dispatch.Function:
        def either(path: str, /, *args: Any, **kwargs: Any) -> Any:
            function, given = pkgutil.resolve_name(path), [*args, *kwargs.values()]
            if not operands.has_traced(given):
                return function(*args, **kwargs)
            if are_known(*given):
                return _fold(function, path, args, kwargs)
            return dispatch.checked(implementation, path, *args, **kwargs)

        for path in paths:
            dispatch.stands_in_for(path)(functools.partial(either, path))
        return implementation

    return register


def are_known(*arguments: Any) -> bool:
    # Numbers go last, since asking for one specialises the kernel on it.
    return all(x._known() is not None for x in sorted(_traced_in(arguments), key=lambda x: -x.ndim))


def _traced_in(items: Any) -> Iterator[Value]:
    for item in items:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, list | tuple):
            yield from _traced_in(item)


@hooks.fold.define
def _fold(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    sources: list[tuple[Array, Any]] = []

    def known(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(map(known, x))
        if not isinstance(x, Value):
            return x
        if x._known() is None:
            raise UnsupportedError(f"{name} is not supported on traced values")
        array = np.asarray(x)
        if isinstance(x, Array):
            sources.append((x, array))
            return array
        return array.item() if operands.is_weak(x) else array[()]

    def traced(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(traced, x))
        if not isinstance(x, np.ndarray) or x.dtype not in dtypes.ALL:
            return x
        result = operands.constant(x)
        for source, array in sources:
            if np.may_share_memory(x, array):
                result._imitating(source)
        return result

    try:
        return traced(function(*known(args), **{key: known(x) for key, x in kwargs.items()}))
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        raise UnsupportedError(f"{name} cannot write to a traced array") from None
