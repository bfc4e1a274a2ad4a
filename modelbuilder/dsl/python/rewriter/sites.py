"""What the rewritten code knows about each compound statement."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...flow.real_loops import Traits
from . import scopes
from .scopes import Names, Scope

# How the parts of a reduction combine, for each operator that may update it.
_OPERATORS = {
    ast.Add: "add", ast.Sub: "add", ast.Mult: "mul", ast.Div: "mul",
    ast.BitOr: "or_", ast.BitAnd: "and_", ast.BitXor: "xor",
}  # fmt: skip
_RESIZERS = ("append", "extend", "insert", "pop", "remove")
_EXTREMES = ("min", "max", "minimum", "maximum", "fmin", "fmax")


@dataclass(frozen=True)
class Site:
    """Each set has only local names that the statement assigns."""

    assigned: Names
    after: Names  # those that are live after it
    in_place: Names  # those that keep their value if that is an array
    again: Names = frozenset()  # those that are live at the top of a loop
    read_first: Names = frozenset()  # those that an iteration may read before it assigns them
    reductions: Mapping[str, str] = field(default_factory=dict)
    counter: str = ""
    reads: Names = frozenset()  # all the local names that a loop reads before it assigns them
    traits: Traits = field(default_factory=Traits)
    resizes: bool = False  # it is a loop that changes the length of its own list


def of(node: ast.stmt, scope: Scope) -> Site:
    bound, inside = scopes.bindings([node]), scopes.walk([node])
    assigned = Names(bound) & scope.own - scope.shared
    has_try = any(isinstance(x, ast.Try) and x.handlers for x in inside)
    facts = assigned, assigned & scope.after[node], scopes.updated_in_place(inside, bound)
    if not isinstance(node, scopes.LOOPS):
        return Site(*facts, traits=Traits(has_try=has_try))
    nests = any(isinstance(x, scopes.LOOPS) for x in inside[1:])
    traits = Traits(scopes.has_exit(node.body), nests, has_try, is_endless=scopes.is_endless(node))
    reads = (
        scopes.reads([node])
        & scope.own
        & (scope.again[node] | scopes.reads([getattr(node, "iter", None)]))
    )
    again = assigned & scope.again[node]
    if isinstance(node, ast.While):
        return Site(*facts, again, reads=reads, traits=traits)
    first = again & scope.read_first(node)
    reductions = {name: how for name in first if (how := _reduction(name, node))}
    counter, source = getattr(node.target, "id", ""), getattr(node.iter, "id", "")
    resizes = any(
        isinstance(x, ast.Attribute) and x.attr in _RESIZERS and _is(source, x.value)
        for x in inside
    )
    return Site(*facts, again, first, reductions, counter, reads, traits, resizes)


def _reduction(name: str, loop: ast.For) -> str | None:
    """How the loop combines values into `name`, if it does nothing else with it."""
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    updates = [update for node in nodes for update in _update(name, node)]
    uses = sum(_is(name, node) for node in nodes)
    kinds = {kind for kind, _ in updates}
    return kinds.pop() if len(kinds) == 1 and uses == sum(count for _, count in updates) else None


def _is(name: str, node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _update(name: str, node: ast.AST) -> Iterator[tuple[str, int]]:
    """If `node` is one step of a reduction: its kind, and how often it spells `name`."""
    match node:
        case ast.AugAssign(target, op) if _is(name, target) and type(op) in _OPERATORS:
            yield _OPERATORS[type(op)], 1
        case ast.Assign([target], ast.BinOp(left, op, right) as value) if _is(name, target):
            kind = _OPERATORS.get(type(op))
            while isinstance(value, ast.BinOp) and _OPERATORS.get(type(value.op)) == kind:
                left = value = value.left
            commutes = not isinstance(op, ast.Sub | ast.Div)
            if kind and (_is(name, left) or (commutes and _is(name, right))):
                yield kind, 2
        case ast.Assign([target], ast.Call(function, arguments, [])) if _is(name, target):
            called = getattr(function, "id", getattr(function, "attr", ""))
            if called in _EXTREMES and len(arguments) > 1 and any(_is(name, x) for x in arguments):
                yield called, 2
        case ast.If(ast.Compare(a, [op], [b]), [ast.Assign([target], value)], []):
            old, new = (a, b) if _is(name, a) else (b, a)
            is_update = _is(name, target) and _is(name, old) and ast.dump(new) == ast.dump(value)
            if is_update and isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                yield "max" if isinstance(op, ast.Lt | ast.LtE) == (old is a) else "min", 2
