"""Recognises matrix products among reductions, and puts them in the form that `tiling` takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir import dtypes, symbolic
from ..ir.dtypes import BOOL, F32, F64, I32
from ..ir.symbolic import Shape
from . import codes, inlining
from .formulas import (
    Apply,
    Constant,
    Lazy,
    Load,
    Node,
    apply,
    axes,
    axis_indices,
    cost,
    loads,
    replaced,
    stride_of,
    substituted,
)
from .operations import Operation
from .queue import Queue
from .stages import Stage, most_of

_SMALLEST = 4096  # multiply-adds; below this, calling the tile costs more than it saves
_SMALLEST_COMPLEX = 16  # rows, and columns
_SMALLEST_INLINED = 2**14  # elements; a smaller temporary stays in cache
_FEWEST_NARROW = 16  # columns; with fewer, threads have to share the sum instead
_CHEAP_CODES, _CHEAP_FACTOR, _COSTLY_FACTOR = 4, 12, 64
_ONE_BLOCK = 512  # columns
_LONGEST_PERIOD = 256  # columns that a block may have to be a multiple of
_MULTIPLY = Operation("arith.mulf", F32, F32)
_SUMS_OF_PRODUCTS = {
    F32: ("arith.addf", "arith.mulf"),
    F64: ("arith.addf", "arith.mulf"),
    I32: ("arith.addi", "arith.muli"),
}


class Product(NamedTuple):
    stage: Stage
    layout: list[list[int]]  # the groups of kept loops that became batches, rows and columns
    shape: Shape  # of those loops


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


class _Roles(NamedTuple):
    """The factors of a sum of products, and its loops by which of them they move in."""

    left: Node
    right: Node
    rows: list[int]
    columns: list[int]
    depth: list[int]

    @staticmethod
    def of(stage: Stage) -> "_Roles":
        symbols, kept = stage.axes, stage.kept
        left, right = sorted(stage.value.inputs, key=lambda x: symbols[kept - 1] in x.axes)
        rows = [loop for loop in range(kept) if symbols[loop] not in right.axes]
        columns = [loop for loop in range(kept) if symbols[loop] in right.axes - left.axes]
        return _Roles(left, right, rows, columns, list(range(kept, len(symbols))))


def is_depth_major(stage: Stage, factor: Node, across: int) -> bool:
    """Whether `factor` lies in memory along the last loop, rather than along the loop `across`."""
    alone = replace(stage, value=factor)
    return alone.gathers_along(-1) < alone.gathers_along(across)


def _is_narrow(factor: Node) -> bool:
    """Whether `factor` is unpacked from fewer bits."""
    largest = max(loads(factor), key=lambda read: len(read.axes), default=factor)
    return largest.dtype != BOOL and largest.dtype.itemsize < factor.dtype.itemsize


def _better_stored(stage: Stage, queue: Queue) -> tuple[bool, bool]:
    """For each factor, whether a copy beats computing it a block at a time."""
    left, right, rows, columns, _ = _Roles.of(stage)
    # The left is computed again for each block of columns.
    is_wide = most_of(stage.loops[loop] for loop in columns) > _ONE_BLOCK
    is_costly = cost(left) > (_CHEAP_FACTOR if is_wide else _COSTLY_FACTOR)
    # A copy costs nothing if it joins the loop that makes what it reads.
    inputs = (read.storage for read in loads(left) if len(read.axes) > 1 or not rows)
    can_join = any(x in queue.written and not queue.formula_of(x) for x in inputs)
    is_free = bool(left.inputs) and not _is_narrow(left) and can_join
    return is_costly or is_free, cost(right) > _COSTLY_FACTOR


def _with_formulas(stage: Stage, queue: Queue) -> Stage:
    """`stage`, reading no large temporary that it could compute as it goes."""
    for read in stage.reads:
        if most_of(read.storage.shape) >= _SMALLEST_INLINED and read in loads(stage.value):
            source = queue.formula_of(read.storage)
            if source and (other := inlining.inlined(stage, read, source)):
                roles, is_right = _Roles.of(other), read in loads(_Roles.of(stage).right)
                if other.kept - 1 in roles.columns and not _better_stored(other, queue)[is_right]:
                    return _with_formulas(other, queue)
    return stage


def _with_left_codes(stage: Stage, queue: Queue, store: Callable[[Lazy], Lazy]) -> Stage | None:
    """`stage` as a product of integer codes, if it is one. Of the left factor, it stores those."""
    left, right, *_ = _Roles.of(stage)
    source = isinstance(left, Load) and _is_narrow(right) and queue.formula_of(left.storage, True)
    if source and isinstance(left, Load):
        stage = inlining.inlined(stage, left, source) or stage
    stage = replace(stage, value=apply(_MULTIPLY, *_Roles.of(stage)[:2]))
    if not (pair := codes.of_factors(stage)):
        return None
    raw = pair[0].codes
    while isinstance(raw, Apply) and raw.operation.name in ("arith.extsi", "arith.extui"):
        raw = raw.inputs[0]
    if raw.dtype.itemsize == 1 and cost(raw) > _CHEAP_CODES:
        return replace(stage, value=replaced(stage.value, {raw: _in_memory(stage, raw, (), store)}))
    return stage if cost(raw) <= _CHEAP_FACTOR else None


def _along_right_factor(stage: Stage) -> Stage:
    """Orders the sum so that its last loop walks along the right factor's memory, if one does."""
    _, right, _, _, depth = _Roles.of(stage)
    alone = replace(stage, value=right)
    walking = [
        loop
        for loop in depth
        if any(stride_of(read.offset, stage.axes[loop]) == 1 for read in alone.reads)
    ]
    last = min(reversed(walking), key=alone.gathers_along, default=depth[-1])
    order = sorted(range(len(stage.loops)), key=lambda loop: loop == last)
    return stage.regrouped([[loop] for loop in order]).merged(stage.kept)


