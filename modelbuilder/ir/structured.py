"""Builders for the linalg, tensor and memref ops that array code becomes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import blobs, dtypes, mlir, symbolic
from .dtypes import DType
from .mlir import DYNAMIC, ir
from .registers import Reg
from .symbolic import Index, Shape
from .trace import create, emit, new_block

# For each dimension of a value, the loop that indexes it; None means "always 0".
Dims = tuple[int | None, ...]
SKIPS_MASKED = "mb.skips_masked"


class Operand(NamedTuple):
    """A tensor, and how a nest of loops reads it."""

    value: mlir.Value
    dims: Dims
    dtype: DType

    def through(self, loops: Sequence[int | None]) -> "Operand":
        """The same operand in a nest where its loop `i` is `loops[i]`."""
        return self._replace(dims=tuple(None if d is None else loops[d] for d in self.dims))


def static_sizes(indices: Sequence[Index]) -> list[int]:
    return [index if isinstance(index, int) else DYNAMIC for index in indices]


def dynamic_values(indices: Sequence[Index]) -> list[mlir.Value]:
    return [symbolic.to_value(index) for index in indices if not isinstance(index, int)]


def tensor_type(shape: Shape, dtype: DType) -> mlir.Type:
    return ir.RankedTensorType.get(static_sizes(shape), dtypes.element_type(dtype))


def empty(shape: Shape, dtype: DType) -> mlir.Value:
    return emit("tensor.empty", dynamic_values(shape), tensor_type(shape, dtype))


def fill(shape: Shape, scalar: Reg) -> mlir.Value:
    target = empty(shape, scalar.dtype)
    op = create("linalg.fill", [[scalar.value], [target]], [target.type], 1)
    with new_block(op, [scalar.value.type] * 2) as (value, _):
        create("linalg.yield", [value])
    return op.result


def dense(array: np.ndarray[Any, Any], type_: mlir.Type) -> mlir.Value:
    """A constant of a real dtype other than bfloat16, which the bindings cannot read back."""
    bits = np.ascontiguousarray(array).view(dtypes.signless(array.dtype))
    return emit("arith.constant", [], type_, value=blobs.attribute(bits, type_))


def affine_map(rank: int, dims: Dims) -> Any:
    results = [ir.AffineConstantExpr.get(0) if d is None else ir.AffineDimExpr.get(d) for d in dims]
    return ir.AffineMap.get(rank, 0, results)


def iterator_types(dialect: str, rank: int, kept: Sequence[int | None]) -> list[Any]:
    kinds = ("parallel" if loop in kept else "reduction" for loop in range(rank))
    return [ir.Attribute.parse(f"#{dialect}.iterator_type<{kind}>") for kind in kinds]


def generic(
    rank: int,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    body: Callable[..., Sequence[Reg]],
    name: str = "linalg.generic",
) -> list[mlir.Value]:
    """A linalg op over `rank` loops. Those that no output mentions are reductions.

    `body` maps one element of each input and output to the outputs' new elements.
    """
    operands = [*inputs, *outputs]
    kept = [d for output in outputs for d in output.dims]
    op = create(
        name,
        [[operand.value for operand in inputs], [operand.value for operand in outputs]],
        [o.value.type for o in outputs if isinstance(o.value.type, ir.RankedTensorType)],
        1,
        indexing_maps=[affine_map(rank, operand.dims) for operand in operands],
        iterator_types=iterator_types("linalg", rank, kept) if name == "linalg.generic" else None,
    )
    with new_block(op, [operand.value.type.element_type for operand in operands]) as arguments:
        elements = [Reg(a, operand.dtype) for a, operand in zip(arguments, operands, strict=True)]
        create("linalg.yield", [result.value for result in body(*elements)])
    return list(op.results)


def tabulate(
    shape: Shape, dtype: DType, inputs: Sequence[Operand], element: Callable[..., Reg]
) -> mlir.Value:
    """A new tensor, each of whose elements is `element` of the inputs' elements."""
    output = Operand(empty(shape, dtype), tuple(range(len(shape))), dtype)
    if 0 in shape:
        return output.value
    return generic(len(shape), inputs, [output], lambda *xs: [element(*xs[:-1])])[0]


