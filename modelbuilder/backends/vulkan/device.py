"""The Vulkan device, through wgpu: its limits, its memory, and launching a kernel on it."""

import functools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...errors import AllocationError, BackendError, ModelBuilderError, Where
from ...ir import gpu
from ...ir.dtypes import I32, DType, NDArray
from ...ir.gpu import Triple
from . import failures, formats
from .failures import NoRoomError
from .spirv import CANARY_ROUNDS, EXTRA_BINDINGS, Shader

_FEATURES = {"shader-int64": "64-bit integers", "shader-f64": "the dtype float64"}
_PREFERENCE = ("DiscreteGPU", "IntegratedGPU")
_FIRST_ROOM = 16  # elements for a temporary of dynamic size; a launch that needs more is repeated
_SCRATCH_BYTES = 2**26  # a kernel that takes any grid gets no more workgroups than fit in this
_MIRRORED = 1024  # elements; the host copies all of such a buffer to read one of them
_lock = threading.RLock()  # wgpu keeps one stack of errors for all threads


class _Device(NamedTuple):
    wgpu: Any
    handle: Any
    name: str
    process: int
    is_software: bool


@functools.cache
def _open() -> _Device:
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
    handle = best.request_device_sync(required_features=list(_FEATURES.keys() & best.features))
    return _Device(
        wgpu, handle, best.info["device"], os.getpid(), best.info["adapter_type"] == "CPU"
    )


def _device() -> _Device:
    if (device := _open()).process != os.getpid():
        fix = 'Start processes with the method "spawn".'
        raise BackendError("the Vulkan driver does not survive a fork", fix=fix)
    return device


def _require(what: str, amount: int, limit: str, where: Where | None = None) -> None:
    device = _device()
    if amount > (most := device.handle.limits[limit]):
        message = f"{what} is {amount}, beyond the limit of {most} on {device.name} ({limit})"
        raise BackendError(message, where=where)


def _require_fits(shader: Shader) -> None:
    device, size, where = _device(), shader.workgroup_size, shader.where
    for feature, what in _FEATURES.items():
        if feature not in device.handle.features and (shader.uses_f64 or feature != "shader-f64"):
            raise BackendError(f"{device.name} does not support {what}", where=where)
    for axis, n in zip(gpu.AXES, size, strict=True):
        _require(f"the workgroup size along {axis}", n, f"max-compute-workgroup-size-{axis}", where)
    totals = [
        ("a workgroup's thread count", math.prod(size), "max-compute-invocations-per-workgroup"),
        ("workgroup memory in bytes", shader.workgroup_bytes, "max-compute-workgroup-storage-size"),
        (
            "the number of arguments, with the launcher's own,",
            len(shader.written) + EXTRA_BINDINGS,
            "max-storage-buffers-per-shader-stage",
        ),
    ]
    for total in totals:
        _require(*total, where)


@contextmanager
def _using_device() -> Iterator[tuple[Any, Any]]:
    wgpu, handle = _device()[:2]
    with _lock:
        try:
            yield wgpu, handle
        except wgpu.GPUOutOfMemoryError as error:
            raise AllocationError(f"the device is out of memory: {error}") from None
        except wgpu.GPUError as error:
            raise BackendError(f"the device failed: {error}") from None


class Buffer:
    """Flat memory, which is on the device once a kernel has used it.

    So a variable of the host function's own loops never leaves the host.
    """

    def __init__(self, dtype: DType, size: int) -> None:
        self.dtype, self.size, self._held = dtype, size, formats.in_memory(dtype)
        self._nbytes = max(size, 1) * self._held.itemsize
        self._handle: Any = None
        self._mirror: NDArray | None = None  # what it holds, if the host knows

    @staticmethod
    def holding(memory: NDArray) -> "Buffer":
        """`memory` must not change until the buffer is on the device."""
        buffer = Buffer(memory.dtype, memory.size)
        buffer._mirror = memory.astype(buffer._held, copy=False)
        return buffer

    def on_device(self, is_written: bool = False) -> Any:
        with _using_device() as (wgpu, device):
            if self._handle is None:
                _require(
                    "an array's size in bytes", self._nbytes, "max-storage-buffer-binding-size"
                )
                usage = wgpu.BufferUsage
                flags = usage.STORAGE | usage.COPY_SRC | usage.COPY_DST
                self._handle = device.create_buffer(size=self._nbytes, usage=flags)
                if self._mirror is not None and self.size:
                    device.queue.write_buffer(self._handle, 0, self._mirror)
                self._mirror = None
            elif is_written:
                self._mirror = None
        return self._handle

    def _download(self, start: int, count: int) -> NDArray:
        width = self._held.itemsize
        with _using_device() as (_, device):
            data = device.queue.read_buffer(self._handle, start * width, count * width)
        return np.frombuffer(data, self._held)

    def _contents(self) -> NDArray:
        if self._mirror is not None:
            return self._mirror
        is_blank = self._handle is None or not self.size
        contents = np.zeros(self.size, self._held) if is_blank else self._download(0, self.size)
        if self.size <= _MIRRORED or is_blank:
            self._mirror = contents
        return contents

    def read(self) -> NDArray:
        """A copy of all of it."""
        contents = self._contents()
        return contents.astype(self.dtype, copy=contents is self._mirror)

    def __getitem__(self, index: int) -> Any:
        is_near = self._handle is None or self.size <= _MIRRORED
        return (self._contents()[index] if is_near else self._download(index, 1)[0]).astype(
            self.dtype
        )

    def __setitem__(self, index: int, value: Any) -> None:
        if self._handle is None or self._mirror is not None:
            self._contents()[index] = value
        if self._handle is not None:
            with _using_device() as (_, device):
                word = np.array([value], self._held)
                device.queue.write_buffer(self._handle, int(index) * word.nbytes, word)

    def copy(self) -> "Buffer":
        """Another buffer, on the device."""
        copy = Buffer(self.dtype, self.size)
        copy.assign(self)
        return copy

    def assign(self, source: "Buffer") -> None:
        with _using_device() as (_, device):
            encoder = device.create_command_encoder()
            encoder.copy_buffer_to_buffer(
                source.on_device(), 0, self.on_device(True), 0, self._nbytes
            )
            device.queue.submit([encoder.finish()])

    def release(self) -> None:
        self._handle = self._mirror = None


