"""Finds the variables in which a loop keeps the best value so far, however that is spelled.

One step of the loop is evaluated into terms over the variables' old values, with each branch made a
choice. A record is a variable whose term only ever replaces it with something that beats it, and on
which nothing else depends, other than the variables that are replaced along with it.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....fusion.operations import KNOWN, Operation
from ....fusion.variables import is_variable
from ....ir import dtypes, effects, mlir
from ....ir.dtypes import BOOL
from ....ir.registers import FLOAT_PREDICATES, INT_PREDICATES
from .survey import Survey, blocks_of

_MOST_TERMS = 5000  # choices between choices can double with each statement
_LOOPS = ("scf.for", "scf.parallel", "scf.while")
_OPPOSITES = {"sge": "slt", "sle": "sgt", "uge": "ult", "ule": "ugt"}  # of integers
_EXTREMES = {"arith.maxsi": "sgt", "arith.minsi": "slt", "arith.maxui": "ugt", "arith.minui": "ult"}
_ORDERS = {"sgt": "slt", "ugt": "ult", "ogt": "olt"}
_MIRRORED = _ORDERS | {less: greater for greater, less in _ORDERS.items()}


class Record(NamedTuple):
    """The first of `variables` is the best so far. Among equals, the earliest stays."""

    variables: tuple[mlir.Value, ...]
    order: str  # the predicate that holds between a better value and a worse

    @property
    def beats(self) -> Operation:
        dtype = dtypes.dtype_of(self.variables[0].type)
        if self.order in INT_PREDICATES and dtypes.kind(dtype) != "f":
            return Operation("arith.cmpi", dtype, BOOL, INT_PREDICATES.index(self.order))
        return Operation("arith.cmpf", dtype, BOOL, FLOAT_PREDICATES.index(self.order))


@dataclass(eq=False)
class _Term:
    """Terms are interned, so equal ones are identical."""

    head: Hashable = None
    parts: tuple["_Term", ...] = ()
    olds: frozenset[mlir.Value] = frozenset()  # the variables whose old values it depends on


_TRUE, _FALSE, _CHOICE = _Term(), _Term(), "choice"
_State = dict[mlir.Value, _Term]


class _TooLargeError(Exception):
    pass


def records_of(survey: Survey, loop: mlir.Operation) -> list[Record]:
    try:
        return _Step(survey, loop).records()
    except (_TooLargeError, RecursionError):
        return []


def _given(term: _Term, condition: _Term, outcome: bool) -> _Term:
    is_choice = term.head == _CHOICE and term.parts[0] is condition
    return term.parts[1 if outcome else 2] if is_choice else term


class _Step:
    """One step of a loop, as terms."""

    def __init__(self, survey: Survey, loop: mlir.Operation) -> None:
        self._survey = survey
        self._interned: dict[Hashable, _Term] = {}
        self._terms: dict[mlir.Value, _Term] = {}
        self._escaped: set[mlir.Value] = set()  # whose old values have some other effect
        self._effects = 0  # so far. Two loads are the same only if there was none between them.
        self._choose = functools.cache(self._choice)
        carried = filter(effects.written_buffers(loop).__contains__, mlir.free_values(loop))
        self._olds = {x: _Term(olds=frozenset([x])) for x in carried if is_variable(x)}
        self._state = dict(self._olds)
        for block in blocks_of(loop) if self._olds else ():
            self._run(block, self._state)

    def records(self) -> list[Record]:
        found = []
        for key in self._olds.keys() - self._escaped:
            others = [x for x in self._olds if x != key and key in self._state[x].olds]
            variables = (key, *others)
            if self._escaped.isdisjoint(others) and (order := self._order(variables)):
                found.append(Record(variables, order))

        def is_closed(record: Record) -> bool:
            """Whether it shares no old value with the other variables."""
            own = set(record.variables)
            return all(
                term.olds <= own if x in own else own.isdisjoint(term.olds)
                for x, term in self._state.items()
                if x in self._olds
            )

        places = list(self._olds)
        return sorted(filter(is_closed, found), key=lambda x: places.index(x.variables[0]))

    def _order(self, variables: Sequence[mlir.Value]) -> str | None:
        olds, news = (tuple(table[x] for x in variables) for table in (self._olds, self._state))
        if len(variables) == 1 and dtypes.dtype_of(variables[0].type) == BOOL:
            flags = {"ugt": _TRUE, "ult": _FALSE}
            return next((x for x, end in flags.items() if _stays(news[0], olds[0], end)), None)
        orders, pending = set(), [news]
        for terms in pending:
            if terms == olds:
                continue
            condition = next((x.parts[0] for x in terms if x.head == _CHOICE), None)
            if condition is None:
                return None
            cases = [tuple(_given(x, condition, side) for x in terms) for side in (True, False)]
            if condition.olds:
                if (contest := _contest(condition, *cases)) is None:
                    return None
                orders.add(contest[0])
                cases = [contest[1]]
            pending += [case for case in cases if case not in pending]
        return orders.pop() if len(orders) == 1 else None

    def _term(self, head: Hashable, *parts: _Term) -> _Term:
        if len(self._interned) > _MOST_TERMS:
            raise _TooLargeError
        olds = frozenset().union(*(part.olds for part in parts))
        return self._interned.setdefault((head, parts), _Term(head, parts, olds))

    def _choice(self, condition: _Term, a: _Term, b: _Term) -> _Term:
        if condition in (_TRUE, _FALSE):
            return a if condition is _TRUE else b
        if condition.head == _CHOICE:
            first, *then = condition.parts
            return self._choose(first, *(self._choose(x, a, b) for x in then))
        a, b = _given(a, condition, True), _given(b, condition, False)
        return a if a is b else self._term(_CHOICE, condition, a, b)

    def _of(self, value: mlir.Value) -> _Term:
        if value not in self._terms:
            op = mlir.producer(value)
            is_constant = op is not None and op.name == "arith.constant"
            self._terms[value] = self._constant(op) if is_constant else _Term()
        return self._terms[value]

    def _constant(self, op: Any) -> _Term:
        if str(op.result.type) == "i1":
            return _TRUE if mlir.attribute(op, "value") else _FALSE
        return self._term(op.attributes["value"])

    def _escape(self, *terms: _Term) -> None:
        self._escaped.update(*(term.olds for term in terms))

    def _run(self, block: mlir.Block, state: _State) -> None:
        for op in mlir.operations(block):
            name, operands = op.name, list(op.operands)
            is_idle = name in ("arith.constant", "memref.alloca") or not operands
            if (is_idle and not len(op.regions)) or self._survey.is_settled(op):
                continue
            if name == "memref.load" and is_variable(operands[0]):
                self._terms[op.result] = state.get(operands[0]) or self._of(operands[0])
            elif name == "memref.store" and is_variable(operands[1]):
                state[operands[1]] = self._of(operands[0])
            elif name in ("memref.load", "tensor.extract"):
                self._terms[op.result] = self._term(self._effects, *map(self._of, operands))
                self._escape(self._terms[op.result])
            elif name in ("memref.subview", "memref.reinterpret_cast"):
                box = tuple(op.attributes[f"static_{x}"] for x in ("offsets", "sizes", "strides"))
                self._terms[op.result] = self._term((op.result.type, box), *map(self._of, operands))
                self._escape(self._terms[op.result])
            elif name in KNOWN:
                self._terms[op.result] = self._computed(op, *map(self._of, operands))
            elif name == "scf.if" and not len(op.results):
                self._branch(op, state)
            else:
                self._other(op, state)

    def _computed(self, op: mlir.Operation, *parts: _Term) -> _Term:
        name, a, b = op.name, parts[0], parts[-1]
        if name == "arith.select":
            return self._choose(*parts)
        operation = Operation.of(op)
        if name == "arith.index_cast" and operation.source == operation.result:
            return a
        if name in _EXTREMES:
            return self._choose(self._term(_EXTREMES[name], b, a), b, a)
        if operation.source == BOOL and name in ("arith.andi", "arith.ori", "arith.xori"):
            flipped = self._choose(b, _FALSE, _TRUE)
            arms = {"arith.andi": (b, _FALSE), "arith.ori": (_TRUE, b), "arith.xori": (flipped, b)}
            return self._choose(a, *arms[name])
        if operation.predicate is None:
            return self._term(operation, *parts)
        if name == "arith.cmpf":
            predicate = FLOAT_PREDICATES[operation.predicate]
            return self._term(predicate if predicate in ("ogt", "olt") else operation, a, b)
        predicate = INT_PREDICATES[operation.predicate]
        if predicate in _OPPOSITES:
            return self._choose(self._term(_OPPOSITES[predicate], a, b), _FALSE, _TRUE)
        return self._term(predicate, a, b)

    def _branch(self, op: mlir.Operation, state: _State) -> None:
        condition, before = self._of(op.operands[0]), self._effects
        then, otherwise = dict(state), dict(state)
        for region, copy in zip(op.regions, (then, otherwise), strict=True):
            for block in region.blocks:
                self._run(block, copy)
        if self._effects != before:
            self._escape(condition)
        for variable in then | otherwise:
            arms = (copy.get(variable) or self._of(variable) for copy in (then, otherwise))
            state[variable] = self._choose(condition, *arms)

    def _other(self, op: mlir.Operation, state: _State) -> None:
        """An op with any effect. A loop's records are as if it had made one bid for each."""
        self._effects += 1
        records = _Step(self._survey, op).records() if op.name in _LOOPS else []
        for record in records:
            state |= dict(self._after_bid(record, state))
        kept, written = {x for record in records for x in record.variables}, None
        for value in mlir.free_values(op):
            if not is_variable(value):
                self._escape(self._of(value))
            elif value not in kept:
                self._escape(state.get(value, _TRUE))
                if value in (written := written or effects.written_buffers(op)):
                    state[value] = _Term()

    def _after_bid(self, record: Record, state: _State) -> Iterator[tuple[mlir.Value, _Term]]:
        bids = [_Term() for _ in record.variables]
        held = [state.get(x) or self._of(x) for x in record.variables]
        wins = self._term(record.order, bids[0], held[0])
        if len(bids) == 1 and record.beats.source == BOOL:
            wins, bids = bids[0], [_TRUE if record.order == "ugt" else _FALSE]
        for variable, bid, old in zip(record.variables, bids, held, strict=True):
            yield variable, self._choose(wins, bid, old)


def _stays(flag: _Term, old: _Term, value: _Term) -> bool:
    """Whether `flag` is `value` whenever `old` is."""
    pending = [flag]
    for term in pending:
        if term.head == _CHOICE:
            cases = (
                term.parts[1:] if term.parts[0] is not old else [_given(term, old, value is _TRUE)]
            )
            pending += [case for case in cases if case not in pending]
        elif term not in (old, value):
            return False
    return True


def _contest(
    condition: _Term, then: tuple[_Term, ...], otherwise: tuple[_Term, ...]
) -> tuple[str, tuple[_Term, ...]] | None:
    """The order by which a bid replaces what is held, and what is held, if that is the choice."""
    if not isinstance(order := condition.head, str) or order not in _MIRRORED:
        return None
    if (then[0], otherwise[0]) == condition.parts[::-1]:
        order = _MIRRORED[order]
    elif (then[0], otherwise[0]) != condition.parts:
        return None
    if not any(bid.olds for bid in then):
        return order, otherwise
    # Here the later of two equals wins, which only plain integers cannot show.
    is_plain = len(then) == 1 and not order.startswith("o")
    return (order, then) if is_plain and not otherwise[0].olds else None
