"""The call path from Python: one native function that checks the arguments, at any depth,
allocates the results, releases the GIL, and builds the answer.

It is driven by a plan from `call_tables`, so a kernel needs no code of its own for this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ....ir import scf
from ....ir.dtypes import BOOL, C128, F64, I8, I32, I64
from ....ir.registers import Reg
from ....ir.signature import LARGEST_WEAK_INT
from ...llvm import unit
from ...llvm.functions import ERROR_WORDS, count_to, define
from ...llvm.pointers import Pointer, call, stack, variable
from ...llvm.unit import ret
from .call_tables import WRITEABLE, Head, Kind, Object, Result, Step

SYMBOL = "mb_launch"
# Word offsets in CPython's objects and NumPy's arrays, whose layouts are part of their ABIs.
LAYOUT = _BODY, _TUPLE_ITEMS = object.__basicsize__ // 8, tuple.__basicsize__ // 8
_TYPE, _DATA, _RANK, _DIMS, _STRIDES = (_BODY + word for word in range(-1, 4))
_DESCR, _FLAGS = _BODY + 5, _BODY + 6
_LENGTH, _LIST_ITEMS = _BODY, _BODY + 1
_IS_LIST, _IS_TUPLE, _IS_DICT = 1 << 25, 1 << 26, 1 << 29  # a class's flags
_EQUAL = 2


class _Call:
    """Emits the steps of one call. `ok` falls to 0 as soon as an argument does not fit the plan."""

    def __init__(self, plan: Pointer) -> None:
        self.plan, self.ok = plan, variable(1)
        slots, results = plan[Head.SLOTS] + 1, plan[Head.RESULT_COUNT] + 1
        # An argument's memory ends at `ends`, and starts `below` its first element in `table`.
        self.table, self.ends, self.below, self.numbers = (stack(I64, slots) for _ in range(4))
        self.sizes, self.shapes = stack(I64, plan[Head.SIZES] + 1), stack(I64, plan[Head.RANKS] + 1)
        self.data, self.scalars = stack(I64, results), stack(C128, results)
        self.operands = stack(I64, plan[Head.OPERANDS] + 1)
        # Each value is a reference of our own, since another thread may rebind what held it.
        self.count = plan[Head.OBJECT_COUNT] + results + plan[Head.STEP_COUNT]
        self.values = stack(I64, self.count)
        self.results = self.values + plan[Head.OBJECT_COUNT]
        self.made = self.results + plan[Head.RESULT_COUNT]
        with count_to(self.count) as number:
            self.values[number] = 0

    def hold(self, place: Pointer, value: Pointer) -> None:
        place[0] = value
        call("Py_IncRef", [value])

    def release(self) -> None:
        with count_to(self.count) as number:
            call("Py_DecRef", [self.values.follow(number)])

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

    def ask(self, function: Pointer, given: Pointer) -> Pointer:
        """A new reference to `function(given)`, or null if that raises."""
        answer = call("PyObject_CallOneArg", [function, given], Pointer)
        with scf.when(answer.address.eq(0)):
            call("PyErr_Clear")
            self.ok[0] = 0
        return answer

    def receive(self, arguments: Pointer, count: Reg, keywords: Pointer) -> None:
        wanted, total = self.plan.follow(Head.KEYWORDS), variable(count)
        self.require(count.eq(self.plan[Head.COUNT]))
        self.require(keywords.address.ne(0).eq(wanted.address.ne(0)))
        with self.if_ok(wanted.address.ne(0)):
            self.require_equal(keywords, wanted)
            total[0] += keywords[_LENGTH]
        with self.if_ok(), count_to(total[0]) as at:
            self.hold(self.values + self.plan.follow(Head.ARGUMENTS)[at], arguments.follow(at))

    def unpack(self) -> None:
        with count_to(self.plan[Head.SLOTS]) as slot:
            self.table[slot] = self.ends[slot] = self.plan.follow(Head.TABLE)[slot]
            self.below[slot] = 0
        with (
            self.records(Head.OBJECTS, Head.OBJECT_COUNT, len(Object)) as (number, record),
            self.if_ok(),
        ):
            given, kind, slot = self.values.follow(number), record[Object.KIND], record[Object.SLOT]
            self.require(record[Object.TYPE].eq(0) | given[_TYPE].eq(record[Object.TYPE]))
            with self.if_ok(record[Object.HAS_RULES].ne(0)):
                self.apply_rules(given, record)
            with self.if_ok(kind.eq(Kind.CONTAINER)):
                self.open(given, record)
            with self.if_ok(kind.eq(Kind.ARRAY)):
                self.unpack_array(given, record, slot)
            with self.if_ok(kind.eq(Kind.SCALAR) | (kind >= Kind.FLOAT)):
                self.table[slot] = self.ends[slot] = given + _BODY  # the value follows the header
            with self.if_ok(kind.eq(Kind.INT)):
                overflow = stack(I32)
                value = call("PyLong_AsLongLongAndOverflow", [given, overflow], I64)
                self.require(
                    overflow[0].eq(0) & (value <= LARGEST_WEAK_INT) & (value >= -LARGEST_WEAK_INT)
                )
                self.numbers[slot] = value
                self.table[slot] = self.ends[slot] = self.numbers + slot

    def apply_rules(self, given: Pointer, record: Pointer) -> None:
        with scf.when(record[Object.SAME] >= 0):
            self.require(given.address.eq(self.values[record[Object.SAME]]))
        other = variable(record[Object.APART])
        with scf.while_loop(lambda: other[0] >= 0):
            self.require(given.address.ne(self.values[other[0]]))
            other[0] = (self.plan.follow(Head.OBJECTS) + other[0] * len(Object))[Object.APART]
        with self.if_ok(record[Object.TEST].ne(0) & given.address.ne(record[Object.KNOWN])):
            answer = self.ask(record.follow(Object.TEST), given)
            self.require(answer.address.eq(self.plan[Head.TRUE]))
            call("Py_DecRef", [answer])

    def open(self, container: Pointer, record: Pointer) -> None:
        """Holds the container's parts, whose own records come later."""
        opened, has_opener = variable(container), record[Object.OPENER].ne(0)
        with scf.when(has_opener):
            opened[0] = self.ask(record.follow(Object.OPENER), container)
        holder, parts, count = opened.follow(), record.follow(Object.PARTS), record[Object.COUNT]
        with self.if_ok():
            flags = call("PyType_GetFlags", [holder.follow(_TYPE)], I64)
            self.require((flags & (_IS_LIST | _IS_TUPLE | _IS_DICT)).ne(0))
            with self.if_ok((flags & _IS_DICT).eq(0)):
                self.require(holder[_LENGTH].eq(count))
                items = variable(holder + _TUPLE_ITEMS)
                with scf.when((flags & _IS_LIST).ne(0)):
                    items[0] = holder[_LIST_ITEMS]
                with self.if_ok(), count_to(count) as at:
                    self.hold(self.values + parts[at], items.follow().follow(at))
            with scf.when((flags & _IS_DICT).ne(0)):
                self.require((call("PyDict_Size", [holder], I64) * 2).eq(count))
                position, pair = variable(0), stack(I64, 2)
                with self.if_ok(), count_to(count >> 1) as at:
                    call("PyDict_Next", [holder, position, pair, pair + 1], I32)
                    for half in range(2):
                        self.hold(self.values + parts[2 * at + half], pair.follow(half))
        with scf.when(has_opener):
            call("Py_DecRef", [holder])

    def unpack_array(self, array: Pointer, record: Pointer, slot: Reg) -> None:
        flags, size = record[Object.FLAGS], variable(record[Object.ITEMSIZE])
        self.require((array + _RANK).of(I32)[0].cast(I64).eq(record[Object.RANK]))
        self.require(((array + _FLAGS).of(I32)[0].cast(I64) & flags).eq(flags))
        self.require_equal(array.follow(_DESCR), record.follow(Object.DESCR))
        with self.if_ok(), count_to(record[Object.RANK]) as axis:
            # A dynamic size s is -1 - 2s where it first appears, and -2 - 2s after that.
            have, wanted = array.follow(_DIMS)[axis], record.follow(Object.DIMS)[axis]
            size[0] *= have
            with scf.when(wanted >= 0):
                self.require(have.eq(wanted))
            with scf.when(wanted < 0):
                place = self.sizes + ((-1 - wanted) >> 1)
                with scf.when((wanted & 1).ne(0)):
                    place[0] = have
                self.require(have.eq(place[0]))
        self.table[slot], self.ends[slot] = array[_DATA], array[_DATA] + size[0]
        with self.if_ok(record[Object.STRIDES].ne(0)):
            self.unpack_strides(array, record, slot)
        with scf.when(record[Object.IS_USED].eq(0)):  # then it may overlap anything
            self.ends[slot] = 0

    def unpack_strides(self, array: Pointer, record: Pointer, slot: Reg) -> None:
        itemsize = record[Object.ITEMSIZE]
        self.ends[slot] = array[_DATA] + itemsize
        with count_to(record[Object.RANK]) as axis:
            size, stride = array.follow(_DIMS)[axis], array.follow(_STRIDES)[axis]
            wanted = record.follow(Object.STRIDES) + 2 * axis
            step = variable(wanted[0])
            with scf.when(wanted[1] >= 0):
                self.sizes[wanted[1]] = step[0] = stride / itemsize
            self.require(stride.eq(step[0] * itemsize) | size.eq(1))
            self.ends[slot] += (stride * (size - 1)).maximum(0)
            self.below[slot] -= (stride * (size - 1)).minimum(0)

    def require_separate(self) -> None:
        with (
            self.if_ok(self.plan[Head.CHECKS_OVERLAP].ne(0)),
            self.records(Head.OBJECTS, Head.OBJECT_COUNT, len(Object)) as (_, record),
        ):
            slot = record[Object.SLOT]
            with (
                scf.when((record[Object.FLAGS] & WRITEABLE).ne(0)),
                count_to(self.plan[Head.SLOTS]) as other,
            ):
                apart = (self.ends[slot] <= self.table[other] - self.below[other]) | (
                    self.ends[other] <= self.table[slot] - self.below[slot]
                )
                self.require(apart | slot.eq(unit.to_i64(other)))

    def allocate(self) -> None:
        call(self.plan.follow(Head.SHAPES), [self.table, self.sizes, self.shapes])
        used = variable(0)
        with self.records(Head.RESULTS, Head.RESULT_COUNT, len(Result)) as (number, record):
            kind = record[Result.KIND]
            self.data[number] = self.scalars + number
            with scf.when(kind.eq(Kind.TIED)):
                self.hold(self.results + number, self.values.follow(record[Result.TIED]))
            with self.if_ok(kind.eq(Kind.ARRAY)):
                rank, descr = record[Result.RANK], record.follow(Result.DESCR)
                call("Py_IncRef", [descr])
                arguments = [rank.cast(I32), self.shapes + used[0], descr, Reg.of(0, I32)]
                self.results[number] = array = call("PyArray_Empty", arguments, Pointer)
                used[0] += rank
                self.require(array.address.ne(0))
                with self.if_ok():
                    self.data[number] = array[_DATA]

    def run(self) -> None:
        plan, error, thread = self.plan, stack(I64, ERROR_WORDS), variable(0)
        with scf.when(plan[Head.KEEPS_GIL].eq(0)):
            thread[0] = call("PyEval_SaveThread", [], Pointer)
        status = call(plan.follow(Head.ENTRY), [self.table, self.sizes, self.data, error], I32)
        with scf.when(thread[0].ne(0)):
            call("PyEval_RestoreThread", [thread.follow()])
        self.require(call("PyErr_Occurred", [], Pointer).address.eq(0))  # SciPy's loops may raise
        with self.if_ok(status.ne(0)):
            self.ok[0] = 0
            record = call("PyBytes_FromStringAndSize", [error, 8 * ERROR_WORDS], Pointer)
            call("PyObject_CallOneArg", [plan.follow(Head.FAIL), record], Pointer)
            call("Py_DecRef", [record])

    def box_scalars(self) -> None:
        with self.records(Head.RESULTS, Head.RESULT_COUNT, len(Result)) as (number, record):
            kind, data = record[Result.KIND], (self.scalars + number).of(F64)
            with self.if_ok(kind >= Kind.SCALAR):
                makers = {
                    Kind.SCALAR: (
                        "PyArray_Scalar",
                        data,
                        record.follow(Result.DESCR),
                        Pointer.null(),
                    ),
                    Kind.BOOL: ("PyBool_FromLong", data.of(I8)[0].cast(I64)),
                    Kind.INT: ("PyLong_FromLongLong", data.of(I64)[0]),
                    Kind.FLOAT: ("PyFloat_FromDouble", data[0]),
                    Kind.COMPLEX: ("PyComplex_FromDoubles", data[0], data[1]),
                }
                for wanted, (maker, *arguments) in makers.items():
                    with scf.when(kind.eq(wanted)):
                        self.results[number] = call(str(maker), arguments, Pointer)
                self.require(self.results[number].ne(0))

    def operand(self, word: Reg) -> Pointer:
        return Pointer.at((word < 0).select(self.values[(-1 - word).maximum(0)], word))

    def follow_recipe(self) -> None:
        with self.records(Head.STEPS, Head.STEP_COUNT, len(Step)) as (number, step), self.if_ok():
            function, count, made = step.follow(Step.FUNCTION), step[Step.COUNT], self.made + number
            with count_to(count) as at:
                self.operands[at] = self.operand(step.follow(Step.OPERANDS)[at])
            with scf.when(function.address.ne(0)):
                arguments = [function, self.operands, count, Pointer.null()]
                made[0] = call("PyObject_Vectorcall", arguments, Pointer)
            with scf.when(function.address.eq(0)):
                made[0] = call("PyTuple_New", [count], Pointer)
                with scf.when(made[0].ne(0)), count_to(count) as at:
                    self.hold(made.follow() + _TUPLE_ITEMS + at, self.operands.follow(at))
            self.require(made[0].ne(0))


def emit_library() -> None:
    # This is a function of its own so that its stack is given up before the call is passed on.
    types = [Pointer, Pointer, I64, Pointer, Pointer]
    with define("attempt", BOOL, types, internal=True) as (plan, *given, answer):
        steps = _Call(plan)
        steps.receive(*given)
        with steps.if_ok():
            steps.unpack()
        steps.require_separate()
        with scf.when(fits := steps.ok[0].ne(0)):
            for stage in (steps.allocate, steps.run, steps.box_scalars, steps.follow_recipe):
                with steps.if_ok():
                    stage()
            with steps.if_ok():
                steps.hold(answer, steps.operand(plan[Head.ANSWER]))
        steps.release()
        ret(fits)
    with define(SYMBOL, Pointer, types[:-1]) as (holder, *given):
        plan, answer = holder.follow(_DATA), variable(0)
        with scf.when(~call("attempt", [plan, *given, answer], BOOL)):
            answer[0] = call("PyObject_Vectorcall", [plan.follow(Head.OTHERWISE), *given], Pointer)
        ret(answer.follow())
