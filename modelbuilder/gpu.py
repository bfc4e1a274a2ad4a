"""Arrays on a Vulkan device, and what the threads of `ModelBuilder.make_gpu_kernel` share."""

from typing import Any

import numpy as np

from .api import boundary
from .dsl.core.values import describe
from .dsl.intrinsics.gpu import barrier, block_dim, block_id, grid_dim, thread_id, workgroup_memory
from .errors import TraceError
from .ir import dtypes

__all__ = [
    "barrier", "block_dim", "block_id", "grid_dim", "thread_id", "to_device", "workgroup_memory"
]  # fmt: skip


def to_device(array: Any) -> Any:
    """A copy of `array` on the Vulkan device, which stays there between calls.

    A kernel with `backend="vulkan"` that is given one returns such arrays too, and may write to
    it. It has a `shape` and a `dtype`, and `np.asarray` copies it back.
    """
    from .backends.vulkan.host import DeviceArray  # few programs need it

    if (view := boundary.view_of(array)) is None:
        raise TraceError(f"to_device needs an array, not {describe(array)}")
    return DeviceArray.of(np.asarray(view, dtypes.canonical(view.dtype)))
