"""The processors' own dot products, which add two or four narrow products to each 32-bit lane."""

from collections.abc import Mapping
from typing import NamedTuple

from ....ir import dtypes
from ....ir.dtypes import BF16, F32, I8, I16, I32, U8, DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import emit
from ...llvm import unit


class Dot(NamedTuple):
    name: str
    left: DType
    right: DType
    # By the bytes in a vector: LLVM's intrinsic, then the sets of features that have it.
    forms: Mapping[int, tuple[str, ...]]
    is_swapped: bool = False  # the intrinsic takes the right factor first
    is_offset: bool = False  # the right factor is stored with 128 added, to make it unsigned
    accumulates: bool = True

    @property
    def sums(self) -> DType:
        return F32 if self.left == BF16 else I32

    @property
    def is_available(self) -> bool:
        state = unit.current()
        choices = self.forms.get(state.vector_bytes, ())[1:]
        return any(all(map(state.target.has, features.split())) for features in choices)

    def add(self, a: Reg, b: Reg, total: Reg) -> Reg:
        """`total` plus the products of the elements in each lane of `a` and `b`."""
        width = 4 * total.shape[0]
        narrow = ir.VectorType.get([width // self.left.itemsize], dtypes.element_type(self.left))
        operands = [emit("llvm.bitcast", [x.value], narrow) for x in (a, b)]
        operands = [total.value] * self.accumulates + operands[:: -1 if self.is_swapped else 1]
        result = Reg(unit.call_values(f"llvm.{self.forms[width][0]}", operands, total.value.type))
        return result if self.accumulates else total + result


_VNNI = {
    16: ("x86.avx512.vpdpbusd.128", "avxvnni", "avx512vnni avx512vl"),
    32: ("x86.avx512.vpdpbusd.256", "avxvnni", "avx512vnni avx512vl"),
    64: ("x86.avx512.vpdpbusd.512", "avx512vnni"),
}
_PAIRS = {  # LLVM joins this and the addition into one instruction where there is VNNI
    16: ("x86.sse2.pmadd.wd", "sse2"),
    32: ("x86.avx2.pmadd.wd", "avx2"),
    64: ("x86.avx512.pmaddw.d.512", "avx512bw"),
}
_BFLOAT16 = {
    16: ("x86.avx512bf16.dpbf16ps.128", "avx512bf16 avx512vl"),
    32: ("x86.avx512bf16.dpbf16ps.256", "avx512bf16 avx512vl"),
    64: ("x86.avx512bf16.dpbf16ps.512", "avx512bf16"),
}

# The fastest come first.
DOTS = {
    dot.name: dot
    for dot in [
        Dot("vnnius", U8, I8, _VNNI),
        Dot("vnnisu", I8, U8, _VNNI, is_swapped=True),
        Dot("vnniss", I8, I8, _VNNI, is_swapped=True, is_offset=True),
        Dot("pmaddwd", I16, I16, _PAIRS, accumulates=False),
        Dot("dpbf16ps", BF16, BF16, _BFLOAT16),
        Dot("sdot", I8, I8, {16: ("aarch64.neon.sdot.v4i32.v16i8", "dotprod")}),
        Dot("udot", U8, U8, {16: ("aarch64.neon.udot.v4i32.v16i8", "dotprod")}),
        Dot("bfdot", BF16, BF16, {16: ("aarch64.neon.bfdot.v4f32.v8bf16", "bf16")}),
    ]
}
