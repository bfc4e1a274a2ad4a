"""The derivatives of `mb.vector`'s ops. The gradient of a vector is an array."""

import string
from collections.abc import Callable
from typing import Any

import numpy as np

from ....ir import mlir, nests, symbolic
from ....ir.combiners import COMBINERS
from ..sweep import Sweep, rule
from .arrays import accumulate, cleared, place_of
from .functions import gradients_of


def _window(sweep: Sweep, array: Any, indices: Any, lanes: Any) -> tuple[Any, Any]:
    """The part of `array` that a transfer reaches, and the lanes that are inside it."""
    starts, view, inside = list(map(sweep.forward.index, indices)), array._view, lanes._view
    for start in starts[: array.ndim - lanes.ndim]:
        view = view.indexed(0, start)
    for axis, start in enumerate(starts[array.ndim - lanes.ndim :]):
        count = symbolic.relu(symbolic.minimum(lanes._shape[axis], view.shape[axis] - start))
        view, inside = view.sliced(axis, start, count), inside.sliced(axis, 0, count)
    return array._viewed(view), lanes._viewed(inside)


@rule("vector.transfer_read")
def _load(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    source, *indices, padding = op.operands
    part, inside = _window(sweep, place_of(sweep, source), indices, gradient)
    accumulate(part, cleared(inside))
    sweep.add(padding, gradient)


@rule("vector.transfer_write")
def _store(sweep: Sweep, op: mlir.Operation, *gradients: Any) -> None:
    vector, target, *indices = op.operands
    rest = gradients[0] if gradients else place_of(sweep, target)
    part, inside = _window(sweep, rest, indices, sweep.total(vector))
    accumulate(inside, cleared(part))
    if gradients:
        sweep.add(target, rest)


def _like(name: str) -> Callable[[Callable[..., Any]], None]:
    """The rule for an op that does what a function of `(op, *operands)` does on arrays."""

    def register(function: Callable[..., Any]) -> None:
        @rule(name)
        def apply(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
            found = gradients_of(function, gradient, op, *map(sweep.primal, op.operands))
            for operand, one in zip(op.operands, found[1:], strict=True):
                sweep.add(operand, one)

    return register


@_like("vector.transpose")
def _transpose(op: mlir.Operation, x: Any) -> Any:
    return x.transpose(mlir.attribute(op, "permutation"))


@_like("vector.extract")
def _extract(op: mlir.Operation, x: Any, *dynamic: Any) -> Any:
    return x[nests.merged(mlir.attribute(op, "static_position"), iter(dynamic))]


@_like("vector.extract_strided_slice")
def _slice(op: mlir.Operation, x: Any) -> Any:
    spans = zip(mlir.attribute(op, "offsets"), mlir.attribute(op, "sizes"), strict=True)
    return x[tuple(slice(start, start + size) for start, size in spans)]


@_like("vector.multi_reduction")
def _reduce(op: mlir.Operation, x: Any, start: Any) -> Any:
    ufunc = COMBINERS[nests.vector_combiner(op)].ufunc
    return ufunc(start, ufunc.reduce(x, tuple(mlir.attribute(op, "reduction_dims"))))


@_like("vector.contract")
def _contract(op: mlir.Operation, a: Any, b: Any, start: Any) -> Any:
    left, right, output = (
        "".join(string.ascii_letters[x.position] for x in one.results)
        for one in mlir.attribute(op, "indexing_maps")
    )
    return start + np.einsum(f"{left},{right}->{output}", a, b)
