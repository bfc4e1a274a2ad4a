"""Iterators that Python can run, and that a loop can instead take over before their first item."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from ...ir import trace
from ..core import ownership
from . import attempts, successors


class Generator:
    """A call of a generator function. `feed` runs it with a loop, which takes what it yields."""

    def __init__(self, plain: Callable[[], Iterator[Any]], feed: Callable[[Any], Any]) -> None:
        self._plain, self.feed = plain, feed
        self._items: Iterator[Any] | None = None
        ownership.made(self)

    def is_fresh(self) -> bool:
        return self._items is None and trace.current().unroll_limit < math.inf

    def _running(self) -> Any:
        if self._items is None:
            self._items = self._plain()
        return self._items

    def __iter__(self) -> "Generator":
        return self

    def __next__(self) -> Any:
        with attempts.as_a_last_resort():
            return next(self._running())

    def send(self, value: Any) -> Any:
        return self._running().send(value)

    def throw(self, *error: Any) -> Any:
        return self._running().throw(*error)

    def close(self) -> Any:
        return self._running().close()


class Clause(Generator):
    """One `for` of a comprehension. If it `nests`, each element is the next one."""

    def __init__(
        self,
        source: Any,
        element: Callable[[Any], Any],
        keep: Callable[[Any], Any] | None = None,
        nests: bool = False,
        is_eager: bool = False,  # it is not part of a generator expression
    ) -> None:
        super().__init__(self._elements, lambda loop: loop.through(self))
        self.source, self.element, self.keep = source, element, keep
        self.nests, self.is_eager = nests, is_eager

    def _elements(self) -> Iterator[Any]:
        for item in successors.watched(self.source):
            if not self.keep or self.keep(item):
                yield from self.element(item) if self.nests else [self.element(item)]


def called(plain: Callable[..., Any], feeding: Callable[..., Any], *arguments: Any) -> Any:
    if not trace.is_tracing():
        return plain(*arguments)
    return Generator(lambda: plain(*arguments), lambda loop: feeding(*arguments, loop))
