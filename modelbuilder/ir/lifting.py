"""Makes functions of the module out of those that were written inside another."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from . import mlir, trace
from .mlir import ir
from .signature import INNER


@dataclass(eq=False)
class Nested:
    """A `func.func` with no results, which uses values from around it. It has no type yet."""

    op: mlir.Operation
    calls: list[mlir.Operation] = field(default_factory=list)
    _own: dict[mlir.Value, mlir.Value] = field(default_factory=dict)  # for each outer value

    def call(self, operands: Sequence[mlir.Value]) -> None:
        self.calls.append(trace.create("func.call", operands))
        trace.on_discard(self.calls.pop)

    def _close(self) -> None:
        """Has the calls pass each outer value that is in use."""
        block, added = mlir.body(self.op), []
        for value in mlir.free_values(self.op):
            source = mlir.producer(value)
            if source is not None and source.name == "arith.constant":
                self._own[value] = source.clone(ir.InsertionPoint.at_block_begin(block)).result
            elif value not in self._own:
                self._own[value] = block.add_argument(value.type, self.op.location)
                added.append(value)
        for op in mlir.walk(self.op):
            for number, operand in enumerate(op.operands):
                if operand in self._own:
                    op.operands[number] = self._own[operand]
        for number, old in enumerate(self.calls):
            operands, place = [*old.operands, *added], ir.InsertionPoint(old)
            made = ir.Operation.create("func.call", [], operands, loc=old.location, ip=place)
            self.calls[number] = made.operation
            trace.current().discard([old])


def lift(functions: Sequence[Nested]) -> None:
    state, ops = trace.current(), [function.op for function in functions]
    for op in ops:
        mlir.body(state.function.parent).append(op)
        state.symbols.insert(op)  # which makes its name unique
    trace.on_discard(lambda: state.discard(ops))
    # A call that is given more operands may make the function around it need more.
    while pending := [function for function in functions if mlir.free_values(function.op)]:
        pending[-1]._close()
    for op, function in zip(ops, functions, strict=True):
        type_ = ir.FunctionType.get([argument.type for argument in mlir.body(op).arguments], [])
        op.attributes["function_type"] = ir.TypeAttr.get(type_)
        op.attributes[INNER] = ir.UnitAttr.get()
        for call in function.calls:
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(mlir.attribute(op, "sym_name"))
