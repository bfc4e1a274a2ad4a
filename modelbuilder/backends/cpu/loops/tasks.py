"""What generated code asks of the runtime: parallel loops, heap memory, and failing.

A function that can fail returns an i32, which is 0 on success. On failure it has freed what it
allocated, and the error record holds the number of a site and that site's values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from ....errors import Where
from ....fusion.indices import byte_count, nest, unravel
from ....ir import dtypes, mlir, scf, symbolic
from ....ir.dtypes import I8, I32, I64, DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.routines import MAX_CHECK_VALUES
from ....ir.symbolic import Index, Shape, Symbol
from ....ir.trace import create, emit
from ...llvm import unit
from ...llvm.codegen import FAIL
from ...llvm.pointers import Pointer, call, stack, variable
from ...llvm.polls import SHARE
from ...llvm.unit import pointer_type, to_i64
from ..runtime.pool import MIN_PARALLEL_WORK

_STACK_ARRAY_BYTES, STACK_FRAME_BYTES = 8192, 65536
_ALREADY_RECORDED = -1
# For a function that its caller only wraps. If LLVM inlined it, it would optimise it twice.
APART = ("noinline",)


def optimise_twice() -> None:
    """Lets LLVM inline the current function after all."""
    function = unit.frame().op
    kept = [x for x in mlir.attribute(function, "passthrough") if x not in APART]
    unit.set_attribute(function, "passthrough", kept)


def _fail(site: int, values: Sequence[Any] = ()) -> None:
    frame, padding = unit.frame(), [0] * (MAX_CHECK_VALUES - len(values))
    call(FAIL, [frame.error, frame.allocations, site, *values, *padding])


def check(
    ok: Reg, error: str, message: str, values: Sequence[Any] = (), where: Where | None = None
) -> None:
    """Fails unless `ok`. `error` names a class in `dsl.errors`, and `values` fill `message`."""
    sites = unit.current().sites
    sites.append({"error": error, "message": message, "where": where})
    with scf.when(~ok):
        _fail(len(sites) - 1, values)


def pass_on(status: Reg) -> None:
    with scf.when(status.ne(0)):
        _fail(_ALREADY_RECORDED)


def end_basic_block() -> None:
    """A branch that is never taken, though LLVM cannot know: no allocation is at address 1."""
    pass_on(unit.frame().allocations.atomic_load().eq(1).cast(I32))


@dataclass(frozen=True)
class _Either(Pointer):
    """Memory that is on the stack if it has turned out to be small."""

    is_large: Reg | None = None


def is_repeated() -> bool:
    """Whether the insertion point is inside a loop."""
    op = ir.InsertionPoint.current.block.owner.operation
    while op.name == "scf.if":
        op = op.parent
    return op.name != "llvm.func"


def allocate(dtype: DType, shape: Shape) -> tuple[Pointer, bool]:
    """Uninitialised memory, and whether it has to be freed."""
    count, has_room = symbolic.product(shape), unit.frame().stack_bytes < STACK_FRAME_BYTES
    most, fits = symbolic.upper_bound(count), (_STACK_ARRAY_BYTES if has_room else 64)
    if most is not None and most * dtype.itemsize <= fits:
        return stack(dtype, max(most, 1)), False
    allocations = unit.frame().allocations
    if isinstance(count, int) or not has_room or not is_repeated():
        return on_heap(dtype, shape, allocations), True
    found, is_large = variable(stack(I8, fits)), byte_count(dtype, shape) > fits
    with scf.when(is_large):
        found[0] = on_heap(dtype, shape, allocations)
    pointer = _Either(found.follow().value, dtype, is_large)
    unit.current().bases.add(pointer.value)
    return pointer, True


def on_heap(dtype: DType, shape: Shape, allocations: Pointer) -> Pointer:
    """A new block in a function's list of `allocations`."""
    size = byte_count(dtype, shape)
    pointer = call("mb_allocate", [allocations, size], Pointer)
    check(pointer.address.ne(0), "AllocationError", "cannot allocate {} bytes", [size])
    unit.current().bases.add(pointer.value)
    return pointer.of(dtype)


