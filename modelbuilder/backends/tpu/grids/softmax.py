"""Finds sums that are weighted by a softmax, which one pass over the keys can compute.

In `exp(scores - scores.max(-1)) @ values`, the sums can use the largest score so far. When a later
block has a larger one, they are scaled down by the exponential of the difference.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ....ir import mlir
from ....ir.structured import SKIPS_MASKED
from ..kernels.terms import Access, Nest, body_of

Nests = Mapping[mlir.Value, Nest]


class Softmax(NamedTuple):
    weights: mlir.Value
    peak: Nest  # the largest score of each row
    # Each sum over the weights, with its loop for each axis of the peak.
    sums: list[tuple[Nest, list[int | None]]]
    mask: tuple[Nest, Access] | None  # if blocks that it leaves nothing of may be skipped


def _is_only(nest: Nest | None, name: str) -> bool:
    """Whether a nest applies the op `name` to its inputs, in their order, and does nothing else."""
    if nest is None or [op.name for op in body_of(nest.op)] != [name]:
        return False
    block, (op,) = mlir.body(nest.op), body_of(nest.op)
    is_result = list(mlir.operations(block)[-1].operands) == [op.result]
    return is_result and list(op.operands) == list(block.arguments)[: len(op.operands)]


def _loops(access: Access) -> list[int | None]:
    return [line.loop if line else -1 for line in access.lines]


def _are(loops: list[int | None], wanted: list[int]) -> bool:
    pairs = zip(loops, wanted, strict=False)
    return len(loops) == len(wanted) and all(loop in (None, other) for loop, other in pairs)


def _peak_of(weights: mlir.Value, nests: Nests) -> tuple[Nest, int] | None:
    """If `weights` is `exp(scores - scores.max(axis))`, that maximum and its axis."""
    if not _is_only(exp := nests[weights], "math.exp"):
        return None
    if not _is_only(shift := nests.get(exp.accesses[0].tensor), "arith.subf"):
        return None
    assert shift is not None
    peak, axes = nests.get(shift.accesses[1].tensor), list(range(len(exp.extents)))
    if peak is None or peak.combiner != "arith.maximumf" or len(body_of(peak.op)) != 1:
        return None
    if len(peak.reduced) != 1 or peak.accesses[0].tensor != shift.accesses[0].tensor:
        return None
    rows = [axis for axis in axes if axis != peak.reduced[0]]
    reads = (exp.accesses[0], shift.accesses[0], peak.accesses[0])
    is_plain = all(_are(_loops(x), axes) for x in reads) and list(peak.results[0]) == rows
    return (peak, peak.reduced[0]) if is_plain and _are(_loops(shift.accesses[1]), rows) else None


def weights_in(nests: Nests) -> set[mlir.Value]:
    return {value for value in nests if _peak_of(value, nests)}


def find(nests: Nests) -> Softmax | None:
    """The softmax of a group of nests, if it has just one and only sums use its weights."""
    found = [(value, *pair) for value in nests if (pair := _peak_of(value, nests))]
    if len(found) != 1:
        return None
    ((weights, peak, axis),) = found
    sums = []
    for nest in nests.values():
        reads = [access for access in nest.accesses if access.tensor == weights]
        if not reads:
            continue
        loops, others = _loops(reads[0]), [x for x in nest.factors if x is not reads[0]]
        is_linear = len(others) == 1 or len(body_of(nest.op)) == 1
        if len(reads) > 1 or not is_linear or nest.combiner != "arith.addf":
            return None
        if [loops.pop(axis)] != list(nest.reduced) or any(_uses(x, peak, nests) for x in others):
            return None
        sums.append((nest, loops))
    if not any(nest.factors for nest, _ in sums):
        return None
    may_skip = any(SKIPS_MASKED in nest.op.attributes for nest, _ in sums)
    return Softmax(weights, peak, sums, _mask_of(peak, nests) if may_skip else None)


def _uses(access: Access, peak: Nest, nests: Nests) -> bool:
    nest = nests.get(access.tensor)
    return nest is not None and (nest is peak or any(_uses(x, peak, nests) for x in nest.accesses))


def _mask_of(peak: Nest, nests: Nests) -> tuple[Nest, Access] | None:
    """The nest and the condition of scores that are `where(condition, x, -inf)`."""
    nest = nests.get(peak.accesses[0].tensor)
    if nest is None or [op.name for op in body_of(nest.op)] != ["arith.select"]:
        return None
    condition, _, other = body_of(nest.op)[0].operands
    hidden = mlir.producer(other)
    if hidden is None or mlir.attribute(hidden, "value") != float("-inf"):
        return None
    return (nest, nest.accesses[0]) if condition == mlir.body(nest.op).arguments[0] else None
