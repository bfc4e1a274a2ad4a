"""What a traced function did: what it returned, and what it rebound in its arguments."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from ...backends.shortcut import Recipe, Ref, pack
from ...dsl.core import functions, operands, text
from ...dsl.core.values import Array, Scalar, Value
from ...dsl.flow import lists, moves, nested, successors, tables
from ...dsl.flow.choices import Maybe, OneOf
from ...dsl.python.variables import Var
from ...errors import TraceError
from . import containers, long_lists, surroundings, trees
from .containers import Form


class Recorder:
    """Notes the arguments before the function runs, and afterwards ends the trace.

    The recipe's inputs are the call's leaves, and then its nodes. Those given here stand for them.
    """

    def __init__(
        self, leaves: Sequence[Any], nodes: Sequence[Any], is_captured: Callable[[Any], bool]
    ) -> None:
        self._leaves, self._nodes, self._is_captured = leaves, nodes, is_captured
        self._before: list[Any] = list(map(containers.split, nodes))
        self._inputs = {id(leaf): Ref("input", number) for number, leaf in enumerate(leaves)}
        self._made = [Ref("input", len(leaves) + number) for number in range(len(nodes))]
        self._results: dict[int, tuple[Ref, Any, Value]] = {}  # by the id of the leaf
        self._rows: dict[int, Ref] = {}  # by the id of a packed list: the caller's rows
        self.recipe = Recipe()
        self.changed: list[int] = []  # the nodes in which something was rebound
        self.has_hidden_results = False  # some are for those nodes alone

    def finish(
        self, returned: Any, parameters: Sequence[Value], appended: Mapping[int, Any]
    ) -> None:
        """Returns the results and the written parameters from the IR, and completes the recipe.

        `appended` has the new items of the leaves that are lists.
        """
        moved = [None if lists.is_traced(x) else moves.outcome(x) for x in self._nodes]
        objects = [node for node in self._nodes if containers.is_object(type(node))]
        direct = trees.Flattener(objects, self._is_leaf)
        direct.add(returned)
        for leaf in filter(_is_data, direct.leaves):
            self._result(leaf)
        written = [
            (i, x) for i, x in enumerate(parameters) if isinstance(x, Array) and x._cell.writes
        ]
        ties = {self._result(array).number: number for number, array in written}
        count = len(self._results)
        self._flattener = trees.Flattener(self._nodes, self._is_leaf)
        for number, node in enumerate(self._nodes):
            if lists.is_traced(node):
                self._unpack(number)
        for number, node in enumerate(self._nodes):
            if moved[number] is not None:
                self.changed.append(number)
                now = self._leaf(moved[number], is_returned=False)
                self.recipe.step(successors.refill, self._made[number], now)
            elif self._before[number] and not containers.is_unchanged(node, *self._before[number]):
                self.changed.append(number)
                self._write_back(number)
        for leaf, items in appended.items():
            self.recipe.step(list.extend, Ref("input", leaf), self._tree(items))
        self.recipe.answer = self._tree(returned, is_returned=True)
        self.has_hidden_results = len(self._results) > count
        functions.return_inferred([value for _, _, value in self._results.values()], ties)

    def _unpack(self, number: int) -> None:
        node, rows = self._nodes[number], self._made[number]
        if long_lists.is_changed(node):
            self.changed.append(number)
            rows = self.recipe.step(long_lists.write_back, rows, *self._contents(node))
        self._rows[id(node)] = rows

    def _contents(self, traced: lists.TracedList) -> list[Ref]:
        arrays = [self._result(array.copy()) for array in traced.arrays()]
        return [self.recipe.constant(traced.layout), *arrays]

    def _is_leaf(self, value: Any) -> bool:
        return self._is_captured(value) or bool(successors.line_of(value))

    def _result(self, leaf: Any) -> Ref:
        if id(leaf) not in self._results:
            value = leaf if isinstance(leaf, Value) else operands.as_array(leaf)
            self._results[id(leaf)] = Ref("result", len(self._results)), leaf, value
        return self._results[id(leaf)][0]

    def _leaf(self, leaf: Any, is_returned: bool) -> Ref:
        if id(leaf) in self._inputs and not (is_returned and _is_data(leaf)):
            return self._inputs[id(leaf)]
        if _is_data(leaf):
            return self._result(leaf)
        leaf = moves.current(leaf)
        if isinstance(leaf, tables.TracedTable):
            parts = [x for x in (leaf.alive, leaf.keys_, leaf.values_) if x is not None]
            refs = [self._leaf(part, is_returned) for part in parts]
            return self.recipe.step(tables.to_python, self.recipe.constant(leaf.layout), *refs)
        if isinstance(leaf, Maybe):
            return self.recipe.step(_if_present, self._tree(leaf.value), self._result(leaf.present))
        if isinstance(leaf, OneOf):
            options = self.recipe.constant(leaf.options)
            return self.recipe.step(operator.getitem, options, self._result(leaf.index))
        if isinstance(leaf, nested.Row) and (rows := self._rows.get(id(leaf.owner))):
            return self.recipe.step(operator.getitem, rows, self._tree(leaf.number))
        if isinstance(leaf, lists.TracedList):
            return self.recipe.step(nested.to_python, *self._contents(leaf))
        if not self._is_captured(leaf):
            _require_constant(leaf, "return" if is_returned else "leave in an argument")
        constant = self.recipe.constant(leaf)
        # Such as a bytearray, which one caller could change under the next.
        return (
            self.recipe.step(copy.copy, constant) if isinstance(leaf, MutableSequence) else constant
        )

    def _tree(self, tree: Any, is_returned: bool = False) -> Ref:
        start = len(self._flattener.leaves)
        structure = self._flattener.add(tree)
        leaves = [self._leaf(leaf, is_returned) for leaf in self._flattener.leaves[start:]]
        return self._build(structure, iter(leaves))

    def _build(self, structure: trees.Structure, leaves: Iterator[Ref]) -> Ref:
        """The steps of `trees.unflatten`. The usual containers need only built-in functions."""
        if not isinstance(structure, trees.Node):
            return next(leaves) if structure is None else self._made[structure]
        recipe, form = self.recipe, _with_plain_keys(structure.plain_form)
        type_ = recipe.constant(form.type)
        if is_mutable := containers.is_mutable(form.type):
            self._made.append(made := recipe.step(containers.base_of(form.type).__new__, type_))
        parts = [self._build(child, leaves) for child in structure.children]
        if not is_mutable:
            if form.attributes or containers.base_of(form.type) is not tuple:
                return recipe.step(trees.joined, recipe.constant(form), *parts)
            items = recipe.step(pack, *parts)
            return items if form.type is tuple else recipe.step(tuple.__new__, type_, items)
        if form.type is list:
            recipe.step(list.extend, made, recipe.step(pack, *parts))
        elif _is_assignable(form):
            self._assign(made, form, dict(enumerate(parts)))
        else:
            recipe.step(containers.fill, made, recipe.constant(form), *parts)
        return made

    def _write_back(self, number: int) -> None:
        target, (old_form, old) = self._made[number], self._before[number]
        found = containers.split(self._nodes[number])
        if found is None or found[0].type is not old_form.type:
            raise TraceError(f"a kernel cannot change the class of a {old_form.type.__name__}")
        form, parts = found
        is_alike = containers.is_same_form(form, old_form) and len(parts) == len(old)
        if is_alike and (form.type is list or _is_assignable(form)):
            rebound = {i: self._tree(part) for i, part in enumerate(parts) if part is not old[i]}
            self._assign(target, form, rebound)
        else:
            form, refs = _with_plain_keys(form), list(map(self._tree, parts))
            self.recipe.step(containers.fill, target, self.recipe.constant(form), *refs)

    def _assign(self, target: Ref, form: Form, parts: dict[int, Ref]) -> None:
        recipe, keys = self.recipe, form.keys or form.attributes
        has_names = any(isinstance(name, str) for name in form.attributes)
        items = recipe.step(vars, target) if has_names else target
        for number, part in parts.items():
            key: Any = keys[number] if keys else number
            if form.attributes and not isinstance(key, str):
                recipe.step(key.__set__, target, part)
            else:
                recipe.step(operator.setitem, items, recipe.constant(key), part)


def _if_present(value: Any, is_present: bool) -> Any:
    return value if is_present else None


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, Value | np.ndarray)


def _is_assignable(form: Form) -> bool:
    return (form.type is dict and form.keys is not None) or containers.is_object(form.type)


def _with_plain_keys(form: Form) -> Form:
    return form._replace(keys=form.keys and _plain_key(form.keys))


def _plain_key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    if isinstance(key, Scalar):  # hashing it has already made it known
        return key._number("A key")
    _require_constant(key, "hand back a key that is")
    return key


def _require_constant(leaf: Any, verb: str) -> None:
    """Refuses what every call could not hand out as it is."""
    name = type(leaf).__name__
    if isinstance(leaf, Var):
        raise TraceError(f"a kernel cannot {verb} an mb.var", fix="Use its .value.")
    if isinstance(leaf, str | bytes) and text.has_placeholder(str(leaf)):
        message = f"a kernel cannot {verb} text that is made from a traced value"
        raise TraceError(message, fix="Return the value, and format it outside the kernel.")
    if isinstance(leaf, Iterator):
        raise TraceError(f"a kernel cannot {verb} a {name}", fix="Make a list or a tuple of it.")
    if surroundings.holds_traced(leaf):
        fix = "Keep arrays and numbers in tuples, lists, dicts or plain objects."
        raise TraceError(f"a kernel cannot {verb} a {name} that holds a traced value", fix=fix)
