"""The derivative of a linalg op. Each scalar of its body is taken as an array over its loops."""

import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir import dtypes, mlir, structured, symbolic
from ....ir.dtypes import I64, DType
from ....ir.mlir import ir
from ....ir.nests import Structured
from ....ir.registers import Reg
from ....ir.symbolic import Shape
from ...core import dispatch, operands
from ...core.broadcasting import aligned
from ...core.values import Array, Tensor, from_index
from ...core.views import Axis
from ..sweep import Sweep, refusal, rule
from ..trials import cloned
from .functions import products_of_others
from .pointwise import times

Loops = Sequence[int | None]


class Body(Sweep):
    """A sweep over the body. Its arrays have an axis for each loop, of size 1 where constant."""

    def __init__(self, outer: Sweep, op: mlir.Operation) -> None:
        super().__init__(outer.forward, outer.marks, outer.active)
        self.outer, self.op, self.nest = outer, op, (nest := Structured(op))
        self.extents = [sizes[0] for sizes in nest.extents(list(map(outer.shape, op.operands)))]
        # The loops that each value changes along, in the order of the memory that it comes from.
        self.loops: dict[mlir.Value, list[int]] = {
            argument: self.moving(dims)
            for argument, dims in zip(nest.block.arguments, nest.dims, strict=True)
        }
        for inner in nest.body:
            loops = [loop for x in inner.operands for loop in self.loops.get(x, ())]
            loops = [mlir.attribute(inner, "dim")] if inner.name == "linalg.index" else loops
            self.loops.update(dict.fromkeys(inner.results, self.moving(loops)))

    def moving(self, loops: Loops) -> list[int]:
        return [x for x in dict.fromkeys(loops) if x is not None and self.extents[x] != 1]

    def shape(self, value: mlir.Value) -> Shape:
        loops = self.loops[value]
        return tuple(n if loop in loops else 1 for loop, n in enumerate(self.extents) if loops)

    def spread(self, x: Any, dims: Loops) -> Any:
        """An operand or a result, with an axis for each loop."""
        if not isinstance(x, Array):
            return x
        for axis, loop in enumerate(dims):
            if loop is None and x._shape[axis] != 1:  # then it is 0 or 1
                x = x.sum(axis, x.dtype, keepdims=True)
            if loop is not None and (first := dims.index(loop)) != axis:
                rest = [one for i, one in enumerate(dims) if i not in (first, axis)]
                return self.spread(x.diagonal(0, first, axis), [*rest, loop])
        axes = dict(zip(dims, x._view.axes, strict=True))
        view = x._view.with_axes([axes.get(loop, Axis(1)) for loop in range(self.nest.rank)])
        return x._viewed(view) if self.moving(dims) else x[(0,) * x.ndim]

    def gathered(self, x: Any, dims: Loops) -> Any:
        """The inverse of `spread`."""
        if not np.ndim(x):
            return x
        axes = [Axis(1) if loop is None else x._view.axes[loop] for loop in dims]
        axes = [a if dims.index(dims[i]) == i else Axis(a.size) for i, a in enumerate(axes)]
        return x._viewed(x._view.with_axes(axes))

    def everywhere(self, x: Any) -> Any:
        return np.broadcast_to(operands.as_array(x), tuple(map(from_index, self.extents)))

    def primal(self, value: mlir.Value, dtype: DType | None = None) -> Any:
        nest, source = self.nest, mlir.producer(value)
        if value not in self.loops:
            return self.outer.primal(value, dtype)
        if source is None:
            number = value.arg_number
            return self.spread(
                self.outer.primal(self.op.operands[number], dtype), nest.dims[number]
            )
        if source.name == "arith.constant" and isinstance(value.type, ir.F32Type | ir.F64Type):
            return self.outer.primal(value)
        if value in nest.yielded and not nest.reduced:
            return self.result(nest.yielded.index(value), self.loops[value])
        return self._tabulated(value, dtype or dtypes.dtype_of(value.type))

    def result(self, number: int, loops: Loops) -> Any:
        dims = self.nest.dims[self.nest.input_count + number]
        found = self.spread(self.outer.primal(self.op.results[number]), dims)
        key = [slice(None if loop in loops else 1) for loop in range(np.ndim(found))]
        return found[tuple(key)] if self.moving(loops) else found[(0,) * found.ndim]

    def _tabulated(self, value: mlir.Value, dtype: DType) -> Any:
        """Runs the part of the body that computes `value`."""
        needed, ops = {value: None}, list[mlir.Operation]()
        for op in reversed(self.nest.body):
            if any(result in needed for result in op.results):
                ops.insert(0, op)
                needed.update(dict.fromkeys(op.operands))
        values = {x: self.forward.value(x) for x in needed if x not in self.loops}
        arguments = [x for x in self.nest.block.arguments if x in needed]
        shape, rank = self.shape(value) or (1,) * self.nest.rank, self.nest.rank
        inputs = [aligned(operands.as_array(self.primal(x)), shape) for x in arguments]

        def element(*elements: Reg) -> Reg:
            values.update((x, reg.value) for x, reg in zip(arguments, elements, strict=True))
            for op in ops:
                values.update(zip(op.results, cloned(op, values).results, strict=True))
            return Reg(values[value], dtype).cast(dtype)

        table = Tensor._of(structured.tabulate(shape, dtype, inputs, element), shape, dtype)
        return table if self.loops[value] else table[(0,) * rank]

    def add(self, value: mlir.Value, gradient: Any) -> None:
        (super().add if value in self.loops else self.outer.add)(value, gradient)

    def add_at(self, op: mlir.Operation, gradient: Any) -> None:
        """The derivative of a gather."""
        source, *indices = op.operands
        total = self.outer.total(source)
        position = operands.as_array(np.int64(0))
        for index, stride in zip(indices, symbolic.row_major_strides(total._shape), strict=True):
            position = position + self.primal(index).astype(I64, copy=False) * from_index(stride)
        positions, updates = map(operands.as_array, np.broadcast_arrays(position, gradient))
        total._cell.scatter(total._view, positions._tensor(), updates._tensor(), "add")


