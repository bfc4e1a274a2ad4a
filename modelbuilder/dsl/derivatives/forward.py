"""The values of the forward pass, as the backward pass reaches them.

One from outside every loop and branch is still there. One from inside is computed again if that is
cheap, and otherwise the forward pass is made to write it to a tape: an array with an axis for each
loop around the value. Only what a rule asks for is ever taped.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from ...errors import UnsupportedError
from ...ir import dtypes, effects, mlir, nests, routines, structured, symbolic
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Index, Shape
from ..core.cells import Cell
from ..core.values import Array, Scalar, Tensor, Vector
from ..core.views import View
from ..intrinsics import vector
from . import trials
from .activity import is_buffer
from .sizes import Sizes, writable
from .trials import cloned


@dataclass
class _Scope:
    """One trip of a loop, or a branch, while its reverse is emitted."""

    op: mlir.Operation
    trip: Index | None  # counted from 0, in the forward order
    known: dict[mlir.Value, mlir.Value] = field(default_factory=dict)
    inner: mlir.Operation | None = None  # the reversed loop or branch that is open in this one


def holder_of(value: mlir.Value) -> mlir.Operation:
    """The op in whose region `value` is defined."""
    op = mlir.producer(value)
    return value.owner.owner.operation if op is None else op.parent


def as_tensor(value: mlir.Value) -> mlir.Value:
    """A tensor, or a vector's lanes as one."""
    if not isinstance(value.type, ir.VectorType):
        return value
    lanes = Vector(Reg(value))
    array = Tensor._of(structured.empty(lanes._shape, lanes.dtype), lanes._shape, lanes.dtype)
    vector.store(lanes, array, (0,) * lanes.ndim)
    return array.value


