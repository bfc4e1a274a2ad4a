"""Arrays whose operations may not be NumPy's: those of pandas, and subclasses that override.

Such an argument is traced as an array that carries an example of the real thing. Each operation on
it is first tried on examples, both as the library does it and as NumPy does, and is refused unless
the two agree. Where only NaN tells them apart, as in a sum that skips it, each call checks for it.
"""

import copy
import functools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from ... import errors
from ...dsl.core import dispatch, operands
from ...dsl.core.functions import Spec
from ...dsl.core.values import Array, Tensor, Value
from ...errors import UnsupportedError
from ...ir import routines
from ...ir.dtypes import BOOL, NDArray
from ..structures.constants import Static

_FIX = "For NumPy's meaning, convert it with np.asarray first."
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
            return traced(*_mapped(_plain, args))
        return _apply(dispatch.display_name(function), function, args, kwargs, traced)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in ("shape", "ndim", "dtype") or not _is_from_user():
            return super().__getattribute__(name)
        if name in ("values", "to_numpy") and _axes(self._example):
            return _plain(self) if name == "values" else lambda: _plain(self)
        if not hasattr(np.ndarray, name):
            _refuse(f".{name}", self._example)
        if not callable(getattr(np.ndarray, name)):
            return _apply(f".{name}", operator.attrgetter(name), [self], {})

        def method(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(x, name)(*args, **kwargs)

        return lambda *args, **kwargs: _apply(f".{name}()", method, [self, *args], kwargs)

    def __getitem__(self, key: Any) -> Any:
        self._require_positions(key)
        return _apply("indexing", operator.getitem, [self, key], {})

    def __setitem__(self, key: Any, value: Any) -> None:
        def assigned(x: Any, key: Any, value: Any) -> Any:
            x[key] = value
            return x

        self._require_positions(key)
        _apply("assignment", assigned, [self, key, value], {})

    def __iter__(self) -> Iterator[Any]:
        _apply("iteration", lambda x: next(iter(x), 0), [self], {})
        return iter(self[i] if self.ndim > 1 else _plain(self)[i] for i in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        _refuse("`in`", self._example)

    def _require_positions(self, key: Any) -> None:
        by_label = hasattr(self._example, "iloc") and not all(
            map(_is_positional, _axes(self._example))
        )
        is_label = not isinstance(key, slice) and getattr(key, "dtype", None) != np.bool
        if by_label and is_label and _is_from_user():
            _refuse("indexing by label", self._example)


def _operator(name: str, function: Callable[..., Any], reflected: bool = False) -> Any:
    return lambda *args: _apply(f"__{name}__", function, args[::-1] if reflected else args, {})


for _name in (*_BINARY, *(f"i{name}" for name in _BINARY), *_OTHERS[:-1]):
    setattr(Labelled, f"__{_name}__", _operator(_name, getattr(operator, f"__{_name}__")))
for _name in _BINARY:
    setattr(Labelled, f"__r{_name}__", _operator(_name, getattr(operator, f"__{_name}__"), True))


def label(array: Any, example: Any) -> Any:
    """Makes the traced `array` stand for `example`."""
    array.__class__, array._example = Labelled, example
    return array


def _plain(x: Any) -> Any:
    return Tensor(x._cell, x._view, x._writeable) if type(x) is Labelled else x


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is dict:
        return {key: _mapped(function, item) for key, item in x.items()}
    if type(x) is slice:
        return slice(*map(function, (x.start, x.stop, x.step)))
    return (
        type(x)(_mapped(function, item) for item in x) if type(x) in (list, tuple) else function(x)
    )


def _is_from_user() -> bool:
    """Whether the user's code does this. The language's own functions take it for an array."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_RELAYS):
        frame = frame.f_back
    return not (frame and frame.f_code.co_filename.startswith(_PACKAGE))


def _refuse(what: str, example: Any) -> NoReturn:
    message = f"{what} may not mean for a {type(example).__name__} what it means for an array"
    raise UnsupportedError(message, fix=_FIX)


def _apply(
    what: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], traced: Any = None
) -> Any:
    """Traces a call in which something is `Labelled`, if that changes nothing."""
    found: list[Any] = []
    _mapped(found.append, [args, kwargs])
    plain_args, plain_kwargs = _mapped(_plain, [args, kwargs])
    sources = [x for x in found if type(x) is Labelled]
    if not _is_from_user():
        return (traced or function)(*plain_args, **plain_kwargs)
    trial = functools.partial(_trial, function, args, kwargs, sources)
    is_same, example = trial("given")
    if is_same is False or trial("wide")[0] is False:
        _refuse(what, sources[0]._example)
    if trial("nan")[0] is False:
        for x in (x for x in sources if x.dtype.kind in "fc"):
            message = f"{what} treats NaN in a {type(x._example).__name__} in its own way. {_FIX}"
            is_clean = operands.to_reg(~np.isnan(_plain(x)).any(), BOOL)
            routines.check(is_clean, UnsupportedError, routines.literal(message))
    result = (traced or function)(*plain_args, **plain_kwargs)
    if is_same is None:  # and yet the call is valid
        _refuse(what, sources[0]._example)
    is_in_place = what.startswith("__i") and result is plain_args[0]
    return args[0] if is_in_place else _relabelled(result, example, sources)


def _relabelled(result: Any, example: Any, sources: Sequence[Any]) -> Any:
    if isinstance(result, tuple) and isinstance(example, tuple):
        return tuple(_relabelled(*pair, sources) for pair in zip(result, example, strict=True))
    if not isinstance(result, Tensor) or not has_own_meaning(example):
        return result
    # Only an ndarray's slice is sure to share its memory.
    is_copy = not isinstance(example, np.ndarray) and any(result._cell is x._cell for x in sources)
    return label(Tensor(result._cell, result._view, result._writeable and not is_copy), example)


def _trial(
    function: Callable[..., Any], args: Any, kwargs: Any, sources: Sequence[Any], values: str
) -> tuple[bool | None, Any]:
    """Whether the library and NumPy agree on examples, or None if both fail; and what it gives."""
    sizes = {
        size: n for x in sources for size, n in zip(x._shape, np.shape(x._example), strict=True)
    }

    def run(convert: Callable[[Any], Any]) -> Any:
        random = np.random.default_rng(0)

        def example(x: Any) -> Any:
            if type(x) is Labelled:
                return convert(_refilled(x._example, values, random))
            if not isinstance(x, Value):
                return x
            shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in x._shape]
            return _sample(x, shape, random)

        try:
            return function(*_mapped(example, args), **_mapped(example, kwargs))
        except Exception as error:
            return error

    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs, numpys = run(lambda x: x), run(np.array)
        if isinstance(numpys, Exception):
            return None if isinstance(theirs, Exception) else False, None
        if isinstance(theirs, Exception):  # where it has no such operation, none can differ
            return isinstance(theirs, TypeError | AttributeError), None
        return _agree(theirs, numpys), theirs


def _agree(a: Any, b: Any) -> bool:
    if isinstance(b, tuple):
        return isinstance(a, tuple) and len(a) == len(b) and all(map(_agree, a, b))
    is_number = operands.is_python_number(a)
    a, b = np.asarray(a), np.asarray(b)
    if a.shape != b.shape or (a.dtype != b.dtype and not is_number):
        return False
    if b.dtype.kind not in "fc":
        return np.array_equal(a, b)
    close = float(np.finfo(b.dtype).eps) ** 0.6
    return np.allclose(a, b, close, close * abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)


def _sample(x: Value, shape: Sequence[int], random: np.random.Generator) -> Any:
    """Numbers like those of `x`. Integers are ones, which do as indices and as divisors."""
    noise = random.random(shape)
    values = {"b": noise < 0.5, "i": np.ones(shape), "u": np.ones(shape)}
    array: NDArray = np.asarray(values.get(x.dtype.kind, 1 + noise), x.dtype)
    return array.item() if operands.is_weak(x) else array[()]


def _refilled(example: Any, values: str, random: np.random.Generator) -> Any:
    """A copy, with the "given" values but for NaN, with a "wide" range of them, or with "nan"."""
    twin, array = copy.deepcopy(example), np.array(example)
    if values == "wide":
        array[...] = (random.standard_normal(array.shape) * 50).astype(array.dtype)
        array.flat[1::5] = 0
        if array.dtype.kind in "iu":
            array.flat[2::5] = np.iinfo(array.dtype).max
    elif array.dtype.kind in "fc":
        array[np.isnan(array)] = 1
        array.flat[:1] = np.nan if values == "nan" else array.flat[:1]
    try:
        (np.asarray(twin) if isinstance(twin, np.ndarray) else twin)[:] = array
    except (TypeError, ValueError, IndexError):  # it cannot be written, or not with these
        return copy.deepcopy(example)
    return twin
