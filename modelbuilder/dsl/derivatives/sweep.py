"""Walks ops backwards, and adds up the gradient of each value.

Gradients are traced scalars and arrays, so rules are written with NumPy's functions, and one that
a loop adds to is lent to a buffer like any other array. That of a buffer is an array too, which
holds the gradient of its contents at the point that the walk has reached.

A complex gradient is JAX's: the transposed derivative, with no conjugate.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import UnsupportedError, located
from ...ir import dtypes, mlir, nests, routines, structured, trace
from ...ir.dtypes import DType
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Shape
from ...ir.trace import emit
from ...ir.walking import RuleTable
from ..core import operands
from ..core.marks import Held, Mark, distinct
from ..core.values import Array, Scalar, Tensor, from_index
from . import activity
from .forward import Forward, as_tensor

# (sweep, op, *gradients of its results), of which None stands for zeros
RULES = RuleTable()
rule = RULES.register


def zeros(shape: Shape, dtype: DType) -> Any:
    return Tensor._of(structured.fill(shape, Reg.of(0, dtype)), shape, dtype)


def refusal(op: mlir.Operation, what: str = "", fix: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"{what or routines.rule_name(op)} has no derivative",
        fix=fix or "Give the function a rule with mb.with_backward, or use mb.stop_gradient.",
        where=mlir.where(op),
    )


class Sweep:
    def __init__(
        self, forward: Forward, marks: dict[mlir.Value, Mark], active: set[mlir.Value]
    ) -> None:
        self.forward, self.marks, self.active = forward, marks, active
        self._sums: dict[mlir.Value, Any] = {}
        self._repeated: dict[mlir.Value, mlir.Value] = {}

    def primal(self, value: mlir.Value, dtype: DType | None = None) -> Any:
        """What `value` was in the forward pass. A vector is an array, and a constant NumPy's."""
        dtype, op = dtype or dtypes.dtype_of(value.type), mlir.producer(value)
        if isinstance(value.type, ir.ShapedType):
            return Tensor._of(self._tensor(value), self.shape(value), dtype)
        if op is not None and op.name == "arith.constant" and dtype.kind == "f":
            return nests.constant_of(op)[()]
        return Scalar(Reg(self.forward.value(value), dtype))

    def _tensor(self, value: mlir.Value) -> mlir.Value:
        mark = self.marks.get(value)
        if mark is None or mark.again is None or not self.forward.is_innermost(value):
            return as_tensor(self.forward.value(value))
        if value not in self._repeated:
            again = mark.again(list(map(self._held, mark.inputs)))
            self._repeated[value] = _fitted(again, self.shape(value), again.dtype)._tensor()
        return self._repeated[value]

    def shape(self, value: mlir.Value) -> Shape:
        return self.forward.shape(value)

    def add(self, value: mlir.Value, gradient: Any) -> None:
        """Adds to the gradient of `value`, summing over whatever `value` was broadcast along."""
        if value not in self.active or gradient is None:
            return
        gradient = _fitted(gradient, self.shape(value), dtypes.dtype_of(value.type))
        if value in self._sums:
            self._sums[value] += gradient
        else:
            self._sums[value] = gradient.copy()

    def total(self, value: mlir.Value) -> Any:
        """The gradient of `value` so far, as an array to change in place."""
        if value not in self._sums:
            self._sums[value] = zeros(self.shape(value), dtypes.dtype_of(value.type))
        self._sums[value] = operands.as_array(self._sums[value])
        return self._sums[value]

    def take(self, value: mlir.Value) -> Any:
        """The finished gradient of `value`, or None if nothing has added to it."""
        return operands.scalar_if_no_axes(self._sums.pop(value, None))

    def run(self, ops: Sequence[mlir.Operation]) -> None:
        for op in reversed(ops):
            mark = next((self.marks[x] for x in op.results if x in self.marks), None)
            targets = [x.value for x in mark.outputs] if mark else activity.targets(op)
            if not any(x in self._sums for x in targets):
                continue
            with located(mlir.where(op)):  # so that the backward pass's errors name this line
                if mark:
                    self._apply(mark)
                elif rule := RULES.get(routines.rule_name(op)):
                    rule(self, op, *map(self.take, op.results))
                else:
                    raise refusal(op)

    def _apply(self, mark: Mark) -> None:
        if mark.backward is None:
            return
        gradients = [operands.scalar_if_no_axes(self.total(x.value)) for x in mark.outputs]
        for held in mark.outputs:
            del self._sums[held.value]
        outputs, inputs = (list(map(self._held, side)) for side in (mark.outputs, mark.inputs))
        found = mark.backward(gradients, outputs, inputs)
        for held, gradient in zip(mark.inputs, found, strict=True):
            self.add(held.value, gradient)

    def _held(self, held: Held) -> Any:
        x = self.primal(held.value, held.dtype)
        return Scalar(operands.to_reg(x, held.dtype), True) if held.weak and not x.ndim else x


