"""Proves that no iteration of a loop touches what another one writes, except to gather a result."""

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

from ....fusion.variables import is_variable
from ....ir import mlir, symbolic
from ....ir.symbolic import Index, Symbol, is_nonnegative
from .records import Record, records_of
from .survey import Access, Loop, Survey, Window

_MOST_PAIRS = 400  # of distinct accesses to one array

Span = tuple[Index, Index] | None  # the first and last position along an axis


class Gathered(NamedTuple):
    """All that a loop's iterations have in common."""

    totals: tuple[mlir.Value, ...] = ()  # buffers that they only add to
    records: tuple[Record, ...] = ()

    @property
    def buffers(self) -> list[mlir.Value]:
        return [*self.totals, *(x for record in self.records for x in record.variables)]


def shared_accesses(survey: Survey, loop: Loop) -> list[list[Access]]:
    """For each array that is made outside `loop` and written in it, all of its accesses."""
    groups: dict[Any, list[Access]] = defaultdict(list)
    for access in loop.accesses:
        root = access.window.root
        if root in survey.lowering.buffers and root not in survey.depths:
            groups[survey.lowering[root].load.storage].append(access)
        elif survey.depths.get(root, 0) < loop.depth:
            groups[root].append(access)
    return [group for group in groups.values() if any(access.writes for access in group)]


def is_independent(survey: Survey, loop: Loop) -> bool:
    return _dependent(survey, loop) == []


def _dependent(survey: Survey, loop: Loop) -> list[list[Access]] | None:
    """The accesses to each array through which iterations may meet. None if they have effects."""
    if loop.counter is None or loop.has_effects:
        return None
    return [x for x in shared_accesses(survey, loop) if not _stay_apart(survey, loop, x)]


def gathered_by(survey: Survey, loop: Loop) -> Gathered | None:
    """What the loop gathers, if its iterations have nothing else in common."""
    if (groups := _dependent(survey, loop)) is None:
        return None
    totals = [group[0].window.root for group in groups if _only_adds(survey, loop, group)]
    others = {group[0].window.root for group in groups} - {*totals}
    if not all(map(is_variable, others)):
        return None
    records = records_of(survey, loop.op) if others else []
    found = Gathered(tuple(totals), tuple(x for x in records if others.issuperset(x.variables)))
    return found if len(found.buffers) == len(groups) else None


def _only_adds(survey: Survey, loop: Loop, accesses: list[Access]) -> bool:
    variables, root = survey.lowering.variables, accesses[0].window.root
    places = {x.op: x.window for x in accesses if variables.is_needed(x.op)}
    if any(isinstance(x.frame, tuple | None) or x.root != root for x in places.values()):
        return False
    if not root.type.rank:
        return variables.is_total(root, loop.op)
    stores = [op for op in places if op.name == "memref.store"]
    added_to = {variables.sole_origin(store): places[store] for store in stores}
    others = {op: window for op, window in places.items() if op not in stores}
    return len(added_to) == len(stores) and added_to == others


def _stay_apart(survey: Survey, loop: Loop, accesses: list[Access]) -> bool:
    frames = {access.window.frame for access in accesses}
    if len(frames) > 1 or None in frames:
        return False
    windows = dict.fromkeys(access.window for access in accesses)
    written = dict.fromkeys(access.window for access in accesses if access.writes)
    if len(windows) * len(written) > _MOST_PAIRS:
        return False
    counter = loop.counter
    assert counter is not None
    later = {counter: Symbol(low=counter.poly + 1, high=counter.high).poly}
    spans = {window: _spans(survey, loop, window) for window in windows}

    def misses(first: Span, second: Span) -> bool:
        if first is None or second is None:
            return False
        low, high = (symbolic.substitute(end, later) for end in second)
        return is_nonnegative(low - first[1] - 1) or is_nonnegative(first[0] - high - 1)

    return all(
        any(map(misses, spans[a], spans[b])) and any(map(misses, spans[b], spans[a]))
        for a, b in itertools.product(written, windows)
    )


def _spans(survey: Survey, loop: Loop, window: Window) -> list[Span]:
    """What one iteration may cover of each axis."""
    spans: list[Span] = []
    for first, size, step in zip(window.offsets, window.sizes, window.steps, strict=True):
        low = survey.extreme(first, -1, loop)
        high = survey.extreme(first + (size - 1) * step, 1, loop)
        is_known = low is not None and high is not None and is_nonnegative(step)
        spans.append((low, high) if is_known else None)  # type: ignore[arg-type]
    return spans
