"""The derivatives of LAPACK's routines, and of the sparse ones.

A routine that reads one triangle of a matrix has no gradient in the other.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....ir import dtypes, lapack_table, mlir, routines, sparse_routines, structured, symbolic
from ....ir.dtypes import I64
from ...algebra import lapack
from ...algebra.linalg import adjoint, diagonals, identities
from ...arrays import creation
from ...core import marks
from ...core.operands import as_array
from ...core.values import Tensor
from ..sweep import Sweep, refusal, rule
from .pointwise import times


def _conjugate(x: Any) -> Any:
    return x.conj() if x is not None and x.dtype.kind == "c" else x


class Use:
    """One call of a LAPACK routine. Its gradients are conjugated, as the usual formulas want."""

    def __init__(self, sweep: Sweep, op: mlir.Operation, gradients: Any) -> None:
        self.op, self._sweep = op, sweep
        call = lapack_table.Call.of(op, list(map(sweep.shape, op.operands)))
        self.options, self.rows, self.columns = call.options, *call.shapes[0][-2:]
        names = [slot.name for slot in call.results]
        self._results = dict(zip(names, op.results, strict=True))
        self.gradients = dict(zip(names, map(_conjugate, gradients), strict=True))

    @property
    def a(self) -> Any:
        return self._sweep.primal(self.op.operands[0])

    def __getitem__(self, name: str) -> Any:
        return self._sweep.primal(self._results[name])

    def gradient(self, name: str) -> Any:
        found = self.gradients[name]
        return np.zeros_like(self[name]) if found is None else found


def _routine(name: str) -> Callable[[Callable[[Use], Any]], None]:
    def register(function: Callable[[Use], Any]) -> None:
        @rule(f"mb.{lapack_table.PREFIX}{name}")
        def apply(sweep: Sweep, op: mlir.Operation, *gradients: Any) -> None:
            found = function(Use(sweep, op, gradients))
            for operand, gradient in zip(op.operands, found, strict=True):
                sweep.add(operand, _conjugate(gradient))

    return register


def _left_divided(a: Any, b: Any, **options: bool) -> Any:
    return lapack.trsm(1, a, b, left_side=True, **options)


def _diagonal_matrices(values: Any) -> Any:
    at = creation.arange(values.shape[-1])
    return np.where(at[:, None] == at, values[..., None], 0)


def _in_triangle(gradient: Any, lower: bool) -> Any:
    """The gradient of the triangle from which a Hermitian matrix is made."""
    both = gradient + adjoint(gradient)
    off_diagonal = np.tril(both, -1) if lower else np.triu(both, 1)
    return off_diagonal + _diagonal_matrices(diagonals(gradient).real)


def _inverse_gaps(values: Any) -> Any:
    at = creation.arange(values.shape[-1])
    return np.where(at[:, None] == at, 0, 1 / (values[..., None, :] - values[..., None]))


@_routine("gesv")
def _solve(use: Use) -> Any:
    of_b, _ = lapack.call("gesv", adjoint(use.a), use.gradient("b"))
    return -of_b @ adjoint(use["b"]), of_b


@_routine("trsm")
def _solve_triangular(use: Use) -> Any:
    left, lower, flips, conjugates, unit = use.options.values()

    def transformed(a: Any) -> Any:
        a = a.mT if flips else a
        return _conjugate(a) if conjugates else a

    a, x = adjoint(transformed(use.a)), adjoint(use["b"])
    of_b = lapack.trsm(1, a, use.gradient("b"), left_side=left, lower=lower == flips, diag=unit)
    of_a = transformed(-(of_b @ x if left else x @ of_b))
    return np.tril(of_a, -unit) if lower else np.triu(of_a, int(unit)), of_b


@_routine("potrf")
def _cholesky(use: Use) -> Any:
    lower = use.options["lower"]
    factor, gradient = (x if lower else adjoint(x) for x in (use["a"], use.gradient("a")))
    inner = np.tril(adjoint(factor) @ np.tril(gradient))
    inner = inner - 0.5 * _diagonal_matrices(diagonals(inner))
    outer = lapack.trsm(1, factor, _left_divided(adjoint(factor), inner), lower=True)
    return [_in_triangle(outer, lower)]


@_routine("getrf")
def _lu(use: Use) -> Any:
    packed, gradient = use["a"], use.gradient("a")
    k = use["ipiv"].shape[-1]
    both = adjoint(packed[..., :k, :k])
    lower, upper = np.triu(both, 1) + identities(both), np.tril(both)  # of the adjoints
    result = np.zeros_like(gradient)
    # The rows or the columns past the square are triangular solves with its factors.
    right = result[..., :k, k:] = _left_divided(lower, gradient[..., :k, k:], diag=True)
    below = result[..., k:, :k] = lapack.trsm(1, upper, gradient[..., k:, :k], lower=True)
    square = gradient[..., :k, :k]
    of_lower = np.tril(square - right @ adjoint(packed[..., :k, k:]), -1)
    of_upper = np.triu(square - adjoint(packed[..., k:, :k]) @ below)
    inner = np.tril(lower @ of_lower, -1) + np.triu(of_upper @ upper)
    result[..., :k, :k] = lapack.trsm(1, upper, _left_divided(lower, inner, diag=True), lower=True)
    return [_exchanges(use.a)[1] @ result]


def _exchanges(a: Any) -> tuple[Any, Any, Any]:
    """LU's packed factors, its permutation as a matrix, and that matrix's determinant."""
    packed, pivots, rows, _ = lapack.call("getrf", a, permutation=True)
    permutation = creation.arange(a.shape[-2])[:, None] == rows[..., None, :]
    count = np.sum(pivots != creation.arange(pivots.shape[-1]) + 1, axis=-1)
    return packed, permutation.astype(packed.dtype), (1 - 2 * (count & 1)).astype(packed.dtype)


@marks.RULES.register("det")
def _determinant(gradient: Any, y: Any, a: Any) -> list[Any]:
    # The cofactors are continuous, so a zero pivot may be moved by less than a rounding error.
    packed, permutation, sign = _exchanges(a)
    size = np.max(abs(packed), (-2, -1), initial=0)[..., None]
    least = np.where(size == 0, 1, size) * float(dtypes.float_limits(packed.dtype).eps)
    packed = packed + _diagonal_matrices(np.where(diagonals(packed) == 0, least, 0))
    inverse = _left_divided(packed, _left_divided(packed, permutation.mT, lower=True, diag=True))
    cofactors = as_array(sign * diagonals(packed).prod(-1))[..., None, None] * inverse.mT
    return [times(as_array(gradient)[..., None, None], cofactors)]


def _require_reduced(use: Use, name: str, is_wasteful: bool) -> None:
    if use.options["full_matrices"] and is_wasteful:
        fix = 'Pass full_matrices=False to svd, and mode="reduced" to qr.'
        raise refusal(use.op, f"the full {name} of a matrix that is not square", fix)


@_routine("qr")
def _qr(use: Use) -> Any:
    q, r, of_r = use["q"], use["r"], use.gradient("r")
    k = q.shape[-1]
    _require_reduced(use, "QR", not symbolic.is_nonnegative(use.columns - use.rows))
    of_q = use.gradient("q") + use.a[..., k:] @ adjoint(of_r[..., k:])
    inner = np.triu(np.triu(of_r[..., :k]) @ adjoint(r[..., :k]) - adjoint(q) @ of_q)
    inner = inner + adjoint(inner) - _diagonal_matrices(diagonals(inner).real)
    square = lapack.trsm(1, adjoint(r[..., :k]), of_q + q @ inner, lower=True)
    return [np.concatenate([square, q @ of_r[..., k:]], -1)]


@_routine("syevd")
def _eigh(use: Use) -> Any:
    lower = use.options["lower"]
    vectors = use["a"] if use.options["compute_v"] else lapack.syevd(use.a, lower=lower)[0]
    inner = _diagonal_matrices(use.gradient("w"))
    if use.gradients.get("a") is not None:
        inner = inner + times(adjoint(vectors) @ use.gradient("a"), _inverse_gaps(use["w"]))
    return [_in_triangle(vectors @ inner @ adjoint(vectors), lower)]


@_routine("geev")
def _eig(use: Use) -> Any:
    if any(use.gradients.get(side) is not None for side in ("vl", "vr")):
        raise refusal(use.op, "an eigenvector of a matrix that is not Hermitian")
    vectors = use["vr"] if use.options["jobvr"] else lapack.geev(use.a, jobvl=False)[2]
    rows = adjoint(vectors)
    return lapack.call("gesv", rows, use.gradient("w")[..., None] * rows)[:1]


@_routine("gesdd")
def _svd(use: Use) -> Any:
    s = use["s"]
    if all(use.gradients.get(side) is None for side in ("u", "vt")):
        _, u, vt, _ = lapack.gesdd(use.a, full_matrices=False)
        return [u * use.gradient("s")[..., None, :] @ vt]
    _require_reduced(use, "SVD", use.rows != use.columns)
    u, vt, of_u, of_vt = use["u"], use["vt"], use.gradient("u"), use.gradient("vt")
    left, right, gaps = adjoint(u) @ of_u, vt @ adjoint(of_vt), _inverse_gaps(s * s)
    inner = times(left - adjoint(left), gaps) * s[..., None, :]
    inner += s[..., None] * times(right - adjoint(right), gaps)
    inner += _diagonal_matrices(use.gradient("s"))
    if u.dtype.kind == "c":
        inner += _diagonal_matrices(1j * times(diagonals(left).imag, 1 / s))
    result = u @ inner @ vt
    if not symbolic.is_nonnegative(use.columns - use.rows):
        result += times(of_u - u @ left, 1 / s[..., None, :]) @ vt
    if not symbolic.is_nonnegative(use.rows - use.columns):
        result += u @ times(of_vt - adjoint(right) @ vt, 1 / s[..., None])
    return [result]


@marks.RULES.register("least squares")
def _least_squares(gradient: Any, x: Any, a: Any, b: Any, u: Any, s: Any, vt: Any, f: Any) -> Any:
    """`f` is `1 / s`, or 0. Unlike the singular vectors, `x` is smooth where two of `s` meet."""
    gradient = _conjugate(gradient)
    outer = adjoint(gradient) if b is None else b @ adjoint(gradient)
    left, right = outer @ adjoint(vt), adjoint(u) @ outer
    inner = adjoint(u) @ left
    (s_row, s_column), (f_row, f_column) = ((x[..., None], x[..., None, :]) for x in (s, f))
    is_cut, both = (f_row == 0) != (f_column == 0), f_row * f_column
    even = np.where(is_cut, (f_row - f_column) / (s_row - s_column), -both)
    odd = np.where(is_cut, (f_row + f_column) / (s_row + s_column), both)
    of_a = u @ ((inner + adjoint(inner)) * even + (inner - adjoint(inner)) * odd) @ vt / 2
    if not symbolic.is_nonnegative(a._shape[-1] - a._shape[-2]):
        of_a += (left - u @ inner) * (f_column * f_column) @ vt
    if not symbolic.is_nonnegative(a._shape[-2] - a._shape[-1]):
        of_a += u @ (f_row * f_row * (right - inner @ vt))
    return _conjugate(of_a), None if b is None else _conjugate(u @ (f_row * (vt @ gradient)))


def _entries(sweep: Sweep, op: mlir.Operation) -> tuple[Any, Any, Any]:
    """The row and the column of each entry of a sparse operand, and whether it counts."""
    first, second = (sweep.primal(x).astype(I64) for x in list(op.operands)[1:3])
    if sparse_routines.format_of(op) == "coo":
        return first, second, True
    at = creation.arange(first.size)
    counts = at < second[-1]
    return np.where(counts, np.searchsorted(second, at, "right") - 1, 0), first, counts


def _call_like(op: mlir.Operation, name: str, inputs: Any, like: Any, **options: Any) -> Any:
    """Calls a routine for the same format as `op`, whose result has a shape and dtype `like`."""
    name = f"sparse.{sparse_routines.format_of(op)}_{name}"
    (value,) = routines.call_routine(name, inputs, [structured.tensor_type(*like)], **options)
    return Tensor._of(value, *like)


@rule(*sparse_routines.keys("matvec", "matmat"))
def _sparse_product(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    (*matrix, x), flips = op.operands, bool(mlir.attribute(op, "transpose"))
    if x in sweep.active:
        inputs = [*map(sweep.forward.value, matrix), gradient._tensor()]
        name, like = routines.rule_name(op).rpartition("_")[2], (sweep.shape(x), gradient.dtype)
        sweep.add(x, _call_like(op, name, inputs, like, transpose=not flips))
    if matrix[0] in sweep.active:
        rows, columns, counts = _entries(sweep, op)
        rows, columns = (columns, rows) if flips else (rows, columns)
        terms = gradient[rows] * sweep.primal(x)[columns]
        sweep.add(matrix[0], np.where(counts, terms.sum(tuple(range(1, terms.ndim))), 0))


@rule(*sparse_routines.keys("todense"))
def _to_dense(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    rows, columns, counts = _entries(sweep, op)
    sweep.add(op.operands[0], np.where(counts, gradient[rows, columns], 0))


@rule(*sparse_routines.keys("fromdense"))
def _from_dense(sweep: Sweep, op: mlir.Operation, gradient: Any, *_: Any) -> None:
    (data, *pattern), shape = op.results, sweep.shape(op.operands[0])
    entries: Any = np.where(sweep.primal(data) == 0, 0, gradient)
    inputs = [entries._tensor(), *map(sweep.forward.value, pattern), *map(symbolic.to_value, shape)]
    sweep.add(op.operands[0], _call_like(op, "todense", inputs, (shape, gradient.dtype)))


@rule("mb.sparse.gtsv2")
def _tridiagonal(sweep: Sweep, op: mlir.Operation, gradient: Any) -> None:
    below, diagonal, above = map(sweep.primal, list(op.operands)[:3])
    inputs = [x._tensor() for x in (np.roll(above, 1), diagonal, np.roll(below, -1), gradient)]
    (value,) = routines.call_routine("sparse.gtsv2", inputs, [op.result.type])
    of_b, x = Tensor._of(value, gradient._shape, gradient.dtype), sweep.primal(op.result)
    of_below = np.pad(-(of_b[1:] * x[:-1]).sum(1), (1, 0))
    of_above = np.pad(-(of_b[:-1] * x[1:]).sum(1), (0, 1))
    found = of_below, -(of_b * x).sum(1), of_above, of_b
    for operand, one in zip(op.operands, found, strict=True):
        sweep.add(operand, one)
