"""A function that calls itself from inside a region becomes a function of the module.

There is one for each kind of arguments. Its result's type is found as a loop's are: a first trace
follows only the paths that end without another call, and more traces follow until nothing widens.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from ...errors import UnsupportedError
from ...ir import dtypes, mlir, routines, structured, symbolic, trace
from ...ir.dtypes import DType
from ...ir.mlir import DYNAMIC, ir
from ...ir.registers import Reg
from ...ir.symbolic import Symbol
from ..core import operands
from ..core.cells import Cell
from ..core.values import Array, Scalar, Tensor
from ..core.views import View
from . import attempts, branches, carriers, joins, raising
from .carriers import Carrier, Held, Planner
from .joins import Variable
from .numbers import is_number

MAX_DEPTH = 3000
_MOST_INLINED = 64  # levels, where only inlining can work
_SMALL = 4  # a first axis up to this size stays static


@dataclass(frozen=True)
class _Number:
    dtype: DType
    weak: bool


@dataclass(frozen=True)
class _Array:
    """It is passed as its cell's buffer, its start in that, and its dynamic sizes."""

    dtype: DType
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class _Tuple:
    class_: Any
    items: tuple[Hashable, ...]


@dataclass(frozen=True)
class _Constant:
    identity: Hashable
    value: Any = field(compare=False)


@dataclass
class _Routine:
    results: list[Held] = field(default_factory=list)  # one for each trace that has returned
    written: frozenset[int] = frozenset()  # among its arrays
    op: mlir.Operation | None = None


@dataclass
class _Calls:
    """Shared by a trace and those of its routines."""

    active: list[tuple[Hashable, trace.Region]] = field(default_factory=list)
    routines: dict[Hashable, _Routine] = field(default_factory=dict)
    inlined: dict[Hashable, Exception] = field(default_factory=dict)  # each with the reason
    depth: mlir.Value | None = None  # while a routine is being traced
    has_learnt: bool = False


