"""The values that the host supplies: constants, and what it computes from Python's floats."""

import functools
from typing import Any

import numpy as np

from ....errors import ModelBuilderError
from ....ir import dtypes, mlir, nests, routines
from ....ir.dtypes import NDArray
from ....ir.mlir import ir
from ....ir.signature import full_shape
from ...interpreter.folding import Folder
from ..registers import arithmetic
from ..registers.blocks import Vregs

MISSING = (dtypes.F16, dtypes.F64, dtypes.C64, dtypes.C128)


def _is_splat(array: NDArray) -> bool:
    return array.size <= 1 or not any(array.strides)


class Host:
    """Sorts one function's values into those that the host has and those left to the TPU.

    A TPU has no float64, but a Python float is one. So what depends only on constants and scalar
    arguments is computed by the interpreter, up to where it becomes a dtype that the TPU has.
    """

    def __init__(self, function: mlir.Operation) -> None:
        arguments = mlir.body(function).arguments
        self.scalars = [x for x in arguments if not isinstance(x.type, ir.ShapedType)]
        self._function = function
        # If so, kernels go on with positions that have failed one.
        self.has_checks = any(
            routines.rule_name(x) in routines.CHECKS for x in mlir.walk(function.parent)
        )
        self._folder = Folder({})
        self._trial = Folder({x: np.zeros((), dtypes.dtype_of(x.type)) for x in self.scalars})
        self.constant, self.has = functools.cache(self._constant), functools.cache(self._has)

    def is_inline(self, value: mlir.Value) -> bool:
        """Whether `value` is a constant whose lanes are all equal, which needs no input."""
        return (constant := self.constant(value)) is not None and _is_splat(constant)

    def inline(self, value: mlir.Value) -> Vregs | None:
        """Such a constant, in a register."""
        if (array := self.constant(value)) is None or not _is_splat(array):
            return None
        return arithmetic.number(array.flat[0] if array.size else 0, array.dtype)

    def _has(self, value: mlir.Value) -> bool:
        if self.constant(value) is not None:
            return True
        return self._needs_host(value) and self._fold(self._trial, value) is not None

    def _constant(self, value: mlir.Value) -> NDArray | None:
        op, shape, dtype = mlir.producer(value), full_shape(value.type), dtypes.dtype_of(value.type)
        if op is None or mlir.DYNAMIC in shape or isinstance(value.type, ir.MemRefType):
            return None
        element: Any = None
        if op.name == "tensor.empty" or 0 in shape:
            # NaN, so that a result which depends on it shows.
            element = np.asarray(np.nan if dtypes.kind(dtype) == "f" else 0, dtype)
        elif op.name == "arith.constant":
            return nests.constant_of(op)
        elif op.name == "linalg.fill":
            element = self.constant(op.operands[0])
        elif self._needs_host(value) or (not shape and op.parent == self._function):
            element = self._fold(self._folder, value)
        return None if element is None else np.broadcast_to(np.asarray(element, dtype), shape)

    @staticmethod
    def _needs_host(value: mlir.Value) -> bool:
        op = mlir.producer(value)
        values = [] if op is None else [value, *mlir.free_values(op)]
        return any(dtypes.dtype_of(x.type) in MISSING for x in values)

    @staticmethod
    def _fold(folder: Folder, value: mlir.Value) -> Any:
        try:
            return folder(value)
        except ModelBuilderError:  # an index out of range, which its own check reports
            return None
