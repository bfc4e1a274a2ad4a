"""Builds one Mosaic module: its grid, its windows onto arrays, and its scratch memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....errors import ModelBuilderError, UnsupportedError, Where
from ....ir import dtypes, mlir
from ....ir.dtypes import BF16, F32, I32, I64, DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.signature import full_shape
from ....ir.trace import create, emit, new_block, to_attribute
from ..registers import blocks
from ..registers.blocks import Vregs

VMEM_LIMIT = 32 * 2**20  # what each kernel may take: half of the least that a TPU has since v5

Failure = Callable[[Sequence[int]], ModelBuilderError]  # from the values that a check recorded


class HbmArray(NamedTuple):
    """An array in the TPU's main memory."""

    key: Any  # the value that it holds, or some other name
    shape: tuple[int, ...]
    dtype: DType

    @staticmethod
    def of(value: mlir.Value) -> "HbmArray":
        return HbmArray(value, full_shape(value.type), dtypes.dtype_of(value.type))


class Span(NamedTuple):
    """A window along one axis: the block `first + sign * i`, at step `i` of a grid dimension."""

    size: int
    first: int = 0
    sign: int = 0
    dim: int = 0


@dataclass
class Kernel:
    """One launch. Each array is passed as the parts that `blocks.stored_as` lists."""

    name: str
    where: Where | None
    module: mlir.Module
    inputs: list[HbmArray] = field(default_factory=list)
    outputs: list[HbmArray] = field(default_factory=list)
    literals: dict[Hashable, Any] = field(default_factory=dict)  # constants that lowering made
    failures: list[Failure] = field(default_factory=list)  # if any, an output is keyed STATUS


STATUS = HbmArray("status", (5,), I64)  # 1 + the number of the first failed check, and its values


def read(refs: Sequence[mlir.Value], at: Sequence[mlir.Value], shape: Sequence[int]) -> list[Reg]:
    regs = [
        Reg(emit("vector.load", [ref, *at], ir.VectorType.get(list(shape), ref.type.element_type)))
        for ref in refs
    ]
    return [reg.cast(F32) if reg.dtype == BF16 else reg for reg in regs]


def write(refs: Sequence[mlir.Value], at: Sequence[mlir.Value], words: Sequence[Reg]) -> None:
    for ref, reg in zip(refs, words, strict=True):
        is_narrow = dtypes.dtype_of(ref.type) == BF16
        create("vector.store", [(blocks.to_bfloat16(reg) if is_narrow else reg).value, ref, *at])


def index(number: int) -> mlir.Value:
    return emit(
        "arith.constant",
        [],
        ir.IndexType.get(),
        value=ir.IntegerAttr.get(ir.IndexType.get(), number),
    )


def read_all(refs: Sequence[mlir.Value]) -> list[Reg]:
    return read(refs, [index(0)] * refs[0].type.rank, refs[0].type.shape)


def load(refs: Sequence[mlir.Value], dtype: DType, rank: int) -> Vregs:
    return blocks.from_words(read_all(refs), dtype, blocks.in_order(range(rank)))


def store(refs: Sequence[mlir.Value], x: Vregs, shape: Sequence[int]) -> None:
    write(refs, [index(0)] * refs[0].type.rank, blocks.row_major(x, shape).words)


