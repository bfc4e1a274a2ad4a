"""Reads a function's `index` values as polynomials, in which each loop counts from 0 by ones."""

from typing import NamedTuple

from ...ir import mlir, symbolic
from ...ir.mlir import ir
from ...ir.symbolic import Index, Symbol

_MOST_TERMS = 16


class Count(NamedTuple):
    """A loop whose counter is `start + step * trip`."""

    start: Index
    step: int
    trips: Index
    trip: Symbol


def is_counted(op: mlir.Operation) -> bool:
    """Whether `op` is a loop with one counter, which carries nothing."""
    is_loop = op.name in ("scf.for", "scf.parallel") and len(op.operands) == 3
    return is_loop and isinstance(op.operands[0].type, ir.IndexType)


class Indices:
    def __init__(self) -> None:
        self._known: dict[mlir.Value, Index] = {}
        self._counts: dict[mlir.Operation, Count | None] = {}

    def __call__(self, value: mlir.Value | int) -> Index:
        if isinstance(value, int):
            return value
        if value not in self._known:
            index = self._read(value)
            is_large = not isinstance(index, int) and len(index.terms) > _MOST_TERMS
            self._known[value] = Symbol(value).poly if is_large else index
        return self._known[value]

    def _read(self, value: mlir.Value) -> Index:
        op = mlir.producer(value)
        if op is None:
            count = self.count(value.owner.owner.operation)
            if count is not None:
                return count.start + (0 if count.trips == 1 else count.step * count.trip.poly)
        elif op.name == "arith.constant":
            return int(mlir.attribute(op, "value"))
        elif op.name in symbolic.INDEX_OPS:
            return symbolic.INDEX_OPS[op.name](*map(self, op.operands))
        return Symbol(value).poly

    def count(self, loop: mlir.Operation) -> Count | None:
        if loop not in self._counts:
            self._counts[loop] = None
            if is_counted(loop) and isinstance(step := self(loop.operands[2]), int) and step > 0:
                start, stop = self(loop.operands[0]), self(loop.operands[1])
                trips = symbolic.ceildiv(stop - start, step)
                self._counts[loop] = Count(start, step, trips, Symbol(low=0, high=trips - 1))
        return self._counts[loop]
