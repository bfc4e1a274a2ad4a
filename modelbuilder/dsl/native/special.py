"""The functions of `scipy.special` that are no ufuncs."""

import math
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...ir import dtypes
from ..arrays.fallback import stands_in_unless_known
from ..core import operands
from ..core.operands import as_array
from ..core.values import describe


def _floats(x: Any, name: str, *others: Any) -> Any:
    array = as_array(x)
    dtype = operands.result_type(array, *others, 1.0)
    if dtype.kind == "c":
        raise UnsupportedError(f"scipy.special.{name} is not supported on {describe(array)}")
    return array.astype(dtype, copy=False)


def _finite_peak(x: Any, axis: Any) -> Any:
    peak = x.max(axis, keepdims=True, initial=-math.inf)
    return np.where(np.isfinite(peak), peak, 0)


@stands_in_unless_known("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    x = _floats(x, "softmax")
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@stands_in_unless_known("scipy.special.log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    x = _floats(x, "log_softmax")
    shifted = x - _finite_peak(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@stands_in_unless_known("scipy.special.logsumexp")
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    weights = 1 if b is None else operands.as_operand(b)
    x = np.atleast_1d(_floats(a, "logsumexp", weights))
    dtype, x = x.dtype, x.astype(dtypes.widened(x.dtype), copy=False)
    if b is not None:
        x = np.where(weights == 0, -math.inf, x)
    peak = _finite_peak(x, axis)
    # The largest terms are added last, so that a total just above 1 keeps its digits.
    terms = weights * np.exp(x - peak)
    largest, rest = (
        np.where(part, terms, 0).sum(axis, keepdims=keepdims) for part in (x == peak, x != peak)
    )
    total = largest + rest
    size = np.log(abs(total) if return_sign else total)
    is_close = (largest == 1) & (rest > -0.5)
    size = np.where(is_close, np.log1p(np.where(is_close, rest, 0)), size)
    result = (size + peak.reshape(size.shape)).astype(dtype, copy=False)
    return (result, np.sign(total).astype(dtype)) if return_sign else result


@stands_in_unless_known("scipy.special.zeta")
def _zeta(x: Any, q: Any = None) -> Any:
    from scipy.special import _ufuncs  # the user has imported it

    return _ufuncs._riemann_zeta(x) if q is None else _ufuncs._zeta(x, q)
