"""Traces a Python function into a module."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backends import progress
from ..backends.interpreter.folding import Folder
from ..backends.shortcut import Recipe
from ..dsl.core import functions, ownership, refusals
from ..dsl.core.cells import Cell
from ..dsl.core.functions import Spec
from ..dsl.core.identities import Arguments, Identity
from ..dsl.core.values import Array, Value
from ..dsl.flow import attempts
from ..dsl.native import streams
from ..dsl.python import captures, runtime
from ..errors import TraceError, Where, located_at
from ..ir import dtypes, interrupts, mlir, trace
from ..ir.signature import LARGEST_WEAK_INT, attributes_of
from . import boundary
from .builder import ModelBuilder
from .interop import array_likes
from .structures import attributes, containers, trees
from .structures.attributes import Skipped
from .structures.constants import AnyLike, Static, is_hashable
from .structures.results import Recorder
from .structures.surroundings import Surroundings


class Alias(NamedTuple):
    """An argument that is the very same array as an earlier one."""

    leaf: int


def classify(leaf: Any) -> Any:
    """What a trace knows of an argument: a Spec, a number type, or a Static."""
    if isinstance(leaf, Spec | Static):
        return leaf
    if type(leaf) is Skipped:
        return AnyLike(type(leaf.value))
    if isinstance(leaf, np.generic) and leaf.dtype.kind not in "SU":
        return dtypes.canonical(leaf.dtype).type
    if type(leaf) in (float, complex) or (type(leaf) is int and abs(leaf) <= LARGEST_WEAK_INT):
        return type(leaf)
    if (array := boundary.view_of(leaf)) is not None:
        return Spec(array.shape, dtypes.canonical(array.dtype))
    if isinstance(leaf, Value):
        trace.require_visible(leaf._region)
    if streams.is_generator(leaf):
        return AnyLike(type(leaf))
    if not is_hashable(leaf):
        fix = "Pass arrays, numbers, containers or plain objects of them, or a hashable constant."
        raise TraceError(f"a kernel cannot take a {type(leaf).__name__}", fix=fix)
    return Static(leaf)


def kinds_of(structure: trees.Structure, leaves: Sequence[Any]) -> tuple[Hashable, ...]:
    """`classify` for a whole call. The lengths of sparse matrices and long lists are dynamic."""
    return tuple(
        Spec((place.entry_count,), kind.dtype)
        if place.entry_count and isinstance(kind, Spec) and len(kind.shape) == 1
        else kind
        for kind, place in zip(map(classify, leaves), trees.places(structure), strict=True)
    )


@dataclass(frozen=True)
class Program:
    """A traced function, and how Python's arguments and results map to those of the IR."""

    module: mlir.Module
    name: str
    structure: trees.Node  # of the call
    kinds: tuple[Hashable, ...]  # for each leaf
    names: tuple[str, ...]
    guards: dict[int, Any]  # the number leaves whose value the trace needed
    pinned: dict[int, Any]  # the nodes that must be these very objects
    rivals: dict[int, Any]  # by id: objects that the function captures, and no other node may be
    recipe: Recipe  # makes the answer, and rebinds what the function did
    changed: Sequence[int]  # the nodes in which it did that
    logs: Sequence[int]  # the leaves that are lists, to which it only appends
    has_hidden_results: bool  # some of the IR's are for those nodes alone
    generators: Sequence[Any]  # for each of the IR's last arguments: a leaf's number, or its own
    marks: Sequence[Any]  # the calls that have a derivative of their own
    has_guessed: bool  # so a trace with more unrolling would differ
    needed_at: dict[int, Where]  # the line that needed each of the `guards`
    identities: Sequence[Identity]  # the answers that `is` gave

    @functools.cached_property
    def passed(self) -> list[int]:
        """The leaves that are arguments of the IR."""
        return _passed(self.kinds)

    @functools.cached_property
    def fixed(self) -> dict[int, Static]:
        """The leaves that must have one value."""
        static = {leaf: kind for leaf, kind in enumerate(self.kinds) if isinstance(kind, Static)}
        return static | {leaf: Static(value) for leaf, value in self.guards.items()}

    def misfit(self, call: trees.Call) -> str | None:
        """What the program needs and a call with its structure lacks, if anything."""
        for leaf, constant in self.fixed.items():
            if not constant.matches(given := attributes.given(call.leaves[leaf])):
                return f"{self.names[leaf]} = {constant}, not {given!r}"
        for identity in (x for x in self.identities if not x.fits(call.leaves)):
            other = "a constant" if identity.other is None else self.names[identity.other]
            return f"{self.names[identity.leaf]} {'is' if identity.holds else 'is not'} {other}"
        for number, node in enumerate(call.nodes):
            if (
                node is not self.pinned[number]
                if number in self.pinned
                else id(node) in self.rivals
            ):
                return f"another {type(node).__name__} than this one"
        is_shared = any(attributes.is_shared(call, leaf) for leaf in self.logs)
        if is_shared or (self.changed and len(set(map(id, call.nodes))) < len(call.nodes)):
            return "containers that it can change one by one, but two of them are the same"
        return None

    def assemble(self, call: trees.Call, results: Sequence[Any]) -> Any:
        return self.recipe.follow([*map(attributes.given, call.leaves), *call.nodes], results)


