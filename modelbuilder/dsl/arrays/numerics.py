"""Convolution, calculus on samples, polynomials, and the cross and Kronecker products."""

from typing import Any

import numpy as np

from ...errors import DomainError, ShapeError, UnsupportedError
from ...ir import dtypes, routines, symbolic
from ...ir.dtypes import F64
from ..core import operands
from ..core.dispatch import implements
from ..core.operands import as_array, as_axes, as_axis
from ..core.values import describe
from . import creation, shapes


def _slide(signal: Any, taps: Any, mode: str) -> Any:
    """The products of `taps` with each window of `signal`. Unless "full", it is as long."""
    reach = taps.shape[0] - 1
    half = (reach + 1) // 2
    margins = {"valid": (0, 0), "same": (half, reach - half), "full": (reach, reach)}
    if mode not in margins:
        raise DomainError(f"the mode must be 'valid', 'same' or 'full', not {mode!r}")
    before, after = margins[mode]
    padded = signal if mode == "valid" else np.pad(signal, (before, after))
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach + 1)
    if mode == "valid" or taps.dtype.kind in "biu":
        return windows @ taps
    # An infinite tap must not meet the padding.
    at = np.add.outer(creation.arange(windows.shape[0]), creation.arange(reach + 1)) - before
    dtype = operands.result_type(signal, taps)
    products = np.multiply(windows, taps, dtype=dtypes.widened(dtype))
    return products.sum(1, where=(at >= 0) & (at < signal.shape[0])).astype(dtype, copy=False)


def _correlation(a: Any, v: Any, mode: str, is_reversed: bool) -> Any:
    """Slides `v`, which convolution has reversed, along `a`, or the other way if it is longer."""
    a, v = np.atleast_1d(as_array(a)), np.atleast_1d(as_array(v))
    problem = f"cannot slide {describe(v)} along {describe(a)}"
    if a.ndim != 1 or v.ndim != 1:
        raise ShapeError(problem)
    sizes = [a._shape[0] - 1, v._shape[0] - 1]
    routines.require(sizes, ShapeError, routines.literal(problem))
    gap = sizes[0] - sizes[1]
    if isinstance(gap, int) and gap < 0:
        return _slide(v[::-1], a[::-1], mode) if is_reversed else _slide(v, a, mode)[::-1].copy()
    if mode == "same" and any(symbol.role != "size" for symbol in symbolic.leaves(gap)):
        is_swapped = 0 if is_reversed else symbolic.minimum(symbolic.relu(-gap), 1)
        start = (symbolic.minimum(*sizes) + is_swapped) // 2
        return _slide(a, v, "full")._sliced(0, start, symbolic.maximum(*sizes) + 1).copy()
    if mode != "full":
        routines.require([gap], ShapeError, "with dynamic sizes, the longer array must come first")
    return _slide(a, v, mode)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    return _correlation(a, np.flip(as_array(v)), mode, is_reversed=True)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    return _correlation(a, as_array(v).conj(), mode, is_reversed=False)


@implements(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f = f.astype(F64) if f.dtype.kind in "iu" else f
    axes = as_axes(axis, f.ndim)
    if any(np.ndim(step) for step in spacings):
        raise UnsupportedError("np.gradient is supported only with even spacing")
    if len(spacings) not in (0, 1, len(axes)):
        raise ShapeError(f"np.gradient got {len(spacings)} spacings for {len(axes)} axes")
    slopes = []
    for one, step in zip(axes, (spacings or (1.0,)) * len(axes), strict=False):
        routines.require([f._shape[one] - 2], ShapeError, "np.gradient needs two points an axis")
        slopes.append(np.empty_like(f))
        y, slope = shapes.moveaxis(f, one, 0), shapes.moveaxis(slopes[-1], one, 0)
        slope[1:-1] = (y[2:] - y[:-2]) / (2.0 * step)
        slope[0], slope[-1] = (y[1] - y[0]) / step, (y[-1] - y[-2]) / step
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = shapes.moveaxis(as_array(y), axis, -1)
    if x is not None:
        x = as_array(x)
        dx = np.diff(x if x.ndim == 1 else shapes.moveaxis(x, axis, -1))
    return (dx * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    x = as_array(x)
    total = np.zeros_like(x)
    for coefficient in as_array(p):
        total = total * x + coefficient
    return total


@implements(np.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    u, v = (shapes.moveaxis(as_array(x), axis, -1) for x in (a, b))
    for x in (u, v):
        routines.require_equal(x._shape[-1], 3, ShapeError, "np.cross got {} components, not {}")
    u, v = (x.astype(operands.result_type(u, v), copy=False) for x in (u, v))
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, as_axis(axis, parts[0].ndim + 1))


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = a.reshape([n for size in left for n in (size, 1)])
    blocks = blocks * b.reshape([n for size in right for n in (1, size)])
    return blocks.copy().reshape([m * n for m, n in zip(left, right, strict=True)])
