"""Erases the ops that nothing needs, also those that fill a buffer which nothing reads."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...ir import effects, mlir, routines
from ..core.marks import Mark
from .activity import is_buffer

Test = Callable[[mlir.Operation], bool]


class Needs(NamedTuple):
    ops: set[mlir.Operation]
    given: list[mlir.Value]  # values that are needed, but not the ops that make them


def is_check(op: mlir.Operation) -> bool:
    return routines.rule_name(op) in ("mb.check", "cf.assert")


def has_effect(op: mlir.Operation) -> bool:
    """Whether `op` is seen from outside even if its results are unused."""
    return is_check(op) or routines.rule_name(op) in ("mb.print", "func.call")


def _statements(ops: Iterable[mlir.Operation]) -> Iterator[mlir.Operation]:
    """`ops` and those in their loops and branches, parents first."""
    for op in ops:
        yield op
        for block in _blocks(op):
            yield from _statements(mlir.operations(block)[:-1])


def _blocks(op: mlir.Operation) -> list[mlir.Block]:
    regions = op.regions if op.name.startswith("scf.") else ()
    return [block for region in regions for block in region.blocks]


def needs_of(
    ops: Sequence[mlir.Operation],
    wanted: Iterable[mlir.Value],
    is_kept: Test,
    marks: Mapping[mlir.Value, Mark],
    is_given: Callable[[mlir.Value], bool] = lambda value: False,
) -> Needs:
    """What of `ops` it takes to compute `wanted`, and to run those that `is_kept` accepts."""
    every, writers = set(statements := list(_statements(ops))), defaultdict(list)
    for op in statements:
        for buffer in () if _blocks(op) else effects.written_buffers(op):
            writers[buffer].append(op)
    needs, seen, waiting = Needs(set(), []), set(), list(wanted)

    def keep(op: mlir.Operation) -> None:
        while op in every and op not in needs.ops:
            needs.ops.add(op)
            ends = [x for block in _blocks(op) for x in mlir.operations(block)[-1].operands]
            waiting.extend([*op.operands, *ends] if _blocks(op) else mlir.free_values(op))
            op = op.parent

    for op in filter(is_kept, statements):
        keep(op)
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        if is_given(value):
            needs.given.append(value)
            continue
        keep(mlir.producer(value))
        for op in writers.get(value, ()) if is_buffer(value) else ():
            keep(op)
        if mark := marks.get(value):  # for a higher derivative
            waiting += (held.value for held in (*mark.inputs, *mark.outputs))
    return needs


def erase_others(ops: Sequence[mlir.Operation], needed: set[mlir.Operation]) -> None:
    for op in reversed(ops):
        if op not in needed:
            op.erase()
            continue
        for block in _blocks(op):
            erase_others(mlir.operations(block)[:-1], needed)
