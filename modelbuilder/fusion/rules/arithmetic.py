"""Rules for constants, and for scalar ops outside linalg bodies. Indices stay symbolic."""

from collections.abc import Sequence
from typing import Any

from ...errors import UnsupportedError
from ...ir import dtypes, mlir, nests, symbolic
from ...ir.mlir import ir
from ...ir.registers import Reg
from ...ir.symbolic import Index, Poly
from ..formulas import Constant, Lazy, Storage, apply
from ..indices import to_i64
from ..lowering import Lowering, rule
from ..operations import KNOWN, Operation
from .elements import node_of


def symbolic_result(op: mlir.Operation, operands: Sequence[Index]) -> Index | None:
    """The result of an op on indices, if it can be kept symbolic."""
    is_symbolic = op.name in symbolic.INDEX_OPS and isinstance(op.result.type, ir.IndexType)
    return symbolic.INDEX_OPS[op.name](*operands) if is_symbolic else None


@rule("arith.constant", "complex.constant")
def _constant(lowering: Lowering, op: mlir.Operation) -> list[Any]:
    array, type_ = nests.constant_of(op), op.result.type
    if not isinstance(type_, ir.ShapedType):
        if isinstance(type_, ir.IndexType):
            return [int(array)]
        return [lowering.target.element(Constant(array.dtype, (), array))]
    if getattr(op.attributes["value"], "is_splat", False) or not array.size:
        return [Lazy(array.shape, Constant(array.dtype, (), array.flat[0] if array.size else None))]
    storage = Storage(
        array.dtype, array.shape, mutable=False, is_temporary=False, constant=lowering.constants[op]
    )
    return [Lazy.over(storage)]


@rule(*KNOWN, "vector.fma")
def scalar(lowering: Lowering, op: mlir.Operation, *operands: Any) -> list[Any]:
    type_ = op.result.type
    if isinstance(type_, ir.MemRefType):
        raise UnsupportedError(f"{op.name} on memrefs is not supported", where=mlir.where(op))
    if isinstance(type_, ir.ShapedType):
        nodes = map(node_of, operands, (dtypes.dtype_of(x.type) for x in op.operands))
        return [Lazy(operands[-1].shape, apply(Operation.of(op), *nodes))]
    if op.result in lowering.decided:
        if op.name == "arith.maxsi":
            return [operands[0 if lowering.decided[op.result] else 1]]
        return [lowering.target.element(Constant(dtypes.BOOL, (), lowering.decided[op.result]))]
    if op.name == "arith.select" and op.operands[0] in lowering.decided:
        return [operands[1 if lowering.decided[op.operands[0]] else 2]]
    if dtypes.dtype_of(type_) in (dtypes.F32, dtypes.F64) and lowering.variables.accumulates(op):
        return [_reorderable_sum(op.name, *operands)]
    if (index := symbolic_result(op, operands)) is not None:
        return [symbolic.pinned(index)]
    result = lowering.target.compute(
        Operation.of(op), *(to_i64(x) if isinstance(x, int | Poly) else x for x in operands)
    )
    return [symbolic.from_reg(result) if isinstance(type_, ir.IndexType) else result]


def _reorderable_sum(name: str, *terms: Reg) -> Reg:
    """An addition or subtraction that LLVM may split among lanes, and fuse with a product."""
    for source in map(mlir.producer, (term.value for term in terms)):
        if source is not None and source.name == "arith.mulf":
            source.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<contract>")
    flags = ir.Attribute.parse("#arith.fastmath<reassoc, contract>")
    return terms[0].apply(name, terms[1], fastmath=flags)
