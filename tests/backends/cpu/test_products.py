"""The tiled product: any size, any layout, and its epilogue."""

import dataclasses
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import modelbuilder as mb
from modelbuilder.backends.cpu.calling import libraries
from modelbuilder.backends.llvm import codegen, target, unit
from modelbuilder.ir import mlir
from tests.helpers import agree, random

# Around the tile's rows, the vector's lanes, a panel, and one block of the sum.
SIZES = st.sampled_from([1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 48, 65, 130, 257, 520])


def layer(x, w, bias):
    return np.tanh(x @ w + bias)


def layer_arguments(m, k, n, dtype=np.float32):
    scale = dtype(max(k, 1) ** -0.5)
    return random(m, k, dtype=dtype), random(k, n, dtype=dtype) * scale, random(n, dtype=dtype)


def is_tiled(function, *args):
    return "product [" in mb.kernel(function).lower(*args, stage="fused")


@pytest.mark.smoke
@settings(max_examples=25)
@given(SIZES, SIZES, SIZES, st.sampled_from([np.float32, np.float64]))
def test_static_shapes(m, k, n, dtype):
    agree(layer, *layer_arguments(m, k, n, dtype))


@pytest.fixture(
    scope="module", params=["x @ w", "x @ w.T", "x.T @ w", "x[::2, ::-1] @ w[::3, ::2]"]
)
def dynamic(request):
    function = eval(f"lambda x, w, bias: np.tanh({request.param} + bias)")
    specs = [mb.spec((None,) * rank, np.float32) for rank in (2, 2, 1)]
    return request.param, function, mb.kernel(function).compile(*specs)


@settings(max_examples=80)
@given(m=SIZES | st.just(0), k=SIZES | st.just(0), n=SIZES | st.just(0))
def test_dynamic_shapes_and_layouts(dynamic, m, k, n):
    text, function, compiled = dynamic
    x, w, bias = layer_arguments(m, k, n)
    if "::" in text:
        x, w = x.repeat(2, 0), w.repeat(3, 0).repeat(2, 1)
    x, w = (
        np.ascontiguousarray(a.T) if f"{name}.T" in text else a
        for name, a in zip("xw", (x, w), strict=True)
    )
    np.testing.assert_allclose(compiled(x, w, bias), function(x, w, bias), atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_constant_weights_are_packed_when_loaded(transposed):
    _, w, bias = layer_arguments(1, 600, 150)
    stored = np.ascontiguousarray(w.T) if transposed else w

    def fixed(x):
        weights = mb.asarray(stored)
        return layer(x, weights.T if transposed else weights, bias)

    spec = mb.spec((None, 600), np.float32)
    assert "_pack" not in mb.kernel(fixed).lower(spec)
    compiled = mb.kernel(fixed).compile(spec)
    for rows in (1, 4, 100):
        x = random(rows, 600)
        np.testing.assert_allclose(compiled(x), layer(x, w, bias), atol=1e-4)


@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("bmk,bkn->bmn", (5, 20, 33), (5, 33, 18)),
        ("bmk,kn->bmn", (5, 20, 33), (33, 18)),
        ("mk,bkn->bmn", (20, 33), (5, 33, 18)),
        ("mk,kn->nm", (40, 33), (33, 18)),
        ("bqhd,bkhd->bhqk", (2, 19, 3, 16), (2, 21, 3, 16)),
        ("mij,jin->mn", (20, 6, 7), (7, 6, 18)),
        ("amk,kbn->abmn", (3, 20, 33), (33, 2, 18)),
        ("mk,kan->man", (20, 33), (33, 4, 9)),
    ],
)
def test_einsum_takes_the_tiled_path(subscripts, left, right):
    def function(a, b):
        return np.maximum(np.einsum(subscripts, a, b), 0)

    args = random(*left), random(*right)
    assert is_tiled(function, *args)
    agree(function, *args)


def both(x, w):
    product = x @ w
    return product, np.exp(-abs(product)), (product > 0).astype(np.int8)


def over_its_input(x, w):
    x[...] = x @ w


def accumulated(x, w):
    x[:, :50] += np.tanh(x @ w)[:, 20:]


@pytest.mark.parametrize(
    "function",
    [
        both,
        over_its_input,
        accumulated,
        lambda x, w: (x @ w).T + 1,
        lambda x, w: (y := x @ w) + y[::-1],
        lambda x, w: (y := x @ w) - y.mean(1, keepdims=True),
        lambda x, w: np.tanh(np.tanh(x @ w) @ w) + x,
        lambda x, w: (np.exp(-abs(x)) @ (w * w)).astype(np.float64),
        lambda x, w: (x[:, :, None] * w).sum(1),
        lambda x, w: x.astype(np.float16) @ w.astype(np.float16),
        lambda x, w: (x + 1j * x[::-1]) @ (w - 2j * w.T).conj(),
    ],
)
def test_epilogues_and_operands(function):
    agree(function, random(200, 70), random(70, 70) / 8)


def test_the_bias_and_the_activation_are_the_epilogue_of_the_product():
    assert mb.kernel(layer).lower(*layer_arguments(256, 128, 64), stage="fused") == (
        "product [256, 64, 128], keeping t0 to itself\n"
        "  t0: f32[256, 64] = addf along [128] of {mulf}(in0, in1)\n"
        "  out0: f32[256, 64] = {addf tanh}(t0, in2)\n"
    )


def test_the_layer_needs_no_temporary_but_its_panels():
    text = mb.kernel(layer).lower(*layer_arguments(256, 256, 256))
    assert text.count("call @mb_allocate") == 1
    assert text.count("call @mb_parallel") == 1


def test_products_inside_loops():
    def blocked(x, w, out):
        for i in mb.prange(x.shape[0]):
            out[i] = np.tanh(x[i] @ w)

    def twin(x, w, out):
        out[:] = np.tanh(x @ w)

    agree(
        blocked, random(9, 30, 40), random(40, 50) / 6, np.zeros((9, 30, 50), np.float32), twin=twin
    )


@pytest.mark.skipif(not target.host().is_x86, reason="it names x86 processors")
@pytest.mark.parametrize(
    ("cpu", "features", "register", "accumulators"),
    [
        ("haswell", "+avx,+fma", "ymm", 12),
        ("znver3", "+avx,+fma", "ymm", 12),
        ("skylake-avx512", "+avx512f,+fma", "zmm", 24),
        ("znver4", "+avx512f,+fma", "zmm", 24),
    ],
)
def test_the_tile_fills_the_registers_and_spills_none(cpu, features, register, accumulators):
    """Reads the inner loop that is generated for a processor which this one need not be."""
    other = dataclasses.replace(target.host(), cpu=cpu, features=features)
    with mlir.new_context(), mlir.ir.Location.unknown(), unit.building(unit.Unit(other)) as state:
        libraries.emit(f"matmul_float32_{other.vector_bytes}")
        assembly = codegen.machine(other, 3).emit_assembly(codegen.to_llvm(state))
    loop = max(re.split(r"\.LBB\w+", assembly), key=lambda block: block.count("vfmadd"))
    assert len(re.findall(f"vfmadd.*{register}", loop)) == 2 * accumulators
    assert not re.search(r"[yz]mm.*\(%r[sb]p\)\n", loop)
