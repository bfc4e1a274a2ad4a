"""Rules for the LAPACK routines, as `jax.lax.linalg`. That has no `info`, so it is worked out."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ir import lapack_table, mlir
from .replay import Replay, rule, static

_Routine = Callable[..., Sequence[Any]]  # (*operands, **options) -> results


def _routine(name: str) -> Callable[[_Routine], _Routine]:
    """Registers a function that may leave `info` out, if NaN is its only sign of failure."""

    def register(function: _Routine) -> _Routine:
        @rule(f"mb.{lapack_table.PREFIX}{name}")
        def apply(replay: Replay, op: mlir.Operation, *operands: Any) -> list[Any]:
            call = lapack_table.Call.of(op, [x.shape for x in operands])
            if not operands[0].size:
                return [_of_nothing(op, call, slot) for slot in call.results]
            return _results(call, function, operands)

        return function

    return register


def _of_nothing(op: mlir.Operation, call: lapack_table.Call, slot: lapack_table.Slot) -> Any:
    """A result for an empty matrix: whatever is not empty itself is the identity."""
    shape, dtype = static(op, call.shape(slot)), slot.dtype(call.dtype)
    if len(slot.axes) == 2:
        return jnp.broadcast_to(jnp.eye(shape[-2], shape[-1], dtype=dtype), shape)
    is_permutation = slot.name == "rows"
    return jnp.broadcast_to(
        jnp.arange(shape[-1], dtype=dtype) if is_permutation else dtype.type(0), shape
    )


def _results(call: lapack_table.Call, function: _Routine, operands: Sequence[Any]) -> list[Any]:
    a, *others = operands
    if "lower" in call.options and call.name in ("potrf", "syevd"):
        a = _hermitian(a, call.options["lower"])
    info = jnp.zeros(a.shape[:-2], np.int32)
    if call.routine.iterates:
        info = jnp.where(jnp.isfinite(a).all((-2, -1)), info, lapack_table.NOT_FINITE)
        a = jnp.where(info[..., None, None] == 0, a, 0)
    results = list(function(a, *others, **call.options))
    if call.routine.iterates:
        diverged = jnp.isnan(results[0]).any(tuple(range(info.ndim, results[0].ndim)))
        info = jnp.where(diverged, 1, info)
    if len(results) < len(call.results):
        results.append(info)
    if not call.routine.fails:
        return results
    *values, info = results
    failed = [jnp.expand_dims(info != 0, range(info.ndim, x.ndim)) for x in values]
    return [*(jnp.where(bad, np.nan, x) for bad, x in zip(failed, values, strict=True)), info]


def _hermitian(a: Any, lower: bool) -> Any:
    """The matrix that one triangle stands for. JAX's derivatives assume that they get it whole."""
    half = jnp.tril(a, -1) if lower else jnp.triu(a, 1)
    return jnp.where(
        jnp.eye(a.shape[-1], dtype=bool), a.real.astype(a.dtype), half + half.mT.conj()
    )


def _diagonal(a: Any) -> Any:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def _first_zero_pivot(lu: Any) -> Any:
    zero = _diagonal(lu) == 0
    return jnp.where(zero.any(-1), lax.argmax(zero, zero.ndim - 1, np.int32) + 1, 0)


@_routine("trsm")
def _trsm(a: Any, b: Any, *, trans_a: bool, conj_a: bool, **options: bool) -> list[Any]:
    return [lax.linalg.triangular_solve(a, b, transpose_a=trans_a, conjugate_a=conj_a, **options)]


@_routine("getrf")
def _getrf(a: Any, *, permutation: bool) -> list[Any]:
    lu, pivots, rows = lax.linalg.lu(a)
    return [lu, pivots + 1, *[rows] * permutation, _first_zero_pivot(lu)]


@_routine("gesv")
def _gesv(a: Any, b: Any) -> list[Any]:
    return [jnp.linalg.solve(a, b), _first_zero_pivot(lax.linalg.lu(lax.stop_gradient(a))[0])]


@_routine("qr")
def _qr(a: Any, *, full_matrices: bool) -> Sequence[Any]:
    return lax.linalg.qr(a, full_matrices=full_matrices)


@_routine("geqrf")
def _geqrf(a: Any) -> list[Any]:
    transposed, tau = jnp.linalg.qr(a, mode="raw")
    return [transposed.mT, tau]


@_routine("orgqr")
def _orgqr(a: Any, tau: Any) -> list[Any]:
    return [lax.linalg.householder_product(a, tau)]


def _cholesky(a: Any) -> tuple[Any, Any]:
    """The factor, and whether there is one."""
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    return factor, (_diagonal(factor).real > 0).all(-1)


@_routine("potrf")
def _potrf(a: Any, *, lower: bool) -> list[Any]:
    factor, exists = _cholesky(a)
    n, fixed = a.shape[-1], lax.stop_gradient(a)

    # `info` is the order of the first leading minor with no factor. Only a failure bisects for it.
    def halve(bounds: tuple[Any, Any]) -> tuple[Any, Any]:
        good, bad = bounds
        middle = (good + bad) // 2
        inside = jnp.arange(n, dtype=np.int32) < middle[..., None]
        minor = jnp.where(
            inside[..., None] & inside[..., None, :], fixed, jnp.eye(n, dtype=a.dtype)
        )
        has_factor = _cholesky(minor)[1]
        return jnp.where(has_factor, middle, good), jnp.where(has_factor, bad, middle)

    worst = jnp.where(exists, np.int32(0), np.int32(n))
    _, info = lax.while_loop(lambda x: (x[1] - x[0] > 1).any(), halve, (0 * worst, worst))
    return [factor if lower else factor.mT.conj(), info]


@_routine("gesdd")
def _gesdd(a: Any, *, full_matrices: bool, compute_uv: bool) -> list[Any]:
    if not compute_uv:
        return [lax.linalg.svd(a, full_matrices=False, compute_uv=False)]
    is_square = a.shape[-2] == a.shape[-1]  # JAX differentiates only the reduced form
    u, s, vt = lax.linalg.svd(a, full_matrices=full_matrices and not is_square, compute_uv=True)
    return [s, u, vt]


@_routine("syevd")
def _syevd(a: Any, *, lower: bool, compute_v: bool) -> list[Any]:
    vectors, values = lax.linalg.eigh(a, lower=lower, symmetrize_input=False)
    return [vectors, values] if compute_v else [values]


@_routine("geev")
def _geev(a: Any, *, jobvl: bool, jobvr: bool) -> Sequence[Any]:
    return lax.linalg.eig(a, compute_left_eigenvectors=jobvl, compute_right_eigenvectors=jobvr)


@_routine("gees")
def _gees(a: Any, *, jobvs: bool) -> Sequence[Any]:
    return lax.linalg.schur(a, compute_schur_vectors=jobvs)


_routine("gehrd")(lax.linalg.hessenberg)
_routine("sytrd")(lax.linalg.tridiagonal)
