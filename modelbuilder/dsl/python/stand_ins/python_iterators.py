"""`map`, `filter` and `itertools`, written out as generators. They are rewritten as users' are."""

import builtins
import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...core.values import Scalar
from ...flow import sequences
from ...flow.generators import Generator
from ...flow.lists import TracedList
from ...flow.tables import is_table
from .python_lists import listed, new_deque
from .python_tables import counter_of, dict_of, dict_of_keys

_NOTHING: Any = object()


def _map(function: Any, *iterables: Any) -> Iterator[Any]:
    for items in zip(*iterables, strict=False):
        yield function(*items)


def _starmap(function: Any, iterable: Any, /) -> Iterator[Any]:
    for items in iterable:
        yield function(*items)


def _filter(function: Any, iterable: Any, /) -> Iterator[Any]:
    for item in iterable:
        if item if function is None else function(item):
            yield item


def _takewhile(function: Any, iterable: Any, /) -> Iterator[Any]:
    for item in iterable:
        if not function(item):
            return
        yield item


def _enumerate(iterable: Any, start: Any = 0) -> Iterator[Any]:
    for item in iterable:
        yield start, item
        start += 1


def _zip(*iterables: Any, strict: bool = False) -> Iterator[Any]:
    """Of sequences, and at most one generator."""
    at = _leader(iterables)
    before, after = iterables[:at], iterables[at + 1 :]
    if any([len(other) == 0 for other in before]):  # noqa: C419
        return
    for count, item in enumerate(iterables[at]):
        if any([len(other) <= count for other in after]):  # noqa: C419
            return
        yield *[other[count] for other in before], item, *[other[count] for other in after]
        if any([len(other) == count + 1 for other in before]):  # noqa: C419
            return


def _chain(*iterables: Any) -> Iterator[Any]:
    yield from _flattened(iterables)


def _flattened(iterables: Any, /) -> Iterator[Any]:
    for iterable in iterables:
        yield from iterable


def _repeat(object: Any, times: Any = None) -> Iterator[Any]:
    if times is None:
        while True:
            yield object
    for _ in range(times):
        yield object


def _count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


def _islice(iterable: Any, *bounds: Any) -> Iterator[Any]:
    wanted = slice(*bounds)
    start = 0 if wanted.start is None else wanted.start
    step = 1 if wanted.step is None else wanted.step
    if start < 0 or step < 1 or (wanted.stop is not None and wanted.stop < 0):
        raise ValueError("the bounds of islice() must be None or not negative")
    stop = None if wanted.stop is None else max(start, wanted.stop)
    if stop is not None and stop == 0:
        return
    for count, item in enumerate(iterable):
        if count >= start and (count - start) % step == 0:
            yield item
        if stop is not None and count + 1 == stop:
            return


def _pairwise(iterable: Any, /) -> Iterator[Any]:
    previous, has_begun = None, False
    for item in iterable:
        if has_begun:
            yield previous, item
        previous, has_begun = item, True


def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total = initial
    if total is not None:
        yield total
    for item in iterable:
        total = item if total is None else total + item if func is None else func(total, item)
        yield total


def _combinations(iterable: Any, r: int) -> Iterator[Any]:
    yield from _chosen(iterable if isinstance(iterable, range) else listed(iterable), 0, r)


def _permutations(iterable: Any, r: Any) -> Any:
    return itertools.permutations(iterable, r.__index__())  # it takes nothing but an int


def _chosen(pool: Any, start: Any, count: int) -> Iterator[Any]:
    if operator.index(count) <= 0:
        yield from itertools.combinations((), count)
        return
    for at in range(start, len(pool)):
        for rest in _chosen(pool, at + 1, count - 1):
            yield pool[at], *rest


