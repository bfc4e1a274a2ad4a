"""The arithmetic of the C++ class's fully connected layer."""

from typing import Any

import numpy as np

from ..dsl.core import operands
from ..dsl.core.values import Tensor, describe
from ..errors import ShapeError, TraceError
from ..ir import dtypes, routines


def fused_bias_tanh(x: Any, bias: Any) -> Any:
    """`x + 0.5 * tanh(0.5 * (x + bias)) + 0.5`, as the C++ class computes it.

    >>> float(mb.ModelBuilder.fused_bias_tanh(2.0, -2.0))
    2.5
    """
    return x + 0.5 * np.tanh((x + bias) * 0.5) + 0.5


def fc_bias_tanh(x: Any, w: Any, start: Any, bias: Any) -> Tensor:
    """`fused_bias_tanh(start + x @ w, bias)`, with no broadcasting and no promotion."""
    arrays = x, w, start, bias = [operands.as_array(array) for array in (x, w, start, bias)]
    listed = ", ".join(map(describe, arrays))
    if [array.ndim for array in arrays] != [2, 2, 2, 1]:
        raise ShapeError(f"a layer needs three matrices and a bias vector, not {listed}")
    if len({array.dtype for array in arrays}) != 1 or dtypes.kind(x.dtype) != "f":
        raise TraceError(f"a layer needs arrays of one float dtype, not {listed}")
    product = x @ w
    message = routines.literal(f"the layer {listed} does not fit together")
    sizes = zip((*start._shape, *bias._shape), (*product._shape, w._shape[1]), strict=True)
    for have, want in sizes:
        routines.require_equal(have, want, ShapeError, message + ": the sizes {} and {} differ")
    return fused_bias_tanh(start + product.astype(x.dtype, copy=False), bias)
