"""What stands for each array of dynamic size, and the table of rules that make those."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....ir import dtypes, mlir, structured, symbolic
from ....ir.mlir import DYNAMIC, ir
from ....ir.registers import Reg
from ....ir.structured import Box
from ....ir.symbolic import Index, Symbol
from ....ir.trace import create
from ....ir.walking import RuleTable, rule_for
from ..indices import Indices
from ..kernels.terms import shape_of

Size = mlir.Value | int
Bounds = Sequence[int | None]
RULES = RuleTable()  # (padder, op) -> results
rule = RULES.register


class UnboundedError(Exception):
    """The function cannot be made static."""


class Padded(NamedTuple):
    sizes: Sequence[Size]
    bounds: Bounds  # None where it can be made at any size, as np.arange can
    make: Callable[[Sequence[int]], mlir.Value]  # a tensor that begins with it, in this shape


def is_dynamic(value: mlir.Value) -> bool:
    return DYNAMIC in shape_of(value)


def as_index(size: Size) -> Index:
    return size if isinstance(size, int) else Symbol(size).poly


def at_origin(shape: Sequence[int]) -> Box:
    return Box((0,) * len(shape), tuple(shape), (1,) * len(shape))


def sliced(tensor: mlir.Value, box: Box) -> mlir.Value:
    if box == at_origin(shape_of(tensor)):
        return tensor
    type_ = structured.tensor_type(box.sizes, dtypes.dtype_of(tensor.type))
    return box.emit("tensor.extract_slice", [tensor], type_)


def corner(tensor: mlir.Value, shape: Sequence[int]) -> mlir.Value:
    return sliced(tensor, at_origin(shape))


def held(tensor: mlir.Value, sizes: Sequence[Size]) -> Padded:
    return Padded(sizes, shape_of(tensor), functools.partial(corner, tensor))


def _upper_bound(size: Index, depth: int = 3) -> int | None:
    """Takes the cases of each added maximum first, so that a clipped `i:i + n` is at most `n`."""
    bounds = [symbolic.upper_bound(size)]
    for symbols, factor in () if isinstance(size, int) or not depth else size.terms.items():
        definition = symbols[0].definition if len(symbols) == 1 and factor > 0 else None
        if definition and definition[0] == "relu":
            rest = size - factor * symbols[0].poly
            a, b = (_upper_bound(rest + factor * x, depth - 1) for x in (0, definition[1]))
            bounds.append(None if a is None or b is None else max(a, b))
            break
    return min((x for x in bounds if x is not None), default=None)


def _limit(choice: mlir.Operation, arm: int, most: int) -> None:
    """Makes an `arith.select` fail, rather than choose an `arm` that is more than `most`."""
    mlir.load_dialects(choice.context, "cf")
    message = f"a TPU kernel needs a bound for each size, and this one has passed {most}"
    with ir.InsertionPoint(choice), choice.location:
        create("cf.assert", [(Reg(choice.clone().result) <= most).value], msg=message)
        choice.operands[arm] = Reg(choice.operands[arm]).minimum(most).value


class Padder:
    def __init__(self) -> None:
        self.indices = Indices()
        self.values: dict[mlir.Value, Any] = {}  # a Padded, or for a view its buffer and Part
        self.bounds: dict[Index, int | None] = {}  # of the sizes of slices, and of choices

    def size(self, size: Size) -> Size:
        return index if isinstance(index := self.indices(size), int) else size

    def __getitem__(self, value: mlir.Value) -> Padded:
        if isinstance(found := self.values.get(value), Padded):
            return found
        if is_dynamic(value) or not isinstance(value.type, ir.RankedTensorType):
            raise UnboundedError
        return held(value, shape_of(value))

    def shape(self, sizes: Sequence[Size], bounds: Bounds) -> list[int]:
        """The least shape that is known to hold these sizes."""
        shape = []
        for size, bound in zip(sizes, bounds, strict=True):
            known = [x for x in (bound, self._bound(size)) if x is not None]
            if not known:
                raise UnboundedError
            shape.append(max(min(known), 0 if isinstance(size, int) else 1))
        return shape

    def _bound(self, size: Size) -> int | None:
        return self.choice_bound(size) or _upper_bound(self.indices(size))

    def choice_bound(self, size: Size) -> int | None:
        """For a size that is one of two, as a broadcast's is. One with no bound gets a check."""
        op = None if isinstance(size, int) else mlir.producer(size)
        if op is None or op.name != "arith.select":
            return None
        if self.indices(size) not in self.bounds:
            bounds = [self.bounds.get(self.indices(x)) or self._bound(x) for x in op.operands[1:]]
            if (most := max((x for x in bounds if x is not None), default=None)) is None:
                return None
            if None in bounds:
                _limit(op, 1 + bounds.index(None), most)
            self.bounds[self.indices(size)] = most
        return self.bounds[self.indices(size)]

    def tensor(self, value: mlir.Value) -> mlir.Value:
        x = self[value]
        return x.make(self.shape(x.sizes, x.bounds))

    def run(self, op: mlir.Operation) -> None:
        if (found := rule_for(op, RULES)) is None:
            raise UnboundedError
        with ir.InsertionPoint(op), op.location:
            for result, new in zip(op.results, found(self, op), strict=True):
                if is_dynamic(result):
                    self.values[result] = new
                else:
                    is_padded = isinstance(new, Padded)
                    result.replace_all_uses_with(new.make(shape_of(result)) if is_padded else new)
