"""Traces a Python function into a module."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backends.interpreter.folding import Folder
from ..dsl.core import functions, operands
from ..dsl.core.cells import Cell
from ..dsl.core.functions import Spec
from ..dsl.core.values import Array, Value
from ..dsl.python import standin
from ..dsl.python.variables import Var
from ..errors import TraceError, located_at
from ..ir import dtypes, mlir, trace
from ..ir.signature import LARGEST_WEAK_INT, attributes_of
from . import boundary, trees
from .builder import ModelBuilder


class Static(NamedTuple):
    """An argument that is part of the program, not data. Its type tells 1 from True."""

    type: type
    value: Any


class Alias(NamedTuple):
    """An argument that is the very same array as an earlier one."""

    leaf: int


def classify(leaf: Any) -> Any:
    """What a trace knows of an argument: a Spec, a number type, or a Static."""
    if isinstance(leaf, Spec):
        return leaf
    if isinstance(leaf, np.generic) and leaf.dtype.kind not in "SU":
        return dtypes.canonical(leaf.dtype).type
    if type(leaf) in (float, complex) or (type(leaf) is int and abs(leaf) <= LARGEST_WEAK_INT):
        return type(leaf)
    if (array := boundary.view_of(leaf)) is not None:
        return Spec(array.shape, dtypes.canonical(array.dtype))
    if isinstance(leaf, Value):
        trace.require_visible(leaf._region)
    try:
        hash(leaf)
    except TypeError:
        fix = "Pass arrays, numbers, and tuples, lists or dicts of them; or a hashable constant."
        raise TraceError(f"a kernel cannot take a {type(leaf).__name__}", fix=fix) from None
    return Static(type(leaf), leaf)


def kinds_of(structure: trees.Structure, leaves: Sequence[Any]) -> tuple[Hashable, ...]:
    """`classify` for a whole call. The number of entries in a sparse matrix is left dynamic."""
    pairs = zip(map(classify, leaves), trees.entry_counts(structure), strict=True)
    return tuple(
        Spec((count,), kind.dtype)
        if count and isinstance(kind, Spec) and len(kind.shape) == 1
        else kind
        for kind, count in pairs
    )


@dataclass(frozen=True)
class Program:
    """A traced function, and how Python's arguments and results map to those of the IR."""

    module: mlir.Module
    name: str
    structure: trees.Structure  # of (args, kwargs)
    kinds: tuple[Hashable, ...]  # for each leaf
    names: tuple[str, ...]
    guards: dict[int, Any]  # the leaves whose value the trace needed
    result_structure: trees.Structure
    outputs: tuple[int | Static, ...]  # for each leaf of the result: which of the IR's it is
    marks: Sequence[Any] = ()  # the calls that have a derivative of their own

    @property
    def passed(self) -> list[int]:
        """The leaves that are arguments of the IR."""
        return _passed(self.kinds)

    def accepts(self, leaves: Sequence[Any]) -> bool:
        return all(repr(leaves[leaf]) == repr(value) for leaf, value in self.guards.items())

    def assemble(self, results: Sequence[Any]) -> Any:
        leaves = (x.value if isinstance(x, Static) else results[x] for x in self.outputs)
        return trees.unflatten(self.result_structure, leaves)


def _passed(kinds: Sequence[Hashable]) -> list[int]:
    return [leaf for leaf, kind in enumerate(kinds) if not isinstance(kind, Static | Alias)]


def call_traced(
    function: Callable[..., Any], structure: trees.Structure, leaves: Sequence[Any]
) -> Any:
    """Runs the user's function inside the current trace."""
    with standin.StandIns() as stand_ins:
        args, kwargs = trees.unflatten(structure, map(stand_ins.replace, leaves))
        try:
            return stand_ins.replace(function)(*args, **kwargs)
        except ValueError as error:
            if hidden := standin.escaped(error):
                raise hidden from None
            raise


def _leaf_names(function: Callable[..., Any], name: str, structure: Any) -> tuple[str, ...]:
    (_, _, positional), (_, keywords, named) = structure[2]
    signature = inspect.signature(function)
    try:
        signature.bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        raise TraceError(f"cannot call {name}{signature}: {error}") from None
    plain = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    roots = [
        *(plain[i] if i < len(plain) else f"args[{i}]" for i in range(len(positional))),
        *keywords,
    ]
    children = zip([*positional, *named], roots, strict=True)
    return tuple(path for child, root in children for path in trees.paths(child, root))


