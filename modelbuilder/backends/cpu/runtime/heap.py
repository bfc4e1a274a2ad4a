"""Native allocation. Each function keeps a list of its blocks, so that failing frees them all.

malloc gives large blocks back to the system, and touching them anew costs more than most kernels.
So those of a middling size are kept, as chunks that are cut into pieces to fit later requests. Only
allocating changes the list of pieces, under a lock. Freeing just marks a piece as idle.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ....ir import scf
from ....ir.dtypes import I8, I32, I64
from ....ir.mlir import ir
from ....ir.registers import Reg
from ...llvm import unit
from ...llvm.functions import ERROR_WORDS, define, define_words
from ...llvm.pointers import ALIGNMENT, Pointer, call, variable
from ...llvm.unit import ret

# The words before a block: the next of its function's blocks, the word that points here, malloc's
# result (0 unless it begins a chunk), its size, the next piece, and its state.
_NEXT, _LINK, _RAW, _SIZE, _AFTER, _STATE = range(-6, 0)
_NOT_KEPT, _TAKEN, _IDLE = range(3)
_LOCK, _FIRST, _KEPT = range(3)  # the heap's own words; the last counts bytes
_SMALLEST_PIECE, _LARGEST_PIECE, _MOST_KEPT = 2**19, 2**25, 6 * 2**25
_TRIES = 1000  # for the lock, which a forked child may never get
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14  # Linux's


def emit_library() -> None:
    define_words("heap", 3)
    _emit_allocate()
    _emit_free()
    with define("mb_fail", None, [Pointer, Pointer, *[I64] * ERROR_WORDS]) as arguments:
        error, head, site, *values = arguments
        with scf.while_loop(lambda: head[0].ne(0)):
            call("mb_free", [head.follow()])
        with scf.when(site >= 0):
            for word, value in enumerate([site + 1, *values]):
                error[word] = value


def _fresh(size: Reg) -> Pointer:
    """A block from malloc, or null."""
    raw, found = call("malloc", [size + 2 * ALIGNMENT], Pointer), variable(0)
    with scf.when(raw.address.ne(0)):
        block = (raw.of(I8) + (2 * ALIGNMENT - (raw.address & (ALIGNMENT - 1)))).of(I64)
        found[0], block[_RAW], block[_SIZE], block[_STATE] = block, raw, size, _NOT_KEPT
        if not unit.current().target.is_macos:  # as NumPy does, to save faults and translations
            first, end = (found[0] + _HUGE_PAGE - 1) & -_HUGE_PAGE, (found[0] + size) & -_HUGE_PAGE
            with scf.when(size >= 2 * _HUGE_PAGE):
                call("madvise", [Pointer.at(first), end - first, Reg.of(_MADV_HUGEPAGE, I32)], I32)
    return found.follow()


def _is_idle(piece: Pointer) -> Reg:
    return (piece + _STATE).atomic_load().eq(_IDLE)


def _is_cut(piece: Pointer) -> Reg:
    """Whether the next piece is of the same chunk."""
    return piece[_AFTER].ne(0) & _next_or_same(piece)[_RAW].eq(0)


def _next_or_same(piece: Pointer) -> Pointer:
    return Pointer.at(piece[_AFTER].eq(0).select(piece.address, piece[_AFTER]))


@contextmanager
def _idle_pieces() -> Iterator[tuple[Pointer, Pointer]]:
    """A loop over them, which also gives the word that points to each. The body may unlink it."""
    link = variable(Pointer.to("heap") + _FIRST)
    with scf.while_loop(lambda: link.follow()[0].ne(0)):
        piece = link.follow().follow()
        with scf.when(_is_idle(piece)):
            yield piece, link.follow()
        with scf.when(link.follow()[0].eq(piece.address)):
            link[0] = piece + _AFTER


def _best_fit(size: Reg) -> Pointer:
    """The smallest idle piece that is large enough, or null. Joins idle neighbours on the way."""
    best, least = variable(0), variable(_MOST_KEPT)
    with _idle_pieces() as (piece, _):
        with scf.while_loop(lambda: _is_cut(piece) & _is_idle(_next_or_same(piece))):
            other = piece.follow(_AFTER)
            piece[_SIZE], piece[_AFTER] = piece[_SIZE] + ALIGNMENT + other[_SIZE], other[_AFTER]
        with scf.when((piece[_SIZE] >= size) & (piece[_SIZE] <= least[0])):
            best[0], least[0] = piece, piece[_SIZE]
    return best.follow()


def _new_chunk(size: Reg) -> Pointer:
    """Null if there is no room. Idle chunks, which are all too small, make way for it."""
    heap, found = Pointer.to("heap"), variable(0)
    goal = heap[_KEPT] - size
    with _idle_pieces() as (piece, link):
        is_whole = piece[_RAW].ne(0) & ~_is_cut(piece)
        with scf.when(is_whole & (heap[_KEPT] > goal)):
            link[0], heap[_KEPT] = piece[_AFTER], heap[_KEPT] - piece[_SIZE]
            call("free", [piece.follow(_RAW)])
    with scf.when(heap[_KEPT] + size <= _MOST_KEPT):
        found[0] = chunk = _fresh(size)
        with scf.when(chunk.address.ne(0)):
            chunk[_AFTER], heap[_FIRST], heap[_KEPT] = heap[_FIRST], chunk, heap[_KEPT] + size
    return found.follow()


def _take(piece: Pointer, size: Reg) -> None:
    piece[_STATE], left = _TAKEN, piece[_SIZE] - size - ALIGNMENT
    with scf.when(left >= _SMALLEST_PIECE):
        rest = (piece.of(I8) + (size + ALIGNMENT)).of(I64)
        rest[_RAW], rest[_SIZE], rest[_AFTER], rest[_STATE] = 0, left, piece[_AFTER], _IDLE
        piece[_SIZE], piece[_AFTER] = size, rest


def _emit_allocate() -> None:
    with define("mb_allocate", Pointer, [Pointer, I64]) as (head, size):
        unit.set_attribute(unit.frame().op, "res_attrs", [{"llvm.noalias": ir.UnitAttr.get()}])
        lock, has_lock, found = Pointer.to("heap") + _LOCK, variable(0), variable(0)
        tries = variable(((size >= _SMALLEST_PIECE) & (size <= _LARGEST_PIECE)).cast(I64) * _TRIES)
        with scf.while_loop(lambda: has_lock[0].eq(0) & (tries[0] > 0)):
            has_lock[0], tries[0] = lock.atomic("exchange", 1) ^ 1, tries[0] - 1
        with scf.when(has_lock[0].ne(0)):
            rounded = (size + ALIGNMENT - 1) & -ALIGNMENT
            found[0] = _best_fit(rounded)
            with scf.when(found[0].eq(0)):
                found[0] = _new_chunk(rounded)
            with scf.when(found[0].ne(0)):
                _take(found.follow(), rounded)
            lock.atomic("exchange", 0)
        with scf.when(found[0].eq(0)):
            found[0] = _fresh(size)
        block = found.follow()
        with scf.when(block.address.ne(0)):
            block[_NEXT], block[_LINK] = head.follow(), head
            with scf.when(head[0].ne(0)):
                head.follow()[_LINK] = block + _NEXT
            head[0] = block
        ret(block)


def _unlink(block: Pointer) -> None:
    block.follow(_LINK)[0] = block.follow(_NEXT)
    with scf.when(block[_NEXT].ne(0)):
        block.follow(_NEXT)[_LINK] = block.follow(_LINK)


def detach(block: Pointer) -> None:
    """Takes a block out of its function's list, so that it can be freed after the function ends."""
    _unlink(block)
    block[_NEXT], block[_LINK] = 0, block + _NEXT


def _emit_free() -> None:
    with define("mb_free", None, [Pointer]) as (block,):
        _unlink(block)
        is_kept = block[_STATE].eq(_TAKEN)
        with scf.when(is_kept):
            (block + _STATE).atomic("exchange", _IDLE)
        with scf.when(~is_kept):
            call("free", [block.follow(_RAW)])
