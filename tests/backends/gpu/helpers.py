"""The ways to run generated GPU kernels on this machine."""

import pytest

from tests.backends.vulkan.helpers import require_device


class Ready(dict):
    """`backends` for `agree`, which skips a test when it is read and its device is missing."""

    def __iter__(self):
        if self == {"vulkan": {}}:
            require_device()
        return super().__iter__()


EXECUTORS = {
    "vulkan": Ready(vulkan={}),
    "simulated": Ready(vulkan={"simulate": True}),
}
on_each = pytest.mark.parametrize("backends", EXECUTORS.values(), ids=EXECUTORS)


def options_of(backends):
    (name,) = backends
    return {"backend": name, **backends[name]}
