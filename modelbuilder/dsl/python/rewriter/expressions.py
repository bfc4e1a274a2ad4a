"""Rewrites expressions so that calls, subscripts, attributes and choices go through `runtime`."""

import ast
import itertools
from collections.abc import Sequence
from typing import Any, TypeGuard, TypeVar

from . import scopes

Node = TypeVar("Node", bound=ast.AST)

RUNTIME = "_mb_"  # a free variable of all rewritten code

OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Div: "truediv",
    ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift",
    ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
}  # fmt: skip
_UNARY = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
_SEE_THEIR_CALLER = ("super", "warn", "vars", "dir")
_COMPARISONS = {
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
    ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip


def located(node: Node, like: Any) -> Node:
    """Puts the parts of `node` that have no place on the first line of `like`."""
    end = like.end_col_offset if like.end_lineno == like.lineno else like.col_offset + 1
    pending: list[Any] = [node]
    for part in pending:
        if not hasattr(part, "lineno"):
            part.lineno = part.end_lineno = like.lineno
            part.col_offset, part.end_col_offset = like.col_offset, end
            pending += scopes.children(part)
    return node


def name(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Load())


def method(owner: ast.expr, attribute: str, *arguments: Any) -> ast.Call:
    """A call. An argument that is no node is a constant."""
    nodes = [x if isinstance(x, ast.AST) else ast.Constant(x) for x in arguments]
    return ast.Call(ast.Attribute(owner, attribute, ast.Load()), nodes, [])  # type: ignore[arg-type]


def hook(function: str, like: Any, *arguments: Any) -> ast.Call:
    return located(method(name(RUNTIME), function, *arguments), like)


def signature(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr, *names: str) -> ast.Lambda:
    return located(ast.Lambda(signature(*names), body), body)


def assign(target: ast.expr | str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(target, ast.Store()) if isinstance(target, str) else target], value)


def define(identifier: str, parameters: Sequence[str], body: list[ast.stmt]) -> ast.FunctionDef:
    (node,) = ast.parse(f"def {identifier}(): pass").body  # its fields differ between Pythons
    assert isinstance(node, ast.FunctionDef)
    node.args, node.body = signature(*parameters), body
    del node.lineno
    return node


class Raw(ast.expr):
    """An expression that is already rewritten."""

    _fields = ("value",)

    def __init__(self, value: ast.expr) -> None:
        self.value = value


def _is_load(node: ast.AST) -> TypeGuard[ast.Call]:
    return getattr(getattr(node, "func", None), "attr", "") == "load"


def _peeking(node: ast.expr) -> ast.expr:
    if _is_load(node):
        node.func.attr = "peek"  # type: ignore[attr-defined]
    return node


def unpacking(target: ast.expr, value: ast.expr) -> tuple[ast.expr, ast.expr]:
    """The two sides of an assignment, with the hook if there are several targets."""

    def form(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(form, node.elts))
        return "*" if isinstance(node, ast.Starred) else None

    def starless(node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Tuple | ast.List):
            return located(ast.Tuple(list(map(starless, node.elts)), ast.Store()), node)
        return node.value if isinstance(node, ast.Starred) else node

    if form(target) is None:
        return target, value
    return starless(target), hook("unpacked", target, value, form(target))


def _of_item(target: ast.expr, body: ast.expr) -> ast.Lambda:
    """`lambda item: [body for target in [item]][0]`, which unpacks as a comprehension would."""
    if isinstance(target, ast.Name):
        return thunk(body, target.id)
    target, item = unpacking(target, name("_mb_item"))
    only = ast.comprehension(target, ast.List([item], ast.Load()), [], 0)
    unpacked = ast.Subscript(ast.ListComp(body, [only]), ast.Constant(0), ast.Load())
    return thunk(located(unpacked, body), "_mb_item")


def _read_later(comprehension: ast.expr) -> scopes.Names:
    """What its lambdas and generators read, if they may outlive one iteration."""
    nodes = scopes.walk([comprehension])[1:]
    used = {x.value for x in nodes if isinstance(x, ast.keyword) and x.arg == "key"}
    for node in nodes:
        if isinstance(node, ast.Call | ast.comprehension):
            parts = ast.iter_child_nodes(node)
            used |= {part for part in parts if isinstance(part, ast.GeneratorExp)}
    lazy = (x for x in nodes if isinstance(x, ast.Lambda | ast.GeneratorExp) and x not in used)
    return scopes.reads(lazy)


