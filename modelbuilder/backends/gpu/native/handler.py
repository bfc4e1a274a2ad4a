"""The call path from XLA: a native handler that launches a kernel on XLA's stream and buffers.

It is generated once and driven by a table. Each launch links its own copy with its own `setup`, so
a program names a launch by its target alone.
"""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from ....ir import scf
from ....ir.dtypes import I32, I64
from ....ir.gpu import Triple
from ....ir.registers import Reg
from ...cpu.calling import libraries
from ...llvm import codegen, unit
from ...llvm import xla_frames as xla
from ...llvm.functions import count_to
from ...llvm.pointers import Pointer, call, stack, variable
from ...llvm.target import host

_HANDLER, _SETUP = "mb_gpu_handler", "mb_gpu_setup"
_INVALID_DEVICE = 101  # in both drivers' numbering

Word = IntEnum("Word", "LAUNCH FUNCTIONS DEVICES SIZES COUNT SOURCES MESSAGE", start=0)


def _ask(frame: Pointer, function: int, size: int, answer: Pointer) -> Pointer:
    """Asks XLA about this call, and gives the place of the reply. A refusal goes to `answer`."""
    request = stack(I64, 4)
    for word, value in enumerate([size, 0, frame[xla.CONTEXT], 0]):
        request[word] = value
    with scf.when(answer[0].eq(0)):
        answer[0] = call(frame.follow(xla.API).follow(function), [request], Pointer)
    return request + 3


def _run(frame: Pointer, answer: Pointer) -> None:
    setup = Pointer.to(_SETUP)
    stream = _ask(frame, xla.GET_STREAM, 32, answer).follow()
    ordinal = _ask(frame, xla.GET_ORDINAL, 28, answer).of(I32)[0].cast(I64)
    parameters, status = stack(I64, setup[Word.COUNT]), variable(_INVALID_DEVICE, I32)
    with count_to(setup[Word.COUNT]) as number:
        source = setup.follow(Word.SOURCES)[number]
        buffers = frame + (source < 0).select(Reg.of(xla.RESULTS, I64), xla.ARGUMENTS)
        buffer = buffers.follow(xla.BUFFERS).follow((source < 0).select(~source, source))
        parameters[number] = buffer + xla.DATA
    with scf.when(answer[0].eq(0)):
        with scf.when((ordinal >= 0) & (ordinal < setup[Word.DEVICES])):
            function = setup.follow(Word.FUNCTIONS).follow(ordinal)
            sizes = [setup.follow(Word.SIZES)[i].cast(I32) for i in range(6)]
            arguments = [function, *sizes, Reg.of(0, I32), stream, parameters, Pointer.null()]
            status[0] = call(setup.follow(Word.LAUNCH), arguments, I32)
        with scf.when(status[0].ne(0)):
            message = call(setup.follow(Word.MESSAGE), [status[0]], Pointer)
            answer[0] = xla.create_error(frame, message)


def _emit(name: str) -> None:
    unit.declare(_SETUP, None, [])  # only its address is used
    xla.define_handler(_HANDLER, _run)


@functools.cache
def _message(status: int) -> Any:
    text = f"modelbuilder could not launch a kernel: the driver gave the status {status}"
    return ctypes.create_string_buffer(text.encode())


# Only a failure ever reaches Python. The cache keeps the text alive.
_explain = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    lambda status: ctypes.addressof(_message(status))
)


class Handler:
    """It must outlive every program that calls it.

    `functions` has the kernel's handle for each device. `sources` says where each of its parameters
    comes from: `i` is an operand, and `~i` a result.
    """

    def __init__(
        self, launcher: int, functions: Mapping[int, int], sizes: Triple, sources: Sequence[int]
    ) -> None:
        handles = [functions.get(ordinal, 0) for ordinal in range(max(functions) + 1)]
        self._tables = [np.array(x, np.int64) for x in (handles, sizes, sources)]
        setup = {
            Word.LAUNCH: launcher,
            Word.FUNCTIONS: self._tables[0].ctypes.data,
            Word.DEVICES: len(handles),
            Word.SIZES: self._tables[1].ctypes.data,
            Word.COUNT: len(sources),
            Word.SOURCES: self._tables[2].ctypes.data,
            Word.MESSAGE: ctypes.cast(_explain, ctypes.c_void_p).value,
        }
        self._setup = np.array([setup[word] for word in Word], np.int64)
        code = libraries.compiled("gpu", host(), _emit)[1]
        self._library = codegen.link(code, {_SETUP: self._setup.ctypes.data}, [_HANDLER])
        self.function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(self._library[_HANDLER])
