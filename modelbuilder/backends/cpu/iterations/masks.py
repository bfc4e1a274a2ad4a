"""Truths in vectors, on processors that have no registers for masks.

There a comparison fills each lane with ones or zeros, and a choice reads them as they are. Left to
itself, LLVM packs them into the narrowest lanes between any two ops, and then spreads them again.
"""

import operator

import numpy as np

from ....ir import mlir
from ....ir.dtypes import BOOL
from ....ir.registers import Reg
from ...llvm import unit
from ...llvm.pointers import any_lane, intrinsic, shuffle

LOGICAL = ("arith.andi", "arith.ori", "arith.xori")


class Masks:
    def __init__(self, width: int, itemsize: int) -> None:
        """`itemsize` is that of the numbers which are mostly compared and chosen."""
        self.dtype = BOOL if unit.current().target.has("avx512f") else np.dtype(f"i{itemsize}")
        self._width = width
        self._wide: dict[mlir.Value, Reg] = {}

    def widened(self, truth: Reg) -> Reg:
        """`truth`, in every lane."""
        if self.dtype == BOOL:
            return truth.broadcast((self._width,))
        if truth.value in self._wide:
            return self._wide[truth.value]
        return self.fenced(truth.convert("arith.extsi", self.dtype)).broadcast((self._width,))

    def fenced(self, wide: Reg) -> Reg:
        """The same bits. This takes no instruction, but the optimiser does not look through it."""
        if wide.dtype == BOOL:
            return wide
        bits = wide.bitcast(np.dtype(f"f{self.dtype.itemsize}"))
        return intrinsic("llvm.arithmetic.fence", bits).bitcast(self.dtype)

    def narrowed(self, wide: Reg) -> Reg:
        if wide.dtype == BOOL:
            return wide
        truth = wide < 0
        self._wide[truth.value] = wide
        return truth

    def any(self, truth: Reg) -> Reg:
        wide = self.widened(truth)
        while (count := wide.shape[0]) * self.dtype.itemsize > unit.current().vector_bytes:
            halves = (shuffle(wide, wide, range(x, x + count // 2)) for x in (0, count // 2))
            wide = operator.or_(*halves)
        return any_lane(wide if wide.dtype == BOOL else wide < 0)

    def combine(self, name: str, a: Reg, b: Reg) -> Reg:
        """One of the `LOGICAL` ops."""
        return self.narrowed(self.widened(a).apply(name, self.widened(b)))
