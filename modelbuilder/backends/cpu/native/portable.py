"""Sorts for exported code, which has no NumPy to call. They use the C library's `qsort`."""

import numpy as np

from ....ir.dtypes import F32, F64, I32, I64, DType
from ....ir.registers import Reg
from ...llvm.functions import count_to, define
from ...llvm.pointers import Pointer, call
from ...llvm.unit import ret
from ..calling import linking


def covers(symbol: str) -> bool:
    """`qsort` is not stable, which for values shows only in the order of 0.0 and -0.0."""
    kind, *parts = linking.parts_of(symbol)
    if kind != "sort":
        return False
    dtype = np.dtype(parts[-1])
    return dtype.kind in "biu" or (dtype in (F32, F64) and parts[:2] != ["sort", "stable"])


def _order(a: Pointer, b: Pointer, dtype: DType) -> Reg:
    def precedes(x: Reg, y: Reg) -> Reg:
        return ((x < y) | (y.is_nan() & ~x.is_nan())).cast(I32)

    x, y = (place.of(dtype)[0].bitcast(dtype) for place in (a, b))
    return precedes(y, x) - precedes(x, y)


def emit(symbol: str) -> None:
    """Defines `symbol`, with the arguments of NumPy's own routine."""
    _, name, _, dtype_name = linking.parts_of(symbol)
    dtype, compare = np.dtype(dtype_name), f"{symbol}:compare"
    with define(compare, I32, [Pointer, Pointer], internal=True) as (a, b):
        if name == "sort":
            ret(_order(a, b, dtype))
        else:  # these point to the values' addresses, which break ties
            order = _order(a.follow(), b.follow(), dtype)
            ret(order.eq(0).select(_order(a, b, I64), order))
    if name == "sort":
        with define(symbol, I32, [Pointer, I64, Pointer]) as (values, count, _):
            call("qsort", [values, count, dtype.itemsize, Pointer.to(compare)])
            ret(Reg.of(0, I32))
        return
    with define(symbol, I32, [Pointer, Pointer, I64, Pointer]) as (values, indices, count, _):
        with count_to(count) as at:
            indices[at] = values.address + indices[at] * dtype.itemsize
        call("qsort", [indices, count, I64.itemsize, Pointer.to(compare)])
        with count_to(count) as at:
            indices[at] = (indices[at] - values.address) / dtype.itemsize
        ret(Reg.of(0, I32))
