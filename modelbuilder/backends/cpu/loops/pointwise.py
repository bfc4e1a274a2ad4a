"""Loops for a stage that reduces nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ....fusion import formulas
from ....fusion.formulas import Apply, Load, Storage, stride_of
from ....fusion.stages import Stage
from ....ir import scf, symbolic
from ....ir.symbolic import Index, Shape, ceildiv
from ...llvm import unit
from ...llvm.lanes import Lanes, strips, width_for
from ...llvm.pointers import transposed
from . import tasks

_BLOCK = 4096  # elements of a long row in one piece of shared work
_TRANSPOSE_BLOCK, _TILE_COLUMNS = 32, 64
_MOST_TURNED = 16  # reads of one formula
_LARGEST_UNROLLED = 16  # the cost of a formula that may be repeated for each row of a square

Span = tuple[Index, Index]  # the first, and how many


@contextmanager
def rows(
    stage: Stage, outer: Lanes, loops: Shape, block: int = _BLOCK
) -> Iterator[tuple[Lanes, Index, Index]]:
    """Opens all of `loops` but the last, and yields the start and count of what to do of that."""
    *leading, length = loops
    pieces, work = ceildiv(length, block), stage.work
    is_cut = (
        pieces != 1
        and tasks.is_worth_threads(work)
        and tasks.shared_loops((*leading, pieces)) > len(leading)
    )
    with tasks.grid((*leading, pieces if is_cut else 1), work) as (*indices, piece):
        place = outer.moved(dict(zip(stage.axes[len(outer.point) :], indices, strict=False)))
        yield (
            place,
            piece * block,
            symbolic.minimum(block, length - piece * block) if is_cut else length,
        )


def emit(stage: Stage, outer: Lanes) -> None:
    """Emits the loops of `stage` that `outer` is not already inside."""
    stage = stage.merged(len(outer.point))
    loops = stage.loops[len(outer.point) :]
    if not loops:
        place = outer.moved({})
        place.store(stage.target, place(stage.value))
    elif (across := _transposed_loop(stage, len(outer.point))) is not None:
        _emit_transposed(stage, outer, across)
    else:
        with rows(stage, outer, loops) as (place, start, count):
            emit_row(stage, place, start, count)


def emit_row(stage: Stage, place: Lanes, start: Index, count: Index) -> None:
    """Emits part of the innermost loop."""
    place.hoist(stage.value)
    is_choice = isinstance(stage.value, Apply) and stage.value.operation.name == "arith.select"
    storage = stage.target.storage
    keeps_some = is_choice and storage in stage.value.storages
    # LLVM 22's SROA makes invalid code of a stack array whose pieces are stored out of order.
    is_piece = symbolic.product(stage.loops) != symbolic.product(storage.shape)
    as_written = keeps_some or (is_piece and storage.is_temporary)

    def body(lanes: Lanes) -> None:
        lanes.prefetch(stage.prefetched)
        lanes.store(stage.target, lanes(stage.value), whole=as_written)

    # A chain of some length waits on its own results, unless several vectors are in flight.
    cost = formulas.cost(stage.value)
    unroll = 2 if cost < 12 else 4 if cost < 50 else 2 if cost < 150 else 1
    strips(place, stage.axes[-1], start, count, width_for(stage.roots, unroll), body)


def _transposed_reads(stage: Stage, loop: int) -> list[Load]:
    """The reads that are contiguous along `loop`, but far apart along the innermost."""
    across, along = stage.axes[loop], stage.axes[-1]
    return [
        read
        for read in stage.reads
        if not read.inputs
        and read.dtype.kind != "c"
        and stride_of(read.offset, across) in (1, -1, 2, -2)
        and symbolic.magnitude(stride_of(read.offset, along)) > 4
    ]


def _transposed_loop(stage: Stage, first: int) -> int | None:
    def is_long(loop: int) -> bool:
        most = symbolic.upper_bound(stage.loops[loop])
        return most is None or most >= _TRANSPOSE_BLOCK

    if not is_long(-1):
        return None
    candidates = range(first, len(stage.loops) - 1)
    counts = {loop: len(_transposed_reads(stage, loop)) for loop in candidates if is_long(loop)}
    return next((loop for loop, count in counts.items() if 0 < count <= _MOST_TURNED), None)


def _emit_transposed(stage: Stage, outer: Lanes, loop: int) -> None:
    """Works in bands of rows, whose elements are read along `loop` and written along the rows."""
    first, last = len(outer.point), len(stage.loops) - 1
    order = [*(i for i in range(last) if i != loop), loop, last]
    stage = stage.regrouped([[i] for i in order])
    *leading, height, length = stage.loops[first:]
    block, sizes = _TRANSPOSE_BLOCK, {x.dtype.itemsize for x in (stage.target, *stage.reads)}
    with tasks.grid((*leading, ceildiv(height, block)), 2 * stage.work) as (*indices, band):
        place = outer.moved(dict(zip(stage.axes[first:], indices, strict=False)))
        top, count = band * block, symbolic.minimum(block, height - band * block)
        if len(sizes) == 1 and formulas.cost(stage.value) <= _LARGEST_UNROLLED:
            _emit_squares(stage, place, (top, count), (0, length))
        else:
            _emit_through_tiles(stage, place, top, count)


def _emit_squares(stage: Stage, place: Lanes, rows: Span, columns: Span) -> None:
    """Turns squares of the transposed reads in registers."""
    (top, count), (left, length), (across, along) = rows, columns, stage.axes[-2:]
    reads = _transposed_reads(stage, len(stage.loops) - 2)
    side = min(unit.current().vector_bytes // stage.target.dtype.itemsize, 8)
    deep, wide = count // side * side, length // side * side
    with scf.loop(left, left + wide, side) as j, scf.loop(top, top + deep, side) as i:
        lines = [
            place.moved({across: i, along: j + k}, axis=across, count=side) for k in range(side)
        ]
        squares = {read: transposed([line(read) for line in lines]) for read in reads}
        for k in range(side):
            row = place.moved({across: i + k, along: j}, axis=along, count=side)
            row.known |= {read: square[k] for read, square in squares.items()}
            row.store(stage.target, row(stage.value))
    # The ragged right edge of every row, and all of the rows below the last square.
    with scf.loop(top, top + count) as i:
        done = wide * symbolic.minimum(symbolic.relu(top + deep - i), 1)
        emit_row(stage, place.moved({across: i}), left + done, length - done)


def _emit_through_tiles(stage: Stage, place: Lanes, top: Index, count: Index) -> None:
    """Turns each transposed read into a tile, so that the formula is emitted just once."""
    (across, along), length, width = stage.axes[-2:], stage.loops[-1], _TILE_COLUMNS
    with ExitStack() as stack:
        tiles = {}
        for read in _transposed_reads(stage, len(stage.loops) - 2):
            storage = Storage(read.dtype, (_TRANSPOSE_BLOCK, width))
            storage.pointer = stack.enter_context(tasks.scratch(read.dtype, *storage.shape))
            tiles[read] = formulas.load(storage, across.poly * width + along.poly)
        left = stack.enter_context(scf.loop(0, length, width))
        columns = left, symbolic.minimum(width, length - left)
        for read, tile in tiles.items():
            tile.storage.bias = top * width + left
            _emit_squares(Stage(stage.loops, tile, read), place, (top, count), columns)
        turned = replace(stage, value=formulas.replaced(stage.value, tiles))
        with scf.loop(top, top + count) as i:
            emit_row(turned, place.moved({across: i}), *columns)
