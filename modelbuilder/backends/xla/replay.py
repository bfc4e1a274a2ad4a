"""The loop that replays a block under a JAX trace, and the table of rules that it consults.

Integers are held as signed values, like MLIR's signless ones. Those that follow from shapes and
constants stay NumPy scalars, so that a dynamic size in the module is a static one to XLA.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import ModelBuilderError, UnsupportedError
from ...ir import mlir, routines
from ...ir.walking import RuleTable, rule_for, steps_of
from ..interpreter import machine

Rules = Mapping[str, Callable[..., Sequence[Any]]]

# The interpreter's rules for these use only methods that JAX's arrays have too.
_SHARED = (
    "arith.constant", "complex.constant", "arith.cmpi", "arith.cmpf", "linalg.index",
    "tensor.cast", "memref.cast", "memref.dealloc", "vector.type_cast",
    "vector.shape_cast", "vector.transpose", "vector.extract_strided_slice",
)  # fmt: skip
# (replay, op, *operands) -> results
RULES = RuleTable({name: machine.RULES[name] for name in _SHARED})
rule = RULES.register
_MAX_OPS = 100_000


class UnknownSizeError(UnsupportedError):
    """A size is traced. Unrolling a loop, or specialising on an argument, may make it known."""


class CertainFailure(Exception):  # noqa: N818
    """A check fails whenever it is reached, so the ops after it need not even make sense."""

    def __init__(self, error: ModelBuilderError) -> None:
        self.error = error


class Fault(NamedTuple):
    """The first check that failed: its number, or -1, and the values for its message."""

    site: Any
    values: Any


NO_FAULT = Fault(np.int32(-1), np.zeros(routines.MAX_CHECK_VALUES, np.int64))


class Replay:
    """The state of one trace."""

    def __init__(self, rules: Rules, sites: dict[mlir.Operation, int], precision: str) -> None:
        self.precision = precision  # of the factors of a matrix product
        self.rules, self._sites = rules, sites
        self.values: dict[mlir.Value, Any] = {}
        self.memory: dict[object, Any] = {}  # what each allocation holds now
        self.fault = NO_FAULT
        self.indices: Sequence[Any] = ()  # of the enclosing linalg op
        self.callers: tuple[mlir.Operation, ...] = ()
        self._folder = machine.Machine({}, {})
        self.once = self._folder.once
        self._count = 0

    def site_of(self, check: mlir.Operation) -> int:
        """A number for a check, which all replays of one module agree on."""
        return self._sites.setdefault(check, len(self._sites))

    def execute(self, ops: Sequence[mlir.Operation]) -> None:
        for op in ops:
            operands = [self.values[operand] for operand in op.operands]
            self.values.update(zip(op.results, self._apply(op, operands), strict=True))

    def _apply(self, op: mlir.Operation, operands: list[Any]) -> Sequence[Any]:
        name = routines.rule_name(op)
        is_known = all(isinstance(x, np.integer | np.bool) for x in operands)
        if is_known and name.startswith("arith.") and name in machine.RULES:
            with np.errstate(all="ignore"):
                return machine.RULES[name](self._folder, op, *operands)
        if (found := rule_for(op, self.rules)) is None:
            raise UnsupportedError(f"{name} is not supported on XLA", where=mlir.where(op))
        self._count += 1
        if self._count > _MAX_OPS:
            raise UnsupportedError(
                "XLA has to unroll a loop whose slices change in size, and this one is too long",
                fix="Keep the sizes fixed and mask with np.where, or use the cpu back end.",
                where=mlir.where(op),
            )
        return found(self, op, *operands)

    def run(self, block: mlir.Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Replays a block, and returns the operands of its terminator."""
        ops, end = steps_of(block)
        self.values.update(zip(block.arguments, arguments, strict=False))
        self.execute(ops)
        return [self.values[value] for value in end.operands]

    def call(self, function: mlir.Operation, arguments: Sequence[Any]) -> list[Any]:
        if function in self.callers:
            raise UnsupportedError("recursion is not supported on XLA", where=mlir.where(function))
        outer = self.values, self.callers
        self.values, self.callers = {}, (*self.callers, function)
        try:
            return self.run(mlir.body(function), arguments)
        finally:
            self.values, self.callers = outer


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.Array)


def static(op: mlir.Operation, sizes: Sequence[Any]) -> tuple[int, ...]:
    """`sizes` as Python integers, which XLA's shapes must be."""
    if any(map(is_traced, sizes)):
        raise UnknownSizeError(
            "XLA needs static shapes, but this size depends on the data",
            fix="Keep the size fixed and mask with np.where, or loop over the elements.",
            where=mlir.where(op),
        )
    return tuple(map(int, sizes))


def to_host(function: Callable[..., None], values: Sequence[Any], ordered: bool = False) -> None:
    """Calls `function` with NumPy arrays when the program runs."""
    # As bytes, because JAX would narrow 64-bit values on the thread that runs the callback.
    types = [(np.shape(x), x.dtype) for x in values]

    def receive(*parts: Any) -> None:
        pairs = zip(parts, types, strict=True)
        function(*(np.asarray(x).view(dtype).reshape(shape) for x, (shape, dtype) in pairs))

    def bytes_of(x: Any) -> Any:
        x = jnp.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
        return jnp.ravel(jax.lax.stop_gradient(x)).view(np.uint8)

    jax.debug.callback(receive, *map(bytes_of, values), ordered=ordered)
