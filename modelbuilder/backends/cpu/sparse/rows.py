"""Arithmetic on real or complex registers, and walking a dense row in vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir import dtypes, scf
from ....ir.dtypes import DType
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm import unit
from ...llvm.pointers import Number, Pair, Pointer, each, first_lanes, parts
from ...llvm.scalars import multiply_add as real_multiply_add

_VECTORS = 4  # that are in flight at once


def converted(x: Number, dtype: DType) -> Number:
    cast = [part.cast(dtypes.real_part(dtype)) for part in parts(x)]
    return (
        Pair(cast[0], cast[1] if len(cast) > 1 else cast[0].like(0))
        if dtype.kind == "c"
        else cast[0]
    )


def multiply_add(a: Number, b: Number, total: Number) -> Number:
    """`a * b + total`, where `a` may be a scalar and the others vectors."""
    a = each(lambda part: part.broadcast(parts(b)[0].shape), a)
    if isinstance(a, Pair) and isinstance(b, Pair) and isinstance(total, Pair):
        real = real_multiply_add(-a.imag, b.imag, real_multiply_add(a.real, b.real, total.real))
        imag = real_multiply_add(a.imag, b.real, real_multiply_add(a.real, b.imag, total.imag))
        return Pair(real, imag)
    return each(
        lambda x, y, z: real_multiply_add(x, y, z) if x.kind == "f" else x * y + z, a, b, total
    )


class Piece(NamedTuple):
    """The columns of a dense row that one register holds."""

    start: Index
    lanes: int  # 0 for a scalar
    mask: Reg | None = None

    def load(self, row: Pointer) -> Number:
        return (row + self.start).load(self.lanes, mask=self.mask)

    def store(self, row: Pointer, value: Number) -> None:
        (row + self.start).store(value, mask=self.mask)


def across(width: Index, dtype: DType, body: Callable[[Sequence[Piece]], None]) -> None:
    """Emits `body` for groups of pieces that together cover `width` columns."""
    lanes = unit.current().vector_bytes // dtypes.real_part(dtype).itemsize
    step = lanes * (_VECTORS // 2 if dtype.kind == "c" else _VECTORS)
    whole = width // step * step
    if whole != 0:
        with scf.loop(0, whole, step) as start:
            body([Piece(start + offset, lanes) for offset in range(0, step, lanes)])
    if not isinstance(width, int):
        with scf.loop(whole, width, lanes) as start:
            body([Piece(start, lanes, first_lanes(width - start, lanes))])
    elif width > whole:  # type: ignore[operator]
        starts = range(width // step * step, width, lanes)
        counts = [min(lanes, width - start) for start in starts]
        body(
            [
                Piece(start, count if count > 1 else 0)
                for start, count in zip(starts, counts, strict=True)
            ]
        )
