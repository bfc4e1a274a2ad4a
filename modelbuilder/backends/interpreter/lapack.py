"""Rules for LAPACK's routines, one matrix at a time, through SciPy's wrappers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import mlir
from ...ir.lapack_table import NOT_FINITE, PREFIX, ROUTINES, Call
from .machine import Machine, rule

Matrix = np.ndarray[Any, Any]
_COMPLEX_NAMES = {"syevd": "heevd", "sytrd": "hetrd"}


def _scipy(name: str, *arguments: Any, like: Matrix, **options: Any) -> Any:
    import scipy.linalg  # slow to import

    find = scipy.linalg.get_blas_funcs if name == "trsm" else scipy.linalg.get_lapack_funcs
    name = _COMPLEX_NAMES.get(name, name) if like.dtype.kind == "c" else name
    return find(name, dtype=like.dtype)(*arguments, **options)


def _with_workspace(name: str, *arguments: Any, like: Matrix, **options: Any) -> Any:
    """Calls a routine with the workspace it likes best, and leaves that out of the results."""
    *_, work, _ = _scipy(name, *arguments, like=like, lwork=-1, **options)
    *results, _, info = _scipy(name, *arguments, like=like, lwork=int(work[0].real), **options)
    return (*results, info)


def _trsm(
    a: Matrix, b: Matrix, left_side: bool, lower: bool, trans_a: bool, conj_a: bool,
    unit_diagonal: bool,
) -> Sequence[Any]:  # fmt: skip
    options = {"side": not left_side, "lower": lower, "trans_a": trans_a, "diag": unit_diagonal}
    return [_scipy("trsm", 1, a.conj() if conj_a else a, b, like=a, **options)]


def _getrf(a: Matrix, permutation: bool) -> Sequence[Any]:
    lu, pivots, info = _scipy("getrf", a, like=a)
    rows = np.arange(len(a))
    for row, other in enumerate(pivots):
        rows[[row, other]] = rows[[other, row]]
    return lu, pivots + 1, rows, info


def _gesv(a: Matrix, b: Matrix) -> Sequence[Any]:
    lu, pivots, info = _scipy("getrf", a, like=a)
    return _scipy("getrs", lu, pivots, b, like=a)[0] if b.size else b, info


def _qr(a: Matrix, full_matrices: bool) -> Sequence[Any]:
    packed, tau, _ = _with_workspace("geqrf", a, like=a)
    reflectors = np.zeros((len(a), len(a) if full_matrices else len(tau)), a.dtype)
    reflectors[:, : len(tau)] = packed[:, : len(tau)]
    return _orgqr(reflectors, tau)[0], np.triu(packed)[: reflectors.shape[1]]


def _orgqr(a: Matrix, tau: Matrix) -> Sequence[Any]:
    return _with_workspace("orgqr", a, tau, like=a) if tau.size else (np.eye(*a.shape), 0)


def _potrf(a: Matrix, lower: bool) -> Sequence[Any]:
    factor, info = _scipy("potrf", a, like=a, lower=lower)
    is_nan = np.isnan(factor.diagonal())  # some builds of LAPACK do not stop at these
    return factor, info or (1 + is_nan.argmax() if is_nan.any() else 0)


def _gesdd(a: Matrix, **options: bool) -> Sequence[Any]:
    work, _ = _scipy("gesdd_lwork", *a.shape, like=a, **options)
    u, s, vt, info = _scipy("gesdd", a, like=a, lwork=int(work.real), **options)
    return s, u, vt, info


def _syevd(a: Matrix, **options: bool) -> Sequence[Any]:
    w, v, info = _scipy("syevd", a, like=a, **options)
    return v, w, info


def _geev(a: Matrix, jobvl: bool, jobvr: bool) -> Sequence[Any]:
    results = _scipy("geev", a, like=a, compute_vl=jobvl, compute_vr=jobvr)
    if a.dtype.kind == "c":
        return results
    real, imaginary, left, right, info = results

    def unpacked(vectors: Matrix) -> Matrix:
        """A conjugate pair is stored as two columns: the real part, then the imaginary part."""
        whole, first = vectors + 0j, np.flatnonzero(imaginary[:-1] > 0)
        whole[:, first] += 1j * vectors[:, first + 1]
        whole[:, first + 1] = whole[:, first].conj()
        return whole

    return real + 1j * imaginary, unpacked(left), unpacked(right), info


def _gees(a: Matrix, jobvs: bool) -> Sequence[Any]:
    t, *_, vs, info = _with_workspace("gees", lambda *eigenvalue: 0, a, like=a, compute_v=jobvs)
    return t, vs, info


def _gehrd(a: Matrix) -> Sequence[Any]:
    return _scipy("gehrd", a, like=a) if len(a) > 1 else (a, (), 0)


def _sytrd(a: Matrix, lower: bool) -> Sequence[Any]:
    return _scipy("sytrd", a, like=a, lower=lower) if len(a) > 1 else (a, a[0].real, (), (), 0)


# Each gives all the results in the table, even those that its options leave out.
_ONE_MATRIX: dict[str, Callable[..., Sequence[Any]]] = {
    "trsm": _trsm, "getrf": _getrf, "geqrf": lambda a: _with_workspace("geqrf", a, like=a),
    "orgqr": _orgqr, "potrf": _potrf, "gesdd": _gesdd, "syevd": _syevd, "geev": _geev,
    "gees": _gees, "gehrd": _gehrd, "sytrd": _sytrd, "gesv": _gesv, "qr": _qr,
}  # fmt: skip


def _for_empty(results: dict[str, Matrix]) -> None:
    """SciPy refuses empty matrices. Of their results, only bases and permutations hold anything."""
    for name in results.keys() & {"q", "u", "vt"}:
        results[name][...] = np.eye(*results[name].shape[-2:])
    if "rows" in results:
        results["rows"][...] = np.arange(results["rows"].shape[-1])


def _part_read(call: Call, a: Matrix) -> Matrix:
    if "lower" not in call.options:
        return a
    return np.tril(a) if call.options["lower"] else np.triu(a)


@rule(*(f"mb.{PREFIX}{name}" for name in ROUTINES))
def _routine(machine: Machine, op: mlir.Operation, *operands: Matrix) -> list[Any]:
    call = Call.of(op, [operand.shape for operand in operands])
    shapes: list[Any] = [call.shape(slot) for slot in call.results]
    results = {
        slot.name: np.zeros(shape, slot.dtype(call.dtype))
        for slot, shape in zip(call.results, shapes, strict=True)
    }
    if not operands[0].size:
        _for_empty(results)
        return list(results.values())
    for at in np.ndindex(operands[0].shape[:-2]):
        matrices = [operand[at] for operand in operands]
        if call.routine.iterates and not np.isfinite(_part_read(call, matrices[0])).all():
            results["info"][at] = NOT_FINITE
            continue
        found = _ONE_MATRIX[call.name](*matrices, **call.options)
        for slot, value in zip(call.routine.results, found, strict=True):
            if slot.name in results:
                results[slot.name][at] = value
    if call.routine.fails:
        for result in results.values():
            if result.dtype.kind in "fc":
                result[results["info"] != 0] = np.nan
    return list(results.values())
