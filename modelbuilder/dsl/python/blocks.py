"""One call of a rewritten function: its variables, and the statements that have blocks."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import trace
from ..core.values import Array, Scalar
from ..flow import attempts, branches, joins, loops, moves, parallel, raising, sequences
from ..flow.choices import UNBOUND, Lost, Maybe
from ..flow.items import is_list
from ..flow.joins import Block, Join, Variable
from ..flow.loops import Loop, Names
from . import control
from .calls import callee
from .operators import protocol
from .rewriter.scopes import CONSUMER
from .rewriter.sites import Site
from .stand_ins import python_builtins, python_lists

Body = Callable[[Any, Any], bool | None]

_IDENTITIES = {"add": 0, "mul": 1, "xor": 0}


class Frame:
    def __init__(self, cells: FunctionType, shared: Sequence[str], captured: Sequence[str]) -> None:
        pairs = zip(cells.__code__.co_freevars, cells.__closure__ or (), strict=True)
        self._variables = {name: Variable(f"'{name}'", cell) for name, cell in pairs}
        consumer = self._variables.pop(CONSUMER, None)
        self._consumer: Loop | None = consumer.get() if consumer else None
        self._fed = self._consumer.names if self._consumer else Names()
        self._shared, self._captured = self._named(shared), self._named(captured)
        self._result = joins.variable("the result", None)

    def _named(self, names: Iterable[str]) -> list[Variable]:
        return [self._variables[name] for name in sorted(names) if name != CONSUMER]

    def _carried(self, site: Site, names: frozenset[str]) -> list[Variable]:
        kept = {x for x in names & site.in_place if _is_mutable(self._variables[x].get())}
        return self._named(names - kept)

    def _of_branch(self, site: Site) -> tuple[list[Variable], list[Variable]]:
        """The variables that are live after a statement, and all that it assigns."""
        fed = self._fed if CONSUMER in site.assigned else Names()
        live, assigned = self._carried(site, site.after), self._named(site.assigned)
        return [*live, *fed.again], [*assigned, *fed.assigned]

    def run(self, body: Block) -> Any:
        shared = joins.paths().shared
        self._end = Join([self._result, *shared, *self._fed.again])
        shared += self._shared
        try:
            if self._end.after(lambda: body() or self.return_(None)):
                raise raising.Unreachable
        finally:
            del shared[len(shared) - len(self._shared) :]
        for variable in self._captured if self._end.edges else ():
            message = f"{variable.name} is used after its function, whose return the data decides"
            variable.set(Lost(TraceError(message)))
        return branches.result_of(self._result)

    def return_(self, value: Any) -> bool:
        self._result.set(value)
        return self._end.jump()

    def branch(self, site: Site, condition: Any, then: Block, otherwise: Block) -> bool:
        if not isinstance(condition, Scalar):
            return bool(then() if condition else otherwise())
        condition = branches.truth(condition, site.traits.has_try)
        return branches.branch(condition, then, otherwise, *self._of_branch(site))

    def _loop(self, site: Site, body: Body, kind: str = "") -> Loop:
        again, after = (self._carried(site, names) for names in (site.again, site.after))
        is_plain = not any(_is_traced(variable.get()) for variable in self._named(site.reads))
        names = Names(self._named(site.assigned), again, after)
        traits = replace(site.traits, kind=kind, is_plain=is_plain)
        if self._consumer and CONSUMER in site.assigned:
            names, traits = self._consumer.feeding(names, traits)
        return Loop(body, names, traits)

    def repeat(self, site: Site, test: Callable[[], Any], body: Body, otherwise: Block) -> bool:
        return self._loop(site, body).repeat(test, otherwise)

    def loop(self, site: Site, items: Any, body: Body, otherwise: Block | None) -> bool:
        if site.resizes and is_list(items):
            items = callee(python_lists.as_it_grows)(items)
        items = sequences.looped(items)
        if isinstance(items, sequences.NumbaRange):
            try:  # Numba runs it serially unless it is told otherwise, so that must work too
                self._parallel(site, items.counted, body)
            except Exception:
                return self._loop(site, body).over(items, otherwise)
            return bool(otherwise and otherwise())
        if not isinstance(items, control.Repetition):
            return self._loop(site, body).over(items, otherwise)
        if items.kind == "mb.prange":
            self._parallel(site, items.counted(), body)
            return bool(otherwise and otherwise())
        loop = self._loop(site, body, items.kind)
        return (
            loop.repeat(items.test, otherwise)
            if items.test
            else loop.over(items.counted(), otherwise)
        )

    def _parallel(self, site: Site, items: sequences.Counted, body: Body) -> None:
        if CONSUMER in site.assigned:
            raise TraceError("a generator cannot yield inside mb.prange")
        reductions = []
        for name in sorted(site.read_first):
            variable, how = self._variables[name], site.reductions.get(name)
            is_updated = name in site.in_place and isinstance(variable.get(), Array)
            if variable.get() is UNBOUND or isinstance(variable.get(), Lost | Maybe):
                continue  # so no iteration can read what another has assigned
            if how:
                combine = _combiner(how, is_updated)
                reductions.append(parallel.Reduction(variable, combine, _IDENTITIES.get(how)))
            elif not is_updated:
                raise parallel.race(variable.name)
        reduced = [reduction.variable for reduction in reductions]
        private = [x for x in self._carried(site, site.assigned) if x not in reduced]
        counter = self._variables[site.counter] if site.counter in site.after else None
        parallel.run(items, body, reductions, private, counter, site.traits)

    def within(self, site: Site, manager: Any, body: Callable[[Any], bool | None]) -> bool:
        if isinstance(manager, control.Branch):
            return manager.around(lambda: body(None), *self._of_branch(site))
        region, error = trace.current().region, None
        with _Managed(manager) if protocol(manager, "__enter__") else manager as value:
            try:
                if trace.current().region is not region:
                    loops.require_unchanged(lambda: body(value), self._carried(site, site.after))
                    return False
                if _is_inert(manager):
                    return bool(body(value))
                attempts.prefer_python("a with statement")
                attempts.current().needs_lengths = True  # it may handle an IndexError
                with joins.unbroken("a with statement"):
                    return bool(body(value))
            except BaseException as raised:
                error = raised
                raise
        if error and attempts.is_abandoned(error):
            raise error
        return False


class _Managed:
    """A context manager of the user's. After an error, the trace may be in no state for hooks."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return protocol(self._manager, "__enter__")(self._manager)

    def __exit__(self, *error: Any) -> Any:
        method = type(self._manager).__exit__
        return (method if error[0] else callee(method))(self._manager, *error)


