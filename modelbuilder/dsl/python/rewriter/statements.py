"""Rewrites statements, so that each block is a function that `runtime.Frame` may trace.

    if x[i] > 0:            def _mb_1():
        total += x[i]           nonlocal total
    else:                       total = ...
        break               def _mb_2():
                                return _mb_loop.break_()
                            if _mb_frame.branch(site, ..., _mb_1, _mb_2):
                                return True

Every node keeps the user's line. A generator's plain form keeps its statements.
"""

import ast
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from . import generators, patterns, scopes, sites
from .expressions import (
    OPERATORS,
    RUNTIME,
    Expressions,
    Raw,
    assign,
    define,
    hook,
    located,
    method,
    name,
    signature,
    thunk,
    unpacking,
)
from .scopes import Scope
from .sites import Site

SITES = "_mb_sites"  # a free variable: the list of sites
_FRAME, _LOOP, _ITEM = "_mb_frame", "_mb_loop", "_mb_item"
_COMPOUND = (ast.If, ast.For, ast.While, ast.With, ast.Try, ast.Match)


def _ending_if(condition: ast.expr) -> ast.If:
    return ast.If(condition, [ast.Return(ast.Constant(True))], [])


class Statements(Expressions):
    def __init__(self) -> None:
        super().__init__()
        self.sites: list[Site] = []
        self._serials = itertools.count()
        self._scope: Any = None
        self._has_frame = False
        self._numbers: dict[ast.AST, int] = {}  # of the current function's sites

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        for statement in statements:
            checks = self._store_checks(statement)
            found = self.visit(statement)
            found = found if isinstance(found, list) else [found]
            made += [located(part, statement) for part in (*checks, *found)]
        return made

    def _store_checks(self, statement: ast.stmt) -> list[ast.stmt]:
        """A store to a global, or to another function's variable, may change Python's state."""
        if not (outside := self._scope.globals | self._scope.nonlocals):
            return []
        parts = [part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt)]
        stored = dict.fromkeys(
            scopes.bindings(parts if hasattr(statement, "body") else [statement])
        )
        return [
            ast.Expr(hook("storing", statement, x, thunk(located(name(x), statement))))
            for x in stored
            if x in outside
        ]

    def _function(self, body: list[ast.stmt], *parameters: str) -> ast.FunctionDef:
        """A block as a function of its own, which shares the variables."""
        scope = self._scope
        head: list[ast.stmt] = [ast.Global(sorted(scope.globals))] if scope.globals else []
        if shared := scope.own | scope.nonlocals:
            head.append(ast.Nonlocal(sorted(shared)))
        return define(f"_mb_{next(self._serials)}", parameters, [*head, *body] or [ast.Return()])

    def _site(self, node: ast.stmt) -> ast.expr:
        return ast.Subscript(name(SITES), ast.Constant(self._numbers[node]), ast.Load())

    def _statement(self, how: str, node: ast.stmt, *parts: Any) -> list[ast.stmt]:
        """Defines the blocks among `parts`, and passes all to a method of the frame."""
        blocks: list[ast.stmt] = [part for part in parts if isinstance(part, ast.FunctionDef)]
        given = [name(part.name) if part in blocks else part for part in parts]
        return [*blocks, _ending_if(method(name(_FRAME), how, self._site(node), *given))]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        node.decorator_list = [self.visit(decorator) for decorator in node.decorator_list]
        self.visit_defaults(node.args)
        outside = dict(vars(self))
        if generators.can_feed(node):
            node.body = generators.in_both_forms(node)
        _expand(node)
        scopes.unbind_counters(node)
        scope = self._scope = Scope(node)
        self.local, self.lazy = (self.local | scope.own) - scope.globals, scope.lazy
        self.self_name, self.in_message = [*scopes.parameters(node), "self"][0], False
        compound = [x for x in scopes.walk(node.body) if isinstance(x, _COMPOUND)]
        self._has_frame = bool(compound or scope.shared) and not scope.is_generator
        self._numbers = {x: len(self.sites) + number for number, x in enumerate(compound)}
        self.sites += [sites.of(x, scope) for x in compound]
        has_doc = ast.get_docstring(node) is not None
        head: list[ast.stmt] = node.body[:has_doc]
        head += [ast.Global(sorted(scope.globals))] if scope.globals else []
        head += [ast.Nonlocal(sorted(scope.nonlocals))] if scope.nonlocals else []
        body = self.block(node.body)
        body = self._framed(node, body) if self._has_frame else body
        node.body = [located(statement, node) for statement in (*head, *body)]
        vars(self).update(outside)
        return node

    def _framed(self, node: ast.FunctionDef, body: list[ast.stmt]) -> list[ast.stmt]:
        scope, inner = self._scope, self._function(body)
        names = sorted(scope.own)
        # An annotation makes a name local, and a lambda that reads it gives its cell.
        declared = [
            ast.AnnAssign(ast.Name(x, ast.Store()), ast.Constant(None), None, 1)
            for x in names
            if x not in scopes.parameters(node)
        ]
        cells = ast.Lambda(signature(), ast.Tuple([name(x) for x in names], ast.Load()))
        facts = tuple(sorted(scope.shared)), tuple(sorted(scope.captured))
        frame = assign(_FRAME, method(name(RUNTIME), "Frame", cells, *facts))
        return [*declared, frame, inner, ast.Return(method(name(_FRAME), "run", name(inner.name)))]

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.ClassDef:
        node.body = [self.visit(x) if isinstance(x, ast.FunctionDef) else x for x in node.body]
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return ast.Pass()  # each block declares its own

    visit_Nonlocal = visit_Global

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        parts = (x for target in node.targets for x in getattr(target, "elts", [target]))
        is_plain = all(isinstance(part, ast.Name) for part in parts)
        is_plain &= isinstance(node.value, ast.Tuple) or isinstance(node.targets[0], ast.Name)
        node.value = self.unchecked(node.value) if is_plain else self.visit(node.value)
        match node.targets:
            case [target] if not is_plain:
                node.targets[0], node.value = unpacking(target, node.value)
        node.targets = [self.visit(target) for target in node.targets]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return self.visit_Assign(assign(node.target, node.value)) if node.value else ast.Pass()

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        node.value = self.unchecked(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        target, operator, value = node.target, OPERATORS[type(node.op)], self.visit(node.value)
        if isinstance(target, ast.Name):
            old = self.visit(located(name(target.id), target))
            return assign(target, hook("in_place", node, operator, old, value))
        key = self.key(target) if isinstance(target, ast.Subscript) else target.attr
        place = hook(
            "Place", node, self.visit(target.value), key, isinstance(target, ast.Attribute)
        )
        return ast.Expr(method(place, "update", operator, value))

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        if node.exc:
            self.in_message = True
            if isinstance(node.exc, ast.Call):
                arguments = node.exc.args
                node.exc.args = [
                    x if isinstance(x, ast.Starred) else _Argument(x) for x in arguments
                ]
            node.exc, self.in_message = hook("raised", node, self.visit(node.exc)), False
        return node

    def visit__Argument(self, node: "_Argument") -> ast.expr:
        return self._field(self.visit(node.value))

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        value = self.unchecked(node.value) if node.value else None
        return ast.Return(method(name(_FRAME), "return_", value) if self._has_frame else value)

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return ast.Return(method(name(_LOOP), "break_")) if self._has_frame else node

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.Return(method(name(_LOOP), "continue_")) if self._has_frame else node

    def _as_it_is(self, node: Any) -> Any:
        """A compound statement that Python runs itself."""
        for field, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                setattr(node, field, self.block(value))
            elif isinstance(value, list):
                setattr(node, field, [self._as_it_is(part) for part in value])
            elif isinstance(value, ast.expr):
                setattr(node, field, self.visit(value))
        return node

    def visit_If(self, node: ast.If) -> Any:
        if not self._has_frame:
            return self._as_it_is(node)
        test = self.condition(node.test)
        arms = (self._function(self.block(arm)) for arm in (node.body, node.orelse))
        return self._statement("branch", node, test, *arms)

    def _otherwise(self, node: ast.For | ast.While) -> ast.FunctionDef | None:
        return self._function(self.block(node.orelse)) if node.orelse else None

    def _bound(self, target: ast.expr | None, like: ast.stmt) -> list[ast.stmt]:
        return self.block([located(assign(target, Raw(name(_ITEM))), like)]) if target else []

    def visit_Raw(self, node: Raw) -> ast.expr:
        return node.value

    def visit_Taken(self, node: generators.Taken) -> ast.expr:
        return located(method(name(scopes.CONSUMER), "take", self.unchecked(node.value)), node)

    def visit_For(self, node: ast.For) -> Any:
        if not self._has_frame:
            return self._as_it_is(node)
        items, body = self.visit(node.iter), self._bound(node.target, node) + self.block(node.body)
        block = self._function(body, _LOOP, _ITEM)
        return self._statement("loop", node, items, block, self._otherwise(node))

    def visit_While(self, node: ast.While) -> Any:
        if not self._has_frame:
            return self._as_it_is(node)
        test = self._function([ast.Return(self.condition(node.test))])
        body = self._function(self.block(node.body), _LOOP, _ITEM)
        return self._statement("repeat", node, test, body, self._otherwise(node))

    def visit_With(self, node: ast.With) -> Any:
        if not self._has_frame:
            return self._as_it_is(node)
        (item,) = node.items
        manager = self.visit(item.context_expr)
        body = self._bound(item.optional_vars, node) + self.block(node.body)
        return self._statement("within", node, manager, self._function(body, _ITEM))

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        classes = [handler.type or name("BaseException") for handler in node.handlers]
        classes = [ast.parse(ast.unparse(x), mode="eval").body for x in classes]
        self._as_it_is(node)
        for handler in node.handlers:
            handler.body.insert(0, located(ast.Expr(hook("handling", handler)), handler))
        if classes:
            caught = ast.Lambda(signature(), ast.Tuple(classes, ast.Load()))
            node.body = [located(_with(hook("trying", node, caught), node.body), node)]
        return _with(hook("finishing", node), [node]) if node.finalbody else node

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        """A class pattern is `isinstance`, and needs a class that knows traced values."""
        before: list[ast.stmt] = []
        for pattern in (x for case in node.cases for x in ast.walk(case.pattern)):
            if isinstance(pattern, ast.MatchClass):
                held = f"_mb_{next(self._serials)}"
                before.append(assign(held, hook("pattern", pattern, pattern.cls)))
                pattern.cls = located(name(held), pattern)
        self._as_it_is(node)
        parts = (x for case in node.cases for x in ast.walk(case.pattern))
        tests_flags = any(isinstance(x, ast.MatchSingleton) and x.value is not None for x in parts)
        node.subject = hook("matched", node, node.subject, tests_flags)
        return [*before, node]


class _Argument(Raw):
    """An argument of an exception."""


def _with(manager: ast.expr, body: list[ast.stmt]) -> ast.With:
    return ast.With([ast.withitem(manager)], body)


def _expand(function: ast.FunctionDef) -> None:
    """Spells `assert`, `with a, b` and a simple `match` with simpler statements."""
    for node in [function, *scopes.walk(function.body)][::-1]:
        for field in ("body", "orelse", "finalbody"):
            is_own = node is function or not isinstance(node, ast.FunctionDef | ast.ClassDef)
            if is_own and isinstance(block := getattr(node, field, None), list):
                block[:] = [
                    located(x, statement) for statement in block for x in _simpler(statement)
                ]


def _simpler(node: ast.stmt) -> list[ast.stmt]:
    match node:
        case ast.Assert(test, message):
            error = ast.Call(name("AssertionError"), [message] if message else [], [])
            check = ast.If(ast.UnaryOp(ast.Not(), test), [ast.Raise(error)], [])
            return [ast.Pass() if sys.flags.optimize else check]
        case ast.With([first, *others], body) if others:
            return [ast.With([first], _simpler(located(ast.With(others, body), node)))]
        case ast.Match():
            return patterns.spelt(node)
    return [node]
