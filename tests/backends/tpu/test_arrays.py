"""Array kernels match NumPy, whole in VMEM and split into ragged blocks."""

import re

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from examples.cholesky import cholesky, positive_definite
from tests.backends.tpu.models import dense, layer_norm, network, network_arguments, softmax
from tests.helpers import random

BF16 = ml_dtypes.bfloat16
both_ways = pytest.mark.parametrize("blocked", [False, True], ids=["whole", "blocked"])


def assigned(key, value=lambda x, part: part * 2):
    def kernel(x):
        x[key] = value(x, x[key])

    return kernel


def shifted(x):
    x[3:, :-5] += x[:-3, 5:]


MATRIX = {
    "pointwise": lambda x: np.where(x > 0, x * x, -x) + 1,
    "broadcasts": lambda x: x * x[0] + x[:, -1:] - x[5, 200],
    "transpose": lambda x: x.T + 1,
    "with its transpose": lambda x: x[:, :37] - x[:, :37].T,
    "sums": lambda x: (x.sum(0), x.sum(1), x.sum()),
    "extremes": lambda x: (x.max(0), x.min(1, keepdims=True), x.max()),
    "centred": lambda x: (x - x.max(0), x - x.min(1, keepdims=True), x - x.max()),
    "argmax": lambda x: (x.argmax(1), x.argmin()),
    "truth": lambda x: ((x > 2).any(1), (x > -2).all(0), (x > 0).sum(), ~(x > 0) ^ (x < 1)),
    "slices": lambda x: (x[3:30, 7:290], x[9], x[:, 131], x[-2:, -3:]),
    "steps": lambda x: (x[1::3, ::2], x[::-1, 250:3:-1]),
    "assign": assigned(np.s_[5:33, 100:270]),
    "assign steps": assigned(np.s_[::2, 1::3]),
    "assign a column": assigned(np.s_[:, 140], lambda x, part: x[:, 3]),
    "assign a number": assigned(np.s_[10:, :200], lambda x, part: 3),
    "assign an element": assigned(np.s_[20, 150], lambda x, part: part + x[-1, 0]),
    "overlap": shifted,
    "join": lambda x: (np.concatenate([x, -x[:5]]), np.pad(x, 3), np.roll(x, 7, 1)),
    "reshape": lambda x: (x + 1).reshape(-1, 3, 20).max(1) * 2,
    "running total": lambda x: (x.cumsum(0), x.cumsum(1)),
    "positions": lambda x: (np.tril(x, 130), np.diagonal(x, 100)),
    "gather": lambda x: (x[[3, -1, 3]], np.take_along_axis(x, x.argmax(1)[:, None], 1)),
}


@both_ways
@pytest.mark.parametrize("name", MATRIX)
def test_float32(on_tpu, name, blocked):
    on_tpu(MATRIX[name], random(37, 300), blocked=blocked)


@pytest.mark.parametrize("dtype", [np.int32, BF16])
@pytest.mark.parametrize("name", ["pointwise", "transpose", "extremes", "slices", "assign steps"])
def test_other_dtypes(on_tpu, name, dtype):
    on_tpu(MATRIX[name], random(37, 300, dtype=dtype), blocked=True)


@both_ways
def test_bool_arguments_and_results(on_tpu, blocked):
    def kernel(a, b):
        a[2:9, 5:] = b[:7, :-5]
        return (a & b).T, a.any(0), a.sum(1), a == b

    on_tpu(kernel, random(37, 300) > 0, random(37, 300, seed=1) > 0, blocked=blocked)


@both_ways
def test_an_int32_sum_does_not_wrap(on_tpu, blocked):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (20, 300), np.int32)
    on_tpu(lambda x: (x.sum(1), x.sum(), x.sum(0, np.int32), x[:3].prod(0)), x, blocked=blocked)


def test_a_bfloat16_sum_accumulates_in_float32(on_tpu):
    total = on_tpu(np.sum, np.ones((32, 512), BF16), twin=lambda a: BF16(16384), blocked=True)
    assert total == 16384


