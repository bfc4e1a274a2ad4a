"""The call path from XLA: a native handler that runs an entry point on XLA's own buffers.

Like the launcher, it is generated once and driven by a table. Each kernel links its own copy with
its own `setup`, so a program names a kernel by its target alone and holds no address.

Every buffer may have further leading axes, as many for each. The kernel runs once for each position
along them, and an argument whose size there is 1 is shared.
"""

import ctypes
from collections import deque
from enum import IntEnum
from typing import Any

import numpy as np

from ....ir import scf
from ....ir.dtypes import I8, I32, I64
from ....ir.registers import Reg
from ....ir.signature import Signature
from ...llvm import codegen, unit
from ...llvm import xla_frames as xla
from ...llvm.functions import ERROR_WORDS, count_to, define
from ...llvm.pointers import Pointer, call, stack, variable
from ...llvm.target import MAX_THREADS, host
from ...llvm.unit import ret
from . import libraries
from .executable import Code, failure

_HANDLER, _SETUP = "mb_xla_handler", "mb_xla_setup"
_RECENT_FAILURES = 64  # are kept, since several threads may each be about to raise their own
_ENVIRONMENT_WORDS = 8  # more than any fenv_t
_POSITIONS_PER_CORE = 2  # with fewer than these, threads are better spent inside each run

Word = IntEnum(
    "Word", "ENTRY SLOTS TABLE RANK ITEMSIZES SIZE_COUNT SIZES THREADS EXPLAIN ENVIRONMENT", start=0
)


class _Frame:
    """Emits reads of one call's buffers."""

    def __init__(self, frame: Pointer) -> None:
        self.setup = Pointer.to(_SETUP)
        self.arguments, self.results = frame + xla.ARGUMENTS, frame + xla.RESULTS
        self.batch_rank = self.argument(0)[xla.RANK] - self.setup[Word.RANK]
        self.extents = stack(I64, self.batch_rank + 1)
        with count_to(self.batch_rank) as axis:
            self.extents[axis] = 1
            with count_to(self.arguments[xla.LENGTH]) as number:
                size = self.argument(number).follow(xla.DIMS)[axis]
                self.extents[axis] = size.eq(1).select(self.extents[axis], size)

    def argument(self, number: Any) -> Pointer:
        return self.arguments.follow(xla.BUFFERS).follow(number)

    def locate(self, buffers: Pointer, itemsizes: Pointer, position: Reg, table: Pointer) -> None:
        """Fills `table` with where each of a list of buffers has its data for one position."""
        with count_to(buffers[xla.LENGTH]) as number:
            buffer = buffers.follow(xla.BUFFERS).follow(number)
            offset, stride, rest = variable(0), variable(itemsizes[number]), variable(position)
            with count_to(buffer[xla.RANK]) as step:
                axis = buffer[xla.RANK] - 1 - unit.to_i64(step)
                size = buffer.follow(xla.DIMS)[axis]
                with scf.when(axis < self.batch_rank):
                    offset[0] += (rest[0] % self.extents[axis]).minimum(size - 1) * stride[0]
                    rest[0] /= self.extents[axis]
                stride[0] *= size
            table[number] = buffer.follow(xla.DATA, I8) + offset[0]


def _product(sizes: Pointer, count: Reg) -> Reg:
    total = variable(1)
    with count_to(count) as axis:
        total[0] *= sizes[axis]
    return total[0]


def _emit_task() -> None:
    """Runs the kernel for a range of positions."""
    types = [Pointer, Pointer, I64, I64]
    with define("task", I32, types, internal=True) as (closure, error, start, stop):
        frame, status, position = _Frame(closure), variable(0, I32), variable(start)
        setup, itemsizes = frame.setup, frame.setup.follow(Word.ITEMSIZES)
        table, results = stack(I64, setup[Word.SLOTS]), stack(I64, frame.results[xla.LENGTH] + 1)
        sizes = stack(I64, setup[Word.SIZE_COUNT] + 1)
        with count_to(setup[Word.SLOTS]) as slot:
            table[slot] = setup.follow(Word.TABLE)[slot]
        with count_to(setup[Word.SIZE_COUNT]) as number:
            source = setup.follow(Word.SIZES) + 2 * number  # an argument, and its axis
            sizes[number] = frame.argument(source[0]).follow(xla.DIMS)[frame.batch_rank + source[1]]
        with scf.while_loop(lambda: (position[0] < stop) & status[0].eq(0)):
            frame.locate(frame.arguments, itemsizes, position[0], table)
            frame.locate(
                frame.results, itemsizes + frame.arguments[xla.LENGTH], position[0], results
            )
            status[0] = call(setup.follow(Word.ENTRY), [table, sizes, results, error], I32)
            position[0] += 1
        ret(status[0])


