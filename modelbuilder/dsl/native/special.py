"""The functions of `scipy.special` that are no ufuncs."""

import math
import pkgutil
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...ir import dtypes
from ..arrays.fallback import stands_in_unless_known
from ..core import operands
from ..core.operands import as_array
from ..core.values import describe


def _private(name: str) -> Any:
    """The ufunc behind one of SciPy's functions. SciPy is loaded, since the user has called it."""
    return pkgutil.resolve_name(f"scipy.special._ufuncs.{name}")


def _floats(x: Any, name: str, *others: Any) -> Any:
    array = as_array(x)
    dtype = operands.result_type(array, *others, 1.0)
    if dtype.kind == "c":
        raise UnsupportedError(f"scipy.special.{name} is not supported on {describe(array)}")
    return array.astype(dtype, copy=False)


def _reals(x: Any, name: str) -> Any:
    """Integers stay, since SciPy subtracts their peak first, and `np.exp` keeps them narrow."""
    return as_array(x) if as_array(x).dtype.kind in "iu" else _floats(x, name)


def _finite_peak(x: Any, axis: Any) -> Any:
    peak = x.max(axis, keepdims=True, initial=-math.inf)
    return np.where(np.isfinite(peak), peak, 0)


@stands_in_unless_known("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    x = _reals(x, "softmax")
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@stands_in_unless_known("scipy.special.log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    x = _reals(x, "log_softmax")
    shifted = x - (x.max(axis, keepdims=True) if x.dtype.kind in "iu" else _finite_peak(x, axis))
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
    parts: list[Any] = [np.where(part, terms, 0) for part in (x == peak, x != peak)]
    largest, rest = (part.sum(axis, keepdims=keepdims) for part in parts)
    total = largest + rest
    size = np.log(abs(total) if return_sign else total)
    is_close = (largest == 1) & (rest > -0.5)
    size = np.where(is_close, np.log1p(np.where(is_close, rest, 0)), size)
    result = (size + peak.reshape(size.shape)).astype(dtype, copy=False)
    return (result, np.sign(total).astype(dtype)) if return_sign else result


@stands_in_unless_known("scipy.special.zeta")
def _zeta(x: Any, q: Any = None) -> Any:
    return _private("_riemann_zeta")(x) if q is None else _private("_zeta")(x, q)


@stands_in_unless_known("scipy.special.lambertw")
def _lambertw(z: Any, k: Any = 0, tol: Any = 1e-8) -> Any:
    return _private("_lambertw")(z, as_array(k).astype(dtypes.I64), tol)


def _spherical(name: str, even_sign: int) -> None:
    """A spherical Bessel function. Its sign at -z follows from the order's parity, unless 0."""

    @stands_in_unless_known(f"scipy.special.spherical_{name}")
    def spherical(n: Any, z: Any, derivative: bool = False) -> Any:
        ufunc = _private(f"_spherical_{name}{'_d' * bool(derivative)}")
        n, z = as_array(n).astype(dtypes.I64), as_array(z)
        if z.dtype.kind == "c":
            return ufunc(n, z)
        if not even_sign:
            return np.where(z < 0, ufunc(n, z + 0j).real, ufunc(n, z))
        value = ufunc(n, abs(z)).astype(dtypes.F64)  # SciPy multiplies it by an int64 sign
        is_even = (n + bool(derivative)) % 2 == 0
        return np.where((z < 0) & (is_even == (even_sign < 0)), -value, value)


for _name, _sign in (("jn", 1), ("yn", -1), ("in", 1), ("kn", 0)):
    _spherical(_name, _sign)