class Pipeline:
    """A kernel that the driver has compiled, to be launched any number of times."""

    def __init__(self, shader: Shader) -> None:
        self._shader = shader
        with _lock:
            _require_fits(shader)
            wgpu, device = _device()[:2]
            kind = {"visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": "storage"}}
            count = len(shader.written) + EXTRA_BINDINGS
            entries = [{"binding": i, **kind} for i in range(count)]
            self._bindings = device.create_bind_group_layout(entries=entries)
            try:
                code = device.create_shader_module(code=shader.binary)
                self._pipeline = device.create_compute_pipeline(
                    layout=device.create_pipeline_layout(bind_group_layouts=[self._bindings]),
                    compute={"module": code, "entry_point": shader.entry_point},
                )
            except wgpu.GPUError as error:
                message = f"the device refused the kernel: {error}"
                raise BackendError(message, where=shader.where) from None

    def launch(self, arguments: Sequence[Any], workgroups: Triple) -> None:
        """Starts the kernel. It waits only if that has checks, to raise the first that fails."""
        shader = self._shader
        for axis, count in zip(gpu.AXES, workgroups, strict=True):
            what = f"the number of workgroups along {axis}"
            _require(what, count, "max-compute-workgroups-per-dimension")
        buffers = [x for x in arguments if isinstance(x, Buffer)]
        scalars = b"".join(_widened(x) for x in arguments if not isinstance(x, Buffer))
        written = [x for x, is_written in zip(buffers, shader.written, strict=True) if is_written]
        originals = [x.copy() for x in written] if shader.scratch_rooms else []
        room = _FIRST_ROOM
        while isinstance(error := self._attempt(buffers, scalars, workgroups, room), NoRoomError):
            room = min(max(int(error.args[0]), 2 * room), 2**31 - 1)
            for buffer, original in zip(written, originals, strict=True):
                buffer.assign(original)
        if error:
            raise error

    def _attempt(
        self, buffers: Sequence[Buffer], scalars: bytes, workgroups: Triple, room: int
    ) -> ModelBuilderError | None:
        shader = self._shader
        words = math.prod(shader.workgroup_size) * (
            shader.scratch_words + shader.scratch_rooms * room
        )
        if shader.takes_any_grid and words:
            workgroups = min(workgroups[0], max(_SCRATCH_BYTES // (4 * words), 1)), 1, 1
        words *= math.prod(workgroups)
        what = "the space for all the threads' own arrays, in bytes,"
        _require(what, 4 * words, "max-storage-buffer-binding-size", shader.where)
        settings = np.frombuffer(np.array([CANARY_ROUNDS, room], I32).tobytes() + scalars, I32)
        report = Buffer(I32, failures.REPORT_WORDS)
        handles = [
            x.on_device(is_written) for x, is_written in zip(buffers, shader.written, strict=True)
        ]
        handles += [x.on_device() for x in (Buffer.holding(settings), Buffer(I32, words), report)]
        entries = [{"binding": i, "resource": {"buffer": x}} for i, x in enumerate(handles)]
        with _using_device() as (_, device):
            encoder = device.create_command_encoder()
            work = encoder.begin_compute_pass()
            work.set_pipeline(self._pipeline)
            work.set_bind_group(0, device.create_bind_group(layout=self._bindings, entries=entries))
            work.dispatch_workgroups(*workgroups)
            work.end()
            device.queue.submit([encoder.finish()])
        if len(shader.checks) == 1 and not _device().is_software:  # the last is for that driver
            return None
        return failures.first_error(report.read(), shader.checks, not shader.takes_any_grid)


def _widened(scalar: Any) -> bytes:
    return np.asarray(scalar).astype(formats.in_memory(scalar.dtype)).tobytes()