@both_ways
def test_nan_in_any_block_reaches_the_extreme(on_tpu, blocked):
    x = random(20, 300)
    x[np.arange(0, 20, 2), np.arange(10) * 33] = np.nan
    on_tpu(lambda x: (x.max(1), x.min(0), x.argmax(1)), x, blocked=blocked)


@both_ways
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.transpose(2, 0, 1) * 2,
        lambda x: x.transpose(1, 0, 2).copy(),
        lambda x: (x.sum(0), x.max((0, 2)), x.mean(1, keepdims=True) - x),
        lambda x: x[::-1, 1:, 3] + x[:, :-1, 4],
    ],
)
def test_three_axes(on_tpu, function, blocked):
    on_tpu(function, random(3, 19, 140), blocked=blocked)


@both_ways
def test_one_axis_and_none(on_tpu, blocked):
    on_tpu(lambda x, s: (x[1:] * s, x @ x, s + 1), random(1000), np.float32(3), blocked=blocked)


def test_empty_arrays(on_tpu):
    on_tpu(lambda a, b: (a @ b, a + 1, a.sum(1), b), random(3, 0), random(0, 4))


def test_constants_and_python_numbers(on_tpu):
    weights = random(5, 7)

    def kernel(x, scale, count):
        return x * weights * (scale / 3) + count + np.linspace(0, 1, 7).astype(np.float32)

    on_tpu(kernel, random(5, 7, seed=1), 2.5, 3)


@both_ways
@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("mk,nk->mn", (20, 300), (140, 300)),
        ("km,kn->nm", (150, 20), (150, 140)),
        ("mk,k->m", (140, 300), (300,)),
        ("bmk,kn->bmn", (3, 10, 140), (140, 20)),
        ("bhqd,bhkd->bhqk", (2, 3, 10, 20), (2, 3, 140, 20)),
        ("mab,abn->mn", (10, 3, 140), (3, 140, 20)),
        ("mk,akn->man", (10, 140), (3, 140, 20)),
    ],
)
def test_contractions(on_tpu, subscripts, left, right, blocked):
    on_tpu(lambda a, b: np.einsum(subscripts, a, b), random(*left), random(*right), blocked=blocked)


@both_ways
def test_generic_loop_nests(on_tpu, blocked):
    def kernel(a, b):
        paths, low, high = mb.full((len(a), b.shape[1]), np.inf, a.dtype), a[0] * 0, a[1] * 0
        mb.generic(
            lambda x, y, best: np.minimum(best, x + y), [(a, "ik"), (b, "kj")], [(paths, "ij")]
        )
        mb.generic(lambda x, *_: (x - 1, x + 1), [(b[:, :140], "ii")], [(low, "i"), (high, "i")])
        return paths, low, high

    def twin(a, b):
        return (a[:, :, None] + b).min(1), b.diagonal() - 1, b.diagonal() + 1

    on_tpu(kernel, random(10, 140), random(140, 150), twin=twin, blocked=blocked)


@pytest.mark.parametrize("dtype", [np.int32, bool])
def test_a_product_of_columns_on_the_vector_unit(on_tpu, dtype):
    on_tpu(lambda x: x.T @ x, random(9, 130, dtype=dtype))


def test_slices_and_transpositions_beside_a_reshape_need_no_kernel(on_tpu, launched):
    def kernel(x):
        return x[3:, 20:].reshape(37, 1, 28, 10).T, x.T.reshape(-1, 8)

    on_tpu(kernel, random(40, 300, dtype=np.int64))
    assert not launched


@both_ways
def test_conversions_beside_a_reshape(on_tpu, blocked):
    def kernel(x, codes):
        wide = x.astype(np.float32).reshape(20, 3, 100).transpose(1, 0, 2).copy()
        shared = (wide * 1.01).T.reshape(-1, 6)
        rounded = (wide / 3).mT.reshape(30, -1).astype(BF16)
        return wide, shared, shared.astype(BF16), rounded, codes.astype(np.int64).reshape(-1, 4).T

    arguments = random(20, 300, dtype=BF16), random(10, 130, dtype=np.int8)
    on_tpu(kernel, *arguments, blocked=blocked, rtol=0, atol=0)


