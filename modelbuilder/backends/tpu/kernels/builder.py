"""Builds one Mosaic module: its grid, its windows onto arrays, and its scratch memory."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ....ir import dtypes, mlir
from ....ir.dtypes import BF16, BOOL, F32, I32, I64, DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import create, emit, new_block, to_attribute
from ..chips import Chip
from ..registers import arithmetic, blocks
from ..registers.arithmetic import both, compare, compute, number
from ..registers.blocks import Vregs
from . import kernel
from .kernel import HbmArray, Kernel, Point, Span

_PREFETCHED, _INPUTS, _OUTPUTS, _SCRATCH = range(4)  # the order in which Mosaic wants its refs


class _Ref(NamedTuple):
    placeholder: mlir.Value  # until the order of the arguments is known
    array: HbmArray
    window: Sequence[Span] | None


class Builder:
    """A kernel under construction. Its refs can be asked for in any order."""

    def __init__(
        self, op: mlir.Operation, chip: Chip, grid: Sequence[int] = (), ordered: int = 0
    ) -> None:
        """The steps of the last `ordered` dimensions of the grid depend on each other."""
        self.kernel = Kernel(mlir.where(op), ir.Module.create(op.location))
        self._chip, self._grid, self.ordered = chip, list(grid), ordered
        self._refs: list[list[_Ref]] = [[], [], [], []]
        self._known: dict[Hashable, list[mlir.Value]] = {}
        self._prefetched: dict[Hashable, list[mlir.Value]] = {}
        self._aliases: list[tuple[mlir.Value, mlir.Value]] = []
        self._lengths: dict[int, tuple[HbmArray, int]] = {}
        with ir.InsertionPoint(self.kernel.module.body):
            self._main = create("func.func", [], [], 1, sym_name="main")
        with new_block(self._main, [dtypes.element_type(I32)] * len(grid)) as steps:
            self.steps = self._counters(steps)
        self.point = Point(self.steps, self._prefetched)

    def _counters(self, steps: Sequence[mlir.Value]) -> list[Vregs]:
        pairs = zip(steps, self._grid, strict=False)
        return [Vregs((Reg(step),), I64, (), (0, count - 1)) for step, count in pairs]

    def at_entry(self) -> Any:
        return ir.InsertionPoint.at_block_begin(mlir.body(self._main))

    def is_first(self, dim: int = 0) -> Vregs:
        """Whether the grid is at its first step in `dim` and in every later dimension."""
        tests = [compare("eq", step, 0) for step in self.steps[dim:]]
        return functools.reduce(both, tests) if tests else number(1, BOOL)

    def _new(
        self, group: int, array: HbmArray, spans: Sequence[Span] | None = None, space: str = ""
    ) -> list[mlir.Value]:
        shape = array.stored_shape
        window = [*[Span(1)] * (2 - len(array.shape)), *spans] if spans else list(map(Span, shape))
        space = space if array.space == "vmem" else array.space
        refs = []
        for part in blocks.stored_as(array.dtype):
            type_ = ir.MemRefType.get(
                [span.size for span in window],
                dtypes.element_type(part),
                memory_space=to_attribute(space or None),
            )
            with self.at_entry():
                refs.append(emit("memref.alloca", [[], []], type_))
            self._refs[group].append(
                _Ref(refs[-1], array, window if array.space == "vmem" else None)
            )
        return refs

    def input(
        self, array: HbmArray, spans: Sequence[Span] | None = None, own: bool = False
    ) -> list[mlir.Value]:
        """Those who ask for the same window share it, unless one needs its `own`, to overwrite."""
        key = object() if own else (array.key, array.space, tuple(spans or map(Span, array.shape)))
        if key not in self._known:
            self.kernel.inputs.append(array)
            self._known[key] = self._new(_INPUTS, array, spans)
        return self._known[key]

    def prefetch(self, array: HbmArray) -> None:
        """Puts integers in scalar memory before the grid starts, for `Point.integer`."""
        if array.key not in self._prefetched:
            array = array._replace(space="smem")
            self.kernel.inputs.insert(len(self._prefetched), array)
            self._prefetched[array.key] = self._new(_PREFETCHED, array)

    def output(
        self, array: HbmArray, spans: Sequence[Span] | None = None, over: Sequence[mlir.Value] = ()
    ) -> list[mlir.Value]:
        """With `over`, it takes the memory of that input, so what is not written is kept."""
        self.kernel.outputs.append(array)
        refs = self._new(_OUTPUTS, array, spans)
        self._aliases += zip(over, refs, strict=False)
        return refs

    def scratch(self, shape: Sequence[int], dtype: DType) -> list[mlir.Value]:
        return self._new(_SCRATCH, HbmArray(None, tuple(shape), F32 if dtype == BF16 else dtype))

    def staging(self, shape: Sequence[int], dtype: DType) -> list[mlir.Value]:
        """Scratch memory that DMA passes through, shared by all copies of this size."""
        if (key := ("staging", tuple(shape), dtype)) not in self._known:
            self._known[key] = self._new(
                _SCRATCH, HbmArray(None, tuple(shape), dtype), space="vmem"
            )
        return self._known[key]

    @functools.cached_property
    def semaphore(self) -> mlir.Value:
        space = to_attribute("semaphore_mem")
        type_ = ir.MemRefType.get([], dtypes.element_type(I32), memory_space=space)
        with self.at_entry():
            ref = emit("memref.alloca", [[], []], type_)
        self._refs[_SCRATCH].append(_Ref(ref, HbmArray(None, (), I32), None))
        return ref

    def literal(self, array: Any) -> Vregs:
        """A constant. Mosaic takes one only if all its lanes are equal, so it is an input."""
        name = object()
        self.kernel.literals[name] = array
        refs = self.input(HbmArray(name, array.shape, array.dtype))
        return kernel.load(refs, array.dtype, array.ndim)

    def shorten(self, dim: int, length: HbmArray, block: int) -> Vregs:
        """Stops the windows along `dim` at a run-time length. Tells if this step is within it."""
        self.prefetch(length)
        self._lengths[dim] = length, block
        start = arithmetic.multiply(self.steps[dim], block)
        return compare("slt", start, self.point.integer(length, number(0)))

    @contextmanager
    def body(self) -> Iterator[None]:
        """Emits the kernel's ops, and finishes it."""
        block = mlir.body(self._main)
        with ir.InsertionPoint(block):
            yield
            create("func.return")
        self._require_fit()
        passed = [*self._refs[_INPUTS], *self._refs[_OUTPUTS]]
        windows = [self._window(i, ref) for i, ref in enumerate(passed) if self._grid]
        sources = [ref.placeholder for ref in self._refs[_PREFETCHED] + self._refs[_INPUTS]]
        targets = [ref.placeholder for ref in self._refs[_OUTPUTS]]
        self.kernel.aliases = [(sources.index(a), targets.index(b)) for a, b in self._aliases]
        for ref, _, _ in (entry for group in self._refs for entry in group):
            ref.replace_all_uses_with(block.add_argument(ref.type, self._main.location))
            ref.owner.operation.erase()
        kinds = ["parallel"] * (len(self._grid) - self.ordered) + ["arbitrary"] * self.ordered
        attributes = {
            "function_type": ir.FunctionType.get([x.type for x in block.arguments], []),
            "dimension_semantics": [
                ir.Attribute.parse(f"#tpu.dimension_semantics<{x}>") for x in kinds
            ],
            "scalar_prefetch": len(self._refs[_PREFETCHED]),
            "scratch_operands": len(self._refs[_SCRATCH]),
        }
        if self._grid:
            attributes["iteration_bounds"] = ir.DenseI64ArrayAttr.get(self._grid)
            attributes["window_params"] = windows
        for name, value in attributes.items():
            self._main.attributes[name] = to_attribute(value)
        mlir.run_passes(self.kernel.module, "cse")

    def _require_fit(self) -> None:
        def size(type_: mlir.Type) -> int:
            return blocks.footprint(type_.shape, dtypes.dtype_of(type_))

        # A window loads while the last is used.
        copies = (0, 2, 2, 1) if self._grid else (0, 1, 1, 1)
        self.kernel.vmem_limit = self._chip.vmem_limit
        self.kernel.vmem = sum(
            count * size(ref.placeholder.type)
            for count, group in zip(copies, self._refs, strict=True)
            for ref in group
            if ref.window
        )
        types = {x.type for op in mlir.walk(self._main) for x in op.results}
        largest = max((size(x) for x in types if isinstance(x, ir.VectorType)), default=0)
        if (needed := max(self.kernel.vmem, largest)) > self._chip.vmem_limit:
            raise self._chip.too_large(needed, self.kernel.where)

    def _window(self, number: int, ref: _Ref) -> dict[str, Any]:
        if ref.window is None:
            return {}
        name, word = f"window_{number}", dtypes.element_type(I32)
        scalars = [x.placeholder.type for x in self._refs[_PREFETCHED]]
        type_ = ir.FunctionType.get([word] * len(self._grid) + scalars, [word] * len(ref.window))
        with ir.InsertionPoint(self.kernel.module.body):
            function = create("func.func", [], [], 1, sym_name=name, function_type=type_)
        with new_block(function, type_.inputs) as arguments:
            point = self._point(arguments)
            pairs = zip(ref.array.stored_shape, ref.window, strict=True)
            create("func.return", [self._place(point, size, span).value for size, span in pairs])
        bounds = ir.DenseI64ArrayAttr.get([span.size for span in ref.window])
        return {"transform_indices": ir.FlatSymbolRefAttr.get(name), "window_bounds": bounds}

    def _point(self, arguments: Sequence[mlir.Value]) -> Point:
        """What an index map is given. A window that does not move is not fetched again."""
        rest, steps = iter(arguments[len(self._grid) :]), self._counters(arguments)
        point = Point(
            steps, {k: [next(rest) for _ in refs] for k, refs in self._prefetched.items()}
        )
        for dim, (length, block) in self._lengths.items():
            end = arithmetic.bounded(point.integer(length, number(0)), 0, self._grid[dim] * block)
            last = compute("arith.divsi", arithmetic.maximum(arithmetic.subtract(end, 1), 0), block)
            steps[dim] = arithmetic.minimum(steps[dim], last)
        return point

    def _place(self, point: Point, size: int, span: Span) -> Reg:
        if span.place:
            return span.place(point).reg
        block, last = Reg.of(span.first, I32), (size - 1) // span.size
        if (span.first, span.sign) == (0, 1):
            block = point.steps[span.dim].reg
        elif span.sign:
            block += point.steps[span.dim].reg * span.sign
        ends = (span.first, span.first + span.sign * (self._grid[span.dim] - 1))
        # Past an end of the array any block will do, since none of it is used.
        return block if min(ends) >= 0 and max(ends) <= last else block.maximum(0).minimum(last)
