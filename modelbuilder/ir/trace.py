"""The trace in progress on this thread, and the function that appends ops to it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..errors import TraceError, user_line
from . import mlir
from .mlir import ir

MAX_OPS = 50_000


@dataclass(eq=False)
class Region:
    """A function body, loop or condition. Its values are usable while it is open."""

    kind: str
    parent: "Region | None" = None
    op: mlir.Operation | None = None
    open: bool = True
    on_close: list[Callable[[], None]] = field(default_factory=list)
    last_if: tuple[mlir.Value, int] | None = None  # its condition, and the op count at its end

    def inside(self, outer: "Region") -> list["Region"]:
        """The regions from just inside `outer` down to this one."""
        return [] if self is outer or not self.parent else [*self.parent.inside(outer), self]

    def is_parallel_to(self, outer: "Region") -> bool:
        """Whether several threads may be in this region while one is in `outer`."""
        return any(region.kind == "mb.prange" for region in self.inside(outer))


@dataclass(eq=False)
class Trace:
    """The state of one function while Python builds it."""

    function: mlir.Operation
    symbols: Any  # the module's symbol table
    bounds_check: bool = True
    # Computes a value now, or gives None if it depends on the data.
    evaluate: Callable[[mlir.Value], Any] = lambda value: None
    root: Region = field(default_factory=lambda: Region("function"))
    op_count: int = 0
    marks: list[Any] = field(default_factory=list)  # the calls that have their own derivative
    has_returned: bool = False
    fault: TraceError | None = None  # found where raising is impossible; the next op raises it

    def __post_init__(self) -> None:
        self.region = self.root


class _Active(threading.local):
    trace: Trace | None = None


_active = _Active()


def is_tracing() -> bool:
    return _active.trace is not None


def current() -> Trace:
    if _active.trace is None:
        raise TraceError(
            "this only works while a function is being traced",
            fix="Use it inside a function decorated with @mb.kernel, or in `with b.scope(f)`.",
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
def nested(kind: str, op: mlir.Operation | None) -> Iterator[Region]:
    """Opens a region for the body of `op`. It must close with the insertion point after `op`."""
    trace = current()
    parent = trace.region
    region = trace.region = Region(kind, parent, op)
    try:
        yield region
    finally:
        region.open, trace.region = False, parent
    for action in region.on_close:
        action()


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
            f"a value made inside {region.kind} was used after it",
            fix="Make an mb.var beforehand, and assign to its .value inside.",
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
    attrs = {key: to_attribute(value) for key, value in attributes.items() if value is not None}
    if any(isinstance(operand, list) for operand in operands):
        groups = [group if isinstance(group, list) else [group] for group in operands]
        attrs["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(group) for group in groups])
        operands = [operand for group in groups for operand in group]
    location = None
    if trace := _active.trace:
        _count_op(trace)
        location = ir.Location.file(*user_line(), 0)
    made = ir.Operation.create(name, results, operands, attrs, None, regions, loc=location)
    return made.operation


def emit(name: str, operands: Sequence[Any], result: mlir.Type, /, **attributes: Any) -> mlir.Value:
    """`create` for an op with one result, which it returns."""
    return create(name, operands, [result], **attributes).result


def to_attribute(value: Any) -> Any:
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
        raise TraceError(
            f"the trace has grown past {MAX_OPS:,} operations, because Python's loops unroll",
            fix="Write the long loop with mb.range instead of range.",
        )
