"""Convolution and pooling."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ..dsl.core.values import as_size, describe, from_index
from ..errors import DomainError, ShapeError
from ..ir import dtypes, routines, symbolic
from .operands import array_of, widened_floats

Pair = int | tuple[int, int]  # for the height and the width
Padding = Pair | Literal["valid", "same"]


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    pair = tuple(value) if np.iterable(value) else (value, value)
    if len(pair) != 2 or isinstance(value, str) or min(map(operator.index, pair)) < least:
        also = ', "valid", "same"' if name == "padding" else ""
        fix = f"Pass an integer of at least {least}{also} or a pair of integers."
        raise DomainError(f"the {name} cannot be {value!r}", fix=fix)
    return operator.index(pair[0]), operator.index(pair[1])


def _padded(x: Any, span: tuple[int, ...], stride: Pair, padding: Padding, fill: Any) -> Any:
    """The images `x`, padded for windows that cover `span` rows and columns."""
    if x.ndim < 3:
        raise ShapeError(f"images must be (..., height, width, channels), not {describe(x)}")
    if padding == "same":
        sizes = zip(x.shape[-3:-1], span, _pair("stride", stride, 1), strict=True)
        totals = [window - 1 - (size - 1) % step for size, window, step in sizes]
        totals = [from_index(symbolic.relu(as_size(total))) for total in totals]
        widths = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = [(n, n) for n in _pair("padding", 0 if padding == "valid" else padding, 0)]
    if any(as_size(after) != 0 for _, after in widths):
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 3), *widths, (0, 0)], constant_values=fill)
    height, width = map(as_size, x.shape[-3:-1])
    message = f"a window of {span[0]} by {span[1]} does not fit padded images of {{}} by {{}}"
    routines.require([height - span[0], width - span[1]], ShapeError, message, height, width)
    return x


def _taps(x: Any, axis: int, window: int, stride: int, dilation: int = 1) -> list[Any]:
    """For each place in a window along `axis`, a view of that element of every window."""
    length, rest = x.shape[axis] - (window - 1) * dilation, [slice(None)] * (-1 - axis)
    starts = range(0, window * dilation, dilation)
    return [x[..., start : start + length : stride, *rest] for start in starts]


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Pair = 1,
    padding: Padding = "valid",
    dilation: Pair = 1,
    groups: int = 1,
) -> Any:
    """Correlates images with the filters `w`, of `(height, width, channels / groups, outputs)`.

    `padding` counts the zeros on each side. "same" gives `ceil(size / stride)` results, and puts
    an odd zero at the end.

    >>> mb.nn.conv2d(np.ones((1, 2, 2, 1)), np.ones((2, 2, 1, 1)), padding="same")[0, :, :, 0]
    array([[4., 2.],
           [2., 1.]])
    """
    x, w, groups = array_of(x), array_of(w), operator.index(groups)
    problem = f"cannot convolve {describe(x)} with {describe(w)}"
    fix = "Filters are (height, width, channels / groups, outputs), and groups divide the outputs."
    if w.ndim != 4:
        raise ShapeError(problem, fix=fix)
    height, width, inputs, outputs = map(operator.index, w.shape)
    window = _pair("window", (height, width), 1)
    steps, gaps = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    span = tuple((size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True))
    x = _padded(x, span, stride, padding, 0)
    if groups < 1 or outputs % groups or operator.index(x.shape[-1]) != groups * inputs:
        raise ShapeError(problem + (f" in {groups} groups" if groups != 1 else ""), fix=fix)
    dtype = np.result_type(x.dtype, w.dtype)
    x, w = (array.astype(dtypes.widened(dtype), copy=False) for array in (x, w))
    columns = _taps(x, -2, width, steps[1], gaps[1])

    def rows(x: Any) -> list[Any]:
        return _taps(x, -3, height, steps[0], gaps[0])

    if groups > 1:
        products = [
            _grouped_product(tap, w[i, j], groups)
            for j, column in enumerate(columns)
            for i, tap in enumerate(rows(column))
        ]
    else:
        # A compiled product reads the patches where they lie in the image.
        patches = np.concatenate(rows(np.concatenate(columns, -1)), -1)
        products = [patches @ w.reshape(height * width * inputs, outputs)]
    y = functools.reduce(np.add, products).astype(dtype, copy=False)
    return y if bias is None else y + bias


def _grouped_product(x: Any, w: Any, groups: int) -> Any:
    """Multiplies each run of the channels of `x` by its own run of the columns of `w`."""
    points, (inputs, outputs) = x.shape[:-1], w.shape
    x, w = x.reshape(*points, groups, inputs), w.reshape(inputs, groups, outputs // groups)
    return np.einsum("...gi,igo->...go", x, w).reshape(*points, outputs)


def _pool(
    combine: Callable[[Any, Any], Any],
    fill: Any,
    x: Any,
    window: Pair,
    stride: Pair | None,
    padding: Padding,
) -> Any:
    window = _pair("window", window, 1)
    stride = window if stride is None else _pair("stride", stride, 1)
    x = _padded(x, window, stride, padding, fill)
    for axis, size, step in zip((-3, -2), window, stride, strict=True):
        x = functools.reduce(combine, _taps(x, axis, size, step))
    return x.copy() if window == (1, 1) else x


def max_pool2d(
    x: Any, window: Pair = 2, *, stride: Pair | None = None, padding: Padding = "valid"
) -> Any:
    """The largest element of each window. The stride is the window's size unless given.

    >>> mb.nn.max_pool2d(np.arange(8).reshape(1, 2, 4, 1))[0, :, :, 0]
    array([[5, 7]])
    """
    kind = dtypes.kind((x := array_of(x)).dtype)
    lowest = np.iinfo(x.dtype).min if kind in "iu" else False if kind == "b" else -math.inf
    return _pool(np.maximum, lowest, x, window, stride, padding)


def avg_pool2d(
    x: Any, window: Pair = 2, *, stride: Pair | None = None, padding: Padding = "valid"
) -> Any:
    """The mean of each window, in which padding counts as zeros. Otherwise as `max_pool2d`.

    >>> mb.nn.avg_pool2d(np.arange(8.0).reshape(1, 2, 4, 1))[0, :, :, 0]
    array([[2.5, 4.5]])
    """
    x, dtype = widened_floats(x)
    sums = _pool(np.add, 0, x, window, stride, padding)
    return (sums / math.prod(_pair("window", window, 1))).astype(dtype, copy=False)
