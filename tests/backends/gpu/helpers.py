"""The ways to run generated GPU kernels. The fixture `backends` is in conftest.py."""

import pytest

on_each = pytest.mark.parametrize("backends", ["vulkan", "simulated", "hardware"], indirect=True)


def options_of(backends):
    (name,) = backends
    return {"backend": name, **backends[name]}
