"""Chooses what to fuse into a kernel with a grid, and the blocks that its grid steps over."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ....ir import dtypes, mlir
from ....ir.mlir import ir
from ..registers import blocks
from ..registers.blocks import LANES, SUBLANES, round_up
from ..registers.gathers import Line
from .kernel import VMEM_LIMIT, Span, too_large
from .terms import Access, Nest, shape_of

Dims = tuple[int | None, ...]  # for each axis or loop, the dimension of the grid that splits it

_MOST_FUSED = 64
_TEMPORARIES = 4  # a guess at the blocks that the compiler spills; VMEM_LIMIT leaves room to err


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


def _tile(tensor: mlir.Value) -> list[int]:
    """What a window's size must be a multiple of, on each axis."""
    rank, packing = len(shape_of(tensor)), 2 if dtypes.dtype_of(tensor.type) == dtypes.BF16 else 1
    return [*[1] * rank, SUBLANES * packing, LANES][2:] if rank else []


class Blocking:
    """Fused nests, and a grid: the axes of their result, then the loops of one reduction."""

    def __init__(
        self,
        root: mlir.Value,
        nests: Mapping[mlir.Value, Nest],
        is_inline: Callable[[mlir.Value], bool],
    ) -> None:
        self.root, self.nests, self._is_inline = root, nests, is_inline
        self.rank = len(shape_of(root))
        self.extents = list(shape_of(root))
        self.blocks = [1] * self.rank
        self.accumulated: Nest | None = None
        # A reduction would be repeated at each step of a dimension that it does not depend on.
        uses = [(nest, dims) for nest, dims in self._uses() if nest.reduced or nest.unsplit]
        self.pinned = {
            dim
            for nest, dims in uses
            for dim in range(self.rank)
            if self.extents[dim] > 1 and (dim not in dims or dims.index(dim) in nest.unsplit)
        }
        if len(uses) == 1 and not self.pinned:
            self.accumulated = uses[0][0]
            self.extents += [self.accumulated.extents[loop] for loop in self.accumulated.reduced]
        self.can_shrink = not uses or self.accumulated is not None
        self.blocks = [1] * len(self.extents)
        self._units = self._alignments()
        self.blocks = list(self.extents)

    @property
    def root_dims(self) -> Dims:
        return tuple(map(self._if_split, range(self.rank)))

    def _if_split(self, dim: int) -> int | None:
        return dim if self.blocks[dim] < self.extents[dim] else None

    def loop_dims(self, nest: Nest, dims: Dims) -> Dims:
        """How the grid splits a nest's loops, given how it splits its result."""
        found = dict(zip(nest.results[0], dims, strict=True))
        if nest is self.accumulated:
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

    def accumulated_use(self) -> tuple[Nest, Dims]:
        return next(use for use in self._uses() if use[0] is self.accumulated)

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
        budget: int,
    ) -> None:
        """`nests` are in program order. `is_inline` tells the constants that need no window."""
        self._nests, self._users, self._is_inline, self._budget = nests, users, is_inline, budget
        self._order = {value: number for number, value in enumerate(nests)}

    def plan(self, root: mlir.Value) -> Blocking:
        """The largest group that fits: with all its reductions, one, none, or `root` alone."""
        for reductions, most in ((_MOST_FUSED,) * 2, (1, _MOST_FUSED), (0, _MOST_FUSED), (0, 1)):
            plan = Blocking(root, self._group(root, reductions, most), self._is_inline)
            needed = plan.shrink(self._budget)
            if needed <= self._budget or (needed <= VMEM_LIMIT and (plan.can_shrink or most == 1)):
                return plan
        raise too_large(needed, mlir.where(self._nests[root].op))

    def _group(self, root: mlir.Value, reductions: int, most: int) -> dict[mlir.Value, Nest]:
        group: dict[mlir.Value, Nest] = {}
        ops: set[mlir.Operation] = set()
        waiting, apart = {root}, set()
        while waiting and len(group) < most:
            waiting.remove(value := max(waiting, key=self._order.__getitem__))
            nest = self._nests[value]
            is_reduction = bool(nest.reduced or nest.unsplit)
            # What reads no tensor, such as np.arange, is cheaper to repeat than to store.
            reads = any(isinstance(x.tensor.type, ir.ShapedType) for x in nest.accesses)
            is_shared = reads and not self._users[value] <= ops
            if group and (value in apart or is_shared or is_reduction > reductions):
                continue
            group[value], reductions = nest, max(reductions - is_reduction, 0)
            ops.add(nest.op)
            for access in (x for x in nest.accesses if x.tensor in self._nests):
                waiting.add(access.tensor)
                axes = zip(access.lines, shape_of(access.tensor), strict=True)
                is_aligned = all(_follows(line, size, nest.extents) for line, size in axes)
                # A factor is read many times over, so only a mere slice is worth repeating.
                is_slice = self._nests[access.tensor].op.name == "tensor.extract_slice"
                if not is_aligned or (access in nest.factors and not is_slice):
                    apart.add(access.tensor)
        return group
