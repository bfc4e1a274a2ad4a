"""The real compiler, with no TPU attached: what it accepts at full size, and what it refuses."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from examples.cholesky import cholesky
from modelbuilder.backends.tpu import device
from modelbuilder.backends.tpu.registers import elementary
from tests.backends.tpu.models import (
    blocked_attention,
    decoder,
    dense,
    layer_norm,
    network,
    network_arguments,
    softmax,
)
from tests.helpers import random, refuses

FULL_SIZE = {
    "cholesky": (cholesky, [(128, 128)]),
    "dense 3x784x256": (dense, [(3, 784), (784, 256), (256,)]),
    "dense 250x333x130": (dense, [(250, 333), (333, 130), (130,)]),
    "dense 4096": (dense, [(4096, 4096), (4096, 4096), (4096,)]),
    "network": (network, [x.shape for x in network_arguments(128)]),
    "softmax": (softmax, [(4096, 1000)]),
    "layer norm": (layer_norm, [(32, 128, 768), (768,), (768,)]),
}


TOPOLOGIES = ["v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"]


def with_specs(function, *shapes, dtype=np.float32):
    """Each shape is that of a float array, or if it is a list, of integers."""
    specs = [mb.spec(tuple(x), np.int32 if isinstance(x, list) else dtype) for x in shapes]
    return lambda: (mb.kernel(function), *specs)


def store(cache, new, at):
    cache[:, at[0]] = new


def attend(q, k, v):
    return mb.nn.attention(q, k, v, 8, causal=True)


REAL_SIZE = {
    "blocked attention": with_specs(blocked_attention, *[(8, 4096, 64)] * 3),
    "attention": with_specs(attend, *[(8192, 1024)] * 3, dtype=ml_dtypes.bfloat16),
    "table": with_specs(lambda table, ids: table[ids], (49152, 576), [512]),
    "cumsum": with_specs(lambda x: np.cumsum(x), [66000]),
    "cache read": with_specs(lambda x, at: x[:, : at[0] + 1].sum(1), (8, 32768, 128), [1]),
    "cache write": with_specs(store, (8, 32768, 128), (8, 128), [1]),
    "int8": with_specs(lambda x: np.matmul(x, x, dtype=np.int32), (1024, 1024), dtype=np.int8),
    "prompt": lambda: decoder(mb.spec, 2, 512, 512),
    "decode": lambda: decoder(mb.spec, 2, 1, 2048),
}


@pytest.mark.parametrize("chip", ["v4:2x2x1", "v5e:2x2"])
@pytest.mark.parametrize("name", REAL_SIZE)
def test_real_sizes_fit_and_jaxlib_verifies_them(launched, name, chip):
    kernel, *specs = REAL_SIZE[name]()
    kernel.lower(*specs, backend="tpu", topology=chip)
    assert launched


@pytest.mark.parametrize("chip", TOPOLOGIES)
@pytest.mark.parametrize("name", REAL_SIZE)
def test_the_compiler_accepts_real_sizes(topology, name, chip):
    kernel, *specs = REAL_SIZE[name]()
    assert kernel.compile(*specs, backend="tpu", topology=chip)


@pytest.mark.parametrize("chip", TOPOLOGIES)
@pytest.mark.parametrize("name", FULL_SIZE)
def test_the_compiler_accepts(topology, name, chip):
    function, shapes = FULL_SIZE[name]
    arguments = [np.zeros(shape, np.float32) for shape in shapes]
    run = mb.kernel(function).compile(*arguments, backend="tpu", topology=chip)
    with pytest.raises(mb.BackendError, match="no TPU to run it on"):
        run(*arguments)


@pytest.mark.smoke
def test_a_refusal_is_raised_at_the_line_of_the_op(topology, monkeypatch):
    def kernel(x):
        angle = np.arctan(x)
        return angle + 1

    # With our own expansion out of the way, the op reaches a compiler that does not have it.
    monkeypatch.setitem(elementary.FUNCTIONS, "math.atan", lambda x: x.apply("math.atan"))
    backends = {"tpu": {"topology": topology}}
    error = refuses(mb.UnsupportedError, "refused.*atan", kernel, random(8), backends=backends)
    assert error.where.line == kernel.__code__.co_firstlineno + 1


def test_the_compiler_refuses_unaligned_blocks(topology, monkeypatch):
    monkeypatch.setattr("modelbuilder.backends.tpu.registers.blocks.SUBLANES", 3)
    backends = {"tpu": {"topology": topology, "vmem_bytes": 1}}
    refuses(mb.UnsupportedError, "refused", lambda x: -x, random(30, 128), backends=backends)


def test_an_unknown_topology(topology):
    with pytest.raises(mb.BackendError, match="no topology 'v99'"):
        mb.kernel(lambda x: -x).compile(random(8), backend="tpu", topology="v99")


def test_with_no_tpu_and_no_topology_the_error_says_what_to_pass(monkeypatch):
    monkeypatch.setattr(device.glob, "glob", lambda pattern: [])
    with pytest.raises(mb.BackendError, match=r"(?s)no TPU.*topology=.*\[tpu\].*simulate=True"):
        mb.kernel(lambda x: -x, backend="tpu")(random(8))


def test_without_libtpu_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(device.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(mb.BackendError, match=r"pip install 'modelbuilder\[tpu\]'"):
        device.described.__wrapped__("v5e:2x2")


SEALED = """
import os, sys
import numpy as np
import modelbuilder as mb
from modelbuilder.backends.tpu import device

negate, x = mb.kernel(lambda x: -x, backend="tpu", simulate=True), np.ones(3, np.float32)
assert negate(x)[0] == -1 and "main" in negate.lower(x) and "jax" not in sys.modules

class StopAtJax:
    def find_spec(self, name, *rest):
        if name == "jax":
            print(os.environ["TPU_SKIP_MDS_QUERY"], os.environ["JAX_PLATFORMS"], flush=True)
            os._exit(0)

device._require_libtpu = lambda: None
sys.meta_path.insert(0, StopAtJax())
negate.compile(x, topology="v5e:2x2")
"""


def test_simulating_needs_no_jax_and_a_topology_seals_the_environment_before_it_loads():
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "JAX_"))}
    command = [sys.executable, "-c", SEALED]
    assert subprocess.check_output(command, env=environment, text=True) == "1 cpu\n"
