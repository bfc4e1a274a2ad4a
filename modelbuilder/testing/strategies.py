"""Hypothesis strategies for arrays. Hypothesis is imported only when one is asked for."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import TraceError
from ..ir import dtypes as known
from ..ir.dtypes import DType, NDArray

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

LAYOUTS = ("c", "fortran", "strided", "reversed", "swapped", "unaligned")
_AROUND_VECTOR_WIDTHS = (7, 8, 9, 15, 16, 17, 31, 32, 33)


def dtypes(kinds: str = "biufc") -> "SearchStrategy[DType]":
    """The supported dtypes of these kinds: bool, signed, unsigned, float and complex."""
    from hypothesis import strategies as st

    return st.sampled_from([dtype for dtype in known.ALL if known.kind(dtype) in kinds])


def shapes(
    min_dims: int = 0, max_dims: int = 3, min_side: int = 0, max_side: int = 33
) -> "SearchStrategy[tuple[int, ...]]":
    """Shapes that favour empty axes, axes of size 1, and sizes around the vector widths."""
    from hypothesis import strategies as st

    sides = st.integers(min_side, min(max_side, min_side + 5)) | st.integers(min_side, max_side)
    if edges := [side for side in _AROUND_VECTOR_WIDTHS if min_side <= side <= max_side]:
        sides |= st.sampled_from(edges)
    return st.lists(sides, min_size=min_dims, max_size=max_dims).map(tuple)


def arrays(
    dtype: Any = None, shape: Any = None, *, special: bool = True, layouts: Sequence[str] = LAYOUTS
) -> "SearchStrategy[NDArray]":
    """Writeable arrays in awkward layouts. `dtype` and `shape` may be values or strategies.

    With `special`, some elements are NaN, infinite, zero of either sign, subnormal, or at the
    limits of the dtype. `layouts` chooses from "c", "fortran", "strided", "reversed", "swapped"
    (the other byte order) and "unaligned".

    >>> from hypothesis import find
    >>> find(mb.testing.arrays(np.float32, (2, 3)), lambda x: np.isnan(x).any()).shape
    (2, 3)
    """
    from hypothesis import strategies as st

    if not layouts or not set(layouts) <= set(LAYOUTS):
        raise TraceError(f"cannot make the layouts {layouts!r}", fix=f"Choose from {LAYOUTS}.")

    def strategy(given: Any, default: Any) -> Any:
        is_strategy = isinstance(given, st.SearchStrategy)
        return default if given is None else given if is_strategy else st.just(given)

    @st.composite
    def array(draw: Any) -> NDArray:
        element, sizes = (
            known.canonical(draw(strategy(dtype, dtypes()))),
            draw(strategy(shape, shapes())),
        )
        # The bulk comes from a seed, since drawing each element would limit the size.
        values = ordinary(np.random.default_rng(draw(st.integers(0, 2**16))), element, sizes)
        if special and values.size:
            places = st.tuples(st.integers(0, values.size - 1), st.sampled_from(extremes(element)))
            for place, value in draw(st.lists(places, max_size=4)):
                values.flat[place] = value
        return laid_out(values, draw(st.sampled_from(layouts)))

    return array()


def ordinary(random: np.random.Generator, dtype: DType, shape: Any) -> NDArray:
    """Random values of modest size."""
    if dtype.kind in "biu":
        low, high = {"b": (0, 2), "i": (-9, 10), "u": (0, 19)}[dtype.kind]
        return np.asarray(random.integers(low, high, shape)).astype(dtype)
    real = random.standard_normal(shape)
    values = real + 1j * random.standard_normal(shape) if dtype.kind == "c" else real
    return np.asarray(values).astype(dtype)


def extremes(dtype: DType) -> list[Any]:
    """The values at which arithmetic on `dtype` most often goes wrong."""
    if dtype.kind == "b":
        return [False, True]
    if known.is_integer(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return [0, 1, high, high // 2 + 1, *([-1, low] if low else [])]
    info = known.float_limits(dtype)
    sizes = [0.0, 1.0, 0.5, math.inf, *map(float, (info.max, info.tiny, info.smallest_subnormal))]
    reals = [math.nan, *sizes, *(-size for size in sizes)]
    return [*reals, *(complex(1, part) for part in reals)] if dtype.kind == "c" else reals


def laid_out(values: NDArray, layout: str) -> NDArray:
    """The same elements, placed in memory as `layout` says."""
    shape, dtype = values.shape, values.dtype
    if layout in ("strided", "reversed"):
        step = 2 if layout == "strided" else -1
        whole = np.zeros([size * abs(step) for size in shape], dtype)
        key: Any = (*[slice(None, None, step)] * len(shape), ...)
        result = whole[key]
    elif layout == "unaligned":
        result = np.ndarray(shape, dtype, np.zeros(values.nbytes + 1, np.uint8), offset=1)
    else:
        swaps = layout == "swapped" and dtype != known.BF16  # which has only one byte order
        order: Any = "F" if layout == "fortran" else "C"
        result = np.empty(shape, dtype.newbyteorder() if swaps else dtype, order)
    result[...] = values
    return result
