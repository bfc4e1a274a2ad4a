"""Stand-ins for `math` and `cmath`. They give Python's numbers, and raise Python's errors."""

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....errors import DomainError, RangeError
from ....ir import routines, scalar_ops
from ...arrays import elementwise
from ...core import operands
from ...core.values import Scalar
from ...flow import branches
from .python_builtins import is_run_time, model, real, to_int

STAND_INS: dict[Any, Callable[..., Any]] = {}
METHODS: dict[str, Callable[[Any], Any]] = {}  # of numbers


def _stands_in_for(plain: Any) -> Callable[[Callable[..., Any]], None]:
    def register(traced: Callable[..., Any]) -> None:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            flat = [x for arg in args for x in (arg if isinstance(arg, tuple | list) else [arg])]
            return (traced if any(map(is_run_time, flat)) else plain)(*args, **kwargs)

        STAND_INS[plain] = stand_in

    return register


def _wide(value: Any) -> Any:
    return Scalar(real(value, "a function of math"))


def _weak(value: Any) -> Any:
    return Scalar(value._reg, weak=True) if isinstance(value, Scalar) else value.item()


def _require(condition: Any, error: Any = DomainError) -> None:
    message = "math domain error" if error is DomainError else "math range error"
    routines.check(branches.to_condition(condition), error, message)


def _by_ufunc(
    plain: Any, ufunc: Any, outside: Callable[..., Any] | None = None, overflows: bool = False
) -> None:
    @_stands_in_for(plain)
    def traced(*args: Any) -> Any:
        numbers = [_wide(arg) for arg in args]
        if outside:
            _require(~outside(*numbers))
        result = ufunc(*numbers)
        if overflows:
            _require(
                ~np.isinf(result) | functools.reduce(np.logical_or, map(np.isinf, numbers)),
                RangeError,
            )
        return _weak(result)


def _by_rule(name: str) -> Callable[[Any], Any]:
    return lambda x: elementwise.pointwise(scalar_ops.RULES[name], [x], [x.dtype], x.dtype)


def _special(name: str) -> Callable[[Any], Any]:
    def call(x: Any) -> Any:
        import scipy.special  # slow to import

        return getattr(scipy.special, name)(x)

    return call


def _is_pole(x: Any) -> Any:
    return (x <= 0) & (x == np.floor(x))


for _name in "tanh cbrt fabs copysign degrees radians isnan isinf isfinite nextafter".split():
    _by_ufunc(getattr(math, _name), getattr(np, _name))
for _name in "exp exp2 expm1 sinh cosh".split():
    _by_ufunc(getattr(math, _name), getattr(np, _name), overflows=True)
for _name in "sin cos tan".split():
    _by_ufunc(getattr(math, _name), getattr(np, _name), np.isinf)
for _name in "log2 log10".split():
    _by_ufunc(getattr(math, _name), getattr(np, _name), lambda x: x <= 0)
_by_ufunc(math.sqrt, np.sqrt, lambda x: x < 0)
_by_ufunc(math.log1p, np.log1p, lambda x: x <= -1)
_by_ufunc(math.asin, np.arcsin, lambda x: abs(x) > 1)
_by_ufunc(math.acos, np.arccos, lambda x: abs(x) > 1)
_by_ufunc(math.atan, np.arctan)
_by_ufunc(math.atan2, np.arctan2)
_by_ufunc(math.asinh, np.arcsinh)
_by_ufunc(math.acosh, np.arccosh, lambda x: x < 1)
_by_ufunc(math.atanh, np.arctanh, lambda x: abs(x) >= 1)
_by_ufunc(math.erf, _by_rule("erf"))
_by_ufunc(math.erfc, _by_rule("erfc"))
_by_ufunc(math.gamma, _special("gamma"), _is_pole, overflows=True)
_by_ufunc(math.lgamma, _special("gammaln"), lambda x: _is_pole(x) & np.isfinite(x), overflows=True)
_by_ufunc(math.fmod, np.fmod, lambda x, y: (np.isinf(x) | (y == 0)) & ~np.isnan(x) & ~np.isnan(y))
_by_ufunc(math.hypot, lambda *parts: functools.reduce(np.hypot, parts[1:], abs(parts[0])))
_by_ufunc(math.ulp, lambda x: np.where(np.isinf(x), abs(x), np.nextafter(abs(x), np.inf) - abs(x)))
_by_ufunc(
    math.pow,
    np.power,
    lambda x, y: (
        np.isfinite(x) & np.isfinite(y) & (((x == 0) & (y < 0)) | ((x < 0) & (y != np.floor(y))))
    ),
    overflows=True,
)


@_stands_in_for(math.log)
def _log(x: Any, *base: Any) -> Any:
    _require(~(_wide(x) <= 0))
    return _weak(np.log(_wide(x))) / STAND_INS[math.log](*base) if base else _weak(np.log(_wide(x)))


