"""Factorizations and solvers with NumPy's and SciPy's conventions. A failure raises."""

from typing import Any, NamedTuple

import numpy as np

from ...errors import DomainError, LinAlgError
from ...ir import routines, symbolic
from ...ir.dtypes import BOOL, C64, I64
from ..arrays import creation
from ..core import dispatch, marks, operands
from ..core.dispatch import implements
from ..core.operands import as_array
from ..core.values import Array, as_index, from_index
from . import lapack
from .lapack import matrices

_NO_FAILURE = np.iinfo(I64).max
_NOT_CONVERGED = "holds NaN or infinity, or its {} did not converge"


class EigResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class QRResult(NamedTuple):
    Q: Any
    R: Any


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


def _require_success(info: Any, problem: str) -> None:
    """Raises for the first matrix of the batch whose `info` is not zero."""
    if not info.ndim:
        operands.require_all(info == 0, LinAlgError, f"the matrix {problem}")
        return
    shape, strides = info._shape, symbolic.row_major_strides(info._shape)
    flat = creation.from_function(
        shape, I64, lambda *at: symbolic.to_reg(symbolic.dot(at, strides))
    )
    first = np.min(np.where(info == 0, _NO_FAILURE, flat), initial=_NO_FAILURE)
    index = as_index(first)
    if info.ndim == 1 or info.ndim > routines.MAX_CHECK_VALUES or 0 in shape:
        place, at = "batch index {}" if info.ndim == 1 else "flat batch index {}", [index]
    else:
        place = f"batch index ({', '.join(['{}'] * info.ndim)})"
        at = [index // stride % size for stride, size in zip(strides, shape, strict=True)]
    ok = operands.to_reg(first == _NO_FAILURE, BOOL)
    routines.check(ok, LinAlgError, f"the matrix at {place} {problem}", *at)


def choice(name: str, value: Any, meanings: dict[Any, Any]) -> Any:
    """What `value` means as the option `name`."""
    for key, meaning in meanings.items():
        if value == key:
            return meaning
    raise DomainError(f"{name} cannot be {value!r}", fix=f"Choose from {list(meanings)}.")


def diagonals(a: Any) -> Any:
    return np.diagonal(a, 0, -2, -1)


def adjoint(a: Any) -> Any:
    return a.mT.conj() if a.dtype.kind == "c" else a.mT


def identities(a: Any) -> Any:
    """An identity matrix for each of the square matrices in `a`."""
    return np.broadcast_to(dispatch.call(np.identity, a.shape[-1], a.dtype), a.shape)


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    """The lower triangular `l` for which `l @ l.conj().mT` is `a`. Only that triangle is read.

    >>> mb.linalg.cholesky([[4.0, 2], [2, 10]])
    array([[2., 0.],
           [1., 3.]])
    """
    factor, info = lapack.potrf(a, lower=not upper)
    _require_success(info, "is not positive definite")
    return factor


def solve_columns(a: Array, b: Any, solver: Any) -> Any:
    """Applies `solver`, which takes matrices, to a vector or to matrices `b`."""
    b = as_array(b)
    b = matrices(b[:, None])[..., 0] if b.ndim == 1 else matrices(b)
    lapack.require_rows(a, b, -min(b.ndim, 2))
    if b.ndim == 1:
        return solver(b[:, None])[..., 0].copy()
    if a.ndim > 2 or b.ndim == 2:
        return solver(b)
    # One matrix serves the whole batch, so it is factored once.
    columns = np.moveaxis(b, -2, 0).copy()
    solved = solver(columns.reshape(b.shape[-2], from_index(symbolic.product(columns._shape[1:]))))
    return np.moveaxis(solved.reshape(columns.shape), 0, -2).copy()


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    """The `x` for which `a @ x` is `b`, by LU with row exchanges. Only a 1-D `b` is a vector.

    >>> mb.linalg.solve([[0.0, 2], [1, 1]], [4.0, 3])
    array([1., 2.])
    """
    a = matrices(a, square=True)

    def solver(columns: Array) -> Any:
        x, info = lapack.call("gesv", a, columns)
        _require_success(info, "is singular")
        return x

    return solve_columns(a, b, solver)


def solve_triangular(
    a: Any, b: Any, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Any:
    """`solve` for one triangle of `a`. `trans` is "N", "T" (transposed) or "C" (conjugated too).

    >>> mb.linalg.solve_triangular([[2.0, 0], [1, 1]], [2.0, 4], lower=True)
    array([1., 3.])
    """
    a = matrices(a, square=True)
    form = choice("trans", trans, {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2})
    if not unit_diagonal:
        _require_success(np.any(diagonals(a) == 0, axis=-1), "is singular")
    options = {"lower": lower, "trans_a": form > 0, "conj_a": form == 2, "diag": unit_diagonal}
    return solve_columns(a, b, lambda x: lapack.trsm(1, a, x, left_side=True, **options))


@implements(np.linalg.inv)
def inv(a: Any) -> Any:
    """The inverse. `solve` is faster and more accurate than multiplying by it.

    >>> mb.linalg.inv([[2.0, 0], [0, 4]])
    array([[0.5 , 0.  ],
           [0.  , 0.25]])
    """
    a = matrices(a, square=True)
    return solve(a, identities(a))


def lu(a: Any, permute_l: bool = False, *, p_indices: bool = False) -> tuple[Any, ...]:
    """`(p, l, u)` such that `p @ l @ u` is `a`, or with `permute_l`, `(p @ l, u)`.

    With `p_indices`, `p` holds row numbers, and `l[p] @ u` is `a`. A singular matrix is no error.

    >>> mb.linalg.lu([[1.0, 2], [2, 2]])[2]
    array([[2., 2.],
           [0., 1.]])
    """
    packed, pivots, rows, _ = lapack.call("getrf", a, permutation=True)
    m, k = packed.shape[-2], pivots.shape[-1]
    lower = np.tril(packed[..., :k], -1) + dispatch.call(np.identity, m, packed.dtype)[:, :k]
    upper = np.triu(packed[..., :k, :])
    is_source = creation.arange(m)[:, None] == rows[..., None, :]
    if not (permute_l or p_indices):
        return is_source.astype(packed.real.dtype), lower, upper
    places = np.sum(is_source * creation.arange(m, dtype=rows.dtype), -1, rows.dtype)
    if permute_l:
        return np.take_along_axis(lower, places[..., None], -2), upper
    return places, lower, upper


def _signed_pivots(a: Any) -> tuple[Any, Any]:
    """The sign of LU's permutation, and the diagonal of U."""
    packed, pivots, _ = lapack.getrf(matrices(a, square=True))
    exchanges = np.sum(pivots != creation.arange(pivots.shape[-1]) + 1, axis=-1)
    return (1 - 2 * (exchanges & 1)).astype(packed.dtype), diagonals(packed)


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size: 0 and -inf if it is zero.

    >>> mb.linalg.slogdet([[0.0, 1], [1, 0]])
    SlogdetResult(sign=np.float64(-1.0), logabsdet=np.float64(0.0))
    """
    sign, pivots = _signed_pivots(a)
    sizes = abs(pivots)
    is_singular = np.any(sizes == 0, axis=-1)
    sign = np.where(is_singular, 0, sign * np.prod(np.sign(pivots), axis=-1))
    logarithm = np.where(is_singular, -np.inf, np.sum(np.log(sizes), axis=-1))
    return SlogdetResult(*map(operands.scalar_if_no_axes, (sign, logarithm)))


@implements(np.linalg.det)
@marks.marked("det")
def det(a: Any) -> Any:
    """The determinant.

    >>> mb.linalg.det([[0.0, 2], [3, 0]])
    np.float64(-6.0)
    """
    sign, pivots = _signed_pivots(a)
    # The plain product is the more accurate, but only while no partial product leaves the range.
    wide = pivots.astype(np.promote_types(pivots.dtype, np.float64))
    logarithms = np.log(abs(wide))
    is_safe = np.sum(abs(logarithms), axis=-1) < 700
    scaled = np.prod(np.sign(wide), axis=-1) * np.exp(np.sum(logarithms, axis=-1))
    product = sign * np.where(is_safe, np.prod(wide, axis=-1), scaled)
    product = np.where(np.any(pivots == 0, axis=-1), 0, product)
    return operands.scalar_if_no_axes(product.astype(pivots.dtype))


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    """`(Q, R)`, with orthonormal columns in `Q`. `mode` is "reduced", "complete", "r" or "raw".

    >>> mb.linalg.qr([[3.0], [4]]).R
    array([[-5.]])
    """
    if choice("mode", mode, {"reduced": False, "complete": False, "r": False, "raw": True}):
        packed, tau, _ = lapack.geqrf(a)
        return packed.mT, tau
    q, r = lapack.call("qr", a, full_matrices=mode == "complete")
    return r if mode == "r" else QRResult(q, r)


def from_lower_triangle(a: Any) -> Any:
    """The Hermitian matrices that NumPy takes `a` for."""
    below = np.tril(a := matrices(a, square=True), -1)
    return below + adjoint(below) + np.triu(np.tril(a.real))


@implements(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """`(U, S, Vh)`, or just the singular values `S`, largest first.

    >>> mb.linalg.svd([[0.0, 2], [3, 0]], compute_uv=False)
    array([3., 2.])
    """
    a = from_lower_triangle(a) if hermitian else a
    s, u, vt, info = lapack.gesdd(a, full_matrices=full_matrices, compute_uv=compute_uv)
    _require_success(info, _NOT_CONVERGED.format("SVD"))
    return SVDResult(u, s, vt) if compute_uv else s


def _eigh(a: Any, triangle: str, compute_v: bool) -> EigResult:
    lower = choice("UPLO", triangle, {"L": True, "U": False, "l": True, "u": False})
    vectors, values, info = lapack.syevd(a, lower=lower, compute_v=compute_v)
    _require_success(info, _NOT_CONVERGED.format("eigenvalues"))
    return EigResult(values, vectors)


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> EigResult:  # noqa: N803
    """The ascending eigenvalues, and the eigenvectors, of one triangle of a Hermitian matrix.

    >>> mb.linalg.eigh([[2.0, 1], [1, 2]]).eigenvalues
    array([1., 3.])
    """
    return _eigh(a, UPLO, True)


def _eig(a: Any, jobvr: bool) -> EigResult:
    values, _, vectors, info = lapack.geev(a, jobvl=False, jobvr=jobvr)
    _require_success(info, _NOT_CONVERGED.format("eigenvalues"))
    return EigResult(values, vectors)


@implements(np.linalg.eig)
def eig(a: Any) -> EigResult:
    """The eigenvalues and the right eigenvectors. Both are always complex.

    >>> mb.linalg.eig([[0.0, -1], [1, 0]]).eigenvalues
    array([0.+1.j, 0.-1.j])
    """
    return _eig(a, True)


implements(np.linalg.eigvalsh)(lambda a, UPLO="L": _eigh(a, UPLO, False).eigenvalues)  # noqa: N803
implements(np.linalg.eigvals)(lambda a: _eig(a, False).eigenvalues)
implements(np.linalg.svdvals)(lambda x: svd(x, compute_uv=False))


def schur(a: Any, output: str = "real") -> tuple[Any, Any]:
    """`(t, z)` such that `z @ t @ z.conj().mT` is `a`, with `z` unitary and `t` triangular.

    For a real `a`, `t` has a 2 by 2 block for each complex pair, unless `output` is "complex".

    >>> mb.linalg.schur([[1.0, 2], [0, 3]])[0]
    array([[1., 2.],
           [0., 3.]])
    """
    a = matrices(a)
    if choice("output", output, {"real": False, "complex": True, "r": False, "c": True}):
        a = a.astype(np.promote_types(a.dtype, C64))
    t, z, info = lapack.gees(a)
    _require_success(info, _NOT_CONVERGED.format("Schur form"))
    return t, z


def hessenberg(a: Any, calc_q: bool = False) -> Any:
    """`h`, which is zero below its subdiagonal; or `(h, q)` such that `q @ h @ q.conj().mT` is `a`.

    >>> mb.linalg.hessenberg([[1.0, 0, 0], [3, 1, 0], [4, 0, 1]])[:, 0]
    array([ 1., -5.,  0.])
    """
    packed, tau, _ = lapack.gehrd(a)
    if not calc_q:
        return np.triu(packed, -1)
    q = identities(packed).copy()
    q[..., 1:, 1:] = lapack.orgqr(packed[..., 1:, : tau.shape[-1]], tau)[0]
    return np.triu(packed, -1), q
