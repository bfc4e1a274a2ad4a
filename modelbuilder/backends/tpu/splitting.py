"""Splits a block into kernels.

Array ops on large arrays are fused into kernels with a grid. Each run of other ops becomes a
kernel with none, unless its arrays are too large for that. Between kernels, arrays are in the TPU's
main memory, where `steps` move them.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...ir import effects, mlir, routines
from ...ir.mlir import ir
from . import limits, moves
from .chips import Chip, TooLargeError
from .grids import gridded, lookup
from .grids.blocking import Blocking
from .grids.grouping import Fuser
from .grids.lookup import Lookup
from .kernels import nesting, terms
from .kernels.host import Host
from .kernels.kernel import HbmArray, Kernel
from .kernels.terms import Nest, bytes_of, shape_of
from .loops import placing, resident, streamed
from .rewrites import opening, transposing
from .steps import Control, Move, Step

_SMALL = 16  # an op is small if this many of its largest value fit in the budget


class OpenedError(Exception):
    """An op has been opened, so the function must be split afresh."""


def is_memref(value: mlir.Value) -> bool:
    return isinstance(value.type, ir.MemRefType)


def _through_views(values: Iterable[mlir.Value]) -> list[mlir.Value]:
    """A view is made anew wherever it is used, so it stands for what it is made from."""
    found = []
    for value in values:
        op = mlir.producer(value)
        is_view = op is not None and op.name in effects.VIEWS
        found += _through_views(op.operands) if op is not None and is_view else [value]
    return found


class Splitter:
    """Splits one block, from its last op to its first, so it knows what later kernels need."""

    def __init__(self, block: mlir.Block, host: Host, chip: Chip, streams: bool) -> None:
        """With `streams`, an op that needs no grid but has a large array gets its own kernel."""
        self._host, self._chip, self._budget, self._streams = host, chip, chip.budget, streams
        for op in mlir.operations(block):
            transposing.arrange(op, chip)
        ops = mlir.operations(block)
        self._made = {x for op in ops for x in op.results}
        self._reads: dict[mlir.Operation, list[mlir.Value]] = {}
        self._users: dict[mlir.Value, set[mlir.Operation]] = defaultdict(set)
        *self._ops, end = self._live(ops)
        views = [op for op in ops if op.name in effects.VIEWS]
        limits.require_supported([*self._ops, *views, end], host)
        self._nests: dict[mlir.Value, Nest] = {}
        self._lookups: dict[mlir.Operation, Lookup] = {}
        self._moves: dict[mlir.Operation, Move] = {}
        self._large: set[mlir.Value] = set()  # nests that need a grid
        self._epilogues: set[mlir.Value] = set()  # small nests that may join one of those
        self._downstream: set[mlir.Value] = set()  # of a grid
        for op in self._ops:
            self._note_nest(op)
        self._fuser = Fuser(self._nests, self._users, host.is_inline, chip)
        self._held_bytes = functools.cache(self._bytes_unless_inline)
        self.needed: dict[mlir.Value, None] = {}
        self._steps: list[Step] = []
        self._run: list[mlir.Operation] = []  # of the kernel with no grid that is being gathered
        self._run_inputs: dict[mlir.Value, None] = {}
        self._run_outputs: dict[mlir.Value, None] = {}

    def _bytes_unless_inline(self, value: mlir.Value) -> int:
        return bytes_of(value) if shape_of(value) and not self._host.is_inline(value) else 0

    def _live(self, ops: Sequence[mlir.Operation]) -> list[mlir.Operation]:
        for op in reversed(ops):
            has_effect = not len(op.results) or effects.runs_code(op)
            is_used = any(x in self._users and not self._host.has(x) for x in op.results)
            if op.name not in effects.VIEWS and (has_effect or is_used):
                values = op.operands[:1] if op.name in terms.RESHAPES else mlir.free_values(op)
                self._reads[op] = _through_views(values)
                for value in self._reads[op]:
                    self._users[value].add(op)
        return [op for op in ops if op in self._reads]

    def _note_nest(self, op: mlir.Operation) -> None:
        reads = self._reads[op]
        if any(x in self._large or x in self._downstream for x in reads):
            self._downstream.update(op.results)
        if len(op.results) != 1 or any(map(is_memref, reads)):
            return
        if (nest := nesting.nest_of(op, self._chip)) is None:
            return
        if found := lookup.find(nest, self._host, self._chip):
            self._lookups[op] = found
            return
        if move := moves.beside_copy(nest, self._users[op.result]) or self._in_place(op):
            self._moves[op] = move
            return
        self._nests[op.result] = nest
        largest = max(nest.scratch_bytes(nest.extents), *map(bytes_of, [op.result, *reads]))
        if largest * _SMALL > self._budget:
            self._large.add(op.result)
        elif any(shape_of(x) and (x in self._large or x in self._epilogues) for x in reads):
            self._epilogues.add(op.result)

    def _in_place(self, op: mlir.Operation) -> Move | None:
        """A write to a small part of a large array, which a kernel would have to copy whole."""
        if op.name != "tensor.insert_slice":
            return None
        part, whole = op.operands
        is_stored = whole not in self._nests and not self._host.is_inline(whole)
        is_small = bytes_of(part) * _SMALL <= bytes_of(whole) > self._budget // _SMALL
        return moves.of_box(op) if is_stored and is_small else None

    def split(self, outputs: Iterable[mlir.Value]) -> list[Step]:
        self.needed = dict.fromkeys(outputs)
        for op in reversed(self._ops):
            self._place(op)
        self._close_run()
        return self._steps[::-1]

    def _place(self, op: mlir.Operation) -> None:
        is_wanted = any(x in self.needed or x in self._run_inputs for x in op.results)
        move = self._as_move(op)
        if not is_wanted and len(op.results) == 1 and (move or op.result in self._nests):
            return  # it has been fused into all its users
        if move:
            self._add_step(op, move, [x.key for x in move.inputs])
        elif plan := self._blocked(op):
            kernel = gridded.lower(plan, self._host, self._chip)
            self._add_step(op, kernel, [x.key for x in kernel.inputs])
        elif found := self._lookups.get(op):
            self._add_step(op, Move(found.rows, HbmArray.of(op.result)), [])
            kernel = found.lower(self._host, self._chip)
            self._add_step(op, kernel, [x.key for x in kernel.inputs])
        elif opening.is_open(op):
            self._add_control(op)
        elif any(map(self._is_streamed, [*self._reads[op], *self._made_inside(op)])):
            self._add_streamed(op)
        else:
            values = {*self._run_inputs, *self._run_outputs, *self._reads[op], *op.results}
            held = sum(map(self._held_bytes, values))
            has_buffers = any(is_memref(x) and x in self._made for x in self._run_inputs)
            if held > self._budget and not has_buffers:
                self._close_run()
            self._add_to_run(op)

    def _blocked(self, op: mlir.Operation) -> Blocking | None:
        """The kernel with a grid that ends in `op`, if that or something fused with it is large."""
        if not any(x in self._large or x in self._epilogues for x in op.results):
            return None
        plan = self._fuser.plan(op.result)
        return None if self._large.isdisjoint(plan.nests) else plan

    def _add_step(self, op: mlir.Operation, step: Step, reads: Iterable[mlir.Value]) -> None:
        """A run that does not depend on `op` goes on growing, and will come before it."""
        has_buffers = any(map(is_memref, [*self._reads[op], *op.results]))
        if has_buffers or effects.runs_code(op) or any(x in self._run_inputs for x in op.results):
            self._close_run()
        self._steps += [step] if not isinstance(step, Kernel) or step.outputs else []
        self.needed |= dict.fromkeys(reads)

    def _made_inside(self, op: mlir.Operation) -> list[mlir.Value]:
        """The tensors that a loop or a branch computes, if it can be opened."""
        made = (x for inner in mlir.walk(op) for x in inner.results) if opening.can_open(op) else ()
        return [x for x in made if isinstance(x.type, ir.RankedTensorType)]

    def _add_streamed(self, op: mlir.Operation) -> None:
        """One kernel for `op`, unless one of its steps would need a grid of its own."""
        start_of = functools.partial(self._start_of, op)
        most = max(self._chip.comfortable // 2, moves.FEW_BYTES)
        try:
            if all(self._held_bytes(x) <= most for x in self._made_inside(op)):
                plan = streamed.Plan(op, self._reads[op], start_of, self._host, self._chip)
                return self._add_step(op, plan.lower(), plan.inputs)
        except TooLargeError:
            if not opening.can_open(op):
                raise
        opening.open_up(op)
        raise OpenedError

    def _add_control(self, op: mlir.Operation) -> None:
        written, is_loop = effects.written_buffers(op), op.name == "scf.while"
        changed = [x for x in dict.fromkeys(self._reads[op]) if x in written]
        condition = (mlir.operations(mlir.body(op))[-1] if is_loop else op).operands[0]
        runs, reads = [list[Step](), list[Step]()], [condition]
        for number, region in enumerate(op.regions):
            for block in region.blocks:
                inner = Splitter(block, self._host, self._chip, self._streams)
                runs[number] = inner.split([*changed, *mlir.operations(block)[-1].operands])
                reads += inner.needed
        step = Control(is_loop, HbmArray.of(condition), runs, list(map(HbmArray.of, changed)))
        self._add_step(op, step, reads)

    def _is_streamed(self, value: mlir.Value) -> bool:
        return self._streams and placing.is_large(shape_of(value), value, self._budget)

    def _start_of(self, op: mlir.Operation, value: mlir.Value) -> mlir.Value:
        """The tensor that a buffer was made from, if only `op` can have written it since."""
        if value not in self._made:
            return value
        source, others = value.owner.operation, self._users[value] - {op}
        is_new = routines.rule_name(source) == "bufferization.to_buffer"
        is_alone = all(x.name == "bufferization.to_tensor" for x in others)
        return source.operands[0] if is_new and is_alone else value

    def _as_move(self, op: mlir.Operation) -> Move | None:
        name, values = routines.rule_name(op), [*op.operands, *op.results]
        if op in self._moves or any(x in self._nests for x in op.results):
            return self._moves.get(op)
        if name in terms.SLICED:
            return moves.of_box(op) if self._is_beyond_dma(op) else None
        if name in terms.RESHAPES:
            # Rather than part two runs of small ops, a few rows are rearranged in registers.
            is_between = op.result in self._downstream and op.result in self._run_inputs
            is_move = moves.is_copy(op) or not is_between
        elif name == "bufferization.to_tensor":
            is_move = self._is_in_hbm(values[0])
        else:
            is_copy = name in (
                "bufferization.to_buffer",
                "bufferization.materialize_in_destination",
            )
            is_move = is_copy and is_memref(values[-1]) and self._is_in_hbm(values[-1])
        return Move(HbmArray.of(values[0]), HbmArray.of(values[-1])) if is_move else None

    def _is_beyond_dma(self, op: mlir.Operation) -> bool:
        """Whether a dynamic slice of a large array is large too, or DMA would have to pad that."""
        of = terms.SLICED[op.name]
        whole, part = op.operands[of], op.operands[0] if of else op.result
        array = HbmArray.of(whole)
        is_ragged = array.stored_shape != array._replace(space="any").stored_shape
        return self._is_streamed(whole) and (is_ragged or self._is_streamed(part))

    def _is_in_hbm(self, buffer: mlir.Value) -> bool:
        """Array ops on such a buffer are blocked, as those on a tensor are."""
        is_whole = effects.root_buffer(buffer) == buffer
        return is_whole and (buffer not in self._made or self._is_streamed(buffer))

    def _add_to_run(self, op: mlir.Operation) -> None:
        self._run.append(op)
        written = effects.written_buffers(op) if any(map(is_memref, self._reads[op])) else ()
        changed = [*op.results, *(x for x in self._reads[op] if x in written)]
        self._run_outputs |= dict.fromkeys(x for x in changed if x in self.needed)
        self._run_inputs |= dict.fromkeys(self._reads[op])
        for result in op.results:
            self._run_inputs.pop(result, None)

    def _close_run(self) -> None:
        if self._run:
            parts = self._run[::-1], list(self._run_inputs), list(self._run_outputs)
            kernel = resident.lower(*parts, self._host, self._chip)
            self._steps += [kernel] if kernel.outputs else []
            self.needed |= self._run_inputs
            self._run, self._run_inputs, self._run_outputs = [], {}, {}
