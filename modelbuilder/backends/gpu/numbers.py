"""Scalar ops as flat kernels have them. A complex number is a pair of real ones."""

from typing import Any

import numpy as np

from ...fusion.operations import Operation
from ...ir import dtypes
from ...ir.dtypes import DType
from ...ir.registers import Reg
from ...ir.trace import emit
from ..llvm import scalars
from ..llvm.pointers import Number, each, joined
from .complexes import COMPLEX_FUNCTIONS
from .functions import FUNCTIONS


def number(value: Any, dtype: DType) -> Number:
    real = dtypes.signless(dtypes.real_part(dtype))
    return joined([Reg.of(x, real) for x in np.asarray(value, dtype).reshape(1).view(real)])


def compute(operation: Operation, *operands: Any) -> Number:
    name, source, result, predicate = operation
    if name == "arith.select":
        return each(operands[0].select, *operands[1:])
    if name in COMPLEX_FUNCTIONS:
        return COMPLEX_FUNCTIONS[name](*operands)
    if name.startswith(("complex.", "arith.index_cast")):  # plain arithmetic, as on the CPU
        return scalars.compute(operation, *operands)
    if name in FUNCTIONS:
        return FUNCTIONS[name](*(x.cast(dtypes.widened(source)) for x in operands)).cast(result)
    values, type_ = [x.value for x in operands], dtypes.element_type(result)
    return Reg(emit(name, values, type_, predicate=predicate))
