"""Groups stages so that what one writes is still in cache when the next reads it.

A product takes the pointwise stages after it as an epilogue. Other stages that walk the same rows
share one loop over those rows, and what only they use shrinks to a single row.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from ...dsl import scf, symbolic
from ...dsl.symbolic import Index, Shape, is_nonnegative
from . import pointwise, products, reduction, tasks, unit
from .expressions import Load, Storage, axes, cost, load, stride_of
from .stages import Stage
from .vectorize import Lanes

_LARGEST_GROUP = 16  # stages; this bounds the cost of forming a group, and the size of its code
_INLINE_GROUPS = 8  # after these, groups get their own functions, to keep LLVM's time linear


@dataclass
class Group:
    stages: list[Stage]
    shared: int = 0  # how many outer loops they have in common
    layout: list[list[int]] = field(default_factory=list)  # of a product: its loops, regrouped
    shape: Shape = ()  # of a product's result, before that

    @property
    def storages(self) -> set[Storage]:
        return {storage for stage in self.stages for storage in stage.storages}

    def absorb(self, stage: Stage) -> bool:
        """Adds `stage` if it can be fused here."""
        if stage.is_tiled or len(self.stages) >= _LARGEST_GROUP:
            return False
        return self._absorb_epilogue(stage) if self.stages[0].is_tiled else self._absorb_rows(stage)

    def _absorb_epilogue(self, stage: Stage) -> bool:
        product = self.stages[0]
        if stage.combine or stage.target.storage in product.value.storages:
            return False
        if stage.loops == self.shape and all(map(stage.can_merge, self.layout)):
            stage = stage.regrouped(self.layout)
        elif stage.loops != product.loops[:-1]:
            return False
        if stage.gathers_along(-1) or not any(map(stage.conflicts_with, self.stages)):
            return False
        for places in _contested([*self.stages, stage]):
            if any(place.inputs or place.offset != places[0][0].offset for place, _ in places):
                return False
        self.stages.append(stage)
        return True

    def _absorb_rows(self, stage: Stage) -> bool:
        first = self.stages[0]
        # A stage with one result for each row has no loop of its own left to vectorise.
        limit = stage.kept if stage.kept == self.shared else _row_loops(stage)
        for shared in range(min(self.shared, limit), 0, -1):
            stages = [*self.stages, stage]
            if stage.loops[:shared] == first.loops[:shared] and all(
                _row_size(places, shared) is not None for places in _contested(stages)
            ):
                if stage.storages.isdisjoint(self.storages):
                    return False
                self.stages, self.shared = stages, shared
                return True
        return False


def _row_loops(stage: Stage) -> int:
    """How many outer loops a stage can share without losing its vectors."""
    if stage.combine and not reduction.runs_across(stage):
        return stage.kept
    return 0 if not stage.kept or stage.gathers_along(stage.kept - 1) else stage.kept - 1


def _accesses(stages: Sequence[Stage], storage: Storage) -> list[tuple[Load, Stage]]:
    return [
        (x, stage) for stage in stages for x in (stage.target, *stage.reads) if x.storage is storage
    ]


def _contested(stages: Sequence[Stage]) -> list[list[tuple[Load, Stage]]]:
    """For each storage that one of the stages writes and another uses, all its accesses."""
    written = dict.fromkeys(stage.target.storage for stage in stages)
    return [
        _accesses(stages, s) for s in written if sum(s in stage.storages for stage in stages) > 1
    ]


def _row_size(places: Sequence[tuple[Load, Stage]], shared: int) -> Index | None:
    """The distance between rows, if no access leaves the row of the `shared` outer loops."""
    outer, extents = axes(shared), places[0][1].loops
    strides = [stride_of(places[0][0].offset, axis) for axis in outer]
    if any(
        not is_nonnegative(strides[i] - strides[i + 1] * extents[i + 1]) for i in range(shared - 1)
    ):
        return None
    for place, stage in places:
        steps = [stride_of(place.offset, axis) for axis in stage.axes]
        first = symbolic.substitute(place.offset, dict.fromkeys(stage.axes, 0))
        last = first + symbolic.dot(steps[shared:], (size - 1 for size in stage.loops[shared:]))
        margins = [first, strides[-1] - 1 - last, *steps[shared:]]
        if place.inputs or steps[:shared] != strides or not all(map(is_nonnegative, margins)):
            return None
    return strides[-1]


class Queue:
    """The stages that wait to be emitted, in groups."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.storages: set[Storage] = set()
        self.written: set[Storage] = set()
        self.depth = 0  # of the user's loops and conditions around the insertion point
        self._emitted = 0

    def add(self, stage: Stage, layout: list[list[int]] | None = None, shape: Shape = ()) -> None:
        self.storages |= stage.storages
        self.written.add(stage.target.storage)
        # It may go back past a few groups that it does not depend on, to join an earlier one.
        for group in self.groups[:-4:-1]:
            if group.absorb(stage):
                return
            if any(map(stage.conflicts_with, group.stages)):
                break
        self.groups.append(
            Group([stage], 0 if stage.is_tiled else _row_loops(stage), layout or [], shape)
        )

    def flush(
        self,
        live: set[Storage],
        allocate: Callable[[Storage], None],
        release: Callable[[Storage], None],
        hand_on: Callable[[Storage, Storage], None],
    ) -> None:
        """Emits every stage. What is not `live` afterwards is released as early as can be."""
        needed, plan = set(live), []
        for group in reversed(self.groups):
            plan.append((group, group.storages - needed))
            needed |= group.storages
        self.groups, self.storages, self.written = [], set(), set()
        for group, dying in reversed(plan):
            # In a stable order, so that equal programs give equal code.
            used = list(
                dict.fromkeys(
                    x.storage for stage in group.stages for x in (stage.target, *stage.reads)
                )
            )
            local = [s for s in used if s in dying and s.pointer is None and s.constant is None]
            result = group.stages[-1].target.storage
            for storage in () if result in dying else used:
                if storage in dying and _may_overwrite(group, storage):
                    hand_on(storage, result)
            self._emit(group, used, local, allocate)
            for storage in used:
                if storage in dying:
                    release(storage)

    def _emit(
        self,
        group: Group,
        used: list[Storage],
        local: list[Storage],
        allocate: Callable[[Storage], None],
    ) -> None:
        first, *rest = group.stages
        rows = {}
        if first.is_tiled and rest and first.target.storage in local:
            _accumulate_in_place(first, rest, allocate)
        elif rest and not first.is_tiled:
            sizes = (
                (storage, _row_size(_accesses(group.stages, storage), group.shared))
                for storage in local
            )
            rows = {storage: size for storage, size in sizes if size is not None}
        for storage in used:
            if storage not in rows:
                allocate(storage)
        self._emitted += 1
        with ExitStack() as stack:
            if self._emitted > _INLINE_GROUPS and not self.depth and first.loops:
                stack.enter_context(tasks.outlined(["noinline"]))
            if first.is_tiled:
                products.emit(first, rest)
            elif rest:
                _emit_rows(group, rows)
            else:
                _emit_alone(first)


