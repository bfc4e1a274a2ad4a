import re
from pathlib import Path

import pytest

from modelbuilder.backends.llvm.xla_frames import API_VERSION

jax = pytest.importorskip("jax")


@pytest.mark.smoke
def test_the_handler_claims_the_api_of_the_oldest_jaxlib():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    theirs = tuple(map(int, re.findall(r"#define XLA_FFI_API_M\w+ (\d+)", header)))
    assert theirs[0] == API_VERSION[0] and theirs >= API_VERSION
    assert theirs == API_VERSION or jax.__version_info__ > (0, 10, 2)
