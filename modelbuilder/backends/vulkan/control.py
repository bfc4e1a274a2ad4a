"""Rules for loops, conditions, checks, and the ops of the gpu dialect."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import error_class
from ...ir import dtypes, gpu, mlir, scf
from ...ir.dtypes import BOOL, I64
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.trace import create, new_block
from .memory import Memory
from .thread import Thread, rule


def _variables(thread: Thread, values: Sequence[mlir.Value]) -> list[Memory]:
    """Somewhere to keep each of the values that a loop or a condition carries."""
    return [thread.variable(dtypes.dtype_of(x.type)) for x in values]


def _write_all(variables: Sequence[Memory], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.store(0, value)


def _read_all(variables: Sequence[Memory]) -> list[Any]:
    return [variable.load() for variable in variables]


@contextmanager
def _loop(thread: Thread, op: mlir.Operation, start: Reg, stop: Reg, step: Reg) -> Iterator[Reg]:
    source = mlir.producer(stop.value)
    if thread.failures.checks and not (source and source.name == "arith.constant"):
        stop = _has_failed(thread, op).select(start, stop)  # or the bound may be any garbage
    loop = create("scf.for", [start.value, stop.value, step.value], [], 1)
    with new_block(loop, [start.value.type]) as (counter,):
        yield Reg(counter)
        create("scf.yield")


def _has_failed(thread: Thread, loop: mlir.Operation) -> Reg:
    """Whether to abandon `loop`. If it holds a barrier, the whole workgroup has to agree."""
    if not gpu.has_barrier(loop):
        return thread.failures.has_failed()
    flag = thread.shared(1, BOOL, loop)
    flag.store(0, Reg.of(False, BOOL))
    _synchronize()
    with scf.when(thread.failures.has_failed()):
        flag.store(0, Reg.of(True, BOOL))
    _synchronize()
    anyone = flag.load() | thread.failures.has_failed()  # an idle thread cannot read the flag
    _synchronize()
    return anyone


@rule("scf.for")
def _for(thread: Thread, op: mlir.Operation, start: Reg, stop: Reg, step: Reg, *state: Any) -> Any:
    _write_all(carried := _variables(thread, op.results), state)
    with _loop(thread, op, start, stop, step) as counter:
        _write_all(carried, thread.run(mlir.body(op), [counter, *_read_all(carried)]))
    return _read_all(carried)


@rule("scf.if")
def _if(thread: Thread, op: mlir.Operation, condition: Reg) -> list[Any]:
    results, branch = _variables(thread, op.results), create("scf.if", [condition.value], [], 2)
    for number, region in enumerate(op.regions):
        for block in region.blocks:
            with new_block(branch, region=number):
                _write_all(results, thread.run(block))
                create("scf.yield")
    return _read_all(results)


@rule("scf.while")
def _while(thread: Thread, op: mlir.Operation, *state: Any) -> list[Any]:
    carried, passed = _variables(thread, op.operands), _variables(thread, op.results)
    _write_all(carried, state)

    def condition() -> Reg:
        goes_on, *values = thread.run(mlir.body(op), _read_all(carried))
        _write_all(passed, values)
        return goes_on & ~_has_failed(thread, op)

    with scf.while_loop(condition):
        _write_all(carried, thread.run(mlir.body(op, 1), _read_all(passed)))
    return _read_all(passed)


@rule("mb.check")
def _check(thread: Thread, op: mlir.Operation, ok: Reg, *values: Reg) -> list[Any]:
    error = error_class(mlir.attribute(op, "error"))
    thread.failures.check(ok, values, error, mlir.attribute(op, "message"), op)
    return []


@rule("gpu.thread_id", "gpu.block_id", "gpu.grid_dim")
def _place(thread: Thread, op: mlir.Operation) -> list[Any]:
    return [Reg(gpu.read(op.name.removeprefix("gpu."), gpu.AXES[gpu.axis_of(op)])).cast(I64)]


@rule("gpu.barrier")
def _barrier(thread: Thread, op: mlir.Operation) -> list[Any]:
    thread.failures.flush()  # before this thread's garbage can make another one fail
    _synchronize()
    return []


def _synchronize() -> None:
    # MLIR's own conversion of gpu.barrier orders workgroup memory only, and not the arguments.
    scope = ir.Attribute.parse("#spirv.scope<Workgroup>")
    order = "#spirv.memory_semantics<AcquireRelease|UniformMemory|WorkgroupMemory>"
    scopes = {"execution_scope": scope, "memory_scope": scope}
    create("spirv.ControlBarrier", memory_semantics=ir.Attribute.parse(order), **scopes)
