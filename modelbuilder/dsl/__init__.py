"""The language: from Python to MLIR. It knows nothing of back ends.

python/      runs the user's function
flow/        its loops and branches
core/        the traced values that it runs on
arrays/      NumPy's functions on those
native/      those that call the native code which NumPy and SciPy ship
algebra/     dense and sparse linear algebra
derivatives/ the gradient of what has been traced
intrinsics/  what NumPy has no word for
"""

# Importing these fills the dispatch table.
from . import arrays, derivatives, native  # noqa: F401
from .intrinsics import vector  # noqa: F401
