"""Plans: the tables of words that tell the launcher how to check and make one kind of call."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from ....ir.dtypes import BOOL, C128, F64, I64
from ....ir.signature import Parameter, Signature
from ...shortcut import Expected, Ref, Shortcut, pack

_CONTIGUOUS, _ALIGNED, WRITEABLE = 0x1, 0x100, 0x400  # NumPy's flags
_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x2

# The launcher holds values in one array: the objects, then the results, then what each step made.
# An operand is the address of a constant, or else -1 minus a position in that array.
Head = IntEnum(
    "Head",
    [
        "ENTRY", "SHAPES",  # the kernel's two functions
        "ARGUMENTS", "COUNT", "KEYWORDS",  # which object each argument is, and the last ones' names
        "OBJECTS", "OBJECT_COUNT",  # where each sort of record is, and how many there are
        "RESULTS", "RESULT_COUNT",
        "STEPS", "STEP_COUNT",
        "TABLE", "SLOTS",  # the kernel's `arguments`, with the constants filled in
        "SIZES", "RANKS", "OPERANDS",  # room for dynamic sizes, results' axes, a step's operands
        "CHECKS_OVERLAP", "KEEPS_GIL",
        "ANSWER", "TRUE",
        "FAIL", "OTHERWISE",  # what to call if the kernel fails, or if the arguments do not fit
    ],
    start=0,
)  # fmt: skip
Object = IntEnum(
    "Object",
    [
        "KIND", "TYPE",
        "HAS_RULES", "KNOWN", "TEST", "SAME", "APART", "OPENER", "PARTS", "COUNT",  # see `Expected`
        "SLOT", "DESCR", "RANK", "DIMS", "STRIDES", "FLAGS", "ITEMSIZE", "IS_USED",  # a parameter's
    ],
    start=0,
)  # fmt: skip
Result = IntEnum("Result", "KIND TIED DESCR RANK", start=0)
Step = IntEnum("Step", "FUNCTION OPERANDS COUNT", start=0)  # with no function, it makes a tuple
Kind = IntEnum("Kind", "UNUSED CONTAINER TIED ARRAY SCALAR BOOL INT FLOAT COMPLEX", start=0)
_NUMBERS: dict[Any, tuple[Kind, type]] = {
    BOOL: (Kind.BOOL, bool),
    I64: (Kind.INT, int),
    F64: (Kind.FLOAT, float),
    C128: (Kind.COMPLEX, complex),
}


class CallTable(np.ndarray[Any, Any]):
    """The head of a plan. It keeps alive all that the plan's words point to."""

    kept: list[Any]

    def address_of(self, thing: Any) -> int:
        self.kept.append(thing)
        return id(thing)

    def optional(self, thing: Any) -> int:
        return 0 if thing is None else self.address_of(thing)

    def words(self, values: Any) -> int:
        self.kept.append(np.array(values, np.int64))
        return int(self.kept[-1].ctypes.data)


def _kind(parameter: Parameter, is_checked: bool) -> tuple[int, type]:
    """How an argument or a result is held, and the type that it has for that."""
    if parameter.kind != "scalar" or is_checked:
        return Kind.ARRAY, np.ndarray
    return _NUMBERS[parameter.dtype] if parameter.weak else (Kind.SCALAR, parameter.dtype.type)


def _object(plan: CallTable, expected: Expected) -> list[int]:
    same, apart, parts = expected.same_as, expected.apart_from, expected.parts
    fields = {
        Object.KIND: Kind.UNUSED if parts is None else Kind.CONTAINER,
        Object.TYPE: plan.optional(expected.class_),
        Object.HAS_RULES: (expected.test, same, apart) != (None, None, None),
        Object.KNOWN: plan.address_of(expected.known[0]) if expected.known else 0,
        Object.TEST: plan.optional(expected.test),
        Object.SAME: -1 if same is None else same,
        Object.APART: -1 if apart is None else apart,
        Object.OPENER: plan.optional(expected.opener),
        Object.PARTS: plan.words(parts) if parts else 0,
        Object.COUNT: len(parts or ()),
    }
    return [fields.get(field, 0) for field in Object]


