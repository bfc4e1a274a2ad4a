"""The rest of `numpy.linalg`: norms, least squares, and what follows from the SVD."""

import functools
import operator
from typing import Any

import numpy as np

from ...errors import DomainError, ShapeError
from ...ir import dtypes, routines, symbolic
from ...ir.dtypes import F64, I32
from ..core import dispatch, marks, operands
from ..core.dispatch import implements
from ..core.operands import as_array, as_axes, scalar_if_no_axes
from ..core.values import describe, from_index
from . import lapack, linalg
from .lapack import matrices
from .linalg import adjoint, choice, svd


def _inexact(x: Any) -> Any:
    array = as_array(x)
    return array if dtypes.kind(array.dtype) in "fc" else array.astype(F64)


def _vector_norm(x: Any, order: Any, axes: tuple[int, ...]) -> Any:
    if isinstance(order, str):
        raise DomainError(f"{order!r} is a norm of matrices, not of vectors")
    real = dtypes.real_part(x.dtype)
    if order is None or order == 2:
        x = x.astype(dtypes.widened(x.dtype), copy=False)
        squares = x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x
        return np.sqrt(np.sum(squares, axes)).astype(real, copy=False)
    if order == np.inf:
        return np.max(abs(x), axes, initial=0)
    if order == -np.inf:
        return np.min(abs(x), axes)
    if order == 0:
        return np.sum(x != 0, axes).astype(real)
    return (np.sum(abs(x) ** order, axes) ** (1 / order)).astype(real, copy=False)


def _matrix_norm(x: Any, order: Any) -> Any:
    if order in (None, "fro", "f"):
        return _vector_norm(x, 2, (-2, -1))
    # Each is a norm of the column sums, of the row sums or of the singular values.
    kinds = {
        1: (-2, np.inf), -1: (-2, -np.inf), np.inf: (-1, np.inf), -np.inf: (-1, -np.inf),
        2: (None, np.inf), -2: (None, -np.inf), "nuc": (None, 1),
    }  # fmt: skip
    summed, outer = choice("the order of a matrix norm", order, kinds)
    values = svd(x, compute_uv=False) if summed is None else np.sum(abs(x), summed)
    return _vector_norm(values, outer, (-1,))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """A vector norm along one axis, or a matrix norm over two.

    >>> mb.linalg.norm([[3.0, 4], [0, 1]], axis=1)
    array([5., 1.])
    """
    x = _inexact(x)
    axes = tuple(as_axes(axis, x.ndim))
    if len(axes) == 1 or (axis is None and ord is None):
        result = _vector_norm(x, ord, axes)
    elif len(axes) == 2:
        result = _matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord)
    else:
        message = f"a norm is over one axis or two, not {len(axes)} of {describe(x)}"
        raise ShapeError(message, fix="Pass axis=.")
    return np.expand_dims(result, axes) if keepdims else result


