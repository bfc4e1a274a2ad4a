"""Spells a `match` with `if`, where it takes nothing apart but a tuple written in place."""

import ast
import copy
from typing import Any

from .expressions import RUNTIME, assign, located, method, name


class _UnspeltError(Exception):
    """Only Python's own `match` can try the pattern."""


def spelt(node: ast.Match) -> list[ast.stmt]:
    parts = node.subject.elts if isinstance(node.subject, ast.Tuple) else [node.subject]
    if any(isinstance(part, ast.Starred) for part in parts):
        return [node]
    held = {f"_mb_subject_{node.lineno}_{at}": part for at, part in enumerate(parts)}
    names: list[ast.expr] = list(map(name, held))
    subject = ast.Tuple(names, ast.Load()) if isinstance(node.subject, ast.Tuple) else names[0]
    chain: list[ast.stmt] = []
    try:
        for case in reversed(node.cases):
            chain = [located(x, case.pattern) for x in _tried(case, subject, chain)]
    except _UnspeltError:
        return [node]
    return [*(assign(*pair) for pair in held.items()), *chain]


def _tried(case: ast.match_case, subject: ast.expr, otherwise: list[ast.stmt]) -> list[ast.stmt]:
    captures: list[ast.stmt] = []
    test = _test(case.pattern, subject, captures)
    if not case.guard:
        return [ast.If(test, [*captures, *case.body], otherwise)]
    before: list[ast.stmt] = [ast.If(copy.deepcopy(test), captures, [])] if captures else []
    return [*before, ast.If(ast.BoolOp(ast.And(), [test, case.guard]), case.body, otherwise)]


def _test(pattern: ast.pattern, subject: Any, captures: list[ast.stmt] | None) -> ast.expr:
    """The condition under which `pattern` matches. Adds the assignments that follow from that."""
    subject = copy.deepcopy(subject)
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(subject, [ast.Eq()], [copy.deepcopy(value)])
        case ast.MatchSingleton(constant):
            return ast.Compare(subject, [ast.Is()], [ast.Constant(constant)])
        case ast.MatchClass(class_, [], [], []):
            return method(name(RUNTIME), "isinstance", subject, copy.deepcopy(class_))
        case ast.MatchOr(choices):
            return ast.BoolOp(ast.Or(), [_test(choice, subject, None) for choice in choices])
        case ast.MatchAs(inner, target) if captures is not None or not target:
            if captures is not None and target:
                captures.append(assign(target, subject))
            return _test(inner, subject, captures) if inner else ast.Constant(True)
        case ast.MatchSequence(items) if 0 < len(items) == len(getattr(subject, "elts", ())):
            pairs = zip(items, subject.elts, strict=True)
            return ast.BoolOp(ast.And(), [_test(*pair, captures) for pair in pairs])
    raise _UnspeltError
