"""How a function that calls itself is given its arguments: as numbers, and as flat buffers."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...ir import dtypes, mlir, structured, symbolic, trace
from ...ir.dtypes import DType
from ...ir.mlir import DYNAMIC, ir
from ...ir.registers import Reg
from ...ir.symbolic import Symbol
from ..core import operands, ownership
from ..core.cells import Cell
from ..core.values import Array, Scalar, Tensor
from ..core.views import View
from . import items, moves, planning, successors
from .lists import TracedList
from .numbers import is_number

_SMALL = 4  # a first axis up to this size stays static


@dataclass(frozen=True)
class _Number:
    dtype: DType
    weak: bool


@dataclass(frozen=True)
class _Array:
    """It is passed as its cell's buffer, its start in that, and its dynamic sizes."""

    dtype: DType
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class _Group:
    """A tuple, or else the layout and the arrays of a list that is passed as a copy."""

    class_: Any
    items: tuple[Hashable, ...]


@dataclass(eq=False)
class _Same:
    """What every call sees for itself, since the function is traced where it is first called."""

    value: Any

    def __eq__(self, other: Any) -> bool:
        mine, theirs = (successors.latest(getattr(x, "value", x), True) for x in (self, other))
        return isinstance(other, _Same) and planning.identity(mine) == planning.identity(theirs)


@dataclass
class Passed:
    """The arguments of one call. A list that is newer than `since` is made by each call anew."""

    since: float
    numbers: list[mlir.Value] = field(default_factory=list)
    arrays: list[Array] = field(default_factory=list)
    lists: list[Any] = field(default_factory=list)  # those that are passed as copies

    def add(self, value: Any) -> Any:
        """Returns the kind of `value`."""
        if isinstance(value, tuple):
            return _Group(type(value), tuple(map(self.add, value)))
        if isinstance(value, Array):
            return self._array(value)
        if is_number(value) and not isinstance(value, bool):
            dtype = operands.result_type(value)
            self.numbers.append(operands.to_reg(value, dtype).value)
            return _Number(dtype, operands.is_weak(value))
        home = moves.home_of(value) if items.is_list(value) else None
        if home and home.serial > self.since:
            self.lists.append(value)
            if not (layout := items.layout_for(value)):
                return _Same(value) if value else _Group(list, ())
            if not isinstance(value, TracedList):
                value = moves.new_container(layout).fill(value)
            return _Group(layout, tuple(self._array(x, most=0) for x in value.arrays()))
        return _Same(value)

    def _array(self, array: Array, most: int = _SMALL) -> _Array:
        if not array._view.is_contiguous:
            array = array.copy()._imitating(array, "a strided view")
        shape = tuple(
            size if isinstance(size, int) and (axis or size <= most) else None
            for axis, size in enumerate(array._shape)
        )
        sizes = (size for size, kept in zip(array._shape, shape, strict=True) if kept is None)
        self.numbers += map(symbolic.to_value, (array._view.origin, *sizes))
        self.arrays.append(array)
        return _Array(array.dtype, shape)

    def types(self) -> list[mlir.Type]:
        return [*(x.type for x in self.numbers), *(_flat_type(x.dtype) for x in self.arrays)]

    def operands(self, written: frozenset[int]) -> list[mlir.Value]:
        """These must be asked for in a region, which has arrays in buffers."""
        buffers = (_buffer(x, number in written) for number, x in enumerate(self.arrays))
        return [*self.numbers, *buffers]


class Received:
    """The same arguments, as the function sees them."""

    def __init__(self, passed: Passed, parameters: list[mlir.Value]) -> None:
        count = len(passed.numbers)
        pairs = zip(parameters[count:], passed.arrays, strict=True)
        self.cells = [_whole(buffer, array) for buffer, array in pairs]
        self.lists: list[Any] = []
        self._numbers: Iterator[mlir.Value] = iter(parameters)
        self._cells = iter(self.cells)

    def take(self, kind: Any) -> Any:
        if isinstance(kind, _Group):
            parts = list(map(self.take, kind.items))
            if isinstance(kind.class_, items.Layout):
                self.lists.append(moves.new_container(kind.class_).assign(parts))
            elif kind.class_ is list:
                self.lists.append(ownership.made([]))
            else:
                return getattr(kind.class_, "_make", kind.class_)(parts)
            return self.lists[-1]
        if isinstance(kind, _Array):
            start, *shape = (
                _size(next(self._numbers)) if x is None else x for x in (None, *kind.shape)
            )
            array = Tensor(next(self._cells), View.whole(tuple(shape), start))
            array._may_be_another = True
            return array
        if isinstance(kind, _Number):
            return Scalar(Reg(next(self._numbers), kind.dtype), kind.weak)
        return kind.value


def _size(value: mlir.Value) -> symbolic.Poly:
    return Symbol(value, 0, None, role="size").poly


def _flat_type(dtype: DType) -> mlir.Type:
    return ir.MemRefType.get([DYNAMIC], dtypes.element_type(dtype))


def _buffer(array: Array, write: bool) -> mlir.Value:
    cell = array._target() if write else array._cell
    memory, count = cell.reach(write), symbolic.product(cell.shape)
    cell.alias_of(array._view).use(write)
    box = structured.Box((0,), (symbolic.from_reg(symbolic.to_reg(count)),), (1,))
    return box.emit("memref.reinterpret_cast", [memory], _flat_type(array.dtype))


def _whole(buffer: mlir.Value, like: Array) -> Cell:
    length = trace.emit("memref.dim", [buffer, symbolic.to_value(0)], ir.IndexType.get())
    return Cell(buffer, (_size(length),), like.dtype)