def _objects(plan: CallTable, signature: Signature, request: Shortcut, is_checked: bool) -> int:
    records = [_object(plan, expected) for expected in request.objects]
    names, seen = signature.size_names, set()
    for number, slot in sorted((number, slot) for slot, number in enumerate(request.passed)):
        parameter, record, dims = signature.parameters[slot], records[number], []
        for size in parameter.shape:
            dims.append(
                size if isinstance(size, int) else -1 - 2 * names.index(size) - (size in seen)
            )
            seen.add(size)
        kind, type_ = _kind(parameter, is_checked)
        record[Object.KIND], record[Object.TYPE] = kind, plan.address_of(type_)
        record[Object.SLOT], record[Object.DESCR] = slot, plan.address_of(parameter.dtype)
        record[Object.RANK], record[Object.DIMS] = len(dims), plan.words(dims)
        record[Object.FLAGS] = _ALIGNED | WRITEABLE * parameter.written
        if parameter.strides:  # each is a number of elements, and the size that it is if not -1
            steps = [
                (x, -1) if isinstance(x, int) else (0, names.index(x)) for x in parameter.strides
            ]
            record[Object.STRIDES] = plan.words(steps)
        else:
            record[Object.FLAGS] |= _CONTIGUOUS
        record[Object.ITEMSIZE] = parameter.dtype.itemsize
        record[Object.IS_USED] = parameter.is_used
    return plan.words(records)


def make(
    functions: tuple[int, int],
    signature: Signature,
    constants: Sequence[Any],
    request: Shortcut,
    fail: Callable[[bytes], Any],
    is_checked: bool,
    is_brief: bool,
) -> CallTable:
    """The plan for an entry point and its shape function. `fail` raises from an error record.

    If `is_checked`, the arguments come from the call boundary, and they and the results are all
    arrays. If `is_brief`, the kernel takes too little time to release the GIL for.
    """
    plan, recipe = np.zeros(len(Head), np.int64).view(CallTable), request.recipe
    plan.kept = [constants]
    table = [*[0] * len(signature.parameters), *(array.ctypes.data for array in constants)]
    results = [
        (_kind(x, is_checked)[0], 0, plan.address_of(x.dtype), len(x.shape))
        if x.tied is None
        else (Kind.TIED, request.passed[x.tied], 0, 0)
        for x in signature.results
    ]

    def operand(ref: Ref) -> int:
        if ref.source == "constant":
            return plan.address_of(recipe.constants[ref.number])
        if ref.source == "input":
            return -1 - request.inputs[ref.number]
        return -1 - len(request.objects) - len(results) * (ref.source == "step") - ref.number

    steps = [
        (0 if f is pack else plan.address_of(f), plan.words(list(map(operand, refs))), len(refs))
        for f, refs in recipe.steps
    ]
    head = {
        Head.ENTRY: functions[0],
        Head.SHAPES: functions[1],
        Head.ARGUMENTS: plan.words(request.arguments),
        Head.COUNT: len(request.arguments) - len(request.keywords),
        Head.KEYWORDS: plan.optional(request.keywords or None),
        Head.OBJECTS: _objects(plan, signature, request, is_checked),
        Head.OBJECT_COUNT: len(request.objects),
        Head.RESULTS: plan.words(results),
        Head.RESULT_COUNT: len(results),
        Head.STEPS: plan.words(steps),
        Head.STEP_COUNT: len(steps),
        Head.TABLE: plan.words(table),
        Head.SLOTS: len(table),
        Head.SIZES: len(signature.size_names),
        Head.RANKS: sum(len(result.shape) for result in signature.results),
        Head.OPERANDS: max((count for _, _, count in steps), default=0),
        Head.CHECKS_OVERLAP: not is_checked and any(x.written for x in signature.parameters),
        Head.KEEPS_GIL: is_brief,
        Head.ANSWER: operand(recipe.answer),
        Head.TRUE: plan.address_of(True),
        Head.FAIL: plan.address_of(fail),
        Head.OTHERWISE: plan.address_of(request.otherwise),
    }
    plan[list(head)] = list(head.values())
    return plan


@functools.cache
def _method(launch: int) -> tuple[Any, Any]:
    """CPython's PyMethodDef for the launcher, and the name that it points to."""
    name = ctypes.c_char_p(b"launch")
    fields = (ctypes.cast(name, ctypes.c_void_p), launch, _METH_FASTCALL | _METH_KEYWORDS, None)
    return (ctypes.c_void_p * 4)(*fields), name


def bind(launch: int, plan: CallTable) -> Callable[..., Any]:
    """A built-in function that runs the launcher at the address `launch` on `plan`."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(_method(launch)[0], plan, None)
