"""Shortens the loops over keys that a causal mask rules out.

Going forwards, this finds the arrays that are one constant past some column. A reduction stops
there if that constant changes nothing. Going backwards, what nothing reads is not computed.
"""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir import symbolic
from ..ir.dtypes import I64
from ..ir.registers import INT_PREDICATES
from ..ir.symbolic import Index
from .formulas import Apply, Constant, Given, Load, Node, Position, Storage, stride_of
from .grouping import Group
from .operations import identity
from .stages import Stage

_FAR = 2**44  # a position beyond this might overflow a sum, so it rules nothing out


class _Tail(NamedTuple):
    """From the column `start` on, every element is `value`."""

    start: Index
    value: float


def _runs_along(place: Load, stage: Stage, loop: int = -1) -> bool:
    """Whether `loop` goes over one whole row of the storage at `place`."""
    step, rest = symbolic.split(place.offset, stage.axes[loop])
    if place.inputs or step != 1 or place.storage.shape[-1:] != (stage.loops[loop],):
        return False
    return symbolic.exact_quotient(rest, place.storage.shape[-1]) is not None


class _Tails:
    def __init__(self) -> None:
        self.of_storage: dict[Storage, _Tail] = {}
        self._given: dict[Node, Index] = {}

    def _affine(self, node: Node) -> Index | None:
        if isinstance(node, Position):
            return node.index
        if node.dtype != I64:
            return None
        if isinstance(node, Constant):
            number = int(node.number or 0)
            return number if abs(number) < _FAR else None
        if isinstance(node, Given):
            if node not in self._given:
                is_near = (node.value > -_FAR) & (node.value < _FAR)
                self._given[node] = symbolic.from_reg(is_near.select(node.value, _FAR << 8))
            return self._given[node]
        name = node.operation.name if isinstance(node, Apply) else ""
        if name not in ("arith.addi", "arith.index_cast"):
            return None
        terms = [x for x in map(self._affine, node.inputs) if x is not None]
        return sum(terms) if len(terms) == len(node.inputs) else None

    def _first_false(self, condition: Node, stage: Stage) -> Index | None:
        """A step of the last loop from which `condition` fails, whatever the others are at."""
        axis = stage.axes[-1]
        if not isinstance(condition, Apply) or condition.operation.name != "arith.cmpi":
            return None
        if condition.operation.predicate != INT_PREDICATES.index("sle"):
            return None
        column, last = map(self._affine, condition.inputs)
        if column != axis.poly or last is None or stride_of(last, axis) != 0:
            return None
        for other, size in zip(stage.axes, stage.loops, strict=True):
            if not isinstance(step := stride_of(last, other), int):
                return None
            last = symbolic.substitute(last, {other: size - 1 if step > 0 else 0})
        return last + 1

    def of(self, node: Node, stage: Stage, is_finite: bool) -> _Tail | None:
        """The tail along the last loop. With `is_finite`, all else is taken to be finite."""
        if isinstance(node, Load):
            return self.of_storage.get(node.storage) if _runs_along(node, stage) else None
        name = node.operation.name if isinstance(node, Apply) else ""
        if name == "arith.select" and isinstance(otherwise := node.inputs[2], Constant):
            start = self._first_false(node.inputs[0], stage)
            is_real = node.dtype.kind == "f" and otherwise.number is not None
            return _Tail(start, float(otherwise.number)) if start is not None and is_real else None
        if not is_finite or name not in ("arith.subf", "math.exp", "arith.mulf"):
            return None
        first, *others = (self.of(x, stage, is_finite) for x in node.inputs)
        if name == "arith.mulf":
            return next((tail for tail in (first, *others) if tail and tail.value == 0), None)
        if first and first.value == -math.inf:
            return first if name == "arith.subf" else _Tail(first.start, 0)
        return None


def _shortened(stage: Stage, loop: int, size: Index) -> Stage:
    return replace(stage, loops=(*stage.loops[:loop], size, *stage.loops[loop + 1 :]))


def _sum_ends(stages: Sequence[Stage], local: Container[Storage]) -> dict[Stage, Index]:
    """The reductions that can stop early, and where."""
    weights = {x for stage in stages if stage.skips_masked for x in stage.value.storages}
    writers = Counter(stage.target.storage for stage in stages)
    tails, ends = _Tails(), {}
    for stage in stages:
        storage = stage.target.storage
        if not stage.loops or stage.reduced > 1:
            continue
        if (tail := tails.of(stage.value, stage, stage.skips_masked or storage in weights)) is None:
            continue
        if stage.reduced and stage.combine and tail.value == identity(stage.combine):
            ends[stage] = symbolic.minimum(symbolic.relu(tail.start), stage.loops[-1]) or 1
        is_only = not stage.combine and storage in local and writers[storage] == 1
        if is_only and _runs_along(stage.target, stage):
            tails.of_storage[storage] = tail
    return ends


def without_masked(groups: Sequence[Group], local: Container[Storage]) -> list[Group]:
    """`groups`, doing less. Nothing else reads the `local` storages."""
    stages = [stage for group in groups for stage in group.stages]
    if not any(stage.skips_masked for stage in stages):
        return list(groups)
    ends = _sum_ends(stages, local)
    needed: dict[Storage, Index | None] = {}  # the columns that are read, or None for all

    def shortened(stage: Stage, group: Group, is_allowed: bool) -> Stage:
        storage, loop = stage.target.storage, len(stage.loops) - 1
        if (size := ends.get(stage)) is None:
            loop = stage.kept - 1
            if stage.kept and storage in local and _runs_along(stage.target, stage, loop):
                size = needed.get(storage)
        if not is_allowed or (len(group.stages) > 1 and loop < group.shared):
            size = None
        for read in stage.reads:
            before = needed.get(read.storage, 0)
            if size is None or before is None or not _runs_along(read, stage, loop):
                needed[read.storage] = None
            else:
                needed[read.storage] = size if before == 0 else symbolic.maximum(before, size)
        return stage if size is None else _shortened(stage, loop, size)

    result = []
    for group in reversed(groups):
        first, *others = group.stages
        rest = [shortened(stage, group, not group.parts) for stage in reversed(others)][::-1]
        # A product's columns are its epilogue's too.
        is_whole = first.is_tiled and first not in ends and not set(rest).isdisjoint(others)
        first = shortened(first, group, not group.parts and not is_whole)
        result.append(replace(group, stages=[first, *rest]))
    return result[::-1]
