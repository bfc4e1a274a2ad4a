"""Operators between weak scalars, which follow Python's rules instead of NumPy's.

Integers stay symbolic where they can, so that bounds checks on them can be proved.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import DivisionError, DomainError, RangeError
from ...ir import routines, symbolic
from ...ir.dtypes import BOOL, F64, I64
from ...ir.registers import Reg
from ...ir.symbolic import Index
from ..core import hooks, operands
from ..core.values import Scalar, as_index, from_index

_LARGEST = 2**63 - 1
_HIGHEST_POWER = 4  # that is written out as a product
_LOGICAL = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert)
_DIVISIONS = (np.divide, np.floor_divide, np.remainder)
# For each comparison of a with b, an expression that is non-negative exactly when it holds.
_MARGINS: dict[np.ufunc, Callable[[Index, Index], Index]] = {
    np.less: lambda a, b: b - a - 1,
    np.less_equal: lambda a, b: b - a,
    np.greater: lambda a, b: a - b - 1,
    np.greater_equal: lambda a, b: a - b,
}


class _Proved(Scalar):
    """A comparison whose outcome is certain. A Python bool would not do: `~True` is -2."""

    def __init__(self, holds: bool) -> None:
        super().__init__(Reg.of(holds, BOOL), weak=True)
        self.holds = holds

    def _known(self) -> Any:
        return np.asarray(self.holds)


def apply(ufunc: np.ufunc, inputs: Sequence[Any], numpy_rule: Callable[..., Any]) -> Any:
    """The Python operator that corresponds to `ufunc`. `numpy_rule` traces the ufunc itself."""
    if ufunc is np.divmod:
        return tuple(apply(part, inputs, numpy_rule) for part in (np.floor_divide, np.remainder))
    if ufunc not in _LOGICAL:
        inputs = [_bool_as_int(x) for x in inputs]
    if ufunc in _DIVISIONS:
        _require(inputs[1] != 0, DivisionError, "division by zero")
    types = [operands.python_type(x) for x in inputs]
    if ufunc is np.power and types == [int, int] and _is_negative(as_index(inputs[1])):
        inputs, types = [inputs[0], inputs[1] * 1.0], [int, float]
    if all(type_ is int for type_ in types):
        if any(isinstance(x, int) and abs(x) >= 2**63 for x in inputs):
            raise RangeError(f"traced integers have 64 bits, too few for {inputs}")
        _require_no_overflow(ufunc, inputs, numpy_rule)
        if (result := _symbolic(ufunc, *map(as_index, inputs))) is not None:
            return _Proved(result) if isinstance(result, bool) else from_index(result)
    result = numpy_rule(ufunc, *inputs)
    if ufunc is np.power and result.dtype == F64:
        _require((inputs[0] != 0) | (inputs[1] >= 0), DivisionError, "zero to a negative power")
        if types[1] is not int:
            is_real = ~np.isnan(result) | np.isnan(inputs[0] + inputs[1])
            message = "a negative Python float to a fractional power is complex"
            _require(is_real, DomainError, message)
    return Scalar(result._reg, weak=True)


def _is_negative(exponent: Index) -> bool:
    """One that is zero on some iterations counts too: its int would have to widen to a float."""
    return exponent != 0 and symbolic.is_nonnegative(-exponent)


def _bool_as_int(x: Any) -> Any:
    if operands.python_type(x) is not bool:
        return x
    if isinstance(x, bool | _Proved):
        return int(x)
    return Scalar(symbolic.from_reg(x._reg.cast(I64), low=0, high=1))


def _require(condition: Any, error: Any, message: str) -> None:
    if isinstance(condition, Scalar) and not isinstance(condition, _Proved):
        routines.check(operands.to_reg(condition, BOOL), error, message)
    elif not condition:
        raise error(message)


def _require_no_overflow(ufunc: np.ufunc, inputs: Sequence[Any], rule: Callable[..., Any]) -> None:
    """Python's integers never wrap, so ours must not do so unnoticed."""
    a, b = as_index(inputs[0]), as_index(inputs[-1])
    most, other = symbolic.magnitude(a), symbolic.magnitude(b)
    growth: dict[np.ufunc, int] = {np.multiply: most * other, np.left_shift: most << min(other, 64)}
    if growth.get(ufunc, most ** min(other, 64) if ufunc is np.power else 0) > _LARGEST:
        hooks.large_integer()
    if ufunc in (np.left_shift, np.right_shift):
        _require(inputs[1] >= 0, DomainError, "negative shift count")
    if ufunc in (np.add, np.subtract) and most + other > _LARGEST:
        routines.require_fits("add" if ufunc is np.add else "sub", a, b)
    elif ufunc is np.multiply and most * other > _LARGEST:
        routines.require_fits("mul", a, b)
    elif ufunc in (np.negative, np.absolute) and most >= _LARGEST:
        routines.require_fits("sub", 0, a)
    elif ufunc is np.floor_divide and most >= _LARGEST and not symbolic.is_nonnegative(b):
        _require((inputs[0] >= -_LARGEST) | (inputs[1] != -1), RangeError, routines.OVERFLOW)
    elif ufunc is np.left_shift and most << min(other, 64) > _LARGEST:
        restored = rule(np.right_shift, rule(ufunc, *inputs), inputs[1])
        _require(restored == inputs[0], RangeError, routines.OVERFLOW)
    elif ufunc is np.power and most ** min(other, 64) > _LARGEST:
        if isinstance(b, int) and b <= _HIGHEST_POWER:
            for count in range(1, b):
                routines.require_fits("mul", symbolic.product([a] * count), a)
        else:
            estimate = rule(ufunc, *(Scalar(operands.to_reg(x, F64)) for x in inputs))
            _require(~(abs(estimate) >= 2.0**63), RangeError, routines.OVERFLOW)


def _symbolic(ufunc: np.ufunc, a: Index, b: Index = 0) -> Index | None:
    if ufunc in _MARGINS:
        margin = _MARGINS[ufunc](a, b)
        holds, fails = symbolic.is_nonnegative(margin), symbolic.is_nonnegative(-margin - 1)
        return holds if holds or fails else None
    if ufunc in (np.equal, np.not_equal):
        differ = symbolic.is_nonnegative(a - b - 1) or symbolic.is_nonnegative(b - a - 1)
        return differ == (ufunc is np.not_equal) if differ or a == b else None
    if ufunc in (np.floor_divide, np.remainder) and symbolic.is_nonnegative(b):
        return a // b if ufunc is np.floor_divide else a % b
    if ufunc is np.power and isinstance(b, int) and b <= _HIGHEST_POWER:
        return symbolic.product([a] * b)
    if ufunc in (np.add, np.subtract, np.multiply):
        return a + b if ufunc is np.add else a - b if ufunc is np.subtract else a * b
    return -a if ufunc is np.negative else a if ufunc is np.positive else None
