"""The kernel for a matrix product and its epilogue.

A workgroup is a square of threads, and computes a square of results. It brings one slab of each
factor after another into workgroup memory, and each thread keeps a few sums in registers.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ...fusion.formulas import Node, Storage
from ...fusion.grouping import Group
from ...fusion.indices import nest, unravel
from ...ir import scf, symbolic
from ...ir.registers import Reg
from ...ir.symbolic import Index, ceildiv, is_nonnegative, to_reg
from . import groups
from .launches import barrier
from .memory import Memory, Place

if TYPE_CHECKING:
    from .target import Device

_FEWEST_ROWS = 4  # with fewer, most of a square would be wasted


def _square(rows: Index, columns: Index) -> tuple[int, int]:
    """The threads along a side, and the results of each along it."""
    if is_nonnegative(63 - rows) or is_nonnegative(63 - columns):
        return 8, 1
    return 16, 4 if is_nonnegative(rows - 512) and is_nonnegative(columns - 512) else 2


def _clamped(index: Index, size: Index, block: int) -> Index:
    """An index that may be past the end, in a last block that is not whole, brought back inside."""
    return (
        index if size % block == 0 else symbolic.from_reg(to_reg(index).minimum(to_reg(size - 1)))
    )


def emit(device: "Device", group: Group, local: list[Storage], allocate: groups.Allocate) -> None:
    product, *epilogue = group.stages
    *batches, m, n, k = product.loops
    if is_nonnegative(_FEWEST_ROWS - 1 - m):
        groups.emit_apart(device, group, allocate)
        return
    *outer, down, across, along = product.axes
    (left, right), dtype = product.value.inputs, product.target.dtype
    # Every access to these is at the thread's own result, so one variable can hold each.
    fleeting = [stage.target.storage for stage in group.stages if stage.target.storage in local]
    for storage in group.storages:
        if storage not in fleeting:
            allocate(storage)
    side, reach = _square(m, n)
    span = side * reach
    counts = (*batches, ceildiv(m, span), ceildiv(n, span))
    squares = device.launcher.workgroup_each("product", symbolic.product(counts), side * side)
    with squares as (square, thread):
        *batch, top, start = unravel(square, counts)
        place = device.place.moved(dict(zip(outer, batch, strict=True)))
        y, x = thread // side, thread % side
        rows = [top * span + y + side * i for i in range(reach)]
        columns = [start * span + x + side * j for j in range(reach)]
        a, b = (Memory.shared(dtype, span * side) for _ in range(2))

        def padded(factor: Node, at: Place, depth: Index) -> Reg:
            element = at.moved({along: _clamped(depth, k, side)})(factor)
            return element if k % side == 0 else (to_reg(k - depth) > 0).select(element, 0)

        def multiply(step: Index, sums: Sequence[Reg]) -> list[Reg]:
            lefts = [a[(y + side * i) * side + step] for i in range(reach)]
            rights = [b[step * span + x + side * j] for j in range(reach)]
            pairs = zip(itertools.product(lefts, rights), sums, strict=True)
            return [u.fma(v, total) for (u, v), total in pairs]

        def absorb_slab(depth: Index, sums: Sequence[Reg]) -> list[Reg]:
            for i, (row, column) in enumerate(zip(rows, columns, strict=True)):
                at = place.moved({down: _clamped(row, m, span), across: _clamped(column, n, span)})
                a[(y + side * i) * side + x] = padded(left, at, depth + x)
                b[y * span + x + side * i] = padded(right, at, depth + y)
            barrier()
            sums = scf.fold(0, side, 1, sums, multiply)
            barrier()
            return sums

        totals = scf.fold(0, k, side, [Reg.of(0, dtype)] * reach**2, absorb_slab)
        sums = Memory.private(dtype, reach**2)
        for number, total in enumerate(totals):
            sums[number] = total
        for storage in fleeting:
            storage.pointer = replace(Memory.private(storage.dtype), is_scalar=True)
        with nest((reach, reach)) as (i, j):
            row, column = rows[0] + side * i, columns[0] + side * j
            with scf.when((to_reg(m - row) > 0) & (to_reg(n - column) > 0)):
                at = place.moved({down: row, across: column})
                at.store(product.target, sums[i * reach + j])
                for stage in epilogue:
                    at.store(stage.target, at(stage.value))
