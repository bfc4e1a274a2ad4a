"""Whole kernels, on the interpreter and on the device."""

import numpy as np
import pytest

import modelbuilder as mb
from examples import gpu_layer
from tests.backends.vulkan.helpers import build, global_id, launch, on_each, runner_for
from tests.helpers import random


@on_each
@pytest.mark.smoke
@pytest.mark.parametrize("n", [32, 64])
def test_the_original_add(backend, n):
    b = mb.ModelBuilder()
    row = b.get_memref_type([n], b.f32)
    kernel = b.make_gpu_kernel("kernel_add", b.make_gpu_module("kernels"), [32, 1, 1], [row] * 3)
    with b.scope(kernel) as (x, y, out):
        i = global_id()
        out[i] = x[i] + y[i]
    runner, out = runner_for(b, backend), np.zeros(n, "f4")
    runner.compile()
    counts = (n // 32, 1, 1)
    runner.invoke(
        "kernel_add", np.ones(n, "f4"), np.arange(1, n + 1, dtype="f4"), out, workgroups=counts
    )
    assert out.tolist() == list(range(2, n + 2))
    runner.invoke("kernel_add", x := random(n), y := random(n, seed=1), out, workgroups=counts)
    np.testing.assert_array_equal(out, x + y)


def matmul_by_loop(a, b, c):
    i, j = mb.gpu.thread_id("x"), mb.gpu.thread_id("y")
    for k in mb.range(4):
        c[i, j] += a[i, k] * b[k, j]


def matmul_by_vectors(a, b, c):
    a, b = (mb.vector.load(x, (0, 0), (4, 4)) for x in (a, b))
    mb.vector.store(a @ b, c, (0, 0))


def matmul_by_arrays(a, b, c):
    c += a @ b


@on_each
@pytest.mark.parametrize(
    ("body", "size"), [(matmul_by_loop, (4, 4)), (matmul_by_vectors, 1), (matmul_by_arrays, 1)]
)
def test_the_original_matmul(backend, body, size):
    steps, c = np.arange(16, dtype="f4").reshape(4, 4), np.zeros((4, 4), "f4")
    runner = runner_for(build(body, c, c, c, size=size), backend)
    runner.invoke("k", 2 + 3 * steps, 1 + steps, c, workgroups=(1, 1, 1))
    assert c.tolist() == [
        [242, 268, 294, 320], [578, 652, 726, 800], [914, 1036, 1158, 1280],
        [1250, 1420, 1590, 1760],
    ]  # fmt: skip
    a, b, c = random(4, 4), random(4, 4, seed=1), 0 * c
    runner.invoke("k", a, b, c, workgroups=1)
    np.testing.assert_allclose(c, a @ b, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "tile"), [("interpreter", 4), ("vulkan", 4), ("vulkan", 16)])
def test_the_example(backend, tile):
    runner = runner_for(gpu_layer.build(tile), backend)
    large = [(33, 100, 47), (250, 333, 130)] if backend == "vulkan" else []
    for m, k, n in [(1, 1, 1), (4, 4, 4), (5, 9, 3), (3, 0, 2), (0, 3, 2), *large]:
        x, w, bias = random(m, k) / 8, random(k, n, seed=1) / 8, random(n)
        found = gpu_layer.layer(runner, x, w, bias, tile)
        np.testing.assert_allclose(found, np.tanh(x @ w + bias), atol=1e-5)


def halve_unrolled(step):
    for width in (4, 2, 1):
        step(width)


def halve_by_range(step):
    for level in mb.range(3):
        step(4 >> level)


