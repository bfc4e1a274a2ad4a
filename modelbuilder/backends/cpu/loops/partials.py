"""Sums and extremes that are gathered in parts, each of which has its own copy of them.

The number of parts depends only on the sizes, so the number of threads changes no result.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ....fusion.formulas import Storage
from ....fusion.operations import Operation
from ....ir import scf, symbolic
from ....ir.symbolic import Index
from ...llvm.pointers import Pointer
from ...llvm.scalars import compute
from ..runtime.pool import MIN_PARALLEL_WORK
from . import tasks

_LARGEST = 4096  # elements
_MOST_PARTS = 32
_GAP = 16  # elements between the copies, so that threads share no cache line


class Sum(NamedTuple):
    """A small array that is only added to. Each part starts from zero."""

    storages: tuple[Storage]

    def start(self, part: Sequence[Pointer], whole: Sequence[Pointer]) -> None:
        with scf.loop(0, symbolic.product(self.storages[0].shape)) as i:
            part[0][i] = -0.0

    def merge(self, part: Sequence[Pointer], whole: Sequence[Pointer]) -> None:
        with scf.loop(0, symbolic.product(self.storages[0].shape)) as i:
            whole[0][i] += part[0][i]


class Best(NamedTuple):
    """The best value so far, and those that go with it. Each part has to beat the one before."""

    storages: tuple[Storage, ...]
    beats: Operation

    def start(self, part: Sequence[Pointer], whole: Sequence[Pointer]) -> None:
        for copy, original in zip(part, whole, strict=True):
            copy[0] = original[0]

    def merge(self, part: Sequence[Pointer], whole: Sequence[Pointer]) -> None:
        with scf.when(compute(self.beats, part[0][0], whole[0][0])):  # type: ignore[arg-type]
            self.start(whole, part)


def can_sum(total: Storage) -> bool:
    size, dtype = symbolic.product(total.shape), total.dtype
    is_small = isinstance(size, int) and size <= _LARGEST and total.strides is None
    return is_small and dtype.kind in "if" and dtype.itemsize >= 4


@contextmanager
def in_parts(
    gathered: Sequence[Sum | Best], count: Index, work: Index
) -> Iterator[tuple[Index, Index]]:
    """`tasks.parallel`, with what is `gathered` moved to memory of each share's own."""
    homes = {x: x.pointer for each in gathered for x in each.storages}
    sizes = {x: symbolic.product(x.shape) + _GAP for x in homes}
    pairs = symbolic.relu(work) // (2 * MIN_PARALLEL_WORK + 32 * sum(sizes.values()))
    parts = symbolic.maximum(symbolic.minimum(2 * pairs, _MOST_PARTS), 1)
    if parts == 1 or not tasks.is_worth_threads(work):
        yield 0, count
        return
    steps = symbolic.ceildiv(count, parts)
    with ExitStack() as stack:
        rooms = {
            x: stack.enter_context(tasks.scratch(x.dtype, _MOST_PARTS, sizes[x])) for x in homes
        }

        def places(each: Sum | Best, part: Index) -> tuple[list[Pointer], list[Pointer]]:
            storages = each.storages
            return [rooms[x] + part * sizes[x] for x in storages], [homes[x] for x in storages]

        with tasks.parallel(parts, work) as share, scf.loop(*share) as part:
            for each in gathered:
                own, whole = places(each, part)
                each.start(own, whole)
                for storage, pointer in zip(each.storages, own, strict=True):
                    storage.pointer = pointer
            first = part * steps
            yield symbolic.minimum(first, count), symbolic.minimum(first + steps, count)
        for storage, home in homes.items():
            storage.pointer = home
        with scf.loop(0, parts) as part:
            for each in gathered:
                each.merge(*places(each, part))
