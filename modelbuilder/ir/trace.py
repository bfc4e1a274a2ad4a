"""The trace in progress on this thread, and the function that appends ops to it."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ..errors import TraceError, user_line
from . import interrupts, mlir
from .mlir import ir

MAX_OPS = 50_000

Note = TypeVar("Note")
Origin = Literal["constant", "argument", "data"]

clock = itertools.count()  # gives serial numbers, which tell what was made before what


class TooLongError(TraceError):
    pass


@dataclass(eq=False)
class Region:
    """A function body, loop or condition. Its values are usable while it is open."""

    kind: str
    parent: "Region | None" = None
    op: mlir.Operation | None = None
    name: str = ""  # for errors
    open: bool = True
    serial: int = field(default_factory=clock.__next__)
    on_close: list[Callable[[], None]] = field(default_factory=list)
    last_if: tuple[mlir.Value, int] | None = None  # its condition, and the op count at its end

    def __post_init__(self) -> None:
        self.name = self.name or self.kind

    def inside(self, outer: "Region") -> list["Region"]:
        """The regions from just inside `outer` down to this one."""
        return [] if self is outer or not self.parent else [*self.parent.inside(outer), self]

    def is_parallel_to(self, outer: "Region") -> bool:
        """Whether several threads may be in this region while one is in `outer`."""
        return any(region.kind == "mb.prange" for region in self.inside(outer))


class Journal:
    """How to undo the tracer's changes to its own state, while a part of the trace is on trial."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, Callable[[], object]]] = []
        self._depth = 0

    def add(self, undo: Callable[[], object], serial: int) -> None:
        if self._depth:
            self._entries.append((serial, undo))

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        first, since = len(self._entries), next(clock)
        self._depth += 1
        try:
            yield
        except Exception:
            recent = self._entries[first:]
            self._entries[first:] = [entry for entry in recent if entry[0] < since]
            for serial, undo in reversed(recent):
                if serial > since:
                    undo()
            raise
        finally:
            self._depth -= 1


@dataclass(eq=False)
class Trace:
    """The state of one function while Python builds it."""

    function: mlir.Operation
    symbols: Any  # the module's symbol table
    bounds_check: bool = True
    # Computes a value now, or gives None if it depends on the data.
    evaluate: Callable[[mlir.Value], Any] = lambda value: None
    # What a value depends on. Unlike `evaluate`, asking does not specialise the kernel.
    origin: Callable[[mlir.Value], Origin] = lambda value: "data"
    unroll_limit: float = 0  # see dsl/flow/attempts.py
    has_dynamic_sizes: bool = False  # a size that a number argument gives stays a run-time value
    root: Region = field(default_factory=lambda: Region("function"))
    op_count: int = 0
    marks: list[Any] = field(default_factory=list)  # the calls that have their own derivative
    has_returned: bool = False
    has_guessed: bool = False  # it has left to run time something that Python could have done
    unrolled_for: Exception | None = None  # why the latest loop could not be a real one
    journal: Journal = field(default_factory=Journal)
    fault: TraceError | None = None  # found where raising is impossible; the next op raises it

    def __post_init__(self) -> None:
        self.region = self.root
        self._notes: dict[type, Any] = {}
        self._discarded: list[mlir.Module] = []

    def note(self, class_: type[Note]) -> Note:
        """This trace's own instance of `class_`, in which a part of the tracer keeps its state."""
        if class_ not in self._notes:
            self._notes[class_] = class_()
        return self._notes[class_]

    def share(self, note: object) -> None:
        """Takes over a note of another trace."""
        self._notes[type(note)] = note

    def discard(self, ops: Sequence[mlir.Operation]) -> None:
        """Moves ops to a module of their own. Tables and tracebacks still refer to them."""
        self._discarded.append(module := ir.Module.create())
        for op in ops:
            module.body.append(op)
        moved = list(mlir.walk(module.operation))
        outside = dict.fromkeys(mlir.free_values(module.operation))
        with ir.InsertionPoint.at_block_begin(module.body):
            severed = {x: ir.Operation.create("mb.outside", [x.type]).result for x in outside}
        for op in moved:
            for number, operand in enumerate(op.operands):
                if operand in severed:
                    op.operands[number] = severed[operand]


class _Active(threading.local):
    trace: Trace | None = None


_active = _Active()


def is_tracing() -> bool:
    return _active.trace is not None


def current() -> Trace:
    if _active.trace is None:
        raise TraceError(
            "this only works while a function is being traced",
            fix="Use it inside a function decorated with @mb.kernel, or in `with b.scope(f)`. "
            "A traced value is of no use after its kernel: return it.",
        )
    return _active.trace


