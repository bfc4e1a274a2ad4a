"""`mb.generic`: a linalg.generic whose operands are indexed by letters."""

from collections.abc import Callable, Sequence
from typing import Any

from ...errors import ShapeError, TraceError
from ...ir import routines, structured, trace
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.structured import Operand
from ...ir.symbolic import Index
from ..core import operands
from ..core.values import Array, Tensor, describe, from_reg

Indexed = tuple[Any, str]


def generic(body: Callable[..., Any], ins: Sequence[Indexed], outs: Sequence[Indexed]) -> Any:
    """Runs `body` at every point of a loop nest, and updates the outputs in place.

    Each operand is an array and one letter for each of its axes. `body` takes an element of each
    input, then of each output, and returns the outputs' new elements. Letters that no output has
    are reduced. Returns the output, or a tuple if there are several.

    >>> @mb.kernel
    ... def shortest(a, b):
    ...     paths = mb.full((2, 2), np.inf)
    ...     step = lambda x, y, best: np.minimum(best, x + y)
    ...     return mb.generic(step, [(a, "ik"), (b, "kj")], [(paths, "ij")])
    >>> shortest(np.eye(2), np.eye(2))
    array([[0., 1.],
           [1., 0.]])
    """
    if not outs or not all(isinstance(array, Array) for array, _ in outs):
        raise TraceError(
            "mb.generic needs traced arrays to write to", fix="Make them with mb.zeros."
        )
    indexed = [(operands.as_array(array), letters) for array, letters in (*ins, *outs)]
    sizes: dict[str, Index] = {}
    for array, letters in indexed:
        if len(letters) != array.ndim:
            raise ShapeError(f"'{letters}' needs one letter for each axis of {describe(array)}")
        for letter, size in zip(letters, array._shape, strict=True):
            message = f"the index '{routines.literal(letter)}' has the sizes {{}} and {{}}"
            sizes[letter] = routines.require_equal(
                sizes.get(letter, size), size, ShapeError, message
            )
    loops, targets = list(sizes), [array for array, _ in outs]
    # Elements that are vectors exist only in memrefs, and linalg does not mix those with tensors.
    in_memory = any(isinstance(a._cell.value.type.element_type, ir.VectorType) for a, _ in indexed)
    for array in targets:
        array._target().reach(write=in_memory)
    if in_memory and not all(array._cell.in_buffer for array, _ in indexed):
        raise TraceError("with memrefs of vectors, every operand of mb.generic must be a memref")
    sources = [
        Operand(
            array.value if in_memory else array._tensor(),
            tuple(map(loops.index, letters)),
            array.dtype,
        )
        for array, letters in indexed
    ]

    def step(*elements: Reg) -> list[Reg]:
        region.op = ir.InsertionPoint.current.block.owner.operation
        results = body(*map(from_reg, elements))
        results = results if isinstance(results, tuple | list) else [results]
        if len(results) != len(outs) or any(isinstance(x, Array) or x is None for x in results):
            raise TraceError(f"the body of mb.generic must return {len(outs)} scalars or vectors")
        pairs = zip(results, elements[len(ins) :], strict=True)
        return [operands.to_reg(new, old.dtype).broadcast(old.shape) for new, old in pairs]

    with trace.nested("mb.generic", None) as region:
        results = structured.generic(len(loops), sources[: len(ins)], sources[len(ins) :], step)
    for array, result in zip(targets, results, strict=not in_memory):
        array[...] = Tensor._of(result, array._shape, array.dtype)
    return targets[0] if len(targets) == 1 else tuple(targets)
