"""What a loop can count through: ranges, arrays, and `zip` and its kin over those."""

import builtins
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import DomainError, TraceError, UnsupportedError
from ...ir import routines, symbolic, trace
from ...ir.symbolic import Index
from ..arrays import creation
from ..core import dispatch, hooks, ownership
from ..core.values import Array, Value, as_index, from_index
from . import attempts, moves, successors
from .attempts import MANY
from .choices import gathered
from .generators import Clause, Generator
from .lists import TracedList
from .tables import TracedTable


@dataclass(frozen=True)
class Counted:
    """One item for each position in a box. A span whose end is before its start is empty."""

    spans: tuple[tuple[Index, Index], ...]
    item: Callable[..., Any]

    @functools.cached_property
    def length(self) -> Index:
        sizes = [stop - start for start, stop in self.spans]
        return sizes[0] if len(sizes) == 1 else symbolic.product(map(symbolic.relu, sizes))

    def nth(self, number: Index) -> Any:
        position: list[Index] = []
        for start, stop in self.spans[:0:-1]:
            size = symbolic.maximum(stop - start, 1)
            position, number = [start + number % size, *position], number // size
        return self.item(*(start + number for start, _ in self.spans[:1]), *position)

    def part(self, first: Index, last: Index) -> "Counted":
        """The items from the `first` to before the `last`."""
        if first == 0 and last == self.length:
            return self
        if len(self.spans) != 1:
            return Counted(((first, last),), self.nth)
        return Counted(((self.spans[0][0] + first, self.spans[0][0] + last),), self.item)

    def specialised(self) -> "Counted":
        """The same, with a static length, which must not depend on the data."""
        bounds = [from_index(bound) for span in self.spans for bound in span]
        if any(trace.current().origin(x.value) == "data" for x in bounds if isinstance(x, Value)):
            return Counted(((0, operator.index(from_index(self.length))),), self.nth)
        known = list(map(operator.index, bounds))
        return replace(self, spans=tuple(zip(known[::2], known[1::2], strict=True)))

    def mapped(self, function: Callable[[Any], Any]) -> "Counted":
        return replace(self, item=lambda *position: function(self.item(*position)))


def of_range(what: str, start: Any, stop: Any = None, step: Any = 1) -> Counted:
    start, stop = (0, start) if stop is None else (start, stop)
    first, last, stride = (as_index(x, f"a bound of {what}") for x in (start, stop, step))
    if stride == 1:
        return Counted(((first, last),), from_index)
    if stride == -1:
        count = first - last
    elif isinstance(stride, int) and stride:
        count = symbolic.ceildiv(
            symbolic.relu((last - first) * (1 if stride > 0 else -1)), abs(stride)
        )
    else:
        size = symbolic.maximum(stride, -stride)
        routines.require([size - 1], DomainError, f"the step of {what} cannot be zero")
        count = -as_index(from_index(first - last) // from_index(stride))
    return Counted(((0, count),), lambda k: from_index(first + k * stride))


def _of_array(array: Any) -> Counted:
    def item(k: Index) -> Any:
        if isinstance(array, dispatch.Overriding):
            return array._nth(from_index(k))
        is_captured = isinstance(array, np.ndarray) and not isinstance(k, int)
        return (creation.captured(array) if is_captured else array)[from_index(k)]

    return Counted(((0, as_index(array.shape[0])),), item)


class Range:
    """A `range` with a traced bound. For anything but a loop, it needs the bounds' values."""

    def __init__(self, *bounds: Any) -> None:
        self.counted = of_range("range", *bounds)
        bounds = tuple(from_index(as_index(bound)) for bound in bounds)
        self.start, self.stop, self.step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]

    @classmethod
    def _make(cls, bounds: Sequence[Any]) -> Any:
        return range_(*bounds)

    @functools.cached_property
    def _known(self) -> range:
        return range(self.start, self.stop, self.step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._known, name)

    def __iter__(self) -> Iterator[int]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def __getitem__(self, key: Any) -> Any:
        return self._known[key]

    def __eq__(self, other: object) -> bool:
        return self._known == other

    def __hash__(self) -> int:
        return hash(self._known)

    def __repr__(self) -> str:
        return repr(self._known)


