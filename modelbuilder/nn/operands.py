"""What every layer does with its arguments, traced or not."""

from typing import Any

import numpy as np

from ..dsl.core.values import Value, describe
from ..dsl.python.stand_ins import numpy_stand_ins
from ..errors import TraceError
from ..ir import dtypes


def array_of(x: Any) -> Any:
    return x if isinstance(x, Value) else np.asarray(x)


def widened_floats(x: Any) -> tuple[Any, dtypes.DType]:
    """`x` as floats of at least 32 bits, and the dtype that a result should go back to."""
    x = array_of(x)
    dtype = x.dtype if dtypes.kind(x.dtype) in "fc" else dtypes.F64
    return x.astype(dtypes.widened(dtype), copy=False), dtype


def mask_of(mask: Any) -> Any:
    if dtypes.kind((mask := array_of(mask)).dtype) not in "biu":
        fix = "Pass booleans that are true for what to keep, such as `mask == 0` or `mask > 0`."
        raise TraceError(f"a mask cannot be {describe(mask)}", fix=fix)
    return mask


def arange(count: Any, dtype: Any = None) -> Any:
    """`np.arange`. In a kernel it is a formula, and `count` may be traced."""
    return numpy_stand_ins.traced_version(np.arange)(count, dtype=dtype)