class Expressions(ast.NodeTransformer):
    def __init__(self) -> None:
        self.local: frozenset[str] = frozenset()  # the names of this function and those around it
        self.lazy: frozenset[str] = frozenset()  # those that `:=` assigns through their cells
        self.self_name = ""
        self.in_message = False  # of an exception

    def _can_wait(self, nodes: Sequence[ast.AST]) -> bool:
        """Whether these mean the same inside a lambda."""
        return not any(
            isinstance(node, ast.Yield | ast.YieldFrom | ast.Await)
            or (isinstance(node, ast.NamedExpr) and node.target.id not in self.lazy)
            for node in scopes.walk(nodes)
        )

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        if node.target.id not in self.lazy:
            node.value = self.unchecked(node.value)
            return hook("load", node, node)
        reader = thunk(located(name(node.target.id), node))
        return hook("load", node, hook("assigned", node, reader, self.unchecked(node.value)))

    def unchecked(self, node: ast.expr) -> ast.expr:
        """`visit`, for a place that takes a value which may be None as it is."""
        if isinstance(node, ast.Tuple):
            node.elts = [self.unchecked(item) for item in node.elts]
            return node
        return _peeking(self.visit(node))

    def condition(self, node: ast.expr) -> ast.expr:
        """`visit`, where only the truth of the value matters."""
        if isinstance(node, ast.BoolOp) and self._can_wait(node.values[1:]):
            return self._chain(node, [self.condition(value) for value in node.values])
        return hook("truth", node, self.unchecked(node))

    def _chain(self, node: ast.BoolOp, values: Sequence[ast.expr]) -> ast.expr:
        first, *rest = values
        function = "both" if isinstance(node.op, ast.And) else "either"
        return hook(function, node, first, thunk(self._chain(node, rest))) if rest else first

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not self._can_wait(node.values[1:]):
            return self.generic_visit(node)
        return hook("load", node, self._chain(node, [_peeking(self.visit(x)) for x in node.values]))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not self._can_wait([node.body, node.orelse]):
            return self.generic_visit(node)
        arms = (thunk(self.unchecked(arm)) for arm in (node.body, node.orelse))
        return hook("load", node, hook("choose", node, self.condition(node.test), *arms))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return hook("negation", node, self.condition(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return hook("unary", node, _UNARY[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if not self._can_wait(node.comparators[1:]):
            return self.generic_visit(node)
        match node.ops, node.comparators:
            case [ast.In() | ast.NotIn()], [ast.Set(items)]:  # a few comparisons need no table
                node.comparators = [located(ast.Tuple(items, ast.Load()), node)]
        first, second = map(self.visit, (node.left, node.comparators[0]))
        if not isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            first, second = _peeking(first), _peeking(second)
        names = tuple(_COMPARISONS[type(op)] for op in node.ops)
        later = (thunk(self.visit(operand)) for operand in node.comparators[1:])
        return hook("compare", node, names, first, second, *later)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        left, right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, ast.Mod) and isinstance(getattr(left, "value", None), str):
            right = self._field(right)
        return hook("binary", node, OPERATORS[type(node.op)], left, right)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return node
        return hook("load" if node.id in self.local else "captured", node, node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            return hook("attribute", node, owner, node.attr)
        return located(ast.Attribute(hook("target", node, owner), node.attr, node.ctx), node)

    def key(self, node: ast.Subscript) -> ast.expr:
        keys = ast.Attribute(name(RUNTIME), "keys", ast.Load())
        return located(ast.Subscript(keys, self.visit(node.slice), ast.Load()), node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        owner = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            return hook("item", node, owner, self.key(node))
        target = hook("target", node, owner)
        return located(ast.Subscript(target, self.visit(node.slice), node.ctx), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = getattr(node.func, "id", getattr(node.func, "attr", ""))
        if isinstance(node.func, ast.Name) and called == "super" and not node.args:
            node.args = [located(name(x), node) for x in ("__class__", self.self_name)]
            return node
        self.generic_visit(node)
        if called in ("str", "repr", "format"):
            node.args = [x if isinstance(x, ast.Starred) else self._field(x) for x in node.args]
        if called == "warn" and node.args and not isinstance(node.args[0], ast.Starred):
            node.args[0] = hook("shown", node, node.args[0])
        node.func = hook("callee", node.func, node.func)
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        if not all(isinstance(x, ast.Constant) for x in given) and called not in _SEE_THEIR_CALLER:
            for argument in given:
                _peeking(argument)
            node.args.insert(0, node.func)
            node.func = located(ast.Attribute(name(RUNTIME), "passing", ast.Load()), node.func)
        return hook("load", node, node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return hook("load", node, self.generic_visit(node))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        node.value = self._field(self.visit(node.value))
        node.format_spec = node.format_spec and self.generic_visit(node.format_spec)  # type: ignore[assignment]
        return node

    def _field(self, node: ast.expr) -> ast.expr:
        return hook("in_message", node, node) if self.in_message else node

    def _display(self, node: ast.expr) -> ast.AST:
        self.generic_visit(node)
        is_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        return node if is_target else hook("made", node, node)

    def visit_List(self, node: ast.List) -> ast.AST:
        if not isinstance(node.ctx, ast.Load) or ast.Starred not in map(type, node.elts):
            return self._display(node)
        result = hook("made", node, located(ast.List([], ast.Load()), node))
        for is_starred, run in itertools.groupby(node.elts, lambda x: isinstance(x, ast.Starred)):
            parts: list[Any] = list(run)
            for part in [x.value for x in parts] if is_starred else [ast.List(parts, ast.Load())]:
                result = hook("extended", node, result, self.visit(located(part, node)))
        return result

    def visit_Set(self, node: ast.Set) -> ast.AST:
        return hook(
            "table", node, "set", self.visit(located(ast.List(node.elts, ast.Load()), node))
        )

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        if None in node.keys:
            return self._display(node)
        entries: Any = zip(node.keys, node.values, strict=True)
        pairs: list[ast.expr] = [located(ast.Tuple([*x], ast.Load()), node) for x in entries]
        return hook("table", node, "dict", self.visit(located(ast.List(pairs, ast.Load()), node)))

    def _comprehension(self, node: Any) -> ast.AST:
        first, outside = node.generators[0], self.local
        source = self.visit(first.iter)
        targets = {*scopes.bindings(generator.target for generator in node.generators)}
        self.local |= targets
        is_plain = not any(generator.is_async for generator in node.generators)
        if is_plain and self._can_wait([node]) and not targets & _read_later(node):
            result = self._clauses(node, source, node.generators)
            if not isinstance(node, ast.GeneratorExp):
                result = hook("collected", node, type(node).__name__, result)
        else:
            first.iter = ast.Constant(None)
            result = hook("made", node, self.generic_visit(node))
            first.iter = source
        self.local = outside
        return result

    def _clauses(self, node: Any, source: ast.expr, clauses: list[ast.comprehension]) -> ast.expr:
        first, *others = clauses
        tests = located(ast.BoolOp(ast.And(), first.ifs), node)
        keep = _of_item(first.target, self.condition(tests)) if first.ifs else None
        if others:
            element = self._clauses(node, self.visit(others[0].iter), others)
        elif isinstance(node, ast.DictComp):
            element = self.visit(located(ast.Tuple([node.key, node.value], ast.Load()), node))
        else:
            element = self.visit(node.elt)
        facts = bool(others), not isinstance(node, ast.GeneratorExp)
        return hook("Clause", node, source, _of_item(first.target, element), keep, *facts)

    visit_ListComp = visit_SetComp = visit_DictComp = _comprehension
    visit_GeneratorExp = _comprehension

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        outside = self.local, self.lazy
        self.visit_defaults(node.args)
        self.local, self.lazy = self.local | scopes.own_names(node), frozenset()
        node.body = self.unchecked(node.body)
        self.local, self.lazy = outside
        return node

    def visit_defaults(self, arguments: ast.arguments) -> None:
        arguments.defaults = [self.visit(default) for default in arguments.defaults]
        arguments.kw_defaults = [x and self.visit(x) for x in arguments.kw_defaults]
