import pytest

from tests.backends.cpu.large_programs import Program


@pytest.mark.parametrize("seed", range(8))
def test_numpy_and_the_cpu_agree(seed):
    Program(seed).check()