def _passed(kinds: Sequence[Hashable]) -> list[int]:
    return [leaf for leaf, kind in enumerate(kinds) if not isinstance(kind, Static | Alias)]


def call_traced(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a user's function inside the current trace."""
    given = {key: captures.constant(value) for key, value in kwargs.items()}
    return runtime.run(function, list(map(captures.constant, args)), given)


def _leaf_names(function: Callable[..., Any], name: str, root: trees.Node) -> tuple[str, ...]:
    keywords, signature = root.form.keys or (), inspect.signature(function)
    positional = range(len(root.children) - len(keywords))
    try:
        signature.bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        raise TraceError(f"cannot call {name}{signature}: {error}") from None
    plain = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    roots = [*(plain[i] if i < len(plain) else f"args[{i}]" for i in positional), *keywords]
    children = zip(root.children, roots, strict=True)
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
    call: trees.Call,
    kinds: tuple[Hashable, ...],
    bounds_check: bool,
    least_limit: float = 0,
    dynamic_sizes: bool = False,
) -> Program:
    """Traces with objects' attributes as data, or as constants if the function needs them so.

    Python runs at least the loops of up to `least_limit` iterations itself. With `dynamic_sizes`,
    the sizes that number arguments give stay run-time values.
    """
    held = {leaf for leaf in _passed(kinds) if trees.places(call.structure)[leaf].is_attribute}
    around = Surroundings(function, call)
    choices, errors = [False, True] if held else [False], []
    if around.may_look_up(call.nodes) and not any(isinstance(kinds[x], Spec) for x in held):
        choices.reverse()
    activity = f"tracing {getattr(function, '__name__', 'kernel')!r}"
    announced = progress.announced(activity, "A long loop may be getting unrolled.")
    with interrupts.held(), located_at(function), announced:
        for as_constants in choices:
            try:
                chosen = with_constant_attributes(call, kinds) if as_constants else kinds
                once = functools.partial(
                    _trace,
                    function,
                    call,
                    chosen,
                    bounds_check,
                    around,
                    as_constants,
                    dynamic_sizes,
                )
                program = attempts.with_more_unrolling(once, around.restore, least_limit)
                around.require_untouched()
                return program
            except attributes.Touched as touched:
                around.restore()
                raise attributes.NeededError(*touched.args) from None
            except Exception as error:
                around.restore()
                errors.append(error)
        raise errors[choices.index(False)]


def with_constant_attributes(call: trees.Call, kinds: Sequence[Hashable]) -> tuple[Hashable, ...]:
    """`kinds`, with a constant for all that objects hold, except what is given as a spec."""
    return tuple(
        Static(leaf) if place.is_attribute and not isinstance(leaf, Spec | Skipped) else kind
        for leaf, kind, place in zip(call.leaves, kinds, trees.places(call.structure), strict=True)
    )


