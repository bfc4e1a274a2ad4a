"""Loops for a stage that reduces nothing."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ....fusion import formulas
from ....fusion.formulas import Apply, Load, Node, Storage, stride_of
from ....fusion.stages import Stage, most_of
from ....ir import dtypes, scf, symbolic
from ....ir.registers import Reg
from ....ir.symbolic import Index, Shape, ceildiv
from ...llvm import unit
from ...llvm.lanes import Lanes, strips, widest, width_for
from ...llvm.pointers import ALIGNMENT, Number, each, interleaved, joined, parts, transposed
from . import tasks

_BLOCK = 4096  # elements of a long row in one piece of shared work
_LONG, _TILE_COLUMNS = 32, 64  # of transposed work
_MOST_INTERLEAVED = 8  # columns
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
    elif len(loops) > 1 and _is_interleaving(stage):
        _emit_interleaved(stage, outer)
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
    strips(place, stage.axes[-1], start, count, width_for(stage.roots, unroll, place.known), body)


def _is_interleaving(stage: Stage) -> bool:
    """Whether `stage` packs a few long columns into short rows."""
    (down, along), (height, count) = stage.axes[-2:], stage.loops[-2:]
    if not isinstance(count, int) or count > _MOST_INTERLEAVED or most_of([height]) < _LONG:
        return False
    is_packed = [stride_of(stage.target.offset, axis) for axis in (down, along)] == [count, 1]
    is_small = formulas.cost(stage.value) <= _LARGEST_UNROLLED
    return is_packed and is_small and not stage.gathers_along(-2)


def _emit_interleaved(stage: Stage, outer: Lanes) -> None:
    (down, along), count = stage.axes[-2:], stage.loops[-1]
    assert isinstance(count, int)
    width = width_for(stage.roots, 1)
    with rows(stage, outer, stage.loops[len(outer.point) : -1]) as (place, top, height):
        whole = height // width * width
        with scf.loop(top, top + whole, width) as i:
            lines = [place.moved({down: i, along: k}, axis=down, count=width) for k in range(count)]
            packed = each(interleaved, *(_shufflable(line(stage.value)) for line in lines))
            lines[0].address(stage.target).store(packed)
        with scf.loop(top + whole, top + height) as i:
            emit_row(stage, place.moved({down: i}), 0, count)


def _shufflable(x: Number) -> Number:
    """Truths as bytes, since masks have no shuffles."""
    return x.cast(dtypes.I8) if isinstance(x, Reg) and x.dtype == dtypes.BOOL else x


def _transposed_reads(stage: Stage, loop: int) -> list[Load]:
    """The reads that are contiguous along `loop`, but far apart along the innermost."""
    across, along = stage.axes[loop], stage.axes[-1]
    return [
        read
        for read in stage.reads
        if not read.inputs
        and stride_of(read.offset, across) in (1, -1, 2, -2)
        and symbolic.magnitude(stride_of(read.offset, along)) > 4
    ]


def _transposed_loop(stage: Stage, first: int) -> int | None:
    def is_long(loop: int) -> bool:
        return most_of([stage.loops[loop]]) >= _LONG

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
    block = 2 * ALIGNMENT // max(widest(stage.reads), 2)  # two cache lines of each column
    with tasks.grid((*leading, ceildiv(height, block)), 2 * stage.work) as (*indices, band):
        place = outer.moved(dict(zip(stage.axes[first:], indices, strict=False)))
        top, count = band * block, symbolic.minimum(block, height - band * block)
        if formulas.cost(stage.value) <= _LARGEST_UNROLLED:
            _emit_squares(stage, _turned(stage), place, (top, count), (0, length))
        else:
            _emit_through_tiles(stage, place, (top, count), block)


def _turned(stage: Stage) -> list[Node]:
    """The largest parts of the formula that are best computed down the columns."""
    reads, across = _transposed_reads(stage, len(stage.loops) - 2), stage.axes[-2]
    others = {x for x in stage.reads if x not in reads and across in x.axes}
    found: dict[Node, None] = {}
    pending = [stage.value]
    for node in pending:
        used = set(formulas.loads(node))
        if used.isdisjoint(others) and not used.isdisjoint(reads):
            found[node] = None
        else:
            pending += [x for x in node.inputs if x not in pending]
    return list(found)


def _emit_squares(
    stage: Stage, turned: Sequence[Node], place: Lanes, rows: Span, columns: Span
) -> None:
    """Turns squares of these parts of the formula in registers."""
    (top, count), (left, length), (across, along) = rows, columns, stage.axes[-2:]
    itemsize = max(dtypes.real_part(node.dtype).itemsize for node in turned)
    side = min(unit.current().vector_bytes // itemsize, 8)
    deep, wide = count // side * side, length // side * side
    # Columns are no stream that the processor would fetch ahead. Some would only evict each other.
    ahead = [
        read
        for read in _transposed_reads(stage, len(stage.loops) - 2)
        if symbolic.exact_quotient(stride_of(read.offset, along) * read.dtype.itemsize, 1024)
        is None
    ]
    with scf.loop(left, left + wide, side) as j, scf.loop(top, top + deep, side) as i:
        lines = [
            place.moved({across: i, along: j + k}, axis=across, count=side) for k in range(side)
        ]
        squares = {node: _transposed(node, lines) for node in turned}
        for k in range(side):
            place.moved({across: i, along: j + k + 2 * side}, count=side).prefetch(ahead)
            row = place.moved({across: i + k, along: j}, axis=along, count=side)
            row.known |= {node: square[k] for node, square in squares.items()}
            row.store(stage.target, row(stage.value))
    # The ragged right edge of every row, and all of the rows below the last square.
    with scf.loop(top, top + count) as i:
        done = wide * symbolic.minimum(symbolic.relu(top + deep - i), 1)
        emit_row(stage, place.moved({across: i}), left + done, length - done)


def _transposed(node: Node, lines: Sequence[Lanes]) -> list[Number]:
    squares = map(transposed, zip(*(parts(_shufflable(line(node))) for line in lines), strict=True))
    turned = zip(*squares, strict=True)
    return [row[0].ne(0) if node.dtype == dtypes.BOOL else joined(row) for row in turned]


def _emit_through_tiles(stage: Stage, place: Lanes, rows: Span, height: int) -> None:
    """Turns each transposed read into a tile, so that the formula is emitted just once."""
    (across, along), length, width = stage.axes[-2:], stage.loops[-1], _TILE_COLUMNS
    top, count = rows
    with ExitStack() as stack:
        tiles = {}
        for read in _transposed_reads(stage, len(stage.loops) - 2):
            storage = Storage(read.dtype, (height, width))
            storage.pointer = stack.enter_context(tasks.scratch(read.dtype, *storage.shape))
            tiles[read] = formulas.load(storage, across.poly * width + along.poly)
        left = stack.enter_context(scf.loop(0, length, width))
        columns = left, symbolic.minimum(width, length - left)
        for read, tile in tiles.items():
            tile.storage.bias = top * width + left
            _emit_squares(Stage(stage.loops, tile, read), [read], place, rows, columns)
        turned = replace(stage, value=formulas.replaced(stage.value, tiles))
        with scf.loop(top, top + count) as i:
            emit_row(turned, place.moved({across: i}), *columns)
