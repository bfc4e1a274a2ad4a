"""The native module under construction: its functions, its C calls and its failure sites."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ...fusion.indices import to_i64 as to_i64
from ...ir import dtypes, mlir
from ...ir.dtypes import DType
from ...ir.mlir import ir
from ...ir.symbolic import Poly
from ...ir.trace import create, new_block, to_attribute
from ..protocol import CompilationOptions
from .target import MAX_THREADS, Schedule, Target

FAIL = "mb_fail"  # after lowering to branches, a call to this is made to return


@dataclass
class Frame:
    """One function being emitted."""

    op: mlir.Operation
    serial: bool = False  # it runs inside a parallel loop, so it starts none of its own
    is_recursive: bool = False
    stack_bytes: int = 0
    error: Any = None  # where a failure is recorded
    allocations: Any = None  # the head of the list of what it has to free
    # Of an entry point: where its hidden arguments begin, and those that it has loaded.
    parameter_count: int = 0
    constants: dict[Any, Any] = field(default_factory=dict)


@dataclass
class Unit:
    target: Target
    schedule: Schedule = field(default_factory=Schedule)
    options: CompilationOptions = field(default_factory=CompilationOptions)
    sites: list[dict[str, Any]] = field(default_factory=list)  # of failures and prints
    hidden: list[Any] = field(default_factory=list)  # constants that are passed as arguments
    imports: list[str] = field(default_factory=list)  # the module's declarations that it calls
    libraries: set[str] = field(default_factory=set)  # parts of the runtime that it calls
    most_threads: int = MAX_THREADS  # that the libraries which it calls can take at once
    polls: bool = True  # whether its loops ask if they should stop
    has_scalar_loops: bool = False  # which LLVM should try to vectorise
    passthrough: list[Any] = field(default_factory=list)  # LLVM attributes for new functions

    def __post_init__(self) -> None:
        self.module = ir.Module.create()
        mlir.load_dialects(self.module.context, "llvm")
        self.frames: list[Frame] = []
        self.finished: list[Frame] = []
        self.bases: set[mlir.Value] = set()  # pointers to allocations that overlap no other
        self.names: set[str] = set()

    @property
    def vector_bytes(self) -> int:
        width = self.schedule.vector_width
        return width // 8 if width else self.target.vector_bytes

    @property
    def threads(self) -> int:
        return self.schedule.threads or self.target.cores


class _Active(threading.local):
    unit: Unit


_active = _Active()


def current() -> Unit:
    return _active.unit


def frame() -> Frame:
    return _active.unit.frames[-1]


@contextmanager
def building(unit: Unit) -> Iterator[Unit]:
    previous, _active.unit = getattr(_active, "unit", unit), unit
    try:
        yield unit
    finally:
        _active.unit = previous


def pointer_type() -> mlir.Type:
    return ir.Type.parse("!llvm.ptr")


def native_type(of: DType | type | None) -> mlir.Type | None:
    """The type for a dtype, or for the class Pointer."""
    return (
        None if of is None else pointer_type() if isinstance(of, type) else dtypes.element_type(of)
    )


def function_type(result: mlir.Type | None, arguments: Sequence[mlir.Type]) -> mlir.Type:
    return ir.Type.parse(f"!llvm.func<{result or 'void'} ({', '.join(map(str, arguments))})>")


def value_of(x: Any) -> mlir.Value:
    """The MLIR value of a register, a pointer, or an index, which is passed as an i64."""
    return to_i64(x).value if isinstance(x, int | Poly) else x.value


def declare(
    name: str, result: mlir.Type | None, arguments: Sequence[mlir.Type], **attributes: Any
) -> mlir.Operation:
    unit = current()
    unit.names.add(name)
    with ir.InsertionPoint(unit.module.body):
        type_ = function_type(result, arguments)
        # Without this attribute, IREE's conversion would turn calls into imports of its runtime.
        attributes["hal.import.static"] = ir.UnitAttr.get()
        return create("llvm.func", [], [], 1, sym_name=name, function_type=type_, **attributes)


@contextmanager
def function(
    name: str, result: mlir.Type | None, arguments: Sequence[mlir.Type], *, internal: bool = False,
    attributes: Sequence[Any] = (),
) -> Iterator[list[mlir.Value]]:  # fmt: skip
    """Defines a function, and yields its arguments. The body ends with `ret`."""
    unit = current()
    linkage = ir.Attribute.parse("#llvm.linkage<internal>") if internal else None
    passthrough = ["nounwind", *unit.passthrough, *attributes]
    op = declare(name, result, arguments, linkage=linkage, passthrough=passthrough)
    unit.frames.append(Frame(op))
    try:
        with new_block(op, arguments) as values:
            yield values
    finally:
        unit.finished.append(unit.frames.pop())


def ret(*results: Any) -> None:
    create("llvm.return", [value_of(result) for result in results])


def call_values(
    callee: str | mlir.Value, operands: Sequence[mlir.Value], result: mlir.Type | None
) -> Any:
    """Calls a pointer, or a function by name, which is declared if it is new."""
    attributes: dict[str, Any] = {"op_bundle_sizes": ir.DenseI32ArrayAttr.get([])}
    if isinstance(callee, str):
        if callee not in current().names:
            declare(callee, result, [operand.type for operand in operands])
        attributes["callee"] = ir.FlatSymbolRefAttr.get(callee)
    else:
        operands = [callee, *operands]
    op = create("llvm.call", [list(operands), []], [result] if result else [], **attributes)
    return op.result if result else None


def set_attribute(op: mlir.Operation, name: str, value: Any) -> None:
    op.attributes[name] = to_attribute(value)
