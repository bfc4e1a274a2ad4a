"""Gives a generator function a second form, in which `yield` runs the body of the loop over it.

    def odd(x):              def odd(x):
        for v in x:              def _mb_plain(x): ...as it was
            if v % 2:            def _mb_feeding(x, _mb_loop_over):
                yield v              for v in x:
                                         if v % 2:
                                             _mb_loop_over = _mb_loop_over.take(v)
                                 return _mb_.generator(_mb_plain, _mb_feeding, x)

So its loops and branches are traced like any others. The assignment tells them to carry the
variables of that loop.
"""

import ast
import copy

from . import scopes
from .expressions import Raw, assign, define, hook, located, name
from .scopes import CONSUMER

_PLAIN, _FEEDING, _EACH = "_mb_plain", "_mb_feeding", "_mb_each"
_YIELDS = (ast.Yield, ast.YieldFrom)


class Taken(Raw):
    """What is yielded."""


def can_feed(function: ast.FunctionDef) -> bool:
    """Whether it yields, only in statements of their own, and cannot see how its consumer ends."""
    nodes = list(scopes.walk(function.body))
    yields = {node for node in nodes if isinstance(node, _YIELDS)}
    if not yields or function.name == _PLAIN:
        return False
    watched = scopes.walk(node for node in nodes if isinstance(node, ast.Try | ast.With))
    return yields <= {x.value for x in nodes if isinstance(x, ast.Expr)} - {*watched}


def in_both_forms(function: ast.FunctionDef) -> list[ast.stmt]:
    names = scopes.parameters(function)
    body = [_Feeding().visit(statement) for statement in copy.deepcopy(function.body)]
    forms = define(_PLAIN, names, function.body), define(_FEEDING, [*names, CONSUMER], body)
    made = hook("generator", function, *map(name, (_PLAIN, _FEEDING, *names)))
    return [located(statement, function) for statement in (*forms, ast.Return(Raw(made)))]


class _Feeding(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.stmt) -> ast.stmt:
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        match node.value:
            case ast.Yield(value):
                return located(assign(CONSUMER, Taken(value or ast.Constant(None))), node)
            case ast.YieldFrom(value):
                body: list[ast.stmt] = [assign(CONSUMER, Taken(name(_EACH)))]
                return located(ast.For(ast.Name(_EACH, ast.Store()), value, body, []), node)
        return node
