"""What applies the user's function along arrays, written out. It is rewritten as their code is."""

from collections.abc import Callable
from typing import Any

import numpy as np


def _each(shape: tuple[Any, ...], result_at: Callable[[Any], Any], dtype: Any = None) -> Any:
    """The results for all positions. As in NumPy, the first gives them their dtype and shape."""
    if dtype is None:
        if any([size == 0 for size in shape]):  # noqa: C419
            raise ValueError("an empty array gives no first result to take the dtype from")
        first = np.asarray(result_at((0,) * len(shape)))
        results = np.empty((*shape, *first.shape), first.dtype)
    else:
        results = np.empty(shape, dtype)
    for at in np.ndindex(shape):
        results[at] = result_at(at)
    return results


def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    lines = np.moveaxis(np.asarray(arr), axis, -1)
    results = _each(lines.shape[:-1], lambda at: func1d(lines[at], *args, **kwargs))
    inner = range(lines.ndim - 1, results.ndim)
    return np.moveaxis(results, inner, [axis % lines.ndim + k for k in range(len(inner))])


def vectorized(function: Any, *args: Any) -> Any:
    """Calls an `np.vectorize` that has one result and no signature."""
    arrays = np.broadcast_arrays(*args)
    if function.otypes:
        dtype = function.otypes[0]
    else:
        dtype = _each((), lambda _: function.pyfunc(*[x.flat[0] for x in arrays])).dtype
    return _each(arrays[0].shape, lambda at: function.pyfunc(*[x.item(at) for x in arrays]), dtype)


def numba_ufunc(function: Any, types: Any, *args: Any) -> Any:
    """Calls what `numba.vectorize` has made of `function`. Any signature has chosen the `types`."""
    arrays = np.broadcast_arrays(*args)
    if types:
        arrays = [x.astype(dtype, copy=False) for x, dtype in zip(arrays, types, strict=False)]  # type: ignore[assignment]
    dtype = types[-1] if types else None
    results = _each(arrays[0].shape, lambda at: function(*[x[at] for x in arrays]), dtype)
    return results if results.ndim else results[()]
