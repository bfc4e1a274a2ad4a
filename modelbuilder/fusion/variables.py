"""What the flow of values through a program's scalar variables shows.

A variable is a `memref.alloca` with no axes that is only loaded and stored. One of the user's may
be spread over several, since each loop and condition that assigns it has its own.
"""

import functools
import math
from collections.abc import Iterator

from ..ir import effects, mlir, routines
from ..ir.mlir import ir
from ..ir.signature import LARGEST_WEAK_INT, attributes_of

# A counter starts within the first of these, and moves by at most the second at a time. It would
# take 2**53 steps to use up the room that is left above the third.
_COUNTER, _STEP, _SAFE = 2**62, 2**8, 3 * 2**61
_LARGEST_SIZE = 2**56
_SUMS = ("arith.addf", "arith.subf", "arith.addi", "arith.subi")
_CHOICES = ("arith.index_cast", "arith.select", "arith.maxsi", "arith.minsi")


def users(value: mlir.Value) -> Iterator[mlir.Operation]:
    return (use.owner.operation for use in value.uses)


def is_variable(buffer: mlir.Value) -> bool:
    source = mlir.producer(buffer)
    if source is None or source.name != "memref.alloca" or buffer.type.rank:
        return False
    return all(user.name in ("memref.load", "memref.store") for user in users(buffer))


def is_inside(op: mlir.Operation, outer: mlir.Operation) -> bool:
    while op is not None and op != outer:
        op = op.parent
    return op is not None


