import pytest

from tests import structures
from tests.helpers import BACKENDS


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("first", range(0, 40, 10))
def test_kernels_change_structures_as_python_does(first, backend):
    for seed in range(first, first + 10):
        structures.check(seed, backend)
