"""Builders for MLIR's loops and conditions, shared by the DSL and by back ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from . import mlir, symbolic
from .mlir import ir
from .registers import Reg
from .symbolic import Index, Symbol
from .trace import create, new_block

# Wraps the emission of an op's body. The DSL opens a region there.
Around = Callable[[mlir.Operation], AbstractContextManager[Any]]


def _counter(value: mlir.Value, start: Index, stop: Index) -> Index:
    return Symbol(value, start, stop - 1, "i", "counter").poly


@contextmanager
def loop(
    start: Index,
    stop: Index,
    step: int = 1,
    *,
    parallel: bool = False,
    around: Around = nullcontext,
) -> Iterator[Index]:
    """A counted loop, upwards. Yields the counter."""
    bounds = [symbolic.to_value(bound) for bound in (start, stop, step)]
    if parallel:
        op = create("scf.parallel", [*([bound] for bound in bounds), []], [], 1)
    else:
        op = create("scf.for", bounds, [], 1)
    with around(op), new_block(op, [ir.IndexType.get()]) as (value,):
        yield _counter(value, start, stop)
        create("scf.reduce" if parallel else "scf.yield")


def fold(
    start: Index,
    stop: Index,
    step: int,
    state: Sequence[Reg],
    body: Callable[[Index, list[Reg]], Sequence[Reg]],
) -> list[Reg]:
    """A counted loop that carries `state` in registers, and returns its final value."""
    bounds = [symbolic.to_value(bound) for bound in (start, stop, step)]
    types = [reg.value.type for reg in state]
    op = create("scf.for", [*bounds, *(reg.value for reg in state)], types, 1)

    def regs(values: Sequence[mlir.Value]) -> list[Reg]:
        return [Reg(value, reg.dtype) for value, reg in zip(values, state, strict=True)]

    with new_block(op, [ir.IndexType.get(), *types]) as (counter, *carried):
        updated = body(_counter(counter, start, stop), regs(carried))
        create("scf.yield", [reg.value for reg in updated])
    return regs(list(op.results))


@contextmanager
def when(condition: Reg, *, around: Around = nullcontext) -> Iterator[None]:
    op = create("scf.if", [condition.value], [], 2)
    with around(op), new_block(op):
        yield
        create("scf.yield")


def choose(
    condition: Reg, if_true: Callable[[], Sequence[Reg]], if_false: Callable[[], Sequence[Reg]],
    like: Sequence[Reg],
) -> list[Reg]:  # fmt: skip
    """Runs one of two branches, each of which gives values of the same types as `like`."""
    op = create("scf.if", [condition.value], [reg.value.type for reg in like], 2)
    for region, branch in enumerate((if_true, if_false)):
        with new_block(op, region=region):
            create("scf.yield", [reg.value for reg in branch()])
    return [Reg(value, reg.dtype) for value, reg in zip(op.results, like, strict=True)]


@contextmanager
def while_loop(condition: Callable[[], Reg], *, around: Around = nullcontext) -> Iterator[None]:
    op = create("scf.while", [], [], 2)
    with around(op):
        with new_block(op):
            create("scf.condition", [condition().value])
        with new_block(op, region=1):
            yield
            create("scf.yield")