class _Order:
    """Notes whether any argument is read after another is written, so that overlap would matter."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.reads_first = True
        self._cells = cells
        for cell in cells:
            cell.on_access = lambda write, cell=cell: self._note(cell, write)

    def _note(self, cell: Cell, write: bool) -> None:
        # While a cell is in a buffer, a loop may come back to read it.
        others = (other for other in self._cells if other is not cell)
        if self.reads_first and any(o.writes or (write and o.in_buffer) for o in others):
            self.reads_first = False


def trace_function(
    function: Callable[..., Any],
    structure: trees.Structure,
    leaves: Sequence[Any],
    kinds: tuple[Hashable, ...],
    bounds_check: bool,
) -> Program:
    name = getattr(function, "__name__", "kernel").strip("<>")
    names, passed = _leaf_names(function, name, structure), _passed(kinds)
    with located_at(function):
        builder = ModelBuilder()
        op = builder.make_function(name, args=[kinds[leaf] for leaf in passed]).operation
        parameters = dict(zip(passed, mlir.body(op).arguments, strict=True))
        needable = [leaf for leaf in passed if _can_specialise(leaves[leaf])]
        folder = Folder({parameters[leaf]: leaves[leaf] for leaf in needable})
        state = trace.Trace(op, builder.symbol_table, bounds_check, folder)
        with builder._here(), functions.opened(state) as values:
            facts = zip(attributes_of(op, "arg"), passed, strict=True)
            named = [known | {"mb.name": names[leaf]} for known, leaf in facts]
            op.attributes["arg_attrs"] = trace.to_attribute(named)
            traced = dict(zip(passed, values, strict=True))
            arguments = [
                traced.get(kind.leaf if isinstance(kind, Alias) else leaf, leaves[leaf])
                for leaf, kind in enumerate(kinds)
            ]
            order = _Order([value._cell for value in values if isinstance(value, Array)])
            returned: list[Any] = []
            result_structure = trees.flatten(call_traced(function, structure, arguments), returned)
            outputs = _return(values, returned)
            if order.reads_first:
                op.attributes["mb.reads_first"] = trace.to_attribute(True)
    guards = {leaf: leaves[leaf] for leaf in needable if parameters[leaf] in folder.used}
    return Program(
        builder.module,
        name,
        structure,
        kinds,
        names,
        guards,
        result_structure,
        outputs,
        state.marks,
    )


def _can_specialise(leaf: Any) -> bool:
    """Python numbers and NumPy integers stay run-time values unless the trace asks for them."""
    return isinstance(leaf, int | np.integer) or type(leaf) in (float, complex)


def _return(arguments: Sequence[Value], returned: Sequence[Any]) -> tuple[int | Static, ...]:
    """Returns the results and the written arguments, and says where each returned leaf is."""
    written = {i: x for i, x in enumerate(arguments) if isinstance(x, Array) and x._cell.writes}
    results: list[Value] = []
    outputs: list[int | Static] = []
    for leaf in returned:
        if isinstance(leaf, Var):
            raise TraceError("a kernel cannot return an mb.var", fix="Return its .value.")
        leaf = operands.as_array(leaf) if isinstance(leaf, np.ndarray) else leaf
        if not isinstance(leaf, Value):
            if any(isinstance(field, Value) for field in getattr(leaf, "__dict__", {}).values()):
                fix = "Return arrays and numbers in tuples, lists or dicts."
                raise TraceError(f"a kernel cannot return a {type(leaf).__name__}", fix=fix)
            outputs.append(Static(type(leaf), leaf))
            continue
        if not any(leaf is result for result in results):
            results.append(leaf)
        outputs.append(next(i for i, result in enumerate(results) if leaf is result))
    ties = {}
    for number, array in written.items():
        if not any(array is result for result in results):
            results.append(array)
        ties[next(i for i, result in enumerate(results) if array is result)] = number
    functions.return_inferred(results, ties)
    return tuple(outputs)