@implements(np.linalg.vector_norm)
def _array_api_vector_norm(
    x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Any:
    axes = tuple(as_axes(axis, x.ndim))
    result = _vector_norm(_inexact(x), ord, axes)
    return np.expand_dims(result, axes) if keepdims else result


@implements(np.linalg.matrix_norm)
def _array_api_matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


def _default_tolerance(a: Any) -> Any:
    return from_index(symbolic.maximum(*a._shape[-2:])) * float(np.finfo(a.dtype).eps)


def _significant(s: Any, relative: Any) -> Any:
    """Which singular values are above `relative` times the largest."""
    return s > as_array(relative)[..., None] * np.max(s, -1, keepdims=True, initial=0)


def _fitted(a: Any, b: Any, u: Any, s: Any, vt: Any, kept: Any) -> Any:
    """`pinv(a) @ b` from the SVD of `a`, or without `b` the pseudo-inverse itself."""

    def fit(a: Any, b: Any, u: Any, s: Any, vt: Any, reciprocals: Any) -> Any:
        return adjoint(vt) @ (
            reciprocals[..., None] * (adjoint(u) if b is None else adjoint(u) @ b)
        )

    return marks.call(
        "least squares", fit, a, b, u, s, vt, np.where(kept, 1 / np.where(kept, s, 1), 0)
    )


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, Any, Any, Any]:
    """The shortest `x` that minimises `norm(a @ x - b)`: `(x, residuals, rank, s)`.

    Singular values `s` up to `rcond` times the largest count as zero. `residuals` is empty unless
    `a` has more rows than columns; unlike NumPy's, its shape does not depend on the rank.

    >>> mb.linalg.lstsq([[1.0], [1]], [1.0, 3])[0]
    array([2.])
    """
    a, b = matrices(a), as_array(b)
    columns = matrices(b[:, None] if b.ndim == 1 else b)
    message = routines.literal(f"cannot fit {describe(a)} to {describe(b)}") + ": {} rows, and {}"
    routines.require_equal(a._shape[-2], columns._shape[-2], ShapeError, message)
    a = a.astype(lapack.common_dtype(a, columns), copy=False)
    u, s, vt = svd(a, full_matrices=False)
    rcond = _default_tolerance(a) if rcond is None else rcond
    kept = _significant(s, np.where(as_array(rcond) < 0, np.finfo(a.dtype).eps / 2, rcond))
    x = _fitted(a, columns, u, s, vt, kept)
    squares = np.sum(abs(columns - a @ x) ** 2, axis=-2)
    is_tall = symbolic.minimum(symbolic.relu(a._shape[-2] - a._shape[-1]), 1)
    residuals = squares[..., : from_index(is_tall * columns._shape[-1])]
    return x[..., 0] if b.ndim == 1 else x, residuals, np.sum(kept, -1, I32), s


_NOT_GIVEN: Any = object()


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Any:
    a = linalg.from_lower_triangle(a) if hermitian else matrices(a)
    if rcond is None:
        rcond = 1e-15 if rtol is _NOT_GIVEN else _default_tolerance(a) if rtol is None else rtol
    elif rtol is not _NOT_GIVEN:
        raise DomainError("np.linalg.pinv takes rcond or rtol, not both")
    u, s, vt = svd(a, full_matrices=False)
    return _fitted(a, None, u, s, vt, _significant(s, rcond))


@implements(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:  # noqa: N803
    if tol is not None and rtol is not None:
        raise DomainError("np.linalg.matrix_rank takes tol or rtol, not both")
    if np.ndim(A) < 2:
        return np.any(A != 0).astype(int)
    a = matrices(A)
    s = svd(a, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return np.sum(s > as_array(tol)[..., None], -1)
    return np.sum(_significant(s, _default_tolerance(a) if rtol is None else rtol), -1)


@implements(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Any:
    a = matrices(x, square=p not in (None, 2, -2))
    if p in (None, 2, -2):
        s = svd(a, compute_uv=False)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        inverse, _ = lapack.call("gesv", a, linalg.identities(a))
        ratio = _matrix_norm(a, p) * _matrix_norm(inverse, p)
    is_singular = np.isnan(ratio) & ~np.any(np.isnan(a), axis=(-2, -1))
    return scalar_if_no_axes(np.where(is_singular, np.inf, ratio))


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    lapack.require_matrices(a := as_array(a), square=True)
    exponent = operator.index(n)
    if not exponent:
        return linalg.identities(a).copy()
    result = base = linalg.inv(a) if exponent < 0 else a
    for digit in bin(abs(exponent))[3:]:
        result = result @ result @ base if digit == "1" else result @ result
    return result


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    return functools.reduce(np.dot, map(operands.as_array, arrays))


implements(np.linalg.matmul)(lambda x1, x2: dispatch.call(np.matmul, x1, x2))
implements(np.linalg.outer)(lambda x1, x2: np.outer(x1, x2))
implements(np.linalg.tensordot)(lambda x1, x2, *, axes=2: np.tensordot(x1, x2, axes))
implements(np.linalg.matrix_transpose)(lambda x: x.mT)
implements(np.linalg.diagonal)(lambda x, *, offset=0: np.diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: np.trace(x, offset, -2, -1, dtype))


@implements(np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    return np.vecdot(np.moveaxis(x1, axis, -1), np.moveaxis(x2, axis, -1))
