"""What every test run shares: a sealed environment, seeded properties and the doctests' names."""

import gc
import os
import tempfile

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import modelbuilder as mb
from modelbuilder.backends.llvm.target import host

SANDY_BRIDGE = "64bit avx cmov cx16 popcnt sse sse2 sse3 sse4.1 sse4.2 ssse3 xsave"


def pytest_addoption(parser):
    parser.addoption(
        "--hardware", action="store_true", help="let JAX use this machine's GPUs and TPUs"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--sandy-bridge", action="store_true", help="compile for an x86 without AVX2")


def pytest_configure(config):
    # libtpu and JAX read these once, when they load, and would otherwise go looking for devices.
    if not config.getoption("--hardware"):
        os.environ.update(TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu")
    if config.getoption("--sandy-bridge"):
        features = llvm.FeatureMap.fromkeys(SANDY_BRIDGE.split(), True)
        llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: "sandybridge", lambda: features
        assert not host().has("avx2")
    if "MODELBUILDER_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="modelbuilder-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["MODELBUILDER_CACHE_DIR"] = folder.name


def pytest_collection_modifyitems(config, items):
    for item in () if config.getoption("--slow") or config.getoption("--hardware") else items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
    gc.freeze()  # or each full collection would go through all that the tests have imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Except in CI, skips a test that cannot get its model, itself or in a child process."""
    try:
        return (yield)
    except Exception as error:
        if "LocalEntryNotFoundError" in f"{type(error)} {error}" and not os.environ.get("CI"):
            pytest.skip("needs a model, and the Hugging Face hub is unreachable")
        raise


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(mb=mb, np=np)


settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
