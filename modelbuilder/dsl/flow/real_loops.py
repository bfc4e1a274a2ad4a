"""The ops of a loop: an `scf.for` if nothing can leave it early, and otherwise an `scf.while`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ...ir import scf, symbolic, trace
from ...ir.dtypes import BOOL, I64
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ..core import operands
from ..core.values import Scalar, from_index
from . import branches, joins
from .carriers import Held, Number
from .headers import Header
from .joins import Variable
from .sequences import Counted


@dataclass(frozen=True)
class Traits:
    """What a loop's text shows."""

    exits: bool = False  # it has a `break` or a `return`
    nests: bool = False  # it has a loop inside
    has_try: bool = False
    is_plain: bool = False  # the variables that it reads are not traced
    is_eager: bool = False  # a comprehension, whose result is better left to Python
    is_endless: bool = False  # `while True`
    kind: str = ""  # "mb.range" and the like, for a loop that must be real


@dataclass
class RealLoop:
    """Goes through `items`, or without them repeats while `more` holds.

    If arrays swap names, its body has several iterations, after which they are back in place.
    """

    header: Header
    items: Counted | None
    more: Variable
    traits: Traits
    iteration: Callable[[Any], bool]
    leave_unless: Callable[[Any], bool]

    def would_end_early(self) -> bool:
        """Whether the loop is known to stop partway through its last body."""
        length = self.items and self.items.length
        return isinstance(length, int) and length % self.header.period > 0

    def _is_even(self) -> bool:
        is_static = self.items is not None and isinstance(self.items.length, int)
        return self.header.period == 1 or (is_static and not self.would_end_early())

    def emit(self) -> bool:
        """Returns whether no path goes on after the loop."""
        branches.require_statements("a loop")
        header, items, before = self.header, self.items, joins.edge_counts()
        around = joins.around("loop", self.traits.kind or "a loop that the program runs")
        has_run = isinstance(items.length, int) if items else self.more.get() is True
        spans = items.spans if items else ()
        if items and header.period > 1:
            spans = ((0, symbolic.ceildiv(symbolic.relu(items.length), header.period)),)
        header.enter()
        if spans and self._is_even() and not self.traits.exits:
            with ExitStack() as stack:
                self._body([stack.enter_context(scf.loop(*x, around=around)) for x in spans])
        else:
            self._while(items and Counted(spans, lambda *position: position), around, before)
        header.settle()
        if self.traits.is_endless:
            return True
        header.leave(has_run)
        joins.guard(before)
        return False

    def _body(self, position: Sequence[Index]) -> None:
        joins.run_region(lambda: self._iterations(position), self.header.go_back)

    def _iterations(self, position: Sequence[Index]) -> bool:
        items, period = self.items, self.header.period
        self.header.begin()
        if period == 1:
            return self.iteration(items and items.item(*position))
        for turn in range(period):
            number = position[0] * period + turn if items else 0
            more = from_index(items.length - number) > 0 if items else self.more.get()
            if turn and not self._is_even() and self.leave_unless(more):
                return True
            if self.iteration(items and items.nth(number)):
                return True
        return False

    def _while(self, positions: Counted | None, around: scf.Around, before: Sequence[int]) -> None:
        counter = Number(I64, weak=True, low=0, zeroed=True)
        if positions:
            counter.allocate()
        op = trace.create("scf.while", [], [], 2)
        with around(op):
            with trace.new_block(op, region=1):
                self._body(_stepped(counter, positions) if positions else ())
                trace.create("scf.yield")
            with trace.new_block(op, region=0):
                if positions:
                    more: Reg = counter.load()._reg < symbolic.to_reg(positions.length)
                else:
                    holds = self.traits.is_endless or self.header.carrier(self.more).load()
                    more = operands.to_reg(holds, BOOL)
                jumped = joins.has_jumped(before)
                trace.create("scf.condition", [(more if jumped is None else more & ~jumped).value])


def _stepped(counter: Number, positions: Counted) -> Sequence[Index]:
    """This iteration's position. The counter steps at once, so that no jump can hide that."""
    number = counter.load()._reg
    counter.store(Held(Scalar((number + 1).cast(I64))))
    return positions.nth(
        symbolic.Symbol(number.value, 0, positions.length - 1, "i", "counter").poly
    )
