"""Finds the formulas that keep more memory alive than they would take to store.

`t + p1 + p2 + ...` is cheap to compute, but until it is, none of its terms can be freed.
"""

from collections.abc import Collection

from ..ir import symbolic
from .formulas import Lazy, Storage

_NEGLIGIBLE = 2**16  # bytes


def hoards(tensors: Collection[Lazy], buffers: Collection[Lazy], depth: int) -> list[Lazy]:
    """The `tensors` that read two or more large temporaries, which nothing else has a name for."""
    formulas = {id(x): x for x in tensors if len(x.node.storages) > 1 and not x.is_view}
    if not formulas:
        return []
    named = {x.load.storage for x in (*tensors, *buffers) if x.is_view}

    def is_kept_for(formula: Lazy, storage: Storage) -> bool:
        is_ours = storage.is_temporary and storage.depth == depth and storage not in named
        return is_ours and _is_large(storage, formula)

    return [x for x in formulas.values() if sum(is_kept_for(x, s) for s in x.node.storages) > 1]


def _is_large(storage: Storage, formula: Lazy) -> bool:
    """Whether `storage` may matter: it is not known to be small, or a fraction of the formula."""
    count = symbolic.product(storage.shape)
    if symbolic.is_nonnegative(_NEGLIGIBLE - count * storage.dtype.itemsize):
        return False
    return not symbolic.is_nonnegative(symbolic.product(formula.shape) - 8 * count)
