"""Stages: loop nests that have been decided on, but not yet emitted."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from ..ir import symbolic
from ..ir.symbolic import Index, Shape, Symbol
from . import formulas
from .formulas import (
    Load,
    Node,
    Point,
    Storage,
    axes,
    axis_indices,
    can_merge,
    stride_of,
    substituted,
)
from .operations import Operation


def most_of(sizes: Iterable[Index]) -> float:
    """The most steps that loops of these sizes can take together."""
    bound = symbolic.upper_bound(symbolic.product(sizes))
    return math.inf if bound is None else bound


@dataclass(frozen=True, eq=False)
class Stage:
    """Stores `value` at `target`, for every point of `loops`.

    With `combine`, the last `reduced` loops are folded into `start` instead.
    """

    loops: Shape
    target: Load
    value: Node
    reduced: int = 0
    combine: Operation | None = None
    start: Node | None = None
    prefetched: tuple[Load, ...] = ()  # what later stages will need, fetched along the way
    # Of a tiled product, whose loops are batches, one of rows, these of columns, and the depth.
    column_loops: int = 0
    skips_masked: bool = False  # of a product: see `structured.allow_skipping`

    @property
    def is_tiled(self) -> bool:
        return self.column_loops > 0

    @property
    def axes(self) -> list[Symbol]:
        return axes(len(self.loops))

    @property
    def kept(self) -> int:
        return len(self.loops) - self.reduced

    @property
    def roots(self) -> list[Node]:
        return [self.target, self.value, *([self.start] if self.start else [])]

    @functools.cached_property
    def reads(self) -> list[Load]:
        return formulas.loads(*self.roots[1:])

    @functools.cached_property
    def storages(self) -> frozenset[Storage]:
        return frozenset().union(*(root.storages for root in self.roots))

    @functools.cached_property
    def work(self) -> Index:
        """Roughly the cycles that it takes."""
        first = dict.fromkeys(self.axes, 0)  # the size of a loop may depend on an outer one
        return (
            symbolic.substitute(symbolic.product(self.loops), first)
            * (formulas.cost(self.value) + 1)
            // 8
        )

    def conflicts_with(self, other: "Stage") -> bool:
        return self.target.storage in other.storages or other.target.storage in self.storages

    def regrouped(self, groups: Sequence[Sequence[int]]) -> Self:
        """The stage with one loop for each group of its loops. Loops in no group have size 1."""
        old = self.axes
        point: dict[Symbol, Index] = dict.fromkeys(old, 0)
        point |= {
            old[group[-1]]: new.poly
            for new, group in zip(axes(len(groups)), groups, strict=True)
            if group
        }
        loops = tuple(symbolic.product(self.loops[loop] for loop in group) for group in groups)
        reduced = sum(bool(group) and group[0] >= self.kept for group in groups)
        return self.moved(point, loops=loops, reduced=reduced)

    def moved(self, point: Point, **changes: Any) -> Self:
        """The stage with `point` substituted into all its formulas."""
        return replace(
            self,
            target=cast(Load, substituted(self.target, point)),
            prefetched=tuple(cast(Load, substituted(x, point)) for x in self.prefetched),
            value=substituted(self.value, point),
            start=self.start and substituted(self.start, point),
            **changes,
        )

    def split(self, loop: int, inner: Index) -> Self:
        """The stage with one loop made two, of which the second has the size `inner`."""
        indices = axis_indices(len(self.loops) + 1)
        indices[loop : loop + 2] = [indices[loop] * inner + indices[loop + 1]]
        loops = (*self.loops[:loop], self.loops[loop] // inner, inner, *self.loops[loop + 1 :])
        point = dict(zip(self.axes, indices, strict=True))
        return self.moved(point, loops=loops, reduced=self.reduced + (loop >= self.kept))

    def refined(self, leading: Shape) -> Self | None:
        """The stage with kept loops split so that they begin with `leading`, if they can be."""
        stage = self
        for loop, size in enumerate(leading):
            if loop >= stage.kept:
                return None
            if stage.loops[loop] != size:
                if (inner := symbolic.exact_quotient(stage.loops[loop], size)) is None:
                    return None
                stage = stage.split(loop, inner)
        return stage

    def boxed(self, starts: Shape, sizes: Shape) -> Self:
        """The part of the stage where the first loops do `sizes` steps from `starts`."""
        point = {axis: axis.poly + start for axis, start in zip(self.axes, starts, strict=False)}
        point |= {x: at for x, at, size in zip(self.axes, starts, sizes, strict=False) if size == 1}
        return self.moved(point, loops=(*sizes, *self.loops[len(sizes) :]))

    def can_merge(self, group: Sequence[int]) -> bool:
        symbols = self.axes
        return can_merge(
            self.roots, [symbols[loop] for loop in group], tuple(self.loops[loop] for loop in group)
        )

    def without_unit_loops(self) -> Self:
        """Also orders kept loops as the target is laid out, and reduced ones as the reads are."""
        symbols = self.axes

        def step(loop: int) -> int:
            places = [self.target] if loop < self.kept else self.reads
            return sum(
                symbolic.magnitude(stride_of(place.offset, symbols[loop])) for place in places
            )

        used = [loop for loop, size in enumerate(self.loops) if size != 1]
        return self.regrouped(
            [[loop] for loop in sorted(used, key=lambda i: (i >= self.kept, -step(i)))]
        )

    def merged(self, outer: int = 0) -> Self:
        """The stage with neighbouring loops made one where it can, after the first `outer`."""
        groups: list[list[int]] = []
        for loop in range(len(self.loops)):
            if loop > outer and loop != self.kept and self.can_merge([loop - 1, loop]):
                groups[-1].append(loop)
            else:
                groups.append([loop])
        return self.regrouped(groups)

    def gathers_along(self, loop: int, reads: Sequence[Load] | None = None) -> int:
        """How many of the reads would not be contiguous in vectors along `loop`."""
        axis = self.axes[loop]
        return sum(
            stride_of(read.offset, axis) not in (0, 1, -1)
            or any(axis in x.axes for x in read.inputs)
            for read in (self.reads if reads is None else reads)
        )
