"""Runs a wide product, and all that reads it, on one band of rows at a time.

What the chain keeps to itself then shrinks to a band, so attention never holds all of its scores.
"""

from collections.abc import Sequence

from ..ir.symbolic import Index, Shape, product
from .formulas import Storage
from .grouping import Group, contested, row_size
from .stages import Stage, most_of

_DEEPEST = 256  # beyond this, a product's result is small beside the work on it
_SMALLEST = 2**16  # elements; fewer stay in cache anyway
_LONGEST_CHAIN = 12  # groups


def _is_wide(group: Group) -> bool:
    """Whether `group` is a product whose result is much larger than its factors."""
    product = group.stages[0]
    if group.parts or product.column_loops != 1:
        return False
    if len(group.layout[-1]) != 1 or not group.layout[-2]:
        return False
    *batches, m, n = product.loops[: product.kept]
    depth = most_of(product.loops[product.kept :])
    if depth > _DEEPEST or most_of((n,)) < 2 * depth or most_of((*batches, m, n)) < _SMALLEST:
        return False
    # Threads share the bands, so there have to be several. Few rows of a layer would make one.
    return bool(batches) or (m >= 4 * depth if isinstance(m, int) else not isinstance(n, int))


def _chain(groups: Sequence[Group], last_use: dict[Storage, Group | None]) -> list[Group] | None:
    """The first of `groups` and those that depend on it, up to the last use of what is as wide."""
    first, chain = groups[0].stages[0], [groups[0]]
    width, size = first.loops[first.kept - 1], product(first.loops[: first.kept])
    wide = {stage.target.storage for stage in chain[0].stages}
    for group in groups[1:_LONGEST_CHAIN]:
        if any(x.conflicts_with(y) for other in chain for x in other.stages for y in group.stages):
            if group.parts or not all(stage.kept for stage in group.stages):
                return None
            chain.append(group)
            if not group.stages[0].is_tiled:
                # With as many rows as columns, one number for each row has that length too.
                long = (x for x in group.stages if x.loops[x.kept - 1] == width)
                wide |= {
                    x.target.storage for x in long if product(x.loops[: x.kept]) * width != size
                }
            if all(any(last_use[x] is other for other in chain) for x in wide):
                return chain
    return None


def _refined(group: Group, rows: Shape) -> Group | None:
    """`group`, with all its stages beginning with the loops `rows`."""
    stages: list[Stage] = []
    # A product has put last the batches that share a right factor. They go back to their places.
    batches = sorted(range(len(group.layout) - 2), key=group.layout.__getitem__)
    for stage in group.stages:
        stage = stage.regrouped([[i] for i in (*batches, *range(len(batches), len(stage.loops)))])
        if (refined := stage.refined(rows)) is None:
            return None
        stages.append(refined)
    first = stages[0]
    if first.is_tiled:
        return Group(stages) if first.kept - first.column_loops == len(rows) else None
    shared = group.shared + len(first.loops) - len(group.stages[0].loops)
    return Group(stages, shared) if shared >= len(rows) or len(stages) == 1 else None


def _band(chain: Sequence[Group]) -> Group | None:
    rows = chain[0].shape[:-1]
    parts = [part for group in chain if (part := _refined(group, rows))]
    stages = [stage for part in parts for stage in part.stages]
    if len(parts) < len(chain) or any(row_size(x, len(rows)) is None for x in contested(stages)):
        return None
    return Group(stages, len(rows), parts=parts)


def banded(groups: Sequence[Group], live: set[Storage]) -> list[Group]:
    """`groups`, with each such chain made one. What lay between its links goes before it."""
    last_use: dict[Storage, Group | None] = {x: group for group in groups for x in group.storages}
    last_use |= dict.fromkeys(live)
    result, position = list(groups), 0
    while position < len(result):
        chain = _is_wide(result[position]) and _chain(result[position:], last_use)
        if chain and (band := _band(chain)):
            end = result.index(chain[-1]) + 1
            result[position:end] = [*(x for x in result[position:end] if x not in chain), band]
        else:
            position += 1
    return result


def one_band(band: Group, starts: Shape, count: Index) -> list[Group]:
    """The groups for `count` rows from `starts`. The first loop of their stages is those rows."""
    fixed = band.shared - 1

    def cut(stage: Stage) -> Stage:
        stage = stage.boxed(starts, (*[1] * fixed, count))
        return stage.regrouped([[loop] for loop in range(fixed, len(stage.loops))])

    return [Group(list(map(cut, part.stages)), max(part.shared - fixed, 0)) for part in band.parts]
