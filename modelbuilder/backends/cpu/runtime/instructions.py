"""The processors' own dot products, which add two or four narrow products to each 32-bit lane."""

from collections.abc import Mapping
from typing import NamedTuple

from ....ir import dtypes, mlir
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
    offset: int = 0  # is added to the right factor, from -offset up, to make it unsigned
    accumulates: bool = True
    # If not 0, each lane keeps two 16-bit sums, which together can take this many products.
    most_terms: int = 0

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
        name, sums = f"llvm.{self.forms[4 * total.shape[0]][0]}", total.value
        sums = _as_vector_of(I16, total) if self.most_terms else sums
        factors = [_as_vector_of(self.left, x) for x in ((b, a) if self.is_swapped else (a, b))]
        result = Reg(unit.call_values(name, [sums] * self.accumulates + factors, sums.type))
        return Reg(_as_vector_of(self.sums, result if self.accumulates else Reg(sums) + result))

    def finished(self, total: Reg) -> Reg:
        """The sums that `add` has made, with one in each lane."""
        if not self.most_terms:
            return total
        return DOTS["pmaddwd"].add(total, total.like(0x10001), total.like(0))

    def offsets(self, lanes: int) -> Reg:
        return Reg.of(0x01010101 * self.offset, I32, (lanes,))

    def start(self, excess: Reg) -> Reg:
        """What to `add` to, given the finished sums of the left factor's products by `offsets`."""
        return (-excess >> 1 & 0xFFFF) * 0x10001 if self.most_terms else -excess


def _as_vector_of(dtype: DType, x: Reg) -> mlir.Value:
    lanes = x.shape[0] * x.dtype.itemsize // dtype.itemsize
    return emit("llvm.bitcast", [x.value], ir.VectorType.get([lanes], dtypes.element_type(dtype)))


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
_BYTES = {  # these saturate, unless the unsigned factor is small
    16: ("x86.ssse3.pmadd.ub.sw.128", "ssse3"),
    32: ("x86.avx2.pmadd.ub.sw", "avx2"),
    64: ("x86.avx512.pmaddubs.w.512", "avx512bw"),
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
        Dot("vnniss", I8, I8, _VNNI, is_swapped=True, offset=128),
        Dot("pmaddubsw", I8, I8, _BYTES, True, offset=8, accumulates=False, most_terms=32),
        Dot("pmaddwd", I16, I16, _PAIRS, accumulates=False),
        Dot("dpbf16ps", BF16, BF16, _BFLOAT16),
        Dot("sdot", I8, I8, {16: ("aarch64.neon.sdot.v4i32.v16i8", "dotprod")}),
        Dot("udot", U8, U8, {16: ("aarch64.neon.udot.v4i32.v16i8", "dotprod")}),
        Dot("bfdot", BF16, BF16, {16: ("aarch64.neon.bfdot.v4f32.v8bf16", "bf16")}),
    ]
}
