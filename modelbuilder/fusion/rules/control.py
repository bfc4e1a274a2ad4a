"""Rules for loops, conditions and checks. What a region carries goes through memory."""

import math
from collections.abc import Sequence
from typing import Any

from ...errors import UnsupportedError
from ...ir import dtypes, mlir, nests, routines, scf, symbolic
from ...ir.mlir import DYNAMIC, ir
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ..formulas import Lazy
from ..indices import to_i64, unravel
from ..lowering import Lowering, rule
from .elements import element, require_equal, store_element

_UNKNOWN_TRIPS = 200  # a guess at how often a loop runs, when the sizes do not say


class Slots:
    """Memory for values that go into or come out of a region."""

    def __init__(
        self,
        lowering: Lowering,
        op: mlir.Operation,
        values: Sequence[mlir.Value],
        first: Sequence[Any] = (),
    ) -> None:
        self._lowering, self._op, self._types = lowering, op, [value.type for value in values]
        self._slots = []
        for number, type_ in enumerate(self._types):
            shape = getattr(first[number] if first else type_, "shape", ())
            if isinstance(type_, ir.MemRefType) or DYNAMIC in shape:
                raise UnsupportedError(f"{op.name} cannot carry {type_}", where=mlir.where(op))
            self._slots.append(lowering.new(tuple(shape), dtypes.dtype_of(type_)))
        self.store(first)
        lowering.prepare(*self._slots)

    def store(self, values: Sequence[Any]) -> None:
        lowering = self._lowering
        # One value may still be reading the slot of another.
        if len(values) > 1:
            values = [lowering.copy(x) if isinstance(x, Lazy) else x for x in values]
        for slot, value in zip(self._slots, values, strict=False):
            if isinstance(value, Lazy):
                for sizes in zip(slot.shape, value.shape, strict=True):
                    require_equal(lowering, self._op, sizes)
                lowering.write(slot, value)
            else:
                store_element(lowering, slot, (), value)

    def load(self) -> list[Any]:
        return [
            Lazy(slot.shape, slot.node)
            if isinstance(type_, ir.ShapedType)
            else element(self._lowering, slot, (), type_)
            for slot, type_ in zip(self._slots, self._types, strict=True)
        ]


def _index(value: Any) -> Index:
    return symbolic.from_reg(value) if isinstance(value, Reg) else value


@rule("scf.for")
def _for(
    lowering: Lowering, op: mlir.Operation, start: Any, stop: Any, step: Any, *state: Any
) -> list[Any]:
    slots = Slots(lowering, op, op.results, state)
    lowering.enter(op)
    lowering.has_scalar_loops = True
    first, last, stride = map(_index, (start, stop, step))
    span = (first, last) if stride == 1 else (0, symbolic.ceildiv(last - first, stride))
    with scf.loop(*span) as counter, lowering.region():
        value: Any = counter if stride == 1 else first + counter * stride
        value = to_i64(value).cast(start.dtype) if isinstance(start, Reg) else value
        slots.store(lowering.run(mlir.body(op), [value, *slots.load()]))
    return slots.load()


def _cycles(outer: dict[mlir.Value, Any], block: mlir.Block) -> Index:
    """A rough estimate of one run of `block`, from the `outer` values that it uses."""

    def known(value: mlir.Value) -> Index | None:
        source = mlir.producer(value)
        if source is not None and source.name == "arith.constant":
            return int(mlir.attribute(source, "value"))
        return _index(outer.get(value))

    total: Index = 1
    for op in mlir.operations(block):
        blocks = (inner for region in op.regions for inner in region.blocks)
        inside = sum(_cycles(outer, x) for x in blocks) if op.name.startswith("scf.") else 0
        if op.name in ("scf.for", "scf.parallel"):
            start, stop = known(op.operands[0]), known(op.operands[1])
            inside *= _UNKNOWN_TRIPS if stop is None else symbolic.relu(stop - (start or 0))
        elif op.name in ("scf.while", "func.call") and routines.rule_name(op) != "mb.check":
            inside = (inside + 1) * _UNKNOWN_TRIPS
        elif op.name.startswith(("linalg.", "vector.")):
            shapes = (getattr(operand.type, "shape", ()) for operand in op.operands)
            counts = (math.prod(_UNKNOWN_TRIPS if n == DYNAMIC else n for n in x) for x in shapes)
            inside = max(counts, default=0) // 2
        total += inside + op.name.startswith(("memref.", "math.", "arith.addf", "arith.mulf"))
    return total


@rule("scf.parallel")
def _parallel(lowering: Lowering, op: mlir.Operation, *bounds: Index) -> list[Any]:
    nests.require_no_results(op)
    lowering.enter(op)
    lowering.has_scalar_loops = True
    rank, block = len(bounds) // 3, mlir.body(op)
    starts, stops, steps = bounds[:rank], bounds[rank : 2 * rank], bounds[2 * rank :]
    counts = tuple(
        symbolic.ceildiv(symbolic.relu(b - a), step)
        for a, b, step in zip(starts, stops, steps, strict=True)
    )
    total = symbolic.product(counts)
    cycles = _cycles({value: lowering[value] for value in mlir.free_values(op)}, block)
    with lowering.target.parallel(total, total * cycles) as position, lowering.region():
        point = unravel(position, counts)
        lowering.run(block, [a + i * step for a, i, step in zip(starts, point, steps, strict=True)])
    return []


@rule("scf.if")
def _if(lowering: Lowering, op: mlir.Operation, condition: Reg) -> list[Any]:
    slots = Slots(lowering, op, op.results)
    lowering.enter(op)
    for region, is_else in zip(op.regions, (False, True), strict=True):
        if len(region.blocks):
            with scf.when(~condition if is_else else condition), lowering.region():
                slots.store(lowering.run(region.blocks[0]))
    return slots.load()


@rule("scf.while")
def _while(lowering: Lowering, op: mlir.Operation, *state: Any) -> list[Any]:
    before, after = mlir.body(op), mlir.body(op, 1)
    carried, passed = Slots(lowering, op, before.arguments, state), Slots(lowering, op, op.results)
    lowering.enter(op)
    lowering.has_scalar_loops = True

    def condition() -> Reg:
        with lowering.region():
            goes_on, *values = lowering.run(before, carried.load())
            passed.store(values)
        return goes_on

    with scf.while_loop(condition), lowering.region():
        carried.store(lowering.run(after, passed.load()))
    return passed.load()


@rule("mb.check")
def _check(lowering: Lowering, op: mlir.Operation, ok: Reg, *values: Index) -> list[Any]:
    if not lowering.decided.get(op.operands[0]) and not lowering.variables.never_fails(op):
        error, message = (mlir.attribute(op, name) for name in ("error", "message"))
        lowering.target.check(ok, error, message, values, mlir.where(op))
    return []


@rule("cf.assert")
def _assert(lowering: Lowering, op: mlir.Operation, ok: Reg) -> list[Any]:
    lowering.target.check(
        ok, "BackendError", routines.literal(mlir.attribute(op, "msg")), (), mlir.where(op)
    )
    return []
