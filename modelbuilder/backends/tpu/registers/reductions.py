"""Reductions, running totals and matrix products of blocks."""

import math
from dataclasses import replace

from ....ir import dtypes
from ....ir.combiners import COMBINERS
from ....ir.dtypes import BF16, BOOL, F32, I8, I32, DType
from ....ir.mlir import ir
from ....ir.registers import Reg
from ....ir.trace import emit
from ..chips import Chip
from . import arithmetic, blocks
from .arithmetic import compute
from .blocks import LANES, SUBLANES, Sizes, Vregs

# The reductions that the hardware has. The others halve the axis until one lane is left.
_NATIVE = {f"arith.{name}" for name in "addf maximumf minimumf addi maxsi minsi".split()}
_BYTE_ROWS = 4 * SUBLANES  # in a register of int8
_LONGEST_BYTE_SUM = 2**17 - 1  # whose products cannot pass 32 bits
_FEW_ROWS = 900  # the label of the rows that a vector is given, to make it a matrix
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


def is_wide(columns: int, inner: int) -> bool:
    """Whether a matrix is large enough that its product with a vector suits the matrix unit."""
    return min(columns, inner) >= LANES // 2 and max(columns, inner) >= LANES


def _is_byte(x: Vregs) -> bool:
    return x.dtype != BOOL and arithmetic.within(arithmetic.bounds(x), (-128, 127))


def contract(a: Vregs, b: Vregs, start: Vregs, reduced: Sizes, chip: Chip) -> Vregs:
    """`start` plus the sum of `a * b` over the `reduced` labels. The factors may be narrower."""
    sizes, is_float = a.sizes | b.sizes, dtypes.kind(a.dtype) == "f"
    times, plus = ("arith.mulf", "arith.addf") if is_float else ("arith.muli", "arith.addi")
    shared = [label for label in reduced if label in a.layout and label in b.layout]
    own_a, own_b = (
        sorted(x.sizes.keys() - y.sizes.keys() - reduced.keys()) for x, y in ((a, b), (b, a))
    )
    if own_a[-1:] > own_b[-1:]:
        left, right, own_a, own_b = b, a, own_b, own_a
    else:
        left, right = a, b
    is_matrix = own_b and shared and shared == [k for k in reduced if reduced[k] > 1]
    is_matrix = is_matrix and (own_a or is_wide(sizes[own_b[-1]], sizes[shared[-1]]))
    has_type = is_float or (chip.multiplies_int8 and _is_byte(a) and _is_byte(b))
    if not (is_matrix and has_type) or (not is_float and sizes[shared[-1]] > _LONGEST_BYTE_SUM):
        products = compute(times, *(replace(x, dtype=start.dtype) for x in (a, b)))
        return compute(plus, start, reduce(plus, products, reduced))
    is_final = is_float and len(shared) == 1 and start.sizes.keys() <= sizes.keys()
    first = start if is_final else arithmetic.number(0, F32 if is_float else I32)
    if not own_a:
        sizes[_FEW_ROWS] = SUBLANES
    result = _matmul(left, right, first, sizes, own_a or [_FEW_ROWS], shared[-1], own_b[-1], chip)
    result = blocks.sliced(result, _FEW_ROWS, 0, 1)
    if is_final:
        return result
    result = result if is_float else arithmetic.convert("arith.extsi", result, start.dtype)
    return compute(plus, start, reduce(plus, result, {k: sizes[k] for k in shared[:-1]}))


def _matmul(
    a: Vregs, b: Vregs, start: Vregs, sizes: Sizes, own: list[int], inner: int, column: int,
    chip: Chip,
) -> Vregs:  # fmt: skip
    """The matrix unit takes one label of each sort. `a`'s `own` merge, and the rest are a batch."""
    batch = sorted(sizes.keys() - {*own, inner, column})
    is_float = start.dtype == F32
    is_transposed = b.layout[-1] == inner and is_float
    lead = [math.prod(sizes[label] for label in batch)] if batch else []
    rows, n = math.prod(sizes[label] for label in own), len(lead)

    def operand(x: Vregs, labels: list[int], height: int) -> Reg:
        reg = blocks.laid_out(x, (*batch, *labels), sizes).reg
        return blocks.shape_cast(reg, [*lead, height, reg.shape[-1]])

    def in_tiles(reg: Reg, height: int) -> Reg:
        reg = blocks.cut(reg, n, 0, blocks.round_up(reg.shape[-2], height))
        return blocks.cut(reg, n + 1, 0, blocks.round_up(reg.shape[-1], LANES))

    right = [column, inner] if is_transposed else [inner, column]
    factors = [operand(a, [*own, inner], rows), operand(b, right, sizes[right[0]])]
    if is_narrow := is_float and (chip.precision == "bfloat16" or a.dtype == b.dtype == BF16):
        factors = list(map(blocks.to_bfloat16, factors))
    total = operand(start, [*own, column], rows)
    if not is_float:
        factors = [
            in_tiles(x, m).cast(I8) for x, m in zip(factors, (_BYTE_ROWS, LANES), strict=True)
        ]
        total = Reg.of(0, I32, (*factors[0].shape[:-1], factors[1].shape[-1]))
    summed, kept = (n + 1, n) if is_transposed else (n, n + 1)
    order, batches = [*[0, 0] * n, 0, n, 1, kept], [0] * n
    numbers = f"[{n + 1}], [{summed}], [{n}], [{kept}], {order}, {batches}, {batches}"
    is_exact = is_float and not is_narrow
    product = emit(
        "tpu.matmul",
        [*(factor.value for factor in factors), total.value],
        total.value.type,
        dimension_numbers=ir.Attribute.parse(f"#tpu.dot_dimension_numbers<{numbers}>"),
        precision=ir.Attribute.parse("#tpu.contract_precision<fp32>") if is_exact else None,
        transpose_lhs_hint=False,
    )
    reg = blocks.cut(blocks.cut(Reg(product), n, 0, rows), n + 1, 0, sizes[column])
    layout = (*batch, *own, column)
    return blocks.from_words(
        [blocks.shape_cast(reg, [sizes[x] for x in layout])], start.dtype, layout
    )
