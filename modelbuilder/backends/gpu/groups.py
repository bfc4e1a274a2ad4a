"""Kernels for pointwise stages, for reductions, and for stages that share their rows.

Each row belongs to one thread or to one workgroup. How a reduction is grouped depends only on its
sizes, so results are repeatable.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ...fusion.formulas import Constant, Lazy, Storage, axes, axis_indices, stride_of, substituted
from ...fusion.grouping import Group, accesses, row_size
from ...fusion.indices import nest, unravel
from ...fusion.operations import Operation, identity
from ...fusion.stages import Stage
from ...ir import scf, symbolic
from ...ir.dtypes import DType
from ...ir.registers import Reg
from ...ir.symbolic import Index, Shape, ceildiv, maximum, minimum, product
from ..llvm.pointers import Number, joined, parts
from .launches import barrier, first, strided, threads_for
from .memory import Memory, Place
from .numbers import compute, number

if TYPE_CHECKING:
    from .target import Device

Allocate = Callable[[Storage], None]

_SHORT_ROW = 32  # elements; one thread takes all of such a row
_TERMS_PER_THREAD = 64  # a reduction is split into parts of at least this many, for each thread
_ENOUGH_THREADS = 2**16  # to fill a device
_WORKGROUP_BYTES = 28 * 1024  # all desktop GPUs have 32 KiB
_FEW_ROWS, _LONG_ROW = 32, 2**15  # together, these would leave most of a device idle


@dataclass(frozen=True)
class _Team:
    """The threads that share a row, and the memory in which they combine totals of each dtype."""

    thread: Index = 0  # this one's position
    width: int = 1
    trees: dict[DType, list[Memory]] = field(default_factory=dict)


def _levels(width: int) -> tuple[int, int]:
    """How many totals there are at each level of the tree that combines those of a team."""
    return width, 1 << width.bit_length() // 2


def _bytes(count: float, dtype: DType) -> float:
    return count * max(dtype.itemsize, 4)  # Vulkan widens narrow types


def _most(size: Index) -> float:
    bound = symbolic.upper_bound(size)
    return math.inf if bound is None else bound


def _runs_across(stage: Stage) -> bool:
    """Whether neighbouring results of a reduction read neighbouring memory, and terms do not."""
    return stage.kept > 0 and stage.gathers_along(stage.kept - 1) < stage.gathers_along(-1)


def row_loops(stage: Stage) -> int:
    """How many outer loops a stage can share, while its threads still read side by side."""
    if stage.combine and not _runs_across(stage):
        return stage.kept
    return 0 if not stage.kept or stage.gathers_along(stage.kept - 1) else stage.kept - 1


def _width(length: Index) -> int:
    """How many threads share a row."""
    return 1 if _most(length) <= _SHORT_ROW else threads_for(ceildiv(length, 4))


def emit(device: "Device", group: Group, local: list[Storage], allocate: Allocate) -> None:
    stages, shared = group.stages, group.shared
    longest = max((product(stage.loops[shared:]) for stage in stages), key=_most)
    is_idle = _most(product(stages[0].loops[:shared])) < _FEW_ROWS and _most(longest) > _LONG_ROW
    if len(stages) == 1 or is_idle:
        emit_apart(device, group, allocate)
        return
    width, rows = _width(longest), {}
    totals = {stage.combine.result for stage in stages if stage.combine}
    room = _WORKGROUP_BYTES - sum(_bytes(sum(_levels(width)), dtype) for dtype in totals)
    for storage in local:
        size = row_size(accesses(stages, storage), shared)
        most = math.inf if size is None else _most(size)
        if _bytes(most, storage.dtype) <= room and (width > 1 or most <= _SHORT_ROW):
            rows[storage] = int(most)
            room -= _bytes(most, storage.dtype)
    for storage in group.storages:
        if storage not in rows:
            allocate(storage)
    with _rows(device, "rows", stages[0].loops[:shared], width) as (place, team):
        for storage, size in rows.items():
            storage.pointer = (Memory.shared if width > 1 else Memory.private)(storage.dtype, size)
            offset = accesses(stages, storage)[0][0].offset
            strides = (stride_of(offset, axis) for axis in place.point)
            storage.bias = symbolic.dot(place.point.values(), strides)
        for stage in stages:
            _emit_row(stage.merged(shared), place, team)
            if width > 1:
                barrier()


def emit_apart(device: "Device", group: Group, allocate: Allocate) -> None:
    """A kernel or two for each stage, or plain loops if this is inside a kernel."""
    for storage in group.storages:
        allocate(storage)
    for stage in group.stages:
        if stage.is_tiled:  # which leaves its start to a later stage
            stage = replace(stage, start=Constant(stage.target.dtype, (), 0))
        stage = stage.merged()
        count = 1 if device.launcher.is_inside else _part_count(stage)
        if count == 1:
            _emit_alone(device, stage)
            continue
        partial = Storage(stage.target.dtype, (count, *stage.loops[: stage.kept]))
        partial.pointer, _ = device.allocate(partial.dtype, partial.shape)
        for part in _split(stage, Lazy.over(partial)):
            _emit_alone(device, part)
        device.free(partial.pointer)


def _reduction_width(stage: Stage) -> int:
    if not stage.reduced or (_runs_across(stage) and _most(stage.loops[stage.kept - 1]) >= 8):
        return 1
    return _width(product(stage.loops[stage.kept :]))


def _part_count(stage: Stage) -> Index:
    """Into how many parts to cut a reduction that has too few results to fill the device."""
    if not stage.reduced:
        return 1
    width, terms = _reduction_width(stage), product(stage.loops[stage.kept :])
    threads = maximum(product(stage.loops[: stage.kept]), 1) * width
    most = minimum(ceildiv(_ENOUGH_THREADS, threads), 1024)
    return maximum(minimum(terms // (_TERMS_PER_THREAD * width), most), 1)


def _split(stage: Stage, partial: Lazy) -> list[Stage]:
    """A stage for the `partial` results, along its longest loop, and one to combine them."""
    assert stage.combine is not None
    kept = stage.kept
    loop = max(range(kept, len(stage.loops)), key=lambda i: _most(stage.loops[i]))
    part, *indices = axis_indices(len(stage.loops) + 1)
    loops, each = list(stage.loops), ceildiv(stage.loops[loop], partial.shape[0])
    indices[loop] += part * each
    loops[loop] = minimum(each, symbolic.relu(loops[loop] - part * each))
    value = substituted(stage.value, dict(zip(stage.axes, indices, strict=True)))
    start = Constant(partial.dtype, (), identity(stage.combine))
    terms = partial.permuted([*range(1, kept + 1), 0])
    return [
        Stage((partial.shape[0], *loops), partial.load, value, stage.reduced, stage.combine, start),
        replace(stage, loops=terms.shape, value=terms.node, reduced=1),
    ]


def _emit_alone(device: "Device", stage: Stage) -> None:
    width = 1 if device.launcher.is_inside else _reduction_width(stage)
    kind = "reduction" if stage.combine else "pointwise"
    with _rows(device, kind, stage.loops[: stage.kept], width) as (place, team):
        _emit_row(stage, place, team)


@contextmanager
def _rows(device: "Device", kind: str, extents: Shape, width: int) -> Iterator[tuple[Place, _Team]]:
    """Yields a point of the outer loops, and the `width` threads that work on it."""
    if width > 1:
        with device.launcher.workgroup_each(kind, product(extents), width) as (row, thread):
            yield _at(device.place, row, extents), _Team(thread, width)
    elif device.launcher.is_inside and len(extents) > 1:  # nested loops need no division
        with nest(extents) as indices:
            yield device.place.moved(dict(zip(axes(len(extents)), indices, strict=True))), _Team()
    else:
        with device.launcher.thread_each(kind, product(extents)) as row:
            yield _at(device.place, row, extents), _Team()


def _at(place: Place, position: Index, extents: Sequence[Index]) -> Place:
    """`place`, inside further loops."""
    inner = axes(len(place.point) + len(extents))[len(place.point) :]
    return place.moved(dict(zip(inner, unravel(position, tuple(extents)), strict=True)))


def _emit_row(stage: Stage, row: Place, team: _Team) -> None:
    """The loops of `stage` that `row` is not already inside."""
    kept, combine = stage.loops[len(row.point) : stage.kept], stage.combine

    def finish(place: Place, value: Number) -> None:
        if combine and stage.start:
            value = compute(combine, place(stage.start), value)
        place.store(stage.target, value)

    if combine and stage.reduced and product(kept) == 1:
        place = _at(row, 0, kept)
        total = _fold(stage, place, team.thread, team.width)
        _across_threads(combine, total, team, lambda total: finish(place, total))
    elif not kept:
        with first(1, team.thread):
            finish(row, row(stage.value))
    else:
        with strided(team.thread, product(kept), team.width) as position:
            place = _at(row, position, kept)
            finish(place, _fold(stage, place, 0, 1) if stage.reduced else place(stage.value))


def _combined(
    combine: Operation, start: Index, stop: Index, step: int, term: Callable[[Index], Number]
) -> Number:
    """The terms of a range, combined in order."""

    def absorb(position: Index, total: Sequence[Reg]) -> list[Reg]:
        return parts(compute(combine, joined(total), term(position)))

    empty = number(identity(combine), combine.result)
    return joined(scf.fold(start, stop, step, parts(empty), absorb))


def _fold(stage: Stage, place: Place, start: Index, step: int) -> Number:
    assert stage.combine is not None
    loops = [place.index(size) for size in stage.loops[stage.kept :]]
    return _combined(
        stage.combine, start, product(loops), step, lambda i: _at(place, i, loops)(stage.value)
    )


def _across_threads(
    combine: Operation, total: Number, team: _Team, finish: Callable[[Number], None]
) -> None:
    """Combines the threads' totals in a tree of two levels. The first thread gets the result."""
    if team.width == 1:
        finish(total)
        return
    # Each level has its own memory, so that a thread may start on the next row at once.
    thread, (width, few), dtype = team.thread, _levels(team.width), combine.result
    if dtype not in team.trees:
        team.trees[dtype] = [Memory.shared(dtype, count) for count in (width, few)]
    lower, upper = team.trees[dtype]
    lower[thread] = total
    barrier()
    with first(few, thread):
        upper[thread] = _combined(combine, 0, width // few, 1, lambda i: lower[thread + i * few])
    barrier()
    with first(1, thread):
        finish(_combined(combine, 0, few, 1, upper.__getitem__))
