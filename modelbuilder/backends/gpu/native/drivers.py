"""Loads machine code with the HIP or the CUDA library that XLA has already started."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p
from typing import Any

from ....errors import BackendError
from .chips import AMD, NVIDIA, Maker
from .codegen import ENTRY

LIBRARIES = {AMD: "libamdhip64.so.7", NVIDIA: "libcuda.so.1"}
_LAUNCHERS = {AMD: "hipModuleLaunchKernel", NVIDIA: "cuLaunchKernel"}  # their parameters agree
_ESCAPE = 'With the option kernels="none", XLA compiles all of the function.'


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise BackendError(f"cannot load the GPU's driver: {error}", fix=_ESCAPE) from None


def _call(maker: Maker, name: str, *arguments: Any) -> None:
    if status := getattr(_library(LIBRARIES[maker]), name)(*arguments):
        raise BackendError(f"{name} failed with the status {status}", fix=_ESCAPE)


def launcher(maker: Maker) -> int:
    """The address of the driver's function that launches a kernel."""
    return ctypes.cast(getattr(_library(LIBRARIES[maker]), _LAUNCHERS[maker]), c_void_p).value or 0


def load(maker: Maker, binary: bytes, ordinals: Sequence[int]) -> dict[int, int]:
    """The kernel's handle for each of these devices. The caller keeps `binary` alive."""
    module, function, name = c_void_p(), c_void_p(), ENTRY.encode()
    if maker is NVIDIA:  # a library belongs to no context, and is launched in the stream's
        _call(maker, "cuLibraryLoadData", byref(module), binary, None, None, 0, None, None, 0)
        _call(maker, "cuLibraryGetKernel", byref(function), module, name)
        return dict.fromkeys(ordinals, function.value or 0)
    handles, current = {}, c_int()
    _call(maker, "hipGetDevice", byref(current))
    try:
        for ordinal in ordinals:
            _call(maker, "hipSetDevice", ordinal)
            _call(maker, "hipModuleLoadData", byref(module), binary)
            _call(maker, "hipModuleGetFunction", byref(function), module, name)
            handles[ordinal] = function.value or 0
    finally:
        _call(maker, "hipSetDevice", current)
    return handles
