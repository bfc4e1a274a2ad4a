"""`python -m modelbuilder`: the versions, the processor, and which back ends work here."""

import importlib.metadata
import platform
import textwrap

import numpy as np

from . import ModelBuilder, ModelRunner, get_num_threads, kernel, spec
from .backends import protocol
from .backends.llvm.target import host
from .errors import BackendError, ModelBuilderError

_PACKAGES = "modelbuilder numpy scipy iree-base-compiler llvmlite jax libtpu wgpu".split()


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _try(backend: str) -> None:
    """Doubles an array on `backend`, and raises unless that gives the right answer."""
    x = np.arange(4, dtype=np.float32)
    if backend == "vulkan":  # which runs only GPU kernels
        b, result = ModelBuilder(), x.copy()
        double = b.make_gpu_kernel("double", b.make_gpu_module("probe"), 1, [spec(4, x.dtype)])
        with b.scope(double) as (array,):
            array *= 2
        ModelRunner(b, backend).invoke("double", result, workgroups=1)
    else:
        result = kernel(lambda x: x + x, backend=backend)(x)
    if not np.array_equal(result, x + x):
        raise BackendError(f"doubling {x} gave {result}")


def _status(backend: str) -> str:
    try:
        _try(backend)
    except ModelBuilderError as error:
        return f"no: {error.args[0]}. {error.fix}"
    except Exception as error:  # a broken driver or plug-in must not hide the other back ends
        return f"no: {type(error).__name__}: {error}"
    return "works"


def _row(name: str, text: str) -> None:
    lead = f"  {name:<19} "
    print(textwrap.fill(text, 100, initial_indent=lead, subsequent_indent=" " * 22), flush=True)


def main() -> None:
    print("Versions")
    _row("Python", f"{platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        _row(package, _version(package))
    print("Processor")
    cpu = host()
    _row(cpu.cpu, f"{8 * cpu.vector_bytes}-bit vectors, {get_num_threads()} of {cpu.cores} cores")
    print("Back ends")
    for backend in protocol.names():
        _row(backend, _status(backend))


if __name__ == "__main__":
    main()