def _run(call_frame: Pointer, answer: Pointer) -> None:
    frame, error, elements = _Frame(call_frame), stack(I64, ERROR_WORDS), variable(0)
    setup, count = frame.setup, _product(frame.extents, frame.batch_rank)
    with count_to(frame.arguments[xla.LENGTH]) as number:
        buffer = frame.argument(number)
        inner = buffer.follow(xla.DIMS) + frame.batch_rank
        elements[0] += _product(inner, buffer[xla.RANK] - frame.batch_rank)
    is_many = count >= _POSITIONS_PER_CORE * unit.current().target.cores
    work = is_many.select(count * (elements[0] + 64), 0)
    # XLA flushes subnormals to zero, and kernels do not.
    theirs = stack(I64, _ENVIRONMENT_WORDS)
    call("fegetenv", [theirs], I32)
    call("fesetenv", [setup.follow(Word.ENVIRONMENT)], I32)
    arguments = [Pointer.to("task"), call_frame, error, count, work, setup[Word.THREADS]]
    status = call("mb_parallel", arguments, I32)
    call("fesetenv", [theirs], I32)
    with scf.when(status.ne(0)):
        message = call(setup.follow(Word.EXPLAIN), [error], Pointer)
        answer[0] = xla.create_error(call_frame, message)
        call("free", [message])


def _emit_handler() -> None:
    unit.declare(_SETUP, None, [])  # only its address is used
    _emit_task()
    xla.define_handler(_HANDLER, _run)


class Handler:
    """An XLA FFI handler for a function that writes none of its arguments.

    It must outlive every program that calls it. `in_order` keeps the positions of a batch on one
    thread, for a function that has side effects.
    """

    def __init__(self, code: Code, signature: Signature, in_order: bool) -> None:
        self._code, parameters = code, signature.parameters
        self.failures: deque[BaseException] = deque(maxlen=_RECENT_FAILURES)
        self._callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))(
            self._explain
        )
        self._arrays: list[np.ndarray[Any, Any]] = []
        sources = [
            next((i, p.shape.index(name)) for i, p in enumerate(parameters) if name in p.shape)
            for name in signature.size_names
        ]
        table = [*[0] * len(parameters), *(array.ctypes.data for array in code.constants)]
        environment = self._words([0] * _ENVIRONMENT_WORDS)
        ctypes.CDLL(None).fegetenv(ctypes.c_void_p(environment))
        setup = {
            Word.ENTRY: code.address(signature.name),
            Word.SLOTS: len(table),
            Word.TABLE: self._words(table),
            Word.RANK: len(parameters[0].shape),
            Word.ITEMSIZES: self._words([x.dtype.itemsize for x in parameters + signature.results]),
            Word.SIZE_COUNT: len(sources),
            Word.SIZES: self._words(sources),
            Word.THREADS: 1 if in_order else MAX_THREADS,
            Word.EXPLAIN: ctypes.cast(self._callback, ctypes.c_void_p).value,
            Word.ENVIRONMENT: environment,
        }
        imports = {
            _SETUP: self._words([setup[word] for word in Word]),
            "mb_parallel": libraries.load("core")["mb_parallel"],
        }
        handler = libraries.compiled("xla", host(), lambda _: _emit_handler())[1]
        self._library = codegen.link(handler, imports, [_HANDLER])
        self.function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(self._library[_HANDLER])

    def _words(self, values: Any) -> int:
        self._arrays.append(np.array(values, np.int64))
        return int(self._arrays[-1].ctypes.data)

    def _explain(self, record: Any) -> int:
        """The text for a failure, which the handler frees. Only a failure ever reaches Python."""
        error: BaseException
        try:
            error = failure(self._code.facts["sites"], record[:ERROR_WORDS])
        except BaseException as interruption:  # which cannot pass through XLA
            error = interruption
        self.failures.append(error)
        strdup = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", ctypes.CDLL(None)))
        return strdup(f"{type(error).__name__}: {error}".encode(errors="replace"))


def result_shapes(code: Code, signature: Signature, sizes: list[int]) -> list[tuple[int, ...]]:
    """The shapes of the results that are not tied, given the values of the dynamic sizes."""
    signature.require_known_shapes("JAX")
    ranks = [len(result.shape) for result in signature.results if result.tied is None]
    given, found = (ctypes.c_int64 * len(sizes))(*sizes), (ctypes.c_int64 * sum(ranks))()
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)
    function(code.address(signature.name, "_shapes"))(None, given, found)
    values = iter(found)
    return [tuple(next(values) for _ in range(rank)) for rank in ranks]
