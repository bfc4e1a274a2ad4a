"""One level of a tuple, list, dict, set, deque or object: taking it apart, and making another.

None of a subclass's own methods run, so the copy has exactly the state of the original.
"""

import enum
import functools
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from types import BuiltinFunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

_FILLED = (list, dict, OrderedDict, defaultdict, set, deque, object, SimpleNamespace)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__buffer__")
_GENERAL = {"abc", "argparse", "builtins", "collections", "functools", "types", "typing"}
# These keep caches and handles in their objects, and not the user's data.
_CLOSED = {*sys.stdlib_module_names, "modelbuilder", "numpy", "jax", "jaxlib", "numba"} - _GENERAL
_NOT_PYTHONS = 1 << 8  # the flag of a class that cannot be changed
_STATE = {
    defaultdict: ("default_factory",),
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
}


class Form(NamedTuple):
    """What is left of a container without its parts, which are its items and then attributes."""

    type: Any
    # A dict's keys, a set's elements, or a deque's limit. None if they are objects, and so items.
    keys: tuple[Any, ...] | None = ()
    attributes: tuple[Any, ...] = ()  # each a name in `__dict__`, or a slot's descriptor


@functools.lru_cache(maxsize=1024)
def base_of(class_: type) -> Any:
    """The built-in class that holds the state of `class_`, or None if it is not to be opened."""
    base = next(filter(_is_built_in, class_.__mro__))
    if base in (object, SimpleNamespace):
        is_array = any(hasattr(class_, name) for name in _ARRAY_PROTOCOLS)
        is_closed = str(class_.__module__).partition(".")[0] in _CLOSED
        if is_array or is_closed or class_ is object or issubclass(class_, enum.Enum):
            return None
    return base if base in (*_FILLED, *_STATE) or issubclass(base, tuple) else None


def _is_built_in(class_: type) -> bool:
    is_native = isinstance(vars(class_).get("__new__"), BuiltinFunctionType)
    return is_native or bool(class_.__flags__ & _NOT_PYTHONS)


@functools.lru_cache(maxsize=1024)
def slots_of(class_: type) -> tuple[Any, ...]:
    base = base_of(class_)
    own = (x for c in class_.__mro__ if not _is_built_in(c) for x in vars(c).values())
    built_in = (vars(base)[name] for name in _STATE.get(base, ()))
    return (*built_in, *(x for x in own if isinstance(x, MemberDescriptorType)))


def is_mutable(class_: Any) -> bool:
    """Whether an instance is made empty and then filled, and so has an identity to keep."""
    return isinstance(class_, type) and base_of(class_) in _FILLED


def is_object(class_: Any) -> bool:
    """Whether attributes are all that an instance holds."""
    return isinstance(class_, type) and base_of(class_) in (object, SimpleNamespace)


def has_identity(class_: Any) -> bool:
    """Whether an instance is an object that is equal only to itself."""
    return is_object(class_) and class_.__hash__ is object.__hash__


def _dict_of(container: Any) -> dict[str, Any]:
    return object.__getattribute__(container, "__dict__") if type(container).__dictoffset__ else {}


def split(container: Any) -> tuple[Form, list[Any]] | None:
    """A container's form and parts, or None for anything else."""
    class_: Any = type(container)
    if (base := base_of(class_)) is None:
        return None
    keys: Any = ()
    parts: list[Any] = []
    if issubclass(base, dict | set):
        keys = tuple(base.__iter__(container))
        parts += () if base is set else base.values(container)
        if any(map(has_identity, set(map(type, keys)))):
            keys, parts = None, [*keys, *parts]
    elif issubclass(base, tuple | list | deque):
        parts += base.__iter__(container)
        keys = (container.maxlen,) if base is deque else ()
    named = _dict_of(container)
    if not named.keys().isdisjoint(_ARRAY_PROTOCOLS):
        return None
    attributes: dict[Any, Any] = {}
    for slot in slots_of(class_):
        try:
            attributes[slot] = slot.__get__(container)
        except AttributeError:  # it is not set
            continue
    attributes |= {"__dict__": container} if named is container else named
    return Form(class_, keys, tuple(attributes)), [*parts, *attributes.values()]


def is_unchanged(container: Any, form: Form, parts: Sequence[Any]) -> bool:
    now = split(container)
    return now is not None and is_same_form(now[0], form) and _are_same(now[1], parts)


def is_same_form(a: Form, b: Form) -> bool:
    return a == b and _are_same(a.keys or (), b.keys or ())


def _are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def empty(class_: type) -> Any:
    return base_of(class_).__new__(class_)


def fill(container: Any, form: Form, *parts: Any) -> None:
    """Makes these a mutable container's only contents."""
    base, count = base_of(form.type), len(parts) - len(form.attributes)
    keys, items = form.keys, parts[:count]
    if keys is None:
        half = count if base is set else count // 2
        keys, items = items[:half], items[half:]
    if issubclass(base, dict):
        base.clear(container)
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(container, key, item)
    elif base in (list, set, deque):
        base.__init__(container, *([keys] if base is set else [items, *keys]))
    _set_attributes(container, dict(zip(form.attributes, parts[count:], strict=True)))


def _set_attributes(container: Any, attributes: dict[Any, Any]) -> None:
    if attributes.get("__dict__") is container:  # its items are its attributes
        object.__setattr__(container, "__dict__", container)
        return
    now, named = split(container), _dict_of(container)
    for old in set(now[0].attributes if now else ()) - attributes.keys():
        if isinstance(old, str):
            del named[old]
        elif is_mutable(type(container)):
            old.__delete__(container)
    for attribute, value in attributes.items():
        if isinstance(attribute, str):
            named[attribute] = value
        elif is_mutable(type(container)):
            attribute.__set__(container, value)


def immutable(form: Form, *parts: Any) -> Any:
    """A tuple, a bound method or a partial function."""
    base, count = base_of(form.type), len(parts) - len(form.attributes)
    if base is MethodType:
        return MethodType(*parts)
    if base is functools.partial:
        made = base.__new__(form.type, parts[0], *parts[1], **parts[2])
    else:
        made = base.__new__(form.type, parts[:count])
    if form.attributes:
        _set_attributes(made, dict(zip(form.attributes, parts[count:], strict=True)))
    return made