def _column_run(stage: Stage, roles: _Roles) -> list[list[int]]:
    """The loops of columns. A block of a row-major factor should be wide, so may span several."""
    run = _trailing_run(stage, roles.columns)
    groups, period = [run], symbolic.product(stage.loops[loop] for loop in run)
    if is_depth_major(stage, roles.right, run[-1]):
        return groups
    while isinstance(period, int) and period <= _LONGEST_PERIOD:
        if (loop := groups[0][0] - 1) not in roles.columns:
            break
        groups.insert(0, [loop])
        period *= stage.loops[loop]
    return groups


def recognise(stage: Stage, queue: Queue, store: Callable[[Lazy], Lazy]) -> Product | None:
    """`stage` as a tiled product, if it is a sum of products that is worth tiling.

    `store` puts a factor into memory.
    """
    value, computes = stage.value, queue.target.computes_factors
    if not (isinstance(value, Apply) and stage.combine and stage.kept and stage.reduced):
        return None
    if (stage.combine.name, value.operation.name) != _SUMS_OF_PRODUCTS.get(value.dtype):
        return None
    if value.dtype == I32 and not computes:
        return None
    roles = _Roles.of(stage)
    m, n, k = (most_of(stage.loops[loop] for loop in group) for group in roles[2:])
    if stage.kept - 1 not in roles.columns or m * n * k < _SMALLEST or n < 4:
        return None
    if computes:
        stage = _along_right_factor(_with_formulas(stage, queue))
    right = _Roles.of(stage).right
    is_fixed = isinstance(right, Load) and right.storage.constant is not None
    # With one row nothing is reused, so only weights that are packed, or are to be, gain.
    if m == 1 and not is_fixed and not (computes and _is_narrow(right) and n >= _FEWEST_NARROW):
        return None
    coded = _with_left_codes(stage, queue, store) if computes and value.dtype == F32 else None
    left, right, rows, columns, depth = roles = _Roles.of(stage := coded or stage)
    stores_left, stores_right = _better_stored(stage, queue) if computes else (True, True)
    left = _in_memory(stage, left, (), store) if stores_left and not coded else left
    right = _in_memory(stage, right, columns, store) if stores_right else right
    stage = replace(stage, value=apply(value.operation, left, right))
    across = _column_run(stage, roles) if computes else [_trailing_run(stage, columns)]
    groups = [_trailing_run(stage, rows), *across]
    batches = [loop for loop in range(stage.kept) if not any(loop in group for group in groups)]
    groups[:0] = ([loop] for loop in sorted(batches, key=rows.__contains__))
    tiled = stage.regrouped([*groups, *([[loop] for loop in depth] if computes else [depth])])
    return Product(replace(tiled, column_loops=len(across)), groups, stage.loops[: stage.kept])


def by_parts(terms: Lazy, count: int, reduce: Callable[..., Lazy]) -> Node | None:
    """A large complex product, summed over its last `count` axes, as four real ones."""
    product, symbols = terms.node, axes(len(terms.shape) - count)
    if not isinstance(product, Apply) or product.operation.name != "complex.mul":
        return None
    sizes = dict(zip(symbols, terms.shape, strict=False))
    for other in product.inputs:
        if most_of(sizes[axis] for axis in sizes.keys() - other.axes) < _SMALLEST_COMPLEX:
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
