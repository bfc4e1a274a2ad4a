"""Emits the kernel for a plan: each step of its grid computes one block of the result."""

import functools
import math
from collections.abc import Sequence

from ....ir import dtypes, mlir, scf
from ....ir.registers import Reg
from ..chips import Chip
from ..kernels import kernel, terms
from ..kernels.builder import Builder
from ..kernels.host import Host
from ..kernels.kernel import HbmArray, Kernel, Span
from ..kernels.terms import Access, Block, Nest
from ..registers import arithmetic, blocks, reductions
from ..registers.arithmetic import both, compare, compute, select
from ..registers.blocks import Vregs
from .blocking import Blocking, Dims, Reading
from .softmax import Softmax


def lower(plan: Blocking, host: Host, chip: Chip) -> Kernel:
    with plan.nests[plan.root].op.location:
        return _Gridded(plan, host, chip).kernel


def _is_lowest(x: Vregs) -> Vregs:
    return blocks.from_words([x.reg.eq(-math.inf).cast(dtypes.I32)], dtypes.BOOL, x.layout)


class _Total:
    """The scratch memory of a reduction that the grid splits. Its labels are the nest's loops."""

    def __init__(self, builder: Builder, plan: Blocking, nest: Nest) -> None:
        self.nest, (self.dims,), kept = nest, plan.uses_of(nest), nest.results[0]
        self.dtype = dtypes.dtype_of(nest.op.result.type)
        sizes = plan.sizes(nest.extents, self.dims)
        self.key = nest.op.result, tuple(None if i is None else self.dims[i] for i in kept)
        self._shape = [1 if loop is None else sizes[loop] for loop in kept]
        # What a softmax knows of each row meets its scores at every step, so it stays a column.
        self._shape += [1] * (plan.softmax is not None and not nest.factors)
        self._refs = builder.scratch(self._shape, self.dtype)

    def load(self) -> Vregs:
        x = kernel.load(self._refs, self.dtype, len(self._shape))
        return x.relabelled(self.nest.results[0])

    def store(self, x: Vregs) -> None:
        kernel.store(self._refs, self.nest.by_axis(x), self._shape)