class NumbaRange(Range):
    """`numba.prange`."""


class Cursor:
    """An iterator that a loop can take over."""

    def __init__(self, counted: Counted, *sources: Any) -> None:
        self._counted: Counted | None = counted
        self._done = 0
        self._lengths: list[tuple[TracedList, Index]] = []  # of the lists that it has counted
        for source in sources:
            self._lengths += source._lengths if isinstance(source, Cursor) else []
            self._lengths += [(source, source.length)] if isinstance(source, TracedList) else []
        ownership.made(self)

    def take(self) -> Counted:
        """The items that are left. How many of them a loop uses may not be known, so all go."""
        if (counted := self._counted) is None:
            raise TraceError("an iterator was used again after a loop", fix="Make a new one.")
        for source, length in self._lengths:
            message = "a list has gone from {} items to {} under an iterator"
            routines.require_equal(length, moves.current(source).length, UnsupportedError, message)
        trace.on_discard(functools.partial(setattr, self, "_counted", counted))
        self._counted, trace.current().has_guessed = None, True
        return counted.part(self._done, counted.length) if self._done else counted

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        counted = self._counted or self.take()
        with attempts.as_a_last_resort():
            length = operator.index(from_index(counted.length))
        if self._done >= length:
            raise StopIteration
        self._done += 1
        return counted.nth(self._done - 1)


def is_counted(value: Any) -> bool:
    if isinstance(value, range):
        return max(abs(value.start), abs(value.stop), abs(value.step)) < 2**62
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    if type(value) in (str, bytes):
        return len(value) > MANY
    if isinstance(value, Cursor):
        return trace.current().unroll_limit < math.inf  # which is how a second use comes to work
    return isinstance(value, Range | TracedList) or (isinstance(value, Array) and value.ndim > 0)


def needs_a_loop(value: Any) -> bool:
    """Whether one of Python's built-ins may be unable to consume `value` by itself."""
    if isinstance(value, tuple):
        return any(isinstance(item, Value) for item in value)
    is_ours = isinstance(value, Range | Cursor | Generator | Array | TracedList | TracedTable)
    return is_ours or has_own_iterator(value)


def has_own_iterator(value: Any) -> bool:
    """Whether the user has written its `__iter__`, and it is no iterator itself."""
    return bool(hooks.protocol(value, "__iter__")) and not hasattr(type(value), "__next__")


def run_time_length(value: Any) -> Index | None:
    """That of a list or an array, unless Python can know it."""
    shape = (
        (value.length,)
        if isinstance(value, TracedList)
        else value._shape
        if isinstance(value, Array)
        else ()
    )
    return shape[0] if shape and not isinstance(shape[0], int) else None


def is_long(value: Any) -> bool:
    """Whether `value` is better consumed by a loop of the program than by one of Python's."""
    if isinstance(value, range | np.ndarray):
        return is_counted(value) and len(value) > MANY
    return is_counted(value) or isinstance(value, Generator)


def counted(value: Any) -> Counted:
    """The items of something that `is_counted`."""
    if isinstance(value, range):
        return of_range("range", value.start, value.stop, value.step)
    if isinstance(value, Range):
        return value.counted
    if isinstance(value, str | bytes):
        return Counted(
            ((0, len(value)),),
            lambda k: value[k] if isinstance(k, int) else gathered(value, from_index(k)),
        )
    if isinstance(value, TracedList):
        return Counted(((0, value.length),), lambda k: moves.current(value).visit(k))
    return value.take() if isinstance(value, Cursor) else _of_array(value)


class Entries(Clause):
    """A view of a table: `part` of it and of the number of each entry that has not been removed."""

    def __init__(self, table: TracedTable, part: Callable[[Any, Any], Any] | None = None) -> None:
        self.table, self.are_keys = functools.partial(moves.current, table), part is None
        self._count, found = table.alive.length, part or (lambda now, at: now.keys_[at])
        super().__init__(
            Range(from_index(self._count)), lambda at: found(self.table(), at), self._is_alive
        )

    def _is_alive(self, entry: Any) -> Any:
        message = "a dict has gained a key under a loop or a view"
        routines.require([self._count - self.table().alive.length], UnsupportedError, message)
        return self.table().alive[entry] > 0

    def __eq__(self, other: object) -> bool:
        raise successors.refusal("a comparison of views")


