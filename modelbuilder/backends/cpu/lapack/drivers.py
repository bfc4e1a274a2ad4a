"""How each routine is called, and what is done to a matrix before and after."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ....fusion.formulas import Lazy
from ....ir import dtypes, scf, symbolic
from ....ir.dtypes import BOOL, I32
from ....ir.lapack_table import NOT_FINITE, Call
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm.pointers import Pair, Pointer, number, parts, variable
from ...llvm.unit import to_i64
from ..loops.lowering import Lowering
from ..numbers import conjugate
from .fortran import Batch, Batched, Place, Work

# Read by columns, a row-major matrix is its transpose. These two can work on that instead.
_BY_ROWS = ("trsm", "potrf")


def _swapped(array: Lazy) -> Lazy:
    rank = len(array.shape)
    return array.permuted([*range(rank - 2), rank - 1, rank - 2])


def lower(lowering: Lowering, call: Call, operands: Sequence[Lazy], used: set[str]) -> list[Lazy]:
    """The results are views of column-major memory, so their users do the transposing."""

    def turned(array: Lazy) -> Lazy:
        is_matrix = len(array.shape) == len(call.batch) + 2
        return _swapped(array) if is_matrix and call.name not in _BY_ROWS else array

    memory: dict[str, Lazy] = {}
    for slot, operand in zip(call.routine.operands, operands, strict=True):
        is_spared = (call.name, slot.name) == ("trsm", "a")
        memory[slot.name] = (lowering.contiguous if is_spared else lowering.copy)(turned(operand))
    for slot in call.results:
        if slot.name not in memory:
            core = call.shape(slot)[len(call.batch) :]
            memory[slot.name] = lowering.new((*call.batch, *core[::-1]), slot.dtype(call.dtype))
    arrays = {
        name: Batched(lowering.pointer(array), symbolic.product(array.shape[len(call.batch) :]))
        for name, array in memory.items()
    }
    lowering.flush()
    with scf.when(to_i64(symbolic.product(call.batch)) > 0), ExitStack() as cleanup:
        _DRIVERS[call.name](_Job(call, arrays, used, cleanup))
    return [turned(memory[slot.name]) for slot in call.results]


class _Job(Batch):
    """A batch, with its arrays and sizes under the table's names."""

    def __init__(
        self, call: Call, arrays: dict[str, Batched], used: set[str], cleanup: ExitStack
    ) -> None:
        super().__init__(call, cleanup)
        self.call, self.options, self._arrays = call, call.options, arrays
        self.used = used  # the results that the program goes on to read
        self.m, self.n, self.k = (call.sizes[axis] for axis in "mnk")
        self.is_complex, self.real = call.dtype.kind == "c", dtypes.real_part(call.dtype)
        self.work = Work(call.dtype)
        self.info = arrays["info"] if "info" in arrays else self.scratch(I32)

    def __getitem__(self, name: str) -> Batched:
        """An operand or result. One that was not asked for is a placeholder."""
        return self._arrays[name] if name in self._arrays else self.scratch(self.call.dtype)

    def matrix(self, name: str, rows: str = "m") -> tuple[Batched, Index]:
        """A matrix and its leading dimension."""
        return self[name], symbolic.maximum(self.call.sizes[rows], 1)

    def letter(self, option: str, if_set: str = "V", otherwise: str = "N") -> str:
        return if_set if self.options[option] else otherwise

    def real_scratch(self, length: Index) -> Batched | None:
        """The workspace that only the complex form of a routine takes."""
        return self.scratch(self.real, length) if self.is_complex else None

    @contextmanager
    def matrices(self) -> Iterator[Place]:
        """Loops over the batch, keeping the table's promises about bad input and failure."""
        with self.each_matrix() as place:
            info = self.info.at(place)
            info[0] = NOT_FINITE
            with scf.when(
                self._is_finite(place) if self.call.routine.iterates else Reg.of(1, BOOL)
            ):
                yield place
            if self.call.routine.fails:
                with scf.when(info[0].ne(0)):
                    self._spoil(place)

    def run(self, name: str, *arguments: Any) -> None:
        routine = self.bind(name, *arguments, self.info)
        with self.matrices() as place:
            routine(place)

    def _is_finite(self, place: Place) -> Reg:
        a, is_finite = self["a"].at(place), variable(True, BOOL)
        with scf.loop(0, self.n) as j:
            rows: Any = {None: (0, self.m), True: (j, self.m), False: (0, j + 1)}
            with scf.loop(*rows[self.options.get("lower")]) as i:
                for part in parts(a[j * self.m + i]):
                    is_finite[0] &= abs(part) < math.inf
        return is_finite[0]

    def _spoil(self, place: Place) -> None:
        for slot in self.call.results:
            if slot.element != "integer":
                array = self[slot.name]
                _fill(array.at(place), 0, array.length, np.nan)


