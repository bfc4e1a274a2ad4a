"""What was fused with what, as text: `kernel.lower(stage="fused")`.

Each group is a heading and then its stages. A stage shows its ops in braces, then the arrays that
it reads: `in` for arguments, `c` for constants, `t` for temporaries and `out` for results.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ..ir import dtypes
from .formulas import Apply, Storage, in_order
from .grouping import Group
from .stages import Stage


class Listing:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[Storage, str] = {}
        self._counts = Counter[str]()

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def add(self, group: Group, local: Sequence[Storage], depth: int) -> None:
        first = group.stages[0]
        stages = [f"  {self._stage(stage)}" for stage in group.stages]
        if first.is_tiled:
            heading = f"product {list(first.loops)}"
        elif len(stages) > 1:
            heading = f"rows {list(first.loops[: group.shared])}"
        else:
            heading = f"loops {list(first.loops)}"
        if local:
            heading += f", keeping {' '.join(self._names[x] for x in local)} to itself"
        self._lines += ["| " * depth + line for line in (heading, *stages)]

    def _stage(self, stage: Stage) -> str:
        nodes = (node for node in in_order([stage.value]) if isinstance(node, Apply))
        ops = dict.fromkeys(node.operation.name.partition(".")[2] for node in nodes)
        reads = dict.fromkeys(self._name(place.storage, "in") for place in stage.reads)
        value = f"{{{' '.join(ops)}}}({', '.join(reads)})"
        if stage.combine:
            along = list(stage.loops[stage.kept :])
            value = f"{stage.combine.name.partition('.')[2]} along {along} of {value}"
        target = stage.target.storage
        type_ = dtypes.describe(target.dtype, target.shape)
        return f"{self._name(target, 'out')}: {type_} = {value}"

    def _name(self, storage: Storage, if_external: str) -> str:
        if storage not in self._names:
            prefix = "t" if storage.is_temporary else if_external
            prefix = prefix if storage.constant is None else "c"
            self._names[storage] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[storage]


_active: ContextVar[Listing | None] = ContextVar("listing", default=None)


@contextmanager
def recording() -> Iterator[Listing]:
    """Lists the groups that any target emits meanwhile."""
    token = _active.set(listing := Listing())
    try:
        yield listing
    finally:
        _active.reset(token)


def note(group: Group, local: Sequence[Storage], depth: int) -> None:
    if (listing := _active.get()) is not None:
        listing.add(group, local, depth)
