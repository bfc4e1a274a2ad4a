"""Walks a function, keeping arrays as formulas for as long as that is safe and cheap.

This does the work of bufferization. Memory is reused in place when nothing else needs its old
contents, and is freed after its last use.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..errors import UnsupportedError
from ..ir import effects, mlir, routines, structured, symbolic
from ..ir.dtypes import DType
from ..ir.mlir import ir
from ..ir.symbolic import Shape
from ..ir.walking import RuleTable, rule_for
from . import formulas, overlap, products
from .formulas import Constant, Lazy, Node, Storage
from .hoarding import hoards
from .liveness import Liveness, liveness_of
from .operations import Operation
from .queue import Queue
from .stages import Stage
from .target import Target
from .variables import Variables

# (lowering, op, *operands) -> results. An array is a Lazy, a value of type `index` is an Index,
# and any other scalar is what the target computes with: a Reg, unless it is complex.
RULES = RuleTable()
rule = RULES.register

_CHEAP = 4  # the cost up to which computing a formula again beats storing it
_MEASURE_EVERY = 32  # formulas; measuring each of a chain would take quadratic time
_LARGEST_FORMULA = 500  # in cost; beyond it LLVM's time grows faster than the code


def array_constants(module: mlir.Module) -> list[mlir.Operation]:
    """The constants that `Storage.constant` counts."""
    ops = (op for op in mlir.walk(module.operation) if op.name == "arith.constant")
    return [op for op in ops if isinstance(op.result.type, ir.ShapedType)]


def is_cheap(array: Lazy) -> bool:
    """What all its elements share is computed just once, so that does not count."""
    return formulas.cost(array.node, lambda x: bool(array.node.axes) and not x.axes) <= _CHEAP


def _is_lent_to_read(buffer: mlir.Value) -> bool:
    op = mlir.producer(buffer)
    return op is not None and "read_only" in op.attributes


class Lowering:
    """The state of one entry point while it is lowered."""

    def __init__(self, module: mlir.Module, target: Target) -> None:
        self.target = target
        self.scalars: dict[Any, Any] = {}
        self.tensors: dict[Any, Lazy] = {}  # and vectors; only those that are still to be used
        self.buffers: dict[Any, Lazy] = {}
        self.queue = Queue(target)
        self.indices: Sequence[symbolic.Index] = ()  # of the enclosing linalg op
        self.op: Any = None  # the one whose rule is running
        self.checks_indices = "mb.unchecked" in module.operation.attributes
        self.constants = {op: number for number, op in enumerate(array_constants(module))}
        self.variables = Variables(module)
        # Conditions whose outcome is known here, and for a maximum, whether it is its first term.
        self.decided: dict[mlir.Value, bool] = {}
        self.has_scalar_loops = False  # which the target's compiler may try to vectorise
        self._allocated: dict[Storage, None] = {}  # on the heap, and not yet freed
        self._formulas = self._temporaries = 0  # how many have been made
        self._held: list[Storage] = []  # in use by the rules that are running

    def __getitem__(self, value: Any) -> Any:
        return next(
            table[value] for table in (self.scalars, self.tensors, self.buffers) if value in table
        )

    def bind(self, value: mlir.Value, lowered: Any) -> None:
        is_buffer = isinstance(value.type, ir.MemRefType)
        (
            self.scalars
            if not isinstance(lowered, Lazy)
            else self.buffers
            if is_buffer
            else self.tensors
        )[value] = lowered

    def forget(self, values: Sequence[Any]) -> None:
        for value in values:
            self.tensors.pop(value, None)
            self.buffers.pop(value, None)

    def run(self, block: mlir.Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Lowers a block, and returns the operands of its terminator."""
        plan = liveness_of(block)
        for argument, lowered in zip(block.arguments, arguments, strict=False):
            self.bind(argument, lowered)
        self.run_steps(plan)
        results = [self[value] for value in plan.yielded]
        self.hold(*results)
        self.forget(plan.remaining)
        return results

    def run_steps(self, plan: Liveness) -> None:
        for count, (op, dying) in enumerate(plan.steps, 1):
            self.target.before_op(count)
            if (found := rule_for(op, self.target.rules, RULES)) is None:
                name = routines.rule_name(op)
                raise UnsupportedError(
                    f"the {self.target.name} back end has no rule for {name}", where=mlir.where(op)
                )
            operands, mark = [self[operand] for operand in op.operands], len(self._held)
            self.hold(*operands)
            self.op, temporaries = op, self._temporaries
            if not len(op.regions):  # so that the rule may reuse the memory of what dies here
                self.forget(dying)
            for result, lowered in zip(op.results, found(self, op, *operands), strict=True):
                if isinstance(lowered, Lazy) and not lowered.is_view:
                    lowered = self._settled(lowered, result in plan.forks)
                self.bind(result, lowered)
            self.forget(dying)
            del self._held[mark:]
            if self._temporaries > temporaries:
                self._store_hoards()

    def _settled(self, array: Lazy, is_fork: bool) -> Lazy:
        """A new formula, or a copy in memory if it would be costly to repeat or has grown long."""
        self._formulas += 1
        if not is_fork and self._formulas % _MEASURE_EVERY:
            return array
        is_long = formulas.cost(array.node) > _LARGEST_FORMULA
        return self.copy(array) if is_long or (is_fork and not is_cheap(array)) else array

    def _store_hoards(self) -> None:
        """Stores the formulas that pile up temporaries, now that there is yet another."""
        for hoard in hoards(self.tensors.values(), self.buffers.values(), self.queue.depth):
            stored = self.copy(hoard)
            self._held.pop()
            self.tensors.update({key: stored for key, x in self.tensors.items() if x is hoard})
            if any(storage in self._allocated for storage in hoard.node.storages):
                self.flush()  # its terms have memory already, which only this will free

    def hold(self, *values: Any) -> None:
        """Keeps the memory of these arrays until the current rule ends."""
        self._held += [s for x in values if isinstance(x, Lazy) for s in x.node.storages]

    def new(self, shape: Shape, dtype: DType) -> Lazy:
        """Uninitialised memory."""
        self._temporaries += 1
        array = Lazy.over(Storage(dtype, shape, self.queue.depth))
        self.hold(array)
        return array

    def copy(self, array: Lazy) -> Lazy:
        """`array` in new, contiguous memory."""
        result = self.new(array.shape, array.dtype)
        self._enqueue(result, array)
        return result

    def stored(self, array: Lazy) -> Lazy:
        """`array` as a view of memory, which may have any strides."""
        return array if array.is_view else self.copy(array)

    def contiguous(self, array: Lazy) -> Lazy:
        return array if array.is_contiguous else self.copy(array)

    def owned(self, array: Lazy, *, strided: bool = False) -> Lazy:
        """Memory that holds the tensor `array` and may be overwritten.

        It is contiguous, unless it may be `strided` as the caller's argument is.
        """
        if array.is_contiguous or (strided and array.is_whole):
            storage = array.load.storage
            is_ours = storage.mutable and storage.depth == self.queue.depth
            is_lent = any(buffer.load.storage is storage for buffer in self.buffers.values())
            if (
                is_ours
                and not is_lent
                and not any(array is other for other in self.tensors.values())
            ):
                self.protect(storage)
                return array
        return self.copy(array)

    def protect(self, storage: Storage) -> None:
        """Copies out the tensors that read `storage`, which is about to change."""
        copies: dict[int, Lazy] = {}
        for value, array in list(self.tensors.items()):
            if storage in array.node.storages:
                if id(array) not in copies:
                    copies[id(array)] = self.copy(array)
                self.tensors[value] = copies[id(array)]

    def apart_from(self, target: Lazy, source: Lazy) -> Lazy:
        """`source`, or a copy if storing it in the view `target` could change it on the way."""
        place = target.load
        reads = formulas.loads(source.node) if place.storage in source.node.storages else []
        shared = (read for read in reads if read.storage is place.storage)
        is_safe = all(overlap.is_harmless(place, read, target.shape) for read in shared)
        return source if is_safe else self.copy(source)

    def write(self, target: Lazy, source: Lazy) -> None:
        """Overwrites the view `target`."""
        place = target.load
        is_view = source.is_view and source.load.storage is place.storage
        if is_view and overlap.distance(place, source.load, target.shape) == 0:
            return
        source = self.apart_from(target, source)
        self.protect(place.storage)
        self._enqueue(target, source)

    def _enqueue(self, target: Lazy, source: Lazy) -> None:
        is_unwritten = isinstance(source.node, Constant) and source.node.number is None
        if 0 not in target.shape and not is_unwritten:
            self.queue.add(Stage(target.shape, target.load, source.node).without_unit_loops())

    def reduce(self, terms: Lazy, count: int, combine: Operation, start: Node) -> Lazy:
        """Folds the last `count` axes of `terms` into `start`."""
        shape = terms.shape[: len(terms.shape) - count]
        if 0 in terms.shape:
            return Lazy(shape, start)
        if all(size == 1 for size in terms.shape[len(shape) :]):
            only = terms.at([*formulas.axis_indices(len(shape)), *[0] * count])
            return Lazy(shape, formulas.apply(combine, start, only))
        if combine.name == "complex.add" and (sums := products.by_parts(terms, count, self.reduce)):
            return Lazy(shape, formulas.apply(combine, start, sums))
        result = self.new(shape, terms.dtype)
        may_skip = structured.SKIPS_MASKED in self.op.attributes
        stage = Stage(
            terms.shape, result.load, terms.node, count, combine, start, skips_masked=may_skip
        ).without_unit_loops()
        if (product := products.recognise(stage, self.queue, self.copy)) is None:
            self.queue.add(stage)
            return result
        self.queue.add(*product)
        is_zero = isinstance(start, Constant) and not start.number
        return result if is_zero else Lazy(shape, formulas.apply(combine, start, result.node))

    def _live(self) -> set[Storage]:
        arrays = (*self.tensors.values(), *self.buffers.values())
        return {*self._held, *(storage for array in arrays for storage in array.node.storages)}

    def _allocate(self, storage: Storage) -> None:
        if storage.pointer is None and storage.constant is None:
            storage.pointer, on_heap = self.target.allocate(storage.dtype, storage.shape)
            if on_heap:
                self._allocated[storage] = None

    def _release(self, storage: Storage) -> None:
        if storage in self._allocated and storage.depth == self.queue.depth:
            del self._allocated[storage]
            self.target.free(storage.pointer)

    def _hand_on(self, old: Storage, new: Storage) -> None:
        """Gives the memory of `old`, in place of freeing it, to `new` if that has none yet."""
        is_here = old.depth == new.depth == self.queue.depth
        if is_here and old in self._allocated and new.pointer is None:
            new.pointer = old.pointer
            self._allocated[new] = self._allocated.pop(old)

    def flush(self) -> None:
        """Emits the waiting stages, and frees what is no longer needed."""
        if not self.queue.groups and not self._allocated:
            return
        live = self._live()
        for storage in [
            s for s in self._allocated if s not in live and s not in self.queue.storages
        ]:
            self._release(storage)
        self.queue.flush(live, self._allocate, self._release, self._hand_on)

    def prepare(self, *arrays: Lazy, write: bool = False) -> None:
        """Brings the memory behind `arrays` up to date, for code that is emitted right now."""
        storages = [read.storage for array in arrays for read in formulas.loads(array.node)]
        for storage in storages if write else ():
            self.protect(storage)
        if not (self.queue.storages if write else self.queue.written.keys()).isdisjoint(storages):
            self.flush()
        for storage in storages:
            self._allocate(storage)

    def enter(self, op: mlir.Operation) -> None:
        """Gets ready for an op whose regions may run any number of times."""
        used, written = mlir.free_values(op), effects.written_buffers(op)
        buffers = [value for value in used if value in self.buffers]
        changing = [
            self.buffers[x].load.storage for x in buffers if effects.root_buffer(x) in written
        ]
        for storage in changing:
            self.protect(storage)
        for value in filter(_is_lent_to_read, buffers):  # it holds a tensor, which must not change
            if self.buffers[value].load.storage in changing:
                self.buffers[value] = self.copy(self.buffers[value])
        for value in used:
            if value in self.tensors and not is_cheap(self.tensors[value]):
                self.tensors[value] = self.copy(self.tensors[value])
        self.flush()
        self.prepare(*(x for x in map(self.__getitem__, used) if isinstance(x, Lazy)))

    @contextmanager
    def region(self) -> Iterator[None]:
        """The body of a loop or condition. What it allocates, it frees."""
        self.queue.depth += 1
        mark, outer = len(self._held), (dict(self.tensors), dict(self.buffers))
        yield
        del self._held[mark:]
        self.tensors, self.buffers = outer  # a copy that was made in here does not exist out there
        self.flush()
        self.queue.depth -= 1

    def finish(self) -> None:
        self._held.clear()
        self.forget([*self.tensors, *self.buffers])
        self.flush()
