"""Recognises matrix products among reductions, and puts them in the form that `tiling` takes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ..ir import dtypes, symbolic
from ..ir.dtypes import F32, F64
from ..ir.symbolic import Index
from .formulas import Apply, Constant, Lazy, Load, Node, apply, axes, axis_indices, substituted
from .operations import Operation
from .stages import Stage

_SMALLEST = 4096  # multiply-adds; below this, calling the tile costs more than it saves
_SMALLEST_COMPLEX = 16  # rows, and columns


def _most(sizes: Iterable[Index]) -> float:
    bound = symbolic.upper_bound(symbolic.product(sizes))
    return math.inf if bound is None else bound


def _trailing_run(stage: Stage, loops: Sequence[int]) -> list[int]:
    """The longest end of `loops` that can be walked as one loop."""
    return next((list(loops[i:]) for i in range(len(loops)) if stage.can_merge(loops[i:])), [])


def _in_memory(
    stage: Stage, factor: Node, last: Sequence[int], store: Callable[[Lazy], Lazy]
) -> Node:
    """`factor` as a view whose reduced loops are one run. A copy has the `last` loops innermost."""
    symbols, depth = stage.axes, range(stage.kept, len(stage.loops))
    if Lazy((), factor).is_view and replace(stage, value=factor).can_merge(depth):
        return factor
    used = [loop for loop, axis in enumerate(symbols) if axis in factor.axes or loop in depth]
    used.sort(key=lambda loop: loop in last)
    compact = dict(zip((symbols[loop] for loop in used), axis_indices(len(used)), strict=True))
    copy = store(Lazy(tuple(stage.loops[loop] for loop in used), substituted(factor, compact)))
    return copy.at([symbols[loop].poly for loop in used])


def recognise(stage: Stage, store: Callable[[Lazy], Lazy]) -> tuple[Stage, list[list[int]]] | None:
    """`stage` as a tiled product, if it is a sum of products that is worth tiling.

    Also gives the groups of its kept loops that became batches, rows and columns. `store` puts a
    factor into memory.
    """
    value, symbols, kept = stage.value, stage.axes, stage.kept
    if not (isinstance(value, Apply) and stage.combine and kept and value.dtype in (F32, F64)):
        return None
    if (stage.combine.name, value.operation.name) != ("arith.addf", "arith.mulf"):
        return None
    left, right = sorted(value.inputs, key=lambda factor: symbols[kept - 1] in factor.axes)
    rows = [loop for loop in range(kept) if symbols[loop] not in right.axes]
    columns = [loop for loop in range(kept) if symbols[loop] in right.axes - left.axes]
    depth = list(range(kept, len(symbols)))
    m, n, k = (_most(stage.loops[loop] for loop in group) for group in (rows, columns, depth))
    is_fixed = isinstance(right, Load) and right.storage.constant is not None
    # With one row nothing is reused, so only weights that are packed beforehand gain.
    if kept - 1 not in columns or m * n * k < _SMALLEST or n < 4 or (m == 1 and not is_fixed):
        return None
    factors = _in_memory(stage, left, (), store), _in_memory(stage, right, columns, store)
    stage = replace(stage, value=apply(value.operation, *factors))
    rows, columns = _trailing_run(stage, rows), _trailing_run(stage, columns)
    groups = [*([loop] for loop in range(kept) if loop not in rows + columns), rows, columns]
    return replace(stage.regrouped([*groups, depth]), is_tiled=True), groups


def by_parts(terms: Lazy, count: int, reduce: Callable[..., Lazy]) -> Node | None:
    """A large complex product, summed over its last `count` axes, as four real ones."""
    product, symbols = terms.node, axes(len(terms.shape) - count)
    if not isinstance(product, Apply) or product.operation.name != "complex.mul":
        return None
    sizes = dict(zip(symbols, terms.shape, strict=False))
    for other in product.inputs:
        if _most(sizes[axis] for axis in sizes.keys() - other.axes) < _SMALLEST_COMPLEX:
            return None
    real = dtypes.real_part(terms.dtype)
    add, subtract, multiply = (
        Operation(f"arith.{name}f", real, real) for name in ("add", "sub", "mul")
    )
    left, right = (
        [apply(Operation(f"complex.{part}", terms.dtype, real), factor) for part in ("re", "im")]
        for factor in product.inputs
    )
    rr, ri, ir, ii = (
        reduce(Lazy(terms.shape, apply(multiply, a, b)), count, add, Constant(real, (), 0)).node
        for a in left
        for b in right
    )
    create = Operation("complex.create", real, terms.dtype)
    return apply(create, apply(subtract, rr, ii), apply(add, ri, ir))
