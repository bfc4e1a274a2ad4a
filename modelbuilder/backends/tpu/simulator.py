"""Runs a Mosaic module in the interpreter, with its grid and its windows.

It reads nothing but the module. Memory that nothing has written holds NaN, as does the part of a
window that lies past its array, and an access out of bounds raises: the compiler checks neither.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import BackendError, BoundsError
from ...ir import dtypes, mlir
from ...ir.dtypes import DType
from ...ir.signature import defined_functions
from ..interpreter import tpu as meaning
from ..interpreter.machine import Machine

NDArray = np.ndarray[Any, Any]
_NAN_BITS = 0x7FC00000  # what an integer holds in place of NaN


def _poisoned(shape: Sequence[int], dtype: DType) -> NDArray:
    return np.full(shape, np.nan if dtypes.kind(dtype) == "f" else _NAN_BITS, dtype)


def _matmul(op: mlir.Operation, a: NDArray, b: NDArray, start: NDArray) -> list[NDArray]:
    if "precision" not in op.attributes:  # unless told otherwise, the matrix unit rounds
        a, b = a.astype(dtypes.BF16), b.astype(dtypes.BF16)
    return [meaning.matmul(op, a, b, start)]


def _assume_multiple(op: mlir.Operation, position: Any) -> list[Any]:
    if position % (multiple := mlir.attribute(op, "multiple")):
        raise BackendError(f"{position} is not a multiple of {multiple}", where=mlir.where(op))
    return [position]


class _Window:
    """One block of an array, in VMEM. It is copied only when the grid moves to another block."""

    def __init__(
        self, array: NDArray, ref: mlir.Value, is_output: bool, main: mlir.Operation
    ) -> None:
        self._array, self._is_output, self._where = array, is_output, mlir.where(main)
        self._shape, dtype = tuple(ref.type.shape), dtypes.dtype_of(ref.type)
        self._at: list[int] | None = None
        fits = self._shape == array.shape or "window_params" in main.attributes
        if dtype != array.dtype or len(self._shape) != array.ndim or not fits:
            raise BackendError(
                f"{ref.type} cannot be a window onto {dtypes.describe(array.dtype, array.shape)}",
                where=self._where,
            )

    def move(self, at: list[int]) -> NDArray:
        if at != self._at:
            self.flush()
            starts = [block * size for block, size in zip(at, self._shape, strict=True)]
            if not all(0 <= start < n for start, n in zip(starts, self._array.shape, strict=True)):
                message = f"block {at} of {self._shape} is out of bounds for {self._array.shape}"
                raise BoundsError(message, where=self._where)
            self._part = self._array[
                tuple(slice(i, i + n) for i, n in zip(starts, self._shape, strict=True))
            ]
            self._at, self._block = at, _poisoned(self._shape, self._array.dtype)
            if not self._is_output:
                self._block[tuple(map(slice, self._part.shape))] = self._part
        return self._block

    def flush(self) -> None:
        if self._is_output and self._at is not None:
            self._part[...] = self._block[tuple(map(slice, self._part.shape))]


def simulate(
    module: mlir.Module, inputs: Sequence[NDArray], outputs: Sequence[tuple[Sequence[int], DType]]
) -> list[NDArray]:
    """The outputs, of these shapes and dtypes, of one launch."""
    functions = defined_functions(module)
    main, machine = (
        functions["main"],
        Machine({"tpu.matmul": _matmul, "tpu.assume_multiple": _assume_multiple}, {}),
    )
    grid, results = mlir.attribute(main, "iteration_bounds", []), [_poisoned(*x) for x in outputs]
    refs, arrays = list(mlir.body(main).arguments)[len(grid) :], [*inputs, *results]
    windows = [_Window(x, refs[i], i >= len(inputs), main) for i, x in enumerate(arrays)]
    scratch = [_poisoned(ref.type.shape, dtypes.dtype_of(ref.type)) for ref in refs[len(arrays) :]]
    maps = [functions[x["transform_indices"]] for x in mlir.attribute(main, "window_params", [])]
    with np.errstate(all="ignore"), module.context:
        for point in itertools.product(*map(range, grid)):
            steps = list(map(np.int32, point))
            places = [machine.call(map_, steps) for map_ in maps] or [[0] * x.ndim for x in arrays]
            blocks = [
                window.move(list(map(int, at))) for window, at in zip(windows, places, strict=True)
            ]
            machine.call(main, [*steps, *blocks, *scratch])
    for window in windows:
        window.flush()
    return results
