"""The call path from Python: one native function that checks, allocates, and releases the GIL.

It is driven by a plan, which is a table of words, so a kernel needs no code of its own for this.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np

from ...dsl import scf
from ...dsl.dtypes import I32, I64
from ...dsl.functions import LARGEST_WEAK_INT
from ...dsl.registers import Reg
from ..protocol import Shortcut
from ..signature import Parameter, Signature
from . import unit
from .memory import Pointer, call, stack, variable
from .runtime import ERROR_WORDS, count_to, define
from .unit import ret

SYMBOL = "mb_launch"
# Word offsets in CPython's objects and NumPy's arrays, whose layouts are part of their ABIs.
LAYOUT = _BODY = object.__basicsize__ // 8
_TYPE, _DATA, _RANK, _DIMS, _DESCR, _FLAGS = (
    _BODY - 1,
    _BODY,
    _BODY + 1,
    _BODY + 2,
    _BODY + 5,
    _BODY + 6,
)
_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
_PYARRAY_EMPTY, _METH_FASTCALL, _EQUAL = 184, 0x80, 2

Head = IntEnum(
    "Head",
    "COUNT ENTRY SHAPES SLOTS TABLE SIZES ARGUMENTS RESULTS RESULT_COUNT RANKS WRITES PICK FINISH FAIL OTHERWISE NONE",
    start=0,
)
Argument = IntEnum("Argument", "KIND TYPE FIXED SLOT DESCR RANK DIMS FLAGS ITEMSIZE", start=0)
Result = IntEnum("Result", "TIED DESCR RANK", start=0)
Kind = IntEnum("Kind", "UNUSED ARRAY SCALAR FLOAT INT")
_PICK_NONE, _PICK_FINISH = -1, -2


def numpy_symbol(name: str) -> int | None:
    if name != "PyArray_Empty":
        return None
    open_capsule = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    table = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(
        np._core._multiarray_umath._ARRAY_API, None
    )  # type: ignore[attr-defined]
    return int(table[_PYARRAY_EMPTY])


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
            self.if_ok(self.plan[Head.WRITES].ne(0)),
            self.records(Head.ARGUMENTS, Head.COUNT, len(Argument)) as (_, record),
        ):
            slot = record[Argument.SLOT]
            with (
                scf.when((record[Argument.FLAGS] & _WRITEABLE).ne(0)),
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
        with self.if_ok(pick.eq(_PICK_FINISH)):
            arguments = [plan.follow(Head.FINISH), self.results, count, Pointer.null()]
            answer[0] = call("PyObject_Vectorcall", arguments, Pointer)
        with self.if_ok(pick.ne(_PICK_FINISH)):
            answer[0] = pick.eq(_PICK_NONE).select(plan[Head.NONE], self.results[pick.maximum(0)])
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


class _Plan(np.ndarray[Any, Any]):
    """The head of a plan. It keeps alive all that the plan's words point to."""

    kept: list[Any]


@functools.cache
def _method(address: int) -> Any:
    name = ctypes.c_char_p(b"launch")
    definition = (ctypes.c_void_p * 4)(
        ctypes.cast(name, ctypes.c_void_p), address, _METH_FASTCALL, None
    )
    return definition, name


def _kind(parameter: Parameter, as_arrays: bool) -> tuple[int, type]:
    """How an argument is unpacked, and the type that it must have for that."""
    if parameter.kind != "scalar" or as_arrays:
        return Kind.ARRAY, np.ndarray
    if not parameter.weak:
        return Kind.SCALAR, parameter.dtype.type
    kinds = {"f": (Kind.FLOAT, float), "c": (Kind.FLOAT, complex), "i": (Kind.INT, int)}
    return kinds[parameter.dtype.kind]


def make(
    launch: int, entry: int, shapes: int, signature: Signature, constants: Sequence[Any], request: Shortcut,
    fail: Callable[[bytes], Any], as_arrays: bool = False,
) -> Callable[..., Any]:  # fmt: skip
    """A built-in function that calls `entry` as `request` asks. `fail` raises from an error record."""
    kept: list[Any] = [constants]

    def address(thing: Any) -> int:
        kept.append(thing)
        return id(thing)

    def words(values: Sequence[Any]) -> int:
        kept.append(np.array(values, np.int64))
        return int(kept[-1].ctypes.data)

    records = np.zeros((request.count, len(Argument)), np.int64)
    records[:, Argument.KIND] = Kind.UNUSED
    names, seen = signature.size_names, set()
    for slot, (number, parameter) in sorted(
        enumerate(zip(request.passed, signature.parameters, strict=True)), key=lambda x: x[1][0]
    ):
        dims = []
        for size in parameter.shape:
            dims.append(
                size if isinstance(size, int) else -1 - 2 * names.index(size) - (size in seen)
            )
            seen.add(size)
        kind, type_ = _kind(parameter, as_arrays)
        flags = _CONTIGUOUS | _ALIGNED | _WRITEABLE * parameter.written
        dtype = parameter.dtype
        records[number] = (
            kind,
            address(type_),
            0,
            slot,
            address(dtype),
            len(dims),
            words(dims),
            flags,
            dtype.itemsize,
        )
    for number, value in request.fixed.items():
        records[number, [Argument.TYPE, Argument.FIXED]] = address(type(value)), address(value)
    results = [
        (-1 if r.tied is None else request.passed[r.tied], address(r.dtype), len(r.shape))
        for r in signature.results
    ]
    table = [*[0] * len(signature.parameters), *(array.ctypes.data for array in constants)]
    pick = (
        _PICK_FINISH
        if callable(request.result)
        else _PICK_NONE
        if request.result is None
        else request.result
    )
    head = [
        request.count, entry, shapes, len(table), words(table), len(names), words(records), words(results),  # type: ignore[arg-type]
        len(results), sum(rank for *_, rank in results), any(p.written for p in signature.parameters), pick,
        address(request.result), address(fail), address(request.otherwise), address(None),
    ]  # fmt: skip
    plan = np.array(head, np.int64).view(_Plan)
    plan.kept = kept
    new_function = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return new_function(("PyCFunction_NewEx", ctypes.pythonapi))(_method(launch)[0], plan, None)
