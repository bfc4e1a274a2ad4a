"""Lets Python's signal handlers run during a kernel, and carries what they raise out of it.

Python runs handlers only on its main thread, holding the GIL. So when that thread polls, and has
not looked for a while, it takes the GIL and looks. If a handler raises, as the one for Ctrl-C does,
the exception is kept, every poll says to stop, and `raise_pending` raises it once the kernel has
freed its memory and returned.
"""

import ctypes
import functools
import os
import threading
import time
from typing import Any

from ....ir import scf
from ....ir.dtypes import I32, I64
from ....ir.registers import Reg
from ...llvm import codegen
from ...llvm.functions import define, define_words
from ...llvm.pointers import Pointer, call, stack, variable
from ...llvm.target import host
from ...llvm.unit import ret
from ..loops.calls import CALL_PYTHON
from . import libraries

_PERIOD = 40_000_000  # ns; getting the GIL from a busy thread takes 5 ms
_CHECK, _RAISE, _WATCH = "mb_check_signals", "mb_raise_pending", "mb_watch_thread"
_MAIN_THREAD, _LAST_CHECK, _TYPE, _VALUE, _TRACEBACK = range(5)  # the words of the state


def _is_main_thread() -> Reg:
    return call("pthread_self", [], I64).eq(Pointer.to("signals")[_MAIN_THREAD])


def _keep_exception() -> None:
    state = Pointer.to("signals")
    call("PyErr_Fetch", [state + _TYPE, state + _VALUE, state + _TRACEBACK])


def _emit_check() -> None:
    with define(_CHECK, I32, []):
        state, clock, stops = Pointer.to("signals"), stack(I64, 2), variable(0, I32)
        with scf.when(_is_main_thread()):
            call("clock_gettime", [Reg.of(time.CLOCK_MONOTONIC, I32), clock], I32)
            now = clock[0] * 10**9 + clock[1]
            with scf.when(state[_TYPE].eq(0) & (now - state[_LAST_CHECK] >= _PERIOD)):
                state[_LAST_CHECK] = now
                held = call("PyGILState_Ensure", [], I32)
                with scf.when(call("PyErr_CheckSignals", [], I32) < 0):
                    _keep_exception()
                call("PyGILState_Release", [held])
            stops[0] = state[_TYPE].ne(0).cast(I32)
        ret(stops[0])


def _emit_call_python() -> None:
    """Calls a Python function with two integers. ctypes would swallow what it raises."""
    with define(CALL_PYTHON, I32, [Pointer, I64, I64]) as (function, *numbers):
        held, arguments, status = call("PyGILState_Ensure", [], I32), stack(I64, 2), variable(0)
        for slot, number in enumerate(numbers):
            arguments[slot] = call("PyLong_FromLongLong", [number], Pointer)
        result = call("PyObject_Vectorcall", [function, arguments, 2, Pointer.null()], Pointer)
        with scf.when(result.address.eq(0)):
            status[0] = _is_main_thread().cast(I64)
            with scf.when(status[0].ne(0)):
                _keep_exception()
            with scf.when(status[0].eq(0)):
                call("PyErr_WriteUnraisable", [function])
        for reference in (result, arguments.follow(0), arguments.follow(1)):
            call("Py_DecRef", [reference])
        call("PyGILState_Release", [held])
        ret(status[0].cast(I32))


def _emit_library(name: str) -> None:
    define_words("signals", _TRACEBACK + 1)
    _emit_check()
    _emit_call_python()
    with define(_WATCH, None, [I64]) as (thread,):
        Pointer.to("signals")[_MAIN_THREAD] = thread
    with define(_RAISE, None, []):
        state = Pointer.to("signals")
        with scf.when(_is_main_thread()), scf.when(state[_TYPE].ne(0)):
            call("PyErr_Restore", [state.follow(word) for word in (_TYPE, _VALUE, _TRACEBACK)])
            state[_TYPE] = 0


@functools.cache
def _link() -> Any:
    facts, code = libraries.compiled("signals", host(), _emit_library)
    linked = codegen.link(code, {}, facts["defined"])
    watch = ctypes.PYFUNCTYPE(None, ctypes.c_ulong)(linked[_WATCH])
    watch(threading.main_thread().ident)
    os.register_at_fork(after_in_child=lambda: watch(threading.get_ident()))
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(libraries.load("core")["mb_on_poll"])(linked[_CHECK])
    return linked


def load() -> dict[str, int]:
    """Has polls look for signals from now on, and gives the symbols that kernels may call."""
    with libraries.lock:
        return {CALL_PYTHON: _link()[CALL_PYTHON]}


def raise_pending() -> None:
    """Raises the exception that stopped this thread's kernel, if one did."""
    ctypes.PYFUNCTYPE(None)(_link()[_RAISE])()
