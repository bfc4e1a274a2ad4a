"""`mb.tanh`, `mb.zeros` and the rest: the functions that kernels support, under NumPy's names."""

from typing import Any

import numpy as np

from ..dsl.core import dispatch
from ..dsl.python.stand_ins import numpy_stand_ins
from ..ir import scalar_ops

_FROM_SCIPY = ("erf", "erfc", "expit", "log_expit")


def lookup(name: str) -> Any:
    """The `__getattr__` of the package."""
    if name in _FROM_SCIPY:
        import scipy.special  # slow to import

        return getattr(scipy.special, name)
    function = vars(np).get(name)
    if isinstance(function, np.ufunc):
        if function.__name__ in scalar_ops.RULES or function in dispatch.IMPLEMENTATIONS:
            return function
    elif callable(function) and function in dispatch.IMPLEMENTATIONS:
        return numpy_stand_ins.traced_version(function, always=function is np.asarray)
    raise AttributeError(f"module 'modelbuilder' has no attribute '{name}'")