def free(pointer: Pointer) -> None:
    is_large = getattr(pointer, "is_large", None)
    with nullcontext() if is_large is None else scf.when(is_large):
        call("mb_free", [pointer])


@contextmanager
def scratch(dtype: DType, *shape: Index) -> Iterator[Pointer]:
    pointer, is_on_heap = allocate(dtype, shape)
    yield pointer
    if is_on_heap:
        free(pointer)


def _capture(function: mlir.Operation) -> list[mlir.Value]:
    """Turns the outer values that `function` uses into further arguments, and returns them."""
    block, captured, replacements = mlir.body(function), [], {}
    for value in mlir.free_values(function):
        source = mlir.producer(value)
        if source is not None and source.name == "arith.constant":
            replacements[value] = source.clone(ir.InsertionPoint.at_block_begin(block)).result
        elif isinstance(value.type, ir.IndexType):
            captured.append(Reg(value).cast(I64).value)
            argument = block.add_argument(captured[-1].type, function.location)
            with ir.InsertionPoint.at_block_begin(block):
                replacements[value] = Reg(argument).as_index()
        else:
            captured.append(value)
            replacements[value] = block.add_argument(value.type, function.location)
    for value, replacement in replacements.items():
        for user, position in [(use.owner.operation, use.operand_number) for use in value.uses]:
            holder = user
            while holder.name != "llvm.func":
                holder = holder.parent
            if holder == function:
                user.operands[position] = replacement
    types, bases = [argument.type for argument in block.arguments], unit.current().bases
    unit.set_attribute(
        function, "function_type", unit.function_type(dtypes.element_type(I32), types)
    )
    # Telling LLVM that arrays are distinct lets it vectorise users' loops without checks.
    if all(value in bases for value in captured if value.type == pointer_type()):
        distinct = {"llvm.noalias": ir.UnitAttr.get()}
        facts = [distinct if value in bases else {} for value in captured]
        unit.set_attribute(function, "arg_attrs", [*[{}] * (len(types) - len(facts)), *facts])
    return captured


@contextmanager
def _body(
    name: str, count: int, serial: bool, attributes: Sequence[Any]
) -> Iterator[list[mlir.Value]]:
    """A function that can fail. It takes the error record, then `count` integers."""
    types = [pointer_type(), *[dtypes.element_type(I64)] * count]
    with unit.function(
        name, dtypes.element_type(I32), types, internal=True, attributes=attributes
    ) as arguments:
        frame = unit.frame()
        frame.serial, frame.error, frame.allocations = serial, Pointer(arguments[0]), variable(0)
        yield arguments[1:]
        unit.ret(Reg.of(0, I32))


@contextmanager
def outlined(
    attributes: Sequence[Any] = (), always: Callable[[], None] = lambda: None
) -> Iterator[list[mlir.Value]]:
    """Emits the block as a function of its own, and calls that. No value may leave it.

    `always` emits what has to happen afterwards, even if the block fails or is interrupted.
    Yields a list, which afterwards holds what was passed to the function.
    """
    name, caller = f"part_{len(unit.current().names)}", unit.frame()
    passed: list[mlir.Value] = []
    with _body(name, 0, caller.serial, attributes):
        function = unit.frame().op
        yield passed
    passed += _capture(function)
    status = call(name, [caller.error, *map(Pointer, passed)], I32)
    always()
    pass_on(status)


@contextmanager
def serially() -> Iterator[None]:
    """Keeps the loops in here from being shared among threads."""
    frame = unit.frame()
    was_serial, frame.serial = frame.serial, True
    yield
    frame.serial = was_serial


