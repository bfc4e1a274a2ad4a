"""The stages that wait to be emitted, and the memory and loops of each group of them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from ....ir import scf, symbolic
from ....ir.symbolic import Index, Shape
from ...llvm import unit
from ...llvm.lanes import Lanes
from ..loops import pointwise, reduction, tasks, tiling
from .formulas import Storage, axes, cost, load, stride_of
from .grouping import Group, accesses, row_loops, row_size
from .stages import Stage

_INLINE_GROUPS = 8  # after these, groups get their own functions, to keep LLVM's time linear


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
            Group([stage], 0 if stage.is_tiled else row_loops(stage), layout or [], shape)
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
            plan.append((group, set(group.storages) - needed))
            needed.update(group.storages)
        self.groups, self.storages, self.written = [], set(), set()
        for group, dying in reversed(plan):
            used = group.storages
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
            sizes = {x: row_size(accesses(group.stages, x), group.shared) for x in local}
            rows = {storage: size for storage, size in sizes.items() if size is not None}
        for storage in used:
            if storage not in rows:
                allocate(storage)
        self._emitted += 1
        is_outlined = self._emitted > _INLINE_GROUPS and not self.depth and first.loops
        with tasks.outlined(["noinline"]) if is_outlined else nullcontext():
            if first.is_tiled:
                tiling.emit(first, rest)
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
    places = [*accesses(group.stages, old), (last.target, last)]
    return not last.combine and row_size(places, group.shared) is not None


def _accumulate_in_place(
    product: Stage, epilogue: Sequence[Stage], allocate: Callable[[Storage], None]
) -> None:
    """Lets the sums use the memory that the epilogue writes, if nothing else uses either."""
    sums, last = product.target, epilogue[-1]
    place = last.target
    is_free = not any(place.storage in stage.storages for stage in (product, *epilogue[:-1]))
    is_alike = (place.dtype, place.offset) == (sums.dtype, sums.offset)
    if is_free and is_alike and place.storage not in last.value.storages:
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
                offset = accesses(group.stages, storage)[0][0].offset
                storage.bias = symbolic.dot(indices, (stride_of(offset, axis) for axis in point))
            for stage in _with_prefetching(group, rows):
                _emit_stage(stage, Lanes(point))
        frame.serial = was_serial
