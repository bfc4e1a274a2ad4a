"""How the device holds each dtype.

Not every device has 8-bit or 16-bit numbers, so those are widened to 32 bits, in registers and in
memory alike. Integers are sign-extended, and floats are rounded wherever the program narrows them.
"""

from collections.abc import Iterator

from ...ir import dtypes
from ...ir.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, U32, DType
from ...ir.registers import Reg
from ..gpu.functions import bits


def in_register(dtype: DType) -> DType:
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
    if x.dtype == F64:  # rounding to odd on the way keeps two roundings from differing from one
        sticky = (bits(x) & (1 << 29) - 1).ne(0).cast(I64) << 29
        x = (bits(x) & -(1 << 29) | sticky).bitcast(F64).cast(F32)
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


def from_words(words: Iterator[Reg], dtype: DType) -> Reg:
    """A number of 32 or 64 bits, from the next one or two i32, low word first."""
    low = next(words)
    whole = low if dtype.itemsize == 4 else next(words).cast(I64) << 32 | low.bitcast(U32).cast(I64)
    return whole.bitcast(dtype)


def to_bits(x: Reg, dtype: DType) -> Reg:
    """The bits of a value of `dtype`, as the integer of its width is held."""
    if dtype == F16:
        size = bits(abs(x))
        normal = (size >= 0x7F800000).select(size >> 13 & 0x7FFF, (size >> 13) - (112 << 10))
        subnormal = (abs(x) * 2.0**24).convert("arith.fptosi", I32)
        return (size < 113 << 23).select(subnormal, normal) | bits(x) >> 31 << 15
    return bits(x) >> 16 if dtype == BF16 else bits(x)


def from_bits(x: Reg, dtype: DType) -> Reg:
    if dtype == F16:
        size = x & 0x7FFF
        normal = (size << 13) + (size >= 0x7C00).select(x.like(224 << 23), 112 << 23)
        magnitude = (size < 0x400).select(size.cast(F32) * 2.0**-24, normal.bitcast(F32))
        return with_sign(magnitude, x)
    return (x << 16 if dtype == BF16 else x).bitcast(in_register(dtype))


def is_nan(x: Reg) -> Reg:
    """Tests the bits, since a driver may take it that `x == x`."""
    width = 8 * x.dtype.itemsize
    return (bits(x) & (1 << width - 1) - 1) > (0x7F8 << 20 if width == 32 else 0x7FF << 52)


def with_sign(size: Reg, sign: Reg) -> Reg:
    top = 1 << 8 * size.dtype.itemsize - 1
    return ((bits(size) & top - 1) | (bits(sign) & top)).bitcast(size.dtype)
