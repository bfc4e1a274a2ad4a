"""`scipy.linalg`'s functions, where they differ from NumPy's or NumPy has none."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ...errors import DomainError, UnsupportedError
from ...ir import dtypes, scf, symbolic, trace
from ...ir.dtypes import F64
from ...ir.symbolic import Index
from ..arrays import creation
from ..arrays.fallback import stands_in_unless_known
from ..core import dispatch, operands
from ..core.operands import as_array
from ..core.values import Value, as_index, from_index
from . import lapack, linalg, linalg_derived
from .lapack import matrices

_PADE_DEGREE, _PADE_REACH = 13, 5.37  # accurate in float64 up to this norm (Higham, 2005)


def _scipy(name: str, checks_finite: bool = True) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function, and handles the options that all of SciPy's have."""

    def register(function: Callable[..., Any]) -> Any:
        @stands_in_unless_known(f"scipy.linalg.{name}")
        def call(*args: Any, check_finite: bool = checks_finite, **kwargs: Any) -> Any:
            kwargs = {key: x for key, x in kwargs.items() if not key.startswith("overwrite_")}
            if check_finite:
                _require_finite([*args, *kwargs.values()])
            return dispatch.checked(function, f"scipy.linalg.{name}", *args, **kwargs)

        return function

    return register


def _require_finite(arguments: Any) -> None:
    for x in arguments:
        if isinstance(x, list | tuple):
            _require_finite(x)
        elif isinstance(x, Value | np.ndarray) and x.dtype.kind in "fc":
            operands.require_all(
                np.isfinite(x).all(), DomainError, "an array must not hold infinities or NaN"
            )


def _loop(count: Index) -> AbstractContextManager[Index]:
    return scf.loop(0, count, around=functools.partial(trace.nested, "mb.range"))


for _name in ("hessenberg", "inv", "lu", "schur", "solve_triangular"):
    _scipy(_name)(getattr(linalg, _name))
_scipy("svd")(
    lambda a, full_matrices=True, compute_uv=True: linalg.svd(a, full_matrices, compute_uv)
)
_scipy("norm")(linalg_derived.norm)
_scipy("svdvals")(lambda a: linalg.svd(a, compute_uv=False))
_scipy("cholesky")(lambda a, lower=False: linalg.cholesky(a, upper=not lower))
_scipy("eigh")(lambda a, *, lower=True: tuple(linalg.eigh(a, "L" if lower else "U")))
_scipy("eigvalsh")(lambda a, *, lower=True: np.linalg.eigvalsh(a, "L" if lower else "U"))


@_scipy("det")
def _det(a: Any) -> Any:
    a = matrices(a, square=True)
    return linalg.det(a.astype(np.promote_types(a.dtype, F64), copy=False))  # as in SciPy


@_scipy("qr")
def _qr(a: Any, *, mode: str = "full") -> tuple[Any, ...]:
    kind = linalg.choice("mode", mode, {"full": "complete", "r": "complete", "economic": "reduced"})
    q, r = linalg.qr(a, kind)
    return (r,) if mode == "r" else (q, r)


@_scipy("solve")
def _solve(a: Any, b: Any, lower: bool = False, *, assume_a: Any = None) -> Any:
    if assume_a in ("pos", "positive definite"):
        return _cho_solve(_cho_factor(a, lower), b)
    if assume_a not in (None, "gen", "general"):
        raise UnsupportedError(f"scipy.linalg.solve does not support assume_a={assume_a!r}")
    return linalg.solve(a, b)


@_scipy("cho_factor")
def _cho_factor(a: Any, lower: bool = False) -> tuple[Any, bool]:
    a = matrices(a, square=True)
    return linalg.cholesky(a, upper=not lower) + (np.triu(a, 1) if lower else np.tril(a, -1)), lower


