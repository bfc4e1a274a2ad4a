"""NumPy's functions whose expansions have the wrong derivative somewhere, or none."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir import dtypes, scf, symbolic, trace
from ...core import marks
from ...core.operands import as_array, as_axes
from ...core.values import from_index
from ..sweep import Recording
from .pointwise import times

rule = marks.RULES.register


def gradients_of(function: Callable[..., Any], gradient: Any, *arguments: Any) -> list[Any]:
    """A rule that differentiates another way of computing the same thing."""
    moving = [i for i, x in enumerate(arguments) if marks.is_inexact(x)]
    recording = Recording([arguments[i] for i in moving])
    given = dict(enumerate(arguments)) | dict(zip(moving, recording.inputs, strict=True))
    found = recording.gradients(function(*given.values()), gradient)
    return list(map(dict(zip(moving, found, strict=True)).get, given))


def recomputed(function: marks.Function) -> marks.Function:
    """Decorates a cheap function to run again in the backward pass, so nothing of it is kept."""
    marks.CHEAP[name := function.__name__] = function
    marks.RULES[name] = lambda gradient, y, *arguments: gradients_of(function, gradient, *arguments)
    return marks.marked(name)(function)


def _shifted(totals: Any) -> Any:
    """Running products along the first axis, each without its own last factor."""
    result = np.ones_like(totals)
    result[1:] = totals[:-1]
    return result


def products_of_others(x: Any, axes: Sequence[int]) -> Any:
    """For each element, the product along `axes` without it. No division, so zeros are safe."""
    moved = np.moveaxis(x, axes, range(len(axes))).copy()
    count = from_index(symbolic.product(moved._shape[: len(axes)]))
    line = moved.reshape(count, *moved.shape[len(axes) :])
    others = _shifted(line.cumprod(0)) * _shifted(line[::-1].cumprod(0))[::-1]
    return np.moveaxis(others.copy().reshape(moved.shape), range(len(axes)), axes)


def running_product_gradient(gradient: Any, y: Any, x: Any, axis: int) -> Any:
    sums, y, x = (np.moveaxis(array, axis, 0) for array in (gradient.copy(), y, x))
    last = x._shape[0] - 1
    with scf.loop(0, last, around=functools.partial(trace.nested, "mb.range")) as counter:
        i = from_index(last - counter)
        sums[i - 1] += times(sums[i], x[i])
    return np.moveaxis(times(sums, _shifted(y)), 0, axis)


@rule("sinc")
def _sinc(gradient: Any, y: Any, x: Any) -> list[Any]:
    angle = math.pi * x
    square = angle * angle
    series = angle * (-1 / 3 + square * (1 / 30 + square * (-1 / 840 + square / 45360)))
    slope = np.where(abs(angle) < 0.1, series, (np.cos(angle) - y) / angle)
    return [times(gradient, math.pi * slope)]


@rule("interp")
def _interp(gradient: Any, y: Any, *arguments: Any) -> list[Any]:
    def along_segments(x: Any, knots: Any, heights: Any, left: Any, right: Any) -> Any:
        x, knots, heights = (as_array(array).astype(y.dtype) for array in (x, knots, heights))
        end = np.clip(np.searchsorted(knots, x, "right"), 1, knots.size - 1)
        run, rise = knots[end] - knots[end - 1], heights[end] - heights[end - 1]
        line = heights[end - 1] + np.where(run == 0, 0, (x - knots[end - 1]) / run * rise)
        line = np.where(x < knots[0], heights[0] if left is None else left, line)
        return np.where(x > knots[-1], heights[-1] if right is None else right, line)

    return gradients_of(along_segments, gradient, *arguments)


def _reduction_rule(weights: Callable[[Any, Any], Any]) -> Callable[..., list[Any]]:
    """For a ufunc's `reduce`, whose gradient is shared in proportion to `weights(x, result)`."""

    def gradients(gradient: Any, y: Any, x: Any, initial: Any, where: Any, axis: Any) -> list[Any]:
        axes = tuple(as_axes(axis, x.ndim)) if x.ndim else ()
        shape = [1 if i in axes else size for i, size in enumerate(x.shape)]
        gradient, y = (as_array(array).reshape(shape) for array in (gradient, y))
        own = np.where(where, weights(x, y), 0).astype(dtypes.widened(y.dtype))
        first = 0 if initial is None else weights(initial, y)
        share = gradient / (own.sum(axes, keepdims=True) + first)
        return [times(own, share), None if initial is None else times(first * 1.0, share)]

    return gradients


marks.RULES["logaddexp.reduce"] = _reduction_rule(lambda x, y: np.exp(x - y))
marks.RULES["fmax.reduce"] = marks.RULES["fmin.reduce"] = _reduction_rule(np.equal)
