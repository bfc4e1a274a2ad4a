"""Nested containers, objects and sparse matrices, as a structure and a list of leaves."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

from ...dsl.algebra.sparse import Layout, Sparse, is_scipy
from ...errors import TraceError
from . import containers, long_lists
from .constants import Static
from .containers import Form

MAX_DEPTH = 100
MAX_SIZE = 50_000  # leaves and containers
_ENTRIES = ("data", "indices", "row", "col")


class Node(NamedTuple):
    """A container. A sparse matrix or a packed list is one of arrays, with a layout for a type."""

    form: Form  # whose keys are strings or `Static`s
    children: tuple["Structure", ...]

    @property
    def plain_form(self) -> Form:
        keys = self.form.keys
        return self.form._replace(keys=keys and tuple(getattr(key, "value", key) for key in keys))


# None is a leaf. A number is a mutable container that has been met before, counted as met.
Structure = Node | int | None


class Flattener:
    """Collects the `leaves` of trees, and their mutable containers, the `nodes`."""

    def __init__(
        self,
        known: Iterable[Any] = (),
        is_leaf: Callable[[Any], bool] | None = None,
        shares: bool = True,
        attribute: Callable[[str, Any], Any] | None = None,
        packs: bool = False,
    ) -> None:
        """Unless it `shares`, a list or a dict that occurs twice counts as two, save in a cycle.

        `attribute` gives what to take for each of an object's attributes. If it `packs`, the
        leaves of a long list are arrays.
        """
        self.leaves: list[Any] = []
        self.packed: list[Any] = []
        self.nodes = list(known)
        self._numbers = {id(node): number for number, node in enumerate(self.nodes)}
        self._is_leaf, self._shares, self._size = is_leaf, shares, 0
        self._attribute, self._packs = attribute, packs

    def add(self, tree: Any, depth: int = 0) -> Structure:
        if id(tree) in self._numbers:
            return self._numbers[id(tree)]
        if found := long_lists.split(tree) if self._packs else None:
            self.packed.append(tree)
            self._size += long_lists.LONG
        elif (found := None if self._is_leaf and self._is_leaf(tree) else split(tree)) is None:
            self.leaves.append(tree)
            return None
        if is_mutable := containers.is_mutable(found[0].type) or long_lists.is_packed(found[0]):
            self._numbers[id(tree)] = len(self.nodes)
            self.nodes.append(tree)
        node = self.add_parts(*found, depth)
        if is_mutable and not self._shares and not containers.is_object(type(tree)):
            del self._numbers[id(tree)]
        return node

    def add_parts(self, form: Form, parts: Sequence[Any], depth: int = 0) -> Node:
        self._size += max(len(parts), len(form.keys or ()))
        if depth > MAX_DEPTH or self._size > MAX_SIZE:
            limit = f"{MAX_DEPTH} levels" if depth > MAX_DEPTH else f"{MAX_SIZE:,} values"
            name = getattr(getattr(form.type, "class_", form.type), "__name__", "sparse matrix")
            raise TraceError(
                f"a kernel's arguments or results may hold {limit}, and a {name} goes past that",
                fix="Keep long runs of numbers in arrays, and pass only what the kernel uses.",
            )
        if self._attribute and containers.is_object(form.type):
            names = (getattr(name, "__name__", name) for name in form.attributes)
            parts = list(map(self._attribute, names, parts))
        return Node(exact(form), tuple([self.add(part, depth + 1) for part in parts]))


def split(tree: Any) -> tuple[Form, list[Any]] | None:
    if isinstance(tree, Sparse) or is_scipy(tree):
        layout, arrays = Layout.split(tree)
        return Form(layout, (), tuple(layout.names)), arrays
    return containers.split(tree)


def exact(form: Form) -> Form:
    """`form` with keys that tell 1 from 1.0."""
    if not form.keys:
        return form
    keys = tuple([key if type(key) is str else Static(key) for key in form.keys])
    return Form(form.type, keys, form.attributes)


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Appends the leaves of `tree` to `leaves`, and returns the rest of it."""
    flattener = Flattener()
    structure = flattener.add(tree)
    leaves += flattener.leaves
    return structure


