"""Which values carry a gradient: those on a path from a source to a sink.

A buffer is one node, whatever is stored in it and whenever.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...errors import UnsupportedError
from ...ir import dtypes, effects, mlir
from ...ir.mlir import ir
from ..core.marks import Mark

Graph = Mapping[mlir.Value, Sequence[mlir.Value]]

_STEPS = {"math.floor", "math.ceil", "math.trunc", "math.roundeven"}  # flat wherever not a jump


def is_inexact(value: mlir.Value) -> bool:
    return dtypes.kind(dtypes.dtype_of(value.type)) in "fc"


def targets(op: mlir.Operation) -> list[mlir.Value]:
    """What `op` makes or may write."""
    return [*op.results, *effects.written_buffers(op)]


def _flows(op: mlir.Operation) -> Iterator[tuple[mlir.Value, Sequence[mlir.Value]]]:
    """Each value that `op` itself sets, and what it is computed from."""
    operands = list(map(effects.root_buffer, op.operands))
    blocks = [block for region in op.regions for block in region.blocks]
    ends = [list(mlir.operations(block)[-1].operands) for block in blocks]
    if op.name.startswith("linalg.") and blocks:
        yield from ((x, [y]) for x, y in zip(blocks[0].arguments, operands, strict=True))
        outputs = list(op.results) or operands[-len(ends[0]) :]
        yield from ((x, [y]) for x, y in zip(outputs, ends[0], strict=True))
    elif blocks:
        carried = [*op.results, *(x for block in blocks for x in block.arguments)]
        yield from ((x, [*operands, *(y for end in ends for y in end)]) for x in carried)
    elif op.name not in _STEPS:
        yield from ((x, operands) for x in targets(op) if effects.root_buffer(x) == x)


def _reached(graph: Graph, starts: Iterable[mlir.Value]) -> set[mlir.Value]:
    found, waiting = set(), list(starts)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += graph.get(value, ())
    return found


def active_values(
    ops: Sequence[mlir.Operation],
    marks: Mapping[mlir.Value, Mark],
    sources: Sequence[mlir.Value],
    sinks: Sequence[mlir.Value],
) -> set[mlir.Value]:
    plain: dict[mlir.Value, list[mlir.Value]] = defaultdict(list)
    for op in (inner for outer in ops for inner in (outer, *mlir.walk(outer))):
        for value, origins in _flows(op):
            if is_inexact(value):
                plain[value] += filter(is_inexact, origins)
    needs = dict(plain)
    for value, mark in marks.items():
        needs[value] = [x.value for x in mark.inputs if mark.backward and is_inexact(x.value)]
    feeds = defaultdict(list)
    for value, origins in needs.items():
        for origin in origins:
            feeds[origin].append(value)
    varied, useful = _reached(feeds, sources), _reached(needs, sinks)
    for value in useful & marks.keys():
        if marks[value].where:
            inside = {**needs, value: plain[value], **{x.value: () for x in marks[value].inputs}}
            _require_closed(marks[value], _reached(inside, [value]) & set(sources))
    return varied & useful


def _require_closed(mark: Mark, leaks: set[mlir.Value]) -> None:
    if leaks:
        raise UnsupportedError(
            "a function with its own backward rule uses a differentiated value from outside it",
            fix="Pass that value as an argument, or wrap it in mb.stop_gradient.",
            where=mark.where,
        )


def is_buffer(value: mlir.Value) -> bool:
    return isinstance(value.type, ir.MemRefType)