@contextmanager
def activated(trace: Trace | None) -> Iterator[None]:
    """Makes `trace` current. Back ends pass None, and so emit ops outside any trace."""
    previous, _active.trace = _active.trace, trace
    try:
        yield
    finally:
        _active.trace = previous


@contextmanager
def nested(kind: str, op: mlir.Operation | None, name: str = "") -> Iterator[Region]:
    """Opens a region for the body of `op`. It must close with the insertion point after `op`."""
    trace = current()
    parent = trace.region
    region = trace.region = Region(kind, parent, op, name)
    try:
        yield region
    finally:
        region.open, trace.region = False, parent
    for action in region.on_close:
        action()


@contextmanager
def revisited(region: Region, before: mlir.Operation | None) -> Iterator[None]:
    """Goes back to emit ops before one in `region`. Arrays that have changed since are unsafe."""
    trace = current()
    previous, closed = trace.region, [r for r in region.inside(trace.root) if not r.open]
    trace.region = region
    for opened in closed:
        opened.open = True
    try:
        with ir.InsertionPoint(before) if before else nullcontext():
            yield
    finally:
        trace.region = previous
        for opened in closed:
            opened.open = False


def on_discard(undo: Callable[[], object], region: Region | None = None) -> None:
    """Calls `undo` if what is traced now is thrown away, or with a `region`, if all that is."""
    current().journal.add(undo, region.serial if region else next(clock))


def require_visible(region: Region) -> None:
    """Refuses a value made in a region that has ended, or in another trace."""
    trace, root = _active.trace, region
    while root.parent:
        root = root.parent
    if trace is None or root is not trace.root:
        raise TraceError(
            "a traced value was used outside the function that made it",
            fix="Return it from the kernel, or pass it as an argument.",
        )
    if not region.open:
        raise TraceError(
            f"a value made inside {region.name} was used after it",
            fix="Assign it to a local variable, or to the .value of an mb.var made beforehand.",
        )


def create(
    name: str,
    operands: Sequence[Any] = (),
    results: Sequence[mlir.Type] = (),
    regions: int = 0,
    /,
    **attributes: Any,
) -> mlir.Operation:
    """Appends an op at the insertion point, located at the user's line.

    If any operand is a list, the op has operand segments: one for each entry of `operands`.
    Attributes may be plain Python values, and None leaves one out.
    """
    interrupts.deliver()
    attrs = attributes and {k: to_attribute(x) for k, x in attributes.items() if x is not None}
    if list in map(type, operands):
        groups = [group if isinstance(group, list) else [group] for group in operands]
        attrs["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(group) for group in groups])
        operands = [operand for group in groups for operand in group]
    location = None
    if trace := _active.trace:
        _count_op(trace)
        location = ir.Location.file(*user_line(), 0)
    made = ir.Operation.create(name, results, operands, attrs, None, regions, location)
    return made.operation


def emit(name: str, operands: Sequence[Any], result: mlir.Type, /, **attributes: Any) -> mlir.Value:
    """`create` for an op with one result, which it returns."""
    return create(name, operands, [result], **attributes).result


def to_attribute(value: Any) -> Any:
    if isinstance(value, ir.Attribute):
        return value
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, list | tuple):
        return ir.ArrayAttr.get([to_attribute(item) for item in value])
    if isinstance(value, dict):
        return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items()})
    if isinstance(value, ir.AffineMap):
        return ir.AffineMapAttr.get(value)
    return ir.TypeAttr.get(value) if isinstance(value, ir.Type) else value


@contextmanager
def new_block(
    op: mlir.Operation, types: Sequence[mlir.Type] = (), region: int = 0
) -> Iterator[list[mlir.Value]]:
    """Adds a block to one of `op`'s regions, emits into it, and yields its arguments."""
    block = op.regions[region].blocks.append(*types, arg_locs=[op.location] * len(types))
    with ir.InsertionPoint(block):
        yield list(block.arguments)


def _count_op(trace: Trace) -> None:
    if trace.fault:
        raise trace.fault
    if trace.has_returned:
        raise TraceError("nothing can follow the function's return")
    trace.op_count += 1
    if trace.op_count > MAX_OPS:
        cause = trace.unrolled_for
        raise TooLongError(
            f"the trace has grown past {MAX_OPS:,} operations, because Python's loops unroll",
            fix=f"A loop could not be a real one: {cause}" if cause else "Loop with mb.range.",
        )