def _substituted(a: Any, b: Any, *steps: dict[str, bool]) -> Any:
    """Solves with one triangle of `a`, and then with the other or with its adjoint."""

    def solver(x: Any) -> Any:
        for options in steps:
            x = lapack.trsm(1, a, x, left_side=True, **options)
        return x

    return linalg.solve_columns(a, b, solver)


@_scipy("cho_solve")
def _cho_solve(c_and_lower: Any, b: Any) -> Any:
    factor, lower = matrices(c_and_lower[0], square=True), bool(c_and_lower[1])
    steps = [{"lower": lower, "trans_a": x, "conj_a": x} for x in (not lower, lower)]
    return _substituted(factor, b, *steps)


@_scipy("lu_factor")
def _lu_factor(a: Any) -> tuple[Any, Any]:
    packed, pivots, _ = lapack.getrf(a)
    return packed, pivots - 1


def _row_order(pivots: Any) -> Any:
    """Which row ends up in each place, after LAPACK's exchanges."""
    *batch, size = pivots._shape
    exchanges = pivots.copy().reshape(from_index(symbolic.product(batch)), from_index(size))
    order = np.broadcast_to(creation.arange(from_index(size)), exchanges.shape).copy()
    with _loop(exchanges._shape[0]) as matrix, _loop(size) as row:
        k, i = from_index(matrix), from_index(row)
        j = exchanges[k, i]
        order[k, i], order[k, j] = order[k, j], order[k, i]
    return order.reshape(pivots.shape)


@_scipy("lu_solve")
def _lu_solve(lu_and_piv: Any, b: Any, trans: int = 0) -> Any:
    packed, b = matrices(lu_and_piv[0], square=True), as_array(b)
    order = _row_order(as_array(lu_and_piv[1]))[..., None]
    lapack.require_rows(packed, b, -min(b.ndim, 2))
    lapack.require_rows(packed, order)
    columns: Any = b[:, None] if b.ndim == 1 else b
    form = linalg.choice("trans", trans, {0: 0, 1: 1, 2: 2})
    turned = {"trans_a": form > 0, "conj_a": form == 2}
    steps = [{"lower": True, "diag": True, **turned}, turned]
    if form:
        solved, order = np.broadcast_arrays(_substituted(packed, columns, *steps[::-1]), order)
        x = np.empty_like(solved)
        np.put_along_axis(x, order, solved, -2)
    else:
        columns, order = np.broadcast_arrays(columns, order)
        x = _substituted(packed, np.take_along_axis(columns, order, -2), *steps)
    return x[..., 0].copy() if b.ndim == 1 else x


@_scipy("expm", checks_finite=False)
def _expm(A: Any) -> Any:  # noqa: N803
    """Scales the matrix down until a Padé approximant is exact, and squares the result back up."""
    given = matrices(A, square=True)
    a = given.astype(dtypes.canonical(np.promote_types(given.dtype, F64)))
    norm = abs(a).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0)
    halvings = np.ceil(np.log2(np.maximum(np.where(np.isfinite(norm), norm, 0) / _PADE_REACH, 1)))
    a = a * 0.5**halvings
    weights = [
        math.comb(_PADE_DEGREE, k) / math.perm(2 * _PADE_DEGREE, k) for k in range(_PADE_DEGREE + 1)
    ]
    powers = [linalg.identities(a), square := a @ a, fourth := square @ square, fourth @ square]

    def series(terms: list[float]) -> Any:
        """The sum of these multiples of the even powers, from the zeroth to the twelfth."""
        low = sum(term * x for term, x in zip(terms[:4], powers, strict=True))
        return low + powers[3] @ sum(
            term * x for term, x in zip(terms[4:], powers[1:], strict=True)
        )

    even, odd = series(weights[::2]), a @ series(weights[1::2])
    result = lapack.call("gesv", even - odd, even + odd)[0].copy()
    with _loop(as_index(halvings.max(initial=0).astype(int))) as step:
        result[...] = np.where(from_index(step) < halvings, result @ result, result)
    return result.astype(given.dtype, copy=False)