def _fill(array: Pointer, start: Index, stop: Index, value: float) -> None:
    with scf.loop(start, stop) as i:
        array[i] = number(value, array.dtype)


def _conjugate(array: Pointer, length: Index) -> None:
    with scf.loop(0, length) as i:
        array[i] = conjugate(array[i])


def _trsm(job: _Job) -> None:
    transposed = job.letter("conj_a", "C", "T") if job.options["trans_a"] else "N"
    trsm = job.bind(
        "trsm", job.letter("left_side", "R", "L"), job.letter("lower", "U", "L"), transposed,
        job.letter("unit_diagonal", "U"), job.n, job.m, variable(1, job.call.dtype),
        *job.matrix("a", "s"), *job.matrix("b", "n"),
    )  # fmt: skip
    # BLAS cannot conjugate `a` without transposing it, but conjugating both sides is the same.
    conjugates = job.is_complex and job.options["conj_a"] and transposed == "N"
    with job.matrices() as place:
        if conjugates:
            _conjugate(job["b"].at(place), job.m * job.n)
        trsm(place)
        if conjugates:
            _conjugate(job["b"].at(place), job.m * job.n)


def _getrf(job: _Job) -> None:
    getrf = job.bind("getrf", job.m, job.n, *job.matrix("a"), job["ipiv"], job.info)
    with job.matrices() as place:
        getrf(place)
        if job.options["permutation"]:
            rows, pivots = job["rows"].at(place), job["ipiv"].at(place)
            with scf.loop(0, job.m) as i:
                rows[i] = i
            with scf.loop(0, job.k) as i:
                other = pivots[i] - 1
                rows[i], rows[other] = rows[other], rows[i]


def _gesv(job: _Job) -> None:
    # Not gesv itself: with no columns in `b`, it would not notice a singular matrix.
    a, pivots = job.matrix("a"), job.scratch(I32, job.m)
    getrf = job.bind("getrf", job.m, job.m, *a, pivots, job.info)
    getrs = job.bind("getrs", "N", job.m, job.n, *a, pivots, *job.matrix("b"), job.info)
    with job.matrices() as place:
        getrf(place)
        with scf.when(job.info.at(place)[0].eq(0)):
            getrs(place)


def _potrf(job: _Job) -> None:
    n = job.n
    potrf = job.bind("potrf", job.letter("lower", "U", "L"), n, *job.matrix("a"), job.info)
    with job.matrices() as place:
        potrf(place)
        a, info = job["a"].at(place), job.info.at(place)
        with scf.loop(0, n) as i:
            _fill(a + i * n, *((i + 1, n) if job.options["lower"] else (0, i)), 0)
            # Some builds of LAPACK do not stop at NaN.
            with scf.when(parts(a[i * n + i])[0].is_nan() & info[0].eq(0)):
                info[0] = i + 1


def _qr(job: _Job) -> None:
    m, n, k, u = job.m, job.n, job.k, job.call.sizes["u"]
    tau = job.scratch(job.call.dtype, k)
    geqrf = job.bind("geqrf", m, n, *job.matrix("a"), tau, job.work, job.info)
    orgqr = job.bind("orgqr", m, u, k, *job.matrix("q"), tau, job.work, job.info)
    with job.matrices() as place:
        geqrf(place)
        a, q, r = (job[name].at(place) for name in ("a", "q", "r"))
        with scf.loop(0, n) as j:
            height = symbolic.minimum(j + 1, u)
            with scf.loop(0, height) as i:
                r[j * u + i] = a[j * m + i]
            _fill(r + j * u, height, u, 0)
        if "q" in job.used:
            with scf.loop(0, m * k) as i:
                q[i] = a[i]
            orgqr(place)


