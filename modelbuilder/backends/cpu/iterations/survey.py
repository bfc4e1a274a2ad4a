"""Reads a loop before it is lowered, with its integers as polynomials in its counters.

A check whose worst case depends only on what is known before the loop joins the loop's `guard`.
Where the guard holds, the loop can run without it.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....fusion.formulas import Lazy
from ....fusion.lowering import Lowering
from ....fusion.rules.arithmetic import symbolic_result
from ....ir import effects, mlir, nests, routines, symbolic
from ....ir.dtypes import I64
from ....ir.mlir import ir
from ....ir.registers import INT_PREDICATES, Reg
from ....ir.symbolic import Index, Poly, Shape, Symbol, is_nonnegative

_SMALL = 2**31 - 1  # the guard holds unknown integers to this, so that it cannot overflow itself
_USUAL_SIZE, _USUAL_NUMBER = 4096, 8
_MOST_TERMS, _HIGHEST_DEGREE = 16, 4  # of a polynomial that is worth following
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_WRAPPING = {f"arith.{name}i": function for name, function in _ARITHMETIC.items()}
_MARGINS = {"sge": (1, 0), "sgt": (1, 1), "sle": (-1, 0), "slt": (-1, 1)}  # sign, and strictness
_CHECKS = ("mb.check", "cf.assert")
_PURE_ROUTINES = ("mb.check", "mb.scan", "mb.scatter", "bufferization.to_buffer")


class Window(NamedTuple):
    """A box in an array. Windows in one `frame` count their positions in the same way."""

    root: mlir.Value
    frame: Any  # None if the box is not known
    offsets: Shape = ()
    sizes: Shape = ()
    steps: Shape = ()
    strides: Shape = ()  # of the frame's axes in memory


class Access(NamedTuple):
    op: mlir.Operation
    window: Window
    writes: bool
    loops: tuple["Loop", ...]  # around it, outermost first


@dataclass(eq=False)
class Loop:
    """A loop, with all that is in it at any depth. A `while` has no counter."""

    op: mlir.Operation
    depth: int
    counter: Symbol | None = None
    trips: Index | None = None  # the most, in terms of what is known before the outermost loop
    ops: list[mlir.Operation] = field(default_factory=list)
    loops: list["Loop"] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    has_effects: bool = False  # other than on arrays


class Survey:
    def __init__(self, lowering: Lowering, op: mlir.Operation, may_guard: bool) -> None:
        self.lowering = lowering
        self.guard: dict[Index, None] = {}  # none of these may be negative
        self.decided = dict(lowering.decided)
        self.depths: dict[Any, int] = {}  # how many loops are around each value and symbol inside
        self.sources: dict[Symbol, mlir.Value] = {}
        self.around: dict[mlir.Operation, tuple[Loop, ...]] = {}
        self._forms: dict[mlir.Value, Index] = {}
        self._windows: dict[mlir.Value, Window] = {}
        self._wraps: dict[tuple[Index, Index], Index] = {}
        self._may_guard = may_guard
        self.loop = self._enter(op, ())
        self.needed = list(filter(lowering.variables.is_needed, self.loop.ops))

    def is_settled(self, op: mlir.Operation) -> bool:
        """Whether `op` is a check that is known to pass."""
        if routines.rule_name(op) not in _CHECKS:
            return False
        return bool(self.decided.get(op.operands[0])) or self.lowering.variables.never_fails(op)

    def remains(self, op: mlir.Operation) -> bool:
        """Whether `op` is a check that still has to be made."""
        return routines.rule_name(op) in _CHECKS and not self.is_settled(op)

    def form(self, value: mlir.Value) -> Index:
        if value not in self._forms:
            lowered = None if value in self.depths else self.lowering[value]
            if isinstance(lowered, Reg):
                lowered = symbolic.from_reg(lowered)
            self._forms[value] = self._unknown(value).poly if lowered is None else lowered
        return self._forms[value]

    def _unknown(
        self, value: mlir.Value, low: Index | None = None, high: Index | None = None
    ) -> Symbol:
        symbol = Symbol(None, low, high)
        self.depths[symbol], self.sources[symbol] = self.depths[value], value
        return symbol

    def extreme(self, index: Index, sign: int, step_of: Loop | None = None) -> Index | None:
        """The most that `index` can be, or the least if `sign` is -1: ever, or in one step."""
        depth, fixed = (step_of.depth, {step_of.counter}) if step_of else (1, set())

        def is_deep(symbol: Symbol) -> bool:
            return any(self.depths.get(x, 0) >= depth for x in symbolic.leaves(symbol.poly) - fixed)

        while isinstance(index, Poly):
            symbol = max(filter(is_deep, {x for term in index.terms for x in term}), default=None)
            if symbol is None:
                break
            factor, rest = symbolic.split(index, symbol)
            if not (rises := is_nonnegative(factor)) and not is_nonnegative(-factor):
                return None
            if (bound := self._bound(symbol, sign if rises else -sign, step_of)) is None:
                return None
            index = factor * bound + rest
        return index

    def _bound(self, symbol: Symbol, sign: int, step_of: Loop | None) -> Index | None:
        operation, a, b = symbol.definition or ("", 0, 0)
        is_rising = operation == "relu" or (operation == "floordiv" and isinstance(b, int))
        if is_rising and (inner := self.extreme(a, sign, step_of)) is not None:
            return symbolic.relu(inner) if operation == "relu" else inner // b
        return symbol.high if sign > 0 else symbol.low

    def _reach(self, index: Index, needs: list[Index]) -> float:
        """The largest magnitude of `index`, as long as what it adds to `needs` is not negative."""

        def of(symbol: Symbol) -> float:
            if symbol.definition:
                operation, a, b = symbol.definition
                most, divisor = self._reach(a, needs), self._reach(b, needs)
                return divisor if operation == "mod" and most < 2**63 else most
            if symbol.low is not None and symbol.high is not None:
                most = max(self._reach(symbol.low, needs), self._reach(symbol.high, needs))
                if most <= 2 * _SMALL or symbol in self.depths:
                    return most
            if symbol in self.depths:
                return math.inf
            needs.extend([symbol.poly + _SMALL, _SMALL - symbol.poly])
            return _SMALL

        if isinstance(index, int):
            return abs(index)
        return sum(abs(c) * math.prod(map(of, term)) for term, c in index.terms.items())

    def _grant(self, needs: list[Index], may_guard: bool) -> bool:
        """Adds `needs` to the guard, unless one of them is sure to fail."""
        needs = [x for x in needs if x not in self.guard and not is_nonnegative(x)]
        if needs and not (may_guard and self._may_guard):
            return False
        if any(is_nonnegative(-x - 1) for x in needs):
            return False
        self.guard |= dict.fromkeys(needs)
        return True

    def _fits(self, index: Index) -> bool:
        needs: list[Index] = []
        return self._reach(index, needs) < 2**63 and self._grant(needs, True)

    def _ensure(self, margin: Index, may_guard: bool) -> bool:
        """Whether `margin` is never negative, if the guard may see to that."""
        if is_nonnegative(margin):
            return True
        if (least := self.extreme(margin, -1)) is None:
            return False
        needs = [least]
        return is_nonnegative(least) or (
            self._reach(least, needs) < 2**63 and self._grant(needs, may_guard)
        )

    def _expect(self, condition: mlir.Value, outcome: bool, may_guard: bool) -> bool:
        """Tries to decide that `condition` is `outcome` throughout."""
        op = mlir.producer(condition)
        if condition in self.decided or op is None or condition not in self.depths:
            return self.decided.get(condition) == outcome
        holds = False
        if op.name == "arith.constant":
            holds = bool(mlir.attribute(op, "value")) == outcome
        elif op.name == "arith.andi" and outcome:
            holds = all([self._expect(x, True, may_guard) for x in op.operands])  # noqa: C419
        elif op.name == "arith.cmpi" and isinstance(op.operands[0].type, ir.IndexType):
            sign, gap = _MARGINS.get(INT_PREDICATES[mlir.attribute(op, "predicate")], (0, 0))
            a, b = map(self.form, op.operands)
            margin = (a - b) * sign - gap
            holds = bool(sign) and self._ensure(margin if outcome else -margin - 1, may_guard)
        if holds:
            self.decided[condition] = outcome
        return holds

    def _enter(self, op: mlir.Operation, around: tuple[Loop, ...], is_sure: bool = True) -> Loop:
        loop = Loop(op, len(around) + 1)
        for outer in around:
            outer.loops.append(loop)
        for block in blocks_of(op):
            self.depths |= dict.fromkeys(block.arguments, loop.depth)
        if is_plain(op) and self.form(op.operands[2]) == 1:
            counter, (start, stop, _) = mlir.body(op).arguments[0], map(self.form, op.operands)
            loop.counter = self._unknown(counter, start, stop - 1)
            loop.trips, self._forms[counter] = self.extreme(stop - start, 1), loop.counter.poly
        self._walk(op, (*around, loop), is_sure)
        return loop

    def _walk(self, holder: mlir.Operation, around: tuple[Loop, ...], is_sure: bool) -> None:
        """`is_sure` is false under a condition that may be what keeps an index in bounds."""
        for op in (op for block in blocks_of(holder) for op in mlir.operations(block)):
            name, self.around[op] = routines.rule_name(op), around
            self.depths |= dict.fromkeys(op.results, len(around))
            for loop in around:
                loop.ops.append(op)
            if name in ("scf.for", "scf.parallel", "scf.while"):
                self._enter(op, around, is_sure)
            elif name == "scf.if":
                self._walk(op, around, is_sure and not _compares_integers(op.operands[0]))
            elif name == "mb.check":
                self._check(op, is_sure)
            elif name.startswith("arith."):
                self._compute(op, is_sure)
            else:
                self._touch(op, name, around)

    def _check(self, op: mlir.Operation, is_sure: bool) -> None:
        ok, *values = op.operands
        if (operation := mlir.attribute(op, "fits")) is None:
            self._expect(ok, True, is_sure)
        elif self.remains(op) and self._fits(_ARITHMETIC[operation](*map(self.form, values))):
            self.decided[ok] = True

    def _compute(self, op: mlir.Operation, is_sure: bool) -> None:
        if len(op.results) != 1 or not _is_word(op.result):
            return
        form: Index | None = None
        if op.name == "arith.constant":
            form = mlir.attribute(op, "value")
        elif is_wrap(op):
            condition, wrapped, index = op.operands
            if self._expect(condition, False, is_sure):
                form = self.form(index)
            else:  # a load and a store of one place must be seen to be that
                key = self.form(index), self.form(wrapped)
                form = self._wraps.setdefault(key, self.form(op.result))
        elif op.name == "arith.maxsi" and (larger := self._larger(op, is_sure)) is not None:
            form = self.form(larger)
        elif all(map(_is_word, op.operands)):
            forms = list(map(self.form, op.operands))
            form = symbolic_result(op, forms)
            if op.name in _WRAPPING:
                form = _WRAPPING[op.name](*forms)
            elif op.name == "arith.index_cast":  # an i64 may have wrapped, but an index may not
                is_exact = not isinstance(op.result.type, ir.IndexType) or _is_symbol(forms[0])
                form = forms[0] if is_exact or self._fits(forms[0]) else None
        if isinstance(form, int) or (form is not None and _is_short(form)):
            self._forms[op.result] = form

    def _larger(self, op: mlir.Operation, is_sure: bool) -> mlir.Value | None:
        """The operand that wins throughout, as it does where a slice is never clipped."""
        a, b = op.operands
        gap, is_index = self.form(a) - self.form(b), isinstance(a.type, ir.IndexType)
        varies = is_index and any(x in self.depths for x in symbolic.leaves(gap))
        for is_first, margin in ((True, gap), (False, -gap)) if varies else ():
            least = self.extreme(margin, -1)
            if least is not None and self._ensure(margin, is_sure and _is_likely(least)):
                self.decided[op.result] = is_first
                return a if is_first else b
        return None

    def _touch(self, op: mlir.Operation, name: str, around: tuple[Loop, ...]) -> None:
        calls = (x for x in (op, *mlir.walk(op)) if x.name == "func.call")
        if any(routines.rule_name(call) not in _PURE_ROUTINES for call in calls):
            for loop in around:
                loop.has_effects = True
        operands = list(op.operands)
        if name in ("memref.subview", "memref.reinterpret_cast"):
            self._windows[op.result] = self._view(op)
        elif name in ("memref.load", "memref.store", "tensor.extract"):
            array, *indices = operands[name == "memref.store" :]
            window = _part(self._window(array), tuple(map(self.form, indices)))
            self._record(Access(op, window, name == "memref.store", around))
        elif name == "tensor.extract_slice":
            self._record(Access(op, self._view(op), False, around))
        elif name not in ("memref.dim", "memref.dealloc"):
            used = [x for x in mlir.free_values(op) if isinstance(x.type, ir.MemRefType)]
            written = effects.written_buffers(op) if used else set()
            for buffer in used:
                writes = effects.root_buffer(buffer) in written
                self._record(Access(op, self._window(buffer), writes, around))

    def _record(self, access: Access) -> None:
        for loop in access.loops:
            loop.accesses.append(access)

    def _window(self, array: mlir.Value) -> Window:
        if array in self._windows:
            return self._windows[array]
        if array in self.depths:
            op = mlir.producer(array)
            is_view = op is not None and op.name in effects.VIEWS
            return _somewhere(self._window(op.operands[0])) if is_view else Window(array, None)  # type: ignore[union-attr]
        lowered: Lazy = self.lowering[array]
        shape = lowered.shape
        strides = lowered.strides if lowered.is_view else symbolic.row_major_strides(shape)
        return Window(array, array, (0,) * len(shape), shape, (1,) * len(shape), strides)

    def _view(self, op: mlir.Operation) -> Window:
        source, *dynamic = op.operands
        window = self._window(source)
        offsets, sizes, steps = nests.box_of(op, list(map(self.form, dynamic)))
        if op.name != "memref.reinterpret_cast":
            is_whole_rank = op.result.type.rank == len(sizes)
            return _part(window, offsets, sizes, steps) if is_whole_rank else _somewhere(window)
        varies = any(x in self.depths for i in (*offsets, *sizes) for x in symbolic.leaves(i))
        is_whole = not isinstance(window.frame, tuple | None) and window.frame == source
        if varies or not is_whole or steps != symbolic.row_major_strides(sizes):
            return _somewhere(window)
        rank = len(sizes)
        return Window(source, (source, offsets, sizes), (0,) * rank, sizes, (1,) * rank, steps)


def is_plain(op: mlir.Operation) -> bool:
    """Whether `op` is a loop with one counter, of type `index`, that carries nothing."""
    is_counted = op.name != "scf.while" and len(op.operands) == 3 and not len(op.results)
    return is_counted and isinstance(op.operands[0].type, ir.IndexType)


def is_wrap(op: mlir.Operation) -> bool:
    """Whether `op` is `i + size if i < 0 else i`, which counts a negative index from the end."""
    if op.name != "arith.select" or not isinstance(op.result.type, ir.IndexType):
        return False
    test, add, index = *map(mlir.producer, list(op.operands)[:2]), op.operands[2]
    if not (test and add and (test.name, add.name) == ("arith.cmpi", "arith.addi")):
        return False
    zero, predicate = mlir.producer(test.operands[1]), mlir.attribute(test, "predicate")
    is_sign = zero and zero.name == "arith.constant" and mlir.attribute(zero, "value") == 0
    is_same = test.operands[0] == index == add.operands[0]
    return bool(is_sign and is_same and INT_PREDICATES[predicate] == "slt")


def blocks_of(op: mlir.Operation) -> Iterator[mlir.Block]:
    return (block for region in op.regions for block in region.blocks)


def _is_word(value: mlir.Value) -> bool:
    type_ = value.type
    return isinstance(type_, ir.IndexType) or (
        isinstance(type_, ir.IntegerType) and type_.width == 8 * I64.itemsize
    )


def _is_symbol(form: Index) -> bool:
    return isinstance(form, Poly) and [(len(x), c) for x, c in form.terms.items()] == [(1, 1)]


def _is_likely(margin: Index) -> bool:
    """Whether `margin` is not negative if arrays are long, and other integers small."""
    usual = {x: _USUAL_SIZE if x.is_size else _USUAL_NUMBER for x in symbolic.leaves(margin)}
    return is_nonnegative(symbolic.substitute(margin, usual))


def _is_short(form: Poly) -> bool:
    return len(form.terms) <= _MOST_TERMS and max(map(len, form.terms)) <= _HIGHEST_DEGREE


def _compares_integers(condition: mlir.Value) -> bool:
    op = mlir.producer(condition)
    if op is not None and op.name in ("arith.andi", "arith.ori", "arith.xori"):
        return any(map(_compares_integers, op.operands))
    return op is not None and op.name == "arith.cmpi"


def _somewhere(window: Window) -> Window:
    return Window(window.root, None)


def _part(window: Window, offsets: Shape, sizes: Shape = (), steps: Shape = ()) -> Window:
    """A box within `window`, which is one element if it has no sizes."""
    if window.frame is None or len(offsets) != len(window.offsets):
        return _somewhere(window)
    ones = (1,) * len(offsets)
    return window._replace(
        offsets=tuple(map(operator.add, window.offsets, map(operator.mul, offsets, window.steps))),
        sizes=sizes or ones,
        steps=tuple(map(operator.mul, steps or ones, window.steps)),
    )
