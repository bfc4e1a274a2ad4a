"""Write kernels with Python operators, get MLIR, and run it as native code."""

from . import system as _system  # noqa: F401  (first, since it refuses Windows)

# isort: split
from . import gpu, lapack, linalg, nn, sparse, testing, tpu, vector
from .api.builder import FuncConfig, ModelBuilder
from .api.compiled import Compiled
from .api.gradients import grad, stop_gradient, value_and_grad, with_backward
from .api.kernel import Kernel, kernel
from .api.numpy_names import lookup as __getattr__  # noqa: F401
from .api.runner import ModelRunner, interpret
from .backends.cpu.calling.libraries import get_num_threads, set_num_threads
from .backends.llvm.target import Schedule
from .backends.protocol import CompilationOptions
from .dsl.core.functions import spec
from .dsl.core.values import MemRef, Scalar, Tensor, Vector
from .dsl.intrinsics.generic import generic
from .dsl.intrinsics.printing import print
from .dsl.intrinsics.value_range import ValueRange
from .dsl.python.control import else_, if_, loop_nest, prange, range, while_
from .dsl.python.variables import var
from .errors import (
    BackendError,
    BoundsError,
    ModelBuilderError,
    ShapeError,
    TraceError,
    UnsupportedError,
)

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
    "grad",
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
    "stop_gradient",
    "testing",
    "tpu",
    "value_and_grad",
    "var",
    "vector",
    "while_",
    "with_backward",
]  # fmt: skip
