"""Finds like layers that tracing has unrolled: one run of ops, repeated on other arguments."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ..ir import mlir
from ..ir.mlir import ir

Step = tuple[mlir.Operation, list[mlir.Value]]  # an op, and the arrays that die with it

_FEWEST = 6  # layers
_SMALLEST = 200  # ops in all


@dataclass
class Repeats:
    """`layers` of steps. The tables have a value of the first, and its like in every layer."""

    start: int
    layers: list[Sequence[Step]]
    inputs: dict[mlir.Value, list[mlir.Value]] = field(default_factory=dict)  # from before them all
    # What each layer takes from the one before, and what the first and the last pass on instead.
    carried: dict[mlir.Value, tuple[mlir.Value, mlir.Value]] = field(default_factory=dict)
    # The inputs that are written, and their final values.
    updated: dict[mlir.Value, list[mlir.Value]] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return self.start + len(self.layers) * len(self.layers[0])


def _period(keys: Sequence[Hashable]) -> tuple[int, int, int] | None:
    """The start, stop and period of a run that repeats through the middle of `keys`."""
    middle = len(keys) // 2
    for period in range(2, len(keys) // _FEWEST + 1):
        start = stop = middle
        while stop + period < len(keys) and keys[stop] == keys[stop + period]:
            stop += 1
        while start and keys[start - 1] == keys[start - 1 + period]:
            start -= 1
        if stop + period - start >= max(_FEWEST * period, len(keys) // 3):
            return start, stop + period, period
    return None


def _narrowest_cut(steps: Sequence[Step], start: int, period: int) -> int:
    """Where the fewest values, and if possible no scalars, pass from one layer to the next."""
    ops = [op for op, _ in steps[start + period : start + 4 * period]]
    made = {value: i for i, op in enumerate(ops) for value in op.results}
    last_use = {value: i for i, op in enumerate(ops) for value in mlir.free_values(op)}
    changes = [0] * (len(ops) + 1)
    for value in made.keys() & last_use.keys():
        weight = 1 if isinstance(value.type, ir.RankedTensorType) else period
        changes[made[value] + 1] += weight
        changes[last_use[value] + 1] -= weight
    widths = list(itertools.accumulate(changes))[period : 2 * period]
    return start + widths.index(min(widths))


def _parsed(layer: Sequence[Step]) -> tuple[list[Hashable], list[mlir.Value], list[mlir.Value]]:
    """What a layer does, the values that it makes, and those that it takes from outside."""
    facts: list[Hashable] = []
    made: dict[mlir.Value, int] = {}
    taken: dict[mlir.Value, int] = {}

    def visit(op: mlir.Operation) -> None:
        operands = (made.get(x) or -taken.setdefault(x, len(taken)) for x in op.operands)
        facts.append((op.name, op.location, *operands, *dict(op.attributes).items()))
        for region in op.regions:
            facts.append(len(region.blocks))
            for block in region.blocks:
                define(block.arguments)
                for inner in mlir.operations(block):
                    visit(inner)
        define(op.results)

    def define(values: Sequence[mlir.Value]) -> None:
        for value in values:
            made[value] = len(made) + 1
            facts.append(value.type)

    for op, _ in layer:
        visit(op)
    return [*facts, *(value.type for value in taken)], list(made), list(taken)


def _written_into(value: mlir.Value) -> mlir.Value:
    while (op := mlir.producer(value)) is not None and op.name == "tensor.insert_slice":
        value = op.operands[1]
    return value


def _connected(
    found: Repeats, made: Sequence[list[mlir.Value]], taken: Sequence[list[mlir.Value]]
) -> bool:
    """Fills the tables, and says whether they account for all that the layers take and leave."""
    inside = {value for values in made for value in values}
    numbers = {value: i for i, value in enumerate(made[0])}
    for first, second, *others in zip(*taken, strict=True):
        if second in numbers:
            results = [values[numbers[second]] for values in made]
            if [second, *others] != results[:-1] or not isinstance(first.type, ir.RankedTensorType):
                return False
            found.carried[first] = results[0], results[-1]
        elif inside.isdisjoint((second, *others)) and not isinstance(first.type, ir.MemRefType):
            found.inputs[first] = [first, second, *others]
        else:
            return False
    dying = {x for layer in found.layers for _, values in layer for x in values}
    uses = [value for values in taken for value in values]
    passed_on = {last for _, last in found.carried.values()}
    for op, _ in found.layers[0]:
        for result in op.results:
            results = [values[numbers[result]] for values in made]
            if not isinstance(result.type, ir.ShapedType) or (dying | passed_on) >= set(results):
                continue
            arrays = found.inputs.get(source := _written_into(result), [])
            if not arrays or source in found.updated or not dying.isdisjoint(results):
                return False
            if any(uses.count(x) > 1 for x in arrays):
                return False
            found.updated[source] = results
    return True


def find(steps: Sequence[Step], yielded: Sequence[mlir.Value]) -> Repeats | None:
    """The layers among `steps`, which are followed by a use of `yielded`."""
    if len(steps) < _SMALLEST or not (run := _period([(op.name, op.location) for op, _ in steps])):
        return None
    start, stop, period = run
    start = _narrowest_cut(steps, start, period)
    layers = [steps[i : i + period] for i in range(start, stop - period + 1, period)]
    # A run with no sum in it is better left to fuse into one loop.
    if not any(op.name == "linalg.fill" for op, _ in layers[0]):
        return None
    facts, made, taken = zip(*map(_parsed, layers), strict=True)
    # The first and the last often differ a little from the others.
    for first, last in itertools.product((0, 1), (len(layers), len(layers) - 1)):
        if last - first < _FEWEST or any(x != facts[first] for x in facts[first:last]):
            continue
        found = Repeats(start + first * period, layers[first:last])
        scalars = {x for values in made[first:last] for x in values}
        scalars = {x for x in scalars if not isinstance(x.type, ir.ShapedType)}
        later = (x for op, _ in steps[found.stop :] for x in mlir.free_values(op))
        if scalars.isdisjoint((*later, *yielded)) and _connected(
            found, made[first:last], taken[first:last]
        ):
            return found
    return None
