import pytest

from tests.backends.vulkan.helpers import require_device


@pytest.fixture
def gpu_platform(request):
    """The back end for this machine's GPU."""
    if not request.config.getoption("--hardware"):
        pytest.skip("needs a GPU and --hardware")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU and --hardware")
    return "rocm" if "rocm" in str(jax.devices()[0]).lower() else "cuda"


@pytest.fixture
def backends(request):
    """What `agree` takes, for one way to run everything as generated kernels."""
    if request.param == "hardware":
        return {request.getfixturevalue("gpu_platform"): {"kernels": "all"}}
    if request.param == "vulkan":
        require_device()
    return {"vulkan": {"simulate": request.param == "simulated"}}
