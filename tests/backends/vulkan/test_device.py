"""Binaries, pipelines, and what the device or its absence refuses."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import modelbuilder as mb
from examples import gpu_layer
from modelbuilder.backends.vulkan import host
from tests.backends.vulkan.helpers import build, global_id, launch, require_device, runner_for
from tests.helpers import random


def double(x):
    x[global_id()] *= 2


def assorted(x, n, flags):
    n[:] = np.cumsum(n[::-1] // 3) ** 2
    flags[0] = np.isinf(np.tanh(x.astype(np.float32)) % 2).any() | (x.max() > n[n[0]])


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs spirv-tools")
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("layer", gpu_layer.build),
        ("k", lambda: build(double, random(8, dtype="f2"), size=8)),
        ("k", lambda: build(lambda: None)),
        ("k", lambda: build(assorted, np.ones(1), np.ones(1, "i1"), np.ones(1, "?"), dynamic=True)),
    ],
)
def test_spirv_val_accepts_the_saved_binary(name, make, tmp_path):
    mb.ModelRunner(make(), "vulkan").save_spirv(name, path := tmp_path / "kernel.spv")
    subprocess.run(["spirv-val", "--target-env", "vulkan1.1", path], check=True)


def test_lowering_needs_no_device_and_leaves_the_module_alone():
    before = str(b := gpu_layer.build(8))
    runner = mb.ModelRunner(b, "vulkan")
    assert '"LocalSize", 8, 8, 1' in runner.lower()
    assert "spirv.ControlBarrier" in runner.lower()
    assert "linalg." not in runner.lower(stage="scalar")
    assert str(b) == before


def test_launches_share_one_pipeline_even_from_several_threads(monkeypatch):
    made, make = [], host.Pipeline
    monkeypatch.setattr(host, "Pipeline", lambda shader: made.append(shader) or make(shader))
    runner = runner_for(build(double, random(1), size=4, dynamic=True), "vulkan")

    def doubled(groups):
        runner.invoke("k", x := random(4 * groups), workgroups=groups)
        return np.array_equal(x, 2 * random(4 * groups))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(doubled, [1, 2, 3, 50, 65535, 1, 7, 9]))
    assert len(made) == 1


def test_a_failed_check_leaves_the_arguments_as_they_were():
    with pytest.raises(mb.BoundsError):
        launch("vulkan", double, x := np.ones(7, "f4"), size=8)
    assert (x == 1).all()


def test_a_long_loop_finishes_or_raises():
    def body(n, out):
        state = mb.var(1, np.uint32)
        for _ in mb.range(n):
            state.value = state.value * 3
        out[0] = state.value

    try:
        launch("vulkan", body, 100_000, out := np.zeros(1, "u4"))
    except mb.BackendError as error:  # Mesa's software driver has a limit
        assert "cut long loops short" in str(error)
    else:
        assert out[0] == pow(3, 100_000, 2**32)


@pytest.mark.parametrize("size", [1, 3, (5, 2)])
@pytest.mark.parametrize("waits", [False, True])
def test_a_loop_on_memory_ends_in_a_workgroup_of_any_size(size, waits):
    def body(counts):
        mine = counts[mb.gpu.thread_id("y"), mb.gpu.thread_id("x"), :]
        for _ in mb.while_(lambda: mine[0] < 9):
            mine[0] += 1
            if waits:
                mb.gpu.barrier()

    launch("vulkan", body, counts := np.zeros((2, 5, 1), "i4"), size=size)
    assert counts.sum() == 9 * np.prod(size)


def shares_too_much(x):
    mb.gpu.workgroup_memory(2**22, np.float32)[0] = x[0]


@pytest.mark.parametrize(
    ("body", "options", "match"),
    [
        (double, {"size": 2**20}, "workgroup size along x is 1048576, beyond the limit of"),
        (double, {"size": (64, 64, 4)}, "thread count is 16384, beyond the limit of"),
        (shares_too_much, {}, "workgroup memory in bytes is 16777216, beyond the limit of"),
        (double, {"workgroups": (1, 2**31 - 1)}, "workgroups along y is 2147483647, beyond"),
    ],
)
def test_the_limits_of_the_device(body, options, match):
    with pytest.raises(mb.BackendError, match=match):
        launch("vulkan", body, np.ones(8, "f4"), **options)


def run_example(prelude="", **environment):
    code = f"{prelude}\nimport runpy; runpy.run_path({gpu_layer.__file__!r}, run_name='__main__')"
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_example_as_a_script():
    require_device()
    assert "(250, 130) results" in run_example().stdout


def test_no_wgpu():
    failed = run_example("import sys; sys.modules['wgpu'] = None")
    assert "BackendError: the vulkan back end needs the package wgpu" in failed.stderr


@pytest.mark.slow
def test_no_driver(tmp_path):
    pytest.importorskip("wgpu")
    absent = str(tmp_path / "none.json")
    failed = run_example(VK_ICD_FILENAMES=absent, VK_DRIVER_FILES=absent)
    assert "BackendError: no Vulkan driver was found" in failed.stderr


def test_a_function_for_the_cpu_does_not_keep_a_modules_kernels_from_running():
    b = build(double, x := np.ones(2, "f4"), size=2)
    with b.scope(b.make_function("f", [b.f32], [b.f32])) as (y,):
        b.ret(b.call_tanhf(y))
    (runner := runner_for(b, "vulkan")).invoke("k", x, workgroups=1)
    assert x.tolist() == [2, 2]
    with pytest.raises(mb.UnsupportedError, match="cannot call the C function 'tanhf'"):
        runner.invoke("f", 1.0)


def test_float32_kernels_need_no_float64():
    def body(x):
        x[:] = np.sin(x[::-1]) ** x % 2 + np.cbrt(x)

    assert "f64" not in mb.ModelRunner(build(body, random(1), dynamic=True), "vulkan").lower()
