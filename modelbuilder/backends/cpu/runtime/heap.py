"""Native allocation. Each function keeps a list of its blocks, so that failing frees them all."""

from ....ir import scf
from ....ir.dtypes import I8, I64
from ....ir.mlir import ir
from ...llvm import unit
from ...llvm.functions import ERROR_WORDS, define, define_words
from ...llvm.pointers import ALIGNMENT, Pointer, call, variable
from ...llvm.unit import ret

# The words before a block: the next block, the word that points here, malloc's result, the size.
_NEXT, _LINK, _RAW, _SIZE = -4, -3, -2, -1
# malloc gives large blocks back to the system, and touching them anew costs more than most kernels.
# So the last few of a middling size are kept for reuse.
_SPARES = 6
_SMALLEST_SPARE, _LARGEST_SPARE = 2**19, 2**25


def emit_library() -> None:
    define_words("spares", _SPARES)
    _emit_allocate()
    _emit_free()
    with define("mb_fail", None, [Pointer, Pointer, *[I64] * ERROR_WORDS]) as arguments:
        error, head, site, *values = arguments
        with scf.while_loop(lambda: head[0].ne(0)):
            call("mb_free", [head.follow()])
        with scf.when(site >= 0):
            for word, value in enumerate([site + 1, *values]):
                error[word] = value


def _discard(block: Pointer) -> None:
    with scf.when(block.address.ne(0)):
        call("free", [block.follow(_RAW)])


def _emit_allocate() -> None:
    with define("mb_allocate", Pointer, [Pointer, I64]) as (head, size):
        unit.set_attribute(unit.frame().op, "res_attrs", [{"llvm.noalias": ir.UnitAttr.get()}])
        found = variable(0)
        with scf.when(size >= _SMALLEST_SPARE), scf.loop(0, _SPARES) as number:
            slot = Pointer.to("spares") + number
            with scf.when(found[0].eq(0)):
                spare = Pointer.at(slot.atomic("exchange", 0))
                with scf.when(spare.address.ne(0)):
                    fits = (spare[_SIZE] >= size) & (spare[_SIZE] <= size + (size >> 1))
                    found[0] = fits.select(spare.address, 0)
                    with scf.when(~fits):
                        _discard(Pointer.at(slot.atomic("exchange", spare.address)))
        with scf.when(found[0].eq(0)):
            raw = call("malloc", [size + 2 * ALIGNMENT], Pointer)
            with scf.when(raw.address.ne(0)):
                fresh = (raw.of(I8) + (2 * ALIGNMENT - (raw.address & (ALIGNMENT - 1)))).of(I64)
                found[0], fresh[_RAW], fresh[_SIZE] = fresh, raw, size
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
        leaving = variable(block)
        is_spare = (block[_SIZE] >= _SMALLEST_SPARE) & (block[_SIZE] <= _LARGEST_SPARE)
        # The newest goes first, and pushes the others down as far as an empty slot.
        with scf.when(is_spare), scf.loop(0, _SPARES) as number, scf.when(leaving[0].ne(0)):
            leaving[0] = (Pointer.to("spares") + number).atomic("exchange", leaving[0])
        _discard(leaving.follow())