def accumulate(
    loops: Shape,
    inputs: Sequence[Operand],
    kept: Sequence[int],
    start: Reg,
    step: Callable[..., Reg],
    name: str = "linalg.generic",
) -> mlir.Value:
    """Reduces over the loops that are not `kept`. `step` takes the inputs, then the total."""
    totals = fill(tuple(loops[loop] for loop in kept), start)
    if 0 in loops:
        return totals
    used = [loop for loop, size in enumerate(loops) if loop in kept or size != 1]
    renumbered = [used.index(loop) if loop in used else None for loop in range(len(loops))]
    mentioned = {*kept, *(d for operand in inputs for d in operand.dims)}
    # A loop takes its extent from an operand, so one that only broadcasts needs a stand-in.
    extents = [
        Operand(empty((loops[loop],), dtypes.BOOL), (loop,), dtypes.BOOL)
        for loop in used
        if loop not in mentioned
    ]
    operands = [*inputs, *extents, Operand(totals, tuple(kept), start.dtype)]
    *ins, out = (operand.through(renumbered) for operand in operands)
    return generic(len(used), ins, [out], lambda *xs: [step(*xs[: len(inputs)], xs[-1])], name)[0]


def allow_skipping(product: mlir.Value) -> None:
    """Lets back ends leave out the terms of a product that a mask has made zero.

    That changes the result only where such a term would be zero times infinity or NaN.
    """
    product.owner.attributes[SKIPS_MASKED] = ir.UnitAttr.get()


def arranged(operand: Operand, shape: Shape) -> mlir.Value:
    """`operand` as a tensor of `shape`, transposed and broadcast as its dims say."""
    in_order = all(
        d == i or (d is None and shape[i : i + 1] == (1,)) for i, d in enumerate(operand.dims)
    )
    if in_order and operand.value.type == tensor_type(shape, operand.dtype):
        return operand.value
    return tabulate(shape, operand.dtype, [operand], lambda x: x)


def loop_index(loop: int) -> Index:
    """The position in one loop, inside the body of a generic."""
    return symbolic.Symbol(emit("linalg.index", [], ir.IndexType.get(), dim=loop), low=0).poly


def extract(tensor: mlir.Value, indices: Sequence[Index], dtype: DType) -> Reg:
    operands = [tensor, *map(symbolic.to_value, indices)]
    return Reg(emit("tensor.extract", operands, dtypes.element_type(dtype)), dtype)


def reshape(tensor: mlir.Value, shape: Shape, dtype: DType) -> mlir.Value:
    sizes_type = ir.RankedTensorType.get([len(shape)], ir.IndexType.get())
    sizes = emit("tensor.from_elements", [symbolic.to_value(size) for size in shape], sizes_type)
    return emit("tensor.reshape", [tensor, sizes], tensor_type(shape, dtype))


class Box(NamedTuple):
    """A rectangular, evenly stepped part of an array."""

    offsets: Shape
    sizes: Shape
    strides: Shape

    def emit(self, name: str, sources: Sequence[mlir.Value], result: mlir.Type) -> mlir.Value:
        """One of the ops that take offsets, sizes and strides, each static or dynamic."""
        static = {
            f"static_{part}": ir.DenseI64ArrayAttr.get(static_sizes(indices))
            for part, indices in zip(self._fields, self, strict=True)
        }
        return emit(name, [*sources, *map(dynamic_values, self)], result, **static)


def strided_memref_type(
    source: mlir.Type, sizes: Shape, strides: Sequence[int], offset: int
) -> mlir.Type:
    layout = ir.StridedLayoutAttr.get(offset, list(strides))
    return ir.MemRefType.get(static_sizes(sizes), source.element_type, layout, source.memory_space)


def subview(buffer: mlir.Value, box: Box) -> mlir.Value:
    # The verifier wants exactly the layout that MLIR would infer.
    def times(a: int, b: int) -> int:
        return 0 if 0 in (a, b) else DYNAMIC if DYNAMIC in (a, b) else a * b

    strides, offset = buffer.type.get_strides_and_offset()
    shifts = [offset, *map(times, strides, static_sizes(box.offsets))]
    strides = list(map(times, strides, static_sizes(box.strides)))
    offset = DYNAMIC if DYNAMIC in shifts else sum(shifts)
    type_ = strided_memref_type(buffer.type, box.sizes, strides, offset)
    return box.emit("memref.subview", [buffer], type_)


def snapshot(buffer: mlir.Value) -> mlir.Value:
    """A tensor of what `buffer` holds now."""
    type_ = ir.RankedTensorType.get(buffer.type.shape, buffer.type.element_type)
    return emit("bufferization.to_tensor", [buffer], type_)
