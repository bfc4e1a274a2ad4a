"""Gives groups that differ only in their operands one function, so like layers compile once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ....fusion.formulas import Apply, Constant, Given, Load, Node, Storage, in_order
from ....fusion.grouping import Group
from ....ir import mlir
from ....ir.dtypes import I32, I64
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.symbolic import Index, Symbol
from ...llvm import constants, unit
from ...llvm.pointers import Pointer, call, parts
from . import tasks


class _Pattern:
    """All that the code for a group depends on, with its operands numbered as they are met."""

    def __init__(self, group: Group) -> None:
        self.operands: dict[mlir.Value, int] = {}
        self.constants: list[Storage] = []
        self.facts: list[Hashable] = [unit.frame().serial]
        self._numbers: dict[Node | Storage | Symbol, int] = {}
        for part in group.parts or [group]:
            self.facts.append((group.shared, part.shared))
            for stage in part.stages:
                for node in in_order(stage.roots, self._numbers.__contains__):
                    self._numbered(node, self._node)
                roots = tuple(map(self._numbers.get, stage.roots))
                kind = stage.reduced, stage.combine, stage.column_loops, stage.skips_masked
                self.facts.append((*kind, roots, *map(self._index, stage.loops)))

    def _numbered(self, item: Any, describe: Callable[[Any], Hashable]) -> int:
        if item not in self._numbers:
            self.facts.append(describe(item))
            self._numbers[item] = len(self._numbers)
        return self._numbers[item]

    def _operand(self, value: mlir.Value) -> Hashable:
        if (source := mlir.producer(value)) is not None and source.name == "arith.constant":
            return str(source.attributes["value"])  # which the function has a copy of
        number = self.operands.setdefault(value, len(self.operands))
        return number, str(value.type), value in unit.current().bases

    def _index(self, index: Index | None) -> Hashable:
        if index is None or isinstance(index, int):
            return index
        return tuple(
            (factor, *(self._numbered(symbol, self._symbol) for symbol in monomial))
            for monomial, factor in sorted(index.terms.items())
        )

    def _symbol(self, symbol: Symbol) -> Hashable:
        operand = None if symbol.value is None else self._operand(symbol.value)
        if symbol.definition:
            return operand, symbol.definition[0], *map(self._index, symbol.definition[1:])
        bounds = map(self._index, (symbol.low, symbol.high))
        return symbol if operand is None else operand, symbol.role, *bounds

    def _storage(self, storage: Storage) -> Hashable:
        if storage.constant is not None:
            self.constants.append(storage)
        is_passed = storage.constant is None and storage.pointer is not None
        place = self._operand(storage.pointer.value) if is_passed else storage.constant is None
        return place, storage.dtype, storage.is_temporary, *map(self._index, storage.shape)

    def _node(self, node: Node) -> Hashable:
        indices: tuple[Index, ...] = node.indices
        detail: Hashable = None
        if isinstance(node, Apply):
            detail = node.operation
        elif isinstance(node, Constant) and node.number is not None:
            detail = np.asarray(node.number, node.dtype).tobytes()
        elif isinstance(node, Given):
            detail = tuple(self._operand(reg.value) for reg in parts(node.value))
        elif isinstance(node, Load):
            detail = self._numbered(node.storage, self._storage)
            indices = (node.offset - node.storage.bias, *node.strides)
        inputs = tuple(map(self._numbers.get, node.inputs))
        return type(node).__name__, node.dtype, detail, inputs, *map(self._index, indices)


class _Hidden(NamedTuple):
    """An argument that is one of a pattern's constants, perhaps packed."""

    position: int
    packing: tuple[int, ...]


@contextmanager
def _from_first_elements(group: Group) -> Iterator[None]:
    """Points into the arrays that `group` uses a part of, so that `w[0]` and `w[1]` look alike."""
    moved, bases = {}, unit.current().bases
    for place in (x for stage in group.stages for x in (stage.target, *stage.reads)):
        storage, pointer = place.storage, place.storage.pointer
        if (
            storage not in moved
            and storage.constant is None
            and pointer
            and not storage.is_temporary
        ):
            moved[storage] = pointer, storage.bias
            start = place.offset if isinstance(place.offset, int) else place.offset.terms.get((), 0)
            storage.pointer, storage.bias = pointer + start, storage.bias + start
            if pointer.value in bases:
                bases.add(storage.pointer.value)
    yield
    for storage, (pointer, bias) in moved.items():
        storage.pointer, storage.bias = pointer, bias


class Functions:
    """The functions that have been emitted for groups."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[str, list[int | _Hidden]]] = {}

    def call(self, group: Group, emit: Callable[[], None]) -> None:
        """Calls a function for `group`. If there is none yet, `emit` writes its body."""
        with _from_first_elements(group):
            self._call(_Pattern(group), emit)

    def _call(self, pattern: _Pattern, emit: Callable[[], None]) -> None:
        if (key := tuple(pattern.facts)) not in self._known:
            with tasks.outlined(["noinline"]) as passed:
                name = mlir.attribute(unit.frame().op, "sym_name")
                emit()
            sources = [x for value in passed if (x := _source(value, pattern)) is not None]
            if len(sources) == len(passed):
                self._known[key] = name, sources
            return
        (name, sources), operands = self._known[key], list(pattern.operands)
        arguments: list[Any] = [unit.frame().error]
        for source in sources:
            if isinstance(source, _Hidden):
                storage = pattern.constants[source.position]
                assert storage.constant is not None
                hidden = constants.Hidden(storage.constant, source.packing)
                arguments.append(constants.pointer_to(hidden, storage.dtype))
            elif isinstance(operands[source].type, ir.IndexType):
                arguments.append(Reg(operands[source]).cast(I64))
            else:
                arguments.append(Pointer(operands[source]))
        tasks.pass_on(call(name, arguments, I32))


def _source(value: mlir.Value, pattern: _Pattern) -> int | _Hidden | None:
    """Where another group of this pattern will find its own argument in place of `value`."""
    if value in pattern.operands:
        return pattern.operands[value]
    if (cast := mlir.producer(value)) is not None and cast.name == "arith.index_cast":
        return pattern.operands.get(cast.operands[0])
    numbers = [storage.constant for storage in pattern.constants]
    for hidden, pointer in unit.current().frames[0].constants.items():
        if pointer.value == value and numbers.count(hidden.number) == 1:
            return _Hidden(numbers.index(hidden.number), hidden.packing)
    return None
