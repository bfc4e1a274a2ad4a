"""The same bits under another dtype, and bits packed into bytes."""

from typing import Any

import numpy as np

from ...errors import DomainError, ShapeError, TraceError, UnsupportedError
from ...ir import dtypes, mlir, routines, symbolic
from ...ir.dtypes import BOOL, U8, DType
from ...ir.registers import Reg
from ..core import dispatch, hooks, layouts, operands
from ..core.operands import as_array
from ..core.values import Array, as_extent, as_size, describe, from_index
from . import creation
from .elementwise import like_numpy, pointwise
from .fallback import implements_unless_known


def _same_size(x: Any, dtype: DType) -> Any:
    if BOOL in (x.dtype, dtype):
        return x.astype(dtype)
    return like_numpy(x, pointwise(lambda reg: reg.bitcast(dtype), [x], [x.dtype], dtype))


def _grouped(x: Any, count: int) -> Any:
    """`x` with its last axis cut into groups of `count`."""
    size, message = x._shape[-1], f"cannot join a last axis of size {{}} in groups of {count}"
    routines.require([-(size % count)], ShapeError, message, size)
    return x.copy().reshape((*x.shape[:-1], from_index(size // count), count))


def _merged(x: Any) -> Any:
    return x.copy().reshape((*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _reinterpreted(x: Any, dtype: DType) -> Any:
    """Bytes are taken in little-endian order, which is that of every supported machine."""
    if x.dtype.kind == "c":
        return _reinterpreted(_merged(np.stack([x.real, x.imag], -1)), dtype)
    if dtype.kind == "c":
        pairs = _grouped(_reinterpreted(x, dtypes.real_part(dtype)), 2)
        return pointwise(Reg.complex, [pairs[..., 0], pairs[..., 1]], [pairs.dtype] * 2, dtype)
    if dtype.itemsize == x.itemsize:
        return _same_size(x, dtype)
    bits = _same_size(x, dtypes.unsigned(x.dtype))
    narrow, wide = sorted([bits.dtype, dtypes.unsigned(dtype)], key=lambda one: one.itemsize)
    shifts = np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize, dtype=wide)
    if bits.dtype == wide:
        return _same_size(_merged((bits[..., None] >> shifts).astype(narrow)), dtype)
    return _same_size((_grouped(bits, len(shifts)).astype(wide) << shifts).sum(-1, wide), dtype)


def _is_computed(x: Array) -> bool:
    """Whether `x` certainly came from arithmetic, whose results are in native byte order."""
    op = mlir.producer(x._cell.value)
    if x._cell.writes or op is None or op.name != "linalg.generic":
        return False
    last = mlir.producer(mlir.operations(mlir.body(op))[-1].operands[0])
    is_copy = last is None or last.name in ("tensor.extract", "arith.select")
    return not is_copy and not layouts.has_swapped()


@hooks.view.define
def _view(x: Any, dtype: Any) -> Any:
    if dtype is None:
        return x[...] if isinstance(x, Array) else x
    if not np.dtype(dtype).isnative:
        raise UnsupportedError(f"ndarray.view as {np.dtype(dtype).str} is not supported")
    if isinstance(x, Array) and x.itemsize > 1 and not _is_computed(x):
        layouts.require_native(x.dtype)
    dtype = dtypes.canonical(dtype)
    if dtype == x.dtype:
        return x[...] if isinstance(x, Array) else x
    if dtype.itemsize != x.itemsize and not (isinstance(x, Array) and x.ndim):
        raise ShapeError(f"cannot view {describe(x)} as {dtype}, whose size differs")
    if not x.ndim and "c" in (x.dtype.kind, dtype.kind):
        result = like_numpy(x, _reinterpreted(as_array(x)[None], dtype)[0])
    else:
        result = _reinterpreted(x, dtype)
    return result._imitating(x) if isinstance(x, Array) else result


@dispatch.stands_in_for("numpy.frombuffer")
def _frombuffer(buffer: Any, dtype: Any = float, count: Any = -1, offset: Any = 0) -> Any:
    if not isinstance(buffer, Array):
        return np.frombuffer(buffer, dtype, count, offset)
    flat: Any = buffer._viewed(buffer._view).reshape(-1)
    unit = flat.itemsize if flat.dtype == dtype and as_size(offset) % flat.itemsize == 0 else 1
    flat = flat.view(U8) if unit == 1 else flat
    start, items = as_extent(offset) // unit, as_size(count)
    room = flat._shape[0] - start
    is_all = isinstance(items, int) and items < 0
    size = room if is_all else items * np.dtype(dtype).itemsize // unit
    routines.require([start, size, room - size], DomainError, "the buffer is too small for that")
    return flat._sliced(0, start, size).view(dtype)


def _along_last(a: Any, axis: Any, bitorder: str) -> tuple[Any, int, Any]:
    """`a` with the chosen axis last, where that axis was, and the shift of each bit of a byte."""
    if bitorder not in ("big", "little"):
        raise DomainError(f"bitorder must be 'big' or 'little', not {bitorder!r}")
    array, axis = operands.with_axis(a, axis)
    shifts = np.arange(8, dtype=U8)[:: -1 if bitorder == "big" else 1]
    return np.moveaxis(array, axis, -1), axis, shifts


def _resized(x: Any, size: symbolic.Index) -> Any:
    """`x` with its last axis cut, or padded with zeros, to `size`."""
    result = creation.zeros((*x.shape[:-1], from_index(size)), x.dtype)
    kept = symbolic.minimum(size, x._shape[-1])
    source, target = (y._sliced(x.ndim - 1, 0, kept) for y in (x, result))
    target[...] = source
    return result


@implements_unless_known(np.packbits)
def _packbits(a: Any, /, axis: Any = None, bitorder: str = "big") -> Any:
    bits, axis, shifts = _along_last(a, axis, bitorder)
    if bits.dtype.kind not in "biu":
        raise TraceError(f"np.packbits needs integers or booleans, not {describe(a)}")
    padded = _resized((bits != 0).astype(U8), symbolic.ceildiv(bits._shape[-1], 8) * 8)
    return np.moveaxis((_grouped(padded, 8) << shifts).sum(-1, U8), -1, axis).copy()


@implements_unless_known(np.unpackbits)
def _unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big") -> Any:
    packed, axis, shifts = _along_last(a, axis, bitorder)
    if packed.dtype != U8:
        raise TraceError(f"np.unpackbits needs uint8, not {describe(a)}")
    bits = _merged(packed[..., None] >> shifts & 1)
    if count is not None:
        size = as_size(count)
        size += bits._shape[-1] * symbolic.minimum(symbolic.relu(-size), 1)
        routines.require([size], ShapeError, "np.unpackbits cannot drop more bits than there are")
        operands.require_addressable((size,))
        bits = _resized(bits, size)
    return np.moveaxis(bits, -1, axis).copy()
