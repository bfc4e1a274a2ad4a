"""Proves that a store cannot change what is still to be read, so that nothing need be copied."""

from collections.abc import Iterator

from ..ir import symbolic
from ..ir.symbolic import Index, Poly, Shape, Symbol, is_nonnegative
from .formulas import Load, axes, axes_in, stride_of


def distance(place: Load, read: Load, shape: Shape) -> Index | None:
    """How far `read` is from `place`, if that is the same at every point of `shape`."""
    units = {axis: 0 for axis, size in zip(axes(len(shape)), shape, strict=True) if size == 1}
    gap = symbolic.substitute(read.offset - place.offset, units)
    return None if read.inputs or axes_in(gap) else gap


def is_harmless(place: Load, read: Load, shape: Shape) -> bool:
    """Whether no point of `shape` reads what another one stores."""
    if (gap := distance(place, read, shape)) == 0 or read.inputs:
        return gap == 0

    def anywhere(access: Load) -> Index:
        point = {
            x: 0 if n == 1 else Symbol(None, 0, n - 1).poly
            for x, n in zip(axes(len(shape)), shape, strict=True)
        }
        return symbolic.substitute(access.offset, point)

    apart = anywhere(place) - anywhere(read)
    if is_nonnegative(apart - 1) or is_nonnegative(-apart - 1):
        return True
    strides = [stride_of(place.offset, axis) for axis in axes(len(shape))]
    for row in dict.fromkeys([*place.storage.element_strides, *strides]):
        for rest in _remainders(apart, row):
            is_within = is_nonnegative(row - 1 - rest) and is_nonnegative(row - 1 + rest)
            # Either they are in different columns, or they are whole rows: the same one, or not.
            is_shifted = is_nonnegative(rest - 1) or is_nonnegative(-rest - 1)
            is_row = gap is not None and rest == apart + gap and 0 in _remainders(gap, row)
            if is_within and (is_shifted or is_row):
                return True
    return False


def _remainders(index: Index, divisor: Index) -> Iterator[Index]:
    """Small expressions that differ from `index` by a multiple of `divisor`."""
    terms = index.terms if isinstance(index, Poly) else {(): index}
    if isinstance(divisor, Poly):
        parts = (Poly({m: c}) if m else c for m, c in terms.items())
        yield sum(x for x in parts if symbolic.exact_quotient(x, divisor) is None)
    elif divisor > 1:
        half, constant = divisor // 2, terms.get((), 0) % divisor
        factors = {m: (c + half) % divisor - half for m, c in terms.items() if m}
        rest = sum(Poly({m: c}) for m, c in factors.items() if c)
        yield from (rest + constant, rest + constant - divisor)
