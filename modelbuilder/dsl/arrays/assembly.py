"""Arrays that are put together from others: blocks, insertions, grids and powers."""

import functools
from typing import Any

import numpy as np

from ...errors import BoundsError, DomainError, ShapeError, TraceError, UnsupportedError
from ...ir import symbolic
from ...ir.dtypes import BOOL, I64
from ..core import dispatch, operands
from ..core.operands import as_array
from ..core.values import as_size, describe, from_index
from . import creation, shapes
from .fallback import implements_unless_known


def _depth(blocks: Any) -> int:
    if isinstance(blocks, tuple):
        raise TraceError("np.block takes lists, not tuples")
    if not isinstance(blocks, list):
        return 0
    if len(depths := set(map(_depth, blocks))) != 1:
        raise ShapeError("np.block needs lists that are not empty, and are nested equally deep")
    return depths.pop() + 1


def _rank(blocks: Any) -> int:
    return max(map(_rank, blocks)) if isinstance(blocks, list) else np.ndim(blocks)


@implements_unless_known(np.block)
def _block(arrays: Any) -> Any:
    rank = max(_depth(arrays), _rank(arrays))

    def joined(blocks: Any, depth: int) -> Any:
        if not depth:
            return dispatch.call(np.array, as_array(blocks), ndmin=rank)
        return np.concatenate([joined(block, depth - 1) for block in blocks], -depth)

    return joined(arrays, _depth(arrays))


@implements_unless_known(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    array, axis = operands.with_axis(arr, axis)
    size, before = array.shape[axis], [slice(None)] * axis
    places = creation.arange(size)[obj] if isinstance(obj, slice) else as_array(obj)
    if places.ndim > 1 or (places.dtype.kind not in "iu" and places._shape != (0,)):
        raise TraceError(f"np.insert needs integer positions, not {describe(obj)}")
    operands.require_all(
        (places >= -size) & (places <= size),
        BoundsError,
        "a position of np.insert is out of bounds",
    )
    new = dispatch.call(np.array, values, array.dtype, ndmin=array.ndim)
    new = new if places.ndim else np.moveaxis(new, 0, axis)
    at = places.astype(I64) + (places < 0) * size
    if at._shape in ((), (1,)):
        at = at + creation.arange(new.shape[axis])
    else:
        at[np.argsort(at, stable=True)] += creation.arange(at.size)
    is_old = creation.ones(size + at.size, BOOL)
    is_old[at] = False
    result = creation.empty(
        (*array.shape[:axis], is_old.size, *array.shape[axis + 1 :]), array.dtype
    )
    # The old places, found with static shapes: the new ones all go to a spare element.
    old = creation.empty(size + 1, I64)
    old[np.where(is_old, is_old.cumsum() - 1, size)] = creation.arange(is_old.size)
    result[(*before, old._sliced(0, 0, array._shape[axis]))] = array
    result[(*before, at)] = new
    return result


@implements_unless_known(np.vander)
def _vander(x: Any, N: Any = None, increasing: bool = False) -> Any:  # noqa: N803
    line = as_array(x)
    if line.ndim != 1:
        raise ShapeError(f"np.vander needs one axis, not {describe(line)}")
    factors = creation.ones(
        (line.size, line.size if N is None else N), operands.result_type(line, I64)
    )
    factors[:, 1:] = line[:, None]
    powers = factors.cumprod(1, factors.dtype)
    return powers if increasing else powers[:, ::-1].copy()


@implements_unless_known(np.unwrap)
def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    phases = shapes.moveaxis(as_array(p), axis, -1)
    dtype = operands.result_type(phases, period)
    is_widened = np.unwrap(np.array([127, -128], np.int8))[1] > 0  # as it is from NumPy 2.6 on
    steps = np.diff(phases.astype(dtype) if is_widened else phases)
    is_whole = dtype.kind in "iu"
    half = period // 2 if is_whole else period / 2
    wrapped = (steps + half) % period - half
    is_tie = (wrapped == -half) & (steps > 0) & (period % 2 == 0 if is_whole else True)
    corrections = np.where(is_tie, half, wrapped) - steps
    corrections = np.where(
        abs(steps) < (period / 2 if discont is None else discont), 0, corrections
    )
    result = phases.astype(dtype)
    result[..., 1:] = phases[..., 1:] + corrections.cumsum(-1)
    return np.moveaxis(result, -1, axis)


@implements_unless_known(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    indices = [as_array(x).astype(I64, casting="same_kind") for x in multi_index]
    sizes = creation.new_shape(dims, BOOL)
    modes = [mode] * len(sizes) if isinstance(mode, str) else list(mode)
    if not len(indices) == len(sizes) == len(modes) or order not in ("C", "F"):
        raise ShapeError(f"np.ravel_multi_index needs {len(sizes)} indices, in C or F order")
    step = 1 if order == "C" else -1
    strides, flat = symbolic.row_major_strides(sizes[::step])[::step], np.int64(0)
    for index, size, stride, how in zip(
        indices, map(from_index, sizes), strides, modes, strict=True
    ):
        if how not in ("raise", "wrap", "clip"):
            raise DomainError(f"np.ravel_multi_index has no mode {how!r}")
        at = index % size if how == "wrap" else index
        at = np.clip(at, 0, size - 1) if how == "clip" else at
        operands.require_all(
            (at >= 0) & (at < size), DomainError, "np.ravel_multi_index is out of bounds"
        )
        flat = flat + at * from_index(stride)
    return flat


def _line(key: slice) -> Any:
    """What a slice means to `np.mgrid`: an imaginary step is a number of points."""
    start, step = (default if x is None else x for x, default in ((key.start, 0), (key.step, 1)))
    if operands.result_type(step).kind == "c":
        return creation.linspace(start, key.stop, operands.as_array(abs(step)).astype(I64))
    if operands.result_type(start, key.stop, step).kind in "iu":
        return creation.arange(start, key.stop, step)
    count = operands.as_array(np.ceil((key.stop - start) / step)).astype(I64)
    return start + step * creation.arange(from_index(as_size(count)))


def _grid(maker: Any, key: Any) -> Any:
    if isinstance(key, slice):
        return _line(key)
    lines = list(map(_line, key))
    lines = [line.astype(operands.result_type(*lines)) for line in lines]
    grids = np.meshgrid(*lines, indexing="ij", sparse=maker.sparse)
    return grids if maker.sparse else np.stack(grids)


def _concatenation(maker: Any, key: Any) -> Any:
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, str) for item in items):
        raise UnsupportedError("np.r_ and np.c_ with a directive are not supported")
    parts = [_line(x) if isinstance(x, slice) else operands.as_operand(x) for x in items]
    dtype = operands.result_type(*parts)
    arrays = [dispatch.call(np.array, part, dtype, ndmin=1) for part in parts]
    if maker is np.r_:
        return np.concatenate(arrays)
    return np.concatenate([x if x.ndim > 1 else x[:, None] for x in arrays], -1)


def _subscript(class_: type, implementation: Any) -> None:
    @dispatch.stands_in_for_methods(f"{class_.__module__}.{class_.__name__}")
    def find(method: Any) -> Any:
        is_subscript = method.__name__ == "__getitem__"
        return functools.partial(implementation, method.__self__) if is_subscript else None


for _maker, _implementation in (
    (np.mgrid, _grid), (np.ogrid, _grid), (np.r_, _concatenation), (np.c_, _concatenation)
):  # fmt: skip
    _subscript(type(_maker), _implementation)
