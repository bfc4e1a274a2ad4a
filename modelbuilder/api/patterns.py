"""Describes the calls that a program serves, so that native code can recognise one."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..backends import generators
from ..backends.shortcut import Expected, Shortcut
from ..dsl.core.identities import Identity
from .interop.array_likes import Like
from .program import Alias, Program
from .structures import containers, long_lists, trees
from .structures.constants import AnyLike, Static

_MOST_OBJECTS = 8192  # they go on the stack


def request(program: Program, otherwise: Callable[..., Any]) -> Shortcut | None:
    if any(isinstance(kind, Like) for kind in program.kinds):  # it is not for plain arrays
        return None
    pattern, root = _Pattern(program), program.structure
    arguments = list(map(pattern.add, root.children))
    if pattern.has_rows or len(pattern.objects) + len(program.recipe.steps) > _MOST_OBJECTS:
        return None
    if not all(map(pattern.assume, program.identities)):
        return None
    passed = [pattern.leaves[leaf] for leaf in program.passed]
    inputs, keywords = [*pattern.leaves, *pattern.nodes], root.form.keys or ()
    return Shortcut(pattern.objects, arguments, keywords, passed, inputs, program.recipe, otherwise)


def with_generators(
    program: Program, plain: Shortcut, native: Callable[[Shortcut], Callable[..., Any]]
) -> Callable[..., Any]:
    """A shortcut that locks the generators in Python, and passes their handles as arguments."""
    count, missed = len(plain.arguments) - len(plain.keywords), object()
    positional, keywords = list(plain.arguments[:count]), plain.arguments[count:]
    leaves = [x for x in program.generators if isinstance(x, int)]
    if any(plain.inputs[leaf] not in positional for leaf in leaves):
        return plain.otherwise
    places = {leaf: positional.index(plain.inputs[leaf]) for leaf in leaves}
    handles = range(len(plain.objects), len(plain.objects) + len(program.generators))
    request = replace(
        plain,
        objects=[*plain.objects, *(Expected() for _ in handles)],
        arguments=[*positional, *handles, *keywords],
        passed=[*plain.passed, *handles],
        otherwise=lambda *args, **kwargs: missed,
    )
    run, fixed = native(request), program.fixed

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == count and all(fixed[x].matches(args[i]) for x, i in places.items()):
            sources = [args[places[x]] if isinstance(x, int) else x for x in program.generators]
            answer = generators.holding(sources, lambda more: run(*args, *more, **kwargs))
            if answer is not missed:
                return answer
        return plain.otherwise(*args, **kwargs)

    return call


class _Pattern:
    def __init__(self, program: Program) -> None:
        self.objects: list[Expected] = []
        self.leaves: list[int] = []  # the object that each leaf is
        self.nodes: list[int] = []
        self.has_rows = False  # in a packed list, where only Python can see whether they are shared
        self._program = program
        self._rival_types = set(map(type, program.rivals.values()))
        self._latest: dict[type | None, int] = {}  # for each class, the last node so far

    def _new(self, expected: Expected) -> int:
        self.objects.append(expected)
        return len(self.objects) - 1

    def add(self, structure: trees.Structure) -> int:
        if structure is None:
            self.leaves.append(self._new(self._leaf(len(self.leaves))))
            return self.leaves[-1]
        if isinstance(structure, int):
            return self._new(Expected(same_as=self.nodes[structure]))
        form, children = structure
        class_ = form.type if isinstance(form.type, type) else None
        if long_lists.is_packed(form):
            class_, self.has_rows = list, self.has_rows or bool(form.type.rows)
        number = self._new(expected := Expected(class_))
        if containers.is_mutable(class_):
            self._identify(expected, number)
        expected.opener, keys = _opening(structure)
        expected.parts = parts = []
        for position, child in enumerate(children):
            if keys:
                key = keys[position]
                parts.append(self._new(_equal_to(key if isinstance(key, Static) else Static(key))))
            parts.append(self.add(child))
        return number

    def _leaf(self, leaf: int) -> Expected:
        kind, fixed = self._program.kinds[leaf], self._program.fixed
        if isinstance(kind, Alias):
            return Expected(same_as=self.leaves[kind.leaf])
        if isinstance(kind, AnyLike):
            expected = Expected(kind.class_)
            if leaf in self._program.logs:
                self._keep_apart(expected, len(self.objects))
            return expected
        return _equal_to(fixed[leaf]) if leaf in fixed else Expected()

    def assume(self, identity: Identity) -> bool:
        """Adds a test of what `is` gave, if there is room for it."""
        expected = self.objects[self.leaves[identity.leaf]]
        value: Any
        if identity.other is None:
            test = operator.is_ if identity.holds else operator.is_not
            rule, value = "test", functools.partial(test, identity.constant)
        else:
            rule, value = "same_as" if identity.holds else "apart_from", self.leaves[identity.other]
        if getattr(expected, rule) not in (None, value):
            return False
        setattr(expected, rule, value)
        return True

    def _identify(self, expected: Expected, number: int) -> None:
        """Says which object a node must be, or must not be, where that could change the answer."""
        program, class_, rivals = self._program, expected.class_, self._program.rivals
        assert class_ is not None
        if len(self.nodes) in program.pinned:
            expected.test = functools.partial(operator.is_, program.pinned[len(self.nodes)])
        elif class_ in self._rival_types:
            expected.test = lambda given: id(given) not in rivals
        if program.changed or program.logs or containers.is_object(class_):
            self._keep_apart(expected, number)
        self.nodes.append(number)

    def _keep_apart(self, expected: Expected, number: int) -> None:
        class_ = expected.class_
        expected.apart_from, self._latest[class_] = self._latest.get(class_), number


def _equal_to(constant: Static) -> Expected:
    known = () if constant.can_change else (constant.value,)
    return Expected(type(constant.value), known, constant.test)


def _opening(node: trees.Node) -> tuple[Callable[[Any], Any] | None, tuple[Any, ...]]:
    """A container's `Expected.opener`, and the keys of its parts if that gives a dict."""
    form, count = node.form, len(node.children)
    class_, keys, attributes = form
    if isinstance(class_, type):
        slots, has_dict = containers.slots_of(class_), bool(class_.__dictoffset__)
        if not slots and not has_dict and containers.base_of(class_) in (tuple, list, dict):
            if keys is not None:
                return None, keys
        elif containers.is_object(class_):
            if not slots:
                return (vars if has_dict else lambda _: ()), attributes
            if not has_dict and attributes == slots and count > 1:
                return operator.attrgetter(*(slot.__name__ for slot in slots)), ()

    def parts(given: Any) -> list[Any] | None:
        found = (long_lists.split if long_lists.is_packed(form) else trees.split)(given)
        return found[1] if found and trees.exact(found[0]) == form else None

    return parts, ()