def _rounding(plain: Any, ufunc: np.ufunc) -> None:
    _stands_in_for(plain)(lambda x: to_int(x if x.dtype.kind in "biu" else ufunc(_wide(x))))


_rounding(math.floor, np.floor)
_rounding(math.ceil, np.ceil)
_rounding(math.trunc, np.trunc)
_stands_in_for(math.modf)(lambda x: tuple(map(_weak, np.modf(_wide(x)))))
_stands_in_for(math.dist)(
    lambda p, q: STAND_INS[math.hypot](*(_wide(a) - b for a, b in zip(p, q, strict=True)))
)


@_stands_in_for(math.frexp)
def _frexp(x: Any) -> Any:
    fraction, exponent = np.frexp(_wide(x))
    return _weak(fraction), exponent.item()


@_stands_in_for(math.ldexp)
def _ldexp(x: Any, i: Any) -> Any:
    result = np.ldexp(_wide(x), np.clip(_integer(i), -5000, 5000))
    _require(~np.isinf(result) | np.isinf(_wide(x)), RangeError)
    return _weak(result)


def _integer(value: Any) -> Any:
    return Scalar(
        operands.to_reg(to_int(value) if isinstance(value, Scalar) else value, np.dtype(int))
    )


@_stands_in_for(math.gcd)
def _gcd(*integers: Any) -> Any:
    return to_int(functools.reduce(np.gcd, map(_integer, integers), 0))


@_stands_in_for(math.lcm)
def _lcm(*integers: Any) -> Any:
    def pair(a: Any, b: Any) -> Any:
        divisor = to_int(np.maximum(np.gcd(_integer(a), _integer(b)), 1))
        return abs(to_int(_integer(a)) // divisor * to_int(_integer(b)))

    return functools.reduce(pair, integers, 1)


@_stands_in_for(math.isqrt)
def _isqrt(n: Any) -> Any:
    n = _integer(n)
    _require(n >= 0)
    root = np.minimum(np.sqrt(_wide(n)).astype(int), math.isqrt(2**63 - 1))
    return to_int(root - (root * root > n))


def _bit_length(n: Any) -> Any:
    bits = abs(_integer(n))
    for shift in (1, 2, 4, 8, 16, 32):
        bits |= bits >> shift
    return to_int(np.bitwise_count(bits.astype(np.uint64)))


def _method(name: str, traced: Callable[[Any], Any]) -> None:
    def call(number: Any) -> Any:
        getattr(model(number), name)  # raises as Python would
        return traced(number) if is_run_time(number) else getattr(number, name)()

    METHODS[name] = call


_method("bit_count", lambda n: to_int(np.bitwise_count(Scalar(n._reg))))
_method("bit_length", _bit_length)
_method("is_integer", lambda x: _weak(np.isfinite(_wide(x)) & (np.floor(_wide(x)) == x)))


def _close(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    def is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
        a, b = convert(a), convert(b)
        allowed = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
        return _weak((a == b) | (np.isfinite(a) & np.isfinite(b) & (abs(a - b) <= allowed)))

    return is_close


def _complex(value: Any) -> Any:
    return Scalar(operands.to_reg(operands.scalar_if_no_axes(value), np.dtype(complex)))


_stands_in_for(math.isclose)(_close(_wide))
_stands_in_for(cmath.isclose)(_close(_complex))


def _by_complex_ufunc(plain: Any, ufunc: Callable[[Any], Any], error: Any = None) -> None:
    @_stands_in_for(plain)
    def traced(z: Any) -> Any:
        result = ufunc(z := _complex(z))
        if error:
            _require(np.isfinite(result) | ~np.isfinite(z), error)
        return _weak(result)


for _name in "sqrt tan tanh isnan isinf isfinite".split():
    _by_complex_ufunc(getattr(cmath, _name), getattr(np, _name))
for _name in "exp sin cos sinh cosh".split():
    _by_complex_ufunc(getattr(cmath, _name), getattr(np, _name), RangeError)
_by_complex_ufunc(cmath.log10, np.log10, DomainError)
_by_complex_ufunc(cmath.phase, np.angle)
_stands_in_for(cmath.polar)(lambda z: (_weak(abs(_complex(z))), _weak(np.angle(_complex(z)))))


@_stands_in_for(cmath.log)
def _complex_log(z: Any, *base: Any) -> Any:
    _require(_complex(z) != 0)
    result = _weak(np.log(_complex(z)))
    return result / STAND_INS[cmath.log](*base) if base else result


@_stands_in_for(cmath.rect)
def _rect(r: Any, phi: Any) -> Any:
    r, phi = _wide(r), _wide(phi)
    _require(~np.isinf(phi) | (r == 0) | np.isnan(r))
    x, y = (r * np.cos(phi))._reg, (r * np.sin(phi))._reg
    return Scalar(x.complex(x, y), weak=True)