def _trace(
    function: Callable[..., Any],
    call: trees.Call,
    kinds: tuple[Hashable, ...],
    bounds_check: bool,
    around: Surroundings,
    keeps_identity: bool,
    dynamic_sizes: bool,
    unroll_limit: float,
) -> Program:
    name, leaves = getattr(function, "__name__", "kernel").strip("<>"), call.leaves
    names, passed = _leaf_names(function, name, call.structure), _passed(kinds)
    pinned = {
        number: node
        for number, node in enumerate(call.nodes)
        if around.has(node) or (keeps_identity and containers.has_identity(type(node)))
    }
    builder = ModelBuilder()
    op = builder.make_function(name, args=[kinds[leaf] for leaf in passed]).operation
    parameters = dict(zip(passed, mlir.body(op).arguments, strict=True))
    needable = [leaf for leaf in passed if can_specialise(leaves[leaf])]
    folder = Folder({parameters[leaf]: leaves[leaf] for leaf in needable})
    state = trace.Trace(op, builder.symbol_table, bounds_check, folder, folder.origin, unroll_limit)
    state.has_dynamic_sizes = dynamic_sizes and not unroll_limit
    with (
        builder._here(),
        refusals.translated(),
        functions.opened(state) as values,
        streams.collected(state, around.reached) as generators,
        attempts.reporting(),
    ):
        facts = zip(attributes_of(op, "arg"), passed, strict=True)
        named = [known | {"mb.name": names[leaf]} for known, leaf in facts]
        op.attributes["arg_attrs"] = trace.to_attribute(named)
        traced: dict[int, Any] = dict(zip(passed, values, strict=True))
        watch = attributes.Watch(call)
        traced |= streams.passed(leaves) | watch.stand_ins
        arguments = [
            captures.constant(
                traced.get(kind.leaf if isinstance(kind, Alias) else leaf, leaves[leaf])
            )
            for leaf, kind in enumerate(kinds)
        ]
        for leaf in (leaf for leaf in passed if isinstance(kinds[leaf], array_likes.Like)):
            array_likes.label(traced[leaf], leaves[leaf])
        # A spec describes many arrays, which are taken to differ.
        given = [object() if isinstance(x, Spec) else x for x in leaves]
        state.share(identities := Arguments(given, arguments))
        order = _Order([value._cell for value in values if isinstance(value, Array)])
        with call.lent(arguments, pinned) as (args, kwargs, nodes):
            for node in (x for x in nodes if not around.has(x)):
                ownership.made(node)
            recorder = Recorder(arguments, nodes, around.has)
            with watch:
                returned = runtime.run(function, args, kwargs)
            if call.packed and attempts.current().needs_lengths:
                message = "a list this long cannot meet a try, a with or a function with no source"
                raise TraceError(message, fix="Pass an array.")
            recorder.finish(returned, values, watch.appended())
        traced_ids = map(id, [*args, *kwargs.values(), *arguments])
        around.settle_logs(dict(zip(traced_ids, [*call.arguments, *leaves], strict=True)))
        if order.reads_first:
            op.attributes["mb.reads_first"] = trace.to_attribute(True)
    return Program(
        module=builder.module,
        name=name,
        structure=call.structure,
        kinds=kinds,
        names=names,
        guards={leaf: leaves[leaf] for leaf in needable if parameters[leaf] in folder.used},
        pinned=pinned,
        rivals=around.like(call.nodes),
        recipe=recorder.recipe,
        changed=recorder.changed,
        logs=list(watch.tails),
        has_hidden_results=recorder.has_hidden_results,
        generators=generators,
        marks=state.marks,
        has_guessed=state.has_guessed,
        needed_at={leaf: folder.used[x] for leaf, x in parameters.items() if x in folder.used},
        identities=identities.assumed,
    )


def can_specialise(leaf: Any) -> bool:
    """Python numbers and NumPy integers stay run-time values unless the trace asks for them."""
    return isinstance(leaf, int | np.integer) or type(leaf) in (float, complex)
