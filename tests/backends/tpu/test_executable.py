"""JAX arrays, and calls under `jax.jit`."""

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.backends import protocol, tpu
from modelbuilder.ir import mlir
from tests.backends.tpu.models import network, network_arguments
from tests.helpers import random

jax = pytest.importorskip("jax")


def module_of(function, *args):
    return mlir.ir.Module.parse(mb.kernel(function).mlir(*args), mlir.new_context())


def kernel(x, scale, row):
    return x[row] * scale, x.argmax(1), x > 0, (x > 0).astype(np.uint8) - 2


@pytest.fixture(scope="module")
def call(options):
    executable = protocol.compile("tpu", module_of(kernel, random(5, 7), 2.5, 1), options)
    return lambda *args: executable.jax_call("kernel", *args)


@pytest.mark.smoke
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jax_arrays_in_and_out(call, wrap):
    x = random(5, 7)
    results = wrap(call)(jax.numpy.asarray(x), 2.5, -2)
    for result, expected in zip(results, kernel(x, 2.5, -2), strict=True):
        assert isinstance(result, jax.Array)
        np.testing.assert_array_equal(np.asarray(result), expected, strict=True)


def test_a_failed_check_raises(call):
    x = jax.numpy.ones((5, 7))
    with pytest.raises(mb.BoundsError, match="index 5"):
        call(x, 2.5, 5)
    with pytest.raises(Exception, match="index 5 is out of bounds"):
        jax.block_until_ready(jax.jit(call)(x, 2.5, 5))
        jax.effects_barrier()


def test_all_the_arithmetic_is_in_custom_calls():
    arguments = network_arguments(1024)
    executable = tpu.for_jax(module_of(network, *arguments))
    traced = jax.jit(lambda *xs: executable.jax_call("network", *xs)).trace(*arguments)
    lowered = traced.lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("@tpu_custom_call") == 3
    assert not any(name in lowered.as_text() for name in ("stablehlo.dot", "stablehlo.tanh"))
