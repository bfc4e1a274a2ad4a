"""Sizes and indices as integer polynomials, so that equalities and bounds can be proved.

An `Index` is a plain int whenever it is constant. Polynomials emit no IR until `to_value`.
Whoever feeds results back in, step after step, calls `pinned`, so that none grows without limit.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from . import mlir
from .dtypes import I64
from .mlir import ir
from .registers import Reg, constant
from .trace import clock, emit

_PROOF_DEPTH, _PROOF_STEPS = 12, 200
_MAX_UNKNOWNS, _MAX_WEIGHT = 5, 64  # of an index that is not pinned
_TYPICAL_SIZE = 2**31


class Symbol:
    """An unknown integer. Its inclusive bounds mention only older symbols."""

    def __init__(
        self,
        value: Any = None,
        low: "Index | None" = None,
        high: "Index | None" = None,
        name: str = "?",
        role: Literal["size", "argument", "counter", "data"] = "data",
    ) -> None:
        self.value, self.low, self.high, self.name, self.role = value, low, high, name, role
        self.serial = next(clock)
        self.definition: tuple[str, Index, Index] | None = None  # one of `_OPERATIONS`
        self.derived: dict[tuple[str, Index, Index], Symbol] = {}
        # What is known of the definition, since walking it again would take exponential time.
        self.leaves: frozenset[Symbol] = frozenset([self])
        self.weight, self.is_size = 0, role == "size"
        self.magnitude = 2**63 - 1 if role == "data" else _TYPICAL_SIZE
        if isinstance(low, int) and isinstance(high, int):
            self.magnitude = max(abs(low), abs(high))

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
        self.terms, self._hash = terms, 0

    def __hash__(self) -> int:
        self._hash = self._hash or hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __add__(self, other: "Index") -> "Index":
        return _total(_terms(other).items(), self.terms) if other != 0 else self

    def __mul__(self, other: "Index") -> "Index":
        if not isinstance(other, Poly):
            return Poly({m: c * other for m, c in self.terms.items()}) if other else 0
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
        return _spelled(self, depth=2)


Index = int | Poly
Shape = tuple[Index, ...]


def _terms(index: Index) -> dict[Monomial, int]:
    return index.terms if isinstance(index, Poly) else {(): index} if index else {}


def _symbols(index: Index) -> Iterator[Symbol]:
    return itertools.chain.from_iterable(_terms(index))


def _spelled(index: Index, depth: int) -> str:
    def name(symbol: Symbol) -> str:
        if not symbol.definition or not depth:
            return symbol.name
        operation, *parts = symbol.definition
        a, b = (_spelled(part, depth - 1) for part in parts)
        if operation == "relu":
            return f"max({a}, 0)"
        a, b = (f"({text})" if " " in text else text for text in (a, b))
        return a if operation == "same" else f"({a} {'%' if operation == 'mod' else '//'} {b})"

    def term(monomial: Monomial, factor: int) -> str:
        number = [] if abs(factor) == 1 and monomial else [str(abs(factor))]
        return ("- " if factor < 0 else "+ ") + "*".join([*number, *map(name, monomial)])

    terms = sorted(_terms(index).items(), key=lambda term: (term[1] < 0, not term[0], term[0]))
    return " ".join(itertools.starmap(term, terms)).removeprefix("+ ") or "0"


def _total(terms: Iterable[tuple[Monomial, int]], start: Mapping[Monomial, int] = {}) -> Index:
    sums = dict(start)
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    if 0 in sums.values():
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
    """The symbols that `index` depends on, looking inside definitions."""
    return {leaf for symbol in _symbols(index) for leaf in symbol.leaves}


def _weight(index: Index) -> int:
    """Roughly the ops that it takes to emit."""
    return len(_terms(index).keys() - {()}) + sum(1 + symbol.weight for symbol in _symbols(index))


def _oldest_first(index: Index, opens: Callable[[Symbol], bool]) -> list[Symbol]:
    """The symbols of `index`, and of the definitions that it `opens`, each after its parts."""
    found, pending = set[Symbol](), list(_symbols(index))
    for symbol in pending:
        if symbol not in found and symbol.definition and opens(symbol):
            pending += [*_symbols(symbol.definition[1]), *_symbols(symbol.definition[2])]
        found.add(symbol)
    return sorted(found)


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
    def is_affected(symbol: Symbol) -> bool:
        return not symbol.leaves.isdisjoint(values)

    def replaced(part: Index) -> Index:
        terms = _terms(part)
        return dot(terms.values(), (product(new[symbol] for symbol in m) for m in terms))

    if isinstance(index, int):
        return index
    new: dict[Symbol, Index] = {}
    for symbol in _oldest_first(index, is_affected):
        if symbol.definition and is_affected(symbol):
            operation, a, b = symbol.definition
            new[symbol] = _OPERATIONS[operation](replaced(a), replaced(b))
        else:
            new[symbol] = values.get(symbol, symbol.poly)
    return replaced(index)


def _defined(operation: str, a: Index, b: Index, low: Index | None, high: Index | None) -> Symbol:
    symbol = Symbol(low=low, high=high)
    symbol.definition, symbol.leaves = (operation, a, b), frozenset(leaves(a) | leaves(b))
    is_signed = operation in ("floordiv", "mod") and not is_nonnegative(a)  # see `_symbol_value`
    symbol.weight = _weight(a) + _weight(b) + (24 if is_signed else 2)
    symbol.is_size = all(part.is_size for part in (*_symbols(a), *_symbols(b)))
    symbol.magnitude = min(magnitude(b if operation == "mod" else a), 2**63)
    return symbol


def _derive(operation: str, a: Index, b: Index, low: Index | None, high: Index | None) -> Poly:
    # Interned, so that equal expressions are one symbol, and kept only as long as their leaves.
    key, home = (operation, a, b), max(leaves(a) | leaves(b)).derived
    if key not in home:
        home[key] = _defined(*key, low, high)
    return home[key].poly


def pinned(index: Index) -> Index:
    """`index`, or if it has grown large, one symbol for it, whose value is emitted here."""
    unknowns = [symbol for symbol in _symbols(index) if not symbol.is_size]
    if len(unknowns) <= _MAX_UNKNOWNS and _weight(index) <= _MAX_WEIGHT:
        return index
    symbol = _defined("same", index, 0, index, index)
    symbol.value, symbol.weight = to_value(index), 0
    if is_nonnegative(index):  # said outright, since a proof cannot go back through every step
        symbol.low = 0
    return symbol.poly


def _same(index: Index) -> Index:
    return index if isinstance(index, int) else _derive("same", index, 0, index, index)


def relu(index: Index) -> Index:
    """`max(index, 0)`."""
    if is_nonnegative(index):
        return index
    if isinstance(index, int) or is_nonnegative(-index):
        return 0
    if (flat := _relu_of_hinges(index)) is not None:
        return flat
    if index.terms[max(index.terms)] < 0:  # one spelling for x and -x
        return relu(-index) + index
    return _derive("relu", index, 0, 0, None)


def _hinge(symbol: Symbol) -> tuple[Symbol, int] | None:
    """`(x, k)`, if the symbol is `relu(x - k)`."""
    if not symbol.definition or symbol.definition[0] != "relu":
        return None
    base = max(_symbols(symbol.definition[1]))
    knee = base.poly - symbol.definition[1]
    return (base, knee) if isinstance(knee, int) else None


def _relu_of_hinges(index: Poly) -> Index | None:
    """The relu of `a + b * x + c * relu(x - k) + ...`, as another sum of that form.

    Such a sum has only one spelling, so slices of slices have sizes that are equal at sight.
    """
    bases: set[Symbol] = set()
    slope, hinges = 0, dict[int, int]()
    for monomial, factor in index.terms.items():
        if len(monomial) > 1:
            return None
        for symbol in monomial:
            base, knee = _hinge(symbol) or (symbol, None)
            bases.add(base)
            if knee is None:
                slope = factor
            else:
                hinges[knee] = factor
    if len(bases) > 1 or not hinges:
        return None

    def f(x: int) -> int:
        bends = sum(factor * max(x - knee, 0) for knee, factor in hinges.items())
        return _terms(index).get((), 0) + slope * x + bends

    def g(x: int) -> int:
        return max(f(x), 0)

    knees = set(hinges)
    for start in (min(hinges) - 1, *hinges):  # each straight piece may cross zero
        if rise := f(start + 1) - f(start):
            knees |= {(zero := start + -f(start) // rise), zero + 1}
    if max(map(abs, knees)) > 2**62:
        return None
    x, first = bases.pop().poly, min(knees)
    bends = {knee: g(knee - 1) - 2 * g(knee) + g(knee + 1) for knee in sorted(knees)}
    line = g(first) + (g(first) - g(first - 1)) * (x - first)
    return line + sum(bend * relu(x - knee) for knee, bend in bends.items() if bend)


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


_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {
    "relu": lambda a, _: relu(a),
    "floordiv": floordiv,
    "mod": mod,
    "same": lambda a, _: _same(a),
}


class _Proof:
    """Replaces the newest symbol with its worst case, and gives up after so many steps."""

    def __init__(self) -> None:
        self._steps = 0

    def _gives_up(self, index: Poly, depth: int) -> bool:
        self._steps += 1 + len(index.terms) // 4
        return depth >= _PROOF_DEPTH or self._steps > _PROOF_STEPS

    def upper_bound(self, index: Index, depth: int = 0) -> int | None:
        if isinstance(index, int):
            return index
        factor, rest = split(index, symbol := max(_symbols(index)))
        if self._gives_up(index, depth) or not isinstance(factor, int):
            return None
        if symbol.definition and symbol.definition[0] == "relu":
            cases = [factor * v + rest for v in (0, symbol.definition[1])]
            known = [x for case in cases if (x := self.upper_bound(case, depth + 1)) is not None]
            return min(known, default=None) if factor < 0 else max(known) if known[1:] else None
        bound = symbol.high if factor > 0 else symbol.low
        return None if bound is None else self.upper_bound(factor * bound + rest, depth + 1)

    def is_nonnegative(self, index: Index, depth: int = 0) -> bool:
        if isinstance(index, int) or self._gives_up(index, depth):
            return isinstance(index, int) and index >= 0
        factor, rest = split(index, symbol := max(_symbols(index)))
        rising = self.is_nonnegative(factor, depth + 1)
        if not rising and not self.is_nonnegative(-factor, depth + 1):
            return False
        if symbol.definition and symbol.definition[0] == "relu":
            values = (0, symbol.definition[1])
            cases = (self.is_nonnegative(factor * v + rest, depth + 1) for v in values)
            return any(cases) if rising else all(cases)
        bound = symbol.low if rising else symbol.high
        return bound is not None and self.is_nonnegative(factor * bound + rest, depth + 1)


def upper_bound(index: Index) -> int | None:
    """A constant that `index` never exceeds, if one is known."""
    return index if isinstance(index, int) else _Proof().upper_bound(index)


def is_nonnegative(index: Index) -> bool:
    """Whether `index >= 0` can be proved."""
    return index >= 0 if isinstance(index, int) else _Proof().is_nonnegative(index)


def magnitude(index: Index) -> int:
    """An estimate of the largest `abs(index)`, taking sizes and counters to be below 2**31."""
    terms = _terms(index).items()
    return sum(abs(c) * math.prod(symbol.magnitude for symbol in m) for m, c in terms)


def to_value(index: Index, afresh: bool = False) -> mlir.Value:
    """Emits `index` as a value of MLIR's `index` type. `afresh` uses only its leaves' values."""
    known: dict[Symbol, mlir.Value] = {}
    if isinstance(index, int):
        return _emit_index(index, known)

    def is_needed(symbol: Symbol) -> bool:
        return symbol.definition is not None and (afresh or symbol.value is None)

    for symbol in _oldest_first(index, is_needed):
        known[symbol] = _symbol_value(symbol, known) if is_needed(symbol) else symbol.value
    return _emit_index(index, known)


def _emit_index(index: Index, known: dict[Symbol, mlir.Value]) -> mlir.Value:
    type_ = ir.IndexType.get()
    if isinstance(index, int):
        return constant(index, type_)
    total: Any = None
    for monomial, factor in sorted(index.terms.items()):  # oldest first, so that sums hoist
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
    assert symbol.definition
    operation, a, b = symbol.definition
    x = Reg(_emit_index(a, known), I64)
    if operation in ("relu", "same"):
        return (x.maximum(0) if operation == "relu" else x).value
    y = Reg(_emit_index(b, known), I64)
    y = y if isinstance(b, int) or is_nonnegative(b - 1) else y.maximum(1)
    if is_nonnegative(a):
        return x.apply("arith.divui" if operation == "floordiv" else "arith.remui", y).value
    if all(leaf.role in ("size", "argument") for leaf in symbol.leaves):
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


# The ops on indices that can be read back as polynomials.
INDEX_OPS: dict[str, Callable[[Index, Index], Index]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.maxsi": maximum,
    "arith.minsi": minimum,
    "arith.divui": lambda a, b: a // (b or 1),
    "arith.remui": lambda a, b: a % (b or 1),
}
