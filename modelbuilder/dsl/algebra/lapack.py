"""LAPACK's routines on traced arrays, with LAPACK's own results."""

from typing import Any

import numpy as np

from ...errors import MatrixShapeError, ShapeError, TraceError
from ...ir import dtypes, routines, structured, symbolic
from ...ir.dtypes import F64, DType
from ...ir.lapack_table import MAX_INTEGER, PRECISIONS, PREFIX, ROUTINES, Call
from ..core import broadcasting, operands
from ..core.operands import as_array
from ..core.values import Array, Tensor, describe, from_index

Results = tuple[Any, ...]


def common_dtype(*arrays: Array) -> DType:
    """The precision to work in. As in NumPy, integers count as float64."""
    found = [F64 if dtypes.kind(a.dtype) in "biu" else a.dtype for a in arrays]
    for array, dtype in zip(arrays, found, strict=True):
        if dtype not in PRECISIONS:
            fix = "Convert it with .astype(np.float32)."
            raise TraceError(f"LAPACK has no routines for {describe(array)}", fix=fix)
    return dtypes.canonical(np.result_type(*found))


def require_matrices(array: Array, *, square: bool) -> None:
    if array.ndim < 2:
        raise MatrixShapeError(f"expected a matrix, or a batch of them, but got {describe(array)}")
    if square:
        message = f"expected square matrices, but {routines.literal(describe(array))} has "
        rows, columns = array._shape[-2:]
        routines.require_equal(rows, columns, MatrixShapeError, message + "{} rows and {} columns")


def matrices(a: Any, *, square: bool = False) -> Any:
    """`a` as a matrix, or a batch of them, in one of LAPACK's precisions."""
    require_matrices(array := as_array(a), square=square)
    return array.astype(common_dtype(array), copy=False)


def call(name: str, *given: Any, **options: Any) -> Results:
    """Emits one of the table's routines. A result that the options leave out is None."""
    routine = ROUTINES[name]
    slots = routine.operands
    arrays = [
        matrices(x, square=slot.axes[0] == slot.axes[1]) if len(slot.axes) == 2 else as_array(x)
        for slot, x in zip(slots, given, strict=True)
    ]
    dtype = common_dtype(*arrays)
    cores = [a.shape[a.ndim - len(slot.axes) :] for slot, a in zip(slots, arrays, strict=True)]
    batch = _common_batch(arrays, cores)
    inputs: list[Any] = [
        np.broadcast_to(array.astype(dtype, copy=False), (*batch, *core))
        for array, core in zip(arrays, cores, strict=True)
    ]
    flags = {key: bool(options[key]) for key in routine.options}
    use = Call(name, dtype, flags, [x._shape for x in inputs])
    _require_countable(use)
    types = [structured.tensor_type(use.shape(slot), slot.dtype(dtype)) for slot in use.results]
    values = routines.call_routine(PREFIX + name, [x.value for x in inputs], types, **flags)
    made = {
        slot: operands.scalar_if_no_axes(Tensor._of(value, use.shape(slot), slot.dtype(dtype)))
        for slot, value in zip(use.results, values, strict=True)
    }
    return tuple(made.get(slot) for slot in routine.results)


