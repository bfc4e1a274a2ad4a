"""The launch path of `rocm` and `cuda`, against a stand-in for their drivers."""

import numpy as np
import pytest

import modelbuilder as mb
from examples import gpu_layer
from tests.backends.gpu.test_programs import escape_times, layer, softmax
from tests.backends.vulkan.helpers import build, global_id
from tests.helpers import agree, random

jax = pytest.importorskip("jax")
stand_in = pytest.importorskip("tests.backends.gpu.stand_in")
ARCHS = {"rocm": "gfx942", "cuda": "sm_90"}


@pytest.fixture
def driver(monkeypatch):
    found = stand_in.shared()
    found.install(monkeypatch)
    yield found
    assert found.complaint is None


@pytest.fixture(params=ARCHS)
def options(request, driver):
    return {"backend": request.param, "arch": ARCHS[request.param]}


def scale_rows(x, factors):
    out = np.empty_like(x)
    for i in mb.prange(x.shape[0]):
        out[i] = x[i] * factors[i]
    return out


@pytest.mark.smoke
def test_a_parallel_loop_is_ours_and_the_rest_is_xlas(driver, options):
    def function(x, w):
        return np.linalg.inv(scale_rows(x @ w, x[:, 0]) + 99 * np.eye(20))

    args = random(20, 7, dtype="f8"), random(7, 20, dtype="f8")
    backend = options.pop("backend")
    agree(function, *args, backends={backend: options})
    assert len(driver.launches) == 1
    text = mb.kernel(lambda x, w: scale_rows(x @ w, x[:, 0])).lower(
        *args, backend=backend, **options
    )
    assert ("dot_general" in text, "modelbuilder_gpu" in text, "while" in text) == (
        True,
        True,
        False,
    )


def test_a_loop_over_elements_is_one_launch(driver, options):
    def function(x):
        total, i = 0.0, 0
        while total < 50:
            total += x[i]
            i += 1
        return i

    assert mb.kernel(function, **options)(np.ones(99)) == 50
    assert len(driver.launches) == 1


@pytest.mark.slow
def test_everything_or_nothing(driver, options):
    args, c = (random(9, 30), random(30, 20), random(20)), random(20, dtype="c16")
    found = mb.kernel(lambda *xs: softmax(layer(*xs)), kernels="all", **options)(*args)
    np.testing.assert_allclose(found, softmax(layer(*args)), atol=1e-5)
    assert len(driver.launches) == 2
    found = mb.kernel(escape_times, kernels="none", **options)(c, 9)
    np.testing.assert_array_equal(found, mb.kernel(escape_times)(c, 9))
    assert len(driver.launches) == 2


def test_jaxs_arrays_go_in_and_out_with_no_copy(driver, options):
    x = jax.numpy.asarray(random(500))
    found = mb.kernel(lambda x: x + 1, kernels="all", **options)(x)
    np.testing.assert_array_equal(found, x + 1)
    assert {x.unsafe_buffer_pointer(), found.unsafe_buffer_pointer()} <= {*driver.launches[0]}


def test_under_jit_and_vmap(driver, options):
    x, factors = random(3, 20, 4), random(20)
    batched = jax.jit(jax.vmap(mb.kernel(scale_rows, **options), (0, None)))
    np.testing.assert_allclose(batched(x, factors), x * factors[:, None], 1e-6)
    assert len(driver.launches) == 3


def test_each_device_has_its_own_module(driver, options):
    driver.variable("ordinal").value = 1
    np.testing.assert_array_equal(
        mb.kernel(scale_rows, **options)(np.ones((21, 2)), np.ones(21)), 1
    )
    assert driver.variable("current_device").value == 0


def test_a_users_kernel(driver, options):
    x, w, bias = random(5, 9), random(9, 3), random(3)
    runner = mb.ModelRunner(gpu_layer.build(4), **options)
    np.testing.assert_allclose(gpu_layer.layer(runner, x, w, bias, 4), layer(x, w, bias), atol=1e-5)


def double(x):
    x[global_id()] *= 2


def test_what_a_users_kernel_can_get_wrong(options):
    runner, x = mb.ModelRunner(build(double, np.ones(7), size=8), **options), np.ones(7)
    with pytest.raises(mb.BoundsError, match="index 7 is out of bounds"):
        runner.invoke("k", x, workgroups=1)
    with pytest.raises(mb.BackendError, match="workgroups along y is 70000, beyond"):
        runner.invoke("k", x, workgroups=(1, 70000))
    with pytest.raises(mb.BackendError, match="thread count is 2048, beyond"):
        mb.ModelRunner(build(double, x, size=(64, 32)), **options).invoke("k", x, workgroups=1)
    assert (x == 1).all()


def test_no_kernel_runs_after_a_failed_check(driver, options):
    def function(x, at):
        row = x[at[0]]
        for i in mb.prange(len(row)):
            row[i] += 1

    with pytest.raises(mb.BoundsError, match="index 1000 is"):
        mb.kernel(function, **options)(np.ones((2, 30)), np.array([1000]))


def test_a_launch_that_the_driver_refuses(driver, options):
    driver.status = 719
    with pytest.raises(mb.BackendError, match="the driver gave the status 719"):
        mb.kernel(scale_rows, **options)(np.ones((22, 2)), np.ones(22))


def test_a_gpu_that_we_have_no_code_for_is_left_to_xla(driver):
    np.testing.assert_array_equal(
        mb.kernel(scale_rows, backend="rocm")(np.ones((20, 2)), np.ones(20)), 1
    )
    assert not driver.launches
    with pytest.raises(mb.BackendError, match="there are no kernels for"):
        mb.kernel(scale_rows, backend="rocm", kernels="all")(np.ones((20, 2)), np.ones(20))
