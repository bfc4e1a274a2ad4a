"""The memory and the shared loops of a group of stages."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from ....fusion.formulas import Storage, axes, cost, load, stride_of
from ....fusion.grouping import Group, accesses, row_size
from ....fusion.indices import nest, unravel
from ....fusion.stages import Stage
from ....ir import scf, symbolic
from ....ir.symbolic import Index
from ...llvm import unit
from ...llvm.lanes import Lanes
from . import pointwise, reduction, tasks, tiling


def row_loops(stage: Stage) -> int:
    """How many outer loops a stage can share without losing its vectors."""
    if stage.combine and not reduction.runs_across(stage):
        return stage.kept
    return 0 if not stage.kept or stage.gathers_along(stage.kept - 1) else stage.kept - 1


def emit(
    group: Group, local: list[Storage], allocate: Callable[[Storage], None], is_outlined: bool
) -> None:
    first, *rest = group.stages
    rows = {}
    if first.is_tiled and rest and first.target.storage in local:
        _accumulate_in_place(first, rest, allocate)
    elif rest and not first.is_tiled:
        sizes = {x: row_size(accesses(group.stages, x), group.shared) for x in local}
        rows = {storage: size for storage, size in sizes.items() if size is not None}
    for storage in group.storages:
        if storage not in rows:
            allocate(storage)
    with tasks.outlined(["noinline"]) if is_outlined and first.loops else nullcontext():
        if first.is_tiled:
            tiling.emit(first, rest)
        elif rest:
            _emit_rows(group, rows)
        else:
            _emit_alone(first)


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
        with scf.loop(*share) as position, nest(extents[merged:]) as inner:
            indices = [*unravel(position, extents[:merged]), *inner]
            point = dict(zip(axes(group.shared), indices, strict=True))
            for storage in rows:
                offset = accesses(group.stages, storage)[0][0].offset
                storage.bias = symbolic.dot(indices, (stride_of(offset, axis) for axis in point))
            for stage in _with_prefetching(group, rows):
                _emit_stage(stage, Lanes(point))
        frame.serial = was_serial
