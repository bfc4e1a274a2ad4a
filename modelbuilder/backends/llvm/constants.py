"""Constant arrays. They are hidden arguments, since LLVM's text would be slow to carry them."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ...fusion.formulas import Load
from ...fusion.lowering import array_constants
from ...ir import blobs, mlir, nests, symbolic
from ...ir.dtypes import DType
from ...ir.mlir import ir
from ...ir.symbolic import Index, Shape
from . import unit
from .pointers import Pointer

_LARGEST_COPY = 2**20  # bytes; beyond the cache, alignment gains too little to hold a table twice

# By the name of the constant, and the packing.
_shared: WeakValueDictionary[tuple[Any, ...], np.ndarray[Any, Any]] = WeakValueDictionary()


class Hidden(NamedTuple):
    """How to make one hidden argument from the module's `number`-th constant."""

    number: int
    # For weights that are packed: the offset, depth, columns, their strides, and a panel's width.
    packing: tuple[int, ...] = ()


def pointer_to(hidden: Hidden, dtype: DType) -> Pointer:
    """Loads a hidden argument, at the start of the entry point."""
    state = unit.current()
    if hidden not in state.hidden:
        state.hidden.append(hidden)
    entry = state.frames[0]
    if hidden not in entry.constants:
        with ir.InsertionPoint.at_block_begin(mlir.body(entry.op)):
            table = Pointer(mlir.body(entry.op).arguments[0])
            pointer = table.follow(entry.parameter_count + state.hidden.index(hidden), dtype)
        state.bases.add(pointer.value)
        entry.constants[hidden] = pointer
    return entry.constants[hidden]


def packed(matrix: Load, shape: Shape, strides: Sequence[Index], width: int) -> Pointer | None:
    """`matrix` in panels, if it is a constant, which can be packed once when the code is loaded."""
    start = symbolic.substitute(matrix.offset, dict.fromkeys(matrix.axes, 0))
    packing: Any = (start, *shape, *strides, width)
    if matrix.storage.constant is None or not all(isinstance(x, int) for x in packing):
        return None
    return pointer_to(Hidden(matrix.storage.constant, packing), matrix.dtype)


def build(module: mlir.Module, hidden: Sequence[Hidden]) -> list[np.ndarray[Any, Any]]:
    """The hidden arguments. Those that share the memory of the module's context keep it alive."""
    ops = array_constants(module) if hidden else []
    return [_argument(ops[number], packing) for number, packing in hidden]


def _argument(op: mlir.Operation, packing: Sequence[int]) -> np.ndarray[Any, Any]:
    name = blobs.name_of(op)
    if (array := _shared.get((name, *packing))) is None:
        array = _arrange(nests.constant_of(op), packing)
    return _shared.setdefault((name, *packing), array) if name else array


def _arrange(array: np.ndarray[Any, Any], packing: Sequence[int]) -> np.ndarray[Any, Any]:
    if not packing:
        if array.flags.c_contiguous and array.nbytes > _LARGEST_COPY:
            return array
        result = _aligned(array.shape, array.dtype)
        result[...] = array
        return result
    start, depth, columns, down, across, width = packing
    steps = (down * array.itemsize, across * array.itemsize)
    matrix = np.lib.stride_tricks.as_strided(array.reshape(-1)[start:], (depth, columns), steps)
    result = _aligned((-(-columns // width), depth, width), array.dtype)
    for panel, first in zip(result, range(0, columns, width), strict=True):
        panel[:, : columns - first] = matrix[:, first : first + width]
    return result


def _aligned(shape: tuple[int, ...], dtype: DType) -> np.ndarray[Any, Any]:
    return blobs.aligned(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)
