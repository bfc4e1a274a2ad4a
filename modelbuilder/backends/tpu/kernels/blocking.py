"""Chooses what to fuse into a kernel with a grid, and the blocks that its grid steps over."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ....ir import dtypes, mlir
from ....ir.mlir import ir
from ..chips import Chip
from ..registers import blocks
from ..registers.blocks import SUBLANES, round_up
from ..registers.gathers import Line
from . import softmax
from .kernel import Span
from .softmax import Softmax
from .terms import Access, Nest, shape_of, widened

Dims = tuple[int | None, ...]  # for each axis or loop, the dimension of the grid that splits it

_MOST_FUSED = 64
_TRIFLING = 8192  # terms
_TEMPORARIES = 4  # a guess at the blocks that the compiler spills; the limit leaves room to err


@dataclass(frozen=True)
class Reading:
    """The windows that cover what a block reads along one axis, and the line through them."""

    spans: Sequence[Span]
    width: int  # of each, which is more than its size if the axis is shorter
    line: Line | None


def _follows(line: Line | None, size: int, extents: Sequence[int]) -> bool:
    """Whether a line walks its whole axis in step with a loop, or the whole axis is read."""
    if line is None or line.loop is None:
        return line is None or size == 1
    return line == Line(line.loop) and extents[line.loop] == size


def _is_trifling(nest: Nest) -> bool:
    """Whether a reduction is so small that every step of a grid may repeat it."""
    return bool(nest.reduced) and math.prod(nest.extents) <= _TRIFLING


def _tile(tensor: mlir.Value) -> list[int]:
    return blocks.tile(len(shape_of(tensor)), dtypes.dtype_of(tensor.type))


class Blocking:
    """Fused nests, and a grid: the axes of their result, then the loops that are accumulated.

    Those are the loops of the only reduction, or the one that a softmax and its sums share. With
    `carries`, the only running total may be split too.
    """

    def __init__(
        self,
        root: mlir.Value,
        nests: Mapping[mlir.Value, Nest],
        is_inline: Callable[[mlir.Value], bool],
        softmax: Softmax | None = None,
        carries: bool = False,
    ) -> None:
        self.root, self.nests, self._is_inline, self.softmax = root, nests, is_inline, softmax
        self.rank = len(shape_of(root))
        self.extents = list(shape_of(root))
        self.blocks = [1] * self.rank
        self.accumulated: list[Nest] = []
        self.carried: tuple[Nest, int] | None = None  # a running total, and its dimension
        # A reduction would be repeated at each step of a dimension that it does not depend on.
        uses = [(nest, dims) for nest, dims in self._uses() if nest.reduced or nest.unsplit]
        uses = [(nest, dims) for nest, dims in uses if not _is_trifling(nest)] or uses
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


class Fuser:
    """Groups the nests of one function, each with the producers that only it needs."""

    def __init__(
        self,
        nests: Mapping[mlir.Value, Nest],
        users: Mapping[mlir.Value, set[mlir.Operation]],
        is_inline: Callable[[mlir.Value], bool],
        chip: Chip,
    ) -> None:
        """`nests` are in program order. `is_inline` tells the constants that need no window."""
        self._nests, self._users, self._is_inline, self._chip = nests, users, is_inline, chip
        self._order = {value: number for number, value in enumerate(nests)}
        self._weights = softmax.weights_in(nests)

    def plan(self, root: mlir.Value) -> Blocking:
        """The largest group that fits: with all its reductions, one, none, or `root` alone."""
        budget, limit = self._chip.budget, self._chip.vmem_limit
        group = self._group(root, _MOST_FUSED, _MOST_FUSED, self._weights) if self._weights else {}
        if found := softmax.find(group):
            plan = Blocking(root, group, self._is_inline, found)
            if plan.is_sound and plan.shrink(budget) <= limit:
                return plan
        for reductions, most in ((_MOST_FUSED,) * 2, (1, _MOST_FUSED), (0, _MOST_FUSED), (0, 1)):
            plan = Blocking(root, self._group(root, reductions, most), self._is_inline)
            if (needed := plan.shrink(budget)) > budget and not plan.can_shrink:
                plan = Blocking(root, plan.nests, self._is_inline, carries=True)
                needed = plan.shrink(budget)
            if needed <= budget or (needed <= limit and (plan.can_shrink or most == 1)):
                return plan
        raise self._chip.too_large(needed, mlir.where(self._nests[root].op))

    def _is_worth_repeating(self, factor: mlir.Value, product: Nest) -> bool:
        """A factor is read many times over, unless the product has few rows."""
        rows = sorted(shape_of(product.op.result))[-2:-1] or [1]
        is_few = rows[0] <= SUBLANES and not self._nests[factor].reduced
        is_slice = self._nests[factor].op.name == "tensor.extract_slice"
        return is_few or is_slice or widened(factor) is not None

    def _group(
        self, root: mlir.Value, reductions: int, most: int, weights: Collection[mlir.Value] = ()
    ) -> dict[mlir.Value, Nest]:
        """`weights` are factors that may join their products."""
        group: dict[mlir.Value, Nest] = {}
        ops: set[mlir.Operation] = set()
        waiting, apart = {root}, set()

        def is_narrow(value: mlir.Value) -> bool:  # so that its products see that it is
            source = widened(value)
            return source is not None and dtypes.dtype_of(source.type) == dtypes.I8

        while waiting and len(group) < most:
            waiting.remove(value := max(waiting, key=self._order.__getitem__))
            nest = self._nests[value]
            is_reduction = bool(nest.reduced or nest.unsplit) and not _is_trifling(nest)
            # What reads no tensor, such as np.arange, is cheaper to repeat than to store.
            reads = any(isinstance(x.tensor.type, ir.ShapedType) for x in nest.accesses)
            is_shared = reads and not self._users[value] <= ops and not is_narrow(value)
            if group and (value in apart or is_shared or is_reduction > reductions):
                continue
            group[value], reductions = nest, max(reductions - is_reduction, 0)
            ops.add(nest.op)
            for access in (x for x in nest.accesses if x.tensor in self._nests):
                waiting.add(access.tensor)
                axes = zip(access.lines, shape_of(access.tensor), strict=True)
                is_aligned = all(_follows(line, size, nest.extents) for line, size in axes)
                is_factor = access in nest.factors and access.tensor not in weights
                if not is_aligned or (
                    is_factor and not self._is_worth_repeating(access.tensor, nest)
                ):
                    apart.add(access.tensor)
        return group
