"""The call path from Python: one native function that checks, allocates, and releases the GIL.

It is driven by a table of words from `plans`, so a kernel needs no code of its own for this.
"""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ....ir import scf
from ....ir.dtypes import I32, I64
from ....ir.registers import Reg
from ....ir.signature import LARGEST_WEAK_INT
from ...llvm import unit
from ...llvm.functions import ERROR_WORDS, count_to, define
from ...llvm.pointers import Pointer, call, stack, variable
from ...llvm.unit import ret
from .call_tables import PICK_FINISH, PICK_NONE, WRITEABLE, Argument, Head, Kind, Result

SYMBOL = "mb_launch"
# Word offsets in CPython's objects and NumPy's arrays, whose layouts are part of their ABIs.
LAYOUT = _BODY = object.__basicsize__ // 8
_TYPE, _DATA, _RANK, _DIMS, _DESCR, _FLAGS = (_BODY + word for word in (-1, 0, 1, 2, 5, 6))
_PYARRAY_EMPTY = 184  # its place in NumPy's table of functions
_EQUAL = 2


def numpy_symbol(name: str) -> int | None:
    if name != "PyArray_Empty":
        return None
    prototype = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[_PYARRAY_EMPTY])


class _Call:
    """Emits the steps of one call. `ok` falls to 0 as soon as an argument does not fit the plan."""

    def __init__(self, plan: Pointer, objects: Pointer) -> None:
        self.plan, self.objects, self.ok = plan, objects, variable(1)
        slots = plan[Head.SLOTS] + 1
        self.table, self.ends, self.numbers = (stack(I64, slots) for _ in range(3))
        self.sizes, self.shapes = stack(I64, plan[Head.SIZES] + 1), stack(I64, plan[Head.RANKS] + 1)
        self.results, self.data = (stack(I64, plan[Head.RESULT_COUNT] + 1) for _ in range(2))

    def require(self, condition: Reg) -> None:
        self.ok[0] &= condition.cast(I64)

    def if_ok(self, condition: Reg | None = None) -> Any:
        return scf.when(self.ok[0].ne(0) if condition is None else self.ok[0].ne(0) & condition)

    @contextmanager
    def records(self, first: Head, count: Head, size: int) -> Iterator[tuple[Any, Pointer]]:
        with count_to(self.plan[count]) as number:
            yield number, self.plan.follow(first) + number * size

    def require_equal(self, given: Pointer, wanted: Pointer) -> None:
        with self.if_ok(given.address.ne(wanted.address)):
            answer = call("PyObject_RichCompareBool", [given, wanted, Reg.of(_EQUAL, I32)], I32)
            self.require(answer.eq(1))
            with scf.when(answer < 0):
                call("PyErr_Clear")

    def unpack(self) -> None:
        with count_to(self.plan[Head.SLOTS]) as slot:
            self.table[slot] = self.ends[slot] = self.plan.follow(Head.TABLE)[slot]
        with self.records(Head.ARGUMENTS, Head.COUNT, len(Argument)) as (number, record):
            given, kind, slot = (
                self.objects.follow(number),
                record[Argument.KIND],
                record[Argument.SLOT],
            )
            self.require(given[_TYPE].eq(record[Argument.TYPE]))
            with self.if_ok(record[Argument.FIXED].ne(0)):
                self.require_equal(given, record.follow(Argument.FIXED))
            with self.if_ok(kind.eq(Kind.ARRAY)):
                self.unpack_array(given, record, slot)
            with self.if_ok(
                kind.eq(Kind.SCALAR) | kind.eq(Kind.FLOAT)
            ):  # the value follows the header
                self.table[slot] = self.ends[slot] = given + _BODY
            with self.if_ok(kind.eq(Kind.INT)):
                overflow = stack(I32)
                value = call("PyLong_AsLongLongAndOverflow", [given, overflow], I64)
                self.require(
                    overflow[0].eq(0) & (value <= LARGEST_WEAK_INT) & (value >= -LARGEST_WEAK_INT)
                )
                self.numbers[slot] = value
                self.table[slot] = self.ends[slot] = self.numbers + slot

    def unpack_array(self, array: Pointer, record: Pointer, slot: Reg) -> None:
        flags, size = record[Argument.FLAGS], variable(record[Argument.ITEMSIZE])
        self.require((array + _RANK).of(I32)[0].cast(I64).eq(record[Argument.RANK]))
        self.require(((array + _FLAGS).of(I32)[0].cast(I64) & flags).eq(flags))
        self.require_equal(array.follow(_DESCR), record.follow(Argument.DESCR))
        with self.if_ok(), count_to(record[Argument.RANK]) as axis:
            # A dynamic size s is -1 - 2s where it first appears, and -2 - 2s after that.
            have, wanted = array.follow(_DIMS)[axis], record.follow(Argument.DIMS)[axis]
            size[0] *= have
            with scf.when(wanted >= 0):
                self.require(have.eq(wanted))
            with scf.when(wanted < 0):
                place = self.sizes + ((-1 - wanted) >> 1)
                with scf.when((wanted & 1).ne(0)):
                    place[0] = have
                self.require(have.eq(place[0]))
        self.table[slot], self.ends[slot] = array[_DATA], array[_DATA] + size[0]

    def require_separate(self) -> None:
        with (
            self.if_ok(self.plan[Head.CHECKS_OVERLAP].ne(0)),
            self.records(Head.ARGUMENTS, Head.COUNT, len(Argument)) as (_, record),
        ):
            slot = record[Argument.SLOT]
            with (
                scf.when((record[Argument.FLAGS] & WRITEABLE).ne(0)),
                count_to(self.plan[Head.SLOTS]) as other,
            ):
                apart = (self.ends[slot] <= self.table[other]) | (
                    self.ends[other] <= self.table[slot]
                )
                self.require(apart | slot.eq(unit.to_i64(other)))

    def allocate(self) -> None:
        call(self.plan.follow(Head.SHAPES), [self.table, self.sizes, self.shapes])
        used = variable(0)
        with self.records(Head.RESULTS, Head.RESULT_COUNT, len(Result)) as (number, record):
            self.results[number] = 0
            with self.if_ok(record[Result.TIED] >= 0):
                self.results[number] = self.objects.follow(record[Result.TIED])
                call("Py_IncRef", [self.results.follow(number)])
            with self.if_ok(record[Result.TIED] < 0):
                rank, descr = record[Result.RANK], record.follow(Result.DESCR)
                call("Py_IncRef", [descr])
                arguments = [rank.cast(I32), self.shapes + used[0], descr, Reg.of(0, I32)]
                self.results[number] = array = call("PyArray_Empty", arguments, Pointer)
                used[0] += rank
                self.require(array.address.ne(0))
                with self.if_ok():
                    self.data[number] = array[_DATA]

    def run(self, answer: Pointer) -> None:
        plan, error = self.plan, stack(I64, ERROR_WORDS)
        with self.if_ok():
            thread = call("PyEval_SaveThread", [], Pointer)
            status = call(plan.follow(Head.ENTRY), [self.table, self.sizes, self.data, error], I32)
            call("PyEval_RestoreThread", [thread])
            self.require(status.eq(0))
            with scf.when(status.ne(0)):
                record = call("PyBytes_FromStringAndSize", [error, 8 * ERROR_WORDS], Pointer)
                answer[0] = call("PyObject_CallOneArg", [plan.follow(Head.FAIL), record], Pointer)
                call("Py_DecRef", [record])
        pick, count = plan[Head.PICK], plan[Head.RESULT_COUNT]
        with self.if_ok(pick.eq(PICK_FINISH)):
            arguments = [plan.follow(Head.FINISH), self.results, count, Pointer.null()]
            answer[0] = call("PyObject_Vectorcall", arguments, Pointer)
        with self.if_ok(pick.ne(PICK_FINISH)):
            answer[0] = pick.eq(PICK_NONE).select(plan[Head.NONE], self.results[pick.maximum(0)])
            call("Py_IncRef", [answer.follow()])
        with count_to(count) as number:
            call("Py_DecRef", [self.results.follow(number)])


def emit_library() -> None:
    with define(SYMBOL, Pointer, [Pointer, Pointer, I64]) as (holder, objects, count):
        plan, answer = holder.follow(_DATA), variable(0)
        steps = _Call(plan, objects)
        steps.require(count.eq(plan[Head.COUNT]))
        with steps.if_ok():
            steps.unpack()
        steps.require_separate()
        fits = steps.ok[0].ne(0)
        with scf.when(~fits):
            arguments = [plan.follow(Head.OTHERWISE), objects, count, Pointer.null()]
            answer[0] = call("PyObject_Vectorcall", arguments, Pointer)
        with scf.when(fits):
            steps.allocate()
            steps.run(answer)
        ret(answer.follow())
