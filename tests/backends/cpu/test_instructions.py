"""The dot-product tiles of every processor: compiled for it, and run here or with a stand-in."""

import re

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.backends.cpu.calling import libraries
from modelbuilder.backends.cpu.runtime.instructions import DOTS, Dot
from modelbuilder.backends.llvm import codegen, target, unit
from modelbuilder.backends.llvm.pointers import shuffle
from modelbuilder.ir import mlir
from modelbuilder.ir.dtypes import BF16, F32, I8, I16, I32, U8
from modelbuilder.ir.registers import Reg
from modelbuilder.ir.trace import emit
from tests.backends.cpu.large_programs import rounded
from tests.backends.cpu.test_factors import assert_close, codes
from tests.helpers import random

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
ZEN4 = X86, "znver4", "+avx512f,+avx512bw,+avx512vl,+avx512vnni,+avx512bf16"
ALDER_LAKE = X86, "alderlake", "+avx,+avx2,+avxvnni"
NEOVERSE = ARM, "neoverse-v1", "+dotprod,+bf16"


@pytest.mark.parametrize(
    ("processor", "name", "instruction"),
    [
        (ZEN4, "vnniss", "vpdpbusd"),
        (ZEN4, "pmaddwd", "vpdpwssd|vpmaddwd"),
        (ZEN4, "dpbf16ps", "vdpbf16ps"),
        (ALDER_LAKE, "vnnius", r"\{vex\}\s+vpdpbusd"),
        ((X86, "haswell", "+avx,+avx2"), "pmaddwd", "vpmaddwd"),
        ((X86, "haswell", "+avx,+avx2"), "pmaddubsw_float32", "vpmaddubsw"),
        ((X86, "skylake-avx512", "+avx512f,+avx512bw"), "pmaddubsw_float32", "vpmaddubsw"),
        ((X86, "nehalem", "+sse2,+ssse3"), "pmaddubsw_float32", "pmaddubsw"),
        ((X86, "nehalem", "+sse2"), "pmaddwd", "pmaddwd"),
        (NEOVERSE, "sdot", "sdot"),
        (NEOVERSE, "sdot_float32", "sdot"),
        (NEOVERSE, "udot", "udot"),
        (NEOVERSE, "bfdot", "bfdot"),
    ],
)
def test_each_tile_compiles_to_its_instruction(processor, name, instruction):
    other = target.Target(*processor, cores=1)
    with mlir.new_context(), mlir.ir.Location.unknown(), unit.building(unit.Unit(other)) as state:
        assert DOTS[name.removesuffix("_float32")].is_available
        libraries.emit(f"matmul_{name}_{other.vector_bytes}")
        assembly = codegen.machine(other, 3).emit_assembly(codegen.to_llvm(state))
    counts = [len(re.findall(instruction, block)) for block in re.split(r"\.LBB\w+", assembly)]
    assert max(counts) == 2 * (other.registers * 3 // 4)


# What the manuals say that each instruction reads its two vectors as.
_READS = {"vpdpbusd": (U8, I8), "dpbf16ps": (BF16, BF16), "sdot": (I8, I8)}


def stand_in(intrinsic, total, *vectors):
    def widened(vector, dtype):
        if dtype != BF16:
            return Reg(vector, dtype).cast(I32)
        bits = emit("llvm.bitcast", [vector], Reg(vector).type_for(I16))
        return (Reg(bits).cast(I32) << 16).bitcast(F32)

    a, b = map(widened, vectors, _READS[intrinsic.split(".")[3]])
    total, terms = Reg(total), a * b
    group = terms.shape[0] // total.shape[0]
    for first in range(group):
        total += shuffle(terms, terms, range(first, terms.shape[0], group))
    return total.value


@pytest.fixture
def dot(request, monkeypatch):
    """Makes this the processor's only dot product."""
    name, call_values = request.param, unit.call_values

    def call(callee, operands, result):
        is_ours = any(callee == f"llvm.{form[0]}" for form in DOTS[name].forms.values())
        return stand_in(callee, *operands) if is_ours else call_values(callee, operands, result)

    monkeypatch.setattr(unit, "call_values", call)
    monkeypatch.setattr(Dot, "is_available", property(lambda other: other.name == name))
    return DOTS[name]


@pytest.mark.slow
@pytest.mark.parametrize("dot", ["vnnius", "vnnisu", "vnniss", "dpbf16ps"], indirect=True)
def test_packing_and_offsets_with_a_stand_in_for_the_instruction(dot):
    check_products(dot, 128)


def check_products(dot, width):
    def products(a, b, turned):
        a = a.astype(dot.sums)
        return a @ b.astype(dot.sums), a @ turned.T.astype(dot.sums)

    specs = [mb.spec((None, None), dtype) for dtype in (dot.left, dot.right, dot.right)]
    kernel = mb.kernel(products, schedule=mb.Schedule(vector_width=width))
    assert dot.name in kernel.lower(*specs)
    run = kernel.compile(*specs)
    for m, k, n in [(5, 1, 1), (7, 0, 5), (13, 67, 70), (8, 2051, 17), (20, 6, 600)]:
        a, b = codes(m, k).astype(dot.left), codes(k, n, dtype=np.int8).astype(dot.right)
        np.testing.assert_array_equal(run(a, b, b.T.copy()), products(a, b, b.T))


@pytest.mark.parametrize(("dot", "width"), [("vnniss", 512), ("sdot", 128)], indirect=["dot"])
def test_quantized_weights_with_a_stand_in_for_the_instruction(dot, width):
    check_quantized(dot, width)


def check_quantized(dot, width):
    def products(x, weights):
        return [rounded(x) @ mb.nn.dequantize(w) for w in weights]

    weights = [mb.nn.quantize(random(224, 77), bits) for bits in (4, 8)]
    kernel = mb.kernel(products, schedule=mb.Schedule(vector_width=width))
    arguments = mb.spec((None, 224), F32), weights
    assert dot.name in kernel.lower(*arguments)
    run = kernel.compile(*arguments)
    for x in (random(3, 224), random(13, 224)):
        assert_close(np.array(run(x, weights)), np.array(products(x, weights)))


OWN = [
    (name, 8 * size)
    for name, dot in DOTS.items()
    for size, (_, *choices) in dot.forms.items()
    if any(all(map(target.host().has, features.split())) for features in choices)
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), OWN)
def test_each_instruction_that_this_processor_has(name, width, monkeypatch):
    monkeypatch.setattr(Dot, "is_available", property(lambda other: other.name == name))
    check = check_quantized if DOTS[name].most_terms else check_products
    check(DOTS[name], width)
