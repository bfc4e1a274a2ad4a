"""Rewrites valid SPIR-V that Mesa, or the translator inside wgpu, gets wrong."""

import math
from typing import Any

import numpy as np

from ...ir import dtypes, mlir
from ...ir.mlir import ir
from ...ir.trace import emit

_SIGNED = {
    "spirv.SDiv", "spirv.SRem", "spirv.SMod", "spirv.ConvertSToF", "spirv.ConvertFToS",
    "spirv.GL.SAbs", "spirv.GL.SMax", "spirv.GL.SMin", "spirv.ShiftRightArithmetic",
}  # fmt: skip


def repair(module: mlir.Module) -> None:
    repairs: dict[str, Any] = dict.fromkeys(_SIGNED, _with_signed_types)
    repairs |= {"spirv.Constant": _from_bits, "spirv.SConvert": _without_sign_extension}
    for op in mlir.walk(module.operation):
        if rewrite := repairs.get(op.name):
            with op.location, ir.InsertionPoint(op):
                replacement = rewrite(op)
            if replacement is not None:
                op.result.replace_all_uses_with(replacement)
                op.erase()


def _without_sign_extension(op: mlir.Operation) -> mlir.Value:
    """Mesa 22 miscompiles the comparison of a sign-extended i32 with a constant."""
    (x,), wide = op.operands, op.result.type
    if x.type.width > wide.width:
        return emit("spirv.UConvert", [x], wide)
    shifted = emit("spirv.BitwiseXor", [x, _constant(-(2**31), x.type)], x.type)
    return emit(
        "spirv.ISub", [emit("spirv.UConvert", [shifted], wide), _constant(2**31, wide)], wide
    )


def _with_signed_types(op: mlir.Operation) -> mlir.Value:
    """The translator takes signedness from the type, and MLIR's signless one reads as unsigned."""

    def signed(type_: mlir.Type) -> mlir.Type:
        is_integer = isinstance(type_, ir.IntegerType)
        return ir.IntegerType.get_signed(type_.width) if is_integer else type_

    operands = [_bitcast(x, signed(x.type)) for x in op.operands]
    if op.name == "spirv.ShiftRightArithmetic":
        operands[1] = op.operands[1]
    return _bitcast(emit(op.name, operands, signed(op.result.type)), op.result.type)


def _from_bits(constant: mlir.Operation) -> mlir.Value | None:
    """The translator refuses infinite and NaN literals, but not their bits."""
    type_ = constant.result.type
    if not isinstance(type_, ir.FloatType) or math.isfinite(x := mlir.attribute(constant, "value")):
        return None
    dtype = dtypes.dtype_of(type_)
    integer = dtypes.element_type(dtypes.signed(dtype))
    return _bitcast(_constant(int(np.array(x, dtype).view(dtypes.signed(dtype))), integer), type_)


def _constant(number: int, type_: mlir.Type) -> mlir.Value:
    return emit("spirv.Constant", [], type_, value=ir.IntegerAttr.get(type_, number))


def _bitcast(x: mlir.Value, type_: mlir.Type) -> mlir.Value:
    return x if x.type == type_ else emit("spirv.Bitcast", [x], type_)
