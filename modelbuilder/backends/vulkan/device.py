"""The Vulkan device, through wgpu: its limits, and launching a compiled kernel on it."""

import functools
import math
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import BackendError, Where
from ...ir import dtypes, gpu
from ...ir.dtypes import NDArray
from ...ir.gpu import Triple
from . import failures, formats
from .spirv import CANARY_ROUNDS, EXTRA_BINDINGS, Shader

_FEATURES = {"shader-int64": "64-bit integers", "shader-f64": "the dtype float64"}
_PREFERENCE = ("DiscreteGPU", "IntegratedGPU")
_FIRST_ROOM = 16  # elements for a temporary of dynamic size; a launch that needs more is repeated
_lock = threading.RLock()  # wgpu keeps one stack of errors for all threads


class _Device(NamedTuple):
    wgpu: Any
    handle: Any
    name: str
    process: int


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
    return _Device(wgpu, handle, best.info["device"], os.getpid())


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
            len(shader.signature.parameters) + EXTRA_BINDINGS,
            "max-storage-buffers-per-shader-stage",
        ),
    ]
    for total in totals:
        _require(*total, where)


class Pipeline:
    """A kernel that the driver has compiled, to be launched any number of times."""

    def __init__(self, shader: Shader) -> None:
        self._shader = shader
        with _lock:
            _require_fits(shader)
            wgpu, device = _device()[:2]
            kind = {"visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": "storage"}}
            count = len(shader.signature.parameters) + EXTRA_BINDINGS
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

    def launch(self, arguments: Sequence[NDArray], workgroups: Triple) -> None:
        """Runs the kernel. The arguments that it writes are updated only if no check fails."""
        pairs = list(zip(self._shader.signature.parameters, arguments, strict=True))
        sizes = {
            name: size
            for parameter, array in pairs
            for name, size in zip(parameter.shape, array.shape, strict=True)
            if isinstance(name, str)
        }
        for axis, count in zip(gpu.AXES, workgroups, strict=True):
            what = f"the number of workgroups along {axis}"
            _require(what, count, "max-compute-workgroups-per-dimension")
        for parameter, array in pairs:
            needed = max([array.size, *array.shape]) * formats.in_memory(array.dtype).itemsize
            _require(f"{parameter.name}, in bytes,", needed, "max-storage-buffer-binding-size")
        inputs, room = list(map(_widened, arguments)), _FIRST_ROOM
        written = [number for number, (parameter, _) in enumerate(pairs) if parameter.written]
        while True:
            settings = np.array([CANARY_ROUNDS, room, *sizes.values()], np.int32)
            report = np.zeros(failures.REPORT_WORDS, np.int32)
            contents = [*inputs, settings, self._scratch(workgroups, room), report]
            *results, report = self._dispatch(contents, workgroups, [*written, len(contents) - 1])
            error = failures.first_error(report, self._shader.checks)
            if not isinstance(error, failures.NoRoomError):
                break
            room = min(max(int(error.args[0]), 2 * room), 2**31 - 1)
        if error:
            raise error
        for number, result in zip(written, results, strict=True):
            arguments[number][...] = result

    def _scratch(self, workgroups: Triple, room: int) -> NDArray:
        shader = self._shader
        threads = math.prod(workgroups) * math.prod(shader.workgroup_size)
        words = threads * (shader.scratch_words + shader.scratch_rooms * room)
        what = "the space for all the threads' own arrays, in bytes,"
        _require(what, 4 * words, "max-storage-buffer-binding-size", shader.where)
        return np.zeros(words, np.int32)

    def _dispatch(
        self, contents: Sequence[NDArray], workgroups: Triple, wanted: Sequence[int]
    ) -> list[NDArray]:
        """Binds a copy of each array, runs the kernel, and reads the `wanted` ones back."""
        wgpu, device = _device()[:2]
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
        with _lock:
            try:
                filled = (x if x.size else np.zeros(1, x.dtype) for x in contents)
                buffers = [device.create_buffer_with_data(data=x, usage=usage) for x in filled]
                entries = [{"binding": i, "resource": {"buffer": x}} for i, x in enumerate(buffers)]
                encoder = device.create_command_encoder()
                work = encoder.begin_compute_pass()
                work.set_pipeline(self._pipeline)
                group = device.create_bind_group(layout=self._bindings, entries=entries)
                work.set_bind_group(0, group)
                work.dispatch_workgroups(*workgroups)
                work.end()
                device.queue.submit([encoder.finish()])
                read = [(contents[i], device.queue.read_buffer(buffers[i])) for i in wanted]
            except wgpu.GPUError as error:
                raise BackendError(f"the launch failed: {error}") from None
        return [np.frombuffer(data, x.dtype, x.size).reshape(x.shape) for x, data in read]


def _widened(array: NDArray) -> NDArray:
    signless = array.view(dtypes.signless(array.dtype))
    return signless.astype(formats.in_memory(array.dtype), copy=False)
