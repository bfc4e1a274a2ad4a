import re
from pathlib import Path

import pytest

from modelbuilder.backends.cpu.calling import ffi

jax = pytest.importorskip("jax")


@pytest.mark.smoke
def test_the_handler_claims_the_api_of_the_oldest_jaxlib():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    theirs = tuple(map(int, re.findall(r"#define XLA_FFI_API_M\w+ (\d+)", header)))
    assert theirs[0] == ffi.API_VERSION[0] and theirs >= ffi.API_VERSION
    assert theirs == ffi.API_VERSION or jax.__version_info__ > (0, 10, 2)