def iterable(value: Any) -> Any:
    """What to go through in place of `value`. A set that the data fills has no order."""
    value = moves.iterated(value)
    is_dict = isinstance(value, TracedTable) and value.layout.values
    return Entries(value) if is_dict else value


def looped(value: Any) -> Any:
    """`iterable`, for a place that is sure to go through `value`."""
    return iterable(hooks.protocol(value, "__iter__")(value) if has_own_iterator(value) else value)


# Stand-ins for Python's and NumPy's iterators.


def range_(*bounds: Any) -> Any:
    is_traced = 0 < len(bounds) <= 3 and any(isinstance(bound, Value) for bound in bounds)
    return Range(*bounds) if is_traced else range(*bounds)


def enumerate_(iterable: Any, start: Any = 0) -> Any:
    if not _are_temporary([iterable]):
        return ownership.made(enumerate(iterable, start))
    items, first = counted(iterable), as_index(start, "enumerate's start")
    pairs = Counted(((0, items.length),), lambda k: (from_index(first + k), items.nth(k)))
    return Cursor(pairs, iterable)


def zip_(*iterables: Any, strict: bool = False) -> Any:
    if not iterables or not _are_temporary(iterables):
        return ownership.made(zip(*iterables, strict=strict))
    columns = [counted(iterable) for iterable in iterables]
    lengths = [column.length for column in columns]
    for length in lengths[1:] if strict else ():
        message = "zip() got arguments of the lengths {} and {}"
        routines.require_equal(
            symbolic.relu(lengths[0]), symbolic.relu(length), DomainError, message
        )
    length = functools.reduce(symbolic.minimum, lengths)
    rows = Counted(((0, length),), lambda k: tuple(column.nth(k) for column in columns))
    return Cursor(rows, *iterables)


def _are_temporary(iterables: Sequence[Any]) -> bool:
    """Whether all can be counted, and none is an iterator that is there twice."""
    cursors = [id(iterable) for iterable in iterables if isinstance(iterable, Cursor)]
    return all(map(is_counted, iterables)) and len({*cursors}) == len(cursors)


def reversed_(sequence: Any, /) -> Any:
    if isinstance(sequence, Cursor) or not is_counted(sequence):
        return ownership.made(builtins.reversed(sequence))
    items = counted(sequence)
    return Cursor(Counted(((0, items.length),), lambda k: items.nth(items.length - 1 - k)))


def _of_shape(shape: Sequence[Any]) -> Counted:
    sizes = [as_index(size, "a size") for size in shape]
    for size in sizes:
        routines.require([size], DomainError, "a shape cannot have the negative size {}", size)
    return Counted(tuple((0, size) for size in sizes), lambda *at: tuple(map(from_index, at)))


def ndindex(*shape: Any) -> Cursor:
    return Cursor(_of_shape(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape))


def ndenumerate(arr: Any) -> Cursor:
    array = arr if isinstance(arr, Array) else creation.captured(np.asarray(arr))
    return Cursor(_of_shape(array.shape).mapped(lambda at: (at, array[at])))


def product(*iterables: Any, repeat: int = 1) -> Any:
    """`itertools.product`, which copies its arguments and so is a loop only over ranges."""
    if not all(isinstance(x, range | Range) and is_counted(x) for x in iterables):
        return ownership.made(itertools.product(*iterables, repeat=repeat))
    return Cursor(nest([counted(iterable) for iterable in iterables] * repeat))


def nest(axes: Sequence[Counted]) -> Counted:
    """Each combination of one item from each axis."""

    def item(*position: Index) -> tuple[Any, ...]:
        return tuple(axis.item(k) for axis, k in zip(axes, position, strict=True))

    return Counted(tuple(axis.spans[0] for axis in axes), item)
