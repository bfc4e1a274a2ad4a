"""Finds a function's syntax tree, and makes sure that it is the code that would run."""

import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType

Definition = ast.FunctionDef | ast.Lambda

FUTURE_FLAGS = __future__.annotations.compiler_flag


def definition_of(function: FunctionType) -> Definition | None:
    """None if there is no source, or if the file has changed since it was imported."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if (module := _parsed(text)) is None:
        return None
    for statement in module.body:
        if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            found = [node for node in ast.walk(statement) if _may_define(node, code)]
            if found and _is_current(code, statement, module):
                return found[-1]  # type: ignore[return-value]
    return None


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given on import
            return ast.parse(text)
    except SyntaxError:
        return None


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _may_define(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, Definition) or _first_line(node) != code.co_firstlineno:
        return False
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    # Several lambdas may share a line. The innermost one that holds all the code is meant.
    body = node.body
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None and d]
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    inside = [start <= first and last <= end for first, last in spans]
    whole = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    others = [span for span, is_in in zip(spans, inside, strict=True) if not is_in]
    return code.co_name == "<lambda>" and any(inside) and all(span == whole for span in others)


def _is_current(code: CodeType, statement: ast.stmt, module: ast.Module) -> bool:
    """Whether compiling `statement` gives `code` again."""
    if any("@py" in name for inner in nested_code(code) for name in inner.co_names):
        return True  # pytest has rewritten its assertions
    # Calls on imported names compile differently, unless each statement is compiled alone.
    for body in ([*_imports(module), statement], [statement]):
        with warnings.catch_warnings(action="ignore"):
            flags = code.co_flags & FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            tree = ast.Module(body, [])
            compiled = compile(tree, code.co_filename, "exec", flags, dont_inherit=True)
        if code in nested_code(compiled):
            return True
    return False


def _imports(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            if getattr(child, "module", "") != "__future__":
                yield child
        elif not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.expr):
            yield from _imports(child)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
