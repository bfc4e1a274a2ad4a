"""Arrays whose operations may not be NumPy's: pandas', Python's buffers, and subclasses.

Such an argument is traced as an array that carries an example of the real thing. Each operation on
it is first tried on examples, both as the library does it and as NumPy does, and is refused unless
the two agree. Where only NaN tells them apart, as in a sum that skips it, each call checks for it.
"""

import functools
import math
import operator
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from ... import errors
from ...dsl.arrays.fallback import are_known
from ...dsl.core import dispatch, operands
from ...dsl.core.functions import Spec
from ...dsl.core.values import Array, Scalar, Tensor, Value, as_index, from_index
from ...errors import TraceError, UnsupportedError
from ...ir import dtypes, routines
from ..structures.constants import Static
from . import trials

_BINARY = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
_OTHERS = "lt le gt ge eq ne neg pos abs invert getitem".split()
_MEANINGFUL = {
    *(f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")),
    *(name for name in dir(np.ndarray) if not name.startswith("_")),
    *("__array_ufunc__", "__array_function__"),
} - {"shape", "dtype", "ndim", "size", "data", "itemsize", "nbytes", "strides", "tolist", "tobytes"}
_OF_SUBCLASSES = {f"__{name}__" for name in (*_OTHERS, "setitem", "array_wrap")}
_ADAPTED = {"jax", "jaxlib", "modelbuilder", "torch"}  # in a kernel, theirs are NumPy's arrays
_PACKAGE = os.path.dirname(errors.__file__)
# These only pass on what the user's code does.
_RELAYS = (
    __file__,
    *(os.path.join(_PACKAGE, "dsl", name) for name in ("python", "flow")),
    *(os.path.join(_PACKAGE, "dsl", "core", name) for name in ("values", "dispatch")),
)


@dataclass(frozen=True, repr=False)
class Like(Spec):
    """The kind of such an argument."""

    class_: type
    labels: Hashable  # all that decides its operations, besides its elements


def has_own_meaning(array: Any) -> bool:
    class_: Any = type(array)
    return class_ is not np.ndarray and _overrides(class_)


@functools.lru_cache(maxsize=256)
def _overrides(class_: type) -> bool:
    names = _MEANINGFUL | _OF_SUBCLASSES if issubclass(class_, np.ndarray) else _MEANINGFUL
    homes = {c: c.__module__.partition(".")[0] for c in class_.__mro__ if c is not object}
    own = (c for c, home in homes.items() if home != "numpy")
    if not any(hasattr(class_, name) for name in ("__array__", "__dlpack__")):
        names = names | {"__getitem__"}
    return _ADAPTED.isdisjoint(homes.values()) and any(names & vars(c).keys() for c in own)


def marked(kinds: Sequence[Hashable], leaves: Sequence[Any]) -> tuple[Hashable, ...]:
    """`kinds`, with a `Like` for each leaf that needs one."""
    seen: list[Any] = []  # which axes have equal labels matters, but not what those are

    def number(axis: Any) -> Hashable:
        if not any(map(axis.equals, seen)):
            seen.append(axis)
        return _is_positional(axis), str(axis.dtype), [*map(axis.equals, seen)].index(True)

    def like(kind: Spec, leaf: Any) -> Spec:
        if not has_own_meaning(leaf):
            return Spec(kind.shape, kind.dtype) if isinstance(kind, Like) else kind
        if axes := _axes(leaf):
            rest: list[Hashable] = [
                str(x) for x in getattr(leaf, "dims", None) or np.ravel(leaf.dtypes)
            ]
        else:
            state = getattr(leaf, "__dict__", {}).values()
            rest = [Static(x) for x in state if not isinstance(x, np.ndarray)]
        return Like(kind.shape, kind.dtype, type(leaf), (*map(number, axes), *rest))

    pairs = zip(kinds, leaves, strict=True)
    return tuple([like(kind, leaf) if isinstance(kind, Spec) else kind for kind, leaf in pairs])


def _axes(x: Any) -> list[Any]:
    """The labels of each axis, as pandas and xarray give them."""
    if hasattr(type(x), "get_index"):
        return list(map(x.get_index, x.dims))
    return list(x.axes) if hasattr(type(x), "iloc") else []


def _is_positional(axis: Any) -> bool:
    return (getattr(axis, "start", None), getattr(axis, "step", None)) == (0, 1)


class Labelled(Tensor, dispatch.Overriding):
    """A traced array that stands for something like its `_example`."""

    __hash__ = Tensor.__hash__

    def _viewed(self, *args: Any, **kwargs: Any) -> Array:
        return _plain(self)._viewed(*args, **kwargs)

    def _override(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        is_ours = function in dispatch.IMPLEMENTATIONS and not isinstance(function, np.ufunc)
        traced = functools.partial(dispatch.call, function) if is_ours else function
        if function is operator.setitem:  # into a plain array, which converts it
            return traced(*trials.mapped(_plain, args))
        return _apply(dispatch.display_name(function), function, args, kwargs, traced)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in ("shape", "ndim", "dtype") or not _is_from_user():
            return super().__getattribute__(name)
        if name in ("values", "to_numpy") and _axes(self._example):
            return _plain(self) if name == "values" else lambda: _plain(self)
        if not hasattr(np.ndarray, name):
            getattr(self._example, name)  # an AttributeError, if the real thing has none either
            _refuse(f".{name}", self._example)
        if not callable(getattr(np.ndarray, name)):
            return _apply(f".{name}", operator.attrgetter(name), [self], {})

        def method(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(x, name)(*args, **kwargs)

        return lambda *args, **kwargs: _apply(f".{name}()", method, [self, *args], kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _apply("indexing", operator.getitem, [self, self._positions(key)], {})

    def __setitem__(self, key: Any, value: Any) -> None:
        def assigned(x: Any, key: Any, value: Any) -> Any:
            x[key] = value
            return x

        _apply("assignment", assigned, [self, self._positions(key), value], {})

    def __iter__(self) -> Iterator[Any]:
        return map(self._nth, range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(self._has(item))

    def _nth(self, position: Any) -> Any:
        def first(x: Any) -> Any:
            return next(iter(x), 0)

        return _apply("iteration", first, [self], {}, lambda x: x[position])

    def _has(self, item: Any) -> Any:
        _refuse("`in`", self._example)

    def _condition(self) -> Any:
        return _plain(self)

    def _positions(self, key: Any) -> Any:
        """`key`, with known bounds, since a trial says nothing about other slices than its own."""
        if not _is_from_user():
            return key
        if isinstance(key, tuple):
            return tuple(map(self._positions, key))
        if isinstance(key, slice):
            if not are_known(key.start, key.stop, key.step):
                _refuse("a slice that the data decides", self._example)
            return trials.mapped(lambda x: operator.index(x) if isinstance(x, Value) else x, key)
        by_label = hasattr(self._example, "iloc") and not all(
            map(_is_positional, _axes(self._example))
        )
        if by_label and getattr(key, "dtype", None) != np.bool:
            _refuse("indexing by label", self._example)
        return key


def _operator(name: str, function: Callable[..., Any], reflected: bool = False) -> Any:
    return lambda *args: _apply(f"__{name}__", function, args[::-1] if reflected else args, {})


for _name in (*_BINARY, *(f"i{name}" for name in _BINARY), *_OTHERS[:-1]):
    setattr(Labelled, f"__{_name}__", _operator(_name, getattr(operator, f"__{_name}__")))
for _name in _BINARY:
    setattr(Labelled, f"__r{_name}__", _operator(_name, getattr(operator, f"__{_name}__"), True))


class Buffer(Labelled):
    """Stands for `bytes` or its kin: a sequence of Python's numbers, which compares as a whole."""

    __hash__ = Tensor.__hash__

    def __getitem__(self, key: Any) -> Any:
        part = _plain(self)[key]
        if not _is_from_user():
            return part
        if not isinstance(key, slice):
            return part.item() if isinstance(part, Scalar) else part
        is_shared = isinstance(self._example, bytes | memoryview)
        return label(part if is_shared else part.copy(), self._example)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self._example, bytes):
            raise TraceError("cannot assign to a part of bytes", fix="Pass a bytearray.")
        if not hasattr(key, "__index__") or np.ndim(key) or not _is_from_user():
            return super().__setitem__(key, value)
        is_checked = dtypes.is_integer(self.dtype)  # as Python's ints are
        _plain(self)[key] = from_index(as_index(value, "an item")) if is_checked else value

    def __eq__(self, other: Any) -> Any:
        theirs = other._example if isinstance(other, Buffer) else other
        if not isinstance(theirs, Sequence) or not _is_from_user():
            return super().__eq__(other)
        if self._example[:0] != theirs[:0]:
            return False
        items = _plain(other) if isinstance(other, Buffer) else np.asarray(memoryview(other))
        if items.dtype != self.dtype:
            _refuse("`==`", self._example)
        return np.array_equal(_plain(self), items)

    def __ne__(self, other: Any) -> Any:
        return (self == other) ^ True

    def __bool__(self) -> bool:
        return bool(self._condition())

    def _nth(self, position: Any) -> Any:
        return self[position]

    def _condition(self) -> Any:
        return self.size > 0

    def _has(self, item: Any) -> Any:
        if not isinstance(item, Scalar | np.number | int | float):
            _refuse("`in`", self._example)
        return np.any(_plain(self) == item).item()


def label(array: Any, example: Any) -> Any:
    """Makes the traced `array` stand for `example`."""
    is_buffer = isinstance(example, Sequence) and array.ndim == 1
    array.__class__, array._example = Buffer if is_buffer else Labelled, example
    return array


def _plain(x: Any) -> Any:
    return Tensor(x._cell, x._view, x._writeable) if isinstance(x, Labelled) else x


def _is_from_user() -> bool:
    """Whether the user's code does this. The language's own functions take it for an array."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_RELAYS):
        frame = frame.f_back
    return not (frame and frame.f_code.co_filename.startswith(_PACKAGE))


def _refuse(what: str, example: Any) -> NoReturn:
    message = f"{what} may not mean for a {type(example).__name__} what it means for an array"
    raise UnsupportedError(message, fix=_fix(example))


def _fix(example: Any) -> str:
    converter = "np.frombuffer" if isinstance(example, bytes) else "np.asarray"
    return f"For NumPy's meaning, convert it with {converter} first."


def _apply(
    what: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], traced: Any = None
) -> Any:
    """Traces a call in which something is `Labelled`, if that changes nothing."""
    found: list[Any] = []
    trials.mapped(found.append, [args, kwargs])
    plain_args, plain_kwargs = trials.mapped(_plain, [args, kwargs])
    sources = [x for x in found if isinstance(x, Labelled)]
    if not _is_from_user():
        return (traced or function)(*plain_args, **plain_kwargs)
    trial = functools.partial(trials.trial, function, args, kwargs, sources)
    (is_same, example), (is_still_same, other) = trial("given"), trial("wide")
    if False in (is_same, is_still_same):
        _refuse(what, sources[0]._example)
    if getattr(other, "size", 0) > getattr(example, "size", math.inf):  # a mask has kept more
        example = other
    if trial("nan")[0] is False:
        for x in (x for x in sources if x.dtype.kind in "fc"):
            message = f"{what} treats NaN in a {type(x._example).__name__} in its own way. "
            message = routines.literal(message + _fix(x._example))
            operands.require_all(~np.isnan(_plain(x)), UnsupportedError, message)
    result = (traced or function)(*plain_args, **plain_kwargs)
    if is_same is None:  # and yet the call is valid
        _refuse(what, sources[0]._example)
    is_in_place = what.startswith("__i") and result is plain_args[0]
    return args[0] if is_in_place else _relabelled(result, example, sources)


def _relabelled(result: Any, example: Any, sources: Sequence[Any]) -> Any:
    if isinstance(result, tuple) and isinstance(example, tuple):
        return tuple(_relabelled(*pair, sources) for pair in zip(result, example, strict=True))
    if isinstance(result, Scalar) and operands.is_python_number(example):
        return result.item()
    if not isinstance(result, Tensor) or not has_own_meaning(example):
        return result
    # Only an ndarray's slice is sure to share its memory.
    if not isinstance(example, np.ndarray) and any(result._cell is x._cell for x in sources):
        result = result.copy()._imitating(result)
        result._writeable = False
    return label(Tensor(result._cell, result._view, result._writeable), example)