class Variables:
    """Tells which variables only count, and which only accumulate."""

    def __init__(self, module: mlir.Module) -> None:
        self._module = module
        self._totals: dict[mlir.Value, bool] = {}

    def is_needed(self, op: mlir.Operation) -> bool:
        """Whether `op` has an effect or leads to one. A check that never fails has none."""
        return op in self._needed

    def needed_users(self, value: mlir.Value) -> list[mlir.Operation]:
        return list(filter(self.is_needed, users(value)))

    @functools.cached_property
    def _needed(self) -> set[mlir.Operation]:
        needed: set[mlir.Operation] = set()
        used: set[mlir.Value] = set()
        for op in reversed(list(mlir.walk(self._module.operation))):
            is_idle = op.name == "memref.load" or effects.is_removable(op) or self.never_fails(op)
            if not is_idle or not used.isdisjoint(op.results):
                needed.add(op)
                # An overflow is told by the processor's flag, not by the check's condition.
                used.update(list(op.operands)["fits" in op.attributes :])
        return needed

    def accumulates(self, op: mlir.Operation) -> bool:
        """Whether `op` is `total += x` in a loop where nothing else depends on the total so far."""
        if op.name in _SUMS and op.result not in self._totals:
            loop = op.parent
            while loop.name == "scf.if":
                loop = loop.parent
            flow, _, is_linear = self._flow_of([op.result], loop)
            self._totals |= dict.fromkeys(flow - self._totals.keys(), is_linear)
        return op.name in _SUMS and self._totals[op.result]

    def is_total(self, variable: mlir.Value, loop: mlir.Operation) -> bool:
        """Whether each step of `loop` adds to `variable` an amount that does not depend on it."""
        if not is_variable(variable):
            return False
        loads = (x for x in users(variable) if x.name == "memref.load" and is_inside(x, loop))
        flow, buffers, is_linear = self._flow_of([x.result for x in loads], loop)
        others = buffers - {variable}
        stores = (y for x in (variable, *others) for y in users(x) if y.name == "memref.store")
        choices = (x for x in map(mlir.producer, flow) if x and x.name == "arith.select")
        return (
            is_linear
            and all(is_variable(x) and is_inside(x.owner.operation, loop) for x in others)
            and all(store.operands[0] in flow for store in stores if is_inside(store, loop))
            and all(flow.issuperset(list(choice.operands)[1:]) for choice in choices)
        )

    def sole_origin(self, store: mlir.Operation) -> mlir.Operation | None:
        """The load in `store(load + x)` from the same buffer, if neither has another use."""
        add = mlir.producer(store.operands[0])
        if add is None or add.name not in _SUMS or len(self.needed_users(add.result)) != 1:
            return None
        for term in list(add.operands)[: 1 if add.name.startswith("arith.sub") else 2]:
            load = mlir.producer(term)
            if load and load.name == "memref.load" and load.operands[0] == store.operands[1]:
                return load if len(self.needed_users(term)) == 1 else None
        return None

    def _flow_of(
        self, totals: list[mlir.Value], loop: mlir.Operation
    ) -> tuple[set[mlir.Value], set[mlir.Value], bool]:
        """What `totals` become within `loop`, and the buffers that they pass through.

        Also whether they are only added to, chosen and stored.
        """
        flow: set[mlir.Value] = set()
        buffers: set[mlir.Value] = set()
        while totals:
            if (value := totals.pop()) in flow:
                continue
            flow.add(value)
            for user in self.needed_users(value):
                is_subtracted = user.name.startswith("arith.sub") and user.operands[1] == value
                if user.name in (*_SUMS, *_CHOICES[:2]) and not is_subtracted:
                    totals.append(user.result)
                elif user.name != "memref.store" or value in list(user.operands)[1:]:
                    return flow, buffers, False
                elif (buffer := user.operands[1]) not in buffers:
                    buffers.add(buffer)
                    loads = (x for x in users(buffer) if x.name == "memref.load")
                    totals += [load.result for load in loads if is_inside(load, loop)]
        sums = (x for x in map(mlir.producer, flow) if x and x.name in _SUMS)
        return flow, buffers, all(sum(x in flow for x in add.operands) == 1 for add in sums)

    def never_fails(self, check: mlir.Operation) -> bool:
        """Whether `check` is for an overflow that cannot happen."""
        if (operation := mlir.attribute(check, "fits")) is None:
            return False
        a, b = (self._reach.get(x, math.inf) for x in list(check.operands)[1:])
        return (a * b if operation == "mul" else a + b) <= _SAFE

    @functools.cached_property
    def _reach(self) -> dict[mlir.Value, float]:
        """The largest magnitudes. A variable is taken for a counter until it proves not to be."""
        ops = list(mlir.walk(self._module.operation))
        counters = {op.result for op in ops if op.name == "memref.alloca"}
        counters = set(filter(is_variable, counters))
        while True:
            reach: dict[mlir.Value, float] = {}
            for op in ops:
                reach.update(_reach_of(op, reach, counters))
            stores = (op.operands for op in ops if op.name == "memref.store")
            large = {x[1] for x in stores if not reach.get(x[0], math.inf) <= _COUNTER + _STEP}
            if counters.isdisjoint(large):
                return reach
            counters -= large


def _reach_of(
    op: mlir.Operation, reach: dict[mlir.Value, float], counters: set[mlir.Value]
) -> Iterator[tuple[mlir.Value, float]]:
    name, given = routines.rule_name(op), [reach.get(x, math.inf) for x in op.operands]
    if name == "func.func" and len(op.regions[0].blocks) and "sym_visibility" not in op.attributes:
        pairs = zip(mlir.body(op).arguments, attributes_of(op, "arg"), strict=True)
        yield from ((x, LARGEST_WEAK_INT) for x, facts in pairs if "mb.weak" in facts)
    elif name in ("scf.for", "scf.parallel"):
        yield mlir.body(op).arguments[0], max(given)
    elif len(op.results) != 1 or not isinstance(op.result.type, ir.IntegerType | ir.IndexType):
        return
    elif name == "arith.constant":
        yield op.result, abs(mlir.attribute(op, "value"))
    elif name == "memref.load" and op.operands[0] in counters:
        yield op.result, _COUNTER
    elif name in ("tensor.dim", "memref.dim"):
        yield op.result, _LARGEST_SIZE
    elif name in ("arith.extui", "arith.extsi"):
        yield op.result, 2 ** op.operands[0].type.width
    elif name in _CHOICES:
        yield op.result, max(given[-2:])
    elif name in ("arith.addi", "arith.subi", "arith.muli"):
        yield op.result, math.prod(given) if name == "arith.muli" else sum(given)
