"""Launches a compiled kernel on the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import BackendError, ModelBuilderError
from ...ir import gpu
from ...ir.dtypes import I32
from ...ir.gpu import Triple
from . import failures, formats
from .buffers import Buffer
from .device import FEATURES, lock, require, the_device, using_device
from .failures import NoRoomError
from .spirv import CANARY_ROUNDS, EXTRA_BINDINGS, Shader

_FIRST_ROOM = 16  # elements for a temporary of dynamic size; a launch that needs more is repeated
_SCRATCH_BYTES = 2**26  # a kernel that takes any grid gets no more workgroups than fit in this


def _require_fits(shader: Shader) -> None:
    device, size, where = the_device(), shader.workgroup_size, shader.where
    for feature, what in FEATURES.items():
        if feature not in device.handle.features and (shader.uses_f64 or feature != "shader-f64"):
            raise BackendError(f"{device.name} does not support {what}", where=where)
    for axis, n in zip(gpu.AXES, size, strict=True):
        require(f"the workgroup size along {axis}", n, f"max-compute-workgroup-size-{axis}", where)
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
        require(*total, where)


class Pipeline:
    """A kernel that the driver has compiled, to be launched any number of times."""

    def __init__(self, shader: Shader) -> None:
        self._shader = shader
        with lock:
            _require_fits(shader)
            wgpu, device = the_device()[:2]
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
            require(what, count, "max-compute-workgroups-per-dimension")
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
        require(what, 4 * words, "max-storage-buffer-binding-size", shader.where)
        settings = np.frombuffer(np.array([CANARY_ROUNDS, room], I32).tobytes() + scalars, I32)
        report = Buffer(I32, failures.REPORT_WORDS)
        handles = [
            x.on_device(is_written) for x, is_written in zip(buffers, shader.written, strict=True)
        ]
        handles += [x.on_device() for x in (Buffer.holding(settings), Buffer(I32, words), report)]
        entries = [{"binding": i, "resource": {"buffer": x}} for i, x in enumerate(handles)]
        with using_device() as (_, device):
            encoder = device.create_command_encoder()
            work = encoder.begin_compute_pass()
            work.set_pipeline(self._pipeline)
            work.set_bind_group(0, device.create_bind_group(layout=self._bindings, entries=entries))
            work.dispatch_workgroups(*workgroups)
            work.end()
            device.queue.submit([encoder.finish()])
        if len(shader.checks) == 1 and not the_device().is_software:  # the last is for that driver
            return None
        return failures.first_error(report.read(), shader.checks, not shader.takes_any_grid)


def _widened(scalar: Any) -> bytes:
    return np.asarray(scalar).astype(formats.in_memory(scalar.dtype)).tobytes()
