"""A traced function as a forward and a backward one, for libraries that call them apart.

    forward   (*arguments) -> (*results, *further residuals)
    backward  (*arguments, *residuals, *gradients of the inexact results) -> gradients

The backward function starts as the whole computation. Each costly value that it needs from the
forward pass then becomes an argument, and what is left unused is erased.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...backends import protocol
from ...backends.cpu.calling import ffi
from ...backends.interpreter.folding import Folder
from ...dsl.core import functions
from ...dsl.core.marks import Held, Mark
from ...dsl.derivatives import pruning, sweep
from ...dsl.derivatives.activity import is_inexact
from ...ir import dtypes, mlir, nests, routines, structured, symbolic, trace
from ...ir.dtypes import DType
from ...ir.mlir import ir
from ...ir.signature import Signature, attributes_of, defined_functions
from ..program import Program

_NOT_KEPT = ir.MemRefType | ir.VectorType | ir.IndexType
_REARRANGING = ("tensor.empty", "tensor.extract_slice", "tensor.reshape", "tensor.cast")


@dataclass(frozen=True)
class Traced:
    """A module of one function, with what it takes to differentiate that."""

    module: mlir.Module
    name: str
    marks: Sequence[Mark]
    known: Mapping[int, Any] = field(default_factory=dict)  # the arguments that have one value

    @staticmethod
    def of(program: Program) -> "Traced":
        known = {program.passed.index(leaf): value for leaf, value in program.guards.items()}
        return Traced(program.module, program.name, program.marks, known)

    @property
    def function(self) -> mlir.Operation:
        return defined_functions(self.module)[self.name]

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature.of(self.function)

    @functools.cached_property
    def _native(self) -> Any:
        return protocol.compile("cpu", self.module, {})

    def result_shapes(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        """The shape of each result, given the values of the dynamic sizes."""
        results = self.signature.results
        named = dict(zip(self.signature.size_names, sizes, strict=True))
        if all(isinstance(size, int) for result in results for size in result.shape):
            return tuple(result.shape for result in results)
        found = iter(ffi.result_shapes(self._native.code, self.signature, list(sizes)))
        return tuple(
            next(found)
            if result.tied is None
            else tuple(
                named[x] if isinstance(x, str) else x
                for x in self.signature.parameters[result.tied].shape
            )
            for result in results
        )

    def cloned(self) -> tuple["Traced", dict[mlir.Value, mlir.Value]]:
        """A copy, and its value for each of this one's."""
        module = mlir.clone(self.module)
        values = dict(zip(_values(self.module), _values(module), strict=True))
        return replace(self, module=module, marks=_moved(self.marks, values)), values


class Split(NamedTuple):
    forward: Traced
    backward: Traced
    residuals: Sequence[int]  # which of the forward function's results the backward one takes


def _values(module: mlir.Module) -> Iterator[mlir.Value]:
    for op in mlir.walk(module.operation):
        yield from op.results
        yield from (x for region in op.regions for block in region.blocks for x in block.arguments)


def _moved(marks: Sequence[Mark], values: Mapping[mlir.Value, mlir.Value]) -> list[Mark]:
    """The marks whose values are all keys of `values`, on what those map to."""

    def move(side: Sequence[Held]) -> list[Held]:
        return [held._replace(value=values[held.value]) for held in side]

    return [
        mark._replace(inputs=move(mark.inputs), outputs=move(mark.outputs))
        for mark in marks
        if all(held.value in values for held in (*mark.inputs, *mark.outputs))
    ]


def _by_output(marks: Sequence[Mark]) -> dict[mlir.Value, Mark]:
    return {held.value: mark for mark in marks for held in mark.outputs}


@contextmanager
def _reopened(traced: Traced) -> Iterator[trace.Trace]:
    """Goes on tracing, after the function's last op."""
    block = mlir.body(traced.function)
    folder = Folder({block.arguments[number]: value for number, value in traced.known.items()})
    state = trace.Trace(traced.function, ir.SymbolTable(traced.module.operation), False, folder)
    state.marks += traced.marks
    with trace.activated(state), ir.InsertionPoint(block):
        yield state


def _is_cheap(value: mlir.Value) -> bool:
    """Whether to compute `value` again, at the cost of keeping at most one array for it."""
    op = value.owner.operation
    if op.name == "linalg.generic":
        nest = nests.Structured(op)
        is_arithmetic = all(x.name.startswith(("arith.", "linalg.")) for x in nest.body)
        return is_arithmetic and nest.input_count < 2 and not nest.reduced
    if not isinstance(value.type, ir.ShapedType):
        return routines.rule_name(op).startswith(("arith.", "math.", "complex.", "tensor."))
    return op.name in (*_REARRANGING, "linalg.fill", "arith.constant", "tensor.from_elements")


def _finished(traced: Traced, results: Sequence[mlir.Value], facts: Sequence[Any]) -> Traced:
    """Makes the function return `results`."""
    function = traced.function
    with ir.InsertionPoint(block := mlir.body(function)):
        trace.create("func.return", results)
    types = [x.type for x in block.arguments], [x.type for x in results]
    function.attributes["function_type"] = trace.to_attribute(ir.FunctionType.get(*types))
    function.attributes["res_attrs"] = trace.to_attribute(list(facts))
    return replace(traced, marks=_moved(traced.marks, {x: x for x in _values(traced.module)}))


