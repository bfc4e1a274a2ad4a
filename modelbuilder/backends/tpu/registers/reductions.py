"""Reductions, running totals and matrix products of blocks."""

import math
from dataclasses import replace
from typing import Literal

from ....ir import dtypes
from ....ir.combiners import COMBINERS
from ....ir.dtypes import BF16, BOOL, F32, DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import emit
from . import arithmetic, blocks
from .arithmetic import compute
from .blocks import Sizes, Vregs

Precision = Literal["float32", "bfloat16"]

# The reductions that the hardware has. The others halve the axis until one lane is left.
_NATIVE = {f"arith.{name}" for name in "addf maximumf minimumf addi maxsi minsi".split()}
_ON_BOOL = {"arith.ori": "arith.maxsi", "arith.andi": "arith.minsi"}


def identity(combiner: str, dtype: DType) -> Vregs:
    return arithmetic.number(COMBINERS[combiner].identity(dtype), dtype)


def reduce(combiner: str, x: Vregs, reduced: Sizes) -> Vregs:
    x = blocks.spanning(x, reduced)
    for label in [label for label in x.sizes if label in reduced]:
        x = _natively(combiner, x, label) or _by_halves(combiner, x, label, reduced[label])
    return x


def _natively(combiner: str, x: Vregs, label: int) -> Vregs | None:
    if label not in x.layout:
        return None
    combiner = _ON_BOOL.get(combiner, combiner) if x.dtype == BOOL else combiner
    if combiner not in _NATIVE or len(x.parts) > 1:
        return None
    bounds, axis = x.bounds, x.layout.index(label)
    if bounds and combiner == "arith.addi":
        bounds = (bounds[0] * x.sizes[label], bounds[1] * x.sizes[label])
        if x.dtype.itemsize < 4 or (
            x.dtype.itemsize > 4 and not arithmetic.within(bounds, arithmetic.WORD)
        ):
            return None
        bounds = bounds if arithmetic.within(bounds, arithmetic.WORD) else arithmetic.WORD
    before, after = x.reg.shape[:axis], x.reg.shape[axis + 1 :]
    start = Reg.of(COMBINERS[combiner].identity(x.reg.dtype), x.reg.dtype, before + after).value
    total = emit(
        "vector.multi_reduction",
        [x.reg.value, start],
        start.type,
        kind=ir.Attribute.parse(f"#vector.kind<{COMBINERS[combiner].vector_kind}>"),
        reduction_dims=ir.DenseI64ArrayAttr.get([axis]),
    )
    result = x.map(lambda _: blocks.shape_cast(Reg(total), [*before, 1, *after]))
    return replace(result, bounds=bounds)


def _by_halves(combiner: str, x: Vregs, label: int, size: int) -> Vregs:
    odd = []
    while size > 1:
        if size % 2:
            odd.append(blocks.sliced(x, label, size - 1, 1))
        size //= 2
        x = compute(combiner, blocks.sliced(x, label, 0, size), blocks.sliced(x, label, size, size))
    for rest in odd:
        x = compute(combiner, x, rest)
    return x


def scan(combiner: str, x: Vregs, label: int, size: int) -> Vregs:
    """Running totals, in steps that double how far back each lane has looked."""
    x = blocks.spanning(x, {label: size})
    for step in range((size - 1).bit_length()):
        x = blocks.spanning(x, {label: size})
        has_more = arithmetic.compare("sge", blocks.positions(label, x.layout, size), 1 << step)
        earlier = blocks.sliced(x, label, -(1 << step), size)
        x = arithmetic.select(has_more, compute(combiner, earlier, x), x)
    return x


def contract(a: Vregs, b: Vregs, start: Vregs, reduced: Sizes, precision: Precision) -> Vregs:
    """`start` plus the sum of `a * b` over the `reduced` labels. The factors may be bfloat16."""
    sizes, is_float = a.sizes | b.sizes, dtypes.kind(a.dtype) == "f"
    shared = [label for label in reduced if label in a.layout and label in b.layout]
    own_a, own_b = (
        sorted(x.sizes.keys() - y.sizes.keys() - reduced.keys()) for x, y in ((a, b), (b, a))
    )
    if not (
        is_float and own_a and own_b and shared and shared == [k for k in reduced if reduced[k] > 1]
    ):
        times, plus = ("arith.mulf", "arith.addf") if is_float else ("arith.muli", "arith.addi")
        products = compute(times, *(replace(x, dtype=start.dtype) for x in (a, b)))
        return compute(plus, start, reduce(plus, products, reduced))
    if own_a[-1] > own_b[-1]:
        a, b, own_a, own_b = b, a, own_b, own_a
    # The matrix unit takes one label of each sort. The rows merge, and the rest become a batch.
    inner, column = shared[-1], own_b[-1]
    batch = sorted(sizes.keys() - {*own_a, inner, column})
    is_transposed = b.layout[-1] == inner
    lead = [math.prod(sizes[label] for label in batch)] if batch else []
    rows, n = math.prod(sizes[label] for label in own_a), len(lead)

    def operand(x: Vregs, labels: list[int], height: int) -> Reg:
        reg = blocks.laid_out(x, (*batch, *labels), sizes).reg
        return blocks.shape_cast(reg, [*lead, height, reg.shape[-1]])

    right = [column, inner] if is_transposed else [inner, column]
    factors = [operand(a, [*own_a, inner], rows), operand(b, right, sizes[right[0]])]
    if is_narrow := precision == "bfloat16" or a.dtype == b.dtype == BF16:
        factors = list(map(blocks.to_bfloat16, factors))
    is_final = len(shared) == 1 and start.sizes.keys() <= sizes.keys()
    total = operand(start if is_final else arithmetic.number(0, F32), [*own_a, column], rows)
    summed, kept = (n + 1, n) if is_transposed else (n, n + 1)
    order, batches = [*[0, 0] * n, 0, n, 1, kept], [0] * n
    numbers = f"[{n + 1}], [{summed}], [{n}], [{kept}], {order}, {batches}, {batches}"
    product = emit(
        "tpu.matmul",
        [*(factor.value for factor in factors), total.value],
        total.value.type,
        dimension_numbers=ir.Attribute.parse(f"#tpu.dot_dimension_numbers<{numbers}>"),
        precision=None if is_narrow else ir.Attribute.parse("#tpu.contract_precision<fp32>"),
        transpose_lhs_hint=False,
    )
    layout = (*batch, *own_a, column)
    result = Vregs((blocks.shape_cast(Reg(product), [sizes[x] for x in layout]),), F32, layout)
    if is_final:
        return result
    rest = {label: sizes[label] for label in shared[:-1]}
    return compute("arith.addf", start, reduce("arith.addf", result, rest))