class Builder:
    """A kernel under construction. Its refs can be asked for in any order."""

    def __init__(self, name: str, op: mlir.Operation, grid: Sequence[int], reduced: int) -> None:
        """The last `reduced` dimensions of the grid revisit the same output blocks."""
        self.kernel = Kernel(name, mlir.where(op), ir.Module.create(op.location))
        self._grid, self._reduced = list(grid), reduced
        # Mosaic wants inputs, outputs and scratch in that order, so until the end each ref is
        # the result of a placeholder. With it go its array's shape and its window.
        self._refs: list[list[tuple[mlir.Value, tuple[int, ...], Sequence[Span]]]] = [[], [], []]
        self._inputs: dict[Hashable, list[mlir.Value]] = {}
        with ir.InsertionPoint(self.kernel.module.body):
            self._main = create("func.func", [], [], 1, sym_name="main")
        with new_block(self._main, [dtypes.element_type(I32)] * len(grid)) as steps:
            self.steps = [
                Vregs((Reg(step),), I64, (), (0, count - 1))
                for step, count in zip(steps, grid, strict=True)
            ]

    def at_entry(self) -> Any:
        return ir.InsertionPoint.at_block_begin(mlir.body(self._main))

    def _new(self, group: int, array: HbmArray, spans: Sequence[Span] | None) -> list[mlir.Value]:
        shape = tuple(max(size, 1) for size in blocks.stored_shape(array.shape))
        window = [*[Span(1)] * (2 - len(array.shape)), *spans] if spans else list(map(Span, shape))
        refs = []
        for part in blocks.stored_as(array.dtype):
            type_ = ir.MemRefType.get([span.size for span in window], dtypes.element_type(part))
            with self.at_entry():
                refs.append(emit("memref.alloca", [[], []], type_))
            self._refs[group].append((refs[-1], shape, window))
        return refs

    def input(self, array: HbmArray, spans: Sequence[Span] | None = None) -> list[mlir.Value]:
        key = (array.key, tuple(spans or map(Span, array.shape)))
        if key not in self._inputs:
            self.kernel.inputs.append(array)
            self._inputs[key] = self._new(0, array, spans)
        return self._inputs[key]

    def output(self, array: HbmArray, spans: Sequence[Span] | None = None) -> list[mlir.Value]:
        self.kernel.outputs.append(array)
        return self._new(1, array, spans)

    def scratch(self, shape: Sequence[int], dtype: DType) -> list[mlir.Value]:
        return self._new(2, HbmArray(None, tuple(shape), F32 if dtype == BF16 else dtype), None)

    def literal(self, array: Any) -> Vregs:
        """A constant. Mosaic takes one only if all its lanes are equal, so it is an input."""
        name = object()
        self.kernel.literals[name] = array
        return load(self.input(HbmArray(name, array.shape, array.dtype)), array.dtype, array.ndim)

    @contextmanager
    def body(self) -> Iterator[None]:
        """Emits the kernel's ops, and finishes it."""
        block = mlir.body(self._main)
        with ir.InsertionPoint(block):
            yield
            create("func.return")
        self._require_fit()
        windows = [
            self._window(i, *rest)
            for i, (_, *rest) in enumerate(self._refs[0] + self._refs[1])
            if self._grid
        ]
        for ref, _, _ in (entry for group in self._refs for entry in group):
            ref.replace_all_uses_with(block.add_argument(ref.type, self._main.location))
            ref.owner.operation.erase()
        kinds = ["parallel"] * (len(self._grid) - self._reduced) + ["arbitrary"] * self._reduced
        attributes = {
            "function_type": ir.FunctionType.get([x.type for x in block.arguments], []),
            "dimension_semantics": [
                ir.Attribute.parse(f"#tpu.dimension_semantics<{x}>") for x in kinds
            ],
            "scalar_prefetch": 0,
            "scratch_operands": len(self._refs[2]),
        }
        if self._grid:
            attributes["iteration_bounds"] = ir.DenseI64ArrayAttr.get(self._grid)
            attributes["window_params"] = windows
        for name, value in attributes.items():
            self._main.attributes[name] = to_attribute(value)
        self.kernel.module.operation.attributes["sym_name"] = to_attribute(self.kernel.name)
        mlir.run_passes(self.kernel.module, "cse")

    def _require_fit(self) -> None:
        copies = (2, 2, 1) if self._grid else (1, 1, 1)  # a window loads while the last is used
        needed = sum(
            count * blocks.footprint(ref.type.shape, dtypes.dtype_of(ref.type))
            for count, group in zip(copies, self._refs, strict=True)
            for ref, _, _ in group
        )
        if needed > VMEM_LIMIT:
            raise too_large(needed, self.kernel.where)

    def _window(self, number: int, shape: Any, spans: Any) -> dict[str, Any]:
        name, word = f"window_{number}", dtypes.element_type(I32)
        type_ = ir.FunctionType.get([word] * len(self._grid), [word] * len(spans))
        with ir.InsertionPoint(self.kernel.module.body):
            function = create("func.func", [], [], 1, sym_name=name, function_type=type_)
        with new_block(function, type_.inputs) as steps:
            blocks = []
            for size, span in zip(shape, spans, strict=True):
                block, last = Reg.of(span.first, I32), (size - 1) // span.size
                if (span.first, span.sign) == (0, 1):
                    block = Reg(steps[span.dim])
                elif span.sign:
                    block += Reg(steps[span.dim]) * span.sign
                ends = (span.first, span.first + span.sign * (self._grid[span.dim] - 1))
                # Past an end of the array any block will do, since none of it is used.
                is_inside = min(ends) >= 0 and max(ends) <= last
                blocks.append(block if is_inside else block.maximum(0).minimum(last))
            create("func.return", [block.value for block in blocks])
        bounds = ir.DenseI64ArrayAttr.get([span.size for span in spans])
        return {"transform_indices": ir.FlatSymbolRefAttr.get(name), "window_bounds": bounds}


def too_large(needed: int, where: Where | None) -> UnsupportedError:
    return UnsupportedError(
        f"this needs {needed / 2**20:.0f} MiB of a TPU's VMEM at once, and a kernel has "
        f"{VMEM_LIMIT // 2**20} MiB",
        fix="Loops, vectors, gathers and running totals keep whole arrays there. Use array "
        "operations, which are split into blocks, or call the kernel on smaller parts.",
        where=where,
    )