def call(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a rewritten function."""
    state = trace.current()
    calls, key = state.note(_Calls), (function.__code__, *map(id, _cells(function)))
    outer = [region for other, region in calls.active if other == key]
    if outer and outer[-1] is not state.region:
        if state.unroll_limit == math.inf:
            calls.inlined.setdefault(key, trace.TooLongError("this recursion does not end"))
        if key not in calls.inlined:
            state.has_guessed = True
            try:
                with attempts.attempt(has_fallback=False):
                    return _call_routine(key, function, args, kwargs)
            except Exception as error:
                if calls.depth is not None:
                    raise
                calls.inlined[key] = error
        if len({*outer}) > _MOST_INLINED:
            raise calls.inlined[key]
    with _active(calls, key):
        return function(*args, **kwargs)


@contextmanager
def _active(calls: _Calls, key: Hashable) -> Iterator[None]:
    calls.active.append((key, trace.current().region))
    try:
        yield
    finally:
        calls.active.pop()


def _cells(function: FunctionType) -> list[Any]:
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [cell for name, cell in pairs if not name.startswith("_mb_")]


def _call_routine(key: Hashable, function: FunctionType, args: Any, kwargs: Any) -> Any:
    calls = trace.current().note(_Calls)
    bound = inspect.signature(function).bind(*args, **kwargs)
    captured = [Variable("", cell) for cell in _cells(function)]
    captured = [variable for variable in captured if operands.has_traced(variable.get())]
    numbers: list[mlir.Value] = []
    arrays: list[Array] = []
    given = (*bound.arguments.values(), *(variable.get() for variable in captured))
    kind = _flattened(given, numbers, arrays)
    routine = calls.routines.setdefault((key, *bound.arguments, kind), _Routine())
    types = [ir.IndexType.get(), *(x.type for x in numbers), *(_flat_type(x.dtype) for x in arrays)]

    def body(values: Sequence[Any]) -> Any:
        restore = joins.saved(captured)
        try:
            for variable, value in zip(captured, values[len(bound.arguments) :], strict=True):
                variable.set(value)
            bound.arguments.update(zip(bound.arguments, values, strict=False))
            with _active(calls, key):
                return function(*bound.args, **bound.kwargs)
        finally:
            restore()

    while routine.op is None:
        is_outermost, known = calls.depth is None, [x for x in calls.routines.values() if x.op]
        calls.has_learnt &= not is_outermost
        try:
            _define(routine, kind, types, len(arrays), body)
        except Exception:
            calls.has_learnt = True
            raise
        finally:
            if is_outermost and calls.has_learnt:
                _forget([x for x in calls.routines.values() if all(x is not y for y in known)])
    depth = Reg.of(0, dtypes.I64).as_index() if calls.depth is None else calls.depth
    buffers = [_buffer(x, number in routine.written) for number, x in enumerate(arrays)]
    plan, name = _plan(routine), mlir.attribute(routine.op, "sym_name")
    declared = mlir.attribute(routine.op, "function_type").results
    results = routines.call_symbol(name, [depth, *numbers, *buffers], declared)
    if plan is None or len(_slots(plan)) != len(results) or calls.has_learnt:
        raise raising.Unreachable
    for slot, value in zip(_slots(plan), results, strict=True):
        slot.allocate()
        slot.store(Held(Scalar(Reg(value, slot.dtype))))
    return plan.load()


def _forget(unsettled: Sequence[_Routine]) -> None:
    trace.current().discard([routine.op for routine in unsettled if routine.op])
    for routine in unsettled:
        routine.op = None


def _flattened(value: Any, numbers: list[mlir.Value], arrays: list[Array]) -> Hashable:
    """The kind of `value`. What a call passes for it is appended to the lists."""
    if isinstance(value, tuple):
        return _Tuple(type(value), tuple(_flattened(item, numbers, arrays) for item in value))
    if isinstance(value, Array):
        array = (
            value if value._view.is_contiguous else value.copy()._imitating(value, "a strided view")
        )
        shape = tuple(
            size if isinstance(size, int) and (axis or size <= _SMALL) else None
            for axis, size in enumerate(array._shape)
        )
        sizes = (size for size, kept in zip(array._shape, shape, strict=True) if kept is None)
        numbers += map(symbolic.to_value, (array._view.origin, *sizes))
        arrays.append(array)
        return _Array(array.dtype, shape)
    if is_number(value) and not isinstance(value, bool):
        dtype = operands.result_type(value)
        numbers.append(operands.to_reg(value, dtype).value)
        return _Number(dtype, operands.is_weak(value))
    return _Constant(carriers.identity(value), value)


def _rebuilt(kind: Any, numbers: Iterator[mlir.Value], cells: Iterator[Cell]) -> Any:
    if isinstance(kind, _Tuple):
        items = [_rebuilt(item, numbers, cells) for item in kind.items]
        return getattr(kind.class_, "_make", kind.class_)(items)
    if isinstance(kind, _Array):
        start = Symbol(next(numbers), 0, None, role="size").poly
        shape = (
            Symbol(next(numbers), 0, None, role="size").poly if size is None else size
            for size in kind.shape
        )
        array = Tensor(next(cells), View.whole(tuple(shape), start))
        array._may_be_another = True
        return array
    return (
        Scalar(Reg(next(numbers), kind.dtype), kind.weak)
        if isinstance(kind, _Number)
        else kind.value
    )


def _flat_type(dtype: DType) -> mlir.Type:
    return ir.MemRefType.get([DYNAMIC], dtypes.element_type(dtype))


def _buffer(array: Array, write: bool) -> mlir.Value:
    cell = array._target() if write else array._cell
    memory, count = cell.reach(write), symbolic.product(cell.shape)
    cell.alias_of(array._view).use(write)
    if not cell.in_buffer:  # it was made in this very region
        memory = cell.value = routines.to_buffer(memory)
        del memory.owner.attributes["read_only"]
        trace.on_discard(lambda: setattr(cell, "value", memory.owner.operands[0]))
    box = structured.Box((0,), (symbolic.from_reg(symbolic.to_reg(count)),), (1,))
    return box.emit("memref.reinterpret_cast", [memory], _flat_type(array.dtype))


def _plan(routine: _Routine) -> Carrier | None:
    return (
        Planner(0, in_loop=True).plan(routine.results, is_moving=True) if routine.results else None
    )


def _slots(plan: Carrier | None) -> list[Any]:
    return list(plan.leaves()) if plan else []


def _define(
    routine: _Routine,
    kind: Hashable,
    types: Sequence[mlir.Type],
    count: int,
    body: Callable[..., Any],
) -> None:
    """Traces the routine once, with the result type that is known so far."""
    caller, plan = trace.current(), _plan(routine)
    calls, slots = caller.note(_Calls), _slots(plan)
    type_ = ir.FunctionType.get(list(types), [dtypes.element_type(slot.dtype) for slot in slots])
    with ir.InsertionPoint(mlir.body(caller.function.parent)):
        facts = {"sym_name": "recursive", "function_type": type_, "sym_visibility": "private"}
        op = routine.op = trace.create("func.func", [], [], 1, **facts)
    caller.symbols.insert(op)  # which makes its name unique
    state = trace.Trace(op, caller.symbols, caller.bounds_check, caller.evaluate, caller.origin)
    state.share(calls)
    outer = calls.depth
    with trace.activated(state), trace.new_block(op, types) as (depth, *values):
        cells = [
            _whole(buffer, dtype)
            for buffer, dtype in zip(values[len(values) - count :], _dtypes(kind), strict=True)
        ]
        calls.depth = (Reg(depth, dtypes.I64) + 1).value
        for slot in slots:
            slot.zeroed = True
            slot.allocate()

        def run() -> None:
            branches.branch(Scalar(Reg(depth, dtypes.I64) >= MAX_DEPTH), _too_deep, lambda: False)
            result.set(body(_rebuilt(kind, iter(values), iter(cells))))

        def keep() -> None:
            edge = joins.edge_here([result], 0)
            _require_numbers(edge.values[0])
            routine.results.append(edge.values[0])
            if _plan(routine) != _plan_before:
                calls.has_learnt = True
            elif plan:
                edge.store([plan])

        result = joins.variable("the result")
        _plan_before = _plan(routine)
        try:
            with trace.nested("recursion", op, "a function that calls itself"):
                joins.run_region(run, keep)
        finally:
            calls.depth = outer
        trace.create("func.return", [operands.to_reg(x.load(), x.dtype).value for x in slots])
    written = frozenset(number for number, cell in enumerate(cells) if cell.writes)
    calls.has_learnt |= not written <= routine.written
    routine.written |= written


def _dtypes(kind: Any) -> Iterator[DType]:
    if isinstance(kind, _Array):
        yield kind.dtype
    for item in getattr(kind, "items", ()):
        yield from _dtypes(item)


def _whole(buffer: mlir.Value, dtype: DType) -> Cell:
    length = trace.emit("memref.dim", [buffer, symbolic.to_value(0)], ir.IndexType.get())
    return Cell(buffer, (Symbol(length, 0, None, role="size").poly,), dtype)


def _too_deep() -> None:
    raise raising.raised(RecursionError(f"a kernel cannot recurse more than {MAX_DEPTH} deep"))


def _require_numbers(held: Held) -> None:
    if isinstance(held.source, Array | list):
        fix = "Write into an array that it is passed."
        raise UnsupportedError("a function that calls itself can return only numbers", fix=fix)
    for part in held.parts:
        _require_numbers(part)
