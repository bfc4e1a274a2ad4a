"""Memory that moves between the host and the device as each needs it."""

from typing import Any

import numpy as np

from ...ir.dtypes import DType, NDArray
from . import formats
from .device import lock, require, using_device

_MIRRORED = 1024  # elements; the host copies all of such a buffer to read one of them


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
        with using_device() as (wgpu, device):
            if self._handle is None:
                require("an array's size in bytes", self._nbytes, "max-storage-buffer-binding-size")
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
        with using_device() as (_, device):
            data = device.queue.read_buffer(self._handle, start * width, count * width)
        return np.frombuffer(data, self._held)

    def _contents(self) -> NDArray:
        with lock:  # another thread may be moving a constant to the device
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
        element = self._contents()[index] if is_near else self._download(index, 1)[0]
        return element.astype(self.dtype)

    def __setitem__(self, index: int, value: Any) -> None:
        if self._handle is None or self._mirror is not None:
            self._contents()[index] = value
        if self._handle is not None:
            with using_device() as (_, device):
                word = np.array([value], self._held)
                device.queue.write_buffer(self._handle, int(index) * word.nbytes, word)

    def copy(self) -> "Buffer":
        """Another buffer, on the device."""
        copy = Buffer(self.dtype, self.size)
        copy.assign(self)
        return copy

    def assign(self, source: "Buffer") -> None:
        with using_device() as (_, device):
            encoder = device.create_command_encoder()
            encoder.copy_buffer_to_buffer(
                source.on_device(), 0, self.on_device(True), 0, self._nbytes
            )
            device.queue.submit([encoder.finish()])

    def release(self) -> None:
        self._handle = self._mirror = None
