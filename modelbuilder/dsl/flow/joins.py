"""Where paths meet: after a branch, and at the targets of `break`, `continue` and `return`.

MLIR's regions have one exit. So a jump from inside one stores the names that its target needs, and
sets a flag. Whatever lies between the region and the target is traced under a guard, which is a
condition on that flag.

A block of statements is a function that returns True if its path has ended, by a jump or an error.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple

from ...errors import TraceError
from ...ir import mlir, scf, trace
from ...ir.dtypes import BOOL
from ...ir.registers import Reg
from ..core.values import Scalar
from . import attempts, carriers, raising, renames
from .carriers import Carrier, Held, Number, Same
from .choices import UNBOUND, Lost, Maybe
from .planning import MismatchError, Planner

Block = Callable[[], bool | None]


@dataclass(eq=False)
class Variable:
    """One of Python's names. All that a rewritten function has are in cells."""

    name: str
    cell: CellType

    def get(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, value: Any) -> None:
        self.cell.cell_contents = value
        if value is UNBOUND:
            del self.cell.cell_contents


class Entry(Variable):
    """An item of a dict, such as an object's own, or an object's slot, that a region rebinds."""

    def __init__(self, name: str, holder: Any, key: Any, home: trace.Region) -> None:
        self.name, self.holder, self.key, self.home = name, holder, key, home
        self.initial = self.get()

    def get(self) -> Any:
        return (dict.get if type(self.holder) is dict else getattr)(self.holder, self.key, UNBOUND)

    def set(self, value: Any) -> None:
        if isinstance(value, Lost):
            raise value.error
        if isinstance(value, Maybe):
            raise MismatchError(f"{self.name} is None or missing on some paths only")
        (operator.setitem if type(self.holder) is dict else setattr)(self.holder, self.key, value)


def carry(name: str, holder: Any, key: Any, home: trace.Region) -> None:
    """Has every join from now on carry an entry of an object that was made in `home`."""
    if trace.current().region.is_parallel_to(home):
        fix = "Use a local variable, which can be a reduction."
        raise TraceError(f"{name} is assigned inside mb.prange, so iterations would race", fix=fix)
    if not any(entry.holder is holder and entry.key == key for entry in paths().entries):
        paths().entries.append(Entry(name, holder, key, home))
        trace.current().has_guessed = True


def entries(region: trace.Region | None = None) -> list[Entry]:
    """Those whose objects are there in `region`, which is the current one by default."""
    serial = (region or trace.current().region).serial
    return [x for x in paths().entries if x.home.open and x.home.serial <= serial]


def variable(name: str, value: Any = UNBOUND) -> Variable:
    made = Variable(name, CellType())
    made.set(value)
    return made


def saved(variables: Sequence[Variable]) -> Callable[[], None]:
    """A function that gives the variables, and all entries, the values that they have now."""
    known = paths().entries
    count, values = len(known), [(variable, variable.get()) for variable in (*variables, *known)]

    def restore() -> None:
        for entry in known[count:]:
            entry.set(entry.initial)
        for variable, value in values:
            variable.set(value)

    return restore


@dataclass
class Paths:
    """The joins that lie ahead in one trace, and the guards that are open."""

    joins: list["Join"] = field(default_factory=list)
    guards: list[ExitStack] = field(default_factory=list)
    target: "Join | None" = None  # of the jump that is ending the current path
    shared: list[Variable] = field(default_factory=list)  # those that any call may assign
    entries: list[Entry] = field(default_factory=list)


def paths() -> Paths:
    return trace.current().note(Paths)


class Edge(NamedTuple):
    """The end of one path. Its stores are put before `mark`, once their types are known."""

    region: trace.Region
    mark: mlir.Operation
    values: list[Held]

    def store(self, plan: Sequence[Carrier]) -> None:
        pairs = list(zip(plan, self.values, strict=True))
        renames.require_distinct([x for carrier, held in pairs for x in carrier.copied(held)])
        with trace.revisited(self.region, self.mark):
            for carrier, held in pairs:
                for leaf, part in carrier.pairs(held):
                    leaf.store(part)


def edge_here(variables: Sequence[Variable], since: int) -> Edge:
    values = [carriers.hold(variable.get(), since) for variable in variables]
    return Edge(trace.current().region, Reg.of(True, BOOL).value.owner.operation, values)


def bind(variables: Iterable[Variable], plan: Sequence[Carrier]) -> None:
    carriers.take_names(carriers.leaves_of(plan))
    for variable, carrier in zip(variables, plan, strict=True):
        variable.set(carrier.load())


def refusal(variable: Variable, mismatch: MismatchError) -> MismatchError:
    fix = "Give it the same kind of value on every path, or make the condition a constant."
    return MismatchError(f"{variable.name} is {mismatch.args[0]}", fix=fix)


