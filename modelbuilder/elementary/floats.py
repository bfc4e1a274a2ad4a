"""What the approximations are made of: polynomials, clamps, and the fields of a float."""

from collections.abc import Sequence

import numpy as np

from ..ir import dtypes
from ..ir.registers import Reg

_LONGEST_CHAIN = 7  # dependent multiply-adds that the processor hides behind other iterations


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """`c[0] + c[1] * x + ...`. A long one is split into even and odd powers, which overlap."""
    if len(coefficients) <= _LONGEST_CHAIN + 1:
        return _horner(x, coefficients)
    square = x * x
    rest = _horner(square, coefficients[2::2]).fma(x, _horner(square, coefficients[1::2]))
    return rest.fma(x, coefficients[0])


def _horner(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def at_most(x: Reg, limit: float) -> Reg:
    """Keeps NaN, like `minimum`, but is one instruction on x86."""
    bound = x.like(limit)
    return (bound < x).select(bound, x)


def at_least(x: Reg, limit: float) -> Reg:
    bound = x.like(limit)
    return (bound > x).select(bound, x)


def fraction_bits(x: Reg) -> int:
    return int(np.finfo(x.dtype).nmant)


def exponent_bias(x: Reg) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def rounder(x: Reg) -> float:
    """Adding this rounds a float to an integer, and leaves that in the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(x)


def bits(x: Reg) -> Reg:
    return x.bitcast(dtypes.unsigned(x.dtype))
