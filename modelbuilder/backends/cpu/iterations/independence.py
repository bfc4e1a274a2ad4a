"""Proves that no iteration of a loop touches what another one writes."""

import itertools
from collections import defaultdict
from typing import Any

from ....ir import symbolic
from ....ir.symbolic import Index, Symbol, is_nonnegative
from .survey import Access, Loop, Survey, Window

_MOST_PAIRS = 400  # of distinct accesses to one array

Span = tuple[Index, Index] | None  # the first and last position along an axis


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
    if loop.counter is None or loop.has_effects:
        return False
    return all(_stay_apart(survey, loop, group) for group in shared_accesses(survey, loop))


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
