"""Walks a dense row in vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir import dtypes, scf
from ....ir.dtypes import DType
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm import unit
from ...llvm.pointers import Number, Pointer, first_lanes

_VECTORS = 4  # that are in flight at once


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
    elif starts := range(width // step * step, width, lanes):
        counts = {start: min(lanes, width - start) for start in starts}
        body([Piece(start, count if count > 1 else 0) for start, count in counts.items()])
