"""An item of one of Python's own sequences, at an index that only the program knows."""

import functools
from collections.abc import Sequence
from typing import Any

from ....errors import BoundsError
from ....ir import routines, trace
from ...core.values import as_index, from_index
from ...flow import attempts, branches, numbers, sequences
from ...flow.choices import gathered
from .python_builtins import is_run_time, model, to_int

SEQUENCES = (tuple, list, str, bytes, bytearray, range, sequences.Range)


def element(items: Any, index: Any) -> Any:
    if not is_run_time(index) or (isinstance(items, Sequence) and not items):
        return items[index]
    position = to_int(index)
    if isinstance(items, range | sequences.Range):
        counted = sequences.counted(items)
        return counted.nth(as_index(_within(position, counted.length, items)))
    if (gather := _gather(items)) is not None:
        return gather(position)
    if attempts.can_fall_back() or trace.current().origin(index.value) != "data":
        return items[index]
    return _among(items, _within(position, len(items), items), 0, len(items))


def _gather(items: Sequence[Any]) -> Any:
    """A function from a position to its item, if the items are alike enough for arrays."""
    classes = {*map(model, items)}
    if len(classes) > 1:
        return None
    if isinstance(items, str) or numbers.is_number(items[0]):
        return functools.partial(gathered, items)
    if classes == {tuple} and len({*map(len, items)}) == 1:
        columns = list(map(_gather, zip(*items, strict=True)))
        if columns and all(columns):
            return lambda position: tuple(column(position) for column in columns)
    return None


def _within(position: Any, length: Any, items: Any) -> Any:
    """`position`, counted from the start."""
    inside = [as_index(position) + length, length - 1 - as_index(position)]
    routines.require(inside, BoundsError, f"{model(items).__name__} index out of range")
    return position + (position < 0) * from_index(length)


def _among(items: Sequence[Any], position: Any, first: int, last: int) -> Any:
    if last - first == 1:
        return items[first]
    middle = (first + last) // 2
    halves = ((first, middle), (middle, last))
    blocks = (functools.partial(_among, items, position, *half) for half in halves)
    return branches.choose(position < middle, *blocks)
