"""Emits the kernel for a plan: each step of its grid computes one block of the result."""

import functools
from collections.abc import Sequence

from ....ir import dtypes, mlir, scf
from ....ir.registers import Reg
from ..registers import arithmetic, blocks
from ..registers.arithmetic import both, compare
from ..registers.blocks import Vregs
from ..registers.reductions import Precision
from . import kernel, terms
from .blocking import Blocking, Dims, Reading
from .host import Host, is_splat
from .kernel import Builder, HbmArray, Kernel, Span
from .terms import Access, Block, Nest


def inline(host: Host, value: mlir.Value) -> Vregs | None:
    """A constant whose lanes are all equal."""
    array = host.constant(value)
    if array is None or not is_splat(array):
        return None
    return arithmetic.number(array.flat[0] if array.size else 0, array.dtype)


def lower(name: str, plan: Blocking, host: Host, precision: Precision) -> Kernel:
    with plan.nests[plan.root].op.location:
        return _Gridded(name, plan, host, precision).kernel


class _Gridded:
    def __init__(self, name: str, plan: Blocking, host: Host, precision: Precision) -> None:
        self._plan, self._host, self._precision = plan, host, precision
        counts = [-(-n // block) for n, block in zip(plan.extents, plan.blocks, strict=True)]
        self._split = [dim for dim, count in enumerate(counts) if count > 1]
        self._reduced = [dim for dim in self._split if dim >= plan.rank]
        grid = [counts[dim] for dim in self._split] or [1]  # only a grid has windows
        self._builder = Builder(name, plan.nests[plan.root].op, grid, len(self._reduced))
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
        """The reduction adds to scratch memory at each step, and the rest follows its last."""
        plan = self._plan
        nest, dims = plan.accumulated_use()
        assert nest.start is not None
        value, kept = nest.op.result, nest.results[0]
        sizes, dtype = plan.sizes(nest.extents, dims), dtypes.dtype_of(value.type)
        shape = [1 if loop is None else sizes[loop] for loop in kept]
        total = self._builder.scratch(shape, dtype)

        def at(ends: Sequence[int]) -> Reg:
            tests = [compare("eq", self._steps[dim], ends[dim]) for dim in self._reduced]
            return arithmetic.mask(functools.reduce(both, tests).reg)

        with scf.when(at([0] * len(counts))):
            kernel.store(total, nest.by_axis(self._read(nest, dims, nest.start)), shape)
        self._blocks.clear()
        with nest.op.location:
            so_far = kernel.load(total, dtype, len(shape)).relabelled(kept)
            kernel.store(total, nest.by_axis(nest.step(self._block(nest, dims), so_far)[0]), shape)
        with scf.when(at([count - 1 for count in counts])):
            key = value, tuple(None if loop is None else dims[loop] for loop in kept)
            self._blocks = {key: kernel.load(total, dtype, len(shape))}
            self._finish()

    def _on_grid(self, span: Span) -> Span:
        return span._replace(dim=self._split.index(span.dim) if span.sign else 0)

    def _block(self, nest: Nest, dims: Dims) -> Block:
        origins = [
            None if dim is None else arithmetic.multiply(self._steps[dim], self._plan.blocks[dim])
            for dim in dims
        ]

        sizes, read = (
            self._plan.sizes(nest.extents, dims),
            functools.partial(self._read, nest, dims),
        )
        return Block(sizes, origins, read, self._host, self._precision)

    def _block_of(self, value: mlir.Value, dims: Dims) -> Vregs:
        if (value, dims) not in self._blocks:
            nest = self._plan.nests[value]
            with nest.op.location:
                (result,) = nest.step(self._block(nest, self._plan.loop_dims(nest, dims)))
            self._blocks[value, dims] = nest.by_axis(result)
        return self._blocks[value, dims]

    def _read(self, nest: Nest, dims: Dims, access: Access) -> Vregs:
        plan, tensor = self._plan, access.tensor
        if tensor in plan.nests:
            return self._block_of(tensor, plan.axis_dims(access, dims)).relabelled(access.labels)
        if constant := inline(self._host, tensor):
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
