"""Splits a function into kernels.

Array ops on large arrays are fused into kernels with a grid. Each run of other ops becomes a
kernel with none, unless its arrays are too large for that. Between kernels, arrays are in the TPU's
main memory, where reshaping is free.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import UnsupportedError
from ...ir import dtypes, effects, mlir, routines
from ...ir.mlir import ir
from ...ir.signature import Signature
from . import limits, padding
from .chips import Chip, TooLargeError
from .kernels import gridded, lookup, placing, resident, streamed, terms
from .kernels.blocking import Blocking, Fuser
from .kernels.host import Host
from .kernels.kernel import HbmArray, Kernel
from .kernels.lookup import Lookup
from .kernels.terms import Nest, shape_of
from .registers import blocks

_SMALL = 16  # an op is small if this many of its largest value fit in the budget
_FEW_BYTES = 2**16


class Move(NamedTuple):
    """Gives an array another name, and perhaps another shape."""

    source: HbmArray
    target: HbmArray


Step = Move | Callable[[str], Kernel]  # a kernel is lowered once its name is known


@dataclass(frozen=True)
class Program:
    signature: Signature
    host: Host
    arguments: Sequence[mlir.Value]
    inputs: Sequence[HbmArray]  # those of the arguments that are used, and what the host supplies
    steps: Sequence[Kernel | Move]
    outputs: Sequence[HbmArray]  # the results, then the final contents of the memrefs written

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]


def _is_memref(value: mlir.Value) -> bool:
    return isinstance(value.type, ir.MemRefType)


def _bytes(value: mlir.Value) -> int:
    return blocks.footprint(shape_of(value), dtypes.dtype_of(value.type))


def _through_views(values: Sequence[mlir.Value]) -> list[mlir.Value]:
    """A view is made anew wherever it is used, so it stands for what it is made from."""
    found = []
    for value in values:
        op = mlir.producer(value)
        is_view = op is not None and op.name in effects.VIEWS
        found += _through_views(op.operands) if op is not None and is_view else [value]
    return found


class _Splitter:
    """Works from the last op to the first, so that it knows which values later kernels need."""

    def __init__(self, function: mlir.Operation, chip: Chip, streams: bool) -> None:
        """With `streams`, an op that needs no grid but has a large array gets its own kernel."""
        self._function, self._chip, self._budget = function, chip, chip.budget
        self._streams = streams
        self._signature, self._host = Signature.of(function), Host(function)
        self._arguments = list(mlir.body(function).arguments)
        *ops, self._end = mlir.operations(mlir.body(function))
        self._reads: dict[mlir.Operation, list[mlir.Value]] = {}
        self._users: dict[mlir.Value, set[mlir.Operation]] = defaultdict(set)
        self._ops = self._live(ops)
        views = [op for op in ops if op.name in effects.VIEWS]
        limits.require_supported([*self._ops, *views, self._end], self._host)
        self._checks = any(
            routines.rule_name(op) == "mb.check" for op in mlir.walk(function.parent)
        )
        self._nests: dict[mlir.Value, Nest] = {}
        self._lookups: dict[mlir.Operation, Lookup] = {}
        self._large: set[mlir.Value] = set()  # nests that need a grid
        self._epilogues: set[mlir.Value] = set()  # small nests that may join one of those
        self._downstream: set[mlir.Value] = set()  # of a grid
        for op in self._ops:
            self._note_nest(op)
        self._fuser = Fuser(self._nests, self._users, self._host.is_inline, chip)
        self._held_bytes = functools.cache(self._bytes_unless_inline)
        self._needed: dict[mlir.Value, None] = {}
        self._steps: list[Step] = []
        self._run: list[mlir.Operation] = []  # of the kernel with no grid that is being gathered
        self._run_inputs: dict[mlir.Value, None] = {}
        self._run_outputs: dict[mlir.Value, None] = {}

    def _bytes_unless_inline(self, value: mlir.Value) -> int:
        return _bytes(value) if shape_of(value) and not self._host.is_inline(value) else 0

    def _live(self, ops: Sequence[mlir.Operation]) -> list[mlir.Operation]:
        for op in reversed([*ops, self._end]):
            has_effect = not len(op.results) or effects.runs_code(op)
            is_used = any(x in self._users and not self._host.has(x) for x in op.results)
            if op.name not in effects.VIEWS and (has_effect or is_used):
                values = op.operands[:1] if op.name in terms.RESHAPES else mlir.free_values(op)
                self._reads[op] = _through_views(list(values))
                for value in self._reads[op]:
                    self._users[value].add(op)
        return [op for op in ops if op in self._reads]

    def _note_nest(self, op: mlir.Operation) -> None:
        reads = self._reads[op]
        if any(x in self._large or x in self._downstream for x in reads):
            self._downstream.update(op.results)
        if len(op.results) != 1 or any(map(_is_memref, reads)):
            return
        if (nest := terms.nest_of(op, self._chip)) is None:
            return
        if found := lookup.find(nest, self._host, self._chip):
            self._lookups[op] = found
            return
        self._nests[op.result] = nest
        largest = max(nest.scratch_bytes(nest.extents), *map(_bytes, [op.result, *reads]))
        if largest * _SMALL > self._budget:
            self._large.add(op.result)
        elif any(shape_of(x) and (x in self._large or x in self._epilogues) for x in reads):
            self._epilogues.add(op.result)

    def split(self) -> Program:
        pairs = zip(self._arguments, self._signature.parameters, strict=True)
        outputs = [*self._end.operands, *(x for x, p in pairs if p.written and _is_memref(x))]
        self._needed = dict.fromkeys(outputs)
        for op in reversed(self._ops):
            self._place(op)
        self._close_run()
        steps, count = [], 0
        for step in reversed(self._steps):
            count += not isinstance(step, Move)
            steps.append(
                step if isinstance(step, Move) else step(f"{self._signature.name}_{count}")
            )
        wanted = [
            x for step in steps for x in (step.inputs if isinstance(step, Kernel) else step[:1])
        ]
        inputs = {
            x._replace(space="vmem"): None
            for x in (*wanted, *map(HbmArray.of, outputs))
            if isinstance(x.key, ir.Value) and (x.key in self._arguments or self._host.has(x.key))
        }
        return Program(
            self._signature,
            self._host,
            self._arguments,
            list(inputs),
            steps,
            list(map(HbmArray.of, outputs)),
        )

    def _place(self, op: mlir.Operation) -> None:
        is_wanted = any(x in self._needed or x in self._run_inputs for x in op.results)
        move = self._as_move(op)
        if not is_wanted and len(op.results) == 1 and (move or op.result in self._nests):
            return  # it has been fused into all its users
        if move:
            self._add_step(op, Move(*map(HbmArray.of, move)), [move[0]])
        elif plan := self._blocked(op):
            reads = (x for nest in plan.nests.values() for x in self._reads[nest.op])
            lower = functools.partial(gridded.lower, plan=plan, host=self._host, chip=self._chip)
            self._add_step(op, lower, [x for x in reads if x not in plan.nests])
        elif found := self._lookups.get(op):
            self._add_step(op, Move(found.rows, HbmArray.of(op.result)), [])
            lower = functools.partial(found.lower, host=self._host, chip=self._chip)
            self._add_step(op, lower, [found.table.key, found.ids.key])
        elif any(map(self._is_streamed, self._reads[op])):
            start_of = functools.partial(self._start_of, op)
            stream = streamed.Plan(op, self._reads[op], start_of, self._host, self._chip)
            self._add_step(op, functools.partial(stream.lower, checks=self._checks), stream.inputs)
        else:
            values = {*self._run_inputs, *self._run_outputs, *self._reads[op], *op.results}
            held = sum(map(self._held_bytes, values))
            if held > self._budget and not any(map(self._is_local_buffer, self._run_inputs)):
                self._close_run()
            self._add_to_run(op)

    def _blocked(self, op: mlir.Operation) -> Blocking | None:
        """The kernel with a grid that ends in `op`, if that or something fused with it is large."""
        if not any(x in self._large or x in self._epilogues for x in op.results):
            return None
        plan = self._fuser.plan(op.result)
        return None if self._large.isdisjoint(plan.nests) else plan

    def _add_step(self, op: mlir.Operation, step: Step, reads: Sequence[mlir.Value]) -> None:
        """A run that does not depend on `op` goes on growing, and will come before it."""
        has_buffers = any(map(_is_memref, [*self._reads[op], *op.results]))
        if has_buffers or effects.runs_code(op) or any(x in self._run_inputs for x in op.results):
            self._close_run()
        self._steps.append(step)
        self._needed |= dict.fromkeys(reads)

    def _is_streamed(self, value: mlir.Value) -> bool:
        return self._streams and placing.is_large(shape_of(value), value, self._budget)

    def _start_of(self, op: mlir.Operation, value: mlir.Value) -> mlir.Value:
        """The tensor that a buffer was made from, if only `op` can have written it since."""
        source, others = mlir.producer(value), self._users[value] - {op}
        is_new = source is not None and routines.rule_name(source) == "bufferization.to_buffer"
        is_alone = all(x.name == "bufferization.to_tensor" for x in others)
        return source.operands[0] if source and is_new and is_alone else value

    def _is_local_buffer(self, value: mlir.Value) -> bool:
        return _is_memref(value) and value not in self._arguments

    def _as_move(self, op: mlir.Operation) -> tuple[mlir.Value, mlir.Value] | None:
        if op.name in terms.RESHAPES and op.result not in self._nests:
            # Rather than part two runs of small ops, a few rows are rearranged in registers.
            source, is_between = op.operands[0], op.result in self._downstream
            is_few = all(_bytes(x) <= _FEW_BYTES for x in (source, op.result))
            is_in_run = is_between and is_few and op.result in self._run_inputs
            return None if is_in_run else (source, op.result)
        # The builder's functions take memrefs, and array ops on those are blocked all the same.
        name = routines.rule_name(op)
        if name == "bufferization.to_buffer" and self._is_streamed(op.result):
            return op.operands[0], op.result
        if name == "bufferization.to_tensor" and self._is_in_hbm(op.operands[0]):
            return op.operands[0], op.result
        is_overwrite = name == "bufferization.materialize_in_destination" and not len(op.results)
        return tuple(op.operands) if is_overwrite and self._is_in_hbm(op.operands[1]) else None

    def _is_in_hbm(self, buffer: mlir.Value) -> bool:
        is_whole = effects.root_buffer(buffer) == buffer
        return buffer in self._arguments or (is_whole and self._is_streamed(buffer))

    def _add_to_run(self, op: mlir.Operation) -> None:
        self._run.append(op)
        written = effects.written_buffers(op) if any(map(_is_memref, self._reads[op])) else ()
        changed = [*op.results, *(x for x in self._reads[op] if x in written)]
        self._run_outputs |= dict.fromkeys(x for x in changed if x in self._needed)
        self._run_inputs |= dict.fromkeys(self._reads[op])
        for result in op.results:
            self._run_inputs.pop(result, None)

    def _close_run(self) -> None:
        if self._run:
            parts = self._run[::-1], list(self._run_inputs), list(self._run_outputs)
            options = self._host, self._chip, self._checks
            self._steps.append(lambda name: resident.lower(name, *parts, *options))
            self._needed |= self._run_inputs
            self._run, self._run_inputs, self._run_outputs = [], {}, {}


def split(function: mlir.Operation, chip: Chip) -> Program:
    """Keeps the arrays of loops whole in VMEM where they fit with ease, and else streams them."""
    padding.make_static(function)
    try:
        whole = _Splitter(function, chip, streams=False).split()
    except TooLargeError:
        return _Splitter(function, chip, streams=True).split()
    if any(kernel.vmem > chip.comfortable for kernel in whole.kernels):
        with contextlib.suppress(UnsupportedError):
            return _Splitter(function, chip, streams=True).split()
    return whole
