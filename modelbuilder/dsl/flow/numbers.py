"""The one type for numbers that arrive by different paths."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import dtypes
from ...ir.dtypes import I64, DType
from ..arrays import creation
from ..core import operands
from ..core.values import Array, Scalar, Vector


def is_number(value: Any) -> bool:
    return isinstance(value, Scalar | Vector | int | float | complex | np.number | np.bool)


def common_type(numbers: Sequence[Any]) -> tuple[DType, bool]:
    """The dtype that can stand for each of `numbers`, and whether it is weak."""
    weak, dtype = [x for x in numbers if operands.is_weak(x)], operands.result_type(*numbers)
    if len(weak) == len(numbers):
        return dtype, True
    is_narrow = dtypes.is_integer(dtype) and not all(_fits(x, dtype) for x in weak)
    return I64 if is_narrow else dtype, False


def _fits(number: Any, dtype: DType) -> bool:
    """Whether a Python int may take `dtype`. One that is traced is checked when it is stored."""
    if isinstance(number, Scalar):
        return number.dtype != I64 or dtype == dtypes.I32 or dtype.itemsize == 8
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def listed(numbers: Sequence[Any], dtype: DType) -> Array:
    return creation.asarray(list(numbers), dtype)