def _facts(value: mlir.Value) -> dict[str, Any]:
    return {"mb.dtype": dtypes.dtype_of(value.type).name}


def split(
    original: Traced,
    moving: Sequence[int],
    shapes: Sequence[Sequence[int]],
    may_keep: Callable[[DType], bool],
) -> Split:
    """Differentiates by the `moving` arguments, for results of these `shapes`.

    A residual has a static shape and a dtype that `may_keep` accepts. With none, the backward
    function stands alone.
    """
    with original.module.context, original.function.location, trace.activated(None):
        joint = original.cloned()[0]
        block = mlir.body(joint.function)
        *ops, last = mlir.operations(block)
        count, results = len(block.arguments), list(last.operands)
        last.erase()
        with _reopened(joint) as state:
            end = symbolic.to_value(0).owner.operation  # marks that of the forward pass
            seeds = [
                (x, _seed(block, x, shape))
                for x, shape in zip(results, shapes, strict=True)
                if is_inexact(x)
            ]
            found = sweep.backward(ops, [block.arguments[number] for number in moving], seeds)
            pairs = zip(moving, found, strict=True)
            gradients = [
                functions.as_type(x, block.arguments[i].type, "a gradient") for i, x in pairs
            ]
        joint = replace(joint, marks=state.marks)
        needs = _backward_needs(joint, end, gradients, may_keep)
        pruning.require_repeatable(needs.ops)
        outputs = [*results, *(x for x in needs.given if x not in results)]
        forward = _forward(joint, count, end, outputs)
        residuals = [outputs.index(x) for x in needs.given]
        kept = [forward.signature.results[number].dtype for number in residuals]
        return Split(forward, _backward(joint, count, gradients, needs, kept), residuals)


def _seed(block: mlir.Block, result: mlir.Value, shape: Sequence[int]) -> Any:
    """A new argument, for the gradient of `result`."""
    is_array, dtype = isinstance(result.type, ir.ShapedType), dtypes.dtype_of(result.type)
    type_ = structured.tensor_type(tuple(shape), dtype) if is_array else result.type
    return functions.wrap(block.add_argument(type_, ir.Location.current), {}, {})


def _backward_needs(
    joint: Traced, end: mlir.Operation, gradients: Sequence[mlir.Value], may_keep: Any
) -> pruning.Needs:
    ops, marks = mlir.operations(mlir.body(joint.function)), _by_output(joint.marks)
    earlier = set(ops[: ops.index(end)])
    later = {x for op in ops[ops.index(end) :] for x in (op, *mlir.walk(op))}

    def can_keep(value: mlir.Value) -> bool:
        if mlir.producer(value) not in earlier or isinstance(value.type, _NOT_KEPT):
            return False
        is_static = mlir.DYNAMIC not in getattr(value.type, "shape", ())
        return is_static and may_keep(dtypes.dtype_of(value.type))

    def is_kept(value: mlir.Value) -> bool:
        if value in marks:
            return all(can_keep(held.value) for held in marks[value].outputs)
        return can_keep(value) and not _is_cheap(value)

    def is_new_effect(op: mlir.Operation) -> bool:
        return op in later and pruning.has_effect(op)

    needs = pruning.needs_of(ops, gradients, is_new_effect, marks, is_kept)
    if needs.given:
        return needs
    # Nothing then says that the forward function has run, and has passed its checks.
    return pruning.needs_of(
        ops, gradients, lambda op: is_new_effect(op) or pruning.is_check(op), marks
    )


def _forward(joint: Traced, count: int, end: mlir.Operation, outputs: Sequence[Any]) -> Traced:
    forward, values = joint.cloned()
    block, results = mlir.body(forward.function), [values[x] for x in outputs]
    ops = mlir.operations(block)[: mlir.operations(end.block).index(end)]
    needs = pruning.needs_of(ops, results, pruning.has_effect, _by_output(forward.marks))
    pruning.erase_others(mlir.operations(block), needs.ops)
    while len(block.arguments) > count:
        block.erase_argument(count)
    facts = attributes_of(forward.function, "res")
    return _finished(forward, results, [*facts, *map(_facts, results[len(facts) :])])


def _backward(
    joint: Traced,
    count: int,
    gradients: Sequence[mlir.Value],
    needs: pruning.Needs,
    kept: Sequence[DType],
) -> Traced:
    block, facts = mlir.body(joint.function), attributes_of(joint.function, "arg")
    seeds = list(block.arguments)[count:]
    values = {x: block.add_argument(x.type, ir.Location.current) for x in (*needs.given, *seeds)}
    marks = [mark for mark in joint.marks if not any(x.value in values for x in mark.outputs)]
    marks = _moved(marks, {x: x for x in _values(joint.module)} | values)
    results = [values.get(x, x) for x in gradients]
    unneeded = pruning.others(mlir.operations(block), needs.ops)  # an op's hash is of its operands
    for old, new in values.items():
        old.replace_all_uses_with(new)
    for op in unneeded:
        op.erase()
    for _ in seeds:
        block.erase_argument(count)
    facts += [
        *({"mb.dtype": x.name} for x in kept),
        *map(_facts, list(values.values())[len(kept) :]),
    ]
    joint.function.attributes["arg_attrs"] = trace.to_attribute(facts)
    return _finished(replace(joint, marks=marks), results, list(map(_facts, results)))
