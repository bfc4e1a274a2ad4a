"""`mb.prange`, and its reductions.

A loop with reductions is cut into shares, whose number depends on nothing but the sizes. Each share
has its own totals, and those are combined in order. So the number of threads changes no result.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...errors import TraceError
from ...ir import scf, symbolic, trace
from ...ir.symbolic import Index
from ..arrays import creation
from ..core import operands
from ..core.values import Array, Value, from_index
from . import attempts, branches, joins, loops
from .choices import UNBOUND, Lost
from .joins import Variable
from .loops import Loop, Names
from .real_loops import Traits
from .sequences import Counted

_MOST_SHARES, _FEWEST_SHARES = 256, 8
_PARTIAL_ELEMENTS = 2**20  # in all the shares of an array together, unless that leaves too few
SCALAR_SHARES = ContextVar("shares", default=_MOST_SHARES)  # a GPU wants many more


class Reduction(NamedTuple):
    variable: Variable
    combine: Callable[[Any, Any], Any]
    identity: int | None  # None if combining the initial value again changes nothing


def run(
    items: Counted,
    body: Callable[[Loop, Any], bool | None],
    reductions: Sequence[Reduction],
    private: Sequence[Variable],
    counter: Variable | None,
    traits: Traits,
) -> None:
    """Traces a parallel loop. `private` are the other variables that it assigns.

    Of those, only the `counter` has a value after the loop.
    """
    shared = joins.paths().shared
    values = [variable.get() for variable in shared]
    before = counter and counter.get()
    restore = joins.saved([*private, *(reduction.variable for reduction in reductions)])
    try:
        with attempts.attempt(has_fallback=False):
            if traits.exits:
                raise TraceError("Python's break and return cannot leave mb.prange")
            for variable in private:
                variable.set(UNBOUND)
            if reductions:
                _in_shares(items, body, reductions, traits)
            else:
                with scf.loop(*items.spans[0], parallel=True, around=_around) as position:
                    once = Loop(body, Names(), traits)
                    joins.run_region(lambda: once.over([items.item(position)]), lambda: None)
            for variable, value in zip(shared, values, strict=True):
                if variable.get() is not value:
                    raise race(variable.name)
    except Exception:
        restore()
        raise
    for variable in private:
        variable.set(_lost(variable))
    if counter:
        counter.set(before)
        has_run, last = branches.truth(from_index(items.length) > 0), items.length - 1
        branches.branch(
            has_run, lambda: counter.set(items.nth(last)), lambda: False, [counter], [counter]
        )


def _lost(variable: Variable) -> Lost:
    message = f"{variable.name} is assigned in mb.prange, and read after it or by another iteration"
    return Lost(TraceError(message, fix="Store it in an array, or use a serial loop."))


def race(name: str) -> TraceError:
    return TraceError(
        f"{name} is changed inside mb.prange and read by other iterations, so they would race",
        fix="Use it only in `+=`, `*=`, `min` or `max`, or make the loop serial.",
    )


_around = joins.around("mb.prange", "mb.prange")


def _in_shares(
    items: Counted,
    body: Callable[[Loop, Any], bool | None],
    reductions: Sequence[Reduction],
    traits: Traits,
) -> None:
    state, length = trace.current(), symbolic.relu(items.length)
    outside, variables = state.region, [reduction.variable for reduction in reductions]
    initial = [branches.result_of(variable) for variable in variables]
    each = symbolic.maximum(symbolic.ceildiv(length, min(map(_shares_for, initial))), 1)
    shares = symbolic.ceildiv(length, each)
    partials: list[tuple[Any, bool]] = []

    def share(number: Index) -> bool:
        for reduction, value in zip(reductions, initial, strict=True):
            reduction.variable.set(_starting(value, reduction.identity))
        part = items.part(number * each, symbolic.minimum(number * each + each, length))
        names = Names(variables, variables, variables)
        return Loop(body, names, replace(traits, kind="mb.prange")).over(part)

    def keep(number: Index) -> None:
        for total in map(branches.result_of, variables):
            with trace.revisited(outside, state.region.inside(outside)[0].op):
                shape = (from_index(shares), *map(from_index, getattr(total, "_shape", ())))
                kept = creation.empty(shape, operands.result_type(total))
            kept[from_index(number)] = total
            partials.append((kept, operands.is_weak(total)))

    with scf.loop(0, shares, parallel=True, around=_around) as number:
        joins.run_region(lambda: share(number), lambda: keep(number))
    for reduction, value in zip(reductions, initial, strict=True):
        reduction.variable.set(_combined(reduction, value, *partials.pop(0)) if partials else value)


def _combined(reduction: Reduction, initial: Any, partials: Array, weak: bool) -> Any:
    def step(total: Any, part: Any) -> Any:
        return reduction.combine(total, part.item() if weak else part)

    return loops.fold(partials, initial, step, kind="mb.prange")


def _shares_for(initial: Any) -> int:
    sizes = getattr(initial, "_shape", ())
    if not sizes:
        return SCALAR_SHARES.get()
    if not all(isinstance(size, int) for size in sizes):
        return _FEWEST_SHARES
    return max(_FEWEST_SHARES, min(_MOST_SHARES, _PARTIAL_ELEMENTS // max(math.prod(sizes), 1)))


def _starting(initial: Any, identity: int | None) -> Any:
    """What a share's total starts as. It has the type of `initial`."""
    if isinstance(initial, Array | np.ndarray):
        return creation.copy(initial) if identity is None else creation.full_like(initial, identity)
    if identity is None:
        return initial
    if operands.is_weak(initial):
        return operands.python_type(initial)(identity)
    if not isinstance(initial, Value | np.generic):
        raise race(f"a {type(initial).__name__}")
    return initial.dtype.type(identity)
