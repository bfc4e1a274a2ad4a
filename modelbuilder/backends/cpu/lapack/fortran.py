"""Calls by Fortran's convention over a batch: workspaces, and whose threads do the work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from ....ir import dtypes, scf, symbolic
from ....ir.dtypes import F64, I8, I32, I64, DType
from ....ir.lapack_table import MAX_INTEGER, PRECISIONS, Call
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.symbolic import Index
from ...llvm import pointers, unit
from ...llvm.pointers import ALIGNMENT, Pointer, parts, variable
from ...llvm.unit import to_i64
from ..calling.linking import GET_THREADS, SET_THREADS
from ..loops import tasks

_COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd", "sytrd": "hetrd"}
_MOST_CALLERS = 64  # the threads that SciPy's OpenBLAS has buffers for
_THREADED_SIDE = 192  # on smaller matrices, LAPACK's own threads gain little


class Place(NamedTuple):
    """Which matrix of the batch is being worked on, and with which copy of the scratch memory."""

    matrix: Index
    worker: Index


class Batched(NamedTuple):
    """An array for each matrix of the batch, or else for each worker."""

    start: Pointer
    length: Index
    is_scratch: bool = False

    def at(self, place: Place) -> Pointer:
        return self.start + (place.worker if self.is_scratch else place.matrix) * self.length


class Work(NamedTuple):
    """Two arguments: a workspace, and its length, which the routine itself is asked for."""

    dtype: DType


class Batch:
    """Scratch memory and bound routines, which last until `cleanup` closes."""

    def __init__(self, call: Call, cleanup: ExitStack) -> None:
        self._dtype, self._cleanup = call.dtype, cleanup
        self._count = symbolic.product(call.batch)
        unit.current().most_threads = _MOST_CALLERS  # also for a user's loop around this call
        m, n, k = (call.sizes[axis] for axis in "mnk")
        self._cycles = self._count * (m * n * k * (8 if call.routine.iterates else 1) + 1000)
        threads, count = tasks.thread_count(), to_i64(self._count)
        # One of the two pools works, never both: ours, unless a few large matrices cannot fill it.
        is_ours = (count >= threads) | (to_i64(m * n) < _THREADED_SIDE**2)
        self._lapack_threads = is_ours.select(1, threads).cast(I32)
        self._workers: Index = 1
        if self._count != 1 and tasks.is_worth_threads(self._cycles):
            self._workers = symbolic.from_reg(is_ours.select(count.minimum(threads), 1), low=1)

    def scratch(self, dtype: DType, length: Index = 1) -> Batched:
        line = ALIGNMENT // dtype.itemsize  # workers share no cache line
        padded = (length // line + 1) * line
        start = self._cleanup.enter_context(tasks.scratch(dtype, self._workers, padded))
        return Batched(start, padded, True)

    def bind(self, name: str, *arguments: Any) -> Callable[[Place], None]:
        """A function that emits the call for one matrix.

        An argument is a `Batched`, a `Work`, a pointer, a letter, a size, or None to leave it out.
        """
        name = _COMPLEX_NAMES.get(name, name) if self._dtype.kind == "c" else name
        symbol = f"{PRECISIONS[self._dtype]}{name}_"
        letter_lengths = [1 for argument in arguments if isinstance(argument, str)]
        passed: list[Batched | Pointer] = []
        asked = []
        for argument in arguments:
            if isinstance(argument, Work):
                asked.append(len(passed))
                passed += [variable(1, argument.dtype), variable(-1, I32)]
            elif isinstance(argument, str):
                passed.append(variable(ord(argument), I8))
            elif argument is not None:
                is_address = isinstance(argument, Batched | Pointer)
                passed.append(argument if is_address else variable(argument, I32))

        def emit(place: Place) -> None:
            addresses = [x.at(place) if isinstance(x, Batched) else x for x in passed]
            pointers.call(symbol, [*addresses, *letter_lengths])

        if asked:
            emit(Place(0, 0))  # with a length of -1, this only reports the best lengths
        for position in asked:
            answer, length = passed[position : position + 2]
            assert isinstance(answer, Pointer) and isinstance(length, Pointer)
            length[0] = _workspace_length(parts(answer[0])[0])
            passed[position] = self.scratch(answer.dtype, symbolic.from_reg(length[0], low=1))
        return emit

    @contextmanager
    def each_matrix(self) -> Iterator[Place]:
        workers, count = self._workers, self._count
        with (
            _lapack_threads(self._lapack_threads),
            tasks.parallel(workers, self._cycles) as share,
            scf.loop(*share) as worker,
            scf.loop(worker * count // workers, (worker + 1) * count // workers) as matrix,
        ):
            yield Place(matrix, worker)


def _workspace_length(answer: Reg) -> Reg:
    """The answer is a float, which may have been rounded down, or may have overflowed."""
    length = answer.cast(F64) * (1 + 2.0**-22)
    fits = (length >= 0) & (length < MAX_INTEGER)
    return fits.select(length, MAX_INTEGER).cast(I64).maximum(1).cast(I32)


@contextmanager
def _lapack_threads(most: Reg) -> Iterator[None]:
    """Limits OpenBLAS's threads meanwhile, if that is the LAPACK in use."""
    if SET_THREADS not in unit.current().names:
        i32, weak = dtypes.element_type(I32), ir.Attribute.parse("#llvm.linkage<extern_weak>")
        unit.declare(GET_THREADS, i32, [], linkage=weak)
        unit.declare(SET_THREADS, None, [i32], linkage=weak)
    before = variable(1, I32)
    with scf.when(Pointer.to(SET_THREADS).address.ne(0)):
        before[0] = pointers.call(GET_THREADS, [], I32)
        with scf.when(before[0] > most):
            pointers.call(SET_THREADS, [most])

    def restore() -> None:
        # The setting is the whole process's. A low one may be another caller's, for it to lift,
        # and what we found may have been a limit that its caller has lifted since.
        with scf.when(before[0] > most), scf.when(pointers.call(GET_THREADS, [], I32) < before[0]):
            pointers.call(SET_THREADS, [before[0]])

    with tasks.outlined(always=restore):
        yield