@contextmanager
def attempt() -> Iterator[Callable[[], None]]:
    """Emits the block as a function, and yields what emits a return from the middle of it."""
    name, caller, has_left = f"part_{len(unit.current().names)}", unit.frame(), variable(0)

    def leave() -> None:
        has_left[0] = 1
        _fail(_ALREADY_RECORDED)

    with _body(name, 0, True, ()):
        function = unit.frame().op
        yield leave
    status = call(name, [caller.error, *map(Pointer, _capture(function))], I32)
    pass_on(has_left[0].eq(0).select(status, 0))


def _most_threads() -> int:
    state = unit.current()
    return min(state.schedule.threads or state.most_threads, state.most_threads)


def thread_count() -> Reg:
    """How many threads a parallel loop here may use."""
    if unit.frame().serial:
        return to_i64(1)
    return call("mb_get_threads", [], I64).minimum(_most_threads())


def is_worth_threads(work: Index) -> bool:
    """Whether a loop of about `work` cycles here might be worth sharing out."""
    most = symbolic.upper_bound(work)
    alone = unit.frame().serial or unit.current().schedule.threads == 1
    return not alone and (most is None or most >= MIN_PARALLEL_WORK)


@contextmanager
def parallel(count: Index, work: Index, nests: bool = False) -> Iterator[tuple[Index, Index]]:
    """Shares `range(count)` among threads, and yields the start and stop of one share.

    `work` estimates the cycles that all of it takes. Small work stays on the calling thread.
    If it `nests`, loops inside may take the threads whenever this one has not.
    """
    if count == 1 or not is_worth_threads(work):
        yield 0, count
        return
    state, caller = unit.current(), unit.frame()
    name = f"{SHARE}{len(state.names)}"
    with _body(name, 2, not nests, APART) as (start, stop):
        function = unit.frame().op
        yield (
            Symbol(Reg(start).as_index(), 0, count).poly,
            Symbol(Reg(stop).as_index(), 0, count).poly,
        )
    captured = _capture(function)
    types = [pointer_type(), pointer_type(), *[dtypes.element_type(I64)] * 2]
    with unit.function(f"{name}_task", dtypes.element_type(I32), types, internal=True) as (
        slots,
        *passed,
    ):
        loaded = [
            emit("llvm.load", [(Pointer(slots) + i).value], x.type) for i, x in enumerate(captured)
        ]
        unit.ret(call(name, list(map(Pointer, [*passed, *loaded])), I32))
    is_large = None if isinstance(work, int) else to_i64(work) >= MIN_PARALLEL_WORK
    if is_large is not None:  # a short slice in an inner loop must not pay for a visit to the pool
        with scf.when(~is_large & (to_i64(count) > 0)):
            pass_on(call(name, [caller.error, 0, count, *map(Pointer, captured)], I32))
    with nullcontext() if is_large is None else scf.when(is_large):
        closure = stack(I64, max(len(captured), 1))
        for slot, value in enumerate(captured):
            create("llvm.store", [value, (closure + slot).value])
        job = [Pointer.to(f"{name}_task"), closure, caller.error, count]
        work = min(work, 2**62) if isinstance(work, int) else work
        pass_on(call("mb_parallel", [*job, work, _most_threads()], I32))


def shared_loops(extents: Shape) -> int:
    """How many outer loops to merge, so that there is enough to share out."""
    for count in range(1, len(extents)):
        total = symbolic.product(extents[:count])
        if isinstance(total, int) and total >= 16 * unit.current().threads:
            return count
    return len(extents)


@contextmanager
def grid(extents: Shape, work: Index) -> Iterator[list[Index]]:
    """`nest`, with the outer loops shared among threads if `work` cycles make that worthwhile."""
    count = shared_loops(extents) if is_worth_threads(work) else 0
    total = symbolic.product(extents[:count])
    if total == 1:
        with nest(extents) as indices:
            yield indices
        return
    with parallel(total, work) as span, scf.loop(*span) as position, nest(extents[count:]) as inner:
        yield [*unravel(position, extents[:count]), *inner]
