"""Erases the ops that nothing needs, also those that fill a buffer which nothing reads."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...errors import UnsupportedError
from ...ir import effects, mlir, routines
from ..core.marks import Mark
from .activity import is_buffer

_RANDOM = "mb.random."

Test = Callable[[mlir.Operation], bool]


class Needs(NamedTuple):
    ops: set[mlir.Operation]
    given: list[mlir.Value]  # values that are needed, but not the ops that make them


def is_check(op: mlir.Operation) -> bool:
    return routines.rule_name(op) in ("mb.check", "cf.assert")


def has_effect(op: mlir.Operation) -> bool:
    """Whether `op` is seen from outside even if its results are unused."""
    name = routines.rule_name(op)
    return is_check(op) or name in ("mb.print", "func.call") or name.startswith(_RANDOM)


def require_repeatable(ops: Iterable[mlir.Operation]) -> None:
    """Refuses to run a second time what would then give something else."""
    for op in ops:
        if routines.rule_name(op).startswith((_RANDOM, "func.call")):
            message = "the backward pass would have to draw these numbers, or make this call, again"
            fix = "Do it outside the function that is differentiated, and pass the result in."
            raise UnsupportedError(message, fix=fix, where=mlir.where(op))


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

    def keep(op: Any) -> None:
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


def others(ops: Sequence[mlir.Operation], needed: set[mlir.Operation]) -> list[mlir.Operation]:
    """The outermost ops that are not `needed`, in an order in which they can be erased."""
    unneeded, top = [op for op in _statements(ops) if op not in needed], set(ops)
    return [op for op in unneeded if op in top or op.parent in needed][::-1]


def erase_others(ops: Sequence[mlir.Operation], needed: set[mlir.Operation]) -> None:
    for op in others(ops, needed):
        op.erase()
