"""The loop that walks a block, and the table of rules that it consults.

Integers are held as signed NumPy values, like MLIR's signless ones. Tensors and vectors are never
changed in place, so they may be views of each other.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import BoundsError, UnsupportedError
from ...ir import dtypes, mlir, routines
from ...ir.walking import RuleTable, rule_for, steps_of

CustomRule = Callable[..., Sequence[Any]]  # (op, *operands) -> results
RULES = RuleTable()  # (machine, op, *operands) -> results
rule = RULES.register


class _Step(NamedTuple):
    rule: Callable[..., Sequence[Any]]
    op: mlir.Operation
    operands: list[mlir.Value]
    results: list[mlir.Value]


class Machine:
    """The state of one run."""

    tables: Sequence[RuleTable] = (RULES,)

    def __init__(self, custom_rules: Mapping[str, CustomRule], symbols: Mapping[str, Any]) -> None:
        self.custom_rules, self.symbols = custom_rules, symbols
        self.values: dict[mlir.Value, Any] = {}
        self.indices: Sequence[Any] = ()  # of the enclosing linalg op
        self._blocks: dict[mlir.Block, tuple[list[mlir.Value], list[_Step], list[mlir.Value]]] = {}
        self._memo: dict[mlir.Operation, Any] = {}

    @staticmethod
    def signless(array: Any) -> Any:
        return array.view(dtypes.signless(array.dtype))

    def once(self, op: mlir.Operation, read: Callable[[mlir.Operation], Any]) -> Any:
        """`read(op)`, remembered, since reading IR is slower than most rules."""
        if op not in self._memo:
            self._memo[op] = read(op)
        return self._memo[op]

    def _step(self, op: mlir.Operation) -> _Step:
        name = routines.rule_name(op)
        found = rule_for(op, *self.tables)
        if custom := self.custom_rules.get(name):
            view = mlir.with_accessors(op)
            found = lambda machine, op, *operands: custom(view, *operands)  # noqa: E731
        if found is None:
            fix = f"Give one as custom_rules={{{name!r}: lambda op, *operands: [results]}}."
            raise UnsupportedError(
                f"the interpreter has no rule for {name}", fix=fix, where=mlir.where(op)
            )
        return _Step(found, op, list(op.operands), list(op.results))

    def _perform(self, steps: Sequence[_Step]) -> None:
        values = self.values
        for found, op, operands, results in steps:
            computed = found(self, op, *[values[operand] for operand in operands])
            values.update(zip(results, computed, strict=True))

    def execute(self, ops: Sequence[mlir.Operation]) -> None:
        self._perform([self._step(op) for op in ops])

    def run(self, block: mlir.Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Runs a block, and returns the operands of its terminator."""
        if block not in self._blocks:
            ops, end = steps_of(block)
            self._blocks[block] = (
                list(block.arguments),
                list(map(self._step, ops)),
                list(end.operands),
            )
        parameters, steps, yielded = self._blocks[block]
        self.values.update(zip(parameters, arguments, strict=False))
        self._perform(steps)
        return [self.values[value] for value in yielded]

    def call(
        self, function: mlir.Operation, arguments: Sequence[Any], operands: Sequence[Any] = ()
    ) -> list[Any]:
        """Memory that the function has replaced by more is replaced in the caller's `operands`."""
        caller, self.values = self.values, {}
        try:
            results = self.run(mlir.body(function), arguments)
            for operand, parameter in zip(operands, mlir.body(function).arguments, strict=False):
                caller[operand] = self.values[parameter]
            return results
        finally:
            self.values = caller


def require_inside(op: mlir.Operation, shape: Sequence[int], *corners: Sequence[Any]) -> None:
    """Raises unless each corner is in an array of `shape`. NumPy would wrap, or clip a slice."""
    for corner in corners:
        for axis, (index, size) in enumerate(zip(corner, shape, strict=False)):
            is_array = isinstance(index, np.ndarray)
            low, high = (index.min(), index.max()) if is_array else (index, index)
            if low < 0 or high >= size:
                outside = low if low < 0 else high
                message = f"index {outside} is out of bounds for axis {axis} with size {size}"
                raise BoundsError(message, where=mlir.where(op))
