"""Chooses the nests that share a kernel with a grid."""

import math
from collections.abc import Callable, Collection, Mapping

from ....ir import mlir
from ....ir.mlir import ir
from ..chips import Chip
from ..kernels.terms import Access, Nest, shape_of, widened
from ..registers.gathers import Line
from . import softmax
from .blocking import Blocking, is_trifling

Nests = dict[mlir.Value, Nest]

_MOST_FUSED = 64
# The matrix unit sums about 16 times as many terms in a cycle as the vector unit computes, and both
# work at once. So repeating a term for each 32 of a product's leaves the vector unit half idle.
_TERMS_PER_REPEAT = 32


def _is_aligned(access: Access, nest: Nest) -> bool:
    """Whether each axis is walked from end to end in step with a loop, or is read whole."""

    def follows(line: Line | None, size: int) -> bool:
        if line is None or line.loop is None:
            return line is None or size == 1
        return line == Line(line.loop) and nest.extents[line.loop] == size

    return all(map(follows, access.lines, shape_of(access.tensor)))


def _is_slice(nest: Nest) -> bool:
    return nest.op.name == "tensor.extract_slice"


def _is_free(nest: Nest) -> bool:
    """Whether its source is no dearer to read than its result would be."""
    return _is_slice(nest) or widened(nest.op.result) is not None


def _through(access: Access, slice_: Nest) -> Access | None:
    """An access of a slice as one of its source, if both only shift."""
    (source,), lines = slice_.accesses, []
    for inner in source.lines:
        assert inner is not None
        outer = Line(None) if inner.loop is None else access.lines[inner.loop]
        if outer is None or {outer.scale, outer.divisor, inner.scale} != {1}:
            return None
        lines.append(outer._replace(offset=outer.offset + inner.offset))
    return Access(source.tensor, tuple(lines))


class Fuser:
    """Groups the nests of one block, each with the producers that only it needs."""

    def __init__(
        self,
        nests: Mapping[mlir.Value, Nest],
        users: Mapping[mlir.Value, set[mlir.Operation]],
        is_inline: Callable[[mlir.Value], bool],
        chip: Chip,
    ) -> None:
        """`nests` are in program order. `is_inline` tells the constants that need no window."""
        self._users, self._is_inline, self._chip = users, is_inline, chip
        self._nests: Nests = {}
        for value, nest in nests.items():
            self._nests[value] = self._past_slices(nest)
        self._order = {value: number for number, value in enumerate(nests)}
        self._weights = softmax.weights_in(self._nests)

    def _past_slices(self, nest: Nest) -> Nest:
        """A slice whose blocks are not those of its reader needs no kernel: windows can shift."""
        others = {}
        for access in nest.accesses:
            source = self._nests.get(access.tensor)
            is_shifted = source and _is_slice(source) and not _is_aligned(access, nest)
            if source and is_shifted and (other := _through(access, source)):
                others[access] = other
        return nest.reading(others) if others else nest

    def plan(self, root: mlir.Value) -> Blocking:
        plan = self._plan(root)
        return self._with_prologue(plan) or plan

    def _plan(self, root: mlir.Value) -> Blocking:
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

    def _with_prologue(self, plan: Blocking) -> Blocking | None:
        """The plan with what computes its factors, if little of that has to be repeated."""
        products = [nest for nest in plan.nests.values() if nest.factors]
        if not products or plan.carried:
            return None
        group = self._group(plan.root, 0, _MOST_FUSED, kernel=plan.nests)
        prologue = [nest for value, nest in group.items() if value not in plan.nests]
        if not prologue or not group.keys() >= plan.nests.keys():
            return None
        larger = Blocking(plan.root, group, self._is_inline, plan.softmax, prologue=prologue)
        if not larger.is_sound or larger.shrink(self._chip.budget) > self._chip.budget:
            return None
        repeated = sum(map(larger.repeated_terms, prologue)) * _TERMS_PER_REPEAT
        return larger if repeated <= sum(math.prod(x.extents) for x in products) else None

    def _is_shared(self, value: mlir.Value, ops: set[mlir.Operation]) -> bool:
        """Whether ops besides these need a value, and it is cheaper to store than to repeat."""
        nest = self._nests[value]
        reads = any(isinstance(x.tensor.type, ir.ShapedType) for x in nest.accesses)
        return reads and not (_is_free(nest) or self._users[value] <= ops)

    def _group(
        self, root: mlir.Value, reductions: int, most: int, weights: Collection[mlir.Value] = (),
        kernel: Collection[mlir.Value] = (),
    ) -> Nests:  # fmt: skip
        """A factor stays apart from its product, unless it is one of the `weights` or is free.

        Given the nests of a `kernel`, this is those and their prologue.
        """
        group: Nests = {}
        ops: set[mlir.Operation] = set()
        waiting, apart, in_factors = {root}, set(), set()
        while waiting and len(group) < most:
            waiting.remove(value := max(waiting, key=self._order.__getitem__))
            nest = self._nests[value]
            is_reduction = bool(nest.reduced or nest.unsplit) and not is_trifling(nest)
            if kernel:
                may_join = value in in_factors and not (nest.factors or nest.unsplit)
            else:
                is_free = value in weights or _is_free(nest)
                may_join = is_reduction <= reductions and (is_free or value not in in_factors)
            is_refused = value in apart or not may_join or self._is_shared(value, ops)
            if group and is_refused and value not in kernel:
                continue
            group[value], reductions = nest, max(reductions - is_reduction, 0)
            ops.add(nest.op)
            for access in (x for x in nest.accesses if x.tensor in self._nests):
                waiting.add(access.tensor)
                if not _is_aligned(access, nest):
                    apart.add(access.tensor)
                if access in nest.factors or (kernel and value in in_factors):
                    in_factors.add(access.tensor)
        return group
