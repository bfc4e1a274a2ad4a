"""Groups stages so that what one writes is still in cache when the next reads it.

A product takes the pointwise stages after it as an epilogue. Other stages that walk the same rows
share one loop over those rows, and what only they use shrinks to a single row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir import symbolic
from ..ir.symbolic import Index, Shape, is_nonnegative
from .formulas import Load, Storage, axes, stride_of
from .stages import Stage

_LARGEST_GROUP = 16  # stages; this bounds the cost of forming a group, and the size of its code


@dataclass(eq=False)
class Group:
    stages: list[Stage]
    shared: int = 0  # how many outer loops they have in common
    layout: list[list[int]] = field(default_factory=list)  # of a product: its loops, regrouped
    shape: Shape = ()  # of a product's result, before that
    parts: list["Group"] = field(default_factory=list)  # of a band: the groups that take turns

    @property
    def storages(self) -> list[Storage]:
        """In a stable order, so that equal programs give equal code."""
        places = (place for stage in self.stages for place in (stage.target, *stage.reads))
        return list(dict.fromkeys(place.storage for place in places))

    def absorb(self, stage: Stage, row_loops: int) -> bool:
        """Adds `stage`, which can share `row_loops` outer loops, if it can be fused here."""
        if stage.is_tiled or len(self.stages) >= _LARGEST_GROUP:
            return False
        if self.stages[0].is_tiled:
            return self._absorb_epilogue(stage)
        return self._absorb_rows(stage, row_loops)

    def _absorb_epilogue(self, stage: Stage) -> bool:
        product = self.stages[0]
        if stage.combine or stage.target.storage in product.value.storages:
            return False
        split = stage.refined(self.shape)
        if split and split.loops == self.shape and all(map(split.can_merge, self.layout)):
            stage = split.regrouped(self.layout)
        elif stage.loops != product.loops[: product.kept]:
            return False
        if stage.gathers_along(-1) or not any(map(stage.conflicts_with, self.stages)):
            return False
        for places in contested([*self.stages, stage]):
            if any(place.inputs or place.offset != places[0][0].offset for place, _ in places):
                return False
        self.stages.append(stage)
        return True

    def _absorb_rows(self, stage: Stage, row_loops: int) -> bool:
        first = self.stages[0]
        # A stage with one result for each row has no loop of its own left to vectorise.
        limit = stage.kept if stage.kept == self.shared and not stage.combine else row_loops
        stages = [*self.stages, stage]
        if stage.storages.isdisjoint(self.storages):
            return False
        for shared in range(min(self.shared, limit), 0, -1):
            sizes = (row_size(places, shared) for places in contested(stages))
            if stage.loops[:shared] == first.loops[:shared] and None not in sizes:
                self.stages, self.shared = stages, shared
                return True
        return False


def accesses(stages: Sequence[Stage], storage: Storage) -> list[tuple[Load, Stage]]:
    return [
        (x, stage) for stage in stages for x in (stage.target, *stage.reads) if x.storage is storage
    ]


def contested(stages: Sequence[Stage]) -> list[list[tuple[Load, Stage]]]:
    """For each storage that one of the stages writes and another uses, all its accesses."""
    written = dict.fromkeys(stage.target.storage for stage in stages)
    return [
        accesses(stages, s) for s in written if sum(s in stage.storages for stage in stages) > 1
    ]


def row_size(places: Sequence[tuple[Load, Stage]], shared: int) -> Index | None:
    """The distance between rows, if no access leaves the row of the `shared` outer loops."""
    outer, extents = axes(shared), places[0][1].loops
    strides = [stride_of(places[0][0].offset, axis) for axis in outer]
    gaps = (strides[i - 1] - strides[i] * extents[i] for i in range(1, shared))
    if not all(map(is_nonnegative, gaps)):
        return None
    for place, stage in places:
        steps = [stride_of(place.offset, axis) for axis in stage.axes]
        first = symbolic.substitute(place.offset, dict.fromkeys(stage.axes, 0))
        last = first + symbolic.dot(steps[shared:], (size - 1 for size in stage.loops[shared:]))
        margins = [first, strides[-1] - 1 - last, *steps[shared:]]
        if place.inputs or steps[:shared] != strides or not all(map(is_nonnegative, margins)):
            return None
    return strides[-1]
