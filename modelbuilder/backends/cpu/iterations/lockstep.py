"""Runs neighbouring iterations of a loop in the lanes of vectors.

This is a target of fusion. A scalar that differs between the iterations is a vector, an index may
mention symbols that stand for vectors, and each array that the body makes has its copies
interleaved. Where the iterations part ways, a mask says which of them are running.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....fusion import lowering as fusion
from ....fusion.formulas import Apply, Load, Node, Position, Storage, in_order, load
from ....fusion.indices import to_i64
from ....fusion.operations import KNOWN, Operation
from ....fusion.rules.arithmetic import scalar, symbolic_result
from ....fusion.stages import Stage
from ....ir import dtypes, mlir, scf, symbolic
from ....ir.dtypes import BOOL, I64, DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.symbolic import Index, Poly, Shape, Symbol
from ....ir.trace import emit
from ....ir.walking import RuleTable
from ...llvm import scalars
from ...llvm.lanes import Lanes
from ...llvm.pointers import (
    SHUFFLED_STRIDES,
    Number,
    Pair,
    Pointer,
    each,
    from_lanes,
    iota,
    joined,
    parts,
    stack,
)
from ..loops.lowering import Loops, Lowering, check
from .divergence import LaneChoice, is_end_of_step
from .masks import LOGICAL, Masks

RULES = RuleTable()
rule = RULES.register


class _Place(NamedTuple):
    base: Pointer
    offset: Index
    first: Index  # the offset in the first lane, if there is a stride
    stride: Index | None
    is_private: bool


class Lockstep(Loops):
    rules = RULES

    def __init__(self, plan: LaneChoice, give_up: Callable[[], None]) -> None:
        super().__init__()
        self.width, self.divergence, self._give_up = plan.width, plan.divergence, give_up
        self.mask: Reg | None = None  # None when every lane runs
        self.vectors: dict[Symbol, Reg] = {}
        self.lane = self._symbol(iota(self.width), 0, self.width - 1)
        self.masks = Masks(plan.width, plan.itemsize)
        # For each array of which every lane has a copy, the mask outside which none is read again.
        self.private: dict[mlir.Value, Reg | None] = {}
        self.defers = False  # whether checks may wait until `settle`
        self._failures: list[Reg] = []
        self.blank: set[Storage] = set()  # new variables, whose next store is sure to be the first

    def _symbol(self, vector: Reg, low: int | None = None, high: int | None = None) -> Symbol:
        symbol = Symbol(NotImplemented, low, high)  # it has no value as a scalar
        self.vectors[symbol] = vector
        return symbol

    def index(self, integer: Reg) -> Index:
        return self._symbol(integer.cast(I64)).poly if integer.shape else symbolic.from_reg(integer)

    def varies(self, value: Any) -> bool:
        if isinstance(value, Reg | Pair):
            return bool(parts(value)[0].shape)
        return isinstance(value, Poly) and not self.vectors.keys().isdisjoint(
            symbolic.leaves(value)
        )

    def spread(self, value: Any) -> Any:
        """A number or an index, in every lane."""
        value = self.integer(value) if isinstance(value, int | Poly) else value
        return each(lambda reg: reg.broadcast((self.width,)), value)

    def integer(self, index: Index) -> Reg:
        """The value of `index`, which is a vector if it varies."""
        if not self.varies(index):
            return to_i64(index)
        assert isinstance(index, Poly)
        symbol = max(x for term in index.terms for x in term if self.varies(x.poly))
        factor, rest = symbolic.split(index, symbol)
        if symbol.definition is None:
            vector = self.vectors[symbol]
        else:
            operation, a, b = symbol.definition
            vector = self.spread(a)
            if operation == "relu":
                vector = vector.maximum(0)
            elif isinstance(b, int) and b.bit_count() == 1:
                shift = b.bit_length() - 1
                vector = vector >> shift if operation == "floordiv" else vector & b - 1
            elif operation != "same":
                divide, divisor = Operation("arith.floordivsi", I64, I64), self.spread(b)
                quotient: Any = scalars.compute(divide, vector, divisor)
                vector = quotient if operation == "floordiv" else vector - quotient * divisor
        return vector * self.spread(factor) + self.spread(rest)

    @contextlib.contextmanager
    def masked(self, mask: Reg | None) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def among(self, condition: Reg, outcome: bool = True) -> Reg:
        """The running lanes in which `condition` has this outcome."""
        condition = self.masks.narrowed(self.masks.widened(condition) ^ (outcome - 1))
        return (
            condition
            if self.mask is None
            else self.masks.combine("arith.andi", self.mask, condition)
        )

    def allocate(self, dtype: DType, shape: Shape) -> tuple[Pointer, bool]:
        count = math.prod(shape)
        assert isinstance(count, int)
        pointer = stack(self.masks.dtype if dtype == BOOL else dtype, max(count, 1) * self.width)
        self.private[pointer.value] = self.mask
        return pointer, False

    def confine(self, lowering: Lowering, loop: mlir.Operation) -> None:
        """Notes that what the idle lanes of `loop` compute can go into its own variables."""
        for value in mlir.free_values(loop):
            if value in self.divergence.values and self.divergence.is_confined(value, loop):
                self.private[lowering[value].load.storage.pointer.value] = self.mask

    def is_tiny(self, stage: Stage) -> bool:
        return True

    def compute(self, operation: Operation, *operands: Any) -> Any:
        if not any(map(self.varies, operands)):
            return scalars.compute(operation, *operands)
        if operation.name in LOGICAL and operation.result == BOOL:
            return self.masks.combine(operation.name, *operands)
        return scalars.compute(operation, *map(self.spread, operands))

    def check(self, ok: Reg, *details: Any) -> None:
        self._failures.append(self.among(ok, False))
        if not self.defers:
            self.settle()

    def settle(self) -> None:
        """Gives up if any lane has failed a check since the last time."""
        if self._failures:
            either = functools.partial(self.masks.combine, "arith.ori")
            with scf.when(self.masks.any(functools.reduce(either, self._failures))):
                self._give_up()
        self._failures.clear()

    def element(self, node: Node) -> Any:
        known: dict[Node, Any] = {}
        for step in in_order([node]):
            inputs = [known[x] for x in step.inputs]
            if isinstance(step, Apply):
                known[step] = self.compute(step.operation, *inputs)
            elif isinstance(step, Position):
                known[step] = self.integer(step.index)
            elif isinstance(step, Load):
                offset = step.offset + symbolic.dot(map(self.index, inputs), step.strides)
                value: Any = self._load(step.storage, offset)
                known[step] = (
                    value if step.dtype != BOOL else self.masks.narrowed(self.masks.fenced(value))
                )
            else:
                known[step] = super().element(step)
        return known[node]

    def _places(self, storage: Storage, offset: Index) -> Iterator[_Place]:
        """Where each real part of an element is."""
        base = Lanes({}).address(load(storage, 0))
        base, is_private = base.of(dtypes.real_part(base.dtype)), base.value in self.private
        for part in (2 * offset, 2 * offset + 1) if storage.dtype.kind == "c" else (offset,):
            place = part * self.width + self.lane.poly if is_private else part
            stride, first = symbolic.split(place, self.lane)
            is_regular = not self.varies(stride) and not self.varies(first)
            yield _Place(base, place, first, stride if is_regular else None, is_private)

    def _load(self, storage: Storage, offset: Index) -> Number:
        margins = offset, symbolic.product(storage.shape) - 1 - offset
        # Up to this stride, narrow elements are best loaded along with those between them.
        near = SHUFFLED_STRIDES if storage.dtype.itemsize < 8 else 1

        def part(place: _Place) -> Reg:
            base, stride, mask = place.base, place.stride, self.mask
            if stride == 0:
                return base[place.first]
            if mask is not None and stride is not None and storage.strides is None:
                is_own = place.is_private and stride == 1
                mask = None if is_own or all(map(symbolic.is_nonnegative, margins)) else mask
            if isinstance(stride, int) and (stride == 1 or (mask is None and abs(stride) <= near)):
                return (base + place.first).load(self.width, stride, mask)
            if mask is None and stride is not None:  # LLVM can lift these out of loops
                return from_lanes([base[place.first + i * stride] for i in range(self.width)])
            # Idle lanes read the first element, since a gather under a mask branches for each.
            offsets = self.integer(place.offset)
            return (base + (offsets if mask is None else mask.select(offsets, 0))).load(self.width)

        return joined(list(map(part, self._places(storage, offset))))

    def store(self, place: Load, value: Number) -> None:
        places, is_blank = self._places(place.storage, place.offset), place.storage in self.blank
        self.blank.discard(place.storage)
        for at, part in zip(places, parts(value), strict=True):
            stride = at.stride
            pointer = at.base + (self.integer(at.offset) if stride is None else at.first)
            if part.dtype == BOOL != pointer.dtype:
                part = self.masks.widened(part)
            if stride == 0 and not part.shape:
                pointer.store(part)
            elif not at.is_private or stride != 1:
                pointer.store(self.spread(part), 1 if stride is None else stride, self.mask)
            elif (
                is_blank
                or self.mask is None
                or self.mask is self.private[place.storage.pointer.value]
            ):
                pointer.store(self.spread(part))
            else:  # in a form that LLVM can keep in registers
                pointer.store(self.mask.select(self.spread(part), pointer.load(self.width)))


def _lanes(lowering: Lowering) -> Lockstep:
    assert isinstance(lowering.target, Lockstep)
    return lowering.target


@rule(*KNOWN)
def _scalar(lowering: Lowering, op: mlir.Operation, *operands: Any) -> Any:
    lanes, is_index = _lanes(lowering), isinstance(op.result.type, ir.IndexType)
    is_decided = op.name == "arith.select" and op.operands[0] in lowering.decided
    if is_decided or op.result in lowering.decided or not any(map(lanes.varies, operands)):
        return scalar(lowering, op, *operands)
    if op.name in LOGICAL and dtypes.dtype_of(op.result.type) == BOOL:
        return [lanes.compute(Operation.of(op), *operands)]
    if not is_index:
        return scalar(lowering, op, *map(lanes.spread, operands))
    if (index := symbolic_result(op, operands)) is None:
        index = lanes.index(lanes.compute(Operation.of(op), *map(lanes.spread, operands)))
    return [index]


@rule("mb.check")
def _check(lowering: Lowering, op: mlir.Operation, *operands: Any) -> Any:
    """Checks with only arithmetic between them share one branch."""
    lanes = _lanes(lowering)
    lanes.defers = True
    check(lowering, op, *operands)
    lanes.defers = False
    if op not in lanes.divergence.deferred:
        lanes.settle()
    return []


@rule("memref.alloca")
def _allocate(lowering: Lowering, op: mlir.Operation) -> list[Any]:
    array = lowering.new(tuple(op.result.type.shape), dtypes.dtype_of(op.result.type))
    if op.result not in _lanes(lowering).divergence.values:
        array.load.storage.pointer = stack(array.dtype)
    elif not array.shape:
        _lanes(lowering).blank.add(array.load.storage)
    lowering.prepare(array)
    return [array]


@rule("scf.if")
def _if(lowering: Lowering, op: mlir.Operation, condition: Reg) -> Any:
    lanes = _lanes(lowering)
    if not condition.shape:
        return fusion.RULES["scf.if"](lowering, op, condition)
    lowering.enter(op)
    for region, is_else in zip(op.regions, (False, True), strict=True):
        for block in region.blocks:
            mask = lanes.among(condition, not is_else)
            is_light = lanes.divergence.is_light(block)
            with (
                contextlib.nullcontext() if is_light else scf.when(lanes.masks.any(mask)),
                lanes.masked(mask),
                lowering.region(),
            ):
                if (
                    not is_else
                    and is_end_of_step(op)
                    and lanes.divergence.is_light(mlir.body(op.parent))
                ):
                    lanes.confine(lowering, op.parent)
                lowering.run(block)
    return []


@rule("scf.for", "scf.parallel")
def _for(lowering: Lowering, op: mlir.Operation, start: Index, stop: Index, _: Index) -> list[Any]:
    lanes, trips = _lanes(lowering), stop - start
    lanes.blank.clear()
    lowering.enter(op)
    if not lanes.varies(trips):
        with scf.loop(0, trips) as step, lowering.region():
            lowering.run(mlir.body(op), [start + step])
        return []
    first, last = lanes.spread(start), lanes.spread(stop)
    counts = lanes.among(first < last).select(last - first, 0)
    longest = Reg(emit("llvm.intr.vector.reduce.smax", [counts.value], dtypes.element_type(I64)))
    if lanes.divergence.joins_late(op):
        with (
            scf.loop(stop - symbolic.from_reg(longest), stop) as counter,
            lanes.masked(lanes.among(first <= lanes.spread(counter))),
            lowering.region(),
        ):
            lowering.run(mlir.body(op), [counter])
        return []
    with (
        scf.loop(0, symbolic.from_reg(longest)) as step,
        lanes.masked(lanes.among(lanes.spread(step) < counts)),
        lowering.region(),
    ):
        lanes.confine(lowering, op)
        lowering.run(mlir.body(op), [start + step])
    return []


@rule("scf.while")
def _while(lowering: Lowering, op: mlir.Operation) -> Any:
    lanes = _lanes(lowering)
    lanes.blank.clear()
    if op not in lanes.divergence.regions:
        return fusion.RULES["scf.while"](lowering, op)
    lowering.enter(op)
    running = lowering.new((), BOOL)
    lowering.prepare(running)
    lanes.store(running.load, lanes.among(Reg.of(True, BOOL)))

    def goes_on() -> Reg:
        with lanes.masked(lanes.element(running.node)):
            with lowering.region():
                (condition,) = lowering.run(mlir.body(op))
            remaining = lanes.among(condition)
        with lanes.masked(None):
            lanes.store(running.load, remaining)
        return lanes.masks.any(remaining)

    with scf.while_loop(goes_on), lanes.masked(lanes.element(running.node)), lowering.region():
        lanes.confine(lowering, op)
        lowering.run(mlir.body(op, 1))
    return []
