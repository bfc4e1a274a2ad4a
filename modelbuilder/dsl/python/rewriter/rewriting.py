"""Compiles a function's rewritten tree, and gives it the function's own globals and closure."""

import ast
import inspect
import itertools
import pickle
import re
import warnings
import weakref
from types import CellType, CodeType, FunctionType, SimpleNamespace, TracebackType
from typing import NamedTuple

from . import scopes, source
from .expressions import RUNTIME, define, located
from .sites import Site
from .statements import SITES, Statements

# A function that looks at its own frame would see the rewriting.
_INTROSPECTION = {"locals", "eval", "exec"}
_OUR_FRAMES = ("modelbuilder.dsl.python", "modelbuilder.dsl.flow")

HOOKS = SimpleNamespace()  # filled by `runtime`


class _Rewritten(NamedTuple):
    code: CodeType
    sites: list[Site]


_cache: weakref.WeakKeyDictionary[CodeType, dict[str, _Rewritten | None]] = (
    weakref.WeakKeyDictionary()
)


def is_rewritten(function: FunctionType) -> bool:
    return function.__code__.co_qualname.startswith(RUNTIME)


def rewritten(function: FunctionType) -> FunctionType | None:
    """`function`, calling the hooks. None if it has no source that can be rewritten."""
    code = function.__code__
    by_file = _cache.setdefault(code, {})  # equal code may come from different files
    if code.co_filename not in by_file:
        by_file[code.co_filename] = _compiled(function)
    if (found := by_file[code.co_filename]) is None:
        return None
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells |= {RUNTIME: CellType(HOOKS), SITES: CellType(found.sites)}
    closure = tuple(cells[name] for name in found.code.co_freevars)
    made = FunctionType(found.code, function.__globals__, function.__name__, None, closure)
    made.__qualname__ = function.__qualname__
    return made


def _compiled(function: FunctionType) -> _Rewritten | None:
    code = function.__code__
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return None
    if (original := source.definition_of(function)) is None:
        return None
    node, rewriter = pickle.loads(pickle.dumps(original)), Statements()
    if scopes.reads([node]) & _INTROSPECTION:
        return None
    _mangle(node, code.co_qualname)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.name = [], "_mb_function"
    node = rewriter.visit(node)
    # The parameters of a function around it become its free variables.
    inner = node if isinstance(node, ast.stmt) else ast.Expr(node)
    outer = located(define(RUNTIME, [RUNTIME, SITES, *code.co_freevars], [inner]), original)
    with warnings.catch_warnings(action="ignore"):
        flags = code.co_flags & source.FUTURE_FLAGS
        module = compile(
            ast.Module([outer], []), code.co_filename, "exec", flags, dont_inherit=True
        )
    wanted = getattr(node, "name", "<lambda>")
    found = next(inner for inner in source.nested_code(module) if inner.co_name == wanted)
    return _Rewritten(_named(found, code.co_name), rewriter.sites)


def _named(code: CodeType, name: str) -> CodeType:
    """Gives each block the name of its function, which tracebacks show."""
    name = name if code.co_name.startswith(RUNTIME) else code.co_name
    constants = (_named(x, name) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_name=name, co_consts=tuple(constants))


def _mangle(node: ast.AST, qualified_name: str) -> None:
    """Spells private names as the class around the function would have them."""
    parts = qualified_name.split(".")
    classes = [a for a, b in itertools.pairwise(parts) if "<locals>" not in (a, b)]
    for part in ast.walk(node) if classes else ():
        for field in ("id", "attr", *(["arg"] if isinstance(part, ast.arg) else [])):
            text = getattr(part, field, "")
            if text.startswith("__") and not text.endswith("__"):
                setattr(part, field, f"_{classes[-1].lstrip('_')}{text}")


def as_written(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback without the hooks, and with one frame for each call instead of each block."""
    kept: list[TracebackType] = []
    while traceback:
        frame = traceback.tb_frame
        if re.search(rf"\.{RUNTIME}\d+$", frame.f_code.co_qualname) and kept:
            kept.pop()
        is_hook = str(frame.f_globals.get("__name__")).startswith(
            _OUR_FRAMES
        ) and not frame.f_code.co_qualname.startswith(RUNTIME)
        if not is_hook or not traceback.tb_next:
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
