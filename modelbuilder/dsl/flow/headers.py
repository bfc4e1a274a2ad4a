"""What a loop carries from one iteration to the next.

The body must be traced before its types are known. So the first trace takes them from the values on
entry, and is thrown away if the body ends with wider ones.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ...ir import trace
from ...ir.mlir import ir
from ..core.layouts import Alias, SharingError
from ..core.values import Array
from . import carriers, joins, moves, renames
from .carriers import Carrier, Copy, Held, Same
from .choices import UNBOUND, Lost, Maybe
from .joins import Edge, Variable
from .planning import MismatchError, Planner


class _UnsettledError(Exception):
    """The header has learnt something, and the loop must be traced again."""


class Header:
    """The carriers of one loop's variables. Those that are `moving` are assigned in its own text.

    If it `may_lose` a value that it cannot carry, only reading that raises.
    """

    def __init__(
        self,
        moving: Sequence[Variable],
        others: Sequence[Variable],
        may_resize: bool,
        may_lose: bool,
    ) -> None:
        self._variables, self._moving = [*moving, *others], len(moving)
        self._seen: list[list[Held]] = [[] for _ in self._variables]
        self._may_resize, self._may_lose, self._copies_arrays = may_resize, may_lose, False
        self.period = 1  # the iterations after which arrays that swap names are back in place

    def learns_from(self, error: Exception) -> bool:
        """Whether another trace of the body may go differently."""
        if isinstance(error, SharingError) and not self._copies_arrays:
            self._copies_arrays = True  # then the body no longer reads the arrays on entry
            return True
        return isinstance(error, _UnsettledError)

    def enter(self) -> None:
        """Stores the values on entry, before the loop's op."""
        for entry in (x for x in joins.entries() if x not in self._variables):
            self._variables.append(entry)
            self._seen.append([])
        self._planner = Planner(
            next(trace.clock), self._may_resize, self._copies_arrays, in_loop=True
        )
        self._entry = joins.edge_here(self._variables, self._planner.since)
        self._plan = self._planned()
        self._backs: list[Edge] = []
        leaves = carriers.leaves_of(self._plan)
        self._copies = [leaf for leaf in leaves if isinstance(leaf, Copy)]
        with ir.InsertionPoint(self._entry.mark):
            for leaf in leaves:
                leaf.allocate()
        self._entry.store(self._plan)
        self._entered = [list(copy.sources) for copy in self._copies]
        self._began = next(trace.clock)

    def _planned(self) -> list[Carrier]:
        plan: list[Carrier] = []
        for number, variable in enumerate(self._variables):
            values = [self._entry.values[number], *self._seen[number]]
            try:
                plan.append(self._planner.plan(values, is_moving=number < self._moving))
            except MismatchError as mismatch:
                if not self._may_lose:
                    raise joins.refusal(variable, mismatch) from None
                plan.append(Same(Lost, Lost(joins.refusal(variable, mismatch))))
        return plan

    def carrier(self, variable: Variable) -> Carrier:
        return next(c for v, c in zip(self._variables, self._plan, strict=True) if v is variable)

    def begin(self) -> None:
        """Binds the variables at the start of the body."""
        for copy in self._copies:
            copy.loaded = copy.standing_for_sources(copy.lend())
            copy.loaded._cell.home = self._entry.region
            copy.loaded._cell.read_only = copy.read_only
        for container in carriers.take_names(carriers.leaves_of(self._plan)):
            container.renewed_in = trace.current().region
        joins.bind(self._variables, self._plan)
        for variable in self._variables[: self._moving]:
            # An earlier iteration may have given it a value, whose type is not known yet.
            if (value := variable.get()) is None or value is UNBOUND:
                variable.set(Maybe(None, False, value))

    def go_back(self) -> None:
        self._backs.append(joins.edge_here(self._variables, self._planner.since))

    def settle(self) -> None:
        """Stores the values at the end of the body, if they fit."""
        if any(entry not in self._variables for entry in joins.entries()):
            raise _UnsettledError
        if self.period == 1 and (period := self._rotation()) > 1:
            self.period = period
            raise _UnsettledError
        for edge in self._backs:
            for seen, held in zip(self._seen, edge.values, strict=True):
                seen.append(held)
        if self._planned() != self._plan or moves.has_moved_since(self._began):
            raise _UnsettledError
        self._require_apart()
        for edge in self._backs:
            edge.store(self._plan)
        renames.require_unwritten(self._began, carriers.take_names(carriers.leaves_of(self._plan)))

    def leave(self, has_run: bool) -> None:
        """Binds the variables after the loop."""
        for copy, entered in zip(self._copies, self._entered, strict=True):
            copy.sources = copy.sources[len(entered) if has_run else 0 :] + self._kept(copy)
        for copy in self._copies:
            copy.loaded = None
        joins.bind(self._variables, self._plan)

    def _kept(self, copy: Copy) -> list[Any]:
        """The arrays from before the loop that an iteration may leave in `copy`."""
        group = self._groups[_alias(copy.loaded)] if self._has_stayed(copy) else ()
        pairs = zip(self._copies, self._entered, strict=True)
        return [x for other, entered in pairs if _alias(other.loaded) in group for x in entered]

    def _has_stayed(self, copy: Copy) -> bool:
        homes = {_alias(other.loaded) for other in self._copies}
        steps = (move for edge in self._backs for move in self._moves(edge, homes))
        return any(target is copy and reach & homes for target, reach in steps)

    def _rotation(self) -> int:
        """The period, if the body only hands the arrays that it began with from name to name."""
        if len(self._backs) != 1:
            return 1
        ends = zip(self._entry.values, self._backs[0].values, self._plan, strict=True)
        steps = {
            id(first.source): id(last.source)
            for first, last, carrier in ends
            if isinstance(first.source, Array) and isinstance(carrier, Same)
        }
        lengths = []
        for start in steps:
            at, length = steps[start], 1
            while at != start and at in steps and length <= len(steps):
                at, length = steps[at], length + 1
            lengths.append(length if at == start else 1)
        return math.lcm(*lengths)

    def _moves(self, edge: Edge, homes: set[Alias]) -> Iterator[tuple[Copy, set[Alias]]]:
        """Each carried array, and all that it may share memory with as it goes round."""
        for carrier, value in zip(self._plan, edge.values, strict=True):
            for leaf, held in carrier.pairs(value):
                if isinstance(leaf, Copy) and isinstance(held.source, Array):
                    yield leaf, _alias(held.source).reach(homes)

    def _require_apart(self) -> None:
        """Refuses a write that a later iteration should see through another name.

        A copy is as good as the array itself if it is its only name, or if neither is written.
        """
        homes = {_alias(copy.loaded) for copy in self._copies}
        groups = self._groups = {home: {home} for home in homes}
        shared: set[Alias] = set()
        for edge in self._backs:
            steps = list(self._moves(edge, homes))
            names = Counter(alias for _, reach in steps for alias in reach)
            for copy, reach in steps:
                outer = {alias for alias in reach if alias.is_older(self._began)}
                twice = {alias for alias in reach if names[alias] > 1}
                members = {_alias(copy.loaded), *outer, *twice, *(reach & homes)}
                group = set[Alias]().union(*(groups.get(alias, {alias}) for alias in members))
                groups |= dict.fromkeys(group, group)
                shared |= outer | twice
        lasting = [x for x in groups if x in homes or x.is_older(self._began)]
        written = {alias for alias in lasting if alias.written_at > self._began}
        for home in (home for home in homes if groups[home] & shared):
            for other in groups[home].intersection(lasting) - {home}:
                home.join(other)  # for what a `break` or a `return` has taken out of the loop
        for home in (home for home in homes if groups[home] & written):
            if groups[home] & shared:
                raise MismatchError(
                    "two names share an array from one iteration to the next, and it is written",
                    fix="Call .copy() where the second name is assigned.",
                )
            for copy, entered in zip(self._copies, self._entered, strict=True):
                if _alias(copy.loaded) is home:
                    self._write_through(entered)

    def _write_through(self, entered: Sequence[Any]) -> None:
        """Notes that the loop writes a copy of these arrays, under one name or another."""
        stand_in = Alias()
        for source in entered:
            if isinstance(source, Array):
                _alias(source).join(stand_in)
        stand_in.spoil_others(self._began)


def _alias(array: Any) -> Alias:
    return array._cell.alias_of(array._view)