def test_integer_and_bfloat16_products(on_tpu):
    a, b = random(20, 150, dtype=np.int32), random(150, 140, dtype=np.int32)
    on_tpu(lambda a, b: a @ b, a, b, blocked=True)
    on_tpu(lambda a, b: a @ b, a.astype(BF16), b.astype(BF16), blocked=True)


@pytest.mark.smoke
@both_ways
@pytest.mark.parametrize(("m", "k", "n"), [(3, 784, 256), (250, 333, 130)])
def test_dense_layer(on_tpu, m, k, n, blocked):
    on_tpu(dense, random(m, k) / 20, random(k, n), random(n), blocked=blocked)


@both_ways
def test_network(on_tpu, blocked):
    on_tpu(network, *network_arguments(20), blocked=blocked)


@pytest.mark.parametrize("vmem_bytes", [2**15, 2**18, 2**24], ids=["split rows", "fused", "whole"])
def test_softmax_and_layer_norm(on_tpu, vmem_bytes):
    on_tpu(softmax, random(45, 300), vmem_bytes=vmem_bytes)
    on_tpu(layer_norm, random(45, 300), random(300), random(300, seed=1), vmem_bytes=vmem_bytes)


@pytest.mark.smoke
def test_cholesky(on_tpu):
    on_tpu(cholesky, positive_definite(20), twin=np.linalg.cholesky, atol=1e-5)


def test_precision_is_full_unless_lowered(on_tpu):
    a, b = np.full((8, 128), 1 + 2**-12, np.float32), np.eye(128, dtype=np.float32)
    assert (on_tpu(lambda a, b: a @ b, a, b) == a).all()
    assert (on_tpu(lambda a, b: a @ b, a, b, precision="bfloat16", rtol=1e-2) == 1).all()


def grids(function, *shapes, **options):
    specs = [mb.spec(shape, np.float32) for shape in shapes]
    text = mb.kernel(function).lower(*specs, backend="tpu", **options)
    found = (re.search(r"iteration_bounds = array<i64: (.*?)>", x) for x in text.split("@main")[1:])
    return [list(map(int, match[1].split(","))) if match else [] for match in found]


def test_fusion():
    assert [len(grid) for grid in grids(dense, *[(4096, 4096)] * 2, (4096,))] == [3]
    assert [len(grid) for grid in grids(softmax, (4096, 4096))] == [1]
    assert [len(grid) for grid in grids(layer_norm, (4096, 1024), (1024,), (1024,))] == [1]
    assert len(grids(network, *(x.shape for x in network_arguments(1024)))) == 3
    assert grids(cholesky, (32, 32)) == [[]]


def test_static_elements_of_an_array_larger_than_vmem():
    assert all(grids(assigned(np.s_[5, 7], lambda x, part: x[-1, -1]), (8192, 8192)))


def test_rows_too_long_for_vmem_become_several_kernels():
    assert len(grids(softmax, (16, 2**22))) > 1


def test_blocked_tests_have_several_blocks_on_each_axis():
    (grid,) = grids(dense, (250, 333), (333, 130), (130,), vmem_bytes=2**17)
    assert len(grid) == 3


def test_the_builder_and_its_memrefs(options):
    b = mb.ModelBuilder()
    shapes = (20, 300), (300, 140), (140,), (20, 140)
    f = b.make_function("layer", results=[], args=[b.get_memref_type(s, b.f32) for s in shapes])
    with b.scope(f) as (x, w, bias, out):
        b.fc_bias_tanh((x, w, out), bias)
    ours, expected = ([random(*shape) / 10 for shape in shapes] for _ in range(2))
    runner = mb.ModelRunner(b, backend="tpu", vmem_bytes=2**17, **options)
    runner.compile()
    runner.invoke("layer", *ours)
    mb.interpret(f, *expected)
    np.testing.assert_allclose(ours[-1], expected[-1], atol=1e-5)
