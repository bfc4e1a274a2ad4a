"""Leaves out of a call the attributes that a kernel does not read, so they cost no compilation.

Which those are is guessed from the names in its code. The trace gets a stand-in for each, and if
that is touched after all, the guess is mended and the call is taken apart again.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from ...dsl.core import ownership
from ...dsl.core.functions import Spec
from ...dsl.flow import moves
from ...dsl.python import places
from ...errors import TraceError
from . import containers, surroundings, trees
from .constants import is_hashable

Result = TypeVar("Result")

_USES = """abs array bool bytes call complex contains copy deepcopy delitem enter eq float format ge
    getitem gt hash index int invert iter le len lt ne neg pos reduce_ex repr reversed round
    setitem str""".split()
_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()


class NeededError(TraceError):
    def __init__(self, name: str) -> None:
        super().__init__(f"the attribute '{name}' is needed, and was left out of the call")
        self.name = name


class Touched(BaseException):
    """Ends a trace, past everything that would try it another way."""


class Skipped:
    """The leaf for an attribute that is left out. A log is a list that is only appended to."""

    def __init__(self, name: str, value: Any, is_log: bool) -> None:
        self.name, self.value, self.is_log = name, value, is_log


class Unread:
    """Stands for a skipped attribute in the trace."""

    def __init__(self, leaf: int, skipped: Skipped, watch: "Watch") -> None:
        vars(self).update(_leaf=leaf, _skipped=skipped, _watch=watch)

    def _touch(self, *args: Any, **kwargs: Any) -> Any:
        self._watch.touched.append(self._skipped.name)
        raise Touched

    def _class(self) -> type:  # which `isinstance` asks for
        if not self._watch.is_on:
            return Unread
        return list if self._skipped.is_log else self._touch()

    __class__ = property(_class)
    __setattr__ = __delattr__ = _touch

    def __getattr__(self, name: str) -> Any:
        if not self._watch.is_on:
            raise AttributeError(name)
        tail = self._watch.tails.get(self._leaf) if name == "append" else None
        return self._touch() if tail is None else places.attribute(moves.current(tail), name)


for _name in (*_USES, *map("".join, itertools.product(("", "r", "i"), _OPERATORS))):
    setattr(Unread, f"__{_name}__", Unread._touch)


class Watch:
    """One trace's stand-ins, and the list that takes each log's appends, by leaf."""

    def __init__(self, call: trees.Call) -> None:
        self.touched: list[str] = []
        self.is_on = False
        skipped = {i: x for i, x in enumerate(call.leaves) if type(x) is Skipped}
        self.stand_ins = {leaf: Unread(leaf, x, self) for leaf, x in skipped.items()}
        logs = [i for i, x in skipped.items() if x.is_log and not is_shared(call, i)]
        self.tails = {leaf: ownership.made(list[Any]()) for leaf in logs}

    def appended(self) -> dict[int, Any]:
        tails = {leaf: moves.current(tail) for leaf, tail in self.tails.items()}
        return {leaf: tail for leaf, tail in tails.items() if type(tail) is not list or tail}

    def __enter__(self) -> None:
        self.is_on = True

    def __exit__(self, *error: object) -> None:
        self.is_on = False
        if self.touched:  # even if the function has caught that
            raise Touched(self.touched[0])


def given(leaf: Any) -> Any:
    return leaf.value if type(leaf) is Skipped else leaf


def is_shared(call: trees.Call, leaf: int) -> bool:
    """Whether a log is also somewhere else in the call, where an append would have to show."""
    log = given(call.leaves[leaf])
    return sum(given(x) is log for x in (*call.leaves, *call.nodes)) > 1


def skipping_like(call: trees.Call) -> Callable[[str, Any], Any]:
    """`Mentions.sifted`, as it was when it made `call`."""
    skipped = [x for x in call.leaves if type(x) is Skipped]
    names, logs = {x.name for x in skipped}, {x.name for x in skipped if x.is_log}
    return lambda name, value: _skipped(name, value, name in logs) if name in names else value


def _skipped(name: str, value: Any, is_appended: bool) -> Any:
    """Numbers, functions and simple constants stay in a call, where they cost nothing."""
    if callable(value) or isinstance(value, Spec):
        return value
    class_: Any = type(value)
    is_costly = class_ is str or containers.base_of(class_) or not is_hashable(value)
    return Skipped(name, value, is_appended and class_ is list) if is_costly else value


class Mentions:
    """The names that a function reads, with the functions and methods that it may call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._read, self._appended = {"__call__"}, set[str]()
        self._seen: set[Any] = set()
        self._members: dict[str, list[Any]] = {}  # of the classes so far, not yet called for

    def attempt(
        self,
        use: Callable[[trees.Call], Result],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        **options: bool,
    ) -> Result:
        """`use` of the call, with as many attributes left out as it can do without."""
        while True:
            known = len(self._read), len(self._appended)
            call = trees.Call.of(args, kwargs, attribute=self.sifted, **options)
            if any(type(leaf) is Skipped for leaf in call.leaves):
                self._follow([self._function, *map(type, call.nodes), *call.leaves])
            if known == (len(self._read), len(self._appended)):
                try:
                    return use(call)
                except NeededError as needed:
                    if needed.name in self._read:  # it is about another kernel
                        raise
                    self._read.add(needed.name)

    def sifted(self, name: str, value: Any) -> Any:
        """What goes into a call for an attribute."""
        return value if name in self._read else _skipped(name, value, name in self._appended)

    def _follow(self, roots: Iterable[Any]) -> None:
        pending = [x for x in roots if callable(x)]
        while True:
            for name in self._read & self._members.keys():
                pending += self._members.pop(name)
            if not pending:
                return
            pending += self._inside(pending.pop())

    def _inside(self, value: Any) -> list[Any]:
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, MethodType):
            return [value.__func__]
        if isinstance(value, functools.partial | functools.cached_property):
            return [value.func]
        if not isinstance(value, FunctionType | type):
            return [type(value), *_wrapped(value)]
        if (key := getattr(value, "__code__", value)) in self._seen:
            return []
        self._seen.add(key)
        if isinstance(value, type):
            for name, member in {} if surroundings.is_library(value) else vars(value).items():
                self._members.setdefault(name, []).append(member)
            return list(value.__bases__)
        if not surroundings.is_library(value):
            self._note(value.__code__)
        return [variable.before for variable in surroundings.variables_of(value)]

    def _note(self, code: CodeType) -> None:
        steps = (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
        for step, following in itertools.pairwise(steps):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                (self._appended if following.argval == "append" else self._read).add(step.argval)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._note(constant)


def _wrapped(value: Any) -> list[Any]:
    """The function inside a kernel, a static method or another wrapper."""
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    found = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
    return [found] if callable(found) else []
