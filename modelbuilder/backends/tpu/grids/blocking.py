"""Chooses the blocks that a kernel's grid steps over, and the windows that they read."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ....ir import dtypes, mlir
from ..kernels.kernel import Span
from ..kernels.terms import Access, Nest, shape_of
from ..registers import blocks
from ..registers.blocks import round_up
from ..registers.gathers import Line
from .softmax import Softmax

Dims = tuple[int | None, ...]  # for each axis or loop, the dimension of the grid that splits it

_TRIFLING = 8192  # terms
_TEMPORARIES = 4  # a guess at the blocks that the compiler spills; the limit leaves room to err


@dataclass(frozen=True)
class Reading:
    """The windows that cover what a block reads along one axis, and the line through them."""

    spans: Sequence[Span]
    width: int  # of each, which is more than its size if the axis is shorter
    line: Line | None


def is_trifling(nest: Nest) -> bool:
    """Whether a reduction is so small that every step of a grid may repeat it."""
    return bool(nest.reduced) and math.prod(nest.extents) <= _TRIFLING


def _tile(tensor: mlir.Value) -> list[int]:
    return blocks.tile(len(shape_of(tensor)), dtypes.dtype_of(tensor.type))


class Blocking:
    """Fused nests, and a grid: the axes of their result, then the loops that are accumulated.

    Those are the loops of the only reduction, or the one that a softmax and its sums share. With
    `carries`, the only running total may be split too. The nests of the `prologue` compute factors,
    and are repeated at each step that reads them.
    """

    def __init__(
        self,
        root: mlir.Value,
        nests: Mapping[mlir.Value, Nest],
        is_inline: Callable[[mlir.Value], bool],
        softmax: Softmax | None = None,
        carries: bool = False,
        prologue: Collection[Nest] = (),
    ) -> None:
        self.root, self.nests, self._is_inline, self.softmax = root, nests, is_inline, softmax
        self.rank = len(shape_of(root))
        self.extents = list(shape_of(root))
        self.blocks = [1] * self.rank
        self.accumulated: list[Nest] = []
        self.carried: tuple[Nest, int] | None = None  # a running total, and its dimension
        # A reduction would be repeated at each step of a dimension that it does not depend on.
        uses = [(nest, dims) for nest, dims in self._uses() if nest.reduced or nest.unsplit]
        uses = [(nest, dims) for nest, dims in uses if nest not in prologue]
        uses = [(nest, dims) for nest, dims in uses if not is_trifling(nest)] or uses
        self.pinned = {
            dim
            for nest, dims in uses
            for dim in range(self.rank)
            if self.extents[dim] > 1 and (dim not in dims or dims.index(dim) in nest.unsplit)
        }
        if softmax:
            self.accumulated = [softmax.peak, *(nest for nest, _ in softmax.sums)]
        elif len(uses) == 1 and not self.pinned:
            self.accumulated = [uses[0][0]]
        elif len(uses) == 1 and carries:
            ((nest, dims),) = uses
            if nest.unsplit and (dim := dims[nest.unsplit[0]]) is not None:
                self.carried = nest, dim
                self.pinned.remove(dim)
        for nest in self.accumulated[:1]:
            self.extents += [nest.extents[loop] for loop in nest.reduced]
        self.can_shrink = not uses or bool(self.accumulated or self.carried)
        self.blocks = [1] * len(self.extents)
        self._units = self._alignments()
        self.is_sound = all(len(self.uses_of(nest)) == 1 for nest in self.accumulated)
        self.blocks = list(self.extents)

    @property
    def root_dims(self) -> Dims:
        return tuple(map(self._if_split, range(self.rank)))

    def _if_split(self, dim: int) -> int | None:
        return dim if self.blocks[dim] < self.extents[dim] else None

    def loop_dims(self, nest: Nest, dims: Dims) -> Dims:
        """How the grid splits a nest's loops, given how it splits its result."""
        found = dict(zip(nest.results[0], dims, strict=True))
        if nest in self.accumulated:
            found |= {loop: self._if_split(self.rank + i) for i, loop in enumerate(nest.reduced)}
        return tuple(map(found.get, range(len(nest.extents))))

    def sizes(self, extents: Sequence[int], dims: Dims) -> list[int]:
        return [
            n if dim is None else self.blocks[dim] for n, dim in zip(extents, dims, strict=True)
        ]

    @staticmethod
    def axis_dims(access: Access, dims: Dims) -> Dims:
        return tuple(
            None if not line or line.loop is None else dims[line.loop] for line in access.lines
        )

    def _uses(self) -> list[tuple[Nest, Dims]]:
        """Each nest, once for each way in which the grid splits it."""
        wanted: dict[mlir.Value, dict[Dims, None]] = {self.root: {self.root_dims: None}}
        uses = []
        for value, nest in self.nests.items():  # consumers come first
            for dims in (self.loop_dims(nest, dims) for dims in wanted[value]):
                uses.append((nest, dims))
                for access in nest.accesses:
                    wanted.setdefault(access.tensor, {})[self.axis_dims(access, dims)] = None
        return uses

    def uses_of(self, nest: Nest) -> list[Dims]:
        return [dims for other, dims in self._uses() if other is nest]

    @property
    def counts(self) -> list[int]:
        return [-(-n // block) for n, block in zip(self.extents, self.blocks, strict=True)]

    def repeated_terms(self, nest: Nest) -> int:
        """How many more terms of a nest the grid computes than the nest has."""
        steps = [
            math.prod(count for dim, count in enumerate(self.counts) if dim not in dims)
            for dims in self.uses_of(nest)
        ]
        return math.prod(nest.extents) * (sum(steps) - 1)

    def _inputs(self) -> Iterator[tuple[Nest, Dims, Access]]:
        for nest, dims in self._uses():
            for access in nest.accesses:
                if access.tensor not in self.nests and not self._is_inline(access.tensor):
                    yield nest, dims, access

    def _alignments(self) -> list[int]:
        units = [*_tile(self.root), *[1] * (len(self.extents) - self.rank)]
        for _, dims, access in self._inputs():
            axes = zip(
                access.lines, self.axis_dims(access, dims), _tile(access.tensor), strict=True
            )
            for line, dim, unit in axes:
                if line and dim is not None:
                    units[dim] = math.lcm(units[dim], unit * line.divisor)
        if self.softmax:  # its scores are in no window, but should fill their registers too
            weights = self.softmax.weights
            for dims in self.uses_of(self.nests[weights]):
                for dim, unit in zip(dims, _tile(weights), strict=True):
                    if dim is not None:
                        units[dim] = math.lcm(units[dim], unit)
        return units

    def readings(self, nest: Nest, dims: Dims, access: Access) -> list[Reading]:
        """A window starts at a multiple of its size, so a shifted block lies in two of them."""
        found, sizes = [], self.sizes(nest.extents, dims)
        shape, tile = shape_of(access.tensor), _tile(access.tensor)
        for line, dim, size, unit in zip(
            access.lines, self.axis_dims(access, dims), shape, tile, strict=True
        ):
            if line is None:
                found.append(Reading([Span(size)], size, None))
                continue
            count = 1 if line.loop is None else sizes[line.loop]
            low, high = line.reach(0, count)
            if dim is None:
                low, high = max(low, 0), min(high, size - 1)
                width, sign = round_up(high - low + 1, unit), 0
                width = size if (high // width - low // width + 1) * width >= size else width
            else:
                width, sign = abs(line.scale) * count // line.divisor, 1 if line.scale > 0 else -1
            first = low // width
            spans = [
                Span(width, block, sign, dim or 0) if width < size else Span(size)
                for block in range(first, high // width + 1)
            ]
            shifted = line._replace(offset=line.offset - first * width * line.divisor)
            found.append(Reading(spans, width, shifted))
        return found

    def footprint(self) -> int:
        """An estimate of the VMEM that the kernel takes."""
        windows = {
            (access.tensor, spans)
            for nest, dims, access in self._inputs()
            for spans in itertools.product(*(x.spans for x in self.readings(nest, dims, access)))
        }
        windows.add((self.root, tuple(map(Span, self.blocks[: self.rank]))))
        moved = [
            blocks.footprint([span.size for span in spans], dtypes.dtype_of(tensor.type))
            for tensor, spans in windows
        ]
        computed = [
            nest.scratch_bytes(self.sizes(nest.extents, dims)) for nest, dims in self._uses()
        ]
        return 2 * sum(moved) + _TEMPORARIES * max(*moved, *computed)

    def shrink(self, budget: int) -> int:
        """Halves blocks until they fit in `budget` or are single tiles. Returns the footprint."""
        while (needed := self.footprint()) > budget:
            options, blocks = [], self.blocks
            for dim, (block, unit) in enumerate(zip(blocks, self._units, strict=True)):
                if block > unit and dim not in self.pinned:
                    self.blocks = [
                        *blocks[:dim],
                        round_up(-(-block // 2), unit),
                        *blocks[dim + 1 :],
                    ]
                    options.append((self.footprint(), dim, self.blocks))
            self.blocks = min(options)[2] if options else blocks
            if not options:
                break
        return needed
