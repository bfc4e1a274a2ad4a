"""`if`, and the expressions that choose: `a if c else b`, `and`, `or` and `not`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import ShapeError, UnsupportedError
from ...ir import trace
from ...ir.dtypes import BOOL
from ...ir.registers import Reg
from ..core import dispatch, hooks, operands
from ..core.values import Array, Scalar, Value, Vector, describe, from_index
from . import attempts, joins, moves, raising, successors
from .choices import Lost
from .joins import Block, Join, Variable
from .lists import TracedList
from .sequences import Entries
from .tables import TracedTable


def to_condition(value: Any) -> Reg:
    value = operands.as_operand(value)
    if isinstance(value, Array | Vector):
        if any(isinstance(size, int) and size != 1 for size in value._shape):
            fix = "Use .any() or .all(), or np.where to choose element by element."
            raise ShapeError(f"a condition must be one value, not {describe(value)}", fix=fix)
        value = np.any(value.reshape(()) if isinstance(value, Array) else value)
    return operands.to_reg(value, BOOL)


def truth(value: Any, has_try: bool = False) -> Any:
    """`bool(value)`: Python's own where the trace is to decide it, and otherwise a traced one."""
    name = "__bool__" if hasattr(type(value), "__bool__") else "__len__"
    if method := hooks.protocol(value, name):
        value = method(value)
    value = value.table() if isinstance(value, Entries) else value
    if isinstance(value, TracedTable):
        value = from_index(value.alive.length) > value.removed[0]
    if isinstance(value, TracedList):
        value = from_index(value.length) > 0
    if isinstance(value, dispatch.Overriding):
        value = value._condition()
    if not isinstance(value, Value):
        return bool(value)
    if (proved := getattr(value, "holds", None)) is not None:
        return proved
    is_bool = isinstance(value, Scalar) and value._weak and value.dtype == BOOL
    condition = value if is_bool else Scalar(to_condition(value), weak=True)
    origin = trace.current().origin(condition.value)
    if origin == "constant" or (origin == "argument" and attempts.unroll_limit(has_try)):
        return bool(condition)
    return condition


def negation(value: Any) -> Any:
    condition = truth(value)
    return Scalar(~condition._reg, weak=True) if isinstance(condition, Scalar) else not condition


def require_statements(what: str) -> None:
    state = trace.current()
    if any(region.kind == "mb.generic" for region in state.region.inside(state.root)):
        raise UnsupportedError(f"{what} cannot be in the body of mb.generic", fix="Use np.where.")


def branch(
    condition: Any,
    then: Block,
    otherwise: Block,
    live: Sequence[Variable] = (),
    assigned: Sequence[Variable] = (),
    name: str = "an if that the data decides",
) -> bool:
    """Traces one block or both. They assign some variables, of which the `live` are read later."""
    if not isinstance(condition, Scalar):
        return bool((then if condition else otherwise)())
    state, shared = trace.current(), joins.paths().shared
    is_knowable = state.origin(condition.value) != "data"
    state.has_guessed |= is_knowable
    restore = joins.saved([*assigned, *shared])
    while True:
        try:
            with attempts.attempt(is_knowable):
                join, before = Join([*live, *shared], strict=is_knowable), joins.edge_counts()
                renamed = _arms(condition, (then, otherwise), restore, join, name)
                ended = join.go_on(before)
                for container, why in renamed:
                    successors.forbid(container, why)
                return ended
        except Exception as error:
            restore()
            if isinstance(error, _StartAgainError):
                continue
            if not is_knowable:
                raise
        return bool((then if condition else otherwise)())


class _StartAgainError(Exception):
    """An arm has rebound part of an object or moved a container, which matters from the start."""


def _arms(
    condition: Scalar, blocks: Sequence[Block], restore: Block, join: Join, name: str
) -> list[tuple[Any, Exception]]:
    """Returns the containers that either has renamed, which the other could still use."""
    require_statements("a branch")
    renamed, count = [], successors.count()
    entries, began = len(joins.entries()), next(trace.clock)
    outside, op = trace.current().region, trace.create("scf.if", [condition.value], [], 2)

    def arrive() -> None:
        if len(joins.entries(outside)) == entries:
            join.arrive()

    with trace.nested("mb.if_", op, name):
        for number, block in enumerate(blocks):
            restore()
            with trace.new_block(op, region=number), trace.nested("mb.if_", op, name):
                joins.run_region(block, arrive)
                trace.create("scf.yield")
            if len(joins.entries(outside)) != entries or moves.has_moved_since(began):
                raise _StartAgainError
            renamed += successors.pardon(count)
    return renamed


def choose(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`if_true() if condition else if_false()`."""
    condition = truth(condition)
    if not isinstance(condition, Scalar):
        return if_true() if condition else if_false()
    result = joins.variable("the result")
    if branch(condition, lambda: result.set(if_true()), lambda: result.set(if_false()), [result]):
        raise raising.Unreachable
    return result_of(result)


def result_of(variable: Variable) -> Any:
    if isinstance(value := variable.get(), Lost):
        raise value.error
    return value
