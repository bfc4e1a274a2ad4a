"""Nested tuples, lists and dicts of arguments and results."""

from collections.abc import Hashable, Iterator
from typing import Any

# None for a leaf; otherwise the container's type, its keys if it is a dict, and its children.
Structure = tuple[type, tuple[Hashable, ...] | None, tuple[Any, ...]] | None


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Appends the leaves of `tree` to `leaves`, and returns the rest of it."""
    if isinstance(tree, tuple | list):
        return type(tree), None, tuple([flatten(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    leaves.append(tree)
    return None


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    type_, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return type_(*items) if hasattr(type_, "_fields") else type_(items)


def paths(structure: Structure, root: str) -> Iterator[str]:
    """How each leaf is written in Python: `layers[0]['w']`."""
    if structure is None:
        yield root
        return
    _, keys, children = structure
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from paths(child, f"{root}[{key!r}]")
