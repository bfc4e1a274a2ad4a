"""Runs the whole launch path on XLA's CPU client, against `stand_in.c`."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_uint, c_void_p
from pathlib import Path

import jax
import numpy as np
import pytest

from modelbuilder.backends.gpu import simulator
from modelbuilder.backends.gpu.native import codegen, drivers
from modelbuilder.backends.xla import gpu
from modelbuilder.ir import dtypes, mlir


class StandIn:
    def __init__(self):
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        self._folder = tempfile.TemporaryDirectory()
        self.path = f"{self._folder.name}/driver.so"
        source, headers = Path(__file__).with_suffix(".c"), jax.ffi.include_dir()
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-I", headers, source, "-o", self.path], check=True
        )
        self.library = ctypes.CDLL(self.path)
        self.library.elements_at.restype, self.library.as_on_a_gpu.restype = c_int64, c_void_p
        self.launches, self.status = [], 0  # the arrays of each, and what to answer
        self._built, self._kept = {}, []
        hook = CFUNCTYPE(c_int, c_void_p, POINTER(c_uint), POINTER(POINTER(c_void_p)))(self._launch)
        self._kept.append(hook)
        c_void_p.in_dll(self.library, "execute").value = ctypes.cast(hook, c_void_p).value

    def variable(self, name, type_=c_int):
        return type_.in_dll(self.library, name)

    @property
    def complaint(self):
        return self.variable("complaint", c_char_p).value

    def install(self, monkeypatch):
        build, register, capsule = codegen.binary, jax.ffi.register_ffi_target, jax.ffi.pycapsule

        def noted(layout, chip):
            binary = build(layout, chip)
            self._built[ctypes.cast(binary, c_void_p).value] = (
                layout,
                chip,
                binary,
                layout.kernel.parent.parent,
            )
            return binary

        def on_the_cpu(target, function, platform):
            assert platform in ("ROCM", "CUDA")
            relay = lambda frame: self.library.as_on_a_gpu(function, c_void_p(frame))  # noqa: E731
            self._kept.append(CFUNCTYPE(c_void_p, c_void_p)(relay))
            register(target, capsule(self._kept[-1]), platform="cpu")

        monkeypatch.setattr(drivers, "LIBRARIES", dict.fromkeys(drivers.LIBRARIES, self.path))
        monkeypatch.setattr(codegen, "binary", noted)
        monkeypatch.setattr(jax.ffi, "pycapsule", lambda function: function)
        monkeypatch.setattr(jax.ffi, "register_ffi_target", on_the_cpu)
        monkeypatch.setattr(gpu.Vendor, "_device", lambda self: jax.devices("cpu")[0])
        monkeypatch.setattr(gpu.Vendor, "_ordinals", lambda self: [0, 1])
        self.launches.clear()
        self.status = self.variable("ordinal").value = 0

    def _launch(self, image, sizes, parameters):
        layout, chip, binary, _ = self._built[image]
        types = [dtypes.dtype_of(x.type) for x in mlir.body(layout.kernel).arguments]
        types, writes = [*types, dtypes.I64, dtypes.U8], [*layout.written, layout.checks, True]
        memories = []
        for number, (dtype, is_written) in enumerate(zip(types, writes, strict=True)):
            address = parameters[number][0]
            count = max(self.library.elements_at(c_void_p(address), bool(is_written)), 0)
            memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address or 0)
            memories.append(np.frombuffer(memory, dtype))
        if tuple(sizes[3:6]) != layout.size or memories[-1].size < layout.fitted(sizes[:3])[1]:
            return 1
        self.launches.append([x.ctypes.data for x in memories])
        if not self.status:
            self.execute(layout, chip, binary, tuple(sizes[:3]), memories)
        return self.status

    def execute(self, layout, chip, binary, grid, memories):
        simulator.launch(layout, grid, *memories[:-1])


shared = functools.cache(StandIn)  # XLA keeps its targets, and they keep the library
