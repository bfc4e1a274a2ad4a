"""Tries an operation on examples of array-likes, as their library does it and as NumPy does."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...dsl.core import operands
from ...dsl.core.dispatch import Overriding
from ...dsl.core.values import Value
from ...ir.dtypes import NDArray


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is dict:
        return {key: mapped(function, item) for key, item in x.items()}
    if type(x) is slice:
        return slice(*map(function, (x.start, x.stop, x.step)))
    return (
        type(x)(mapped(function, item) for item in x) if type(x) in (list, tuple) else function(x)
    )


def trial(
    function: Callable[..., Any], args: Any, kwargs: Any, sources: Sequence[Any], values: str
) -> tuple[bool | None, Any]:
    """Whether the library and NumPy agree on examples, or None if both fail; and what it gives."""
    shapes = ((x._shape, _viewed(x._example).shape) for x in sources)
    sizes = {size: n for pair in shapes for size, n in zip(*pair, strict=True)}
    if any(n < 2 for size, n in sizes.items() if not isinstance(size, int)):
        return False, None  # so few elements say nothing about more

    def run(convert: Callable[[Any], Any]) -> Any:
        random = np.random.default_rng(0)

        def example(x: Any) -> Any:
            if isinstance(x, Overriding):
                return convert(_refilled(x._example, values, random))
            if not isinstance(x, Value):
                return x
            shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in x._shape]
            return _sample(x, shape, random)

        try:
            return function(*mapped(example, args), **mapped(example, kwargs))
        except Exception as error:
            return error

    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs, numpys = run(lambda x: x), run(_copied)
        if isinstance(numpys, Exception):
            return None if isinstance(theirs, Exception) else False, None
        if isinstance(theirs, Exception):  # where it has no such operation, none can differ
            return isinstance(theirs, TypeError | AttributeError), None
        return _agree(theirs, numpys), theirs


def _viewed(example: Any) -> NDArray:
    return np.asarray(memoryview(example) if isinstance(example, bytes) else example)


def _copied(example: Any) -> NDArray:
    return np.array(_viewed(example))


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
    array = _copied(example)
    if values == "wide":
        array[...] = np.asarray(random.standard_normal(array.shape) * 50).astype(array.dtype)
        array.flat[1::5] = 0
        if array.dtype.kind in "iu":
            array.flat[2::5] = np.iinfo(array.dtype).max
    elif array.dtype.kind in "fc":
        array[np.isnan(array)] = 1
        array.flat[:1] = np.nan if values == "nan" else array.flat[:1]
    if isinstance(example, memoryview):  # which cannot be copied
        return array.data
    twin = copy.deepcopy(example)
    try:
        (np.asarray(twin) if isinstance(twin, np.ndarray) else twin)[:] = array
    except (TypeError, ValueError, IndexError):  # it cannot be written, or not with these
        return copy.deepcopy(example)
    return twin
