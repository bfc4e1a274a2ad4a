"""Sizes and indices as integer polynomials, so that equalities and bounds can be proved.

An `Index` is a plain int whenever it is constant. Polynomials emit no IR until `to_value`.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from . import mlir
from .dtypes import I64
from .mlir import ir
from .registers import Reg, constant
from .trace import emit

_serials = itertools.count()
_PROOF_DEPTH = 12
_TYPICAL_SIZE = 2**31


class Symbol:
    """An unknown integer. Its inclusive bounds mention only older symbols."""

    def __init__(
        self,
        value: mlir.Value = None,
        low: "Index | None" = None,
        high: "Index | None" = None,
        name: str = "?",
        role: Literal["size", "argument", "counter", "data"] = "data",
    ) -> None:
        self.value, self.low, self.high, self.name, self.role = value, low, high, name, role
        self.serial = next(_serials)
        self.definition: tuple[str, Index, Index] | None = None  # for relu, floordiv and mod
        self.derived: dict[tuple[str, Index, Index], Symbol] = {}

    @property
    def poly(self) -> "Poly":
        return Poly({(self,): 1})

    def __lt__(self, other: "Symbol") -> bool:
        return self.serial < other.serial


Monomial = tuple[Symbol, ...]


class Poly:
    """A sum of products of symbols that is not a constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __add__(self, other: "Index") -> "Index":
        return _total([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: "Index") -> "Index":
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _total((tuple(sorted(m + n)), c * d) for (m, c), (n, d) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Index":
        return self * -1

    def __sub__(self, other: "Index") -> "Index":
        return self + -other

    def __rsub__(self, other: int) -> "Index":
        return -self + other

    def __floordiv__(self, divisor: "Index") -> "Index":
        return floordiv(self, divisor)

    def __rfloordiv__(self, dividend: int) -> "Index":
        return floordiv(dividend, self)

    def __mod__(self, divisor: "Index") -> "Index":
        return mod(self, divisor)

    def __rmod__(self, dividend: int) -> "Index":
        return mod(dividend, self)

    def __repr__(self) -> str:
        def show(monomial: Monomial, factor: int) -> str:
            names = [symbol.name for symbol in monomial]
            return "*".join(names if factor == 1 and names else [str(factor), *names])

        terms = sorted(self.terms.items(), reverse=True)
        return " + ".join(itertools.starmap(show, terms)).replace("+ -", "- ")


Index = int | Poly
Shape = tuple[Index, ...]


def _terms(index: Index) -> dict[Monomial, int]:
    return index.terms if isinstance(index, Poly) else {(): index} if index else {}


def _total(terms: Iterable[tuple[Monomial, int]]) -> Index:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    sums = {monomial: factor for monomial, factor in sums.items() if factor}
    return Poly(sums) if any(sums) else sums.get((), 0)


def product(indices: Iterable[Index]) -> Index:
    return math.prod(indices)


def dot(left: Iterable[Index], right: Iterable[Index]) -> Index:
    pairs = zip(left, right, strict=True)
    return _total(term for a, b in pairs for term in _terms(a * b).items())


def row_major_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def leaves(index: Index) -> set[Symbol]:
    """The symbols that `index` depends on, looking inside relu, floordiv and mod."""
    found: set[Symbol] = set()
    for symbol in itertools.chain.from_iterable(_terms(index)):
        if symbol.definition:
            found |= leaves(symbol.definition[1]) | leaves(symbol.definition[2])
        else:
            found.add(symbol)
    return found


def split(index: Index, symbol: Symbol) -> tuple[Index, Index]:
    """`(factor, rest)` such that `index == factor * symbol + rest`."""
    factor, rest = [], []
    for monomial, number in _terms(index).items():
        if symbol in monomial:
            at = monomial.index(symbol)
            factor.append((monomial[:at] + monomial[at + 1 :], number))
        else:
            rest.append((monomial, number))
    return _total(factor), _total(rest)


def substitute(index: Index, values: Mapping[Symbol, Index]) -> Index:
    def replaced(symbol: Symbol) -> Index:
        if symbol.definition:
            operation, a, b = symbol.definition
            a, b = substitute(a, values), substitute(b, values)
            return relu(a) if operation == "relu" else a // b if operation == "floordiv" else a % b
        return values.get(symbol, symbol.poly)

    if isinstance(index, int):
        return index
    return dot(index.terms.values(), (product(map(replaced, m)) for m in index.terms))


def _derive(operation: str, a: Index, b: Index, low: Index | None, high: Index | None) -> Poly:
    # Interned, so that equal expressions are one symbol, and kept only as long as their leaves.
    key, home = (operation, a, b), max(leaves(a) | leaves(b)).derived
    if key not in home:
        home[key] = Symbol(low=low, high=high)
        home[key].definition = key
    return home[key].poly


def relu(index: Index) -> Index:
    """`max(index, 0)`."""
    if is_nonnegative(index):
        return index
    if isinstance(index, int) or is_nonnegative(-index):
        return 0
    if index.terms[max(index.terms)] < 0:  # one spelling for x and -x
        return relu(-index) + index
    return _derive("relu", index, 0, 0, None)


def maximum(a: Index, b: Index) -> Index:
    return b + relu(a - b)


def minimum(a: Index, b: Index) -> Index:
    return a - relu(a - b)


def exact_quotient(a: Index, b: Index) -> Index | None:
    """`a / b`, if `b` is a single term that divides every term of `a`."""
    if a == b or len(_terms(b)) != 1:
        return 1 if a == b != 0 else None
    ((symbols, number),) = _terms(b).items()
    for symbol in symbols:
        a, rest = split(a, symbol)
        if rest != 0:
            return None
    if any(factor % number for factor in _terms(a).values()):
        return None
    return _total((monomial, factor // number) for monomial, factor in _terms(a).items())


def floordiv(a: Index, b: Index) -> Index:
    """`a // b`, for a positive `b`."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if not is_nonnegative(a):
        return _derive("floordiv", a, b, None, None)
    top = upper_bound(a)
    return _derive("floordiv", a, b, 0, top // b if top is not None and isinstance(b, int) else a)


def ceildiv(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def mod(a: Index, b: Index) -> Index:
    """`a % b`, for a positive `b`."""
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    return 0 if exact_quotient(a, b) is not None else _derive("mod", a, b, 0, b - 1)


def upper_bound(index: Index, depth: int = _PROOF_DEPTH) -> int | None:
    """A constant that `index` never exceeds, if one is known."""
    if isinstance(index, int):
        return index
    symbol = max(itertools.chain.from_iterable(index.terms))
    factor, rest = split(index, symbol)
    if not depth or not isinstance(factor, int):
        return None
    if symbol.definition and symbol.definition[0] == "relu":
        cases = [upper_bound(factor * v + rest, depth - 1) for v in (0, symbol.definition[1])]
        known = [case for case in cases if case is not None]
        return min(known, default=None) if factor < 0 else max(known) if known == cases else None
    bound = symbol.high if factor > 0 else symbol.low
    return None if bound is None else upper_bound(factor * bound + rest, depth - 1)


def is_nonnegative(index: Index, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `index >= 0` can be proved, by replacing its newest symbol with the worst case."""
    if isinstance(index, int) or not depth:
        return isinstance(index, int) and index >= 0
    symbol = max(itertools.chain.from_iterable(index.terms))
    factor, rest = split(index, symbol)
    rising = is_nonnegative(factor, depth - 1)
    if not rising and not is_nonnegative(-factor, depth - 1):
        return False
    if symbol.definition and symbol.definition[0] == "relu":
        cases = (is_nonnegative(factor * v + rest, depth - 1) for v in (0, symbol.definition[1]))
        return any(cases) if rising else all(cases)
    bound = symbol.low if rising else symbol.high
    return bound is not None and is_nonnegative(factor * bound + rest, depth - 1)


def magnitude(index: Index) -> int:
    """An estimate of the largest `abs(index)`, taking sizes and counters to be below 2**31."""

    def of(symbol: Symbol) -> int:
        if symbol.definition:
            operation, a, b = symbol.definition
            return magnitude(b if operation == "mod" else a)
        if isinstance(symbol.low, int) and isinstance(symbol.high, int):
            return max(abs(symbol.low), abs(symbol.high))
        return 2**63 - 1 if symbol.role == "data" else _TYPICAL_SIZE

    return sum(abs(c) * math.prod(map(of, monomial)) for monomial, c in _terms(index).items())


def to_value(index: Index) -> mlir.Value:
    """Emits `index` as a value of MLIR's `index` type."""
    return _emit_index(index, {})


def _emit_index(index: Index, known: dict[Symbol, mlir.Value]) -> mlir.Value:
    # Nested minima and quotients mention the same symbols exponentially often.
    type_ = ir.IndexType.get()
    if isinstance(index, int):
        return constant(index, type_)
    total = None
    for monomial, factor in sorted(index.terms.items()):  # oldest first, so that sums hoist
        for symbol in monomial:
            if symbol not in known:
                known[symbol] = _symbol_value(symbol, known)
        factors = [known[symbol] for symbol in monomial]
        term, *others = factors if factor == 1 and factors else [*factors, constant(factor, type_)]
        for other in others:
            term = emit("arith.muli", [term, other], type_)
        total = term if total is None else emit("arith.addi", [total, term], type_)
    return total


def to_reg(index: Index) -> Reg:
    return Reg(to_value(index), I64)


def from_reg(reg: Reg, **facts: Any) -> Poly:
    """A new symbol for an integer that is computed at run time."""
    return Symbol(reg.as_index(), **facts).poly


def _symbol_value(symbol: Symbol, known: dict[Symbol, mlir.Value]) -> mlir.Value:
    if not symbol.definition:
        return symbol.value
    operation, a, b = symbol.definition
    x = Reg(_emit_index(a, known), I64)
    if operation == "relu":
        return x.maximum(0).value
    divisor = b if isinstance(b, int) or is_nonnegative(b - 1) else maximum(b, 1)
    y = Reg(_emit_index(divisor, known), I64)
    if is_nonnegative(a):
        return x.apply("arith.divui" if operation == "floordiv" else "arith.remui", y).value
    if all(leaf.role in ("size", "argument") for leaf in leaves(symbol.poly)):
        # This may be the size of a result, so it uses only ops that back ends read as polynomials.
        sign = x.minimum(0).maximum(-1)
        quotient = (x.maximum(0) + (sign - x.minimum(0))).apply("arith.divui", y)
        quotient += sign * (quotient + quotient + 1)
        return (quotient if operation == "floordiv" else x - quotient * y).value
    remainder = x % y
    low = remainder < 0
    if operation == "mod":
        return low.select(remainder + y, remainder).value
    quotient = x / y
    return low.select(quotient - 1, quotient).value