def _is_mutable(value: Any) -> bool:
    """Whether `+=` and its kin leave a name with the same object."""
    return isinstance(value, Array) or type(value) in moves.MOVABLE


def _is_inert(manager: Any) -> bool:
    return isinstance(manager, np.errstate) or type(manager).__name__ in (
        "nullcontext",
        "catch_warnings",
    )


def _is_traced(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_traced, value[:8]))
    return not (
        value is UNBOUND or isinstance(value, int | float | complex | str | FunctionType | None)
    )


def _combiner(how: str, in_place: bool) -> Callable[[Any, Any], Any]:
    if how in ("min", "max"):
        return functools.partial(python_builtins.extreme, min if how == "min" else max)
    if hasattr(operator, how):
        return getattr(operator, f"i{how.rstrip('_')}" if in_place else how)
    return getattr(np, how)


class _PlainFrame:
    """For a function that was made in a kernel, and is called after the trace."""

    _jump = ""
    _result: Any = None

    def run(self, body: Block) -> Any:
        body()
        return self._result

    def _ending(self, jump: str, result: Any = None) -> bool:
        self._jump, self._result = jump, result
        return True

    return_ = functools.partialmethod(_ending, "return")
    break_ = functools.partialmethod(_ending, "break")
    continue_ = functools.partialmethod(_ending, "continue")

    def branch(self, site: Site, condition: Any, then: Block, otherwise: Block) -> Any:
        return then() if condition else otherwise()

    def loop(self, site: Site, items: Any, body: Body, otherwise: Block | None) -> Any:
        for item in items:
            if body(self, item) and self._jump != "continue":
                return self._jump == "return"
        return otherwise and otherwise()

    def repeat(self, site: Site, test: Callable[[], Any], body: Body, otherwise: Block) -> Any:
        return self.loop(site, iter(test, False), body, otherwise)

    def within(self, site: Site, manager: Any, body: Callable[[Any], Any]) -> Any:
        with manager as value:
            return body(value)


def frame_for(*arguments: Any) -> Frame | _PlainFrame:
    return Frame(*arguments) if trace.is_tracing() else _PlainFrame()