def _may_overwrite(group: Group, old: Storage) -> bool:
    """Whether each row of a group's result could replace the row of `old` that it came from."""
    *earlier, last = group.stages
    new = last.target.storage
    if not earlier or earlier[0].is_tiled or (old.dtype, old.shape) != (new.dtype, new.shape):
        return False
    if any(new in stage.storages for stage in earlier) or old in last.value.storages:
        return False
    places = [*_accesses(group.stages, old), (last.target, last)]
    return not last.combine and _row_size(places, group.shared) is not None


def _accumulate_in_place(
    product: Stage, epilogue: Sequence[Stage], allocate: Callable[[Storage], None]
) -> None:
    """Lets the sums use the memory that the epilogue writes, if nothing else uses either."""
    sums, last = product.target, epilogue[-1]
    place = last.target
    is_free = not any(place.storage in stage.storages for stage in (product, *epilogue[:-1]))
    if (
        is_free
        and place.storage not in last.value.storages
        and (place.dtype, place.offset) == (sums.dtype, sums.offset)
    ):
        allocate(place.storage)
        sums.storage.pointer = place.storage.pointer


def _emit_stage(stage: Stage, outer: Lanes) -> None:
    (reduction if stage.combine else pointwise).emit(stage, outer)


def _emit_alone(stage: Stage) -> None:
    if not (parts := reduction.split(stage) if stage.combine else []):
        _emit_stage(stage, Lanes({}))
        return
    storage = parts[0].target.storage
    with tasks.scratch(storage.dtype, *storage.shape) as storage.pointer:
        for part in parts:
            reduction.emit(part, Lanes({}), is_merged=True)


def _with_prefetching(group: Group, rows: dict[Storage, Index]) -> list[Stage]:
    """Has the stages take turns to fetch the next row, so that memory is never idle."""
    stages, shared = group.stages, group.shared
    along_row = [stage for stage in stages if stage.loops[shared:] == stages[0].loops[shared:]]
    if len(stages[0].loops) != shared + 1:
        return stages
    down, along = axes(shared + 1)[-2:]
    upcoming = {
        place.storage: load(place.storage, place.offset + stride_of(place.offset, down))
        for stage in along_row
        for place in (stage.target, *stage.reads)
        if place.storage not in rows and not place.inputs
        if down in place.axes and stride_of(place.offset, along) == 1
    }
    fetchers = sorted(along_row, key=lambda stage: -cost(stage.value))
    places = tuple(upcoming.values())
    shares = {stage: places[turn :: len(fetchers)] for turn, stage in enumerate(fetchers)}
    return [replace(stage, prefetched=shares.get(stage, ())) for stage in stages]


def _emit_rows(group: Group, rows: dict[Storage, Index]) -> None:
    extents = group.stages[0].loops[: group.shared]
    work = symbolic.dot((stage.work for stage in group.stages), [1] * len(group.stages))
    merged = tasks.shared_loops(extents)
    with tasks.parallel(symbolic.product(extents[:merged]), work) as share, ExitStack() as stack:
        for storage, size in rows.items():
            storage.pointer = stack.enter_context(tasks.scratch(storage.dtype, size))
        frame = unit.frame()
        was_serial, frame.serial = frame.serial, True
        with scf.loop(*share) as position, tasks.nest(extents[merged:]) as inner:
            indices = [*tasks.unravel(position, extents[:merged]), *inner]
            point = dict(zip(axes(group.shared), indices, strict=True))
            for storage in rows:
                offset = _accesses(group.stages, storage)[0][0].offset
                storage.bias = symbolic.dot(indices, (stride_of(offset, axis) for axis in point))
            for stage in _with_prefetching(group, rows):
                _emit_stage(stage, Lanes(point))
        frame.serial = was_serial
