"""Elementary functions of complex numbers, in terms of real ones."""

import math
from collections.abc import Callable

from ...ir.registers import Reg
from ..llvm.pointers import Pair
from ..llvm.scalars import complex_divide, complex_multiply
from .functions import function, is_finite, repeat

_LARGEST_SQUARED = 100  # NumPy multiplies out whole exponents below this


def _real(name: str, x: Reg, *others: Reg) -> Reg:
    return function(f"math.{name}", x, *others)


def _times(size: Reg, factor: Reg) -> Reg:
    """A product in which an exact zero wins over infinity."""
    return factor.eq(0).select(factor * size.like(1).copysign(size), size * factor)


def _sides(z: Pair) -> tuple[Reg, Reg]:
    """The larger part's size, and the square of the smaller one's ratio to it."""
    large, small = abs(z.real).maximum(abs(z.imag)), abs(z.real).minimum(abs(z.imag))
    ratio = (large.eq(0) | large.eq(math.inf)).select(0, small / large)
    return large, ratio * ratio


def _exp(z: Pair) -> Pair:
    size = _real("exp", z.real)
    return Pair(size * _real("cos", z.imag), _times(size, _real("sin", z.imag)))


def _expm1(z: Pair) -> Pair:
    half = _real("sin", z.imag * 0.5)
    return Pair(_real("expm1", z.real) * _real("cos", z.imag) - 2 * half * half, _exp(z).imag)


def _log(z: Pair) -> Pair:
    large, square = _sides(z)
    return Pair(_real("log", large) + _real("log1p", square) * 0.5, _real("atan2", z.imag, z.real))


def _sqrt(z: Pair) -> Pair:
    large, square = _sides(z)
    share = is_finite(large).select(abs(z.real) / large, 1)
    major = _real("sqrt", large) * _real("sqrt", (share + _real("sqrt", 1 + square)) * 0.5)
    major = large.eq(0).select(0, major)
    minor = large.eq(0).select(0, abs(z.imag).eq(math.inf).select(major, abs(z.imag) / major * 0.5))
    is_left = z.real < 0
    return Pair(is_left.select(minor, major), is_left.select(major, minor).copysign(z.imag))


def _sin(z: Pair) -> Pair:
    real = _times(_real("cosh", z.imag), _real("sin", z.real))
    return Pair(real, _real("cos", z.real) * _real("sinh", z.imag))


def _cos(z: Pair) -> Pair:
    imaginary = -_times(_real("sinh", z.imag), _real("sin", z.real))
    return Pair(_real("cos", z.real) * _real("cosh", z.imag), imaginary)


def _tanh(z: Pair) -> Pair:
    """Kahan's form, which does not cancel."""
    t, s = _real("tan", z.imag), _real("sinh", z.real)
    beta, is_far = 1 + t * t, abs(z.real) > 20
    below = 1 + beta * s * s
    real = is_far.select(s.like(1).copysign(z.real), beta * _real("cosh", z.real) * s / below)
    return Pair(real, t / below)


def _tan(z: Pair) -> Pair:
    turned = _tanh(Pair(-z.imag, z.real))
    return Pair(turned.imag, -turned.real)


def _choose(condition: Reg, a: Pair, b: Pair) -> Pair:
    return Pair(*map(condition.select, a, b))


def _power(z: Pair, w: Pair) -> Pair:
    one, zero = Pair(z.real.like(1), z.real.like(0)), Pair(z.real.like(0), z.real.like(0))
    is_whole = w.imag.eq(0) & _real("floor", w.real).eq(w.real) & (abs(w.real) < _LARGEST_SQUARED)

    def square(count: Reg, *state: Reg) -> list[Reg]:
        total, factor, half = Pair(*state[:2]), Pair(*state[2:]), _real("floor", count * 0.5)
        total = _choose((half * 2).eq(count), total, complex_multiply(total, factor))
        return [half, *total, *complex_multiply(factor, factor)]

    state = [is_whole.select(abs(w.real), 0), *one, *z]
    whole = Pair(*repeat(state, lambda count, *_: count > 0, square)[1:3])
    whole = _choose(w.real < 0, complex_divide(one, whole), whole)
    vanishes = z.real.eq(0) & z.imag.eq(0) & (w.real > 0)
    general = _choose(vanishes, zero, _exp(complex_multiply(w, _log(z))))
    return _choose(is_whole, whole, general)


COMPLEX_FUNCTIONS: dict[str, Callable[..., Pair]] = {
    "complex.exp": _exp,
    "complex.expm1": _expm1,
    "complex.log": _log,
    "complex.log1p": lambda z: _log(Pair(z.real + 1, z.imag)),
    "complex.sqrt": _sqrt,
    "complex.sin": _sin,
    "complex.cos": _cos,
    "complex.tan": _tan,
    "complex.tanh": _tanh,
    "complex.pow": _power,
}
