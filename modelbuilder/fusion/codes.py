"""Factors that are small integers, perhaps with a scale for each block of them."""

from typing import NamedTuple

import numpy as np

from ..ir import dtypes, symbolic
from ..ir.dtypes import F32, I32, DType
from ..ir.symbolic import Symbol
from .formulas import Apply, Constant, Node, apply
from .operations import Operation
from .stages import Stage

_DEEPEST = 8  # operations that are looked through
_LARGEST_CODE = 255  # so that the sum over a block of a product fits 32 bits
SHORTEST_BLOCK = 16  # codes; with fewer, scaling the sums costs more than integers save


def bounds(node: Node, depth: int = _DEEPEST) -> tuple[int, int]:
    """The least and the most that an integer formula can be, read as signed."""
    limits = np.iinfo(dtypes.signed(node.dtype))
    low, high = anything = int(limits.min), int(limits.max)
    if isinstance(node, Constant):
        return (int(np.asarray(node.number or 0).astype(limits.dtype)),) * 2
    if not isinstance(node, Apply) or not depth:
        return anything
    inputs = node.inputs[node.operation.name == "arith.select" :]
    if not dtypes.is_integer(inputs[0].dtype):
        return (0, 1) if node.operation.name == "arith.extui" else anything
    (a, b), *others = (bounds(x, depth - 1) for x in inputs)
    match node.operation.name, others:
        case "arith.extui", _ if a < 0:
            low, high = 0, 256**node.operation.source.itemsize - 1
        case "arith.extsi" | "arith.extui", _:
            low, high = a, b
        case "arith.addi", [(c, d)]:
            low, high = a + c, b + d
        case "arith.subi", [(c, d)]:
            low, high = a - d, b - c
        case "arith.andi", [(c, d)] if c >= 0:
            low, high = 0, d
        case "arith.shrsi", [(c, _)] if c >= 0:
            low, high = min(a >> c, 0), max(b >> c, 0)
        case "arith.select", [(c, d)]:
            low, high = min(a, c), max(b, d)
    return (low, high) if limits.min <= low and high <= limits.max else anything


def narrowed(integers: Node, dtype: DType) -> Node | None:
    """A formula of 32-bit integers as `dtype`, if that is sure to lose nothing."""
    (low, high), limits = bounds(integers), np.iinfo(dtype)
    narrow = Operation("arith.trunci", I32, dtypes.signless(dtype))
    return apply(narrow, integers) if limits.min <= low and high <= limits.max else None


def _as_integers(node: Node, depth: int = _DEEPEST) -> Node | None:
    """A formula of floats that are all small whole numbers, in 32-bit integers."""
    if isinstance(node, Constant):
        number = float(node.number or 0)
        is_small = number.is_integer() and abs(number) <= _LARGEST_CODE
        return Constant(I32, (), int(number)) if is_small else None
    name = node.operation.name if isinstance(node, Apply) and depth else ""
    result: Node | None
    if name in ("arith.addf", "arith.subf"):
        terms = [x for term in node.inputs if (x := _as_integers(term, depth - 1))]
        result = apply(Operation(f"{name[:-1]}i", I32, I32), *terms) if terms[1:] else None
    elif name in ("arith.sitofp", "arith.uitofp") and node.inputs[0].dtype.itemsize < 4:
        widen = "arith.extsi" if name == "arith.sitofp" else "arith.extui"
        result = apply(Operation(widen, node.inputs[0].dtype, I32), node.inputs[0])
    else:
        result = node.inputs[0] if name == "arith.sitofp" and node.inputs[0].dtype == I32 else None
    return result if result and max(map(abs, bounds(result))) <= _LARGEST_CODE else None


class Scaled(NamedTuple):
    codes: Node
    scale: Node


def splits(factor: Node, axis: Symbol) -> list[Scaled]:
    """The ways to read `factor` as something times a scale that is fixed along `axis`."""
    if not isinstance(factor, Apply) or factor.operation.name not in ("arith.mulf", "arith.muli"):
        return []
    a, b = factor.inputs
    return [x for x in (Scaled(a, b), Scaled(b, a)) if axis not in x.scale.axes]


def first_unscaled(stage: Stage, *scales: Node) -> int:
    """The loop of a sum from which on none of `scales` changes."""
    used = (loop + 1 for loop, axis in enumerate(stage.axes) for x in scales if axis in x.axes)
    return max(stage.kept, *used, 0)


def of_factors(stage: Stage) -> list[Scaled]:
    """Both factors of a product of floats, if blocks of it are products of 32-bit integers."""
    pair = []
    for factor in stage.value.inputs if stage.value.dtype == F32 else ():
        ways = splits(factor, stage.axes[-1]) or [Scaled(factor, Constant(F32, (), 1))]
        pair += [Scaled(codes, x.scale) for x in ways if (codes := _as_integers(x.codes))][:1]
    if len(pair) < 2:
        return []
    loop = first_unscaled(stage, *(x.scale for x in pair))
    is_whole = loop == stage.kept or symbolic.product(stage.loops[loop:]) % SHORTEST_BLOCK == 0
    return pair if is_whole else []
