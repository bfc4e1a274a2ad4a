"""Fourier transforms, under NumPy's names and SciPy's."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import DomainError, ShapeError, TraceError
from ...ir import dtypes, routines, structured, symbolic
from ...ir.dtypes import C64, C128, F64
from ..arrays import creation
from ..arrays.fallback import implements_unless_known, stands_in_unless_known
from ..core import operands
from ..core.dispatch import implements
from ..core.operands import as_array, as_axes, as_axis
from ..core.values import Tensor, as_size, describe, from_index

# The power of the length that divides a forward transform, for each `norm`.
_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _transform(kind: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    """One of "fft", "ifft", "rfft" and "irfft", along one axis."""
    array = as_array(a)
    axis = as_axis(axis, array.ndim)
    if norm not in _POWERS:
        raise DomainError(f"norm cannot be {norm!r}", fix=f"Choose from {list(_POWERS)}.")
    if kind == "rfft" and array.dtype.kind == "c":
        raise TraceError(f"a real transform does not take {describe(array)}")
    size = array._shape[axis]
    length = as_size(n) if n is not None else 2 * (size - 1) if kind == "irfft" else size
    routines.require([length - 1], ShapeError, "cannot transform {} points", length)
    if kind == "irfft":
        routines.require([size - 1], ShapeError, "cannot transform {} points", size)
    is_single = dtypes.widened(dtypes.real_part(array.dtype)) == dtypes.F32
    complex_ = C64 if is_single else C128
    real = dtypes.real_part(complex_)
    power = 1 - _POWERS[norm] if kind.startswith("i") else _POWERS[norm]
    points = symbolic.to_reg(length).cast(F64)
    factor = 1 / {0: points.like(1), 0.5: points.apply("math.sqrt"), 1: points}[power]
    shape, dtype = list(array._shape), real if kind == "irfft" else complex_
    shape[axis] = length // 2 + 1 if kind == "rfft" else length
    operands.require_addressable(tuple(shape))
    source = array.astype(real if kind == "rfft" else complex_, copy=False)
    inputs = [source._tensor(), factor.cast(real).value, symbolic.to_value(length)]
    types = [structured.tensor_type(tuple(shape), dtype)]
    (value,) = routines.call_routine("native.fft", inputs, types, kind=kind, axis=axis)
    return Tensor._of(value, tuple(shape), dtype)._laid_out_like(array)


def _swapped(norm: Any) -> Any:
    return {None: "forward", "backward": "forward", "forward": "backward"}.get(norm, norm)


def _hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return _transform("irfft", np.conj(as_array(a)), n, axis, _swapped(norm))


def _ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return np.conj(_transform("rfft", a, n, axis, _swapped(norm)))


def _over_axes(kind: str, default_axes: Any) -> Callable[..., Any]:
    def transform(a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None) -> Any:
        array = as_array(a)
        s, axes = ([x] if x is not None and not np.iterable(x) else x for x in (s, axes))
        axes = range(-(array.ndim if s is None else len(s)), 0) if axes is None else axes
        sizes = [None] * len(axes) if s is None else list(s)
        if len(sizes) != len(axes) or (not len(axes) and "r" in kind):
            raise ShapeError(f"cannot transform {len(axes)} axes to {len(sizes)} sizes")
        steps = [
            (kind.replace("r", ""), array.shape[axis] if type(n) is int and n == -1 else n, axis)
            for n, axis in zip(sizes, (as_axis(x, array.ndim) for x in axes), strict=True)
        ]
        steps[-1:] = [(kind, *step[1:]) for step in steps[-1:]]  # only the last axis is real
        for step, n, axis in steps if kind == "irfft" else reversed(steps):
            array = _transform(step, array, n, axis, norm)
        return array

    return transform


def _register(name: str, transform: Callable[..., Any]) -> None:
    @implements_unless_known(getattr(np.fft, name))
    @functools.wraps(transform)
    def from_numpy(a: Any, *args: Any, **options: Any) -> Any:
        result = transform(a := as_array(a), *args, **options)
        keeps_half = a.dtype == dtypes.F16 and name in ("irfft", "hfft")  # as SciPy does not
        return result.astype(a.dtype) if keeps_half else result

    @stands_in_unless_known(f"scipy.fft.{name}")
    def from_scipy(
        x: Any, *args: Any, overwrite_x: bool = False, workers: Any = None, **options: Any
    ) -> Any:
        return transform(x, *args[:3], **options)


for _kind in ("fft", "ifft", "rfft", "irfft"):
    _register(_kind, functools.partial(_transform, _kind))
    _register(f"{_kind}2", _over_axes(_kind, (-2, -1)))
    _register(f"{_kind}n", _over_axes(_kind, None))
_register("hfft", _hfft)
_register("ihfft", _ihfft)


def _from_fftpack(kind: str) -> None:
    @stands_in_unless_known(f"scipy.fftpack.{kind}")
    def line(x: Any, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Any:
        return _transform(kind, x, n, axis)

    for suffix, default in (("2", (-2, -1)), ("n", None)):

        @stands_in_unless_known(f"scipy.fftpack.{kind}{suffix}")
        def grid(x: Any, shape: Any = None, axes: Any = default, overwrite_x: bool = False) -> Any:
            return _over_axes(kind, None)(x, shape, axes)


_from_fftpack("fft")
_from_fftpack("ifft")


def _shift(function: Any, sign: int) -> None:
    @stands_in_unless_known(f"scipy.fft.{function.__name__}")
    @implements(function)
    def shift(x: Any, axes: Any = None) -> Any:
        array = as_array(x)
        along = as_axes(axes, array.ndim)
        return np.roll(array, [sign * (array.shape[axis] // 2) for axis in along], along)


_shift(np.fft.fftshift, 1)
_shift(np.fft.ifftshift, -1)


@stands_in_unless_known("numpy.fft.fftfreq", "scipy.fft.fftfreq")
def _frequencies(n: Any, d: Any = 1.0) -> Any:
    size = from_index(as_size(n))
    at = creation.arange(size)
    return np.where(2 * at < size, at, at - size) * (1.0 / (size * d))


@stands_in_unless_known("numpy.fft.rfftfreq", "scipy.fft.rfftfreq")
def _real_frequencies(n: Any, d: Any = 1.0) -> Any:
    size = from_index(as_size(n))
    return creation.arange(size // 2 + 1) * (1.0 / (size * d))
