"""Additions to a small array, made in parts that each have their own copy of it.

The number of parts depends only on the sizes, so the number of threads changes no result.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ....fusion.formulas import Storage
from ....ir import scf, symbolic
from ....ir.symbolic import Index
from ..runtime.pool import MIN_PARALLEL_WORK
from . import tasks

_LARGEST = 4096  # elements
_MOST_PARTS = 32
_GAP = 16  # elements between the copies, so that threads share no cache line


def can_split(total: Storage) -> bool:
    size, dtype = symbolic.product(total.shape), total.dtype
    is_small = isinstance(size, int) and size <= _LARGEST and total.strides is None
    return is_small and dtype.kind in "if" and dtype.itemsize >= 4


@contextmanager
def in_parts(totals: Sequence[Storage], count: Index, work: Index) -> Iterator[tuple[Index, Index]]:
    """`tasks.parallel`, with `totals` moved to memory that is zero at the start of each share."""
    sizes, homes = [symbolic.product(x.shape) for x in totals], [x.pointer for x in totals]
    pairs = symbolic.relu(work) // (2 * MIN_PARALLEL_WORK + 32 * sum(sizes))
    parts = symbolic.maximum(symbolic.minimum(2 * pairs, _MOST_PARTS), 1)
    if parts == 1 or not tasks.is_worth_threads(work):
        yield 0, count
        return
    each = symbolic.ceildiv(count, parts)
    with ExitStack() as stack:
        rooms = [
            stack.enter_context(tasks.scratch(total.dtype, _MOST_PARTS, size + _GAP))
            for total, size in zip(totals, sizes, strict=True)
        ]
        with tasks.parallel(parts, work) as share, scf.loop(*share) as part:
            for total, size, room in zip(totals, sizes, rooms, strict=True):
                total.pointer = room + part * (size + _GAP)
                with scf.loop(0, size) as i:
                    total.pointer[i] = -0.0
            yield symbolic.minimum(part * each, count), symbolic.minimum(part * each + each, count)
        for total, size, room, home in zip(totals, sizes, rooms, homes, strict=True):
            total.pointer = home
            with scf.loop(0, parts) as part, scf.loop(0, size) as i:
                home[i] += room[part * (size + _GAP) + i]
