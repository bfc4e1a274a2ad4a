"""Sorts short rows by a fixed network of exchanges, with one row in each lane of the vectors."""

import math
from collections.abc import Iterator
from contextlib import ExitStack

from ....fusion.formulas import Lazy
from ....ir import symbolic
from ....ir.dtypes import DType
from ....ir.registers import Reg
from ....ir.symbolic import Shape
from ...llvm import unit
from ..interleaved import Group
from ..loops import tasks
from ..loops.lowering import Lowering

_LONGEST = 32
_ELEMENT_CYCLES = 3


def covers(shape: Shape, dtype: DType, is_stable: bool) -> bool:
    """A network is not stable, which shows only in the order of 0.0 and -0.0."""
    is_short = isinstance(shape[-1], int) and 1 < shape[-1] <= _LONGEST and 0 not in shape
    return is_short and dtype.itemsize >= 4 and dtype.kind in ("iu" if is_stable else "iuf")


def _exchanges(length: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange, which suits any length."""
    top = 1 << ((length - 1).bit_length() - 1)
    for bit in (top >> shift for shift in range(top.bit_length())):
        yield from ((i, i + bit) for i in range(length - bit) if not i & bit)
        for span in (top >> shift for shift in range((top // bit).bit_length() - 1)):
            yield from ((i, i + span - bit) for i in range(length - span + bit) if i & bit)


def _in_order(values: list[Reg]) -> list[Reg]:
    for i, j in _exchanges(len(values)):
        is_reversed, a, b = values[j] < values[i], values[i], values[j]
        values[i], values[j] = is_reversed.select(b, a), is_reversed.select(a, b)
    return values


def _nan_last(values: list[Reg]) -> list[Reg]:
    """Sorts each NaN as infinity, and then puts as many back at the end."""
    count = values[0].like(0)
    for value in values:
        count += value.is_nan().select(count.like(1), 0)
    ordered = _in_order([(x < math.inf).select(x, math.inf) for x in values])
    return [(count >= len(values) - i).select(math.nan, x) for i, x in enumerate(ordered)]


def sort(lowering: Lowering, rows: Lazy, dtype: DType) -> Lazy:
    count, length = symbolic.product(rows.shape[:-1]), rows.shape[-1]
    assert isinstance(length, int)
    lanes = unit.current().vector_bytes // dtype.itemsize
    if isinstance(count, int):
        lanes = min(lanes, 1 << (count - 1).bit_length())
    result = lowering.new(rows.shape, rows.dtype)
    source, target = lowering.pointer(lowering.contiguous(rows)), lowering.pointer(result)
    groups, work = symbolic.ceildiv(count, lanes), count * length * _ELEMENT_CYCLES
    with tasks.grid((groups,), work) as (number,), ExitStack() as cleanup:
        group = Group(rows.dtype, lanes, True, cleanup)
        row = group.matrix(1, length)
        group.move_to(number * lanes, count)
        group.load(source, row)
        values = [row.vectors[i].bitcast(dtype) for i in range(length)]
        for i, value in enumerate((_nan_last if dtype.kind == "f" else _in_order)(values)):
            row.vectors[i] = value
        group.store(row, target, lambda vector: vector)
    return result
