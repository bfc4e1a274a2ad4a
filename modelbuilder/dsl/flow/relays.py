"""How values get from one call of a recursive function to the next."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import TraceError
from ...ir import trace
from ..core.layouts import Alias
from ..core.values import Array
from . import joins, successors
from .carriers import Carrier, Copy, Held, Listed, leaves_of
from .choices import Maybe
from .joins import Variable
from .parameters import Passed, Received
from .planning import MismatchError, Planner


class Origins(NamedTuple):
    """What a result may be under Python, although the caller gets a copy."""

    outer: frozenset[Alias] = frozenset()
    is_given_array: bool = False
    is_given_list: bool = False
    is_read_only: bool = False


class Relay:
    """Where one call leaves values for the next to take at once: results, and shared variables."""

    def __init__(self, is_result: bool) -> None:
        self._planner = Planner(next(trace.clock), copies_arrays=is_result, in_loop=True)
        self._seen: dict[Variable, list[Held]] = {}
        self._plan: dict[Variable, Carrier] = {}
        self._is_result = is_result

    def note(self, variables: Sequence[Variable]) -> joins.Edge:
        edge = joins.edge_here(variables, self._planner.since)
        for variable, held in zip(variables, edge.values, strict=True):
            self._seen.setdefault(variable, []).append(held)
        return edge

    def _planned(self, variable: Variable) -> Carrier:
        try:
            return self._planner.plan(self._seen[variable], self._is_result)
        except MismatchError as mismatch:
            raise joins.refusal(variable, mismatch) from None

    def is_settled(self) -> bool:
        return all(self._planned(x) == self._plan.get(x) for x in self._seen)

    def _leaves(self) -> list[Any]:
        return leaves_of(self._plan.values())

    def containers(self) -> list[Any]:
        return [leaf.container for leaf in self._leaves() if isinstance(leaf, Listed)]

    def allocate(self) -> None:
        self._plan = {variable: self._planned(variable) for variable in self._seen}
        for leaf in self._leaves():
            leaf.allocate()

    def put(self, variables: Sequence[Variable]) -> None:
        edge = self.note(variables)
        if self.is_settled():
            edge.store([self._plan[variable] for variable in variables])

    def take(self, origins: Origins, passed: Passed | None = None) -> bool:
        """Binds the variables to copies. Returns whether there are any."""
        if not self.is_settled():
            return False
        copies = [leaf for leaf in self._leaves() if isinstance(leaf, Copy)]
        for leaf in self._leaves():
            if isinstance(leaf, Listed):
                leaf.is_reused = True
        for copy in copies:
            copy.sources = list(passed.arrays) if passed and origins.is_given_array else []
            array = copy.loaded = copy.load()
            for alias in origins.outer:
                alias.join(array._cell.alias)
            if origins.is_read_only or not self._is_result:
                array._cell.read_only = "an array that a function which calls itself has handed on"
        joins.bind(self._plan, list(self._plan.values()))
        for copy in copies:
            copy.loaded = None
        for given in passed.lists if passed and origins.is_given_list else ():
            message = "a list is used after a function that calls itself may have returned it"
            successors.forbid(given, TraceError(message, fix="Return a copy of it."))
        return bool(self._plan)

    def origins(self, known: Origins, received: Received) -> Origins:
        """`known`, and what the latest values that were put may be."""
        values = [x for seen in self._seen.values() for x in _sources(seen[-1])]
        arrays = [x for x in values if isinstance(x, Array)]
        reach = {alias for x in arrays for alias in x._cell.alias_of(x._view).reach(())}
        lists = [successors.latest(x, lazily=True) for x in received.lists]
        return Origins(
            known.outer | {alias for alias in reach if alias.is_older(self._planner.since)},
            known.is_given_array or any(cell.alias in reach for cell in received.cells),
            known.is_given_list
            or any(isinstance(x, Exception) or id(x) in map(id, values) for x in lists),
            known.is_read_only
            or any(isinstance(x, np.ndarray) for x in values)
            or any(x._cell.read_only for x in arrays),
        )


def _sources(held: Held) -> list[Any]:
    parts = held.parts if isinstance(held.source, tuple | list | Maybe) else ()
    return [held.source, *(x for part in parts for x in _sources(part))]