def halve_by_while(step):
    width = mb.var(mb.gpu.block_dim("x") // 2)
    for _ in mb.while_(lambda: width.value > 0):
        step(width.value)
        width.value //= 2


@on_each
@pytest.mark.parametrize("halve", [halve_unrolled, halve_by_range, halve_by_while])
def test_a_workgroup_reduction(backend, halve):
    def body(x, sums):
        shared, t = mb.gpu.workgroup_memory(8, x.dtype), mb.gpu.thread_id("x")
        shared[t] = 0
        for i in mb.range(global_id(), x.shape[0], 8 * mb.gpu.grid_dim("x")):
            shared[t] += x[i]
        mb.gpu.barrier()

        def step(width):
            with mb.if_(t < width):
                shared[t] += shared[t + width]
            mb.gpu.barrier()

        halve(step)
        with mb.if_(t == 0):
            sums[mb.gpu.block_id("x")] = shared[0]

    runner = runner_for(build(body, random(1), random(1), size=8, dynamic=True), backend)
    for n, groups in [(0, 1), (1, 1), (8, 1), (29, 4), (101, 3)]:
        x, sums = random(n), np.full(groups, np.nan, "f4")
        runner.invoke("k", x, sums, workgroups=groups)
        expected = np.bincount(np.arange(n) // 8 % groups, x, groups)
        np.testing.assert_allclose(sums, expected, atol=1e-5)


@on_each
def test_every_thread_knows_its_place(backend):
    def body(out):
        thread, block, grid = (
            [ask(axis) for axis in "xyz"]
            for ask in (mb.gpu.thread_id, mb.gpu.block_id, mb.gpu.grid_dim)
        )
        for at, number in enumerate([*block, *thread, *grid, *map(mb.gpu.block_dim, "xyz")]):
            out[(*block, *thread, at)] = number

    out = np.zeros((3, 1, 2, 2, 4, 3, 12), "i4")
    launch(backend, body, out, size=(2, 4, 3), workgroups=(3, 1, 2))
    np.testing.assert_array_equal(out[..., :6], np.stack(np.indices(out.shape[:6]), -1))
    assert (out[..., 6:] == out.shape[:6]).all()


@on_each
def test_a_barrier_orders_arguments_and_earlier_reads(backend):
    def body(x):
        t = mb.gpu.thread_id("x")
        mirrored = x[31 - t, :] * 2
        mb.gpu.barrier()
        with mb.if_(mb.gpu.grid_dim("x") == 1):
            x[t, :] = mirrored
            mb.gpu.barrier()

    x = random(32, 3)
    launch(backend, body, found := x.copy(), size=32)
    np.testing.assert_array_equal(found, 2 * x[::-1])


@on_each
def test_scalars_views_and_workgroup_memory_from_alloc(backend):
    b = mb.ModelBuilder()
    args = [b.f32, b.index, np.uint8, bool, b.get_memref_type([-1], b.f64)]
    with b.scope(b.make_gpu_kernel("a b", b.make_gpu_module("m"), 3, args)) as (a, n, u, flag, out):
        shared, t = b.alloc(b.get_memref_type([3], b.f64, address_space=3)), mb.gpu.thread_id()
        shared[t] = a * t + n + u + flag + b.call_tanhf(100.0)
        mb.gpu.barrier()
        out[t] = shared[-1 - t]
    whole = np.zeros((3, 2))
    runner_for(b, backend).invoke("a b", 0.5, 7, np.uint8(200), True, whole[:, 1], workgroups=1)
    assert whole.tolist() == [[0, 210], [0, 209.5], [0, 209]]


@on_each
def test_memrefs_of_vectors(backend):
    b = mb.ModelBuilder()
    rows = b.get_memref_type([-1], b.get_vector_type([2, 3], b.f32))
    with b.scope(b.make_gpu_kernel("k", b.make_gpu_module("m"), 4, [rows] * 2)) as (x, out):
        out[global_id()] += x[1:][global_id()] * x[0]
    x, out = random(5, 2, 3), np.ones((4, 2, 3), "f4")
    runner_for(b, backend).invoke("k", x, out, workgroups=1)
    np.testing.assert_allclose(out, 1 + x[1:] * x[0], atol=1e-6)


@on_each
def test_padded_transfers(backend):
    def body(a, b, w):
        mb.vector.store(mb.vector.load(a, (2, 3), (2, 3), padding=42), b, (1, 3))
        mb.vector.store(mb.vector.load(b, (0, 3), (2, 3), padding=13), w, (0, 0))

    a, b, w = np.zeros((3, 4), "f4"), np.ones((4, 5), "f4"), np.zeros((2, 3), "f4")
    launch(backend, body, a, b, w, dynamic=True)
    assert w.tolist() == [[1, 1, 13], [0, 42, 13]]
    assert b.sum() == 16 + 3 * 42


@on_each
def test_vector_operations(backend):
    def work(v, i):
        outer = v[0][:, None] * v[1][None, :]
        return (outer.T + v.max(axis=0))[1:3].reshape(4, 2).sum(axis=1) + v[i, i + 1] * v[i]

    def body(x, out):
        t = mb.gpu.thread_id()
        mb.vector.store(work(mb.vector.load(x, (0, 0), (2, 4)), t) + mb.vector.iota(4), out, (t, 0))

    x, out = random(2, 4), np.zeros((2, 4), "f4")
    launch(backend, body, x, out, size=2)
    np.testing.assert_allclose(out, [work(x, i) + np.arange(4) for i in (0, 1)], atol=1e-5)


@on_each
def test_parsed_text(backend):
    text = """module attributes {gpu.container_module} { gpu.module @m {
      gpu.func @k(%x: memref<?xi32>) kernel
          attributes {spirv.entry_point_abi = #spirv.entry_point_abi<workgroup_size = [4, 1, 1]>} {
        %t = gpu.thread_id x
        %n = gpu.block_dim x
        %g = gpu.block_id x
        %i = affine.apply affine_map<(t)[g] -> (t + 4 * g)>(%t)[%g]
        %c1 = arith.constant 1 : index
        %sum = scf.for %j = %t to %n step %c1 iter_args(%so_far = %g) -> index {
          %more = arith.addi %so_far, %j : index
          scf.yield %more : index
        }
        %y = arith.index_cast %sum : index to i32
        memref.store %y, %x[%i] : memref<?xi32>
        gpu.return
      }}}"""
    x = np.zeros(8, "i4")
    runner_for(text, backend).invoke("k", x, workgroups=2)
    assert x.tolist() == [6, 6, 5, 3, 7, 7, 6, 4]


def past_the_end(x, out):
    out[global_id()] = x[global_id()]


def past_workgroup_memory(x, out):
    shared, t = mb.gpu.workgroup_memory(4, np.int32), mb.gpu.thread_id()
    shared[t + mb.gpu.block_id()] = x[0]
    mb.gpu.barrier()
    out[shared[t] + 100 * (mb.gpu.block_id() > 0)] = 1


def far_away(x, out):
    out[x[0].astype(np.int64) - 2**40 * (global_id() == 2)] = 1


def endless_search(x, out):
    i = mb.var(0)
    for _ in mb.while_(lambda: x[i.value] != 7):
        i.value += 1
    out[0] = i.value


def endless_search_with_barriers(x, out):
    i = mb.var(0)
    for _ in mb.while_(lambda: x[i.value] != 7):
        i.value += 1
        mb.gpu.barrier()
    out[0] = i.value


def thread_of(thread, block):
    return f", in thread ({thread}, 0, 0) of workgroup ({block}, 0, 0)"


@on_each
@pytest.mark.parametrize(
    ("body", "line", "index", "size", "place"),
    [
        (past_the_end, 1, 6, 6, thread_of(2, 1)),
        (past_workgroup_memory, 2, 4, 4, thread_of(3, 1)),
        (far_away, 1, -(2**40), 400, thread_of(2, 0)),
        (endless_search, 2, 6, 6, thread_of(0, 0)),
        (endless_search_with_barriers, 2, 6, 6, thread_of(0, 0)),
    ],
)
def test_out_of_bounds_names_the_thread_and_the_line(backend, body, line, index, size, place):
    with pytest.raises(mb.BoundsError) as caught:
        launch(backend, body, np.zeros(6, "i4"), np.zeros(400, "i4"), size=4, workgroups=90)
    assert (
        caught.value.args[0] == f"index {index} is out of bounds for axis 0 with size {size}{place}"
    )
    assert caught.value.where == (__file__, body.__code__.co_firstlineno + line)


@on_each
def test_a_failed_launch_does_not_affect_the_next(backend):
    x, out = random(4), np.zeros(4, "f4")
    runner = runner_for(build(past_the_end, x, out, size=4), backend)
    with pytest.raises(mb.BoundsError):
        runner.invoke("k", 0 * x, out, workgroups=2)
    runner.invoke("k", x, out, workgroups=(1, 0, 1))
    assert not out.any()
    runner.invoke("k", x, out, workgroups=1)
    np.testing.assert_array_equal(out, x)


def test_the_interpreter_reports_a_barrier_that_some_threads_miss():
    def body():
        with mb.if_(mb.gpu.thread_id() < 2):
            mb.gpu.barrier()

    with pytest.raises(
        mb.BackendError, match=r"barrier that thread \(2, 0, 0\) does not"
    ) as caught:
        launch("interpreter", body, size=4)
    assert "mb.gpu.barrier()" in str(caught.value)
