"""How the device holds each dtype.

Not every device has 8-bit or 16-bit numbers, so those are widened to 32 bits, in registers and in
memory alike. Integers are sign-extended, and floats are rounded wherever the program narrows them.
"""

from ...errors import UnsupportedError
from ...ir import dtypes
from ...ir.dtypes import BOOL, F16, F32, I32, DType
from ...ir.registers import Reg


def in_register(dtype: DType) -> DType:
    if dtype.kind == "c":
        fix = "Hold the real and imaginary parts in separate arrays."
        raise UnsupportedError(f"Vulkan does not support the dtype {dtype}", fix=fix)
    is_narrow_integer = dtypes.is_integer(dtype) and dtype.itemsize < 4
    return I32 if is_narrow_integer else dtypes.widened(dtypes.signless(dtype))


def in_memory(dtype: DType) -> DType:
    return I32 if dtype == BOOL else in_register(dtype)


def narrowed(x: Reg, dtype: DType) -> Reg:
    """`x`, wrapped or rounded to a value that `dtype` can hold."""
    if x.dtype == dtype:
        return x
    if dtypes.is_integer(dtype):
        spare = 32 - 8 * dtype.itemsize
        return (x << spare) >> spare
    size, dropped = bits(abs(x)), 13 if dtype == F16 else 16
    even = (size + ((1 << dropped - 1) - 1) + ((size >> dropped) & 1)) & -(1 << dropped)
    rounded = even.bitcast(F32)
    if dtype == F16:  # which also has fewer exponents
        subnormal = (abs(x) * 2.0**24).apply("math.roundeven") * 2.0**-24
        rounded = (abs(x) < 2.0**-14).select(subnormal, rounded)
        rounded = (rounded > 65504).select(float("inf"), rounded)
    return is_nan(x).select(x, with_sign(rounded, x))


def zero_extended(x: Reg, dtype: DType) -> Reg:
    """`x` as it must be for an op that reads it as unsigned."""
    return x if x.dtype == dtype else x & (1 << 8 * dtype.itemsize) - 1


def bits(x: Reg) -> Reg:
    return x.bitcast(dtypes.signed(x.dtype))


def is_nan(x: Reg) -> Reg:
    """Tests the bits, since a driver may take it that `x == x`."""
    width = 8 * x.dtype.itemsize
    return (bits(x) & (1 << width - 1) - 1) > (0x7F8 << 20 if width == 32 else 0x7FF << 52)


def with_sign(size: Reg, sign: Reg) -> Reg:
    top = 1 << 8 * size.dtype.itemsize - 1
    return ((bits(size) & top - 1) | (bits(sign) & top)).bitcast(size.dtype)
