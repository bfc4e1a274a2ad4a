"""Plans: the tables of words that tell the launcher how to check and make one kind of call."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from ....ir.signature import Parameter, Signature
from ...protocol import Shortcut

_CONTIGUOUS, _ALIGNED, WRITEABLE = 0x1, 0x100, 0x400  # NumPy's flags
_METH_FASTCALL = 0x80
PICK_NONE, PICK_FINISH = -1, -2

Head = IntEnum(
    "Head",
    [
        "ENTRY", "SHAPES",  # the kernel's two functions
        "ARGUMENTS", "COUNT", "RESULTS", "RESULT_COUNT",  # where the records are, and how many
        "TABLE", "SLOTS",  # the kernel's `arguments`, with the constants filled in
        "SIZES", "RANKS",  # how many dynamic sizes there are, and how many axes of results
        "CHECKS_OVERLAP",
        "PICK", "FINISH", "NONE",  # what to return
        "FAIL", "OTHERWISE",  # what to call if the kernel fails, or if the arguments do not fit
    ],
    start=0,
)  # fmt: skip
Argument = IntEnum("Argument", "KIND TYPE SLOT DESCR RANK DIMS FLAGS ITEMSIZE FIXED", start=0)
Result = IntEnum("Result", "TIED DESCR RANK", start=0)
Kind = IntEnum("Kind", "UNUSED ARRAY SCALAR FLOAT INT", start=0)


class Plan(np.ndarray[Any, Any]):
    """The head of a plan. It keeps alive all that the plan's words point to."""

    kept: list[Any]

    def address_of(self, thing: Any) -> int:
        self.kept.append(thing)
        return id(thing)

    def words(self, values: Any) -> int:
        self.kept.append(np.array(values, np.int64))
        return int(self.kept[-1].ctypes.data)


def _kind(parameter: Parameter, is_checked: bool) -> tuple[int, type]:
    """How an argument is unpacked, and the type that it must have for that."""
    if parameter.kind != "scalar" or is_checked:
        return Kind.ARRAY, np.ndarray
    if not parameter.weak:
        return Kind.SCALAR, parameter.dtype.type
    kinds = {"f": (Kind.FLOAT, float), "c": (Kind.FLOAT, complex), "i": (Kind.INT, int)}
    return kinds[parameter.dtype.kind]


def _arguments(plan: Plan, signature: Signature, request: Shortcut, is_checked: bool) -> int:
    records = np.zeros((request.count, len(Argument)), np.int64)
    names, seen = signature.size_names, set()
    for number, slot in sorted((number, slot) for slot, number in enumerate(request.passed)):
        parameter, dims = signature.parameters[slot], []
        for size in parameter.shape:
            dims.append(
                size if isinstance(size, int) else -1 - 2 * names.index(size) - (size in seen)
            )
            seen.add(size)
        kind, type_ = _kind(parameter, is_checked)
        flags = _CONTIGUOUS | _ALIGNED | WRITEABLE * parameter.written
        layout = (len(dims), plan.words(dims), flags, parameter.dtype.itemsize)
        records[number] = (
            kind,
            plan.address_of(type_),
            slot,
            plan.address_of(parameter.dtype),
            *layout,
            0,
        )
    for number, value in request.fixed.items():
        records[number, Argument.TYPE] = plan.address_of(type(value))
        records[number, Argument.FIXED] = plan.address_of(value)
    return plan.words(records)


def make(
    functions: tuple[int, int],
    signature: Signature,
    constants: Sequence[Any],
    request: Shortcut,
    fail: Callable[[bytes], Any],
    is_checked: bool,
) -> Plan:
    """The plan for an entry point and its shape function. `fail` raises from an error record.

    If `is_checked`, the arguments come from the call boundary, and are all arrays.
    """
    plan = np.zeros(len(Head), np.int64).view(Plan)
    plan.kept = [constants]
    table = [*[0] * len(signature.parameters), *(array.ctypes.data for array in constants)]
    results = [
        (-1 if x.tied is None else request.passed[x.tied], plan.address_of(x.dtype), len(x.shape))
        for x in signature.results
    ]
    pick = PICK_NONE if request.result is None else request.result
    head = {
        Head.ENTRY: functions[0],
        Head.SHAPES: functions[1],
        Head.ARGUMENTS: _arguments(plan, signature, request, is_checked),
        Head.COUNT: request.count,
        Head.RESULTS: plan.words(results),
        Head.RESULT_COUNT: len(results),
        Head.TABLE: plan.words(table),
        Head.SLOTS: len(table),
        Head.SIZES: len(signature.size_names),
        Head.RANKS: sum(len(result.shape) for result in signature.results),
        Head.CHECKS_OVERLAP: not is_checked and any(x.written for x in signature.parameters),
        Head.PICK: PICK_FINISH if callable(pick) else pick,
        Head.FINISH: plan.address_of(request.result),
        Head.NONE: plan.address_of(None),
        Head.FAIL: plan.address_of(fail),
        Head.OTHERWISE: plan.address_of(request.otherwise),
    }
    plan[list(head)] = list(head.values())
    return plan


@functools.cache
def _method(launch: int) -> tuple[Any, Any]:
    """CPython's PyMethodDef for the launcher, and the name that it points to."""
    name = ctypes.c_char_p(b"launch")
    fields = (ctypes.cast(name, ctypes.c_void_p), launch, _METH_FASTCALL, None)
    return (ctypes.c_void_p * 4)(*fields), name


def bind(launch: int, plan: Plan) -> Callable[..., Any]:
    """A built-in function that runs the launcher at the address `launch` on `plan`."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(_method(launch)[0], plan, None)
