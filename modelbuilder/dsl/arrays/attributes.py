"""Attributes of an array that can be written through: `.real`, `.imag`, `.flat` and `.shape`."""

from typing import Any

import numpy as np

from ...errors import TraceError, UnsupportedError
from ...ir import dtypes, symbolic, trace
from ...ir.registers import Reg
from ..core import hooks, operands
from ..core.cells import Cell
from ..core.dispatch import implements
from ..core.operands import is_weak
from ..core.values import Array, Tensor, Value, as_index, describe, from_index
from ..core.views import View
from . import creation
from .elementwise import like_numpy, pointwise
from .indexing import position


def _part_of(z: Any, name: str) -> Any:
    return pointwise(lambda reg: getattr(reg, name), [z], [z.dtype], dtypes.real_part(z.dtype))


class _Derived(Tensor):
    """An array that stands for a view which no `View` describes. Its own views are plain arrays."""

    def _viewed(self, view: View, writeable: bool = True) -> Array:
        trace.require_visible(self._region)
        return Tensor(self._cell, view, writeable and self._writeable)


class _Part(_Derived):
    """The real or imaginary parts of an array, computed again whenever that may have changed."""

    def __init__(self, whole: Array, name: str) -> None:
        Value.__init__(self)
        self._whole, self._name = whole, name
        self._latest: tuple[object, Cell] | None = None
        self._view, self._writeable = View.whole(whole._shape), whole._writeable
        self.dtype, self._shape = dtypes.real_part(whole.dtype), whole._shape

    @property
    def _cell(self) -> Cell:  # type: ignore[override]
        whole = self._whole
        moment = (whole._cell.writes, trace.current().region)
        if self._latest is None or self._latest[0] != moment:
            part = like_numpy(whole, _part_of(whole, self._name))
            self._latest = moment, part._imitating(whole, f"this view of .{self._name}")._cell
        return self._latest[1]

    def __getitem__(self, key: Any) -> Any:
        return getattr(self._whole[key], self._name)

    def __setitem__(self, key: Any, value: Any) -> None:
        old = self._whole[key]
        parts = {name: _part_of(old, name) for name in ("real", "imag")}
        parts[self._name] = creation.full(old.shape, value, self.dtype)
        self._whole[key] = pointwise(Reg.complex, [*parts.values()], [self.dtype] * 2, old.dtype)


def _complex_part(z: Any, name: str) -> Any:
    if isinstance(z, Array):
        return _Part(z, name)
    return _part_of(z, name).item() if is_weak(z) else _part_of(z, name)


@implements(np.real)
def _real(x: Any) -> Any:
    return _complex_part(x, "real") if x.dtype.kind == "c" else x


@implements(np.imag)
def _imag(x: Any) -> Any:
    if x.dtype.kind == "c":
        return _complex_part(x, "imag")
    if is_weak(x):
        return operands.python_type(x)().imag
    zeros = np.zeros_like(x)
    if isinstance(zeros, Array):
        zeros._cell.read_only = "the imaginary part of a real array"
    return zeros


class _Flat(_Derived):
    """An array's elements in row-major order. Indexing it gives copies."""

    def __init__(self, whole: Array) -> None:
        self._whole, view = whole, whole._view
        self._line: Array = whole._viewed(
            View.whole((symbolic.product(whole._shape),), view.origin, view.alias)
        )
        if not view.is_contiguous:
            self._line = whole.copy().reshape(-1)._imitating(whole, "this .flat")
        super().__init__(self._line._cell, self._line._view, whole._writeable)

    def _place(self, key: Any) -> tuple[Any, ...] | None:
        """The index into the whole array, if the line is a copy and `key` is one integer."""
        if self._whole._view.is_contiguous or isinstance(key, slice) or key is ... or np.ndim(key):
            return None
        at, sizes = position(as_index(key), self._shape[0], 0), self._whole._shape
        pairs = zip(symbolic.row_major_strides(sizes), sizes, strict=True)
        return tuple(from_index(at // stride % size) for stride, size in pairs)

    def __getitem__(self, key: Any) -> Any:
        return self._line[key].copy() if (place := self._place(key)) is None else self._whole[place]

    def __setitem__(self, key: Any, value: Any) -> None:
        value = np.ravel(operands.as_array(value)) if np.ndim(value) > 1 else value
        if self._whole._view.is_contiguous:
            self._line[key] = value
        elif (place := self._place(key)) is not None:
            self._whole[place] = value
        else:
            line = self._whole.copy().reshape(-1)
            line[key] = value
            self._whole[...] = line.reshape(self._whole.shape)


hooks.flat.define(lambda x: _Flat(operands.as_array(x)))


@hooks.set_shape.define
def _set_shape(x: Value, shape: Any) -> None:
    fix = "Write x = x.reshape(...)."
    if not isinstance(x, Array) or isinstance(x, _Derived):
        raise TraceError(f"cannot set the shape of {describe(x)}", fix=fix)
    is_argument = x._cell.alias.argument is not None and x._view == View.whole(x._cell.shape)
    if is_argument or x._region is not trace.current().region:
        what = "an argument" if is_argument else "an array from outside this loop or branch"
        raise UnsupportedError(f"cannot set the shape of {what}", fix=fix)
    reshaped = x.reshape(shape)
    if reshaped._cell is not x._cell:
        raise UnsupportedError(f"cannot set the shape of {describe(x)} without copying", fix=fix)
    x._view, x._shape = reshaped._view, reshaped._shape