def unflatten(
    structure: Structure,
    leaves: Iterator[Any],
    nodes: list[Any] | None = None,
    reused: Mapping[int, Any] = MappingProxyType({}),
) -> Any:
    """Builds a tree, and appends its mutable containers to `nodes`. It refills those `reused`."""
    nodes = [] if nodes is None else nodes
    if not isinstance(structure, Node):
        return next(leaves) if structure is None else nodes[structure]
    form = structure.plain_form
    if long_lists.is_packed(form):
        nodes.append(long_lists.joined(form.type, [next(leaves) for _ in structure.children]))
        return nodes[-1]
    if is_mutable := containers.is_mutable(form.type):
        made = reused[len(nodes)] if len(nodes) in reused else containers.empty(form.type)
        nodes.append(made)
    parts = [unflatten(child, leaves, nodes, reused) for child in structure.children]
    if not is_mutable:
        return joined(form, *parts)
    containers.fill(made, form, *parts)
    return made


def joined(form: Form, *parts: Any) -> Any:
    """A container that cannot be made before its parts."""
    is_sparse = isinstance(form.type, Layout)
    return form.type.joined(parts) if is_sparse else containers.immutable(form, *parts)


class Call(NamedTuple):
    """A call's arguments. The root holds them all, and has the keywords for its keys."""

    structure: Node
    arguments: Sequence[Any]
    leaves: Sequence[Any]
    nodes: Sequence[Any]
    packed: Sequence[Any] = ()  # those of the nodes that are long lists

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any], **options: Any) -> "Call":
        flattener, arguments = Flattener(**options), [*args, *kwargs.values()]
        root = flattener.add_parts(Form(tuple, tuple(kwargs)), arguments)
        return Call(root, arguments, flattener.leaves, flattener.nodes, flattener.packed)

    def rebuilt(
        self, leaves: Iterable[Any], reused: Mapping[int, Any] = MappingProxyType({})
    ) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        """The `args`, `kwargs` and nodes of a call like this one, with other leaves."""
        nodes: list[Any] = []
        values = unflatten(self.structure, iter(leaves), nodes, reused)
        keywords = self.structure.form.keys or ()
        count = len(values) - len(keywords)
        return values[:count], dict(zip(keywords, values[count:], strict=True)), nodes

    @contextmanager
    def lent(
        self, leaves: Iterable[Any], pinned: Mapping[int, Any]
    ) -> Iterator[tuple[tuple[Any, ...], dict[str, Any], list[Any]]]:
        """`rebuilt`, where the nodes that no copy could stand for hold `leaves` for a while."""
        # A copy's finaliser would close what the original still uses.
        reused = {
            i: x for i, x in enumerate(self.nodes) if i in pinned or hasattr(type(x), "__del__")
        }
        saved: list[Any] = [(node, containers.split(node)) for node in reused.values()]
        try:
            yield self.rebuilt(leaves, reused)
        finally:
            for node, (form, parts) in saved:
                containers.fill(node, form, *parts)


def paths(structure: Structure, root: str) -> Iterator[str]:
    """How each leaf is written in Python: `net.layers[0]['w']`."""
    if structure is None:
        yield root
    elif isinstance(structure, Node):
        (type_, keys, attributes), children = structure
        items = range(len(children) - len(attributes))
        steps = [f"[{key!r}]" for key in (keys if keys and issubclass(type_, dict) else items)]
        steps += [f".{getattr(name, '__name__', name)}" for name in attributes]
        for step, child in zip(steps, children, strict=True):
            yield from paths(child, root + step)


class Place(NamedTuple):
    """Where a leaf is."""

    is_attribute: bool  # of an object, or somewhere inside one
    entry_count: str | None  # a name for its length, if that may differ from call to call


@functools.lru_cache(maxsize=64)
def places(structure: Structure) -> tuple[Place, ...]:
    found: list[Place] = []

    def visit(structure: Structure, is_attribute: bool) -> None:
        if structure is None:
            found.append(Place(is_attribute, None))
        elif isinstance(structure, Node):
            (type_, _, attributes), children = structure
            if isinstance(type_, Layout):
                count = f"nnz{len(found) or ''}"
                found.extend(
                    Place(is_attribute, count if x in _ENTRIES else None) for x in attributes
                )
                return
            if long_lists.is_packed(structure.form):
                found.extend(
                    [Place(False, f"length{len(found) + i}") for i in range(len(children))]
                )
                return
            for number, child in enumerate(children):
                visit(child, is_attribute or number >= len(children) - len(attributes))

    visit(structure, False)
    return tuple(found)
