"""Computes a traced value during the trace, when it does not depend on the data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import Where, user_line
from ...ir import effects, mlir
from ...ir.mlir import ir
from ...ir.trace import Origin
from .machine import Machine


class Folder:
    """Evaluates values from constants and from the `given` arguments, noting those it `used`."""

    def __init__(self, given: Mapping[mlir.Value, Any]) -> None:
        self.used: dict[mlir.Value, Where] = {}  # each with the line that first needed it
        self._given = given
        self._machine = Machine({}, {})
        self._unknown: set[mlir.Value] = set()

    def __call__(self, value: mlir.Value) -> Any:
        if (found := self._needs(value)) is None:
            return None
        ops, arguments = found
        self.used |= {x: user_line() for x in arguments if x not in self.used}
        known = self._machine.values
        known.update({x: self._machine.signless(np.asarray(self._given[x]))[()] for x in arguments})
        with np.errstate(all="ignore"):
            self._machine.execute(ops)
        return known[value]

    def origin(self, value: mlir.Value) -> Origin:
        """What `value` depends on. An argument that has been used is a constant from then on."""
        found = self._needs(value)
        return "data" if found is None else "argument" if found[1] else "constant"

    def _needs(self, value: mlir.Value) -> tuple[list[Any], set[mlir.Value]] | None:
        """The ops that compute `value`, in order, and the arguments not used so far."""
        known, ops, seen = self._machine.values, list[Any](), set[mlir.Value]()
        path = [(value, iter([value]))]  # each value, and its inputs that are still to visit
        while path:
            needed = next(path[-1][1], None)
            if needed is None:
                ops.append(mlir.producer(path.pop()[0]))
            elif needed not in known and needed not in seen:
                seen.add(needed)
                if needed not in self._given:
                    if (op := self._pure_producer(needed)) is None:
                        self._unknown.update(waiting for waiting, _ in path)
                        return None
                    path.append((needed, iter(mlir.free_values(op))))
        return ops[:-1], seen & self._given.keys()

    def _pure_producer(self, value: mlir.Value) -> mlir.Operation | None:
        op = None if value in self._unknown else mlir.producer(value)
        if op is None or not effects.is_pure(op) or op.name == "linalg.index":
            return None
        if "mb.variable" in op.attributes:  # a constant in its place would have no gradient
            return None
        return None if any(isinstance(x.type, ir.MemRefType) for x in mlir.free_values(op)) else op