class Join:
    """A place that paths reach. A `strict` one raises for a value that it cannot carry simply."""

    def __init__(self, variables: Sequence[Variable], strict: bool = False) -> None:
        self._variables, self._strict = list(variables), strict
        self._region = trace.current().region
        self.edges: list[Edge] = []
        self._flag: Number | None = None
        self._flagged = 0

    def jump(self) -> bool:
        paths().target = self
        return True

    def after(self, block: Block) -> bool:
        """Runs `block`, whose end leads here too. Returns whether no path goes on from here."""
        ahead = paths()
        depth, before = len(ahead.guards), edge_counts()
        ahead.joins.append(self)
        try:
            try:
                ended = bool(block())
            except BaseException as error:
                if len(ahead.guards) == depth and not self.edges and not _is_jump(error):
                    raise
                ended = _stopped_by(error, depth)
            if len(ahead.guards) == depth and not self.edges:  # Python has decided the path
                if ended and ahead.target is self:
                    ahead.target, ended = None, False
                return ended
            _leave(ended, self.arrive, depth)
        finally:
            ahead.joins.pop()
        return self.go_on(before)

    def arrive(self) -> None:
        for entry in (x for x in entries(self._region) if x not in self._variables):
            if self.edges and not isinstance(entry.initial, Scalar | int | float | complex | str):
                fix = "Assign it before the first break, continue or return, or use a local."
                raise TraceError(
                    f"{entry.name} is rebound after a jump that the data decides", fix=fix
                )
            self._variables.append(entry)
            for edge in self.edges:
                edge.values.append(Held(entry.initial))
        self.edges.append(edge_here(self._variables, self._outermost().serial))
        trace.on_discard(self.edges.pop)

    def _outermost(self) -> trace.Region:
        """The region before which the slots go."""
        first = self.edges[0].region if self.edges else trace.current().region
        return first.inside(self._region)[0]

    def go_on(self, before: Sequence[int]) -> bool:
        """Binds the variables, and guards what follows against the jumps made since `before`."""
        if not self.edges:
            return True
        outermost = self._outermost()
        planner = Planner(outermost.serial, may_resize=not self._strict)
        columns = zip(*(edge.values for edge in self.edges), strict=True)
        plan = [self._plan(planner, *pair) for pair in zip(self._variables, columns, strict=True)]
        with trace.revisited(self._region, outermost.op):
            for leaf in carriers.leaves_of(plan):
                leaf.allocate()
        for edge in self.edges:
            edge.store(plan)
        bind(self._variables, plan)
        guard(before)
        return False

    def _plan(self, planner: Planner, variable: Variable, values: Sequence[Held]) -> Carrier:
        try:
            return planner.plan(values)
        except MismatchError as mismatch:
            if self._strict:
                raise refusal(variable, mismatch) from None
            return Same(Lost, Lost(refusal(variable, mismatch)))

    def is_taken(self) -> Reg:
        """Whether a path has jumped here."""
        trace.on_discard(functools.partial(vars(self).update, _flagged=self._flagged))
        if self._flag is None:
            trace.on_discard(functools.partial(setattr, self, "_flag", None))
            with trace.revisited(self._region, self._outermost().op):
                self._flag = Number(BOOL, zeroed=True)
                self._flag.allocate()
        for edge in self.edges[self._flagged :]:
            with trace.revisited(edge.region, edge.mark):
                self._flag.store(Held(True))
        self._flagged = len(self.edges)
        return self._flag.load()._reg


def edge_counts() -> list[int]:
    return [len(join.edges) for join in paths().joins]


def has_jumped(before: Sequence[int]) -> Reg | None:
    """Whether a path has left for a join ahead since `edge_counts`, or None if none can have."""
    pairs = zip(paths().joins, before, strict=True)
    flags = [join.is_taken() for join, count in pairs if len(join.edges) > count]
    return functools.reduce(operator.or_, flags) if flags else None


def guard(before: Sequence[int]) -> None:
    if (jumped := has_jumped(before)) is not None:
        name = "code that a break, continue or return may skip"
        stack = ExitStack()
        stack.enter_context(scf.when(~jumped, around=around("mb.if_", name)))
        paths().guards.append(stack)


def around(kind: str, name: str) -> Callable[[mlir.Operation], AbstractContextManager[Any]]:
    return lambda op: trace.nested(kind, op, name)


def run_region(block: Block, at_end: Callable[[], None]) -> None:
    """Traces the whole body of a region. `at_end` is called if a path gets there."""
    depth = len(paths().guards)
    try:
        ended = bool(block())
    except BaseException as error:
        ended = _stopped_by(error, depth)
    _leave(ended, at_end, depth)


def _stopped_by(error: BaseException, depth: int) -> bool:
    """Ends the current path with a check that raises `error`, if that can wait."""
    with _closing_on_error(depth):
        if not _is_jump(error):
            paths().target = None
            raising.defer(error)
    return True


def _is_jump(error: BaseException) -> bool:
    """Whether a loop's body has jumped, and so has left the generator that feeds it."""
    return isinstance(error, raising.Unreachable) and paths().target is not None


def _leave(ended: bool, at_end: Callable[[], None], depth: int) -> None:
    ahead = paths()
    with _closing_on_error(depth):
        target, ahead.target = ahead.target, None
        if not ended:
            at_end()
        elif target:
            target.arrive()
        while len(ahead.guards) > depth:
            ahead.guards.pop().close()


@contextmanager
def _closing_on_error(depth: int) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        attempts.abandon(error)
        while len(paths().guards) > depth:
            paths().guards.pop().__exit__(type(error), error, error.__traceback__)
        raise


@contextmanager
def unbroken(what: str) -> Iterator[None]:
    """Refuses a jump out of the body that depends on run-time values."""
    before = edge_counts()
    yield
    if edge_counts() != before:
        error = TraceError(f"a break, continue or return that the data decides cannot leave {what}")
        attempts.abandon(error)
        raise error