def _gesdd(job: _Job) -> None:
    vectors, sizes = job.options["compute_uv"], job.call.sizes
    gesdd = job.bind(
        "gesdd", job.letter("full_matrices", "A", "S") if vectors else "N", job.m, job.n,
        *job.matrix("a"), job["s"], *job.matrix("u"), *job.matrix("vt", "v"), job.work,
        job.real_scratch(job.call.routine.workspace(sizes, job.options)),
        job.scratch(I32, 8 * job.k), job.info,
    )  # fmt: skip
    with job.matrices() as place:
        gesdd(place)
        for name, side in (("u", sizes["u"]), ("vt", sizes["v"])) if vectors else ():
            with scf.when(to_i64(job.k).eq(0)):  # LAPACK leaves an empty matrix's bases unset
                basis = job[name].at(place)
                _fill(basis, 0, side * side, 0)
                with scf.loop(0, side) as i:
                    basis[i * side + i] = 1


def _eigenvalues(job: _Job) -> list[Batched]:
    """Real routines give the real and imaginary parts apart."""
    return [job.scratch(job.call.dtype, job.n) for _ in range(1 if job.is_complex else 2)]


def _geev(job: _Job) -> None:
    n, sides = job.n, [name for name in ("vl", "vr") if job.options["job" + name]]
    values = [job["w"]] if job.is_complex else _eigenvalues(job)
    packed = {} if job.is_complex else {name: job.scratch(job.real, n * n) for name in sides}
    leading = symbolic.maximum(n, 1)
    vl, vr = (packed[name] if name in packed else job[name] for name in ("vl", "vr"))
    geev = job.bind(
        "geev", job.letter("jobvl"), job.letter("jobvr"), n, *job.matrix("a"), *values,
        vl, leading, vr, leading, job.work, job.real_scratch(2 * n), job.info,
    )  # fmt: skip
    with job.matrices() as place:
        geev(place)
        if not job.is_complex:
            with scf.when(job.info.at(place)[0].eq(0)), scf.loop(0, n) as j:
                value = Pair(*(part.at(place)[j] for part in values))
                job["w"].at(place)[j] = value
                for name, columns in packed.items():
                    _unpack(columns.at(place), job[name].at(place), n, j, value.imag)


def _unpack(packed: Pointer, vectors: Pointer, n: Index, j: Index, imaginary: Reg) -> None:
    """A conjugate pair of eigenvectors is stored as a real column, then an imaginary one."""
    first = symbolic.from_reg((imaginary < 0).select(to_i64(j - 1), to_i64(j)).maximum(0))
    second = symbolic.minimum(first + 1, n - 1)
    with scf.loop(0, n) as i:
        part = packed[second * n + i]
        part = (imaginary > 0).select(part, (imaginary < 0).select(-part, 0))
        vectors[j * n + i] = Pair(packed[first * n + i], part)


def _gees(job: _Job) -> None:
    unused = job.scratch(I32)  # the count and the workspace of sorting
    job.run(
        "gees", job.letter("jobvs"), "N", Pointer.null(), job.n, *job.matrix("a"), unused,
        *_eigenvalues(job), *job.matrix("vs"), job.work, job.real_scratch(job.n), unused,
    )  # fmt: skip


def _syevd(job: _Job) -> None:
    job.run(
        "syevd", job.letter("compute_v"), job.letter("lower", "L", "U"), job.n, *job.matrix("a"),
        job["w"], job.work, Work(job.real) if job.is_complex else None, Work(I32),
    )  # fmt: skip


def _sytrd(job: _Job) -> None:
    triangle = job.letter("lower", "L", "U")
    job.run("sytrd", triangle, job.n, *job.matrix("a"), job["d"], job["e"], job["tau"], job.work)


def _geqrf(job: _Job) -> None:
    job.run("geqrf", job.m, job.n, *job.matrix("a"), job["tau"], job.work)


def _orgqr(job: _Job) -> None:
    job.run("orgqr", job.m, job.n, job.k, *job.matrix("a"), job["tau"], job.work)


def _gehrd(job: _Job) -> None:
    job.run("gehrd", job.n, 1, job.n, *job.matrix("a"), job["tau"], job.work)


_DRIVERS: dict[str, Callable[[_Job], None]] = {
    "trsm": _trsm, "getrf": _getrf, "geqrf": _geqrf, "orgqr": _orgqr, "potrf": _potrf,
    "gesdd": _gesdd, "syevd": _syevd, "geev": _geev, "gees": _gees, "gehrd": _gehrd,
    "sytrd": _sytrd, "gesv": _gesv, "qr": _qr,
}  # fmt: skip
