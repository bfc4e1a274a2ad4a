"""The hook for an assignment to several targets."""

import itertools
from typing import Any

from ...errors import ShapeError
from ...ir import routines
from ..core.ownership import made
from ..flow import sequences
from .calls import callee
from .names import load
from .stand_ins import python_lists

Targets = tuple[Any, ...]  # each None for one target, "*" for a starred one, or more of these


def unpacked(value: Any, targets: Targets) -> Any:
    """`value`, as something that Python can unpack. A starred target gets one item, its list."""
    value, count = load(value), len(targets)
    length = sequences.run_time_length(value)
    if "*" in targets:
        before, items = targets.index("*"), made(list(value)) if length is None else value
        value = callee(python_lists.starred)(items, before, count - before - 1)
    elif length is not None:
        message = "expected {} values to unpack, but got {}"
        routines.require_equal(count, length, ShapeError, message)
        value = [value[at] for at in range(count)]
    if not any(isinstance(target, tuple) for target in targets):
        return value
    pairs = zip(itertools.islice(value, count + 1), (*targets, None), strict=False)
    return [unpacked(x, target) if isinstance(target, tuple) else x for x, target in pairs]
