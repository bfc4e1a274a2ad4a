"""Reductions that can end early: `any`, `all`, and the first position at which something holds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....fusion.formulas import Apply, Constant, Node, Position, stride_of
from ....fusion.operations import Operation, identity
from ....fusion.stages import Stage
from ....ir import scf, symbolic
from ....ir.dtypes import BOOL
from ....ir.registers import Reg
from ....ir.symbolic import Index, Symbol
from ...llvm.lanes import Lanes, widest, width_for
from ...llvm.pointers import any_lane, stack, variable
from ...llvm.unit import to_i64

# For `any` and `all`, the term after which no other matters.
DECISIVE: dict[Operation | None, bool] = {
    Operation("arith.ori", BOOL, BOOL): True,
    Operation("arith.andi", BOOL, BOOL): False,
}
_CASTS = ("arith.index_cast", "arith.trunci")
_SHORT = 128  # terms; among fewer, a mispredicted exit costs more than it saves


def fold_truths(
    stage: Stage, place: Lanes, stop: Index, step: int, width: int, terms: Callable[[Index], Any]
) -> Reg:
    """Folds only until the result is settled: in each lane, if the lanes hold results."""
    decisive = DECISIVE[stage.combine]
    # LLVM would pack and spread a vector of truths at each step.
    dtype = np.dtype(f"i{widest(stage.roots)}")
    found, done = stack(dtype, width), variable(0)
    found.store(Reg.of(0, dtype, (width,)))

    def goes_on() -> Reg:
        hits = found.load(width)
        is_open = any_lane(hits.eq(0)) if place.axis else ~any_lane(hits.ne(0))
        return is_open & (done[0] < to_i64(stop))

    with scf.while_loop(goes_on):
        hits = terms(symbolic.from_reg(done[0].minimum(to_i64(stop - step)))).eq(decisive)
        found.store(found.load(width) | hits.convert("arith.extsi", dtype))
        done[0] += step
    return found.load(width).ne(0).eq(decisive)


def narrowed(stage: Stage, place: Lanes, stop: Index, step: int) -> tuple[Index, Index]:
    """The part of the last loop, in whole steps up to `stop`, that has to be folded."""
    if symbolic.is_nonnegative(_SHORT - stop) or (test := _sought(stage)) is None:
        return 0, stop
    axis, span, done = stage.axes[-1], max(width_for([test], 4), step), variable(0)

    def misses() -> list[Reg]:
        lanes = place.moved({axis: symbolic.from_reg(done[0])}, axis=axis, count=span)
        return [~any_lane(lanes(test))]

    def goes_on() -> Reg:
        fits = done[0] + span <= to_i64(stop)
        return scf.choose(fits, misses, lambda: [fits], [fits])[0]

    with scf.while_loop(goes_on):
        done[0] += span
    start = symbolic.from_reg(done[0])
    return start, symbolic.minimum(start + span, stop)


def _sought(stage: Stage) -> Node | None:
    """The test in `where(test, positions, largest).min()`, if the positions only rise."""
    choice, combine = stage.value, stage.combine
    if not (isinstance(choice, Apply) and choice.operation.name == "arith.select"):
        return None
    test, position, otherwise = choice.inputs
    while isinstance(position, Apply) and position.operation.name in _CASTS:
        (position,) = position.inputs
    if not (combine and combine.name == "arith.minsi" and isinstance(position, Position)):
        return None
    if not isinstance(otherwise, Constant) or otherwise.number != (largest := identity(combine)):
        return None
    point: dict[Symbol, Index] = {}
    for axis, size in zip(stage.axes, stage.loops, strict=True):
        point[axis] = Symbol(None, 0, symbolic.substitute(size, point) - 1).poly
    index = symbolic.substitute(position.index, point)
    margins = [index, stride_of(position.index, stage.axes[-1])]
    margins += [largest - index] * (choice.dtype.itemsize < 8)  # so that none has wrapped
    return test if all(map(symbolic.is_nonnegative, margins)) else None
