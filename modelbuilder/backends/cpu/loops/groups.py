"""The memory and the shared loops of a group of stages."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from ....fusion import bands, masks
from ....fusion.formulas import Storage, axes, cost, load, stride_of
from ....fusion.grouping import Group, accesses, row_size
from ....fusion.indices import nest, to_i64, unravel
from ....fusion.stages import Stage
from ....ir import scf, symbolic
from ....ir.symbolic import Index, Shape
from ...llvm.lanes import Lanes
from . import factors, packing, pointwise, reduction, tasks, tiling

# Each band reads the right factors again, but a mask's edge wastes half a band's square.
_BAND_ROWS, _LONG_ROW = 48, 1024


def row_loops(stage: Stage) -> int:
    """How many outer loops a stage can share without losing its vectors."""
    if stage.combine and reduction.with_the_grain(stage) is not stage:
        return 0
    if stage.combine and not reduction.runs_across(stage):
        return stage.kept
    return 0 if not stage.kept or stage.gathers_along(stage.kept - 1) else stage.kept - 1


def prepared(
    group: Group, local: list[Storage], allocate: Callable[[Storage], None]
) -> Callable[[], None]:
    """Allocates what a group needs whole, and returns what will emit its loops."""
    first, *rest = group.stages
    rows = {}
    if group.parts or (rest and not first.is_tiled):
        sizes = {x: row_size(accesses(group.stages, x), group.shared) for x in local}
        rows = {storage: size for storage, size in sizes.items() if size is not None}
    elif rest and first.target.storage in local:
        _accumulate_in_place(first, rest, allocate)
    for storage in group.storages:
        if storage not in rows:
            allocate(storage)
    return functools.partial(_emit, group, rows)


def _emit(group: Group, rows: dict[Storage, Index]) -> None:
    """`rows` has the size of one row of each storage that only the shared loops need."""
    first, *rest = group.stages
    if group.parts:
        _emit_bands(group, rows)
    elif first.is_tiled:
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
    stage = reduction.with_the_grain(stage) if stage.combine else stage
    if not (parts := reduction.split(stage) if stage.combine else []):
        _emit_stage(stage, Lanes({}))
        return
    storage = parts[0].target.storage
    with ExitStack() as stack:
        if not isinstance(count := storage.shape[0], int) and tasks.is_repeated():
            with scf.when(to_i64(count).eq(1)), tasks.serially():  # a short slice, most likely
                _emit_stage(stage, Lanes({}))
            stack.enter_context(scf.when(to_i64(count) > 1))
        storage.pointer = stack.enter_context(tasks.scratch(storage.dtype, *storage.shape))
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
        with tasks.serially(), scf.loop(*share) as position, nest(extents[merged:]) as inner:
            indices = (*unravel(position, extents[:merged]), *inner)
            _move_to(group, rows, indices)
            for stage in _with_prefetching(group, rows):
                _emit_stage(stage, Lanes(dict(zip(stage.axes, indices, strict=False))))


def _move_to(group: Group, rows: dict[Storage, Index], indices: Shape) -> None:
    """Makes the memory of `rows` begin at the row `indices` of the shared loops."""
    for storage in rows:
        offset = accesses(group.stages, storage)[0][0].offset
        storage.bias = symbolic.dot(indices, (stride_of(offset, x) for x in axes(len(indices))))


def _replaced(group: Group, storage: Storage, rows: dict[Storage, Index]) -> Storage | None:
    """One of `rows` that `storage` can overwrite, element by element, as it is computed."""
    (place, writer), *_ = accesses(group.stages, storage)
    later = group.stages[group.stages.index(writer) + 1 :]
    for old in () if writer.combine else dict.fromkeys(read.storage for read in writer.reads):
        is_alike = rows.get(old) == rows[storage] and old.dtype == storage.dtype
        is_in_step = all(read.offset == place.offset for read, _ in accesses([writer], old))
        if is_alike and is_in_step and old is not storage and not accesses(later, old):
            return old
    return None


def _emit_bands(group: Group, rows: dict[Storage, Index]) -> None:
    *batches, m, n = group.stages[0].loops[: group.shared + 1]
    height = _BAND_ROWS * (1 if symbolic.is_nonnegative(_LONG_ROW - n) else 2)
    counts = (*batches, symbolic.ceildiv(m, height))
    work = sum(stage.work for stage in group.stages)
    with tasks.parallel(symbolic.product(counts), work) as share, ExitStack() as stack:
        most = symbolic.minimum(m, height)
        for storage, size in rows.items():
            if (old := _replaced(group, storage, rows)) and old.pointer:
                storage.pointer = old.pointer
            else:
                storage.pointer = stack.enter_context(tasks.scratch(storage.dtype, most, size))
        is_one = symbolic.is_nonnegative(height - m)
        kept = [None if is_one else packing.Kept.of(x.stages[0], stack) for x in group.parts]
        with tasks.serially(), scf.loop(*share) as position:
            *batch, band = unravel(position, counts)
            starts = (*batch, band * height)
            _move_to(group, rows, starts)
            parts = bands.one_band(group, starts, factors.part(m, band * height, height))
            for part, panels in zip(masks.without_masked(parts, rows), kept, strict=True):
                if panels:
                    tiling.emit(part.stages[0], part.stages[1:], panels)
                else:
                    _emit(part, {})