@rule("linalg.generic", "linalg.matmul", "linalg.fill")
def _structured(sweep: Sweep, op: mlir.Operation, *gradients: Any) -> None:
    body = Body(sweep, op)
    nest = body.nest
    outputs = [[x for x in dims if x is not None] for dims in nest.dims[nest.input_count :]]
    if not gradients or any(len(loops) != len(set(loops)) for loops in outputs):
        raise refusal(op, "this mb.generic")
    spread = list(map(body.spread, gradients, nest.dims[nest.input_count :]))
    if nest.reduced:
        _reduction(body, *spread)
    else:
        for value, gradient in zip(nest.yielded, spread, strict=True):
            if len(spread) > 1 or not _contracted(body, value, gradient):
                body.add(value, gradient)
    body.run(nest.body)
    for operand, argument, dims in zip(op.operands, nest.block.arguments, nest.dims, strict=True):
        if (gradient := body.take(argument)) is not None:
            sweep.add(operand, _on_diagonals(body.gathered(gradient, dims), dims))


def _on_diagonals(gradient: Any, dims: Loops) -> Any:
    """An operand that has one loop on two axes is read only where they are equal."""
    for axis, loop in enumerate(dims if np.ndim(gradient) else ()):
        if loop is not None and (first := dims.index(loop)) != axis:
            at = dispatch.call(np.indices, gradient.shape, sparse=True)
            gradient = np.where(at[first] == at[axis], gradient, 0)
    return gradient


def _reduction(body: Body, gradient: Any, *others: Any) -> None:
    nest = body.nest
    if (combiner := nest.combiner()) is None:
        raise refusal(body.op, "a reduction other than a sum, a product or an extreme")
    (name, term), total, axes = combiner, nest.block.arguments[-1], tuple(nest.reduced)
    if name in ("arith.addf", "complex.add"):
        body.add(total, gradient)
        if not _contracted(body, term, gradient):
            body.add(term, body.everywhere(gradient))
        return
    terms, start = body.everywhere(body.primal(term)), body.primal(total)
    if name in ("arith.mulf", "complex.mul"):
        body.add(term, times(gradient, start * products_of_others(terms, axes)))
        if total in body.active:
            body.add(total, times(gradient, terms.prod(axes, keepdims=True)))
        return
    extreme = body.result(0, nest.dims[-1])  # which shares its gradient among all that equal it
    count = (terms == extreme).sum(axes, dtypes.widened(gradient.dtype), keepdims=True)
    share = gradient / (count + (start == extreme) if total in body.active else count)
    body.add(term, np.where(terms == extreme, share, 0))
    if total in body.active:
        body.add(total, np.where(start == extreme, share, 0))


def _contracted(body: Body, term: mlir.Value, gradient: Any) -> bool:
    """If `term` is a product of two arrays, gives each its gradient as one such product."""
    op, every = mlir.producer(term), body.moving(range(body.nest.rank))
    if op is None or op.name not in ("arith.mulf", "complex.mul") or term in body.marks:
        return False
    if any(not body.loops.get(x) for x in op.operands) or len(body.loops[term]) != len(every):
        return False
    if not body.nest.reduced and any(len(body.loops[x]) == len(every) for x in op.operands):
        return False  # it is pointwise, and no outer product
    kept = body.moving(body.nest.dims[-1])
    # In `x @ w`, the gradient of `w` comes first, so `x` is freed before its own needs room.
    for factor, other in zip(list(op.operands)[::-1], op.operands, strict=True):
        if factor not in body.active:
            continue
        if {*kept, *body.loops[other]} <= {*body.loops[factor]}:  # nothing is summed
            body.add(factor, gradient * body.primal(other))
            continue
        loops = [x for x in body.loops[factor] if x in (*kept, *body.loops[other])]
        pairs = [(gradient, kept), (body.primal(other), body.loops[other])]
        pairs.sort(key=lambda pair: not set(loops[:1]) <= set(pair[1]))  # rows first, as in a @ b
        left, right, output = (
            "".join(string.ascii_letters[loop] for loop in x)
            for x in (pairs[0][1], pairs[1][1], loops)
        )
        product = np.einsum(f"{left},{right}->{output}", *(body.gathered(*x) for x in pairs))
        body.add(factor, body.spread(product, loops))
    return True
