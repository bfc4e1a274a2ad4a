"""How the TPU tests run a kernel: in the simulator, or with `pytest --hardware` on a real TPU."""

import importlib.util

import pytest

from modelbuilder.backends import tpu
from modelbuilder.backends.tpu import device
from modelbuilder.backends.tpu.kernels.kernel import parts_of
from tests.helpers import agree

TINY = 2**17  # a budget that leaves a few tiles in each block, so that small arrays need a grid


@pytest.fixture(scope="session")
def topology(request):
    """Skips the test unless the real compiler can be used without a device."""
    if request.config.getoption("--hardware") or not importlib.util.find_spec("libtpu"):
        pytest.skip("needs libtpu, in a process that does not use a TPU")
    return "v5e:2x2"


@pytest.fixture(scope="session")
def options(request):
    """The back end's options for a numeric test. Where libtpu is installed, it compiles too."""
    if request.config.getoption("--hardware"):
        return {}
    has_compiler = importlib.util.find_spec("libtpu") is not None
    return {"simulate": True, "topology": "v5e:2x2" if has_compiler else None}


@pytest.fixture(scope="session")
def on_tpu(options):
    """`agree`, on the TPU back end. `blocked=True` splits even small arrays into many blocks."""

    def check(function, *args, blocked=False, twin=None, rtol=None, atol=None, **extra):
        chosen = options | extra | ({"vmem_bytes": TINY} if blocked else {})
        return agree(function, *args, twin=twin, backends={"tpu": chosen}, rtol=rtol, atol=atol)

    return check


class Launched(list):
    stablehlo = ""  # the program around the kernels


@pytest.fixture
def launched(monkeypatch):
    """The kernels of the last program that was planned.

    jaxlib parses, verifies and serialises each program for the TPU platform, which needs no libtpu.
    """
    jax, kernels, plan, known = pytest.importorskip("jax"), Launched(), tpu._executable, {}

    def verified(module, *options):
        if (key := (str(module), *options)) not in known:  # a test may run one on several inputs
            (function,) = (executable := plan(module, *options))._functions.values()
            inputs = device.structs(parts_of(function._program.inputs))
            traced = jax.jit(function._on_tpu).trace(*inputs)
            known[key] = executable, traced.lower(lowering_platforms=("tpu",)).as_text()
        executable, kernels.stablehlo = known[key]
        kernels[:] = executable.kernels
        return executable

    monkeypatch.setattr(tpu, "_executable", verified)
    return kernels