def _reduce(function: Any, iterable: Any, initial: Any = _NOTHING, /) -> Any:
    total = None if initial is _NOTHING else initial
    for item in iterable:
        total = item if initial is _NOTHING and total is None else function(total, item)
    if initial is _NOTHING and total is None:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def _next(iterator: Any, default: Any = _NOTHING, /) -> Any:
    for item in iterator:
        return item
    if default is _NOTHING:
        raise StopIteration
    return default


def _fromiter(iter: Any, dtype: Any, count: Any = -1) -> Any:
    items = np.array(listed(iter if count < 0 else _islice(iter, count)), dtype)
    if len(items) < count:
        raise ValueError("iterator too short")
    return items


def _always(*arguments: Any, **options: Any) -> bool:
    return True


def _any_is_long(*arguments: Any, **options: Any) -> bool:
    return any(sequences.is_long(x) or is_table(x) for x in arguments)


def _is_long_alone(*arguments: Any, **options: Any) -> bool:
    return len(arguments) == 1 and not options and _any_is_long(*arguments)


def _is_generator(iterable: Any = None, *others: Any, **options: Any) -> bool:
    return isinstance(iterable, Generator)


def _is_filtered(iterator: Any = None, *others: Any) -> bool:
    """A plain `next` is better for any other, which it leaves usable."""
    return getattr(iterator, "keep", None) is not None and iterator.is_fresh()


def _leader(iterables: Sequence[Any]) -> int:
    """Which of these `zip` loops over. It indexes the others."""
    ranks = [
        2 if isinstance(x, Generator) else sequences.run_time_length(x) is not None
        for x in iterables
    ]
    return ranks.index(max(ranks))


def _are_unlike(*iterables: Any, strict: bool = False) -> bool:
    """Whether Python cannot go through one of these, and a loop cannot count through all."""
    if strict or all(map(sequences.is_counted, iterables)):
        return False
    others = list(iterables)
    leader = others.pop(_leader(iterables))
    is_dynamic = isinstance(leader, Generator) or sequences.run_time_length(leader) is not None
    return is_dynamic and all(
        type(x) in (list, tuple) or (sequences.is_counted(x) and hasattr(x, "__len__"))
        for x in others
    )


# For each function: when to call ours in its place, and ours.
WRITTEN_OUT: dict[Any, tuple[Callable[..., bool], Callable[..., Any]]] = {
    builtins.map: (_any_is_long, _map),
    builtins.filter: (_any_is_long, _filter),
    builtins.enumerate: (_is_generator, _enumerate),
    builtins.zip: (_are_unlike, _zip),
    builtins.iter: (lambda *arguments: isinstance(arguments[-1], TracedList), _chain),
    builtins.next: (_is_filtered, _next),
    builtins.dict: (_is_long_alone, dict_of),
    dict.fromkeys: (_any_is_long, dict_of_keys),
    collections.Counter: (_is_long_alone, counter_of),
    collections.deque: (lambda iterable=(), maxlen=None: sequences.is_long(iterable), new_deque),
    functools.reduce: (_any_is_long, _reduce),
    itertools.accumulate: (_any_is_long, _accumulate),
    itertools.chain: (_any_is_long, _chain),
    itertools.chain.from_iterable: (_always, _flattened),
    itertools.combinations: (_any_is_long, _combinations),
    itertools.count: (_always, _count),
    itertools.islice: (_any_is_long, _islice),
    itertools.pairwise: (_any_is_long, _pairwise),
    itertools.permutations: (lambda iterable, r=None: isinstance(r, Scalar), _permutations),
    itertools.repeat: (_always, _repeat),
    itertools.starmap: (_any_is_long, _starmap),
    itertools.takewhile: (_any_is_long, _takewhile),
    np.fromiter: (_any_is_long, _fromiter),
}


def iterates(function: Any) -> bool:
    """Whether `function`, which is hashable, goes through its arguments."""
    is_others = isinstance(function, type) and function.__module__ == "itertools"
    return is_others or function in WRITTEN_OUT or function in (reversed, itertools.tee)
