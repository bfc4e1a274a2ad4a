"""The ufuncs of NumPy and of `scipy.special` that have no scalar rule."""

import sys
from typing import Any

import numpy as np

from ...ir import routines, structured
from ..arrays import elementwise
from ..arrays.fallback import are_known
from ..core import broadcasting, dispatch, hooks, operands
from ..core.operands import as_operand
from ..core.values import Array, Scalar, Tensor

_HOMES = ("numpy", "scipy.special", "scipy.special._ufuncs")


@hooks.ufunc_loop.define
def _call(ufunc: np.ufunc, inputs: Any, options: dict[str, Any]) -> Any:
    name = ufunc.__name__
    home = next((x for x in _HOMES if getattr(sys.modules.get(x), name, None) is ufunc), None)
    if home is None or ufunc.signature or are_known(*inputs):
        return hooks.fold(
            ufunc, name if home is None else dispatch.display_name(ufunc), inputs, options
        )
    given = [operands.scalar_if_no_axes(as_operand(x)) for x in inputs]
    types = elementwise.loop_dtypes(ufunc, given, options.get("dtype"))
    arrays = [x for x in given if isinstance(x, Array)]
    shape, tensors = broadcasting.common_shape(arrays), []
    for x, dtype in zip(given, types, strict=False):
        if isinstance(x, Scalar) or not hasattr(x, "_shape"):
            tensors.append(structured.fill((), operands.to_reg(x, dtype)))
        else:
            array = operands.as_array(x.astype(dtype, copy=False))
            tensors.append(broadcasting.spread(array, shape))
    outputs = types[ufunc.nin :]
    values = routines.call_routine(
        "native.ufunc",
        tensors,
        [structured.tensor_type(shape, dtype) for dtype in outputs],
        function=f"{home}.{name}",
        dtypes=[dtype.name for dtype in types],
    )
    results = [
        operands.scalar_if_no_axes(Tensor._of(value, shape, dtype)._laid_out_like(*arrays))
        for value, dtype in zip(values, outputs, strict=True)
    ]
    return results[0] if ufunc.nout == 1 else tuple(results)
