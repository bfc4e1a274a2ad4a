"""The Vulkan device, through wgpu, and its limits."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...errors import AllocationError, BackendError, Where

FEATURES = {"shader-int64": "64-bit integers", "shader-f64": "the dtype float64"}
_PREFERENCE = ("DiscreteGPU", "IntegratedGPU")
lock = threading.RLock()  # wgpu keeps one stack of errors for all threads


class Device(NamedTuple):
    wgpu: Any
    handle: Any
    name: str
    process: int
    is_software: bool


@functools.cache
def _open() -> Device:
    try:
        import wgpu
    except ImportError:
        fix = "Install it with: pip install 'modelbuilder[vulkan]'"
        raise BackendError("the vulkan back end needs the package wgpu", fix=fix) from None
    adapters = wgpu.gpu.enumerate_adapters_sync()
    adapters = [adapter for adapter in adapters if adapter.info["backend_type"] == "Vulkan"]
    if not adapters:
        fix = "Install your GPU's driver, or a software one (Debian: mesa-vulkan-drivers)."
        raise BackendError("no Vulkan driver was found", fix=fix)
    best = max(adapters, key=lambda one: [one.info["adapter_type"] == x for x in _PREFERENCE])
    handle = best.request_device_sync(required_features=list(FEATURES.keys() & best.features))
    return Device(
        wgpu, handle, best.info["device"], os.getpid(), best.info["adapter_type"] == "CPU"
    )


def the_device() -> Device:
    if (device := _open()).process != os.getpid():
        fix = 'Start processes with the method "spawn".'
        raise BackendError("the Vulkan driver does not survive a fork", fix=fix)
    return device


def require(what: str, amount: int, limit: str, where: Where | None = None) -> None:
    device = the_device()
    if amount > (most := device.handle.limits[limit]):
        message = f"{what} is {amount}, beyond the limit of {most} on {device.name} ({limit})"
        raise BackendError(message, where=where)


@contextmanager
def using_device() -> Iterator[tuple[Any, Any]]:
    wgpu, handle = the_device()[:2]
    with lock:
        try:
            yield wgpu, handle
        except wgpu.GPUOutOfMemoryError as error:
            raise AllocationError(f"the device is out of memory: {error}") from None
        except wgpu.GPUError as error:
            raise BackendError(f"the device failed: {error}") from None
