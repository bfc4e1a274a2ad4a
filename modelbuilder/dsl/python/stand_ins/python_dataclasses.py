"""The methods that a dataclass is given. They have no source, and call the user's own code."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import MISSING
from types import FunctionType
from typing import Any

from .python_loops import compare_sequences

Callee = Callable[[Any], Any]


def find(function: FunctionType, callee: Callee) -> Callable[..., Any] | None:
    is_generated = function.__code__.co_qualname.startswith("__create_fn__.")
    ours = _METHODS.get(function.__name__) if is_generated else None
    return ours and functools.partial(ours, callee, function)


def _owner(function: FunctionType, value: Any) -> Any:
    return next(x for x in type(value).__mro__[::-1] if vars(x).get(function.__name__) is function)


def _initialise(
    callee: Callee, function: FunctionType, made: Any, /, *args: Any, **kwargs: Any
) -> None:
    class_ = _owner(function, made)
    store = object.__setattr__ if class_.__dataclass_params__.frozen else setattr
    bound = inspect.signature(function).bind(made, *args, **kwargs)
    fields = {field.name: field for field in dataclasses.fields(class_)}
    for name, field in fields.items():
        if name in bound.arguments:
            store(made, name, bound.arguments[name])
        elif field.default_factory is not MISSING:
            store(made, name, callee(field.default_factory)())
        elif field.default is not MISSING and (field.init or "__slots__" in vars(class_)):
            store(made, name, field.default)
    if hasattr(class_, "__post_init__"):
        bound.apply_defaults()
        names = (x for x in class_.__dataclass_fields__ if x in bound.arguments and x not in fields)
        callee(made.__post_init__)(*map(bound.arguments.get, names))


def _compare(callee: Callee, function: FunctionType, left: Any, right: Any, /) -> Any:
    if type(left) is not type(right):
        return NotImplemented
    names = [x.name for x in dataclasses.fields(_owner(function, left)) if x.compare]
    pair = (tuple(getattr(value, name) for name in names) for value in (left, right))
    return callee(compare_sequences)(getattr(operator, function.__name__), *pair)


_METHODS: dict[str, Callable[..., Any]] = {"__init__": _initialise}
_METHODS |= dict.fromkeys(["__eq__", "__lt__", "__le__", "__gt__", "__ge__"], _compare)
