"""Nested tuples, lists, dicts and sparse matrices of arguments and results."""

from collections.abc import Hashable, Iterator
from typing import Any

from ..dsl.algebra.sparse import Layout, Sparse, is_scipy

# None for a leaf; otherwise the container's type, its keys if it is a dict, and its children.
# A sparse matrix is a container of its arrays, with its layout in place of a type.
Structure = tuple[type | Layout, tuple[Hashable, ...] | None, tuple[Any, ...]] | None
_ENTRIES = ("data", "indices", "row", "col")


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Appends the leaves of `tree` to `leaves`, and returns the rest of it."""
    if isinstance(tree, tuple | list):
        return type(tree), None, tuple([flatten(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    if isinstance(tree, Sparse) or is_scipy(tree):
        layout, arrays = Layout.split(tree)
        leaves += arrays
        return layout, None, (None,) * len(arrays)
    leaves.append(tree)
    return None


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    type_, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if isinstance(type_, Layout):
        return type_.joined(items)
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return type_(*items) if hasattr(type_, "_fields") else type_(items)


def paths(structure: Structure, root: str) -> Iterator[str]:
    """How each leaf is written in Python: `layers[0]['w']`."""
    if structure is None:
        yield root
        return
    type_, keys, children = structure
    if isinstance(type_, Layout):
        yield from (f"{root}.{name}" for name in type_.names)
        return
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from paths(child, f"{root}[{key!r}]")


def entry_counts(structure: Structure, start: int = 0) -> list[str | None]:
    """For each leaf, a name for its length if that is a sparse matrix's number of entries."""
    if structure is None:
        return [None]
    type_, _, children = structure
    if isinstance(type_, Layout):
        return [f"nnz{start or ''}" if x in _ENTRIES else None for x in type_.names]
    names: list[str | None] = []
    for child in children:
        names += entry_counts(child, start + len(names))
    return names
