"""Write kernels with Python operators, get MLIR, and run it as native code."""

from . import gpu, lapack, linalg, nn, sparse, testing, tpu, vector
from ._compiled import Compiled
from ._functions import lookup as __getattr__  # noqa: F401
from ._kernel import Kernel, kernel
from .backends.cpu.libraries import get_num_threads, set_num_threads
from .backends.cpu.target import Schedule
from .backends.protocol import CompilationOptions
from .builder import FuncConfig, ModelBuilder
from .dsl.control import else_, if_, loop_nest, prange, range, while_
from .dsl.errors import (
    BackendError,
    BoundsError,
    ModelBuilderError,
    ShapeError,
    TraceError,
    UnsupportedError,
)
from .dsl.functions import spec
from .dsl.generic import generic
from .dsl.printing import print
from .dsl.value_range import ValueRange
from .dsl.values import MemRef, Scalar, Tensor, Vector
from .dsl.variables import var
from .runner import ModelRunner, interpret

__all__ = [
    "BackendError",
    "BoundsError",
    "CompilationOptions",
    "Compiled",
    "FuncConfig",
    "Kernel",
    "MemRef",
    "ModelBuilder",
    "ModelBuilderError",
    "ModelRunner",
    "Scalar",
    "Schedule",
    "ShapeError",
    "Tensor",
    "TraceError",
    "UnsupportedError",
    "ValueRange",
    "Vector",
    "else_",
    "generic",
    "get_num_threads",
    "gpu",
    "if_",
    "interpret",
    "kernel",
    "lapack",
    "linalg",
    "loop_nest",
    "nn",
    "prange",
    "print",
    "range",
    "set_num_threads",
    "sparse",
    "spec",
    "testing",
    "tpu",
    "var",
    "vector",
    "while_",
]  # fmt: skip
