"""What a function's text says about its names: which are assigned where, and which are live."""

import ast
import copy
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .source import Definition

Names = frozenset[str]

CONSUMER = "_mb_loop_over"  # stands for the variables of the loop that a generator feeds

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LEAVES = {ast.Name, ast.Constant}
_NAMED = (
    ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler, ast.pattern,
)  # fmt: skip
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)


def children(node: ast.AST) -> list[Any]:
    """`ast.iter_child_nodes` without operators and contexts, which is three times as fast."""
    found = []
    for name in () if type(node) in _LEAVES else node._fields:
        if type(value := getattr(node, name, None)) is list:
            found += [x for x in value if isinstance(x, ast.AST) and x._fields]
        elif isinstance(value, ast.AST) and value._fields:
            found.append(value)
    return found


def walk(nodes: Iterable[ast.AST]) -> list[ast.AST]:
    """`ast.walk`, but not into the functions and classes that are defined inside."""
    found = list(nodes)
    for node in found:
        if not isinstance(node, _FUNCTIONS):
            found += children(node)
    return found


def bindings(nodes: Iterable[ast.AST]) -> list[str]:
    """A name for each place that assigns or deletes one."""
    found, inner = list[str](), set[ast.AST]()
    for node in walk(nodes):
        if isinstance(node, ast.comprehension):
            inner.update(ast.walk(node.target))
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found += [] if node in inner else [node.id]
        elif isinstance(node, ast.alias):
            found.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, _NAMED):
            found += filter(None, [getattr(node, "name", getattr(node, "rest", None))])
    return found


def parameters(function: Definition) -> list[str]:
    given = function.args
    listed = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
    return [argument.arg for argument in listed if argument]


def reads(nodes: Iterable[ast.AST | None]) -> Names:
    """The names that these nodes read, also from inside the functions that they define."""
    found: set[str] = set()
    pending = list(filter(None, nodes))
    for node in pending:
        if isinstance(node, ast.Name):
            found.update(() if isinstance(node.ctx, ast.Store) else [node.id])
        elif isinstance(node, ast.Nonlocal):
            found.update(node.names)
        elif isinstance(node, Definition):
            found |= reads(children(node)) - own_names(node) | reads([node.args])
        elif isinstance(node, COMPREHENSIONS):
            targets = bindings(generator.target for generator in node.generators)
            found |= reads(children(node)) - {*targets} | reads([node.generators[0].iter])
        else:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                found.add(node.target.id)
            pending += children(node)
    return frozenset(found)


def _body(function: Definition) -> list[ast.AST]:
    return [*function.body] if isinstance(function.body, list) else [function.body]


def _declared(nodes: Iterable[ast.AST], kind: type[ast.Global] | type[ast.Nonlocal]) -> Names:
    return frozenset(name for node in nodes if isinstance(node, kind) for name in node.names)


def own_names(function: Definition) -> Names:
    nodes = walk(_body(function))
    others = _declared(nodes, ast.Global) | _declared(nodes, ast.Nonlocal)
    return frozenset([*parameters(function), *bindings(_body(function))]) - others


class _Exits(NamedTuple):
    """What is live where each jump lands."""

    break_: Names = Names()
    continue_: Names = Names()


