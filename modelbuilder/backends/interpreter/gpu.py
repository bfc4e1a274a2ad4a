"""GPU kernels. A workgroup's threads take turns, each running until its next barrier."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from ...errors import BackendError, ModelBuilderError, UnsupportedError
from ...ir import gpu, mlir
from ...ir.gpu import Triple
from ...ir.signature import Signature
from .machine import Machine, rule

# Yields each barrier that it reaches, and returns the operands of the block's terminator.
Paused = Generator[mlir.Operation, None, list[Any]]


def launch(
    kernel: mlir.Operation,
    signature: Signature,
    machine: Machine,
    arguments: Sequence[Any],
    workgroups: Triple,
) -> list[Any]:
    pairs = zip(map(machine.signless, arguments), signature.parameters, strict=True)
    values = [x[()] if parameter.kind == "scalar" else x for x, parameter in pairs]
    run_grid(kernel, machine, values, workgroups)
    return []


def run_grid(
    kernel: mlir.Operation, machine: Machine, values: Sequence[Any], workgroups: Triple
) -> None:
    """Runs every workgroup, one after the other."""
    with np.errstate(all="ignore"), kernel.context:
        grid = Grid(kernel, machine, workgroups)
        for block in _points(workgroups):
            grid.run_workgroup(block, values)


def _points(sizes: Triple) -> Iterator[Triple]:
    """Every position, with x changing fastest."""
    return (point[::-1] for point in itertools.product(*map(range, sizes[::-1])))


class Grid(Machine):
    """A machine that switches between threads by switching its table of values."""

    def __init__(self, kernel: mlir.Operation, settings: Machine, workgroups: Triple) -> None:
        super().__init__(settings.custom_rules, settings.symbols)
        self.tables = settings.tables
        self._body = mlir.body(kernel)
        self.places = {"gpu.block_dim": gpu.workgroup_size(kernel), "gpu.grid_dim": workgroups}
        self._pausing = {op for op in mlir.walk(kernel) if gpu.has_barrier(op)}
        self._stretches: dict[mlir.Block, list[tuple[list[Any], mlir.Operation]]] = {}
        self._shared: dict[mlir.Operation, Any] = {}

    def _step(self, op: mlir.Operation) -> Any:
        step = super()._step(op)
        if op.name != "memref.alloc" or not gpu.is_workgroup_memory(op.result.type):
            return step

        def allocate_once(*args: Any) -> Any:
            if op not in self._shared:
                self._shared[op] = step.rule(*args)
            return self._shared[op]

        return step._replace(rule=allocate_once)

    def run_workgroup(self, block: Triple, arguments: Sequence[Any]) -> None:
        self.places["gpu.block_id"], self._shared = block, {}
        threads: dict[Triple, tuple[Paused, dict[mlir.Value, Any]]] = {
            thread: (self._walk(self._body, arguments), {})
            for thread in _points(self.places["gpu.block_dim"])
        }
        while True:
            reached: dict[mlir.Operation | None, Triple] = {}
            for thread, (progress, values) in threads.items():
                self.places["gpu.thread_id"], self.values = thread, values
                try:
                    reached.setdefault(next(progress, None), thread)
                except ModelBuilderError as error:
                    raise gpu.in_thread(error, thread, block) from None
            if len(reached) > 1:
                barrier = next(op for op in reached if op is not None)
                absent = next(thread for op, thread in reached.items() if op is not barrier)
                raise BackendError(
                    f"thread {reached[barrier]} of workgroup {block} waits at a barrier"
                    f" that thread {absent} does not reach",
                    fix="Keep barriers out of conditions and loops that differ between threads.",
                    where=mlir.where(barrier),
                )
            if None in reached:
                return

    def _split(self, block: mlir.Block) -> list[tuple[list[Any], mlir.Operation]]:
        """The block as runs of plain steps, each ended by an op that may pause, or by its end."""
        *ops, end = mlir.operations(block)
        if len(end.successors):
            raise UnsupportedError(f"{end.name} is not supported", where=mlir.where(end))
        stretches = []
        steps: list[Any] = []
        for op in ops:
            if op in self._pausing:
                stretches.append((steps, op))
                steps = []
            else:
                steps.append(self._step(op))
        return [*stretches, (steps, end)]

    def _walk(self, block: mlir.Block, arguments: Sequence[Any] = ()) -> Paused:
        """`run`, for a block that may hold barriers."""
        if block not in self._stretches:
            self._stretches[block] = self._split(block)
        self.values.update(zip(block.arguments, arguments, strict=True))
        for steps, op in self._stretches[block]:
            self._perform(steps)
            operands = [self.values[operand] for operand in op.operands]
            if op in self._pausing:
                results = yield from self._pause_in(op, operands)
                self.values.update(zip(op.results, results, strict=True))
        return operands

    def _pause_in(self, op: mlir.Operation, operands: list[Any]) -> Paused:
        if op.name == "gpu.barrier":
            yield op
            return []
        if op.name == "scf.if":
            blocks = op.regions[0 if operands[0] else 1].blocks
            return (yield from self._walk(blocks[0])) if len(blocks) else []
        if op.name == "scf.for":
            start, stop, step, *carried = operands
            for counter in range(start, stop, step):
                carried = yield from self._walk(
                    mlir.body(op), [start.dtype.type(counter), *carried]
                )
            return carried
        while op.name == "scf.while":
            goes_on, *passed = yield from self._walk(mlir.body(op), operands)
            if not goes_on:
                return passed
            operands = yield from self._walk(mlir.body(op, 1), passed)
        raise UnsupportedError(f"{op.name} cannot hold a barrier", where=mlir.where(op))


@rule("gpu.thread_id", "gpu.block_id", "gpu.block_dim", "gpu.grid_dim")
def _place(machine: Machine, op: mlir.Operation) -> list[Any]:
    if not isinstance(machine, Grid):
        raise UnsupportedError(f"{op.name} is outside a GPU kernel", where=mlir.where(op))
    return [np.int64(machine.places[op.name][machine.once(op, gpu.axis_of)])]