def _fitted(gradient: Any, shape: Shape, dtype: DType) -> Any:
    gradient = operands.as_operand(gradient)
    sizes = getattr(gradient, "_shape", ())
    extra = max(len(sizes) - len(shape), 0)
    wanted = (*[1] * extra, *shape)[len(shape) + extra - len(sizes) :]
    if axes := tuple(i for i, size in enumerate(sizes) if wanted[i] == 1 != size):
        gradient = gradient.sum(axes, keepdims=True)
    gradient = gradient[(0,) * extra] if extra else gradient
    if not shape:
        return Scalar(operands.to_reg(operands.scalar_if_no_axes(gradient), dtype))
    array = operands.as_array(gradient).astype(dtype, copy=False)
    if array._shape == shape:
        return array
    tensor = np.broadcast_to(array, tuple(map(from_index, shape)))._tensor()  # type: ignore[attr-defined]
    type_ = structured.tensor_type(shape, dtype)
    tensor = tensor if tensor.type == type_ else emit("tensor.cast", [tensor], type_)
    return Tensor._of(tensor, shape, dtype)


def backward(
    ops: Sequence[mlir.Operation],
    sources: Sequence[mlir.Value],
    seeds: Sequence[tuple[mlir.Value, Any]],
) -> list[Any]:
    """Emits the gradients of `sources`, from those of some results of `ops`."""
    marks = {held.value: mark for mark in trace.current().marks for held in mark.outputs}
    active = activity.active_values(ops, marks, sources, [value for value, _ in seeds])
    sweep = Sweep(Forward(ops, marks), marks, active)
    with np.errstate(all="ignore"):  # rules also compute with constants
        for value, gradient in seeds:
            sweep.add(value, gradient)
        sweep.run(ops)
    return list(map(sweep.total, sources))


class Recording:
    """The ops that are traced from now on, as a function of `inputs`."""

    def __init__(self, given: Sequence[Any]) -> None:
        self._block = ir.InsertionPoint.current.block
        self.inputs = [distinct(x) for x in given]
        self._sources = [Held.of(x).value for x in self.inputs]
        for value in self._sources:  # or Python could take its value, and lose the gradient
            value.owner.attributes["mb.variable"] = ir.UnitAttr.get()
        self._start = len(self._block.operations)

    def gradients(self, result: Any, seed: Any) -> list[Any]:
        """The gradient of each input, given that of `result`."""
        seeds = [(Held.of(result).value, seed)]
        found = backward(mlir.operations(self._block)[self._start :], self._sources, seeds)
        return [
            Tensor._of(gradient._tensor(), x._shape, x.dtype)
            if isinstance(x, Array) or x.ndim
            else Scalar(gradient[()]._reg, x._weak)
            for x, gradient in zip(self.inputs, found, strict=True)
        ]
