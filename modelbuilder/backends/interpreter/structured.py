"""The rule for linalg ops. The body runs once, on arrays with one axis for each loop."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import ShapeError
from ...ir import dtypes, mlir, nests
from ...ir.combiners import COMBINERS
from ...ir.dtypes import BOOL
from ...ir.nests import Structured
from .machine import Machine, require_inside, rule
from .scalars import FUNCTIONS, as_unsigned

_PRODUCTS = ("arith.mulf", "arith.muli", "complex.mul")


@rule("linalg.index")
def _index(machine: Machine, op: mlir.Operation) -> list[Any]:
    return [machine.indices[mlir.attribute(op, "dim")]]


def extents_of(op: mlir.Operation, nest: Structured, operands: Sequence[Any]) -> list[int]:
    """The size of each loop, on which the operands must agree."""
    shapes = [np.shape(operand) for operand in operands]
    candidates = nest.extents(shapes)
    if any(len(set(sizes)) != 1 for sizes in candidates):
        message = f"the operands of {op.name} have the shapes {', '.join(map(str, shapes))}"
        raise ShapeError(message, where=mlir.where(op))
    return [sizes[0] for sizes in candidates]


@rule("linalg.*")
def _structured(machine: Machine, op: mlir.Operation, *operands: Any) -> list[Any]:
    nest: Structured = machine.once(op, Structured)
    extents = extents_of(op, nest, operands)
    outputs = [np.array(x) if len(op.results) else x for x in operands[nest.input_count :]]
    arrays, outer = [*operands[: nest.input_count], *outputs], machine.indices
    if all(extents):
        combiner = nest.combiner() if nest.reduced and nest.is_pure else None
        # Loops that Python has to walk: all of them, the reductions, or none.
        walked = range(nest.rank) if not nest.is_pure else [] if combiner else nest.reduced
        grid = np.indices(
            [1 if loop in walked else n for loop, n in enumerate(extents)], sparse=True
        )
        for point in itertools.product(*(range(extents[loop]) for loop in walked)):
            fixed = dict(zip(walked, map(np.int64, point), strict=True))
            machine.indices = [fixed.get(loop, grid[loop]) for loop in range(nest.rank)]
            _run_body(machine, op, nest, arrays, extents, combiner, is_whole=not walked)
    machine.indices = outer
    return outputs[: len(op.results)]


def _run_body(
    machine: Machine,
    op: mlir.Operation,
    nest: Structured,
    arrays: Sequence[Any],
    extents: Sequence[int],
    combiner: tuple[str, mlir.Value] | None,
    is_whole: bool,
) -> None:
    elements, keys = [], []
    for array, indices, dims in zip(arrays, nest.indices, nest.dims, strict=True):
        key: Any = None
        if is_whole and is_spreadable(array := np.asarray(array), dims):
            elements.append(spread(array, dims, extents))
        else:
            key = tuple(nests.evaluate(index, machine.indices) for index in indices)
            require_inside(op, np.shape(array), key)
            elements.append(np.asarray(array)[key].copy())
        keys.append(key)
    if combiner:
        machine.values.update(zip(nest.block.arguments, elements, strict=True))
        results = [_reduce(machine, nest, extents, *combiner, elements[-1])]
    else:
        results = machine.run(nest.block, elements)
    results = [np.array(x) for x in results] if len(results) > 1 else results  # may view outputs
    for number, result in enumerate(results, nest.input_count):
        if keys[number] is None:
            elements[number][...] = result
        else:
            arrays[number][keys[number]] = (
                result if keys[number] else np.reshape(result, arrays[number].shape)
            )


def is_spreadable(array: Any, dims: Sequence[int | None]) -> bool:
    """Whether the axes of `array` follow different loops, or have size 1."""
    loops = [loop for loop in dims if loop is not None]
    fixed = [size for loop, size in zip(dims, array.shape, strict=True) if loop is None]
    return len(set(loops)) == len(loops) and all(size == 1 for size in fixed)


def spread(array: Any, dims: Sequence[int | None], extents: Sequence[int]) -> Any:
    """A view of such an array, with one axis for each loop."""
    order = sorted(range(len(dims)), key=lambda axis: dims[axis] or 0)
    return array.transpose(order).reshape([n if i in dims else 1 for i, n in enumerate(extents)])


def summed_product(nest: Structured, name: str, term: mlir.Value) -> mlir.Operation | None:
    """The op that makes `term`, if it is a product which the combiner `name` only adds up."""
    op = mlir.producer(term)
    is_product = op is not None and op in nest.body and op.name in _PRODUCTS
    is_sum = COMBINERS[name].ufunc is np.add and dtypes.dtype_of(term.type) != BOOL
    return op if is_product and is_sum and len(list(term.uses)) == 1 else None


def _reduce(
    machine: Machine,
    nest: Structured,
    extents: Sequence[int],
    name: str,
    term: mlir.Value,
    start: Any,
) -> Any:
    product = summed_product(nest, name, term)
    skipped = {mlir.producer(nest.yielded[0]), product}
    machine.execute([op for op in nest.body if op not in skipped])
    if product is None:
        terms = np.broadcast_to(machine.values[term], extents)
        return combine(name, start, terms, nest.reduced).reshape(start.shape)
    a, b = (np.array(machine.values[x], ndmin=nest.rank, copy=None) for x in product.operands)
    return start + contract(a, b, extents, nest.reduced)


def _precise(dtype: np.dtype[Any]) -> Any:
    """Sums are taken in double precision, so that they are at least as accurate as any order."""
    return {"f": np.float64, "V": np.float64, "c": np.complex128}.get(dtype.kind, dtype)


def combine(name: str, start: Any, terms: Any, axes: Sequence[int]) -> Any:
    """`start` combined with all of `terms` along `axes`, by the scalar op `name`."""
    ufunc, dtype = COMBINERS[name].ufunc, terms.dtype
    ufunc = np.bitwise_xor if dtype == BOOL and ufunc is np.add else ufunc
    terms = as_unsigned(terms) if COMBINERS[name].is_unsigned else terms
    total = ufunc.reduce(
        terms, tuple(axes), _precise(terms.dtype) if ufunc is np.add else terms.dtype
    )
    return FUNCTIONS[name](start, np.reshape(total, np.shape(start)).astype(dtype))


def contracted_shape(a: Any, b: Any, reduced: Sequence[int]) -> list[int]:
    pairs = zip(a.shape, b.shape, strict=True)
    return [1 if axis in reduced else max(pair) for axis, pair in enumerate(pairs)]


def contract(a: Any, b: Any, extents: Sequence[int], reduced: Sequence[int]) -> Any:
    """The sum of `a * b` over the `reduced` axes, which stay as axes of size 1."""
    operands: list[Any] = []
    for factor in (a, b):
        shape = [
            extents[i] if i in reduced and a.shape[i] == b.shape[i] else n
            for i, n in enumerate(factor.shape)
        ]
        factor = np.broadcast_to(factor, shape).astype(_precise(a.dtype))
        operands += [factor.squeeze(), [axis for axis, size in enumerate(shape) if size != 1]]
    shape = contracted_shape(a, b, reduced)
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    # With optimize, einsum uses BLAS, but also sums a factor first if it can, which loses NaNs.
    shared = all((a.shape[i] == 1) == (b.shape[i] == 1) for i in reduced)
    total = np.einsum(*operands, kept, optimize=shared and a.dtype.kind == "f")
    return np.reshape(total, shape).astype(a.dtype)
