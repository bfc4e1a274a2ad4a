"""The derivatives of sorting, of Fourier transforms, and of SciPy's special functions."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ....ir import mlir
from ...arrays import creation
from ...core.operands import as_array
from ...core.values import from_index
from ..sweep import Sweep, refusal, rule
from .pointwise import times

_ROOT_PI, _ROOT_TAU = math.sqrt(math.pi), math.sqrt(math.tau)

# For each operand, its slope as a function of `scipy.special`, the result and the operands.
_SLOPES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "ldexp": (lambda s, y, x, n: np.ldexp(np.ones_like(x), n), None),
    "frexp": (lambda s, y, x: np.ldexp(np.ones_like(x), -np.frexp(x)[1]),),
    "gammaln": (lambda s, y, x: s.psi(x),),
    "gamma": (lambda s, y, x: y * s.psi(x),),
    "psi": (lambda s, y, x: s._ufuncs._zeta(2, x),),
    "_zeta": (None, lambda s, y, n, x: -n * s._ufuncs._zeta(n + 1, x)),
    "betaln": (
        lambda s, y, a, b: s.psi(a) - s.psi(a + b),
        lambda s, y, a, b: s.psi(b) - s.psi(a + b),
    ),
    "gammainc": (None, lambda s, y, a, x: np.exp(s.xlogy(a - 1, x) - x - s.gammaln(a))),
    "gammaincc": (None, lambda s, y, a, x: -np.exp(s.xlogy(a - 1, x) - x - s.gammaln(a))),
    "betainc": (
        None,
        None,
        lambda s, y, a, b, x: np.exp(s.xlogy(a - 1, x) + s.xlog1py(b - 1, -x) - s.betaln(a, b)),
    ),
    "erfinv": (lambda s, y, x: _ROOT_PI / 2 * np.exp(y * y),),
    "ndtr": (lambda s, y, x: np.exp(-x * x / 2) / _ROOT_TAU,),
    "log_ndtr": (lambda s, y, x: np.exp(-x * x / 2 - y) / _ROOT_TAU,),
    "ndtri": (lambda s, y, x: np.exp(y * y / 2) * _ROOT_TAU,),
    "logit": (lambda s, y, x: 1 / (x * (1 - x)),),
    "entr": (lambda s, y, x: -1 - np.log(x),),
    "rel_entr": (lambda s, y, p, q: np.log(p / q) + 1, lambda s, y, p, q: -times(p, 1 / q)),
    "xlogy": (lambda s, y, a, x: np.log(x), lambda s, y, a, x: times(a, 1 / x)),
    "xlog1py": (lambda s, y, a, x: np.log1p(x), lambda s, y, a, x: times(a, 1 / (1 + x))),
    "i0": (lambda s, y, x: s.i1(x),),
    "i0e": (lambda s, y, x: s.i1e(x) - np.sign(x) * y,),
    "i1e": (lambda s, y, x: np.where(x == 0, 0.5, s.i0e(x) - y * (np.sign(x) + 1 / x)),),
}


@rule("mb.native.ufunc")
def _ufunc(sweep: Sweep, op: mlir.Operation, gradient: Any, *others: Any) -> None:
    home, _, name = mlir.attribute(op, "function").rpartition(".")
    slopes = _SLOPES.get(name, ())
    for number, operand in enumerate(op.operands):
        if operand in sweep.active:
            if not slopes or (slope := slopes[number]) is None:
                raise refusal(op, f"{home}.{name}, by its argument {number},")
            values = map(sweep.primal, (op.results[0], *op.operands))
            sweep.add(operand, times(gradient, slope(sys.modules.get("scipy.special"), *values)))


@rule("mb.native.sort")
def _sort(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    order, found = np.argsort(sweep.primal(op.operands[0]), stable=True), np.zeros_like(gradient)
    np.put_along_axis(found, order, gradient, -1)
    sweep.add(op.operands[0], found)


@rule("mb.native.fft")
def _fourier(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    (source, factor, points), kind = op.operands, mlir.attribute(op, "kind")
    axis, length = mlir.attribute(op, "axis"), from_index(sweep.forward.index(points))
    gradient = np.moveaxis(as_array(gradient) * sweep.primal(factor), axis, -1)
    # Each matrix is symmetric, and so is its own transpose.
    if kind.startswith("i"):
        found = np.fft.ifft(gradient, length, norm="forward")
    else:
        found = np.fft.fft(gradient, length)
    if kind == "irfft":  # which takes each term twice, save the first and the middle one
        at = creation.arange(length // 2 + 1)
        half = found[..., : at.size]
        found = np.where((at == 0) | (2 * at == length), half, 2 * half)
    size = from_index(sweep.shape(source)[axis])
    total = np.zeros_like(found, shape=(*found.shape[:-1], size))
    total[..., : found.shape[-1]] = found[..., :size]  # the operand was cut, or padded, to fit
    sweep.add(source, np.moveaxis(total, -1, axis))