@dataclass
class Scope:
    """One function. The tables have an entry for each compound statement."""

    function: Definition
    after: dict[ast.stmt, Names] = field(default_factory=dict)
    again: dict[ast.stmt, Names] = field(default_factory=dict)  # at the top of a loop

    def __post_init__(self) -> None:
        self._reads = functools.cache(lambda node: reads([node]))
        body = _body(self.function)
        nodes = walk(body)
        self.own = own_names(self.function)
        self.globals, self.nonlocals = _declared(nodes, ast.Global), _declared(nodes, ast.Nonlocal)
        self.is_generator = any(isinstance(x, ast.Yield | ast.YieldFrom) for x in nodes)
        inner = [node for node in nodes if isinstance(node, (*_FUNCTIONS, ast.GeneratorExp))]
        self.captured = reads(inner) & self.own
        everywhere = (node for function in inner for node in ast.walk(function))
        lazy = [value for x in nodes if isinstance(x, ast.BoolOp) for value in x.values[1:]]
        targets = (x.target.id for x in walk(lazy) if isinstance(x, ast.NamedExpr))
        self.lazy = Names() if self.is_generator else Names(targets) & self.own  # `a and (b := c)`
        self.shared = _declared(everywhere, ast.Nonlocal) & self.own | self.lazy
        tries = [node for node in nodes if isinstance(node, ast.Try)]
        self._always = self.captured | reads(x for t in tries for x in (*t.handlers, *t.finalbody))
        self._always |= self.own & {CONSUMER}
        if isinstance(self.function, ast.FunctionDef):
            self._block(self.function.body, Names(), _Exits())

    def read_first(self, loop: ast.For) -> Names:
        """The names that an iteration may read before it assigns them."""
        scope = copy.copy(self)
        scope.after, scope.again = {}, {}
        return scope._block(loop.body, Names(), _Exits()) - {*bindings([loop.target])}

    def _block(self, block: Sequence[ast.stmt], live: Names, exits: _Exits) -> Names:
        """The names that are live before `block`, given those that are after it."""
        for statement in reversed(block):
            self.after[statement] = live | self._always
            live = self._statement(statement, live, exits)
        return live

    def _statement(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        match node:
            case ast.Break():
                return exits.break_
            case ast.Continue():
                return exits.continue_
            case ast.Return() | ast.Raise():
                return self._reads(node)
            case ast.If():
                arms = self._block(node.body, live, exits) | self._block(node.orelse, live, exits)
                return self._reads(node.test) | arms
            case ast.For() | ast.While():
                return self._loop(node, live, exits)
            case ast.With():
                targets = bindings(item.optional_vars for item in node.items if item.optional_vars)
                return reads(node.items) | self._block(node.body, live, exits) - {*targets} | live
            case ast.Try():
                rest = self._block(node.finalbody, live, exits)
                handlers = [self._block(handler.body, rest, exits) for handler in node.handlers]
                body = self._block(node.body, self._block(node.orelse, rest, exits), exits)
                return body.union(*handlers)
            case ast.Match():
                cases = [self._block(case.body, live, exits) for case in node.cases]
                heads = (part for case in node.cases for part in (case.pattern, case.guard))
                return live.union(*cases, reads([node.subject, *heads]))
            case ast.Assign(targets=targets):
                return live - {*bindings(targets)} | self._reads(node)
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr()):
                return live - {name} | self._reads(node.value)
            case ast.FunctionDef(name=name):
                return live - {name} | self._reads(node)
        return live | self._reads(node)

    def _loop(self, node: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        is_for = isinstance(node, ast.For)
        head = node.target if isinstance(node, ast.For) else node.test
        assigned = frozenset(bindings([head]) if is_for else ())
        top = self._block(node.orelse, live, exits) | self._reads(head)
        top = Names() if is_endless(node) else top
        # Going round again can make live only what the body reads first, so two passes settle it.
        top |= self._block(node.body, top, _Exits(live, top)) - assigned
        if any(isinstance(inner, ast.stmt) and hasattr(inner, "body") for inner in node.body):
            self._block(node.body, top, _Exits(live, top))
        self.again[node] = top | self._always
        return top | self._reads(node.iter) if isinstance(node, ast.For) else top


def unbind_counters(function: ast.FunctionDef) -> None:
    """Deletes an inner loop's counter before that loop, wherever that changes nothing.

    A counter that is read after its loop would be live round the outer one, in case the range is
    empty, and so tie its iterations together. But a range that never changes is empty every time.
    """
    nodes = list(ast.walk(function))
    bound = [*parameters(function), *_declared(nodes, ast.Nonlocal), *_declared(nodes, ast.Global)]
    for statement in function.body:
        bound += (inside := bindings([statement]))
        holders = [x for x in walk([statement]) if isinstance(x, (ast.If, *LOOPS))]
        for block in (block for holder in holders for block in (holder.body, holder.orelse)):
            for at, loop in reversed(list(enumerate(block))):
                match loop:
                    case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds, [])):
                        is_sole = bound.count(name) == 1 and "range" not in bound
                        is_steady = all(_is_steady(x, inside) for x in bounds)
                        if is_sole and is_steady and name in reads(block[at + 1 :]):
                            block[at:at] = _unbinding(name, loop)


def _is_steady(node: ast.expr, assigned: Sequence[str]) -> bool:
    """Whether an integer keeps its value as long as only these names are assigned."""
    match node:
        case ast.Name(name) | ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant()):
            return name not in assigned
        case ast.BinOp(left, _, right):
            return _is_steady(left, assigned) and _is_steady(right, assigned)
        case ast.UnaryOp(_, operand):
            return _is_steady(operand, assigned)
    return isinstance(node, ast.Constant)


def _unbinding(name: str, where: ast.stmt) -> list[ast.stmt]:
    statements = ast.parse(f"{name} = None; del {name}").body
    for node in walk(statements):
        ast.copy_location(node, where)
    return statements


def is_endless(loop: ast.stmt) -> bool:
    test = getattr(loop, "test", None)
    return isinstance(test, ast.Constant) and bool(test.value)


def has_exit(block: Iterable[ast.AST], break_counts: bool = True) -> bool:
    """Whether a loop with this body has a `break` of its own, or a `return`."""
    for node in block:
        if isinstance(node, ast.Return) or (break_counts and isinstance(node, ast.Break)):
            return True
        if isinstance(node, LOOPS):
            if has_exit(node.body, False) or has_exit(node.orelse, break_counts):
                return True
            continue
        is_opaque = isinstance(node, (*_FUNCTIONS, ast.expr))
        if not is_opaque and has_exit(ast.iter_child_nodes(node), break_counts):
            return True
    return False


def updated_in_place(nodes: Sequence[ast.AST], everything: list[str]) -> Names:
    """The names that only `+=` and its kin assign, given all nodes and all their bindings."""
    names = bindings(node.target for node in nodes if isinstance(node, ast.AugAssign))
    return frozenset(name for name in names if names.count(name) == everything.count(name))