class Forward:
    def __init__(self, ops: Sequence[mlir.Operation], marked: Container[mlir.Value]) -> None:
        self.sizes, self._marked = Sizes(), marked
        self._written = {buffer for op in ops for buffer in effects.written_buffers(op)}
        self._scopes: dict[mlir.Operation, _Scope] = {}  # outermost first
        self._bounds: dict[tuple[mlir.Operation, Index], Index] = {}
        self._trials: set[Index] = set()  # the bounds that a trial run finds

    @contextmanager
    def inside(
        self, op: mlir.Operation, reverse: mlir.Operation | None, trip: Index | None = None
    ) -> Iterator[None]:
        """Says that the body of `op` is being reversed, into that of `reverse`."""
        outer, scope = next(reversed(self._scopes.values()), _Scope(op, None)), _Scope(op, trip)
        if trip is not None and op.name != "scf.while":
            start, _, step = map(self.index, op.operands)
            scope.known[mlir.body(op).arguments[0]] = symbolic.to_value(start + trip * step)
        outer.inner, self._scopes[op] = reverse, scope
        yield
        outer.inner = None
        del self._scopes[op]

    def value(self, wanted: mlir.Value) -> mlir.Value:
        waiting = [wanted]
        while waiting:  # not recursive, since a chain of ops can be long
            if self._found(value := waiting[-1]) is not None:
                waiting.pop()
                continue
            op, scope = value.owner.operation, self._scopes[holder_of(value)]
            is_cheap = value not in self._marked and self._is_cheap(op)
            inputs = {x: self._found(x) for x in mlir.free_values(op)} if is_cheap else {}
            if missing := [x for x, found in inputs.items() if found is None]:
                waiting += missing
                continue
            with ir.InsertionPoint(scope.inner) if scope.inner else nullcontext():
                if is_cheap:
                    scope.known.update(zip(op.results, cloned(op, inputs).results, strict=True))
                else:
                    scope.known[value] = self._taped(value)
        return self._found(wanted)

    def is_innermost(self, value: mlir.Value) -> bool:
        """Whether no loop or branch has opened since the reverse of its own began."""
        return not self._scopes or holder_of(value) == next(reversed(self._scopes))

    def _found(self, value: mlir.Value) -> Any:
        """The value that stands for `value` here, or None if there is none yet."""
        scope = self._scopes.get(holder_of(value))
        return value if scope is None else scope.known.get(value)

    def _is_cheap(self, op: mlir.Operation) -> bool:
        """Whether `op` would give the same again, with no more work than to read a tape."""
        roots = set(map(effects.root_buffer, mlir.free_values(op)))
        if roots & self._written or roots & self.sizes.tallies:
            return False
        if op.name.startswith("linalg.") and len(op.regions):
            return not nests.Structured(op).reduced
        return not len(op.regions) and not routines.rule_name(op).startswith(("mb.", "func."))

    def index(self, value: mlir.Value | int) -> Index:
        return value if isinstance(value, int) else self._here(self.sizes.index(value))

    def shape(self, value: mlir.Value) -> Shape:
        return tuple(map(self._here, self.sizes.shape(value)))

    def trips(self, loop: mlir.Operation) -> Index:
        return self._here(self.sizes.trips(loop))

    def _here(self, index: Index) -> Index:
        return self._moved(index, self.value)

    def _moved(self, index: Index, move: Callable[[mlir.Value], mlir.Value]) -> Index:
        leaves = sorted(symbolic.leaves(index))
        return symbolic.substitute(index, {x: self.sizes.symbol(move(x.value)) for x in leaves})

    def _taped(self, value: mlir.Value) -> mlir.Value:
        op, dtype = value.owner.operation, dtypes.dtype_of(value.type)
        if is_buffer(value):
            message = f"a gradient cannot keep the result of {routines.rule_name(op)} in a loop"
            raise UnsupportedError(message, where=mlir.where(op))
        scopes = list(self._scopes.values())[: list(self._scopes).index(op.parent) + 1]
        outermost, loops = scopes[0].op, [scope for scope in scopes if scope.trip is not None]
        shape = self.sizes.shape(value)
        extents = [self._extent(scope.op) for scope in loops]
        bounds = tuple(self._bound(*x) for x in (*extents, *((size, op.block) for size in shape)))

        def entry(tape: mlir.Value, trips: Sequence[Any], shape: Shape) -> Any:
            view = View.whole(bounds)
            for axis, size in enumerate(shape, len(trips)):
                view = view.sliced(axis, 0, size)
            for trip in trips:
                view = view.indexed(0, trip)
            return Tensor(Cell(tape, bounds, dtype), view)

        with ir.InsertionPoint(outermost):
            tape = writable(structured.empty(bounds, dtype))
        is_static = all(isinstance(size, int) for size in shape)  # or its sizes may follow it
        point = ir.InsertionPoint
        trips = [self.sizes.trip(scope.op) for scope in loops]
        with point.after(op) if is_static else point.at_block_terminator(op.block):
            self._require_room([*(trip + 1 for trip in trips), *shape], bounds)
            target = entry(tape, trips, shape)
            is_array = isinstance(value.type, ir.ShapedType)
            target[...] = (
                Tensor._of(as_tensor(value), shape, dtype) if is_array else Scalar(Reg(value))
            )
        with ir.InsertionPoint.after(outermost):
            finished = structured.snapshot(tape)
        found: Array = entry(finished, [scope.trip for scope in loops], self.shape(value))
        if isinstance(value.type, ir.VectorType):
            return vector.load(found, (0,) * len(shape), shape).value
        if is_array:
            return found._tensor()
        element = found._cell.load(found._view)
        return element.as_index() if isinstance(value.type, ir.IndexType) else element.value

    def _require_room(self, sizes: Sequence[Index], bounds: Shape) -> None:
        """A trial run is compiled on its own, so it may round, and then decide, differently."""
        pairs = zip(sizes, bounds, strict=True)
        margins = [bound - size for size, bound in pairs if bound in self._trials]
        message = "rounding made this loop run differently from the trial run for its gradient"
        routines.require(margins, UnsupportedError, message)

    def _extent(self, loop: mlir.Operation) -> tuple[Index, mlir.Block]:
        """What a tape's axis for `loop` must have room for, and the block that knows it."""
        if loop.name == "scf.while":
            return self.sizes.trip(loop) + 1, mlir.body(loop, 1)
        return self.sizes.trips(loop), loop.block

    def _bound(self, extent: Index, block: mlir.Block) -> Index:
        """The most that `extent` is in `block`, known before the outermost loop begins."""
        outermost = next(iter(self._scopes))
        if (key := (block.owner.operation, extent)) not in self._bounds:
            if all(self._is_invariant(leaf.value) for leaf in symbolic.leaves(extent)):
                with ir.InsertionPoint(outermost):
                    self._bounds[key] = symbolic.relu(self._moved(extent, self._hoisted))
            else:
                self._bounds[key] = trials.largest(extent, block, outermost, self.sizes)
                self._trials.add(self._bounds[key])
        return self._bounds[key]

    def _is_invariant(self, value: mlir.Value) -> bool:
        if holder_of(value) not in self._scopes:
            return True
        op = mlir.producer(value)
        is_arithmetic = op is not None and op.name.startswith("arith.")
        return is_arithmetic and all(map(self._is_invariant, value.owner.operands))

    def _hoisted(self, value: mlir.Value) -> mlir.Value:
        if holder_of(value) not in self._scopes:
            return value
        op = value.owner.operation
        return cloned(op, {x: self._hoisted(x) for x in op.operands}).result
