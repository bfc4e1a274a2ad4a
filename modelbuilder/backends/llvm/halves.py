"""The float16 conversions that LLVM calls on an x86 without F16C, where a process may lack them."""

import re

from ...ir import dtypes, mlir
from ...ir.dtypes import F16, F32, I16, U32
from ...ir.mlir import ir
from ...ir.registers import Reg
from . import unit
from .functions import define

NAMES = _WIDEN, _NARROW = "__extendhfsf2", "__truncsfhf2"
_U16 = dtypes.unsigned(I16)
_DROPPED = 13  # bits of the fraction
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL = 2.0**-14


def define_if_needed(module: mlir.Module) -> None:
    """Adds them to the current unit, whose module this is, if it has any float16."""
    results = (result for op in mlir.walk(module.operation) for result in op.results)
    if not any(re.search(r"(\b|x)f16\b", str(result.type)) for result in results):
        return
    weak = ir.Attribute.parse("#llvm.linkage<weak>")  # so it stays, though nothing calls it yet
    with define(_WIDEN, F32, [F16]) as (half,):
        unit.set_attribute(unit.frame().op, "linkage", weak)
        unit.ret(_widened(half.bitcast(_U16).cast(U32)).bitcast(F32))
    with define(_NARROW, F16, [F32]) as (single,):
        unit.set_attribute(unit.frame().op, "linkage", weak)
        unit.ret(_narrowed(single).cast(_U16).bitcast(F16))


def _widened(bits: Reg) -> Reg:
    size = bits & 0x7FFF
    normal = (size << _DROPPED) + _REBIAS
    subnormal = (size.cast(F32) * 2.0**-24).bitcast(U32)
    result = (size < 0x400).select(subnormal, (size < 0x7C00).select(normal, normal + _REBIAS))
    return result | (bits ^ size) << 16


def _narrowed(x: Reg) -> Reg:
    size = abs(x)
    bits = size.bitcast(U32)
    normal = (bits - _REBIAS + 0xFFF + (bits >> _DROPPED & 1)) >> _DROPPED  # ties go to even
    # The last place of a float32 just above a half is worth as much as a float16's smallest step.
    subnormal = (size + 0.5).bitcast(U32) - size.like(0.5).bitcast(U32)
    result = (size < _SMALLEST_NORMAL).select(subnormal, normal.minimum(0x7C00))
    return x.is_nan().select(0x7E00, result) | (x.bitcast(U32) ^ bits) >> 16
