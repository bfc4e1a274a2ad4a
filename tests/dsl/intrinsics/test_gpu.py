"""Building GPU modules and kernels."""

import numpy as np
import pytest

import modelbuilder as mb


@pytest.fixture
def b():
    return mb.ModelBuilder()


def kernel(b, *args, name="k", size=(32, 2)):
    return b.make_gpu_kernel(name, b.make_gpu_module(f"{name}_module"), size, args)


def test_the_attributes_of_the_original(b):
    with b.scope(kernel(b, b.get_memref_type([4], b.f32))) as (x,):
        x[mb.gpu.thread_id("y")] = mb.gpu.block_dim("x")
    text = str(b)
    for part in [
        "gpu.container_module", "gpu.module @k_module", "gpu.func @k(%arg0: memref<4xf32>) kernel",
        "workgroup_size = [32, 2, 1]", "gpu.thread_id y", "gpu.return", "#spirv.vce<v1.0, [Shader",
        "CooperativeMatrixKHR", "Int8", "Float16Buffer", "SPV_KHR_16bit_storage",
    ]:  # fmt: skip
        assert part in text
    assert "mb.check" not in text  # the workgroup's size proves the index
    mb.ModelRunner(text, "interpreter").invoke("k", x := np.zeros(4, "f4"), workgroups=1)
    assert x.tolist() == [32, 32, 0, 0]


@pytest.mark.parametrize(
    ("make", "error", "match"),
    [
        (lambda b, m: b.make_gpu_kernel("k", m, [0, 1, 1]), mb.ShapeError, "from 1 to"),
        (lambda b, m: b.make_gpu_kernel("k", m, [1, 1, 1, 1]), mb.ShapeError, "one to three"),
        (lambda b, m: b.make_gpu_kernel("k", m, [1.5]), mb.TraceError, "must be integers"),
        (lambda b, m: b.make_gpu_kernel("k", m, 1, [], [b.f32]), mb.TraceError, "cannot return"),
        (lambda b, m: b.make_gpu_kernel("k", b.module, 1), mb.TraceError, "make_gpu_module"),
        (lambda b, m: mb.ModelBuilder().make_gpu_kernel("k", m, 1), mb.TraceError, "another"),
        (lambda b, m: kernel(b, b.get_ranked_tensor_type([1], b.f32)), mb.TraceError, "memref"),
        (lambda b, m: kernel(b, b.get_memref_type([1], b.f32, 3)), mb.TraceError, "workgroup"),
        (lambda b, m: b.make_gpu_module("m"), mb.TraceError, "already taken"),
        (lambda b, m: (kernel(b), b.make_gpu_kernel("k", m, 1)), mb.TraceError, "already taken"),
        (lambda b, m: (kernel(b), b.make_function("k")), mb.TraceError, "already taken"),
        (lambda b, m: mb.gpu.thread_id("x"), mb.TraceError, "only works inside a GPU kernel"),
        (lambda b, m: mb.kernel(mb.gpu.barrier)(), mb.TraceError, "only works inside"),
    ],
)
def test_bad_declarations(b, make, error, match):
    with pytest.raises(error, match=match):
        make(b, b.make_gpu_module("m"))


@pytest.mark.parametrize(
    ("use", "error", "match"),
    [
        (lambda b: mb.gpu.block_id("w"), ValueError, "not 'w'"),
        (lambda b: mb.gpu.workgroup_memory(mb.gpu.grid_dim(), "f4"), mb.ShapeError, "static"),
        (lambda b: b.call(b.make_function("f")), mb.UnsupportedError, "cannot call"),
        (lambda b: b.emit_call_to_registered_symbol("f", [], []), mb.UnsupportedError, "C func"),
    ],
)
def test_bad_bodies(b, use, error, match):
    with pytest.raises(error, match=match) as caught, b.scope(kernel(b)):
        use(b)
    assert caught.value.where == (__file__, use.__code__.co_firstlineno)


def test_kernels_and_functions_in_one_module(b):
    with b.scope(k := kernel(b, b.get_memref_type([-1], b.i32), size=2)) as (x,):
        x[mb.gpu.thread_id()] += 1
    with b.scope(b.make_function("f", [b.f32], [b.f32])) as (y,):
        b.ret(y + 1)
    mb.interpret(k, x := np.zeros(2, "i4"), workgroups=(3, 2))
    assert x.tolist() == [6, 6]
    runner = mb.ModelRunner(b, "cpu")
    assert runner.invoke("f", 1.0) == 2
    with pytest.raises(mb.UnsupportedError, match="vulkan"):
        runner.invoke("k", x, workgroups=1)
    with pytest.raises(mb.TraceError, match="Pass workgroups"):
        runner.invoke("k", x)
    with pytest.raises(mb.TraceError, match="takes no workgroups"):
        runner.invoke("f", 1.0, workgroups=1)
    with pytest.raises(mb.ShapeError, match="from 0 to"):
        mb.interpret(k, x, workgroups=(-1, 1, 1))
    assert mb.ModelRunner(b, "vulkan", simulate=True).invoke("f", 1.0) == 2
