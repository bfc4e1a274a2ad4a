"""The stages that wait to be emitted, and when their memory can be reused."""

import itertools
from collections.abc import Callable

from ..ir.symbolic import Shape
from . import bands, inlining, listing, masks
from .formulas import Lazy, Storage
from .grouping import Group, accesses, row_size
from .stages import Stage
from .target import Target

_NEAR, _FAR = 3, 64  # groups


class Queue:
    """The stages that wait to be emitted, in groups."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.groups: list[Group] = []
        self.storages: set[Storage] = set()
        self.written: dict[Storage, dict[Stage, int]] = {}  # by which stages, and in what order
        self._order = itertools.count()
        self._settled: set[Storage] = set()  # written by a group that reduces
        self._optional: set[Storage] = set()  # whose stages may have lost all their readers
        self.depth = 0  # of the user's loops and conditions around the insertion point

    def add(self, stage: Stage, layout: list[list[int]] | None = None, shape: Shape = ()) -> None:
        self.storages |= stage.storages
        self.written.setdefault(stage.target.storage, {})[stage] = next(self._order)
        row_loops = 0 if stage.is_tiled else self.target.row_loops(stage)
        if (group := self._joined(stage, row_loops)) is None:
            self.groups.append(group := Group([stage], row_loops, layout or [], shape))
        if any(other.combine for other in group.stages):
            self._settled.update(other.target.storage for other in group.stages)

    def _joined(self, stage: Stage, row_loops: int) -> Group | None:
        # It may go back past a few groups that it does not depend on, to join an earlier one.
        # A result has its memory already, so it may go far, as an update does to its gradient.
        reach = _NEAR if stage.target.storage.is_temporary else _FAR
        for group in reversed(self.groups[-reach:]):
            is_dependent = any(map(stage.conflicts_with, group.stages))
            # Only to share an input, a whole array is not worth making before its time.
            is_worthwhile = is_dependent or stage.combine or group is self.groups[-1]
            if is_worthwhile and group.absorb(stage, row_loops):
                return group
            if is_dependent:
                break
        return None

    def formula_of(self, storage: Storage, at_any_cost: bool = False) -> Lazy | None:
        """What the waiting stages will fill `storage` with, if a reader may compute that instead.

        Not if they share a loop with a reduction or a product, where their inputs are in cache.
        """
        writers = self.written.get(storage, {})
        is_settled = any(x.combine for x in writers) if at_any_cost else storage in self._settled
        if storage.pointer is not None or is_settled or not writers:
            return None
        first = min(writers.values())
        sources = {x for writer in writers for x in writer.value.storages if x in self.written}
        if any(max(self.written[source].values()) >= first for source in sources):
            return None
        self._optional.add(storage)
        return inlining.definition(list(writers))

    def _drop_unread(self, live: set[Storage]) -> None:
        unread = {x for x in self._optional - live if x.pointer is None}  # a result has memory
        for group in reversed(self.groups) if unread else ():
            kept = []
            for stage in reversed(group.stages):
                if stage.target.storage not in unread:
                    kept.append(stage)
                    unread -= stage.storages
            group.stages = kept[::-1]
        self.groups, self._optional = [group for group in self.groups if group.stages], set()

    def flush(
        self,
        live: set[Storage],
        allocate: Callable[[Storage], None],
        release: Callable[[Storage], None],
        hand_on: Callable[[Storage, Storage], None],
    ) -> None:
        """Emits every stage. What is not `live` afterwards is released as early as can be."""
        self._drop_unread(live)
        if self.target.computes_factors:
            inner = {x for x in self.written.keys() - live if x.pointer is None}
            self.groups = masks.without_masked(bands.banded(self.groups, live), inner)
        needed, plan = set(live), []
        for group in reversed(self.groups):
            plan.append((group, set(group.storages) - needed))
            needed.update(group.storages)
        self.groups, self.storages, self.written, self._settled = [], set(), {}, set()
        for group, dying in reversed(plan):
            used = group.storages
            local = [s for s in used if s in dying and s.pointer is None and s.constant is None]
            result = group.stages[-1].target.storage
            for storage in () if result in dying else used:
                if storage in dying and _may_overwrite(group, storage):
                    hand_on(storage, result)
            listing.note(group, local, self.depth)
            self.target.emit(group, local, allocate, self.depth)
            for storage in used:
                if storage in dying:
                    release(storage)


def _may_overwrite(group: Group, old: Storage) -> bool:
    """Whether each row of a group's result could replace the row of `old` that it came from."""
    *earlier, last = group.stages
    new = last.target.storage
    if not earlier or earlier[0].is_tiled or (old.dtype, old.shape) != (new.dtype, new.shape):
        return False
    if any(new in stage.storages for stage in earlier) or old in last.value.storages:
        return False
    places = [*accesses(group.stages, old), (last.target, last)]
    return not last.combine and row_size(places, group.shared) is not None