def _common_batch(arrays: list[Array], cores: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """The leading axes, broadcast together."""
    batches: list[Any] = [
        np.broadcast_to(as_array(array.dtype.type(0)), array.shape[: array.ndim - len(core)])
        for array, core in zip(arrays, cores, strict=True)
    ]
    return tuple(map(from_index, broadcasting.common_shape(batches)))


def _require_countable(use: Call) -> None:
    size = use.sizes
    counts = [size["m"], size["n"], use.routine.workspace(size, use.options)]
    for slot in (*use.routine.operands, *use.results):
        counts.append(symbolic.product(size[axis] for axis in slot.axes))
    message = f"a {{}} by {{}} matrix is too large for {use.name}: LAPACK counts in 32-bit integers"
    margins = [MAX_INTEGER - count for count in dict.fromkeys(counts)]
    routines.require(margins, ShapeError, message, size["m"], size["n"])


def require_rows(a: Array, b: Array, axis: int = -2) -> None:
    """Makes sure that `b` is a right-hand side for the square `a`."""
    problem = routines.literal(f"cannot solve {describe(a)} for {describe(b)}")
    message = problem + ": the sizes {} and {} differ"
    routines.require_equal(a._shape[-1], b._shape[axis], ShapeError, message)


def trsm(
    alpha: Any, a: Any, b: Any, *, left_side: bool = False, lower: bool = False,
    trans_a: bool = False, conj_a: bool = False, diag: bool = False,
) -> Any:  # fmt: skip
    """The `x` for which `x @ op(a)`, or with `left_side` `op(a) @ x`, is `alpha * b`.

    Only one triangle of `a` is read, and with `diag` its diagonal is taken to be all ones.

    >>> mb.lapack.trsm(1, [[2.0, 0], [1, 1]], [[2.0], [4]], left_side=True, lower=True)
    array([[1.],
           [3.]])
    """
    a, b = matrices(a, square=True), matrices(b)
    require_rows(a, b, -2 if left_side else -1)
    if np.ndim(alpha):
        raise ShapeError(f"alpha must be one number, not {describe(alpha)}")
    if not (operands.is_python_number(alpha) and alpha == 1):
        b = alpha * b.astype(common_dtype(a, b), copy=False)
    options = {"left_side": left_side, "lower": lower, "trans_a": trans_a, "conj_a": conj_a}
    return call("trsm", a, b, unit_diagonal=diag, **options)[0]


def getrf(a: Any) -> Results:
    """LU with row exchanges: `(lu, ipiv, info)`. The pivots count from 1.

    >>> mb.lapack.getrf([[1.0, 2], [2, 4]])[1:]
    (array([2, 2], dtype=int32), np.int32(2))
    """
    lu, pivots, _, info = call("getrf", a, permutation=False)
    return lu, pivots, info


def geqrf(a: Any) -> Results:
    """QR as Householder reflectors: `(qr, tau, info)`. R is the upper triangle of `qr`.

    >>> mb.lapack.geqrf([[3.0], [4]])[:2]
    (array([[-5. ],
           [ 0.5]]), array([1.6]))
    """
    return call("geqrf", a)


def orgqr(a: Any, tau: Any) -> Results:
    """The first columns of the product of the reflectors that `geqrf` gives: `(q, info)`.

    >>> mb.lapack.orgqr([[-5.0], [0.5]], [1.6])[0]
    array([[-0.6],
           [-0.8]])
    """
    a, tau = matrices(a), as_array(tau)
    if not tau.ndim:
        raise ShapeError("tau needs an axis, with one factor for each reflector")
    (m, n), k = a._shape[-2:], tau._shape[-1]
    message = "orgqr needs rows >= columns >= reflectors, but they are {}, {} and {}"
    routines.require([m - n, n - k], ShapeError, message, m, n, k)
    return call("orgqr", a, tau)


def potrf(a: Any, *, lower: bool = False) -> Results:
    """The Cholesky factor of one triangle of `a`: `(c, info)`. The other triangle of `c` is zero.

    >>> mb.lapack.potrf([[4.0, 2], [2, 10]])[0]
    array([[2., 1.],
           [0., 3.]])
    """
    return call("potrf", a, lower=lower)


def gesdd(a: Any, *, full_matrices: bool = True, compute_uv: bool = True) -> Results:
    """The singular value decomposition: `(s, u, vt, info)`.

    >>> mb.lapack.gesdd([[0.0, 2], [3, 0]], compute_uv=False)
    (array([3., 2.]), None, None, np.int32(0))
    """
    return call("gesdd", a, full_matrices=full_matrices, compute_uv=compute_uv)


def syevd(a: Any, *, lower: bool = False, compute_v: bool = True) -> Results:
    """Eigenvectors and ascending eigenvalues of one triangle of a Hermitian `a`: `(v, w, info)`.

    >>> mb.lapack.syevd([[2.0, 1], [1, 2]])[1]
    array([1., 3.])
    """
    return call("syevd", a, lower=lower, compute_v=compute_v)


def geev(a: Any, *, jobvl: bool = True, jobvr: bool = True) -> Results:
    """Eigenvalues, and left and right eigenvectors, all complex: `(w, vl, vr, info)`.

    >>> mb.lapack.geev([[0.0, -1], [1, 0]])[0]
    array([0.+1.j, 0.-1.j])
    """
    return call("geev", a, jobvl=jobvl, jobvr=jobvr)


def gees(a: Any, *, jobvs: bool = True) -> Results:
    """The Schur form, real if `a` is, and its vectors: `(t, vs, info)`.

    >>> mb.lapack.gees([[1.0, 2], [0, 3]])[0]
    array([[1., 2.],
           [0., 3.]])
    """
    return call("gees", a, jobvs=jobvs)


def gehrd(a: Any) -> Results:
    """The Hessenberg form, with its reflectors below the subdiagonal: `(h, tau, info)`.

    >>> mb.lapack.gehrd(np.eye(3))[1]
    array([0., 0.])
    """
    return call("gehrd", a)


def sytrd(a: Any, *, lower: bool = False) -> Results:
    """The tridiagonal form of one triangle of a Hermitian `a`: `(reflectors, d, e, tau, info)`.

    >>> mb.lapack.sytrd([[2.0, 1], [1, 3]])[1:3]
    (array([2., 3.]), array([1.]))
    """
    return call("sytrd", a, lower=lower)
