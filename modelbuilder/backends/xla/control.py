"""Rules for loops, conditions, calls, checks and printing.

The buffers that a region writes, and the fault, are carried through it as values.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...errors import UnsupportedError
from ...ir import dtypes, effects, mlir, nests, routines
from ...ir.mlir import ir
from .buffers import contents
from .replay import (
    CertainFailure,
    Fault,
    Replay,
    UnknownSizeError,
    is_traced,
    rule,
    static,
    to_host,
)

State = tuple[list[Any], list[Any], Fault]  # the op's own values, its buffers' contents, the fault


class _Carrier:
    """Moves what the regions of `op` can change between the replay and JAX's control flow."""

    def __init__(self, replay: Replay, op: mlir.Operation) -> None:
        if any(isinstance(result.type, ir.MemRefType) for result in op.results):
            message = f"{op.name} cannot yield a memref on XLA"
            raise UnsupportedError(message, where=mlir.where(op))
        written = effects.written_buffers(op)
        used = (x for x in mlir.free_values(op) if effects.root_buffer(x) in written)
        self._replay = replay
        self._keys = list(dict.fromkeys(replay.values[x].allocation for x in used))

    def save(self, values: Sequence[Any]) -> State:
        return list(values), [self._replay.memory[key] for key in self._keys], self._replay.fault

    def restore(self, state: State) -> list[Any]:
        values, held, self._replay.fault = state
        self._replay.memory.update(zip(self._keys, held, strict=True))
        return values

    def step(self, state: State, body: Callable[[list[Any]], Sequence[Any]]) -> State:
        """The state after `body`. Where that is sure to fail, the values stay as they were."""
        values = self.restore(state)
        try:
            return self.save(body(values))
        except CertainFailure:
            return self.save(values)


def loop(
    replay: Replay,
    op: mlir.Operation,
    bounds: Sequence[Any],
    values: Sequence[Any],
    body: Callable[[Any, list[Any]], Sequence[Any]],
) -> list[Any]:
    """Repeats `body(counter, values)`, a part of `op`, over `range(*bounds)`."""
    carrier, (start, stop, step) = _Carrier(replay, op), bounds
    is_static = not any(map(is_traced, bounds))
    if is_static:
        count: Any = len(range(*bounds))  # so that JAX makes a scan, which has a transpose
        if not count:
            return list(values)
    else:  # after a failed check, the bounds may be anything
        count = jnp.where(replay.fault.site < 0, (stop - start + step - 1) // step, 0)

    def iterate(number: Any, state: State) -> State:
        counter = start + lax.convert_element_type(number, start.dtype) * step
        return carrier.step(state, lambda carried: body(counter, carried))

    first = carrier.save(values)
    try:
        return carrier.restore(lax.fori_loop(0, count, iterate, first))
    except UnknownSizeError:
        if not is_static:
            raise
    carried = carrier.restore(first)
    for counter in range(*bounds):
        carried = list(body(start.dtype.type(counter), carried))
    return carried


@rule("scf.for")
def _for(replay: Replay, op: mlir.Operation, *operands: Any) -> list[Any]:
    block = mlir.body(op)
    return loop(replay, op, operands[:3], operands[3:], lambda i, xs: replay.run(block, [i, *xs]))


@rule("scf.parallel")
def _parallel(replay: Replay, op: mlir.Operation, *bounds: Any) -> list[Any]:
    nests.require_no_results(op)
    rank = len(bounds) // 3

    def nest(point: list[Any]) -> list[Any]:
        if len(point) == rank:
            return replay.run(mlir.body(op), point)
        return loop(replay, op, bounds[len(point) :: rank], [], lambda i, _: nest([*point, i]))

    return nest([])


def _placeholders(values: Sequence[mlir.Value]) -> list[Any]:
    """What a region that is sure to fail yields. A dynamic size is taken to be 0."""
    types = [value.type for value in values]
    shapes = [[max(size, 0) for size in getattr(type_, "shape", [])] for type_ in types]
    return [np.zeros(shape, dtypes.dtype_of(t)) for shape, t in zip(shapes, types, strict=True)]


@rule("scf.if")
def _if(replay: Replay, op: mlir.Operation, condition: Any) -> list[Any]:
    def run(region: int) -> list[Any]:
        blocks = op.regions[region].blocks
        return replay.run(blocks[0]) if len(blocks) else []

    if not is_traced(condition):
        return run(0 if condition else 1)
    carrier = _Carrier(replay, op)
    state = carrier.save(_placeholders(op.results))
    return carrier.restore(
        lax.cond(
            condition,
            lambda: carrier.step(state, lambda _: run(0)),
            lambda: carrier.step(state, lambda _: run(1)),
        )
    )


@rule("scf.while")
def _while(replay: Replay, op: mlir.Operation, *operands: Any) -> list[Any]:
    # JAX's condition cannot write, so ours runs before the loop and at the end of its body.
    carrier, before, after = _Carrier(replay, op), mlir.body(op), mlir.body(op, 1)

    def iterate(passed: list[Any]) -> list[Any]:
        return replay.run(before, replay.run(after, passed[1:]))

    final = lax.while_loop(
        lambda state: state[0][0] & (state[2].site < 0),
        lambda state: carrier.step(state, iterate),
        carrier.save(replay.run(before, operands)),
    )
    return carrier.restore(final)[1:]


@rule("func.call")
def _call(replay: Replay, op: mlir.Operation, *operands: Any) -> list[Any]:
    callee = effects.callee_of(op)
    if not effects.has_body(callee):
        raise UnsupportedError(
            f"an XLA program cannot call the C function '{mlir.attribute(op, 'callee')}'",
            fix="Use the cpu back end.",
            where=mlir.where(op),
        )
    return replay.call(callee, operands)


@rule(*routines.CHECKS)
def _check(replay: Replay, op: mlir.Operation, ok: Any, *values: Any) -> list[Any]:
    if not is_traced(ok) and ok:
        return []
    padded = jnp.array([*values, *[0] * (routines.MAX_CHECK_VALUES - len(values))], np.int64)
    fault = replay.fault
    stays = jnp.logical_or(ok, fault.site >= 0)
    replay.fault = Fault(
        jnp.where(stays, fault.site, np.int32(replay.site_of(op))),
        jnp.where(stays, fault.values, padded),
    )
    if not is_traced(ok) and not any(map(is_traced, values)):
        raise CertainFailure(routines.check_failure(op, static(op, values)))
    return []


@rule("mb.print")
def _print(replay: Replay, op: mlir.Operation, *values: Any) -> list[Any]:
    options = mlir.attribute(op, "format"), mlir.attribute(op, "dtypes")

    def write(site: Any, *arrays: Any) -> None:
        if site < 0:
            sys.stdout.write(routines.printed_line(*options, arrays))

    shown = map(contents, values)
    to_host(write, [replay.fault.site, *shown], ordered=True)
    return []