class _Gridded:
    def __init__(self, plan: Blocking, host: Host, chip: Chip) -> None:
        self._plan, self._host, self._chip = plan, host, chip
        counts = plan.counts
        self._split = [dim for dim, count in enumerate(counts) if count > 1]
        self._reduced = [dim for dim in self._split if dim >= plan.rank]
        ordered = [dim for dim in self._split if plan.carried and dim == plan.carried[1]]
        self._split.sort(key=ordered.__contains__)
        grid = [counts[dim] for dim in self._split] or [1]  # only a grid has windows
        self._builder = Builder(plan.nests[plan.root].op, chip, grid, len(self._reduced + ordered))
        self._steps = dict(zip(self._split, self._builder.steps, strict=False))
        self._blocks: dict[tuple[mlir.Value, Dims], Vregs] = {}
        self.kernel = self._builder.kernel
        with self._builder.body():
            if self._reduced:
                self._accumulate(counts)
            else:
                self._finish()

    def _finish(self) -> None:
        plan = self._plan
        shape = plan.blocks[: plan.rank]
        spans = [Span(size, 0, int(dim in self._split), dim) for dim, size in enumerate(shape)]
        refs = self._builder.output(HbmArray.of(plan.root), list(map(self._on_grid, spans)))
        kernel.store(refs, self._block_of(plan.root, plan.root_dims), shape)

    def _accumulate(self, counts: Sequence[int]) -> None:
        """Reductions add to scratch memory at each step, and the rest follows their last."""
        plan = self._plan
        totals = [_Total(self._builder, plan, nest) for nest in plan.accumulated]

        def at(ends: Sequence[int]) -> Reg:
            tests = [compare("eq", self._steps[dim], ends[dim]) for dim in self._reduced]
            return arithmetic.mask(functools.reduce(both, tests).reg)

        with scf.when(at([0] * len(counts))):
            totals[0].store(self._start(totals[0]))
            for total in totals[1:]:
                total.store(arithmetic.number(0, total.dtype))
        self._blocks.clear()
        with totals[0].nest.op.location, kernel.when(self._has_terms(totals[0])):
            if plan.softmax:
                self._add_weighted(plan.softmax, *totals)
            else:
                totals[0].store(self._step(totals[0], totals[0].load()))
        with scf.when(at([count - 1 for count in counts])):
            self._blocks.clear()
            finals = [total.load() for total in totals]
            for number, (_, loops) in enumerate(plan.softmax.sums if plan.softmax else (), 1):
                # If every score was -inf, so is their peak, and every weight is NaN.
                is_void = _is_lowest(totals[0].nest.by_axis(finals[0]).relabelled(loops))
                final = compute("arith.addf", finals[number], self._start(totals[number]))
                finals[number] = select(is_void, math.nan, final)
            for total, final in zip(totals, finals, strict=True):
                self._blocks[total.key] = total.nest.by_axis(final)
            self._finish()

    def _start(self, total: _Total) -> Vregs:
        assert total.nest.start is not None
        return self._read(total.nest, total.dims, total.nest.start)

    def _step(self, total: _Total, so_far: Vregs) -> Vregs:
        with total.nest.op.location:
            return total.nest.step(self._block(total.nest, total.dims), so_far)[0]

    def _has_terms(self, total: _Total) -> Vregs:
        """Whether this step's block has anything that a length or a mask leaves."""
        plan, has_terms = self._plan, arithmetic.number(1, dtypes.BOOL)
        for loop, length in total.nest.lengths.items():
            dim = total.dims[loop]
            if dim is not None and all(x.lengths for x in plan.accumulated):
                array = HbmArray.of(length)
                is_inside = self._builder.shorten(self._split.index(dim), array, plan.blocks[dim])
                has_terms = both(has_terms, is_inside)
        if plan.softmax and plan.softmax.mask:
            nest, condition = plan.softmax.mask
            seen = self._read(nest, plan.uses_of(nest)[0], condition)
            seen = reductions.reduce("arith.ori", seen, seen.sizes)
            has_terms = both(has_terms, blocks.from_words([blocks.scalar(seen)], seen.dtype, ()))
        return has_terms

    def _add_weighted(self, softmax: Softmax, peak: _Total, *sums: _Total) -> None:
        old = peak.load()
        peak.store(new := self._step(peak, old))
        shift = select(_is_lowest(new), 0.0, new)
        scale = peak.nest.by_axis(compute("math.exp", compute("arith.subf", old, shift)))
        self._blocks[peak.key] = peak.nest.by_axis(shift)
        for total, (_, loops) in zip(sums, softmax.sums, strict=True):
            so_far = compute("arith.mulf", total.load(), scale.relabelled(loops))
            total.store(self._step(total, so_far))

    def _scan(self, nest: Nest, dims: Dims, dim: int) -> Vregs:
        """A block of a running total. Scratch memory carries its last element to the next step."""
        (axis,), dtype = nest.unsplit, dtypes.dtype_of(nest.op.result.type)
        sizes = self._plan.sizes(nest.extents, dims)
        shape = [1 if loop == axis else size for loop, size in enumerate(sizes)]
        carry = self._builder.scratch(shape, dtype)
        with kernel.when(compare("eq", self._steps[dim], 0)):
            kernel.store(carry, reductions.identity(nest.combiner, dtype), shape)
        (totals,) = nest.step(self._block(nest, dims), kernel.load(carry, dtype, len(shape)))
        kernel.store(carry, blocks.sliced(totals, axis, sizes[axis] - 1, 1), shape)
        return totals

    def _on_grid(self, span: Span) -> Span:
        return span._replace(dim=self._split.index(span.dim) if span.sign else 0)

    def _block(self, nest: Nest, dims: Dims) -> Block:
        origins = [
            None if dim is None else arithmetic.multiply(self._steps[dim], self._plan.blocks[dim])
            for dim in dims
        ]
        read = functools.partial(self._read, nest, dims)
        return Block(self._plan.sizes(nest.extents, dims), origins, read, self._host, self._chip)

    def _block_of(self, value: mlir.Value, dims: Dims) -> Vregs:
        if (value, dims) not in self._blocks:
            nest, carried = self._plan.nests[value], self._plan.carried
            loops = self._plan.loop_dims(nest, dims)
            with nest.op.location:
                if carried and carried[0] is nest and carried[1] in self._steps:
                    result = self._scan(nest, loops, carried[1])
                else:
                    (result,) = nest.step(self._block(nest, loops))
            self._blocks[value, dims] = nest.by_axis(result)
        return self._blocks[value, dims]

    def _read(self, nest: Nest, dims: Dims, access: Access) -> Vregs:
        plan, tensor = self._plan, access.tensor
        if tensor in plan.nests:
            return self._block_of(tensor, plan.axis_dims(access, dims)).relabelled(access.labels)
        if constant := self._host.inline(tensor):
            return constant
        array, readings = HbmArray.of(tensor), plan.readings(nest, dims, access)
        layout = blocks.in_order(range(len(readings)))
        x = blocks.from_words(self._windows(array, readings, []), array.dtype, layout)
        lines = [reading.line for reading in readings]
        return terms.picked(x, access, lines, plan.sizes(nest.extents, dims))

    def _windows(
        self, array: HbmArray, readings: Sequence[Reading], spans: list[Span]
    ) -> list[Reg]:
        """The windows that have these first spans, joined along the other axes."""
        if len(spans) == len(readings):
            return kernel.read_all(self._builder.input(array, list(map(self._on_grid, spans))))
        reading, axis = readings[len(spans)], len(spans) + (len(readings) == 1)
        windows = [self._windows(array, readings, [*spans, span]) for span in reading.spans]
        return [
            blocks.join([blocks.cut(reg, axis, 0, reading.width) for reg in regs], axis)
            for regs in zip(*windows, strict=True)
        ]
