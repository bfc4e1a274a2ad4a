"""Run-time checks: how a thread reports the first that fails, and how the host reads the report.

A thread cannot stop at a failed check, since the others may wait for it at a barrier. It notes the
check, reports it before its next barrier, and carries on without writing to the arguments.

The report is an array of i32: a key for the earliest workgroup that has failed, a count, and the
records. A thread adds a record only if it lowers the earliest workgroup, so there are few.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import ModelBuilderError, Where
from ...ir import gpu, mlir, routines, scf, symbolic
from ...ir.dtypes import I32, I64, DType, NDArray
from ...ir.registers import Reg
from .memory import Memory

_HEADER, _RECORDS = 2, 64
_RECORD = 7 + 2 * routines.MAX_CHECK_VALUES  # the check, the workgroup, the thread, the values
_REPORTED, _LARGEST_KEY = -1, 2**31 - 1
REPORT_WORDS = _HEADER + _RECORDS * _RECORD


class NoRoomError(ModelBuilderError):
    """An array of dynamic size needs as many elements as the message says. The host tries again."""


class Check(NamedTuple):
    error: type[ModelBuilderError]
    message: str
    where: Where | None


class Failures:
    """Emits a thread's checks."""

    def __init__(self, report: Memory, variable: Callable[[DType], Memory]) -> None:
        self.checks: list[Check] = []
        self._report = report
        self._number = variable(I32)  # of the failed check, from 1; 0 until then
        self._number.store(0, Reg.of(0, I32))
        self._values = [variable(I64) for _ in range(routines.MAX_CHECK_VALUES)]

    def give_up(self) -> None:
        """Makes the thread leave its loops, as after a failure, but with nothing to report."""
        self._number.store(0, Reg.of(_REPORTED, I32))

    def has_failed(self) -> Reg:
        return self._number.load().ne(0)

    def check(
        self,
        ok: Reg,
        values: Sequence[Reg],
        error: type[ModelBuilderError],
        message: str,
        op: mlir.Operation,
    ) -> None:
        self.checks.append(Check(error, message, mlir.where(op)))
        with scf.when(~(ok | self.has_failed())):
            self._number.store(0, Reg.of(len(self.checks), I32))
            for variable, value in zip(self._values, values, strict=False):
                variable.store(0, value)

    def flush(self) -> None:
        """Reports the thread's failure, if it has one that is not yet reported."""
        with scf.when((number := self._number.load()) > 0):
            self.give_up()
            block, thread, grid = (
                [Reg(gpu.read(name, axis)).cast(I64) for axis in gpu.AXES]
                for name in ("block_id", "thread_id", "grid_dim")
            )
            order = block[0] + grid[0] * (block[1] + grid[1] * block[2])
            key = (_LARGEST_KEY - order).maximum(1).cast(I32)
            with scf.when(self._report.atomic(gpu.ATOMIC_MAXIMUM, 0, key) < key):
                slot = self._report.atomic(gpu.ATOMIC_ADD, 1, key.like(1))
                values = [variable.load() for variable in self._values]
                words = [number, *block, *thread, *(x >> n for x in values for n in (0, 32))]
                with scf.when(slot < _RECORDS):
                    start = _HEADER + symbolic.from_reg(slot) * _RECORD
                    for at, word in enumerate(words):
                        self._report.store(start + at, word.cast(I32))


def first_error(
    report: NDArray, checks: Sequence[Check], names_thread: bool
) -> ModelBuilderError | None:
    """The failure in the earliest workgroup of a launch."""
    records = report[_HEADER:].reshape(_RECORDS, _RECORD)[: report[1]]
    if not len(records):
        return None
    record = min(records, key=lambda record: record[3:0:-1].tolist())
    error, message, where = checks[record[0] - 1]
    failure = error(message.format(*record[7:].copy().view(np.int64)), where=where)
    if isinstance(failure, NoRoomError) or not names_thread:
        return failure
    return gpu.in_thread(failure, tuple(record[4:7].tolist()), tuple(record[1:4].tolist()))
